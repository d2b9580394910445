//! Runs a rule for each key, with its timer, and stores what the rule remembers.
//!
//! - Each key is one entry of the state, written when it has changed. In a large state, it is decoded only while in use.
//! - What fell due before a record was received is done before that record is taken.
//! - The number of keys is capped. Those that can be spared make room, longest unseen first.
//! - When the settings change shape, what the old ones gathered is flushed as they would have done it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weirgate_core::memory::fitted;
use weirgate_core::session::MAX_STATE_BYTES;
use weirgate_core::stored::Stored;
use weirgate_core::{ByteSize, Holding, Map, Moment, Progress, Record, Session, Timestamp, Transform};

use super::inherited::{self, TYPE};
use super::rule::{Name, Rule, Turn, Worth, decode, encode};

pub const SHAPE: &str = "shape";
/// The id of the key that waits for the first record of all.
const NOBODY: u128 = u128::MAX;
/// Keys stay decoded between sessions while there are no more than these, of no more bytes than these.
const DECODED_KEYS: usize = 1024;
const DECODED_BYTES: usize = 2 << 20;

/// The rest is kept for the keys that it has, since past the limit each record costs a reopening.
fn state_for_new_keys() -> usize {
    const ON_A_SMALL_MACHINE: usize = 12 << 20;
    fitted(MAX_STATE_BYTES / 16 * 15).max(ON_A_SMALL_MACHINE)
}

#[derive(Default, Serialize, Deserialize)]
pub struct Contents<M> {
    id: [u8; 16],
    pub labels: Stored<Map>,
    pub memory: M,
}

#[derive(Default)]
struct Entry<M> {
    name: Name,
    /// With none, they are in the state.
    contents: Option<Box<Contents<M>>>,
    due: Option<Moment>,
    worth: Worth,
    /// Its place among the timers, which may be earlier than it is due.
    timer: Option<Moment>,
    seen: u64,
    is_changed: bool,
}

impl<M: Default + serde::de::DeserializeOwned> Entry<M> {
    fn contents(&mut self, session: &Session) -> &mut Contents<M> {
        let stored = || session.state().get(&self.name.text()).and_then(|bytes| decode(bytes));
        self.contents.get_or_insert_with(|| stored().expect("it was decoded when the transform was opened"))
    }
}

pub struct Keyed<R: Rule> {
    rule: Arc<R>,
    shape: R::Shape,
    /// The grouping and the shape, as they are stored.
    stored_shape: bytes::Bytes,
    /// The shape that the entries were made under, if that is another.
    old_shape: Option<R::Shape>,
    entries: HashMap<u128, Entry<R::Memory>>,
    next_name: Name,
    timers: BTreeSet<(Moment, u128)>,
    changed: Vec<u128>,
    /// What those took in the state before.
    changed_bytes: usize,
    /// The names of entries that are gone, and still in the state.
    removed: Vec<Name>,
    /// What a flush has still to visit, the next one last.
    unflushed: Vec<u128>,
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
        let stored_shape = encode(&(rule.grouping().0.source(), &shape));
        let is_own = !inherited::is_of_another_type::<R>(session.state());
        let other = session.state().get(SHAPE).filter(|stored| is_own && **stored != stored_shape);
        let old_shape = other.and_then(|stored| decode::<(String, R::Shape)>(stored)).map(|(_, shape)| shape);
        let (mut entries, mut removed, mut next_name) = (HashMap::new(), Vec::new(), Name::default());
        for (name, bytes) in
            session.state().iter().filter_map(|(name, bytes)| Some((Name::read(name).filter(|_| is_own)?, bytes)))
        {
            next_name = next_name.max(Name(name.0 + 1));
            match decode::<Contents<R::Memory>>(bytes).filter(|_| other.is_some() == old_shape.is_some()) {
                Some(it) => _ = entries.insert(u128::from_le_bytes(it.id), Entry { name, ..Entry::default() }),
                None => {
                    session.report("what was stored for a key cannot be read, so it starts afresh");
                    removed.push(name);
                }
            }
        }
        let (timers, changed, unflushed) = Default::default();
        Ok(Self {
            rule,
            shape,
            stored_shape,
            old_shape,
            entries,
            next_name,
            timers,
            changed,
            changed_bytes: 0,
            removed,
            unflushed,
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
        self.unflushed.clear();
        while let Some(record) = session.get() {
            let when = (session.moment_of(&record), record.time);
            while self.fire_first(when, session) {}
            match self.make_room_for(&record, session) {
                Ok(id) => self.visit(id, when, session, |rule, memory, turn| rule.take(memory, record, turn)),
                Err(reason) => session.fail(record, reason),
            }
        }
        self.store(session);
        Ok(())
    }

    fn due(&self) -> Option<Moment> {
        self.started.map_or(Some(Moment::LONG_AGO), |_| self.timers.first().map(|(moment, _)| *moment))
    }

    fn wake(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session);
        while !self.has_done_a_batch(session) && self.fire_first((session.moment(), session.now()), session) {}
        self.store(session);
        Ok(())
    }

