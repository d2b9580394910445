//! Turns the commits that fit into one transaction, and answers them when it is durable.

use std::collections::BTreeMap;
use std::io;
use std::mem::take;

use tokio::sync::oneshot::Sender;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::session::StateChange;
use weirgate_core::{ByteSize, Record};

use super::Queues;
use crate::database::{Extent, Fault, Result, Write};
use crate::format::{self, Row};
use crate::{Commit, Key, Release, WhenFull};

/// A crash sends at most about this many delivered records again, beyond those in flight.
const UNWRITTEN_RELEASES: u64 = 1000;
/// Events that wait for a failing disk are given up past this, since they must never cost memory without bound.
const DEFERRED_EVENTS: usize = 10_000;

/// A commit, encoded, until it is durable.
pub struct Waiting {
    rows: Vec<(Key, Row)>,
    /// For each row that has them at hand, its records and their size.
    records: Vec<Option<(Vec<Record>, u64)>>,
    state: Vec<(Key, StateChange)>,
    release: Option<Release>,
    events: Vec<Event>,
    reply: Sender<()>,
}

impl Waiting {
    pub fn new(mut commit: Commit, reply: Sender<()>) -> Self {
        commit.state.extend(commit.totals);
        let spilled = commit.spilled.into_iter().map(|spilled| ((spilled.0, spilled.1), None));
        let encode =
            |it: crate::Append| ((it.queue, format::encode_records(&it.records)), Some((it.records, it.bytes)));
        let (rows, records) = spilled.chain(commit.appends.into_iter().map(encode)).unzip();
        Self { rows, records, state: commit.state, release: commit.release, events: commit.events, reply }
    }

    fn inline_bytes(&self) -> u64 {
        self.rows.iter().map(|(_, row)| row.size() - row.file_bytes).sum()
    }

    fn bytes_by_queue(&self) -> BTreeMap<&Key, u64> {
        let mut sums = BTreeMap::new();
        self.rows.iter().for_each(|(queue, row)| *sums.entry(queue).or_default() += row.size());
        sums
    }
}

/// Releases that have been answered and not yet written.
#[derive(Default)]
pub struct Deferred {
    positions: BTreeMap<Key, u64>,
    /// By queue. Each is written together with the position that it counts up to, or not at all.
    totals: BTreeMap<Key, (Key, StateChange)>,
    events: Vec<Event>,
}

