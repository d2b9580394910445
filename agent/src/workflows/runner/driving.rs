//! Moves the open runs on, stores what changes, and keeps their tasks in line with that. The caller has the turn.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use weirgate_core::Timestamp;
use weirgate_net::Task;
use weirgate_store::failpoint;

use super::archive::{self, Changes, Entry, encode};
use super::log::Log;
use super::{Occupancy, Request, Runner, history};
use crate::commands::WrongCall;
use crate::logging::shortened;
use crate::workflows::definition::{Book, Workflow};
use crate::workflows::run::{BRANCH, Ending, Judge, Run, RunState, StepRun, StepState, Summary, Verdict};
use crate::workflows::steps::Work;
use crate::workflows::values::{Data, hidden, resolve_all};

/// Across all runs, steps that only wait aside.
const MAX_BUSY_STEPS: usize = 16;

/// A step's state, and its attempt.
pub type Phase = (StepState, u32);

pub struct Open {
    /// As it is stored.
    pub run: RefCell<Run>,
    pub log: RefCell<Log>,
    pub book: Result<Rc<Book>, String>,
    pub tasks: RefCell<BTreeMap<usize, (Phase, Task)>>,
    /// It comes from the store, and has not been moved on since.
    is_cut_off: Cell<bool>,
}

impl Open {
    fn new(run: Run, log: Log, book: Result<Rc<Book>, String>) -> Rc<Self> {
        Rc::new(Self { run: run.into(), log: log.into(), book, tasks: RefCell::default(), is_cut_off: true.into() })
    }

    pub fn summary(&self) -> Summary {
        self.run.borrow().summary.clone()
    }

    pub fn workflow(&self) -> Option<&Workflow> {
        self.book.as_ref().ok()?.workflows.get(&self.run.borrow().summary.workflow)
    }

    fn busy_steps(&self) -> usize {
        let (run, steps) = (self.run.borrow(), self.workflow().into_iter().flat_map(|workflow| &workflow.steps));
        steps.zip(&run.steps).filter(|(step, state)| step.work.is_busy() && state.state == StepState::Running).count()
    }
}

pub fn secrets_of(run: &Run) -> Vec<String> {
    run.steps.iter().map(|step| &step.outputs).chain([&run.params]).flat_map(Data::secrets).collect()
}

struct ByFile<'a> {
    workflow: &'a Workflow,
    room: usize,
}

impl Judge for ByFile<'_> {
    fn verdict(&mut self, run: &Run, at: usize) -> Verdict {
        let step = &self.workflow.steps[at];
        let failed = |error| Verdict::End(Ending { error: Some(error), ..Ending::default() });
        match (step.when.as_ref().map(|when| when.is_true(&run.scope())), &step.work) {
            (Some(Ok(false)), _) => Verdict::Waive,
            (Some(Err(error)), _) => failed(error),
            (_, Work::Decision(decision)) => decision
                .decide(&run.scope())
                .map_or_else(failed, |it| Verdict::End(Ending { outputs: Data(it), error: None })),
            (_, work) if work.is_busy() && self.room == 0 => Verdict::Wait,
            (_, work) => {
                self.room -= usize::from(work.is_busy());
                Verdict::Start
            }
        }
    }

    fn outputs(&self, run: &Run) -> Result<Data, String> {
        let outputs = resolve_all(&self.workflow.settings.outputs, &run.scope()).and_then(Data::settled);
        outputs.map_err(|why| format!("the outputs: {why}"))
    }
}

impl Runner {
    fn all_open(&self) -> Vec<Rc<Open>> {
        self.open.borrow().values().cloned().collect()
    }

    async fn open(&self, entry: &Entry) -> Result<Rc<Open>> {
        if let Some(open) = self.open.borrow().get(&entry.summary.id) {
            return Ok(open.clone());
        }
        let (run, log) = archive::load_run(&self.store, entry).await?;
        let book = archive::load_definition(&self.store, &entry.definition).await.and_then(|it| self.book(&it));
        let open = Open::new(run, log, book.map_err(|error| format!("it cannot be loaded: {error:#}")));
        self.open.borrow_mut().insert(entry.summary.id, open.clone());
        Ok(open)
    }

    pub(super) async fn open_unfinished(&self, is_chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        let is_wanted = |entry: &&Entry| !entry.summary.state.has_ended() && is_chosen(entry);
        let entries: Vec<_> = self.index().await?.borrow().entries.values().filter(is_wanted).cloned().collect();
        for mut entry in entries {
            // Half a run cannot go on, and must hold up no other.
            if let Err(error) = self.open(&entry).await {
                (entry.summary.state, entry.summary.error) = (RunState::Failed, Some(format!("{error:#}")));
                let mut changes = Changes::default();
                changes.entry(&entry);
                self.store.commit(changes.0).await?;
                self.announce(&entry.summary);
                self.index().await?.borrow_mut().entries.insert(entry.summary.id, entry);
            }
        }
        Ok(())
    }

