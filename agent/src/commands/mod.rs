//! Every operation on an agent is one typed command. Each way in, such as the control socket, is a thin door to these.

mod audit;
mod flow;
#[cfg(feature = "workflows")]
mod job;
#[cfg(feature = "provenance")]
mod provenance;
mod queue;
mod status;
mod tap;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Mutex, MutexGuard};
use weirgate_core::Text;
use weirgate_core::monitor::printable;
use weirgate_core::settings::Findings;
use weirgate_engine::Engine;
use weirgate_store::Store;

use self::audit::Audit;
pub use self::audit::{Change, in_words, local_user};
pub use self::flow::{Applied, Checked, FlowText};
#[cfg(feature = "workflows")]
pub use self::job::{JobAction, JobLog, Jobs, Submission};
#[cfg(feature = "provenance")]
pub use self::provenance::{Filter, Found, Lineage, Relative, Replayed, Shown};
#[cfg(feature = "cluster")]
pub use self::provenance::{Hit, MAX_HITS};
pub use self::queue::{Moved, QueuedRecord, Records, Selection};
pub use self::status::{QueueStatus, Status};
pub use self::tap::{Tapped, TappedRecord};
use crate::config::Config;
use crate::flows::{Flows, Graph};
use crate::logging::{self, Level};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    /// Answers with [`Status`].
    Status,
    /// Answers with [`Records`]: those that match, from the offset `from` on.
    QueueRead {
        selection: Selection,
        from: u64,
        limit: usize,
    },
    /// Answers with a piece of a large record's content in base64, from the byte `at` on. It is empty at the end.
    QueueContent {
        selection: Selection,
        from: u64,
        at: u64,
    },
    /// Feeds records to the processor `to`, or each to the one it failed in. Answers with [`Moved`].
    QueueRetry {
        selection: Selection,
        to: Option<Text>,
    },
    /// Answers with [`Moved`].
    QueuePurge {
        selection: Selection,
    },
    LogLevel {
        level: Level,
    },
    /// Reads the flow file again. Answers with [`Applied`].
    Reload {
        /// Even if that replaces a pushed flow.
        #[serde(default)]
        local: bool,
    },
    /// Answers with [`FlowText`].
    FlowGet,
    /// Answers with [`Graph`].
    FlowGraph,
    /// Checks a flow and runs it on recent input, changing nothing. Answers with [`Checked`].
    FlowCheck {
        text: String,
        /// What it changes is held to `allow` in agent.yaml.
        #[serde(default)]
        confined: bool,
    },
    /// Writes the flow file and runs it. Answers with [`Applied`].
    FlowApply {
        text: String,
        #[serde(default)]
        confined: bool,
    },
    /// Answers with the names of the processors that are held back.
    ProcessorStop {
        processor: Text,
    },
    ProcessorStart {
        processor: Text,
    },
    /// Waits up to a second for records from `processor` or `processor.port`. Answers with [`Tapped`].
    Tap {
        output: String,
        tap: Option<u32>,
    },
    /// Answers with [`Found`].
    #[cfg(feature = "provenance")]
    ProvenanceSearch {
        filter: Filter,
        after: Option<String>,
        limit: usize,
    },
    /// Answers with [`Lineage`].
    #[cfg(feature = "provenance")]
    ProvenanceLineage {
        id: String,
    },
    /// Answers with [`Shown`].
    #[cfg(feature = "provenance")]
    ProvenanceShow {
        id: String,
    },
    /// Answers with [`Replayed`].
    #[cfg(feature = "provenance")]
    ProvenanceReplay {
        filter: Filter,
        to: Option<Text>,
        dry_run: bool,
    },
    /// Answers with the new run's summary, or for a dry run with its preview.
    #[cfg(feature = "workflows")]
    JobSubmit {
        #[serde(flatten)]
        submission: Submission,
        /// Where the text is from, so that its relative paths start there. It counts only for a user on the device.
        path: Option<PathBuf>,
        #[serde(default)]
        dry_run: bool,
    },
    /// Answers with the run's summary.
    #[cfg(feature = "workflows")]
    JobChange {
        id: u64,
        action: JobAction,
        /// For a rerun, steps to run again though they succeeded.
        #[serde(default)]
        from: Vec<Text>,
    },
    /// Answers with [`Jobs`].
    #[cfg(feature = "workflows")]
    JobList {
        workflow: Option<Text>,
        limit: usize,
    },
    /// Answers with the run.
    #[cfg(feature = "workflows")]
    JobShow {
        id: u64,
    },
    /// Answers with [`JobLog`]. While the run goes on, it waits up to a second for lines past the number `after`.
    #[cfg(feature = "workflows")]
    JobLogs {
        id: u64,
        after: u64,
    },
    /// Asks each node for its status. Answers with [`crate::cluster::ClusterStatus`].
    #[cfg(feature = "cluster")]
    ClusterStatus,
    /// Has a node close its sources and move its records to the others. It goes on after the answer.
    #[cfg(feature = "cluster")]
    ClusterOffload {
        node: String,
    },
    #[cfg(feature = "cluster")]
    ClusterResume {
        node: String,
    },
    #[cfg(feature = "cluster")]
    ClusterRemove {
        node: String,
    },
    /// Answers with the latest of [`Change`], newest first.
    Audit {
        limit: usize,
    },
}

