//! Finds events by their own facts, and by the attributes and content of their records.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::{Content, Expression, Record, RecordId, Text, Timestamp, json};

use super::format::EventRow;
use super::id_set::{IdSet, id_of, ranges};
use super::reader::{ALL_ROWS, Batch, Reader};
use super::{Entry, Sieve};
use crate::{Key, format};

/// A search that has taken this long answers with what it has, and a cursor.
const TIME_SLICE: Duration = Duration::from_secs(3);

/// The events that meet every condition given.
#[derive(Clone, Default)]
pub struct Query {
    pub ids: Vec<RecordId>,
    pub since: Option<Timestamp>,
    /// The first time that is left out.
    pub until: Option<Timestamp>,
    pub processor: Option<Text>,
    pub kinds: Vec<EventKind>,
    /// A part of the origin, port, destination or reason.
    pub detail: Option<String>,
    /// Names, and values as a template shows them.
    pub attributes: Vec<(Text, String)>,
    pub condition: Option<Arc<Expression>>,
}

/// The last hit that was given: its row, its event in the row, and its id.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Cursor(u64, usize, u128);

impl std::fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}.{}.{:x}", self.0, self.1, self.2)
    }
}

impl std::str::FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let [row, event, id] = text.split('.').collect::<Vec<_>>()[..] else { return None };
            Some(Self(row.parse().ok()?, event.parse().ok()?, u128::from_str_radix(id, 16).ok()?))
        };
        read().ok_or_else(|| format!("`{text}` is not the `next` of an earlier search"))
    }
}

pub struct Hits {
    /// Newest first, each with where to go on after it.
    pub hits: Vec<(RecordId, Entry, Cursor)>,
    /// Where to go on, if there may be more.
    pub next: Option<Cursor>,
}

/// A record as it is stored.
#[derive(Clone)]
pub struct StoredCopy {
    pub queue: Key,
    /// It has not left its queue yet.
    pub is_waiting: bool,
    pub record: Record,
}

/// A [`Query`], ready to be put to many events.
pub(super) struct Matcher<'a> {
    query: &'a Query,
    ids: Option<IdSet>,
}

impl<'a> Matcher<'a> {
    pub fn new(query: &'a Query) -> Self {
        Self { query, ids: (!query.ids.is_empty()).then(|| query.ids.iter().copied().collect()) }
    }

    pub fn sieve(&self) -> Sieve {
        let micros = |time: Option<Timestamp>, open| time.map_or(open, Timestamp::as_microsecond);
        let times = micros(self.query.since, i64::MIN)..micros(self.query.until, i64::MAX);
        Sieve::Events { times, kinds: self.query.kinds.clone(), naming: self.ids.clone() }
    }

    /// The records for which an event that has passed the sieve is a hit. One that is asked for by its id is also
    /// found in the events that made others from it.
    pub fn subjects(&self, event: &Event) -> IdSet {
        let Query { processor, detail, .. } = self.query;
        match &self.ids {
            _ if processor.as_ref().is_some_and(|name| *name != event.processor) => IdSet::default(),
            _ if detail.as_ref().is_some_and(|text| !event.detail.contains(text)) => IdSet::default(),
            Some(ids) => ids.shared_with(ranges(&event.ids).chain(ranges(&event.parents))),
            None => ranges(&event.ids).collect(),
        }
    }

    pub fn looks_into_records(&self) -> bool {
        !self.query.attributes.is_empty() || self.query.condition.is_some()
    }

    /// Those of `ids` that are in `batch` and have the attributes. No content is decoded for that.
    fn with_attributes(&self, batch: &Batch, ids: &IdSet) -> IdSet {
        ids.shared_with(ranges(&format::ids_with(&batch.payload, &self.query.attributes).unwrap_or_default()))
    }

    /// The records of `batch` that are among `ids` and meet the query, each with its place in the batch.
    pub fn records(&self, reader: &Reader, batch: &Batch, ids: &IdSet) -> Vec<(u64, Record)> {
        let ids = self.with_attributes(batch, ids);
        let records = if ids.is_empty() { Vec::new() } else { reader.records(batch) };
        let meets = |record: &Record| self.query.condition.as_ref().is_none_or(|it| is_true(it, record));
        (0..).zip(records).filter(|(_, record)| ids.contains(record.id) && meets(record)).collect()
    }

