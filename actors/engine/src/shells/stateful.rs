//! Feeds a stateful transform from its stored queue, and wakes it when it is due.
//!
//! - Its state and its queue's position commit together, with whatever it emitted.
//! - A timer fires only while no record waits, so a backlog never looks like silence. What is still on its way to
//!   the queue is committed first.
//! - With nothing due, there is no timer.
//! - While it emits nothing, state and position are written in arrears, to spare the flash. After a crash the same
//!   records lead to the same state again.

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use weirgate_core::monitor::Activity;
use weirgate_core::session::Effects;
use weirgate_core::{Monitor, Progress, Record, Text};
use weirgate_store::{Page, Release, Wait};

use super::instance::Instance;
use super::{Backoff, Harness};

/// State that is in arrears is written after this long, or once this part of a small queue has been read.
const ARREARS_TIME: Duration = Duration::from_secs(5);
const ARREARS_SHARE: u64 = 4;
const ARREARS_BYTES: u64 = 1 << 20;
/// While more is waiting, writing each key once for many batches is most of the speed.
const ARREARS_IN_A_BACKLOG: u64 = 64 << 20;
/// Records are not kept waiting in memory for longer: they may be purged in the meantime.
const PAGE_SHELF_LIFE: Duration = Duration::from_secs(1);
/// A timer waits no longer for records on their way, which a full queue could hold for ever.
const UPSTREAM_PATIENCE: Duration = Duration::from_secs(2);
/// What a stateful transform in between is given to pass on what has just reached it.
const PASSING_ON: Duration = Duration::from_millis(20);

struct Arrears {
    state: BTreeMap<Text, Option<Bytes>>,
    /// The position that the stored state belongs to.
    position: u64,
    bytes: u64,
    deadline: Instant,
}

struct StatefulShell<'a> {
    harness: &'a Harness,
    instance: Instance,
    monitor: Monitor,
    /// What has been read and not taken, and otherwise where to read next.
    page: Page,
    read_at: Instant,
    wait: Wait,
    arrears: Option<Arrears>,
}

pub async fn run(harness: Harness, instance: Instance) {
    let (monitor, wait) = (instance.session.context().monitor.clone(), Wait::ForRecordsOrEndOfStream);
    let (page, read_at) = (Page::default(), Instant::now());
    let mut shell = StatefulShell { harness: &harness, instance, monitor, page, read_at, wait, arrears: None };
    harness.unless_stopped(shell.run()).await;
    let mut may_hold_more = harness.place.borrow().is_leaving;
    while may_hold_more {
        may_hold_more =
            shell.flush().inspect_err(|error| shell.monitor.report(error)).is_ok_and(|it| it == Progress::More);
    }
    shell.settle_arrears();
    drop(shell);
    harness.let_trees_commit().await;
}

