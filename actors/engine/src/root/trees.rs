//! One root's open trees, and the order in which they commit. It does no I/O.
//!
//! - Trees commit in the order they were opened, as many together as are complete.
//! - Only the oldest tree is given credit to go on splitting, so it can always finish.
//! - A split goes on only when all of its last chunk has arrived, innermost split first. That keeps its order.
//! - A tree that has outgrown memory spills before it goes on.

use std::collections::VecDeque;
use std::mem::take;

use weirgate_store::Commit;

/// What the root should do next for its oldest tree.
#[allow(clippy::large_enum_variant, reason = "it is returned and taken apart at once")]
pub enum Next<P> {
    /// Emit more of this, in a step that completes the edge given to [`Trees::advance`].
    Resume { tree: u64, parked: P, too_large: Option<String> },
    /// Have this written to a file, then hand it to [`Trees::spilled`].
    Spill(Commit),
}

struct Tree<P> {
    edges: u64,
    commit: Commit,
    parked: Vec<P>,
    is_spilling: bool,
    too_large: Option<String>,
}

pub struct Trees<P> {
    oldest: u64,
    open: VecDeque<Tree<P>>,
    /// The complete trees that are not yet with the store, and how many they are.
    ready: (Commit, usize),
    /// The memory that a tree's records may take.
    spill_at: u64,
}

impl<P> Trees<P> {
    pub fn new(spill_at: u64) -> Self {
        Self { oldest: 0, open: VecDeque::new(), ready: Default::default(), spill_at }
    }

    /// A tree's first ack opens it. Trees are numbered from 0.
    pub fn ack(&mut self, tree: u64, edges: u64, commit: Commit, parked: Option<P>) {
        let at = (tree - self.oldest) as usize;
        if at == self.open.len() {
            let (commit, parked) = Default::default();
            self.open.push_back(Tree { edges: 0, commit, parked, is_spilling: false, too_large: None });
        }
        let tree = &mut self.open[at];
        tree.edges ^= edges;
        tree.commit.extend(commit);
        tree.parked.extend(parked);
    }

    pub fn advance(&mut self, edge: u64) -> Option<Next<P>> {
        // While the store is behind, what is complete must not pile up.
        while self.ready.0.bytes() <= 2 * self.spill_at && self.ready.0.spilled.is_empty() {
            let tree = self.open.front_mut().filter(|tree| tree.edges == 0 && !tree.is_spilling)?;
            if tree.parked.is_empty() {
                if !tree.commit.spilled.is_empty() && self.ready.1 > 0 {
                    return None;
                }
                self.ready.0.extend(take(&mut tree.commit));
                self.ready.1 += 1;
                self.open.pop_front();
                self.oldest += 1;
                continue;
            }
            let is_large = tree.commit.bytes() > self.spill_at || tree.commit.events.len() > EVENTS_IN_MEMORY;
            if is_large && tree.too_large.is_none() {
                tree.is_spilling = true;
                let Commit { spilled, appends, events, .. } = &mut tree.commit;
                let (spilled, appends, events) = (take(spilled), take(appends), take(events));
                return Some(Next::Spill(Commit { spilled, appends, events, ..Commit::default() }));
            }
            tree.edges ^= edge;
            let parked = tree.parked.pop()?;
            return Some(Next::Resume { tree: self.oldest, parked, too_large: tree.too_large.clone() });
        }
        None
    }

    pub fn spilled(&mut self, commit: Commit, too_large: Option<String>) {
        let tree = self.open.front_mut().expect("a spilling tree stays open");
        tree.commit.extend(commit);
        (tree.is_spilling, tree.too_large) = (false, too_large);
    }

    pub fn ready(&self) -> Option<&Commit> {
        (self.ready.1 > 0).then_some(&self.ready.0)
    }

    /// The complete trees as one commit, and how many they are.
    pub fn take_ready(&mut self) -> Option<(Commit, usize)> {
        (self.ready.1 > 0).then(|| take(&mut self.ready))
    }
}

/// A huge record whose parts are all dropped leaves events and no records.
const EVENTS_IN_MEMORY: usize = 4096;

#[cfg(test)]
#[path = "trees_tests.rs"]
mod tests;
