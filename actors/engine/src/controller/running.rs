//! The actors and tasks of the running flow, and how they are brought in line with a plan.

mod ending;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr, Arbiter};
use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tracing::Instrument;
use weirgate_core::record::{BatchSize, Growth};
use weirgate_core::registry::{OpenSource, Opener, Role};
use weirgate_core::session::State;
use weirgate_core::{Clock, Context, Device, Importer, Monitor, Port, Record, Session, Text};
use weirgate_store::{DEAD_LETTERS, Key, Store};

use super::switches::Switches;
use super::{Controller, FlowStatus, Order, ProcessorStatus, RETRY_SUFFIX, kept_state};
use crate::plan::{Limits, Step};
use crate::root::{Commits, Root};
use crate::run::{Ledger, Pacer, Run};
use crate::shells::instance::Instance;
use crate::shells::transform::TransformShell;
use crate::shells::{Harness, Place, inbox, sink, source, stateful};
use crate::wiring::{Inlet, Outlets};
use crate::{Plan, Tap};

const CHANGE_RETRY: Duration = Duration::from_secs(1);

/// The shell of one root.
struct Shell {
    serial: u64,
    processor: Text,
    /// It feeds the processor its retried dead letters, and is not the processor's own root.
    feeds_retries: bool,
    has_ended: bool,
    /// It is a sink, and has not finished yet.
    must_finish: bool,
    place: watch::Sender<Place>,
    commits: Commits,
    task: JoinHandle<()>,
}

pub struct Running {
    plan: Option<Arc<Plan>>,
    wired: HashMap<Text, Place>,
    shells: Vec<Shell>,
    /// Hanging up on an errand stops it.
    errands: Vec<watch::Sender<Place>>,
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
    run: Option<Run>,
    /// The run has finished, and the store names the next.
    is_closed: bool,
    /// Only for a job.
    ledger: Option<Rc<Ledger>>,
    failure: Option<String>,
    /// The sources share one.
    intake: Rc<Pacer>,
}

impl Running {
    pub(super) fn new(
        store: Store,
        device: Arc<Device>,
        clock: Clock,
        controller: Addr<Controller>,
        finished: watch::Sender<bool>,
    ) -> Self {
        let unanchored = Root::start(store.clone(), store.quota().for_queues(), Growth::default(), None);
        let (wired, shells, monitors, workers) = Default::default();
        Self {
            plan: None,
            wired,
            shells,
            errands: Vec::new(),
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
            run: None,
            is_closed: false,
            ledger: None,
            failure: None,
            intake: Rc::new(Pacer::new(&Limits::default())),
        }
    }

    /// It waits out a failing disk, since giving up half way would leave processors stopped for good.
    pub async fn apply(&mut self, plan: Plan) -> Result<()> {
        let may_give_up = self.plan.is_none() || plan.is_on_trial;
        loop {
            match self.try_to_apply(plan.clone()).await {
                Err(error) if !may_give_up => tracing::warn!("cannot change the flow yet: {error:#}"),
                applied => return applied,
            }
            tokio::time::sleep(CHANGE_RETRY).await;
        }
    }

    async fn try_to_apply(&mut self, plan: Plan) -> Result<()> {
        let (plan, old) = (Arc::new(plan), self.plan.clone());
        let is_same = |name: &str| {
            let both = old.as_ref().and_then(|old| old.step(name)).zip(plan.step(name));
            both.is_some_and(|(old, new)| old.same_as(new))
        };
        let has_same_terms = old.as_ref().is_some_and(|old| {
            (&old.flow, old.is_job(), old.limits) == (&plan.flow, plan.is_job(), plan.limits) && !self.wired.is_empty()
        });
        // A finished job runs again when it is changed, and not when a reload finds it as it was.
        let is_same_job = || {
            old.as_ref().is_some_and(|old| old.one_off == plan.one_off)
                && plan.steps.iter().all(|step| is_same(&step.name))
        };
        let goes_on = has_same_terms && self.failure.is_none() && (!self.is_closed || is_same_job());
        let is_unchanged = |name: &str| goes_on && is_same(name);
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
        if !(goes_on && self.is_closed) {
            self.open_run(&plan, goes_on).await?;
        }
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
        if self.ledger.as_ref().is_some_and(|ledger| ledger.failure(false).is_some()) {
            self.stop_if_failed(false).await;
            return Ok(());
        }
        for step in starting {
            self.start_root(&plan, step, states.remove(&step.name).unwrap_or_default());
        }
        self.link_upstream(&plan);
        self.feed_retries().await?;
        self.pass_on_the_end().await;
        Ok(())
    }

    fn link_upstream(&self, plan: &Plan) {
        let shell_of =
            |step: &Step| self.shells.iter().find(|shell| shell.processor == step.name && !shell.feeds_retries);
        for (step, root) in plan.steps.iter().filter_map(|step| Some((step, shell_of(step)?))) {
            let stateful =
                plan.downstream(&step.name, |_| true).into_iter().filter(|it| it.role == Role::StatefulTransform);
            for reader in stateful.filter_map(shell_of) {
                reader.place.send_modify(|place| place.upstream.push(root.commits.clone()));
            }
        }
    }

