//! `file_in`, `file_out` and `stdout` through the whole agent.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use crate::support::{Agent, program, wait_until};

fn copying(source: &str, sink: &str) -> Agent {
    Agent::new(&format!(
        "processors:\n  read: {{type: file_in, {source}}}\n  write: {{type: file_out, from: read, {sink}}}\n"
    ))
}

fn lines(range: std::ops::Range<usize>) -> String {
    range.map(|number| format!("line {number}.\n")).collect()
}

#[test]
fn a_real_log_is_copied_byte_for_byte_and_only_once() {
    let mut agent = copying("paths: [in.log], follow: false", "path: out/copy.log");
    agent.write("in.log", fs::read("/var/log/dpkg.log").unwrap());
    agent.run_job().run_job();
    assert!(agent.read("out/copy.log") == agent.read("in.log"));
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
}

#[test]
fn kills_and_rotations_put_each_line_into_the_queue_exactly_once() {
    // A file is in the way of the sink, so nothing leaves the queue and any repeat is the source's.
    let mut agent = copying("paths: [logs/a.log]", "path: out/copy");
    agent.write("out", "");
    agent.write("logs/a.log", "");
    agent.start().wait_until_running();
    for round in 0..6 {
        let first = round * 40_000;
        agent.append("logs/a.log", lines(first..first + 30_000));
        wait_until("some lines are queued", || agent.queued("write") > first as u64);
        agent.append("logs/a.log", lines(first + 30_000..first + 40_000));
        agent.kill();
        let (live, rotated) = (agent.path("logs/a.log"), agent.path(&format!("logs/a.log.{round}")));
        match round % 3 {
            0 => fs::rename(live, rotated).unwrap(),
            1 => fs::copy(&live, rotated).and_then(|_| fs::write(live, "")).unwrap(),
            _ => {}
        }
        agent.start();
    }
    wait_until("all lines are queued", || agent.queued("write") >= 240_000);
    agent.stop();
    fs::remove_file(agent.path("out")).unwrap();
    agent.start();
    wait_until("the queue is empty", || agent.queued("write") == 0);
    assert!(agent.stop().read("out/copy") == lines(0..240_000));
}

#[test]
fn a_killed_file_out_neither_repeats_nor_loses_a_line() {
    let mut agent = copying("paths: [in.log], follow: false", "path: out.log");
    agent.write("in.log", lines(0..300_000));
    for _ in 0..3 {
        let size = |agent: &Agent| agent.path("out.log").metadata().map_or(0, |metadata| metadata.len());
        let before = size(&agent);
        agent.start();
        wait_until("more is written", || size(&agent) > before || agent.read("out.log").ends_with("299999.\n"));
        agent.kill();
    }
    assert!(agent.run_job().read("out.log") == lines(0..300_000));
}

#[test]
fn a_followed_file_is_relayed_as_it_grows_and_an_idle_agent_writes_nothing() {
    let mut agent = copying("paths: ['logs/*.log']", "path: 'out/{{ attr.file }}'");
    agent.start().wait_until_running();
    agent.write("logs/a.log", "one\n");
    wait_until("the first line is copied", || agent.read("out/a.log") == "one\n");
    agent.append("logs/a.log", "two\n");
    wait_until("the second line is copied", || agent.read("out/a.log") == "one\ntwo\n");
    // Each stretch spans two polls.
    wait_until("the agent has stopped writing", || {
        let before = agent.usage("write_bytes");
        std::thread::sleep(std::time::Duration::from_millis(2500));
        agent.usage("write_bytes") == before
    });
}

#[test]
fn an_overlong_line_is_a_dead_letter_with_all_its_bytes() {
    let mut agent = copying("paths: [in.log], follow: false", "path: out.log");
    agent.write("in.log", format!("a\n{}\nb\n", "x".repeat(10_000_000)));
    agent.start().wait();
    assert_eq!(agent.lines("out.log"), ["a", "b"]);
    let [letter] = &agent.dead_letters()[..] else { panic!("there is not one dead letter") };
    assert!(letter["attributes"]["error"].as_str().unwrap().contains("in.log at byte 2"));
    assert!(letter["content_base64"] == "eHh4".repeat(3_333_333) + "eA==");
}

