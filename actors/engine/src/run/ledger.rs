//! A job's totals. Each root stores its own with the commit that they count, so they are exact after any crash.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::monitor::Activity;
use weirgate_core::registry::Role;
use weirgate_core::{Monitor, RunId, Text};
use weirgate_store::{Commit, Key, Store, Tally};

use super::{FINISHED, KEY, VERSION, owner};
use crate::Plan;
use crate::plan::Limits;

/// How far a job's run has come, over all the times it was started.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RunStatus {
    pub id: String,
    pub read: u64,
    /// By all sinks together.
    pub written: u64,
    /// Records that failed, whether they became dead letters or left by a `failure` port that is read.
    pub dirty: u64,
    /// By a rule of the flow.
    pub dropped: u64,
    /// How many more its sources expect to read, if they all know.
    pub unread: Option<u64>,
    /// The time that it has been running.
    pub seconds: f64,
    /// The longest that any source was held back by the rest of the flow.
    pub reader_wait_seconds: f64,
    /// The longest that any sink had nothing to write.
    pub writer_wait_seconds: f64,
    /// Why it cannot finish, such as the error limit that it has passed.
    pub failure: Option<String>,
}

/// One root's part. It is stored after a version byte.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Entry {
    /// An entry of another run counts for nothing.
    run: u64,
    tally: Tally,
    age: Duration,
    reader_wait: Duration,
    writer_wait: Duration,
}

pub struct Ledger {
    run: RunId,
    owner: Key,
    limits: Limits,
    entries: RefCell<Vec<(Text, Entry)>>,
    /// How old the run was when this was opened, and when that was.
    opened: (Duration, Instant),
    final_age: Cell<Option<Duration>>,
    on_too_many_errors: Box<dyn Fn()>,
}

impl Ledger {
    pub async fn open(store: &Store, plan: &Plan, run: RunId, on_too_many_errors: Box<dyn Fn()>) -> Result<Rc<Self>> {
        let (owner, mut entries, mut age) = (owner(&plan.flow), Vec::new(), Duration::ZERO);
        for (root, bytes) in store.state(&owner).await?.iter().filter(|(key, _)| *key != KEY && *key != FINISHED) {
            let entry = weirgate_core::stored::read::<Entry>(VERSION, bytes);
            if let Some(entry) = entry.filter(|entry| entry.run == run.0) {
                age = age.max(entry.age);
                entries.push((root.clone(), entry));
            }
        }
        let (limits, entries, opened) = (plan.limits, RefCell::new(entries), (age, Instant::now()));
        Ok(Rc::new(Self { run, owner, limits, entries, opened, final_age: Cell::new(None), on_too_many_errors }))
    }

    /// `role` is `None` for a root that only feeds retried records.
    pub fn account(self: &Rc<Self>, root: &Text, role: Option<Role>, monitor: Monitor) -> Account {
        let entries = &mut *self.entries.borrow_mut();
        let at = entries.iter().position(|(name, _)| name == root).unwrap_or_else(|| {
            entries.push((root.clone(), Entry { run: self.run.0, ..Entry::default() }));
            entries.len() - 1
        });
        let account = Account { ledger: self.clone(), at, role, monitor, counted: Cell::default() };
        account.counted.set(account.waited());
        account
    }

    pub fn stop_the_clock(&self) {
        self.final_age.set(Some(self.age()));
    }

    /// Which error limit has been passed. A share says nothing before the end.
    pub fn failure(&self, has_ended: bool) -> Option<String> {
        let Tally { read, parts, dirty, .. } = self.sum().tally;
        if let Some(most) = self.limits.errors.filter(|most| dirty > *most) {
            return Some(format!("the number of dirty records is {dirty}, and `limits.errors` allows {most}"));
        }
        let (most, all) = (self.limits.error_share.filter(|_| has_ended)?.0, read + parts);
        // The margin keeps 57 of 10,000 within 0.57%, which no float is exactly.
        (dirty as f64 * 100.0 > most * all as f64 * (1.0 + 1e-12))
            .then(|| format!("{dirty} of {all} records are dirty, and `limits.error_share` allows {most}%"))
    }

    pub fn status(&self) -> RunStatus {
        let Entry { tally: Tally { read, written, dirty, dropped, .. }, reader_wait, writer_wait, .. } = self.sum();
        RunStatus {
            id: self.run.to_string(),
            read,
            written,
            dirty,
            dropped,
            seconds: self.age().as_secs_f64(),
            reader_wait_seconds: reader_wait.as_secs_f64(),
            writer_wait_seconds: writer_wait.as_secs_f64(),
            ..RunStatus::default()
        }
    }

    fn age(&self) -> Duration {
        self.final_age.get().unwrap_or_else(|| self.opened.0 + self.opened.1.elapsed())
    }

    fn sum(&self) -> Entry {
        let mut sum = Entry::default();
        for (_, entry) in self.entries.borrow().iter() {
            sum.tally += entry.tally;
            sum.reader_wait = sum.reader_wait.max(entry.reader_wait);
            sum.writer_wait = sum.writer_wait.max(entry.writer_wait);
        }
        sum
    }
}

/// A root's hold on its entry.
pub struct Account {
    ledger: Rc<Ledger>,
    at: usize,
    role: Option<Role>,
    monitor: Monitor,
    /// How much of the monitor's waiting, as a reader and as a writer, is in the entry.
    counted: Cell<(Duration, Duration)>,
}

impl Account {
    /// Puts the new totals into a commit, and gives them for [`Self::settle`]. One commit is open at a time.
    pub fn enter(&self, commit: &mut Commit) -> Entry {
        let (root, mut entry) = self.ledger.entries.borrow()[self.at].clone();
        let (waited, counted) = (self.waited(), self.counted.replace(self.waited()));
        entry.tally += commit.tally;
        entry.age = self.ledger.age();
        entry.reader_wait += waited.0.saturating_sub(counted.0);
        entry.writer_wait += waited.1.saturating_sub(counted.1);
        if commit.tally != Tally::default() {
            let bytes = weirgate_core::stored::write(vec![VERSION], &entry);
            commit.totals = Some((self.ledger.owner.clone(), (root, Some(bytes.into()))));
        }
        entry
    }

    /// The store has taken the commit.
    pub fn settle(&self, entry: Entry) {
        let before = std::mem::replace(&mut self.ledger.entries.borrow_mut()[self.at].1, entry);
        if entry.tally.dirty > before.tally.dirty && self.ledger.failure(false).is_some() {
            (self.ledger.on_too_many_errors)();
        }
    }

    fn waited(&self) -> (Duration, Duration) {
        let spent =
            |role, activity| if self.role == Some(role) { self.monitor.spent(activity) } else { Duration::ZERO };
        (spent(Role::Source, Activity::WaitingForOutput), spent(Role::Sink, Activity::WaitingForInput))
    }
}