    async fn stored_matches(&self, reader: &Reader, ids: IdSet) -> Result<IdSet> {
        let (mut batches, mut found) = (reader.batches(ids.clone()), Vec::new());
        while let Some(batch) = batches.next().await? {
            let matches = match self.query.condition {
                Some(_) => self.records(reader, &batch, &ids).into_iter().map(|(_, record)| record.id).collect(),
                None => self.with_attributes(&batch, &ids),
            };
            found.extend(matches.ranges());
        }
        Ok(found.into_iter().collect())
    }
}

/// A record that was passed on unparsed is read as JSON if the expression cannot be put to its bytes.
fn is_true(condition: &Expression, record: &Record) -> bool {
    condition.is_true(record).unwrap_or_else(|_| {
        let Content::Bytes(bytes) = &record.content else { return false };
        let parsed = json::parse(bytes).map(|value| Record { content: value.into(), ..record.clone() });
        parsed.and_then(|parsed| condition.is_true(&parsed)).unwrap_or(false)
    })
}

impl Reader {
    pub(super) async fn search(&self, query: &Query, after: Option<Cursor>, limit: usize) -> Result<Hits> {
        let (matcher, began, mut hits) = (Matcher::new(query), Instant::now(), Vec::new());
        let offsets = after.map_or(ALL_ROWS, |Cursor(row, ..)| 0..row.saturating_add(1));
        let mut events = self.events(matcher.sieve(), offsets, true);
        while let Some(stretch) = events.next().await? {
            let candidates: Vec<_> = stretch.iter().flat_map(|row| candidates(&matcher, row, after)).collect();
            let all = || candidates.iter().flat_map(|(.., ids)| ids.ranges()).collect();
            let matches = match matcher.looks_into_records() {
                true => matcher.stored_matches(self, all()).await?,
                false => IdSet::everything(),
            };
            for (Cursor(row, at, _), event, ids) in candidates.iter().filter(|_| !matches.is_empty()) {
                for id in matches.shared_with(ids.ranges()).ranges().flatten().rev() {
                    hits.push((id_of(id), Entry::of(event), Cursor(*row, *at, id)));
                    if hits.len() >= limit {
                        return Ok(Hits { hits, next: Some(Cursor(*row, *at, id)) });
                    }
                }
            }
            if let Some((row, _)) = stretch.last().filter(|_| began.elapsed() > TIME_SLICE) {
                return Ok(Hits { hits, next: Some(Cursor(*row, 0, 0)) });
            }
        }
        Ok(Hits { hits, next: None })
    }

    /// What `keep` makes of the newest stored copy of each of these records that has one.
    pub(super) async fn copies<T>(&self, ids: IdSet, keep: fn(StoredCopy) -> T) -> Result<HashMap<RecordId, T>> {
        let (everything, mut copies) = (Query::default(), HashMap::new());
        let mut batches = self.batches(ids.clone());
        while let Some(batch) = batches.next().await? {
            for (at, record) in Matcher::new(&everything).records(self, &batch, &ids) {
                let (queue, is_waiting) = (batch.queue.clone(), at >= batch.released);
                copies.insert(record.id, keep(StoredCopy { queue, is_waiting, record }));
            }
        }
        Ok(copies)
    }
}

/// A row's events that come after the cursor, newest first, each with its place and its subjects.
fn candidates<'r>(
    matcher: &Matcher,
    (offset, row): &'r (u64, EventRow),
    after: Option<Cursor>,
) -> impl Iterator<Item = (Cursor, &'r Event, IdSet)> {
    row.events.iter().enumerate().rev().filter_map(move |(at, event)| {
        let ids = match after.filter(|Cursor(row, ..)| row == offset) {
            Some(Cursor(_, given, _)) if at > given => return None,
            Some(Cursor(_, given, id)) if at == given => matcher.subjects(event).within(0..id).collect(),
            _ => matcher.subjects(event),
        };
        (!ids.is_empty()).then_some((Cursor(*offset, at, 0), event, ids))
    })
}
