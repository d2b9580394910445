//! The kinds of step: their settings, and one attempt at their work. Dropping an attempt ends it.

mod flow;
mod http;
mod mqtt;
mod program;
mod sql;
mod wait;

use anyhow::{Result, anyhow};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use weirgate_core::settings::{Findings, IndexMap, Node, Objections, Resource, read_checked};
use weirgate_core::{Expression, Map, Period, Record, Settings, Template, Text, Value, json};

pub use self::flow::FlowStep;
use self::http::HttpStep;
use self::mqtt::MqttStep;
use self::program::ProgramStep;
pub use self::program::guard_process_group;
use self::sql::SqlStep;
use self::wait::WaitStep;
use super::definition::Surroundings;
use super::run::{BRANCH, DONE, FAILURE, SUCCESS};
use super::runner::Attempt;
use super::values::{Binding, Bindings, MAX_DATA, render, resolve_all};

/// The branch of a decision none of whose conditions holds.
pub const OTHERWISE: &str = "otherwise";
const MAX_RETRIES: u32 = 1000;
/// An output that is text may be there twice, as itself and as `json`.
const MAX_TEXT_BYTES: usize = MAX_DATA.0 as usize / 4;
const HOUR: Option<Period> = Some(Period::seconds(3600));

/// Every step has a `type`, and takes these too.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepOptions {
    /// What it waits for: `STEP`, `STEP.failure`, `STEP.done`, `DECISION.BRANCH`, or `failure` for that of the run.
    #[serde(default)]
    pub after: Vec<Text>,
    /// If this is false the step is skipped, and those after it still run.
    pub when: Option<Expression>,
    /// How often it is tried again after a failure, and how often after the agent stopped in the middle of it.
    #[serde(default)]
    pub retries: u32,
    /// The pause before the first retry. It doubles each time, up to an hour.
    #[serde(default = "default_retry_delay")]
    pub retry_delay: Period,
    /// An attempt that takes longer is stopped, and fails. The default is 1h, 1m for `mqtt`, and none for `workflow`.
    pub timeout: Option<Period>,
    /// Its failure neither blocks the steps after it nor fails the run.
    #[serde(default)]
    pub may_fail: bool,
}

fn default_retry_delay() -> Period {
    Period::seconds(10)
}

impl Settings for StepOptions {
    fn check(&self, objections: &mut Objections) {
        if self.retries > MAX_RETRIES {
            objections.error("retries", format!("the limit is {MAX_RETRIES}"), "lengthen `retry_delay` instead");
        }
        if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            objections.error("timeout", "every attempt would time out", "write a time like 10m");
        }
    }
}

pub type Reader = fn(&Node, &mut Findings) -> Option<Work>;

pub struct Kind {
    pub name: &'static str,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    /// A flow is read by the engine instead.
    pub read: Option<Reader>,
    pub outputs: &'static [&'static str],
    pub timeout: Option<Period>,
    /// It goes on from where it was after a restart.
    pub resumes: bool,
}

macro_rules! kind {
    ($name:literal, $variant:ident($settings:ty), $outputs:expr) => {
        Kind {
            name: $name,
            schema: <$settings>::json_schema,
            read: Some(|node, findings| read_checked::<$settings>(node, findings).map(|it| Work::$variant(it.into()))),
            outputs: &$outputs,
            timeout: HOUR,
            resumes: false,
        }
    };
}

pub static KINDS: [Kind; 8] = [
    Kind { name: "flow", schema: flow::schema, read: None, outputs: &flow::OUTPUTS, timeout: HOUR, resumes: true },
    kind!("program", Program(ProgramStep), ["status", "stdout", "json"]),
    kind!("http", Http(HttpStep), ["status", "body", "json"]),
    Kind { timeout: Some(Period::seconds(60)), ..kind!("mqtt", Mqtt(MqttStep), []) },
    kind!("sql", Sql(SqlStep), ["rows", "row", "changed"]),
    Kind { timeout: None, resumes: true, ..kind!("workflow", Workflow(Call), []) },
    kind!("decision", Decision(Decision), [BRANCH]),
    Kind { resumes: true, ..kind!("wait", Wait(WaitStep), []) },
];

pub enum Work {
    Flow(FlowStep),
    Program(Box<ProgramStep>),
    Http(Box<HttpStep>),
    Mqtt(Box<MqttStep>),
    Sql(Box<SqlStep>),
    Workflow(Box<Call>),
    Decision(Box<Decision>),
    Wait(Box<WaitStep>),
}

impl Work {
    pub fn called(&self) -> Option<&str> {
        if let Self::Workflow(call) = self { Some(&call.workflow) } else { None }
    }

    /// What it hands to the workflow that it calls, if that needs no other step's outputs.
    pub fn known_params(&self, scope: &Record) -> Option<Map> {
        let Self::Workflow(call) = self else { return None };
        preview_all(&call.params, scope).ok().filter(|shown| !reads_results(shown))?;
        resolve_all(&call.params, scope).ok()
    }

    /// Call it inside the scope in which the settings were read.
    pub fn resources(&self) -> Vec<Resource> {
        if let Self::Mqtt(step) = self { step.connection.resources() } else { Vec::new() }
    }

    /// Whether it does more than wait.
    pub fn is_busy(&self) -> bool {
        !matches!(self, Self::Workflow(_) | Self::Decision(_) | Self::Wait(_))
    }

