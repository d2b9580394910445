//! Which ended runs are kept.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::archive::Entry;

/// For each workflow, so that one which runs every minute does not push out one that runs every night.
const KEPT_A_WORKFLOW: usize = 30;
const KEPT_IN_ALL: usize = 300;

/// What these runs take in the store. The text of a definition counts once.
pub fn bytes_of<'a>(entries: impl Iterator<Item = &'a Entry>) -> u64 {
    let mut seen = BTreeSet::new();
    entries.map(|it| it.bytes + if seen.insert(&it.definition) { it.definition_bytes } else { 0 }).sum()
}

/// The runs to delete, oldest first, each with the runs that it called. `spared` and those under way stay.
pub fn surplus(entries: &BTreeMap<u64, Entry>, spared: u64, share: u64) -> Vec<&Entry> {
    let stays = |entry: &&Entry| entry.root == spared || !entry.summary.state.has_ended();
    let staying: BTreeSet<_> = entries.values().filter(stays).map(|entry| entry.root).collect();
    let (mut doomed, mut newer) = (BTreeSet::new(), HashMap::new());
    let ended = entries.values().rev().filter(|it| it.summary.parent.is_none() && it.summary.state.has_ended());
    for entry in ended.clone() {
        let count = newer.entry(&entry.summary.workflow).and_modify(|count| *count += 1).or_insert(1);
        doomed.extend((*count > KEPT_A_WORKFLOW && !staying.contains(&entry.root)).then_some(entry.root));
    }
    for oldest in ended.rev().filter(|entry| !staying.contains(&entry.root)) {
        let kept = entries.values().filter(|entry| !doomed.contains(&entry.root));
        if kept.clone().count() <= KEPT_IN_ALL && bytes_of(kept) <= share {
            break;
        }
        doomed.insert(oldest.root);
    }
    entries.values().filter(|entry| doomed.contains(&entry.root)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workflows::run::{RunState, Summary};

    #[test]
    fn history_is_bounded_by_count_and_by_size_and_spares_what_is_under_way() {
        let entry = |id: u64| {
            let workflow = if id == 1 { "nightly" } else { "often" }.into();
            let state = if id == 2 { RunState::Suspended } else { RunState::Failed };
            (
                id,
                Entry {
                    summary: Summary { id, workflow, state, ..Summary::default() },
                    root: id,
                    bytes: 10,
                    ..Entry::default()
                },
            )
        };
        let entries = (1..=100).map(entry).collect();
        let deleted = |share| surplus(&entries, 100, share).iter().map(|it| it.summary.id).collect::<Vec<_>>();
        assert_eq!(deleted(u64::MAX), Vec::from_iter(3..=70));
        assert_eq!(surplus(&entries, 1, u64::MAX).len(), deleted(u64::MAX).len());
        assert_eq!(deleted(30), Vec::from_iter([1].into_iter().chain(3..=98)));
    }
}
