//! A range of rows that is read in order, and how far that has come.
//!
//! Every row up to the floor has been passed on. Of those beyond it, the ones that have are known by a hash.
//! A position holds only values of the table, so it means the same on any machine.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use weirgate_core::session::State;
use weirgate_core::stored::{self, Stored, Writing};
use weirgate_core::{Text, Value};

use super::outlet::Outlet;
use super::selection::Selection;
use crate::drivers::{Database, Row};
use crate::stable_hash;
use crate::statement::Dialect;

const KEY_PREFIX: &str = "lane.";
const VERSION: u8 = 1;
/// How many rows are read ahead of the floor.
pub const MAX_AHEAD: usize = 4096;
/// How many rows may have the same place.
const MAX_TIES: usize = 65_536;

/// Stored after a version byte.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lane {
    pub number: u8,
    pub fingerprint: u64,
    #[serde(with = "place")]
    pub floor: Vec<Value>,
    #[serde(with = "place")]
    pub until: Vec<Value>,
    pub seen: Vec<u64>,
    /// How many rows it has passed on.
    pub count: u64,
    /// Where rows have no order: the sum of their hashes.
    pub digest: u64,
    pub is_done: bool,
}

mod place {
    use super::{Deserialize, Serialize, Stored, Value, Writing};

    pub fn serialize<S: serde::Serializer>(place: &[Value], serializer: S) -> Result<S::Ok, S::Error> {
        Writing(place).serialize(serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Value>, D::Error> {
        Ok(Vec::<Stored<Value>>::deserialize(deserializer)?.into_iter().map(|Stored(value)| value).collect())
    }
}

pub fn stored(state: &State) -> Vec<Lane> {
    let own = state.iter().filter(|(key, _)| key.starts_with(KEY_PREFIX));
    own.filter_map(|(_, bytes)| weirgate_core::stored::read(VERSION, bytes)).collect()
}

pub fn hash_of(row: &Row) -> u64 {
    stable_hash(&Vec::from_iter(row.iter().map(|(_, value)| Writing(value))))
}

/// Whether a row can still turn up in a range.
#[derive(Clone, Copy, PartialEq)]
pub enum Range {
    /// No, so the floor rises with each row.
    Settled,
    /// Yes, so the floor stays.
    Open,
}

impl Lane {
    pub fn new(number: u8, selection: &Selection) -> Self {
        Self { number, fingerprint: selection.fingerprint, ..Self::default() }
    }

    pub fn key(&self) -> Text {
        format!("{KEY_PREFIX}{:02}", self.number).into()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        stored::write(vec![VERSION], self)
    }

    /// Sends the rows that the outlet holds, and this position.
    pub fn send(&self, outlet: &mut Outlet) -> Result<()> {
        outlet.send(self.key(), self.to_bytes())
    }

    /// Passes on the new rows up to `until`. False if the range is open and has more rows than can be remembered.
    pub fn scan(&mut self, reader: &mut Reader, selection: &Selection, until: &[Value], range: Range) -> Result<bool> {
        loop {
            reader.outlet.wait_for_room(None);
            let limit = if range == Range::Open { format!(" LIMIT {}", MAX_AHEAD + 1) } else { String::new() };
            let statement = selection.rows(&self.floor, until).then(&limit);
            let (mut pass, mut hold) = (Pass::new(self, selection, until, range), Hold::new(reader.database.dialect));
            let (mut is_cut_short, mut has_let_go) = (false, false);
            reader.database.stream(&statement, &mut |mut row| {
                let (deadline, too_large) = (hold.deadline(), selection.limit.judge(&mut row));
                is_cut_short = range == Range::Open && pass.is_full();
                let is_new = !is_cut_short && pass.is_new(&row)?;
                if is_new && reader.outlet.add(selection.limit.pass(row, selection.shown, too_large)) {
                    pass.remember().send(reader.outlet)?;
                    has_let_go = !reader.outlet.wait_for_room(Some(deadline));
                }
                Ok(!has_let_go)
            })?;
            if !has_let_go {
                pass.finish(!is_cut_short).send(reader.outlet)?;
                return Ok(!is_cut_short);
            }
        }
    }
}

pub struct Reader<'a> {
    pub database: &'a mut Database,
    pub outlet: &'a mut Outlet,
}

/// How long one statement may run. It keeps SQLite's writers waiting, and a server from cleaning up or altering the table.
struct Hold {
    began: Instant,
    usual: Duration,
    deadline: Option<Instant>,
}

impl Hold {
    fn new(dialect: Dialect) -> Self {
        let usual = Duration::from_millis(if dialect == Dialect::Sqlite { 250 } else { 30_000 });
        Self { began: Instant::now(), usual, deadline: None }
    }