async fn sleep_unless_never(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

impl StatefulShell<'_> {
    async fn run(&mut self) {
        let mut backoff = Backoff::default();
        loop {
            self.monitor.set_activity(Activity::WaitingForOutput);
            self.harness.root.credit().await;
            match self.turn().await {
                Ok(()) => backoff.succeeded(&self.monitor),
                Err(error) => backoff.after(error, &self.monitor).await,
            }
            tokio::task::yield_now().await;
        }
    }

    async fn turn(&mut self) -> Result<()> {
        if self.page.records.is_empty() || self.read_at.elapsed() > PAGE_SHELF_LIFE {
            self.page.records = Vec::new();
            self.monitor.set_activity(Activity::WaitingForInput);
            return self.read().await;
        }
        self.monitor.set_activity(Activity::Working);
        let count = self.instance.admit(&self.page.records).await?;
        if count == 0 {
            self.settle_arrears();
            self.monitor.set_activity(Activity::WaitingForOutput);
            sleep_until(Instant::now() + self.instance.due_in()?.unwrap_or(PAGE_SHELF_LIFE)).await;
            return Ok(());
        }
        let rest = self.page.records.split_off(count);
        let input = replace(&mut self.page.records, rest);
        let (bytes, mut effects) = (input.iter().map(Record::size).sum::<u64>(), self.instance.process(input));
        // What it emits may be far larger than what it took.
        effects.made = (count as u64, bytes.max(effects.output.ready().map(Record::size).sum()));
        self.emit(effects, count as u64);
        Ok(())
    }

    /// Waits for records, the end of the stream or a timer, and deals with the last two.
    async fn read(&mut self) -> Result<()> {
        let (store, key) = (&self.harness.store, &self.harness.key);
        let due = self.instance.due_in()?.map(|wait| Instant::now() + wait);
        let (page, has_ended) = tokio::select! {
            biased;
            () = sleep_unless_never(self.arrears.as_ref().map(|arrears| arrears.deadline)) => {
                self.settle_arrears();
                return Ok(());
            }
            () = sleep_unless_never(due) => {
                let mut page = store.read_verified(key, self.page.first, Wait::No).await?;
                // In a backlog a timer is always due, and upstream may be waiting for room in this very queue.
                if page.records.is_empty() {
                    _ = timeout(UPSTREAM_PATIENCE, self.hurry_upstream()).await;
                    page = store.read_verified(key, self.page.first, Wait::No).await?;
                }
                (page, false)
            }
            page = store.read_verified(key, self.page.first, self.wait) => (page?, true),
        };
        (self.page, self.read_at) = (page, Instant::now());
        if !self.page.records.is_empty() {
            return Ok(());
        }
        let has_ended = match has_ended {
            true => self.flush()? == Progress::End,
            false => self.instance.wake().map(|effects| self.emit(effects, 0)).map(|()| false)?,
        };
        if has_ended {
            self.settle_arrears();
        }
        // What a timer or a flush emits has no input to be measured by, so one such tree is open at a time.
        self.harness.root.all_committed().await;
        if has_ended {
            (self.harness.on_end)();
            // Dead letters may still be retried into it.
            self.wait = Wait::ForRecords;
        }
        Ok(())
    }

    async fn hurry_upstream(&self) {
        let (upstream, mut has_moved) = (self.harness.place.borrow().upstream.clone(), false);
        for commits in upstream {
            if has_moved {
                sleep(PASSING_ON).await;
            }
            has_moved = commits.hurry().await;
        }
    }

    fn flush(&mut self) -> Result<Progress> {
        let (effects, progress) = self.instance.flush()?;
        self.emit(effects, 0);
        Ok(progress)
    }

    /// Opens a tree for a session that took `count` records.
    fn emit(&mut self, mut effects: Effects, count: u64) {
        let before = self.page.first;
        self.page.first += count;
        let most_bytes = match self.page.first < self.page.queue_end {
            true => ARREARS_IN_A_BACKLOG,
            false => (self.instance.session.context().importer.limit / ARREARS_SHARE).min(ARREARS_BYTES),
        };
        let fresh =
            || Arrears { state: BTreeMap::new(), position: before, bytes: 0, deadline: Instant::now() + ARREARS_TIME };
        let mut arrears = self.arrears.take().unwrap_or_else(fresh);
        arrears.state.extend(take(&mut effects.state));
        arrears.bytes += effects.made.1;
        if effects.output.is_empty() && !arrears.state.is_empty() && arrears.bytes < most_bytes {
            self.open_tree(effects, arrears.position);
            self.arrears = Some(arrears);
        } else {
            self.open_tree(Effects { state: arrears.state.into_iter().collect(), ..effects }, self.page.first);
        }
    }

    fn settle_arrears(&mut self) {
        if let Some(arrears) = self.arrears.take() {
            self.open_tree(
                Effects { state: arrears.state.into_iter().collect(), ..Effects::default() },
                self.page.first,
            );
        }
    }

    fn open_tree(&self, effects: Effects, position: u64) {
        let Harness { root, key, .. } = self.harness;
        root.emit(&self.harness.outlets(), key, effects, Some(Release { queue: key.clone(), position, erase: false }));
    }
}
