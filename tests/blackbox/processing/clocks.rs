//! The wall clock is stepped under a running agent by libfaketime. The monotonic one is left alone.

use std::fs;

use super::*;
use crate::support::{Mosquitto, Proxy, libfaketime};

/// `setting` is an offset in seconds, such as `+3600`.
fn set_clock(agent: &Agent, setting: &str) {
    agent.write("clock.new", setting);
    fs::rename(agent.path("clock.new"), agent.path("clock")).unwrap();
}

fn start_with_clock(agent: &mut Agent, setting: &str) {
    set_clock(agent, setting);
    let file = agent.path("clock");
    agent.start_with(&[
        ("LD_PRELOAD", &libfaketime()),
        ("FAKETIME_TIMESTAMP_FILE", file.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ]);
}

#[test]
fn a_reading_whose_commit_is_still_gathering_counts_in_the_window_of_its_arrival() {
    let window = "type: window, size: 1s, fields: {first: 'first(attr.time | unix)'}";
    let mut agent = Agent::new(&format!(
        "processors:
  ticks: {{type: generate, every: 50ms, content: x}}
  step: {{from: ticks, {window}}}
  out: {{type: file_out, from: step, path: out.jsonl}}"
    ));
    agent.start();
    // A busy machine may hold a reading up for longer than a timer waits, but not in each of several seconds.
    let is_right = |window: &Value| {
        let start: weirgate::core::Timestamp = window["start"].as_str().unwrap().parse().unwrap();
        window["first"].as_f64().unwrap() >= start.as_second() as f64
    };
    wait_until("four windows in a row hold only their own readings", || {
        records(&agent, "out.jsonl").windows(4).any(|four| four.iter().all(is_right))
    });
}

fn now() -> i64 {
    weirgate::core::Timestamp::now().as_second()
}

#[test]
fn readings_from_before_the_clock_was_set_are_marked_then_corrected_and_do_not_expire() {
    let broker = Mosquitto::start();
    let (uplink, mut reader) = (Proxy::to(broker.port), broker.watch("up/#"));
    uplink.go_down();
    let mut agent = Agent::new(&format!(
        "processors:
  lines: {{type: file_in, paths: [in.txt]}}
  up: {{type: mqtt_out, from: lines, url: '{}', max_age: 1h,
    topic: 'up/{{{{ attr.time | unix }}}}/{{{{ attr.clock_unset is defined }}}}'}}",
        uplink.url()
    ));
    let (began, in_1970) = (now(), format!("-{}", now() - 100));
    for (run, line) in (1..).zip(["earlier run\n", "this run\n"]) {
        agent.kill().append("in.txt", line);
        start_with_clock(&mut agent, &in_1970);
        wait_until("the reading is queued", || agent.queued("up") == run);
    }
    set_clock(&agent, "+0");
    agent.append("in.txt", "synced\n");
    wait_until("the reading is queued", || agent.queued("up") == 3);
    // The sink holds a page that it has read for a second at most.
    std::thread::sleep(std::time::Duration::from_millis(1200));
    uplink.restore();
    for (line, is_marked) in reader.lines(3).iter().zip([true, false, false]) {
        let [_, time, mark, ..] = line.split(['/', ' ']).collect::<Vec<_>>()[..] else { panic!("{line}") };
        let expected = if is_marked { 100..=200 } else { began..=now() };
        assert!(expected.contains(&time.parse().unwrap()) && mark == is_marked.to_string(), "{line}");
    }
}

#[test]
fn steps_of_an_hour_either_way_time_out_no_connection_and_hasten_no_timer() {
    let broker = Mosquitto::start();
    let (link, mut reader, mut writer) = (Proxy::to(broker.port), broker.watch("out"), broker.peer());
    let mut agent = Agent::new(&format!(
        "connections:\n  site: {{url: '{}'}}\nprocessors:
  readings: {{type: mqtt_in, connection: site, topics: [in]}}
  step: {{type: alarm, from: readings, silence: 30m}}
  out: {{type: mqtt_out, from: [readings, step], connection: site, topic: out, when_full: hold}}",
        link.url()
    ));
    start_with_clock(&mut agent, "+0");
    crate::mqtt::wait_until_healthy(&agent, "readings");
    for (taken, offset) in (1..).zip(["+0", "+3600", "-3600", "+0"]) {
        set_clock(&agent, offset);
        writer.publish("in", offset);
        assert_eq!(reader.lines(1), [format!("out {offset}")]);
        wait_until_taken(&agent, taken);
    }
    assert_eq!((link.connections(), &agent.processor("step")["records_out"]), (1, &0.into()));
}

#[test]
fn after_a_jump_of_eight_hours_and_back_windows_go_on_and_count_every_record() {
    let mut agent = following("type: window, size: 2s, fields: {n: count()}");
    start_with_clock(&mut agent, "+0");
    for (taken, offset) in (1..).zip(["+0", "+28800", "+0"]) {
        set_clock(&agent, offset);
        agent.append("in.jsonl", "1\n");
        wait_until_taken(&agent, taken);
    }
    let windows = wait_for_output(&agent, 3);
    let hours_ahead = |window: &Value| {
        (window["end"].as_str().unwrap().parse::<weirgate::core::Timestamp>().unwrap().as_second() - now() + 1800)
            / 3600
    };
    assert_eq!(
        windows.iter().map(|it| (hours_ahead(it), it["n"].as_u64().unwrap())).collect::<Vec<_>>(),
        [(0, 1), (8, 1), (0, 1)]
    );
    assert_eq!(agent.processor("step")["counters"]["realigned"], 1);
}

#[test]
fn a_reading_whose_window_has_closed_is_counted_as_late_and_kept() {
    let mut agent = following("type: window, size: 10s, time: 1700000000 + this, fields: {n: count()}");
    agent.write("in.jsonl", "1\n2\n11\n3\n");
    assert_eq!(wait_for_output(agent.start(), 1)[0]["n"], 2);
    wait_until("it is counted", || agent.processor("step")["counters"]["late"] == 1);
    wait_until("it is a dead letter", || agent.queued("dead_letters") == 1);
}
