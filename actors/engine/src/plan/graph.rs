//! Checks how the processors are linked, and what follows from the links.

use std::collections::HashMap;

use weirgate_core::registry::Role;
use weirgate_core::settings::{Emits, Finding, Findings, Node, UNMATCHED, suggest};
use weirgate_core::{Port, Text};
use weirgate_store::{Key, QueueSpec, Quota};

use super::load::Draft;
use super::{Input, Plan, Step};

impl Draft {
    fn name(&self) -> &str {
        self.name.as_str().unwrap_or_default()
    }

    fn references(&self) -> &[Node] {
        self.from.as_ref().map_or(&[], |(_, from)| from.items())
    }
}

/// `name` or `name.port`.
fn split(reference: &Node) -> (&str, &str) {
    let text = reference.as_str().unwrap_or_default();
    text.split_once('.').unwrap_or((text, "success"))
}

/// Resolves each `from`, and puts the steps in the order that records pass them. Gives nothing after a mistake.
pub(super) fn link(mut drafts: Vec<Draft>, findings: &mut Findings) -> Option<Vec<Step>> {
    let errors_before = findings.errors();
    let inputs: Vec<_> = drafts.iter().map(|draft| inputs_of(draft, &drafts, findings)).collect();
    let order = sort(&drafts, findings)?;
    let is_linked = findings.errors() == errors_before;
    let finish = |at: usize| Some(Step { inputs: inputs[at].clone(), ..drafts[at].step.take()? });
    order.into_iter().map(finish).collect::<Option<_>>().filter(|_| is_linked)
}

fn inputs_of(draft: &Draft, drafts: &[Draft], findings: &mut Findings) -> Vec<Input> {
    match (draft.role, &draft.from) {
        (Some(Role::Source), Some((key, _))) => {
            let mistake = Finding::error(&key.span, format!("`{}` is a source, and takes no input", draft.name()));
            findings.push(mistake.help("remove `from`"));
        }
        (Some(role), _) if role != Role::Source && draft.references().is_empty() => {
            let before = drafts.iter().take_while(|other| other.name() != draft.name()).last();
            let help = format!("add `from: {}`", before.map_or("NAME", Draft::name));
            findings.push(Finding::error(&draft.name.span, format!("`{}` has no input", draft.name())).help(help));
        }
        _ => {}
    }
    let mut inputs = Vec::new();
    for reference in draft.references() {
        let (name, port) = split(reference);
        let mut refuse =
            |message: String, help: String| findings.push(Finding::error(&reference.span, message).help(help));
        let Some(from) = drafts.iter().find(|other| other.name() == name) else {
            let others = drafts.iter().map(Draft::name).filter(|other| *other != draft.name());
            refuse(format!("there is no processor named `{name}`"), suggest(name, others));
            continue;
        };
        let Some(step) = &from.step else { continue };
        let ports = std::iter::once("failure").chain(step.description.ports.iter().map(Text::as_str));
        match ports.clone().position(|known| known == port).map(|at| Input { from: name.into(), port: Port(at) }) {
            Some(input) if inputs.contains(&input) => refuse("this input is given twice".into(), "remove one".into()),
            Some(input) => inputs.push(input),
            None => {
                let choices: Vec<_> = ports.map(|port| format!("{name}.{port}")).collect();
                let help = format!("write one of: {}", choices.join(", "));
                refuse(format!("`{name}` has no port `{port}`"), help);
            }
        }
    }
    inputs
}

fn sort(drafts: &[Draft], findings: &mut Findings) -> Option<Vec<usize>> {
    let index: HashMap<_, _> = drafts.iter().enumerate().map(|(at, draft)| (draft.name(), at)).collect();
    let (mut order, mut placed) = (Vec::new(), vec![false; drafts.len()]);
    let waits_for = |at: usize, placed: &[bool]| {
        let mut feeders = drafts[at].references().iter().filter_map(|it| Some((*index.get(split(it).0)?, it)));
        feeders.find(|(feeder, _)| !placed[*feeder])
    };
    while let Some(first_left) = placed.iter().position(|placed| !placed) {
        // Walking back along unplaced inputs ends at a step that is ready, or comes round.
        let mut path = vec![first_left];
        while let Some((feeder, reference)) = waits_for(path[path.len() - 1], &placed) {
            if let Some(start) = path.iter().position(|at| *at == feeder) {
                let names: Vec<_> = path[start..].iter().chain([&feeder]).rev().map(|at| drafts[*at].name()).collect();
                let mistake = Finding::error(&reference.span, format!("these form a cycle: {}", names.join(" -> ")));
                findings
                    .push(mistake.help("records only move forward; `weirgate queue retry` sends failed ones again"));
                return None;
            }
            path.push(feeder);
        }
        order.push(path[path.len() - 1]);
        placed[path[path.len() - 1]] = true;
    }
    Some(order)
}

