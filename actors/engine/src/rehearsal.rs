//! Runs a plan's transforms on sample records, with no queue, no stored state, and no source or sink opened.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use weirgate_core::registry::Opener;
use weirgate_core::session::{Effects, Lane, Route, State};
use weirgate_core::{Clock, Context, Device, Monitor, Port, Progress, Record, Session, Text, testing};
use weirgate_store::DEAD_LETTERS;

use crate::Plan;
use crate::plan::Step;
use crate::shells::instance::Instance;

/// What one input may turn into, at each step.
const MAX_PARTS: usize = 10_000;
const MAX_BYTES: u64 = 4 << 20;

/// A record, and where it ended: in a sink, in a transform that was not run, or in [`DEAD_LETTERS`].
pub type Reached = (Text, Record);

pub struct Rehearsal<'a> {
    plan: &'a Plan,
    context: Context,
    transforms: HashMap<&'a str, Instance>,
    waiting: HashMap<&'a str, VecDeque<Record>>,
    /// Transforms hold records back and keep their timers, as in a running flow.
    is_timed: bool,
    has_side_effects: bool,
    reached: Vec<Reached>,
}

impl<'a> Rehearsal<'a> {
    /// Stateful transforms start empty, and remember from one record to the next. No time passes for them, and
    /// a transform with side effects is where a record ends.
    pub fn new(plan: &'a Plan, device: Arc<Device>, clock: Clock) -> Self {
        let (context, (transforms, waiting, reached)) =
            (Context { device, ..testing::context(clock) }, Default::default());
        Self { plan, context, transforms, waiting, is_timed: false, has_side_effects: false, reached }
    }

    /// For a caller that moves the clock, and calls [`Self::run`] whenever something is [due](Self::due_in).
    pub fn timed(self, has_side_effects: bool) -> Self {
        Self { is_timed: true, has_side_effects, ..self }
    }

    /// What becomes of a record from `source`, in a rehearsal that is not timed.
    pub fn follow(&mut self, source: &str, record: Record) -> Vec<Reached> {
        self.plan.step(source).into_iter().for_each(|step| self.inject(step, Port::SUCCESS, vec![record.clone()]));
        self.run_at_once(false)
    }

    /// What the transforms still hold, in a rehearsal that is not timed.
    pub fn finish(&mut self) -> Vec<Reached> {
        self.run_at_once(true)
    }

    fn run_at_once(&mut self, has_ended: bool) -> Vec<Reached> {
        match pin!(self.run(has_ended)).poll(&mut std::task::Context::from_waker(Waker::noop())) {
            Poll::Ready(reached) => reached.unwrap_or_default(),
            Poll::Pending => unreachable!("only a timed rehearsal waits"),
        }
    }

    /// Hands records to those who read this port.
    pub fn inject(&mut self, from: &Step, port: Port, mut records: Vec<Record>) {
        let plan = self.plan;
        for reader in plan.readers(&from.name, port) {
            let (input, most) =
                (self.waiting.entry(&reader.name).or_default(), if self.is_timed { usize::MAX } else { MAX_PARTS });
            input.extend(records.iter().take(most - input.len()).cloned());
        }
        if plan.readers(&from.name, port).next().is_none() {
            if let Some(name) = port.0.checked_sub(1).map(|own| &from.description.ports[own]) {
                let reason = format!("it left by `{}.{name}`, which nothing reads", from.name);
                records.iter_mut().for_each(|record| record.mark_failed(&from.name, &reason));
            }
            self.reached.extend(records.into_iter().map(|record| (DEAD_LETTERS.into(), record)));
        }
    }

