//! A Modbus client for TCP and RTU, with a typed register map in both directions.

mod bus;
mod connection;
mod map;
mod modbus_in;
mod modbus_out;
pub(crate) mod pdu;
mod plan;
pub(crate) mod rtu;
mod tcp;
mod writer;

use std::time::Duration;

use tokio::time::Instant;

pub use self::bus::{Bus, Fault};
pub use self::connection::{Connection, Url};
pub use self::map::{Kind, Order, parse_address};
pub(crate) use self::modbus_in::ModbusIn;
pub(crate) use self::modbus_out::ModbusOut;
pub use self::pdu::Table;

/// Keeps a silent unit from taking the bus's time.
#[derive(Clone, Copy, Default)]
struct Rest {
    failures: u32,
    until: Option<Instant>,
}

impl Rest {
    /// A single miss earns no rest. Then it is the timeout, doubled each time up to `most` times.
    fn after_silence(&mut self, timeout: Duration, most: u32) {
        self.failures += 1;
        self.until =
            (self.failures > 1).then(|| Instant::now() + timeout * (1 << (self.failures - 1).min(16)).min(most));
    }

    fn is_over(&self) -> bool {
        self.until.is_none_or(|until| until <= Instant::now())
    }
}
