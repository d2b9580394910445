//! The way from a reading thread to the flow. A thread has only a few pages of rows that are not yet stored.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::mpsc::UnboundedSender;
use weirgate_core::record::BatchSize;
use weirgate_core::{Record, Text, Value};

use super::row_limit::Read;

/// With pages of half a batch, this keeps the store busy in half the memory that the source's credit would allow.
const MAX_PAGES: usize = 4;

pub enum News {
    /// Rows, and what the state's `key` holds after them. Dropping the receipt makes room for another page.
    Page {
        rows: Vec<Read>,
        key: Text,
        position: Vec<u8>,
        receipt: mpsc::Sender<()>,
        is_full: bool,
    },
    Position(Text, Option<Vec<u8>>),
    /// No more will come for a while.
    Pause,
    /// The poll is complete.
    Done,
    Failed(anyhow::Error),
}

pub struct Outlet {
    news: UnboundedSender<News>,
    size: BatchSize,
    rows: Vec<Read>,
    bytes: u64,
    unstored: VecDeque<mpsc::Receiver<()>>,
}

impl Outlet {
    pub fn new(news: UnboundedSender<News>, batch: BatchSize) -> Self {
        Self::of(news, BatchSize { bytes: batch.bytes.div_ceil(2), ..batch })
    }

    fn of(news: UnboundedSender<News>, size: BatchSize) -> Self {
        Self { news, size, rows: Vec::new(), bytes: 0, unstored: VecDeque::new() }
    }

    /// Makes outlets for so many threads, which together take the memory of one.
    pub fn shares(&self, among: u64) -> impl Fn() -> Self + Sync + use<> {
        let size = BatchSize { records: self.size.records.div_ceil(among), bytes: self.size.bytes.div_ceil(among) };
        let news = self.news.clone();
        move || Self::of(news.clone(), size)
    }

    pub fn tell(&self, news: News) -> Result<()> {
        self.news.send(news).map_err(|_| anyhow!("the work was stopped"))
    }

    /// True if the page is full.
    pub fn add(&mut self, row: Read) -> bool {
        self.bytes += (size_of::<Record>() + size_of::<Value>() + row.fields.size()) as u64;
        self.rows.push(row);
        self.size.is_reached(self.rows.len() as u64, self.bytes)
    }

    pub fn send(&mut self, key: Text, position: Vec<u8>) -> Result<()> {
        let (receipt, unstored) = mpsc::channel();
        self.unstored.push_back(unstored);
        let is_full = self.size.is_reached(self.rows.len() as u64, take(&mut self.bytes));
        let rows = take(&mut self.rows);
        self.tell(News::Page { rows, key, position, receipt, is_full })
    }

    /// Waits until another page may be filled. False if the deadline has come.
    pub fn wait_for_room(&mut self, deadline: Option<Instant>) -> bool {
        while self.unstored.len() >= MAX_PAGES {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            if self.unstored[0].recv_timeout(left) == Err(RecvTimeoutError::Timeout) {
                return false;
            }
            self.unstored.pop_front();
        }
        deadline.is_none_or(|deadline| Instant::now() < deadline)
    }
}
