//! Every operation on an agent is one typed command. Each way in, such as the control socket, is a thin door to these.

mod answer;
mod audit;
mod command;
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
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Mutex, MutexGuard};
use weirgate_core::Text;
use weirgate_engine::Engine;
use weirgate_store::Store;

pub use self::answer::{Answer, Busy, NotFound, WrongCall, is_wrong_call};
use self::audit::Audit;
pub use self::audit::{Change, in_words, local_user};
pub use self::command::Command;
#[cfg(feature = "web")]
pub use self::command::limit_values;
pub use self::flow::{Applied, Checked, FlowText};
#[cfg(feature = "workflows")]
pub use self::job::{JobAction, JobLog, Jobs, Submission};
#[cfg(feature = "provenance")]
pub use self::provenance::{Filter, Found, Lineage, Relative, Replayed, Shown};
#[cfg(feature = "cluster")]
pub use self::provenance::{Hit, MAX_HITS};
pub use self::queue::{Moved, QueuedRecord, Records, Selection, is_dead_letters};
pub use self::status::{QueueStatus, Status};
pub use self::tap::{Tapped, TappedRecord};
use crate::config::Config;
use crate::flows::{Flows, Graph};
use crate::logging;

/// A start that hangs must not keep `status` from saying why.
const START_PATIENCE: Duration = Duration::from_secs(15);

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
        // A starting agent has the turn, and would answer as if it had no flow.
        if self.flows.as_ref().is_some_and(|flows| !flows.has_begun.get()) {
            drop(tokio::time::timeout(START_PATIENCE, self.turn()).await);
        }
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
