use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Fleet, TRIAL, dead_url, feed, standing, tagged, through, uplink, wait_for_version};
use crate::support::{Agent, Authority, LOOPBACK, Mosquitto, text, wait_until};

#[test]
fn a_push_is_confirmed_after_its_trial_and_outlives_a_restart_with_no_broker() {
    let mut fleet = Fleet::new();
    let mut device = fleet.started("gw");
    assert_eq!(feed(&device, "1"), "own 1");
    let summary = fleet.push_ending(0, &tagged("pushed"), &["--trial", TRIAL]);
    assert_eq!([&summary["outcome"], &summary["devices"]["gw"]["state"]], ["done", "done"]);
    assert_eq!(feed(&device, "2"), "pushed 2");
    assert!(!device.log().contains("WARN") && !device.log().contains("ERROR"));
    device.stop();
    fleet.broker.stop();
    device.start();
    assert_eq!(feed(&device, "3"), "pushed 3");
    assert_eq!(standing(&device)["version"], summary["version"]);
}

#[test]
fn a_pushed_job_runs_once_and_one_that_fails_is_shown_until_its_limit_is_raised() {
    let fleet = Fleet::new();
    let device = fleet.started("gw");
    let job = |content: &str, errors: u32| {
        format!(
            "limits: {{ errors: {errors} }}
processors:
  once: {{ type: generate, count: 1, content: '{content}' }}
  value: {{ type: parse, from: once, format: json }}
  show: {{ type: stdout, from: value }}"
        )
    };
    let has_failed = || fleet.json(&["list"]).to_string().contains("the job failed: ");
    fleet.push_ending(0, &job("7", 0), &["--trial", TRIAL]);
    wait_until("it has run", || !device.lines("stdout").is_empty());
    fleet.push_ending(0, &job("broken", 0), &["--trial", "0s"]);
    wait_until("the failure shows", has_failed);
    fleet.push_ending(0, &job("broken", 1), &["--trial", "0s"]);
    wait_until("it is gone", || !has_failed());
    assert_eq!((device.lines("stdout"), device.queued("dead_letters")), (vec!["7".into()], 1));
}

#[test]
fn a_finished_job_runs_again_when_it_is_pushed_again_and_not_when_the_device_starts() {
    let fleet = Fleet::new();
    let mut device = fleet.started("gw");
    let job = "processors:
  once: { type: generate, count: 1, content: done }
  show: { type: stdout, from: once }";
    let finish = |device: &mut Agent| {
        wait_until("the job has ended", || device.processor("show")["ended"] == true);
        let run = device.status()["run"].clone();
        device.stop();
        (run["id"].clone(), run["written"].clone(), device.lines("stdout").len())
    };
    let wait_for_close =
        |device: &Agent| wait_until("it is stored", || device.read("data/queues.db-wal").contains(".finished"));
    fleet.push(job, &[]);
    wait_for_close(&device);
    let first = finish(&mut device);
    fleet.start(&mut device, &[]);
    assert_eq!(finish(&mut device), first);
    fleet.start(&mut device, &[]);
    fleet.push(job, &[]);
    wait_until("it has run again", || device.lines("stdout").len() == 2);
}

#[test]
fn each_device_takes_the_newest_push_for_its_id_or_labels_even_if_it_was_off() {
    let fleet = Fleet::new();
    let labels = ["region: north, model: a", "region: north, model: b", "region: south", "region: north, model: a"];
    let device =
        |(at, labels)| fleet.device_with(&format!("gw-{at}"), &format!("labels: {{ {labels} }}\nvars: {{ n: {at} }}"));
    let mut devices: Vec<_> = labels.iter().enumerate().map(device).collect();
    let pushes = [("all", "all"), ("a", "region=north,model=a"), ("b", "model=b"), ("id", "gw-3")];
    let versions =
        pushes.map(|(tag, to)| fleet.push(&tagged(&format!("{tag} {{{{ vars.n }}}}")), &["--to", to, "--no-wait"]));
    for (device, (push, output)) in devices.iter_mut().zip([(1, "a 0 x"), (2, "b 1 x"), (0, "all 2 x"), (3, "id 3 x")])
    {
        wait_for_version(device.start(), versions[push], false);
        assert_eq!(feed(device, "x"), output);
    }
}

#[test]
fn a_device_that_was_off_falls_back_on_the_push_before_a_bad_one() {
    let fleet = Fleet::new();
    let good = fleet.push(&tagged("good"), &["--no-wait"]);
    fleet.push(&through("type: sett"), &["--no-wait"]);
    wait_for_version(&fleet.started("gw"), good, false);
}

