use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::event::IdRuns;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::stored::Stored;
use weirgate_core::{Expression, Map, Moment, Period, Port, Record, Settings, Text, Value};

use super::check_period;
use super::held::{Body, Common, HeldId};
use super::key::{Grouping, Key, TOPIC, max_keys};
use super::rule::{Rule, Turn, Worth};

const MAX_NAMES: usize = 1000;

/// Keeps the last value of each topic, and emits them all in one record, a field each.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LatestSettings {
    /// The field that a record's value goes into. By default `attr.topic`.
    name: Option<Expression>,
    /// The value, such as `this | float` for a plain number. By default the whole content.
    value: Option<Expression>,
    /// Emits nothing until each of these names has had a value.
    #[serde(default)]
    wait_for: Vec<String>,
    /// A value that has not been renewed for this long becomes null.
    stale_after: Option<Period>,
    /// Emits on a timer, as long as one value is not stale. By default, with each record.
    every: Option<Period>,
    /// Each value has a record of its own, which starts with the key's fields. By default there is one for all.
    key: Option<Key>,
    /// The most keys to remember. Beyond it the longest unseen are forgotten.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

impl Settings for LatestSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "every", self.every);
        check_period(objections, "stale_after", self.stale_after);
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Parsed, holds_records: true, ..Description::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct Slot {
    name: Text,
    value: Stored<Value>,
    from: HeldId,
    stale_at: Option<Moment>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Board {
    slots: Vec<Slot>,
    attributes: Common,
    next_tick: Option<Moment>,
    /// It is complete, and has a value that has not been emitted.
    has_news: bool,
}

impl Slot {
    fn is_fresh(&self, at: Moment) -> bool {
        self.stale_at.is_none_or(|stale_at| at < stale_at)
    }
}

impl Board {
    fn emit(&mut self, turn: &mut Turn<()>) {
        let (mut fields, mut parents) = (turn.labels.entries().to_vec(), IdRuns::default());
        for slot in &self.slots {
            let is_fresh = slot.is_fresh(turn.at);
            fields.push((slot.name.clone(), if is_fresh { slot.value.0.clone() } else { Value::Null }));
            parents.extend(is_fresh.then_some(slot.from.id()));
        }
        let mut attributes = self.attributes.attributes();
        // It would be there only until a second topic has spoken.
        if turn.labels.get(TOPIC).is_none() {
            attributes.remove(TOPIC);
        }
        let record = turn.session.create_after(&parents, Value::Map(Map::from_entries(fields)), attributes);
        turn.session.emit(Record { time: turn.time, ..record }, Port::SUCCESS);
        self.has_news = false;
    }
}

impl LatestSettings {
    fn read(&self, record: &Record, at: Moment) -> Result<Slot, String> {
        let text = |name: &Value| name.as_str().map_or_else(|| name.to_string().into(), Text::new);
        let name = match &self.name {
            Some(name) => text(&*name.eval(record)?),
            None => text(record.attributes.get(TOPIC).ok_or("the record has no topic; set `name`")?),
        };
        let value = match &self.value {
            Some(value) => value.eval(record)?.into_owned(),
            None => Body::of(&record.content)?.value(),
        };
        Ok(Slot {
            name,
            value: Stored(value),
            from: HeldId::of(record),
            stale_at: self.stale_after.map(|it| at + it.0),
        })
    }

    fn is_complete(&self, board: &Board) -> bool {
        self.wait_for.iter().all(|name| board.slots.iter().any(|slot| slot.name == name))
    }
}

impl Rule for LatestSettings {
    type Memory = Board;
    type Shape = ();

    const TYPE: &str = "latest";

    /// Each record may bring out one with a thousand fields.
    const BATCH: usize = 512;

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::Together), self.max_keys)
    }

    fn shape(&self) {}

    fn take(&self, board: &mut Board, record: Record, turn: &mut Turn<()>) {
        let slot = match self.read(&record, turn.at) {
            Ok(slot) => slot,
            Err(reason) => return turn.session.fail(record, reason),
        };
        if board.slots.len() == MAX_NAMES {
            board.slots.retain(|slot| slot.is_fresh(turn.at));
        }
        match board.slots.iter().position(|known| known.name == slot.name) {
            Some(at) => board.slots[at] = slot,
            None if board.slots.len() < MAX_NAMES => board.slots.push(slot),
            None => return turn.session.fail(record, format!("there are already {MAX_NAMES} names; add a `key`")),
        }
        board.attributes.add(&record.attributes);
        turn.absorb(record, "kept as the latest");
        board.has_news = self.is_complete(board);
        match self.every {
            _ if !board.has_news => {}
            Some(every) => board.next_tick = Some(board.next_tick.unwrap_or(Moment(i64::MAX)).min(turn.at + every.0)),
            None => board.emit(turn),
        }
    }

    fn due(&self, board: &Board, _: Moment) -> Option<Moment> {
        self.every.and(board.next_tick)
    }

    /// Ticks that were missed are not made up.
    fn wake(&self, board: &mut Board, turn: &mut Turn<()>) {
        let (Some(tick), Some(Period(every))) = (board.next_tick.take(), self.every) else { return };
        if board.slots.iter().any(|slot| slot.is_fresh(turn.at)) {
            board.emit(turn);
            board.next_tick = Some(if tick + every > turn.at { tick } else { turn.at } + every);
        }
    }

    fn flush(board: &mut Board, turn: &mut Turn<()>) {
        if board.has_news {
            board.emit(turn);
        }
    }

    fn held(board: &Board) -> Vec<i64> {
        Vec::from_iter(board.next_tick.filter(|_| board.has_news).map(|tick| tick.0))
    }

    fn worth(&self, board: &Board) -> Worth {
        if board.slots.is_empty() { Worth::Nothing } else { Worth::Spare }
    }
}
