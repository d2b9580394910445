//! The source that makes a record for each slot of a schedule, by a stated rule for those that it has missed.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::is_synced;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{Map, Port, Progress, Session, Settings, Source, Timestamp};
use weirgate_processors::schedule::{LONGEST_SLEEP, SMALL_STEP, Schedule, When};

use crate::workflows::runner::{decode, encode};

/// The attribute that holds a record's slot.
pub const SLOT: &str = "slot";
const MAX_MADE_UP: usize = 100;
/// A slot counts as missed once it is this old.
const GRACE: SignedDuration = SignedDuration::from_secs(60);

/// Makes an empty record at each time of a schedule, with that time as the attribute `slot`. Unlike `generate` it
/// stores the last slot, and so can make up for those that it missed. It waits until the clock is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleSettings {
    /// Minute, hour, day, month and weekday, with an optional second in front, as in `30 2 * * *`.
    #[schemars(required)]
    cron: Option<String>,
    /// The time zone of `cron`, such as `Europe/Berlin`. By default UTC.
    time_zone: Option<String>,
    /// What becomes of slots that passed while the agent was down, or while the workflow's last run went on.
    #[serde(default)]
    missed: Missed,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Missed {
    /// The latest is made up.
    #[default]
    Latest,
    /// None is.
    Skip,
    /// Each is, in order, up to the latest 100 after a restart.
    All,
}

impl ScheduleSettings {
    fn when(&self) -> When<'_> {
        When(None, &self.cron, &self.time_zone)
    }
}

impl Settings for ScheduleSettings {
    fn check(&self, objections: &mut Objections) {
        match self.cron {
            Some(_) => self.when().check(objections),
            None => objections.error("", "`cron` is missing", "add one, as in `cron: \"30 2 * * *\"`"),
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Unparsed, runs_once: true, ..Description::default() }
    }
}

/// All slots up to `passed` are dealt with. A changed schedule owes nothing for the time before it.
#[derive(Serialize, Deserialize)]
struct Position {
    schedule: (Option<String>, Option<String>),
    passed: Timestamp,
}

pub struct Slots {
    settings: Arc<ScheduleSettings>,
    schedule: Schedule,
}

impl Source for Slots {
    type Settings = ScheduleSettings;

    fn open(settings: Arc<ScheduleSettings>, _: &Session) -> Result<Self> {
        let schedule = settings.when().schedule(settings.when().zone()?)?.context("there is no `cron`")?;
        Ok(Self { settings, schedule })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let schedule = (self.settings.cron.clone(), self.settings.time_zone.clone());
        let stored = session.state().get(SLOT).and_then(|bytes| decode::<Position>(bytes).ok());
        let before = stored.filter(|position| position.schedule == schedule).map(|position| position.passed);
        let (slots, passed) = loop {
            let now = session.context().clock.now();
            // A clock that is set back by much was wrong before, and its slots must not hold up the true ones.
            let pause = match before.filter(|passed| *passed < now + SMALL_STEP) {
                _ if !is_synced(now) => LONGEST_SLEEP,
                None => break (Vec::new(), now),
                Some(passed) => match self.schedule.after(passed)? {
                    next if next > now => next.duration_since(now).unsigned_abs().min(LONGEST_SLEEP),
                    _ => break self.due(passed, now)?,
                },
            };
            tokio::time::sleep(pause).await;
        };
        session.set_state(SLOT, encode(&Position { schedule, passed }));
        for slot in slots {
            let record = session.create("", Map::from_iter([(SLOT, slot)]));
            session.emit(record, Port::SUCCESS);
        }
        Ok(Progress::More)
    }
}

