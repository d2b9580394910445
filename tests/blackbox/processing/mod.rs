//! Windows, alarms and the other transforms that remember, in a running agent.

mod clocks;
mod flow_tests;
mod formats;
mod recipes;
mod state;

use serde_json::Value;

use crate::support::{Agent, wait_until};

fn records(agent: &Agent, file: &str) -> Vec<Value> {
    agent.lines(file).iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Follows `in.jsonl`, parses it as `reading`, and writes what leaves `step` to `out.jsonl`.
fn following(step: &str) -> Agent {
    let agent = Agent::new(&format!(
        "processors:
  lines: {{type: file_in, paths: [in.jsonl]}}
  reading: {{type: parse, from: lines, format: json}}
  step: {{from: reading, {step}}}
  out: {{type: file_out, from: step, path: out.jsonl}}"
    ));
    agent.write("in.jsonl", "");
    agent
}

#[track_caller]
fn wait_until_taken(agent: &Agent, count: u64) {
    wait_until("the step has taken the records", || agent.processor("step")["records_in"] == count);
}

#[track_caller]
fn wait_for_output(agent: &Agent, count: usize) -> Vec<Value> {
    wait_until("the output is there", || records(agent, "out.jsonl").len() >= count);
    records(agent, "out.jsonl")
}
