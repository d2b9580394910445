use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use super::{Fleet, feed, standing, tagged, through, wait_for_version};
use crate::support::{Agent, wait_until};

fn states(summary: &Value) -> Vec<&str> {
    summary["devices"].as_object().unwrap().values().map(|it| it["state"].as_str().unwrap()).collect()
}

fn started(fleet: &Fleet, count: usize) -> Vec<Agent> {
    let mut heartbeats = fleet.broker.watch("weirgate/devices/+/heartbeat");
    let mut devices: Vec<_> = (0..count).map(|number| fleet.device_with(&format!("gw-{number:03}"), "")).collect();
    devices.iter_mut().for_each(|device| _ = device.start());
    heartbeats.lines(count);
    devices
}

#[test]
fn a_push_reaches_a_hundred_agents_and_a_flow_that_fails_on_its_data_stops_at_the_first_wave() {
    let fleet = Fleet::new();
    let devices = started(&fleet, 100);
    let good = fleet.push_ending(0, &tagged("good"), &["--trial", "1s"]);
    assert_eq!(states(&good), ["done"; 100]);
    let failing =
        through("type: parse, format: json").replace("file_in, paths: [in.txt]", "generate, every: 20ms, content: x");
    let bad = fleet.push_ending(1, &failing, &["--waves", "3,10%,100%", "--trial", "1m"]);
    assert!(bad["outcome"] == "reverted" && bad.to_string().contains("became dead letters"), "{bad}");
    assert_eq!(states(&bad).len(), 3);
    assert!(devices[3..].iter().all(|device| !device.log().contains(&bad["version"].to_string())));
    for device in &devices[..4] {
        wait_for_version(device, good["version"].as_u64().unwrap(), false);
        assert_eq!(feed(device, "x"), "good x");
    }
}

#[test]
fn a_failure_in_a_later_wave_reverts_the_earlier_ones_unless_it_is_tolerated() {
    let fleet = Fleet::new();
    let devices = started(&fleet, 3);
    feed(&devices[1], "text");
    let parsing = through("type: parse, format: json");
    let summary = fleet.push_ending(1, &parsing, &["--waves", "1,2,100%", "--trial", "100ms"]);
    assert_eq!(states(&summary), ["reverted", "failed"]);
    assert_eq!(fleet.json(&["history"])[1]["outcome"], "reverted");
    assert_eq!(standing(&devices[0])["origin"], "local");
    let summary = fleet.push_ending(0, &parsing, &["--waves", "1,2,100%", "--trial", "100ms", "--tolerate", "1"]);
    assert_eq!(states(&summary), ["done", "failed", "done"]);
}

#[test]
fn a_device_that_sickens_dies_or_restarts_after_its_trial_stops_the_rollout() {
    let fleet = Fleet::new();
    let mut devices = started(&fleet, 4);
    fleet.desk.write("next.yaml", through("type: parse, format: json"));
    let arguments = ["push", "next.yaml", "--to", "all", "--waves", "3,100%", "--trial", "100ms", "--soak", "5s"];
    let mut rollout = fleet.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut progress = BufReader::new(rollout.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(progress.next().unwrap().ends_with("wave 1 of 2: gw-000, gw-001, gw-002"));
    assert!(progress.any(|line| line == "3 of 3 done"));
    devices[0].append("in.txt", "text\n");
    devices[1].kill();
    devices[2].kill().start();
    let rest = progress.collect::<Vec<_>>().join("\n");
    assert!(rest.contains("gw-000: 1 of 1 records") && rest.contains("gw-001: it went offline"), "{rest}");
    assert!(rest.contains("gw-002: it has crashed"), "{rest}");
    assert_eq!(rollout.wait().unwrap().code(), Some(1));
    devices[1].start();
    wait_until("all run their own flow", || devices.iter().all(|device| standing(device)["origin"] == "local"));
    assert!(!devices[3].log().contains("on trial"));
}

#[test]
fn devices_that_are_offline_block_miss_or_follow_a_rollout_as_the_operator_chooses() {
    let fleet = Fleet::new();
    let mut devices = started(&fleet, 2);
    devices[1].kill();
    fleet.desk.write("next.yaml", tagged("never"));
    let ran = fleet.cli(&["push", "next.yaml", "--to", "all", "--waves", "1,100%", "--offline", "fail"]);
    assert!(ran.code == Some(1) && ran.stderr.contains("these are offline: gw-001"), "{ran:?}");
    assert_eq!(standing(&devices[0])["origin"], "local");
    let later = fleet.push_ending(0, &tagged("later"), &["--waves", "1,100%"]);
    assert_eq!(states(&later), ["done", "offline"]);
    fleet.push(&tagged("skipped"), &["--waves", "1,100%", "--offline", "skip"]);
    wait_for_version(devices[1].start(), later["version"].as_u64().unwrap(), false);
    assert_eq!([feed(&devices[0], "x"), feed(&devices[1], "x")], ["skipped x", "later x"]);
}
