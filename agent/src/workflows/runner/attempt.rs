//! The task of one step: an attempt under its time-out, or the pause before the next.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use weirgate_core::{Map, Record, Text, Timestamp};
use weirgate_store::{Store, failpoint};

use super::driving::{Open, Phase, secrets_of};
use super::{Request, Runner, archive};
use crate::flows::Flows;
use crate::workflows::definition::{Book, Surroundings};
use crate::workflows::run::{Ending, Parent, Run, RunState, StepState, Summary};
use crate::workflows::values::Data;

/// What a step's work may use.
pub struct Attempt {
    /// What its expressions read.
    pub scope: Record,
    pub flows: Rc<Flows>,
    /// It stays the same through retries and restarts, and changes with a rerun.
    pub round: u32,
    runner: Rc<Runner>,
    open: Rc<Open>,
    book: Rc<Book>,
    at: usize,
    name: Text,
    log: Rc<dyn Fn(&str)>,
    hindrance: RefCell<Box<dyn Fn() -> Option<String>>>,
}

/// The sole use of the queues of a step's flow.
pub struct Turn(Rc<Runner>, Text);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.places.borrow_mut().remove(&self.1);
        self.0.news.notify_waiters();
    }
}

impl Runner {
    pub(super) async fn see_through(self: Rc<Self>, open: Rc<Open>, at: usize, phase: Phase) {
        let ending = match Attempt::new(&self, &open, at).filter(|_| phase.0 == StepState::Running) {
            Some(attempt) => Some(attempt.run().await),
            None => {
                let pause = open.run.borrow().steps[at].time_until_retry(Timestamp::now());
                tokio::time::sleep(pause).await;
                None
            }
        };
        let id = open.summary().id;
        let edit = move |run: &mut Run| {
            match ending {
                _ if (run.steps[at].state, run.steps[at].attempts) != phase => {}
                Some(ending) => run.finish(at, ending, Timestamp::now()),
                None => run.retry(at),
            }
            Ok(())
        };
        // As a task of its own, since the change ends this one.
        actix::spawn(async move {
            let _turn = self.turn.lock().await;
            let is_open = self.open.borrow().contains_key(&id);
            if is_open && let Err(error) = self.edit(id, edit).await {
                tracing::error!("cannot store a step of run {id}: {error:#}");
            }
        });
    }
}

impl Attempt {
    fn new(runner: &Rc<Runner>, open: &Rc<Open>, at: usize) -> Option<Self> {
        let (run, flows, book) = (open.run.borrow(), runner.flows.clone()?, open.book.clone().ok()?);
        let (step, secrets) = (&run.steps[at], secrets_of(&run));
        let (name, round) = (step.rules.name.clone(), step.attempts - step.failures);
        let log = Rc::new({
            let (runner, open, name) = (runner.clone(), open.clone(), name.clone());
            move |text: &str| {
                open.log.borrow_mut().add(at, name.clone(), runner.cleaned(text.trim_end(), &secrets));
                runner.news.notify_waiters();
            }
        });
        let (runner, open, hindrance) = (runner.clone(), open.clone(), RefCell::new(Box::new(|| None) as _));
        Some(Self { scope: run.scope(), flows, round, runner, open, book, at, name, log, hindrance })
    }

    async fn run(self) -> Ending {
        let Some(step) = self.open.workflow().map(|workflow| &workflow.steps[self.at]) else {
            return Ending::default();
        };
        let mut outputs = Map::default();
        let work = step.work.attempt(&self, &mut outputs);
        let done = match step.timeout {
            None => work.await,
            Some(limit) => {
                tokio::time::timeout(limit.0, work).await.unwrap_or_else(|_| match self.hindrance.borrow()() {
                    Some(cause) => bail!("it timed out after {limit}: {cause}"),
                    None => bail!("it timed out after {limit}"),
                })
            }
        };
        _ = failpoint::reach("workflow.after_work");
        let error = done.err().map(|error| format!("{error:#}"));
        match Data::settled(outputs) {
            Ok(outputs) => Ending { outputs, error },
            Err(why) => Ending { error: error.or(Some(format!("its outputs: {why}"))), ..Ending::default() },
        }
    }

