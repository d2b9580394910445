//! Follows a finite flow to its end, for whoever runs it: the command line or a workflow.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weirgate_core::Period;
use weirgate_core::registry::Role;
use weirgate_engine::{Engine, Plan, ProcessorStatus, RunStatus};
use weirgate_store::Store;

use crate::flows::without_named_secrets;

const TICK: Duration = Duration::from_millis(200);
const DEFAULT_OUTAGE: Period = Period::seconds(300);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Running,
    Finished,
    /// It has passed an error limit.
    Failed,
    /// An outage has lasted too long.
    GaveUp,
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub outcome: Outcome,
    #[serde(flatten)]
    pub run: RunStatus,
    /// Read and not written yet.
    pub queued: u64,
    pub records_per_second: f64,
    /// What keeps it from working now.
    pub problem: Option<String>,
}

impl Summary {
    /// From 0 to 1, if the sources know how much is to come. What is read counts only once it has left the queues.
    pub fn done(&self) -> Option<f64> {
        let RunStatus { read, written, dirty, dropped, unread, .. } = self.run;
        let share = |part: u64, rest: u64| if rest == 0 { 1.0 } else { part as f64 / (part as f64 + rest as f64) };
        Some(share(read, unread?) * share(written + dirty + dropped, self.queued))
    }

    fn counts(&self) -> [u64; 5] {
        [self.run.read, self.run.written, self.run.dirty, self.run.dropped, self.queued]
    }
}

/// A plan that has been applied to an engine.
pub struct Job<'a> {
    pub engine: &'a Engine,
    pub store: &'a Store,
    pub plan: &'a Plan,
}

impl Job<'_> {
    /// Waits until it has finished, failed or given up, and shows it to `watch` a few times a second meanwhile. It may be
    /// dropped at any point. For a flow that is no job it waits with no timer, in case a reload makes it one.
    pub async fn follow(&self, watch: &mut dyn FnMut(&Summary)) -> Result<Summary> {
        let patience = self.plan.limits.outage.unwrap_or(DEFAULT_OUTAGE);
        let (mut counts, mut in_trouble, mut is_job) = ([0; 5], Duration::ZERO, self.plan.is_job());
        loop {
            let began = Instant::now();
            let is_over = tokio::select! {
                () = self.engine.finished() => true,
                () = tokio::time::sleep(TICK), if is_job => false,
            };
            let summary = self.summary(if is_over { Outcome::Finished } else { Outcome::Running }).await?;
            is_job = summary.is_some();
            let Some(summary) = summary else { continue };
            if is_over {
                return Ok(summary);
            }
            watch(&summary);
            // It adds up, since a problem goes out of sight during each new attempt.
            if std::mem::replace(&mut counts, summary.counts()) != counts {
                in_trouble = Duration::ZERO;
            } else if let Some(problem) = &summary.problem {
                in_trouble += began.elapsed();
                if in_trouble >= patience.0 {
                    let failure = Some(format!("it made no progress for {patience}: {problem}"));
                    let last = self.stop().await?.unwrap_or(summary);
                    return Ok(Summary { outcome: Outcome::GaveUp, run: RunStatus { failure, ..last.run }, ..last });
                }
            }
        }
    }

    /// Stops the flow. If it is a job, its run stays open, to go on when it is next started.
    pub async fn stop(&self) -> Result<Option<Summary>> {
        self.engine.stop().await?;
        self.summary(if self.engine.is_finished() { Outcome::Finished } else { Outcome::Stopped }).await
    }

    async fn summary(&self, outcome: Outcome) -> Result<Option<Summary>> {
        let (status, storage) = (self.engine.status().await?, self.store.report().await?);
        let Some(run) = status.run else { return Ok(None) };
        let (mut queued, mut problem) = (0, storage.problem);
        for (key, queue) in storage.queues.iter().filter(|(key, _)| key.flow == self.plan.flow) {
            if !key.is_dead_letters() {
                queued += queue.max_bytes.map_or(0, |_| queue.records);
            } else if queue.full {
                problem.get_or_insert("the dead letters are full; retry or purge them with `weirgate queue`".into());
            }
        }
        // A file that could not be read stays a problem of its source, and holds nothing up.
        let is_source = |name: &str| self.plan.step(name).is_some_and(|step| step.role == Role::Source);
        for ProcessorStatus { name, ended, figures, .. } in &status.processors {
            if let Some(own) = figures.problem.as_ref().filter(|_| !(*ended && is_source(name))) {
                problem.get_or_insert_with(|| without_named_secrets(&format!("{name}: {own}")));
            }
        }
        let outcome = if run.failure.is_some() { Outcome::Failed } else { outcome };
        let records_per_second = (run.read as f64 / run.seconds.max(0.001) * 10.0).round() / 10.0;
        Ok(Some(Summary { outcome, run, queued, records_per_second, problem }))
    }
}
