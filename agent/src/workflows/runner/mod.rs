//! Drives runs, on the control thread.
//!
//! - Changes are made one at a time. Each is stored before it shows and before any step starts because of it.
//! - Each step that is running or waiting for a retry has one task, and no other step has any.
//! - A step that the store says is running, in a run that was not open, was cut off by a stop or a crash.

mod archive;
mod attempt;
mod driving;
mod history;
mod log;
mod status;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::{Mutex, Notify, OnceCell, watch};
use weirgate_core::{ByteSize, Map, Text, Timestamp};
use weirgate_store::Store;

use self::archive::{Entry, Index};
pub use self::archive::{decode, encode};
pub use self::attempt::Attempt;
use self::driving::Open;
pub use self::log::Line;
pub use self::status::WorkflowStatus;
use super::definition::{Book, Definition};
use super::run::{Parent, Run, RunState, StepState, Summary};
use super::triggers;
use super::values::hidden;
use crate::commands::{Busy, NotFound, WrongCall};
use crate::flows::Flows;

const MAX_UNFINISHED: usize = 100;
/// Their files and values are in memory, several times over.
const MAX_UNFINISHED_BYTES: u64 = 8 << 20;
/// Stored runs take at most this part of the quota.
const SHARE_OF_QUOTA: u64 = 16;
/// A commit waits for a failing disk without limit, and a command must not.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long a stopping agent waits for the steps that cannot resume.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// The cause of a wrong call about another's run.
#[derive(Debug)]
pub struct NotOwner;

impl std::fmt::Display for NotOwner {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("only its owner or a user on the device can change it")
    }
}

impl std::error::Error for NotOwner {}

pub struct Request {
    pub book: Rc<Book>,
    pub workflow: Text,
    pub params: Map,
    pub owner: String,
    pub is_held: bool,
    pub time: Option<Timestamp>,
    /// A kept run that was asked for with the same key stands for this one.
    pub once: Option<String>,
    pub parent: Option<Parent>,
}

impl Request {
    pub fn new(book: Rc<Book>, workflow: Text) -> Self {
        let (params, owner) = Default::default();
        Self { book, workflow, params, owner, is_held: false, time: None, once: None, parent: None }
    }

    /// The same for the same definition, workflow and parameters.
    fn fingerprint(&self) -> u64 {
        let asked = encode(&(&self.book.digest, &self.workflow, super::Data(self.params.clone())));
        twox_hash::XxHash3_64::oneshot(&asked)
    }

    pub fn prepare(&self, id: u64) -> Result<Run> {
        let (now, state) = (Timestamp::now(), if self.is_held { RunState::Held } else { RunState::Queued });
        let (owner, parent) = (self.owner.clone(), self.parent.clone());
        let summary = Summary { id, state, owner, created: now, parent, ..Summary::default() };
        let workflow = self.book.workflow(Some(&self.workflow))?;
        Ok(workflow.prepare(summary, self.time.unwrap_or(now), &self.params).map_err(WrongCall)?)
    }
}

/// What keeps a trigger waiting.
#[derive(Default, PartialEq)]
pub struct Occupancy {
    /// The stored runs have been taken up.
    pub is_known: bool,
    is_full: bool,
    busy: BTreeSet<Text>,
}

impl Occupancy {
    pub fn has_room_for(&self, workflow: &str) -> bool {
        !self.is_full && !self.busy.contains(workflow)
    }
}

pub struct Runner {
    store: Store,
    /// `None` for a stopped agent, whose runs can be read and changed, and do not move.
    flows: Option<Rc<Flows>>,
    index: OnceCell<RefCell<Index>>,
    /// The runs that are being driven.
    open: RefCell<BTreeMap<u64, Rc<Open>>>,
    last_book: RefCell<Option<Rc<Book>>>,
    turn: Mutex<()>,
    /// The flows of steps that are in use.
    places: RefCell<BTreeSet<Text>>,
    /// Told of each change, and of each line that is logged.
    news: Notify,
    occupancy: watch::Sender<Occupancy>,
    is_stopping: Cell<bool>,
    /// By workflow, since the agent started.
    failures: RefCell<BTreeMap<Text, u64>>,
}

