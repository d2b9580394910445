//! What stands between a processor and the engine: credits, retries, caught panics and stopping.

pub mod inbox;
pub mod instance;
mod screen;
pub mod sink;
pub mod source;
pub mod stateful;
pub mod transform;

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::time::timeout;
use weirgate_core::Monitor;
use weirgate_store::{Key, Store};

use crate::root::{Commits, Root};
use crate::run::Pacer;
use crate::wiring::{Inlet, Outlets};

/// How long a stopping root waits for its open trees, which a full queue could hold for ever.
const COMMIT_GRACE: Duration = Duration::from_secs(2);
const CLOSE_GRACE: Duration = Duration::from_secs(1);

/// A processor's place in the current version of the flow.
#[derive(Clone)]
pub struct Place {
    pub outlets: Arc<Outlets>,
    /// How records reach the processor itself. A source has no way in.
    pub inlet: Option<Inlet>,
    /// An operator has stopped it, or a transform that it feeds.
    pub is_held: bool,
    /// It is about to leave the flow, and must pass on what it holds.
    pub is_leaving: bool,
    /// The job has delivered everything, and its sinks are to finish.
    pub is_finishing: bool,
    /// For a stateful transform, the roots that its records come by, the furthest first.
    pub upstream: Vec<Commits>,
}

/// What every root's shell has.
pub struct Harness {
    /// The owner of its state, or the queue that it reads.
    pub key: Key,
    pub root: Root,
    pub store: Store,
    /// The controller sends a new place at each change of the flow, and hangs up to stop the shell.
    pub place: watch::Receiver<Place>,
    /// Tells the controller that all before the end of the stream is committed.
    pub on_end: Box<dyn Fn()>,
    /// Tells the controller that a sink has finished.
    pub on_finish: Box<dyn Fn()>,
    pub pacer: Rc<Pacer>,
}

impl Harness {
    fn outlets(&self) -> Arc<Outlets> {
        self.place.borrow().outlets.clone()
    }

    /// Gives `None` if the shell is told to stop first.
    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut place = self.place.clone();
        tokio::select! {
            biased;
            () = async { while place.changed().await.is_ok() {} } => None,
            done = work => Some(done),
        }
    }

    async fn until_let_go(&self) {
        self.until(|place| !place.is_held).await;
    }

    async fn until(&self, holds: fn(&Place) -> bool) {
        if !holds(&self.place.borrow()) && self.place.clone().wait_for(holds).await.is_err() {
            std::future::pending().await
        }
    }

    async fn let_trees_commit(&self) {
        _ = timeout(COMMIT_GRACE, self.root.all_committed()).await;
    }
}

/// The pause before a processor that has failed is opened again.
#[derive(Default)]
struct Backoff {
    failures: u32,
}

impl Backoff {
    async fn after(&mut self, error: anyhow::Error, monitor: &Monitor) {
        monitor.report(&error);
        monitor.set_problem(Some(format!("{error:#}")));
        let pause = Duration::from_millis(100 << self.failures.min(8));
        self.failures += 1;
        tokio::time::sleep(pause).await;
    }

    fn succeeded(&mut self, monitor: &Monitor) {
        if std::mem::take(&mut self.failures) > 0 {
            monitor.set_problem(None);
        }
    }
}

fn panic_error(panic: Box<dyn Any + Send>) -> anyhow::Error {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    anyhow!("the processor panicked: {}", message.unwrap_or("no message"))
}

pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(panic_error(panic)))
}

async fn guarded_future<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(|waker| guarded(|| Ok(work.as_mut().poll(waker))).unwrap_or_else(|panic| Poll::Ready(Err(panic)))).await
}

async fn close(closing: impl Future<Output = ()>) {
    let closed = async {
        closing.await;
        Ok(())
    };
    _ = timeout(CLOSE_GRACE, guarded_future(closed)).await;
}
