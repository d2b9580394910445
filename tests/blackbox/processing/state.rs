use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use serde_json::json;

use super::*;

#[test]
fn window_sums_over_a_million_records_are_exact_after_twenty_kills() {
    const RECORDS: u64 = 1_000_000;
    let mut agent = Agent::new(
        "processors:
  rows: {type: file_in, paths: [in.csv], format: csv, follow: false}
  step: {type: window, from: rows, key: d, time: 1700000000 + t, size: 100s, fields: {n: count(), sum: sum(v)}}
  out: {type: file_out, from: step, path: out.jsonl}",
    );
    let (mut text, mut expected, mut random) = (String::from("d,t,v\n"), BTreeMap::new(), fastrand::Rng::with_seed(6));
    for at in 0..RECORDS {
        let (device, second, value) = (random.u64(..7), at / 100, random.u64(..1000));
        writeln!(text, "{device},{second},{value}").unwrap();
        let (count, sum) = expected.entry((device, second / 100)).or_insert((0, 0));
        (*count, *sum) = (*count + 1, *sum + value);
    }
    agent.write("in.csv", text);
    // Each kill comes when another 25th of the windows is out, wherever the agent is by then.
    for kill in 1..=20 {
        agent.start().wait_until_running();
        wait_until("it has got further", || agent.lines("out.jsonl").len() >= expected.len() * kill / 25);
        std::thread::sleep(Duration::from_millis(random.u64(..15)));
        agent.kill();
    }
    assert!(!agent.log().contains("finished after"), "a kill came too late");
    let mut windows = records(agent.run_job(), "out.jsonl");
    // Delivery is at least once, so a window may be written twice, but never with another sum.
    let mut seen = std::collections::HashSet::new();
    windows.retain(|window| seen.insert(window.to_string()));
    let number = |window: &Value, name: &str| window[name].as_u64().unwrap();
    let start = |window: &Value| {
        window["start"].as_str().unwrap().parse::<weirgate::core::Timestamp>().unwrap().as_second() as u64
    };
    let mut got: Vec<_> = windows
        .iter()
        .map(|it| ((number(it, "d"), (start(it) - 1_700_000_000) / 100), (number(it, "n"), number(it, "sum"))))
        .collect();
    got.sort_unstable();
    assert!(got.into_iter().eq(expected), "the sums differ");
    assert_eq!(agent.dead_letters(), [] as [Value; 0]);
}

#[test]
fn a_merged_records_lineage_names_its_parents_from_before_and_after_a_kill() {
    let mut agent = Agent::new(
        "processors:
  lines: {type: file_in, paths: [in.jsonl]}
  tagged: {type: set, from: lines, fields: {line: this, id: attr.id}}
  step: {type: merge, from: tagged, count: 3}
  named: {type: set, from: step, fields: {parts: this, id: attr.id}}
  out: {type: file_out, from: named, path: out.jsonl}",
    );
    agent.write("in.jsonl", "a\nb\n");
    wait_until_taken(agent.start(), 2);
    agent.kill().append("in.jsonl", "c\n");
    let merged = wait_for_output(agent.start(), 1).remove(0);
    let parts = merged["parts"].as_array().unwrap();
    assert_eq!(parts.iter().map(|part| part["line"].as_str().unwrap()).collect::<String>(), "abc");
    let lineage = agent.stop().cli(&["provenance", "lineage", merged["id"].as_str().unwrap()]);
    assert!(lineage.stdout.contains("join"), "{lineage:?}");
    for part in parts {
        assert!(lineage.stdout.contains(part["id"].as_str().unwrap()), "{lineage:?}");
    }
}

#[test]
fn a_timer_set_before_a_kill_fires_after_it_with_no_further_input() {
    let mut agent = following("type: alarm, when: t > 80, hold: 2s");
    agent.append("in.jsonl", "{\"t\":90}\n");
    wait_until_taken(agent.start(), 1);
    let raised = wait_for_output(agent.kill().start(), 1).remove(0);
    assert_eq!((&raised["state"], &raised["reading"]), (&json!("raised"), &json!({"t": 90})));
}

