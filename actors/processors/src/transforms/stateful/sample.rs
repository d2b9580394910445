use std::num::{NonZeroU32, NonZeroU64};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Description, Objections};
use weirgate_core::{Moment, Period, Port, Record, Settings};

use super::check_period;
use super::held::Held;
use super::key::{Grouping, Key, max_keys};
use super::rule::{Rule, Turn, Worth};

const RULE: &str = "not in the sample";

/// Thins records out: passes on one in each period, or one in so many, and drops the rest.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SampleSettings {
    /// Passes one record in each period of this length.
    every: Option<Period>,
    /// Passes the first record of each so many.
    one_in: Option<NonZeroU64>,
    /// With `every`: which record of a period passes.
    #[serde(default)]
    keep: Keep,
    /// Each value is sampled by itself. By default each topic or Modbus unit is.
    key: Option<Key>,
    /// The most keys to remember. Beyond it the longest unseen are forgotten, and start afresh.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Keep {
    /// The first, at once.
    #[default]
    First,
    /// The last, when the period ends.
    Last,
}

impl Settings for SampleSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "every", self.every);
        if self.every.is_some() == self.one_in.is_some() {
            objections.error(
                "one_in",
                "a sample needs either `every` or `one_in`",
                "write `every: 10s` or `one_in: 10`",
            );
        } else if self.keep == Keep::Last && self.every.is_none() {
            objections.error("keep", "`keep` has no effect with `one_in`", "remove it");
        }
    }

    fn describe(&self) -> Description {
        Description { holds_records: true, ..Description::default() }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    /// How many records have come since the last one that passed, with it.
    count: u64,
    began: Option<Moment>,
    last: Option<Held>,
}

impl Rule for SampleSettings {
    type Memory = Round;
    /// Whether the last of a period is kept.
    type Shape = bool;

    const TYPE: &str = "sample";

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::ByDevice), self.max_keys)
    }

    fn shape(&self) -> bool {
        self.keep == Keep::Last
    }

    fn take(&self, round: &mut Round, record: Record, turn: &mut Turn<bool>) {
        let held = match (self.keep == Keep::Last).then(|| Held::of(&record)).transpose() {
            Ok(held) => held,
            Err(reason) => return turn.session.fail(record, reason),
        };
        let is_first = match self.every {
            None => {
                round.count = round.count % self.one_in.map_or(1, NonZeroU64::get) + 1;
                round.count == 1
            }
            Some(Period(every)) => {
                // Periods follow on from each other while records keep coming, so that the pace does not drift.
                let next =
                    round.began.map(|began| began + every).filter(|next| turn.at < *next + every).unwrap_or(turn.at);
                round.began = if next <= turn.at { Some(next) } else { round.began };
                next <= turn.at
            }
        };
        round.last = held;
        match self.keep {
            Keep::First if is_first => turn.session.emit(record, Port::SUCCESS),
            Keep::First => turn.session.remove(record, RULE),
            Keep::Last => turn.absorb(record, "held until a later one comes or the period ends"),
        }
    }

    fn due(&self, round: &Round, _: Moment) -> Option<Moment> {
        round.last.as_ref().and(round.began).zip(self.every).map(|(began, every)| began + every.0)
    }

    fn wake(&self, round: &mut Round, turn: &mut Turn<bool>) {
        Self::flush(round, turn);
    }

    fn flush(round: &mut Round, turn: &mut Turn<bool>) {
        if let Some(last) = round.last.take() {
            let record = last.revive(turn.session);
            turn.session.emit(record, Port::SUCCESS);
        }
    }

    fn held(round: &Round) -> Vec<i64> {
        Vec::from_iter(round.last.as_ref().and(round.began).map(|began| began.0))
    }

    fn worth(&self, round: &Round) -> Worth {
        if round.count == 0 && round.began.is_none() { Worth::Nothing } else { Worth::Spare }
    }
}
