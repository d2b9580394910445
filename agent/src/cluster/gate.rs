//! Stands between the engine and each source, and opens the source only while this node may run it.
//!
//! - The lease is looked at before each poll of the source, so one that wakes from a freeze starts nothing new.
//! - A source's state bears the token of the term in which it was taken from the cluster. If the cluster's position
//!   has the same, no other node has moved it, and this node goes on from its own, which may be further. What lies
//!   between the two is in its own queues.

use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use weirgate_core::registry::{AnySource, LocalFuture, OpenSource, Opener};
use weirgate_core::session::State;
use weirgate_core::{Monitor, Progress, Session, Text};
use weirgate_engine::{Engine, Plan};
use weirgate_net::Task;

use super::Cluster;

const TOKEN_KEY: &str = "\u{1}term";
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);

/// A monotonic clock that also counts the time in which the machine is suspended.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// A source's state, as it goes to the cluster.
#[derive(Serialize, Deserialize)]
pub struct Position {
    kind: String,
    state: Vec<(Text, Vec<u8>)>,
}

impl Position {
    pub fn of(kind: &str, state: &State) -> Self {
        Self { kind: kind.into(), state: state.iter().map(|(key, value)| (key.clone(), value.to_vec())).collect() }
    }

    pub fn is_blank(&self) -> bool {
        self.state.iter().all(|(key, _)| key == TOKEN_KEY)
    }

    fn token(&self) -> Option<&[u8]> {
        self.state.iter().find(|(key, _)| key == TOKEN_KEY).map(|(_, token)| &token[..])
    }
}

/// One stretch of being primary.
pub struct Term {
    pub token: String,
    /// By source, as they were at its start.
    pub positions: HashMap<Text, Position>,
    /// The sources that have committed since the cluster was last told their position.
    pub moved: watch::Sender<BTreeSet<Text>>,
}

impl Term {
    /// False for a state from before this term that another primary has overtaken.
    pub fn has_prepared(&self, source: &str, own: &Position) -> bool {
        let is_same_line = |told: &Position| told.kind == own.kind && told.token() == own.token();
        own.token() == Some(self.token.as_bytes()) || self.positions.get(source).is_some_and(is_same_line)
    }

    fn prepare(&self, kind: &str, session: &mut Session) {
        let source = &session.context().name;
        if self.has_prepared(source, &Position::of(kind, session.state())) {
            return;
        }
        if let Some(position) = self.positions.get(source).filter(|it| it.kind == kind) {
            let stale: Vec<_> = session.state().iter().map(|(key, _)| key.clone()).collect();
            stale.iter().for_each(|key| session.remove_state(key));
            position.state.iter().for_each(|(key, value)| session.set_state(key, value.clone()));
        }
        session.set_state(TOKEN_KEY, self.token.clone());
    }
}

#[derive(Clone, Default)]
struct Passage {
    /// The node is being offloaded.
    is_shut: bool,
    /// With the end of its lease.
    term: Option<(Arc<Term>, Duration)>,
}

#[derive(Clone, Default)]
pub struct Gate(watch::Sender<Passage>);

impl Gate {
    pub fn set_term(&self, term: Option<(Arc<Term>, Duration)>) {
        self.0.send_modify(|passage| passage.term = term);
    }

    pub fn set_shut(&self, is_shut: bool) {
        self.0.send_modify(|passage| passage.is_shut = is_shut);
    }

    pub fn has_lease(&self) -> bool {
        self.pass(true).is_some()
    }

    fn pass(&self, needs_lease: bool) -> Option<Pass> {
        let Passage { is_shut, term } = &*self.0.borrow();
        match term {
            _ if *is_shut => None,
            _ if !needs_lease => Some(Pass(None)),
            Some((term, end)) if now() < *end => Some(Pass(Some(term.clone()))),
            _ => None,
        }
    }

    async fn until<T>(&self, needs_lease: bool, found: impl Fn(Option<Pass>) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(found) = found(self.pass(needs_lease)) {
                return found;
            }
            let left = self.0.borrow().term.as_ref().and_then(|(_, end)| end.checked_sub(now()));
            _ = tokio::time::timeout(left.unwrap_or(Duration::MAX), changes.changed()).await;
        }
    }
}

/// Leave to run: in this term, or for a source that needs none.
#[derive(Clone)]
struct Pass(Option<Arc<Term>>);

