//! `weirgate test`.

use super::*;
use crate::support::Ran;

const FLOW: &str = "processors:
  sensors: {type: mqtt_in, url: 'mqtt://${BROKER}', topics: ['s/{device}']}
  reading: {type: parse, from: sensors, format: json}
  hourly: {type: window, from: reading, key: attr.device, size: 1h, fields: {f: max(temp * 1.8 + vars.zero)}}
  slow: {type: throttle, from: hourly, records: 1, per: 1m}
  up: {type: mqtt_out, from: slow, url: 'mqtt://${BROKER}', topic: '{{ agent.id }}/{{ device }}'}";

fn test(steps: &str) -> Ran {
    let agent = Agent::new(FLOW);
    agent.write(
        "flow.test.yaml",
        format!("env: {{BROKER: 127.0.0.1}}\nvars: {{zero: 32}}\ntests:\n  it works:\n{steps}"),
    );
    let ran = agent.cli(&["test"]);
    assert!(!agent.path("data").exists());
    ran
}

#[test]
fn days_pass_at_once_and_timers_fire_when_they_are_due() {
    let ran = test(
        "    - {send: {temp: 21}, topic: s/a}
    - wait: 1s
    - {send: {temp: 0}, topic: s/b}
    - wait: 59m58s
    - expect: {}
    - wait: 1s
    - expect: {up: [{}]}
    - wait: 300d
    - expect: {up: [{}]}
    - set_clock: 2030-01-01T00:00:00Z
    - {send: {temp: 21}, topic: s/a}
    - {send: {temp: 0}, topic: s/b}
    - end: true
    - expect:
        up:
          - {topic: gateway/a, content: {f: 69.8, device: a, start: 2030-01-01T00:00:00Z, end: 2030-01-01T01:00:00Z}}
          - {includes: {f: 32}, attributes: {device: b}}",
    );
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(0), "ok   it works\n1 test passed\n"), "{ran:?}");
}

#[test]
fn a_difference_is_shown_field_by_field_with_its_place_and_time() {
    let ran = test(
        "    - {send: {temp: 21}, topic: s/a}\n    - wait: 1h\n    - expect: {up: [{includes: {f: 70}}, {topic: x}]}",
    );
    let expected = r#"FAIL it works
     flow.test.yaml:7: 1h after the start
     up:
     - including {"f":70}
     + gateway/a {"device":"a","start":"2027-01-01T00:00:00Z","end":"2027-01-01T01:00:00Z","f":69.80000000000001}
         f: expected 70, got 69.80000000000001
     - x
0 tests passed
"#;
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(1), expected));
}

#[test]
fn a_dead_letter_that_was_not_expected_fails_the_test() {
    let ran = test("    - {send: oops, topic: s/a}");
    assert!(ran.code == Some(1) && ran.stdout.contains("+ reading: not JSON"), "{ran:?}");
}

#[test]
fn a_mistake_in_a_test_is_pointed_at() {
    for (step, message) in [
        ("{send: 1, topic: x}", "does not subscribe to `x`"),
        ("{send: 1, from: sensor}", "did you mean `sensors`"),
        ("{expect: {op: []}}", "no sink `op`"),
        ("{send: 1, wait: 1s}", "a step has one of"),
        ("{wiat: 1s}", "did you mean `wait`"),
    ] {
        let ran = test(&format!("    - {step}"));
        assert!(
            ran.code == Some(2) && ran.stderr.contains(message) && ran.stderr.contains("flow.test.yaml:5"),
            "{ran:?}"
        );
    }
}

#[test]
fn the_tests_beside_the_examples_pass() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/configs")).unwrap();
    let paths: Vec<_> =
        files.map(|file| file.unwrap().path().display().to_string()).filter(|it| it.ends_with(".test.yaml")).collect();
    let ran = Agent::new("").cli(&["test"].into_iter().chain(paths.iter().map(String::as_str)).collect::<Vec<_>>());
    assert!(ran.code == Some(0) && ran.stdout.lines().count() > 7, "{ran:?}");
}
