//! Empties a node before it is retired.
//!
//! - The order is kept in the data folder, so a node that is killed goes on with it at its next start.
//! - Its sources close, and its sinks stop, so that no record is both sent from here and moved.
//! - What its windows and merges hold is flushed last, and moved like the rest.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};
use weirgate_core::Text;
use weirgate_store::{Key, MAIN_FLOW};

use super::transfer::Receivers;
use super::view::Offload;
use super::{Cluster, Node};
use crate::commands::WrongCall;
use crate::fleet::device::put;

const MARK: &str = "offloading";
/// A node is empty once nothing has come in for this long.
const QUIET: Duration = Duration::from_secs(2);
const PACE: Duration = Duration::from_millis(250);

impl Cluster {
    fn mark(&self) -> PathBuf {
        self.folder.join(MARK)
    }

    pub(super) fn is_offloading(&self) -> bool {
        self.presence.borrow().offload.is_some()
    }

    /// Brings the node in line with its mark.
    pub(super) fn resume_offload(&self) {
        let is_marked = self.mark().exists();
        self.gate.set_shut(is_marked);
        self.announce(|own| own.offload = is_marked.then_some(Offload::UnderWay(None)));
    }

    pub fn begin_offload(&self) -> Result<()> {
        if !self.is_offloading() {
            let is_alone = self.view()?.working().all(|(id, _)| id == self.id());
            ensure!(!is_alone, WrongCall("no other node is connected that could take its records".into()));
            put(&self.mark(), b"")?;
            self.resume_offload();
        }
        Ok(())
    }

    pub fn call_off_offload(&self) -> Result<()> {
        ensure!(self.is_offloading(), WrongCall(format!("`{}` is not being offloaded", self.id())));
        std::fs::remove_file(self.mark()).with_context(|| format!("cannot delete {}", self.mark().display()))?;
        self.resume_offload();
        Ok(())
    }
}

struct Progress {
    /// The processors that the offload has stopped.
    stopped: BTreeSet<Text>,
    receivers: Receivers,
    last_busy: Instant,
}

impl Node {
    pub(super) async fn offload_when_asked(self: Rc<Self>) {
        let mut views = self.cluster.view.subscribe();
        loop {
            while !self.cluster.is_offloading() {
                _ = views.changed().await;
            }
            tracing::info!(
                "this node is being offloaded; `weirgate cluster resume {}` puts it back",
                self.cluster.id()
            );
            let mut progress =
                Progress { stopped: BTreeSet::new(), receivers: Receivers::new(), last_busy: Instant::now() };
            self.leave_groups(true).await;
            while self.cluster.is_offloading() {
                let state = match self.offload_some(&mut progress).await {
                    Ok(()) if progress.last_busy.elapsed() >= QUIET => Offload::Done,
                    outcome => Offload::UnderWay(outcome.err().map(|error| self.flows.explain(&error))),
                };
                self.cluster.announce(|own| own.offload = own.offload.take().and(Some(state)));
                sleep(PACE).await;
            }
            self.leave_groups(false).await;
            for processor in progress.stopped {
                let _turn = self.commands.turn().await;
                self.flows
                    .engine
                    .set_stopped(processor, false)
                    .await
                    .unwrap_or_else(|error| self.cluster.monitor.report(error));
            }
        }
    }

    async fn leave_groups(&self, leaves: bool) {
        _ = self.flows.engine.on_flow_thread(async move || weirgate_mqtt::leave_groups(leaves)).await;
    }

    async fn offload_some(&self, progress: &mut Progress) -> Result<()> {
        let (engine, flow) = (&self.flows.engine, self.flows.running());
        let waiting: Vec<_> =
            self.store.report().await?.queues.into_iter().filter(|(_, queue)| queue.records > 0).collect();
        let mut flushed = None;
        for step in flow.plan.steps.iter().filter(|step| waiting.iter().all(|(queue, _)| queue.name != step.name)) {
            if flushed.is_none() && step.description.holds_records && !self.holdings_of(step).await?.is_empty() {
                flushed = Some(&step.name);
            }
        }
        let readers = engine.status().await?.processors.into_iter();
        for reader in readers.filter(|it| flow.plan.step(&it.name).is_some_and(|step| step.role.has_queue())) {
            let must_stop = flushed != Some(&reader.name);
            if reader.stopped != must_stop {
                let _turn = self.commands.turn().await;
                engine.set_stopped(reader.name.clone(), must_stop).await?;
                progress.stopped.insert(reader.name);
            }
        }
        flushed.inspect(|name| self.store.end_stream(&Key::new(MAIN_FLOW, name)));
        let has_left = engine.on_flow_thread(async || weirgate_mqtt::has_left_groups()).await?;
        if !waiting.is_empty() || flushed.is_some() || !has_left {
            progress.last_busy = Instant::now();
        }
        let mut outcome = Ok(());
        for (queue, _) in waiting {
            outcome = outcome.and(self.move_queue(&queue, &mut progress.receivers).await);
            progress.last_busy = Instant::now();
        }
        #[cfg(feature = "workflows")]
        if let Some(run) = self.commands.runs.list().await?.iter().find(|run| !run.state.has_ended()) {
            anyhow::bail!("a run cannot move, so run {} of {} must end or be killed", run.id, run.workflow);
        }
        outcome
    }
}
