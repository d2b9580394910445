//! JSON to and from [`Value`], with no number changed on the way.

use std::sync::atomic::{AtomicU64, Ordering};

use jiter::{Jiter, JiterError, Peek};

use crate::room::{NoRoom, Room};
use crate::{Map, Text, Value};

pub const MAX_DEPTH: usize = 128;
/// A vector would start at four, which doubles the memory of a deep tree.
const NESTED_CAPACITY: usize = 2;

static NON_FINITE: AtomicU64 = AtomicU64::new(0);

/// Reads any type from text. `serde_json::from_str` would put a second parser for each type into the binary, beside
/// that of `from_slice`.
pub fn read<'a, T: serde::Deserialize<'a>>(text: &'a str) -> serde_json::Result<T> {
    serde_json::from_slice(text.as_bytes())
}

/// How many NaNs and infinities this process has written as `null`, since JSON has no form for them.
pub fn non_finite_written() -> u64 {
    NON_FINITE.load(Ordering::Relaxed)
}

/// Parses one value. `NaN` and `Infinity`, which Python and many devices write, are read as floats.
pub fn parse(text: &[u8]) -> Result<Value, String> {
    parse_within(text, Room::default())?.ok_or_else(|| String::from(NoRoom) + "; `split` it first")
}

/// Gives nothing if the value needs more than this room.
pub fn parse_within(text: &[u8], mut room: Room) -> Result<Option<Value>, String> {
    let mut reader = Jiter::new(text).with_allow_inf_nan();
    let mut read_all = || {
        let first = reader.peek()?;
        let value = read_value(&mut reader, first, 0, &mut room)?;
        reader.finish()?;
        Ok(value)
    };
    match read_all() {
        Ok(value) => Ok(Some(value)),
        Err(Fault::TooLarge) => Ok(None),
        Err(Fault::Syntax(error)) => Err(format!("not JSON: {}", error.description(&reader))),
        Err(Fault::TooDeep) => Err(format!("the JSON nests deeper than {MAX_DEPTH} levels")),
    }
}

enum Fault {
    Syntax(JiterError),
    TooDeep,
    TooLarge,
}