    /// Does all that can be done now. With `has_ended`, transforms are flushed unless records are still held back.
    pub async fn run(&mut self, mut has_ended: bool) -> Result<Vec<Reached>> {
        for step in &self.plan.steps {
            let mut input = self.waiting.remove(step.name.as_str()).unwrap_or_default();
            if self.runs(step) {
                let lanes = self.transform(step, &mut input, has_ended).await;
                let lanes = lanes.map_err(|error| error.context(format!("`{}` failed", step.name)))?;
                lanes.into_iter().for_each(|lane| self.inject(step, lane.port, lane.records));
                has_ended &= input.is_empty();
                self.waiting.insert(&step.name, input);
                continue;
            }
            self.reached.extend(input.iter().map(|record| (step.name.clone(), record.clone())));
            if matches!(step.opener, Opener::Sink(_)) && self.plan.readers(&step.name, Port::SUCCESS).next().is_some() {
                self.inject(step, Port::SUCCESS, input.into());
            }
        }
        Ok(std::mem::take(&mut self.reached))
    }

    /// Whether the step is a transform that this rehearsal runs.
    pub fn runs(&self, step: &Step) -> bool {
        matches!(step.opener, Opener::Transform(_)) && (self.has_side_effects || !step.description.has_side_effects)
    }

    /// How long it is until a transform has something to do.
    pub fn due_in(&mut self) -> Option<Duration> {
        self.transforms.values_mut().filter_map(|instance| instance.due_in().ok()?).min()
    }

    pub fn holds_records_back(&self) -> bool {
        self.waiting.values().any(|waiting| !waiting.is_empty())
    }

    /// Opens each transform anew on its state, as an agent with this clock would.
    pub fn restart(&mut self, clock: Clock) {
        self.context.clock = clock;
        for (name, old) in std::mem::take(&mut self.transforms) {
            let new = self.plan.step(name).and_then(|step| self.instance(step, old.session.state().clone()));
            self.transforms.extend(new.map(|new| (name, new)));
        }
    }

    fn instance(&self, step: &Step, state: State) -> Option<Instance> {
        let Opener::Transform(open) = &step.opener else { return None };
        let monitor = Monitor::silent(self.context.clock.clone());
        let context = Context { name: step.name.clone(), monitor, ..self.context.clone() };
        Some(Instance::new(Session::new(context, &step.description.ports, state), open.clone()))
    }

    async fn transform(&mut self, step: &'a Step, input: &mut VecDeque<Record>, has_ended: bool) -> Result<Vec<Lane>> {
        if !self.transforms.contains_key(step.name.as_str()) {
            self.transforms.extend(self.instance(step, State::default()).map(|it| (step.name.as_str(), it)));
        }
        let (instance, mut lanes) =
            (self.transforms.get_mut(step.name.as_str()).expect("it was just made"), Vec::new());
        let is_timed = self.is_timed && step.role.has_queue();
        while let Some(mut record) = input.pop_front() {
            if is_timed && instance.admit(std::slice::from_ref(&record)).await? == 0 {
                input.push_front(record);
                return Ok(lanes);
            }
            let effects = instance.process(vec![record.clone()]);
            lanes.extend(draw(effects, instance).unwrap_or_else(|error| {
                record.mark_failed(&step.name, &error.to_string());
                vec![Lane { port: Port::FAILURE, route: Route::Anchored, records: vec![record] }]
            }));
        }
        if is_timed && instance.due_in()? == Some(Duration::ZERO) {
            lanes.extend(draw(instance.wake()?, instance)?);
        }
        let mut may_hold_more = has_ended && step.role.has_queue();
        while may_hold_more {
            let (effects, progress) = instance.flush()?;
            lanes.extend(draw(effects, instance)?);
            may_hold_more = progress == Progress::More;
        }
        Ok(lanes)
    }
}

fn draw(Effects { mut output, .. }: Effects, instance: &Instance) -> Result<Vec<Lane>> {
    let mut lanes = Vec::new();
    loop {
        lanes.extend(output.next_chunk(instance.session.context()).lanes);
        let parts = lanes.iter().flat_map(|lane: &Lane| &lane.records);
        let fits = parts.clone().count() <= MAX_PARTS && parts.map(Record::size).sum::<u64>() <= MAX_BYTES;
        ensure!(fits, "it has too many parts for a dry run");
        if !output.has_more() {
            return Ok(lanes);
        }
    }
}
