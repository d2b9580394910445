//! Which devices there are, and how each is.
//!
//! Those that are online answer a roll call. The others are known by their retained status, which comes to a wildcard
//! or, on brokers that send none to a wildcard, is asked for by the ids in the roster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use weirgate_mqtt::link::Message;

use super::Operator;
use crate::fleet::Selector;
use crate::fleet::post::{Heard, Listener};
use crate::fleet::protocol::{Heartbeat, Report};
use crate::identity;

/// How long the roll call stays open after an answer: while others are expected, and while none is.
const ANSWER_PATIENCE: Duration = Duration::from_secs(3);
const QUIET: Duration = Duration::from_millis(200);

#[derive(Clone, Default, Serialize)]
pub struct Device {
    /// It has spoken since the roll was called, and the broker has not published its will since.
    pub online: bool,
    #[serde(flatten)]
    pub report: Report,
    /// What its retained `online` says, which outlives a crash of the broker.
    #[serde(skip)]
    claim: Option<bool>,
    /// Its report is from after the last roll call.
    #[serde(skip)]
    pub has_answered: bool,
}

pub struct Census {
    operator: Operator,
    listener: Option<Listener>,
    pub devices: BTreeMap<String, Device>,
}

impl Census {
    /// The ids that `selector` names are looked for even if the roster lacks them.
    pub async fn take(operator: &Operator, selector: &Selector) -> Result<Self> {
        let (topics, roster) = (&operator.topics, operator.roster().await?);
        let mut census = Self { operator: operator.clone(), listener: None, devices: BTreeMap::new() };
        census.listen().await?;
        let may_be_online = |devices: &BTreeMap<String, Device>| {
            let is_awaited = |device: &Device| !device.has_answered && device.claim != Some(false);
            devices.is_empty() || devices.values().any(is_awaited) || roster.iter().any(|id| !devices.contains_key(id))
        };
        census.call_roll(selector, may_be_online).await?;
        let known = |id: &&String| census.devices.get(*id).is_some_and(|device| !device.report.agent.is_empty());
        let is_by_id = matches!(selector, Selector::Ids(_));
        let unheard: Vec<_> =
            roster.iter().filter(|_| !is_by_id).chain(selector.ids()).filter(|id| !known(id)).collect();
        if !unheard.is_empty() {
            // A link would leave these topics to the wildcard that covers them.
            census.listener = None;
            let statuses: Vec<_> = unheard.iter().map(|id| topics.device(id, "status")).collect();
            for (topic, payload) in operator.read(&statuses).await? {
                census.note(&Message {
                    topic: topic.into(),
                    payload: payload.into(),
                    retain: true,
                    ..Message::default()
                });
            }
            census.listen().await?;
        }
        census.devices.retain(|_, device| !device.report.agent.is_empty());
        let ids: BTreeSet<_> = census.devices.keys().chain(roster.iter().filter(|_| is_by_id)).collect();
        if !ids.iter().copied().eq(&roster) {
            // Someone who may only look cannot write it, and most brokers do not need it.
            _ = operator.set_roster(ids.into_iter()).await;
        }
        Ok(census)
    }

    async fn listen(&mut self) -> Result<()> {
        let operator = self.operator.clone();
        let filters = ["status", "online", "heartbeat"].map(|leaf| operator.topics.device("+", leaf));
        self.listener = Some(operator.listen(&filters, |heard| self.hear(heard)).await?);
        Ok(())
    }