#[test]
fn a_device_with_no_flow_waits_for_one_and_stays_after_a_job() {
    let fleet = Fleet::new();
    let mut device = fleet.device_with("gw", "");
    std::fs::remove_file(device.path("flow.yaml")).unwrap();
    fleet.start(&mut device, &[]);
    assert_eq!(fleet.listed("gw")["origin"], "none");
    let rows: String = (0..40_000).map(|row| format!("{row}\n")).collect();
    fleet.desk.write("rows/big.txt", &rows);
    fleet.push(&tagged("job").replace("[in.txt]", "[rows/big.txt], follow: false"), &[]);
    wait_until("the file that came in chunks is read", || device.lines("out.txt").len() == 40_000);
    assert!(fleet.broker.log().contains("/3', ... "));
    fleet.push(&tagged("next"), &[]);
    assert_eq!(feed(&device, "1"), "next 1");
    assert_eq!(std::fs::read_dir(device.path("data/fleet/files")).unwrap().count(), 0);
}

#[test]
fn an_authority_travels_with_the_flow_and_the_clients_key_stays_on_the_device() {
    let authority = Authority::new();
    authority.issue("broker", LOOPBACK).issue("client", LOOPBACK);
    let options = Mosquitto::tls_options(&authority, "broker") + "require_certificate true";
    let fleet = Fleet::on(Mosquitto::with(&options));
    let (device, mut cloud) = (fleet.started("gw"), fleet.broker.watch("up"));
    fleet.desk.write("ca.crt", std::fs::read(authority.path("ca.crt")).unwrap());
    for name in ["client.crt", "client.key"] {
        device.write(name, std::fs::read(authority.path(name)).unwrap());
        fleet.desk.write(name, "the operator's own copy");
    }
    let url = fleet.broker.second_url("mqtts");
    let flow =
        uplink(&format!("url: '{url}', client_id: up, tls: {{ ca: ca.crt, cert: client.crt, key: client.key }}"));
    fleet.push(&flow, &[]);
    device.append("in.txt", "1\n");
    assert_eq!(cloud.lines(1), ["up 1"]);
    fleet.push(&(flow + "\n# The same, with a comment."), &[]);
    assert_eq!(fleet.broker.log().matches("Sending CONNACK to up ").count(), 1);
}

#[test]
fn rollback_is_a_new_version_that_each_device_takes_back_to_its_own_earlier_flow() {
    let fleet = Fleet::new();
    let (one, mut other) = (fleet.started("one"), fleet.started("other"));
    let first = fleet.push(&tagged("first"), &["--to", "one", "-m", "for one"]);
    let second = fleet.push(&tagged("second"), &[]);
    other.kill();
    let back = fleet.json(&["rollback"])["version"].as_u64().unwrap();
    wait_for_version(other.start(), back, false);
    assert_eq!([feed(&one, "x"), feed(&other, "x")], ["first x", "own x"]);
    let again = fleet.json(&["rollback", &second.to_string(), "--trial", "0s"])["version"].as_u64().unwrap();
    assert_eq!([feed(&one, "y"), feed(&other, "y")], ["second y", "second y"]);
    assert!(first < second && second < back && back < again);
    let history = fleet.json(&["history"]);
    let told: Vec<_> =
        history.as_array().unwrap().iter().map(|it| json!([it["version"], it["deed"], it["outcome"]])).collect();
    let deeds = [(again, "push"), (back, "undo"), (second, "push"), (first, "push")];
    assert_eq!(told, deeds.map(|(version, deed)| json!([version, deed, "done"])));
    assert!(fleet.cli(&["history"]).stdout.contains("for one"));
}

#[test]
fn sighup_keeps_a_pushed_flow_and_reload_local_leaves_it_until_the_next_push() {
    let fleet = Fleet::new();
    let mut device = fleet.started("gw");
    fleet.push(&tagged("pushed"), &[]);
    device.signal(Signal::HUP);
    wait_until("it says why not", || device.log().contains("reload --local"));
    assert_eq!(feed(&device, "1"), "pushed 1");
    device.json(&["reload", "--local"]);
    fleet.start(device.stop(), &[]);
    assert_eq!(fleet.listed("gw")["origin"], "local");
    assert_eq!(feed(&device, "2"), "own 2");
    fleet.push(&tagged("next"), &[]);
    assert_eq!(feed(&device, "3"), "next 3");
}

