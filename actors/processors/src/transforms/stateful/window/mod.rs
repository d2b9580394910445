//! On arrival time a window closes by the clock. On event time it closes by its own key's readings, so that one
//! device's clock or backlog does not make another's data late.

mod aggregate;
mod panes;

use std::num::NonZeroU32;
use std::time::Duration;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::{from_micros, is_synced, micros};
use weirgate_core::expr::to_time;
use weirgate_core::settings::{Description, Emits, IndexMap, Objections};
use weirgate_core::{Expression, Moment, Period, Port, Record, Settings, Text};

use self::aggregate::{Aggregate, Tally};
use self::panes::{Grid, Panes, Zone};
use super::check_period;
use super::key::{Grouping, Key, max_keys};
use super::rule::{Rule, Turn, Worth};

const LATE: Port = Port::own(1);
/// How many panes the settings may keep open for a key. As many again may hold readings that ran ahead.
const MAX_PANES: i64 = 1000;
/// How far a device's clock may be from ours and still agree with it.
const AGREEMENT: i64 = 60_000_000;
/// Our clock may go back by this much without the windows being realigned.
const SMALL_STEP: i64 = 5_000_000;

/// Sums up the records of each span of time in one record, which has the key's fields, `start`, `end` and `fields`.
/// Windows are aligned to the clock, and an empty one emits nothing.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowSettings {
    /// The length of a window.
    size: Period,
    /// Makes the windows slide: one ends this often. It must divide `size`. By default they follow each other.
    every: Option<Period>,
    /// What to work out, such as `temp: mean(temp)`. The functions are `count`, `sum`, `mean`, `min`, `max`, `first`,
    /// `last`, `delta` (last less first) and `stddev`. A missing or null value is left out.
    fields: IndexMap<String, Aggregate>,
    /// Each value has windows of its own. By default all records share them.
    key: Option<Key>,
    /// The time of a reading: ISO 8601 text, or seconds, milliseconds or finer since 1970. By default when it arrived.
    time: Option<Expression>,
    /// How long a window stays open after its end, for readings that come out of order.
    #[serde(default)]
    lateness: Period,
    /// With `time`: what becomes of a reading whose window has closed. It is counted as `late` in any case.
    #[serde(default)]
    late: Late,
    /// With `time`: closes a key's windows when it has sent nothing for this long. By default `size` and `lateness`
    /// together, and at least 1m.
    idle: Option<Period>,
    /// With `time`: a reading that is dated further than this after its arrival fails.
    #[serde(default = "max_ahead")]
    max_ahead: Period,
    /// The zone whose midnight the windows are aligned to, and of times that have no offset. By default UTC.
    #[schemars(with = "Option<String>")]
    time_zone: Option<Zone>,
    /// The most keys that have a window open. A record with one more fails.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

