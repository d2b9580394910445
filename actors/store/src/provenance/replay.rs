//! Makes new records of delivered ones that are still in the archive.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::{Clock, Record, RecordId, Text};

use super::id_set::IdSet;
use super::reader::{ALL_ROWS, Reader};
use super::search::{Matcher, Query};
use crate::messages::Submit;
use crate::{Commit, Key, ask};

const WAITING: &str = "they are still waiting in their queue";
const DEAD: &str = "they are dead letters, which `weirgate queue retry` feeds back";
const GONE: &str = "their content is not in the archive";

/// Gives the queue for the copies of one queue's records, or why they cannot be replayed.
pub type Destination = Box<dyn Fn(&Key) -> Result<Key, String> + Send>;

pub struct Replay {
    pub query: Query,
    pub destination: Destination,
    pub flow_version: u64,
    /// Only counts.
    pub is_dry_run: bool,
}

#[derive(Debug, Default)]
pub struct Replayed {
    pub records: u64,
    /// The first few of the new ids.
    pub ids: Vec<RecordId>,
    /// Records that matched and were not replayed, by the reason.
    pub left: BTreeMap<String, u64>,
}

impl Replayed {
    const IDS_GIVEN: usize = 10;

    fn leave(&mut self, reason: &str, count: usize) {
        if count > 0 {
            *self.left.entry(reason.into()).or_default() += count as u64;
        }
    }
}

impl Reader {
    /// Oldest first, a commit for each stored row.
    pub(super) async fn replay(&self, replay: &Replay, clock: &Clock) -> Result<Replayed> {
        let (matcher, mut replayed) = (Matcher::new(&replay.query), Replayed::default());
        let mut events = self.events(matcher.sieve(), ALL_ROWS, false);
        while let Some(stretch) = events.next().await? {
            // A sink's event means the copy in that sink's queue. Any other means the first that was stored.
            let mut by_queue = BTreeMap::<Option<&Text>, Vec<_>>::new();
            for event in stretch.iter().flat_map(|(_, row)| &row.events) {
                let sink = matches!(event.kind, EventKind::Send | EventKind::Expire).then_some(&event.processor);
                by_queue.entry(sink).or_default().extend(matcher.subjects(event).ranges());
            }
            let mut done = HashSet::new();
            for (sink, ids) in by_queue.into_iter().rev() {
                let ids: IdSet = ids.into_iter().collect();
                let mut batches = self.batches(ids.clone());
                while let Some(batch) = batches.next().await? {
                    if sink.is_some_and(|sink| *sink != batch.queue.name) {
                        continue;
                    }
                    let mut records = matcher.records(self, &batch, &ids);
                    records.retain(|(_, record)| done.insert(record.id));
                    let waiting = records.extract_if(.., |(at, _)| *at >= batch.released).count();
                    replayed.leave(if batch.queue.is_dead_letters() { DEAD } else { WAITING }, waiting);
                    let records = records.into_iter().map(|(_, record)| record).collect();
                    self.feed(replay, &batch.queue, records, clock, &mut replayed).await?;
                }
                // Whether a record that is gone met a condition on its content cannot be told.
                if !matcher.looks_into_records() {
                    let all = ids.ranges().flatten().map(super::id_set::id_of);
                    replayed.leave(GONE, all.filter(|id| done.insert(*id)).count());
                }
            }
        }
        Ok(replayed)
    }

    async fn feed(
        &self,
        replay: &Replay,
        from: &Key,
        mut records: Vec<Record>,
        clock: &Clock,
        replayed: &mut Replayed,
    ) -> Result<()> {
        let Ok(queue) = (replay.destination)(from).map_err(|reason| replayed.leave(&reason, records.len())) else {
            return Ok(());
        };
        replayed.records += records.len() as u64;
        if replay.is_dry_run || records.is_empty() {
            return Ok(());
        }
        let event = Event::new(EventKind::Replay, &from.name, clock.now(), "").from(records.iter().map(|it| it.id));
        records.iter_mut().for_each(|record| record.id = RecordId::fresh());
        let event = Event { flow_version: replay.flow_version, ..event.of(records.iter().map(|it| it.id)) };
        replayed.ids.extend(event.ids.iter().take(Replayed::IDS_GIVEN - replayed.ids.len()));
        let (mut commit, bytes) = (Commit::default(), records.iter().map(Record::size).sum());
        commit.events.push(event);
        commit.append(&queue, records, bytes);
        ask(&self.queues, |reply| Submit(commit, reply)).await
    }
}
