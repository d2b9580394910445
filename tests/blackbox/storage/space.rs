//! The quota, full disks, memory and flash wear.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use super::*;
use crate::support::{Mosquitto, program, wait_for, wait_until};

fn is_full(agent: &Agent, queue: &str) -> bool {
    agent.status()["queues"].as_array().unwrap().iter().any(|it| it["name"] == queue && it["full"] == true)
}

#[test]
fn the_quota_holds_at_all_times_and_a_full_queue_loses_nothing() {
    for lines in [noise(400_000, 16), noise(100, 100_000)] {
        let mut broker = Mosquitto::start();
        let mut reader = broker.watch("up");
        let flow = format!(
            "processors:
               source: {{type: file_in, paths: [input]}}
               out: {{type: mqtt_out, from: source, url: '{}', topic: up, max_backoff: 100ms}}",
            broker.stop().url()
        );
        let mut agent = agent_with_input(&flow, &lines);
        agent.write("agent.yaml", "storage: { max_size: 4 MiB }");
        agent.start();
        let within_quota = || assert!(disk_usage(&agent.path("data")) <= 4 * MIB);
        wait_until("the queue is full", || (within_quota(), is_full(&agent, "out")).1);
        assert!(agent.queued("out") < lines.len() as u64);
        broker.resume();
        reader.reconnect();
        for chunk in lines.chunks(lines.len() / 100) {
            assert_same(&reader.distinct(chunk.len()), chunk);
            within_quota();
        }
    }
}

#[test]
fn dead_letters_count_towards_the_quota_and_hold_their_sender_until_purged() {
    let flow = "processors:
      source: {type: file_in, paths: [input]}
      reading: {type: parse, from: source, format: json}
      out: {type: file_out, from: reading, path: output}";
    let mut agent = agent_with_input(flow, &[noise(6000, 100), vec!["{}".into()]].concat());
    agent.write("agent.yaml", "storage: { max_size: 4 MiB }");
    agent.start();
    wait_until("the dead letters are full", || is_full(&agent, "dead_letters"));
    assert!(disk_usage(&agent.path("data")) <= 4 * MIB && agent.read("output").is_empty());
    let mut purged = 0;
    wait_until("the sound line gets through", || {
        purged += agent.json(&["queue", "purge", "--yes"])["records"].as_u64().unwrap();
        !agent.read("output").is_empty()
    });
    assert_eq!((purged + agent.queued("dead_letters"), agent.read("output").as_str()), (6000, "{}\n"));
}

#[test]
fn a_dead_letter_keeps_no_more_than_itself_on_disk() {
    let flow = "processors:
      source: {type: file_in, paths: [input], follow: false}
      reading: {type: parse, from: source, format: json}
      out: {type: file_out, from: reading, path: output}";
    let large = format!("{:?}", noise(1, 600_000)[0]);
    let mut agent = agent_with_input(flow, &["no JSON".into(), large]);
    agent.write("agent.yaml", "storage: { archive: 0 B }");
    assert_eq!(agent.run_job().queued("dead_letters"), 1);
    assert!(disk_usage(&agent.path("data/content")) < 64 << 10);
}

/// Starts the agent with its data on a file system of its own. Gives a path to that, which needs no privilege.
fn start_on_small_disk(agent: &mut Agent, size: &str) -> std::path::PathBuf {
    fs::create_dir(agent.path("disk")).unwrap();
    let script = r#"mount -t tmpfs -o "size=$0" card disk && exec "$1" run flow.yaml --data-dir disk/data"#;
    let mut command = Command::new(program("unshare"));
    command.args(["--map-root-user", "--mount", "sh", "-c", script, size, env!("CARGO_BIN_EXE_weirgate")]);
    command.current_dir(agent.path(""));
    let disk = Path::new(&format!("/proc/{}/cwd", agent.spawn(command).pid())).join("disk");
    std::os::unix::fs::symlink(disk.join("data"), agent.path("data")).unwrap();
    agent.wait_until_running();
    disk
}

#[test]
fn on_a_small_disk_the_default_quota_is_half_of_it() {
    let mut agent = agent_with_input(&held_flow("", ""), &noise(100_000, 100));
    let disk = start_on_small_disk(&mut agent, "8m");
    wait_until("the queue is full", || is_full(&agent, "out"));
    assert_eq!(agent.status()["storage"]["max_bytes"], 4 * MIB);
    assert!((2 * MIB..=4 * MIB).contains(&disk_usage(&disk)));
}

#[test]
fn when_another_program_fills_the_disk_the_queue_still_drains_and_intake_resumes_unaided() {
    let (lines, mut broker) = (noise(30_000, 100), Mosquitto::start());
    let mut reader = broker.watch("up");
    let flow = format!(
        "processors:
           source: {{type: file_in, paths: [input]}}
           out: {{type: mqtt_out, from: source, url: '{}', topic: up, max_backoff: 100ms}}",
        broker.stop().url()
    );
    let mut agent = agent_with_input(&flow, &lines[..1000]);
    let hog = start_on_small_disk(&mut agent, "16m").join("hog");
    agent.wait_until_queued("out", 1000);
    assert!(fs::write(&hog, vec![1; 16 * MIB as usize]).is_err());
    agent.append("input", lines[1000..].join("\n") + "\n");
    let problem = wait_for("storage has a problem", || agent.status()["storage"]["problem"].as_str().map(String::from));
    assert!(problem.contains("the disk is full"), "{problem}");
    broker.resume();
    reader.reconnect();
    assert_same(&reader.distinct(1000), &lines[..1000]);
    fs::remove_file(hog).unwrap();
    assert_same(&reader.distinct(29_000), &lines[1000..]);
    wait_until("storage works again", || agent.status()["storage"]["problem"].is_null());
}

