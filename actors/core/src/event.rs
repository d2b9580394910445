//! Provenance events. One event covers all the records of a batch that met the same fate.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{RecordId, Text, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Create,
    Receive,
    Fetch,
    // `ids` are the children of the one record in `parents`.
    Fork,
    // The one record in `ids` was made from all of `parents`.
    Join,
    // `ids` and `parents` pair up in order.
    Clone,
    Modify,
    Route,
    Drop,
    Send,
    Expire,
    Replay,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub kind: EventKind,
    pub processor: Text,
    /// Filled in by the engine.
    pub flow_version: u64,
    pub time: Timestamp,
    /// The origin, port, destination or reason.
    pub detail: Text,
    pub ids: IdRuns,
    pub parents: IdRuns,
}

impl Event {
    pub fn new(kind: EventKind, processor: &str, time: Timestamp, detail: &str) -> Self {
        let (ids, parents) = Default::default();
        Self { kind, processor: processor.into(), flow_version: 0, time, detail: detail.into(), ids, parents }
    }

    pub fn of(mut self, ids: impl IntoIterator<Item = RecordId>) -> Self {
        self.ids.extend(ids);
        self
    }

    pub fn from(mut self, parents: impl IntoIterator<Item = RecordId>) -> Self {
        self.parents.extend(parents);
        self
    }
}

/// Ids in order, as runs of consecutive ones: a whole batch is usually one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IdRuns(pub Vec<(RecordId, u64)>);

impl IdRuns {
    pub fn push(&mut self, id: RecordId) {
        match self.0.last_mut() {
            Some((first, length)) if first.epoch == id.epoch && first.counter + *length == id.counter => *length += 1,
            _ => self.0.push((id, 1)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn last(&self) -> Option<RecordId> {
        self.0.last().map(|&(first, length)| RecordId { counter: first.counter + length - 1, ..first })
    }

    pub fn contains(&self, id: RecordId) -> bool {
        self.position(id).is_some()
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|(_, length)| length).sum()
    }

    pub fn position(&self, id: RecordId) -> Option<u64> {
        let mut before = 0;
        self.0.iter().find_map(|&(first, length)| {
            let step = id.counter.wrapping_sub(first.counter);
            before += length;
            (first.epoch == id.epoch && step < length).then(|| before - length + step)
        })
    }

    pub fn nth(&self, position: u64) -> Option<RecordId> {
        self.iter().nth(position as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = RecordId> {
        let run = |&(first, length): &(RecordId, u64)| {
            (0..length).map(move |step| RecordId { counter: first.counter + step, ..first })
        };
        self.0.iter().flat_map(run)
    }
}

impl Extend<RecordId> for IdRuns {
    fn extend<I: IntoIterator<Item = RecordId>>(&mut self, ids: I) {
        ids.into_iter().for_each(|id| self.push(id));
    }
}
