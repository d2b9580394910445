//! The wall clock and the steady one, injected so that processors never read the system's.
//!
//! The wall clock says what time it is, and may be stepped. The steady one says how long something takes.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use jiff::Timestamp;

use crate::{Record, RecordId};

/// The attribute that is true on a record whose time was read from a clock which had not been set.
pub const CLOCK_UNSET: &str = "clock_unset";

/// A board with no battery starts in 1970 or at its build date. No record of ours is older than this.
pub const EARLIEST_SYNCED: Timestamp = Timestamp::constant(1_767_225_600, 0);
const NEVER_UNSET: i64 = i64::MIN;

type Reader<T> = Box<dyn Fn() -> T + Send + Sync>;

#[derive(Clone)]
pub struct Clock(Arc<Shared>);

struct Shared {
    wall: Reader<Timestamp>,
    steady: Reader<Duration>,
    boot: Reader<u64>,
    started: Duration,
    /// The wall clock less the steady one, in microseconds, when it was last seen unset.
    unset_offset: AtomicI64,
}

impl Clock {
    /// The system's steady clock, with a wall clock of the caller's. Each such clock is a boot of its own.
    pub fn new(now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        let boot = RecordId::fresh();
        Self::of(Box::new(now), Box::new(since_boot), Box::new(move || boot.epoch ^ boot.counter))
    }

    pub fn system() -> Self {
        static BOOT: LazyLock<u64> = LazyLock::new(|| match std::fs::read("/proc/sys/kernel/random/boot_id") {
            Ok(id) => twox_hash::XxHash3_64::oneshot(&id),
            Err(_) => RecordId::epoch(),
        });
        Self::of(Box::new(Timestamp::now), Box::new(since_boot), Box::new(|| *BOOT))
    }

    fn of(wall: Reader<Timestamp>, steady: Reader<Duration>, boot: Reader<u64>) -> Self {
        Self(Arc::new(Shared { started: steady(), wall, steady, boot, unset_offset: NEVER_UNSET.into() }))
    }

    /// To the microsecond, which is what a queue stores.
    pub fn now(&self) -> Timestamp {
        let now = from_micros((self.0.wall)().as_microsecond());
        if !is_synced(now) {
            self.0.unset_offset.store(now.as_microsecond() - micros(self.steady()), Relaxed);
        }
        now
    }

    /// The time since the boot. Setting the wall clock does not move it.
    pub fn steady(&self) -> Duration {
        (self.0.steady)()
    }

    /// What the steady clock showed when the agent started.
    pub fn started(&self) -> Duration {
        self.0.started
    }

    /// Readings of the steady clock can be compared only while this stays the same.
    pub fn boot(&self) -> u64 {
        (self.0.boot)()
    }

    /// Gives their true time to the records that this run stamped before the clock was set, once it is.
    /// Those of an earlier run stay marked.
    pub fn correct(&self, records: &mut [Record]) {
        let unset_offset = self.0.unset_offset.load(Relaxed);
        let Some(now) = (unset_offset != NEVER_UNSET).then(|| self.now()).filter(|now| is_synced(*now)) else { return };
        let step = now.as_microsecond() - micros(self.steady()) - unset_offset;
        for record in records.iter_mut().filter(|it| !is_synced(it.time) && it.id.epoch == RecordId::epoch()) {
            // A part of an earlier run's record has an id of this run, and a time that this run may never have shown.
            let steady = record.time.as_microsecond() - unset_offset;
            if (micros(self.0.started) - 1_000_000..=micros(self.steady())).contains(&steady) {
                record.time = from_micros(record.time.as_microsecond() + step);
                record.attributes.remove(CLOCK_UNSET);
            }
        }
    }
}

fn since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Time that passes only when it is told to.
#[derive(Clone)]
pub struct VirtualTime(Arc<Mutex<(Timestamp, Duration)>>);

impl VirtualTime {
    pub fn starting_at(start: Timestamp) -> Self {
        Self(Arc::new(Mutex::new((start, Duration::ZERO))))
    }

    /// The clock of an agent that starts now.
    pub fn clock(&self) -> Clock {
        let (wall, steady) = (self.clone(), self.clone());
        Clock::of(Box::new(move || wall.hands().0), Box::new(move || steady.hands().1), Box::new(|| 0))
    }

    pub fn advance(&self, by: Duration) {
        let mut hands = self.hands();
        *hands = (hands.0.checked_add(by).unwrap_or(Timestamp::MAX), hands.1 + by);
    }

    /// Steps the wall clock alone.
    pub fn set(&self, now: Timestamp) {
        self.hands().0 = now;
    }

    fn hands(&self) -> MutexGuard<'_, (Timestamp, Duration)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn from_micros(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or_default()
}

/// False for a time that was read from a clock which had not been set yet.
pub fn is_synced(time: Timestamp) -> bool {
    time >= EARLIEST_SYNCED
}
