//! A run: one pass of a flow over its input, through any number of kills and stops.
//!
//! - A job's run ends when every sink has finished. The commit that says so also makes the sources that start over
//!   forget their positions, and names the next run.
//! - A flow that never ends has one run, until it is restarted, and that costs it no write.

mod ledger;
mod pacer;

use std::time::Duration;

use anyhow::{Context, Result};
use weirgate_core::RunId;
use weirgate_core::registry::Role;
use weirgate_store::{Commit, Key, Release, Store};

pub use self::ledger::{Account, Ledger, RunStatus};
pub use self::pacer::Pacer;
use crate::Plan;
use crate::plan::Step;

/// The owner of the state that is kept here. No processor can have this name.
const OWNER: &str = ".run";
const KEY: &str = ".run";
/// The last [one-off](Plan::one_off) job that has finished: a version byte, its name and its run.
const FINISHED: &str = ".finished";
const VERSION: u8 = 1;
/// A commit waits for a failing disk without limit, and a change of flow must not.
const PATIENCE: Duration = Duration::from_secs(10);

fn owner(flow: &str) -> Key {
    Key::new(flow, OWNER)
}

/// Stored as a version byte, the flag and the id.
#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub id: RunId,
    /// All that waits in the flow's queues was read by this run, from sources that can give it again.
    is_repeatable: bool,
}

impl Run {
    /// The run that is under way, or else a new one.
    pub async fn open(store: &Store, plan: &Plan) -> Result<Self> {
        let stored = Self::load(store, &plan.flow).await?;
        let mut run = match stored {
            Some(run) => run,
            None if plan.is_job() => Self::fresh(false),
            None => {
                // Not by the standard hasher, which may change with an upgrade.
                let id = plan.flow.bytes().fold(store.origin(), |id, byte| id.wrapping_mul(257) ^ u64::from(byte));
                return Ok(Self { id: RunId(id), is_repeatable: false });
            }
        };
        let starts_over = plan.steps.iter().all(|step| step.role != Role::Source || step.description.starts_over);
        run.is_repeatable =
            plan.is_job() && starts_over && (run.is_repeatable || unsent(store, plan).await?.is_empty());
        if stored != Some(run) {
            let saved = tokio::time::timeout(PATIENCE, store.commit(run.saving(plan, Commit::default())));
            saved.await.context("the start of the run cannot be stored")??;
        }
        Ok(run)
    }

    /// Ends this run for good.
    pub async fn close(self, store: &Store, plan: &Plan) -> Result<()> {
        let mut commit = forgetting(store, plan, |step| step.description.starts_over).await?;
        if let Some(name) = plan.one_off {
            let bytes = weirgate_core::stored::write(vec![VERSION], &(name, self.id.0));
            commit.state.push((owner(&plan.flow), (FINISHED.into(), Some(bytes.into()))));
        }
        store.commit(Self::fresh(self.is_repeatable).saving(plan, commit)).await
    }

    /// The run in which this plan has finished, if it is a one-off job.
    pub async fn finished(store: &Store, plan: &Plan) -> Result<Option<Self>> {
        let Some(name) = plan.one_off else { return Ok(None) };
        let decode = |bytes: &[u8]| weirgate_core::stored::read::<(u64, u64)>(VERSION, bytes);
        let last = store.state(&owner(&plan.flow)).await?.get(FINISHED).and_then(|bytes| decode(bytes));
        Ok(last.filter(|last| last.0 == name).map(|(_, id)| Self { id: RunId(id), is_repeatable: false }))
    }

    fn fresh(is_repeatable: bool) -> Self {
        Self { id: RunId(fastrand::u64(..)), is_repeatable }
    }

    async fn load(store: &Store, flow: &str) -> Result<Option<Self>> {
        let decode = |bytes: &[u8]| {
            let ([VERSION, flag], id) = bytes.split_first_chunk()? else { return None };
            Some(Self { id: RunId(u64::from_le_bytes(id.try_into().ok()?)), is_repeatable: *flag == 1 })
        };
        Ok(store.state(&owner(flow)).await?.get(KEY).and_then(|bytes| decode(bytes)))
    }

    fn saving(self, plan: &Plan, mut commit: Commit) -> Commit {
        let bytes = [&[VERSION, self.is_repeatable.into()][..], &self.id.0.to_le_bytes()].concat();
        commit.state.push((owner(&plan.flow), (KEY.into(), Some(bytes.into()))));
        commit
    }
}

/// The job's run that is under way, or that its next start will begin.
pub async fn open_run(store: &Store, plan: &Plan) -> Result<RunId> {
    Ok(Run::open(store, plan).await?.id)
}

/// Those of a run that has finished are kept until the next one starts.
pub async fn totals_of(store: &Store, plan: &Plan, run: RunId) -> Result<RunStatus> {
    Ok(Ledger::open(store, plan, run, Box::new(|| {})).await?.status())
}

/// Gives up the run that is under way. Unlike [`restart`], it keeps a cursor, and all that was read up to it.
pub async fn give_up(store: &Store, plan: &Plan) -> Result<()> {
    let run = Run::open(store, plan).await?;
    if run.is_repeatable { restart(store, plan).await } else { run.close(store, plan).await }
}

/// Gives up the run that is under way, and makes sources and stateful processors forget where they were.
/// The flow must not be running.
pub async fn restart(store: &Store, plan: &Plan) -> Result<()> {
    let is_repeatable = Run::open(store, plan).await?.is_repeatable;
    let has_state = |step: &Step| matches!(step.role, Role::Source | Role::StatefulTransform);
    let mut commit = forgetting(store, plan, has_state).await?;
    commit.state.push((owner(&plan.flow), (FINISHED.into(), None)));
    // First, so that a crash in between can only repeat records.
    store.commit(Run::fresh(is_repeatable).saving(plan, commit)).await?;
    for (queue, records, position) in unsent(store, plan).await? {
        if is_repeatable && plan.step(&queue.name).is_some() {
            tracing::info!("dropping the {records} records that wait for {queue}, since they are read again");
            store
                .commit(Commit { release: Some(Release { queue, position, erase: true }), ..Commit::default() })
                .await?;
        } else {
            tracing::warn!("{records} records from before still wait for {queue}, and are sent too");
        }
    }
    Ok(())
}

/// Each of the flow's queues that holds records, with their number and its end.
async fn unsent(store: &Store, plan: &Plan) -> Result<Vec<(Key, u64, u64)>> {
    let mut unsent = Vec::new();
    for (key, queue) in store.report().await?.queues {
        if queue.records > 0 && key.flow == plan.flow && !key.is_dead_letters() {
            unsent.push((key, queue.records, queue.end));
        }
    }
    Ok(unsent)
}

/// A commit that deletes the stored state of the chosen processors.
async fn forgetting(store: &Store, plan: &Plan, is_chosen: fn(&Step) -> bool) -> Result<Commit> {
    let mut commit = Commit::default();
    for step in plan.steps.iter().filter(|step| is_chosen(step)) {
        let owner = Key::new(&plan.flow, &step.name);
        commit.state.extend(store.state(&owner).await?.iter().map(|(key, _)| (owner.clone(), (key.clone(), None))));
    }
    Ok(commit)
}
