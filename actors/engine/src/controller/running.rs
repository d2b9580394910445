//! The actors and tasks of the running flow, and how they are brought in line with a plan.

use std::collections::HashMap;
use std::sync::Arc;

use actix::{Actor, Addr, Arbiter};
use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tracing::Instrument;
use weirgate_core::registry::{Opener, Role};
use weirgate_core::session::State;
use weirgate_core::{Clock, Context, Device, Importer, Monitor, Port, Record, Session, Text};
use weirgate_store::{Commit, DEAD_LETTERS, Key, Store};

use super::switches::Switches;
use super::{Controller, FlowStatus, Order, ProcessorStatus, RETRY_SUFFIX, kept_state};
use crate::plan::Step;
use crate::root::Root;
use crate::shells::instance::Instance;
use crate::shells::transform::TransformShell;
use crate::shells::{Harness, Place, inbox, sink, source, stateful};
use crate::wiring::{Inlet, Outlets};
use crate::{Plan, Tap};

/// The shell of one root.
struct Shell {
    serial: u64,
    processor: Text,
    /// It feeds the processor its retried dead letters, and is not the processor's own root.
    feeds_retries: bool,
    has_ended: bool,
    place: watch::Sender<Place>,
    task: JoinHandle<()>,
}

pub struct Running {
    plan: Option<Arc<Plan>>,
    wired: HashMap<Text, Place>,
    shells: Vec<Shell>,
    next_serial: u64,
    monitors: HashMap<Text, Monitor>,
    switches: Switches,
    unanchored: Root,
    /// Threads for `concurrency`, started when first needed.
    workers: Vec<Arbiter>,
    store: Store,
    device: Arc<Device>,
    clock: Clock,
    controller: Addr<Controller>,
    finished: watch::Sender<bool>,
}

impl Running {
    pub(super) fn new(
        store: Store,
        device: Arc<Device>,
        clock: Clock,
        controller: Addr<Controller>,
        finished: watch::Sender<bool>,
    ) -> Self {
        let unanchored = Root::start(store.clone(), store.quota().for_queues());
        let (wired, shells, monitors, workers) = Default::default();
        Self {
            plan: None,
            wired,
            shells,
            next_serial: 0,
            monitors,
            switches: Switches::default(),
            unanchored,
            workers,
            store,
            device,
            clock,
            controller,
            finished,
        }
    }

    pub async fn apply(&mut self, plan: Plan) -> Result<()> {
        let (plan, old) = (Arc::new(plan), self.plan.clone());
        let is_unchanged = |name: &str| {
            let both = old.as_ref().and_then(|old| old.step(name)).zip(plan.step(name));
            both.is_some_and(|(old, new)| old.same_as(new))
        };
        // A stateful transform starts afresh from its stored state, which is the same as going on.
        let holds_state = |name: &str| plan.step(name).is_some_and(|step| step.role == Role::StatefulTransform);
        self.switches.follow(&plan, is_unchanged);
        let is_shut = |step: &&Step| step.role != Role::Source && self.switches.holds(&plan, &step.name);
        let shut: Vec<_> = plan.steps.iter().filter(is_shut).map(|step| &step.name).collect();
        let must_stop = |name: &Text| !is_unchanged(name) || holds_state(name) || shut.contains(&name);
        let leaves =
            |it: &&Step| it.description.holds_records && plan.step(&it.name).is_none_or(|new| new.kind != it.kind);
        for step in old.iter().flat_map(|old| &old.steps).filter(leaves) {
            let own = self.shells.iter().filter(|shell| shell.processor == step.name);
            own.for_each(|shell| shell.place.send_modify(|place| place.is_leaving = true));
        }
        self.stop_shells(|it| it.feeds_retries || must_stop(&it.processor)).await;
        self.monitors.retain(|name, _| is_unchanged(name));
        self.store.declare(plan.shares.clone());
        let mut states = HashMap::new();
        let mut starting: Vec<_> =
            plan.steps.iter().filter(|step| step.role != Role::Transform && !self.runs(step)).collect();
        match kept_state::hand_over(&self.store, old.as_deref(), &plan, &starting).await {
            Err(error) if plan.is_on_trial => return Err(error),
            handed => handed.unwrap_or_else(|error| tracing::warn!("{error:#}")),
        }
        starting.retain(|step| !shut.contains(&&step.name));
        for step in starting.iter().filter(|step| step.role != Role::Sink) {
            states.insert(step.name.clone(), self.store.state(&Key::new(&plan.flow, &step.name)).await?);
        }
        // Nothing is awaited from here until all are opened, so no link gets a message before its readers exist.
        self.plan = Some(plan.clone());
        self.finished.send_replace(false);
        self.wired.clear();
        for step in plan.steps.iter().rev() {
            let wired = self.wire(&plan, step);
            self.wired.insert(step.name.clone(), wired);
        }
        for shell in &self.shells {
            shell.place.send_replace(self.wired[&shell.processor].clone());
        }
        for step in starting {
            self.start_root(&plan, step, states.remove(&step.name).unwrap_or_default());
        }
        self.feed_retries().await?;
        self.pass_on_the_end().await;
        Ok(())
    }

