//! Sets of record ids as sorted ranges, since the ids of a batch are mostly consecutive.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirgate_core::RecordId;
use weirgate_core::event::IdRuns;

/// An id as one number, its epoch above its counter.
pub fn number(id: RecordId) -> u128 {
    u128::from(id.epoch) << 64 | u128::from(id.counter)
}

pub fn id_of(number: u128) -> RecordId {
    RecordId { epoch: (number >> 64) as u64, counter: number as u64 }
}

pub fn ranges(runs: &IdRuns) -> impl Iterator<Item = Range<u128>> {
    runs.0.iter().map(|&(first, length)| number(first)..number(first).saturating_add(length.into()))
}

/// Its ranges are in order and do not touch. It is stored as the steps from each bound to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(u128, u128)>", into = "Vec<(u128, u128)>")]
pub struct IdSet(Vec<Range<u128>>);

impl IdSet {
    pub fn everything() -> Self {
        std::iter::once(0..u128::MAX).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.ranges().map(|range| (range.end - range.start) as u64).sum()
    }

    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u128>> {
        self.0.iter().cloned()
    }

    pub fn contains(&self, id: RecordId) -> bool {
        self.within(number(id)..number(id).saturating_add(1)).next().is_some()
    }

    /// The parts of it that lie in `bounds`.
    pub fn within(&self, bounds: Range<u128>) -> impl Iterator<Item = Range<u128>> {
        let from = &self.0[self.0.partition_point(|range| range.end <= bounds.start)..];
        let inside = from.iter().take_while(move |range| range.start < bounds.end);
        inside.map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
    }

    pub fn overlaps(&self, mut ranges: impl Iterator<Item = Range<u128>>) -> bool {
        ranges.any(|range| self.within(range).next().is_some())
    }

    pub fn shared_with(&self, ranges: impl Iterator<Item = Range<u128>>) -> Self {
        ranges.flat_map(|range| self.within(range)).collect()
    }

    /// The smallest superset of at most this many ranges: all but the widest gaps are filled in.
    pub fn coarsened(self, most: usize) -> Self {
        if self.0.len() <= most {
            return self;
        }
        let mut gaps: Vec<_> = self.0.windows(2).map(|pair| pair[0].end..pair[1].start).collect();
        gaps.select_nth_unstable_by_key(most - 1, |gap| std::cmp::Reverse(gap.end - gap.start));
        gaps.truncate(most - 1);
        gaps.sort_unstable_by_key(|gap| gap.start);
        let starts = std::iter::once(self.0[0].start).chain(gaps.iter().map(|gap| gap.end));
        let ends = gaps.iter().map(|gap| gap.start).chain(self.0.last().map(|last| last.end));
        Self(starts.zip(ends).map(|(start, end)| start..end).collect())
    }
}

impl FromIterator<Range<u128>> for IdSet {
    fn from_iter<I: IntoIterator<Item = Range<u128>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        Self(ranges)
    }
}

impl FromIterator<RecordId> for IdSet {
    fn from_iter<I: IntoIterator<Item = RecordId>>(ids: I) -> Self {
        let mut runs = IdRuns::default();
        runs.extend(ids);
        ranges(&runs).collect()
    }
}

impl From<IdSet> for Vec<(u128, u128)> {
    fn from(set: IdSet) -> Self {
        let mut end = 0;
        set.ranges().map(|it| (it.start - std::mem::replace(&mut end, it.end), it.end - it.start)).collect()
    }
}

impl From<Vec<(u128, u128)>> for IdSet {
    fn from(steps: Vec<(u128, u128)>) -> Self {
        let mut end = 0_u128;
        let range = |(gap, length)| {
            let start = end.saturating_add(gap);
            end = start.saturating_add(length);
            start..end
        };
        Self(steps.into_iter().map(range).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarsened_set_holds_all_it_held_and_keeps_the_widest_gaps() {
        let set: IdSet = [50..60, 1..3, 2..4, 4..5, 7..9, 1000..1001, 62..63].into_iter().collect();
        assert_eq!(set.0, [1..5, 7..9, 50..60, 62..63, 1000..1001]);
        assert_eq!(set.clone().coarsened(3).0, [1..9, 50..63, 1000..1001]);
        assert_eq!(set.shared_with([4..8, 55..56].into_iter()).0, [4..5, 7..8, 55..56]);
        assert_eq!(IdSet::from(Vec::from(set.clone())), set);
    }
}
