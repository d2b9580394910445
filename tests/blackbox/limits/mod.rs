//! The limits of docs/limits.md: each just past it, and far past it, in an agent that has 64 MB.

mod commands;
mod content;
#[cfg(all(feature = "extensions", feature = "processing"))]
mod extensions;
mod files;
mod network;

use std::process::Command;

use crate::support::{Agent, program, wait_while_it_moves};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// More than the agent could hold.
const HUGE: usize = 65 * MIB;

fn capped(agent: &Agent, arguments: &[&str]) -> Command {
    let mut command = Command::new(program("prlimit"));
    command.args(["--data=64000000", env!("CARGO_BIN_EXE_weirgate")]).args(arguments).args(["--data-dir", "data"]);
    command.current_dir(agent.path(""));
    command
}

/// Runs a job to its end, which must be a success.
#[track_caller]
pub fn run_capped(agent: &mut Agent) {
    let command = capped(agent, &["run"]);
    let stat = format!("/proc/{}/stat", agent.spawn(command).pid());
    wait_while_it_moves("the job ends", || {
        let text = std::fs::read_to_string(&stat).unwrap();
        let [state, .., ticks] = text.split(' ').skip(2).take(12).collect::<Vec<_>>()[..] else { panic!("{text}") };
        if state == "Z" { Ok(()) } else { Err(ticks.parse::<u64>().unwrap() / 100) }
    });
    assert_eq!(agent.wait().code(), Some(0), "{}", agent.read("flow.yaml"));
}

/// `step` has the ports `success` and `failure`, and what leaves them goes to the files `passed` and `refused`.
fn agent_with(processors: &str) -> Agent {
    Agent::new(&format!(
        "processors:
  {processors}
  mark: {{ type: set, from: step, content: passed }}
  passed: {{ type: file_out, from: mark, path: passed }}
  reason: {{ type: set, from: step.failure, content: '{{{{ attr.error }}}}' }}
  refused: {{ type: file_out, from: reason, path: refused }}"
    ))
}

#[track_caller]
fn assert_refused(agent: &Agent, count: usize, words: &str) {
    let reasons = agent.lines("refused");
    assert!(reasons.len() == count && reasons.iter().all(|reason| reason.contains(words)), "{words}: {reasons:.3?}");
}
