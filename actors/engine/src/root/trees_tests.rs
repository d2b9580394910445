use weirgate_core::testing::{record, text_of};
use weirgate_store::Key;

use super::*;

const SPILL_AT: u64 = 5;

/// A step that has been opened and has not yet acknowledged.
struct Open {
    tree: u64,
    edge: u64,
    depth: u8,
    /// How many more chunks its split has.
    chunks_left: u8,
}

/// Random trees, whose steps acknowledge in any order, against a store that answers at random times.
#[test]
fn trees_commit_whole_and_in_order_whatever_the_order_of_their_acks() {
    let (queue, mut spills) = (Key::new("main", "sink"), 0);
    for seed in 0..500 {
        let (mut random, mut trees) = (fastrand::Rng::with_seed(seed), Trees::<(u8, u8)>::new(SPILL_AT));
        let (total, mut open, mut leaves) = (random.u64(1..12), Vec::<Open>::new(), Vec::<u64>::new());
        let (mut spilling, mut committed_trees, mut stored) = (None, 0, Vec::new());
        for turn in 0.. {
            assert!(turn < 100_000, "seed {seed} is stuck");
            if committed_trees == total {
                break;
            }
            let step = match random.u8(..5) {
                0 if (leaves.len() as u64) < total => {
                    leaves.push(0);
                    Some(Open { tree: leaves.len() as u64 - 1, edge: 0, depth: 0, chunks_left: 0 })
                }
                1 if spilling.take().is_some() => {
                    trees.spilled(Commit::default(), None);
                    None
                }
                2 => {
                    if let Some((commit, count)) = trees.take_ready() {
                        committed_trees += count as u64;
                        let records = commit.appends.iter().flat_map(|append| &append.records);
                        let numbers: Vec<u64> = records.map(|record| text_of(record).parse().unwrap()).collect();
                        assert!(
                            numbers.is_sorted() && numbers.iter().all(|tree| *tree < committed_trees),
                            "seed {seed}"
                        );
                        assert!(
                            open.iter().all(|step| step.tree >= committed_trees),
                            "seed {seed}: an open tree committed"
                        );
                        stored.extend(numbers);
                    }
                    None
                }
                _ if !open.is_empty() => Some(open.swap_remove(random.usize(..open.len()))),
                _ => None,
            };
            if let Some(Open { tree, mut edge, depth, chunks_left }) = step {
                for _ in 0..if depth < 3 { random.u8(..3) } else { 0 } {
                    let chunks_left = if random.u8(..4) == 0 { random.u8(..4) } else { 0 };
                    open.push(Open { tree, edge: random.u64(1..), depth: depth + 1, chunks_left });
                    edge ^= open[open.len() - 1].edge;
                }
                let mut commit = Commit::default();
                commit.append(&queue, vec![record(tree.to_string())], 1);
                leaves[tree as usize] += 1;
                trees.ack(tree, edge, commit, chunks_left.checked_sub(1).map(|left| (depth, left)));
            }
            let edge = random.u64(1..);
            match trees.advance(edge) {
                Some(Next::Resume { tree, parked: (depth, chunks_left), .. }) => {
                    assert!(open.iter().all(|step| step.tree > tree), "seed {seed}: a split went on out of turn");
                    open.push(Open { tree, edge, depth, chunks_left });
                }
                Some(Next::Spill(commit)) => {
                    let records = commit.appends.iter().flat_map(|append| &append.records);
                    stored.extend(records.map(|record| text_of(record).parse::<u64>().unwrap()));
                    assert!(commit.bytes() > SPILL_AT && spilling.replace(()).is_none(), "seed {seed}");
                    spills += 1;
                }
                None => {}
            }
        }
        let count = |tree| stored.iter().filter(|stored| **stored == tree).count() as u64;
        assert_eq!((0..total).map(count).collect::<Vec<_>>(), leaves, "seed {seed}");
    }
    assert!(spills > 50, "the seeds reach spilling");
}