impl Deferred {
    pub fn add(&mut self, commit: Commit) {
        if let Some(Release { queue, position, .. }) = commit.release {
            if let Some(totals) = commit.totals {
                self.totals.insert(queue.clone(), totals);
            }
            self.positions.insert(queue, position);
        }
        if self.events.len() < DEFERRED_EVENTS {
            self.events.extend(commit.events);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    pub fn position(&self, queue: &Key) -> Option<u64> {
        self.positions.get(queue).copied()
    }
}

#[derive(Default)]
pub struct Transaction {
    pub writes: Vec<Write>,
    /// The queues that it touches, as they will be.
    pub extents: BTreeMap<Key, Extent>,
    /// Uses of content files that end with it.
    pub freed_files: Vec<u64>,
    /// How many of its first rows are unwritten tails. The rows of its commits follow.
    pub tail_rows: usize,
    commits: Vec<Waiting>,
    events: Vec<Event>,
    dropped: Vec<(Key, u64)>,
    inline_bytes: u64,
    /// How many of the deferred events it holds. More may come while it is in doubt.
    deferred_events: usize,
}

impl Queues {
    /// True if there is more that can be written at once.
    pub(super) fn write_what_waits(&mut self, timer_fired: bool) -> Result<bool> {
        if let Some(transaction) = self.in_doubt.take() {
            return self.repeat(transaction).map(|()| true);
        }
        let mut transaction = Transaction::default();
        let planned = self.plan(&mut transaction, timer_fired);
        if let Err(fault) = planned {
            self.take_back(transaction);
            return Err(fault);
        }
        let made_progress = !transaction.writes.is_empty() || !transaction.commits.is_empty();
        if made_progress {
            self.execute(transaction)?;
        }
        Ok(self.shrink(timer_fired)? || (made_progress && !self.waiting.is_empty()))
    }

    fn execute(&mut self, transaction: Transaction) -> Result<()> {
        match self.database().and_then(|database| database.apply(&transaction.writes)) {
            Ok(()) => self.conclude(transaction),
            Err(Fault::Full) => {
                self.take_back(transaction);
                Err(Fault::Full)
            }
            Err(fault) => {
                self.in_doubt = Some(transaction);
                Err(fault)
            }
        }
    }

    fn plan(&mut self, transaction: &mut Transaction, timer_fired: bool) -> Result<()> {
        let was_full: Vec<_> = self.queues.values_mut().map(|queue| take(&mut queue.full)).collect();
        let mut shortage = None;
        self.waiting.retain(|commit| !commit.reply.is_closed());
        let mut waiting = take(&mut self.waiting).into_iter();
        while let Some(mut commit) = waiting.next() {
            match self.admit(&mut commit, transaction, &mut shortage) {
                Ok(true) => self.add_commit(commit, transaction),
                Ok(false) => self.waiting.push(commit),
                Err(fault) => {
                    self.waiting.extend(std::iter::once(commit).chain(waiting));
                    return Err(fault);
                }
            }
        }
        self.log_newly_full(&was_full);
        self.short_of_space = shortage.is_some();
        if self.short_of_space {
            self.volumes.give_up_idle_drafts();
        }
        if shortage.is_some() || (transaction.commits.is_empty() && self.deferred.is_empty()) {
            self.set_problem(shortage);
        }
        if transaction.commits.is_empty() {
            let (releases, is_late) = (self.unwritten_releases(None), self.is_delivery_late());
            let makes_room = !self.waiting.is_empty() && (releases > 0 || self.short_of_space);
            if !(timer_fired || makes_room || releases >= UNWRITTEN_RELEASES || is_late || self.are_arrears_due()) {
                return Ok(());
            }
            self.add_tails(is_late, transaction);
        }
        for (queue, position) in self.deferred.positions.clone() {
            if position > self.planned(&queue, transaction).position
                && let Some((owner, (key, value))) = self.deferred.totals.get(&queue).cloned()
            {
                transaction.writes.push(Write::State(owner, key, value));
            }
            self.move_position(&queue, position, transaction);
        }
        self.plan_deletes(transaction)?;
        let of_commits = transaction.commits.iter().flat_map(|commit| &commit.events);
        let events = self.deferred.events.iter().chain(&transaction.events).chain(of_commits);
        transaction.deferred_events = self.deferred.events.len();
        // Provenance never costs a record its place.
        let has_room = !self.short_of_space || !transaction.commits.is_empty();
        if let Some(row) = self.event_row(events, &transaction.writes).filter(|_| has_room) {
            self.plan_summaries(transaction)?;
            self.add_row(Key::PROVENANCE, row, transaction);
        }
        if transaction.writes.is_empty() {
            self.deferred = Deferred::default();
            self.forget_written_tails();
        }
        Ok(())
    }

    /// How many stored records, of one queue or of all, a crash would send again.
    pub(super) fn unwritten_releases(&self, of: Option<&Key>) -> u64 {
        let behind = |(key, position): (&Key, &u64)| {
            let extent = self.queues.get(key).filter(|_| of.is_none_or(|queue| queue == key))?.extent;
            extent.end.min(*position).checked_sub(extent.position)
        };
        self.deferred.positions.iter().filter_map(behind).sum()
    }

    /// Whether the commit fits its queues' shares, the quota and the disk. If so, room has been made for it.
    fn admit(
        &mut self,
        commit: &mut Waiting,
        transaction: &mut Transaction,
        shortage: &mut Option<String>,
    ) -> Result<bool> {
        let mut to_drop = Vec::new();
        for (key, incoming) in commit.bytes_by_queue() {
            let bytes = self.planned(key, transaction).bytes();
            let Some(share) = self.queue(key).share.clone() else { continue };
            // Moving records on from another queue may overdraw a little, so that only sources are held back.
            let limit = share.limit + if commit.release.is_some() { share.limit / 32 } else { 0 };
            match share.when_full {
                _ if bytes == 0 || bytes + incoming <= limit => {}
                // Records that go back into the queue they were taken from add nothing.
                _ if commit.release.as_ref().is_some_and(|release| release.queue == *key) => {}
                // Only what is already stored can be dropped, so this commit goes in the next transaction.
                WhenFull::DropOldest if transaction.extents.contains_key(key) => return Ok(false),
                WhenFull::DropOldest => to_drop.push((key.clone(), bytes + incoming - limit + limit / 32)),
                WhenFull::Hold => {
                    self.queue(key).full = true;
                    return Ok(false);
                }
            }
        }
        if commit.inline_bytes() > self.quota.inline_limit() && !self.volumes.in_memory() {
            // A refusal here is a shortage or a failing volume, never a reason to doubt the database.
            if let Err(error) = self.move_to_file(commit.rows.iter_mut().map(|(queue, row)| (&*queue, row))) {
                *shortage = Some(error.to_string());
                return Ok(false);
            }
        }
        let inline_bytes = transaction.inline_bytes + commit.inline_bytes();
        if inline_bytes > 2 * self.quota.inline_limit() && !transaction.commits.is_empty() {
            return Ok(false);
        }
        if let Some(lack) = self.lack_of_room(inline_bytes).filter(|_| !commit.rows.is_empty()) {
            *shortage = Some(lack.into());
            return Ok(false);
        }
        for (queue, excess) in to_drop {
            self.drop_oldest(&queue, excess, transaction)?;
        }
        transaction.inline_bytes = inline_bytes;
        Ok(true)
    }

    /// Dead letters get a file of their own. They may stay for years, and would keep the delivered rows beside them.
    pub(super) fn move_to_file<'r>(&self, rows: impl Iterator<Item = (&'r Key, &'r mut Row)>) -> io::Result<()> {
        let (dead, others): (Vec<_>, Vec<_>) = rows.partition(|(queue, _)| queue.is_dead_letters());
        [others, dead].into_iter().try_for_each(|rows| self.move_to_one_file(rows.into_iter().map(|(_, row)| row)))
    }

    /// Writes the bodies of these rows to one file, and leaves each row naming its place there.
    fn move_to_one_file<'r>(&self, rows: impl Iterator<Item = &'r mut Row>) -> io::Result<()> {
        let rows: Vec<_> = rows.filter(|row| !row.is_elsewhere()).collect();
        if rows.is_empty() {
            return Ok(());
        }
        let bytes = rows.iter().map(|row| row.body.len() as u64).sum();
        let file = self.volumes.write(bytes, |file| rows.iter().try_for_each(|row| file.write_all(&row.body)))?;
        let mut offset = 0;
        for row in rows {
            let length = row.body.len() as u64;
            row.move_to(&file, offset);
            offset += length;
        }
        Ok(())
    }

