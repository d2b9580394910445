use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::support::{program, wait_until};

const UNRULY: &str = r#"#!/usr/bin/env python3
import json, os, sys
print(os.getpid(), file=open("pids", "a"), flush=True)
def say(**reply): print(json.dumps(reply), flush=True)
held = None
for line in sys.stdin:
    record = json.loads(line)
    id, word = record["id"], record["text"]
    if word == "hold":
        held = id
        continue
    if word != "drop": say(emit=id, text=word.upper())
    if word == "crash": raise RuntimeError("out of luck")
    while word == "loop": pass
    if word == "chat": print("debugging", flush=True)
    if word == "twice": say(emit=id, base64="YmluYXJ5")
    if word == "no": say(fail=id, reason="not this one")
    else: say(ack=id)
    if held:
        say(emit=held)
        say(ack=held)
        held = None
"#;

fn install(agent: &Agent) {
    program("python3");
    agent.write("unruly.new", UNRULY);
    fs::set_permissions(agent.path("unruly.new"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(agent.path("unruly.new"), agent.path("unruly.py")).unwrap();
}

fn wait_until_all_have_ended(agent: &Agent) {
    let is_running =
        |pid: &String| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    wait_until("no program is left", || !agent.lines("pids").iter().any(is_running));
}

#[test]
fn the_exec_example_runs_and_passes_its_tests() {
    program("python3");
    let mut agent = example("exec");
    assert_eq!(agent.run_job().lines("stdout")[0], r#"{"temp":20,"humidity":50,"dew_point":9.3}"#);
    assert!(agent.cli(&["test"]).stdout.ends_with("2 tests passed\n"));
}

#[test]
fn a_program_that_crashes_loops_or_babbles_fails_that_record_alone_and_the_flow_goes_on() {
    let mut agent =
        words_through("a crash b loop c chat drop no twice hold d", "type: exec, program: unruly.py, timeout: 12s");
    install(&agent);
    assert_eq!(agent.run_job().lines("stdout"), ["A", "B", "C", "TWICE", "binary", "hold", "D"]);
    let crash = "exited with status 1 after saying: RuntimeError: out of luck";
    assert_failed(
        &agent,
        &[("crash", crash), ("loop", "no answer in 12s"), ("chat", "`debugging`"), ("no", "not this one")],
    );
    wait_until_all_have_ended(&agent);
}

#[test]
fn records_wait_for_a_program_that_is_missing_and_more_than_a_pipe_holds_gets_through() {
    let words: Vec<_> = (0..2000).map(|at| format!("{at:0>500}")).collect();
    let mut agent = words_through(&words.join(" "), "type: exec, program: unruly.py");
    agent.start();
    wait_until("it says why it waits", || {
        agent.processor("step")["problem"].as_str().is_some_and(|it| it.contains("cannot start"))
    });
    install(&agent);
    assert!(agent.wait().success() && agent.lines("stdout") == words);
}

#[test]
fn a_looping_program_ends_with_a_killed_agent() {
    let mut agent = words_through("loop", "type: exec, program: unruly.py");
    install(&agent);
    agent.start();
    wait_until("it runs", || !agent.lines("pids").is_empty());
    wait_until_all_have_ended(agent.kill());
}

#[test]
fn neither_a_dry_run_nor_a_test_starts_a_program_unasked() {
    let mut agent =
        Agent::new("processors:\n  words: {type: generate, every: 1h, content: a}\n  out: {type: stdout, from: words}");
    install(&agent);
    agent.start();
    wait_until("there is input to try", || agent.read("stdout") == "a\n");
    let step = "from: step}\n  step: {type: exec, from: words, program: unruly.py}";
    agent.write("flow.yaml", agent.read("flow.yaml").replace("from: words}", step));
    assert!(agent.cli(&["flow", "try", "flow.yaml"]).stdout.contains("step"));
    let steps = "[{send: a}, {expect: {step: [{content: a}]}}, {send: b, from: step}, {expect: {out: [{content: b}]}}]";
    agent.write("flow.test.yaml", format!("tests: {{the program is stood in for: {steps}}}"));
    assert_eq!(agent.cli(&["test"]).code, Some(0));
    assert!(!agent.path("pids").exists());
}
