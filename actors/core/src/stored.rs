//! Values as queues and state hold them, in postcard. It has no field names, so these types must never change.

use std::convert::Infallible;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Map, Timestamp, Value};

/// Written with borrowed lists and maps, and read with owned ones.
#[derive(Serialize, Deserialize)]
enum StoredValue<'a, L, M> {
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Float(f64),
    Decimal(&'a str),
    Time(i64, i32),
    Text(&'a str),
    Bytes(#[serde(serialize_with = "as_bytes")] &'a [u8]),
    List(L),
    Map(M),
}

pub fn as_bytes<S: Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

pub struct Writing<'a, T: ?Sized>(pub &'a T);

impl Serialize for Writing<'_, Value> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = match self.0 {
            Value::Null => StoredValue::Null,
            Value::Bool(truth) => StoredValue::Bool(*truth),
            Value::Int(number) => StoredValue::Int(*number),
            Value::UInt(number) => StoredValue::UInt(*number),
            Value::Float(number) => StoredValue::Float(*number),
            Value::Decimal(digits) => StoredValue::Decimal(digits),
            Value::Time(time) => StoredValue::Time(time.as_second(), time.subsec_nanosecond()),
            Value::Text(text) => StoredValue::Text(text),
            Value::Bytes(bytes) => StoredValue::Bytes(bytes),
            Value::List(items) => StoredValue::List(Writing(items.as_slice())),
            Value::Map(map) => StoredValue::Map(Writing(map)),
        };
        stored.serialize(serializer)
    }
}

impl Serialize for Writing<'_, [Value]> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Writing))
    }
}

impl Serialize for Writing<'_, Map> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.entries().iter().map(|(key, value)| (key.as_str(), Writing(value))))
    }
}

/// A map's values without their keys.
pub struct ValuesOf<'a>(pub &'a Map);

impl Serialize for ValuesOf<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.entries().iter().map(|(_, value)| Writing(value)))
    }
}

pub type ReadMap<'a> = Vec<(&'a str, ReadValue<'a>)>;

#[derive(Deserialize)]
pub struct ReadValue<'a>(#[serde(borrow)] StoredValue<'a, Vec<ReadValue<'a>>, ReadMap<'a>>);

impl ReadValue<'_> {
    /// Bytes are slices of `payload`, or without it copies.
    pub fn into_value(self, payload: Option<&Bytes>) -> Value {
        match self.0 {
            StoredValue::Null => Value::Null,
            StoredValue::Bool(truth) => Value::Bool(truth),
            StoredValue::Int(number) => Value::Int(number),
            StoredValue::UInt(number) => Value::UInt(number),
            StoredValue::Float(number) => Value::Float(number),
            StoredValue::Decimal(digits) => Value::Decimal(digits.into()),
            StoredValue::Time(second, nanos) => Value::Time(Timestamp::new(second, nanos).unwrap_or_default()),
            StoredValue::Text(text) => text.into(),
            StoredValue::Bytes(bytes) => {
                payload.map_or_else(|| Bytes::copy_from_slice(bytes), |it| it.slice_ref(bytes)).into()
            }
            StoredValue::List(items) => Vec::from_iter(items.into_iter().map(|item| item.into_value(payload))).into(),
            StoredValue::Map(entries) => into_map(entries, payload).into(),
        }
    }
}

pub fn into_map(entries: ReadMap, payload: Option<&Bytes>) -> Map {
    Map::from_distinct(entries.into_iter().map(|(key, value)| (key.into(), value.into_value(payload))).collect())
}

/// A value or a map inside a processor's state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored<T>(pub T);

impl<T> Serialize for Stored<T>
where
    for<'a> Writing<'a, T>: Serialize,
{
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Writing(&self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Stored<Value> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ReadValue::deserialize(deserializer).map(|value| Self(value.into_value(None)))
    }
}

impl<'de> Deserialize<'de> for Stored<Map> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ReadMap::deserialize(deserializer).map(|entries| Self(into_map(entries, None)))
    }
}

/// `value` in postcard, after `head`.
pub fn write(head: Vec<u8>, value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    postcard::serialize_with_flavor(value, Appending(head)).expect("stored types have known lengths")
}

/// What [`write`] made after this version byte. Anything else gives nothing.
pub fn read<'a, T: Deserialize<'a>>(version: u8, bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&[version])?).ok()
}

/// postcard's own way to append goes a byte at a time where the code is made small.
struct Appending(Vec<u8>);

impl postcard::ser_flavors::Flavor for Appending {
    type Output = Vec<u8>;
    type PushError = Infallible;
    type FinalizeError = Infallible;

    #[inline]
    fn try_push(&mut self, byte: u8) -> Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> Result<Vec<u8>, Infallible> {
        Ok(self.0)
    }
}