#[test]
fn a_dry_run_shows_each_devices_difference_and_changes_nothing() {
    let fleet = Fleet::new();
    let (devices, mut bundles) =
        (["gw-1", "gw-2"].map(|id| fleet.started(id)), fleet.broker.watch("weirgate/bundles/#"));
    feed(&devices[0], "{\"t\":1}");
    feed(&devices[1], "oops");
    let tried = fleet.push_ending(0, &through("type: parse, format: json"), &["--dry-run"]);
    let failing = ["gw-1", "gw-2"].map(|id| tried["devices"][id]["dry_run"]["failing"]["candidate"].clone());
    assert_eq!(failing, [0, 1]);
    assert_eq!([(); 2].map(|()| bundles.receive().payload.is_empty()), [false, true]);
    let shown = fleet.cli(&["on", "gw-1", "flow", "try", "next.yaml"]).stdout;
    assert!(shown.contains("- out (out.txt): own {\"t\":1}\n    + out (out.txt): {\"t\":1}"), "{shown}");
    let invalid = fleet.push_ending(1, &through("type: sett"), &["--dry-run"]);
    assert_eq!(invalid["devices"]["gw-2"]["findings"][0]["line"], 3);
    for device in &devices {
        assert_eq!((feed(device, "z"), device.lines("out.txt").len()), ("own z".into(), 2));
        assert!(!device.path("data/fleet").exists());
    }
    assert_eq!(fleet.json(&["history"]), json!([]));
}

#[test]
fn the_list_shows_health_and_queues_and_follows_a_device_that_dies() {
    let fleet = Fleet::new();
    let settings =
        format!("labels: {{ region: north }}\nfleet: {{ url: '{}', trusted_keys: ops.pub, heartbeat: 1s }}", fleet.url);
    let (mut device, mut other) = (fleet.started_with("gw", &settings), fleet.started("other"));
    let version = fleet.push(&uplink(&dead_url()), &["--to", "gw"]);
    device.append("in.txt", "1\n2\n");
    let mut heartbeats = fleet.broker.watch("weirgate/devices/gw/heartbeat");
    let beats = std::iter::repeat_with(|| heartbeats.receive().payload);
    let beat = beats.take(60).find(|beat| text(beat).contains("\"queued\":2")).unwrap();
    let (size, beat) = (beat.len(), serde_json::from_slice::<Value>(&beat).unwrap());
    assert!(size < 400 && beat["version"] == version && beat["health"]["ok"] == false, "{beat}");
    assert!(beat["health"]["oldest_seconds"].is_u64() && beat["health"]["errors"].as_u64() > Some(0), "{beat}");
    let shown = fleet.cli(&["list", "region=north"]).stdout;
    assert!(
        shown.contains("degraded") && shown.contains("gw: cloud: cannot connect") && !shown.contains("other"),
        "{shown}"
    );

    let mut watch = fleet.command(&["list", "--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let pages = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut pages = pages.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert!(pages.next().is_some_and(|page| page[0]["online"] == true && page[1]["online"] == true));
    device.kill();
    other.stop();
    let page = pages.find(|page| page[0]["online"] == false && page[1]["online"] == false).unwrap();
    assert_eq!([&page[0]["version"], &page[0]["labels"]["region"]], [&json!(version), &json!("north")]);
    watch.kill().unwrap();
    watch.wait().unwrap();
    assert_eq!(fleet.cli(&["forget", "other"]).code, Some(0));
    assert_eq!(fleet.json(&["list"]).as_array().unwrap().len(), 1);
}

#[test]
fn an_idle_device_writes_nothing_and_needs_no_thread_of_its_own() {
    let fleet = Fleet::new();
    let mut device =
        fleet.started_with("gw", &format!("fleet: {{ url: '{}', trusted_keys: ops.pub, heartbeat: 1s }}", fleet.url));
    fleet.push(&tagged("pushed"), &[]);
    let mut heartbeats = fleet.broker.watch("weirgate/devices/gw/heartbeat");
    let files = || {
        ["fleet/ledger", "queues.db-wal"].map(|it| device.path("data").join(it).metadata().unwrap().modified().unwrap())
    };
    heartbeats.lines(2);
    let before = (device.usage("write_bytes"), files());
    fleet.listed("gw");
    fleet.json(&["on", "gw", "status"]);
    heartbeats.lines(3);
    assert_eq!((device.usage("write_bytes"), files()), before);
    let threads = device.usage("Threads");
    device.stop().write("agent.yaml", "id: gw");
    feed(device.start(), "1");
    assert!(threads <= device.usage("Threads"));
}
