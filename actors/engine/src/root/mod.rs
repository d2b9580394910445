//! The actor of a root: it collects the acks of its trees, commits them in order, and gives credit back.

mod credit;
mod pace;
mod trees;

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use weirgate_core::Record;
use weirgate_core::record::Growth;
use weirgate_core::session::{Effects, Lane, Output, Route};
use weirgate_store::{Commit, Key, Release, SpillVerdict, Store, failpoint, one_way_messages};

use self::credit::{Credit, Loan};
use self::pace::{Pace, Way};
use self::trees::{Next, Trees};
use crate::run::Account;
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

/// Ends any gathering.
struct Hurry;

one_way_messages!(Ack, Unanchored, Abandon, Hurry);

/// What the actor shares with the task that feeds it.
struct Shared {
    credit: Credit,
    next_tree: Cell<u64>,
    /// Somebody waits for the trees before this one to be committed.
    hurried_until: Cell<u64>,
}

impl Shared {
    fn is_hurried(&self) -> bool {
        self.next_tree.get() - self.credit.open_trees() < self.hurried_until.get()
    }

    fn open_tree(&self, root: Addr<RootActor>, loan: Loan) -> Step {
        self.credit.lend(loan);
        Step::new(Anchor { root, tree: self.next_tree.replace(self.next_tree.get() + 1) }, 0)
    }
}

/// A commit whose sender is not yet answered.
struct Unanswered {
    trees: usize,
    bytes: u64,
    is_safe: bool,
}

