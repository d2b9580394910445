//! A record's family: all that it was made from, and all that was made from it.

use std::collections::HashSet;

use anyhow::Result;
use weirgate_core::RecordId;
use weirgate_core::event::{Event, EventKind, IdRuns};

use super::Entry;
use super::reader::Reader;

/// A file may have millions of lines, and a window as many readings. Past these, relatives are only counted.
const NAMED_RELATIVES: usize = 12;
const RECORDS_EACH_WAY: usize = 100;
const MAX_EVENTS: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct Relatives {
    /// The first few.
    pub named: Vec<RecordId>,
    pub count: u64,
}

impl Relatives {
    fn add(&mut self, ids: impl Iterator<Item = RecordId>, count: u64) {
        self.named.extend(ids.take(NAMED_RELATIVES - self.named.len()));
        self.count += count;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: RecordId,
    /// From the one that made it on.
    pub events: Vec<Entry>,
    pub parents: Relatives,
    pub children: Relatives,
}

impl Member {
    fn note(&mut self, event: &Event) {
        // A fork or a join relates each of one side to all of the other. Other kinds pair them up.
        let relate = |relatives: &mut Relatives, at: u64, others: &IdRuns| match event.kind {
            EventKind::Fork | EventKind::Join => relatives.add(others.iter(), others.count()),
            _ => others.nth(at).into_iter().for_each(|other| relatives.add([other].into_iter(), 1)),
        };
        if let Some(at) = event.parents.position(self.id) {
            relate(&mut self.children, at, &event.ids);
        }
        if let Some(at) = event.ids.position(self.id).filter(|_| self.events.len() < MAX_EVENTS) {
            relate(&mut self.parents, at, &event.parents);
            // A part that fails as it is split off has that noted before its fork.
            self.events.insert(if event.parents.is_empty() { self.events.len() } else { 0 }, Entry::of(event));
        }
    }
}

impl Reader {
    /// The record itself comes first. Nothing comes if no retained event names it.
    pub(super) async fn lineage(&self, id: RecordId) -> Result<Vec<Member>> {
        let mut family = self.members(vec![id]).await?;
        family.retain(|member| !member.events.is_empty() || member.children.count > 0);
        let mut known = HashSet::from([id]);
        let ways: [fn(&Member) -> &Relatives; 2] = [|member| &member.parents, |member| &member.children];
        for way in ways {
            let (mut generation, mut room) = (0..family.len().min(1), RECORDS_EACH_WAY);
            while !generation.is_empty() {
                let relatives = family[generation].iter().flat_map(|member| way(member).named.iter().copied());
                let next: Vec<_> = relatives.filter(|id| known.insert(*id)).take(room).collect();
                (generation, room) = (family.len()..family.len() + next.len(), room - next.len());
                family.extend(self.members(next).await?);
            }
        }
        Ok(family)
    }

    async fn members(&self, ids: Vec<RecordId>) -> Result<Vec<Member>> {
        let mut members: Vec<_> = ids.iter().map(|&id| Member { id, ..Member::default() }).collect();
        if !ids.is_empty() {
            let note = |event| members.iter_mut().for_each(|member| member.note(&event));
            self.each_event_of(ids.into_iter().collect(), note).await?;
        }
        Ok(members)
    }
}