    fn drop_oldest(&mut self, queue: &Key, bytes: u64, transaction: &mut Transaction) -> Result<()> {
        let extent = self.queue(queue).extent;
        let kept = self.database()?.row_at_mark(queue, extent.position, extent.head_mark + bytes)?;
        let (position, head_mark) = kept.unwrap_or((extent.end, extent.end_mark));
        let mut event = Event::new(EventKind::Drop, &queue.name, self.clock.now(), "when_full: drop_oldest");
        let mut from = extent.position.max(self.deferred.position(queue).unwrap_or_default());
        transaction.dropped.push((queue.clone(), position.saturating_sub(from)));
        while from < position {
            let page = self.read_stored(queue, from, position)?.0;
            from = if page.records.is_empty() { position } else { page.end() };
            event.ids.extend(page.records.iter().map(|record| record.id));
        }
        transaction.events.push(event);
        self.move_position(queue, position, transaction);
        transaction.extents.entry(queue.clone()).and_modify(|extent| extent.head_mark = head_mark);
        Ok(())
    }

    fn add_commit(&mut self, mut commit: Waiting, transaction: &mut Transaction) {
        if transaction.commits.is_empty() {
            self.add_tails(true, transaction);
        }
        for (queue, row) in take(&mut commit.rows) {
            self.add_row(queue, row, transaction);
        }
        let state = commit.state.iter().cloned().map(|(owner, (key, value))| Write::State(owner, key, value));
        transaction.writes.extend(state);
        if let Some(release) = &commit.release {
            self.move_position(&release.queue, release.position, transaction);
        }
        transaction.commits.push(commit);
    }