    pub fn log(&self, text: &str) {
        (self.log)(text);
    }

    pub fn logger(&self) -> impl Fn(&str) + use<> {
        let log = self.log.clone();
        move |text| log(text)
    }

    /// Names what holds the work up, should it time out.
    pub fn waits_for(&self, cause: impl Fn() -> Option<String> + 'static) {
        drop(self.hindrance.replace(Box::new(cause)));
    }

    pub fn folder(&self) -> &Path {
        self.book.definition.path.parent().unwrap_or(Path::new("/"))
    }

    pub fn within<T>(&self, work: impl FnOnce(&Surroundings) -> T) -> T {
        self.book.within(&self.flows.config, &self.flows.registry, &self.flows.path, work)
    }

    pub fn store(&self) -> &Store {
        &self.runner.store
    }

    pub fn run_id(&self) -> u64 {
        self.open.summary().id
    }

    /// Names the queues of this step's flow. A file that was submitted from afar cannot reach another's.
    pub fn place(&self) -> Text {
        let (Summary { workflow, owner, .. }, definition) = (self.open.summary(), &self.book.definition);
        let owner = if definition.is_submitted && definition.is_confined {
            owner.replace([' ', '/', '^'], "-") + "."
        } else {
            String::new()
        };
        format!("{owner}{workflow}.{}", self.name).into()
    }

    pub async fn turn_at(&self, place: &Text) -> Turn {
        self.runner.until(|| !self.runner.places.borrow().contains(place)).await;
        self.runner.places.borrow_mut().insert(place.clone());
        Turn(self.runner.clone(), place.clone())
    }

    /// Whether that other run is at this same step.
    pub fn is_rival(&self, id: u64) -> bool {
        let is_here = |run: &Run| run.step(&self.name).is_some_and(|step| step.state == StepState::Running);
        id != self.run_id() && self.runner.open.borrow().get(&id).is_some_and(|other| is_here(&other.run.borrow()))
    }

    pub async fn yield_to(&self, rival: u64, turn: Turn) {
        drop(turn);
        self.runner.until(|| !self.is_rival(rival)).await;
    }

    /// Runs a workflow as this step, and gives its outputs. A retry or a rerun goes on from the steps that failed.
    pub async fn call(&self, workflow: &Text, params: Map) -> Result<Map> {
        let (runner, own) = (&self.runner, self.open.run.borrow().clone());
        let parent = Parent { id: own.summary.id, step: self.name.clone(), attempt: own.steps[self.at].attempts };
        let request = Request {
            params,
            owner: own.summary.owner,
            time: Some(own.time),
            parent: Some(parent.clone()),
            ..Request::new(self.book.clone(), workflow.clone())
        };
        let is_of_step = |it: &Parent| (it.id, &it.step) == (parent.id, &parent.step);
        let last = {
            let index = runner.index().await?.borrow();
            index.entries.values().rfind(|it| it.summary.parent.as_ref().is_some_and(is_of_step)).cloned()
        };
        let id = match last {
            Some(last) if last.summary.parent.as_ref() == Some(&parent) => last.summary.id,
            Some(last) if last.summary.state != RunState::Succeeded && last.request == request.fingerprint() => {
                let again = move |run: &mut Run| {
                    run.summary.parent = Some(parent);
                    if run.summary.state.has_ended() { run.rerun(&[]) } else { Ok(()) }
                };
                runner.in_turn(async move |runner| runner.edit(last.summary.id, again).await).await?.id
            }
            _ => runner.submit(request).await?.id,
        };
        self.log(&format!("{workflow} is run {id}"));
        runner.until(|| !runner.open.borrow().contains_key(&id)).await;
        let (run, _) = archive::load_run(&runner.store, &runner.entry(id).await?).await?;
        let Summary { state, error, .. } = run.summary;
        (state == RunState::Succeeded)
            .then_some(run.outputs.0)
            .with_context(|| anyhow!("run {id}: {}", error.unwrap_or_default()))
    }
}
