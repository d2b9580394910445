use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::back_end::BackEnd;
use super::{Fleet, dead_url, feed, tagged, uplink};
use crate::support::{Agent, Peer, retained, text, wait_until};

#[test]
fn the_local_commands_work_on_a_remote_device() {
    let fleet = Fleet::new();
    let device = fleet.started("gw");
    let on = |arguments: &[&str]| fleet.json(&[&["on", "gw"], arguments].concat());
    assert_eq!(on(&["status"])["processors"][1]["name"], "step");
    assert_eq!(on(&["stop", "out"])["held"], json!(["out"]));
    device.append("in.txt", "1\n2\n");
    wait_until("both are queued", || device.queued("out") == 2);
    assert_eq!(on(&["queue", "peek", "out"])[1]["content"], "own 2");
    assert_eq!(on(&["queue", "purge", "out", "--yes"])["records"], 2);
    on(&["start", "out"]);
    assert_eq!(fleet.cli(&["on", "gw", "log-level", "debug"]).code, Some(0));
    assert_eq!(on(&["flow", "show"])["text"], tagged("own"));
    assert!(device.log().contains("DEBUG"));
    device.write("flow.yaml", tagged("edited"));
    on(&["reload"]);
    let mut tap = fleet.command(&["on", "gw", "tap", "step", "-n", "1"]).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the tap has seen a record", || !feed(&device, "3").is_empty() && tap.try_wait().unwrap().is_some());
    assert!(text(&tap.wait_with_output().unwrap().stdout).ends_with("success edited 3\n"));
    let ran = fleet.cli(&["on", "gw", "stop", "stepp"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("did you mean `step`"), "{ran:?}");
    let ran = fleet.cli(&["on", "absent", "--timeout", "100ms", "status"]);
    assert!(ran.code == Some(1) && ran.stderr.contains("absent does not answer"), "{ran:?}");
}

#[test]
fn a_record_far_larger_than_a_message_is_exported_whole() {
    let fleet = Fleet::new();
    let content: Vec<_> = (0..2_000_000).map(|_| fastrand::u8(..)).collect();
    let mut device = fleet.device_with("gw", "");
    device
        .write("flow.yaml", uplink(&dead_url()).replace("[in.txt]", "[big.bin], format: whole, complete_after: 10ms"));
    device.write("big.bin", &content);
    fleet.start(&mut device, &[]);
    wait_until("it is queued", || device.queued("cloud") == 1);
    assert!(fleet.json(&["on", "gw", "queue", "peek", "cloud"])[0]["content_file"].is_string());
    let exported = fleet.json(&["on", "gw", "queue", "export", "cloud"]);
    assert!(STANDARD.decode(exported["content_base64"].as_str().unwrap()).unwrap() == content);
}

fn answer(answers: &mut Peer) -> Value {
    serde_json::from_slice(&answers.receive().payload).unwrap()
}

/// The variables that make a program's wall clock start in 1970.
fn in_1970() -> [(&'static str, String); 3] {
    [
        ("LD_PRELOAD", crate::support::libfaketime()),
        ("FAKETIME", "@1970-01-02 00:00:00".into()),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
    ]
}

#[test]
fn a_command_takes_effect_once_even_in_1970_and_with_the_database_set_aside() {
    let (fleet, clock) = (Fleet::new(), in_1970());
    let clock = clock.each_ref().map(|(name, value)| (*name, value.as_str()));
    let mut device = fleet.device_with("gw", "");
    fleet.start(&mut device, &clock);
    assert!(fleet.json(&["on", "gw", "status"])["time"].as_str().unwrap().starts_with("1970"));
    fleet.push(&uplink(&dead_url()), &[]);
    let mut commands = fleet.broker.watch("weirgate/devices/gw/command");
    fleet.json(&["on", "gw", "queue", "purge", "cloud", "--yes"]);
    let purge = [commands.receive(), commands.receive()][1].payload.clone();
    assert!(text(&purge).contains("queue_purge"));
    device.append("in.txt", "1\n");
    let replay = |device: &Agent, refusal: &str| {
        wait_until("a record is queued", || device.queued("cloud") == 1);
        fleet.broker.peer().send(retained("weirgate/devices/gw/command", &purge));
        wait_until(refusal, || device.log().contains(refusal));
        assert_eq!(device.queued("cloud"), 1);
    };
    replay(&device, "it was carried out before");
    device.stop().write("data/queues.db", "damaged ".repeat(1000));
    fleet.start(&mut device, &clock);
    assert_ne!(device.status()["storage"]["damage"], json!([]));
    replay(&device, "its session is over");
    assert_eq!(fleet.json(&["on", "gw", "queue", "purge", "cloud", "--yes"])["records"], 1);
}

#[test]
fn a_command_needs_a_trusted_signature_this_device_and_a_session_and_cannot_bring_a_flow() {
    let fleet = Fleet::new();
    let (device, mut answers) = (fleet.started("gw"), fleet.broker.watch("weirgate/devices/gw/answer"));
    fleet.desk.json(&["fleet", "keygen", "stranger"]);
    let [ours, stranger] = ["ops.key", "stranger.key"].map(|key| BackEnd::new(&fleet, key));
    let mut peer = fleet.broker.peer();
    let mut ask = |signer: &BackEnd, body: Value| {
        peer.publish("weirgate/devices/gw/command", body.to_string());
        peer.publish("weirgate/devices/gw/command", signer.sign("command", &body));
        answer(&mut answers)
    };
    let session = ask(&ours, json!({ "device": "gw", "id": "1", "ask": "hello" }))["session"].clone();
    let stop = json!({ "command": { "command": "processor_stop", "processor": "out" } });
    let apply = json!({ "command": { "command": "flow_apply", "text": tagged("bad") } });
    for (signer, to, session, what, cause) in [
        (&stranger, "gw", &session, &stop, "not trusted"),
        (&ours, "other", &session, &stop, "another device"),
        (&ours, "gw", &Value::Null, &stop, "session is over"),
        (&ours, "gw", &session, &apply, "must come as a push"),
    ] {
        let answer = ask(signer, json!({ "device": to, "session": session, "id": cause, "ask": what }));
        assert!(answer["text"].as_str().unwrap().contains(cause), "{answer}");
    }
    assert_eq!(feed(&device, "x"), "own x");
    let answer = ask(&ours, json!({ "device": "gw", "session": session, "id": "2", "ask": stop }));
    assert_eq!(answer["text"], r#"{"ok":["out"]}"#);
}

#[test]
fn what_a_device_reports_cannot_steer_a_terminal_or_spoil_the_list() {
    let fleet = Fleet::new();
    let (_device, trick) = (fleet.started("gw"), "\u{1b}[2J\nforged");
    let status = json!({ "agent": "0", "labels": { "a": trick }, "refused": trick, "health": { "problems": [trick] } });
    let mut peer = fleet.broker.peer();
    peer.send(retained("weirgate/devices/odd/status", status.to_string()));
    peer.send(retained("weirgate/devices/broken/status", "{"));
    let shown = fleet.cli(&["list"]).stdout;
    assert!(
        shown.matches("forged").count() == 3 && !shown.contains('\u{1b}') && !shown.contains("\nforged"),
        "{shown}"
    );
    assert!(shown.contains("\ngw "), "{shown}");
}

#[test]
fn a_record_is_found_followed_and_replayed_from_afar_and_the_audit_log_names_the_key() {
    let fleet = Fleet::new();
    let (device, version) = (fleet.started("gw"), fleet.push(&tagged("pushed"), &[]));
    let on = |arguments: &[&str]| fleet.json(&[&["on", "gw"], arguments].concat());
    assert_eq!([feed(&device, "1"), feed(&device, "2")], ["pushed 1", "pushed 2"]);
    let search = ["provenance", "search", "--kind", "send", "--when", "'1' in this"];
    let sent = crate::support::wait_for("it was sent", || on(&search).get(0).cloned());
    let id = sent["id"].as_str().unwrap();
    assert_eq!(
        [&sent["flow_version"], &on(&["provenance", "show", id])["record"]["content"]],
        [&json!(version), &json!("pushed 1")]
    );
    let replayed = on(&["provenance", "replay", id]);
    wait_until("it is sent again", || device.lines("out.txt") == ["pushed 1", "pushed 2", "pushed 1"]);
    assert_eq!(on(&["provenance", "lineage", id])["records"][0]["children"], replayed["ids"]);
    let audit = on(&["audit"]);
    assert!(
        audit[0]["what"].to_string().contains("provenance_replay")
            && audit[1]["what"] == format!("push of version {version}")
    );
    assert!(
        audit.as_array().unwrap().iter().all(|change| change["who"].as_str().unwrap().starts_with("fleet key ")),
        "{audit}"
    );
}
