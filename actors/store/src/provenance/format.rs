//! The stored form of a commit's events, under the rules of [`crate::format`].

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::event::{Event, EventKind};

use super::IdSet;
use crate::Key;
use crate::format::{Row, StoredIds, pack, read_ids, store_ids};

/// In the order of their stored numbers.
const EVENT_KINDS: [EventKind; 12] = {
    use EventKind::*;
    [Create, Receive, Fetch, Fork, Join, Clone, Modify, Route, Drop, Send, Expire, Replay]
};

pub fn kind_number(kind: EventKind) -> u8 {
    EVENT_KINDS.iter().position(|known| *known == kind).expect("every kind is listed") as u8
}

/// One row of records that the same commit appended: the way from an id to its content.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub queue: Key,
    pub offsets: std::ops::Range<u64>,
    /// Its ids, and perhaps some between them.
    pub ids: IdSet,
}

#[derive(Debug, Default, PartialEq)]
pub struct EventRow {
    pub events: Vec<Event>,
    pub placements: Vec<Placement>,
}

#[derive(Serialize, Deserialize)]
struct StoredEvent<'a> {
    kind: u8,
    processor: &'a str,
    flow_version: u64,
    /// Microseconds since the event before.
    time: i64,
    detail: &'a str,
    ids: StoredIds,
    parents: StoredIds,
}

#[derive(Serialize, Deserialize)]
struct StoredPlacement<'a> {
    flow: &'a str,
    queue: &'a str,
    first: u64,
    count: u64,
    ids: IdSet,
}

/// Its time is that of its latest event, or `now` if it has none.
pub fn encode_events<'a, 'p>(
    events: impl Iterator<Item = &'a Event>,
    placed: &'p [Placement],
    now: i64,
) -> Option<Row> {
    let mut events: Vec<_> = events.collect();
    events.sort_by_key(|event| event.time);
    let mut latest = 0;
    let store = |event: &'a Event| StoredEvent {
        kind: kind_number(event.kind),
        processor: &event.processor,
        flow_version: event.flow_version,
        time: event.time.as_microsecond() - std::mem::replace(&mut latest, event.time.as_microsecond()),
        detail: &event.detail,
        ids: store_ids(&event.ids),
        parents: store_ids(&event.parents),
    };
    let events: Vec<_> = events.into_iter().map(store).collect();
    let place = |Placement { queue, offsets, ids }: &'p Placement| {
        let (first, count) = (offsets.start, offsets.end - offsets.start);
        StoredPlacement { flow: &queue.flow, queue: &queue.name, first, count, ids: ids.clone() }
    };
    let time = if events.is_empty() { placed.first().map(|_| now)? } else { latest };
    let body = pack(&(events, Vec::from_iter(placed.iter().map(place))));
    Some(Row { count: 1, time, ids: IdSet::default(), files: Vec::new(), file_bytes: 0, body })
}

pub fn decode_events(payload: &[u8]) -> Result<EventRow> {
    let (events, placements): (Vec<StoredEvent>, Vec<StoredPlacement>) = postcard::from_bytes(payload)?;
    let mut latest = 0_i64;
    let read = |stored: StoredEvent| {
        let kind = *EVENT_KINDS.get(usize::from(stored.kind)).context("an event is of no known kind")?;
        latest = latest.wrapping_add(stored.time);
        let event = Event::new(kind, stored.processor, from_micros(latest), stored.detail);
        let (ids, parents) = (read_ids(stored.ids), read_ids(stored.parents));
        Ok(Event { flow_version: stored.flow_version, ids, parents, ..event })
    };
    let place = |StoredPlacement { flow, queue, first, count, ids }| Placement {
        queue: Key::new(flow, queue),
        offsets: first..first.saturating_add(count),
        ids,
    };
    let events = events.into_iter().map(read).collect::<Result<_>>()?;
    Ok(EventRow { events, placements: placements.into_iter().map(place).collect() })
}

#[cfg(test)]
mod tests {
    use weirgate_core::RecordId;

    use super::*;
    use crate::format::{Body, open};

    #[test]
    fn events_of_format_1_are_written_and_read_as_ever() {
        const GOLDEN: &str = "010114010000fb0b0c0001700312037768790207080200090101021001010170030014001f021400001f031400001f041400001f051400001f061400001f071400001f081400001f091400001f0a1400001f0b140000f30001046d61696e036f757405020284800100d00e01fcffffffffffffffff0301210b7d8b";
        let id = |epoch, counter| RecordId { epoch, counter };
        let event = |kind| Event { flow_version: 3, ..Event::new(kind, "p", from_micros(9), "why") };
        let events = EVENT_KINDS.map(|kind| event(kind).of([id(7, 4), id(7, 5), id(7, 1)]).from([id(2, 8)])).to_vec();
        let ids = [id(7, 4), id(9, 1)].into_iter().collect();
        let placements = vec![Placement { queue: Key::new("main", "out"), offsets: 5..7, ids }];
        let body = encode_events(events.iter(), &placements, 0).unwrap().body;
        assert_eq!(body.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), GOLDEN);
        let Ok(Body::Here(payload)) = open(body.into()) else { panic!("it is not whole") };
        assert_eq!(decode_events(&payload).unwrap(), EventRow { events, placements });
    }
}
