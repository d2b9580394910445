//! The queue repository's part in provenance: writing events with each commit, letting them expire, and handing
//! out stored rows a few at a time. Rows are decoded by whoever asked, on another thread.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use actix::{AsyncContext, Context, Handler};
use bytes::Bytes;
use tokio::sync::oneshot::Sender;
use weirgate_core::clock::{EARLIEST_SYNCED, is_synced};
use weirgate_core::content::Claim;
use weirgate_core::event::Event;

use super::Queues;
use super::writing::Transaction;
use crate::database::{Result, Write, table};
use crate::format::Row;
use crate::provenance::{Block, Placement, Sieve, decode_events, encode_events};
use crate::{Key, one_way_messages};

/// One read ends at about this many bytes, or after this many looks at the index, so that commits go on in between.
const READ_BYTES: usize = 256 << 10;
const INDEX_STEPS: usize = 256;

/// A place in a pass over the event rows.
#[derive(Clone)]
pub struct Walk {
    pub sieve: Arc<Sieve>,
    /// The offsets still to look at.
    pub offsets: Range<u64>,
    pub newest_first: bool,
}

#[derive(Default)]
pub struct RawRows {
    /// Each with the offset of its first record.
    pub rows: Vec<(u64, Bytes)>,
    /// The offsets that were asked for and are still to be read.
    pub rest: Range<u64>,
    /// The records before this offset have left their queue.
    pub position: u64,
    /// Keeps the files that the rows name.
    pub claims: Vec<Claim>,
}

/// About this many rows that the index cannot rule out.
pub struct ReadEvents(pub Walk, pub usize, pub Sender<Result<RawRows>>);
/// Rows of a queue, delivered or not.
pub struct ReadRows(pub Key, pub Range<u64>, pub Sender<Result<RawRows>>);
/// Writes the events that are waiting for a commit, so that a search finds them.
pub struct WriteArrears(pub Sender<()>);

one_way_messages!(ReadEvents, ReadRows, WriteArrears);