    pub async fn set_stopped(&mut self, name: Text, is_stopped: bool) -> Result<()> {
        _ = if is_stopped { self.switches.stopped.insert(name) } else { self.switches.stopped.remove(&name) };
        self.apply(self.plan.as_deref().cloned().unwrap_or_else(Plan::empty)).await
    }

    pub fn tap(&mut self, name: &str, port: Option<Text>) -> Option<Arc<Tap>> {
        let plan = self.plan.as_deref()?;
        Some(self.switches.tap(plan, plan.step(name)?, port))
    }

    pub fn recent_input(&self) -> Vec<(Text, Vec<Record>)> {
        self.plan.as_deref().map(|plan| self.switches.recent_input(plan)).unwrap_or_default()
    }

    fn runs(&self, step: &Step) -> bool {
        self.shells.iter().any(|shell| shell.processor == step.name && !shell.feeds_retries)
    }

    /// Its readers must be wired already.
    fn wire(&mut self, plan: &Plan, step: &Step) -> Place {
        let is_new = !self.monitors.contains_key(&step.name);
        let monitor =
            self.monitors.entry(step.name.clone()).or_insert_with(|| Monitor::new(&step.name, self.clock.clone()));
        if is_new || matches!(step.opener, Opener::Transform(_)) {
            monitor.watch_fields(step.reach.fields.clone());
        }
        let shares = plan.queues_fed_by(&step.name).filter_map(|fed| plan.share_of(&fed.name));
        let limit = shares.map(|share| share.limit).min().unwrap_or(self.store.quota().for_queues());
        let context = Context {
            name: step.name.clone(),
            device: self.device.clone(),
            clock: self.clock.clone(),
            monitor: monitor.clone(),
            importer: Importer { store: self.store.content(), limit },
        };
        let port = |(at, name)| {
            let inlets = plan.readers(&step.name, Port(at)).filter_map(|reader| self.wired[&reader.name].inlet.clone());
            (name, inlets.collect())
        };
        let outlets = Arc::new(Outlets {
            ports: std::iter::once("failure".into())
                .chain(step.description.ports.clone())
                .enumerate()
                .map(port)
                .collect(),
            context,
            flow_version: plan.version,
            probe: self.switches.probe(step),
            dead_letters: Key::new(&plan.flow, DEAD_LETTERS),
            unanchored: self.unanchored.actor.clone(),
        });
        let is_prompt = step.role == Role::Sink && !step.description.needs_stored_records;
        let sink = (is_prompt && !self.switches.holds(plan, &step.name)).then(|| outlets.context.monitor.clone());
        let queue = plan.share_of(&step.name).map(|share| Inlet::Queue {
            queue: share.queue.clone(),
            limit: share.limit,
            sink,
        });
        let inlet = queue.or_else(|| self.start_instances(step, &outlets));
        Place { outlets, inlet, is_held: self.switches.holds(plan, &step.name), is_leaving: false }
    }

    fn start_instances(&mut self, step: &Step, outlets: &Arc<Outlets>) -> Option<Inlet> {
        let Opener::Transform(open) = &step.opener else { return None };
        let keeps_provenance = self.store.quota().keeps_provenance();
        let maker = || {
            let (outlets, open, ports) = (outlets.clone(), open.clone(), step.description.ports.clone());
            move || {
                let session = Session::new(outlets.context.clone(), &ports, State::default());
                TransformShell { instance: Instance::new(session.keeping_provenance(keeps_provenance), open), outlets }
            }
        };
        let instances = match step.transform.instances() {
            1 if !step.description.is_heavy => vec![maker()().start()],
            count => {
                self.workers.resize_with(count.max(self.workers.len()), Arbiter::new);
                let start = |worker: &Arbiter| {
                    let make = maker();
                    TransformShell::start_in_arbiter(&worker.handle(), |_| make())
                };
                self.workers[..count].iter().map(start).collect()
            }
        };
        Some(Inlet::Transform { instances, options: step.transform.clone() })
    }

    fn start_root(&mut self, plan: &Plan, step: &Step, state: State) {
        let place = self.wired[&step.name].clone();
        let session = Session::new(place.outlets.context.clone(), &step.description.ports, state)
            .keeping_provenance(self.store.quota().keeps_provenance());
        let key = Key::new(&plan.flow, &step.name);
        match step.opener.clone() {
            Opener::Source(open) => self.start_shell(key, place, false, |it| source::start(it, session, open)),
            Opener::Sink(open) => self.start_shell(key, place, false, |it| {
                sink::start(it, session, open, step.sink.clone(), step.description.knows_last_parcel)
            }),
            Opener::Transform(open) => {
                self.start_shell(key, place, false, |it| stateful::run(it, Instance::new(session, open)))
            }
        }
    }

