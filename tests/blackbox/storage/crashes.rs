//! Failures at the named points before and after each durable step.

use std::os::unix::process::ExitStatusExt;

use super::*;
use crate::support::{MockBroker, PATIENCE, Packet, Packets, Publish, message, wait_until};

/// Runs the agent until it dies at the `nth` time that it reaches `point`.
#[track_caller]
fn crash_at(agent: &mut Agent, point: &str, nth: u32) {
    let status = agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:{nth}:crash"))]).wait();
    assert_eq!(status.signal(), Some(9), "it did not reach {point} {nth} times");
}

#[test]
fn a_crash_around_a_commit_neither_skips_a_line_nor_reads_one_twice() {
    let lines = noise(60_000, 4);
    for point in ["append.before_commit", "append.after_commit", "root.after_ack"] {
        let mut agent = agent_with_input(&held_flow("", ""), &lines);
        crash_at(&mut agent, point, 1);
        crash_at(&mut agent, point, 2);
        assert_same(&drain(&mut agent), &lines);
    }
}

#[test]
fn a_crash_around_a_release_or_a_delete_leaves_each_line_in_the_output_file_once() {
    let lines = noise(20_000, 60);
    let points = ["release.before_commit", "release.after_commit", "delete.before_commit", "delete.after_commit"];
    for point in points.into_iter().chain(["sink.before_release"]) {
        let mut agent = agent_with_backlog(&lines);
        agent.write("agent.yaml", "storage: { archive: 64 KiB }");
        agent.write("flow.yaml", draining_flow("", ""));
        crash_at(&mut agent, point, 1);
        assert_same(&drain(&mut agent), &lines);
    }
}

#[test]
fn a_record_that_is_sent_again_keeps_its_id() {
    let mut agent = agent_with_backlog(&noise(1, 4));
    agent.write("flow.yaml", draining_flow("", "").replace("path: output", "path: 'sent/{{ attr.id }}'"));
    crash_at(&mut agent, "sink.before_release", 1);
    let files: Vec<_> = fs::read_dir(agent.run_job().path("sent")).unwrap().flatten().collect();
    assert_eq!(files.len(), 1);
}

#[test]
fn a_batch_that_a_crash_cut_short_or_that_spans_a_rotation_is_finished_and_not_repeated() {
    let lines = vec!["the same".to_owned(); 100];
    let mut agent = agent_with_backlog(&lines);
    agent.write("flow.yaml", draining_flow("", "rotate: { size: 360 B }"));
    crash_at(&mut agent, "sink.before_release", 1);
    fs::File::options().write(true).open(agent.path("output")).unwrap().set_len(94).unwrap();
    agent.run_job();
    assert_same(&["output.000001", "output.000002", "output"].map(|name| agent.lines(name)).concat(), &lines);
}

#[test]
fn a_crash_around_a_content_file_leaves_the_record_whole_and_no_stray_file() {
    let content = noise(3000, 1000).join("\n");
    for point in ["content.before_sync", "content.after_sync", "append.before_commit", "append.after_commit"] {
        let mut agent = Agent::new(&draining_flow("format: whole, complete_after: 0s", "format: whole"));
        agent.write("agent.yaml", "storage: { archive: 0 B }");
        agent.write("input", &content);
        crash_at(&mut agent, point, 1);
        assert!(agent.run_job().read("output") == content, "after a crash at {point}");
        assert_eq!(disk_usage(&agent.path("data/content")), 0, "after a crash at {point}");
    }
}

#[test]
fn a_crash_in_a_huge_split_leaves_none_of_its_parts_behind() {
    let lines = noise(12_000, 1000);
    let flow = "processors:
      source: {type: file_in, paths: [input], follow: false, format: whole, complete_after: 0s}
      parts: {type: split, from: source, format: lines}
      out: {type: file_out, from: parts, path: output}";
    let mut agent = agent_with_input(flow, &lines);
    crash_at(&mut agent, "spill.after_write", 2);
    assert_eq!((agent.queued("out"), agent.read("output").as_str()), (0, ""));
    assert_same(&agent.run_job().lines("output"), &lines);
}

#[test]
fn state_commits_together_with_the_records_that_changed_it() {
    let lines: Vec<_> = (0..30_000).map(|number| (number / 2).to_string()).collect();
    let flow = "processors:
      source: {type: file_in, paths: [input], follow: false}
      once: {type: dedupe, from: source, key: this}
      out: {type: file_out, from: once, path: output}";
    for point in ["append.before_commit", "append.after_commit", "release.before_commit", "release.after_commit"] {
        let mut agent = agent_with_input(flow, &lines);
        crash_at(&mut agent, point, 2);
        assert_same(&agent.run_job().lines("output"), &Vec::from_iter(lines.iter().step_by(2).cloned()));
    }
}

