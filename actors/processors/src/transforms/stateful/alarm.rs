use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{Expression, Map, Moment, Period, Port, Record, Settings, Value};

use super::check_period;
use super::held::Held;
use super::key::{Grouping, Key, max_keys};
use super::rule::{Rule, Turn, Worth};

/// Emits one record when an alarm is raised and one when it is cleared, and passes no reading on. Each has the key's
/// fields, `alarm`, `state` (`raised` or `cleared`), `cause` (`condition` or `silence`), `time`, `since` and `reading`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlarmSettings {
    /// Raises the alarm, such as `temp > 80`. A record that lacks the field changes nothing.
    when: Option<Expression>,
    /// Clears it, such as `temp < 75` for hysteresis. By default it clears when `when` is false.
    clear: Option<Expression>,
    /// How long `when` must stay true before the alarm is raised.
    #[serde(default)]
    hold: Period,
    /// How long `clear` must stay true before it is cleared.
    #[serde(default)]
    clear_hold: Period,
    /// Raises an alarm when no record has come for this long. The next record clears it.
    silence: Option<Period>,
    /// Each value has an alarm of its own. By default each topic or Modbus unit has.
    key: Option<Key>,
    /// The most keys to watch at once. A record with one more fails.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

impl Settings for AlarmSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "silence", self.silence);
        if self.when.is_none() && self.silence.is_none() {
            objections.error("", "nothing would raise this alarm", "add `when` or `silence`");
        }
        let timed = [("hold", !self.hold.0.is_zero()), ("clear_hold", !self.clear_hold.0.is_zero())];
        for (key, _) in
            timed.into_iter().chain([("clear", self.clear.is_some())]).filter(|it| it.1 && self.when.is_none())
        {
            objections.error(key, format!("`{key}` has no effect without `when`"), "add `when`, or remove it");
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Parsed, ..Description::default() }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Watch {
    is_raised: bool,
    /// Since when the readings have called for the other state, on the timeline and on the wall clock.
    turning: Option<(Moment, i64)>,
    is_silent: bool,
    heard: Option<Moment>,
    /// The newest reading, while a timer may need it.
    last: Option<Held>,
}

impl AlarmSettings {
    /// Whether a reading calls for the other state, if it tells.
    fn turns(&self, watch: &Watch, record: &Record) -> Result<Option<bool>, String> {
        let Some(when) = &self.when else { return Ok(None) };
        match (watch.is_raised, when.verdict(record)?, &self.clear) {
            (false, holds, _) => Ok(holds),
            (true, Some(true), _) => Ok(Some(false)),
            (true, _, Some(clear)) => clear.verdict(record),
            (true, holds, None) => Ok(holds.map(|_| true)),
        }
    }

    fn turns_at(&self, watch: &Watch) -> Option<Moment> {
        watch.turning.map(|(since, _)| since + if watch.is_raised { self.clear_hold.0 } else { self.hold.0 })
    }

    /// Time in which the agent was not there to listen is no silence.
    fn silent_at(&self, watch: &Watch, started: Moment) -> Option<Moment> {
        let silence = self.silence.filter(|_| !watch.is_silent)?;
        Some(watch.heard.map_or(started, |heard| heard.max(started)) + silence.0)
    }
}

fn announce(is_raised: bool, cause: &str, since: Option<i64>, reading: Option<&Held>, turn: &mut Turn<()>) {
    let mut fields = turn.labels.clone();
    fields.insert("alarm", turn.session.context().name.clone());
    fields.insert("state", if is_raised { "raised" } else { "cleared" });
    fields.insert("cause", cause);
    fields.insert("time", turn.time);
    fields.insert("since", since.map_or(Value::Null, |since| from_micros(since).into()));
    fields.insert("reading", reading.map_or(Value::Null, |reading| reading.body.value()));
    let record = match reading {
        Some(reading) => reading.child(Value::Map(fields), turn.session),
        None => turn.session.create(Value::Map(fields), Map::default()),
    };
    turn.session.emit(record, Port::SUCCESS);
}

impl Rule for AlarmSettings {
    type Memory = Watch;
    type Shape = ();

    const TYPE: &str = "alarm";

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::ByDevice), self.max_keys)
    }

    fn shape(&self) {}

    fn take(&self, watch: &mut Watch, record: Record, turn: &mut Turn<()>) {
        let turns = match self.turns(watch, &record) {
            Ok(turns) => turns,
            Err(reason) => return turn.session.fail(record, reason),
        };
        let now = (turn.at, turn.time.as_microsecond());
        watch.turning = turns.map_or(watch.turning, |turns| turns.then(|| watch.turning.unwrap_or(now)));
        if self.silence.is_some() || watch.is_silent || turns == Some(true) {
            watch.last = Held::of(&record).ok();
        }
        turn.absorb(record, "watched");
        watch.heard = self.silence.map(|_| turn.at);
        if std::mem::take(&mut watch.is_silent) {
            announce(false, "silence", Some(now.1), watch.last.as_ref(), turn);
        }
        self.wake(watch, turn);
    }

    fn due(&self, watch: &Watch, started: Moment) -> Option<Moment> {
        self.turns_at(watch).into_iter().chain(self.silent_at(watch, started)).min()
    }

    fn wake(&self, watch: &mut Watch, turn: &mut Turn<()>) {
        if self.turns_at(watch).is_some_and(|due| due <= turn.at) {
            watch.is_raised = !watch.is_raised;
            announce(
                watch.is_raised,
                "condition",
                watch.turning.take().map(|since| since.1),
                watch.last.as_ref(),
                turn,
            );
        }
        if self.silent_at(watch, turn.started).is_some_and(|due| due <= turn.at) {
            watch.is_silent = true;
            announce(true, "silence", watch.last.as_ref().map(|last| last.time), watch.last.as_ref(), turn);
        }
        if self.silence.is_none() && watch.turning.is_none() {
            watch.last = None;
        }
    }

    fn worth(&self, watch: &Watch) -> Worth {
        match watch {
            Watch { is_raised: true, .. } | Watch { turning: Some(_), .. } => Worth::Needed,
            Watch { is_silent: true, .. } => Worth::Spare,
            Watch { heard: Some(_), .. } => Worth::Needed,
            _ => Worth::Nothing,
        }
    }

    fn waits_from_the_start(&self) -> bool {
        self.silence.is_some() && self.key.is_none()
    }
}
