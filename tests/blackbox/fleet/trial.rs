use super::{
    ENDLESS, Fleet, TRIAL, dead_url, feed, standing, tagged, through, uplink, wait_for_rejection, wait_for_version,
};
use crate::support::{Agent, Proxy, wait_until};

const PARSING: &str = "type: parse, format: json";

fn started_on(fleet: &Fleet, flow: &str) -> Agent {
    let mut device = fleet.device_with("gw", "");
    device.write("flow.yaml", flow);
    fleet.start(&mut device, &[]);
    device
}

#[track_caller]
fn on_trial(fleet: &Fleet, device: &Agent, flow: &str, trial: &str) -> u64 {
    let version = fleet.push(flow, &["--trial", trial, "--no-wait"]);
    wait_for_version(device, version, true);
    version
}

#[test]
fn a_flow_that_fails_on_its_data_goes_back_by_itself_and_loses_nothing() {
    let fleet = Fleet::new();
    let device = fleet.started("gw");
    let version = on_trial(&fleet, &device, &through(PARSING), ENDLESS);
    device.append("in.txt", "text\n".repeat(20));
    let reason = wait_for_rejection(&device, version);
    assert!(reason.starts_with("20 of 20 records became dead letters, such as in step: "), "{reason}");
    assert_eq!(fleet.json(&["on", "gw", "queue", "retry"])["records"], 20);
    wait_until("the old flow has dealt with them", || device.lines("out.txt") == ["own text"; 20]);
}

#[test]
fn a_flow_that_fails_on_recent_input_never_starts() {
    let fleet = Fleet::new();
    let device = fleet.started("gw");
    feed(&device, "text");
    let reason = fleet.push_in_vain(&through(PARSING), &["--trial", ENDLESS]);
    assert!(reason.contains("fails on 1 of 1 recent records") && !device.log().contains("on trial"), "{reason}");
}

#[test]
fn input_that_the_old_flow_would_have_failed_too_is_not_held_against_the_new() {
    let fleet = Fleet::new();
    let device = started_on(&fleet, &through(PARSING));
    let version = on_trial(&fleet, &device, &through(PARSING).replace("out.txt", "new.txt"), "5s");
    device.append("in.txt", "text\n{}\n".repeat(20));
    wait_until("they have failed", || device.queued("dead_letters") == 20);
    wait_for_version(&device, version, false);
}

#[test]
fn a_retained_push_that_names_a_dead_broker_is_rolled_back_once_and_its_queue_is_delivered() {
    let fleet = Fleet::new();
    let version = fleet.push(&uplink(&dead_url()), &["--trial", TRIAL, "--no-wait"]);
    let (mut cloud, mut device) =
        (fleet.broker.watch("up"), started_on(&fleet, &uplink(&format!("url: '{}'", fleet.url))));
    wait_until("it is tried", || device.log().contains("is on trial"));
    device.append("in.txt", "1\n2\n");
    assert!(wait_for_rejection(&device, version).starts_with("cloud: cannot connect to"));
    assert_eq!(cloud.distinct(2), ["1", "2"]);
    fleet.start(device.stop(), &[]);
    let listed = fleet.listed("gw");
    assert!(listed["origin"] == "local" && listed["rejected"][0]["version"] == version, "{listed}");
    assert_eq!(device.log().matches("is on trial").count(), 1);
}

#[test]
fn an_outage_that_was_there_before_is_no_reason_to_roll_back() {
    let (fleet, dead) = (Fleet::new(), dead_url());
    let device = started_on(&fleet, &uplink(&dead));
    device.append("in.txt", "1\n");
    fleet.push(&uplink(&format!("{dead}, retain: true")), &["--trial", "1s"]);
    fleet.push(&uplink(&dead).replace("cloud:", "hq:"), &["--trial", "1s"]);
    assert_eq!(device.queued("cloud"), 1);
}

