//! The batch that the reading thread is filling, and what is wrong with which file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use tokio::sync::mpsc::Sender;
use weirgate_core::monitor::Expected;
use weirgate_core::record::{BatchSize, Growth};
use weirgate_core::session::StateChange;
use weirgate_core::{Content, Context, Map, Monitor, Progress, Record, Text};

/// What all the records of one file share.
#[derive(Clone)]
pub struct Label {
    pub origin: Text,
    pub attributes: Map,
}

impl Label {
    pub fn of(path: &Path) -> Self {
        let (origin, file) = (path.to_string_lossy(), path.file_name().unwrap_or_default().to_string_lossy());
        Self { attributes: Map::from_iter([("path", &*origin), ("file", &*file)]), origin: origin.into() }
    }
}

pub enum Item {
    Record(Content),
    Failure(Box<Failure>),
}

pub struct Failure {
    pub content: Content,
    pub reason: String,
    pub is_partial: bool,
}

pub struct Batch {
    pub files: Vec<(Label, Vec<Item>)>,
    pub state: Vec<StateChange>,
    pub counters: BTreeMap<&'static str, u64>,
    /// Its number, if the thread wants to hear of its commit.
    pub receipt: Option<u64>,
    pub progress: Progress,
    pub expected: Option<Expected>,
}

impl Default for Batch {
    fn default() -> Self {
        let (files, state, counters) = Default::default();
        Self { files, state, counters, receipt: None, progress: Progress::More, expected: None }
    }
}

pub struct Outbox {
    sender: Sender<Batch>,
    batch: Batch,
    sent: u64,
    committed: Arc<AtomicU64>,
    records: u64,
    bytes: u64,
    size: BatchSize,
    growth: Growth,
    /// Judged only as a record is added, since another thread changes `growth`.
    is_full: bool,
    /// Of a job's files: how many bytes were left to read at the start, and how many are now.
    unread: Option<(u64, u64)>,
    /// What each record of the current file weighs besides its content.
    overhead: u64,
    monitor: Monitor,
    follows: bool,
    faults: BTreeMap<PathBuf, String>,
}

impl Outbox {
    pub fn new(sender: Sender<Batch>, committed: Arc<AtomicU64>, context: &Context, follows: bool) -> Self {
        Self {
            sender,
            batch: Batch::default(),
            sent: 0,
            committed,
            records: 0,
            bytes: 0,
            size: context.batch,
            growth: context.growth.clone(),
            is_full: false,
            unread: None,
            overhead: 0,
            monitor: context.monitor.clone(),
            follows,
            faults: BTreeMap::new(),
        }
    }

    /// Names the file of the records that follow.
    pub fn begin(&mut self, label: &Label) {
        self.batch.files.pop_if(|(_, items)| items.is_empty());
        self.overhead = (size_of::<Record>() + label.attributes.size()) as u64;
        self.batch.files.push((label.clone(), Vec::new()));
    }

    pub fn emit(&mut self, content: Content) {
        self.push(content.size(), Item::Record(content));
    }

    pub fn fail(&mut self, content: Content, reason: String, is_partial: bool) {
        self.push(content.size(), Item::Failure(Box::new(Failure { content, reason, is_partial })));
    }

    pub fn count(&mut self, name: &'static str, more: u64) {
        *self.batch.counters.entry(name).or_default() += more;
    }

    /// Says how many bytes of files are left to read.
    pub fn expect(&mut self, left: u64) {
        let read = self.unread.map_or(0, |(total, left)| total - left);
        self.unread = (!self.follows).then_some((read + left, left));
    }

    pub fn note_read(&mut self, bytes: u64) {
        self.unread = self.unread.map(|(total, left)| (total, left.saturating_sub(bytes)));
    }

    pub fn store(&mut self, key: Text, value: Option<Bytes>) {
        self.batch.state.push((key, value));
    }

    /// A number for [`Self::is_committed`], which stands for the batch being filled.
    pub fn receipt(&mut self) -> u64 {
        *self.batch.receipt.insert(self.sent + 1)
    }

    pub fn is_committed(&self, receipt: u64) -> bool {
        self.committed.load(Ordering::Acquire) >= receipt
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// True once the source has been closed.
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// Hands the batch over, waiting while the flow holds the source back.
    pub fn send(&mut self) {
        let Batch { state, receipt, progress, .. } = &self.batch;
        if self.records > 0 || !state.is_empty() || receipt.is_some() || *progress == Progress::End {
            self.batch.expected = self.unread.map(|(total, left)| Expected::Bytes { read: total - left, total });
            _ = self.sender.blocking_send(take(&mut self.batch));
            (self.sent, self.records, self.bytes, self.is_full) = (self.sent + 1, 0, 0, false);
        }
    }

    pub fn send_if_full(&mut self) {
        if self.is_full() {
            self.send();
        }
    }

    pub fn send_last(&mut self) {
        self.batch.progress = Progress::End;
        self.send();
    }

    /// Shows a lasting trouble with a path in the status, and logs it once. True if it is news.
    pub fn set_problem(&mut self, path: &Path, message: String) -> bool {
        let is_news = self.faults.get(path) != Some(&message);
        if is_news {
            self.faults.insert(path.into(), message);
            self.show_problems();
        }
        is_news
    }

    pub fn warn(&mut self, path: &Path, message: String) {
        if self.set_problem(path, message.clone()) {
            self.monitor.report(message);
        }
    }

    /// A job will not try the file again, so there it also leaves a dead letter.
    pub fn cannot_read(&mut self, path: &Path, error: impl Display) {
        let message = format!("cannot read {}: {error}", path.display());
        if self.follows {
            self.warn(path, message);
        } else if self.set_problem(path, message.clone()) {
            self.begin(&Label::of(path));
            self.fail(Bytes::new().into(), message, true);
        }
    }

    pub fn clear_problem(&mut self, path: &Path) {
        if self.faults.remove(path).is_some() {
            self.show_problems();
        }
    }

    fn show_problems(&self) {
        self.monitor.set_problem(self.faults.values().next().map(|first| match self.faults.len() {
            1 => first.clone(),
            all => format!("{first} (and {} more)", all - 1),
        }));
    }

    fn push(&mut self, size: u64, item: Item) {
        (self.records, self.bytes) = (self.records + 1, self.bytes + self.overhead + size);
        self.is_full = self.size.is_reached(self.records, self.growth.of(self.bytes));
        self.batch.files.last_mut().expect("a file is named before its records").1.push(item);
    }
}