fn max_ahead() -> Period {
    Period::seconds(365 * 86_400)
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Late {
    /// It goes to `failure`.
    #[default]
    Fail,
    /// It is dropped.
    Drop,
    /// It leaves by the port `late`.
    Port,
}

impl Settings for WindowSettings {
    fn check(&self, objections: &mut Objections) {
        let periods = [("size", Some(self.size)), ("every", self.every), ("idle", self.idle)];
        periods.into_iter().for_each(|(key, period)| check_period(objections, key, period));
        let (size, pane) = (micros(self.size.0), micros(self.every.unwrap_or(self.size).0).max(1));
        if size % pane != 0 {
            objections.error("every", "`every` does not divide `size`", "choose such as `size: 5m` and `every: 1m`");
        } else if (size + micros(self.lateness.0)) / pane > MAX_PANES {
            let key = if self.every.is_some() { "every" } else { "lateness" };
            objections.error(key, format!("over {MAX_PANES} windows would be open at once"), "make them further apart");
        }
        if self.fields.is_empty() {
            objections.error("fields", "there is nothing to work out", "add one, such as `n: count()`");
        }
        let own = self.key.iter().flat_map(Key::names).chain(["start", "end"]);
        for name in own.filter(|name| self.fields.contains_key(*name)) {
            objections.error(
                &format!("fields.{name}"),
                format!("the window sets `{name}` itself"),
                "choose another name",
            );
        }
        for (key, _) in [("late", self.late != Late::Fail), ("idle", self.idle.is_some())]
            .iter()
            .filter(|it| it.1 && self.time.is_none())
        {
            objections.error(key, format!("`{key}` has no effect on arrival time"), "set `time`, or remove it");
        }
    }

    fn describe(&self) -> Description {
        let ports = ["success"].into_iter().chain((self.late == Late::Port).then_some("late")).map(Text::new).collect();
        Description { ports, emits: Emits::Parsed, holds_records: true, ..Description::default() }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    panes: Panes,
    /// The latest event time that is believed.
    newest: Option<i64>,
    /// The time of the last reading, if that leapt ahead and has not been borne out by another.
    leap: Option<i64>,
    /// On event time, when the last reading came. On arrival time, when the first open window closes.
    timer: Moment,
}

impl Series {
    fn realign(&mut self, turn: &mut Turn<Grid>) {
        turn.session.count("realigned", 1);
        WindowSettings::flush(self, turn);
    }
}

impl WindowSettings {
    fn read(&self, record: &Record, grid: &Grid) -> Result<(i64, Vec<Tally>), String> {
        let time = self.time.as_ref().map_or(Ok(record.time), |time| to_time(&*time.eval(record)?, &grid.zone.0))?;
        if is_synced(record.time) && time.as_microsecond() - record.time.as_microsecond() > micros(self.max_ahead.0) {
            return Err(format!("it is dated {time}, which is more than `max_ahead` after its arrival"));
        }
        let tallies = self.fields.values().map(|field| field.read(record, time.as_microsecond()));
        Ok((time.as_microsecond(), tallies.collect::<Result<_, _>>()?))
    }

    /// Closes the windows that have ended by the turn's time.
    fn follow_the_clock(&self, series: &mut Series, turn: &mut Turn<Grid>) {
        let (grid, time) = (turn.shape, turn.time.as_microsecond());
        let is_ahead = |of: i64| series.panes.next > grid.pane_of(of + SMALL_STEP);
        if is_ahead(time) && is_ahead(turn.session.now().as_microsecond()) {
            series.realign(turn);
        }
        series.panes.close_before(grid.pane_of(time - micros(self.lateness.0)), turn);
    }

    fn set_closing_time(&self, series: &mut Series, turn: &Turn<Grid>) {
        if let Some(last) = series.panes.first_open() {
            let wait = turn.shape.start_of(last + 1) + micros(self.lateness.0) - turn.time.as_microsecond();
            // A record from before a step of the clock would otherwise put the timer off by the whole step.
            series.timer = Moment(turn.at.0 + wait.clamp(1, micros(self.size.0 + self.lateness.0).max(1)));
        }
    }

    /// A reading that was held up on its way here counts in the first window that is still open.
    fn take_on_arrival(&self, series: &mut Series, tallies: Vec<Tally>, record: Record, turn: &mut Turn<Grid>) {
        self.follow_the_clock(series, turn);
        let pane = turn.shape.pane_of(record.time.as_microsecond());
        if pane < series.panes.next {
            turn.session.count("late", 1);
        }
        series.panes.add(pane.max(series.panes.next), tallies, &record);
        self.set_closing_time(series, turn);
        turn.absorb(record, "counted");
    }

    fn take_event(
        &self,
        series: &mut Series,
        (time, tallies): (i64, Vec<Tally>),
        record: Record,
        turn: &mut Turn<Grid>,
    ) {
        let (grid, size, arrived) = (turn.shape, micros(self.size.0), record.time.as_microsecond());
        let pane = grid.pane_of(time);
        if pane + grid.span <= series.panes.next {
            // The device's clock had run ahead of ours, and has come back.
            let has_returned = |newest: i64| newest - arrived > AGREEMENT && newest - time > (time - arrived).abs();
            if !series.newest.is_some_and(has_returned) {
                return self.refuse(record, time, turn);
            }
            series.realign(turn);
        }
        if series.panes.len() as i64 > 2 * MAX_PANES && series.newest.is_none_or(|newest| time > newest + size) {
            return turn.session.fail(record, "too many readings of this key are dated far ahead of the others");
        }
        series.panes.add(pane, tallies, &record);
        turn.absorb(record, "counted");
        series.newest = series.newest.max(series.leap.take().map(|leap| leap.min(time)));
        if (time - arrived).abs() <= AGREEMENT || series.newest.is_some_and(|newest| time <= newest + size) {
            series.newest = series.newest.max(Some(time));
        } else {
            series.leap = Some(time);
        }
        series.timer = turn.at;
        if let Some(newest) = series.newest {
            series.panes.close_before(grid.pane_of(newest - micros(self.lateness.0)), turn);
        }
    }

    fn refuse(&self, record: Record, time: i64, turn: &mut Turn<Grid>) {
        turn.session.count("late", 1);
        match self.late {
            Late::Port => turn.session.emit(record, LATE),
            Late::Drop => turn.session.remove(record, "late"),
            Late::Fail => {
                let reason =
                    format!("it is dated {}, and its window has closed; raise `lateness` or `idle`", from_micros(time));
                turn.session.fail(record, reason);
            }
        }
    }
}

impl Rule for WindowSettings {
    type Memory = Series;
    type Shape = Grid;

    const TYPE: &str = "window";

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::Together), self.max_keys)
    }

    fn shape(&self) -> Grid {
        let (pane, zone) =
            (micros(self.every.unwrap_or(self.size).0), self.time_zone.clone().unwrap_or(Zone(TimeZone::UTC)));
        let sources = [&self.time].into_iter().chain(self.fields.values().map(|field| &field.of));
        let sources = sources.map(|source| source.as_ref().map_or("", Expression::source).into()).collect();
        let fields = self.fields.iter().map(|(name, field)| (name.into(), field.function)).collect();
        Grid { pane, span: micros(self.size.0) / pane, zone, sources, fields }
    }

    fn take(&self, series: &mut Series, record: Record, turn: &mut Turn<Grid>) {
        match self.read(&record, turn.shape) {
            Ok(reading) if self.time.is_some() => self.take_event(series, reading, record, turn),
            Ok((_, tallies)) => self.take_on_arrival(series, tallies, record, turn),
            Err(reason) => turn.session.fail(record, reason),
        }
    }

    fn due(&self, series: &Series, started: Moment) -> Option<Moment> {
        let idle = self.idle.map_or((self.size.0 + self.lateness.0).max(Duration::from_secs(60)), |idle| idle.0);
        series
            .panes
            .first_open()
            .map(|_| if self.time.is_some() { series.timer.max(started) + idle } else { series.timer })
    }

    fn wake(&self, series: &mut Series, turn: &mut Turn<Grid>) {
        if self.time.is_none() {
            self.follow_the_clock(series, turn);
            return self.set_closing_time(series, turn);
        }
        series.panes.close_all(turn);
        // A lone reading from the future must not make all that follows it late.
        series.newest = series.newest.max(series.leap.take().filter(|leap| *leap <= turn.time.as_microsecond()));
        let believed = series.newest.map_or(i64::MIN, |newest| turn.shape.pane_of(newest) + turn.shape.span);
        series.panes.next = series.panes.next.min(believed);
    }

    fn flush(series: &mut Series, turn: &mut Turn<Grid>) {
        std::mem::take(series).panes.close_all(turn);
    }

    fn held(series: &Series) -> Vec<i64> {
        series.panes.numbers()
    }

    fn worth(&self, series: &Series) -> Worth {
        match series.panes.first_open() {
            Some(_) => Worth::Needed,
            None if series.panes.next == i64::MIN => Worth::Nothing,
            None => Worth::Spare,
        }
    }
}
