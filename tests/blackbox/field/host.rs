//! `exec_in` and `host_metrics`.

use serde_json::Value;

use super::{counter, printed, printing};
use crate::support::{Agent, wait_until};

fn shell(script: &str, settings: &str) -> Agent {
    printing(&format!("type: exec_in, program: /bin/sh, args: [-c, '{script}'], {settings}"))
}

#[test]
fn a_program_that_runs_once_is_a_job_and_loses_no_line() {
    let lines = shell("seq 100000; printf last", "once: true").run_job().lines("stdout");
    assert!(lines.into_iter().eq((1..=100_000).map(|number| number.to_string()).chain(["last".into()])));
}

#[test]
fn a_job_that_resumes_does_not_repeat_its_program_and_the_next_run_does() {
    let mut agent = shell("echo ran", "once: true");
    assert_eq!(agent.start_with(&[("WEIRGATE_FAILPOINT", "sink.after_finish:1:crash")]).wait().code(), None);
    assert_eq!(agent.run_job().lines("stdout"), ["ran"]);
    assert_eq!(agent.run_job().lines("stdout"), ["ran", "ran"]);
}

#[test]
fn a_program_that_ends_is_started_again_and_its_last_words_are_reported() {
    let mut agent = shell("echo up; echo no sensor >&2; exit 3", "");
    assert_eq!(printed(agent.start(), 3)[..3], ["up"; 3]);
    assert!(agent.log().contains("/bin/sh failed: it exited with status 3 after saying: no sensor"));
    assert!(counter(&agent, "input", "failed_runs") >= 2);
}

#[test]
fn the_whole_output_of_a_run_that_fails_is_a_dead_letter() {
    let mut agent = shell("echo a; echo b; test -e ran || { touch ran; exit 1; }", "every: 100ms, format: whole");
    assert_eq!(printed(agent.start(), 2)[..2], ["a", "b"]);
    let dead = agent.stop().dead_letters();
    assert!(dead.len() == 1 && dead[0]["content"] == "a\nb\n", "{dead:?}");
}

#[test]
fn a_run_that_hangs_is_killed_with_all_that_it_started() {
    let mut agent = shell("sleep 600 & echo $!; wait", "every: 1h, timeout: 2s");
    let stat = format!("/proc/{}/stat", printed(agent.start(), 1)[0]);
    wait_until("the child is gone", || std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z")));
    wait_until("that is reported", || agent.log().contains("it was killed after 2s"));
}

#[test]
fn the_time_for_which_a_program_is_held_back_does_not_count_against_it() {
    let mut agent = shell("yes $(printf %050000d 0) | head -n 100", "once: true, timeout: 4s");
    agent.append("flow.yaml", "\nlimits: { records_per_second: 15 }");
    assert_eq!((agent.run_job().lines("stdout").len(), agent.dead_letters().len()), (100, 0));
}

#[test]
fn host_metrics_agree_with_the_system() {
    let mut agent = printing("type: host_metrics");
    let figures: Value = serde_json::from_str(&printed(agent.start(), 1)[0]).unwrap();
    let (system, disk) = (rustix::system::sysinfo(), rustix::fs::statvfs("/").unwrap());
    assert_eq!(figures["disks"]["/"]["total"], disk.f_blocks * disk.f_frsize);
    assert!(figures["uptime_seconds"].as_i64().unwrap().abs_diff(system.uptime) < 120, "{figures}");
    assert!(figures["memory_available"].as_u64().unwrap() <= figures["memory_total"].as_u64().unwrap());
    for name in ["cpu_percent", "memory_percent"] {
        assert!((0.0..=100.0).contains(&figures[name].as_f64().unwrap()), "{figures}");
    }
}