pub struct RootActor {
    shared: Rc<Shared>,
    trees: Trees<Parked>,
    /// The store has not yet given the last commit its place.
    is_committing: bool,
    unanswered: VecDeque<Unanswered>,
    answered: usize,
    pace: Pace,
    gathering: Option<SpawnHandle>,
    /// Only in a job.
    account: Option<Account>,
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
        let Some(ready) = self.trees.ready().filter(|_| !self.is_committing) else { return };
        let (now, bytes) = (Instant::now(), ready.bytes());
        let way = match self.store.spares_flash() {
            false => Way::Store,
            true => {
                let may_gather = !self.shared.is_hurried() && self.shared.credit.is_available();
                // A job's totals need a write in any case.
                self.pace.choose(ready, self.account.is_none(), may_gather, now)
            }
        };
        if let Way::Gather(wait) = way {
            self.gathering.get_or_insert_with(|| context.notify_later(Hurry, wait));
            return;
        }
        let Some((commit, trees)) = self.trees.take_ready() else { return };
        let has_gathered = self.gathering.take().is_some_and(|timer| context.cancel_future(timer));
        self.is_committing = true;
        self.unanswered.push_back(Unanswered { trees, bytes, is_safe: false });
        let number = self.answered + self.unanswered.len() - 1;
        if let Way::Offer = way {
            self.offer(commit, number, context);
        } else {
            self.pace.note_stored(bytes, has_gathered && trees == 1, now);
            self.commit(commit, number, context);
        }
        self.advance(context);
    }

    fn offer(&mut self, commit: Commit, number: usize, context: &mut Context<Self>) {
        let store = self.store.clone();
        let offered = async move { store.offer(commit).await };
        context.spawn(offered.into_actor(self).map(move |offered, root, context| match offered {
            Ok(Ok(safe)) => {
                context.spawn(safe.into_actor(root).map(move |safe, root, _| _ = safe.map(|()| root.answer(number))));
                root.is_committing = false;
                root.advance(context);
            }
            Ok(Err(commit)) => {
                root.pace.note_refusal(Instant::now());
                root.pace.note_stored(commit.bytes(), false, Instant::now());
                root.commit(*commit, number, context);
            }
            Err(_) => {}
        }));
    }

    /// Senders are answered in order, though two sinks may deliver out of it.
    fn answer(&mut self, number: usize) {
        self.unanswered[number - self.answered].is_safe = true;
        while let Some(Unanswered { trees, bytes, .. }) = self.unanswered.pop_front_if(|it| it.is_safe) {
            self.answered += 1;
            self.pace.note_answer(Instant::now());
            self.shared.credit.repay(trees, bytes);
            _ = failpoint::reach("root.after_ack");
        }
    }

    fn commit(&mut self, mut commit: Commit, number: usize, context: &mut Context<Self>) {
        let (store, entry) = (self.store.clone(), self.account.as_ref().map(|account| account.enter(&mut commit)));
        let committed = async move { store.commit(commit).await };
        context.spawn(committed.into_actor(self).map(move |committed, root, context| {
            // A closed store means that the agent is stopping: these trees stay unacknowledged.
            if committed.is_ok() {
                if let Some((account, entry)) = root.account.as_ref().zip(entry) {
                    account.settle(entry);
                }
                root.is_committing = false;
                root.answer(number);
                root.advance(context);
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
        if ack.commit.is_awaited {
            self.pace.note_arrival(Instant::now());
        }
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

impl Handler<Hurry> for RootActor {
    type Result = ();

    fn handle(&mut self, _: Hurry, context: &mut Context<Self>) {
        // A sender that has gone on sending may be kept waiting for longer.
        if self.trees.ready().is_some_and(|ready| ready.is_awaited) {
            self.gathering.take().inspect(|timer| _ = context.cancel_future(*timer));
        }
        self.advance(context);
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

/// Lets one wait for a root's commits.
#[derive(Clone)]
pub struct Commits {
    actor: Addr<RootActor>,
    shared: Rc<Shared>,
}

impl Commits {
    /// Ends any gathering, and waits for the trees that are open now. False if there were none.
    pub async fn hurry(&self) -> bool {
        let Shared { credit, next_tree, hurried_until } = &*self.shared;
        let (until, were_open) = (next_tree.get(), credit.open_trees() > 0);
        if were_open {
            hurried_until.set(until);
            self.actor.do_send(Hurry);
            credit.wait_until(|| next_tree.get() - credit.open_trees() >= until).await;
        }
        were_open
    }
}

/// A shell's handle on its root. Dropping it abandons the trees that are still open.
pub struct Root {
    pub actor: Addr<RootActor>,
    shared: Rc<Shared>,
}

impl Root {
    /// `limit` is the smallest share among the queues that its trees end in.
    pub fn start(store: Store, limit: u64, growth: Growth, account: Option<Account>) -> Self {
        let max_bytes = (limit / 2).clamp(1, credit::MAX_BYTES);
        let shared = Rc::new(Shared {
            credit: Credit::new(max_bytes, growth),
            next_tree: Cell::new(0),
            hurried_until: Cell::new(0),
        });
        let actor = RootActor {
            shared: shared.clone(),
            trees: Trees::new(max_bytes / 2),
            is_committing: false,
            unanswered: VecDeque::new(),
            answered: 0,
            pace: Pace::default(),
            gathering: None,
            account,
            store,
        };
        Self { actor: actor.start(), shared }
    }

    /// Waits without limit: only outside work can time out.
    pub async fn credit(&self) {
        self.shared.credit.available().await;
    }

    pub fn commits(&self) -> Commits {
        Commits { actor: self.actor.clone(), shared: self.shared.clone() }
    }

    pub async fn all_committed(&self) {
        while self.commits().hurry().await {}
    }

    /// Opens a tree with what the root's own session did.
    pub fn emit(&self, outlets: &Arc<Outlets>, owner: &Key, effects: Effects, release: Option<Release>) {
        let (records, bytes) = effects.made;
        let mut step =
            self.shared.open_tree(self.actor.clone(), Loan { records, bytes, after_commit: effects.after_commit });
        step.commit.state = effects.state.into_iter().map(|change| (owner.clone(), change)).collect();
        (step.commit.release, step.commit.is_awaited) = (release, effects.is_awaited);
        step.commit.is_urgent = effects.is_urgent;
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
