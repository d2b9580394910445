//! What a keyed transform does for one key, and how its memory is stored.

use std::num::NonZeroU32;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weirgate_core::event::EventKind;
use weirgate_core::{Map, Moment, Record, Session, Settings, Text, Timestamp};

use super::key::Grouping;

const VERSION: u8 = 1;

/// Whether a key's memory is worth keeping.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Worth {
    #[default]
    Nothing,
    /// It may be flushed and forgotten to make room.
    Spare,
    Needed,
}

/// What a transform does for one key. Its settings are the rule.
pub trait Rule: Settings {
    type Memory: Default + Serialize + DeserializeOwned;
    /// The settings without which a memory cannot be understood.
    type Shape: Serialize + DeserializeOwned;

    /// Its name in a flow, and in the state.
    const TYPE: &str;
    /// The most records in one session.
    const BATCH: usize = usize::MAX;

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32);
    fn shape(&self) -> Self::Shape;

    /// Gives the record its outcome. A record that fails must leave the memory as it was.
    fn take(&self, memory: &mut Self::Memory, record: Record, turn: &mut Turn<Self::Shape>);

    /// `started` is when the agent began to listen.
    fn due(&self, memory: &Self::Memory, started: Moment) -> Option<Moment>;

    /// Afterwards nothing may be due at or before `turn.at`.
    fn wake(&self, memory: &mut Self::Memory, turn: &mut Turn<Self::Shape>);

    /// Emits what is held, since no more will come.
    fn flush(_memory: &mut Self::Memory, _turn: &mut Turn<Self::Shape>) {}

    /// A number for each thing that `flush` would emit, which stays the same until it has been.
    fn held(_memory: &Self::Memory) -> Vec<i64> {
        Vec::new()
    }

    fn worth(&self, memory: &Self::Memory) -> Worth;

    /// Stores what is too large to be written again with each change, under its key's name and a `/`.
    fn store_pages(_memory: &mut Self::Memory, _name: Name, _session: &mut Session) {}

    /// Whether its timer runs before any record has come.
    fn waits_from_the_start(&self) -> bool {
        false
    }
}

/// One call of a rule.
pub struct Turn<'a, S> {
    pub session: &'a mut Session,
    pub shape: &'a S,
    /// Names the key in the state.
    pub name: Name,
    /// The key as fields.
    pub labels: &'a Map,
    /// When the record was received or the timer fired, on the timeline and on the wall clock.
    pub at: Moment,
    pub time: Timestamp,
    pub started: Moment,
}

impl<S> Turn<'_, S> {
    /// Ends a record that lives on in the memory.
    pub fn absorb(&mut self, record: Record, how: &str) {
        self.session.note(EventKind::Route, how, record.id);
        self.session.ack(record);
    }
}

/// Keys are numbered as they first come. Devices tend to report in turn, so a commit then changes neighbouring rows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub u64);

impl Name {
    pub fn read(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }

    pub fn text(self) -> Text {
        format!("{:012x}", self.0).as_str().into()
    }
}

/// State outlives its session, so it is given no room to spare.
pub fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(256);
    bytes.push(VERSION);
    Bytes::copy_from_slice(&weirgate_core::stored::write(bytes, value))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    weirgate_core::stored::read(VERSION, bytes)
}
