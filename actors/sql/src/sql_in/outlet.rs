//! The way from a reading thread to the flow. A thread has at most two pages of rows at a time.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::mpsc::UnboundedSender;
use weirgate_core::record::BatchSize;
use weirgate_core::{Map, Record, Text, Value};

pub enum News {
    /// Rows, and what the state's `key` holds after them. The thread learns that it was taken when it is dropped.
    Page {
        rows: Vec<Map>,
        key: Text,
        position: Vec<u8>,
        _taken: mpsc::Sender<()>,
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
    rows: Vec<Map>,
    bytes: u64,
    untaken: VecDeque<mpsc::Receiver<()>>,
}

impl Outlet {
    pub fn new(news: UnboundedSender<News>, size: BatchSize) -> Self {
        Self { news, size, rows: Vec::new(), bytes: 0, untaken: VecDeque::new() }
    }

    /// Makes outlets for so many threads, which together take the memory of one.
    pub fn shares(&self, among: u64) -> impl Fn() -> Self + Sync + use<> {
        let size = BatchSize { records: self.size.records.div_ceil(among), bytes: self.size.bytes.div_ceil(among) };
        let news = self.news.clone();
        move || Self::new(news.clone(), size)
    }

    pub fn tell(&self, news: News) -> Result<()> {
        self.news.send(news).map_err(|_| anyhow!("the work was stopped"))
    }

    /// True if the page is full.
    pub fn add(&mut self, row: Map) -> bool {
        self.bytes += (size_of::<Record>() + size_of::<Value>() + row.size()) as u64;
        self.rows.push(row);
        self.size.is_reached(self.rows.len() as u64, self.bytes)
    }

    pub fn send(&mut self, key: Text, position: Vec<u8>) -> Result<()> {
        let (taken, untaken) = mpsc::channel();
        self.untaken.push_back(untaken);
        self.bytes = 0;
        let rows = take(&mut self.rows);
        self.tell(News::Page { rows, key, position, _taken: taken })
    }

    /// Waits until another page may be filled. False if the deadline has come.
    pub fn wait_for_room(&mut self, deadline: Option<Instant>) -> bool {
        while self.untaken.len() > 1 {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            if self.untaken[0].recv_timeout(left) == Err(RecvTimeoutError::Timeout) {
                return false;
            }
            self.untaken.pop_front();
        }
        deadline.is_none_or(|deadline| Instant::now() < deadline)
    }
}
