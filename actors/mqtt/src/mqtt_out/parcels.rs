//! The records that a sink holds, each known by a token. Tokens rise in queue order, and none is used twice.

use std::collections::VecDeque;

use weirgate_core::{Outcome, Parcel, Record};

#[derive(Default)]
pub struct Parcels {
    held: VecDeque<Held>,
    end: u64,
}

struct Held {
    first: u64,
    parcel: Parcel,
    decided: Vec<bool>,
    undecided: usize,
}

impl Parcels {
    pub fn push(&mut self, parcel: Parcel) {
        let count = parcel.records().len();
        if count > 0 {
            self.held.push_back(Held { first: self.end, parcel, decided: vec![false; count], undecided: count });
            self.end += count as u64;
        }
    }

    /// The token that the next record will get.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Gives nothing for a record that is settled or recalled.
    pub fn get(&self, token: u64) -> Option<&Record> {
        self.find(token).map(|(at, index)| &self.held[at].parcel.records()[index])
    }

    /// Its place in the queue.
    pub fn offset(&self, token: u64) -> Option<u64> {
        self.find(token).map(|(at, index)| self.held[at].parcel.first_offset() + index as u64)
    }

    pub fn undecided(&self) -> impl Iterator<Item = u64> {
        let all = self.held.iter().flat_map(|held| (held.first..).zip(&held.decided));
        all.filter(|(_, decided)| !**decided).map(|(token, _)| token)
    }

    pub fn settle(&mut self, token: u64, outcome: Outcome) {
        let Some((at, index)) = self.find(token) else { return };
        let held = &mut self.held[at];
        held.parcel.settle(index, outcome);
        (held.decided[index], held.undecided) = (true, held.undecided - 1);
        if held.undecided == 0 {
            self.held.remove(at);
        }
    }

    /// A recall takes all that were handed over before it, so recalled parcels are the oldest.
    pub fn drop_recalled(&mut self) {
        while self.held.front().is_some_and(|held| held.parcel.is_recalled()) {
            self.held.pop_front();
        }
    }

    pub fn clear(&mut self) {
        self.held.clear();
    }

    fn find(&self, token: u64) -> Option<(usize, usize)> {
        let at = self.held.partition_point(|held| held.first <= token).checked_sub(1)?;
        let index = usize::try_from(token - self.held[at].first).ok()?;
        (self.held[at].decided.get(index) == Some(&false)).then_some((at, index))
    }
}
