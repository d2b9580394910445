//! Keeps the store inside its quota, and gives space back. The archive and the provenance go first.

use std::fs::{self, File};
use std::sync::atomic::Ordering::Relaxed;

use actix::{Context, Handler};
use rustix::fs::{FallocateFlags, fallocate};
use weirgate_core::ByteSize;

use super::Queues;
use super::writing::Transaction;
use crate::database::{FILE_NAME, Result, Write};
use crate::folder::free_space;
use crate::messages::Spill;
use crate::quota::QUOTA_USED_UP;
use crate::{Key, SpillVerdict, Spilled, SpilledRow, failpoint, format};

const BALLAST_NAME: &str = "reserve";

impl Queues {
    /// Reads these queues' extents and the file's size after a change.
    pub(super) fn measure<'k>(&mut self, changed: impl Iterator<Item = &'k Key>) -> Result<()> {
        for key in changed {
            let known = self.queue(key).extent;
            self.queue(key).extent = self.database()?.extent(key, &known)?;
        }
        self.pages = self.database()?.pages()?;
        self.volumes.database_bytes.store(self.pages.total_bytes, Relaxed);
        Ok(())
    }

    pub(super) fn used_bytes(&self) -> u64 {
        let size = |name: &str| self.folder.as_ref().and_then(|it| fs::metadata(it.join(name)).ok()).map(|it| it.len());
        self.pages.total_bytes + self.volumes.used() + size(&format!("{FILE_NAME}-wal")).unwrap_or_default()
    }

    /// What keeps the database from taking this many more bytes.
    pub(super) fn lack_of_room(&self, bytes: u64) -> Option<&'static str> {
        let growth = bytes.saturating_sub(self.pages.free_bytes);
        let is_disk_full = |folder| free_space(folder) < growth + bytes + self.quota.ballast();
        if growth > 0 && self.pages.total_bytes + self.volumes.used() + growth > self.quota.budget() {
            Some(QUOTA_USED_UP)
        } else {
            self.folder.as_deref().is_some_and(is_disk_full).then_some("the disk is full")
        }
    }

    /// How many bytes of delivered rows each queue should give up.
    fn surplus(&self) -> Vec<(Key, u64)> {
        // An eighth more than needed, so that deleting is not part of every commit.
        let over = |bytes: u64, share: u64| match self.short_of_space {
            true => bytes,
            false if bytes > share => bytes - share + share / 8,
            false => 0,
        };
        let queues = self.queues.iter().filter(|(key, _)| **key != Key::PROVENANCE);
        let mut archives: Vec<_> =
            queues.map(|(key, it)| (it.erase || key.is_dead_letters(), it.extent.archive_bytes(), key)).collect();
        archives.sort_unstable_by(|one, other| other.cmp(one));
        let mut excess = over(archives.iter().map(|(_, bytes, _)| bytes).sum(), self.quota.archive);
        let (provenance, events) = self.queues.get_key_value(&Key::PROVENANCE).expect("it is there from the start");
        let mut surplus = vec![(provenance, over(events.extent.bytes(), self.quota.provenance))];
        for (erase, bytes, key) in archives {
            let given = if erase { bytes } else { bytes.min(excess) };
            excess = excess.saturating_sub(given);
            surplus.push((key, given));
        }
        let or_expired = surplus.into_iter().map(|(key, bytes)| (key, bytes.max(self.queues[key].expired_bytes)));
        or_expired.filter(|(_, bytes)| *bytes > 0).map(|(key, bytes)| (key.clone(), bytes)).collect()
    }

    pub(super) fn plan_deletes(&mut self, transaction: &mut Transaction) -> Result<()> {
        for (key, bytes) in self.surplus() {
            self.queue(&key).expired_bytes = 0;
            let extent = self.queue(&key).extent;
            let deletable = if key == Key::PROVENANCE { extent.end } else { extent.archive_end() };
            let kept = self.database()?.row_at_mark(&key, 0, extent.start_mark + bytes)?;
            // A garbled mark must not stop the deleting for good.
            let ids =
                0..kept.filter(|(_, mark)| *mark > extent.start_mark).map_or(deletable, |(row, _)| row.min(deletable));
            transaction.freed_files.extend(self.database()?.files(&key, ids.clone())?);
            self.touch(&key, transaction);
            transaction.writes.push(Write::Delete(key, ids));
        }
        let settled = self.queues.values_mut().filter(|queue| queue.extent.archive_bytes() == 0);
        settled.for_each(|queue| queue.erase = false);
        Ok(())
    }

    /// Free pages leave the file once the backlog is small beside them: earlier, it would only be moved about.
    fn has_pages_to_give(&self) -> bool {
        let backlog: u64 = self.queues.values().filter(|it| it.share.is_some()).map(|it| it.extent.bytes()).sum();
        let free = self.pages.free_bytes;
        free > 0 && (self.short_of_space || self.is_shrinking || (free > self.quota.slack() && free > 2 * backlog))
    }

    pub(super) fn wants_tidying(&self) -> bool {
        self.has_pages_to_give() || !self.surplus().is_empty()
    }

    /// One bounded step of giving space back. True if another should follow.
    pub(super) fn shrink(&mut self, timer_fired: bool) -> Result<bool> {
        if !(timer_fired || self.is_shrinking || self.short_of_space) || !self.has_pages_to_give() {
            return Ok(false);
        }
        let before = self.pages.free_bytes;
        self.is_shrinking = false;
        self.database()?.shrink(self.quota.log_limit())?;
        self.measure([].into_iter())?;
        self.is_shrinking = (1..before).contains(&self.pages.free_bytes);
        if !self.is_shrinking {
            self.database()?.checkpoint()?;
        }
        Ok(self.pages.free_bytes < before)
    }

    /// Deleting rows needs room in the log, so some is held where no other program can take it.
    pub(super) fn take_ballast(&mut self) {
        let Some(folder) = self.folder.as_ref().filter(|_| !self.has_ballast) else { return };
        let (path, bytes) = (folder.join(BALLAST_NAME), self.quota.ballast());
        self.has_ballast = fs::metadata(&path).is_ok_and(|ballast| ballast.len() == bytes);
        if !self.has_ballast && free_space(folder) > 3 * bytes {
            // Where the file system cannot do this, the check of free space before each commit has to suffice.
            _ = File::create(path).and_then(|file| Ok(fallocate(&file, FallocateFlags::empty(), 0, bytes)?));
            self.has_ballast = true;
        }
    }

    pub(super) fn drop_ballast(&mut self) {
        self.has_ballast = false;
        self.folder.iter().for_each(|folder| _ = fs::remove_file(folder.join(BALLAST_NAME)));
    }
}