impl PartialEq for Pass {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Cluster {
    /// Has the engine run a plan with its sources behind the gate.
    pub async fn run(&self, plan: &Plan, engine: &Engine) -> Result<()> {
        let (mut plan, is_offloading) = (plan.clone(), self.is_offloading());
        engine.on_flow_thread(async move || weirgate_mqtt::leave_groups(is_offloading)).await?;
        // An `mqtt_in` that all nodes run must stay open to take what the broker still has. It leaves its group instead.
        for step in plan.steps.iter_mut().filter(|step| step.runs_on_primary || step.kind != "mqtt_in") {
            let Opener::Source(open) = step.opener.clone() else { continue };
            let guard = Guard { gate: self.gate.clone(), needs_lease: step.runs_on_primary, kind: step.kind, open };
            step.opener = Opener::Source(Arc::new(move |session| Ok(Box::new(Gated::new(guard.clone(), session)))));
        }
        engine.apply(plan).await
    }
}

#[derive(Clone)]
struct Guard {
    gate: Gate,
    needs_lease: bool,
    kind: &'static str,
    open: OpenSource,
}

impl Guard {
    async fn granted(&self) -> Pass {
        self.gate.until(self.needs_lease, |pass| pass).await
    }

    async fn withdrawn(&self, pass: &Pass) {
        self.gate.until(self.needs_lease, |now| (now.as_ref() != Some(pass)).then_some(())).await;
    }
}

type Slot = Option<Box<dyn AnySource>>;

struct Gated {
    guard: Guard,
    /// The one that the state has been prepared for.
    pass: Option<Pass>,
    source: Rc<Mutex<Slot>>,
    /// Closes the source while nothing reads it, as behind a full queue.
    _closer: Task,
}

async fn shut(slot: &mut Slot, monitor: &Monitor) {
    if let Some(source) = slot.take() {
        _ = tokio::time::timeout(CLOSE_PATIENCE, source.close()).await;
        monitor.set_problem(None);
    }
}

impl Gated {
    fn new(guard: Guard, session: &Session) -> Self {
        let (source, monitor) = (Rc::new(Mutex::new(None)), session.context().monitor.clone());
        let (watched, slot) = (guard.clone(), source.clone());
        let closer = Task::spawn(async move {
            loop {
                watched.withdrawn(&watched.granted().await).await;
                // One that is being read is closed by its reader.
                if let Ok(mut slot) = slot.try_lock() {
                    shut(&mut slot, &monitor).await;
                }
            }
        });
        Self { guard, pass: None, source, _closer: closer }
    }

    async fn next(&mut self, session: &mut Session) -> Result<Progress> {
        let (guard, monitor) = (&self.guard, session.context().monitor.clone());
        loop {
            let pass = guard.granted().await;
            let mut slot = self.source.lock().await;
            let progress = match &pass.0 {
                // This is committed by itself, so that no rollback brings the stale state back.
                Some(term) if self.pass.as_ref() != Some(&pass) => {
                    shut(&mut slot, &monitor).await;
                    term.prepare(guard.kind, session);
                    self.pass = Some(pass.clone());
                    Some(Ok(Progress::More))
                }
                _ => read_while_allowed(guard, &pass, &mut slot, session).await,
            };
            let Some(progress) = progress else {
                session.rollback();
                shut(&mut slot, &monitor).await;
                continue;
            };
            if let Some(term) = pass.0 {
                let name = session.context().name.clone();
                session.tidy_after_commit(move || _ = term.moved.send_if_modified(|moved| moved.insert(name)));
            }
            return progress;
        }
    }
}

async fn read_while_allowed(
    guard: &Guard,
    pass: &Pass,
    slot: &mut Slot,
    session: &mut Session,
) -> Option<Result<Progress>> {
    let mut reading = std::pin::pin!(async {
        let source = match slot {
            Some(source) => source,
            None => slot.insert((guard.open)(session)?),
        };
        source.read(session).await
    });
    let allowed = poll_fn(|context| match guard.gate.pass(guard.needs_lease) {
        Some(now) if now == *pass => reading.as_mut().poll(context).map(Some),
        _ => Poll::Ready(None),
    });
    tokio::select! {
        biased;
        progress = allowed => progress,
        () = guard.withdrawn(pass) => None,
    }
}

impl AnySource for Gated {
    fn read<'a>(&'a mut self, session: &'a mut Session) -> LocalFuture<'a, Result<Progress>> {
        Box::pin(self.next(session))
    }

    fn close(self: Box<Self>) -> LocalFuture<'static, ()> {
        Box::pin(async move {
            let source = self.source.lock().await.take();
            if let Some(source) = source {
                source.close().await;
            }
        })
    }
}

impl Drop for Gated {
    /// At once, since the source that is opened next may need its port.
    fn drop(&mut self) {
        _ = self.source.try_lock().map(|mut slot| slot.take());
    }
}
