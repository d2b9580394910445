//! Stored runs, through kills.

use serde_json::{Value, json};

use super::{foreground, shell, started, states, step, until_there, wait_for_run, workflow};
use crate::support::{Agent, Ran, wait_for, wait_until};

const GRAPH: &str = r#"
x-traced: &traced { type: program, program: /bin/sh, retries: 1, retry_delay: 1ms }
workflows:
  main:
    params: { count: 3 }
    steps:
      copy:
        type: flow
        processors:
          make: { type: generate, count: "${params.count}", content: "{{ attr.sequence }}" }
          keep: { type: file_out, from: make, path: copied.txt }
      left:  { <<: *traced, after: copy, args: [-c, "echo left >> trace; echo 20"] }
      right: { type: workflow, after: copy, workflow: inner, params: { base: "{{ steps.copy.written }}" } }
      size:  { type: decision, after: [left, right], routes: { large: steps.left.json + steps.right.sum > 20 } }
      large: { <<: *traced, after: size.large, args: [-c, "echo large >> trace; echo broken >&2; exit 3"] }
      small: { <<: *traced, after: size.otherwise, args: [-c, "echo small >> trace"] }
      join:  { <<: *traced, after: [large, small], args: [-c, "echo join >> trace"] }
      tell:  { <<: *traced, after: failure, args: [-c, "echo tell >> trace; cat"], stdin: "{{ run.error }}" }
  inner:
    params: { base: }
    steps:
      add: { <<: *traced, args: [-c, "echo add >> trace; echo {{ params.base + 1 }}"] }
    outputs: { sum: "{{ steps.add.json }}" }
"#;

/// All that does not depend on time, or on how often a step was cut off.
fn result(agent: &Agent) -> Value {
    let mut run = agent.json(&["job", "show", "1"]);
    run["steps"][0]["outputs"]["seconds"].take();
    let steps = run["steps"].as_array().unwrap().iter().map(|it| json!([it["outputs"], it["error"], it["failures"]]));
    json!([states(&run), run["error"], steps.collect::<Vec<_>>(), agent.lines("copied.txt")])
}

fn times_run(agent: &Agent, name: &str) -> usize {
    agent.lines("trace").iter().filter(|line| *line == name).count()
}

fn is_the_same_when_killed_at_each(point: &str, at_least: usize) {
    let undisturbed = Agent::new(GRAPH);
    let run = foreground(&undisturbed, 1, &[]);
    let expected = "failed: copy=succeeded left=succeeded right=succeeded size=succeeded large=failed small=skipped \
        join=blocked tell=succeeded";
    assert_eq!(states(&run), expected);
    assert_eq!(step(&run, "tell")["outputs"]["stdout"], "large: it exited with status 3 after saying: broken");
    assert_eq!((times_run(&undisturbed, "large"), undisturbed.read("copied.txt")), (2, "1\n2\n3\n".into()));

    for nth in 1.. {
        let agent = Agent::new(GRAPH);
        let mut command = agent.command(&["job", "run", "flow.yaml"]);
        if Ran::of(command.env("WEIRGATE_FAILPOINT", format!("{point}:{nth}:crash"))).code.is_some() {
            println!("{point}: killed at each of {} places", nth - 1);
            return assert!(nth > at_least, "{point} was reached only {} times", nth - 1);
        }
        let stored =
            |id: &str| serde_json::from_str(&agent.cli(&["job", "show", id, "--json"]).stdout).unwrap_or_default();
        let [outer, inner]: [Value; 2] = ["1", "2"].map(stored);
        let steps = [&outer, &inner].into_iter().flat_map(|run| run["steps"].as_array().into_iter().flatten());
        let finished = steps.filter(|step| !step["ended"].is_null()).map(|step| step["name"].as_str().unwrap());
        let finished: Vec<_> = finished.map(|name| (name, times_run(&agent, name))).collect();
        if outer["ended"].is_null() {
            assert_eq!(foreground(&agent, 1, &[])["id"], 1);
        }
        assert_eq!(result(&agent), result(&undisturbed), "after a kill at {point}:{nth}");
        for (name, before) in finished {
            assert_eq!(times_run(&agent, name), before, "{name} had finished before {point}:{nth}");
        }
    }
}

#[test]
fn a_fork_a_join_a_decision_and_a_failing_step_give_one_result_when_killed_before_each_transition() {
    is_the_same_when_killed_at_each("workflow.before_commit", 10);
}

#[test]
fn a_fork_a_join_a_decision_and_a_failing_step_give_one_result_when_killed_after_each_transition() {
    is_the_same_when_killed_at_each("workflow.after_commit", 10);
}

#[test]
fn a_fork_a_join_a_decision_and_a_failing_step_give_one_result_when_killed_after_each_steps_work() {
    is_the_same_when_killed_at_each("workflow.after_work", 7);
}

pub fn has_ended(pid: &str) -> bool {
    !std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn pid_in(agent: &Agent, name: &str) -> String {
    wait_for("the program has started its child", || agent.read(name).strip_suffix('\n').map(String::from))
}

#[test]
fn a_programs_children_die_with_the_agent_and_a_step_with_no_retries_is_not_repeated() {
    let work = shell("work", "echo work >> trace; sleep 600 & echo $! > pid; wait", "");
    let mut agent = started(&workflow("", &[&work, &shell("tell", "true", "after: failure")]));
    agent.json(&["job", "start", "main"]);
    let child = pid_in(&agent, "pid");
    agent.kill();
    wait_until("the child has ended", || has_ended(&child));
    let run = wait_for_run(agent.start(), 1, "failed: work=failed tell=succeeded");
    assert_eq!((&run["error"], times_run(&agent, "work")), (&json!("work: the agent stopped while it ran"), 1));
}

#[test]
fn a_run_keeps_its_definition_and_its_retry_timer_through_a_restart() {
    let flow = |word: &str| {
        let gate = shell("gate", &format!("touch began; {}", until_there("go")), "retries: 1, retry_delay: 1ms");
        let flaky = shell("flaky", "exit 1", "retries: 1, retry_delay: 1h");
        workflow("", &[&gate, &shell("say", &format!("echo {word}"), "after: gate"), &flaky])
    };
    let mut agent = started(&flow("old"));
    agent.json(&["job", "start", "main"]);
    let before = wait_for_run(&agent, 1, "running: gate=running say=pending flaky=retrying");
    agent.kill().write("flow.yaml", flow("new"));
    agent.write("go", "");
    let after = wait_for_run(agent.start(), 1, "running: gate=succeeded say=succeeded flaky=retrying");
    assert_eq!(step(&after, "say")["outputs"]["stdout"], "old");
    assert_eq!(step(&after, "flaky"), step(&before, "flaky"));
}

#[test]
fn a_flow_that_is_killed_midway_goes_on_and_writes_each_record_once() {
    let copy = "copy: { type: flow, processors: { make: { type: generate, count: 20000, content: '{{ attr.sequence }}' }, \
        keep: { type: file_out, from: make, path: out.txt } } }";
    let agent = Agent::new(&workflow("outputs: { rows: '{{ steps.copy.written }}' }", &[copy]));
    let mut command = agent.command(&["job", "run", "flow.yaml"]);
    assert_eq!(Ran::of(command.env("WEIRGATE_FAILPOINT", "sink.before_release:2:crash")).code, None);
    let run = foreground(&agent, 0, &[]);
    assert_eq!((&run["id"], &run["outputs"]["rows"]), (&json!(1), &json!(20000)));
    assert!(agent.lines("out.txt").into_iter().eq((1..=20000).map(|number| number.to_string())));
}
