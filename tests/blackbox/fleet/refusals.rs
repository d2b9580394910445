use serde_json::json;

use super::back_end::BackEnd;
use super::{Fleet, dead_url, feed, standing, tagged, through, uplink, wait_for_rejection, wait_for_version};
use crate::support::{Agent, retained, text, wait_until};

/// A device that runs version 10, which came from another back end.
fn at_version_ten() -> (Fleet, Agent, BackEnd) {
    let fleet = Fleet::new();
    let (device, mut back_end) = (fleet.started("gw"), BackEnd::new(&fleet, "ops.key"));
    let body = back_end.body(10, json!("all"), &tagged("ten"));
    back_end.send(&back_end.sign("push", &body));
    wait_for_version(&device, 10, false);
    (fleet, device, back_end)
}

#[track_caller]
fn assert_refused(device: &Agent, cause: &str) {
    wait_until(cause, || standing(device)["refused"].as_str().is_some_and(|reason| reason.contains(cause)));
    assert_eq!((feed(device, "x"), &standing(device)["version"]), ("ten x".into(), &json!(10)));
}

#[test]
fn an_unsigned_push_is_refused() {
    let (fleet, device, mut back_end) = at_version_ten();
    let body = back_end.body(11, json!("all"), &tagged("bad"));
    back_end.send(&body.to_string());
    assert_refused(&device, "not signed");
    let mut blank: serde_json::Value = serde_json::from_str(&back_end.sign("push", &body)).unwrap();
    blank["signature"] = "".into();
    back_end.send(&blank.to_string());
    assert_refused(&device, "signature does not match");
    back_end.send(&tagged("bad"));
    assert_refused(&device, "not signed");
    assert!(fleet.cli(&["list"]).stdout.contains("gw: refused a push: it is not signed"));
}

#[test]
fn an_altered_push_or_bundle_is_refused_and_the_true_one_is_still_taken() {
    let (_fleet, device, mut back_end) = at_version_ten();
    let body = back_end.body(11, json!("all"), &tagged("new"));
    let line = back_end.sign("push", &body);
    back_end.send(&line.replace("\\\"version\\\":11", "\\\"version\\\":12"));
    assert_refused(&device, "altered");
    let chunk = format!("weirgate/bundles/{}/0", body["action"]["run"]["bundle"]["sha256"].as_str().unwrap());
    let altered = json!({ "format": 1, "name": "flow.yaml", "flow": tagged("bad"), "files": {} });
    back_end.peer.send(retained(&chunk, altered.to_string()));
    back_end.send(&line);
    wait_until("it says why", || standing(&device)["stuck"].to_string().contains("the bundle was altered"));
    assert_eq!(feed(&device, "x"), "ten x");
    back_end.body(11, json!("all"), &tagged("new"));
    wait_for_version(&device, 11, false);
}

#[test]
fn a_push_signed_by_another_key_is_refused() {
    let (fleet, device, _) = at_version_ten();
    fleet.desk.json(&["fleet", "keygen", "stranger"]);
    assert!(fleet.push_in_vain(&tagged("bad"), &["--key", "stranger.key"]).contains("does not trust the key"));
    assert_refused(&device, "not trusted");
}

#[test]
fn a_replayed_push_is_refused_even_after_a_restart_with_the_database_gone() {
    let (fleet, mut device, mut back_end) = at_version_ten();
    let old = back_end.body(9, json!("all"), &tagged("old"));
    let same = back_end.body(10, json!("all"), &tagged("twin"));
    device.stop();
    std::fs::remove_file(device.path("data/queues.db")).unwrap();
    fleet.start(&mut device, &[]);
    back_end.send(&back_end.sign("push", &same));
    back_end.send(&back_end.sign("push", &old));
    assert_refused(&device, "version 9 is not newer than version 10");
}

#[test]
fn a_push_meant_for_another_device_wave_or_fleet_is_refused() {
    let (fleet, device, mut back_end) = at_version_ten();
    let (_canary, mut first_wave) = (fleet.started("canary"), fleet.broker.watch("weirgate/devices/canary/pushes"));
    fleet.push(&tagged("bad"), &["--waves", "1"]);
    back_end.send(&text(&first_wave.receive().payload));
    assert_refused(&device, "is meant for canary");
    let body = back_end.body(11, json!({ "labels": { "region": "south" } }), &tagged("bad"));
    back_end.send(&back_end.sign("push", &body));
    assert_refused(&device, "is meant for region=south");
    let body = back_end.body(11, json!("all"), &tagged("bad"));
    back_end.prefix = "staging";
    back_end.send(&back_end.sign("push", &body));
    assert_refused(&device, "another fleet");
}

