//! One processor's transaction over one batch.
//!
//! - Nothing done through a session takes effect before [`Session::commit`], and then all of it does.
//! - Each record that was got or made needs exactly one outcome: emit, ack, remove, fail or split.
//! - A rollback puts the input back as it was, and leaves no output, state, counter or provenance.

mod output;
mod state;
#[cfg(test)]
mod tests;
mod timeline;

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::mem::take;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;

pub use self::output::{Chunk, Lane, Output, Piece, Route};
pub use self::state::{MAX_STATE_BYTES, State, StateChange};
pub use self::timeline::Moment;
use self::timeline::Timeline;
use crate::clock::{CLOCK_UNSET, is_synced};
use crate::event::{EventKind, IdRuns};
use crate::{Content, Context, Map, Record, RecordId, Text, Timestamp, Value};

/// One of a processor's outputs: `failure`, or one of those that its settings describe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port(pub usize);

impl Port {
    pub const FAILURE: Self = Self(0);
    pub const SUCCESS: Self = Self::own(0);

    /// The port at this index of [`crate::settings::Description::ports`].
    pub const fn own(index: usize) -> Self {
        Self(index + 1)
    }
}

pub type AfterCommit = Box<dyn FnOnce()>;

/// All that a committed session hands to its shell.
#[derive(Default)]
pub struct Effects {
    pub output: Output,
    pub state: Vec<StateChange>,
    /// To run once the batch is durable.
    pub after_commit: Vec<AfterCommit>,
    /// A sender waits for that.
    pub is_awaited: bool,
    /// It sends nothing more meanwhile.
    pub is_urgent: bool,
    /// How many records were received or created, and their size.
    pub made: (u64, u64),
}

pub struct Session {
    context: Context,
    /// The names of its ports, by [`Port`].
    ports: Vec<Text>,
    state: State,
    /// Only for a processor that asks for it.
    timeline: Option<Timeline>,
    input: Vec<Record>,
    work: Work,
    keeps_provenance: bool,
}

/// What a rollback throws away.
#[derive(Default)]
struct Work {
    got: usize,
    now: Option<Timestamp>,
    moment: Option<Moment>,
    /// How many records lack an outcome, and the sum of their counters, so that one settled twice hides no other.
    open: (i64, u64),
    made: (u64, u64),
    output: Output,
    counters: Vec<(&'static str, u64)>,
    after_commit: Vec<AfterCommit>,
    is_awaited: bool,
    is_urgent: bool,
}

/// The processor's side.
impl Session {
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The time of this batch: read when first asked for, so a source should ask after it has waited.
    pub fn now(&mut self) -> Timestamp {
        *self.work.now.get_or_insert_with(|| self.context.clock.now())
    }

    /// The time of this batch on the processor's own timeline, which is the one for [timers](crate::Transform::due).
    pub fn moment(&mut self) -> Moment {
        if let Some(moment) = self.work.moment {
            return moment;
        }
        let clock = self.context.clock.clone();
        let moment = self.timeline().look(&clock);
        *self.work.moment.insert(moment)
    }

    /// When a record was received, so that a backlog is judged as it happened. It never goes back.
    pub fn moment_of(&mut self, record: &Record) -> Moment {
        let now = self.moment();
        self.timeline().place(record.time, now)
    }

    /// When the agent started. Nothing could be received before that.
    pub fn started(&mut self) -> Moment {
        let started = self.context.clock.started();
        self.timeline().at(started)
    }

    /// Takes the next input record.
    pub fn get(&mut self) -> Option<Record> {
        let record = self.input.get(self.work.got)?.clone();
        self.work.got += 1;
        self.work.output.chunk().totals.records_in += 1;
        Some(self.hold(record))
    }

    /// Makes a record of something that came from outside. `origin` names the file or broker, with no secret.
    pub fn receive(&mut self, origin: &str, content: impl Into<Content>, attributes: Map) -> Record {
        self.make(EventKind::Receive, origin, content.into(), attributes)
    }

