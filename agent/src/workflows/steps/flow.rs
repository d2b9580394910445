//! The step that runs a finite flow, on the agent's own store and the thread of its sources and sinks.
//!
//! Its queues and positions belong to the step, and not to one run, so a cursor carries on from night to night. Runs
//! take turns at them. A [`Claim`] in the store tells a resumed run from a new one, and a finished flow from a cut one.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use weirgate_core::expr::Insertion;
use weirgate_core::registry::Role;
use weirgate_core::settings::{self, Finding, Findings, Node, Reach, Scope, Shape, Span, Unset};
use weirgate_core::{Clock, Map, Record, RunId, Template, Text};
use weirgate_engine::plan::Limits;
use weirgate_engine::{Plan, RunStatus};
use weirgate_store::{Commit, DEAD_LETTERS, Key, Store};

use super::{NOT_PLAIN, is_plain, reads_results};
use crate::flows::Remark;
use crate::job::{Job, Outcome};
use crate::workflows::definition::Surroundings;
use crate::workflows::runner::{Attempt, decode, encode};
use crate::workflows::triggers::{START_WORKFLOW, connections_named_in};

pub const OUTPUTS: [&str; 5] = ["read", "written", "dirty", "dropped", "seconds"];
/// Stands for a value of a run while the flow is only being checked.
const STAND_IN: &str = "1";
/// A step's queues leave the rest of the quota to the flow that streams.
const SHARE_OF_QUOTA: u64 = 4;
const CLAIM: &str = ".claim";
/// The ids of runs start at 1.
const NOBODY: u64 = 0;

pub fn schema(generator: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({
        "description": "Runs a finite flow to its end. Any of its settings may hold `${params.NAME}`, \
            `${steps.STEP.NAME}` or `${run.NAME}`. Its outputs are `read`, `written`, `dirty`, `dropped` and `seconds`.",
        "type": "object",
        "additionalProperties": false,
        "required": ["processors"],
        "properties": {
            "processors": { "description": "As in a flow file.", "type": "object" },
            "restart": {
                "description": "Each run reads everything again, where otherwise a source goes on from its position.",
                "type": "boolean",
                "default": false,
            },
            "limits": Limits::json_schema(generator),
        },
    })
}

pub struct FlowStep {
    /// As it is written, with the connections that it names.
    flow: Node,
    restarts: bool,
}

/// Which run of a workflow last used a step's queues, and for which run of the flow.
#[derive(Serialize, Deserialize)]
struct Claim {
    run: u64,
    round: u32,
    flow_run: u64,
    /// It passed an error limit, so going on with it would fail at once.
    is_spoilt: bool,
}

/// No environment variable has a dot in its name.
fn is_of_run(variable: &str) -> bool {
    variable.contains('.')
}

fn template_of(variable: &str, surroundings: &Surroundings) -> (Result<Template, String>, Reach) {
    Scope::new(&surroundings.config.device()).enter(|| format!("{{{{ {variable} }}}}").parse())
}

/// A value can land in a path, a glob or a statement, so it must be one plain word.
fn plain_value(variable: &str, scope: &Record, surroundings: &Surroundings) -> Result<String, String> {
    let mut value = String::new();
    template_of(variable, surroundings).0?.render_vetted(scope, &mut value, &|Insertion { text, from_content }| {
        match is_plain(text) || !from_content {
            true => Ok(()),
            false => Err(NOT_PLAIN.into()),
        }
    })?;
    Ok(value)
}

impl FlowStep {
    pub fn new(mut flow: Node, connections: Option<&Node>, findings: &mut Findings) -> Self {
        let restart = flow.take(|key| key == "restart");
        let restarts = restart.get("restart").and_then(|it| settings::read(it, findings)).unwrap_or_default();
        if let Some(all) = connections.filter(|_| flow.get("connections").is_none()) {
            let named = connections_named_in(&flow);
            flow.insert("connections", all.clone().take(|name| named.iter().any(|it| it == name)));
        }
        Self { flow, restarts }
    }

    /// Each value of a run that it reads, and where.
    pub fn values(&self) -> Vec<(String, Span)> {
        fn visit(node: &Node, found: &RefCell<Vec<(String, Span)>>) {
            let note = |name: &str| {
                found.borrow_mut().extend(is_of_run(name).then(|| (name.into(), node.span.clone())));
                Ok(String::new())
            };
            match &node.shape {
                Shape::Scalar { .. } => node.clone().expand_variables(&note, &mut Findings::default()),
                Shape::List(items) => items.iter().for_each(|item| visit(item, found)),
                Shape::Map(entries) => entries.iter().for_each(|(_, value)| visit(value, found)),
            }
        }
        let found = RefCell::default();
        visit(&self.flow, &found);
        found.into_inner()
    }

