use std::fs;

use super::{ENDLESS, Fleet, feed, standing, tagged, through, wait_for_rejection, wait_for_version};
use crate::support::{Agent, wait_until};

/// A device whose last good flow is a pushed one, with a fail point armed.
fn armed(fleet: &Fleet, id: &str, point: &str) -> Agent {
    let mut device = fleet.device_with(id, "");
    device.start();
    wait_until("it has the old flow", || device.log().contains("is confirmed"));
    fleet.start(device.stop(), &[("WEIRGATE_FAILPOINT", point)]);
    device
}

/// With no broker, so that it shows what it had on its disk.
#[track_caller]
fn assert_restarts_with(device: &mut Agent, tag: &str, version: u64) {
    let standing = standing(device.start());
    assert!(standing["version"] == version && standing["on_trial"] == false, "{standing}");
    assert_eq!(feed(device, "x"), format!("{tag} x"));
}

#[test]
fn a_kill_at_each_step_of_an_apply_ends_with_the_old_or_the_new_flow_and_an_honest_status() {
    // The point, and then whether the new flow is kept, or else whether it is rejected.
    let steps = [
        ("fleet.fetched:1", false, false),
        ("fleet.before_ledger:1", false, false),
        ("fleet.marked:1", false, true),
        ("fleet.on_trial:1", false, true),
        ("fleet.judged:1", false, true),
        ("fleet.before_ledger:2", false, true),
        ("fleet.before_copy:1", true, false),
        ("fleet.confirmed:1", true, false),
    ];
    let mut fleet = Fleet::new();
    let old = fleet.push(&tagged("old"), &["--no-wait"]);
    let arm = |(at, (point, ..)): (usize, &(&str, _, _))| armed(&fleet, &format!("gw-{at}"), &format!("{point}:crash"));
    let mut devices: Vec<_> = steps.iter().enumerate().map(arm).collect();
    let new = fleet.push(&tagged("new"), &["--trial", "100ms", "--no-wait"]);
    devices.iter_mut().for_each(|device| assert_eq!(device.wait().code(), None));
    fleet.broker.stop();
    for (device, (_, is_kept, _)) in devices.iter_mut().zip(steps) {
        let (tag, version) = if is_kept { ("new", new) } else { ("old", old) };
        assert_restarts_with(device, tag, version);
    }
    fleet.broker.resume();
    for (device, (_, _, is_rejected)) in devices.iter().zip(steps) {
        match is_rejected {
            true => assert!(wait_for_rejection(device, new).contains("crashed or lost power")),
            false => wait_for_version(device, new, false),
        }
    }
    let expected = steps.map(|(_, _, is_rejected)| (true, if is_rejected { old } else { new }));
    wait_until("the fleet is told the same", || {
        let listed = fleet.json(&["list"]);
        listed.as_array().unwrap().iter().map(|it| (it["online"] == true, it["version"].as_u64().unwrap())).eq(expected)
    });
}

#[test]
fn a_kill_while_going_back_or_rolling_back_ends_with_the_earlier_flow() {
    let mut fleet = Fleet::new();
    let old = fleet.push(&tagged("old"), &["--no-wait"]);
    let (mut failing, mut undoing) =
        (armed(&fleet, "a", "fleet.gone_back:1:crash"), armed(&fleet, "b", "fleet.undone:1:crash"));
    let bad = fleet.push(&through("type: parse, format: json"), &["--to", "a", "--trial", ENDLESS, "--no-wait"]);
    wait_for_version(&failing, bad, true);
    failing.append("in.txt", "text\n".repeat(20));
    fleet.push(&tagged("new"), &["--to", "b"]);
    let back = fleet.json(&["rollback", "--no-wait"])["version"].as_u64().unwrap();
    assert_eq!([failing.wait().code(), undoing.wait().code()], [None, None]);
    fleet.broker.stop();
    assert_restarts_with(&mut failing, "old", old);
    assert_restarts_with(&mut undoing, "old", back);
    assert_eq!(failing.queued("dead_letters"), 20);
}

