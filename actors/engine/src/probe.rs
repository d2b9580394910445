//! Looks at records as they leave a processor: live taps, and each source's recent input.
//!
//! With no tap, a batch costs one atomic load. A source also copies a few records a second, whatever its rate.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirgate_core::{Content, Record, Text};

/// What a source's ring, or a tap, holds at most.
const RING_RECORDS: usize = 100;
const RING_BYTES: u64 = 256 << 10;
/// A source's ring is refilled at most this often.
const REFILL: Duration = Duration::from_secs(1);

/// One processor's probe. It outlives changes of the flow.
#[derive(Default)]
pub struct Probe {
    is_tapped: AtomicBool,
    /// Each with the port it wants, or `None` for all.
    taps: Mutex<Vec<(Option<Text>, Weak<Tap>)>>,
    recent: Option<Mutex<Recent>>,
}

struct Recent {
    ring: VecDeque<Record>,
    bytes: u64,
    /// When this refill began, and the records and bytes copied since.
    refill: (Instant, usize, u64),
}

impl Probe {
    pub fn new(keeps_recent: bool) -> Self {
        Self { recent: keeps_recent.then(|| Mutex::new(Recent::new())), ..Self::default() }
    }

    pub fn keeps_recent(&self) -> bool {
        self.recent.is_some()
    }

    pub fn see(&self, port: &Text, records: &[Record]) {
        if let Some(recent) = self.recent.as_ref().filter(|_| port == "success") {
            lock(recent).sample(records);
        }
        if self.is_tapped.load(Relaxed) {
            let mut taps = lock(&self.taps);
            taps.retain(|(wanted, tap)| {
                let is_wanted = wanted.as_ref().is_none_or(|wanted| wanted == port);
                tap.upgrade().map(|tap| is_wanted.then(|| tap.catch(port, records))).is_some()
            });
            self.is_tapped.store(!taps.is_empty(), Relaxed);
        }
    }

    pub fn attach(&self, port: Option<Text>, tap: &Arc<Tap>) {
        let mut taps = lock(&self.taps);
        taps.retain(|(_, tap)| tap.strong_count() > 0);
        taps.push((port, Arc::downgrade(tap)));
        self.is_tapped.store(true, Relaxed);
    }

    pub fn forget_recent(&self) {
        if let Some(recent) = &self.recent {
            *lock(recent) = Recent::new();
        }
    }

    /// Oldest first.
    pub fn recent(&self) -> Vec<Record> {
        self.recent.as_ref().map_or_else(Vec::new, |recent| lock(recent).ring.iter().cloned().collect())
    }
}

impl Recent {
    fn new() -> Self {
        Self { ring: VecDeque::new(), bytes: 0, refill: (Instant::now(), 0, 0) }
    }

    fn sample(&mut self, records: &[Record]) {
        let now = Instant::now();
        if now - self.refill.0 >= REFILL {
            self.refill = (now, 0, 0);
        }
        let newest = &records[records.len().saturating_sub(RING_RECORDS - self.refill.1)..];
        for record in newest {
            let size = record.size();
            // A claim on a file would keep it on the disk, outside every queue's share.
            if self.refill.2 + size > RING_BYTES || matches!(record.content, Content::File(_)) {
                continue;
            }
            self.refill = (self.refill.0, self.refill.1 + 1, self.refill.2 + size);
            while self.ring.len() == RING_RECORDS || self.bytes + size > RING_BYTES {
                self.bytes -= self.ring.pop_front().map_or(self.bytes, |oldest| oldest.size());
            }
            self.bytes += size;
            self.ring.push_back(detached(record));
        }
    }
}

/// Bytes are often a slice of a large read buffer, which a clone would keep alive.
fn detached(record: &Record) -> Record {
    match &record.content {
        Content::Bytes(bytes) => Record { content: bytes.to_vec().into(), ..record.clone() },
        _ => record.clone(),
    }
}

/// Copies of passing records. It never holds the flow back, and ends when it is dropped.
#[derive(Default)]
pub struct Tap {
    caught: Mutex<Caught>,
    arrived: Notify,
}

#[derive(Default)]
pub struct Caught {
    /// Each with the port it left by.
    pub records: Vec<(Text, Record)>,
    /// How many passed while the tap was full.
    pub missed: u64,
    bytes: u64,
}

impl Tap {
    /// What has passed since the last call. It waits for something, and may be dropped at any point.
    pub async fn take(&self) -> Caught {
        while lock(&self.caught).records.is_empty() {
            self.arrived.notified().await;
        }
        std::mem::take(&mut lock(&self.caught))
    }

    fn catch(&self, port: &Text, records: &[Record]) {
        let caught = &mut *lock(&self.caught);
        let mut records = records.iter();
        while caught.records.len() < RING_RECORDS
            && caught.bytes < RING_BYTES
            && let Some(record) = records.next()
        {
            caught.bytes += record.size();
            caught.records.push((port.clone(), detached(record)));
        }
        caught.missed += records.len() as u64;
        self.arrived.notify_one();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use weirgate_core::testing::{record, text_of};

    use super::*;

    fn numbered(count: usize, padding: usize) -> Vec<Record> {
        (0..count).map(|number| record(format!("{number}{}", " ".repeat(padding)))).collect()
    }

    #[test]
    fn the_ring_keeps_the_newest_records_of_a_large_batch() {
        let probe = Probe::new(true);
        probe.see(&"success".into(), &numbered(2048, 0));
        let recent = probe.recent();
        assert_eq!((recent.len(), text_of(&recent[99])), (100, "2047".into()));
    }

    #[test]
    fn the_ring_is_bounded_in_bytes() {
        let probe = Probe::new(true);
        probe.see(&"success".into(), &numbered(1, 1 << 20));
        assert!(probe.recent().is_empty());
        for _ in 0..3 {
            lock(probe.recent.as_ref().unwrap()).refill = (Instant::now(), 0, 0);
            probe.see(&"success".into(), &numbered(10, 100 << 10));
            assert_eq!(probe.recent().len(), 2);
        }
    }

    #[test]
    fn a_full_tap_counts_what_it_misses_and_a_dropped_one_is_forgotten() {
        let (probe, tap) = (Probe::new(false), Arc::new(Tap::default()));
        probe.attach(Some("warm".into()), &tap);
        probe.see(&"cold".into(), &numbered(5, 0));
        probe.see(&"warm".into(), &numbered(150, 0));
        let caught = std::mem::take(&mut *lock(&tap.caught));
        assert_eq!((caught.records.len(), caught.missed), (100, 50));
        drop(tap);
        probe.see(&"warm".into(), &numbered(1, 0));
        assert!(!probe.is_tapped.load(Relaxed));
    }
}
