//! Connectors for what stands around a gateway: field buses, senders on the local network, and the host itself.

mod datagrams;
mod exec_in;
mod framing;
mod host_metrics;
mod intake;
mod listener;
pub mod modbus;
mod pool;
pub mod serial;
mod socket_in;
mod syslog;

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::framing::{Frame, Framer, Rule};
    pub use crate::modbus::pdu::Request;
    pub use crate::modbus::rtu::answer_at;
    pub use crate::syslog::parse::Parser as Syslog;
}

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<modbus::ModbusIn>("modbus_in").sink::<modbus::ModbusOut>("modbus_out");
    registry.source::<serial::SerialIn>("serial_in").sink::<serial::SerialOut>("serial_out");
    registry.source::<syslog::SyslogIn>("syslog_in").source::<socket_in::SocketIn>("socket_in");
    registry.source::<exec_in::ExecIn>("exec_in").source::<host_metrics::HostMetrics>("host_metrics");
}

/// The longest wait before a device that has gone is looked for again.
const LONGEST_BACKOFF: std::time::Duration = std::time::Duration::from_secs(5);

fn default_max_frame() -> weirgate_core::ByteSize {
    weirgate_core::ByteSize(64 << 10)
}
