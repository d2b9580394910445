//! When a source acts: every so often, or on a cron schedule. Ticks that are missed are not made up.

use std::time::Duration;

use anyhow::{Context, Result};
use croner::parser::{CronParser, FixedTimeRule};
use croner::{Cron, JobType};
use jiff::tz::TimeZone;
use tokio::time::{Interval, MissedTickBehavior};
use weirgate_core::settings::Objections;
use weirgate_core::{Clock, Period, Session, Timestamp, clock};

/// Holds the second of the last slot, and only for a schedule with fixed times of day.
const STATE_KEY: &str = "slot";
/// A schedule looks at the wall clock this often, since that may be stepped during a wait.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// A clock set back by less than this does not repeat a time of day. More is taken as a correction.
pub const SMALL_STEP: Duration = Duration::from_secs(3 * 3600);

/// A source's settings `every`, `cron` and `time_zone`, in that order.
pub struct When<'a>(pub Option<Period>, pub &'a Option<String>, pub &'a Option<String>);

impl When<'_> {
    pub fn is_set(&self) -> bool {
        self.0.is_some() || self.1.is_some()
    }

    pub fn check(&self, objections: &mut Objections) {
        let Self(every, cron, time_zone) = self;
        if every.is_some() && cron.is_some() {
            objections.error("cron", "`every` and `cron` are both set", "remove one of them");
        } else if every.is_some_and(|every| every.0 < Duration::from_millis(1)) {
            objections.error("every", "the shortest period is 1ms", "write a longer one");
        }
        if time_zone.is_some() && cron.is_none() {
            objections.error("time_zone", "`time_zone` has no effect without `cron`", "remove it");
        } else if let Err(error) = self.zone() {
            objections.error("time_zone", error.to_string(), "write a name like Europe/Berlin, and install tzdata");
        }
        let first = |schedule: Option<Schedule>| schedule.map(|it| it.after(Timestamp::UNIX_EPOCH)).transpose();
        if let Err(error) = self.schedule(TimeZone::UTC).and_then(first) {
            let help = "write minute, hour, day, month and weekday, as in \"30 2 * * *\"";
            objections.error("cron", format!("this is not a schedule: {error}"), help);
        }
    }

    /// For a source that does nothing but poll.
    pub fn require(&self, objections: &mut Objections) {
        if !self.is_set() {
            objections.error("", "nothing says when to poll", "add `every: 10s`, or `cron`");
        }
        self.check(objections);
    }

    pub fn ticker(&self) -> Result<Ticker> {
        Ok(Ticker { schedule: self.schedule(self.zone()?)?, every: self.0, timer: None })
    }

    pub fn zone(&self) -> Result<TimeZone> {
        Ok(self.2.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get)?)
    }

    pub fn schedule(&self, zone: TimeZone) -> Result<Option<Schedule>> {
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        Ok(self.1.as_ref().map(|cron| parser.parse(cron)).transpose()?.map(|cron| Schedule { cron, zone }))
    }
}

pub struct Ticker {
    schedule: Option<Schedule>,
    every: Option<Period>,
    timer: Option<Interval>,
}

impl Ticker {
    /// Waits for the next tick. The first of a period comes at once. False if there is nothing to wait for.
    pub async fn tick(&mut self, session: &mut Session) -> Result<bool> {
        if let Some(schedule) = &self.schedule {
            let stored = session.state().get(STATE_KEY).and_then(|bytes| bytes[..].try_into().ok());
            let last_slot = stored.and_then(|second| Timestamp::from_second(i64::from_le_bytes(second)).ok());
            let slot = schedule.wait(&session.context().clock, last_slot).await?;
            match schedule.cron.determine_job_type() {
                JobType::FixedTime => session.set_state(STATE_KEY, slot.as_second().to_le_bytes().to_vec()),
                _ => session.remove_state(STATE_KEY),
            }
        } else if let Some(every) = self.every {
            let timer = self.timer.get_or_insert_with(|| tokio::time::interval(every.0));
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer.tick().await;
        }
        Ok(self.schedule.is_some() || self.timer.is_some())
    }
}

pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn after(&self, time: Timestamp) -> Result<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second())?.to_zoned_datetime(self.zone.clone());
        Ok(self.cron.find_next_occurrence(&whole_second, false).context("its time never comes")?.timestamp())
    }

    /// Waits for the next slot. However many a step of the clock passes over, they count as one.
    pub async fn wait(&self, clock: &Clock, last_slot: Option<Timestamp>) -> Result<Timestamp> {
        loop {
            let before = clock.now();
            let fired = last_slot.filter(|last| (before..before + SMALL_STEP).contains(last));
            let slot = self.after(fired.unwrap_or(before))?;
            tokio::time::sleep(slot.duration_since(before).unsigned_abs().min(LONGEST_SLEEP)).await;
            let now = clock.now();
            if now >= slot && clock::is_synced(before) == clock::is_synced(now) {
                return Ok(slot);
            }
        }
    }
}
