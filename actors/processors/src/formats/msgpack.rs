//! MessagePack to and from values.

use std::io;

use bytes::Bytes;
use rmp::{Marker, encode};
use weirgate_core::json::MAX_DEPTH;
use weirgate_core::room::Room;
use weirgate_core::{Map, Timestamp, Value};

const TIMESTAMP: i8 = -1;

pub fn parse(bytes: &[u8]) -> Result<Value, String> {
    let mut reader = Reader(bytes, Room::default());
    let value = reader.value(0).map_err(|error| format!("not MessagePack: {error}"))?;
    match reader.0.len() {
        0 => Ok(value),
        more => Err(format!("not MessagePack: {more} bytes follow the first value")),
    }
}

struct Reader<'a>(&'a [u8], Room);

impl<'a> Reader<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8], String> {
        usize::try_from(length).ok().and_then(|length| self.0.split_off(..length)).ok_or("it is cut short".into())
    }

    fn unsigned(&mut self, bytes: u64) -> Result<u64, String> {
        Ok(self.take(bytes)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// The number or length that a marker holds, or that follows it.
    fn argument(&mut self, marker: Marker) -> Result<u64, String> {
        use Marker::*;
        match marker {
            FixPos(small) | FixStr(small) | FixArray(small) | FixMap(small) => Ok(small.into()),
            U8 | I8 | Str8 | Bin8 | Ext8 => self.unsigned(1),
            U16 | I16 | Str16 | Bin16 | Ext16 | Array16 | Map16 => self.unsigned(2),
            U32 | I32 | F32 | Str32 | Bin32 | Ext32 | Array32 | Map32 => self.unsigned(4),
            U64 | I64 | F64 => self.unsigned(8),
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 => Ok(1 << (marker.to_u8() - FixExt1.to_u8())),
            FixNeg(_) | Null | True | False | Reserved => Ok(0),
        }
    }

    fn value(&mut self, depth: usize) -> Result<Value, String> {
        use Marker::*;
        if depth > MAX_DEPTH {
            return Err(format!("it nests deeper than {MAX_DEPTH} levels"));
        }
        let marker = Marker::from_u8(self.unsigned(1)? as u8);
        let argument = self.argument(marker)?;
        Ok(match marker {
            Null => Value::Null,
            True | False => (marker == True).into(),
            FixPos(_) | U8 | U16 | U32 | U64 => argument.into(),
            FixNeg(number) => i32::from(number).into(),
            I8 => i32::from(argument as i8).into(),
            I16 => i32::from(argument as i16).into(),
            I32 => (argument as i32).into(),
            I64 => (argument as i64).into(),
            F32 => Value::from_f32(f32::from_bits(argument as u32)),
            F64 => f64::from_bits(argument).into(),
            // Old writers have one kind for text and bytes.
            FixStr(_) | Str8 | Str16 | Str32 => {
                let bytes = self.take(argument)?;
                str::from_utf8(bytes).map_or_else(|_| Bytes::copy_from_slice(bytes).into(), Value::from)
            }
            Bin8 | Bin16 | Bin32 => Bytes::copy_from_slice(self.take(argument)?).into(),
            FixArray(_) | Array16 | Array32 => {
                self.1.take_collection()?;
                let item = |_| {
                    self.1.take_item()?;
                    self.value(depth + 1)
                };
                (0..argument).map(item).collect::<Result<Vec<_>, _>>()?.into()
            }
            FixMap(_) | Map16 | Map32 => {
                self.1.take_collection()?;
                let entry = |_| {
                    self.1.take_field()?;
                    Ok((super::key_text(self.value(depth + 1)?)?, self.value(depth + 1)?))
                };
                Map::from_entries((0..argument).map(entry).collect::<Result<_, String>>()?).into()
            }
            Reserved => return Err("it holds the byte C1".into()),
            _ => self.extension(argument)?,
        })
    }

    /// One that is no timestamp becomes its `type` and `data`.
    fn extension(&mut self, length: u64) -> Result<Value, String> {
        let (second, nanos) = match (self.unsigned(1)? as i8, length) {
            (TIMESTAMP, 4) => (self.unsigned(4)?, 0),
            (TIMESTAMP, 8) => self.unsigned(8).map(|both| (both & ((1 << 34) - 1), both >> 34))?,
            (TIMESTAMP, 12) => self.unsigned(4).and_then(|nanos| Ok((self.unsigned(8)?, nanos)))?,
            (kind, _) => {
                self.1.take_collection()?;
                let data = Bytes::copy_from_slice(self.take(length)?);
                return Ok(Map::from_iter([("type", Value::from(i32::from(kind))), ("data", data.into())]).into());
            }
        };
        Timestamp::new(second as i64, nanos as i32).map(Value::from).map_err(|error| error.to_string())
    }
}

pub fn write(value: &Value, out: &mut Vec<u8>) {
    write_to(value, out).expect("a vector takes any write");
}

fn write_to(value: &Value, out: &mut Vec<u8>) -> io::Result<()> {
    match value {
        Value::Null => encode::write_nil(out)?,
        Value::Bool(truth) => encode::write_bool(out, *truth)?,
        Value::Int(number) => _ = encode::write_sint(out, *number)?,
        Value::UInt(number) => _ = encode::write_uint(out, *number)?,
        Value::Float(number) if super::fits_f32(*number) => encode::write_f32(out, *number as f32)?,
        Value::Float(number) => encode::write_f64(out, *number)?,
        Value::Text(text) | Value::Decimal(text) => encode::write_str(out, text)?,
        Value::Bytes(bytes) => encode::write_bin(out, bytes)?,
        Value::Time(time) => {
            let (second, nanos) =
                (time.as_nanosecond().div_euclid(1_000_000_000), time.as_nanosecond().rem_euclid(1_000_000_000));
            let data = match second >> 34 {
                0 => ((nanos as u64) << 34 | second as u64).to_be_bytes().to_vec(),
                _ => [&(nanos as u32).to_be_bytes()[..], &(second as i64).to_be_bytes()].concat(),
            };
            encode::write_ext_meta(out, data.len() as u32, TIMESTAMP)?;
            out.extend(data);
        }
        Value::List(items) => {
            encode::write_array_len(out, items.len() as u32)?;
            items.iter().try_for_each(|item| write_to(item, out))?;
        }
        Value::Map(map) => {
            encode::write_map_len(out, map.len() as u32)?;
            for (key, value) in map.entries() {
                encode::write_str(out, key)?;
                write_to(value, out)?;
            }
        }
    }
    Ok(())
}