impl Command {
    pub fn read(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|error| WrongCall(format!("this is no command: {error}")).into())
    }

    fn changes_something(&self) -> bool {
        match self {
            Self::Status | Self::QueueRead { .. } | Self::QueueContent { .. } | Self::Audit { .. } => false,
            Self::FlowGet | Self::FlowGraph | Self::FlowCheck { .. } | Self::Tap { .. } => false,
            #[cfg(feature = "provenance")]
            Self::ProvenanceSearch { .. } | Self::ProvenanceLineage { .. } | Self::ProvenanceShow { .. } => false,
            #[cfg(feature = "provenance")]
            Self::ProvenanceReplay { dry_run, .. } => !dry_run,
            #[cfg(feature = "workflows")]
            Self::JobList { .. } | Self::JobShow { .. } | Self::JobLogs { .. } => false,
            #[cfg(feature = "workflows")]
            Self::JobSubmit { dry_run, .. } => !dry_run,
            #[cfg(feature = "cluster")]
            Self::ClusterStatus => false,
            _ => true,
        }
    }

    /// For the log. A flow's text and a run's parameters are left out, as they may hold a password.
    pub fn summary(&self) -> String {
        let mut summary = serde_json::to_value(self).unwrap_or_default();
        summary.as_object_mut().into_iter().for_each(|keys| keys.retain(|key, _| key != "text" && key != "params"));
        summary.to_string()
    }
}

/// The caller's mistake, as opposed to a failure of the agent.
#[derive(Debug)]
pub struct WrongCall(pub String);

