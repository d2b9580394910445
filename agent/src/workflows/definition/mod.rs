//! From the text of a flow file to its checked workflows.

mod links;
mod load;
mod names;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Findings, IndexMap, Node, SourceFile, Span, Unset, suggest};
use weirgate_core::{Expression, Map, Period, Registry, Text, Timestamp, Value, json};

pub use self::load::load;
use super::run::{Rules, Run, StepRun, Summary};
use super::steps::Work;
use super::values::{Binding, Bindings, Data};
use crate::commands::WrongCall;
use crate::config::Config;
use crate::fleet::device::confine::Confinement;
use crate::fleet::place_carried_files;
use crate::flows::{Flow, Origin};

/// What a run is pinned to. Its variables are not filled in, so their values are never stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// Relative paths start beside it.
    pub path: PathBuf,
    pub text: String,
    /// The files that came with a push: each as it is written, and where it is kept.
    pub carried: Vec<(String, PathBuf)>,
    /// It came from afar, and so is held to `allow`.
    pub is_confined: bool,
    /// It was sent for one run, and is not the agent's flow.
    pub is_submitted: bool,
}

/// What workflows are checked against.
pub struct Surroundings<'a> {
    pub config: &'a Config,
    pub registry: &'a Registry,
    pub may_read: &'a dyn Fn(&str) -> Result<(), Unset>,
    pub confinement: Option<Confinement<'a>>,
}

/// The workflows of one file.
pub struct Book {
    pub definition: Definition,
    pub digest: String,
    pub workflows: IndexMap<Text, Workflow>,
    file: Arc<SourceFile>,
}

/// A graph of steps, under its name in `workflows:`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkflowSettings {
    /// Its parameters and their defaults, read as `params.NAME`. One with no default must be given.
    #[serde(default)]
    pub params: IndexMap<String, Option<Binding>>,
    /// What a run that succeeds gives back.
    #[serde(default)]
    pub outputs: Bindings,
    /// How many of its runs may be under way at once. The others wait their turn.
    #[serde(default = "one")]
    pub concurrency: std::num::NonZeroU8,
}

fn one() -> std::num::NonZeroU8 {
    std::num::NonZeroU8::MIN
}

pub struct Workflow {
    pub name: Text,
    pub settings: WorkflowSettings,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub rules: Rules,
    pub when: Option<Expression>,
    pub timeout: Option<Period>,
    pub work: Work,
}

impl Definition {
    pub fn of(flow: &Flow) -> Self {
        let path = std::path::absolute(&flow.file.path).unwrap_or_default();
        Self {
            path,
            text: flow.file.text.clone(),
            carried: flow.carried.clone(),
            is_confined: flow.origin == Origin::Pushed,
            is_submitted: false,
        }
    }

    pub fn submitted(path: PathBuf, text: String, is_confined: bool) -> Self {
        Self { path, text, carried: Vec::new(), is_confined, is_submitted: true }
    }

    pub fn digest(&self) -> String {
        format!("{:032x}", twox_hash::XxHash3_128::oneshot(&serde_json::to_vec(self).unwrap_or_default()))
    }

    /// Mistakes come back as [`Findings`]. `own_flow` is the device's own flow file.
    pub fn load(self, config: &Config, registry: &Registry, own_flow: &Path) -> Result<Book> {
        let (file, digest) = (SourceFile::new(&self.path, &self.text), self.digest());
        let mut book = Book { definition: self, digest, workflows: IndexMap::new(), file };
        let mut findings = Findings::default();
        match Node::parse(&book.file) {
            Ok(mut flow) => {
                place_carried_files(&mut flow, &book.definition.carried);
                book.workflows = book.within(config, registry, own_flow, |it| load(&flow, it, &mut findings));
            }
            Err(mistake) => findings.push(mistake),
        }
        if findings.errors() == 0 { Ok(book) } else { Err(findings.into()) }
    }
}

