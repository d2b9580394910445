//! Serial ports, and the source and sink that share one.

mod port;
mod serial_in;
mod serial_out;

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::FilePath;
use weirgate_core::settings::{Objections, Resource};

pub(crate) use self::port::{Link, Ports};
pub(crate) use self::serial_in::SerialIn;
pub(crate) use self::serial_out::SerialOut;

/// A serial port. A source and a sink may share one.
#[derive(Clone, Debug, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Connection {
    /// Such as `/dev/ttyS0`. For a USB adapter, its name under `/dev/serial/by-id` stays the same when it is replugged.
    pub device: FilePath,
    /// Bits a second.
    #[serde(default = "default_baud")]
    pub baud: NonZeroU32,
    /// From 5 to 8.
    #[serde(default = "number::<8>")]
    pub data_bits: u8,
    /// The parity bit.
    #[serde(default)]
    pub parity: Parity,
    /// 1 or 2.
    #[serde(default = "number::<1>")]
    pub stop_bits: u8,
    /// How the two ends tell each other to wait.
    #[serde(default)]
    pub flow_control: FlowControl,
    /// Has the kernel switch an on-board RS-485 transmitter by RTS. USB adapters do that themselves.
    #[serde(default)]
    pub rs485: bool,
}

pub(crate) fn default_baud() -> NonZeroU32 {
    const { NonZeroU32::new(9600).unwrap() }
}

pub(crate) fn number<const NUMBER: u8>() -> u8 {
    NUMBER
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Parity {
    #[default]
    None,
    Even,
    Odd,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FlowControl {
    #[default]
    None,
    RtsCts,
    XonXoff,
}

impl Connection {
    pub fn check(&self, objections: &mut Objections) {
        if !(5..=8).contains(&self.data_bits) {
            objections.error("connection.data_bits", "this is out of range", "write 5, 6, 7 or 8");
        }
        if !(1..=2).contains(&self.stop_bits) {
            objections.error("connection.stop_bits", "this is out of range", "write 1 or 2");
        }
    }

    /// The device's own path, by whichever link it is named. One that is absent goes by the name given.
    pub fn resolved(&self) -> String {
        self.device.canonicalize().as_deref().unwrap_or(&self.device).display().to_string()
    }

    /// What those who share the port must agree on. They must also speak the same `protocol`.
    pub fn terms(&self, protocol: &str) -> u64 {
        let Self { baud, data_bits, parity, stop_bits, flow_control, rs485, .. } = self;
        let terms = (baud, data_bits, parity, stop_bits, flow_control, rs485, protocol);
        BuildHasherDefault::<DefaultHasher>::default().hash_one(terms)
    }

    pub fn resource(&self, protocol: &str) -> Resource {
        Resource { name: format!("the serial port {}", self.resolved()), terms: Some(self.terms(protocol)) }
    }

    /// How long one byte is on the wire.
    pub fn byte_time(&self) -> Duration {
        let bits = 1 + self.data_bits + u8::from(self.parity != Parity::None) + self.stop_bits;
        Duration::from_secs(bits.into()) / self.baud.get()
    }
}

/// As in `9600 8N1`.
impl fmt::Display for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parity = ['N', 'E', 'O'][self.parity as usize];
        write!(formatter, "{} {}{parity}{}", self.baud, self.data_bits, self.stop_bits)
    }
}

/// A pseudo-terminal, such as socat makes, has no wire, and refuses a parity or another size of byte.
fn is_virtual(resolved: &str) -> bool {
    Path::new(resolved).starts_with("/dev/pts")
}
