//! Holds a job to its limits on records and bytes a second.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use weirgate_core::Record;
use weirgate_core::record::BatchSize;

use crate::plan::Limits;

/// Batches are cut so that this many go in a second.
const BATCHES_A_SECOND: u64 = 10;

pub struct Pacer {
    records: Option<u64>,
    bytes: Option<u64>,
    /// When all that has passed so far was due.
    due: Cell<Instant>,
}

impl Pacer {
    pub fn new(limits: &Limits) -> Self {
        let (records, bytes) = (limits.records_per_second.map(NonZeroU64::get), limits.bytes_per_second.map(|it| it.0));
        Self { records, bytes, due: Cell::new(Instant::now()) }
    }

    pub fn fit(&self, batch: BatchSize) -> BatchSize {
        let cut = |most: u64, rate: Option<u64>| rate.map_or(most, |rate| most.min(rate / BATCHES_A_SECOND).max(1));
        BatchSize { records: cut(batch.records, self.records), bytes: cut(batch.bytes, self.bytes) }
    }

    /// How many of these make one batch: at least one.
    pub fn batch_of(&self, records: &[Record]) -> usize {
        let mut room = self.fit(BatchSize { records: u64::MAX, bytes: u64::MAX });
        let fits = |record: &&Record| {
            let had_room = room.records > 0 && room.bytes > 0;
            room.records = room.records.saturating_sub(1);
            room.bytes = room.bytes.saturating_sub(record.content.size());
            had_room
        };
        if self.is_unlimited() { records.len() } else { records.iter().take_while(fits).count() }
    }

    /// Waits until these may pass. A pause saves up for one batch and no more, so no burst follows an outage.
    pub async fn admit(&self, records: &mut dyn Iterator<Item = &Record>) {
        if self.is_unlimited() {
            return;
        }
        let size = |record: &Record| self.bytes.map_or(0, |_| record.content.sent_size());
        let (count, bytes) = records.fold((0, 0), |(count, bytes), record| (count + 1, bytes + size(record)));
        let seconds = |amount: u64, rate: Option<u64>| rate.map_or(0.0, |rate| amount as f64 / rate as f64);
        let cost = Duration::from_secs_f64(seconds(count, self.records).max(seconds(bytes, self.bytes)));
        self.due.set(Instant::now().max(self.due.get() + cost));
        sleep_until(self.due.get()).await;
    }

    fn is_unlimited(&self) -> bool {
        self.records.is_none() && self.bytes.is_none()
    }
}
