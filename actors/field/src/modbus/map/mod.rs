//! The register map: how each field lies in a unit's registers.

#[cfg(test)]
mod tests;

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Value;
use weirgate_core::settings::Objections;

use super::Table;
use super::pdu::MAX_WRITTEN_REGISTERS;
use super::plan::Span;

/// SunSpec's range. Any other value means that the unit has no such reading.
const EXPONENTS: std::ops::RangeInclusive<i16> = -10..=10;

/// One value in a unit.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Field {
    /// Its first register or its bit as on the wire, counted from 0: a manual's 40001 is usually 0. Hex may be used.
    address: Address,
    /// Where it lies.
    #[serde(default)]
    pub table: Table,
    /// By default `u16`, or `bool` for a bit. `f32` and `f64` are IEEE 754.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    /// The order of its bytes, if not the processor's.
    order: Option<Order>,
    /// How many registers a `text` takes, at two bytes each.
    length: Option<u16>,
    /// The value is the register's times this.
    scale: Option<f64>,
    /// The address of an `i16` that holds a power of ten to multiply by, such as a SunSpec scale factor.
    scale_from: Option<Address>,
    /// Added after scaling.
    offset: Option<f64>,
    /// For reading: takes this one bit as true or false. Bit 0 is the lowest.
    bit: Option<u8>,
    /// For reading: the raw value by which the unit says that it has none, such as `0x8000`. It gives null.
    missing: Option<Raw>,
    /// For writing: a record with a lower value fails, and nothing of it is written.
    min: Option<f64>,
    /// For writing: the same for a higher value.
    max: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Bool,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F32,
    F64,
    Text,
}

/// A is the most significant byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Order {
    /// Big-endian, as in the standard.
    #[default]
    #[serde(alias = "abcd")]
    Abcd,
    /// The lowest register first.
    #[serde(alias = "cdab")]
    Cdab,
    /// The bytes of each register swapped.
    #[serde(alias = "badc")]
    Badc,
    /// Both: little-endian.
    #[serde(alias = "dcba")]
    Dcba,
}

impl Order {
    /// From this order to big-endian, or back. Text runs from its first register in any order.
    fn arrange(self, kind: Kind, words: &[u16]) -> Vec<u16> {
        let swaps_bytes = matches!(self, Self::Badc | Self::Dcba);
        let mut words: Vec<_> = words.iter().map(|word| if swaps_bytes { word.swap_bytes() } else { *word }).collect();
        if matches!(self, Self::Cdab | Self::Dcba) && kind != Kind::Text {
            words.reverse();
        }
        words
    }
}

impl Kind {
    /// How many registers a number takes.
    pub fn width(self) -> u16 {
        match self {
            Self::U32 | Self::I32 | Self::F32 => 2,
            Self::U64 | Self::I64 | Self::F64 => 4,
            _ => 1,
        }
    }

    fn is_signed(self) -> bool {
        matches!(self, Self::I16 | Self::I32 | Self::I64)
    }

    fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U16 | Self::U32 | Self::U64)
    }

    fn bits(self, order: Order, words: &[u16]) -> u64 {
        order.arrange(self, words).iter().fold(0, |bits, word| bits << 16 | u64::from(*word))
    }

    pub fn read(self, order: Order, words: &[u16]) -> Value {
        let (bits, unused) = (self.bits(order, words), 64 - self.width() * 16);
        match self {
            Self::Bool => (bits != 0).into(),
            Self::U16 | Self::U32 | Self::U64 => bits.into(),
            Self::I16 | Self::I32 | Self::I64 => ((bits << unused) as i64 >> unused).into(),
            Self::F32 => Value::from_f32(f32::from_bits(bits as u32)),
            Self::F64 => f64::from_bits(bits).into(),
            Self::Text => {
                let bytes =
                    order.arrange(self, words).into_iter().flat_map(u16::to_be_bytes).take_while(|byte| *byte != 0);
                String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).trim_end().into()
            }
        }
    }
}