    /// Like [`Self::receive`], for a record from another agent. It keeps its id and time, so its lineage continues.
    pub fn take_over(&mut self, origin: &str, record: Record) -> Record {
        self.admit(EventKind::Receive, origin, record)
    }

    /// Makes a record from nothing.
    pub fn create(&mut self, content: impl Into<Content>, attributes: Map) -> Record {
        self.make(EventKind::Create, "", content.into(), attributes)
    }

    /// Makes a record anchored to `parents`, with the time and attributes of the first.
    pub fn create_from(&mut self, parents: &[&Record], content: impl Into<Content>) -> Record {
        let kind = if parents.len() == 1 { EventKind::Fork } else { EventKind::Join };
        self.derive(kind, parents, content.into())
    }

    /// Makes a record from earlier ones that were acknowledged into the state.
    pub fn create_after(&mut self, parents: &IdRuns, content: impl Into<Content>, attributes: Map) -> Record {
        let child = Record { id: RecordId::fresh(), time: self.now(), attributes, content: content.into() };
        let kind = match parents.0[..] {
            [] => EventKind::Create,
            [(_, 1)] => EventKind::Fork,
            _ => EventKind::Join,
        };
        self.work.output.chunk().note_descent(&self.context.name, child.time, kind, parents.iter(), child.id);
        self.hold(child)
    }

    /// Makes a copy with an id of its own. The content is shared, not copied.
    pub fn clone_record(&mut self, record: &Record) -> Record {
        self.derive(EventKind::Clone, &[record], record.content.clone())
    }

    /// Counts content that a source wrote into a record after making it, towards the batch's size.
    pub fn add_made(&mut self, bytes: u64) {
        self.work.made.1 += bytes;
    }

    /// Whether a source has made enough for one batch.
    pub fn is_full(&self) -> bool {
        let (records, bytes) = self.work.made;
        self.context.batch.is_reached(records, self.context.growth.of(bytes))
    }

    /// Whether a transform that makes records from its state has made enough for one batch.
    pub fn has_emitted_a_batch(&mut self) -> bool {
        self.work.output.chunk().totals.records_out >= self.context.batch.records
    }

    pub fn read(&self, record: &Record) -> io::Result<Box<dyn BufRead + Send>> {
        record.content.reader()
    }

    /// Replaces the content.
    pub fn write(&mut self, record: &mut Record, content: impl Into<Content>) {
        self.modify(record).content = content.into();
    }

    pub fn append(&mut self, record: &mut Record, more: &[u8]) -> io::Result<()> {
        let size = record.content.size() + more.len() as u64;
        let content = self.context.importer.import(record.content.reader()?.chain(more), size)?;
        self.write(record, content);
        Ok(())
    }

    /// Replaces the content with what `reader` gives, as a file if it is large. It blocks: for a long copy,
    /// take the context's importer to another thread.
    pub fn import(&mut self, record: &mut Record, origin: &str, reader: impl Read, expected: u64) -> io::Result<()> {
        record.content = self.context.importer.import(reader, expected)?;
        self.note(EventKind::Fetch, origin, record.id);
        Ok(())
    }

    pub fn set_attribute(&mut self, record: &mut Record, name: &str, value: impl Into<Value>) {
        self.modify(record).attributes.insert(name, value);
    }

