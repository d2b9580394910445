//! The keys seen lately, oldest first, and their stored pages.
//!
//! - Keys are only appended, so a batch writes its own keys and at most one short page of earlier ones.
//! - Ages are counted on the monotonic clock. The wall clock bridges a reboot, and only if it can be believed.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weirgate_core::{Clock, Session, Text, clock};

const VERSION: u8 = 1;
/// The last page is written again, with the new keys, until it has this many.
const PAGE_KEYS: usize = 32;

/// A key, and the millisecond at which it was seen.
type Entry = ([u8; 16], u64);

/// Stored after a version byte, under its number in hexadecimal.
#[derive(Serialize, Deserialize)]
struct Page {
    written: Written,
    entries: Vec<Entry>,
}

/// The clocks at a page's last entry.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Written {
    wall_micros: i64,
    boot: u64,
    steady_millis: u64,
}

impl Written {
    fn now(clock: &Clock) -> Self {
        let steady_millis = clock.steady().as_millis() as u64;
        Self { wall_micros: clock.now().as_microsecond(), boot: clock.boot(), steady_millis }
    }

    fn millis_until(self, later: Self) -> u64 {
        match clock::is_synced(clock::from_micros(self.wall_micros)) {
            _ if self.boot == later.boot => later.steady_millis.saturating_sub(self.steady_millis),
            true => (later.wall_micros - self.wall_micros).max(0) as u64 / 1000,
            false => 0,
        }
    }
}

pub struct Memory {
    window: u64,
    max_keys: usize,
    known: HashSet<[u8; 16]>,
    entries: VecDeque<Entry>,
    /// The name and length of each stored page.
    pages: VecDeque<(Text, usize)>,
    next_page: u64,
    /// How many entries the pages hold, and how many at the end of `entries` are in none.
    stored: usize,
    unstored: usize,
    forgotten_early: u64,
    opened: (Duration, u64),
    now: u64,
}

impl Memory {
    pub fn load(session: &Session, window: Duration, max_keys: usize) -> Self {
        let (mut entries, mut pages, mut written) = (VecDeque::new(), VecDeque::new(), Written::default());
        for (name, bytes) in session.state().iter() {
            let page = weirgate_core::stored::read::<Page>(VERSION, bytes);
            let page = page.unwrap_or_else(|| {
                session.report("a page of stored keys cannot be read, so their repeats will pass once");
                Page { written, entries: Vec::new() }
            });
            pages.push_back((name.clone(), page.entries.len()));
            entries.extend(page.entries);
            written = page.written;
        }
        let downtime = written.millis_until(Written::now(&session.context().clock));
        let now = entries.back().map_or(0, |(_, seen)| seen + downtime);
        let (stored, window) = (entries.len(), window.as_millis() as u64);
        // The first page may still hold keys that were forgotten, and seen again since.
        let expired = entries.partition_point(|(_, seen)| seen + window <= now);
        entries.drain(..expired.max(stored.saturating_sub(max_keys)));
        let last_page = pages.back().and_then(|(name, _)| u64::from_str_radix(name, 16).ok());
        Self {
            window,
            max_keys,
            known: entries.iter().map(|(key, _)| *key).collect(),
            entries,
            pages,
            next_page: last_page.map_or(0, |last| last + 1),
            stored,
            unstored: 0,
            forgotten_early: 0,
            opened: (session.context().clock.steady(), now),
            now,
        }
    }

    pub fn forget_expired(&mut self, session: &Session) {
        self.now = self.opened.1 + (session.context().clock.steady() - self.opened.0).as_millis() as u64;
        while self.entries.front().is_some_and(|(_, seen)| seen + self.window <= self.now) {
            self.forget_oldest();
        }
    }

    /// False if the key is known already.
    pub fn remember(&mut self, key: u128) -> bool {
        let key = key.to_le_bytes();
        if !self.known.insert(key) {
            return false;
        }
        if self.entries.len() == self.max_keys {
            self.forget_oldest();
            self.forgotten_early += 1;
        }
        self.entries.push_back((key, self.now));
        self.unstored = self.entries.len().min(self.unstored + 1);
        true
    }

    /// Writes nothing after a batch of repeats.
    pub fn store(&mut self, session: &mut Session) -> Result<()> {
        if self.unstored == 0 {
            return Ok(());
        }
        let mut length = std::mem::take(&mut self.unstored);
        let earlier = self.entries.len() - length;
        while let Some((name, dead)) = self.pages.front().filter(|(_, length)| self.stored - length >= earlier) {
            session.remove_state(name);
            self.stored -= dead;
            self.pages.pop_front();
        }
        let name = match self.pages.back().filter(|(_, length)| *length < PAGE_KEYS).cloned() {
            Some((name, before)) => {
                self.pages.pop_back();
                self.stored -= before;
                length += before.min(earlier);
                name
            }
            None => {
                self.next_page += 1;
                format!("{:012x}", self.next_page - 1).into()
            }
        };
        let entries = self.entries.range(self.entries.len() - length..).copied().collect();
        let page = Page { written: Written::now(&session.context().clock), entries };
        session.set_state(&name, weirgate_core::stored::write(vec![VERSION], &page));
        self.pages.push_back((name, length));
        self.stored += length;
        if self.forgotten_early > 0 {
            session.count("forgotten_early", std::mem::take(&mut self.forgotten_early));
        }
        Ok(())
    }

    fn forget_oldest(&mut self) {
        if let Some((key, _)) = self.entries.pop_front() {
            self.known.remove(&key);
        }
    }
}