#[cfg(feature = "field")]
#[test]
fn a_confirmed_flow_that_kills_the_agent_at_every_start_leaves_it_in_reach_of_a_rollback() {
    let fleet = Fleet::new();
    let mut device = fleet.started_with("gw", "allow: { files: [.], programs: [/bin/sh] }");
    let script = format!("until [ -e {} ]; do sleep 0.1; done; kill -9 $PPID", device.path("fatal").display());
    let flow = format!("exec_in, program: /bin/sh, args: [-c, '{script}']");
    let bad = fleet.push(&tagged("new").replace("file_in, paths: [in.txt]", &flow), &[]);
    device.write("fatal", "");
    let stuck = crate::support::wait_for("the fleet is told why", || {
        device.restart_if_ended();
        fleet.listed("gw")["stuck"].as_object().cloned()
    });
    assert!(stuck["version"] == bad && stuck["reason"].as_str().unwrap().contains("crashed"), "{stuck:?}");
    fleet.json(&["rollback", "--no-wait"]);
    device.append("in.txt", "x\n");
    wait_until("it has gone back", || device.restart_if_ended().read("out.txt") == "own x\n");
    assert!(standing(device.kill().start())["stuck"].is_null());
}

#[test]
fn after_power_cuts_in_a_row_a_flow_starts_late_and_is_not_rejected() {
    let fleet = Fleet::new();
    let mut device = fleet.started("gw");
    let version = fleet.push(&tagged("new"), &[]);
    (0..3).for_each(|_| assert_restarts_with(device.kill(), "new", version));
    assert_eq!(feed(device.kill().start(), "x"), "new x");
    assert!(device.log().contains("each of 3 starts") && standing(&device)["stuck"].is_null());
    assert_restarts_with(device.stop(), "new", version);
}

#[test]
fn a_full_disk_puts_a_push_off_and_does_not_reject_it() {
    let fleet = Fleet::new();
    fleet.push(&tagged("old"), &["--no-wait"]);
    let devices = [1, 2].map(|nth| armed(&fleet, &format!("gw-{nth}"), &format!("fleet.before_ledger:{nth}:full")));
    fleet.push(&tagged("new"), &[]);
    for device in &devices {
        assert!(device.log().contains("No space left"));
        assert_eq!(feed(device, "x"), "new x");
    }
}

#[test]
fn an_empty_or_torn_file_does_not_keep_a_device_from_starting_and_mending_itself() {
    let mut fleet = Fleet::new();
    let mut device = fleet.started("gw");
    let (old, new) = (fleet.push(&tagged("old"), &[]), fleet.push(&tagged("new"), &[]));
    fleet.broker.stop();
    let ledger = device.stop().read("data/fleet/ledger");
    for damaged in ["", &ledger[..ledger.len() / 2], &ledger.replace(&new.to_string(), "1")] {
        device.write("data/fleet/ledger", damaged);
        assert_restarts_with(&mut device, "new", new);
        device.stop();
    }
    let bundles = fs::read_dir(device.path("data/fleet/bundles")).unwrap().map(|entry| entry.unwrap().path());
    bundles
        .filter(|path| fs::read_to_string(path).unwrap().contains("'new "))
        .for_each(|it| fs::write(it, "").unwrap());
    assert_restarts_with(&mut device, "old", old);
    assert!(standing(&device)["stuck"]["reason"].as_str().unwrap().contains("is damaged"));
    fleet.broker.resume();
    wait_for_version(&device, new, false);

    device.stop();
    ["data/fleet/ledger", "data/fleet/ledger.copy", "flow.yaml"].iter().for_each(|name| device.write(name, ""));
    wait_for_version(device.start(), new, false);
    assert_eq!(feed(&device, "x"), "new x");
}