#[test]
fn space_is_given_back_after_a_drain_and_a_restart_sends_nothing_again() {
    // Large commits go to files of their own, and small ones into the database.
    for sink_keys in ["", "max_size: 300 MiB"] {
        let lines = noise(if sink_keys.is_empty() { 20_000 } else { 2000 }, 10_000);
        let mut agent = Agent::new(&held_flow("", sink_keys));
        agent.start();
        let step = if sink_keys.is_empty() { lines.len() } else { 40 };
        for (number, chunk) in lines.chunks(step).enumerate() {
            agent.append("input", chunk.join("\n") + "\n");
            agent.wait_until_queued("out", (number + 1) * step);
        }
        assert!(disk_usage(&agent.stop().path("data")) > lines.len() as u64 * 10_000);
        agent.write("agent.yaml", "storage: { archive: 1 MiB }");
        agent.write("flow.yaml", draining_flow("", "").replace("follow: false", "follow: true"));
        agent.start().wait_until_queued("out", 0);
        // The archive, the reserve, the log, and free pages for reuse.
        wait_until("space is given back", || disk_usage(&agent.path("data")) < 12 * MIB);
        assert_same(&drain(agent.stop()), &lines);
    }
}

#[test]
fn an_idle_agent_writes_nothing() {
    let mut agent = agent_with_input(&draining_flow("", "").replace("follow: false", "follow: true"), &noise(5000, 60));
    agent.start();
    wait_until("all is delivered", || agent.lines("output").len() == 5000);
    let stamp = || {
        let files = fs::read_dir(agent.path("data")).unwrap().flatten();
        (agent.usage("write_bytes"), files.map(|file| file.metadata().unwrap().modified().unwrap()).max())
    };
    let is_still_for = |time: Duration| {
        let before = stamp();
        std::thread::sleep(time);
        stamp() == before
    };
    agent.wait_until_queued("out", 0);
    wait_until("the last releases are written", || is_still_for(Duration::from_secs(3)));
    // On a busy disk, that may have been the time of one fsync.
    assert!(is_still_for(Duration::from_secs(15)) || is_still_for(Duration::from_secs(30)));
}

#[test]
fn a_backlog_of_a_gigabyte_is_taken_and_drained_in_64_mb() {
    let (block, mut agent) = (noise(1000, 10_000).join("\n") + "\n", Agent::new(&held_flow("", "")));
    let mut input = fs::File::create(agent.path("input")).unwrap();
    (0..100).for_each(|_| input.write_all(block.as_bytes()).unwrap());
    agent.write("agent.yaml", "storage: { max_size: 2 GiB }");
    let start_limited = |agent: &mut Agent| {
        let mut command = Command::new(program("prlimit"));
        command.args(["--data=64000000", env!("CARGO_BIN_EXE_weirgate"), "run", "--data-dir", "data"]);
        command.current_dir(agent.path(""));
        agent.spawn(command);
    };
    start_limited(&mut agent);
    agent.wait_until_queued("out", 100_000);
    assert!(agent.usage("VmHWM") < 64_000);
    assert!(disk_usage(&agent.kill().path("data")) > 1_000_000_000);
    fs::remove_file(agent.path("input")).unwrap();
    agent.write("flow.yaml", draining_flow("", "").replace("follow: false", "follow: true"));
    start_limited(&mut agent);
    agent.wait_until_queued("out", 0);
    assert!(agent.usage("VmHWM") < 64_000);
    assert_eq!(fs::metadata(agent.path("output")).unwrap().len(), 100 * block.len() as u64);
}

#[test]
fn large_content_goes_to_a_volume_and_is_found_there_after_the_volume_is_taken_off_the_list() {
    let content = noise(3000, 1000).join("\n");
    let mut agent =
        Agent::new(&held_flow("format: whole, complete_after: 0s, delete: true", "max_message_size: 16 MiB"));
    agent.write("agent.yaml", "storage: { volumes: [stick] }");
    agent.write("input", &content);
    agent.start().wait_until_queued("out", 1);
    assert!(disk_usage(&agent.stop().path("stick")) >= content.len() as u64);
    agent.write("agent.yaml", "storage: { archive: 0 B }");
    agent.write("flow.yaml", draining_flow("format: whole", "format: whole"));
    assert!(agent.run_job().read("output") == content);
    assert_eq!(disk_usage(&agent.path("stick")), 0);
}

#[test]
fn in_memory_the_same_flow_runs_and_stores_nothing() {
    let lines = noise(400_000, 100);
    let mut agent = agent_with_input(&draining_flow("", ""), &lines);
    agent.write("agent.yaml", "storage: memory");
    assert_same(&agent.run_job().lines("output"), &lines);
    assert_eq!(disk_usage(&agent.path("data")), 0);
}

#[test]
fn a_second_agent_on_the_same_folder_is_refused() {
    let mut agent = agent_with_input(&held_flow("", ""), &noise(3, 4));
    agent.start().wait_until_queued("out", 3);
    let second = agent.cli(&["run"]);
    assert_eq!(second.code, Some(1));
    assert!(second.stderr.contains("another agent is using"), "{second:?}");
    assert_eq!(agent.queued("out"), 3);
}