/// Also gives each queue its share.
pub(super) fn check(plan: &mut Plan, quota: &Quota, findings: &mut Findings) {
    for step in &plan.steps {
        check_ports_are_read(plan, step, findings);
        check_full_sinks(plan, step, findings);
    }
    check_fields_exist(plan, findings);
    check_resources(plan, findings);
    let queued = plan.steps.iter().filter(|step| step.role.has_queue());
    let spec = |step: &Step| QueueSpec {
        queue: Key::new(&plan.flow, &step.name),
        max_size: step.sink.max_size.map(|size| size.0),
        when_full: step.sink.when_full.unwrap_or_default(),
    };
    match quota.divide(&plan.flow, &queued.clone().map(spec).collect::<Vec<_>>()) {
        Ok(shares) => plan.shares = shares,
        Err(error) => {
            let largest = queued.max_by_key(|step| step.sink.max_size).unwrap_or(&plan.steps[0]);
            let mistake = Finding::error(largest.settings.locate("max_size"), error.to_string());
            findings.push(mistake.help("lower `max_size`, or raise storage.max_size in agent.yaml"));
        }
    }
}

fn check_ports_are_read(plan: &Plan, step: &Step, findings: &mut Findings) {
    let needed =
        step.description.ports.iter().enumerate().filter(|(_, port)| step.role != Role::Sink && *port != UNMATCHED);
    for (_, port) in needed.filter(|(at, _)| plan.readers(&step.name, Port::own(*at)).next().is_none()) {
        let output = if port == "success" { step.name.to_string() } else { format!("{}.{port}", step.name) };
        let mistake =
            Finding::error(&step.name_span, format!("nothing reads `{output}`, so its records have nowhere to go"));
        findings.push(mistake.help(format!("add a sink, such as `show: {{ type: stdout, from: {output} }}`")));
    }
}

/// A sink that holds its source back starves the source's other sinks. Writing `when_full` accepts that.
fn check_full_sinks(plan: &Plan, source: &Step, findings: &mut Findings) {
    if source.role != Role::Source || source.description.finite {
        return;
    }
    let sinks: Vec<_> = plan.downstream(&source.name, |step| step.role != Role::Sink);
    let sinks: Vec<_> = sinks.into_iter().filter(|step| step.role == Role::Sink).collect();
    // A sink on this machine is not the one that an outage fills.
    let is_remote = |sink: &&&Step| sink.settings.get("connection").is_some();
    for sink in sinks.iter().filter(is_remote).filter(|sink| sink.sink.when_full.is_none()) {
        let Some(other) = sinks.iter().find(|other| other.name != sink.name) else { return };
        let message = format!(
            "if the queue of `{}` fills, `{}` is held back and `{}` gets nothing either",
            sink.name, source.name, other.name
        );
        let help =
            "`when_full: drop_oldest` keeps the others going; `when_full: hold` says that losing nothing comes first";
        findings.push(Finding::warning(&sink.name_span, message).help(help));
    }
}

/// Records that were never parsed have no fields, so every one would fail.
fn check_fields_exist(plan: &Plan, findings: &mut Findings) {
    let mut unparsed: HashMap<&str, [bool; 2]> = HashMap::new();
    for step in &plan.steps {
        let is_unparsed = |input: &Input| unparsed[input.from.as_str()][usize::from(input.port != Port::FAILURE)];
        let gets_unparsed = !step.inputs.is_empty() && step.inputs.iter().all(is_unparsed);
        if let Some((field, span)) = step.reach.content_fields.first().filter(|_| gets_unparsed) {
            let from = &step.inputs[0].from;
            let message = format!("the records from `{from}` are not parsed, so they have no field `{}`", field.name);
            let help = format!(
                "put `{{ type: parse, from: {from}, format: json }}` between; `attr.topic` is an attribute, and `this` the whole text"
            );
            findings.push(Finding::error(span, message).help(help));
        }
        let emits_unparsed = match step.description.emits {
            Emits::AsReceived => gets_unparsed,
            emits => emits == Emits::Unparsed,
        };
        unparsed.insert(&step.name, [gets_unparsed, emits_unparsed]);
    }
}

fn check_resources(plan: &Plan, findings: &mut Findings) {
    let mut users = HashMap::new();
    for step in &plan.steps {
        for resource in &step.description.resources {
            let (first, terms) = *users.entry(&resource.name).or_insert((&step.name, resource.terms));
            if *first != step.name && (terms.is_none() || terms != resource.terms) {
                let (how, help) = match terms {
                    Some(_) => {
                        (", with different settings", "share one entry under `connections:`, or give each its own")
                    }
                    None => ("", "give each its own, or list both inputs in one `from`"),
                };
                let message = format!("`{first}` and `{}` both use {}{how}", step.name, resource.name);
                findings.push(Finding::error(&step.name_span, message).help(help));
            }
        }
    }
}
