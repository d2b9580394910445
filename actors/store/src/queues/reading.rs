//! Hands out pages of records: fresh batches straight from memory, older ones decoded from their rows.

use std::io::ErrorKind;

use actix::{Context, Handler};
use bytes::Bytes;
use weirgate_core::Record;
use weirgate_core::memory::{batch_records, fitted};
use weirgate_core::record::BATCH_BYTES;

use super::{Queue, Queues};
use crate::database::{Fault, Result, Write};
use crate::format::{self, Body};
use crate::messages::Read;
use crate::{Key, Page, Wait, failpoint};

/// For all queues together.
const FRESH_BYTES: usize = 4 << 20;
/// For each queue. A small batch may keep a large read buffer alive, so bytes alone are no bound.
const FRESH_BATCHES: usize = 16;

pub(super) struct DamagedRow {
    first: u64,
    count: u64,
    body: Bytes,
    cause: anyhow::Error,
}

pub(super) enum Unreadable {
    Damaged(anyhow::Error),
    ForNow(Fault),
}

impl Queues {
    pub(super) fn keep_fresh(&mut self, key: &Key, first: u64, records: Vec<Record>, bytes: u64) {
        let kept: u64 = self.queues.values().flat_map(|queue| &queue.fresh).map(|(.., bytes)| bytes).sum();
        let queue = self.queue(key);
        let is_read = queue.share.is_some() && !key.is_dead_letters();
        let has_room = kept + bytes <= fitted(FRESH_BYTES) as u64 && queue.fresh.len() < FRESH_BATCHES;
        if is_read && (has_room || (queue.reader.is_some() && queue.fresh.is_empty())) {
            queue.fresh.push_back((first, records, bytes));
        }
    }

    pub(super) fn serve_readers(&mut self) {
        let with_news = |queue: &mut Queue| {
            let end = queue.end();
            queue
                .reader
                .take_if(|read| read.from < end || queue.input_ended && read.wait == Wait::ForRecordsOrEndOfStream)
        };
        let readers: Vec<_> = self.queues.values_mut().filter_map(with_news).collect();
        readers.into_iter().for_each(|read| self.serve(read));
    }

    fn serve(&mut self, read: Read) {
        let mut page = match self.next_page(&read) {
            Ok(page) if !page.records.is_empty() || read.wait == Wait::No => page,
            Ok(page) if read.wait == Wait::ForRecordsOrEndOfStream && self.queue(&read.queue).input_ended => page,
            unready => {
                if let Err(fault) = unready {
                    self.set_problem(Some(format!("cannot read the queue {}: {fault}", read.queue)));
                }
                if read.wait != Wait::No {
                    let key = read.queue.clone();
                    self.queue(&key).reader = Some(read);
                }
                return;
            }
        };
        self.clock.correct(&mut page.records);
        _ = read.reply.send(page);
    }

    fn next_page(&mut self, read: &Read) -> Result<Page> {
        let in_doubt = self.in_doubt.as_ref().and_then(|transaction| transaction.extents.get(&read.queue));
        let released = self.deferred.position(&read.queue).max(in_doubt.map(|it| it.position)).unwrap_or_default();
        let Some(queue) = self.queues.get_mut(&read.queue) else { return Ok(Page::default()) };
        let (from, mut until) = (read.from.max(queue.extent.position).max(released), queue.extent.end);
        let mut page = Page { first: from, records: Vec::new(), queue_end: queue.end() };
        if let Some(unwritten) = queue.unwritten_from(from) {
            return Ok(Page { records: unwritten.to_vec(), ..page });
        }
        if read.wait != Wait::No {
            queue.fresh.retain(|(first, ..)| *first >= from);
            while let Some((_, records, _)) = queue.fresh.pop_front_if(|(first, records, _)| {
                *first == page.end()
                    && (page.records.is_empty() || page.records.len() + records.len() <= batch_records() / 8)
            }) {
                if page.records.is_empty() { page.records = records } else { page.records.extend(records) }
            }
            until = queue.fresh.front().map_or(until, |(first, ..)| *first);
        }
        let stored_end = queue.extent.end;
        if !page.records.is_empty() || from >= until {
            return Ok(page);
        }
        loop {
            match self.with_repair(|queues| queues.read_stored(&read.queue, from, until))? {
                (stored, Some(row)) if stored.records.is_empty() => {
                    self.with_repair(|queues| queues.set_aside(&read.queue, &row))?;
                }
                // What lay before the fresh batches is lost, and they are next.
                (stored, _) if stored.records.is_empty() && until < stored_end => until = stored_end,
                (stored, _) if stored.records.is_empty() && stored_end < page.queue_end => {
                    let unwritten = self.queue(&read.queue).unwritten_from(stored_end).unwrap_or_default();
                    return Ok(Page { first: stored_end, records: unwritten.to_vec(), ..page });
                }
                (stored, _) => return Ok(Page { queue_end: page.queue_end, ..stored }),
            }
        }
    }