    /// Gives the names that it reads.
    pub fn check(&self, surroundings: &Surroundings, findings: &mut Findings) -> Vec<(Text, Span)> {
        let mut uses = Vec::new();
        for (variable, span) in self.values() {
            let (compiled, reach) = template_of(&variable, surroundings);
            let names = reach.fields.iter().filter(|field| !field.name.starts_with("attr"));
            uses.extend(names.map(|field| (field.name.clone(), span.clone())));
            compiled.err().into_iter().for_each(|why| findings.push(Finding::error(&span, why.replace('\n', "; "))));
        }
        let (_, found) = self.plan(surroundings, &|_| None);
        found.all().iter().for_each(|finding| findings.push(finding.clone()));
        uses
    }

    /// `value_of` gives `None` for what is not known yet. The settings that hold such a value are not judged.
    fn plan(
        &self,
        surroundings: &Surroundings,
        value_of: &dyn Fn(&str) -> Option<Result<String, String>>,
    ) -> (Option<Plan>, Findings) {
        let variable = |name: &str| match is_of_run(name) {
            true => value_of(name).unwrap_or(Ok(STAND_IN.into())).map_err(Unset::Refused),
            false => surroundings.variable(name),
        };
        let (plan, mut found) = surroundings.config.load_plan(Ok(self.flow.clone()), surroundings.registry, &variable);
        if let Some(plan) = &plan {
            check_plan(plan, &mut found);
            surroundings.confinement.iter().for_each(|confinement| confinement.check_plan(plan, &mut found));
        }
        let open: Vec<_> = self.values().into_iter().filter(|(name, _)| value_of(name).is_none()).collect();
        let mut findings = Findings::default();
        let is_judged = |finding: &&Finding| open.iter().all(|(_, span)| *span != finding.span);
        found.all().iter().filter(is_judged).for_each(|finding| findings.push(finding.clone()));
        (plan.filter(|_| found.errors() == 0), findings)
    }

    pub fn preview(&self, scope: &Record, surroundings: &Surroundings) -> Result<String, String> {
        let (_, findings) =
            self.plan(surroundings, &|name| (!reads_results(name)).then(|| plain_value(name, scope, surroundings)));
        if findings.errors() > 0 {
            return Err(Remark::errors(&findings, &surroundings.config.redactor));
        }
        let processors = self.flow.get("processors").map_or(&[][..], Node::entries);
        Ok(processors.iter().filter_map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", "))
    }

    pub async fn run(&self, attempt: &Attempt, outputs: &mut Map) -> Result<()> {
        let flows = &attempt.flows;
        let (plan, findings) = attempt.within(|it| self.plan(it, &|name| Some(plain_value(name, &attempt.scope, it))));
        let mut plan = plan.ok_or_else(|| anyhow!(Remark::errors(&findings, &flows.config.redactor)))?;
        let mut findings = Findings::default();
        plan.try_files(&flows.config.device(), &mut findings);
        if findings.errors() > 0 {
            bail!(Remark::errors(&findings, &flows.config.redactor));
        }
        let store = attempt.store().clone();
        plan.flow = attempt.place();
        for share in &mut plan.shares {
            let has_size = plan.steps.iter().any(|step| step.name == share.queue.name && step.sink.max_size.is_some());
            share.queue.flow = plan.flow.clone();
            share.limit /= if has_size { 1 } else { SHARE_OF_QUOTA };
        }
        let (turn, before) = loop {
            let turn = attempt.turn_at(&plan.flow).await;
            match Claim::load(&store, &plan).await? {
                // It was cut off by a restart, and must go on first.
                Some(claim) if attempt.is_rival(claim.run) => attempt.yield_to(claim.run, turn).await,
                claim => break (turn, claim),
            }
        };
        let claim = match Claim::renew(before, attempt, &plan, self.restarts).await? {
            Ok(claim) => claim,
            Err(totals) => {
                put_totals(&totals, outputs);
                return Ok(());
            }
        };
        let (engine, problem) =
            (flows.engine.beside(store.clone(), flows.config.device(), Clock::system()), Rc::new(RefCell::new(None)));
        attempt.waits_for({
            let problem = problem.clone();
            move || problem.borrow().clone()
        });
        let ((_is_wanted, withdrawn), log, name) = (oneshot::channel::<()>(), attempt.logger(), plan.flow.clone());
        // As a task, so that the flow stops in good order even if this attempt is dropped.
        let summary = actix::spawn(async move {
            let job = Job { engine: &engine, store: &store, plan: &plan };
            let mut watch = |summary: &crate::job::Summary| {
                let is_new = *problem.borrow() != summary.problem;
                if let Some(new) = summary.problem.as_ref().filter(|_| is_new) {
                    log(new);
                    problem.replace(Some(new.clone()));
                }
            };
            let summary = match engine.apply(plan.clone()).await {
                Ok(()) => tokio::select! {
                    summary = job.follow(&mut watch) => summary,
                    _ = withdrawn => Err(anyhow!("it was stopped")),
                },
                Err(error) => Err(error),
            };
            engine.close().await?;
            if summary.as_ref().is_ok_and(|summary| summary.outcome == Outcome::Failed) {
                Claim { is_spoilt: true, ..claim }.save(&store, &plan).await?;
            }
            drop(turn);
            summary
        });
        let summary = summary.await??;
        put_totals(&summary.run, outputs);
        let RunStatus { read, written, dirty, failure, .. } = summary.run;
        attempt.log(&format!("{read} records read, {written} written, {dirty} dirty"));
        if dirty > 0 {
            attempt.log(&format!("`weirgate queue peek {name}/{DEAD_LETTERS}` shows why"));
        }
        failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }
}