impl Queues {
    /// These events, and where `writes` put their records.
    pub(super) fn event_row<'e>(&self, events: impl Iterator<Item = &'e Event>, writes: &[Write]) -> Option<Row> {
        let placement = |write: &Write| match write {
            Write::Append { queue, first, row, .. } if *queue != Key::PROVENANCE => {
                Some(Placement { queue: queue.clone(), offsets: *first..first + row.count, ids: row.ids.clone() })
            }
            _ => None,
        };
        let placements: Vec<_> =
            self.quota.keeps_provenance().then(|| writes.iter().filter_map(placement).collect())?;
        encode_events(events, &placements, self.clock.now().as_microsecond())
    }

    /// Summarises one block, which keeps up, since a commit adds one row.
    pub(super) fn plan_summaries(&self, transaction: &mut Transaction) -> Result<()> {
        let (database, retained) = (self.database()?, self.retained_events());
        let Some(block) = database.block_to_summarise(&retained)? else { return Ok(()) };
        let mut rows = Vec::new();
        database.scan(&Key::PROVENANCE, block.start(), |first, _, body| {
            let row = || self.payload(body).ok().and_then(|payload| decode_events(&payload).ok());
            rows.extend((first < block.end).then(|| row().into()));
            first + 1 < block.end
        })?;
        transaction.writes.extend(database.summarise(block, rows, retained.start)?);
        Ok(())
    }

    fn retained_events(&self) -> Range<u64> {
        let extent = self.queues[&Key::PROVENANCE].extent;
        extent.archive_end()..extent.end
    }

    /// Only `max_age` needs a timer, and it writes nothing unless something has expired.
    pub(super) fn start_expiring(&mut self, context: &mut Context<Self>) {
        let Some(max_age) = self.quota.history_max_age else { return };
        let expire = move |queues: &mut Self, context: &mut Context<Self>| {
            // A database that cannot be read is noticed, and mended, by the next commit.
            if queues.mark_expired(max_age).is_ok() && queues.wants_tidying() {
                queues.flush(true, context);
            }
        };
        expire(self, context);
        context.run_interval((max_age / 16).clamp(Duration::from_secs(1), Duration::from_secs(3600)), expire);
    }

    /// A row from before the clock was set is of unknown age, and goes when a later one expires.
    fn mark_expired(&mut self, max_age: Duration) -> Result<()> {
        let Some(limit) = self.clock.now().checked_sub(max_age).ok().filter(|it| is_synced(*it)) else { return Ok(()) };
        for key in Vec::from_iter(self.queues.iter().filter(|(_, it)| it.exists).map(|(key, _)| key.clone())) {
            let extent = self.queues[&key].extent;
            let end = if key == Key::PROVENANCE { extent.end } else { extent.archive_end() };
            let sql = format!(
                "SELECT coalesce((SELECT bytes_before + size FROM {0} WHERE time >= ?1 AND first <
                    coalesce((SELECT first FROM {0} WHERE time >= ?2 AND first < ?3 ORDER BY first LIMIT 1), ?3)
                    ORDER BY first DESC LIMIT 1), 0)",
                table(&key)
            );
            let bounds = (EARLIEST_SYNCED.as_microsecond(), limit.as_microsecond(), end);
            let mark: u64 = self.database()?.0.query_row(&sql, bounds, |row| row.get(0))?;
            self.queue(&key).expired_bytes = mark.saturating_sub(extent.start_mark);
        }
        Ok(())
    }

    fn read_events(&self, Walk { sieve, offsets, newest_first }: Walk, wanted: usize) -> Result<RawRows> {
        let (database, retained) = (self.database()?, self.retained_events());
        let rest = offsets.start.max(retained.start)..offsets.end.min(retained.end);
        let mut read = RawRows { rest, ..RawRows::default() };
        for _ in 0..INDEX_STEPS {
            if read.rest.is_empty() || read.rows.len() >= wanted || read.is_full() {
                break;
            }
            let next = if newest_first { read.rest.end - 1 } else { read.rest.start };
            let mut ruled_out = None;
            for block in Block::around(next).rev().filter(|block| block.end <= retained.end) {
                if database.summary(block)?.is_some_and(|summary| sieve.rules_out(&summary)) {
                    ruled_out = Some(block);
                    break;
                }
            }
            let block = ruled_out.unwrap_or(Block::smallest_around(next));
            let step = block.start().max(read.rest.start)..block.end.min(read.rest.end);
            if ruled_out.is_none() {
                let before = read.rows.len();
                database.scan(&Key::PROVENANCE, step.start, |first, _, body| {
                    read.rows.extend(step.contains(&first).then_some((first, body)));
                    first + 1 < step.end
                })?;
                if newest_first {
                    read.rows[before..].reverse();
                }
            }
            read.rest = if newest_first { read.rest.start..step.start } else { step.end..read.rest.end };
        }
        Ok(read)
    }

    fn read_rows(&self, key: &Key, offsets: Range<u64>) -> Result<RawRows> {
        let Some(queue) = self.queues.get(key).filter(|queue| queue.exists) else { return Ok(RawRows::default()) };
        let position = queue.extent.position.max(self.deferred.position(key).unwrap_or_default());
        let (mut read, mut bytes) = (RawRows { position, rest: offsets.end..offsets.end, ..RawRows::default() }, 0);
        self.database()?.scan(key, offsets.start, |first, count, body| {
            bytes += body.len();
            read.rows.extend((first < offsets.end).then_some((first, body)));
            if bytes >= READ_BYTES {
                read.rest.start = first + count;
            }
            bytes < READ_BYTES && first + count < offsets.end
        })?;
        let files = self.database()?.files(key, offsets.start..read.rest.start)?;
        read.claims = files.into_iter().map(|id| self.volumes.hold(id)).collect();
        Ok(read)
    }
}

impl RawRows {
    fn is_full(&self) -> bool {
        self.rows.iter().map(|(_, body)| body.len()).sum::<usize>() >= READ_BYTES
    }
}

impl Handler<ReadEvents> for Queues {
    type Result = ();

    fn handle(&mut self, ReadEvents(walk, wanted, reply): ReadEvents, _: &mut Context<Self>) {
        _ = reply.send(self.with_repair(|queues| queues.read_events(walk.clone(), wanted)));
    }
}

impl Handler<ReadRows> for Queues {
    type Result = ();

    fn handle(&mut self, ReadRows(queue, offsets, reply): ReadRows, _: &mut Context<Self>) {
        _ = reply.send(self.with_repair(|queues| queues.read_rows(&queue, offsets.clone())));
    }
}

impl Handler<WriteArrears> for Queues {
    type Result = ();

    fn handle(&mut self, WriteArrears(reply): WriteArrears, context: &mut Context<Self>) {
        self.flush(true, context);
        _ = reply.send(());
    }
}