impl Handler<Spill> for Queues {
    type Result = ();

    fn handle(&mut self, Spill(mut commit, reply): Spill, _: &mut Context<Self>) {
        let encode = |append: &crate::Append| SpilledRow(append.queue.clone(), format::encode_records(&append.records));
        let events = self.event_row(commit.events.iter(), &[]).map(|row| SpilledRow(Key::PROVENANCE, row));
        let mut rows: Vec<_> = commit.appends.iter().map(encode).chain(events).collect();
        let written = match self.volumes.in_memory() {
            true => Ok(()),
            false => self.move_to_file(rows.iter_mut().map(|spilled| (&spilled.0, &mut spilled.1))),
        };
        let is_draining = |(key, queue): (&Key, &super::Queue)| {
            queue.share.is_some() && !key.is_dead_letters() && queue.extent.bytes() > 0
        };
        let verdict = match written.and_then(|()| failpoint::reach("spill.after_write")) {
            Err(error) if error.to_string() != QUOTA_USED_UP => SpillVerdict::TryLater,
            Err(_) if self.queues.iter().any(is_draining) => SpillVerdict::TryLater,
            Err(_) => SpillVerdict::TooLarge("it and its parts do not fit in storage.max_size together".into()),
            Ok(()) => {
                (commit.appends, commit.events) = Default::default();
                commit.spilled.append(&mut rows);
                let mut shares = self.queues.values().filter_map(|queue| queue.share.as_ref());
                let bytes =
                    |key: &Key| commit.spilled.iter().filter(|it| it.0 == *key).map(|it| it.1.size()).sum::<u64>();
                shares.find(|share| bytes(&share.queue) > share.limit).map_or(SpillVerdict::Stored, |share| {
                    let (queue, limit) = (&share.queue, ByteSize(share.limit));
                    SpillVerdict::TooLarge(format!(
                        "its parts need more than the {limit} that the queue {queue} may hold"
                    ))
                })
            }
        };
        _ = reply.send(Spilled { commit, verdict });
    }
}
