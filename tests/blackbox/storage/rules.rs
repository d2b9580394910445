//! What a sink's settings do with its queue.

use super::*;
use crate::support::wait_until;

#[test]
fn drop_oldest_keeps_the_newest_records_and_counts_the_rest() {
    let lines = noise(50_000, 60);
    let mut agent = agent_with_input(&held_flow("", "max_size: 256 KiB, when_full: drop_oldest"), &lines);
    agent.start();
    let queue = || agent.json(&["queue", "list"]).as_array().unwrap().iter().find(|it| it["name"] == "out").cloned();
    let figures = || {
        let queue = queue().unwrap_or_default();
        ["records", "dropped", "bytes"].map(|name| queue[name].as_u64().unwrap_or(0))
    };
    agent.wait_until_running();
    wait_until("each record is queued or dropped", || figures()[..2].iter().sum::<u64>() == 50_000);
    let [kept, _, bytes] = figures();
    assert!((128 << 10..=256 << 10).contains(&bytes), "{bytes}");
    assert_same(&drain(agent.stop()), &lines[50_000 - kept as usize..]);
}

#[test]
fn max_age_expires_records_while_the_destination_is_away() {
    let mut agent = agent_with_input(&held_flow("", "max_age: 500ms"), &noise(300, 4));
    agent.start();
    wait_until("they have expired", || agent.processor("out")["counters"]["expired"] == 300);
    agent.wait_until_queued("out", 0);
    assert_eq!(agent.queued("dead_letters"), 0);
}

#[test]
fn latest_by_sends_only_the_newest_of_each_key_in_a_backlog() {
    let lines: Vec<_> = (0..30_000).map(|number| format!("{}:{number}", number % 3)).collect();
    let mut agent = agent_with_backlog(&lines);
    agent.write("flow.yaml", draining_flow("", "latest_by: 'this | first'"));
    assert_eq!(agent.run_job().lines("output"), ["0:29997", "1:29998", "2:29999"]);
    assert_eq!(agent.processor("out")["dropped"], 29_997);
}
