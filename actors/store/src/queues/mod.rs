//! The queue repository: the only writer of the database.
//!
//! - A commit is answered only after the fsync of a transaction that holds all of it. Whatever is waiting when
//!   the mailbox runs dry shares that fsync.
//! - A commit that does not fit waits, and holds up no other sender's.
//! - A commit that only releases records is answered at once and rides along with the next one, or a timer.
//! - After a failure whose outcome is unknown, the same transaction is repeated on a reopened database until
//!   it succeeds. Nothing else is written before it, so a processor that starts meanwhile is given its state and
//!   position as they will be.

mod events;
mod light;
mod reading;
mod recovery;
mod space;
mod writing;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, SpawnHandle};
use anyhow::Result;
use weirgate_core::clock::from_micros;
use weirgate_core::{Clock, Record};

pub use self::events::{RawRows, ReadEvents, ReadRows, Walk, WriteArrears};
use self::light::{Light, Tail};
use self::writing::{Deferred, Transaction, Waiting};
use crate::content::Volumes;
use crate::damage::Damage;
use crate::database::{self, Database, Extent, Fault, Pages, Write};
use crate::messages::{Close, Declare, EndOfStream, Inspect, LoadState, Read, Submit, WriteReleases};
use crate::{Key, QueueReport, Quota, Report, Share, one_way_messages};

/// How long releases may wait, and how often a full or failing disk is tried again.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    extent: Extent,
    /// `None` while no running processor reads it.
    share: Option<Share>,
    /// Its table has been created.
    exists: bool,
    /// Batches that were just committed, for the reader to take without decoding: offset, records and bytes.
    fresh: VecDeque<(u64, Vec<Record>, u64)>,
    tail: Tail,
    reader: Option<Read>,
    input_ended: bool,
    /// What is behind its position is to be deleted, not archived.
    erase: bool,
    /// How much of its start is history older than `provenance.max_age`.
    expired_bytes: u64,
    full: bool,
    dropped: u64,
}

pub struct Queues {
    folder: Option<PathBuf>,
    /// `None` while it cannot be opened.
    database: Option<Database>,
    pages: Pages,
    queues: BTreeMap<Key, Queue>,
    waiting: Vec<Waiting>,
    deferred: Deferred,
    light: Light,
    /// A transaction whose outcome is unknown.
    in_doubt: Option<Transaction>,
    /// The last write failed, and the next is not tried before this.
    resting_until: Option<Instant>,
    /// A commit is waiting for space that the archive and free pages may be taking.
    short_of_space: bool,
    is_shrinking: bool,
    has_ballast: bool,
    problem: Option<String>,
    flush_is_due: bool,
    timer: Option<SpawnHandle>,
    quota: Quota,
    volumes: Arc<Volumes>,
    damage: Damage,
    clock: Clock,
}

impl Actor for Queues {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.start_expiring(context);
    }
}

struct Flush;

one_way_messages!(Flush);

impl Queues {
    pub fn open(folder: Option<PathBuf>, quota: Quota, volumes: Arc<Volumes>, clock: Clock) -> Result<Self> {
        let mut queues = Self {
            damage: Damage::new(folder.as_deref(), clock.clone()),
            folder,
            database: None,
            pages: Pages::default(),
            queues: BTreeMap::from([(Key::PROVENANCE, Queue::default())]),
            waiting: Vec::new(),
            deferred: Deferred::default(),
            light: Light::default(),
            in_doubt: None,
            resting_until: None,
            short_of_space: false,
            is_shrinking: false,
            has_ballast: false,
            problem: None,
            flush_is_due: false,
            timer: None,
            quota,
            volumes,
            clock,
        };
        queues.start_up()?;
        Ok(queues)
    }

    fn database(&self) -> database::Result<&Database> {
        self.database.as_ref().ok_or_else(|| Fault::Other("the database cannot be opened".into()))
    }

    fn queue(&mut self, key: &Key) -> &mut Queue {
        self.queues.entry(key.clone()).or_default()
    }

    /// Flushes once the messages that are already waiting have been handled.
    fn flush_soon(&mut self, context: &mut Context<Self>) {
        if !std::mem::replace(&mut self.flush_is_due, true) {
            context.notify(Flush);
        }
    }

    /// The timer runs only while there is something to come back to, so an idle agent never wakes.
    fn flush_later(&mut self, context: &mut Context<Self>) {
        self.timer.get_or_insert_with(|| {
            context.run_later(PATIENCE, |queues, context| {
                queues.timer = None;
                queues.flush(true, context);
            })
        });
    }

    fn flush(&mut self, timer_fired: bool, context: &mut Context<Self>) {
        if self.resting_until.is_none_or(|until| Instant::now() >= until) {
            match self.write_what_waits(timer_fired) {
                Ok(true) => self.flush_soon(context),
                Ok(false) => {}
                Err(fault) => self.recover(fault),
            }
        }
        self.keep_promises();
        self.serve_readers();
        let has_trouble = !self.waiting.is_empty() || self.in_doubt.is_some() || self.problem.is_some();
        if self.timer.is_none() && (has_trouble || self.unwritten_releases(None) > 0 || self.wants_tidying()) {
            self.flush_later(context);
        }
    }

