//! Runs a rule for each key, with its timer, and stores what the rule remembers.
//!
//! - Each key is one entry of the state, written when it has changed.
//! - What fell due before a record was received is done before that record is taken.
//! - The number of keys is capped. Those that can be spared make room, longest unseen first.
//! - When the settings change shape, what the old ones gathered is flushed as they would have done it.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weirgate_core::event::EventKind;
use weirgate_core::record::BATCH_RECORDS;
use weirgate_core::stored::Stored;
use weirgate_core::{Map, Moment, Record, Session, Settings, Timestamp, Transform};

use super::key::Grouping;

const VERSION: u8 = 1;
const SHAPE: &str = "shape";
/// The id of the key that waits for the first record of all.
const NOBODY: u128 = u128::MAX;

/// Whether a key's memory is worth keeping.
#[derive(Clone, Copy, PartialEq)]
pub enum Worth {
    Nothing,
    /// It may be flushed and forgotten to make room.
    Spare,
    Needed,
}

/// What a transform does for one key. Its settings are the rule.
pub trait Rule: Settings {
    type Memory: Default + Serialize + DeserializeOwned;
    /// The settings without which a memory cannot be understood.
    type Shape: Serialize + DeserializeOwned;

    /// The most records in one session.
    const BATCH: usize = usize::MAX;

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32);
    fn shape(&self) -> Self::Shape;

    /// Gives the record its outcome. A record that fails must leave the memory as it was.
    fn take(&self, memory: &mut Self::Memory, record: Record, turn: &mut Turn<Self::Shape>);

    /// `started` is when the agent began to listen.
    fn due(&self, memory: &Self::Memory, started: Moment) -> Option<Moment>;

    /// Afterwards nothing may be due at or before `turn.at`.
    fn wake(&self, memory: &mut Self::Memory, turn: &mut Turn<Self::Shape>);

    /// Emits what is held, since no more will come.
    fn flush(_memory: &mut Self::Memory, _turn: &mut Turn<Self::Shape>) {}

    fn worth(&self, memory: &Self::Memory) -> Worth;

    /// Stores what is too large to be written again with each change, under names that are no hexadecimal number.
    fn store_pages(_memory: &mut Self::Memory, _id: u128, _session: &mut Session) {}

    /// Whether its timer runs before any record has come.
    fn waits_from_the_start(&self) -> bool {
        false
    }
}

/// One call of a rule.
pub struct Turn<'a, S> {
    pub session: &'a mut Session,
    pub shape: &'a S,
    pub id: u128,
    /// The key as fields.
    pub labels: &'a Map,
    /// When the record was received or the timer fired, on the timeline and on the wall clock.
    pub at: Moment,
    pub time: Timestamp,
    pub started: Moment,
}

impl<S> Turn<'_, S> {
    /// Ends a record that lives on in the memory.
    pub fn absorb(&mut self, record: Record, how: &str) {
        self.session.note(EventKind::Route, how, record.id);
        self.session.ack(record);
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    bytes.push(VERSION);
    weirgate_core::stored::write(bytes, value)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
}

#[derive(Default)]
struct Entry<M> {
    labels: Stored<Map>,
    memory: M,
    /// Its place among the timers, which may be earlier than it is due.
    timer: Option<Moment>,
    seen: u64,
    is_changed: bool,
}

pub struct Keyed<R: Rule> {
    rule: Arc<R>,
    shape: R::Shape,
    /// The grouping and the shape, as they are stored.
    stored_shape: bytes::Bytes,
    /// The shape that the entries were made under, if that is another.
    old_shape: Option<R::Shape>,
    entries: HashMap<u128, Entry<R::Memory>>,
    timers: BTreeSet<(Moment, u128)>,
    changed: Vec<u128>,
    visits: u64,
    /// Known from the first session on.
    started: Option<Moment>,
    /// No key could be spared when this session last looked.
    is_full: bool,
}