#[test]
fn a_large_file_passes_whole_in_little_memory_and_is_then_deleted() {
    const SIZE: u64 = 150 << 20;
    let source = "paths: ['in/*'], format: whole, delete: true, complete_after: 50ms";
    let mut agent = copying(source, "path: 'out/{{ attr.file }}', format: whole");
    agent.write("agent.yaml", "storage: {max_size: 1 GiB}");
    agent.write("in/big", "");
    File::create(agent.path("in/big")).unwrap().write_all_at(b"end", SIZE - 3).unwrap();
    agent.start();
    wait_until("the file has passed", || agent.path("out/big").exists() && !agent.path("in/big").exists());
    let mut end = [0; 4];
    assert_eq!(File::open(agent.path("out/big")).unwrap().read_at(&mut end, SIZE - 3).unwrap(), 3);
    assert_eq!(&end, b"end\0");
    assert!(agent.usage("VmHWM") < 60 << 10, "{} KiB", agent.usage("VmHWM"));
}

#[test]
fn kills_neither_lose_nor_repeat_nor_strand_whole_files() {
    let mut agent = copying("paths: ['in/*'], format: whole, move_to: done, complete_after: 10ms", "path: out/all");
    let count = |agent: &Agent, folder| fs::read_dir(agent.path(folder)).map_or(0, Iterator::count);
    agent.write("out", "");
    for round in 0..4 {
        (round * 500..round * 500 + 500).for_each(|number| agent.write(&format!("in/{number}"), number.to_string()));
        let before = count(&agent, "done");
        agent.start();
        wait_until("some are moved", || count(&agent, "done") > before);
        agent.kill();
    }
    agent.start();
    wait_until("all are moved", || count(&agent, "in") == 0);
    assert_eq!((agent.queued("write"), count(&agent, "done")), (2000, 2000));
}

#[test]
fn a_path_that_would_leave_its_folder_is_a_dead_letter() {
    let mut agent = copying("paths: [in.csv], format: csv, follow: false", "path: 'out/{{ device }}/log'");
    agent.write("in.csv", "device;t\npump;1,5\n..;2\n");
    agent.start().wait();
    assert_eq!(agent.read("out/pump/log"), "{\"device\":\"pump\",\"t\":1.5}\n");
    assert!(agent.dead_letters()[0]["attributes"]["error"].as_str().unwrap().contains("would leave its folder"));
    assert!(!agent.path("log").exists());
}

#[test]
fn a_stalled_stdout_holds_up_neither_other_sinks_nor_a_stop() {
    let mut agent = copying("paths: [in.log]", "path: out.log");
    agent.append("flow.yaml", "  show: {type: stdout, from: read}\n");
    agent.write("in.log", lines(0..50_000));
    rustix::fs::mkfifoat(rustix::fs::CWD, agent.path("stdout"), 0o600.into()).unwrap();
    let pipe = File::options().read(true).write(true).open(agent.path("stdout")).unwrap();
    agent.start();
    wait_until("the other sink has it all", || agent.read("out.log") == lines(0..50_000));
    assert!(agent.stop().queued("show") > 0);
    assert_eq!(BufReader::new(pipe).lines().next().unwrap().unwrap(), "line 0.");
}

#[test]
fn an_unreadable_file_is_named_holds_up_no_other_and_is_read_once_it_may_be() {
    let mut agent = copying("paths: ['*.txt']", "path: out");
    let set_mode = |agent: &Agent, mode| fs::set_permissions(agent.path("a.txt"), PermissionsExt::from_mode(mode));
    agent.write("a.txt", "closed\n");
    agent.write("b.txt", "open\n");
    set_mode(&agent, 0).unwrap();
    // In a user namespace with no mapping even root heeds permissions.
    let mut command = Command::new(program("unshare"));
    command.args(["--user", env!("CARGO_BIN_EXE_weirgate"), "run", "--data-dir", "data"]).current_dir(agent.path(""));
    agent.spawn(command);
    wait_until("the other is read", || agent.read("out") == "open\n");
    wait_until("it is named", || agent.processor("read")["problem"].to_string().contains("a.txt: Permission denied"));
    set_mode(&agent, 0o600).unwrap();
    wait_until("it is read", || agent.read("out") == "open\nclosed\n" && agent.processor("read")["problem"].is_null());
}

#[test]
fn a_file_whose_volume_is_pulled_out_while_it_is_open_is_not_read_again_when_that_returns() {
    let mut agent = copying("paths: [card/a.log], complete_after: 50ms", "path: out");
    let script = r#"mkdir card aside && mount -t tmpfs card aside && mount --bind aside card && echo one > card/a.log
        (until [ -s out ]; do sleep 0.05; done
         umount --lazy card && sleep 2.5 && echo two >> aside/a.log && mount --bind aside card) &
        exec "$0" run --data-dir data"#;
    let mut command = Command::new(program("unshare"));
    command.args(["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_weirgate")]);
    command.current_dir(agent.path(""));
    agent.spawn(command);
    wait_until("the new line is read", || agent.read("out").contains("two"));
    assert_eq!(agent.read("out"), "one\ntwo\n");
}
