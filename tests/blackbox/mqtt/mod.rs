//! `mqtt_in` and `mqtt_out`, against Mosquitto and against mocks of other brokers' ways.

mod bridge;
mod connection;
mod metered;
mod publishing;
mod refusals;
mod subscribing;
mod tls;

use crate::support::{Agent, wait_for, wait_until};

/// `source` subscribes with these keys, and `uplink` publishes what it gets with those.
fn relay(source: &str, uplink: &str) -> Agent {
    Agent::new(&format!(
        "processors:\n  source: {{type: mqtt_in, {source}}}\n  uplink: {{type: mqtt_out, from: source, {uplink}}}\n"
    ))
}

/// Passes `filter` on to `up/…` on the same broker.
fn relay_on(url: &str, filter: &str) -> Agent {
    relay(&format!("url: '{url}', topics: ['{filter}']"), &format!("url: '{url}', topic: 'up/{{{{ attr.topic }}}}'"))
}

/// `uplink` publishes each of these lines, with these keys.
fn sender(lines: &[String], uplink: &str) -> Agent {
    let agent = Agent::new(&format!(
        "processors:\n  source: {{type: file_in, paths: [input]}}\n  uplink: {{type: mqtt_out, from: source, {uplink}}}\n"
    ));
    agent.write("input", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    agent
}

fn numbers(count: usize) -> Vec<String> {
    (1..=count).map(|number| number.to_string()).collect()
}

fn texts<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}

#[track_caller]
pub fn wait_until_healthy(agent: &Agent, processor: &str) {
    wait_until(&format!("{processor} has no problem"), || {
        let entry = agent.processor(processor);
        entry.is_object() && entry["problem"].is_null()
    });
}

#[track_caller]
fn wait_for_problem(agent: &Agent, processor: &str, words: &str) -> String {
    wait_for(&format!("{processor} has a problem with `{words}`"), || {
        agent.processor(processor)["problem"].as_str().filter(|problem| problem.contains(words)).map(String::from)
    })
}

/// The reasons of the dead letters, once there are that many.
#[track_caller]
fn dead_reasons(agent: &Agent, count: usize) -> Vec<String> {
    agent.wait_until_queued("dead_letters", count);
    agent.dead_letters().iter().map(|letter| letter["attributes"]["error"].as_str().unwrap().to_owned()).collect()
}