impl<R: Rule> Transform for Keyed<R> {
    type Settings = R;

    const STATEFUL: bool = true;

    fn open(rule: Arc<R>, session: &Session) -> Result<Self> {
        let shape = rule.shape();
        let stored_shape = encode(&(rule.grouping().0.source(), &shape)).into();
        let other = session.state().get(SHAPE).filter(|stored| **stored != stored_shape);
        let old_shape = other.and_then(|stored| decode::<(String, R::Shape)>(stored)).map(|(_, shape)| shape);
        let mut entries = HashMap::new();
        for (name, bytes) in session.state().iter() {
            let Ok(id) = u128::from_str_radix(name, 16) else { continue };
            match decode(bytes).filter(|_| other.is_some() == old_shape.is_some()) {
                Some((labels, memory)) => _ = entries.insert(id, Entry { labels, memory, ..Entry::default() }),
                None => session.report("what was stored for a key cannot be read, so it starts afresh"),
            }
        }
        let (timers, changed) = Default::default();
        Ok(Self {
            rule,
            shape,
            stored_shape,
            old_shape,
            entries,
            timers,
            changed,
            visits: 0,
            started: None,
            is_full: false,
        })
    }

    async fn admit(&mut self, waiting: &[Record], _: &mut Session) -> Result<usize> {
        Ok(waiting.len().min(R::BATCH))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session);
        while let Some(record) = session.get() {
            let when = (session.moment_of(&record), record.time);
            self.fire(when, usize::MAX, session);
            match self.make_room_for(&record, session) {
                Ok(id) => self.visit(id, when, session, |rule, memory, turn| rule.take(memory, record, turn)),
                Err(reason) => session.fail(record, reason),
            }
        }
        self.store(session)
    }

    fn due(&self) -> Option<Moment> {
        self.started.map_or(Some(Moment::LONG_AGO), |_| self.timers.first().map(|(moment, _)| *moment))
    }

    fn wake(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session);
        self.fire((session.moment(), session.now()), BATCH_RECORDS, session);
        self.store(session)
    }

    fn flush(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session);
        for id in self.longest_unseen_first() {
            self.visit(id, (session.moment(), session.now()), session, |_, memory, turn| R::flush(memory, turn));
        }
        self.store(session)
    }
}

impl<R: Rule> Keyed<R> {
    fn begin(&mut self, session: &mut Session) {
        self.is_full = false;
        if self.started.is_some() {
            return;
        }
        self.started = Some(session.started());
        if let Some(old_shape) = self.old_shape.take() {
            let shape = std::mem::replace(&mut self.shape, old_shape);
            self.longest_unseen_first().into_iter().for_each(|id| self.forget(id, session));
            self.shape = shape;
        }
        if self.entries.is_empty() && self.rule.waits_from_the_start() {
            self.entries.insert(NOBODY, Entry::default());
        }
        self.longest_unseen_first().into_iter().for_each(|id| self.set_timer(id));
    }

    fn longest_unseen_first(&self) -> Vec<u128> {
        // Before any has been seen, the order is still the same in every run.
        let mut ids: Vec<_> = self.entries.iter().map(|(id, entry)| (entry.seen, *id)).collect();
        ids.sort_unstable();
        ids.into_iter().map(|(_, id)| id).collect()
    }