    /// Logs only the changes.
    fn set_problem(&mut self, problem: Option<String>) {
        match &problem {
            _ if problem == self.problem => {}
            Some(problem) => tracing::error!("cannot store records, so senders are held back: {problem}"),
            None => tracing::info!("storage works again"),
        }
        self.problem = problem;
    }
}

impl Handler<Flush> for Queues {
    type Result = ();

    fn handle(&mut self, _: Flush, context: &mut Context<Self>) {
        self.flush_is_due = false;
        self.flush(false, context);
    }
}

impl Handler<Submit> for Queues {
    type Result = ();

    fn handle(&mut self, Submit(commit, reply): Submit, context: &mut Context<Self>) {
        if commit.can_wait() {
            self.deferred.add(commit);
            _ = reply.send(());
        } else {
            self.waiting.push(Waiting::new(commit, reply));
        }
        self.flush_soon(context);
    }
}

impl Handler<WriteReleases> for Queues {
    type Result = ();

    fn handle(&mut self, WriteReleases(queue, reply): WriteReleases, context: &mut Context<Self>) {
        if self.unwritten_releases(Some(&queue)) > 0 {
            self.flush(true, context);
        }
        _ = reply.send(());
    }
}

impl Handler<Declare> for Queues {
    type Result = ();

    fn handle(&mut self, Declare(shares): Declare, context: &mut Context<Self>) {
        for (key, queue) in &mut self.queues {
            if shares.iter().any(|share| share.queue.flow == key.flow) {
                (queue.share, queue.input_ended) = (None, false);
                queue.fresh.clear();
            }
        }
        for share in shares {
            self.queue(&share.queue).share = Some(share.clone());
        }
        self.flush_soon(context);
    }
}

impl Handler<EndOfStream> for Queues {
    type Result = ();

    fn handle(&mut self, EndOfStream(queue): EndOfStream, _: &mut Context<Self>) {
        if !std::mem::replace(&mut self.queue(&queue).input_ended, true) {
            self.serve_readers();
        }
    }
}

impl Handler<LoadState> for Queues {
    type Result = ();

    fn handle(&mut self, LoadState(owner, reply): LoadState, _: &mut Context<Self>) {
        let entries = self.with_repair(|queues| queues.database()?.state(&owner.stored_name()));
        let sound = |(key, value): (String, Option<_>)| {
            if value.is_none() {
                self.damage.report(&format!("the state of {owner} under `{key}` was damaged, and is lost"));
                // Or it would be reported at every start.
                let removal = [Write::State(owner.clone(), key.as_str().into(), None)];
                _ = self.database.iter().filter(|_| self.in_doubt.is_none()).try_for_each(|it| it.apply(&removal));
            }
            Some((key.into(), value?))
        };
        let with_what_is_in_doubt = |entries: Vec<_>| {
            let mut state: BTreeMap<_, _> = entries.into_iter().filter_map(sound).collect();
            for write in self.in_doubt.iter().flat_map(|transaction| &transaction.writes) {
                match write {
                    Write::State(of, key, Some(value)) if *of == owner => _ = state.insert(key.clone(), value.clone()),
                    Write::State(of, key, None) if *of == owner => _ = state.remove(key),
                    _ => {}
                }
            }
            state.into_iter().collect()
        };
        _ = reply.send(entries.map(with_what_is_in_doubt).map_err(Into::into));
    }
}

impl Handler<Inspect> for Queues {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect, _: &mut Context<Self>) {
        let describe = |(key, queue): (&Key, &Queue)| {
            // Releases that are waiting for a commit count already: those records have been delivered.
            let released = self.deferred.position(key).map(|position| Extent { position, ..queue.extent });
            let released = released.and_then(|known| self.database().ok()?.extent(key, &known).ok());
            let extent = released.filter(|it| it.position > queue.extent.position).unwrap_or(queue.extent);
            let report = QueueReport {
                records: extent.records(),
                bytes: extent.bytes(),
                max_bytes: queue.share.as_ref().map(|share| share.limit),
                oldest: extent.head.map(|(_, time)| from_micros(time)),
                full: queue.full,
                dropped: queue.dropped,
                end: extent.end,
            };
            (key.clone(), report)
        };
        _ = reply.send(Report {
            used_bytes: self.used_bytes(),
            max_bytes: self.quota.max,
            problem: self.problem.clone(),
            damage: self.damage.recent(),
            queues: self.queues.iter().filter(|(key, _)| **key != Key::PROVENANCE).map(describe).collect(),
        });
    }
}

impl Handler<Close> for Queues {
    type Result = ();

    fn handle(&mut self, Close(reply): Close, context: &mut Context<Self>) {
        // Nobody is left to be told of these, so storing them would only make their senders' repeats into duplicates.
        self.waiting.clear();
        self.short_of_space = false;
        // The first round writes the releases, and the next ones give back the space that they free.
        let mut write_all = || {
            self.write_what_waits(true)?;
            let began = Instant::now();
            while self.wants_tidying() && began.elapsed() < PATIENCE {
                self.write_what_waits(true)?;
            }
            database::Result::Ok(())
        };
        if let Err(fault) = write_all() {
            tracing::warn!("the last releases could not be written, so some records will be sent again: {fault}");
        }
        self.database = None;
        context.stop();
        // After the content repository has had its turn to delete files.
        actix::spawn(async {
            tokio::task::yield_now().await;
            _ = reply.send(());
        });
    }
}