    fn flush(&mut self, session: &mut Session) -> Result<Progress> {
        self.begin(session);
        if self.unflushed.is_empty() {
            self.unflushed = self.longest_unseen_first();
            self.unflushed.reverse();
        }
        while !self.has_done_a_batch(session)
            && let Some(id) = self.unflushed.pop()
        {
            // A timer may have ended it since the last call.
            if self.entries.contains_key(&id) {
                self.flush_key(id, session);
            }
        }
        self.store(session);
        Ok(if self.unflushed.is_empty() { Progress::End } else { Progress::More })
    }

    fn holdings(&mut self, session: &Session) -> Vec<Holding> {
        let of_key = |(id, entry): (&u128, &mut Entry<R::Memory>)| {
            let (id, is_stored) = (*id, entry.contents.is_none());
            let held = R::held(&entry.contents(session).memory);
            entry.contents.take_if(|_| is_stored);
            held.into_iter().map(move |number| (id, number))
        };
        self.entries.iter_mut().flat_map(of_key).collect()
    }
}

impl<R: Rule> Keyed<R> {
    fn begin(&mut self, session: &mut Session) {
        self.is_full = false;
        if self.started.is_some() {
            return;
        }
        let started = *self.started.insert(session.started());
        if inherited::is_of_another_type::<R>(session.state()) {
            inherited::pass_on(session);
        }
        if let Some(old_shape) = self.old_shape.take() {
            let shape = std::mem::replace(&mut self.shape, old_shape);
            self.longest_unseen_first().into_iter().for_each(|id| self.forget(id, session));
            self.shape = shape;
        }
        if self.entries.is_empty() && self.rule.waits_from_the_start() {
            self.add(NOBODY, Map::default(), R::Memory::default());
        }
        for id in self.longest_unseen_first() {
            let entry = self.entries.get_mut(&id).expect("it was just listed");
            let is_stored = entry.contents.is_none();
            let memory = &entry.contents(session).memory;
            (entry.due, entry.worth) = (self.rule.due(memory, started), self.rule.worth(memory));
            entry.contents.take_if(|_| is_stored);
            self.set_timer(id);
        }
    }

    fn has_done_a_batch(&self, session: &mut Session) -> bool {
        self.changed.len() as u64 >= session.context().batch.records
            || self.changed_bytes > DECODED_BYTES
            || session.has_emitted_a_batch()
    }

    fn longest_unseen_first(&self) -> Vec<u128> {
        // Before any has been seen, the order is that in which they first came.
        let mut ids: Vec<_> = self.entries.iter().map(|(id, entry)| (entry.seen, entry.name, *id)).collect();
        ids.sort_unstable();
        ids.into_iter().map(|(.., id)| id).collect()
    }

    /// The id of the record's key, which has an entry afterwards.
    fn make_room_for(&mut self, record: &Record, session: &mut Session) -> Result<u128, String> {
        let id = self.rule.grouping().0.id(record)?;
        if self.entries.contains_key(&id) {
            return Ok(id);
        }
        if session.state().size() > state_for_new_keys() {
            let room = ByteSize(state_for_new_keys() as u64);
            return Err(format!("the processor's state has over {room}, so it takes no further key"));
        }
        let (labels, most) = (self.rule.grouping().0.labels(record)?, self.rule.grouping().1.get() as usize);
        let memory = self.remove(NOBODY).map(|mut entry| std::mem::take(&mut entry.contents(session).memory));
        if self.entries.len() >= most && !self.is_full {
            let mut spare = self.longest_unseen_first();
            spare.retain(|id| self.entries[id].worth != Worth::Needed);
            // An eighth more than needed, so that not every new key costs a search.
            spare.truncate(self.entries.len() - most + most.div_ceil(8));
            session.count("forgotten_early", spare.len() as u64);
            spare.into_iter().for_each(|id| self.forget(id, session));
            self.is_full = self.entries.len() >= most;
        }
        if self.entries.len() >= most {
            return Err(format!("there are already {most} keys in use; raise `max_keys`"));
        }
        self.add(id, labels, memory.unwrap_or_default());
        Ok(id)
    }

