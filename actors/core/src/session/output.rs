//! What a session emitted, handed out a bounded chunk at a time so that one huge record cannot fill memory.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use super::Port;
use crate::event::{Event, EventKind, IdRuns};
use crate::memory::batch_records;
use crate::monitor::Totals;
use crate::record::BATCH_BYTES;
use crate::{Content, Context, Map, Record, RecordId, Timestamp};

/// How far back to look for an event that a record can join. Reasons may all differ, so the search is bounded.
const EVENTS_SEARCHED: usize = 8;
/// A flood of failures is counted in full and reported by sample.
const FAILURES_REPORTED: usize = 3;

/// One part of a record that is being [split](super::Session::split).
pub struct Piece {
    pub content: Content,
    /// `None` keeps the parent's.
    pub attributes: Option<Map>,
    /// Sends this piece alone to `failure`.
    pub failure: Option<String>,
}

impl Piece {
    pub fn new(content: impl Into<Content>) -> Self {
        Self { content: content.into(), attributes: None, failure: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Anchored,
    Direct(usize),
    Unanchored,
}

/// Records that leave by the same way, in order.
pub struct Lane {
    pub port: Port,
    pub route: Route,
    pub records: Vec<Record>,
}

#[derive(Default)]
pub struct Chunk {
    pub lanes: Vec<Lane>,
    pub events: Vec<Event>,
    pub totals: Totals,
    failures: Vec<String>,
}

impl Chunk {
    pub(super) fn emit(&mut self, port: Port, route: Route, record: Record) {
        self.totals.records_out += 1;
        self.lane(port, route).push(record);
    }

    pub(super) fn fail(&mut self, processor: &str, now: Timestamp, mut record: Record, reason: String) {
        record.mark_failed(processor, &reason);
        self.note(processor, now, EventKind::Route, &format!("failure: {reason}"), record.id);
        self.lane(Port::FAILURE, Route::Anchored).push(record);
        self.totals.failed += 1;
        if self.failures.len() < FAILURES_REPORTED {
            self.failures.push(reason);
        }
    }

    pub(super) fn note(&mut self, processor: &str, now: Timestamp, kind: EventKind, detail: &str, id: RecordId) {
        let mut recent = self.events.iter_mut().rev().take(EVENTS_SEARCHED);
        match recent.find(|event| event.kind == kind && event.detail == detail) {
            Some(event) if event.ids.last() == Some(id) => {}
            Some(event) => event.ids.push(id),
            None => self.events.push(Event::new(kind, processor, now, detail).of([id])),
        }
    }

    pub(super) fn note_descent(
        &mut self,
        processor: &str,
        now: Timestamp,
        kind: EventKind,
        parents: impl Iterator<Item = RecordId>,
        child: RecordId,
    ) {
        let event = Event::new(kind, processor, now, "").from(parents);
        match self.events.last_mut() {
            Some(last) if kind == EventKind::Fork && last.kind == kind && last.parents == event.parents => {
                last.ids.push(child);
            }
            _ => self.events.push(event.of([child])),
        }
    }

    fn lane(&mut self, port: Port, route: Route) -> &mut Vec<Record> {
        let at = self.lanes.iter().position(|lane| lane.port == port && lane.route == route).unwrap_or_else(|| {
            self.lanes.push(Lane { port, route, records: Vec::new() });
            self.lanes.len() - 1
        });
        &mut self.lanes[at].records
    }

    fn absorb(&mut self, mut later: Self) {
        if self.lanes.is_empty() {
            self.lanes = later.lanes;
        } else {
            later.lanes.into_iter().for_each(|lane| self.lane(lane.port, lane.route).extend(lane.records));
        }
        self.events.append(&mut later.events);
        self.failures.extend(later.failures.into_iter().take(FAILURES_REPORTED - self.failures.len()));
        self.totals += later.totals;
    }
}

struct Stream {
    parent: Record,
    port: Port,
    pieces: Box<dyn Iterator<Item = Result<Piece>> + Send>,
    drawn: u64,
}

impl Stream {
    /// Draws pieces until the `room` in records and bytes is used. True if there may be more.
    fn draw(&mut self, processor: &str, now: Timestamp, chunk: &mut Chunk, room: &mut (usize, u64)) -> bool {
        let mut children = IdRuns::default();
        let more = loop {
            if room.0 == 0 || room.1 == 0 {
                break Ok(true);
            }
            let next = catch_unwind(AssertUnwindSafe(|| self.pieces.next()));
            let piece = match next.unwrap_or_else(|_| Some(Err(anyhow!("the processor panicked")))) {
                Some(Ok(piece)) => piece,
                Some(Err(error)) => break Err(error),
                None => break Ok(false),
            };
            let attributes = piece.attributes.unwrap_or_else(|| self.parent.attributes.clone());
            let child = Record { id: RecordId::fresh(), time: self.parent.time, attributes, content: piece.content };
            *room = (room.0 - 1, room.1.saturating_sub(child.size()));
            children.push(child.id);
            self.drawn += 1;
            match piece.failure {
                Some(reason) => chunk.fail(processor, now, child, reason),
                None => chunk.emit(self.port, Route::Anchored, child),
            }
        };
        if !children.is_empty() {
            let fork = Event::new(EventKind::Fork, processor, now, "").from([self.parent.id]);
            chunk.events.push(Event { ids: children, ..fork });
        }
        match &more {
            Ok(false) if self.drawn == 0 => {
                chunk.note(processor, now, EventKind::Drop, "it has no parts", self.parent.id);
                chunk.totals.dropped += 1;
            }
            Err(error) if self.drawn == 0 => chunk.fail(processor, now, self.parent.clone(), format!("{error:#}")),
            Err(error) => {
                chunk.fail(processor, now, self.parent.clone(), format!("after {} parts: {error:#}", self.drawn));
            }
            Ok(_) => {}
        }
        more.unwrap_or(false)
    }
}

/// Ready records, and streams each followed by the records that were emitted after it.
#[derive(Default)]
pub struct Output {
    first: Chunk,
    rest: VecDeque<(Stream, Chunk)>,
}

impl Output {
    pub(super) fn chunk(&mut self) -> &mut Chunk {
        self.rest.back_mut().map_or(&mut self.first, |(_, after)| after)
    }

    pub(super) fn push_stream(
        &mut self,
        parent: Record,
        port: Port,
        pieces: Box<dyn Iterator<Item = Result<Piece>> + Send>,
    ) {
        self.rest.push_back((Stream { parent, port, pieces, drawn: 0 }, Chunk::default()));
    }

    /// Adds what a later session emitted.
    pub fn append(&mut self, later: Self) {
        self.chunk().absorb(later.first);
        self.rest.extend(later.rest);
    }

    /// Takes about a batch, and counts it in the processor's monitor.
    pub fn next_chunk(&mut self, context: &Context) -> Chunk {
        let mut chunk = std::mem::take(&mut self.first);
        let mut room = (batch_records(), BATCH_BYTES as u64);
        let mut now = None;
        while let Some((stream, _)) = self.rest.front_mut() {
            if stream.draw(&context.name, *now.get_or_insert_with(|| context.clock.now()), &mut chunk, &mut room) {
                break;
            }
            chunk.absorb(self.rest.pop_front().expect("it was just drawn from").1);
        }
        context.monitor.add(chunk.totals);
        chunk.failures.drain(..).for_each(|reason| context.monitor.report(reason));
        chunk
    }

    /// The records that are ready. The parts of a split are not made yet.
    pub fn ready(&self) -> impl Iterator<Item = &Record> {
        self.first.lanes.iter().flat_map(|lane| &lane.records)
    }

    /// True if no record leaves.
    pub fn is_empty(&self) -> bool {
        self.first.lanes.is_empty() && self.rest.is_empty()
    }

    /// Whether a split is still under way after [`Self::next_chunk`].
    pub fn has_more(&self) -> bool {
        !self.rest.is_empty()
    }

    /// Fails the record that is being split.
    pub fn abandon_split(&mut self, reason: String) {
        if let Some((stream, _)) = self.rest.front_mut() {
            stream.pieces = Box::new(std::iter::once(Err(anyhow!(reason))));
        }
    }
}
