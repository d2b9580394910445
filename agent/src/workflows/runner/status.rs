//! How each workflow is doing, for the agent's status and metrics. Runs that are steps of others do not count.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Text, Timestamp};

use super::Runner;
use super::archive::Entry;
use crate::workflows::run::{RunState, Summary};

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WorkflowStatus {
    pub name: Text,
    /// How many of its runs are held, queued, running or suspended.
    pub unfinished: u64,
    /// How many have failed since the agent started.
    pub failures: u64,
    /// The newest run that has come to its end, if that has failed.
    pub failed: Option<Summary>,
    /// When the newest run that has succeeded ended, of those that are kept.
    #[schemars(with = "Option<String>")]
    pub succeeded_at: Option<Timestamp>,
}

impl Runner {
    /// Of each workflow that has a run which is kept.
    pub async fn status(&self) -> Result<Vec<WorkflowStatus>> {
        let (index, mut all) = (self.index().await?.borrow(), BTreeMap::<&Text, WorkflowStatus>::new());
        for run in index.entries.values().map(|entry| &entry.summary).filter(|run| run.parent.is_none()) {
            let status = all.entry(&run.workflow).or_default();
            match run.state {
                RunState::Succeeded => (status.failed, status.succeeded_at) = (None, run.ended),
                RunState::Failed => status.failed = Some(run.clone()),
                RunState::Killed => {}
                _ => status.unfinished += 1,
            }
        }
        let failures = |name: &Text| self.failures.borrow().get(name).copied().unwrap_or_default();
        Ok(all
            .into_iter()
            .map(|(name, it)| WorkflowStatus { name: name.clone(), failures: failures(name), ..it })
            .collect())
    }

    /// Counts and logs a run's new state, which is stored.
    pub(super) fn announce(&self, Summary { id, workflow, state, error, parent, .. }: &Summary) {
        if *state == RunState::Failed && parent.is_none() {
            let mut failures = self.failures.borrow_mut();
            let is_kept = |name: &Text| {
                let is_its = |entry: &Entry| entry.summary.workflow == name;
                self.index.get().is_some_and(|index| index.borrow().entries.values().any(is_its))
            };
            failures.retain(|name, _| is_kept(name));
            *failures.entry(workflow.clone()).or_default() += 1;
        }
        match error {
            Some(error) => tracing::warn!("run {id} of {workflow}: {state}: {error}"),
            None => tracing::info!("run {id} of {workflow}: {state}"),
        }
    }
}
