//! Checks how steps follow each other, and how workflows call each other.

use std::collections::{BTreeSet, HashMap};

use weirgate_core::settings::{Finding, Findings, Node, suggest};

use super::load::Draft;
use crate::workflows::run::{DONE, FAILURE, SUCCESS, split_link};
use crate::workflows::steps::OTHERWISE;

const MAX_DEPTH: usize = 8;
/// For a workflow together with all that it calls.
const MAX_STEPS_IN_ALL: usize = 1000;

/// The places of some of a workflow's steps.
pub type Steps = BTreeSet<usize>;

fn text(node: &Node) -> &str {
    node.as_str().unwrap_or_default()
}

/// Gives, for each step, those that have always ended before it starts. Gives nothing after a mistake.
pub fn link(drafts: &mut [Draft], findings: &mut Findings) -> Option<Vec<Steps>> {
    let errors_before = findings.errors();
    let named: Vec<Steps> = drafts.iter().map(|draft| steps_named_by(draft, drafts, findings)).collect();
    let mut earlier: Vec<_> = (0..drafts.len()).map(|at| reached_from(at, &named)).collect();
    if let Some(at) = (0..drafts.len()).find(|at| earlier[*at].contains(at)) {
        let members = earlier[at].iter().filter(|other| earlier[**other].contains(&at));
        let names: Vec<_> = members.map(|member| drafts[*member].name()).collect();
        let mistake = Finding::error(
            drafts[at].written.locate("after"),
            format!("these wait for each other: {}", names.join(", ")),
        );
        findings.push(mistake.help("steps only move forward; `retries` repeats one"));
        return None;
    }
    let is_handler = |at: &usize| drafts[*at].links().iter().any(|link| text(link) == FAILURE);
    let (error_path, main_path): (Steps, Steps) =
        (0..drafts.len()).partition(|at| is_handler(at) || earlier[*at].iter().any(is_handler));
    for at in error_path {
        earlier[at].extend(&main_path);
        drafts[at].step.iter_mut().for_each(|step| step.rules.follows_failure = true);
    }
    if findings.errors() == errors_before {
        check_conditions(drafts, &earlier, findings);
    }
    Some(earlier)
}

fn steps_named_by(draft: &Draft, drafts: &[Draft], findings: &mut Findings) -> Steps {
    let mut named = Steps::new();
    for link in draft.links().iter().filter(|link| link.as_str().is_some_and(|link| link != FAILURE)) {
        let (name, port) = split_link(text(link));
        let Some(at) = drafts.iter().position(|other| other.name() == name) else {
            let others = drafts.iter().map(Draft::name).filter(|other| *other != draft.name()).chain([FAILURE]);
            findings.push(
                Finding::error(&link.span, format!("there is no step named `{name}`")).help(suggest(name, others)),
            );
            continue;
        };
        named.insert(at);
        let branches =
            drafts[at].written.get("routes").map(|it| it.entries().iter().map(|(key, _)| text(key)).chain([OTHERWISE]));
        let ports: Vec<_> = branches.into_iter().flatten().chain([FAILURE, DONE]).collect();
        if port != SUCCESS && !ports.contains(&port) {
            let choices: Vec<_> = ports.iter().map(|port| format!("{name}.{port}")).collect();
            let mistake = Finding::error(&link.span, format!("`{name}` has no way out named `{port}`"));
            findings.push(mistake.help(format!("write one of: {name}, {}", choices.join(", "))));
        }
    }
    named
}

fn reached_from(start: usize, named: &[Steps]) -> Steps {
    let (mut reached, mut open) = (Steps::new(), vec![start]);
    while let Some(at) = open.pop() {
        open.extend(named[at].iter().filter(|next| reached.insert(**next)));
    }
    reached
}