#[test]
fn a_write_that_fails_is_tried_again_and_takes_effect_once() {
    let lines = noise(30_000, 60);
    let points = ["append.before_commit", "append.after_commit", "release.before_commit", "release.after_commit"];
    for point in points.into_iter().chain(["content.before_sync", "content.after_sync"]) {
        for failure in ["error", "full"] {
            let mut agent = agent_with_input(&draining_flow("", ""), &lines);
            agent.write("agent.yaml", "storage: { max_size: 8 MiB }");
            let status = agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:1:{failure}"))]).wait();
            assert_eq!(status.code(), Some(0));
            assert!(agent.log().contains("cannot store records"), "{point} was not reached");
            assert_same(&agent.lines("output"), &lines);
        }
    }
}

#[test]
fn a_reload_while_a_write_is_in_doubt_does_not_read_its_lines_again() {
    let flow = |keys: &str| draining_flow(keys, "").replace("follow: false", "follow: true");
    let mut agent = Agent::new(&flow(""));
    // The store tries the disk with this file before it repeats a write.
    fs::create_dir_all(agent.path("data/probe.new")).unwrap();
    agent.write("input", "one\n");
    agent.start_with(&[("WEIRGATE_FAILPOINT", "append.before_commit:1:error")]);
    wait_until("the write has failed", || !agent.status()["storage"]["problem"].is_null());
    agent.write("flow.yaml", flow("max_line: 1 KiB"));
    agent.json(&["reload"]);
    fs::remove_dir(agent.path("data/probe.new")).unwrap();
    agent.append("input", "two\n");
    wait_until("both lines are out", || agent.read("output").ends_with("two\n"));
    assert_eq!(agent.lines("output"), ["one", "two"]);
}

#[test]
fn a_reload_while_the_database_cannot_be_read_goes_through_once_it_can() {
    let flow = |output: &str| draining_flow("", "").replace("follow: false", "follow: true").replace("output", output);
    let mut agent = Agent::new(&flow("first"));
    agent.start_with(&[("WEIRGATE_FAILPOINT", "append.before_commit:1:error")]).wait_until_running();
    let (database, aside) = (agent.path("data/queues.db"), agent.path("aside"));
    fs::rename(&database, &aside).and_then(|()| fs::create_dir(&database)).unwrap();
    agent.write("input", "one\n");
    wait_until("the database is closed", || agent.log().contains("unable to open"));
    agent.write("flow.yaml", flow("second").replace("[input]", "[input, more]"));
    agent.signal(rustix::process::Signal::HUP);
    wait_until("the reload waits", || agent.log().contains("cannot change the flow yet"));
    // In one step, or the agent could make a new database in between.
    let here = rustix::fs::CWD;
    rustix::fs::renameat_with(here, &aside, here, &database, rustix::fs::RenameFlags::EXCHANGE).unwrap();
    agent.append("input", "two\n");
    wait_until("both lines are out", || agent.read("second").ends_with("two\n"));
    assert_eq!(agent.lines("second"), ["one", "two"]);
}

/// The kernel may show pages of the log that a failed fsync has left off the disk.
#[test]
fn after_a_crash_nothing_rests_on_the_log_of_the_run_before() {
    let mut agent = agent_with_input(&held_flow("", ""), &noise(10, 60));
    agent.start().wait_until_queued("out", 10);
    agent.kill().start().wait_until_running();
    fs::remove_file(agent.kill().path("data/queues.db-wal")).unwrap();
    assert_eq!(agent.queued("out"), 10);
}

/// Starts an agent with a fail point, and sends it one message.
fn offer_one_message(failpoint: &str) -> (Agent, Packets) {
    let sender = MockBroker::new();
    let source = format!("type: mqtt_in, url: '{}', topics: [s]", sender.url());
    let mut agent = Agent::new(&held_flow("", "").replace("type: file_in, paths: [input]", &source));
    agent.start_with(&[("WEIRGATE_FAILPOINT", failpoint)]);
    let mut packets = sender.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    packets.send(Packet::Publish(Publish { pkid: 1, ..message("s", "reading") }));
    (agent, packets)
}

#[test]
fn the_sender_is_not_acknowledged_before_the_commit_is_done() {
    for (point, stored) in [("append.before_commit", 0), ("append.after_commit", 1)] {
        let (mut agent, mut packets) = offer_one_message(&format!("{point}:1:crash"));
        agent.wait();
        let mut heard = std::iter::from_fn(|| packets.next_within(PATIENCE).ok());
        assert!(heard.all(|packet| matches!(packet, Packet::PingReq(_))));
        assert_eq!(agent.queued("out"), stored);
    }
}

#[test]
fn a_failed_commit_is_acknowledged_only_once_it_has_succeeded() {
    let (mut agent, mut packets) = offer_one_message("append.before_commit:1:error");
    assert!(matches!(packets.next_but_pings(), Packet::PubAck(_)));
    wait_until("the log says so", || agent.log().contains("storage works again"));
    assert_eq!(agent.kill().queued("out"), 1);
}

#[test]
fn a_crash_while_a_damaged_database_is_replaced_loses_no_more() {
    let lines = noise(4000, 60);
    for point in ["salvage.before_move", "salvage.after_move"] {
        let mut agent = damage::agent_with_rows(&lines);
        damage::truncate(&agent);
        crash_at(&mut agent, point, 1);
        damage::assert_most_survive(&drain(&mut agent), &lines);
    }
}
