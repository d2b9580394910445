//! Values come from PostgreSQL in its binary forms, which are quickest, and go to it as text, which every type reads.

use std::error::Error;

use bytes::{Bytes, BytesMut};
use tokio_postgres::types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked};
use weirgate_core::{Text, Timestamp, Value};

use crate::drivers::server::{push_date, push_time};
use crate::drivers::text_or_bytes;

/// Dates count from 2000.
const EPOCH_SECOND: i64 = 946_684_800;
const MICROS_A_DAY: i64 = 86_400_000_000;

type Failure = Box<dyn Error + Sync + Send>;
/// Gives nothing for bytes that are not of its type.
pub type Decoder = fn(&[u8]) -> Option<Value>;

/// The server must send any other type as text.
pub fn decoder(of: &Type) -> Option<Decoder> {
    Some(match *of {
        Type::BOOL => |raw| Some((*raw.first()? != 0).into()),
        Type::INT2 => |raw| Some(Value::Int(i16::from_be_bytes(raw.try_into().ok()?).into())),
        Type::INT4 => |raw| Some(i32::from_be_bytes(raw.try_into().ok()?).into()),
        Type::INT8 => |raw| Some(i64::from_be_bytes(raw.try_into().ok()?).into()),
        Type::FLOAT4 => |raw| Some(Value::from_f32(f32::from_be_bytes(raw.try_into().ok()?))),
        Type::FLOAT8 => |raw| Some(f64::from_be_bytes(raw.try_into().ok()?).into()),
        Type::NUMERIC => numeric,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON => |raw| Some(text_or_bytes(raw)),
        Type::JSONB => |raw| raw.strip_prefix(&[1]).map(text_or_bytes),
        Type::BYTEA => |raw| Some(Bytes::copy_from_slice(raw).into()),
        Type::DATE => |raw| match i32::from_be_bytes(raw.try_into().ok()?) {
            i32::MAX => Some("infinity".into()),
            i32::MIN => Some("-infinity".into()),
            days => Some(civil(days.into(), None, "")),
        },
        Type::TIMESTAMP => |raw| Some(timestamp(i64::from_be_bytes(raw.try_into().ok()?), "")),
        Type::TIMESTAMPTZ => |raw| Some(instant(i64::from_be_bytes(raw.try_into().ok()?))),
        _ => return None,
    })
}

/// Groups of four digits, after their count, the power of the first, a sign, and the digits after the point.
fn numeric(raw: &[u8]) -> Option<Value> {
    let ([_, weight, sign, scale], groups) = raw.as_chunks::<2>().0.split_first_chunk()?;
    let (weight, scale) = (i32::from(i16::from_be_bytes(*weight)), usize::from(u16::from_be_bytes(*scale)));
    let mut digits = Text::new(match u16::from_be_bytes(*sign) {
        0 => "",
        0x4000 => "-",
        0xD000 => return Some(f64::INFINITY.into()),
        0xF000 => return Some(f64::NEG_INFINITY.into()),
        _ => return Some(f64::NAN.into()),
    });
    let group = |power: i32| {
        let stored = usize::try_from(weight - power).ok().and_then(|at| groups.get(at));
        let group = stored.map_or(0, |group| u16::from_be_bytes(*group));
        [1000, 100, 10, 1].map(|place| char::from(b'0' + (group / place % 10) as u8))
    };
    let mut whole = (0..=weight).rev().flat_map(group).skip_while(|digit| *digit == '0');
    digits.push(whole.next().unwrap_or('0'));
    digits.extend(whole);
    if scale > 0 {
        digits.push('.');
        digits.extend((1..).flat_map(|place: i32| group(-place)).take(scale));
    }
    Some(Value::Decimal(digits))
}

fn instant(micros: i64) -> Value {
    const YEAR_ONE: i64 = -730_119 * MICROS_A_DAY;
    let since_1970 = micros.checked_add(EPOCH_SECOND * 1_000_000).filter(|_| micros >= YEAR_ONE);
    since_1970.and_then(|it| Timestamp::from_microsecond(it).ok()).map_or_else(|| timestamp(micros, "Z"), Value::Time)
}