impl std::fmt::Display for WrongCall {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for WrongCall {}

/// A wrong call about a record, a queue or the like that is not there.
#[derive(Debug)]
pub struct NotFound(pub String);

impl std::fmt::Display for NotFound {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for NotFound {}

pub fn is_wrong_call(error: &anyhow::Error) -> bool {
    error.is::<WrongCall>() || error.is::<NotFound>() || error.is::<Findings>()
}

/// A command's outcome as it travels.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Ok(Box<RawValue>),
    WrongCall(String),
    Failed(String),
}

impl From<Result<Box<RawValue>>> for Answer {
    fn from(outcome: Result<Box<RawValue>>) -> Self {
        match outcome {
            Ok(answer) => Self::Ok(answer),
            Err(error) if is_wrong_call(&error) => Self::WrongCall(format!("{error:#}")),
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

impl Answer {
    /// An error is fit for a terminal, whatever the agent put in it.
    pub fn read(json: &[u8]) -> Result<Box<RawValue>> {
        match serde_json::from_slice(json)? {
            Self::Ok(answer) => Ok(answer),
            Self::WrongCall(message) => Err(WrongCall(printable(&message)).into()),
            Self::Failed(message) => Err(anyhow!(printable(&message))),
        }
    }
}

pub struct Commands {
    pub audit: Audit,
    #[cfg(feature = "workflows")]
    pub runs: Rc<crate::workflows::Runner>,
    store: Store,
    /// `None` when the commands work on a stopped agent's data folder.
    engine: Option<Engine>,
    flows: Option<Rc<Flows>>,
    taps: tap::Taps,
    id: Text,
    store_folder: Option<PathBuf>,
    started: Instant,
    written_before: Option<u64>,
    /// Changes are made one at a time.
    changing: Mutex<()>,
}

impl Commands {
    pub fn new(config: &Config, store: Store, flows: Option<Rc<Flows>>) -> Self {
        let (engine, taps) = (flows.as_ref().map(|flows| flows.engine.clone()), Rc::default());
        let (id, store_folder) = (config.device().id.clone(), config.store_folder().map(Into::into));
        Self {
            audit: Audit::new(config.store_folder()),
            #[cfg(feature = "workflows")]
            runs: crate::workflows::Runner::new(store.clone(), flows.clone()),
            store,
            engine,
            flows,
            taps,
            id,
            store_folder,
            started: Instant::now(),
            written_before: status::Written::so_far(),
            changing: Mutex::new(()),
        }
    }

    /// Hold it while changing the agent by any other way than a command.
    pub async fn turn(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().await
    }

    /// `who` goes into the audit log.
    pub async fn execute(&self, who: &str, command: Command) -> Result<Box<RawValue>> {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = self.flows.as_ref().and_then(|flows| flows.cluster.as_ref()) {
            return Box::pin(cluster.execute(self, who, command)).await;
        }
        self.execute_here(who, command).await
    }

    /// On this agent alone, even if it is a node of a cluster.
    pub async fn execute_here(&self, who: &str, command: Command) -> Result<Box<RawValue>> {
        let _turn = if command.changes_something() { Some(self.turn().await) } else { None };
        let began = Instant::now();
        let answer = self.answer(who, &command).await;
        if command.changes_something() {
            let outcome = answer.as_ref().map_or_else(|error| format!("{error:#}"), ToString::to_string);
            self.audit.record(who, &command.summary(), if answer.is_ok() { Ok(&outcome) } else { Err(&outcome) });
            if self.engine.is_some() {
                let [what, outcome] = [command.summary(), outcome].map(|text| in_words(&text));
                let outcome = if outcome.is_empty() { "done" } else { &outcome };
                tracing::info!("{what} took {:.0?}: {outcome}", began.elapsed());
            }
        }
        answer
    }

    #[cfg_attr(not(feature = "workflows"), expect(unused_variables))]
    async fn answer(&self, who: &str, command: &Command) -> Result<Box<RawValue>> {
        Ok(match command {
            Command::Status => to_raw_value(&self.status().await?)?,
            Command::QueueRead { selection, from, limit } => to_raw_value(&self.read(selection, *from, *limit).await?)?,
            Command::QueueContent { selection, from, at } => to_raw_value(&self.content(selection, *from, *at).await?)?,
            Command::QueueRetry { selection, to } => to_raw_value(&self.retry(selection, to.as_deref()).await?)?,
            Command::QueuePurge { selection } => to_raw_value(&self.purge(selection).await?)?,
            Command::Reload { local } => to_raw_value(&self.reload(*local).await?)?,
            Command::FlowGet => to_raw_value(&self.flow_text()?)?,
            Command::FlowCheck { text, confined } => to_raw_value(&self.check_flow(text, *confined).await?)?,
            Command::FlowApply { text, confined } => to_raw_value(&self.apply_flow(text, *confined).await?)?,
            Command::ProcessorStop { processor } => to_raw_value(&self.set_stopped(processor, true).await?)?,
            Command::ProcessorStart { processor } => to_raw_value(&self.set_stopped(processor, false).await?)?,
            Command::Tap { output, tap } => to_raw_value(&self.tap(output, *tap).await?)?,
            #[cfg(feature = "provenance")]
            Command::ProvenanceSearch { filter, after, limit } => {
                to_raw_value(&self.search(filter, after.as_deref(), *limit).await?)?
            }
            #[cfg(feature = "provenance")]
            Command::ProvenanceLineage { id } => to_raw_value(&self.lineage(id).await?)?,
            #[cfg(feature = "provenance")]
            Command::ProvenanceShow { id } => to_raw_value(&self.show(id).await?)?,
            #[cfg(feature = "provenance")]
            Command::ProvenanceReplay { filter, to, dry_run } => {
                to_raw_value(&self.replay(filter, to.as_deref(), *dry_run).await?)?
            }
            #[cfg(feature = "workflows")]
            Command::JobSubmit { submission, path, dry_run: false } => {
                to_raw_value(&self.submit(who, submission, path.clone()).await?)?
            }
            #[cfg(feature = "workflows")]
            Command::JobSubmit { submission, path, .. } => {
                to_raw_value(&self.preview(who, submission, path.clone())?)?
            }
            #[cfg(feature = "workflows")]
            Command::JobChange { id, action, from } => {
                to_raw_value(&self.change_run(who, *id, *action, from.clone()).await?)?
            }
            #[cfg(feature = "workflows")]
            Command::JobList { workflow, limit } => to_raw_value(&self.jobs(workflow.as_deref(), *limit).await?)?,
            #[cfg(feature = "workflows")]
            Command::JobShow { id } => to_raw_value(&self.runs.read(*id, u64::MAX).await?.0)?,
            #[cfg(feature = "workflows")]
            Command::JobLogs { id, after } => to_raw_value(&self.job_log(*id, *after).await?)?,
            #[cfg(feature = "cluster")]
            Command::ClusterStatus => to_raw_value(&self.cluster_status().await?)?,
            #[cfg(feature = "cluster")]
            Command::ClusterOffload { .. } => to_raw_value(&self.cluster()?.begin_offload()?)?,
            #[cfg(feature = "cluster")]
            Command::ClusterResume { .. } => to_raw_value(&self.cluster()?.call_off_offload()?)?,
            #[cfg(feature = "cluster")]
            Command::ClusterRemove { node } => to_raw_value(&self.cluster()?.retire(node).await?)?,
            Command::FlowGraph => to_raw_value(&Graph::of(&self.flows()?.running().plan))?,
            Command::Audit { limit } => to_raw_value(&self.audit.latest(*limit))?,
            Command::LogLevel { level } => {
                ensure!(
                    self.engine.is_some(),
                    WrongCall("the agent is not running; set log.level in agent.yaml".into())
                );
                logging::set_level(*level);
                to_raw_value(level)?
            }
        })
    }
}
