//! Changing a running agent: its flow, and single processors.

mod changes;
mod commands;
mod load;

use crate::support::{Agent, wait_until};

/// Reads `in.txt`, passes each line through `step`, and writes `out.txt`.
pub fn through(step: &str) -> String {
    format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt] }}
  step: {{ from: lines, {step} }}
  out: {{ type: file_out, from: step, path: out.txt }}"
    )
}

pub fn tagged(tag: &str) -> String {
    through(&format!("type: set, content: '{tag} {{{{ this }}}}'"))
}

fn started(flow: &str) -> Agent {
    let mut agent = Agent::new(flow);
    agent.write("in.txt", "");
    agent.start().wait_until_running();
    agent
}

#[track_caller]
fn reload(agent: &Agent, flow: &str) -> serde_json::Value {
    agent.write("flow.yaml", flow);
    agent.json(&["reload"])
}

/// Feeds one line, and gives what comes out for it.
#[track_caller]
pub fn feed(agent: &Agent, line: &str) -> String {
    let before = agent.lines("out.txt").len();
    agent.append("in.txt", format!("{line}\n"));
    wait_until("the line comes out", || agent.lines("out.txt").len() > before);
    agent.lines("out.txt").remove(before)
}