fn timestamp(micros: i64, zone: &str) -> Value {
    match micros {
        i64::MAX => "infinity".into(),
        i64::MIN => "-infinity".into(),
        _ => civil(micros.div_euclid(MICROS_A_DAY), Some(micros.rem_euclid(MICROS_A_DAY) as u64), zone),
    }
}

/// By arithmetic, since PostgreSQL's years go far beyond jiff's. Years here begin in March, in cycles of 400.
fn civil(days: i64, micros: Option<u64>, zone: &str) -> Value {
    const DAYS_A_CYCLE: i64 = 146_097;
    let (cycle, day) = ((days - 60).div_euclid(DAYS_A_CYCLE), (days - 60).rem_euclid(DAYS_A_CYCLE) as u64);
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (365 * year + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    let year = 2000 + 400 * cycle + year as i64 + i64::from(month >= 10);
    let mut text = Text::with_capacity(if micros.is_some_and(|micros| micros % 1_000_000 > 0) { 32 } else { 0 });
    let shown_year = if year > 0 { year } else { 1 - year };
    push_date(&mut text, shown_year as u64, (month + 2) % 12 + 1, day - (153 * month + 2) / 5 + 1);
    if let Some(micros) = micros {
        text.push(' ');
        push_time(&mut text, micros / 1_000_000, micros % 1_000_000);
        text.push_str(zone);
    }
    text.push_str(if year > 0 { "" } else { " BC" });
    text.into()
}

/// A cell's bytes, whatever its type.
pub struct Raw<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Failure> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

#[derive(Debug)]
pub struct Bound<'a>(pub &'a Value);

impl ToSql for Bound<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        match self.0 {
            Value::Null => return Ok(IsNull::Yes),
            Value::Text(text) => out.extend_from_slice(text.as_bytes()),
            Value::Bytes(bytes) => {
                let mut text = br"\x".to_vec();
                push_hex(bytes, &mut text);
                out.extend_from_slice(&text);
            }
            other => out.extend_from_slice(other.to_string().as_bytes()),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// Appends a cell in the text format of COPY. `scratch` only saves allocations.
pub fn push_cell(value: &Value, out: &mut Vec<u8>, scratch: &mut String) {
    match value {
        Value::Null => out.extend_from_slice(br"\N"),
        Value::Text(text) => push_escaped(text.as_bytes(), out),
        Value::Bytes(bytes) => {
            out.extend_from_slice(br"\\x");
            push_hex(bytes, out);
        }
        Value::Bool(_) | Value::Int(_) | Value::UInt(_) | Value::Decimal(_) => weirgate_core::json::write(value, out),
        other => {
            scratch.clear();
            other.write_text(scratch);
            push_escaped(scratch.as_bytes(), out);
        }
    }
}

fn push_escaped(mut text: &[u8], out: &mut Vec<u8>) {
    // With no early end, this looks at many bytes at once.
    let may_need_escapes = text.iter().fold(false, |found, byte| found | (*byte <= b'\r') | (*byte == b'\\'));
    while may_need_escapes && let Some(at) = text.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r'))
    {
        out.extend_from_slice(&text[..at]);
        out.extend_from_slice(match text[at] {
            b'\t' => br"\t",
            b'\n' => br"\n",
            b'\r' => br"\r",
            _ => br"\\",
        });
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
}

fn push_hex(bytes: &[u8], out: &mut Vec<u8>) {
    let digit = |half: u8| b"0123456789abcdef"[usize::from(half)];
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    for (pair, byte) in out[start..].as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = [digit(byte >> 4), digit(byte & 15)];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_agree_with_jiff_for_eight_centuries() {
        for days in (-146_097..146_097).step_by(7) {
            let expected = Timestamp::from_second(EPOCH_SECOND + days * 86_400).unwrap().to_string();
            assert_eq!(civil(days, None, "").as_str(), Some(&expected[..10]));
        }
    }
}
