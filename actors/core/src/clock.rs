//! The wall clock, injected so that processors never read the system's. Deadlines use the monotonic one.

use std::sync::Arc;

pub use jiff::Timestamp;

/// A board with no battery starts in 1970 or at its build date. No record of ours is older than this.
const EARLIEST_SYNCED: Timestamp = Timestamp::constant(1_767_225_600, 0);

#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Timestamp + Send + Sync>);

impl Clock {
    pub fn new(now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    pub fn system() -> Self {
        Self::new(Timestamp::now)
    }

    /// To the microsecond, which is what a queue stores.
    pub fn now(&self) -> Timestamp {
        from_micros((self.0)().as_microsecond())
    }
}

pub fn from_micros(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or_default()
}

/// False for a time that was read from a clock which had not been set yet.
pub fn is_synced(time: Timestamp) -> bool {
    time >= EARLIEST_SYNCED
}