    fn add(&mut self, id: u128, labels: Map, memory: R::Memory) {
        let contents = Some(Box::new(Contents { id: id.to_le_bytes(), labels: Stored(labels), memory }));
        self.entries.insert(id, Entry { name: self.next_name, contents, ..Entry::default() });
        self.next_name.0 += 1;
    }

    fn visit(
        &mut self,
        id: u128,
        (at, time): (Moment, Timestamp),
        session: &mut Session,
        work: impl FnOnce(&R, &mut R::Memory, &mut Turn<R::Shape>),
    ) {
        let entry = self.entries.get_mut(&id).expect("only entries are visited");
        let (name, started) = (entry.name, self.started.unwrap_or(at));
        let Contents { labels: Stored(labels), memory, .. } = entry.contents(session);
        work(&self.rule, memory, &mut Turn { session, shape: &self.shape, name, labels, at, time, started });
        (entry.due, entry.worth) = (self.rule.due(memory, started), self.rule.worth(memory));
        self.visits += 1;
        entry.seen = self.visits;
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.changed.push(id);
            self.changed_bytes += session.state().get(&name.text()).map_or(0, |stored| stored.len());
        }
        // A timer that is only put off stays where it is until it comes up.
        if entry.due.is_some_and(|due| entry.timer.is_none_or(|timer| due < timer)) {
            self.set_timer(id);
        }
    }

    fn set_timer(&mut self, id: u128) {
        let entry = self.entries.get_mut(&id).expect("only entries have timers");
        std::mem::replace(&mut entry.timer, entry.due).inspect(|before| _ = self.timers.remove(&(*before, id)));
        self.timers.extend(entry.due.map(|due| (due, id)));
    }

    /// The first timer, if it is not after `until`, once those that were put off have been moved.
    fn first_due(&mut self, until: Moment) -> Option<u128> {
        loop {
            let (timer, id) = *self.timers.first().filter(|(timer, _)| *timer <= until)?;
            if self.entries[&id].due == Some(timer) {
                return Some(id);
            }
            self.set_timer(id);
        }
    }

    /// False if nothing is due.
    fn fire_first(&mut self, when: (Moment, Timestamp), session: &mut Session) -> bool {
        self.first_due(when.0).map(|id| self.visit(id, when, session, R::wake)).is_some()
    }

    fn flush_key(&mut self, id: u128, session: &mut Session) {
        self.visit(id, (session.moment(), session.now()), session, |_, memory, turn| R::flush(memory, turn));
    }

    fn forget(&mut self, id: u128, session: &mut Session) {
        self.flush_key(id, session);
        self.remove(id);
    }

    fn remove(&mut self, id: u128) -> Option<Entry<R::Memory>> {
        let entry = self.entries.remove(&id)?;
        entry.timer.inspect(|timer| _ = self.timers.remove(&(*timer, id)));
        self.removed.push(entry.name);
        Some(entry)
    }

    fn store(&mut self, session: &mut Session) {
        let (mut has_stored, are_many) = (false, self.entries.len() > DECODED_KEYS);
        self.changed_bytes = 0;
        for id in std::mem::take(&mut self.changed) {
            match self.entries.get_mut(&id).filter(|entry| entry.is_changed) {
                Some(entry) if entry.worth == Worth::Nothing => _ = self.remove(id),
                Some(entry) => {
                    let (name, contents) = (entry.name, entry.contents(session));
                    R::store_pages(&mut contents.memory, name, session);
                    session.set_state(&name.text(), encode(contents));
                    entry.contents.take_if(|_| are_many || session.state().size() > DECODED_BYTES);
                    (entry.is_changed, has_stored) = (false, true);
                }
                None => {}
            }
        }
        self.removed.drain(..).for_each(|name| session.remove_state(&name.text()));
        if has_stored {
            session.set_state(SHAPE, self.stored_shape.clone());
            session.set_state(TYPE, bytes::Bytes::from_static(R::TYPE.as_bytes()));
        }
        // So that the agent is woken only for what is really due.
        self.first_due(Moment(i64::MAX));
    }
}