/// A step runs if any of its links is taken, so one that always is would make a condition beside it idle.
fn check_conditions(drafts: &[Draft], earlier: &[Steps], findings: &mut Findings) {
    let mut order: Vec<_> = (0..drafts.len()).collect();
    order.sort_by_key(|at| earlier[*at].len());
    let mut always_run = BTreeSet::new();
    for draft in order.into_iter().map(|at| &drafts[at]) {
        let is_sure = |link: &&Node| match split_link(text(link)) {
            (name, SUCCESS) => always_run.contains(name),
            (_, port) => port == DONE,
        };
        let is_condition = |link: &&Node| text(link) == FAILURE || ![SUCCESS, DONE].contains(&split_link(text(link)).1);
        let sure = draft.links().iter().find(is_sure);
        if let Some((sure, condition)) = sure.zip(draft.links().iter().find(is_condition)) {
            let message =
                format!("`{}` would run after `{}` whether or not this way is taken", draft.name(), text(sure));
            let help = "any one of its links lets a step run; put the two in a row, or use `when`";
            findings.push(Finding::error(&condition.span, message).help(help));
        }
        if sure.is_some() || draft.links().is_empty() {
            always_run.insert(draft.name());
        }
    }
}

/// Each step that calls a workflow, and the name that it calls.
fn calls(workflow: &Node) -> impl Iterator<Item = (&Node, &Node)> {
    let steps = workflow.get("steps").map_or(&[][..], Node::entries).iter().map(|(_, step)| step);
    steps.filter_map(|step| Some((step, step.get("workflow")?)))
}

pub fn check_calls(section: &Node, findings: &mut Findings) {
    let mut sizes = HashMap::new();
    for (name, workflow) in section.entries() {
        calls(workflow).for_each(|(step, called)| check_call(step, called, section, findings));
        let message = match size(text(name), section, &mut Vec::new(), &mut sizes) {
            Err(circle) => format!("these workflows call each other: {circle}"),
            Ok((depth, _)) if depth > MAX_DEPTH => format!("its workflows are nested more than {MAX_DEPTH} deep"),
            Ok((_, steps)) if steps > MAX_STEPS_IN_ALL => {
                format!("with the workflows that it calls, it has over {MAX_STEPS_IN_ALL} steps")
            }
            Ok(_) => continue,
        };
        findings.push(Finding::error(&name.span, message));
    }
}

/// How deep a workflow nests, and how many steps it has in all.
fn size<'a>(
    name: &'a str,
    section: &'a Node,
    path: &mut Vec<&'a str>,
    known: &mut HashMap<&'a str, (usize, usize)>,
) -> Result<(usize, usize), String> {
    if path.contains(&name) {
        return Err(format!("{} -> {name}", path.join(" -> ")));
    }
    let Some(workflow) = section.get(name).filter(|_| !known.contains_key(name)) else {
        return Ok(known.get(name).copied().unwrap_or_default());
    };
    let (mut depth, mut steps) = (1, workflow.get("steps").map_or(0, |steps| steps.entries().len()));
    path.push(name);
    for (_, called) in calls(workflow) {
        let inner = size(text(called), section, path, known)?;
        (depth, steps) = (depth.max(inner.0 + 1), steps.saturating_add(inner.1));
    }
    path.pop();
    known.insert(name, (depth, steps));
    Ok((depth, steps))
}

fn check_call(step: &Node, called: &Node, section: &Node, findings: &mut Findings) {
    let name = text(called);
    let Some(workflow) = section.get(name) else {
        let help = suggest(name, section.entries().iter().map(|(name, _)| text(name)));
        return findings.push(Finding::error(&called.span, format!("this file has no workflow `{name}`")).help(help));
    };
    let [given, declared] = [step, workflow].map(|it| it.get("params").map_or(&[][..], Node::entries));
    let lacks = |params: &[(Node, Node)], key: &Node| params.iter().all(|(other, _)| text(other) != text(key));
    for (key, _) in given.iter().filter(|(key, _)| lacks(declared, key)) {
        let help = suggest(text(key), declared.iter().map(|(key, _)| text(key)));
        findings.push(Finding::error(&key.span, format!("`{name}` has no parameter `{}`", text(key))).help(help));
    }
    for (key, _) in declared.iter().filter(|(key, default)| default.is_null() && lacks(given, key)) {
        let mistake = Finding::error(&called.span, format!("`{name}` needs the parameter `{}`", text(key)));
        findings.push(mistake.help(format!("add `params: {{ {}: … }}`", text(key))));
    }
}
