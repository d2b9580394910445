//! Lets a search pass over whole blocks of event rows. A block of 32 rows has a summary of what is in it, so has
//! each block of 32 such blocks, and so on. That costs one page of flash in 32 commits, where an SQL index would
//! cost one or more in each.
//!
//! A summary may claim more than its block holds, and never less. One that is missing or damaged rules nothing out.

use std::ops::Range;

use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};
use weirgate_core::event::{Event, EventKind};

use super::format::{EventRow, kind_number};
use super::id_set::{IdSet, ranges};
use crate::database::{Database, Result, Write};
use crate::format::{self, Body};

pub const CREATE_TABLE: &str = "CREATE TABLE IF NOT EXISTS summaries (id INTEGER PRIMARY KEY, body)";
pub const FAN_OUT: u64 = 32;
const LEVELS: u32 = 4;
/// Enough to keep apart new records, a backlog that is draining, and a few restarts.
const RANGES: usize = 8;

/// The event rows at these offsets.
#[derive(Clone, Copy)]
pub struct Block {
    level: u32,
    pub end: u64,
}

impl Block {
    /// From the smallest to the largest.
    pub fn around(offset: u64) -> impl DoubleEndedIterator<Item = Self> {
        (1..=LEVELS).map(move |level| Self { level, end: (offset + 1).next_multiple_of(FAN_OUT.pow(level)) })
    }

    pub fn smallest_around(offset: u64) -> Self {
        Self::around(offset).next().expect("there is a first level")
    }

    pub fn start(self) -> u64 {
        self.end - FAN_OUT.pow(self.level)
    }

    /// In the order in which blocks are completed, so that the table grows at one end and is cut at the other.
    fn id(self) -> u64 {
        self.end + u64::from(self.level)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    earliest: i64,
    latest: i64,
    /// A bit for each stored number of a kind.
    kinds: u16,
    /// Those that its events name.
    named: IdSet,
    /// Those that its commits stored.
    placed: IdSet,
}

impl Summary {
    fn of_row(row: &EventRow) -> Self {
        let times = || row.events.iter().map(|event| event.time.as_microsecond());
        let named = row.events.iter().flat_map(|event| ranges(&event.ids).chain(ranges(&event.parents)));
        Self {
            earliest: times().min().unwrap_or(i64::MAX),
            latest: times().max().unwrap_or(i64::MIN),
            kinds: row.events.iter().fold(0, |kinds, event| kinds | bit(event.kind)),
            named: IdSet::from_iter(named).coarsened(RANGES),
            placed: row.placements.iter().flat_map(|placement| placement.ids.ranges()).collect(),
        }
    }

    fn of_anything() -> Self {
        let (named, placed) = (IdSet::everything(), IdSet::everything());
        Self { earliest: i64::MIN, latest: i64::MAX, kinds: u16::MAX, named, placed }
    }

    fn of_all(parts: &[Self]) -> Self {
        let union =
            |of: fn(&Self) -> &IdSet| IdSet::from_iter(parts.iter().flat_map(|it| of(it).ranges())).coarsened(RANGES);
        Self {
            earliest: parts.iter().map(|part| part.earliest).min().unwrap_or(i64::MAX),
            latest: parts.iter().map(|part| part.latest).max().unwrap_or(i64::MIN),
            kinds: parts.iter().fold(0, |kinds, part| kinds | part.kinds),
            named: union(|part| &part.named),
            placed: union(|part| &part.placed),
        }
    }
}

fn bit(kind: EventKind) -> u16 {
    1 << kind_number(kind)
}

/// What a walk through the event rows looks for.
pub enum Sieve {
    /// No kinds means any kind.
    Events {
        times: Range<i64>,
        kinds: Vec<EventKind>,
        naming: Option<IdSet>,
    },
    PlacementsOf(IdSet),
}

impl Sieve {
    pub fn naming(ids: IdSet) -> Self {
        Self::Events { times: i64::MIN..i64::MAX, kinds: Vec::new(), naming: Some(ids) }
    }

    pub fn passes(&self, event: &Event) -> bool {
        let Self::Events { times, kinds, naming } = self else { return false };
        times.contains(&event.time.as_microsecond())
            && (kinds.is_empty() || kinds.contains(&event.kind))
            && naming.as_ref().is_none_or(|ids| ids.overlaps(ranges(&event.ids).chain(ranges(&event.parents))))
    }

    pub fn rules_out(&self, summary: &Summary) -> bool {
        match self {
            Self::PlacementsOf(ids) => !ids.overlaps(summary.placed.ranges()),
            Self::Events { times, kinds, naming } => {
                summary.latest < times.start
                    || summary.earliest >= times.end
                    || (!kinds.is_empty() && kinds.iter().all(|kind| summary.kinds & bit(*kind) == 0))
                    || naming.as_ref().is_some_and(|ids| !ids.overlaps(summary.named.ranges()))
            }
        }
    }
}

impl Database {
    pub fn summary(&self, block: Block) -> Result<Option<Summary>> {
        let mut select = self.0.prepare_cached("SELECT body FROM summaries WHERE id = ?")?;
        let body = select.query_row([block.id()], |row| Ok(row.get::<_, Vec<u8>>(0).unwrap_or_default())).optional()?;
        Ok(match body.map(|body| format::open(body.into())) {
            Some(Ok(Body::Here(payload))) => postcard::from_bytes(&payload).ok(),
            _ => None,
        })
    }

    pub fn put_summary(&self, id: u64, body: &[u8]) -> Result<()> {
        Ok(self.0.prepare_cached("REPLACE INTO summaries VALUES (?, ?)")?.execute((id, body)).map(drop)?)
    }

    /// Of the blocks that lie wholly before this offset.
    pub fn delete_summaries(&self, before: u64) -> Result<()> {
        let first_kept = Block::smallest_around(before).end;
        Ok(self.0.prepare_cached("DELETE FROM summaries WHERE id < ?")?.execute([first_kept]).map(drop)?)
    }

    /// The oldest complete block among the `retained` rows that has no summary yet.
    pub fn block_to_summarise(&self, retained: &Range<u64>) -> Result<Option<Block>> {
        let mut select = self.0.prepare_cached("SELECT coalesce(max(id), 0) FROM summaries")?;
        let summarised: u64 = select.query_row([], |row| row.get(0))?;
        Ok(Some(Block::smallest_around(summarised.max(retained.start))).filter(|block| block.end <= retained.end))
    }

    /// The summaries of a block of `rows`, and of the larger blocks that it completes.
    pub fn summarise(&self, block: Block, rows: Vec<Summary>, first_retained: u64) -> Result<Vec<Write>> {
        let (mut parts, mut writes) = (rows, Vec::new());
        for whole in Block::around(block.start()).filter(|whole| whole.end == block.end) {
            let level = whole.level - 1;
            let earlier = (1..FAN_OUT).map(|at| Block { level, end: whole.start() + at * FAN_OUT.pow(level) });
            for part in earlier.filter(|part| level > 0 && part.end > first_retained) {
                parts.push(self.summary(part)?.unwrap_or_else(Summary::of_anything));
            }
            parts = vec![Summary::of_all(&parts)];
            writes.push(Write::Summary(whole.id(), format::pack(&parts[0])));
        }
        Ok(writes)
    }
}

/// `None` stands for a row that cannot be read now.
impl From<Option<EventRow>> for Summary {
    fn from(row: Option<EventRow>) -> Self {
        row.as_ref().map_or_else(Self::of_anything, Self::of_row)
    }
}
