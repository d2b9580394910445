#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use croner::parser::{CronParser, FixedTimeRule};
use croner::{Cron, JobType};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Interval, MissedTickBehavior};
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{Clock, Map, Period, Port, Progress, Session, Settings, Source, Template, Timestamp, clock};

const SEQUENCE: &str = "sequence";
const STATE_KEY: &str = "position";
const VERSION: u8 = 1;
/// A schedule looks at the wall clock this often, since that may be stepped during a wait.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// A clock set back by less than this does not repeat a time of day. More is taken as a correction.
const SMALL_STEP: Duration = Duration::from_secs(3 * 3600);

/// Makes records on a timer, on a schedule, or a number of them at full speed. Ticks that are missed are not made up.
/// `attr.sequence` counts from 1, and carries on after a restart if `count` is set or `content` shows it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GenerateSettings {
    /// The time between records. The first comes at once.
    every: Option<Period>,
    /// A schedule such as `*/5 * * * *`: minute, hour, day, month and weekday, with an optional second in front.
    cron: Option<String>,
    /// The time zone of `cron`, such as `Europe/Berlin`. By default UTC.
    time_zone: Option<String>,
    /// The text of each record, which may show `attr.sequence`, `attr.time`, `agent.id` and `vars`. By default empty.
    content: Option<Template>,
    /// Ends after this many records.
    count: Option<u64>,
}

impl GenerateSettings {
    fn zone(&self) -> Result<TimeZone> {
        Ok(self.time_zone.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get)?)
    }

    fn schedule(&self, zone: TimeZone) -> Result<Option<Schedule>> {
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        Ok(self.cron.as_ref().map(|cron| parser.parse(cron)).transpose()?.map(|cron| Schedule { cron, zone }))
    }
}

impl Settings for GenerateSettings {
    fn check(&self, objections: &mut Objections) {
        match (self.every, &self.cron, self.count) {
            (None, None, None) => {
                objections.error("", "nothing says when to generate", "add `every`, `cron` or `count`")
            }
            (Some(_), Some(_), _) => objections.error("cron", "`every` and `cron` are both set", "remove one of them"),
            (Some(every), ..) if every.0 < Duration::from_millis(1) => {
                objections.error("every", "the shortest period is 1ms", "for full speed, set only `count`");
            }
            _ => {}
        }
        if self.time_zone.is_some() && self.cron.is_none() {
            objections.error("time_zone", "`time_zone` has no effect without `cron`", "remove it");
        } else if let Err(error) = self.zone() {
            objections.error("time_zone", error.to_string(), "write a name like Europe/Berlin, and install tzdata");
        }
        let first = |schedule: Option<Schedule>| schedule.map(|it| it.after(Timestamp::UNIX_EPOCH)).transpose();
        if let Err(error) = self.schedule(TimeZone::UTC).and_then(first) {
            let help = "write minute, hour, day, month and weekday, as in \"30 2 * * *\"";
            objections.error("cron", format!("this is not a schedule: {error}"), help);
        }
        if self.content.as_ref().is_some_and(Template::reads_content) {
            let help = "use `attr.sequence`, `attr.time`, `agent.id` or `vars`";
            objections.error("content", "a record that is being generated has no fields to read", help);
        }
    }

    fn describe(&self) -> Description {
        let finite = self.count.is_some();
        Description { emits: Emits::Unparsed, finite, starts_over: finite, ..Description::default() }
    }
}

struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    fn after(&self, time: Timestamp) -> Result<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second())?.to_zoned_datetime(self.zone.clone());
        Ok(self.cron.find_next_occurrence(&whole_second, false).context("its time never comes")?.timestamp())
    }

    /// Waits for the next slot. However many a step of the clock passes over, they count as one.
    async fn wait(&self, clock: &Clock, last_slot: Option<Timestamp>) -> Result<Timestamp> {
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

/// Stored after a version byte.
#[derive(Default, Serialize, Deserialize)]
struct Position {
    made: u64,
    /// In seconds, and only for a schedule with fixed times of day.
    last_slot: Option<i64>,
}

pub struct Generate {
    settings: Arc<GenerateSettings>,
    schedule: Option<Schedule>,
    timer: Option<Interval>,
    position: Position,
    /// Storing it costs a write for each tick.
    needs_count: bool,
    text: String,
}

impl Source for Generate {
    type Settings = GenerateSettings;

    fn open(settings: Arc<GenerateSettings>, session: &Session) -> Result<Self> {
        let stored = session.state().get(STATE_KEY).and_then(|bytes| bytes.strip_prefix(&[VERSION]));
        let position = stored.and_then(|bytes| postcard::from_bytes(bytes).ok()).unwrap_or_default();
        let shows_count = settings.content.as_ref().is_some_and(|content| content.source().contains(SEQUENCE));
        let (schedule, needs_count) = (settings.schedule(settings.zone()?)?, settings.count.is_some() || shows_count);
        Ok(Self { settings, schedule, timer: None, position, needs_count, text: String::new() })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        if self.has_ended() {
            return Ok(Progress::End);
        }
        let is_paced = self.wait(&session.context().clock).await?;
        self.make(session);
        while !(is_paced || self.has_ended() || session.is_full()) {
            self.make(session);
        }
        if self.needs_count || self.position.last_slot.is_some() {
            session.set_state(STATE_KEY, postcard::to_extend(&self.position, vec![VERSION])?);
        }
        Ok(if self.has_ended() { Progress::End } else { Progress::More })
    }
}

impl Generate {
    fn has_ended(&self) -> bool {
        self.settings.count.is_some_and(|count| self.position.made >= count)
    }

    /// False if there is nothing to wait for.
    async fn wait(&mut self, clock: &Clock) -> Result<bool> {
        let last_slot = self.position.last_slot.and_then(|second| Timestamp::from_second(second).ok());
        if let Some(schedule) = &self.schedule {
            let slot = schedule.wait(clock, last_slot).await?;
            let is_fixed = schedule.cron.determine_job_type() == JobType::FixedTime;
            self.position.last_slot = is_fixed.then(|| slot.as_second());
        } else if let Some(every) = self.settings.every {
            let timer = self.timer.get_or_insert_with(|| tokio::time::interval(every.0));
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer.tick().await;
        }
        Ok(self.schedule.is_some() || self.timer.is_some())
    }

    fn make(&mut self, session: &mut Session) {
        self.position.made += 1;
        let attributes = Map::from_distinct(vec![(SEQUENCE.into(), self.position.made.into())]);
        let mut record = session.create(bytes::Bytes::new(), attributes);
        self.text.clear();
        match self.settings.content.as_ref().map_or(Ok(()), |content| content.render(&record, &mut self.text)) {
            Ok(()) => {
                record.content = self.text.as_str().into();
                session.add_made(record.content.size());
                session.emit(record, Port::SUCCESS);
            }
            Err(reason) => session.fail(record, reason),
        }
    }
}
