//! Hands a sink the records of its queue, and releases them as their outcomes come in.
//!
//! The queue's position passes a record only when it and all before it have an outcome. When the sink lets go
//! of a parcel undecided, or fails, the round is over, and the next one starts again from the position.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::Notify;
use tokio::time::timeout;
use weirgate_core::event::EventKind;
use weirgate_core::memory::window_records;
use weirgate_core::monitor::Activity;
use weirgate_core::parcel::{Round, Slip};
use weirgate_core::registry::{AnySink, OpenSink};
use weirgate_core::{Context, Outcome, Parcel, Port, Record, Session, Text};
use weirgate_store::{Page, Release, Wait, failpoint};

use super::screen::Screen;
use super::{Backoff, Harness, close, guarded, guarded_future};
use crate::plan::SinkOptions;

/// No more is read while this much has no outcome yet.
const WINDOW_BYTES: u64 = 4 << 20;
/// Records are not kept waiting in memory for longer: they may be dropped or purged in the meantime.
const PAGE_SHELF_LIFE: Duration = Duration::from_secs(1);
/// How long a stopping sink may take to finish what it was handed.
const SETTLE_GRACE: Duration = Duration::from_secs(2);

/// A parcel that is out.
struct Handed {
    slip: Rc<Slip>,
    released: usize,
    bytes: u64,
}

/// What the feeding and the releasing halves share.
struct Window {
    handed: RefCell<VecDeque<Handed>>,
    /// All before this offset has its outcome.
    position: Cell<u64>,
    /// What the offsets in parcels count from.
    origin: u64,
    destination: RefCell<Text>,
    /// An outcome has come in, or the round was recalled.
    news: Rc<Notify>,
    /// The releasing half has acted on the news.
    moved: Notify,
}

/// Opens the sink now, and gives the task that runs it.
pub fn start(
    harness: Harness,
    session: Session,
    open: OpenSink,
    options: Arc<SinkOptions>,
    knows_last_parcel: bool,
) -> impl Future<Output = ()> {
    let context = session.context().clone();
    let sink = guarded(|| open(&context));
    async move {
        let window = Window {
            handed: RefCell::default(),
            position: Cell::new(0),
            origin: harness.store.origin(),
            destination: RefCell::default(),
            news: Rc::default(),
            moved: Notify::new(),
        };
        let (screen, round) = (Screen::new(options), window.new_round());
        let wait = Wait::ForRecordsOrEndOfStream;
        let mut feeder = Feeder {
            harness: &harness,
            window: &window,
            context,
            open,
            sink,
            screen,
            round,
            wait,
            knows_last_parcel,
            has_finished: false,
        };
        let mut releaser = Releaser { harness: &harness, window: &window, session };
        let stopped = async {
            harness.unless_stopped(std::future::pending::<()>()).await;
            tokio::time::sleep(SETTLE_GRACE).await;
        };
        tokio::select! {
            () = feeder.run() => {}
            () = releaser.run() => {}
            () = stopped => {}
        }
        feeder.round.recall();
        releaser.release();
        harness.let_trees_commit().await;
        if let Ok(sink) = feeder.sink {
            close(sink.close()).await;
        }
    }
}

impl Window {
    fn new_round(&self) -> Rc<Round> {
        let news = self.news.clone();
        Round::new(move || news.notify_one())
    }

    fn is_full(&self) -> bool {
        let handed = self.handed.borrow();
        let records: usize = handed.iter().map(|it| it.slip.records.len() - it.released).sum();
        // A sink may need a second record to tell a bad one from an outage, however large the first is.
        records >= window_records() || records > 1 && handed.iter().map(|it| it.bytes).sum::<u64>() >= WINDOW_BYTES
    }

    fn is_empty(&self) -> bool {
        self.handed.borrow().is_empty()
    }

    fn can_release(&self) -> bool {
        self.handed.borrow().front().is_some_and(|oldest| oldest.slip.outcomes.borrow()[oldest.released].is_some())
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.moved.notified().await;
        }
    }

    fn hand(&self, first: u64, records: Vec<Record>, round: &Rc<Round>) -> Parcel {
        let bytes = records.iter().map(|record| record.content.size()).sum();
        let (parcel, slip) = Parcel::new(self.origin + first, records, round);
        self.handed.borrow_mut().push_back(Handed { slip, released: 0, bytes });
        parcel
    }
}

