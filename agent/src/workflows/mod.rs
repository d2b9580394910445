//! Workflows: graphs of steps that end, under `workflows:` in a flow file.
//!
//! A [`Definition`] is a file's text, which is checked into a [`Book`] of workflows. A [`Run`] is the state of one
//! graph, and does no I/O. The [`Runner`] stores each change of a run before it acts on it, and does the steps' work.
//! Triggers are ordinary sources of the flow, whose records the sink `start_workflow` turns into runs.

mod definition;
mod preview;
mod run;
mod runner;
mod steps;
mod triggers;
mod values;

use std::collections::BTreeSet;
use std::sync::Arc;

use weirgate_core::Registry;
use weirgate_core::settings::{Finding, Findings, Node, SourceFile, Unset};
use weirgate_engine::Plan;

#[cfg(feature = "authoring")]
pub use self::definition::WorkflowSettings;
pub use self::definition::{Book, Definition, Surroundings};
pub use self::preview::Preview;
pub use self::run::{Run, RunState, StepRun, Summary};
#[cfg(feature = "web")]
pub use self::runner::NotOwner;
pub use self::runner::{Line, Request, Runner, WorkflowStatus};
pub use self::steps::guard_process_group;
#[cfg(feature = "authoring")]
pub use self::steps::{KINDS, StepOptions};
pub use self::triggers::{register, serve_triggers};
pub use self::values::{Data, MAX_DATA};
use crate::commands::Commands;
use crate::config::Config;

pub const SECTION: &str = "workflows";

/// Checks the workflows of a flow file, and gives the plan of its processors and of their triggers.
pub fn plan(
    mut flow: Result<Node, Finding>,
    config: &Config,
    registry: &Registry,
    may_read: &dyn Fn(&str) -> Result<(), Unset>,
) -> (Option<Plan>, Findings) {
    let (surroundings, mut findings) =
        (Surroundings { config, registry, may_read, confinement: None }, Findings::default());
    if let Ok(flow) = &mut flow {
        let has_workflows = flow.get(SECTION).is_some();
        if let Some((key, _)) = flow.entry("workflow").or(flow.entry("steps")) {
            let mistake = Finding::error(&key.span, format!("unknown key `{}`", key.as_str().unwrap_or_default()));
            findings.push(mistake.help("write `workflows:`, under it a name, and under that `steps:`"));
            return (None, findings);
        }
        definition::load(flow, &surroundings, &mut findings);
        triggers::wire(flow, &mut findings);
        let is_idle =
            |(key, _): &(Node, Node)| key.as_str().is_some_and(|key| key == "connections" || key.starts_with("x-"));
        if has_workflows && flow.entries().iter().all(is_idle) {
            return (Some(Plan::empty()), findings);
        }
    }
    let (plan, mut all) = config.load_plan(flow, registry, &|name| surroundings.variable(name));
    findings.all().iter().for_each(|finding| all.push(finding.clone()));
    (plan, all)
}

/// The names of a file's workflows, each with the keys of its triggers.
pub fn names_in(file: &Arc<SourceFile>) -> Vec<(String, Vec<&'static str>)> {
    let describe = |(name, workflow): &(Node, Node)| {
        Some((name.as_str()?.into(), triggers::KEYS.into_iter().filter(|key| workflow.get(key).is_some()).collect()))
    };
    Node::parse(file).iter().filter_map(|flow| flow.get(SECTION)).flat_map(Node::entries).filter_map(describe).collect()
}

/// The workflows that are added, removed or changed.
pub fn changed_between(old: &Arc<SourceFile>, new: &Arc<SourceFile>) -> Vec<String> {
    let [old, new] = [old, new].map(|file| Node::parse(file).ok().and_then(|flow| flow.get(SECTION).cloned()));
    let differs = |name: &&str| match [&old, &new].map(|section| section.as_ref()?.get(name)) {
        [Some(old), Some(new)] => !old.same_as(new),
        _ => true,
    };
    let names = old.iter().chain(&new).flat_map(Node::entries).filter_map(|(name, _)| name.as_str());
    BTreeSet::from_iter(names.filter(differs)).into_iter().map(String::from).collect()
}

/// Goes on with the stored runs, once the agent's first flow is running. True if that flow has workflows.
pub async fn take_up(commands: &Commands) -> anyhow::Result<bool> {
    commands.runs.resume().await?;
    let flow = commands.flows()?.running();
    let names = names_in(&flow.file);
    if let Some((name, _)) = names.first().filter(|_| flow.plan.steps.is_empty()) {
        tracing::info!(
            "no workflow has a trigger; `weirgate job start {name}` starts one, and `weirgate job run` needs no agent"
        );
    }
    Ok(!names.is_empty())
}
