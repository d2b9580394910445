//! The flow controller: the actor that starts, changes and stops a flow, on the flow's own thread.

mod kept_state;
mod running;
mod switches;

use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, Arbiter, AsyncContext, Context, Handler};
use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, oneshot, watch};
use tokio::task::JoinHandle;
use weirgate_core::monitor::Snapshot;
use weirgate_core::registry::OpenSource;
use weirgate_core::{Clock, Device, Record, Text};
use weirgate_store::{Store, one_way_messages};

use self::running::Running;
use crate::{Plan, RunStatus, Tap};

/// Records put into the queue `NAME.retry` are fed to the processor `NAME`.
pub const RETRY_SUFFIX: &str = ".retry";

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct FlowStatus {
    pub flow_version: u64,
    pub processors: Vec<ProcessorStatus>,
    /// Only for a job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProcessorStatus {
    pub name: Text,
    #[serde(rename = "type")]
    pub kind: Text,
    /// Its stream has ended.
    pub ended: bool,
    /// An operator has stopped it.
    #[serde(default)]
    pub stopped: bool,
    /// It passes nothing on, because it or a transform that it feeds is stopped.
    #[serde(default)]
    pub held: bool,
    #[serde(flatten)]
    pub figures: Snapshot,
}

/// The handle on a flow controller. It can be used from any thread.
#[derive(Clone)]
pub struct Engine {
    controller: Addr<Controller>,
    thread: actix::ArbiterHandle,
    finished: watch::Receiver<bool>,
}

impl Engine {
    /// Starts the flow's thread, with no flow on it yet. Needs a running actix system.
    pub fn start(store: Store, device: Arc<Device>, clock: Clock) -> Self {
        Self::start_on(Arbiter::new().handle(), store, device, clock)
    }

    /// An engine for another flow on the same thread, so that the two share their links. [Close](Self::close) it.
    pub fn beside(&self, store: Store, device: Arc<Device>, clock: Clock) -> Self {
        Self::start_on(self.thread.clone(), store, device, clock)
    }

    /// Stops the flow, and then its controller.
    pub async fn close(self) -> Result<()> {
        self.stop().await.map(|_| self.controller.do_send(Close))
    }

    fn start_on(thread: actix::ArbiterHandle, store: Store, device: Arc<Device>, clock: Clock) -> Self {
        let (finish, finished) = watch::channel(false);
        let controller = Controller::start_in_arbiter(&thread, move |context| {
            Controller(Rc::new(Mutex::new(Running::new(store, device, clock, context.address(), finish))))
        });
        Self { controller, thread, finished }
    }

    /// Makes `plan` the running flow. Sources and sinks whose settings are unchanged keep running, and queues and
    /// state outlive the change. It never waits for a sink to drain.
    pub async fn apply(&self, plan: Plan) -> Result<()> {
        self.ask(|reply| Order::Apply(Box::new(plan), reply)).await?
    }

    /// A stopped sink or stateful transform lets its queue fill. Any other processor holds its sources back.
    pub async fn set_stopped(&self, processor: Text, is_stopped: bool) -> Result<()> {
        self.ask(|reply| Order::SetStopped(processor, is_stopped, reply)).await?
    }

    /// Copies what leaves a processor by one port or by all, or what reaches a sink.
    pub async fn tap(&self, processor: Text, port: Option<Text>) -> Result<Arc<Tap>> {
        self.ask(|reply| Order::Tap(processor, port, reply)).await?.context("the flow has no such processor")
    }

    /// A sample of what each source has emitted lately, oldest first.
    pub async fn recent_input(&self) -> Result<Vec<(Text, Vec<Record>)>> {
        self.ask(Order::RecentInput).await
    }

    /// Starts feeding any retry queue that has been given records.
    pub async fn feed_retries(&self) -> Result<()> {
        self.ask(Order::FeedRetries).await?
    }

    /// Runs each of these beside the named source, whose readers get its records, until it ends or the flow changes.
    pub async fn run_errands(&self, errands: Vec<(Text, OpenSource)>) -> Result<()> {
        for errand in self.ask(|reply| Order::RunErrands(errands, reply)).await? {
            errand.await?;
        }
        Ok(())
    }

    pub async fn status(&self) -> Result<FlowStatus> {
        self.ask(Order::Status).await
    }

    /// Resolves when the flow is a job and is over: every sink has finished, or it has a [failure](RunStatus::failure).
    pub async fn finished(&self) {
        if self.finished.clone().wait_for(|finished| *finished).await.is_err() {
            std::future::pending().await
        }
    }

    pub fn is_finished(&self) -> bool {
        *self.finished.borrow()
    }

    /// Intake stops, open trees commit, and what is unsent stays in its queue. It takes a few seconds at most.
    pub async fn stop(&self) -> Result<FlowStatus> {
        self.ask(Order::Stop).await
    }

    /// Runs a task on the thread of the sources and sinks, where their links are pooled.
    pub async fn on_flow_thread<T, F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.thread.spawn_fn(move || drop(actix::spawn(async move { _ = reply.send(task().await) })));
        answer.await.ok().context("the flow's thread has stopped")
    }

    async fn ask<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Order) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.controller.do_send(order(reply));
        answer.await.ok().context("the flow controller has stopped")
    }
}

enum Order {
    Apply(Box<Plan>, oneshot::Sender<Result<()>>),
    FeedRetries(oneshot::Sender<Result<()>>),
    RunErrands(Vec<(Text, OpenSource)>, oneshot::Sender<Vec<JoinHandle<()>>>),
    SetStopped(Text, bool, oneshot::Sender<Result<()>>),
    Tap(Text, Option<Text>, oneshot::Sender<Option<Arc<Tap>>>),
    RecentInput(oneshot::Sender<Vec<(Text, Vec<Record>)>>),
    Status(oneshot::Sender<FlowStatus>),
    Stop(oneshot::Sender<FlowStatus>),
    /// The root with this serial number has committed all before the end of its stream.
    Ended(u64),
    SinkFinished(u64),
    TooManyErrors,
}

struct Close;

one_way_messages!(Order, Close);

/// Orders wait for each other in turn, since actix runs asynchronous handlers side by side.
struct Controller(Rc<Mutex<Running>>);

impl Actor for Controller {
    type Context = Context<Self>;
}

impl Handler<Close> for Controller {
    type Result = ();

    fn handle(&mut self, _: Close, context: &mut Context<Self>) {
        context.stop();
    }
}

impl Handler<Order> for Controller {
    type Result = ();

    fn handle(&mut self, order: Order, _: &mut Context<Self>) {
        let running = self.0.clone();
        actix::spawn(async move {
            let mut running = running.lock().await;
            match order {
                Order::Apply(plan, reply) => _ = reply.send(running.apply(*plan).await),
                Order::FeedRetries(reply) => _ = reply.send(running.feed_retries().await),
                Order::RunErrands(errands, reply) => _ = reply.send(running.start_errands(errands)),
                Order::SetStopped(name, is_stopped, reply) => {
                    _ = reply.send(running.set_stopped(name, is_stopped).await)
                }
                Order::Tap(name, port, reply) => _ = reply.send(running.tap(&name, port)),
                Order::RecentInput(reply) => _ = reply.send(running.recent_input()),
                Order::Status(reply) => _ = reply.send(running.status()),
                Order::Stop(reply) => _ = reply.send(running.stop().await),
                Order::Ended(serial) => running.ended(serial).await,
                Order::SinkFinished(serial) => running.sink_finished(serial).await,
                Order::TooManyErrors => _ = running.stop_if_failed(false).await,
            }
        });
    }
}
