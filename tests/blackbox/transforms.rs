use std::fs::File;
use std::io::{BufWriter, Write};

use crate::support::{Agent, wait_until};

#[test]
fn routes_lead_to_their_sinks_and_the_rest_to_the_dead_letters() {
    let mut agent = Agent::new(
        "processors:
  numbers: { type: generate, count: 5, content: '{{ attr.sequence }}' }
  read: { type: parse, from: numbers, format: number }
  sort: { type: route, from: read, routes: { high: this > 3, even: this is even }, every_match: true }
  high: { type: file_out, from: sort.high, path: high }
  even: { type: file_out, from: sort.even, path: even }",
    );
    agent.start().wait();
    assert_eq!([agent.lines("high"), agent.lines("even")], [["4", "5"], ["2", "4"]]);
    assert_eq!(agent.dead_letters().len(), 2);
}

#[test]
fn a_missing_field_fails_a_formula_and_is_counted_in_a_comparison() {
    let mut agent = Agent::new(
        "processors:
  lines: { type: file_in, paths: [input] }
  read: { type: parse, from: lines, format: key_value }
  warm: { type: filter, from: read, when: temp > 20 or tmep > 20 }
  scale: { type: set, from: warm, fields: { scaled: temp * gain } }
  out: { type: stdout, from: scale }",
    );
    agent.write("input", "temp=5\ntemp=30\ntemp=25 gain=2\n");
    agent.start();
    wait_until("the last is out", || agent.lines("stdout") == [r#"{"temp":25,"gain":2,"scaled":50}"#]);
    assert_eq!(agent.processor("warm")["never_seen"], serde_json::json!(["tmep"]));
    assert_eq!(agent.stop().dead_letters()[0]["attributes"]["error"], "in `temp * gain`: the record has no `gain`");
}

#[test]
fn dedupe_remembers_across_a_kill() {
    let mut agent = Agent::new(
        "processors:
  lines: { type: file_in, paths: [input] }
  once: { type: dedupe, from: lines, key: this }
  out: { type: stdout, from: once }",
    );
    agent.write("input", "a\nb\na\n");
    agent.start();
    wait_until("both are out", || agent.lines("stdout").len() == 2);
    agent.stop().append("input", "b\nc\n");
    agent.start();
    wait_until("the third is out", || agent.lines("stdout").len() == 3);
    agent.kill().append("input", "a\nb\nc\nd\n");
    agent.start();
    wait_until("the fourth is out", || agent.read("stdout").ends_with("d\n"));
    // The sink may send `c` again, having been killed before it was released.
    assert!(["a\nb\nc\nd\n", "a\nb\nc\nc\nd\n"].contains(&agent.read("stdout").as_str()));
    assert_eq!(agent.processor("once")["dropped"], 3);
}

#[test]
fn generate_resumes_its_count_after_a_kill_and_starts_over_once_it_has_finished() {
    let mut agent = Agent::new(
        "processors:
  ticks: { type: generate, every: 20ms, count: 60, content: '{{ attr.sequence }} {{ attr.id }}' }
  out: { type: stdout, from: ticks }",
    );
    agent.start();
    wait_until("some are out", || agent.lines("stdout").len() >= 5);
    let mut lines = agent.kill().run_job().lines("stdout");
    let first_run = lines.len();
    let mut seen = std::collections::HashSet::new();
    lines.retain(|line| seen.insert(line.clone()));
    let numbers: Vec<u32> = lines.iter().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!(numbers, (1..=60).collect::<Vec<_>>());
    assert_eq!(agent.run_job().lines("stdout").len(), first_run + 60);
}

#[test]
fn splitting_a_large_file_takes_little_memory() {
    const LINES: usize = 75_000;
    let mut agent = Agent::new(
        "processors:
  files: { type: file_in, paths: [input], format: whole, complete_after: 0s }
  lines: { type: split, from: files }
  short: { type: set, from: lines, content: '{{ this[:6] }}' }
  out: { type: stdout, from: short }",
    );
    agent.write("agent.yaml", "storage: { max_size: 8 GiB }");
    let (mut file, padding) = (BufWriter::new(File::create(agent.path("input")).unwrap()), "x".repeat(4000));
    for number in 0..LINES {
        writeln!(file, "{number:06}{padding}").unwrap();
        if number == 100 {
            writeln!(file, "{}", padding.repeat(15_000)).unwrap();
        }
    }
    drop(file);
    agent.start();
    wait_until("all lines are out", || agent.read("stdout").len() == LINES * 7);
    assert!(agent.lines("stdout").into_iter().eq((0..LINES).map(|number| format!("{number:06}"))));
    assert!(agent.usage("VmHWM") < 50 << 10, "{} KiB", agent.usage("VmHWM"));
    assert_eq!(agent.queued("dead_letters"), 1);
}
