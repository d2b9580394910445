use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::{Fleet, feed, tagged, wait_for_version};
use crate::support::{Agent, Ran, program};

#[test]
fn keygen_keeps_the_private_key_private_and_replaces_none() {
    let desk = Agent::new("");
    desk.json(&["fleet", "keygen", "ops.2027"]);
    assert_eq!(desk.path("ops.2027.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (key, again) = (desk.read("ops.2027.key"), desk.cli(&["fleet", "keygen", "ops.2027"]));
    assert!(again.code == Some(2) && again.stderr.contains("exists") && desk.read("ops.2027.key") == key, "{again:?}");
    let derived =
        Ran::of(Command::new(program("openssl")).args(["pkey", "-pubout", "-in"]).arg(desk.path("ops.2027.key")));
    assert_eq!(derived.stdout, desk.read("ops.2027.pub"));
}

#[test]
fn keys_and_flows_saved_on_windows_work_and_make_the_same_bundle() {
    let fleet = Fleet::new();
    let as_on_windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let flow = tagged("new") + "\n";
    ["ops.key", "ops.pub"].iter().for_each(|name| fleet.desk.write(name, as_on_windows(fleet.desk.read(name) + "\n")));
    let device = fleet.started("gw");
    fleet.push(&as_on_windows(flow.clone()), &[]);
    assert_eq!(feed(&device, "x"), "new x");
    fleet.push(&flow, &["--no-wait"]);
    let history = fleet.json(&["history"]);
    assert_eq!(history[0]["bundle"], history[1]["bundle"]);
}

#[test]
fn mistakes_in_keys_and_settings_are_named() {
    let fleet = Fleet::new();
    let url = format!("url: '{}'", fleet.url);
    for (settings, cause) in [
        (format!("fleet: {{ {url} }}"), "`trusted_keys` is missing"),
        (format!("fleet: {{ {url}, trusted_keys: [] }}"), "no key is trusted"),
        (format!("fleet: {{ {url}, trusted_key: ops.pub }}"), "did you mean `trusted_keys`"),
        (format!("fleet: {{ {url}, trusted_keys: ops.key }}"), "is a private key"),
        (format!("fleet: {{ {url}, trusted_keys: flow.yaml }}"), "holds no Ed25519 public key"),
        (format!("fleet: {{ {url}, trusted_keys: ops.pub, prefix: 'a/#' }}"), "a prefix has"),
        (format!("fleet: {{ {url}, trusted_keys: ops.pub, will: {{ topic: a }} }}"), "last will"),
        ("fleet: { connection: hq, trusted_keys: ops.pub }".into(), "no connection named `hq`"),
    ] {
        let device = fleet.device_with("gw", &settings);
        device.write("ops.key", fleet.desk.read("ops.key"));
        let ran = device.cli(&["run"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{cause}: {ran:?}");
    }
    for (arguments, cause) in [
        (&["rollback", "--key", "ops.pub"][..], "is a public key"),
        (&["rollback"], "no push to take back"),
        (&["list", "--url", "mqtt://ops:hunter2@127.0.0.1"], "cannot hold a login"),
        (&["revoke", "ops.pub"], "your own key"),
    ] {
        let ran = fleet.cli(arguments);
        assert!(ran.code == Some(2) && ran.stderr.contains(cause) && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
}

#[test]
fn a_rotated_key_is_refused_and_a_device_that_was_off_follows_two_rotations() {
    let fleet = Fleet::new();
    let (mut device, mut late) = (fleet.started("gw"), fleet.started("late"));
    late.stop();
    let missed = fleet.push(&tagged("missed"), &["--to", "gw,late"]);
    for (old, new) in [("ops", "second"), ("second", "third")] {
        fleet.desk.json(&["fleet", "keygen", new]);
        let summary = fleet.json(&["rotate", &format!("{new}.key"), "--key", &format!("{old}.key")]);
        assert_eq!(summary["devices"]["gw"]["state"], "done");
    }
    wait_for_version(late.start(), missed, false);
    fleet.start(device.kill(), &[]);
    for old in ["ops.key", "second.key"] {
        assert!(fleet.push_in_vain(&tagged("bad"), &["--key", old]).contains("does not trust"));
    }
    assert!(fleet.cli(&["on", "late", "status"]).stderr.contains("not trusted"));
    assert_eq!([feed(&device, "x"), feed(&late, "x")], ["missed x", "missed x"]);
    fleet.json(&["rollback", &missed.to_string(), "--key", "third.key", "--trial", "0s"]);
}

#[test]
fn a_second_operator_can_be_trusted_and_revoked_and_history_is_not_taken_on_faith() {
    let fleet = Fleet::new();
    let device = fleet.started("gw");
    fleet.desk.json(&["fleet", "keygen", "second"]);
    fleet.json(&["trust", "second.pub"]);
    let theirs = fleet.push(&tagged("theirs"), &["--key", "second.key"]).to_string();
    let ran = fleet.cli(&["rollback", &theirs]);
    assert!(ran.code == Some(2) && ran.stderr.contains("--signed-by"), "{ran:?}");
    fleet.json(&["rollback", "--signed-by", "second.pub"]);
    fleet.json(&["revoke", "second.pub"]);
    assert!(fleet.push_in_vain(&tagged("bad"), &["--key", "second.key"]).contains("does not trust"));
    assert_eq!(feed(&device, "x"), "own x");
}
