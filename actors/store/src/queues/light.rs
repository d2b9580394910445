//! The light path: records that a sink delivers at once are never the cause of a write.
//!
//! - Such records are the unwritten tail of their queue. They have their offsets, and its reader sees them.
//! - Their sender is answered when they are released, or else when they are stored: because the destination is late,
//!   or because a transaction with other records includes every tail, so that nothing overtakes them.
//! - Delivered tails and their events are written in arrears, for the archive and the provenance.

use std::time::{Duration, Instant};

use actix::{AsyncContext, Context, Handler, SpawnHandle};
use tokio::sync::oneshot::{self, Sender};
use weirgate_core::Record;

use super::writing::Transaction;
use super::{Queue, Queues};
use crate::messages::Offer;
use crate::{Append, Commit, Key, format};

/// A queue with more than this undelivered is not keeping up.
const UNDELIVERED_RECORDS: u64 = 256;
/// A sender waits this long for a delivery, and up to a tick more.
const LATE: Duration = Duration::from_millis(750);
const TICK: Duration = Duration::from_millis(250);
const ARREARS_EVENTS: usize = 4096;
const ARREARS_BYTES: u64 = 256 << 10;
const ARREARS_AGE: Duration = Duration::from_secs(60);
/// Arrears are also written in a pause of this length: a few times in a row, and then once in [`ARREARS_AGE`].
const PAUSE: Duration = Duration::from_millis(500);
const WRITES_IN_PAUSES: u32 = 3;

/// The end of one queue.
#[derive(Default)]
pub struct Tail {
    first: u64,
    records: Vec<Record>,
    is_late: bool,
    /// While it is late, an offset and when that was stored, to learn when the destination is prompt again.
    probe: Option<(u64, Instant)>,
}

impl Queue {
    /// The offset that its next record will get.
    pub(super) fn end(&self) -> u64 {
        self.extent.end.max(self.tail.first + self.tail.records.len() as u64)
    }

    pub(super) fn unwritten_from(&self, offset: u64) -> Option<&[Record]> {
        self.tail.records.get(offset.checked_sub(self.tail.first)? as usize..).filter(|records| !records.is_empty())
    }
}

/// A sender that waits until these queues are released or stored up to these offsets.
struct Promise {
    ends: Vec<(Key, u64)>,
    since: Instant,
    reply: Sender<()>,
}

struct Arrears {
    since: Instant,
    latest: Instant,
    bytes: u64,
}

#[derive(Default)]
pub struct Light {
    promises: Vec<Promise>,
    arrears: Option<Arrears>,
    /// When the allowance for writes in pauses will be whole again.
    rested_at: Option<Instant>,
    ticker: Option<SpawnHandle>,
}

impl Queues {
    fn released(&self, key: &Key, queue: &Queue) -> u64 {
        queue.extent.position.max(self.deferred.position(key).unwrap_or_default())
    }

    fn can_deliver(&self, commit: &Commit) -> bool {
        let keeps_up = |Append { queue: key, records, .. }: &Append| {
            let Some(queue) = self.queues.get(key) else { return false };
            let released = self.released(key, queue);
            let unwritten = queue.unwritten_from(released.max(queue.tail.first)).unwrap_or_default();
            let bytes: u64 = unwritten.iter().chain(records).map(Record::size).sum();
            let room = queue.share.as_ref().map_or(0, |share| share.limit.saturating_sub(queue.extent.bytes()));
            !queue.tail.is_late
                && queue.end().saturating_sub(released) + records.len() as u64 <= UNDELIVERED_RECORDS
                && bytes <= (room / 2).min(ARREARS_BYTES)
        };
        self.problem.is_none() && self.in_doubt.is_none() && commit.appends.iter().all(keeps_up)
    }

    pub(super) fn is_delivery_late(&self) -> bool {
        self.light.promises.first().is_some_and(|oldest| oldest.since.elapsed() >= LATE)
    }

    pub(super) fn are_arrears_due(&self) -> bool {
        let Some(Arrears { since, latest, bytes }) = self.light.arrears else { return false };
        let may_use_pause =
            self.light.rested_at.is_none_or(|rested| rested <= Instant::now() + ARREARS_AGE * (WRITES_IN_PAUSES - 1));
        self.deferred.event_count() >= ARREARS_EVENTS
            || bytes >= ARREARS_BYTES
            || since.elapsed() >= ARREARS_AGE
            || may_use_pause && self.light.promises.is_empty() && latest.elapsed() >= PAUSE
    }

