use std::fs;

use serde_json::Value;

use super::{feed, reload, started, tagged};
use crate::support::{Agent, Mosquitto, wait_until};

/// Anonymous memory in KiB, descriptors and threads.
fn footprint(agent: &Agent) -> [u64; 3] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().count() as u64;
    [agent.usage("RssAnon"), descriptors, agent.usage("Threads")]
}

/// Compares the least of each figure early and late, since work that is under way adds to single samples.
/// Among many, the lowest few are passed over: they may be from before a new processor had opened its files.
#[track_caller]
fn assert_level(samples: &[[u64; 3]], slack_kib: u64) {
    let least = |samples: &[[u64; 3]]| {
        [0, 1, 2].map(|at| {
            let mut figures: Vec<_> = samples.iter().map(|sample| sample[at]).collect();
            figures.sort_unstable();
            figures[figures.len() / 25]
        })
    };
    let fifth = samples.len() / 5;
    let (early, late) = (least(&samples[fifth..2 * fifth]), least(&samples[4 * fifth..]));
    eprintln!("KiB, descriptors and threads: {early:?} early, {late:?} late");
    assert!(late[0] <= early[0] + slack_kib && late[1] <= early[1] && late[2] <= early[2], "{early:?} to {late:?}");
}

#[test]
fn a_hundred_reloads_under_full_load_lose_repeat_and_reorder_nothing() {
    let broker = Mosquitto::start();
    let flow = |round: u64| {
        let (url, instances) = (broker.url(), 1 + round % 2);
        format!(
            "processors:
  numbers: {{ type: generate, count: 1000000000, content: '{{\"n\":{{{{ attr.sequence }}}}}}' }}
  read: {{ type: parse, from: numbers, format: json }}
  mark: {{ type: set, from: read, values: {{ sent: {round} }}, concurrency: {instances} }}
  up: {{ type: mqtt_out, from: mark, url: '{url}', client_id: up, topic: loop, max_size: 64 KiB }}
  down: {{ type: mqtt_in, url: '{url}', client_id: down, topics: [loop] }}
  read{round}: {{ type: parse, from: down, format: json }}
  stamp: {{ type: set, from: read{round}, values: {{ got: {round} }} }}
  out: {{ type: file_out, from: stamp, path: out.txt }}"
        )
    };
    let agent = started(&flow(0).replace("count: 1000000000", "cron: '0 0 29 2 *'"));
    wait_until("it has subscribed", || agent.processor("down")["problem"].is_null());
    let (mut samples, written) = (Vec::new(), || fs::metadata(agent.path("out.txt")).map_or(0, |file| file.len()));
    for round in 1..=100 {
        let before = written();
        reload(&agent, &flow(round));
        wait_until("records flow", || written() > before);
        samples.push(footprint(&agent));
    }
    agent.json(&["stop", "numbers"]);
    let made = agent.processor("numbers")["records_out"].as_u64().unwrap();
    wait_until("all is written", || agent.processor("out")["records_out"].as_u64() >= Some(made));
    let records: Vec<Value> = agent.lines("out.txt").iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(records.iter().map(|record| record["n"].as_u64().unwrap()).eq(1..=made));
    let mut rounds: Vec<_> = records.iter().map(|record| record["got"].as_u64().unwrap()).collect();
    rounds.dedup();
    eprintln!("{made} records, stamped by {} versions", rounds.len());
    assert!(rounds.is_sorted() && rounds.len() > 10);
    assert_level(&samples, 12 << 10);
}

#[test]
fn a_thousand_reloads_leave_memory_threads_and_descriptors_level() {
    let agent = started(&tagged("a"));
    let change = |round: u64| {
        let flow = tagged(&round.to_string()).replace("paths:", &format!("max_line: {}, paths:", 1000 + round));
        reload(&agent, &flow.replace("  out:", &format!("  out{}:", round % 2)));
        footprint(&agent)
    };
    assert_level(&(0..1000).map(change).collect::<Vec<_>>(), 512);
    assert_eq!(feed(&agent, "1"), "999 1");
}

#[test]
fn a_hundred_thousand_distinct_topics_leave_memory_level() {
    let broker = Mosquitto::start();
    let url = broker.url();
    let agent = started(&format!(
        "processors:
  numbers: {{ type: file_in, paths: [in.txt] }}
  up: {{ type: mqtt_out, from: numbers, url: '{url}', client_id: up, topic: 'devices/{{{{ this }}}}' }}
  down: {{ type: mqtt_in, url: '{url}', client_id: down, topics: ['devices/{{device}}'] }}
  out: {{ type: file_out, from: down, path: out.txt }}"
    ));
    wait_until("it has subscribed", || agent.processor("down")["problem"].is_null());
    let round = |round: u64| {
        agent.append("in.txt", (0..2000).map(|number| format!("{round:050}-{number}\n")).collect::<String>());
        wait_until("all have come back", || agent.processor("out")["records_out"].as_u64() >= Some(round * 2000));
        footprint(&agent)
    };
    // Keeping only the 55 bytes of each topic would take 3 MiB between the samples.
    assert_level(&(1..=50).map(round).collect::<Vec<_>>(), 2 << 10);
}