impl From<NoRoom> for Fault {
    fn from(_: NoRoom) -> Self {
        Self::TooLarge
    }
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

fn read_value(reader: &mut Jiter, first: Peek, depth: usize, room: &mut Room) -> Result<Value, Fault> {
    Ok(match first {
        Peek::Array | Peek::Object if depth == MAX_DEPTH => return Err(Fault::TooDeep),
        Peek::Null => reader.known_null().map(|()| Value::Null)?,
        Peek::True | Peek::False => reader.known_bool(first)?.into(),
        Peek::String => reader.known_str()?.into(),
        Peek::Array => {
            room.take_collection()?;
            let mut next = reader.known_array()?;
            let mut items = Vec::with_capacity(next.map_or(0, |_| NESTED_CAPACITY));
            while let Some(first) = next {
                room.take_item()?;
                items.push(read_value(reader, first, depth + 1, room)?);
                next = reader.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            room.take_collection()?;
            let mut entries = Vec::with_capacity(if depth == 0 { 8 } else { NESTED_CAPACITY });
            let mut next = reader.known_object()?.map(Text::new);
            while let Some(key) = next {
                let first = reader.peek()?;
                room.take_field()?;
                entries.push((key, read_value(reader, first, depth + 1, room)?));
                next = reader.next_key()?.map(Text::new);
            }
            Map::from_entries(entries).into()
        }
        _ => number(str::from_utf8(reader.known_number_bytes(first)?).unwrap_or_default()),
    })
}

/// The value of a number in JSON's syntax: an integer or float where that holds it, else its digits.
pub fn number(text: &str) -> Value {
    const ALWAYS_EXACT: usize = 15;
    // A float's shortest form has up to 17 digits, so those are what other programs print for one.
    const FLOAT_DIGITS: usize = 17;
    if let Ok(integer) = text.parse::<i64>() {
        return Value::Int(integer);
    }
    let float = text.parse::<f64>().unwrap_or(f64::NAN);
    if text.len() <= ALWAYS_EXACT && float.is_normal() {
        return Value::Float(float);
    }
    if let Ok(integer) = text.parse::<u64>() {
        return Value::UInt(integer);
    }
    let digits = significant_digits(text);
    let same = || float.is_normal() && digits == significant_digits(zmij::Buffer::new().format(float));
    let is_integer = text.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    match digits.is_empty() || (!is_integer && digits.len() <= FLOAT_DIGITS && same()) {
        true => Value::Float(float),
        false => Value::Decimal(text.into()),
    }
}

pub(crate) fn significant_digits(number: &str) -> Text {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.trim_matches(['-', '0', '.']).chars().filter(char::is_ascii_digit).collect()
}

pub fn to_vec(value: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    write(value, &mut out);
    out
}

/// Appends compact JSON, fields in their order. Times are RFC 3339 and bytes Base64.
pub fn write(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.extend_from_slice(b"null"),
        Value::Bool(truth) => out.extend_from_slice(if *truth { b"true" } else { b"false" }),
        Value::Int(number) => out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Value::UInt(number) => out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Value::Float(number) if number.is_finite() => {
            out.extend_from_slice(zmij::Buffer::new().format_finite(*number).as_bytes());
        }
        Value::Float(_) => {
            NON_FINITE.fetch_add(1, Ordering::Relaxed);
            out.extend_from_slice(b"null");
        }
        Value::Decimal(digits) => out.extend_from_slice(digits.as_bytes()),
        Value::Text(text) => write_string(text, out),
        Value::Time(_) | Value::Bytes(_) => write_string(&value.to_string(), out),
        Value::List(items) => write_all(*b"[]", items, out, write),
        Value::Map(map) => write_all(*b"{}", map.entries(), out, |(key, value), out| {
            write_string(key, out);
            out.push(b':');
            write(value, out);
        }),
    }
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("a vector takes any write");
}

fn write_all<T>([open, close]: [u8; 2], items: &[T], out: &mut Vec<u8>, write_item: impl Fn(&T, &mut Vec<u8>)) {
    out.push(open);
    for (at, item) in items.iter().enumerate() {
        if at > 0 {
            out.push(b',');
        }
        write_item(item, out);
    }
    out.push(close);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(text: &str) -> String {
        String::from_utf8(to_vec(&parse(text.as_bytes()).unwrap())).unwrap()
    }

    #[test]
    fn numbers_keep_every_digit() {
        let text = "[9007199254740993,18446744073709551615,-9223372036854775808,123456789012345678901234567890,\
                    100000000000000000000,0.1234567890123456789012,1e999,1e-999,20.0,0.30000000000000004,-0.0]";
        assert_eq!(round_trip(text), text);
    }

    #[test]
    fn fields_keep_their_order_and_a_repeated_one_its_last_value() {
        assert_eq!(round_trip(r#"{ "b": 1, "a": "\u00e9\n", "b": [true, null] }"#), r#"{"b":[true,null],"a":"é\n"}"#);
    }

    #[test]
    fn nan_and_infinity_are_written_as_null_and_counted() {
        let before = non_finite_written();
        assert_eq!(round_trip("[NaN,-Infinity,1]"), "[null,null,1]");
        assert!(non_finite_written() >= before + 2);
    }

    #[test]
    fn mistakes_and_deep_nesting_name_their_cause() {
        assert!(parse(b"{\"a\":1,}").unwrap_err().contains("line 1 column 8"));
        assert!(parse(b"hello").unwrap_err().starts_with("not JSON"));
        assert!(parse(&b"[".repeat(100_000)).unwrap_err().contains("deeper than 128"));
    }
}
