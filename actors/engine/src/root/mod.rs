//! The actor of a root: it collects the acks of its trees, commits them in order, and gives credit back.

mod credit;
mod trees;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, WrapFuture};
use weirgate_core::Record;
use weirgate_core::session::{Effects, Lane, Output, Route};
use weirgate_store::{Commit, Key, Release, SpillVerdict, Store, failpoint, one_way_messages};

use self::credit::{Credit, Loan};
use self::trees::{Next, Trees};
use crate::wiring::{Anchor, Outlets, Step, new_edge};

const SPILL_RETRY: Duration = Duration::from_secs(1);

/// One step of a tree is done.
pub struct Ack {
    pub tree: u64,
    pub edges: u64,
    pub commit: Commit,
    pub parked: Option<Parked>,
}

/// The rest of a split.
pub struct Parked {
    pub outlets: Arc<Outlets>,
    pub output: Output,
}

/// Records to pass on in a tree of their own if there is credit, and to shed if not.
pub struct Unanchored(pub Arc<Outlets>, pub Lane);

/// Gives up the open trees. None of them has been acknowledged to its sender.
struct Abandon;

one_way_messages!(Ack, Unanchored, Abandon);

/// What the actor shares with the task that feeds it.
struct Shared {
    credit: Credit,
    next_tree: Cell<u64>,
}

impl Shared {
    fn open_tree(&self, root: Addr<RootActor>, loan: Loan) -> Step {
        self.credit.lend(loan);
        Step::new(Anchor { root, tree: self.next_tree.replace(self.next_tree.get() + 1) }, 0)
    }
}

pub struct RootActor {
    shared: Rc<Shared>,
    trees: Trees<Parked>,
    is_committing: bool,
    store: Store,
}

impl Actor for RootActor {
    type Context = Context<Self>;
}

impl RootActor {
    fn advance(&mut self, context: &mut Context<Self>) {
        let edge = new_edge();
        match self.trees.advance(edge) {
            Some(Next::Resume { tree, mut parked, too_large }) => {
                too_large.into_iter().for_each(|reason| parked.output.abandon_split(reason));
                let mut step = Step::new(Anchor { root: context.address(), tree }, edge);
                // As a task, so that a long split leaves the thread to the others between chunks.
                actix::spawn(async move {
                    tokio::task::yield_now().await;
                    step.emit(&parked.outlets, parked.output);
                    step.send();
                });
            }
            Some(Next::Spill(commit)) => self.spill(commit, context),
            None => {}
        }
        if !self.is_committing
            && let Some((commit, trees)) = self.trees.take_ready()
        {
            self.commit(commit, trees, context);
            self.advance(context);
        }
    }

    fn commit(&mut self, commit: Commit, trees: usize, context: &mut Context<Self>) {
        self.is_committing = true;
        let store = self.store.clone();
        let committed = async move { store.commit(commit).await };
        context.spawn(committed.into_actor(self).map(move |committed, root, context| {
            // A closed store means that the agent is stopping: these trees stay unacknowledged.
            if committed.is_ok() {
                root.is_committing = false;
                root.advance(context);
                root.shared.credit.repay(trees);
                _ = failpoint::reach("root.after_ack");
            }
        }));
    }

    fn spill(&mut self, mut commit: Commit, context: &mut Context<Self>) {
        let store = self.store.clone();
        let spilled = async move {
            loop {
                let spilled = store.spill(commit).await.ok()?;
                match spilled.verdict {
                    SpillVerdict::Stored => return Some((spilled.commit, None)),
                    SpillVerdict::TooLarge(reason) => return Some((spilled.commit, Some(reason))),
                    SpillVerdict::TryLater => commit = spilled.commit,
                }
                tokio::time::sleep(SPILL_RETRY).await;
            }
        };
        context.spawn(spilled.into_actor(self).map(|spilled, root, context| {
            if let Some((commit, too_large)) = spilled {
                root.trees.spilled(commit, too_large);
                root.advance(context);
            }
        }));
    }
}

impl Handler<Ack> for RootActor {
    type Result = ();

    fn handle(&mut self, ack: Ack, context: &mut Context<Self>) {
        self.trees.ack(ack.tree, ack.edges, ack.commit, ack.parked);
        self.advance(context);
    }
}

impl Handler<Unanchored> for RootActor {
    type Result = ();

    fn handle(&mut self, Unanchored(outlets, lane): Unanchored, context: &mut Context<Self>) {
        if !self.shared.credit.is_available() {
            return outlets.context.monitor.count("shed", lane.records.len() as u64);
        }
        let mut step = self.shared.open_tree(context.address(), loan_for(&lane.records));
        step.fan_out(&outlets, Lane { route: Route::Anchored, ..lane });
        step.send();
    }
}

impl Handler<Abandon> for RootActor {
    type Result = ();

    fn handle(&mut self, _: Abandon, context: &mut Context<Self>) {
        context.terminate();
    }
}

fn loan_for(records: &[Record]) -> Loan {
    Loan { records: records.len() as u64, bytes: records.iter().map(Record::size).sum(), ..Loan::default() }
}

/// A shell's handle on its root. Dropping it abandons the trees that are still open.
pub struct Root {
    pub actor: Addr<RootActor>,
    shared: Rc<Shared>,
}

impl Root {
    /// `limit` is the smallest share among the queues that its trees end in.
    pub fn start(store: Store, limit: u64) -> Self {
        let max_bytes = (limit / 2).clamp(1, credit::MAX_BYTES);
        let shared = Rc::new(Shared { credit: Credit::new(max_bytes), next_tree: Cell::new(0) });
        let actor = RootActor { shared: shared.clone(), trees: Trees::new(max_bytes / 2), is_committing: false, store };
        Self { actor: actor.start(), shared }
    }

    /// Waits without limit: only outside work can time out.
    pub async fn credit(&self) {
        self.shared.credit.available().await;
    }

    pub async fn all_committed(&self) {
        self.shared.credit.all_repaid().await;
    }

    /// Opens a tree with what the root's own session did.
    pub fn emit(&self, outlets: &Arc<Outlets>, owner: &Key, effects: Effects, release: Option<Release>) {
        let (records, bytes) = effects.made;
        let mut step =
            self.shared.open_tree(self.actor.clone(), Loan { records, bytes, after_commit: effects.after_commit });
        step.commit.state = effects.state.into_iter().map(|change| (owner.clone(), change)).collect();
        step.commit.release = release;
        step.emit(outlets, effects.output);
        step.send();
    }

    /// Opens a tree for records that were read from a queue. The caller delivers them and sends the step.
    pub fn open_for(&self, records: &[Record], release: Release) -> Step {
        let mut step = self.shared.open_tree(self.actor.clone(), loan_for(records));
        step.commit.release = Some(release);
        step
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.actor.do_send(Abandon);
    }
}
