//! A workflow's `schedule` and `message` are short for a source, and a `start_workflow` sink that reads it. So a
//! request is stored before it is acknowledged, waits in a queue for its turn, and shows in the status.

mod schedule;
mod start;

use weirgate_core::Registry;
use weirgate_core::settings::{Finding, Findings, Node, Shape, suggest};

pub use self::start::serve_triggers;
use super::SECTION;

pub const START_WORKFLOW: &str = "start_workflow";
pub const SCHEDULE: &str = "schedule";
pub const MESSAGE: &str = "message";
pub const KEYS: [&str; 2] = [SCHEDULE, MESSAGE];

pub fn register(registry: &mut Registry) {
    registry.source::<schedule::Slots>(SCHEDULE).sink::<start::StartWorkflow>(START_WORKFLOW);
}

/// The names after each `connection:` at any depth.
pub fn connections_named_in(node: &Node) -> Vec<String> {
    let of_entry = |(key, value): &(Node, Node)| match value.as_str() {
        Some(name) if key.as_str() == Some("connection") => vec![name.into()],
        _ => connections_named_in(value),
    };
    node.entries().iter().flat_map(of_entry).collect()
}

/// Takes the workflows out of a flow, with the connections that they alone use, and adds their triggers.
pub fn wire(flow: &mut Node, findings: &mut Findings) {
    let taken = flow.take(|key| key == SECTION);
    let workflows = taken.get(SECTION).map_or(&[][..], Node::entries);
    let names = || workflows.iter().filter_map(|(name, _)| name.as_str());
    let mut processors = flow.take(|key| key == "processors").get("processors").filter(|it| !it.is_null()).cloned();
    for (_, processor) in processors.as_ref().map_or(&[][..], Node::entries) {
        let starts =
            processor.get("workflow").filter(|_| processor.get("type").and_then(Node::as_str) == Some(START_WORKFLOW));
        if let Some(unknown) = starts.filter(|name| names().all(|known| Some(known) != name.as_str())) {
            let name = unknown.as_str().unwrap_or_default();
            findings.push(
                Finding::error(&unknown.span, format!("this file has no workflow `{name}`"))
                    .help(suggest(name, names())),
            );
        }
    }
    for (name, workflow) in workflows {
        for (key, settings) in KEYS.iter().filter_map(|key| workflow.entry(key)) {
            let processors =
                processors.get_or_insert_with(|| Node { span: key.span.clone(), shape: Shape::Map(Vec::new()) });
            add_trigger(name.as_str().unwrap_or_default(), key, settings, processors, findings);
        }
    }
    let (of_workflows, of_processors) = (connections_named_in(&taken), processors.as_ref().map(connections_named_in));
    let is_theirs_alone =
        |name: &str| of_workflows.iter().any(|it| it == name) && of_processors.iter().flatten().all(|it| it != name);
    flow.get_mut("connections").into_iter().for_each(|connections| drop(connections.take(is_theirs_alone)));
    processors.into_iter().for_each(|processors| flow.insert("processors", processors));
}

fn add_trigger(workflow: &str, key: &Node, written: &Node, processors: &mut Node, findings: &mut Findings) {
    let word = |text: &str| Node { span: key.span.clone(), shape: Shape::Scalar { text: text.into(), quoted: true } };
    let map = |entries: &[(&str, &str)]| Node {
        span: key.span.clone(),
        shape: Shape::Map(entries.iter().map(|(key, value)| (word(key), word(value))).collect()),
    };
    let trigger = key.as_str().unwrap_or_default();
    let (source_name, mut source) = (format!("{workflow}-{trigger}"), map(&[]));
    match &written.shape {
        Shape::Map(_) => source.shape = written.shape.clone(),
        _ if trigger == SCHEDULE => source.insert("cron", written.clone()),
        _ => {
            let mistake = Finding::error(&written.span, "this should be the settings of a source");
            return findings.push(mistake.help("write `{ url: \"mqtt://127.0.0.1\", topics: [jobs/nightly] }`"));
        }
    }
    if source.get("type").is_none() {
        source.insert("type", word(if trigger == SCHEDULE { SCHEDULE } else { "mqtt_in" }));
    }
    if source.get("type").and_then(Node::as_str) == Some("mqtt_in") && source.get("skip_resent").is_none() {
        source.insert("skip_resent", Node { shape: Shape::Scalar { text: "true".into(), quoted: false }, ..word("") });
    }
    let mut sink = map(&[("type", START_WORKFLOW), ("from", &source_name), ("workflow", workflow)]);
    sink.insert("max_size", word(if trigger == SCHEDULE { "32 KiB" } else { "256 KiB" }));
    match source.get("missed").and_then(Node::as_str) {
        Some("skip") => sink.insert("when_busy", word("skip")),
        None | Some("latest") if trigger == SCHEDULE => sink.insert("latest_by", word("0")),
        _ => {}
    }
    for (name, settings) in [(format!("{source_name}-runs"), sink), (source_name, source)].into_iter().rev() {
        match processors.entry(&name) {
            Some((taken, _)) => {
                let mistake = Finding::error(&taken.span, format!("the `{trigger}` of `{workflow}` needs this name"));
                findings.push(mistake.help("rename this processor"));
            }
            None => processors.insert(&name, settings),
        }
    }
}
