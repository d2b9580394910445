//! Values that other agents have changed on the way, through a transform and a stored queue.

use crate::support::{Agent, wait_until};

/// `dedupe` reads a stored queue, and so does the sink.
fn flow(source: &str, reader: &str) -> Agent {
    Agent::new(&format!(
        "processors:
  input: {{ type: file_in, paths: [input], {source} }}
  read: {{ from: input, {reader} }}
  once: {{ type: dedupe, from: read, key: attr.id }}
  copy: {{ type: set, from: once, fields: {{ copy: this.v }} }}
  out: {{ type: stdout, from: copy }}"
    ))
}

#[test]
fn long_integers_keep_every_digit() {
    let mut agent = flow("follow: false", "type: parse, format: json");
    let numbers = ["9007199254740993", "18446744073709551615", "-9223372036854775808", "123456789012345678901234567"];
    agent.write("input", numbers.map(|number| format!("{{\"v\":{number}}}\n")).concat());
    assert_eq!(agent.run_job().lines("stdout"), numbers.map(|number| format!(r#"{{"v":{number},"copy":{number}}}"#)));
}

#[test]
fn nan_and_infinity_leave_as_null_are_counted_and_hold_nothing_up() {
    let mut agent = flow("follow: true", "type: parse, format: json");
    agent.write("input", "{\"v\":1.5}\n{\"v\":NaN}\n{\"v\":-Infinity}\n{\"v\":2}\n");
    agent.start();
    wait_until("all four are out", || agent.lines("stdout").len() == 4);
    assert_eq!(agent.lines("stdout"), ["1.5", "null", "null", "2"].map(|v| format!(r#"{{"v":{v},"copy":{v}}}"#)));
    assert_eq!(agent.status()["non_finite_as_null"], 4);
    assert!(agent.stop().dead_letters().is_empty());
}

#[test]
fn a_decimal_comma_is_read_and_an_ambiguous_number_follows_the_setting() {
    let run = |setting: &str| {
        let mut agent =
            flow("follow: false, format: whole, complete_after: 0s", &format!("type: split, format: csv{setting}"));
        agent.write("input", "t;v\n1;12,5\n2;1.234,5\n3;1.234\n4;1,234\n");
        agent.start().wait();
        let value = |line: &String| serde_json::from_str::<serde_json::Value>(line).unwrap()["copy"].to_string();
        (agent.lines("stdout").iter().map(value).collect::<Vec<_>>().join(" "), agent.dead_letters())
    };
    assert_eq!(run(", decimal: comma"), ("12.5 1234.5 1234 1.234".into(), vec![]));
    assert_eq!(run(", decimal: point"), ("12.5 1234.5 1.234 1234".into(), vec![]));
    let (values, dead) = run("");
    assert_eq!((values.as_str(), dead.len()), ("12.5 1234.5", 2));
    let reason = "line 4: in `v`, `1.234` could be 1.234 or 1234; set `decimal` to `point` or `comma`";
    assert_eq!(dead[0]["attributes"]["error"], reason);
}