impl Field {
    fn kind(&self) -> Kind {
        self.kind.unwrap_or(if self.table.has_bits() { Kind::Bool } else { Kind::U16 })
    }

    fn order(&self, otherwise: Order) -> Order {
        if self.table.has_bits() { Order::Abcd } else { self.order.unwrap_or(otherwise) }
    }

    fn is_scaled(&self) -> bool {
        self.scale.is_some() || self.scale_from.is_some() || self.offset.is_some()
    }

    pub fn span(&self) -> Span {
        Span { table: self.table, address: self.address.0, count: self.length.unwrap_or(self.kind().width()) }
    }

    pub fn exponent_span(&self) -> Option<Span> {
        self.scale_from.map(|address| Span { table: self.table, address: address.0, count: 1 })
    }

    pub fn check(&self, name: &str, is_written: bool, objections: &mut Objections) {
        let (kind, span) = (self.kind(), self.span());
        let is_number = !matches!(kind, Kind::Bool | Kind::Text) && self.bit.is_none();
        let is_bit_of_it = self.bit.is_none_or(|bit| kind.is_integer() && u16::from(bit) < kind.width() * 16);
        let is_inverted = self.min.zip(self.max).is_some_and(|(min, max)| min > max);
        let is_limited = self.min.is_some() || self.max.is_some();
        let mistakes = [
            (
                self.table.has_bits() && kind != Kind::Bool,
                "type",
                "a coil or a discrete input is one bit",
                "remove `type`",
            ),
            (
                (kind == Kind::Text) != self.length.is_some(),
                "length",
                "`length` and `type: text` go together",
                "write both",
            ),
            (
                !(1..=MAX_WRITTEN_REGISTERS).contains(&span.count),
                "length",
                "this is out of range",
                "write 1 to 123 registers",
            ),
            (span.end() > 1 << 16, "address", "the value would end past the last register", "check the address"),
            (!is_bit_of_it, "bit", "this type has no such bit", "count from 0, within a type like u16 or u32"),
            (
                !is_number && (self.is_scaled() || is_limited),
                "type",
                "only a number has a scale or limits",
                "remove them",
            ),
            (self.scale == Some(0.0), "scale", "every value would be 0", "write a factor like 0.1"),
            (is_inverted, "max", "`max` is below `min`", "swap them"),
            (is_limited && !is_written, "", "`min` and `max` are for writing", "use a `filter` on what is read"),
            (
                is_written && self.bit.is_some(),
                "bit",
                "one bit of a register cannot be written",
                "write the whole register",
            ),
            (
                is_written && matches!(self.table, Table::Input | Table::Discrete),
                "table",
                "this table cannot be written",
                "write holding or coil",
            ),
        ];
        for (_, key, message, help) in mistakes.into_iter().filter(|(is_made, ..)| *is_made) {
            objections.error(format!("fields.{name}.{key}").trim_end_matches('.'), message, help);
        }
    }

    /// The power of ten in the register at [`Self::exponent_span`].
    pub fn exponent(&self, order: Order, words: &[u16]) -> Option<i16> {
        Some(Kind::I16.bits(self.order(order), words) as i16).filter(|exponent| EXPONENTS.contains(exponent))
    }

    pub fn read(&self, order: Order, words: &[u16], exponent: i16) -> Value {
        let (kind, order) = (self.kind(), self.order(order));
        let (bits, value) = (kind.bits(order, words), kind.read(order, words));
        if self.missing.is_some_and(|Raw(raw)| raw == bits.into() || value.as_float() == Some(raw as f64) && raw < 0) {
            return Value::Null;
        }
        match (self.bit, value.as_float()) {
            (Some(bit), _) => (bits >> bit & 1 == 1).into(),
            (None, Some(raw)) if self.is_scaled() => {
                let (scale, offset) = (self.scale.unwrap_or(1.0), self.offset.unwrap_or(0.0));
                // The exact result has no more decimals than this, so 2301 times 0.1 is 230.1.
                let places =
                    (decimals(raw) + decimals(scale)).saturating_add_signed((-exponent).into()).max(decimals(offset));
                let scaled = raw * scale * 10_f64.powi(exponent.into()) + offset;
                (format!("{scaled:.places$}").parse().unwrap_or(scaled) + 0.0).into()
            }
            _ => value,
        }
    }

