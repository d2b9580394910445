//! Passes over stored events and records, in reads so short that neither commits nor checkpoints wait for them.
//! A damaged or vanished row is passed over: it is history, and the queue's own reader reports what matters.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use actix::Addr;
use anyhow::Result;
use bytes::Bytes;
use weirgate_core::Record;
use weirgate_core::event::Event;

use super::format::{EventRow, decode_events};
use super::index::FAN_OUT;
use super::{IdSet, Sieve};
use crate::content::Volumes;
use crate::format::{self, Body};
use crate::queues::{Queues, RawRows, ReadEvents, ReadRows, Walk};
use crate::{Key, ask};

/// A stretch starts small, for a quick first page, and doubles up to this many rows and ids.
const STRETCH_ROWS: usize = 2048;
const IDS_A_ROW: u64 = 128;
/// An event in memory counts as this many ids. Each record that fails for a reason of its own has one.
const IDS_AN_EVENT: u64 = 32;

pub const ALL_ROWS: Range<u64> = 0..u64::MAX;

#[derive(Clone)]
pub struct Reader {
    pub queues: Addr<Queues>,
    pub volumes: Arc<Volumes>,
}

impl Reader {
    pub fn events(&self, sieve: Sieve, offsets: Range<u64>, newest_first: bool) -> Events<'_> {
        let walk = Walk { sieve: Arc::new(sieve), offsets, newest_first };
        Events { reader: self, walk, unread: VecDeque::new(), stretch_rows: FAN_OUT as usize }
    }

    /// The stored rows that may hold these records, in each queue from the oldest.
    pub fn batches(&self, ids: IdSet) -> Batches<'_> {
        let offsets = if ids.is_empty() { 0..0 } else { ALL_ROWS };
        let events = self.events(Sieve::PlacementsOf(ids), offsets, false);
        Batches { events, places: VecDeque::new(), read: (Key::PROVENANCE, RawRows::default()) }
    }

    /// Shows `visit` each event that names one of `ids`, oldest first.
    pub async fn each_event_of(&self, ids: IdSet, mut visit: impl FnMut(Event)) -> Result<()> {
        let mut events = self.events(Sieve::naming(ids), ALL_ROWS, false);
        while let Some(stretch) = events.next().await? {
            stretch.into_iter().flat_map(|(_, row)| row.events).for_each(&mut visit);
        }
        Ok(())
    }

    pub fn records(&self, batch: &Batch) -> Vec<Record> {
        format::decode_records(&batch.payload, |stamp| self.volumes.claim(stamp)).unwrap_or_default()
    }

    fn payload(&self, body: Bytes) -> Option<Bytes> {
        match format::open(body).ok()? {
            Body::Here(payload) => Some(payload),
            Body::Elsewhere(place) => self.payload(self.volumes.read(&place).ok()?.into()),
        }
    }
}

pub struct Events<'a> {
    reader: &'a Reader,
    walk: Walk,
    unread: VecDeque<(u64, Bytes)>,
    stretch_rows: usize,
}

impl Events<'_> {
    /// The next rows with their offsets, each with the events that pass the sieve. Rows that are committed after
    /// the first call are left out.
    pub async fn next(&mut self) -> Result<Option<Vec<(u64, EventRow)>>> {
        while self.unread.is_empty() {
            if self.walk.offsets.is_empty() {
                return Ok(None);
            }
            let read = |reply| ReadEvents(self.walk.clone(), self.stretch_rows, reply);
            let read = ask(&self.reader.queues, read).await??;
            (self.unread, self.walk.offsets) = (read.rows.into(), read.rest);
        }
        let (mut stretch, mut ids) = (Vec::new(), 0);
        while ids < self.stretch_rows as u64 * IDS_A_ROW
            && let Some((offset, body)) = self.unread.pop_front()
        {
            let mut row = self.reader.payload(body).and_then(|it| decode_events(&it).ok()).unwrap_or_default();
            row.events.retain(|event| self.walk.sieve.passes(event));
            let weight = |event: &Event| IDS_AN_EVENT + event.ids.count() + event.parents.0.len() as u64;
            ids += row.events.iter().map(weight).sum::<u64>();
            stretch.push((offset, row));
        }
        self.stretch_rows = STRETCH_ROWS.min(self.stretch_rows * 2);
        Ok(Some(stretch))
    }
}

/// One stored row of records. The files it names are kept until the next is asked for.
pub struct Batch {
    pub queue: Key,
    /// How many of its records, from the first, have left the queue.
    pub released: u64,
    pub payload: Bytes,
}

pub struct Batches<'a> {
    events: Events<'a>,
    places: VecDeque<(Key, Range<u64>)>,
    /// Its rows are in reverse.
    read: (Key, RawRows),
}

impl Batches<'_> {
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        let reader = self.events.reader;
        loop {
            if let (queue, read) = &mut self.read
                && let Some((first, body)) = read.rows.pop()
            {
                let Some(payload) = reader.payload(body) else { continue };
                return Ok(Some(Batch {
                    queue: queue.clone(),
                    released: read.position.saturating_sub(first),
                    payload,
                }));
            }
            if let Some((queue, offsets)) = self.places.pop_front() {
                let mut read = ask(&reader.queues, |reply| ReadRows(queue.clone(), offsets, reply)).await??;
                if !read.rest.is_empty() {
                    self.places.push_front((queue.clone(), read.rest.clone()));
                }
                read.rows.reverse();
                self.read = (queue, read);
            } else if !self.find_places().await? {
                return Ok(None);
            }
        }
    }

    /// Rows that follow each other in a queue are read together.
    async fn find_places(&mut self) -> Result<bool> {
        let Some(stretch) = self.events.next().await? else { return Ok(false) };
        let Sieve::PlacementsOf(ids) = &*self.events.walk.sieve else { return Ok(false) };
        let placements = stretch.into_iter().flat_map(|(_, row)| row.placements);
        for placement in placements.filter(|placement| ids.overlaps(placement.ids.ranges())) {
            match self.places.iter_mut().rfind(|(queue, _)| *queue == placement.queue) {
                Some((_, offsets)) if offsets.end == placement.offsets.start => offsets.end = placement.offsets.end,
                _ => self.places.push_back((placement.queue, placement.offsets)),
            }
        }
        Ok(true)
    }
}
