//! Workflows, their triggers and `weirgate job`.

mod check;
mod commands;
mod crashes;
mod steps;
mod triggers;

use serde_json::Value;

use crate::support::{Agent, wait_for};

/// A file with the one workflow `main`. Each of `steps` is a line under `steps:`.
pub fn workflow(keys: &str, steps: &[&str]) -> String {
    let steps: String = steps.iter().map(|step| format!("      {step}\n")).collect();
    let keys: String = keys.lines().map(|key| format!("    {key}\n")).collect();
    format!("workflows:\n  main:\n{keys}    steps:\n{steps}")
}

/// The workflow `inner`, to follow the text of [`workflow`].
fn inner(steps: &[&str]) -> String {
    workflow("", steps).replace("workflows:\n  main:", "  inner:")
}

/// A step that runs a script, which must hold no `"`.
pub fn shell(name: &str, script: &str, keys: &str) -> String {
    format!("{name}: {{ type: program, program: /bin/sh, args: [-c, \"{script}\"], {keys} }}")
}

/// A script that waits until there is a file of this name.
fn until_there(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.05; done")
}

/// `weirgate job run flow.yaml ARGUMENTS`: gives the run, after checking the exit status.
#[track_caller]
fn foreground(agent: &Agent, code: i32, arguments: &[&str]) -> Value {
    let ran = agent.cli(&[&["job", "run", "flow.yaml", "--json"], arguments].concat());
    assert_eq!(ran.code, Some(code), "{ran:?}");
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"))
}

/// Such as `failed: a=succeeded b=failed`.
pub fn states(run: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let steps =
        run["steps"].as_array().unwrap().iter().map(|it| format!("{}={}", text(&it["name"]), text(&it["state"])));
    format!("{}: {}", text(&run["state"]), steps.collect::<Vec<_>>().join(" "))
}

fn step<'a>(run: &'a Value, name: &str) -> &'a Value {
    run["steps"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap()
}

#[track_caller]
pub fn wait_for_run(agent: &Agent, id: u64, start_of_states: &str) -> Value {
    // A command that came before the agent had started would hold the data folder against it.
    agent.status();
    wait_for(&format!("run {id} is `{start_of_states}`"), || {
        let run = serde_json::from_str(&agent.cli(&["job", "show", &id.to_string(), "--json"]).stdout).ok()?;
        states(&run).starts_with(start_of_states).then_some(run)
    })
}

/// Oldest first.
fn runs(agent: &Agent) -> Vec<Value> {
    agent.json(&["job", "list", "-n", "1000"])["runs"].as_array().unwrap().iter().rev().cloned().collect()
}

fn started(flow: &str) -> Agent {
    let mut agent = Agent::new(flow);
    agent.start().wait_until_running();
    agent
}