    pub(super) async fn create(self: &Rc<Self>, request: Request) -> Result<Summary> {
        let (index, book) = (self.index().await?, &request.book);
        let (id, mut changes) = (index.borrow().next_id, Changes::default());
        let mut run = request.prepare(id)?;
        let entry = Entry {
            root: request.parent.as_ref().and_then(|it| Some(index.borrow().entries.get(&it.id)?.root)).unwrap_or(id),
            definition: book.digest.clone(),
            definition_bytes: book.definition.text.len() as u64,
            request: request.fingerprint(),
            once: request.once,
            steps: run.steps.len(),
            ..Entry::default()
        };
        changes.next_id(id + 1);
        changes.run(&run, None);
        if index.borrow().entries.values().all(|other| other.definition != book.digest) {
            changes.definition(&book.digest, Some(&book.definition));
        }
        let log = Log::of(run.steps.iter().map(|_| Default::default()));
        let open = Open::new(run.clone(), log, Ok(book.clone()));
        self.move_on(&open, &mut run);
        self.save(&open, run, entry, changes).await?;
        index.borrow_mut().next_id = id + 1;
        self.open.borrow_mut().insert(id, open.clone());
        self.settle().await.map(|()| open.summary())
    }

    pub(super) async fn edit(
        self: &Rc<Self>,
        id: u64,
        edit: impl FnOnce(&mut Run) -> Result<(), String>,
    ) -> Result<Summary> {
        let entry = self.entry(id).await?;
        self.open_unfinished(|other| other.root == entry.root).await?;
        let open = self.open(&entry).await?;
        let mut run = open.run.borrow().clone();
        let edited = edit(&mut run);
        if edited.is_ok() {
            self.move_on(&open, &mut run);
            self.save(&open, run, entry, Changes::default()).await?;
        }
        self.settle().await?;
        Ok(edited.map(|()| open.summary()).map_err(WrongCall)?)
    }