    /// A number is rounded to the nearest that the registers can hold.
    pub fn write(&self, order: Order, value: &Value, exponent: i16) -> Result<Vec<u16>, String> {
        let (kind, count) = (self.kind(), usize::from(self.span().count));
        let mut bytes = match (kind, value) {
            (Kind::Text, Value::Text(text)) if text.len() <= count * 2 => text.as_bytes().to_vec(),
            (Kind::Text, _) => return Err(format!("it must be text of at most {} bytes", count * 2)),
            _ => self.number_bits(value, exponent)?.to_be_bytes()[8 - count * 2..].to_vec(),
        };
        bytes.resize(count * 2, 0);
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect();
        Ok(self.order(order).arrange(kind, &words))
    }

    fn within_limits(&self, value: &Value) -> Result<f64, String> {
        let number = if let Value::Bool(truth) = value { Some(u8::from(*truth).into()) } else { value.as_float() };
        match number {
            None => Err(format!("it is {}, not a number", value.kind())),
            Some(number) if !number.is_finite() => Err("it is not finite".into()),
            Some(number) => match (self.min.filter(|min| number < *min), self.max.filter(|max| number > *max)) {
                (Some(min), _) => Err(format!("{value} is below `min`, which is {min}")),
                (_, Some(max)) => Err(format!("{value} is above `max`, which is {max}")),
                _ => Ok(number),
            },
        }
    }

    fn number_bits(&self, value: &Value, exponent: i16) -> Result<u64, String> {
        let (kind, number) = (self.kind(), self.within_limits(value)?);
        let raw = (number - self.offset.unwrap_or(0.0)) / (self.scale.unwrap_or(1.0) * 10_f64.powi(exponent.into()));
        let bits = match kind {
            Kind::Bool => (raw == 0.0 || raw == 1.0).then_some(raw as u64),
            Kind::F32 => Some(raw as f32).filter(|raw| raw.is_finite()).map(|raw| raw.to_bits().into()),
            Kind::F64 => raw.is_finite().then_some(raw.to_bits()),
            _ => {
                let whole = value.as_integer().filter(|_| !self.is_scaled()).unwrap_or(raw.round() as i128);
                let size = 1_i128 << (kind.width() * 16);
                let lowest = if kind.is_signed() { -size / 2 } else { 0 };
                (lowest..lowest + size).contains(&whole).then_some(whole as u64)
            }
        };
        bits.ok_or_else(|| format!("{value} does not fit into {}", format!("{kind:?}").to_lowercase()))
    }
}

fn decimals(number: f64) -> usize {
    number.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len())
}

/// A whole number, in decimal or hex.
#[derive(Clone, Copy, Debug)]
struct Raw(i128);

weirgate_core::text_schema!(Raw, "number", ["integer", "string"]);

impl FromStr for Raw {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number =
            text.to_lowercase().strip_prefix("0x").map_or(text.parse(), |digits| i128::from_str_radix(digits, 16));
        number.map(Self).map_err(|_| format!("`{text}` is no whole number\nwrite it like 100 or 0x64"))
    }
}

#[derive(Clone, Copy, Debug)]
struct Address(u16);

weirgate_core::text_schema!(Address, "number", ["integer", "string"]);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_address(text).map(Self)
    }
}

pub fn parse_address(text: &str) -> Result<u16, String> {
    let help = "addresses run from 0 to 65535; a manual's 400101 is address 100 of the table `holding`";
    text.parse::<Raw>()?.0.try_into().map_err(|_| format!("`{text}` is out of range\n{help}"))
}
