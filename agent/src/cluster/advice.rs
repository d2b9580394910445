//! What `check` says of a flow that is to run on several nodes.

use std::sync::Arc;

use weirgate_core::Device;
use weirgate_core::registry::Role;
use weirgate_core::settings::{Finding, Findings, Node};
use weirgate_engine::Plan;
use weirgate_engine::plan::Step;
use weirgate_mqtt::SharedSource;
use weirgate_mqtt::topic::Filter;

/// What goes wrong in a processor that sees only a part of the records.
fn harm(step: &Step) -> Option<&'static str> {
    Some(match step.kind {
        "window" => "each node sums up its own part, so there are several results for each window",
        "dedupe" => "a repeat that goes to another node is not found",
        "deadband" | "alarm" | "latest" => "each node judges by the readings that it happens to get",
        "sample" | "throttle" => "each node keeps the pace by itself, so together they pass on more",
        _ if step.sink.latest_by.is_some() => "an older value from one node can follow a newer from another",
        "mqtt_out" if step.settings.get("retain").is_some_and(|it| it.as_str() != Some("false")) => {
            "an older value from one node can replace a newer as the retained one"
        }
        _ => return None,
    })
}

pub fn advise(plan: &Plan, device: &Arc<Device>, findings: &mut Findings) {
    if device.cluster.is_none() {
        return;
    }
    for step in plan.steps.iter().filter(|step| step.kind.starts_with("mqtt_") && !step.runs_on_primary) {
        let client_id = step.settings.get("connection").and_then(|connection| connection.get("client_id"));
        let is_in_flow = |id: &&Node| id.span.file == step.name_span.file && !id.span.text().contains("${");
        if let Some(id) = client_id.filter(is_in_flow) {
            let warning =
                Finding::warning(&id.span, "every node has this client id, so on one broker they evict each other");
            findings.push(warning.help("leave `client_id` out, or take it from a variable"));
        }
        let is_source = step.role == Role::Source;
        if let Some(source) = SharedSource::of(&step.name, &step.settings, device).filter(|_| is_source) {
            advise_on_sharing(plan, step, &source, findings);
        }
    }
}

fn advise_on_sharing(plan: &Plan, step: &Step, source: &SharedSource, findings: &mut Findings) {
    let name = &step.name;
    let cure = format!("`run_on: primary` on `{name}` gives one node all records");
    let mut warn =
        |at: &Step, message: String, help: &str| findings.push(Finding::warning(&at.name_span, message).help(help));
    if step.settings.get("share").is_none() {
        let envelopes = step.settings.get("envelope").and_then(Node::as_str) == Some("true");
        let more = if envelopes { ", and an envelope that is sent again may arrive twice" } else { "" };
        let message = format!("the nodes share the messages of `{name}`, so those of one topic lose their order{more}");
        warn(step, message, &format!("{cure}; `share: true` accepts it"));
    }
    for reader in plan.downstream(name, |_| true) {
        if let Some(harm) = harm(reader) {
            warn(reader, format!("the nodes share the messages of `{name}`, and in `{}` {harm}", reader.name), &cure);
        }
    }
    for sink in plan.steps.iter().filter(|sink| sink.kind == "mqtt_out" && comes_back(sink, step, source)) {
        let message =
            format!("what `{}` publishes can come back through `{name}` on another node, and go round", sink.name);
        warn(sink, message, "publish to topics that its filters do not match");
    }
}

/// A broker keeps a client's own messages from it, but not from the rest of its group.
fn comes_back(sink: &Step, step: &Step, source: &SharedSource) -> bool {
    let [to, from] = [sink, step].map(|step| step.settings.get("connection")?.get("url"));
    let topic = sink.settings.get("topic").and_then(Node::as_str).unwrap_or_default();
    let pattern = match topic.split_once('{') {
        Some((fixed, _)) => format!("{}#", &fixed[..fixed.rfind('/').map_or(0, |slash| slash + 1)]),
        None => topic.into(),
    };
    let is_matched = |pattern: Filter| source.filters().iter().any(|filter| filter.overlaps(&pattern));
    to.zip(from).is_some_and(|(to, from)| to.same_as(from)) && pattern.parse().is_ok_and(is_matched)
}