#[test]
fn a_trial_is_not_passed_while_the_management_link_is_down() {
    let fleet = Fleet::new();
    let proxy = Proxy::to(fleet.broker.port);
    let device = fleet
        .started_with("gw", &format!("fleet: {{ url: '{}', trusted_keys: ops.pub, max_backoff: 100ms }}", proxy.url()));
    let version = on_trial(&fleet, &device, &tagged("new"), TRIAL);
    proxy.go_down();
    assert!(wait_for_rejection(&device, version).starts_with("fleet: "));
    let missed = fleet.push(&tagged("later"), &["--no-wait"]);
    proxy.restore();
    wait_for_version(&device, missed, false);
}

#[test]
fn a_new_rule_expires_nothing_until_its_flow_is_confirmed() {
    let (fleet, dead) = (Fleet::new(), dead_url());
    let device = started_on(&fleet, &uplink(&dead));
    let lines = |count| (0..count).map(|_| format!("{:032x}\n", fastrand::u128(..))).collect::<String>();
    device.append("in.txt", lines(5000));
    wait_until("all is queued", || device.queued("cloud") == 5000);
    let harsh = uplink(&format!("{dead}, max_age: 10ms, latest_by: '1', max_size: 32 KiB, when_full: drop_oldest"));
    on_trial(&fleet, &device, &harsh, ENDLESS);
    device.append("in.txt", lines(10));
    wait_until("the new lines are held back", || device.status()["queues"].to_string().contains("\"full\":true"));
    assert_eq!(device.queued("cloud"), 5000);
    fleet.json(&["rollback"]);
    wait_until("all is still there", || device.queued("cloud") == 5010);
    fleet.push(&uplink(&format!("{dead}, max_age: 10ms")), &["--trial", "1s"]);
    wait_until("the confirmed rule is in force", || device.queued("cloud") == 0);
}

#[test]
fn the_state_from_before_a_trial_comes_back_after_a_rollback_and_after_a_crash() {
    let fleet = Fleet::new();
    let mut device = started_on(&fleet, &through("type: dedupe, key: this"));
    feed(&device, "seen");
    for (round, is_killed) in [("1", false), ("2", true)] {
        on_trial(&fleet, &device, &through("type: dedupe, key: this | length"), ENDLESS);
        assert_eq!(feed(&device, "seen"), "seen");
        match is_killed {
            true => fleet.start(device.kill(), &[]),
            false => drop(fleet.json(&["rollback"])),
        }
        assert_eq!(feed(&device, &format!("seen\n{round}")), round);
    }
}

#[test]
fn a_trial_gives_way_to_a_newer_push_and_starts_again_after_a_clean_stop() {
    let fleet = Fleet::new();
    let mut device = fleet.started("gw");
    let version = on_trial(&fleet, &device, &tagged("first"), ENDLESS);
    assert_eq!(device.cli(&["reload", "--local"]).code, Some(2));
    wait_for_version(device.stop().start(), version, true);
    fleet.push(&tagged("second"), &[]);
    assert_eq!((feed(&device, "x"), standing(&device)["rejected"].to_string()), ("second x".into(), "[]".into()));
}

#[test]
fn records_that_a_transform_has_gathered_on_trial_come_out_once_after_a_rollback() {
    let fleet = Fleet::new();
    let merging = |count| through(&format!("type: merge, count: {count}, age: 1h"));
    let device = started_on(&fleet, &merging(3));
    let gather = |line: &str| {
        let before = device.processor("step")["records_in"].as_u64();
        device.append("in.txt", format!("{line}\n"));
        wait_until("it is gathered", || device.processor("step")["records_in"].as_u64() > before);
    };
    gather("before");
    on_trial(&fleet, &device, &merging(100), ENDLESS);
    gather("during");
    fleet.json(&["rollback"]);
    gather("after");
    wait_until("the three come out", || device.lines("out.txt") == ["before", "during", "after"]);

    fleet.push(&tagged("plain"), &[]);
    on_trial(&fleet, &device, &merging(100), ENDLESS);
    gather("last");
    fleet.json(&["rollback"]);
    wait_until("the departing merge lets it go", || device.lines("out.txt")[3..] == ["last"]);
}
