//! The three kinds of processor. A shell in the engine gives each its credits, retries, metrics and provenance.
//!
//! After an error or a panic the shell rolls the session back, drops the processor and opens a new one, so
//! whatever a processor keeps in memory must be rebuildable from its stored state.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use crate::record::{BatchSize, Growth};
use crate::{Clock, Importer, Map, Moment, Monitor, Parcel, Record, Session, Settings, Text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    More,
    /// This was the last batch: the end of the stream follows it.
    End,
}

/// Sources and sinks all run on one thread, and must not block it for long.
/// All those of a flow are opened before any task that one of them spawned gets to run.
pub trait Source: Sized + 'static {
    type Settings: Settings;

    /// Must not wait for the network. The session gives the stored state and the context.
    fn open(settings: Arc<Self::Settings>, session: &Session) -> Result<Self>;

    /// Waits for input, then puts what is there into the session, until it [is full](Session::is_full).
    /// It is called only while there is credit, and again before the last batch has been committed.
    /// When the agent stops, the future is dropped and the session rolled back.
    fn read(&mut self, session: &mut Session) -> impl Future<Output = Result<Progress>>;

    /// Called under a deadline, after the last commit and its [`Session::after_commit`] actions.
    fn close(self) -> impl Future<Output = ()> {
        async {}
    }
}

/// Names records that a transform holds back, such as a key's open window, for as long as it does.
pub type Holding = (u128, i64);

pub trait Transform: Sized + 'static {
    type Settings: Settings;

    /// A stateful transform reads a stored queue of its own, so that its state and position commit together.
    const STATEFUL: bool = false;

    fn open(settings: Arc<Self::Settings>, session: &Session) -> Result<Self>;

    /// Gets every record of the session and gives each an outcome. A bad record is [failed](Session::fail).
    /// After an error or a panic the batch is redone a record at a time, and the guilty one fails.
    fn process(&mut self, session: &mut Session) -> Result<()>;

    /// Says how many of the records that wait in a stateful transform's queue `process` is to get now. With 0 they
    /// stay there until it is [due](Self::due). It may wait for outside work, and is dropped when the agent stops.
    /// An error is an outage: no record fails, and the transform is opened again after a pause.
    fn admit(&mut self, waiting: &[Record], _session: &mut Session) -> impl Future<Output = Result<usize>> {
        async { Ok(waiting.len()) }
    }

    /// When a stateful transform next has something to do. A timer is durable if this follows from the state.
    fn due(&self) -> Option<Moment> {
        None
    }

    /// Does what is due. It is called only while no record waits, so `process` must first do what fell due before
    /// the [moment](Session::moment_of) of each record.
    fn wake(&mut self, _session: &mut Session) -> Result<()> {
        Ok(())
    }

    /// Emits what a stateful transform still holds when its input has ended. It is called until it gives the end.
    fn flush(&mut self, _session: &mut Session) -> Result<Progress> {
        Ok(Progress::End)
    }

    /// What its state holds of records that it has taken and not passed on.
    fn holdings(&mut self, _session: &Session) -> Vec<Holding> {
        Vec::new()
    }
}

pub trait Sink: Sized + 'static {
    type Settings: Settings;

    /// Must not wait for the network.
    fn open(settings: Arc<Self::Settings>, context: &Context) -> Result<Self>;

    /// Where records go, for provenance. It must hold no secret.
    fn destination(&self) -> Text;

    /// Waits until records can be sent, and says how many at most. The future may be dropped at any point.
    fn ready(&mut self) -> impl Future<Output = Result<usize>> {
        async { Ok(usize::MAX) }
    }

    /// Sends a parcel. It may return first and settle the records later, which keeps a window full.
    /// After an error, all that is undecided is sent again, with back-off.
    fn send(&mut self, parcel: Parcel) -> impl Future<Output = Result<()>>;

    /// Called when its input has ended: what it holds back for others to join is to go now.
    fn flush(&mut self) {}

    /// Called when the flow is a job, all its streams have ended within the error limits, and no crash can send a
    /// record again. The job is finished only once this has succeeded. After an error the sink is opened anew and
    /// asked again, with back-off, and so it is after a crash, in the same [run](Context::run).
    fn finish(&mut self) -> impl Future<Output = Result<()>> {
        async { Ok(()) }
    }

    /// Called under a deadline.
    fn close(self) -> impl Future<Output = ()> {
        async {}
    }
}

/// What a flow may know of the device it runs on.
#[derive(Clone, Debug, Default)]
pub struct Device {
    pub id: Text,
    pub labels: Map,
    pub vars: Map,
    /// The name of the cluster that it is a node of.
    pub cluster: Option<Text>,
}

/// Names one run of a flow. It is the same after a kill, a stop, a failure or a reload, and new after a job has
/// finished and after `--restart`. No other flow or data folder has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunId(pub u64);

impl std::fmt::Display for RunId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

/// A processor's surroundings.
#[derive(Clone)]
pub struct Context {
    pub name: Text,
    /// With its flow's name in front, unless that is the main flow. No other processor of the agent has it.
    pub full_name: Text,
    pub device: Arc<Device>,
    pub clock: Clock,
    pub monitor: Monitor,
    pub importer: Importer,
    pub run: RunId,
    /// The flow ends by itself, and its run with it.
    pub is_job: bool,
    /// What a source fills a batch to. A job's rate limit makes it small.
    pub batch: BatchSize,
    pub growth: Growth,
}

impl Context {
    /// This thread's one `T`. It outlives processors, so they can share links and buses through it.
    pub fn pool<T: Default + 'static>(&self) -> Rc<T> {
        thread_local!(static POOLS: RefCell<HashMap<TypeId, Rc<dyn Any>>> = RefCell::default());
        let pool = POOLS
            .with_borrow_mut(|pools| pools.entry(TypeId::of::<T>()).or_insert_with(|| Rc::new(T::default())).clone());
        pool.downcast().expect("pools are keyed by their type")
    }
}
