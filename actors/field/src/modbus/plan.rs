//! Which of a map's values are read in one request.

use std::ops::Range;

use super::Table;

/// The registers or bits of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub table: Table,
    pub address: u16,
    pub count: u16,
}

impl Span {
    pub fn end(self) -> u32 {
        u32::from(self.address) + u32::from(self.count)
    }

    /// All from the first of some sorted spans to the end of the last.
    pub fn across(spans: &[Self]) -> Self {
        let end = spans.iter().map(|span| span.end()).max().unwrap_or_default();
        Self { count: (end - u32::from(spans[0].address)).try_into().unwrap_or(u16::MAX), ..spans[0] }
    }
}

/// Groups sorted spans into requests. No value is split, even if it alone is over `max_registers`.
pub fn merge(spans: &[Span], max_gap: u16, max_registers: u16) -> Vec<Range<usize>> {
    let mut requests: Vec<Range<usize>> = Vec::new();
    for (at, span) in spans.iter().enumerate() {
        let fits = |request: &&mut Range<usize>| {
            let (so_far, limit) = (Span::across(&spans[request.start..at]), span.table.limit());
            so_far.table == span.table
                && u32::from(span.address) <= so_far.end() + u32::from(max_gap)
                && Span::across(&spans[request.start..=at]).count
                    <= if span.table.has_bits() { limit } else { max_registers }
        };
        match requests.last_mut().filter(fits) {
            Some(request) => request.end += 1,
            None => requests.push(at..at + 1),
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requests(spans: impl IntoIterator<Item = (Table, u16, u16)>, max_gap: u16) -> Vec<(u16, u16)> {
        let spans: Vec<_> = spans.into_iter().map(|(table, address, count)| Span { table, address, count }).collect();
        merge(&spans, max_gap, 125)
            .into_iter()
            .map(|it| Span::across(&spans[it]))
            .map(|it| (it.address, it.count))
            .collect()
    }

    #[test]
    fn neighbours_are_merged_and_a_gap_is_bridged_only_when_that_is_allowed() {
        let spans =
            [(Table::Holding, 100, 2), (Table::Holding, 101, 1), (Table::Holding, 103, 1), (Table::Input, 104, 1)];
        assert_eq!(requests(spans, 0), [(100, 2), (103, 1), (104, 1)]);
        assert_eq!(requests(spans, 1), [(100, 4), (104, 1)]);
    }

    #[test]
    fn a_request_keeps_to_the_limit_without_splitting_a_value() {
        assert_eq!(requests((0..100).map(|at| (Table::Holding, at * 2, 2)), 0), [(0, 124), (124, 76)]);
        assert_eq!(requests((0..2001).map(|at| (Table::Coil, at, 1)), 0), [(0, 2000), (2000, 1)]);
        assert_eq!(requests([(Table::Holding, 0, 1), (Table::Holding, 65_535, 1)], u16::MAX), [(0, 1), (65_535, 1)]);
    }
}
