//! `weirgate modbus read`: raw registers, and what they would mean in each order, for working out a register map.

use std::io::Write;
use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use weirgate_core::{Period, Value};
use weirgate_field::modbus::{Bus, Connection, Kind, Order, Table, parse_address};
use weirgate_field::serial::Parity;

use super::{print_json, table, wrong_call};

const VIEWS: [(&str, Kind, Order); 8] = [
    ("u16", Kind::U16, Order::Abcd),
    ("i16", Kind::I16, Order::Abcd),
    ("i32 ABCD", Kind::I32, Order::Abcd),
    ("i32 CDAB", Kind::I32, Order::Cdab),
    ("f32 ABCD", Kind::F32, Order::Abcd),
    ("f32 CDAB", Kind::F32, Order::Cdab),
    ("f32 BADC", Kind::F32, Order::Badc),
    ("f32 DCBA", Kind::F32, Order::Dcba),
];

#[derive(Subcommand)]
pub enum Action {
    /// Show registers or bits as they are, and as each type and order would read them
    Read(Read),
}

#[derive(Args)]
pub struct Read {
    /// modbus://host:502, rtu+tcp://host:4001, or a serial port such as /dev/ttyUSB0
    bus: String,
    /// The first address as on the wire, counted from 0; hex may be used
    #[arg(value_parser = parse_address)]
    address: u16,
    /// How many registers or bits
    #[arg(default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// The unit's address on the bus
    #[arg(long, default_value_t = 1)]
    unit: u8,
    /// holding, input, coil or discrete
    #[arg(long, default_value = "holding", value_parser = choice::<Table>)]
    table: Table,
    /// Bits a second on a serial port
    #[arg(long, default_value = "9600")]
    baud: NonZeroU32,
    /// none, even or odd
    #[arg(long, default_value = "none", value_parser = choice::<Parity>)]
    parity: Parity,
    /// 1 or 2
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    stop_bits: u8,
    /// Have the kernel switch an on-board RS-485 transmitter
    #[arg(long)]
    rs485: bool,
    /// How long the unit may take to answer
    #[arg(long, default_value = "1s")]
    timeout: Period,
}

fn choice<T: serde::de::DeserializeOwned>(name: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(serde::de::IntoDeserializer::into_deserializer(name))
}

impl Action {
    pub async fn run(self, as_json: bool, out: &mut impl Write) -> Result<()> {
        let Self::Read(read) = self;
        let mut bus = Bus::alone(read.connection().map_err(|mistake| wrong_call(anyhow!(mistake)))?);
        let mut words = Vec::new();
        while let left @ 1.. = read.count - words.len() as u16 {
            let (address, count) = (read.address + words.len() as u16, left.min(read.table.limit()));
            let more = bus.read(read.unit, read.table, address, count).await;
            words.extend(more.with_context(|| format!("cannot read address {address} of unit {}", read.unit))?);
        }
        if as_json {
            return print_json(
                out,
                &serde_json::json!({ "unit": read.unit, "address": read.address, "values": words }),
            );
        }
        let views = if read.table.has_bits() { &[][..] } else { &VIEWS };
        let row = |(at, word): (usize, &u16)| {
            let raw = if read.table.has_bits() { word.to_string() } else { format!("{word:04X}") };
            let view = |(_, kind, order): &(_, Kind, Order)| {
                words
                    .get(at..at + usize::from(kind.width()))
                    .map(|own| shown(kind.read(*order, own)))
                    .unwrap_or_default()
            };
            [(usize::from(read.address) + at).to_string(), raw].into_iter().chain(views.iter().map(view)).collect()
        };
        let heading: Vec<_> = ["address", "raw"].into_iter().chain(views.iter().map(|(title, ..)| *title)).collect();
        Ok(table::print(out, &heading, 0, words.iter().enumerate().map(row).collect())?)
    }
}

impl Read {
    fn connection(&self) -> Result<Connection, String> {
        let Self { baud, parity, stop_bits, rs485, timeout, .. } = *self;
        if self.address.checked_add(self.count - 1).is_none() {
            return Err("the last address is 65535".into());
        }
        let (url, device) = match self.bus.starts_with(['/', '.']) {
            true => (None, Some(self.bus.parse()?)),
            false if self.bus.contains("://") => (Some(self.bus.parse()?), None),
            false => (Some(format!("modbus://{}", self.bus).parse()?), None),
        };
        let connection = Connection { url, device, baud, parity, stop_bits, rs485, timeout, pause: None };
        connection.check_unit(self.unit).map(|_| connection)
    }
}

/// A float that no meter would give is left out, so that the right order stands out.
fn shown(value: Value) -> String {
    match value {
        Value::Float(number) if number != 0.0 && !(1e-6..1e12).contains(&number.abs()) => "-".into(),
        other => other.to_string(),
    }
}
