//! What a run would do, worked out without storing or starting anything.

use std::path::Path;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Registry, Text};

use super::definition::{Book, Surroundings, Workflow};
use super::run::Run;
use super::runner::Request;
use super::values::{Data, hidden};
use crate::config::Config;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    /// No step has a problem.
    pub valid: bool,
    pub workflow: Text,
    pub params: Data,
    /// Those of a workflow that a step calls are named `STEP.STEP`.
    pub steps: Vec<StepPreview>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StepPreview {
    pub name: Text,
    #[serde(rename = "type")]
    pub kind: Text,
    pub after: Vec<Text>,
    /// What it would do. A value that an earlier step gives is shown as it is written.
    pub action: Option<String>,
    pub problem: Option<String>,
}

impl Preview {
    /// `own_flow` is the device's own flow file.
    pub fn of(request: &Request, config: &Config, registry: &Registry, own_flow: &Path) -> Result<Self> {
        let (book, run) = (&request.book, request.prepare(0)?);
        let (workflow, mut steps, secrets) =
            (book.workflow(Some(&request.workflow))?, Vec::new(), run.params.secrets());
        book.within(config, registry, own_flow, |it| add_steps(book, workflow, &run, "", it, &mut steps));
        for text in steps.iter_mut().flat_map(|step| step.action.iter_mut().chain(&mut step.problem)) {
            *text = hidden(&config.redactor.apply(text.trim()), &secrets);
        }
        let valid = steps.iter().all(|step| step.problem.is_none());
        Ok(Self { valid, workflow: workflow.name.clone(), params: run.params.shown(&secrets), steps })
    }
}

fn add_steps(
    book: &Book,
    workflow: &Workflow,
    run: &Run,
    prefix: &str,
    surroundings: &Surroundings,
    steps: &mut Vec<StepPreview>,
) {
    let scope = run.scope();
    for step in &workflow.steps {
        let (rules, mut action) = (&step.rules, step.work.preview(&scope, surroundings));
        let called = step.work.called().and_then(|name| book.workflows.get(name));
        // Its steps can be worked out only if its parameters are known already.
        let inner = called.zip(step.work.known_params(&scope)).and_then(|(called, params)| {
            let prepared = called.prepare(run.summary.clone(), run.time, &params);
            Some((called, prepared.map_err(|why| action = Err(why)).ok()?))
        });
        steps.push(StepPreview {
            name: format!("{prefix}{}", rules.name).into(),
            kind: rules.kind.clone(),
            after: rules.after.iter().map(|link| format!("{prefix}{link}").into()).collect(),
            problem: action.as_ref().err().cloned(),
            action: action.ok(),
        });
        if let Some((called, inner)) = inner {
            add_steps(book, called, &inner, &format!("{prefix}{}.", rules.name), surroundings, steps);
        }
    }
}