#[test]
fn an_oversize_push_is_refused_by_both_ends_and_blocks_no_later_one() {
    let (fleet, mut device, mut back_end) = at_version_ten();
    fleet.desk.write("big.txt", "x".repeat(4 << 20));
    fleet.desk.write("big.yaml", tagged("bad").replace("[in.txt]", "[big.txt], follow: false"));
    let ran = fleet.cli(&["push", "big.yaml", "--to", "all"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("over the limit of 4 MiB"), "{ran:?}");
    let mut body = back_end.body(11, json!("all"), &tagged("bad"));
    body["action"]["run"]["bundle"]["size"] = json!(1u64 << 40);
    back_end.send(&back_end.sign("push", &body));
    assert!(wait_for_rejection(&device, 11).contains("over the limit of 4 MiB"));
    back_end.send(&"x".repeat(20 << 20));
    assert_refused(&device, "20971520 bytes, over the limit");
    fleet.start(device.stop(), &[]);
    assert_refused(&device, "over the limit");
    fleet.push(&tagged("next"), &[]);
    assert_eq!(feed(&device, "x"), "next x");
}

#[test]
fn an_invalid_push_is_rejected_for_good_and_a_good_one_follows_a_restart() {
    let (fleet, mut device, _) = at_version_ten();
    let reason = fleet.push_in_vain(&through("type: sett"), &[]);
    assert!(reason.contains("next.yaml:3:") && reason.contains("did you mean `set`"), "{reason}");
    fleet.start(device.kill(), &[]);
    assert_eq!(fleet.listed("gw")["rejected"][0]["reason"], reason);
    assert_eq!((feed(&device, "x"), device.log().matches("is rejected").count()), ("ten x".into(), 1));
    fleet.push(&tagged("next"), &[]);
    assert_eq!(feed(&device, "x"), "next x");
}

#[test]
fn a_pushed_flow_reaches_only_the_files_and_variables_that_the_device_allows() {
    let fleet = Fleet::new();
    let mut device = fleet.device_with("gw", "allow: { files: [in.txt, out.txt], env: [SITE] }");
    fleet.start(&mut device, &[("SITE", "north"), ("TOKEN", "hunter22")]);
    for (flow, cause) in [
        (tagged("${TOKEN}"), "allow.env"),
        (tagged("a").replace("out.txt", "other.txt"), "allow.files"),
        (tagged("a").replace("out.txt", "agent.yaml"), "agent's own"),
        #[cfg(feature = "sql")]
        (through("type: sql_out, table: t, url: 'sqlite://other.db'"), "allow.files"),
        #[cfg(feature = "sql")]
        (through("type: sql_out, table: t, url: 'sqlite://data/queues.db'"), "agent's own"),
    ] {
        assert!(fleet.push_in_vain(&flow, &[]).contains(cause), "{cause}");
        assert!(fleet.push_ending(1, &flow, &["--dry-run"]).to_string().contains(cause), "{cause}");
    }
    fleet.push(&tagged("${SITE}"), &[]);
    assert_eq!(feed(&device, "x"), "north x");
}

#[test]
fn a_pushed_flow_cannot_take_or_change_the_management_link() {
    let (fleet, device, _) = at_version_ten();
    let rival = uplink(&format!("url: '{}', client_id: gw-fleet", fleet.url));
    assert!(fleet.push_in_vain(&rival, &[]).contains("the management link uses client id `gw-fleet`"));
    let settings = format!("fleet: {{ {} }}\n{}", dead_url(), tagged("a"));
    assert!(fleet.push_in_vain(&settings, &[]).contains("unknown key `fleet`"));
    assert_eq!(feed(&device, "x"), "ten x");
    assert_eq!(fleet.broker.log().matches("Sending CONNACK to gw-fleet").count(), 1);
}

#[test]
fn a_devices_secrets_never_reach_the_broker_and_a_flow_that_holds_one_is_not_sent() {
    let fleet = Fleet::new();
    let (mut device, mut wire) =
        (fleet.device_with("gw", "allow: { files: [.], env: [TOKEN] }"), fleet.broker.watch("weirgate/#"));
    fleet.start(&mut device, &[("TOKEN", "hunter22")]);
    feed(&device, "1");
    fleet.push_ending(0, &tagged("${TOKEN}"), &["--dry-run"]);
    assert!(fleet.push_in_vain(&through("type: parse, format: '${TOKEN}'"), &[]).contains("${TOKEN}"));
    let flow = uplink(&format!("{}, username: gw, password: '${{TOKEN}}'", dead_url()));
    fleet.push(&flow, &[]);
    fleet.json(&["on", "gw", "status"]);
    fleet.json(&["on", "gw", "flow", "show"]);
    fleet.push(&tagged("a").replace("out.txt", "'in.txt/${TOKEN}/out.txt'"), &[]);
    device.append("in.txt", "2\n");
    wait_until("the error names the variable", || device.status().to_string().contains("in.txt/${TOKEN}"));
    assert!(fleet.listed("gw")["health"].to_string().contains("in.txt/${TOKEN}"));
    fleet.desk.write("plain.yaml", flow.replace("${TOKEN}", "hunter22"));
    let ran = fleet.cli(&["push", "plain.yaml", "--to", "all"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("cloud.password` is written out"), "{ran:?}");
    fleet.broker.peer().publish("weirgate/end", "end");
    let seen: Vec<_> = std::iter::repeat_with(|| text(&wire.receive().payload)).take_while(|it| it != "end").collect();
    assert!(seen.len() > 10 && !(seen.concat() + &device.log()).contains("hunter22"));
}