struct Feeder<'a> {
    harness: &'a Harness,
    window: &'a Window,
    context: Context,
    open: OpenSink,
    sink: Result<Box<dyn AnySink>>,
    screen: Screen,
    round: Rc<Round>,
    wait: Wait,
    knows_last_parcel: bool,
    has_finished: bool,
}

impl Feeder<'_> {
    /// Returns when the shell is told to stop and nothing more can be expected from the sink.
    async fn run(&mut self) {
        let (harness, window, monitor) = (self.harness, self.window, self.context.monitor.clone());
        let mut backoff = Backoff::default();
        loop {
            let position = window.position.get();
            let outcome = self.feed_round(&mut backoff).await;
            if outcome.is_ok() && !self.round.is_recalled() {
                return window.until(|| window.is_empty() || self.round.is_recalled()).await;
            }
            self.round.recall();
            window.until(|| !window.can_release()).await;
            window.handed.borrow_mut().clear();
            self.round = window.new_round();
            let pause = async {
                match outcome {
                    Err(error) => {
                        self.sink = Err(anyhow!("the sink is closed"));
                        backoff.after(error, &monitor).await;
                        self.sink = guarded(|| (self.open)(&self.context));
                    }
                    // A sink that keeps handing everything back must not spin.
                    Ok(()) if window.position.get() == position => tokio::time::sleep(Duration::from_millis(10)).await,
                    Ok(()) => {}
                }
            };
            if harness.unless_stopped(pause).await.is_none() {
                return;
            }
        }
    }

    /// Feeds until the round is recalled, the sink fails, or the shell is told to stop.
    async fn feed_round(&mut self, backoff: &mut Backoff) -> Result<()> {
        let (harness, window, round) = (self.harness, self.window, self.round.clone());
        let mut page = Page { first: window.position.get(), ..Page::default() };
        window.destination.replace(self.sink()?.destination());
        loop {
            let next = async {
                tokio::select! {
                    biased;
                    () = window.until(|| round.is_recalled()) => None,
                    parcel = self.next_parcel(&mut page) => Some(parcel),
                }
            };
            let Some(parcel) = harness.unless_stopped(next).await.flatten().transpose()? else { return Ok(()) };
            guarded_future(self.sink()?.send(parcel)).await?;
            backoff.succeeded(&self.context.monitor);
        }
    }

    fn sink(&mut self) -> Result<&mut Box<dyn AnySink>> {
        self.sink.as_mut().map_err(|error| anyhow!("{error:#}"))
    }

    /// `page` holds what has been read and not handed over, and otherwise says where to read next.
    async fn next_parcel(&mut self, page: &mut Page) -> Result<Parcel> {
        loop {
            if page.records.is_empty() {
                *page = self.read(page.first).await?;
            }
            if self.knows_last_parcel {
                // In a steady flow this costs no write: the release went with the commit of these records.
                self.window.until(|| self.window.is_empty()).await;
                self.harness.root.all_committed().await;
                self.harness.store.write_releases(&self.harness.key).await?;
            }
            let verdicts = self.screen.verdicts(page, self.context.clock.now());
            let screened_out = verdicts.iter().take_while(|verdict| verdict.is_some()).count();
            if screened_out > 0 {
                let parcel = self.hand(page, screened_out);
                verdicts
                    .into_iter()
                    .flatten()
                    .take(screened_out)
                    .enumerate()
                    .for_each(|(at, it)| parcel.settle(at, it));
                continue;
            }
            let sendable = verdicts.iter().position(Option::is_some).unwrap_or(page.records.len());
            match timeout(PAGE_SHELF_LIFE, guarded_future(self.sink()?.ready())).await {
                Ok(wanted) => {
                    let count = self.harness.pacer.batch_of(&page.records[..wanted?.clamp(1, sendable)]);
                    self.harness.pacer.admit(&mut page.records[..count].iter()).await;
                    return Ok(self.hand(page, count));
                }
                Err(_) => page.records = Vec::new(),
            }
            let recheck = self.screen.recheck_after().unwrap_or(Duration::MAX);
            timeout(recheck, guarded_future(self.sink()?.ready())).await.unwrap_or(Ok(0))?;
        }
    }

    fn hand(&self, page: &mut Page, count: usize) -> Parcel {
        let rest = page.records.split_off(count);
        let parcel = self.window.hand(page.first, std::mem::replace(&mut page.records, rest), &self.round);
        page.first += count as u64;
        parcel
    }

    /// Gives at least one record.
    async fn read(&mut self, from: u64) -> Result<Page> {
        let (harness, window, monitor) = (self.harness, self.window, self.context.monitor.clone());
        window.until(|| !window.is_full()).await;
        loop {
            let read = harness.store.read_verified(&harness.key, from, self.wait);
            let show_idleness = async {
                window.until(|| window.is_empty()).await;
                monitor.set_activity(Activity::WaitingForInput);
                std::future::pending().await
            };
            let may_finish = self.wait == Wait::ForRecords && !self.has_finished;
            let page = tokio::select! {
                biased;
                page = read => page?,
                () = harness.until(|place| place.is_finishing), if may_finish => {
                    self.finish().await?;
                    continue;
                }
                never = show_idleness => never,
            };
            if !page.records.is_empty() {
                monitor.set_activity(Activity::WaitingForOutput);
                self.screen.look_ahead(&page, &harness.store, &harness.key).await?;
                return Ok(page);
            }
            self.sink()?.flush();
            window.until(|| window.is_empty()).await;
            harness.root.all_committed().await;
            (harness.on_end)();
            // Dead letters may still be retried into it.
            self.wait = Wait::ForRecords;
        }
    }

    async fn finish(&mut self) -> Result<()> {
        self.window.until(|| self.window.is_empty()).await;
        self.harness.root.all_committed().await;
        self.harness.store.write_releases(&self.harness.key).await?;
        guarded_future(self.sink()?.finish()).await?;
        _ = failpoint::reach("sink.after_finish");
        self.context.monitor.set_problem(None);
        self.has_finished = true;
        (self.harness.on_finish)();
        Ok(())
    }
}

