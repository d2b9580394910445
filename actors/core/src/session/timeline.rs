//! A processor's own time, on which its timers are set. It goes on across restarts, and no step of the clock moves it.
//!
//! Within one boot it follows the steady clock. The wall clock bridges a reboot, if it was set on both sides.

use std::ops::Add;
use std::time::Duration;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::clock::{from_micros, is_synced, micros};
use crate::{Clock, Timestamp};

/// Where the state keeps it.
pub const KEY: &str = "\u{1}timeline";
const STORED_BYTES: usize = 40;
/// The two clocks drift, and are not read at one instant. More than this is a step.
const DRIFT: i64 = 1_000_000;

/// Microseconds on a processor's timeline. It can be kept in that processor's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub i64);

impl Moment {
    pub const LONG_AGO: Self = Self(i64::MIN / 2);

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

pub struct Timeline {
    /// The moment at which the steady clock showed zero.
    origin: Moment,
    /// The moment of the latest record.
    reached: Moment,
    /// The wall clock less the moment: as last seen, and before its last step.
    offsets: [i64; 2],
}

impl Timeline {
    pub fn resume(stored: Option<&[u8]>, clock: &Clock) -> Self {
        let (wall, steady) = (clock.now().as_microsecond(), micros(clock.steady()));
        let Some(mut stored) = stored.filter(|bytes| bytes.len() == STORED_BYTES) else {
            return Self { origin: Moment(wall - steady), reached: Moment::LONG_AGO, offsets: [0; 2] };
        };
        let [boot, origin, reached, then, wall_then] = std::array::from_fn(|_| stored.get_i64_le());
        let is_credible = is_synced(from_micros(wall_then));
        let downtime = if is_credible { wall - wall_then } else { 0 }.max(0);
        let origin = if boot as u64 == clock.boot() { origin } else { then + downtime - steady };
        Self { origin: Moment(origin), reached: Moment(reached), offsets: [wall_then - then; 2] }
    }

    pub fn store(&self, clock: &Clock) -> Vec<u8> {
        let (now, wall) = (self.at(clock.steady()), clock.now().as_microsecond());
        let mut bytes = Vec::with_capacity(STORED_BYTES);
        [clock.boot() as i64, self.origin.0, self.reached.0, now.0, wall]
            .into_iter()
            .for_each(|it| bytes.put_i64_le(it));
        bytes
    }

    pub fn at(&self, steady: Duration) -> Moment {
        self.origin + steady
    }

    /// The present moment, noting how the wall clock stands to it.
    pub fn look(&mut self, clock: &Clock) -> Moment {
        let now = self.at(clock.steady());
        let offset = clock.now().as_microsecond() - now.0;
        let has_stepped = (offset - self.offsets[0]).abs() > DRIFT;
        self.offsets = [offset, self.offsets[usize::from(!has_stepped)]];
        now
    }

    /// When the wall clock showed `time`, but not before the last record and not after `now`.
    pub fn place(&mut self, time: Timestamp, now: Moment) -> Moment {
        let [current, before_step] = self.offsets.map(|offset| time.as_microsecond() - offset);
        let fits = |moment| (self.reached.0 - DRIFT..=now.0 + DRIFT).contains(&moment);
        let moment = if !fits(current) && fits(before_step) { before_step } else { current };
        self.reached = self.reached.max(Moment(moment).min(now));
        self.reached
    }
}