    /// Without `undelivered_too`, what is under way stays unwritten: once stored, its release would need a write too.
    pub(super) fn add_tails(&mut self, undelivered_too: bool, transaction: &mut Transaction) {
        let row = |(key, queue): (&Key, &Queue)| {
            let until = if undelivered_too { queue.end() } else { self.released(key, queue).min(queue.end()) };
            let count = until.saturating_sub(queue.extent.end) as usize;
            let records = queue.unwritten_from(queue.extent.end).filter(|_| count > 0)?;
            Some((key.clone(), format::encode_records(&records[..count])))
        };
        let rows: Vec<_> = self.queues.iter().filter_map(row).collect();
        transaction.tail_rows = rows.len();
        rows.into_iter().for_each(|(key, row)| self.add_row(key, row, transaction));
    }

    /// To be called after each transaction.
    pub(super) fn forget_written_tails(&mut self) {
        let now = Instant::now();
        for promise in self.light.promises.iter().filter(|promise| now - promise.since >= LATE) {
            for (key, end) in &promise.ends {
                if self.queues.get(key).is_some_and(|queue| self.released(key, queue) < *end) {
                    self.queues.entry(key.clone()).and_modify(|queue| queue.tail.is_late = true);
                }
            }
        }
        for Queue { tail, extent, .. } in self.queues.values_mut() {
            tail.records.drain(..tail.records.len().min(extent.end.saturating_sub(tail.first) as usize));
            tail.records.shrink_to(UNDELIVERED_RECORDS as usize);
            tail.first = extent.end;
            if tail.is_late && extent.position < extent.end {
                tail.probe.get_or_insert((extent.end, now));
            }
        }
        if self.light.arrears.take().is_some() {
            let whole_again = self.light.rested_at.unwrap_or(now).max(now) + ARREARS_AGE;
            self.light.rested_at = Some(whole_again.min(now + ARREARS_AGE * WRITES_IN_PAUSES));
        }
        if self.queues.values().any(|queue| !queue.tail.records.is_empty()) {
            self.light.arrears = Some(Arrears { since: now, latest: now, bytes: 0 });
        }
    }

    /// Answers the senders whose records are delivered or stored.
    pub(super) fn keep_promises(&mut self) {
        for (key, queue) in self.queues.iter_mut().filter(|(_, queue)| queue.tail.probe.is_some()) {
            let released = queue.extent.position.max(self.deferred.position(key).unwrap_or_default());
            if let Some((_, stored_at)) = queue.tail.probe.take_if(|(offset, _)| *offset <= released) {
                queue.tail.is_late = stored_at.elapsed() >= LATE;
            }
        }
        let mut promises = std::mem::take(&mut self.light.promises);
        let is_safe = |(key, end): &(Key, u64)| {
            self.queues.get(key).is_some_and(|queue| *end <= self.released(key, queue).max(queue.extent.end))
        };
        promises.extract_if(.., |promise| promise.ends.iter().all(is_safe)).for_each(|it| _ = it.reply.send(()));
        self.light.promises = promises;
    }

    /// It stops when all is written, so an idle agent never wakes.
    fn keep_ticking(&mut self, context: &mut Context<Self>) {
        self.light.ticker.get_or_insert_with(|| {
            context.run_later(TICK, |queues, context| {
                queues.light.ticker = None;
                queues.flush(false, context);
                if queues.light.arrears.is_some() {
                    queues.keep_ticking(context);
                }
            })
        });
    }
}

impl Handler<Offer> for Queues {
    type Result = ();

    fn handle(&mut self, Offer(mut commit, answer): Offer, context: &mut Context<Self>) {
        if !self.can_deliver(&commit) {
            _ = answer.send(Err(Box::new(commit)));
            return;
        }
        let (now, (reply, safe)) = (Instant::now(), oneshot::channel());
        let arrears = self.light.arrears.get_or_insert(Arrears { since: now, latest: now, bytes: 0 });
        (arrears.latest, arrears.bytes) = (now, arrears.bytes + commit.bytes());
        let mut ends = Vec::new();
        for Append { queue: key, records, .. } in std::mem::take(&mut commit.appends) {
            let queue = self.queue(&key);
            if queue.tail.records.is_empty() {
                queue.tail.first = queue.extent.end;
            }
            queue.tail.records.extend(records);
            ends.push((key, queue.end()));
        }
        self.deferred.add(commit);
        self.light.promises.push(Promise { ends, since: now, reply });
        self.serve_readers();
        _ = answer.send(Ok(safe));
        self.flush_soon(context);
        self.keep_ticking(context);
    }
}