struct Releaser<'a> {
    harness: &'a Harness,
    window: &'a Window,
    session: Session,
}

impl Releaser<'_> {
    async fn run(&mut self) {
        loop {
            self.window.news.notified().await;
            self.harness.root.credit().await;
            self.release();
            self.window.moved.notify_waiters();
        }
    }

    /// Makes one tree of the records at the front that have their outcomes.
    fn release(&mut self) {
        let (mut records, mut outcomes) = (Vec::new(), Vec::new());
        while self.window.can_release() {
            let mut handed = self.window.handed.borrow_mut();
            let oldest = &mut handed[0];
            outcomes.extend(oldest.slip.outcomes.borrow()[oldest.released..].iter().map_while(Clone::clone));
            let released = oldest.released + outcomes.len() - records.len();
            records.extend_from_slice(&oldest.slip.records[oldest.released..released]);
            self.window.position.set(oldest.slip.first - self.window.origin + released as u64);
            oldest.released = released;
            if released == oldest.slip.records.len() {
                handed.pop_front();
            }
        }
        if records.is_empty() {
            return;
        }
        _ = failpoint::reach("sink.before_release");
        tracing::debug!("{} records have their outcome", records.len());
        let (outlets, destination) = (self.harness.outlets(), self.window.destination.borrow());
        let is_success_read = !outlets.ports[Port::SUCCESS.0].1.is_empty();
        let session = &mut self.session;
        session.begin(records);
        for outcome in outcomes {
            let record = session.get().expect("each outcome has its record");
            match outcome {
                Outcome::Delivered if is_success_read => {
                    session.note(EventKind::Send, &destination, record.id);
                    session.emit(record, Port::SUCCESS);
                }
                Outcome::Delivered => session.finish(record.id, EventKind::Send, &destination),
                Outcome::Failed(reason) => session.fail(record, reason),
                Outcome::Expired(rule) => {
                    session.count("expired", 1);
                    session.finish(record.id, EventKind::Expire, rule);
                }
                Outcome::Dropped(rule) => session.remove(record, rule),
            }
        }
        let effects = session.commit().expect("each record was just given its outcome");
        let release = Release { queue: self.harness.key.clone(), position: self.window.position.get(), erase: false };
        self.harness.root.emit(&outlets, &self.harness.key, effects, Some(release));
    }
}
