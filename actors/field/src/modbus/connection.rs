//! How to reach a Modbus bus, as the user writes it.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Objections, Resource};
use weirgate_core::{FilePath, Period};
use weirgate_net::dial;

use crate::serial::{self, FlowControl, Parity, default_baud, number};

/// A Modbus bus. All who name the same address or port share it, one request at a time.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    /// `modbus://host:502` for Modbus TCP, or `rtu+tcp://host:4001` for RTU through a serial server.
    pub url: Option<Url>,
    /// A serial port for Modbus RTU instead. The name of a USB adapter under `/dev/serial/by-id` survives replugging.
    pub device: Option<FilePath>,
    /// Bits a second on `device`.
    #[serde(default = "default_baud")]
    pub baud: NonZeroU32,
    /// The parity bit on `device`.
    #[serde(default)]
    pub parity: Parity,
    /// 1 or 2.
    #[serde(default = "number::<1>")]
    pub stop_bits: u8,
    /// Has the kernel switch an on-board RS-485 transmitter by RTS. USB adapters do that themselves.
    #[serde(default)]
    pub rs485: bool,
    /// How long a unit may take to answer. The time that the bytes take on a serial line is added.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    /// How long to leave the bus silent before each request, for units that need it.
    pub pause: Option<Period>,
}

fn default_timeout() -> Period {
    Period::seconds(1)
}

impl Connection {
    pub(crate) fn check(&self, objections: &mut Objections) {
        match (&self.url, self.serial()) {
            (None, None) => {
                objections.error("", "there is no bus", "add `url: modbus://host`, or `device: /dev/ttyUSB0`")
            }
            (Some(_), Some(_)) => {
                objections.error("connection.device", "`url` and `device` are both set", "remove one of them")
            }
            (None, Some(serial)) => serial.check(objections),
            (Some(_), None) => {}
        }
        if self.timeout.0.is_zero() {
            objections.error("connection.timeout", "every request would time out", "write a time like 1s");
        }
    }

    pub(crate) fn serial(&self) -> Option<serial::Connection> {
        let Self { baud, parity, stop_bits, rs485, .. } = *self;
        let (device, flow_control) = (self.device.clone()?, FlowControl::None);
        Some(serial::Connection { device, baud, data_bits: 8, parity, stop_bits, flow_control, rs485 })
    }

    pub(crate) fn resources(&self) -> Vec<Resource> {
        self.serial().map(|serial| serial.resource("modbus")).into_iter().collect()
    }

    pub(crate) fn is_rtu(&self) -> bool {
        self.url.as_ref().is_none_or(|url| url.is_rtu)
    }

    /// Over TCP, a device that is no gateway may go by 0 or 255.
    pub fn check_unit(&self, unit: u8) -> Result<u8, String> {
        match unit {
            0 if self.is_rtu() => Err("unit 0 is the broadcast address of a serial bus, which no unit answers".into()),
            _ => Ok(unit),
        }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (&self.url, &self.device) {
            (Some(Url { is_rtu, host, port }), _) => {
                write!(formatter, "{}://{}", if *is_rtu { "rtu+tcp" } else { "modbus" }, dial::authority(host, *port))
            }
            (None, device) => device.iter().try_for_each(|device| write!(formatter, "{}", device.display())),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Url {
    pub is_rtu: bool,
    pub host: String,
    pub port: u16,
}

weirgate_core::text_schema!(Url, "url", "string");

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let is_rtu = match scheme.to_lowercase().as_str() {
            "modbus" | "tcp" => false,
            "rtu+tcp" => true,
            _ => return Err("this is no Modbus address\nwrite modbus://host:502, or give a serial port as `device`"),
        };
        let (host, port) = dial::host_and_port(rest.trim_end_matches('/'))?;
        Ok(Self { is_rtu, host, port: port.unwrap_or(502) })
    }
}
