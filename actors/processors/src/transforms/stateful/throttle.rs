//! Each record that passes puts off the time at which the next may. Waiting records stay in the stored queue.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{ByteSize, Moment, Period, Port, Record, Session, Settings, Transform};

use super::check_period;
use super::rule::{decode, encode};

const STATE_KEY: &str = "next";
/// At a high rate records leave in small batches this far apart, since each batch is a commit.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// While there is a backlog, this much lateness is made up for, in nanoseconds.
const SLACK: i128 = 100_000_000;

/// Passes records on no faster than a rate, evenly spaced and in order. It delays, and never drops.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ThrottleSettings {
    /// The most records in each `per`.
    records: Option<NonZeroU64>,
    /// The most bytes of content in each `per`.
    bytes: Option<ByteSize>,
    /// The time that `records` and `bytes` are counted over.
    #[serde(default = "per")]
    per: Period,
    /// With `records`: how many may pass at once after a pause.
    #[serde(default = "burst")]
    burst: NonZeroU32,
}

fn per() -> Period {
    Period::seconds(1)
}

fn burst() -> NonZeroU32 {
    NonZeroU32::MIN
}

impl Settings for ThrottleSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "per", Some(self.per));
        if self.bytes.map_or(self.records.is_none(), |bytes| bytes.0 == 0) {
            objections.error("bytes", "a throttle needs a rate", "write `records: 10` or `bytes: 64 KiB`");
        } else if self.burst.get() > 1 && self.records.is_none() {
            objections.error("burst", "`burst` has no effect without `records`", "remove it");
        }
    }
}

impl ThrottleSettings {
    /// The nanoseconds that `amount` takes where `limit` fit into a period.
    fn time_for(&self, amount: u64, limit: Option<u64>) -> i128 {
        limit.map_or(0, |limit| (self.per.0.as_nanos() * u128::from(amount)).div_ceil(limit.into()) as i128)
    }

    fn interval(&self) -> i128 {
        self.time_for(1, self.records.map(NonZeroU64::get))
    }

    fn cost(&self, record: &Record) -> i128 {
        let size = self.bytes.map_or(0, |_| record.content.sent_size());
        self.interval().max(self.time_for(size, self.bytes.map(|bytes| bytes.0)))
    }

    /// Debts run up at another rate are not carried over.
    fn rate(&self) -> (i128, i128) {
        (self.interval(), self.time_for(1 << 20, self.bytes.map(|bytes| bytes.0)))
    }
}

pub struct Throttle {
    settings: Arc<ThrottleSettings>,
    /// When all that has passed is paid for, in nanoseconds of the timeline.
    paid_at: i128,
    has_backlog: bool,
    due: Option<Moment>,
}

fn nanos(moment: Moment) -> i128 {
    i128::from(moment.0) * 1000
}

impl Transform for Throttle {
    type Settings = ThrottleSettings;

    const STATEFUL: bool = true;

    fn open(settings: Arc<ThrottleSettings>, session: &Session) -> Result<Self> {
        let stored = session.state().get(STATE_KEY).and_then(|bytes| decode::<(_, i128)>(bytes));
        let paid_at = stored
            .filter(|(rate, _): &((i128, i128), _)| *rate == settings.rate())
            .map_or(nanos(Moment::LONG_AGO), |it| it.1);
        Ok(Self { settings, paid_at, has_backlog: false, due: None })
    }

    async fn admit(&mut self, waiting: &[Record], session: &mut Session) -> Result<usize> {
        let (now, credit) = (session.moment(), self.settings.interval() * i128::from(self.settings.burst.get() - 1));
        self.has_backlog &= nanos(now) - self.paid_at <= SLACK;
        if !self.has_backlog {
            self.paid_at = self.paid_at.max(nanos(now));
        }
        let mut paid_at = self.paid_at;
        let is_in_time = |record: &&Record| {
            let goes_at = paid_at - credit;
            paid_at += self.settings.cost(record);
            goes_at <= nanos(now)
        };
        let count = waiting.iter().take_while(is_in_time).count();
        self.has_backlog |= count < waiting.len();
        let next = Moment(((self.paid_at - credit + 999) / 1000).try_into().unwrap_or(i64::MAX));
        self.due = (count == 0).then(|| next.max(now + SHORTEST_PAUSE));
        Ok(count)
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            self.paid_at += self.settings.cost(&record);
            session.emit(record, Port::SUCCESS);
        }
        session.set_state(STATE_KEY, encode(&(self.settings.rate(), self.paid_at)));
        Ok(())
    }

    fn due(&self) -> Option<Moment> {
        self.due
    }

    fn wake(&mut self, _: &mut Session) -> Result<()> {
        self.due = None;
        Ok(())
    }
}
