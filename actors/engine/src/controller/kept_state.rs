//! Keeps a copy of each changed processor's state while a flow is on trial.
//!
//! The copy bears the version on trial. The next plan that is not on trial discards it if it has that version, and
//! otherwise puts it back, in one commit. So a crash at any point is settled by the next start.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use weirgate_core::Text;
use weirgate_core::registry::Role;
use weirgate_core::session::State;
use weirgate_store::{Commit, Key, Store};

use crate::Plan;
use crate::plan::Step;

const KEPT_SUFFIX: &str = ".kept";
/// The key of the copy that holds the version on trial.
const VERSION_KEY: &str = "\u{1}version";
/// A commit waits for room without limit, and a change of flow must not.
const PATIENCE: Duration = Duration::from_secs(10);

/// The shells of the steps that are `starting` must have stopped.
pub async fn hand_over(store: &Store, old: Option<&Plan>, plan: &Plan, starting: &[&Step]) -> Result<()> {
    let (mut commit, version) = (Commit::default(), Bytes::from(plan.version.to_string()));
    for step in plan.steps.iter().filter(|step| matches!(step.role, Role::Source | Role::StatefulTransform)) {
        let own = Key::new(&plan.flow, &step.name);
        let copy = Key { name: own.name.clone() + KEPT_SUFFIX, ..own.clone() };
        let (kept, before) = (store.state(&copy).await?, old.and_then(|old| old.step(&step.name)));
        let is_starting = starting.iter().any(|it| it.name == step.name);
        let is_other_type = before.is_some_and(|before| before.kind != step.kind);
        match kept.get(VERSION_KEY) {
            None if plan.is_on_trial => {
                let can_go_back = !step.description.mirrors_peer && !step.description.holds_records;
                let is_at_risk = |it: &Step| is_other_type || (can_go_back && !it.same_as(step));
                if before.is_some_and(is_at_risk) {
                    write(&mut commit, &copy, &store.state(&own).await?);
                    commit.state.push((copy, (VERSION_KEY.into(), Some(version.clone()))));
                }
            }
            Some(tried) if !plan.is_on_trial => {
                erase(&mut commit, &copy, &kept);
                if *tried != version && is_starting {
                    erase(&mut commit, &own, &store.state(&own).await?);
                    write(&mut commit, &own, &kept);
                    continue;
                }
            }
            _ => {}
        }
        // One type cannot read another's state.
        if is_other_type {
            erase(&mut commit, &own, &store.state(&own).await?);
        }
    }
    if commit.state.is_empty() {
        return Ok(());
    }
    tokio::time::timeout(PATIENCE, store.commit(commit))
        .await
        .context("there is no room to store the processors' state")?
}

fn write(commit: &mut Commit, owner: &Key, state: &State) {
    let entries = state.iter().filter(|(key, _)| *key != VERSION_KEY);
    commit.state.extend(entries.map(|(key, value)| (owner.clone(), (key.clone(), Some(value.clone())))));
}

fn erase(commit: &mut Commit, owner: &Key, state: &State) {
    commit.state.extend(state.iter().map(|(key, _)| (owner.clone(), (Text::clone(key), None))));
}
