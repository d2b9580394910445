//! What a sink is not to be given: by `max_age`, by `latest_by`, or since its file is damaged.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use weirgate_core::clock::is_synced;
use weirgate_core::{Outcome, Record, Timestamp};
use weirgate_store::{Key, Page, Store, Wait};

use crate::plan::SinkOptions;

/// Records with further keys are all sent.
const MAX_KEYS: usize = 100_000;
/// How often the head of a queue is screened while its sink is away.
const RECHECK: Duration = Duration::from_secs(5);

pub struct Screen {
    options: Arc<SinkOptions>,
    /// The offset of the newest record of each key, among those before `scanned`.
    newest: HashMap<u128, u64>,
    scanned: u64,
}

impl Screen {
    pub fn new(options: Arc<SinkOptions>) -> Self {
        Self { options, newest: HashMap::new(), scanned: 0 }
    }

    /// `None` if there is no rule.
    pub fn recheck_after(&self) -> Option<Duration> {
        let by_age = self.options.max_age.map(|age| age.0.min(RECHECK));
        by_age.or(self.options.latest_by.as_ref().map(|_| RECHECK))
    }

    /// Reads on from `page` to the end of the queue, to learn which record of each key is the newest.
    pub async fn look_ahead(&mut self, page: &Page, store: &Store, queue: &Key) -> Result<()> {
        if self.options.latest_by.is_none() {
            return Ok(());
        }
        if page.first >= self.scanned {
            self.newest = HashMap::new();
        }
        self.index(page);
        while self.scanned < page.queue_end {
            match store.read(queue, self.scanned, Wait::No).await? {
                ahead if ahead.records.is_empty() => break,
                ahead => self.index(&ahead),
            }
        }
        Ok(())
    }

    fn index(&mut self, page: &Page) {
        let Some(latest_by) = &self.options.latest_by else { return };
        for (offset, record) in (page.first..).zip(&page.records).filter(|(offset, _)| *offset >= self.scanned) {
            let key =
                latest_by.key(record).ok().filter(|key| self.newest.len() < MAX_KEYS || self.newest.contains_key(key));
            self.newest.extend(key.map(|key| (key, offset)));
        }
        self.scanned = self.scanned.max(page.end());
    }

    /// The outcome of each record that is not to be sent. It is empty if there can be none.
    pub fn verdicts(&self, page: &Page, now: Timestamp) -> Vec<Option<Outcome>> {
        if self.recheck_after().is_none() && page.records.iter().all(|record| record.content.damage().is_none()) {
            return Vec::new();
        }
        (page.first..).zip(&page.records).map(|(offset, record)| self.verdict(offset, record, now)).collect()
    }

    fn verdict(&self, offset: u64, record: &Record, now: Timestamp) -> Option<Outcome> {
        if let Some(damage) = record.content.damage() {
            return Some(Outcome::Failed(damage));
        }
        // A record stamped before the clock was set is of unknown age, and setting the clock must not expire it.
        let age = || Duration::try_from(now.duration_since(record.time)).ok().filter(|_| is_synced(record.time));
        if self.options.max_age.is_some_and(|max_age| age().is_some_and(|age| age > max_age.0)) {
            return Some(Outcome::Expired("max_age"));
        }
        match self.options.latest_by.as_ref()?.key(record) {
            Ok(key) => self.newest.get(&key).filter(|newest| **newest > offset).map(|_| Outcome::Dropped("latest_by")),
            Err(reason) => Some(Outcome::Failed(reason)),
        }
    }
}
