//! The data folder under crashes, damage, full disks and large backlogs.

mod crashes;
mod damage;
mod light;
mod rules;
mod space;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::support::{Agent, assert_same, free_port, noise};

const MIB: u64 = 1 << 20;

/// Reads the file `input` into the queue of `out`, whose broker is down.
fn held_flow(source_keys: &str, sink_keys: &str) -> String {
    format!(
        "processors:\n  source: {{type: file_in, paths: [input], {source_keys}}}\n  \
         out: {{type: mqtt_out, from: source, url: 'mqtt://127.0.0.1:{}', topic: up, {sink_keys}}}\n",
        free_port()
    )
}

/// A job that writes the same queue, and the rest of the input, to the file `output`.
fn draining_flow(source_keys: &str, sink_keys: &str) -> String {
    format!(
        "processors:\n  source: {{type: file_in, paths: [input], follow: false, {source_keys}}}\n  \
         out: {{type: file_out, from: source, path: output, {sink_keys}}}\n"
    )
}

fn agent_with_input(flow: &str, lines: &[String]) -> Agent {
    let agent = Agent::new(flow);
    agent.write("input", lines.join("\n") + "\n");
    agent
}

/// A stopped agent that has all of `lines` in its queue.
fn agent_with_backlog(lines: &[String]) -> Agent {
    let mut agent = agent_with_input(&held_flow("", ""), lines);
    agent.start().wait_until_queued("out", lines.len());
    agent.stop();
    agent
}

#[track_caller]
fn drain(agent: &mut Agent) -> Vec<String> {
    agent.write("flow.yaml", draining_flow("", ""));
    agent.run_job().lines("output")
}

/// What the files below a folder take on disk.
fn disk_usage(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_usage(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}