impl Book {
    pub fn within<T>(
        &self,
        config: &Config,
        registry: &Registry,
        own_flow: &Path,
        work: impl FnOnce(&Surroundings) -> T,
    ) -> T {
        let Definition { carried, is_confined, .. } = &self.definition;
        let may_read = |name: &str| if *is_confined { config.settings.allow.may_read(name) } else { Ok(()) };
        let confinement = is_confined.then_some(Confinement { file: &self.file, carried, config, own_flow });
        work(&Surroundings { config, registry, may_read: &may_read, confinement })
    }

    /// The settings of flows that a run fills in.
    pub fn open_settings(&self) -> Vec<Span> {
        let steps = self.workflows.values().flat_map(|workflow| &workflow.steps);
        let flows = steps.filter_map(|step| if let Work::Flow(flow) = &step.work { Some(flow) } else { None });
        flows.flat_map(|flow| flow.values()).map(|(_, span)| span).collect()
    }

    /// With no name, the one that is no step of another.
    pub fn workflow(&self, name: Option<&str>) -> Result<&Workflow> {
        let names = || self.workflows.keys().map(Text::as_str);
        let calls = || self.workflows.values().flat_map(|it| &it.steps).filter_map(|step| step.work.called());
        let outermost: Vec<_> = names().filter(|name| calls().all(|called| called != *name)).collect();
        let mistake = match (name, &outermost[..]) {
            (_, []) if self.definition.is_submitted => "this file has no `workflows`".into(),
            (_, []) => "the running flow has no `workflows`".into(),
            (Some(name), _) | (None, &[name]) => match self.workflows.get(name) {
                Some(workflow) => return Ok(workflow),
                None => format!("there is no workflow `{name}`; {}", suggest(name, names())),
            },
            (None, several) => format!("name one of the file's workflows: {}", several.join(", ")),
        };
        bail!(WrongCall(mistake))
    }
}

impl Workflow {
    /// A run that has not started, with its parameters worked out.
    pub fn prepare(&self, summary: Summary, time: Timestamp, given: &Map) -> Result<Run, String> {
        let declared = &self.settings.params;
        if let Some((unknown, _)) = given.entries().iter().find(|(name, _)| !declared.contains_key(name.as_str())) {
            let hint = suggest(unknown, declared.keys().map(String::as_str));
            let hint = if hint.is_empty() { "it takes none" } else { &hint };
            return Err(format!("`{}` has no parameter `{unknown}`; {hint}", self.name));
        }
        let steps = self.steps.iter().map(|step| StepRun::new(step.rules.clone())).collect();
        let mut run =
            Run { summary: Summary { workflow: self.name.clone(), ..summary }, time, steps, ..Run::default() };
        for (name, default) in declared {
            let value = match (given.get(name), default) {
                (Some(value), Some(default)) => like_default(value, default),
                (Some(value), None) => Ok(value.clone()),
                (None, Some(default)) => default.resolve(&run.scope()),
                (None, None) => Err("it has no default, and none was given".into()),
            };
            run.params.0.insert(name, value.map_err(|why| format!("the parameter `{name}`: {why}"))?);
        }
        run.params = Data::settled(run.params.0).map_err(|why| format!("the parameters: {why}"))?;
        Ok(run)
    }
}

/// A command line has only text, so the default says what a value is.
fn like_default(value: &Value, default: &Binding) -> Result<Value, String> {
    let kind = match default {
        Binding::Fixed(default) => default.kind(),
        Binding::List(_) => Value::from(Vec::new()).kind(),
        Binding::Map(_) => Value::from(Map::default()).kind(),
        Binding::Whole(_) | Binding::Text(_) => return Ok(value.clone()),
    };
    let read = value.as_str().and_then(|text| json::parse(text.as_bytes()).ok()).unwrap_or_else(|| value.clone());
    if read.kind() == kind { Ok(read) } else { Err(format!("it must be {kind}, as its default is")) }
}
