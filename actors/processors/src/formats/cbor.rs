//! CBOR (RFC 8949) to and from values.

use std::convert::Infallible;

use bytes::Bytes;
use jiff::tz::TimeZone;
use minicbor::data::{Tag, Type};
use minicbor::{Decoder, Encoder, decode, encode};
use weirgate_core::expr::to_time;
use weirgate_core::json::MAX_DEPTH;
use weirgate_core::room::{NoRoom, Room};
use weirgate_core::{Map, Text, Value};

const TEXT_TIME: u64 = 0;
const EPOCH_TIME: u64 = 1;
const BIG: u64 = 2;
const BIG_NEGATIVE: u64 = 3;

pub fn parse(bytes: &[u8]) -> Result<Value, String> {
    let mut decoder = Decoder::new(bytes);
    let value = read(&mut decoder, 0, &mut Room::default()).map_err(|error| format!("not CBOR: {error}"))?;
    match bytes.len() - decoder.position() {
        0 => Ok(value),
        more => Err(format!("not CBOR: {more} bytes follow the first value")),
    }
}

fn read(decoder: &mut Decoder, depth: usize, room: &mut Room) -> Result<Value, decode::Error> {
    if depth > MAX_DEPTH {
        return Err(decode::Error::message(format_args!("it nests deeper than {MAX_DEPTH} levels")));
    }
    Ok(match decoder.datatype()? {
        Type::Null | Type::Undefined => decoder.skip().map(|()| Value::Null)?,
        Type::Bool => decoder.bool()?.into(),
        Type::F16 => f64::from(decoder.f16()?).into(),
        Type::F32 => Value::from_f32(decoder.f32()?),
        Type::F64 => decoder.f64()?.into(),
        Type::Bytes | Type::BytesIndef => {
            Bytes::from(decoder.bytes_iter()?.collect::<Result<Vec<_>, _>>()?.concat()).into()
        }
        Type::String | Type::StringIndef => read_text(decoder)?.into(),
        Type::Array | Type::ArrayIndef => {
            let length = decoder.array()?;
            room.take_collection().map_err(no_room)?;
            let item = |decoder: &mut Decoder| {
                room.take_item().map_err(no_room)?;
                read(decoder, depth + 1, room)
            };
            repeat(decoder, length, item)?.into()
        }
        Type::Map | Type::MapIndef => {
            let length = decoder.map()?;
            room.take_collection().map_err(no_room)?;
            let entry = |decoder: &mut Decoder| {
                room.take_field().map_err(no_room)?;
                let key = super::key_text(read(decoder, depth + 1, room)?).map_err(decode::Error::message)?;
                Ok((key, read(decoder, depth + 1, room)?))
            };
            Map::from_entries(repeat(decoder, length, entry)?).into()
        }
        Type::Tag => {
            let tag = decoder.tag()?.as_u64();
            tagged(tag, read(decoder, depth + 1, room)?).map_err(decode::Error::message)?
        }
        _ => i128::from(decoder.int()?).into(),
    })
}

fn no_room(lack: NoRoom) -> decode::Error {
    decode::Error::message(String::from(lack))
}

fn read_text(decoder: &mut Decoder) -> Result<Text, decode::Error> {
    decoder.str_iter()?.try_fold(Text::default(), |text, part| Ok(text + part?))
}

/// The stated length reserves little, since a few bytes can state any.
fn repeat<T>(
    decoder: &mut Decoder,
    length: Option<u64>,
    mut read_one: impl FnMut(&mut Decoder) -> Result<T, decode::Error>,
) -> Result<Vec<T>, decode::Error> {
    let mut all = Vec::with_capacity(length.unwrap_or(0).min(32) as usize);
    while length.map_or_else(|| decoder.datatype().map(|next| next != Type::Break), |it| Ok((all.len() as u64) < it))? {
        all.push(read_one(decoder)?);
    }
    decoder.set_position(decoder.position() + usize::from(length.is_none()));
    Ok(all)
}

/// Any other tag is left off its value.
fn tagged(tag: u64, value: Value) -> Result<Value, String> {
    match (tag, &value) {
        (TEXT_TIME, _) => to_time(&value, &TimeZone::UTC).map(Value::from),
        (EPOCH_TIME, _) => {
            let seconds = value.as_float().and_then(|seconds| jiff::SignedDuration::try_from_secs_f64(seconds).ok());
            let time = seconds.and_then(|since| jiff::Timestamp::UNIX_EPOCH.checked_add(since).ok());
            let rounded = time.and_then(|time| time.round(jiff::Unit::Microsecond).ok());
            rounded.map(Value::from).ok_or_else(|| format!("`{value}` is not a time"))
        }
        (BIG | BIG_NEGATIVE, Value::Bytes(digits)) => {
            let size = digits.iter().try_fold(0_i128, |size, byte| Some(size.checked_mul(256)? + i128::from(*byte)));
            size.map(|size| if tag == BIG { size } else { -1 - size }.into())
                .ok_or("an integer has over 127 bits".into())
        }
        _ => Ok(value),
    }
}

pub fn write(value: &Value, out: &mut Vec<u8>) {
    write_to(value, &mut Encoder::new(out)).expect("a vector takes any write");
}

fn write_to(value: &Value, out: &mut Encoder<&mut Vec<u8>>) -> Result<(), encode::Error<Infallible>> {
    match value {
        Value::Null => out.null(),
        Value::Bool(truth) => out.bool(*truth),
        Value::Int(number) => out.i64(*number),
        Value::UInt(number) => out.u64(*number),
        Value::Float(number) if super::fits_f32(*number) => out.f32(*number as f32),
        Value::Float(number) => out.f64(*number),
        Value::Decimal(digits) => match value.as_integer() {
            Some(number) => out.i128(number),
            None => out.str(digits),
        },
        Value::Time(time) => out.tag(Tag::new(TEXT_TIME))?.str(&time.to_string()),
        Value::Text(text) => out.str(text),
        Value::Bytes(bytes) => out.bytes(bytes),
        Value::List(items) => {
            out.array(items.len() as u64)?;
            return items.iter().try_for_each(|item| write_to(item, out));
        }
        Value::Map(map) => {
            out.map(map.len() as u64)?;
            return map.entries().iter().try_for_each(|(key, value)| write_to(value, out.str(key)?));
        }
    }
    .map(drop)
}
