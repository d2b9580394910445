use std::fs;
use std::process::Command;

use serde_json::json;

use super::strict_broker::StrictBroker;
use super::{Fleet, TRIAL, dead_url, feed, tagged, uplink, wait_for_version};
use crate::support::{Authority, LOOPBACK, Mosquitto, Ran, program, retained, text, wait_until};

fn sharing(url: &str, id: &str) -> String {
    format!(
        "connections: {{ hq: {{ url: '{url}', client_id: {id}, max_backoff: 100ms }} }}
fleet: {{ connection: hq, trusted_keys: ops.pub }}"
    )
}

#[test]
fn a_fleet_works_under_the_rules_of_aws_iot_core() {
    let mut fleet = Fleet::new();
    let strict = StrictBroker::before(fleet.broker.port);
    fleet.url.clone_from(&strict.url);
    let [device, mut late] = ["gw", "late"].map(|id| fleet.started_with(id, &sharing(&fleet.url, id)));
    assert_eq!(fleet.json(&["list"]).as_array().unwrap().len(), 2);
    late.kill();
    let retired: Vec<_> = (0..60).map(|number| format!("retired-{number}")).collect();
    let (mut peer, mut cloud) = (fleet.broker.peer(), fleet.broker.watch("up"));
    retired.iter().for_each(|id| _ = peer.send(retained(&format!("weirgate/devices/{id}/status"), r#"{"agent":"0"}"#)));
    let listed = fleet.json(&["list", &format!("late,{}", retired.join(","))]);
    assert!(listed.as_array().unwrap().len() == 61 && listed[0]["id"] == "late" && listed[0]["online"] == false);

    let large = format!("{}\n# {}", uplink("connection: hq"), "padding ".repeat(100_000));
    let version = fleet.push(&large, &["--waves", "1,100%", "--trial", TRIAL]);
    device.append("in.txt", "1\n");
    assert_eq!(cloud.lines(1), ["up 1"]);
    assert_eq!(fleet.json(&["on", "gw", "flow", "show"])["text"], large);
    wait_for_version(late.start(), version, false);
    fleet.json(&["rollback"]);
    assert_eq!([feed(&device, "x"), feed(&late, "x")], ["own x", "own x"]);
    let seen = strict.seen();
    assert_eq!(seen.breaches, [""; 0]);
    assert_eq!(
        seen.client_ids.iter().filter(|id| !id.contains("operator")).collect::<Vec<_>>(),
        ["gw", "late", "late"]
    );
}

#[test]
fn a_flow_that_shares_the_link_can_neither_speak_for_it_nor_block_it() {
    let fleet = Fleet::new();
    let device = fleet.started_with("gw", &sharing(&fleet.url, "gw"));
    fleet.push(&uplink("connection: hq").replace("topic: up", "topic: '{{ this | safe }}'"), &[]);
    device.append("in.txt", "weirgate/devices/gw/status\n");
    wait_until("it is refused", || json!(device.dead_letters()).to_string().contains("reserved for fleet control"));

    let bridge =
        |keys: &str| uplink(keys).replace("file_in, paths: [in.txt]", "mqtt_in, connection: hq, topics: [down]");
    fleet.push(&bridge(&format!("{}, max_size: 256 KiB", dead_url())), &[]);
    wait_until("it has subscribed", || device.processor("lines")["problem"].is_null());
    let (mut peer, mut cloud) = (fleet.broker.peer(), fleet.broker.watch("up"));
    let noise = |_| (0..50_000).map(|_| fastrand::alphanumeric()).collect::<String>();
    let messages: Vec<_> = (0..400).map(noise).collect();
    messages.iter().for_each(|message| _ = peer.publish("down", message));
    wait_until("its queue is full", || fleet.listed("gw")["health"].to_string().contains("its queue is full"));
    fleet.push(&bridge(&format!("url: '{}'", fleet.url)), &[]);
    assert!(cloud.distinct(400) == messages);
}

#[test]
fn what_the_broker_has_queued_for_a_flow_waits_there_while_no_flow_loads() {
    let fleet = Fleet::new();
    let flow = tagged("got").replace("file_in, paths: [in.txt]", "mqtt_in, connection: hq, topics: [down]");
    let mut device = fleet.device_with("gw", &sharing(&fleet.url, "gw"));
    device.write("flow.yaml", &flow);
    fleet.start(&mut device, &[]);
    wait_until("it has subscribed", || device.processor("lines")["problem"].is_null());
    device.stop().write("flow.yaml", "processors: [");
    let mut peer = fleet.broker.peer();
    (0..150).for_each(|number| _ = peer.publish("down", number.to_string()));
    fleet.start(&mut device, &[]);
    (150..300).for_each(|number| _ = peer.publish("down", number.to_string()));
    assert_eq!(fleet.json(&["on", "gw", "status"])["fleet"]["origin"], "none");
    fleet.push(&flow, &[]);
    wait_until("the last has come", || device.read("out.txt").contains("got 299"));
    assert_eq!(device.lines("out.txt"), Vec::from_iter((0..300).map(|number| format!("got {number}"))));
}

#[test]
fn a_broker_that_has_lost_everything_is_filled_again_and_versions_still_rise() {
    let mut fleet = Fleet::new();
    let device = fleet.started_with("gw", &sharing(&fleet.url, "gw"));
    let before = fleet.push(&tagged("before"), &[]);
    fleet.broker.stop().forget().resume();
    wait_until("it is back", || fleet.listed("gw")["online"] == true);
    assert!(fleet.listed("gw")["version"] == before && fleet.push(&tagged("after"), &[]) > before);
    assert_eq!(feed(&device, "x"), "after x");
}

#[test]
fn on_a_metered_connection_a_heartbeat_is_sent_only_when_something_has_changed() {
    let fleet = Fleet::new();
    let settings = format!("fleet: {{ url: '{}', metered: true, heartbeat: 1s, trusted_keys: ops.pub }}", fleet.url);
    let device = fleet.started_with("gw", &settings);
    let mut heartbeats = fleet.broker.watch("weirgate/devices/gw/heartbeat");
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(device.cli(&["stop", "lines"]).code, Some(0));
    assert!(text(&heartbeats.receive().payload).contains("it is stopped"));
}

#[test]
fn an_idle_metered_tls_connection_in_a_fleet_comes_to_under_3_mb_a_month() {
    let authority = Authority::new();
    let fleet = Fleet::on(Mosquitto::with(&Mosquitto::tls_options(authority.issue("broker", LOOPBACK), "broker")));
    // Time runs 600 times as fast for pings, and 60 times for heartbeats.
    let keys = "metered: true, keep_alive: 1s, heartbeat: 1s, tls: {ca: ca.crt}, trusted_keys: ops.pub";
    let mut device =
        fleet.device_with("gw", &format!("fleet: {{ url: '{}', {keys} }}", fleet.broker.second_url("mqtts")));
    device.write("ca.crt", authority.read("ca.crt"));
    fleet.start(&mut device, &[]);
    let bytes_after = |pings: usize| {
        let answered = || fleet.broker.log().matches("Sending PINGRESP to gw-").count();
        wait_until("it has pinged", || answered() >= pings);
        let traffic = &device.status()["connections"][0];
        traffic["bytes_sent"].as_u64().unwrap() + traffic["bytes_received"].as_u64().unwrap()
    };
    let joining = bytes_after(1);
    let ping = (bytes_after(5) - joining) / 4;
    // A ping each ten minutes, and all that joining takes once a day.
    let month = 30 * (144 * ping + joining);
    println!("{joining} bytes to join, {ping} a ping, {month} a month");
    assert!(ping > 100 && month < 3_000_000, "{month} bytes, with {ping} a ping");
}

#[test]
fn a_fleet_works_over_mqtt_3_and_under_a_prefix_of_its_own() {
    let fleet = Fleet::new();
    let settings = format!("fleet: {{ url: '{}', version: 3.1.1, prefix: plant/7, trusted_keys: ops.pub }}", fleet.url);
    let (mut device, options) =
        (fleet.device_with("gw", &settings), ["--prefix", "plant/7", "--mqtt-version", "3.1.1"]);
    let mut heartbeats = fleet.broker.watch("plant/7/devices/gw/heartbeat");
    device.start();
    heartbeats.receive();
    let version = fleet.push(&tagged("new"), &options);
    assert_eq!(fleet.json(&[&["on", "gw", "status"][..], &options].concat())["flow_version"], version);
    assert_eq!(fleet.json(&["list"]), json!([]));
}

#[test]
fn the_documented_acl_lets_a_fleet_work_and_keeps_devices_out_of_each_others_topics() {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/fleet-protocol.md")).unwrap();
    let acl = page.split_once("```conf\n").unwrap().1.split_once("```").unwrap().0;
    let mut broker = Mosquitto::stopped();
    let (rules, passwords, port) = (broker.path("acl"), broker.path("passwords"), broker.second_port.to_string());
    fs::write(&rules, acl).unwrap();
    fs::write(&passwords, "ops:secret\ngw:secret\nother:secret\n").unwrap();
    assert_eq!(Ran::of(Command::new(program("mosquitto_passwd")).arg("-U").arg(&passwords)).code, Some(0));
    broker.configure(&format!("acl_file {}\npassword_file {}", rules.display(), passwords.display())).resume();
    let mut fleet = Fleet::on(broker);
    fleet.url = fleet.broker.second_url("mqtt");
    let settings = format!("fleet: {{ url: '{}', username: gw, password: secret, trusted_keys: ops.pub }}", fleet.url);
    let mut device = fleet.started_with("gw", &settings);
    fleet.desk.write("password", "secret\r\n");
    let login = ["--username", "ops", "--password-file", "password"];
    fleet.push(&tagged("one"), &[&login[..], &["--waves", "1,100%"]].concat());
    assert_eq!(fleet.json(&[&["on", "gw", "status"][..], &login].concat())["id"], "gw");
    device.kill();
    wait_until("its will is out", || fleet.broker.watch("weirgate/devices/gw/online").receive().payload == "false");

    let as_other = |tool: &str| {
        let mut command = Command::new(program(tool));
        command.args(["-h", "127.0.0.1", "-p", &port, "-V", "5", "-u", "other", "-P", "secret", "-q", "1"]);
        command
    };
    let is_refused = |topic: &str| {
        let ran = Ran::of(as_other("mosquitto_pub").args(["-m", "x", "-t", &format!("weirgate/{topic}")]));
        ran.stderr.contains("Not authorized")
    };
    let theirs = ["status", "online", "heartbeat", "answer", "pushes", "command"].map(|it| format!("devices/gw/{it}"));
    let shared = ["all/pushes", "all/keys", "all/call", "bundles/x/0", "operators/history", "devices/other/pushes"];
    assert!(theirs.iter().map(String::as_str).chain(shared).all(is_refused) && !is_refused("devices/other/status"));
    let seen = as_other("mosquitto_sub").args(["-t", "#", "-F", "%t", "-W", "2"]).output().unwrap();
    let seen = text(&seen.stdout);
    assert!(seen.contains("all/pushes") && !seen.contains("devices/gw") && !seen.contains("operators"), "{seen}");
}