    /// Notes in the provenance that the record changes, and gives it back to be changed in place.
    pub fn modify<'r>(&mut self, record: &'r mut Record) -> &'r mut Record {
        self.note(EventKind::Modify, "", record.id);
        record
    }

    /// Sends a record on. The input is acknowledged only when this record is stored too.
    pub fn emit(&mut self, record: Record, port: Port) {
        self.send(record, port, Route::Anchored);
    }

    /// Like [`Self::emit`], to one instance of each receiver that has several.
    pub fn emit_direct(&mut self, record: Record, port: Port, instance: usize) {
        self.send(record, port, Route::Direct(instance));
    }

    /// Sends a record on as best effort: nothing waits for it, and it is shed and counted if its path is full.
    pub fn emit_unanchored(&mut self, record: Record, port: Port) {
        self.send(record, port, Route::Unanchored);
    }

    /// Ends an input that lives on in its children or in the state.
    pub fn ack(&mut self, record: Record) {
        self.settle(record.id);
    }

    /// Drops a record because of a rule that the user wrote.
    pub fn remove(&mut self, record: Record, rule: &str) {
        self.finish(record.id, EventKind::Drop, rule);
    }

    /// Sends a record to `failure` with its reason. An input goes as it arrived, so that it can be retried.
    pub fn fail(&mut self, record: Record, reason: impl Display) {
        self.settle(record.id);
        let got = &self.input[..self.work.got];
        let record = got.iter().rfind(|input| input.id == record.id).cloned().unwrap_or(record);
        let now = self.now();
        self.work.output.chunk().fail(&self.context.name, now, record, format!("{reason:#}"));
    }

    /// Replaces a record with its pieces, which are drawn later, a batch at a time, as credit allows.
    /// If drawing one fails, the whole record goes to `failure` as well.
    pub fn split(&mut self, parent: Record, port: Port, pieces: impl Iterator<Item = Result<Piece>> + Send + 'static) {
        self.settle(parent.id);
        self.work.output.push_stream(parent, port, Box::new(pieces));
    }

    /// Reports an error that fails no record.
    pub fn report(&self, error: impl Display) {
        self.context.monitor.report(error);
    }

    pub fn count(&mut self, name: &'static str, more: u64) {
        match self.work.counters.iter_mut().find(|(known, _)| *known == name) {
            Some((_, sum)) => *sum += more,
            None => self.work.counters.push((name, more)),
        }
    }

    /// The stored state, with this session's changes.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Only changed keys are written, so keep large state in pages, a key each.
    pub fn set_state(&mut self, key: &str, value: impl Into<Bytes>) {
        self.state.change(key, Some(value.into()));
    }

    pub fn remove_state(&mut self, key: &str) {
        self.state.change(key, None);
    }

    /// Runs a source's `action` once this batch and all before it are safe: the moment to acknowledge a sender.
    pub fn after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.work.is_urgent = true;
        self.acknowledge_after_commit(action);
    }

    /// Like [`Self::after_commit`], for one sender that goes on sending meanwhile. While it does, the commit may gather.
    pub fn acknowledge_after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.work.is_awaited = true;
        self.tidy_after_commit(action);
    }

    /// Like [`Self::after_commit`], where nobody waits for the action, so that the commit may gather with later ones.
    pub fn tidy_after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.work.after_commit.push(Box::new(action));
    }
}

/// The shell's side.
impl Session {
    pub fn new(context: Context, own_ports: &[Text], state: State) -> Self {
        let ports = std::iter::once("failure".into()).chain(own_ports.iter().cloned()).collect();
        Self { context, ports, state, timeline: None, input: Vec::new(), work: Work::default(), keeps_provenance: true }
    }

    /// Spares the work of noting events that the store would not keep.
    pub fn keeping_provenance(self, keeps_provenance: bool) -> Self {
        Self { keeps_provenance, ..self }
    }

    pub fn begin(&mut self, input: Vec<Record>) {
        self.input = input;
    }

    /// Ends a record with an event of the shell's choosing, such as a send or an expiry.
    pub fn finish(&mut self, id: RecordId, kind: EventKind, detail: &str) {
        self.settle(id);
        self.note(kind, detail, id);
        let totals = &mut self.work.output.chunk().totals;
        *(if kind == EventKind::Send { &mut totals.records_out } else { &mut totals.dropped }) += 1;
    }

