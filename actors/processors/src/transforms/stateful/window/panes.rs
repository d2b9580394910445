//! One key's windows. Time is cut into numbered panes; a window is `span` panes in a row, and is known by its last.

use std::collections::VecDeque;

use jiff::tz::{Offset, TimeZone};
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::{Map, Port, Record, Text, Timestamp, Value};

use super::aggregate::{Function, Tally};
use crate::transforms::stateful::held::{Common, Parents};
use crate::transforms::stateful::rule::Turn;

const HOUR: i64 = 3_600_000_000;
/// A pane names only its first parents, so that it stays small however many it counts.
const PARENT_RUNS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Zone(pub TimeZone);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let zone = if name == "UTC" { Ok(TimeZone::UTC) } else { TimeZone::get(&name) };
        zone.map(Self)
            .map_err(|_| format!("`{name}` is no known time zone\nwrite a name like Europe/Berlin, and install tzdata"))
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.0.iana_name().unwrap_or("UTC").into()
    }
}

/// All that the panes of a key depend on. Times are in microseconds.
#[derive(Serialize, Deserialize)]
pub struct Grid {
    pub pane: i64,
    pub span: i64,
    pub zone: Zone,
    /// The sources of the time and of each field's value.
    pub sources: Vec<Text>,
    pub fields: Vec<(Text, Function)>,
}

impl Grid {
    fn offset_at(&self, time: i64) -> i64 {
        i64::from(self.zone.0.to_offset(from_micros(time)).seconds()) * 1_000_000
    }

    /// Panes longer than an hour follow the local clock, so that a day may have 23 or 25 hours. Shorter ones run on
    /// through a change of summer time.
    fn fixed_shift(&self) -> Option<i64> {
        (self.pane <= HOUR).then(|| self.offset_at(1_800_000_000_000_000) % HOUR)
    }

    pub fn pane_of(&self, time: i64) -> i64 {
        (time + self.fixed_shift().unwrap_or_else(|| self.offset_at(time))).div_euclid(self.pane)
    }

    pub fn start_of(&self, pane: i64) -> i64 {
        let local = pane * self.pane;
        let zoned =
            || self.zone.0.to_timestamp(Offset::UTC.to_datetime(from_micros(local))).map(Timestamp::as_microsecond);
        self.fixed_shift().map_or_else(|| zoned().unwrap_or(local), |shift| local - shift)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Pane {
    number: i64,
    tallies: Vec<Tally>,
    attributes: Common,
    parents: Parents,
}

#[derive(Serialize, Deserialize)]
pub struct Panes {
    /// In order, and none is empty.
    open: VecDeque<Pane>,
    /// The windows that end before this pane are closed.
    pub next: i64,
}

impl Default for Panes {
    fn default() -> Self {
        Self { open: VecDeque::new(), next: i64::MIN }
    }
}

impl Panes {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn numbers(&self) -> Vec<i64> {
        self.open.iter().map(|pane| pane.number).collect()
    }

    /// The last pane of the first window that is open.
    pub fn first_open(&self) -> Option<i64> {
        self.open.front().map(|pane| pane.number.max(self.next))
    }

    pub fn add(&mut self, number: i64, tallies: Vec<Tally>, record: &Record) {
        let at = self.open.iter().rposition(|pane| pane.number <= number);
        let pane = match at.filter(|at| self.open[*at].number == number) {
            Some(at) => {
                self.open[at].tallies.iter_mut().zip(tallies).for_each(|(tally, more)| tally.add(more));
                &mut self.open[at]
            }
            None => {
                let (at, (attributes, parents)) = (at.map_or(0, |before| before + 1), Default::default());
                self.open.insert(at, Pane { number, tallies, attributes, parents });
                &mut self.open[at]
            }
        };
        pane.attributes.add(&record.attributes);
        if pane.parents.0.0.len() < PARENT_RUNS {
            pane.parents.0.push(record.id);
        }
    }

    /// Emits the windows that end before this pane and are not empty.
    pub fn close_before(&mut self, limit: i64, turn: &mut Turn<Grid>) {
        self.emit_before(limit, turn);
        self.next = self.next.max(limit);
    }

    pub fn close_all(&mut self, turn: &mut Turn<Grid>) {
        self.emit_before(i64::MAX, turn);
    }

    fn emit_before(&mut self, limit: i64, turn: &mut Turn<Grid>) {
        let grid = turn.shape;
        while let Some(last) = self.first_open().filter(|last| *last < limit) {
            let first = last + 1 - grid.span;
            let done = self.open.pop_front_if(|pane| pane.number <= first);
            let mut rest = self.open.iter().take_while(|pane| pane.number <= last);
            let mut whole = done.or_else(|| rest.next().cloned()).expect("an open window has a pane");
            for pane in rest {
                whole.tallies.iter_mut().zip(&pane.tallies).for_each(|(tally, more)| tally.add(more.clone()));
                whole.attributes.add(&pane.attributes.attributes());
                whole
                    .parents
                    .0
                    .0
                    .extend(pane.parents.0.0.iter().take(PARENT_RUNS.saturating_sub(whole.parents.0.0.len())));
            }
            let bounds = [("start", first), ("end", last + 1)]
                .map(|(name, pane)| (name.into(), from_micros(grid.start_of(pane)).into()));
            let results = grid
                .fields
                .iter()
                .zip(whole.tallies)
                .map(|((name, function), tally)| (name.clone(), tally.result(*function)));
            let fields = turn.labels.entries().iter().cloned().chain(bounds).chain(results).collect();
            let record = turn.session.create_after(
                &whole.parents.0,
                Value::Map(Map::from_entries(fields)),
                whole.attributes.attributes(),
            );
            turn.session.emit(record, Port::SUCCESS);
            self.next = last + 1;
        }
    }
}
