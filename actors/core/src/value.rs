//! The parsed form of a record's content and attributes. Cloning is cheap: lists and maps are shared until written.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use bytes::Bytes;
use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use twox_hash::XxHash3_64;

use crate::{Timestamp, json};

/// A string that needs no allocation up to 24 bytes (12 on a 32-bit target).
pub type Text = compact_str::CompactString;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    /// Only above `i64::MAX`, so that each integer has one form.
    UInt(u64),
    Float(f64),
    /// A JSON number with more digits than the other kinds hold, kept as written.
    Decimal(Text),
    Time(Timestamp),
    Text(Text),
    Bytes(Bytes),
    List(Arc<Vec<Value>>),
    Map(Map),
}

impl Value {
    /// What to call this kind of value in a message.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::UInt(_) | Self::Float(_) | Self::Decimal(_) => "a number",
            Self::Time(_) => "a time",
            Self::Text(_) => "text",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        }
    }

    /// The float with the same shortest digits, so that 21.6 does not become 21.600000381469727.
    pub fn from_f32(number: f32) -> Self {
        Self::Float(zmij::Buffer::new().format(number).parse().unwrap_or(number.into()))
    }

    pub fn text_or_bytes(bytes: &Bytes) -> Self {
        str::from_utf8(bytes).map_or_else(|_| bytes.clone().into(), Self::from)
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_integer(&self) -> Option<i128> {
        match self {
            Self::Int(number) => Some((*number).into()),
            Self::UInt(number) => Some((*number).into()),
            Self::Decimal(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    /// The nearest float to any kind of number.
    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::UInt(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Decimal(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Null => false,
            Self::Bool(truth) => *truth,
            Self::Time(_) => true,
            Self::Text(text) => !text.is_empty(),
            Self::Bytes(bytes) => !bytes.is_empty(),
            Self::List(items) => !items.is_empty(),
            Self::Map(map) => !map.is_empty(),
            number => number.as_float() != Some(0.0),
        }
    }

    /// Roughly the memory it takes, for credits.
    pub fn size(&self) -> usize {
        const ALLOCATIONS: usize = size_of::<[usize; 8]>();
        size_of::<Self>()
            + match self {
                Self::Text(text) | Self::Decimal(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => ALLOCATIONS + items.iter().map(Self::size).sum::<usize>(),
                Self::Map(map) => ALLOCATIONS + map.size(),
                _ => 0,
            }
    }

    /// Appends the value as a template shows it: text bare, bytes in Base64, lists and maps as JSON.
    pub fn write_text(&self, out: &mut String) {
        match self {
            Self::Text(text) | Self::Decimal(text) => out.push_str(text),
            Self::Int(number) => out.push_str(itoa::Buffer::new().format(*number)),
            Self::Float(number) => out.push_str(zmij::Buffer::new().format(*number)),
            Self::Time(time) => write!(out, "{time}").expect("a string takes any write"),
            Self::Bytes(bytes) => base64::engine::general_purpose::STANDARD.encode_string(bytes, out),
            other => out.push_str(&String::from_utf8_lossy(&json::to_vec(other))),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::new();
        self.write_text(&mut text);
        formatter.write_str(&text)
    }
}

macro_rules! value_from {
    ($($from:ty => $kind:ident),*) => {$(
        impl From<$from> for Value {
            fn from(from: $from) -> Self {
                Self::$kind(from.into())
            }
        }
    )*};
}
value_from!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f64 => Float, Timestamp => Time, Bytes => Bytes);
value_from!(&str => Text, String => Text, Text => Text, Vec<Value> => List, Map => Map);

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        i64::try_from(number).map_or(Self::UInt(number), Self::Int)
    }
}

impl From<i128> for Value {
    fn from(number: i128) -> Self {
        let exact = i64::try_from(number).map(Self::Int).or_else(|_| u64::try_from(number).map(Self::UInt));
        exact.unwrap_or_else(|_| Self::Decimal(itoa::Buffer::new().format(number).into()))
    }
}

/// Named values in the order they were added. Records have few, so a scan beats a hash.
#[derive(Clone, Debug, Default)]
pub struct Map(Option<Arc<Entries>>);

#[derive(Debug, Default)]
struct Entries {
    list: Vec<(Text, Value)>,
    /// Each step of a record's way asks for it. 0 until it is known.
    size: AtomicUsize,
}

impl Entries {
    fn new(list: Vec<(Text, Value)>) -> Arc<Self> {
        Arc::new(Self { list, size: AtomicUsize::new(0) })
    }
}

impl Map {
    /// Takes entries whose keys are known to differ.
    pub fn from_distinct(entries: Vec<(Text, Value)>) -> Self {
        Self((!entries.is_empty()).then(|| Entries::new(entries)))
    }

    /// A repeated key keeps its first place and its last value.
    pub fn from_entries(entries: Vec<(Text, Value)>) -> Self {
        if !may_repeat_a_key(&entries) {
            return Self::from_distinct(entries);
        }
        Self::from_distinct(entries.into_iter().collect::<IndexMap<_, _>>().into_iter().collect())
    }

    pub fn entries(&self) -> &[(Text, Value)] {
        self.0.as_deref().map_or(&[], |entries| &entries.list)
    }

    pub fn len(&self) -> usize {
        self.entries().len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries().iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Value> {
        let at = self.position(key)?;
        Some(&mut self.entries_mut()[at].1)
    }

    pub fn insert(&mut self, key: &str, value: impl Into<Value>) {
        match self.get_mut(key) {
            Some(slot) => *slot = value.into(),
            None => self.entries_mut().push((key.into(), value.into())),
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let at = self.position(key)?;
        Some(self.entries_mut().remove(at).1)
    }

    /// True when both are known to be equal without looking inside.
    pub fn is_shared_with(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub fn size(&self) -> usize {
        let Some(Entries { list, size }) = self.0.as_deref() else { return 0 };
        if size.load(Relaxed) == 0 {
            size.store(list.iter().map(|(key, value)| size_of::<Text>().max(key.len()) + value.size()).sum(), Relaxed);
        }
        size.load(Relaxed)
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.entries().iter().position(|(name, _)| name == key)
    }

    fn entries_mut(&mut self) -> &mut Vec<(Text, Value)> {
        let shared = self.0.get_or_insert_default();
        if Arc::get_mut(shared).is_none() {
            // A write usually adds a key: leave room, or the copy would be moved again at once.
            let mut copy = Vec::with_capacity(shared.list.len() + 2);
            copy.extend_from_slice(&shared.list);
            *shared = Entries::new(copy);
        }
        let entries = Arc::get_mut(shared).expect("it is shared no more");
        *entries.size.get_mut() = 0;
        &mut entries.list
    }
}

/// A wide record is judged by hashes of its keys, which is several times quicker than indexing it.
fn may_repeat_a_key(entries: &[(Text, Value)]) -> bool {
    const SCANNED: usize = 24;
    if entries.len() <= SCANNED {
        return (1..entries.len()).any(|at| entries[..at].iter().any(|(key, _)| *key == entries[at].0));
    }
    let mut hashes = Vec::from_iter(entries.iter().map(|(key, _)| XxHash3_64::oneshot(key.as_bytes())));
    hashes.sort_unstable();
    hashes.array_windows().any(|[one, next]| one == next)
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        self.is_shared_with(other) || self.entries() == other.entries()
    }
}

impl<K: Into<Text>, V: Into<Value>> FromIterator<(K, V)> for Map {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self::from_entries(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

/// For JSON output only: it keeps every digit by passing the text through.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = json::to_vec(self);
        let raw: &serde_json::value::RawValue = serde_json::from_slice(&text).map_err(ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

/// Reads a literal from a settings file.
impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let literal = serde_json::Value::deserialize(deserializer)?;
        json::parse(literal.to_string().as_bytes()).map_err(de::Error::custom)
    }
}

impl JsonSchema for Value {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "any".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({})
    }
}
