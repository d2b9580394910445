//! Runs of workflows, for a terminal.

use std::io::Write;

use anyhow::{Result, ensure};
use weirgate_core::monitor::printable;
use weirgate_core::{Timestamp, json};

use super::{print_json, table};
use crate::commands::{Jobs, WrongCall};
use crate::workflows::{Data, Line, Preview, Run, StepRun, Summary};

const SHOWN_CHARS: usize = 100;

fn pairs(values: &Data) -> String {
    let pair = |(name, value): &(_, _)| format!("{name}={}", String::from_utf8_lossy(&json::to_vec(value)));
    values.0.entries().iter().map(pair).collect::<Vec<_>>().join(" ")
}

fn took(started: Option<Timestamp>, ended: Option<Timestamp>) -> String {
    started.map(|started| table::age(started, ended.unwrap_or_else(Timestamp::now))).unwrap_or_default()
}

fn time(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{time:.0}")).unwrap_or_default()
}

pub fn line(Line { time, step, text, .. }: &Line) -> String {
    printable(&format!("{time:.3} {step}: {text}"))
}

pub fn list(jobs: &Jobs, json: bool, out: &mut impl Write) -> Result<()> {
    if json {
        return print_json(out, jobs);
    }
    let row = |Summary { id, workflow, state, owner, started, ended, error, parent, .. }: &Summary| {
        let by = parent.as_ref().map_or(owner.clone(), |parent| format!("run {}", parent.id));
        let error = table::abridged(error.as_deref().unwrap_or_default(), SHOWN_CHARS);
        vec![id.to_string(), workflow.to_string(), state.to_string(), by, time(*started), took(*started, *ended), error]
    };
    match jobs.runs.is_empty() {
        true => writeln!(out, "there are no runs")?,
        false => {
            let heading = ["ID", "WORKFLOW", "STATE", "BY", "STARTED", "TOOK", "ERROR"];
            table::print(out, &heading, heading.len(), jobs.runs.iter().map(row).collect())?;
        }
    }
    let known = jobs.workflows.iter().map(|it| match it.triggers.join(", ") {
        triggers if triggers.is_empty() => it.name.clone(),
        triggers => format!("{} ({triggers})", it.name),
    });
    if !jobs.workflows.is_empty() {
        writeln!(out, "\nworkflows: {}", printable(&known.collect::<Vec<_>>().join(", ")))?;
    }
    Ok(())
}

pub fn run(run: &Run, json: bool, out: &mut impl Write) -> Result<()> {
    if json {
        return print_json(out, run);
    }
    let Summary { id, workflow, state, owner, started, ended, error, parent, .. } = &run.summary;
    writeln!(out, "run {id} of {}: {state}", printable(workflow))?;
    let facts = [
        ("owner", owner.clone()),
        ("part of", parent.as_ref().map(|it| format!("run {}, as {}", it.id, it.step)).unwrap_or_default()),
        ("started", time(*started)),
        ("took", took(*started, *ended)),
        ("params", pairs(&run.params)),
        ("outputs", pairs(&run.outputs)),
        ("error", error.clone().unwrap_or_default()),
    ];
    for (name, fact) in facts.iter().filter(|(_, fact)| !fact.is_empty()) {
        writeln!(out, "  {name:8} {}", printable(fact))?;
    }
    let row = |StepRun { rules, state, attempts, started, ended, error, outputs, .. }: &StepRun| {
        let detail = table::abridged(&error.clone().unwrap_or_else(|| pairs(outputs)), SHOWN_CHARS);
        vec![
            rules.name.to_string(),
            rules.kind.to_string(),
            state.to_string(),
            attempts.to_string(),
            took(*started, *ended),
            detail,
        ]
    };
    writeln!(out)?;
    let heading = ["STEP", "TYPE", "STATE", "ATTEMPTS", "TOOK", "RESULT"];
    Ok(table::print(out, &heading, heading.len(), run.steps.iter().map(row).collect())?)
}

pub fn preview(preview: &Preview, json: bool, out: &mut impl Write) -> Result<()> {
    if json {
        print_json(out, preview)?;
    } else {
        writeln!(out, "{}\n", printable(format!("{} {}", preview.workflow, pairs(&preview.params)).trim_end()))?;
        let rows = preview.steps.iter().map(|step| {
            let what = step.problem.as_ref().map(|problem| format!("PROBLEM: {problem}")).or(step.action.clone());
            vec![step.name.to_string(), step.kind.to_string(), step.after.join(", "), what.unwrap_or_default()]
        });
        table::print(out, &["STEP", "TYPE", "AFTER", "WOULD"], 4, rows.collect())?;
    }
    out.flush()?;
    ensure!(preview.valid, WrongCall("the workflow cannot run as it is".into()));
    Ok(())
}