impl Runner {
    pub fn new(store: Store, flows: Option<Rc<Flows>>) -> Rc<Self> {
        let (index, open, last_book, turn, places, news, is_stopping, failures) = Default::default();
        let occupancy = watch::Sender::default();
        Rc::new(Self { store, flows, index, open, last_book, turn, places, news, occupancy, is_stopping, failures })
    }

    pub fn occupancy(&self) -> watch::Receiver<Occupancy> {
        self.occupancy.subscribe()
    }

    pub fn flows(&self) -> Result<&Rc<Flows>> {
        let hint = "the agent is not running; `weirgate job run` runs a workflow without one";
        self.flows.as_ref().ok_or_else(|| WrongCall(hint.into()).into())
    }

    pub fn book(&self, definition: &Definition) -> Result<Rc<Book>> {
        let (flows, open) = (self.flows()?, self.open.borrow());
        let mut known = open.values().filter_map(|open| open.book.clone().ok()).chain(self.last_book.borrow().clone());
        if let Some(book) = known.find(|book| book.definition == *definition) {
            return Ok(book);
        }
        let loaded = definition.clone().load(&flows.config, &flows.registry, &flows.path);
        let book = Rc::new(loaded.map_err(|error| WrongCall(flows.explain(&error)))?);
        self.last_book.replace(Some(book.clone()));
        Ok(book)
    }

    async fn index(&self) -> Result<&RefCell<Index>> {
        self.index.get_or_try_init(async || archive::load_index(&self.store).await.map(RefCell::new)).await
    }

    async fn entry(&self, id: u64) -> Result<Entry> {
        let unknown =
            || NotFound(format!("there is no run {id}; `weirgate job list` shows those that are kept")).into();
        self.index().await?.borrow().entries.get(&id).cloned().ok_or_else(unknown)
    }

    /// Newest first.
    pub async fn list(&self) -> Result<Vec<Summary>> {
        Ok(self.index().await?.borrow().entries.values().rev().map(|entry| entry.summary.clone()).collect())
    }

    /// A run and the lines of its log after this number, fit to be shown.
    pub async fn read(&self, id: u64, after: u64) -> Result<(Run, Vec<Line>)> {
        let open = self.open.borrow().get(&id).map(|open| (open.run.borrow().clone(), open.log.borrow().after(after)));
        let (mut run, mut lines) = match open {
            Some(both) => both,
            None => archive::load_run(&self.store, &self.entry(id).await?)
                .await
                .map(|(run, log)| (run, log.after(after)))?,
        };
        let secrets = driving::secrets_of(&run);
        let values = run.steps.iter_mut().map(|step| &mut step.outputs).chain([&mut run.params, &mut run.outputs]);
        values.for_each(|values| *values = values.shown(&secrets));
        lines.iter_mut().for_each(|line| line.text = hidden(&line.text, &secrets));
        Ok((run, lines))
    }

    pub fn news(&self) -> impl Future<Output = ()> {
        self.news.notified()
    }

