//! The reading thread. It makes a poll each time it is asked to, and ends at its first error.

use std::mem::take;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weirgate_core::Monitor;
use weirgate_core::monitor::Expected;
use weirgate_net::Trouble;

use super::follow::Horizons;
use super::lane::{Lane, Reader};
use super::outlet::{News, Outlet};
use super::selection::Selection;
use super::settings::SqlInSettings;
use super::whole;
use crate::drivers::{Database, Purpose};
use crate::worker::Stop;

/// A column that is added to the table is found after this long.
const SELECTION_SHELF_LIFE: Duration = Duration::from_secs(60);
/// A wait for a transaction becomes a problem after this long.
const QUIET_WAIT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Poller {
    settings: Arc<SqlInSettings>,
    database: Database,
    selection: Option<(Selection, Instant)>,
    lanes: Vec<Lane>,
    /// For the rows with a cursor, and for those without.
    horizons: [Horizons; 2],
    outlet: Outlet,
    monitor: Monitor,
}

fn open(settings: &SqlInSettings, stop: Stop) -> Database {
    Database::new(Arc::new(settings.connection.clone()), Purpose::Reading, stop)
}

impl Poller {
    pub fn new(settings: Arc<SqlInSettings>, lanes: Vec<Lane>, outlet: Outlet, monitor: Monitor, stop: Stop) -> Self {
        let database = open(&settings, stop);
        Self { settings, database, selection: None, lanes, horizons: Default::default(), outlet, monitor }
    }

    pub fn serve(mut self, polls: &mpsc::Receiver<()>) {
        let failure = polls.iter().find_map(|()| self.poll().and_then(|()| self.outlet.tell(News::Done)).err());
        failure.into_iter().for_each(|error| _ = self.outlet.tell(News::Failed(error)));
    }

    fn poll(&mut self) -> Result<()> {
        let (selection, made) = match self.selection.take().filter(|(_, made)| made.elapsed() < SELECTION_SHELF_LIFE) {
            Some(known) => known,
            None => (Selection::of(&self.settings, &mut self.database)?, Instant::now()),
        };
        if self.lanes.iter().any(|lane| lane.fingerprint != selection.fingerprint) {
            self.monitor.report("the stored position is for another table, query or key, so all rows are read anew");
            self.forget()?;
        }
        if self.settings.cursor.is_some() { self.follow(&selection) } else { self.read_whole(&selection) }?;
        self.selection = Some((selection, made));
        Ok(())
    }

    fn forget(&mut self) -> Result<()> {
        self.horizons = Default::default();
        take(&mut self.lanes).iter().try_for_each(|lane| self.outlet.tell(News::Position(lane.key(), None)))
    }

    fn follow(&mut self, selection: &Selection) -> Result<()> {
        let parts =
            if selection.cursor_may_be_null { selection.split_by_null().into() } else { vec![selection.clone()] };
        let mut trouble = Trouble::new(&self.monitor);
        for ((number, part), horizons) in (0..).zip(&parts).zip(&mut self.horizons) {
            let known = self.lanes.iter().position(|lane| lane.number == number).unwrap_or_else(|| {
                self.lanes.push(Lane::new(number, selection));
                self.lanes.len() - 1
            });
            let mut reader = Reader { database: &mut self.database, outlet: &mut self.outlet };
            let (lane, mut stuck, mut attempts) = (&mut self.lanes[known], (Instant::now(), Vec::new()), 0);
            while !horizons.catch_up(lane, &mut reader, part, self.settings.grace().0)? {
                if lane.floor != stuck.1 {
                    (stuck, attempts) = ((Instant::now(), lane.floor.clone()), 0);
                }
                let who = horizons.obstacle().map(|it| format!(": {it}")).unwrap_or_default();
                let problem = format!("further rows wait for an open transaction, which may commit older ones{who}");
                trouble.set((stuck.0.elapsed() > QUIET_WAIT).then_some(problem));
                reader.outlet.tell(News::Pause)?;
                std::thread::sleep(weirgate_net::backoff(attempts, LONGEST_PAUSE));
                attempts += 1;
            }
        }
        trouble.set(None);
        Ok(())
    }

    fn read_whole(&mut self, selection: &Selection) -> Result<()> {
        let repeats = self.settings.when().is_set();
        if self.lanes.is_empty() {
            if self.settings.channels() > 1 && selection.order.is_empty() {
                self.monitor.report("the table has no key to split it by, so one channel reads it; set `key`");
            }
            self.lanes = whole::split(selection, self.settings.channels(), &mut self.database)?;
            for lane in &self.lanes {
                self.outlet.tell(News::Position(lane.key(), Some(lane.to_bytes())))?;
            }
        }
        if let Some(rows) = selection.estimate {
            self.monitor.expect(Expected::Records(rows.saturating_sub(self.lanes.iter().map(|it| it.count).sum())));
        }
        let mut unread: Vec<_> = self.lanes.iter_mut().filter(|lane| !lane.is_done).collect();
        let share = self.outlet.shares(unread.len().max(1) as u64);
        // An error goes to the flow at once, which then stops the other channels.
        let read = |lane: &mut Lane, database: &mut Database| {
            let outlet = &mut share();
            let result = whole::read(lane, &mut Reader { database, outlet }, selection, repeats);
            result.or_else(|error| outlet.tell(News::Failed(error)))
        };
        let settings = &self.settings;
        std::thread::scope(|scope| {
            let own = unread.pop();
            for lane in unread {
                let (stop, thread) = (self.database.stop.clone(), std::thread::Builder::new().name("sql_in".into()));
                thread
                    .spawn_scoped(scope, move || read(lane, &mut open(settings, stop)))
                    .context("cannot start a thread")?;
            }
            own.map_or(Ok(()), |lane| read(lane, &mut self.database))
        })?;
        if repeats { self.forget() } else { Ok(()) }
    }
}