    /// Unless it `goes_on`, every shell must have stopped.
    async fn open_run(&mut self, plan: &Plan, goes_on: bool) -> Result<()> {
        if !goes_on {
            // Should this fail, the next plan finds nothing to go on with.
            self.wired.clear();
        }
        let finished = if goes_on { None } else { Run::finished(&self.store, plan).await? };
        let run = match finished {
            Some(run) => run,
            None => Run::open(&self.store, plan).await?,
        };
        self.run = Some(run);
        if !goes_on {
            (self.is_closed, self.ledger, self.failure) = (finished.is_some(), None, None);
            self.intake = Rc::new(Pacer::new(&plan.limits));
        }
        if plan.is_job() && self.ledger.is_none() {
            let controller = self.controller.clone();
            let on_too_many_errors = Box::new(move || controller.do_send(Order::TooManyErrors));
            self.ledger = Some(Ledger::open(&self.store, plan, run.id, on_too_many_errors).await?);
        }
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

    fn has_ended(&self, name: &str) -> bool {
        self.shells.iter().any(|shell| shell.processor == name && !shell.feeds_retries && shell.has_ended)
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
            full_name: Key::new(&plan.flow, &step.name).to_string().into(),
            device: self.device.clone(),
            clock: self.clock.clone(),
            monitor: monitor.clone(),
            importer: Importer { store: self.store.content(), limit },
            run: self.run.map(|run| run.id).unwrap_or_default(),
            is_job: plan.is_job(),
            batch: self.intake.fit(BatchSize::for_queue(limit)),
            growth: Growth::default(),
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
            role: step.role,
            flow_version: plan.version,
            probe: self.switches.probe(step),
            dead_letters: Key::new(&plan.flow, DEAD_LETTERS),
            unanchored: self.unanchored.actor.clone(),
        });
        let is_prompt = step.role == Role::Sink && !step.description.needs_stored_records;
        let is_prompt = is_prompt && !self.switches.holds(plan, &step.name);
        let queue = plan.share_of(&step.name).map(|share| Inlet::Queue {
            queue: share.queue.clone(),
            limit: share.limit,
            reader: outlets.context.monitor.clone(),
            is_prompt,
        });
        let inlet = queue.or_else(|| self.start_instances(step, &outlets));
        let is_held = self.switches.holds(plan, &step.name);
        Place { outlets, inlet, is_held, is_leaving: false, is_finishing: false, upstream: Vec::new() }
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
            Opener::Source(_) if self.is_closed => self.start_shell(key, place, false, async |it| (it.on_end)()),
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
        let role = (!feeds_retries).then_some(place.outlets.role);
        let account = self.ledger.as_ref().map(|ledger| ledger.account(&key.name, role, context.monitor.clone()));
        let root = Root::start(self.store.clone(), context.importer.limit, context.growth.clone(), account);
        let pacer = match &self.plan {
            Some(plan) if role == Some(Role::Sink) => Rc::new(Pacer::new(&plan.limits)),
            _ => self.intake.clone(),
        };
        let ((sender, place), finishing) = (watch::channel(place), controller.clone());
        let on_finish = Box::new(move || finishing.do_send(Order::SinkFinished(serial)));
        let on_end = Box::new(move || controller.do_send(Order::Ended(serial)));
        let (span, commits) = (context.monitor.span().clone(), root.commits());
        let task =
            span.in_scope(|| run(Harness { key, root, store: self.store.clone(), place, on_end, on_finish, pacer }));
        let task = actix::spawn(task.instrument(span));
        self.shells.push(Shell {
            serial,
            processor: context.name,
            feeds_retries,
            has_ended: false,
            must_finish: role == Some(Role::Sink) && !self.is_closed,
            place: sender,
            commits,
            task,
        });
    }

    pub fn start_errands(&mut self, errands: Vec<(Text, OpenSource)>) -> Vec<JoinHandle<()>> {
        self.errands.retain(|errand| !errand.is_closed());
        let start = |(name, open): (Text, OpenSource)| {
            let (plan, place) = (self.plan.as_ref()?, self.wired.get(&name).filter(|it| !it.is_held)?.clone());
            let context = place.outlets.context.clone();
            let (root, store) =
                (Root::start(self.store.clone(), context.importer.limit, Growth::default(), None), self.store.clone());
            let session = Session::new(context, &plan.step(&name)?.description.ports, State::default())
                .keeping_provenance(store.quota().keeps_provenance());
            let (key, (sender, place)) = (Key::new(&plan.flow, &format!("{name}.errand")), watch::channel(place));
            self.errands.push(sender);
            let (on_end, on_finish, pacer) = (Box::new(|| ()), Box::new(|| ()), self.intake.clone());
            Some(actix::spawn(source::start(
                Harness { key, root, store, place, on_end, on_finish, pacer },
                session,
                open,
            )))
        };
        errands.into_iter().filter_map(start).collect()
    }

    pub async fn feed_retries(&mut self) -> Result<()> {
        let Some(plan) = self.plan.clone().filter(|_| self.failure.is_none()) else { return Ok(()) };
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

    pub async fn stop(&mut self) -> FlowStatus {
        let ended = self.status();
        self.stop_in_order().await;
        let mut status = self.status();
        status.processors.iter_mut().zip(ended.processors).for_each(|(now, before)| now.ended = before.ended);
        self.wired.clear();
        self.workers.drain(..).for_each(|worker| _ = worker.stop());
        status
    }

    /// Sources first, so that what they have taken in can still be sent.
    async fn stop_in_order(&mut self) {
        self.stop_shells(|shell| shell.place.borrow().outlets.role == Role::Source).await;
        self.stop_shells(|_| true).await;
    }

    async fn stop_shells(&mut self, chosen: impl Fn(&Shell) -> bool) {
        self.errands.clear();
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
            ended: self.has_ended(&step.name),
            stopped: self.switches.stopped.contains(&step.name),
            held: self.switches.holds(plan, &step.name),
            figures: self.monitors.get(&step.name).map(Monitor::snapshot).unwrap_or_default(),
        };
        let processors = plan.steps.iter().map(describe).collect();
        FlowStatus { flow_version: plan.version, processors, run: self.run_status(plan) }
    }
}
