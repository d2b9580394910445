//! Takes one new version to the devices, and sees how they get on with it.
//!
//! A wave is sent to its devices by id. Only when every wave has passed is the push left for the whole selection, so a
//! rollout that is broken off at any point reaches no further device.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tokio::time::Instant;

use super::progress::{State, States, failures, some_of};
use super::{Amount, Census, Deed, Device, Entry, Outcome, Publisher, Waves};
use crate::fleet::protocol::{Action, KeyChange, Push, Report, Run};
use crate::fleet::{Bundle, PublicKey, Selector};

const ROLL_CALLS: Duration = Duration::from_secs(15);
/// A device that seems unwell after a wave gets this long to recover.
const SECOND_LOOK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Offline {
    /// They take it when they are back, once every wave has passed
    Later,
    /// They do not get it
    Skip,
    /// Nothing is pushed
    Fail,
}

pub struct Terms {
    pub trial: Duration,
    pub max_failure_percent: f64,
    pub waves: Option<Waves>,
    pub offline: Offline,
    pub soak: Duration,
    pub tolerate: Amount,
}

#[derive(Serialize)]
pub struct Summary {
    pub version: u64,
    pub outcome: Outcome,
    pub devices: BTreeMap<String, State>,
}

pub struct Rollout<'a> {
    pub publisher: &'a Publisher,
    pub to: Selector,
    pub message: Option<String>,
    pub version: u64,
    /// How long devices may take, trials aside. With `None`, nobody waits for them.
    pub patience: Option<Duration>,
    pub progress: &'a dyn Fn(&str),
}