    pub(super) fn add_row(&mut self, queue: Key, row: Row, transaction: &mut Transaction) {
        let extent = self.touch(&queue, transaction);
        let (first, bytes_before) = (extent.end, extent.end_mark);
        (extent.end, extent.end_mark) = (first + row.count, bytes_before + row.size());
        transaction.writes.push(Write::Append { queue, first, bytes_before, row });
    }

    fn move_position(&mut self, queue: &Key, position: u64, transaction: &mut Transaction) {
        if position > self.planned(queue, transaction).position {
            self.touch(queue, transaction).position = position;
            transaction.writes.push(Write::Position(queue.clone(), position));
        }
    }

    fn planned(&mut self, queue: &Key, transaction: &Transaction) -> Extent {
        transaction.extents.get(queue).copied().unwrap_or_else(|| self.queue(queue).extent)
    }

    pub(super) fn touch<'t>(&mut self, key: &Key, transaction: &'t mut Transaction) -> &'t mut Extent {
        let queue = self.queue(key);
        if !queue.exists && !transaction.extents.contains_key(key) {
            transaction.writes.push(Write::Create(key.clone()));
        }
        transaction.extents.entry(key.clone()).or_insert(queue.extent)
    }

    /// Puts the commits of a transaction that was certainly not written back in line.
    fn take_back(&mut self, transaction: Transaction) {
        let rows = transaction.writes.into_iter().filter_map(|write| match write {
            Write::Append { queue, row, .. } => Some((queue, row)),
            _ => None,
        });
        let mut rows = rows.skip(transaction.tail_rows);
        for mut commit in transaction.commits {
            commit.rows = rows.by_ref().take(commit.records.len()).collect();
            self.waiting.push(commit);
        }
    }

    pub(super) fn conclude(&mut self, transaction: Transaction) -> Result<()> {
        let mut rows = Vec::new();
        for write in transaction.writes {
            if let Write::Append { queue, first, row, .. } = write {
                row.files.iter().for_each(|file| self.volumes.add_use(file.id()));
                rows.push((queue, first));
            }
        }
        transaction.freed_files.into_iter().for_each(|file| self.volumes.end_use(file));
        let mut rows = rows.into_iter().skip(transaction.tail_rows);
        for commit in transaction.commits {
            _ = commit.reply.send(());
            for (records, (queue, first)) in commit.records.into_iter().zip(&mut rows) {
                records.into_iter().for_each(|(records, bytes)| self.keep_fresh(&queue, first, records, bytes));
            }
            if let Some(release) = commit.release.filter(|release| release.erase) {
                self.queue(&release.queue).erase = true;
            }
        }
        for (key, count) in transaction.dropped {
            self.queue(&key).dropped += count;
            tracing::warn!("the queue of {key} is full, so its {count} oldest records were dropped");
        }
        for (key, extent) in &transaction.extents {
            let queue = self.queue(key);
            (queue.extent, queue.exists) = (*extent, true);
        }
        let queues = &self.queues;
        self.deferred
            .positions
            .retain(|key, position| queues.get(key).is_some_and(|it| it.extent.position < *position));
        self.deferred.totals.retain(|key, _| self.deferred.positions.contains_key(key));
        self.deferred.events.drain(..transaction.deferred_events.min(self.deferred.events.len()));
        self.forget_written_tails();
        self.resting_until = None;
        if !self.short_of_space {
            self.set_problem(None);
            self.take_ballast();
        }
        self.measure(transaction.extents.keys())
    }

    fn log_newly_full(&self, was_full: &[bool]) {
        let newly_full = self.queues.iter().zip(was_full).filter(|((_, queue), was_full)| queue.full && !**was_full);
        for ((key, queue), _) in newly_full {
            let limit = ByteSize(queue.share.as_ref().map_or(0, |share| share.limit));
            let cure = if key.is_dead_letters() { "; retry or purge them with `weirgate queue`" } else { "" };
            tracing::warn!("the queue {key} has reached its {limit}, so its senders are held back{cure}");
        }
    }
}