    /// The id of the record's key, which has an entry afterwards.
    fn make_room_for(&mut self, record: &Record, session: &mut Session) -> Result<u128, String> {
        let id = self.rule.grouping().0.id(record)?;
        if self.entries.contains_key(&id) {
            return Ok(id);
        }
        let (labels, most) = (Stored(self.rule.grouping().0.labels(record)?), self.rule.grouping().1.get() as usize);
        let memory = self.remove(NOBODY).map(|entry| entry.memory).unwrap_or_default();
        if self.entries.len() >= most && !self.is_full {
            let mut spare = self.longest_unseen_first();
            spare.retain(|id| self.rule.worth(&self.entries[id].memory) != Worth::Needed);
            // An eighth more than needed, so that not every new key costs a search.
            spare.truncate(self.entries.len() - most + most.div_ceil(8));
            session.count("forgotten_early", spare.len() as u64);
            spare.into_iter().for_each(|id| self.forget(id, session));
            self.is_full = self.entries.len() >= most;
        }
        if self.entries.len() >= most {
            return Err(format!("there are already {most} keys in use; raise `max_keys`"));
        }
        self.entries.insert(id, Entry { labels, memory, ..Entry::default() });
        Ok(id)
    }

    fn visit(
        &mut self,
        id: u128,
        (at, time): (Moment, Timestamp),
        session: &mut Session,
        work: impl FnOnce(&R, &mut R::Memory, &mut Turn<R::Shape>),
    ) {
        let (entry, started) =
            (self.entries.get_mut(&id).expect("only entries are visited"), self.started.unwrap_or(at));
        let mut turn = Turn { session, shape: &self.shape, id, labels: &entry.labels.0, at, time, started };
        work(&self.rule, &mut entry.memory, &mut turn);
        self.visits += 1;
        entry.seen = self.visits;
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.changed.push(id);
        }
        // A timer that is only put off stays where it is until it comes up.
        if self.rule.due(&entry.memory, started).is_some_and(|due| entry.timer.is_none_or(|timer| due < timer)) {
            self.set_timer(id);
        }
    }

    fn set_timer(&mut self, id: u128) {
        let entry = self.entries.get_mut(&id).expect("only entries have timers");
        let due = self.rule.due(&entry.memory, self.started.unwrap_or_default());
        std::mem::replace(&mut entry.timer, due).inspect(|before| _ = self.timers.remove(&(*before, id)));
        self.timers.extend(due.map(|due| (due, id)));
    }

    /// The first timer, if it is not after `until`, once those that were put off have been moved.
    fn first_due(&mut self, until: Moment) -> Option<u128> {
        loop {
            let (timer, id) = *self.timers.first().filter(|(timer, _)| *timer <= until)?;
            self.set_timer(id);
            if self.entries[&id].timer == Some(timer) {
                return Some(id);
            }
        }
    }

    fn fire(&mut self, when: (Moment, Timestamp), most: usize, session: &mut Session) {
        for _ in 0..most {
            let Some(id) = self.first_due(when.0) else { return };
            self.visit(id, when, session, R::wake);
        }
    }

    fn forget(&mut self, id: u128, session: &mut Session) {
        self.visit(id, (session.moment(), session.now()), session, |_, memory, turn| R::flush(memory, turn));
        self.remove(id);
    }

    fn remove(&mut self, id: u128) -> Option<Entry<R::Memory>> {
        let entry = self.entries.remove(&id)?;
        entry.timer.inspect(|timer| _ = self.timers.remove(&(*timer, id)));
        self.changed.push(id);
        Some(entry)
    }

    fn store(&mut self, session: &mut Session) -> Result<()> {
        let mut has_stored = false;
        for id in std::mem::take(&mut self.changed) {
            let name = format!("{id:x}");
            match self.entries.get_mut(&id).filter(|entry| self.rule.worth(&entry.memory) != Worth::Nothing) {
                Some(entry) => {
                    entry.is_changed = false;
                    R::store_pages(&mut entry.memory, id, session);
                    session.set_state(&name, bytes::Bytes::copy_from_slice(&encode(&(&entry.labels, &entry.memory))));
                    has_stored = true;
                }
                None => {
                    self.remove(id);
                    session.remove_state(&name);
                }
            }
        }
        self.changed.clear();
        if has_stored {
            session.set_state(SHAPE, self.stored_shape.clone());
        }
        // So that the agent is woken only for what is really due.
        self.first_due(Moment(i64::MAX));
        Ok(())
    }
}