impl Slots {
    /// The slots to fire of those after `passed`, and the last of them all. There must be one.
    fn due(&self, passed: Timestamp, now: Timestamp) -> Result<(Vec<Timestamp>, Timestamp)> {
        let wanted = if self.settings.missed == Missed::All { MAX_MADE_UP } else { 1 };
        // Looking back ever further finds the latest without a walk through years of them.
        let (mut reach, mut slots) = (GRACE, VecDeque::new());
        loop {
            let from = now.checked_sub(reach).map_or(passed, |from| from.max(passed));
            let following = |slot: &Timestamp| self.schedule.after(*slot).ok().filter(|next| *next <= now);
            slots.clear();
            slots.extend(std::iter::successors(Some(from), following).skip(1));
            if slots.len() >= wanted || from == passed {
                break;
            }
            reach *= 2;
        }
        slots.drain(..slots.len().saturating_sub(wanted));
        let last = slots.back().copied().unwrap_or(now);
        slots.retain(|slot| self.settings.missed != Missed::Skip || now.duration_since(*slot) <= GRACE);
        Ok((slots.into(), last))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use weirgate_core::testing::Bench;

    use super::*;

    /// Sets the clock to each time in turn, as after a restart, and gives the slots that fire then.
    fn fired(settings: &str, times: &[&str]) -> Vec<String> {
        let (mut bench, mut fired) = (Bench::<ScheduleSettings>::new(settings), Vec::new());
        actix::System::new().block_on(async {
            for time in times {
                bench.time.set(format!("{time}Z").parse().unwrap());
                let mut slots = bench.open::<Slots>().unwrap();
                if let Ok(read) = tokio::time::timeout(Duration::ZERO, bench.read(&mut slots)).await {
                    let slot =
                        |(_, record): &(_, weirgate_core::Record)| record.attributes.get(SLOT).unwrap().to_string();
                    fired.extend(read.unwrap().0.records.iter().map(slot).map(|slot| slot[..16].to_owned()));
                }
            }
        });
        fired
    }

    #[test]
    fn missed_slots_follow_the_rule() {
        let times = ["2027-01-01T12:00", "2027-01-04T12:00", "2027-01-04T13:00", "2027-01-05T02:00:05"];
        let with = |rule: &str| fired(&format!("{{ cron: 0 2 * * *, missed: {rule} }}"), &times);
        assert_eq!(with("skip"), ["2027-01-05T02:00"]);
        assert_eq!(with("latest"), ["2027-01-04T02:00", "2027-01-05T02:00"]);
        assert_eq!(with("all"), ["2027-01-02T02:00", "2027-01-03T02:00", "2027-01-04T02:00", "2027-01-05T02:00"]);
        let years = fired("{ cron: '* * * * * *', missed: all }", &["2027-01-01T00:00", "2037-01-01T00:00"]);
        assert_eq!((years.len(), years[99].as_str()), (100, "2037-01-01T00:00"));
    }

    #[test]
    fn a_daily_slot_fires_once_when_daylight_saving_starts_or_ends_and_a_frequent_one_goes_on() {
        let daily = "{ cron: 30 2 * * *, time_zone: Europe/Berlin, missed: all }";
        let autumn =
            ["2026-10-24T12:00", "2026-10-25T00:30", "2026-10-25T01:10", "2026-10-25T01:30", "2026-10-26T01:30"];
        assert_eq!(fired(daily, &autumn), ["2026-10-25T00:30", "2026-10-26T01:30"]);
        assert_eq!(fired(daily, &["2027-03-27T12:00", "2027-03-29T12:00"]), ["2027-03-28T01:00", "2027-03-29T00:30"]);
        let frequent = "{ cron: '*/30 * * * *', time_zone: Europe/Berlin, missed: all }";
        assert_eq!(fired(frequent, &["2026-10-24T23:59", "2026-10-25T01:59"]).len(), 4);
    }

    #[test]
    fn a_clock_that_is_unset_or_stepped_neither_repeats_a_slot_nor_silences_the_schedule() {
        let with = |times| fired("cron: 0 2 * * *", times);
        assert_eq!(with(&["1970-01-01T00:00", "1970-01-02T02:00", "2027-01-01T12:00"]), [""; 0]);
        assert_eq!(with(&["2027-01-01T01:00", "2027-01-01T02:00", "2027-01-01T01:00", "2027-01-01T02:00"]).len(), 1);
        assert_eq!(with(&["2035-01-01T12:00", "2027-01-01T12:00", "2027-01-02T02:00"]), ["2027-01-02T02:00"]);
    }
}
