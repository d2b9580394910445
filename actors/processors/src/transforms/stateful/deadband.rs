use std::num::NonZeroU32;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use weirgate_core::settings::{IndexMap, Objections, parse_text};
use weirgate_core::stored::Stored;
use weirgate_core::{Expression, Moment, Period, Port, Record, Settings, Value};

use super::check_period;
use super::held::{Body, Held};
use super::key::{Grouping, Key, max_keys};
use super::rule::{Rule, Turn, Worth};

/// So that 20.6 after 20.1 is a change of 0.5, as it is on paper.
const ROUNDING: f64 = 1e-9;

/// Reports by exception: passes a record on only if it differs from the last one that passed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeadbandSettings {
    /// What to watch, and how far each may move without a report: `temp: 0.5`, `power: 2%`, or `state: 0` for any
    /// change. By default any change of the whole content.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, Band>", skip_serializing_if = "IndexMap::is_empty")]
    fields: IndexMap<Watched, Band>,
    /// After this long without a report, the newest reading is passed on even if nothing has changed.
    heartbeat: Option<Period>,
    /// Each value is compared by itself. By default each topic or Modbus unit is.
    key: Option<Key>,
    /// The most keys to remember. Beyond it the longest unseen are forgotten, and their next record passes.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Watched(Expression);

impl PartialEq for Watched {
    fn eq(&self, other: &Self) -> bool {
        self.0.source() == other.0.source()
    }
}

impl Eq for Watched {}

impl std::hash::Hash for Watched {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.0.source().hash(hasher);
    }
}

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, with = "String", extend("type" = ["number", "string"]))]
struct Band {
    width: f64,
    is_percent: bool,
}

impl FromStr for Band {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let width = text.trim_end_matches('%').trim().parse().ok().filter(|width| (0.0..f64::INFINITY).contains(width));
        let band = width.map(|width| Self { width, is_percent: text.ends_with('%') });
        band.ok_or("this is not a band\nwrite a number such as 0.5, a share such as 2%, or 0 for any change")
    }
}

impl<'de> Deserialize<'de> for Band {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl Band {
    fn is_left(self, before: &Value, now: &Value) -> bool {
        let Some((from, to)) = before.as_float().zip(now.as_float()) else { return before != now };
        if !(from.is_finite() && to.is_finite()) {
            return from != to && !(from.is_nan() && to.is_nan());
        }
        let exact = before.as_integer().zip(now.as_integer()).map(|(from, to)| from.abs_diff(to) as f64);
        let width = if self.is_percent { from.abs() * self.width / 100.0 } else { self.width };
        exact.unwrap_or((to - from).abs()) > width * (1.0 + ROUNDING)
    }
}

impl Settings for DeadbandSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "heartbeat", self.heartbeat);
    }
}

/// The value of each watched field, or of the whole content.
type Readings = Vec<Option<Stored<Value>>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Reported {
    values: Readings,
    at: Moment,
    /// The newest record that did not pass, for the heartbeat.
    withheld: Option<(Held, Readings)>,
}

impl Reported {
    fn report(&mut self, record: Record, readings: Readings, turn: &mut Turn<Vec<String>>) {
        self.values.resize(readings.len(), None);
        for (known, reading) in self.values.iter_mut().zip(readings).filter(|(_, reading)| reading.is_some()) {
            *known = reading;
        }
        (self.at, self.withheld) = (turn.at, None);
        turn.session.emit(record, Port::SUCCESS);
    }
}

impl DeadbandSettings {
    fn read(&self, record: &Record) -> Result<Readings, String> {
        if self.fields.is_empty() {
            return Ok(vec![Some(Stored(Body::of(&record.content)?.value()))]);
        }
        let read = |(Watched(field), band): (&Watched, &Band)| match field.eval_if_present(record)? {
            Some(value)
                if band.width > 0.0 && value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok()) =>
            {
                Err(format!("`{}` is text, and a band needs a number; `parse` it, or add `| float`", field.source()))
            }
            value => Ok(value.map(|value| Stored(value.into_owned()))),
        };
        self.fields.iter().map(read).collect()
    }

    /// A record that has none of the fields is not ours to hold back.
    fn is_news(&self, reported: &Reported, readings: &Readings) -> bool {
        let bands = self.fields.values().copied().chain([Band { width: 0.0, is_percent: false }]);
        let has_left = |(at, (reading, band)): (usize, (&Option<Stored<Value>>, Band))| match reported.values.get(at) {
            Some(Some(before)) => reading.as_ref().is_some_and(|now| band.is_left(&before.0, &now.0)),
            _ => reading.is_some(),
        };
        readings.iter().all(Option::is_none) || readings.iter().zip(bands).enumerate().any(has_left)
    }
}

impl Rule for DeadbandSettings {
    type Memory = Reported;
    type Shape = Vec<String>;

    const TYPE: &str = "deadband";

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::ByDevice), self.max_keys)
    }

    fn shape(&self) -> Vec<String> {
        self.fields.keys().map(|field| field.0.source().into()).collect()
    }

    fn take(&self, reported: &mut Reported, record: Record, turn: &mut Turn<Vec<String>>) {
        let readings = match self.read(&record) {
            Ok(readings) => readings,
            Err(reason) => return turn.session.fail(record, reason),
        };
        if self.is_news(reported, &readings) || self.heartbeat.is_some_and(|beat| reported.at + beat.0 <= turn.at) {
            return reported.report(record, readings, turn);
        }
        reported.withheld = self.heartbeat.and_then(|_| Held::of(&record).ok()).map(|held| (held, readings));
        turn.session.remove(record, "within the deadband");
    }

    /// A sensor that has fallen silent gets no heartbeat, or it would seem alive.
    fn due(&self, reported: &Reported, _: Moment) -> Option<Moment> {
        reported.withheld.as_ref().and(self.heartbeat).map(|beat| reported.at + beat.0)
    }

    fn wake(&self, reported: &mut Reported, turn: &mut Turn<Vec<String>>) {
        if let Some((held, readings)) = reported.withheld.take() {
            reported.report(held.revive(turn.session), readings, turn);
        }
    }

    fn worth(&self, reported: &Reported) -> Worth {
        if reported.values.iter().all(Option::is_none) { Worth::Nothing } else { Worth::Spare }
    }
}
