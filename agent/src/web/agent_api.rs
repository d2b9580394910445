//! The routes of one agent.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::Text;
use weirgate_store::DEAD_LETTERS;

use super::history::{self, History, Plots};
use super::metrics;
use super::route::{Arguments, Fields, FlowFile, Nothing, Route, Session, to_json};
use super::server::{Entrance, Pulse, Server};
use super::tokens::Tokens;
use crate::commands::*;
use crate::config::Config;
use crate::flows::Graph;
use crate::logging::Level;

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

pub struct Agent {
    commands: Rc<Commands>,
    history: RefCell<History>,
}

/// Starts nothing unless `web.listen` is set.
pub fn serve_agent(config: &Config, commands: &Rc<Commands>) -> Result<Option<Server>> {
    let settings = &config.settings.web;
    let Some(listen) = settings.listen else { return Ok(None) };
    let ((tokens, own_token), pulse) = (Tokens::load(settings, &config.data_dir)?, Pulse::default());
    let agent = Rc::new(Agent { commands: commands.clone(), history: RefCell::default() });
    let entrance = Entrance { title: "Weirgate", listen, tls: settings.tls.as_ref(), tokens, pulse: pulse.clone() };
    let routes = routes();
    #[cfg(feature = "workflows")]
    let routes = routes.into_iter().chain(super::job_api::routes()).collect();
    let mut server = Server::start(entrance, agent.clone(), routes)?;
    server.tasks.spawn_local(async move {
        // The agent keeps the turn until its first flow runs.
        drop(agent.commands.turn().await);
        let mut ticks = tokio::time::interval(history::PACE);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let status = agent.commands.status().await;
            pulse.beat(status.as_ref().is_ok_and(|status| status.storage.problem.is_none()));
            status.iter().for_each(|status| agent.history.borrow_mut().note(status));
        }
    });
    let token = own_token.map(|file| format!(", and its token is in {}", file.display())).unwrap_or_default();
    tracing::info!("the console is at {}{token}", server.url);
    Ok(Some(server))
}

#[derive(Deserialize, JsonSchema)]
pub struct Limit {
    /// The default is 50, and the most 1000.
    limit: Option<usize>,
}

impl Limit {
    pub fn get(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT)
    }
}

#[derive(Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default)]
struct Choice {
    /// Only the records with these ids.
    id: Vec<String>,
    /// Only records that failed in this processor.
    failed_in: Option<String>,
    /// Only records whose reason contains this text.
    reason: Option<String>,
}