#[test]
fn what_a_merge_holds_survives_a_stop_and_a_change_of_its_settings() {
    let mut agent = following("type: merge, count: 5, age: 1h");
    agent.append("in.jsonl", "1\n2\n");
    wait_until_taken(agent.start(), 2);
    assert_eq!(agent.stop().queued("step"), 0);
    agent.write("flow.yaml", agent.read("flow.yaml").replace("count: 5", "key: this, count: 5"));
    assert_eq!(wait_for_output(agent.start(), 1), [json!([1, 2])]);
}

#[test]
fn a_throttle_keeps_its_backlog_in_its_queue_and_loses_none_to_a_kill() {
    let mut agent = following("type: throttle, records: 20");
    agent.append("in.jsonl", (0..40).map(|at| format!("{at}\n")).collect::<String>());
    let began = Instant::now();
    wait_for_output(agent.start(), 5);
    agent.kill().start();
    wait_until("the last has passed", || agent.read("out.jsonl").ends_with("39\n"));
    assert!(began.elapsed() >= Duration::from_millis(39 * 50));
    let mut seen = std::collections::HashSet::new();
    assert!(
        records(&agent, "out.jsonl")
            .into_iter()
            .filter(|it| seen.insert(it.to_string()))
            .eq((0..40).map(|at| json!(at)))
    );
}

#[test]
fn an_agent_whose_timers_are_far_off_neither_wakes_nor_writes() {
    let mut agent = Agent::new(
        "processors:
  tick: {type: generate, every: 24h, content: x}
  step: {type: merge, from: tick, age: 1h}
  quiet: {type: alarm, from: tick, silence: 1h}
  out: {type: stdout, from: [step, quiet]}",
    );
    wait_until_taken(agent.start(), 1);
    wait_until("the state is stored", || agent.queued("step") + agent.queued("quiet") == 0);
    let activity = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap();
        let statuses: String =
            threads.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("status")).ok()).collect();
        let switches = statuses.lines().filter(|line| line.starts_with("voluntary_ctxt")).map(String::from);
        (switches.collect::<Vec<_>>(), agent.usage("wchar"))
    };
    wait_until("three seconds pass without a wake-up or a write", || {
        let before = activity();
        std::thread::sleep(Duration::from_secs(3));
        before == activity()
    });
}

#[test]
fn a_dry_run_shows_what_a_changed_window_would_emit() {
    let mut agent = following("type: window, size: 7000d, fields: {v: sum(t)}");
    agent.append("in.jsonl", "{\"t\":4}\n");
    wait_until_taken(agent.start(), 1);
    agent.write("flow.yaml", agent.read("flow.yaml").replace("sum(t)", "count()"));
    let shown = agent.cli(&["flow", "try", "flow.yaml"]);
    assert!(shown.stdout.contains(r#""v":4"#) && shown.stdout.contains(r#""v":1"#), "{shown:?}");
}

#[test]
fn thousands_of_keys_keep_their_sums_while_they_are_not_decoded_and_all_are_flushed() {
    const KEYS: usize = 5000;
    let mut agent = Agent::new(
        "processors:
           lines: {type: file_in, paths: [input], follow: false}
           reading: {type: parse, from: lines, format: json}
           hourly: {type: window, from: reading, size: 1h, time: ts, key: meter, fields: {total: sum(n)}}
           short: {type: set, from: hourly, content: '{{ meter }} {{ total }}'}
           out: {type: file_out, from: short, path: output}",
    );
    let reading = |n: usize| format!("{{\"ts\":1700000000,\"meter\":{},\"n\":{n}}}\n", n % KEYS);
    agent.write("input", (0..3 * KEYS).map(reading).collect::<String>());
    let expected = Vec::from_iter((0..KEYS).map(|meter| format!("{meter} {}", 3 * meter + 3 * KEYS)));
    crate::support::assert_same(&agent.run_job().lines("output"), &expected);
}

#[test]
fn what_a_merge_holds_comes_out_when_it_has_become_another_type_during_a_stop() {
    let mut agent = following("type: merge, age: 1h");
    agent.write("in.jsonl", "1\n2\n");
    wait_until_taken(agent.start(), 2);
    let changed = agent.stop().read("flow.yaml").replace("type: merge, age: 1h", "type: sample, one_in: 1");
    agent.write("flow.yaml", changed);
    agent.start().append("in.jsonl", "3\n");
    assert_eq!(wait_for_output(&agent, 2), [serde_json::json!([1, 2]), 3.into()]);
}