fn check_plan(plan: &Plan, findings: &mut Findings) {
    for step in &plan.steps {
        if step.role == Role::Source && !step.description.finite {
            let mistake =
                Finding::error(&step.name_span, format!("`{}` never ends, so this step would not", step.name));
            findings.push(mistake.help("use a source that ends, such as `sql_in`, or `file_in` with `follow: false`"));
        }
        if step.kind == START_WORKFLOW {
            let mistake = Finding::error(&step.name_span, "a step's flow cannot start workflows");
            findings.push(mistake.help("use a step of `type: workflow`"));
        }
        for (field, span) in &step.reach.content_fields {
            if ["params.", "steps."].iter().any(|start| field.name.starts_with(start)) {
                let mistake = Finding::error(span, format!("inside a flow, `{}` is a field of a record", field.name));
                findings.push(
                    mistake.help(format!("for the run's value write ${{{0}}}, and for the field this.{0}", field.name)),
                );
            }
        }
    }
}

fn put_totals(totals: &RunStatus, outputs: &mut Map) {
    let RunStatus { read, written, dirty, dropped, seconds, .. } = *totals;
    *outputs = OUTPUTS.into_iter().zip([read, written, dirty, dropped]).collect();
    outputs.insert("seconds", seconds);
}

impl Claim {
    async fn load(store: &Store, plan: &Plan) -> Result<Option<Self>> {
        Ok(store.state(&Key::new(&plan.flow, CLAIM)).await?.get(CLAIM).and_then(|bytes| decode(bytes).ok()))
    }

    async fn save(&self, store: &Store, plan: &Plan) -> Result<()> {
        let state = vec![(Key::new(&plan.flow, CLAIM), (CLAIM.into(), Some(encode(self).into())))];
        store.commit(Commit { state, ..Commit::default() }).await
    }

    /// Gives the flow's totals instead if it has finished already, and only the step's end was not stored.
    async fn renew(
        before: Option<Self>,
        attempt: &Attempt,
        plan: &Plan,
        restarts: bool,
    ) -> Result<Result<Self, RunStatus>> {
        let (store, run, round) = (attempt.store(), attempt.run_id(), attempt.round);
        let open = weirgate_engine::open_run(store, plan).await?.0;
        let is_in_the_way = match before {
            Some(own) if (own.run, own.round) == (run, round) && own.flow_run == open => return Ok(Ok(own)),
            Some(own) if (own.run, own.round) == (run, round) => {
                return Ok(Err(weirgate_engine::totals_of(store, plan, RunId(own.flow_run)).await?));
            }
            other => other.is_some_and(|other| other.flow_run == open && (other.run != run || other.is_spoilt)),
        };
        if is_in_the_way {
            // First, or after a crash its run would take the flow for finished.
            Self { run: NOBODY, round, flow_run: open, is_spoilt: true }.save(store, plan).await?;
        }
        if restarts {
            weirgate_engine::restart(store, plan).await?;
        } else if is_in_the_way {
            weirgate_engine::give_up(store, plan).await?;
        }
        let claim = Self { run, round, flow_run: weirgate_engine::open_run(store, plan).await?.0, is_spoilt: false };
        claim.save(store, plan).await?;
        Ok(Ok(claim))
    }
}