    /// A statement that was slow to give its first row is not worth beginning again so soon.
    fn deadline(&mut self) -> Instant {
        *self.deadline.get_or_insert_with(|| Instant::now() + self.usual.max(self.began.elapsed() * 10))
    }
}

/// One statement's way through a lane.
struct Pass<'a> {
    lane: &'a mut Lane,
    selection: &'a Selection,
    until: &'a [Value],
    range: Range,
    /// The rows beyond the floor that were passed on before and have not come up yet, and how many of each.
    ahead: HashMap<u64, usize>,
    /// The rows beyond the floor that have come up.
    behind: Vec<u64>,
    /// Of the last row.
    place: Vec<Value>,
}

impl<'a> Pass<'a> {
    fn new(lane: &'a mut Lane, selection: &'a Selection, until: &'a [Value], range: Range) -> Self {
        let mut ahead = HashMap::new();
        lane.seen.iter().for_each(|hash| *ahead.entry(*hash).or_default() += 1);
        Self { lane, selection, until, range, ahead, behind: Vec::new(), place: Vec::new() }
    }

    /// Rows that have changed or gone stay ahead until a range is read to its end.
    fn is_full(&self) -> bool {
        self.behind.len() >= MAX_AHEAD || self.behind.len() + self.ahead.len() >= MAX_TIES
    }

    fn is_new(&mut self, row: &Row) -> Result<bool> {
        let place = self.selection.order.iter().map(|at| &row[*at].1);
        if self.range == Range::Settled && !self.behind.is_empty() && !place.clone().eq(&self.place) {
            self.raise_floor();
        }
        self.place.clear();
        self.place.extend(place.cloned());
        let is_last_of_its_place = self.range == Range::Settled && self.selection.is_unique;
        let is_new = is_last_of_its_place && self.ahead.is_empty() || !self.has_seen(row);
        if is_last_of_its_place {
            self.raise_floor();
        }
        ensure!(
            self.behind.len() <= MAX_TIES,
            "over {MAX_TIES} rows have the same key; set a `key` that tells them apart"
        );
        self.lane.count += u64::from(is_new);
        Ok(is_new)
    }

    fn has_seen(&mut self, row: &Row) -> bool {
        let (by_place, by_content) = (stable_hash(&Writing(&self.place[..])), hash_of(row));
        let has_seen = [by_content, by_place].into_iter().any(|hash| self.take(hash));
        // The newest row of a table may change again before a coarse clock ticks.
        let may_change = self.selection.is_unique && self.place.len() > 1 && self.place.first() == self.until.first();
        self.behind.push(if self.selection.trusts_place && !may_change { by_place } else { by_content });
        has_seen
    }

    fn take(&mut self, hash: u64) -> bool {
        let Some(count) = self.ahead.remove(&hash) else { return false };
        self.ahead.extend((count > 1).then_some((hash, count - 1)));
        true
    }

    fn raise_floor(&mut self) {
        std::mem::swap(&mut self.lane.floor, &mut self.place);
        self.behind.clear();
    }

    fn remember(&mut self) -> &Lane {
        let ahead = self.ahead.iter().flat_map(|(hash, count)| std::iter::repeat_n(*hash, *count));
        self.lane.seen = ahead.chain(self.behind.iter().copied()).collect();
        // So that the same position is the same bytes, and costs no write.
        self.lane.seen.sort_unstable();
        self.lane
    }

    fn finish(&mut self, is_complete: bool) -> &Lane {
        match self.range {
            Range::Settled if !self.behind.is_empty() => self.raise_floor(),
            Range::Open if is_complete => self.ahead.clear(),
            _ => {}
        }
        self.remember()
    }
}