    /// Has every device report afresh, and waits while answers come or `is_awaited` holds. If `selector` names
    /// its devices, their answers are enough.
    pub async fn call_roll(
        &mut self,
        selector: &Selector,
        is_awaited: impl Fn(&BTreeMap<String, Device>) -> bool,
    ) -> Result<()> {
        self.devices.values_mut().for_each(|device| device.has_answered = false);
        let Operator { post, topics } = &self.operator;
        self.operator.patiently(post.publish(topics.all("call"), b"{}".into(), false)).await?;
        let (mut answers, mut last_answer) = (0, Instant::now());
        while self.follow(last_answer + if is_awaited(&self.devices) { ANSWER_PATIENCE } else { QUIET }).await? {
            let now = self.devices.values().filter(|device| device.has_answered).count();
            if now > answers {
                (answers, last_answer) = (now, Instant::now());
            }
            let has_answered = |id: &String| self.devices.get(id).is_some_and(|it| it.has_answered);
            if matches!(selector, Selector::Ids(ids) if ids.iter().all(has_answered)) {
                break;
            }
        }
        Ok(())
    }

    /// Takes in the next message. False if none came by `deadline`.
    pub async fn follow(&mut self, deadline: Instant) -> Result<bool> {
        let Some(listener) = self.listener.as_mut().filter(|_| Instant::now() < deadline) else { return Ok(false) };
        let Ok(heard) = timeout_at(deadline, listener.next()).await else { return Ok(false) };
        self.hear(heard?);
        Ok(true)
    }

    fn hear(&mut self, heard: Heard) {
        match heard {
            Heard::Message(message) => self.note(&message),
            // Reports may have passed while the connection was down.
            Heard::Subscribed(_) => {
                let call = self.operator.post.publish(self.operator.topics.all("call"), b"{}".into(), false);
                actix::spawn(call);
            }
        }
    }

    /// A device that sends nonsense spoils only its own entry.
    fn note(&mut self, Message { topic, payload, retain, .. }: &Message) {
        let Some((id, leaf)) = self.operator.topics.split(topic) else { return };
        if payload.is_empty() {
            return drop(self.devices.remove(id));
        }
        let device = self.devices.entry(id.into()).or_default();
        match leaf {
            "online" => {
                device.claim = serde_json::from_slice(payload).ok();
                device.online &= device.claim != Some(false);
            }
            "status" => {
                let Ok(report) = serde_json::from_slice(payload) else { return };
                device.report = report;
                (device.online, device.has_answered) = (device.online || !retain, device.has_answered || !retain);
            }
            _ => {
                let Ok(Heartbeat { health, .. }) = serde_json::from_slice(payload) else { return };
                (device.online, device.report.health) = (true, health);
            }
        }
    }

    pub fn selected<'a>(&'a self, selector: &'a Selector) -> impl Iterator<Item = (&'a String, &'a Device)> {
        self.devices.iter().filter(|(id, device)| selector.matches(id, &device.report.labels))
    }

    /// The ids that are online, and those that are not or were never seen.
    pub fn divide(&self, selector: &Selector) -> (Vec<String>, Vec<String>) {
        let all: BTreeSet<_> = self.selected(selector).map(|(id, _)| id).chain(selector.ids()).cloned().collect();
        all.into_iter().partition(|id| self.devices.get(id).is_some_and(|device| device.online))
    }
}

impl Operator {
    async fn roster(&self) -> Result<BTreeSet<String>> {
        let payload = self.read_one(&self.topics.operators("roster")).await?;
        let ids: Vec<String> = serde_json::from_slice(&payload).unwrap_or_default();
        Ok(ids.into_iter().filter(|id| identity::is_valid(id)).collect())
    }

    async fn set_roster(&self, ids: impl Iterator<Item = &String>) -> Result<()> {
        self.retain([(self.topics.operators("roster"), serde_json::to_vec(&ids.collect::<Vec<_>>())?)]).await
    }

    /// Deletes what the broker retains of devices that are gone for good.
    pub async fn forget(&self, ids: &BTreeSet<String>) -> Result<()> {
        let leaves = ids.iter().flat_map(|id| ["status", "online", "pushes"].map(|leaf| self.topics.device(id, leaf)));
        self.retain(leaves.map(|topic| (topic, Vec::new()))).await?;
        self.set_roster(self.roster().await?.difference(ids)).await
    }
}
