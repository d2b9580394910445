//! What is said to the queue repository, and what it answers.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot::{Receiver, Sender};
use weirgate_core::event::Event;
use weirgate_core::memory::batch_records;
use weirgate_core::record::BATCH_BYTES;
use weirgate_core::session::{State, StateChange};
use weirgate_core::{Record, Timestamp};

use crate::format::Row;
use crate::{Key, WhenFull, one_way_messages};

/// All that one or more complete trees of a root change. It takes effect whole or not at all.
#[derive(Default)]
pub struct Commit {
    /// Rows of a huge tree that are already in a file. They come before `appends`.
    pub spilled: Vec<SpilledRow>,
    pub appends: Vec<Append>,
    pub state: Vec<(Key, StateChange)>,
    pub release: Option<Release>,
    pub events: Vec<Event>,
    /// A sender waits for it.
    pub is_awaited: bool,
    /// Some of its records are for a queue whose reader cannot deliver them now, or must only see stored ones.
    pub needs_storage: bool,
    /// Some are for a sink that would send them at once, or their sender sends no more until it is answered.
    pub is_urgent: bool,
    /// What became of its records. The store only adds it up.
    pub tally: Tally,
    /// State that counts what this commit does. Unlike other state, it does not keep a release from waiting.
    pub totals: Option<(Key, StateChange)>,
}

/// Counts of records. They are stored in postcard, so the fields must never change.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub read: u64,
    /// How many more records left transforms than entered them.
    pub parts: u64,
    pub written: u64,
    pub dirty: u64,
    pub dropped: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.read += more.read;
        self.parts += more.parts;
        self.written += more.written;
        self.dirty += more.dirty;
        self.dropped += more.dropped;
    }
}

/// Records for the end of a queue: one row.
pub struct Append {
    pub queue: Key,
    pub records: Vec<Record>,
    pub bytes: u64,
}

/// Moves a queue's position forward.
#[derive(Clone, Debug)]
pub struct Release {
    pub queue: Key,
    pub position: u64,
    /// Deletes what is behind the position now, where otherwise it stays as the archive.
    pub erase: bool,
}

pub struct SpilledRow(pub(crate) Key, pub(crate) Row);

impl Commit {
    /// Joins the last row of that queue where both are small, since larger rows compress better.
    pub fn append(&mut self, queue: &Key, mut records: Vec<Record>, bytes: u64) {
        let fits = |last: &Append| {
            last.records.len() + records.len() <= batch_records() && last.bytes + bytes <= BATCH_BYTES as u64
        };
        match self.appends.iter_mut().rfind(|last| last.queue == *queue) {
            _ if records.is_empty() => {}
            Some(last) if fits(last) => {
                last.records.append(&mut records);
                last.bytes += bytes;
            }
            _ => self.appends.push(Append { queue: queue.clone(), records, bytes }),
        }
    }

    /// Adds a later commit. If that has spilled rows, this must have no appends, or they would be overtaken.
    pub fn extend(&mut self, later: Self) {
        debug_assert!(later.spilled.is_empty() || self.appends.is_empty());
        self.spilled.extend(later.spilled);
        later.appends.into_iter().for_each(|append| self.append(&append.queue, append.records, append.bytes));
        self.state.extend(later.state);
        self.release = later.release.or(self.release.take());
        self.events.extend(later.events);
        self.is_awaited |= later.is_awaited;
        self.needs_storage |= later.needs_storage;
        self.is_urgent |= later.is_urgent;
        self.tally += later.tally;
    }

    /// The memory that its records take.
    pub fn bytes(&self) -> u64 {
        self.appends.iter().map(|append| append.bytes).sum()
    }

    /// Whether delivering its records would do as well as storing it. After a crash its sender repeats them.
    pub fn is_deliverable(&self) -> bool {
        !self.needs_storage && self.state.is_empty() && self.release.is_none() && self.spilled.is_empty()
    }

    /// Losing such a commit only sends records again, so it need not cost an fsync of its own.
    pub fn can_wait(&self) -> bool {
        let only_moves = self.release.as_ref().is_some_and(|release| !release.erase);
        only_moves && self.appends.is_empty() && self.spilled.is_empty() && self.state.is_empty()
    }
}

pub struct Spilled {
    /// What was given, with its records and events turned into spilled rows if there was room.
    pub commit: Commit,
    pub verdict: SpillVerdict,
}

#[derive(Debug, PartialEq)]
pub enum SpillVerdict {
    Stored,
    /// There is no room now, but there will be when a queue drains.
    TryLater,
    /// The tree must not grow any more, for this reason.
    TooLarge(String),
}

/// What a read does at the end of a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    No,
    ForRecords,
    ForRecordsOrEndOfStream,
}

/// Consecutive records of a queue.
#[derive(Debug, Default)]
pub struct Page {
    /// The offset of the first. It is past the one asked for where records were dropped, purged or lost.
    pub first: u64,
    /// Empty only at the end of the queue.
    pub records: Vec<Record>,
    /// The offset that the queue's next record will get.
    pub queue_end: u64,
}

impl Page {
    pub fn end(&self) -> u64 {
        self.first + self.records.len() as u64
    }
}

/// A queue's part of the quota.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub queue: Key,
    pub limit: u64,
    pub when_full: WhenFull,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub used_bytes: u64,
    pub max_bytes: u64,
    /// What keeps commits from being written now.
    pub problem: Option<String>,
    /// What was found damaged and set aside.
    pub damage: Vec<String>,
    #[serde(skip)]
    pub queues: Vec<(Key, QueueReport)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct QueueReport {
    pub records: u64,
    pub bytes: u64,
    /// `None` for a queue that no running processor reads.
    pub max_bytes: Option<u64>,
    /// When its oldest record was received.
    #[schemars(with = "Option<String>")]
    pub oldest: Option<Timestamp>,
    /// It is holding a sender back.
    pub full: bool,
    /// Dropped by `when_full: drop_oldest` since the start.
    pub dropped: u64,
    #[serde(skip)]
    pub end: u64,
}

pub(crate) struct Declare(pub Vec<Share>);
pub(crate) struct Submit(pub Commit, pub Sender<()>);
pub(crate) struct Offer(pub Commit, pub Sender<Result<Receiver<()>, Box<Commit>>>);
pub(crate) struct WriteReleases(pub Key, pub Sender<()>);
pub(crate) struct Spill(pub Commit, pub Sender<Spilled>);
pub(crate) struct EndOfStream(pub Key);
pub(crate) struct LoadState(pub Key, pub Sender<Result<State>>);
pub(crate) struct Inspect(pub Sender<Report>);
pub(crate) struct Close(pub Sender<()>);

pub(crate) struct Read {
    pub queue: Key,
    pub from: u64,
    pub wait: Wait,
    pub reply: Sender<Page>,
}

one_way_messages!(Declare, Submit, Offer, WriteReleases, Spill, Read, EndOfStream, LoadState, Inspect, Close);