impl Choice {
    /// The paths of the dead letters name no queue.
    fn within(self, queue: &str) -> Selection {
        let queue = if queue.is_empty() { DEAD_LETTERS } else { queue }.into();
        Selection { queue, ids: self.id, failed_in: self.failed_in, reason: self.reason }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Peek {
    #[serde(flatten)]
    choice: Choice,
    /// The `next` of the page before. A page may be short before the end.
    #[serde(default)]
    from: u64,
    #[serde(flatten)]
    limit: Limit,
}

#[derive(Deserialize, JsonSchema)]
struct Retry {
    #[serde(flatten)]
    choice: Choice,
    /// The processor that gets them. The default for a dead letter is the one it failed in.
    to: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
struct Purge {
    #[serde(flatten)]
    choice: Choice,
    /// Needed when there is no condition.
    #[serde(default)]
    all: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    #[serde(flatten)]
    filter: Filter,
    /// The `next` of the page before.
    after: Option<String>,
    #[serde(flatten)]
    limit: Limit,
}

#[derive(Deserialize, JsonSchema)]
struct Replay {
    #[serde(flatten)]
    filter: Filter,
    /// The processor that gets them. The default is the one whose queue they left.
    to: Option<Text>,
    /// Only count them.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Tap {
    /// The `tap` of the answer before, to get what has passed since.
    tap: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Span {
    /// How far back: the default is 600, and the most 86400.
    seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
struct NewLevel {
    level: Level,
}

impl Fields for Limit {}
impl Fields for Peek {}
impl Fields for Retry {}
impl Fields for Purge {}
impl Fields for Search {}
impl Fields for Replay {}
impl Fields for Tap {}
impl Fields for Span {}
impl Fields for NewLevel {}

/// A route that is one command, made from the name in its path and its arguments.
pub fn command<Answer: JsonSchema, A: Arguments>(
    operation: &'static str,
    summary: &'static str,
    make: fn(String, A) -> Result<Command>,
) -> Route<Agent> {
    Route::new::<Answer, A>(operation, summary, async move |agent: &Agent, request, arguments| {
        let command = make(request.name.clone(), arguments)?;
        Ok(Box::<str>::from(agent.commands.execute(&request.who, command).await?).into())
    })
}

fn peek(queue: String, Peek { choice, from, limit }: Peek) -> Result<Command> {
    Ok(Command::QueueRead { selection: choice.within(&queue), from, limit: limit.get() })
}

fn retry(queue: String, Retry { choice, to }: Retry) -> Result<Command> {
    Ok(Command::QueueRetry { selection: choice.within(&queue), to })
}

fn purge(queue: String, Purge { choice, all }: Purge) -> Result<Command> {
    let refusal = r#"this would delete every record for good; send {"all": true} to do it"#;
    ensure!(all || choice != Choice::default(), WrongCall(refusal.into()));
    Ok(Command::QueuePurge { selection: choice.within(&queue) })
}

/// Routes with the same path stand together, and a fixed path before one with a name in its place.
fn routes() -> Vec<Route<Agent>> {
    vec![
        Session::route("agent"),
        Route::new::<Status, _>(
            "GET /api/v1/status",
            "How each processor, each queue and the storage is",
            async |agent: &Agent, _, Nothing {}| to_json(&agent.commands.redacted_status().await?),
        ),
        Route::new::<Plots, _>(
            "GET /api/v1/history",
            "Rates and queue depths over time, since the agent started",
            async |agent: &Agent, _, Span { seconds }| to_json(&agent.history.borrow().plots(seconds.unwrap_or(0))),
        ),
        command::<FlowText, _>("GET /api/v1/flow", "The running flow", |_, Nothing {}| Ok(Command::FlowGet)),
        command::<Applied, _>("PUT /api/v1/flow", "Write the flow file, and run it", |_, FlowFile(text)| {
            Ok(Command::FlowApply { text, confined: true })
        }),
        command::<Checked, _>(
            "POST /api/v1/flow/validate",
            "Find a flow's mistakes and run it on recent input, changing nothing",
            |_, FlowFile(text)| Ok(Command::FlowCheck { text, confined: true }),
        ),
        command::<Applied, _>("POST /api/v1/flow/reload", "Read the flow file again", |_, Nothing {}| {
            Ok(Command::Reload { local: false })
        }),
        command::<Graph, _>("GET /api/v1/flow/graph", "Processors and connections", |_, Nothing {}| {
            Ok(Command::FlowGraph)
        }),
        command::<Vec<Text>, _>(
            "POST /api/v1/processors/{name}/stop",
            "Stop a processor; the answer names all that are held back",
            |name, Nothing {}| Ok(Command::ProcessorStop { processor: name.into() }),
        ),
        command::<Vec<Text>, _>("POST /api/v1/processors/{name}/start", "Start a processor", |name, Nothing {}| {
            Ok(Command::ProcessorStart { processor: name.into() })
        }),
        command::<Tapped, _>(
            "GET /api/v1/tap/{output}",
            "Wait up to a second for records that leave PROCESSOR or PROCESSOR.PORT, or that reach a sink",
            |output, Tap { tap }| Ok(Command::Tap { output, tap }),
        ),
        Route::new::<Vec<QueueStatus>, _>(
            "GET /api/v1/queues",
            "Each queue's depth and age",
            async |agent: &Agent, _, Nothing {}| to_json(&agent.commands.status().await?.queues),
        ),
        command::<Records, _>("GET /api/v1/queues/{name}", "A queue's records, oldest first", peek),
        command::<Moved, _>("POST /api/v1/queues/{name}/retry", "Feed a queue's records to a processor", retry),
        command::<Moved, _>("POST /api/v1/queues/{name}/purge", "Delete a queue's records for good", purge),
        command::<Records, _>("GET /api/v1/dead-letters", "The dead letters, oldest first", peek),
        command::<Moved, _>("POST /api/v1/dead-letters/retry", "Feed dead letters to a processor again", retry),
        command::<Moved, _>("POST /api/v1/dead-letters/purge", "Delete dead letters for good", purge),
        command::<Found, _>("GET /api/v1/provenance", "Search the events", |_, Search { filter, after, limit }| {
            Ok(Command::ProvenanceSearch { filter, after, limit: limit.get() })
        }),
        command::<Replayed, _>(
            "POST /api/v1/provenance/replay",
            "Send delivered records again under new ids; without `kind`, those that were sent",
            |_, Replay { filter, to, dry_run }| Ok(Command::ProvenanceReplay { filter, to, dry_run }),
        ),
        command::<Shown, _>("GET /api/v1/provenance/{id}", "A record's events and content", |id, Nothing {}| {
            Ok(Command::ProvenanceShow { id })
        }),
        command::<Lineage, _>("GET /api/v1/provenance/{id}/lineage", "A record and its relatives", |id, Nothing {}| {
            Ok(Command::ProvenanceLineage { id })
        }),
        #[cfg(feature = "cluster")]
        command::<crate::cluster::ClusterStatus, _>(
            "GET /api/v1/cluster",
            "Each node of the cluster, with its status",
            |_, Nothing {}| Ok(Command::ClusterStatus),
        ),
        #[cfg(feature = "cluster")]
        command::<(), _>(
            "POST /api/v1/cluster/{name}/offload",
            "Have a node close its sources and move its records to the others",
            |node, Nothing {}| Ok(Command::ClusterOffload { node }),
        ),
        #[cfg(feature = "cluster")]
        command::<(), _>(
            "POST /api/v1/cluster/{name}/resume",
            "Put an offloaded node back to work",
            |node, Nothing {}| Ok(Command::ClusterResume { node }),
        ),
        #[cfg(feature = "cluster")]
        command::<(), _>(
            "POST /api/v1/cluster/{name}/remove",
            "Take a node that is gone off the list",
            |node, Nothing {}| Ok(Command::ClusterRemove { node }),
        ),
        command::<Vec<Change>, _>("GET /api/v1/audit", "Who changed what, newest first", |_, limit: Limit| {
            Ok(Command::Audit { limit: limit.get() })
        }),
        command::<Level, _>("PUT /api/v1/log-level", "Change how much is logged", |_, NewLevel { level }| {
            Ok(Command::LogLevel { level })
        }),
        Route::new::<String, _>("GET /metrics", "Metrics for Prometheus", async |agent: &Agent, _, Nothing {}| {
            Ok(metrics::render(&agent.commands.status().await?))
        })
        .answering_in(metrics::MEDIA_TYPE),
    ]
}