    /// About a batch of the records in `from..until`, up to the first gap or damaged row.
    pub(super) fn read_stored(&self, key: &Key, from: u64, until: u64) -> Result<(Page, Option<DamagedRow>)> {
        failpoint::reach("read.before_scan")?;
        let (mut page, mut bytes, mut stopped) = (Page { first: from, ..Page::default() }, 0, Ok(None));
        self.database()?.scan(key, from, |first, count, body| {
            if first >= until || (!page.records.is_empty() && first != page.end()) {
                return false;
            }
            match self.decode(body.clone(), count) {
                Ok(mut records) => {
                    records.drain(..from.saturating_sub(first) as usize);
                    bytes += records.iter().map(Record::size).sum::<u64>();
                    if page.records.is_empty() {
                        (page.first, page.records) = (first.max(from), records);
                    } else {
                        page.records.append(&mut records);
                    }
                }
                Err(Unreadable::Damaged(cause)) => stopped = Ok(Some(DamagedRow { first, count, body, cause })),
                Err(Unreadable::ForNow(fault)) => stopped = Err(fault),
            }
            matches!(stopped, Ok(None)) && page.records.len() < batch_records() / 2 && bytes < BATCH_BYTES as u64 / 2
        })?;
        Ok((page, stopped?))
    }

    fn decode(&self, body: Bytes, count: u64) -> std::result::Result<Vec<Record>, Unreadable> {
        let records = format::decode_records(&self.payload(body)?, |stamp| self.volumes.claim(stamp));
        let records = records.map_err(Unreadable::Damaged)?;
        match records.len() as u64 == count {
            true => Ok(records),
            false => Err(Unreadable::Damaged(anyhow::anyhow!("its count is wrong"))),
        }
    }

    pub(super) fn payload(&self, body: Bytes) -> std::result::Result<Bytes, Unreadable> {
        match format::open(body).map_err(Unreadable::Damaged)? {
            Body::Here(payload) => Ok(payload),
            Body::Elsewhere(place) => match self.volumes.read(&place) {
                Ok(body) => self.payload(body.into()),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                    Err(Unreadable::Damaged(anyhow::Error::new(error).context("its file is missing or cut short")))
                }
                Err(error) => Err(Unreadable::ForNow(error.into())),
            },
        }
    }

    fn set_aside(&mut self, key: &Key, row: &DamagedRow) -> Result<()> {
        let ids = row.first..row.first + 1;
        let files = self.database()?.files(key, ids.clone())?;
        let body = match format::open(row.body.clone()) {
            Ok(Body::Elsewhere(place)) => self.volumes.read(&place).map_or(row.body.clone(), Bytes::from),
            _ => row.body.clone(),
        };
        let place = self.damage.place_for(&format!("{key}-{}.row", row.first));
        let place = place.and_then(|place| std::fs::write(&place, body).map(|()| place));
        self.database()?.apply(&[Write::Delete(key.clone(), ids)])?;
        files.into_iter().for_each(|file| self.volumes.end_use(file));
        let kept =
            place.map_or_else(|error| format!("could not be kept ({error})"), |it| format!("is in {}", it.display()));
        let DamagedRow { count, cause, .. } = row;
        self.damage.report(&format!(
            "{count} records of the queue {key} are lost: their row is damaged ({cause:#}) and {kept}"
        ));
        self.measure([key].into_iter())
    }
}

impl Handler<Read> for Queues {
    type Result = ();

    fn handle(&mut self, read: Read, context: &mut Context<Self>) {
        self.serve(read);
        if self.problem.is_some() {
            self.flush_later(context);
        }
    }
}
