//! The unit that moves through a flow.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::{Content, Map, Timestamp};

/// The attribute that holds why a record failed.
pub const ERROR: &str = "error";
/// The attribute that names the processor in which it failed.
pub const FAILED_IN: &str = "failed_in";
/// Set to true on a dead letter that holds only a part of what arrived, and so must not be retried.
pub const PARTIAL: &str = "partial";

/// A batch ends at this many records, or at [`BATCH_BYTES`].
pub const BATCH_RECORDS: usize = 2048;
pub const BATCH_BYTES: usize = 1 << 20;

/// A random epoch, new at each start, and a counter. It needs neither a clock nor a write to be unique.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordId {
    pub epoch: u64,
    pub counter: u64,
}

impl RecordId {
    pub fn fresh() -> Self {
        static COUNTER: AtomicU64 = AtomicU64::new(1);
        Self { epoch: Self::epoch(), counter: COUNTER.fetch_add(1, Ordering::Relaxed) }
    }

    /// That of this run.
    pub fn epoch() -> u64 {
        static EPOCH: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
        *EPOCH
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}-{}", self.epoch, self.counter)
    }
}

impl FromStr for RecordId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |(epoch, counter): (&str, &str)| {
            Some(Self { epoch: u64::from_str_radix(epoch, 16).ok()?, counter: counter.parse().ok()? })
        };
        text.split_once('-').and_then(read).ok_or_else(|| format!("`{text}` is no record id, like 3f9a0c1d2e4b5a67-42"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub id: RecordId,
    /// When it was received. Children keep their parent's.
    pub time: Timestamp,
    pub attributes: Map,
    pub content: Content,
}

impl Record {
    /// Roughly the bytes it takes, a file's included, for credits.
    pub fn size(&self) -> u64 {
        (size_of::<Self>() + self.attributes.size()) as u64 + self.content.size()
    }

    pub fn mark_failed(&mut self, processor: &str, reason: &str) {
        self.attributes.insert(ERROR, reason);
        self.attributes.insert(FAILED_IN, processor);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BatchSize {
    pub records: u64,
    /// As [`Record::size`] counts them.
    pub bytes: u64,
}

/// By how much a root's records count for more than their size, since the flow makes them larger. Clones share it.
#[derive(Clone, Default)]
pub struct Growth(Arc<AtomicU32>);

impl Growth {
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed).max(1)
    }

    pub fn set(&self, growth: u32) {
        self.0.store(growth, Ordering::Relaxed);
    }

    pub fn of(&self, bytes: u64) -> u64 {
        bytes * u64::from(self.get())
    }
}

impl BatchSize {
    /// For records on their way to a queue that holds `limit` bytes.
    pub fn for_queue(limit: u64) -> Self {
        Self { records: crate::memory::batch_records() as u64, bytes: (BATCH_BYTES as u64).min(limit / 4).max(1) }
    }

    pub fn is_reached(self, records: u64, bytes: u64) -> bool {
        records >= self.records || bytes >= self.bytes
    }
}
