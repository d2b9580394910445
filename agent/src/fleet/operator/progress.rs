//! How far each device has got with a version, going by its reports.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::time::Instant;

use super::{Census, Rollout};
use crate::fleet::PublicKey;
use crate::fleet::protocol::{PROLONGED, Report};

const PROGRESS_PACE: Duration = Duration::from_secs(1);
const IDS_SHOWN: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum State {
    /// With what holds it up, if it has said.
    Waiting(Option<String>),
    OnTrial,
    Done,
    Failed(String),
    Offline,
    /// It took the push, and has gone back with the rest.
    Reverted,
}

pub type States = BTreeMap<String, State>;

impl Rollout<'_> {
    /// Follows `ids` until each is done or has failed, or more than `tolerated` have failed.
    pub(super) async fn watch(
        &self,
        census: &mut Census,
        ids: &[String],
        trial: Duration,
        tolerated: usize,
        state: impl Fn(&Report) -> State,
    ) -> Result<States> {
        let deadline = Instant::now() + trial * PROLONGED + self.patience.unwrap_or_default();
        let (mut states, mut shown, mut next_line) = (States::new(), String::new(), Instant::now());
        loop {
            for id in ids {
                let now = match census.devices.get(id).map_or(State::Waiting(None), |it| state(&it.report)) {
                    State::Waiting(Some(reason)) if Instant::now() >= deadline => State::Failed(reason),
                    State::Waiting(None) | State::OnTrial if Instant::now() >= deadline => {
                        State::Failed("it has not confirmed in time".into())
                    }
                    now => now,
                };
                if let (State::Failed(reason) | State::Waiting(Some(reason)), true) =
                    (&now, states.get(id) != Some(&now))
                {
                    (self.progress)(&format!("{id}: {reason}"));
                }
                states.insert(id.clone(), now);
            }
            let is_over = !states.values().any(|it| matches!(it, State::Waiting(_) | State::OnTrial));
            let (is_over, line) = (is_over || failures(&states) > tolerated, tally(&states));
            if line != shown && !ids.is_empty() && (is_over || Instant::now() >= next_line) {
                (self.progress)(&line);
                (shown, next_line) = (line, Instant::now() + PROGRESS_PACE);
            }
            if is_over {
                return Ok(states);
            }
            census.follow(deadline.min(Instant::now() + PROGRESS_PACE)).await?;
        }
    }

    pub(super) fn state_of_push(&self, report: &Report) -> State {
        match verdict_on_push(self.version, report) {
            State::Waiting(obstacle) => self.waiting(&report.keys, obstacle.as_ref()),
            state => state,
        }
    }

    pub(super) fn state_of_undo(&self, Report { standing, keys, .. }: &Report, undone: u64, by: u64) -> State {
        match &standing.stuck {
            Some(stuck) if stuck.version == by => State::Failed(stuck.reason.clone()),
            _ if standing.pushed_as != undone => State::Done,
            _ => self.waiting(keys, None),
        }
    }

    pub(super) fn waiting(&self, keys: &[PublicKey], obstacle: Option<&String>) -> State {
        match self.publisher.key.public() {
            own if keys.contains(&own) => State::Waiting(obstacle.cloned()),
            own => State::Failed(format!("it does not trust the key {own}")),
        }
    }
}

pub fn verdict_on_push(version: u64, Report { standing, .. }: &Report) -> State {
    match standing.rejected.iter().find(|it| it.version == version) {
        Some(rejection) => State::Failed(rejection.reason.clone()),
        None if standing.pushed_as == version && standing.on_trial => State::OnTrial,
        None if standing.pushed_as == version => State::Done,
        None if standing.pushed_as > version => {
            State::Failed(format!("it has the newer version {}", standing.pushed_as))
        }
        None => State::Waiting(standing.stuck.as_ref().filter(|it| it.version == version).map(|it| it.reason.clone())),
    }
}

pub fn failures(states: &States) -> usize {
    states.values().filter(|state| matches!(state, State::Failed(_))).count()
}

fn tally(states: &States) -> String {
    let count = |is: fn(&State) -> bool| states.values().filter(|state| is(state)).count();
    let others = [
        (count(|it| *it == State::OnTrial), "on trial"),
        (count(|it| matches!(it, State::Waiting(_))), "waiting"),
        (failures(states), "failed"),
    ];
    let others: String = others.iter().filter(|it| it.0 > 0).map(|(count, word)| format!(", {count} {word}")).collect();
    format!("{} of {} done{others}", count(|it| *it == State::Done), states.len())
}

pub fn some_of(ids: &[impl AsRef<str>]) -> String {
    let shown: Vec<_> = ids.iter().take(IDS_SHOWN).map(AsRef::as_ref).collect();
    let more = if ids.len() > IDS_SHOWN { format!(" and {} more", ids.len() - IDS_SHOWN) } else { String::new() };
    shown.join(", ") + &more
}