    /// Goes on with the runs that a stop or a crash has cut off.
    pub async fn resume(self: &Rc<Self>) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.open_unfinished(|_| true).await?;
        self.settle().await
    }

    /// The run that this request would repeat, if a stop or a crash has cut it off.
    pub async fn left_over(&self, request: &Request) -> Result<Option<u64>> {
        let is_cut_off = |entry: &&Entry| {
            let Summary { id, state, parent, .. } = &entry.summary;
            matches!(state, RunState::Queued | RunState::Running)
                && parent.is_none()
                && !self.open.borrow().contains_key(id)
        };
        let (index, wanted) = (self.index().await?.borrow(), request.fingerprint());
        Ok(index.entries.values().filter(is_cut_off).find(|entry| entry.request == wanted).map(|it| it.summary.id))
    }

    pub async fn submit(self: &Rc<Self>, request: Request) -> Result<Summary> {
        self.in_turn(async move |runner| {
            let repeated = {
                let index = runner.index().await?.borrow();
                index
                    .entries
                    .values()
                    .find(|it| it.once.is_some() && it.once == request.once)
                    .map(|it| it.summary.clone())
            };
            if let Some(summary) = repeated {
                return Ok(summary);
            }
            if request.parent.is_none() && runner.is_full() {
                let limits = format!("{MAX_UNFINISHED}, or of {}", ByteSize(runner.room_for_unfinished()));
                bail!(Busy(format!("the unfinished runs are at their limit of {limits}; wait for one, or kill it")));
            }
            runner.create(request).await
        })
        .await
    }

    /// `asker` is `None` for a user on the device, who may change any run.
    pub async fn change(
        self: &Rc<Self>,
        id: u64,
        asker: Option<&str>,
        edit: impl FnOnce(&mut Run) -> Result<(), String> + 'static,
    ) -> Result<Summary> {
        let Entry { summary: Summary { owner, .. }, root, .. } = self.entry(id).await?;
        if asker.is_some_and(|asker| asker != owner && !triggers::KEYS.contains(&owner.as_str())) {
            bail!(anyhow!(NotOwner).context(WrongCall(format!("run {id} belongs to {owner}"))));
        }
        ensure!(root == id, WrongCall(format!("run {id} is a step of run {root}; change that one")));
        self.in_turn(async move |runner| runner.edit(id, edit).await).await
    }

    /// As a task, so that a caller who goes away leaves no change half made.
    async fn in_turn(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(Rc<Self>) -> Result<Summary> + 'static,
    ) -> Result<Summary> {
        let runner = self.clone();
        let task = actix::spawn(async move {
            let _turn = runner.turn.lock().await;
            work(runner.clone()).await
        });
        tokio::time::timeout(PATIENCE, task)
            .await
            .context("the storage takes no write; this takes effect once it does")??
    }

    fn share(&self) -> u64 {
        self.store.quota().max / SHARE_OF_QUOTA
    }

    fn room_for_unfinished(&self) -> u64 {
        self.share().min(MAX_UNFINISHED_BYTES)
    }

    fn is_full(&self) -> bool {
        let Some(index) = self.index.get().map(RefCell::borrow) else { return false };
        let unfinished = index.entries.values().filter(|entry| !entry.summary.state.has_ended());
        let asked_for = unfinished.clone().filter(|entry| entry.summary.parent.is_none());
        asked_for.count() >= MAX_UNFINISHED || history::bytes_of(unfinished) > self.room_for_unfinished()
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.news.notified().await;
        }
    }

    /// Until no run can move without a command.
    pub async fn until_idle(&self) {
        let moves = |open: &Rc<Open>| open.summary().parent.is_none() && open.summary().state == RunState::Running;
        self.until(|| !self.open.borrow().values().any(moves)).await;
    }

    /// The files of pushes that unfinished runs still need.
    pub fn carried_files(&self) -> Vec<std::path::PathBuf> {
        let books: Vec<_> = self.open.borrow().values().filter_map(|open| open.book.clone().ok()).collect();
        books.iter().flat_map(|book| &book.definition.carried).map(|(_, place)| place.clone()).collect()
    }

    /// Starts no more steps, and ends the work of those that are running. They count as cut off at the next start.
    pub async fn stop(&self) {
        self.is_stopping.set(true);
        let cannot_resume = |open: &Rc<Open>| {
            open.run.borrow().steps.iter().any(|step| step.state == StepState::Running && !step.rules.resumes)
        };
        _ = tokio::time::timeout(STOP_GRACE, self.until(|| !self.open.borrow().values().any(cannot_resume))).await;
        let _turn = tokio::time::timeout(STOP_GRACE, self.turn.lock()).await;
        let mut changes = archive::Changes::default();
        for (id, open) in self.open.take() {
            open.tasks.take();
            changes.log(id, &mut open.log.borrow_mut());
        }
        // Lets the attempts that were just aborted be dropped.
        tokio::task::yield_now().await;
        self.until(|| self.places.borrow().is_empty()).await;
        if !changes.0.state.is_empty() {
            _ = tokio::time::timeout(STOP_GRACE, self.store.commit(changes.0)).await;
        }
    }
}