    pub fn note(&mut self, kind: EventKind, detail: &str, id: RecordId) {
        if self.keeps_provenance {
            let now = self.now();
            self.work.output.chunk().note(&self.context.name, now, kind, detail, id);
        }
    }

    /// After an error nothing has changed, and the shell rolls back.
    pub fn commit(&mut self) -> Result<Effects> {
        if self.work.got < self.input.len() || self.work.open != (0, 0) {
            bail!("the processor did not give each record exactly one outcome");
        }
        if let Some(timeline) = self.timeline.as_ref().filter(|_| self.state.has_changed()) {
            self.state.change(timeline::KEY, Some(timeline.store(&self.context.clock).into()));
        }
        let state = self.state.commit()?;
        let work = take(&mut self.work);
        self.input.clear();
        work.counters.iter().for_each(|(name, more)| self.context.monitor.count(name, *more));
        Ok(Effects {
            output: work.output,
            state,
            after_commit: work.after_commit,
            is_awaited: work.is_awaited,
            is_urgent: work.is_urgent,
            made: work.made,
        })
    }

    /// Forgets all that was done, and gives the input back.
    pub fn rollback(&mut self) -> Vec<Record> {
        self.work = Work::default();
        self.state.rollback();
        self.timeline = None;
        take(&mut self.input)
    }

    /// Has the clocks read anew, where a processor looked at them and then had nothing to do.
    pub fn forget_time(&mut self) {
        (self.work.now, self.work.moment) = (None, None);
    }

    /// How long it is until a moment of the processor's timeline.
    pub fn until(&mut self, moment: Moment) -> Duration {
        let steady = self.context.clock.steady();
        moment.since(self.timeline().at(steady))
    }

    fn timeline(&mut self) -> &mut Timeline {
        let stored = || self.state.get(timeline::KEY).map(|bytes| &bytes[..]);
        self.timeline.get_or_insert_with(|| Timeline::resume(stored(), &self.context.clock))
    }

    fn make(&mut self, kind: EventKind, origin: &str, content: Content, mut attributes: Map) -> Record {
        if !is_synced(self.now()) {
            attributes.insert(CLOCK_UNSET, true);
        }
        let record = Record { id: RecordId::fresh(), time: self.now(), attributes, content };
        self.admit(kind, origin, record)
    }

    fn admit(&mut self, kind: EventKind, origin: &str, record: Record) -> Record {
        self.work.made = (self.work.made.0 + 1, self.work.made.1 + record.size());
        self.work.output.chunk().totals.records_in += 1;
        self.note(kind, origin, record.id);
        self.hold(record)
    }

    fn derive(&mut self, kind: EventKind, parents: &[&Record], content: Content) -> Record {
        let Some(first) = parents.first() else { return self.create(content, Map::default()) };
        let child = Record { id: RecordId::fresh(), time: first.time, attributes: first.attributes.clone(), content };
        let (now, parents) = (self.now(), parents.iter().map(|parent| parent.id));
        self.work.output.chunk().note_descent(&self.context.name, now, kind, parents, child.id);
        self.hold(child)
    }

    fn send(&mut self, record: Record, port: Port, route: Route) {
        if port == Port::FAILURE {
            return self.fail(record, "the processor sent it to `failure`");
        }
        self.settle(record.id);
        if self.keeps_provenance && self.ports[port.0] != "success" {
            let now = self.now();
            self.work.output.chunk().note(&self.context.name, now, EventKind::Route, &self.ports[port.0], record.id);
        }
        self.work.output.chunk().emit(port, route, record);
    }

    fn hold(&mut self, record: Record) -> Record {
        self.work.open = (self.work.open.0 + 1, self.work.open.1.wrapping_add(record.id.counter));
        record
    }

    fn settle(&mut self, id: RecordId) {
        self.work.open = (self.work.open.0 - 1, self.work.open.1.wrapping_sub(id.counter));
    }
}