    /// What it puts into `outputs` counts even if it fails.
    pub async fn attempt(&self, attempt: &Attempt, outputs: &mut Map) -> Result<()> {
        match self {
            Self::Flow(step) => step.run(attempt, outputs).await,
            Self::Program(step) => step.run(attempt, outputs).await,
            Self::Http(step) => step.run(attempt, outputs).await,
            Self::Mqtt(step) => step.run(attempt).await,
            Self::Sql(step) => step.run(attempt, outputs).await,
            Self::Wait(step) => step.run(attempt).await,
            Self::Decision(step) => {
                step.decide(&attempt.scope).map(|chosen| *outputs = chosen).map_err(|it| anyhow!(it))
            }
            Self::Workflow(step) => {
                let params = resolve_all(&step.params, &attempt.scope).map_err(|why| anyhow!(why))?;
                attempt.call(&step.workflow, params).await.map(|given_back| *outputs = given_back)
            }
        }
    }

    /// What it would do, as far as that is known before any step has run. The error is why it could not.
    pub fn preview(&self, scope: &Record, surroundings: &Surroundings) -> Result<String, String> {
        match self {
            Self::Flow(step) => step.preview(scope, surroundings),
            Self::Program(step) => step.preview(scope),
            Self::Http(step) => step.preview(scope),
            Self::Mqtt(step) => step.preview(scope),
            Self::Sql(step) => step.preview(scope),
            Self::Wait(step) => step.preview(scope),
            Self::Workflow(step) => Ok(format!("{} {}", step.workflow, preview_all(&step.params, scope)?)),
            Self::Decision(step) => {
                let routes = step.routes.iter().map(|(name, test)| format!("{name} if {}", test.source()));
                Ok(routes.collect::<Vec<_>>().join("; "))
            }
        }
    }
}

/// Runs another workflow of the same file, as a run of its own. That one's `outputs` are this step's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// Its name.
    pub workflow: Text,
    /// Its parameters.
    #[serde(default)]
    params: Bindings,
}

impl Settings for Call {}

/// Takes the first branch whose condition holds, or else `otherwise`. Its output is `branch`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    /// Each branch and its condition. A step is on a branch if it comes `after: DECISION.BRANCH`.
    routes: IndexMap<String, Expression>,
}

impl Settings for Decision {
    fn check(&self, objections: &mut Objections) {
        if self.routes.is_empty() {
            objections.error("routes", "there is nothing to decide", "write each branch as `name: condition`");
        }
        for name in self.routes.keys().filter(|name| [SUCCESS, FAILURE, DONE, OTHERWISE].contains(&name.as_str())) {
            objections.error(&format!("routes.{name}"), format!("every decision has `{name}` already"), "rename it");
        }
    }
}

impl Decision {
    pub fn decide(&self, scope: &Record) -> Result<Map, String> {
        let mut holding = self.routes.iter().map(|(name, test)| Ok(test.is_true(scope)?.then_some(name.as_str())));
        let first: Option<Result<_, String>> = holding.find_map(Result::transpose);
        Ok(Map::from_iter([(BRANCH, first.transpose()?.unwrap_or(OTHERWISE))]))
    }
}

const NOT_PLAIN: &str = "the value is no plain word, number or time; mark it `| safe` if it can be trusted";

fn is_number(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(f64::is_finite)
}

/// Whether it can change the structure of no path, glob, statement or script.
fn is_plain(text: &str) -> bool {
    let has_plain_letters = text.chars().all(|letter| letter.is_alphanumeric() || "_.:+-@".contains(letter));
    is_number(text) || text.starts_with(char::is_alphanumeric) && has_plain_letters && !text.contains("--")
}

/// Gives `source` itself where it reads what a step has yet to give.
fn previewed(source: &str, resolve: impl FnOnce() -> Result<String, String>) -> Result<String, String> {
    if reads_results(source) { Ok(source.into()) } else { resolve() }
}

fn reads_results(source: &str) -> bool {
    ["steps.", "steps[", "run.error", "run.failed_step"].iter().any(|name| source.contains(name))
}

fn preview_all(bindings: &Bindings, scope: &Record) -> Result<String, String> {
    let one = |(name, binding): (&String, &Binding)| {
        let source = match binding {
            Binding::Whole(expression) => format!("{{{{ {} }}}}", expression.source()),
            Binding::Text(template) => template.source().into(),
            _ => return Ok(format!("{name}={}", binding.resolve(scope).unwrap_or("…".into()))),
        };
        Ok(format!("{name}={}", previewed(&source, || binding.resolve(scope).map(|value| value.to_string()))?))
    };
    bindings.iter().map(one).collect::<Result<Vec<_>, String>>().map(|all| all.join(" "))
}

/// What a step sends: a text, or a value as JSON.
fn content(text: Option<&Template>, value: Option<&Binding>, scope: &Record) -> Result<Option<Vec<u8>>> {
    let text = text.map(|text| render(text, scope).map(String::into_bytes));
    text.or_else(|| Some(value?.resolve(scope).map(|it| json::to_vec(&it)))).transpose().map_err(|why| anyhow!(why))
}

/// Makes outputs of what a step was answered. Half of it would pass for the whole, so too much gives none.
fn keep_answer(name: &str, bytes: &[u8], attempt: &Attempt, outputs: &mut Map) {
    let text = Value::from(String::from_utf8_lossy(bytes).trim_end());
    if bytes.len() > MAX_TEXT_BYTES || json::to_vec(&text).len() > 2 * MAX_TEXT_BYTES {
        return attempt.log(&format!("`{name}` is over {} KiB, so it is not kept as an output", MAX_TEXT_BYTES >> 10));
    }
    outputs.insert(name, text);
    json::parse(bytes).into_iter().for_each(|value| outputs.insert("json", value));
}