    fn start_shell<F>(&mut self, key: Key, place: Place, feeds_retries: bool, run: impl FnOnce(Harness) -> F)
    where
        F: Future<Output = ()> + 'static,
    {
        let (context, serial, controller) = (place.outlets.context.clone(), self.next_serial, self.controller.clone());
        self.next_serial += 1;
        let (sender, place) = watch::channel(place);
        let root = Root::start(self.store.clone(), context.importer.limit);
        let on_end = Box::new(move || controller.do_send(Order::Ended(serial)));
        let span = context.monitor.span().clone();
        let task = span.in_scope(|| run(Harness { key, root, store: self.store.clone(), place, on_end }));
        let task = actix::spawn(task.instrument(span));
        self.shells.push(Shell {
            serial,
            processor: context.name,
            feeds_retries,
            has_ended: false,
            place: sender,
            task,
        });
    }

    pub async fn feed_retries(&mut self) -> Result<()> {
        let Some(plan) = self.plan.clone() else { return Ok(()) };
        for (key, queue) in self.store.report().await?.queues {
            let name = key.name.strip_suffix(RETRY_SUFFIX).filter(|_| key.flow == plan.flow && queue.records > 0);
            let is_fed = self.shells.iter().any(|shell| shell.feeds_retries && Some(shell.processor.as_str()) == name);
            if let Some(wired) = name.and_then(|name| self.wired.get(name)).filter(|it| !is_fed && !it.is_held) {
                self.store.end_stream(&key);
                self.start_shell(key, wired.clone(), true, inbox::run);
            }
        }
        Ok(())
    }

    pub async fn ended(&mut self, serial: u64) {
        self.shells.iter_mut().filter(|shell| shell.serial == serial).for_each(|shell| shell.has_ended = true);
        self.pass_on_the_end().await;
    }

    /// Sends the end of the stream into each queue that nothing can append to any more.
    async fn pass_on_the_end(&mut self) {
        let Some(plan) = self.plan.clone().filter(|_| self.shells.iter().any(|shell| shell.has_ended)) else { return };
        if !self.switches.stopped.is_empty() {
            return;
        }
        self.unanchored.all_committed().await;
        let mut still_fed = Vec::new();
        for shell in self.shells.iter().filter(|shell| !shell.has_ended) {
            still_fed.extend(plan.queues_fed_by(&shell.processor).map(|step| &step.name));
            still_fed.extend(shell.feeds_retries.then_some(&shell.processor));
        }
        for step in plan.steps.iter().filter(|step| step.role.has_queue() && !still_fed.contains(&&step.name)) {
            self.store.end_stream(&Key::new(&plan.flow, &step.name));
        }
        if self.shells.iter().all(|shell| shell.has_ended) && !*self.finished.borrow() {
            let starting_over = plan.steps.iter().filter(|step| step.description.starts_over);
            if let Err(error) = forget_state(&self.store, &plan, starting_over).await {
                tracing::warn!("cannot mark the job as finished: {error:#}");
            }
            self.finished.send_replace(true);
        }
    }

    /// Sources first, so that what they have taken in can still be sent.
    pub async fn stop(&mut self) -> FlowStatus {
        let plan = self.plan.clone();
        let role = |shell: &Shell| plan.as_ref().and_then(|plan| plan.step(&shell.processor)).map(|step| step.role);
        let ended = self.status();
        self.stop_shells(|shell| role(shell) == Some(Role::Source)).await;
        self.stop_shells(|_| true).await;
        let mut status = self.status();
        status.processors.iter_mut().zip(ended.processors).for_each(|(now, before)| now.ended = before.ended);
        self.wired.clear();
        self.workers.drain(..).for_each(|worker| _ = worker.stop());
        status
    }

    async fn stop_shells(&mut self, chosen: impl Fn(&Shell) -> bool) {
        // Dropping the rest of each hangs up on it, so all stop side by side.
        let tasks: Vec<_> = self.shells.extract_if(.., |shell| chosen(shell)).map(|shell| shell.task).collect();
        for task in tasks {
            _ = task.await;
        }
        // Lets their roots withdraw any commit that is still waiting, before the state is read again.
        tokio::task::yield_now().await;
    }

    pub fn status(&self) -> FlowStatus {
        let Some(plan) = &self.plan else { return FlowStatus::default() };
        let describe = |step: &Step| ProcessorStatus {
            name: step.name.clone(),
            kind: step.kind.into(),
            ended: self.shells.iter().any(|it| it.processor == step.name && !it.feeds_retries && it.has_ended),
            stopped: self.switches.stopped.contains(&step.name),
            held: self.switches.holds(plan, &step.name),
            figures: self.monitors.get(&step.name).map(Monitor::snapshot).unwrap_or_default(),
        };
        FlowStatus { flow_version: plan.version, processors: plan.steps.iter().map(describe).collect() }
    }
}

/// Deletes these processors' stored state, so that they start over.
pub async fn forget_state(store: &Store, plan: &Plan, steps: impl Iterator<Item = &Step>) -> Result<()> {
    let mut commit = Commit::default();
    for owner in steps.map(|step| Key::new(&plan.flow, &step.name)) {
        commit.state.extend(store.state(&owner).await?.iter().map(|(key, _)| (owner.clone(), (key.clone(), None))));
    }
    store.commit(commit).await
}