    /// One run's change may let others move: those that it calls, and those that wait for room.
    pub(super) async fn settle(self: &Rc<Self>) -> Result<()> {
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for open in self.all_open() {
                let mut run = open.run.borrow().clone();
                self.move_on(&open, &mut run);
                if run != *open.run.borrow() {
                    let entry = self.entry(run.summary.id).await?;
                    self.save(&open, run, entry, Changes::default()).await?;
                    has_moved = true;
                }
            }
        }
        self.all_open().iter().for_each(|open| self.staff(open));
        self.open.borrow_mut().retain(|_, open| !open.summary().state.has_ended());
        let is_busy = |open: &&Rc<Open>| self.is_crowded(open, |other| other.state != RunState::Held);
        let busy = self.all_open().iter().filter(is_busy).map(|open| open.summary().workflow).collect();
        self.occupancy.send_replace(Occupancy { is_known: true, is_full: self.is_full(), busy });
        self.news.notify_waiters();
        Ok(())
    }

    /// Whether as many runs of its workflow count as its `concurrency` allows. Those that are steps never count.
    fn is_crowded(&self, open: &Open, counts: impl Fn(&Summary) -> bool) -> bool {
        let Some(workflow) = open.workflow() else { return false };
        let is_rival = |it: &Summary| it.workflow == workflow.name && it.parent.is_none() && !it.state.has_ended();
        let rivals = self.all_open().into_iter().map(|other| other.summary()).filter(|it| is_rival(it) && counts(it));
        rivals.count() >= usize::from(workflow.settings.concurrency.get())
    }

    fn move_on(&self, open: &Open, run: &mut Run) {
        let now = Timestamp::now();
        if self.flows.is_none() || run.summary.state.has_ended() {
            return;
        }
        if open.is_cut_off.take() {
            run.interrupt(now);
        }
        let (mut link, mut is_held) = (run.summary.parent.clone(), self.is_stopping.get());
        while let Some(parent) = link {
            let caller = self.open.borrow().get(&parent.id).map(|caller| caller.run.borrow().clone());
            let Some(caller) =
                caller.filter(|it| it.step(&parent.step).is_some_and(|step| step.state == StepState::Running))
            else {
                return run.end(RunState::Killed, Some(format!("its step in run {} has ended", parent.id)), now);
            };
            (is_held, link) = (is_held || caller.summary.state == RunState::Suspended, caller.summary.parent);
        }
        let Some(workflow) = open.workflow() else {
            return run.end(RunState::Failed, open.book.as_ref().err().cloned(), now);
        };
        let id = run.summary.id;
        let goes_first = |other: &Summary| other.started.is_some() || other.state == RunState::Queued && other.id < id;
        let has_turn = || run.summary.parent.is_some() || !self.is_crowded(open, |it| it.id != id && goes_first(it));
        if is_held {
            return;
        }
        if run.summary.state == RunState::Queued && has_turn() {
            run.begin(now);
        }
        let room = MAX_BUSY_STEPS.saturating_sub(self.all_open().iter().map(|open| open.busy_steps()).sum());
        run.advance(&mut ByFile { workflow, room }, now);
    }

    /// Text that is fit to be stored.
    pub(super) fn cleaned(&self, text: &str, secrets: &[String]) -> String {
        let text = hidden(text, secrets);
        shortened(&self.flows.as_ref().map_or_else(|| text.clone(), |flows| flows.config.redactor.apply(&text)))
    }

    async fn save(&self, open: &Open, mut run: Run, mut entry: Entry, mut changes: Changes) -> Result<()> {
        let (index, before, secrets) = (self.index().await?, open.run.borrow().clone(), secrets_of(&run));
        for (at, (step, was)) in
            run.steps.iter_mut().zip(&before.steps).enumerate().filter(|(_, (step, was))| **step != **was)
        {
            step.error = step.error.as_deref().map(|error| self.cleaned(error, &secrets));
            if let Some(text) = story(was, step) {
                open.log.borrow_mut().add(at, step.rules.name.clone(), text);
            }
        }
        run.summary.error = run.summary.error.as_deref().map(|error| self.cleaned(error, &secrets));
        changes.run(&run, Some(&before));
        changes.log(run.summary.id, &mut open.log.borrow_mut());
        let (is_news, mut entries) = (entry.summary != run.summary, None);
        if is_news {
            (entry.summary, entry.bytes) =
                (run.summary.clone(), (encode(&run).len() + open.log.borrow().bytes()) as u64);
            changes.entry(&entry);
            entries = Some(self.make_room(index.borrow().entries.clone(), entry, &mut changes));
        }
        if !changes.0.state.is_empty() {
            _ = failpoint::reach("workflow.before_commit");
            self.store.commit(changes.0).await?;
            _ = failpoint::reach("workflow.after_commit");
        }
        entries.into_iter().for_each(|entries| index.borrow_mut().entries = entries);
        if is_news && self.flows.is_some() {
            self.announce(&run.summary);
        }
        open.run.replace(run);
        Ok(())
    }

    /// Gives the index with this entry, and without the runs that it pushes out.
    fn make_room(
        &self,
        mut entries: BTreeMap<u64, Entry>,
        entry: Entry,
        changes: &mut Changes,
    ) -> BTreeMap<u64, Entry> {
        let spared = entry.root;
        entries.insert(entry.summary.id, entry);
        for old in history::surplus(&entries, spared, self.share()).into_iter().cloned().collect::<Vec<_>>() {
            changes.delete(&old);
            entries.remove(&old.summary.id);
            if entries.values().all(|entry| entry.definition != old.definition) {
                changes.definition(&old.definition, None);
            }
        }
        entries
    }

    fn staff(self: &Rc<Self>, open: &Rc<Open>) {
        let (run, mut tasks) = (open.run.borrow(), open.tasks.borrow_mut());
        tasks.retain(|at, (phase, _)| *phase == (run.steps[*at].state, run.steps[*at].attempts));
        for (at, step) in run.steps.iter().enumerate().filter(|_| self.flows.is_some() && !self.is_stopping.get()) {
            if matches!(step.state, StepState::Running | StepState::Retrying) {
                let phase = (step.state, step.attempts);
                tasks
                    .entry(at)
                    .or_insert_with(|| (phase, Task::spawn(self.clone().see_through(open.clone(), at, phase))));
            }
        }
    }
}

/// The line of the log for one change of a step.
fn story(was: &StepRun, step: &StepRun) -> Option<String> {
    let error = step.error.as_deref().unwrap_or_default();
    let line = match (step.state, step.outputs.0.get(BRANCH).filter(|_| step.rules.kind == "decision")) {
        (StepState::Pending, _) => return None,
        (StepState::Running, _) if step.attempts == 1 => "started".into(),
        (StepState::Running, _) => format!("started, attempt {}", step.attempts),
        (StepState::Retrying, _) => {
            format!("failed, and is tried again at {:.0}: {error}", step.retry_at.unwrap_or_default())
        }
        (StepState::Failed, _) => format!("failed: {error}"),
        (StepState::Succeeded, Some(branch)) => format!("took the branch {branch}"),
        (state, _) => state.to_string(),
    };
    ((was.state, was.attempts) != (step.state, step.attempts)).then_some(line)
}