impl Rollout<'_> {
    pub async fn push(&self, bundle: &[u8], again: Option<u64>, terms: &Terms) -> Result<Summary> {
        let (operator, flow) = (&self.publisher.operator, Bundle::from_bytes(bundle)?.name);
        let is_staged = terms.waves.is_some() || terms.offline != Offline::Later;
        let census = if is_staged { Some(self.census_for(terms).await?) } else { None };
        let bundle = operator.upload(bundle).await?;
        let mut entry = self.entry(Deed::Push { flow, bundle: bundle.clone(), again });
        let (trial_ms, max_failure_percent) = (terms.trial.as_millis() as u64, terms.max_failure_percent);
        let push = self.order(Action::Run(Run { bundle, trial_ms, max_failure_percent }));
        let Some(mut census) = census else {
            self.publisher.note(&entry).await?;
            self.publisher.announce(&push).await?;
            return self.see_out(entry, terms.trial, |report| self.state_of_push(report)).await;
        };
        entry.is_for_all = false;
        self.publisher.note(&entry).await?;
        let (states, has_passed) = self.send_waves(&mut census, &push, terms).await?;
        if !has_passed {
            return self.revert(entry, census, states).await;
        }
        entry.is_for_all = terms.offline != Offline::Skip && terms.waves.as_ref().is_none_or(Waves::is_complete);
        if entry.is_for_all {
            self.publisher.announce(&push).await?;
        }
        self.conclude(entry, Outcome::Done, states).await
    }

    pub async fn undo(&self, undone: u64) -> Result<Summary> {
        let entry = self.entry(Deed::Undo { undone });
        self.publisher.note(&entry).await?;
        self.publisher.announce(&self.order(Action::Undo(undone))).await?;
        self.see_out(entry, Duration::ZERO, |report| self.state_of_undo(report, undone, self.version)).await
    }

    pub async fn change_keys(&self, trust: Vec<PublicKey>, revoke: Vec<PublicKey>) -> Result<Summary> {
        let entry = self.entry(Deed::Keys { trust: trust.clone(), revoke: revoke.clone() });
        self.publisher.note(&entry).await?;
        let change = KeyChange { version: self.version, trust: trust.clone(), revoke: revoke.clone() };
        self.publisher.announce_keys(change).await?;
        let state = |Report { keys, .. }: &Report| match trust.iter().all(|key| keys.contains(key)) {
            true if !revoke.iter().any(|key| keys.contains(key)) => State::Done,
            _ => self.waiting(keys, None),
        };
        self.see_out(entry, Duration::ZERO, state).await
    }

    fn entry(&self, deed: Deed) -> Entry {
        let (version, to, message) = (self.version, self.to.clone(), self.message.clone());
        Entry { version, to, deed, message, outcome: Outcome::Sent, running: 0, failed: 0, is_for_all: true }
    }

    fn order(&self, action: Action) -> Push {
        Push { version: self.version, to: self.to.clone(), action }
    }

    async fn census_for(&self, terms: &Terms) -> Result<Census> {
        let census = Census::take(&self.publisher.operator, &self.to).await?;
        let (online, offline) = census.divide(&self.to);
        let is_allowed = terms.offline != Offline::Fail || offline.is_empty();
        ensure!(is_allowed, "nothing is pushed, as these are offline: {}", some_of(&offline));
        ensure!(!online.is_empty(), "nothing is pushed, as no device of `{}` is online", self.to);
        Ok(census)
    }

    /// Waits for the devices that are online to act on what has been announced.
    async fn see_out(&self, entry: Entry, trial: Duration, state: impl Fn(&Report) -> State) -> Result<Summary> {
        (self.progress)(&format!("version {} is published for {}", self.version, self.to));
        if self.patience.is_none() {
            return Ok(Summary { version: self.version, outcome: Outcome::Sent, devices: States::new() });
        }
        let mut census = Census::take(&self.publisher.operator, &self.to).await?;
        let (online, offline) = census.divide(&self.to);
        if census.selected(&self.to).next().is_none() {
            (self.progress)(&format!("no device that has joined so far matches `{}`", self.to));
        }
        let mut states = self.watch(&mut census, &online, trial, usize::MAX, state).await?;
        let outcome = match failures(&states) {
            0 if online.is_empty() => Outcome::Sent,
            0 => Outcome::Done,
            _ => Outcome::Failed,
        };
        states.extend(offline.into_iter().map(|id| (id, State::Offline)));
        self.conclude(entry, outcome, states).await
    }

    /// Gives the state of each device that was reached or is offline, and whether every wave has passed.
    async fn send_waves(&self, census: &mut Census, push: &Push, terms: &Terms) -> Result<(States, bool)> {
        let (online, offline) = census.divide(&self.to);
        let waves = terms.waves.clone().unwrap_or_else(Waves::single).divide(online.len());
        let mut states: States = offline.into_iter().map(|id| (id, State::Offline)).collect();
        for (number, wave) in (1..).zip(&waves) {
            let (ids, tolerated) = (&online[wave.clone()], terms.tolerate.at_most(wave.end));
            (self.progress)(&format!("version {}, wave {number} of {}: {}", self.version, waves.len(), some_of(ids)));
            self.publisher.send(push.version, &push.action, ids).await?;
            let spare = tolerated.saturating_sub(failures(&states));
            states.extend(self.watch(census, ids, terms.trial, spare, |report| self.state_of_push(report)).await?);
            let soaked = Instant::now() + terms.soak;
            while failures(&states) <= tolerated {
                let until = soaked.min(Instant::now() + ROLL_CALLS);
                while census.follow(until).await? {}
                self.look_for_relapses(census, &mut states).await?;
                if until == soaked {
                    break;
                }
            }
            // A wave with no success proves nothing, whatever is tolerated.
            if failures(&states) > tolerated || !states.values().any(|state| *state == State::Done) {
                (self.progress)(&format!("wave {number} has failed, so the rollout stops"));
                return Ok((states, false));
            }
        }
        Ok((states, true))
    }

    async fn look_for_relapses(&self, census: &mut Census, states: &mut States) -> Result<()> {
        let done: Vec<_> = states.iter().filter(|(_, state)| **state == State::Done).map(|it| it.0.clone()).collect();
        let is_silent = |device: Option<&Device>| !device.is_some_and(|it| it.online && it.has_answered);
        let relapse = |devices: &BTreeMap<String, Device>, id: &String| match devices.get(id) {
            Some(Device { report, .. }) if !is_silent(devices.get(id)) => match report.standing.pushed_as {
                _ if report.restarted => Some("it has crashed or was restarted since its trial".into()),
                version if version == self.version => report.relapse.clone(),
                _ => Some("it no longer runs this version".into()),
            },
            _ => Some("it went offline after its trial".into()),
        };
        for pause in [Duration::ZERO, SECOND_LOOK] {
            let until = Instant::now() + pause;
            while census.follow(until).await? {}
            census.call_roll(&self.to, |devices| done.iter().any(|id| is_silent(devices.get(id)))).await?;
            if done.iter().all(|id| relapse(&census.devices, id).is_none()) {
                return Ok(());
            }
        }
        for (id, reason) in done.iter().filter_map(|id| Some((id, relapse(&census.devices, id)?))) {
            (self.progress)(&format!("{id}: {reason}"));
            states.insert(id.clone(), State::Failed(reason));
        }
        Ok(())
    }

    async fn revert(&self, entry: Entry, mut census: Census, mut states: States) -> Result<Summary> {
        let reached: Vec<_> = states.iter().filter(|(_, it)| **it != State::Offline).map(|it| it.0.clone()).collect();
        let by = self.publisher.operator.history().await?.next_version(&self.publisher.key.public());
        let by = by.max(self.version + 1);
        (self.progress)(&format!("version {by} takes it back from {}", some_of(&reached)));
        self.publisher.send(by, &Action::Undo(self.version), &reached).await?;
        let online: Vec<_> =
            reached.into_iter().filter(|id| census.devices.get(id).is_some_and(|it| it.online)).collect();
        let state = |report: &Report| self.state_of_undo(report, self.version, by);
        let back = self.watch(&mut census, &online, Duration::ZERO, usize::MAX, state).await?;
        let undo = Entry { version: by, deed: Deed::Undo { undone: self.version }, message: None, ..entry.clone() };
        let outcome = if failures(&back) == 0 { Outcome::Done } else { Outcome::Failed };
        for (id, state) in states.iter_mut().filter(|(_, it)| !matches!(it, State::Offline | State::Failed(_))) {
            *state = match back.get(id) {
                Some(State::Done) => State::Reverted,
                other => other.cloned().unwrap_or(State::Offline),
            };
        }
        self.conclude(undo, outcome, back).await?;
        self.conclude(entry, Outcome::Reverted, states).await
    }

    async fn conclude(&self, entry: Entry, outcome: Outcome, devices: States) -> Result<Summary> {
        let running = devices.values().filter(|state| **state == State::Done).count();
        let entry = Entry { outcome, running, failed: failures(&devices), ..entry };
        self.publisher.note(&entry).await?;
        Ok(Summary { version: entry.version, outcome, devices })
    }
}
