//! Records, and parts of them, as state holds them. postcard has no field names, so these must never change.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weirgate_core::clock::from_micros;
use weirgate_core::event::IdRuns;
use weirgate_core::stored::Stored;
use weirgate_core::{Content, Map, Record, RecordId, Session, Value};

#[derive(Serialize, Deserialize)]
pub enum Body {
    Bytes(#[serde(serialize_with = "write_bytes", deserialize_with = "read_bytes")] Bytes),
    Value(Stored<Value>),
}

fn write_bytes<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn read_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    <&[u8]>::deserialize(deserializer).map(Bytes::copy_from_slice)
}

impl Body {
    /// Bytes are copied, since a slice would keep its whole read buffer alive.
    pub fn of(content: &Content) -> Result<Self, String> {
        match content {
            Content::Bytes(bytes) => Ok(Self::Bytes(Bytes::copy_from_slice(bytes))),
            Content::Value(value) => Ok(Self::Value(Stored(value.clone()))),
            Content::File(_) => Err("the content is a large file, which cannot be held; `split` it".into()),
        }
    }

    pub fn content(&self) -> Content {
        match self {
            Self::Bytes(bytes) => bytes.clone().into(),
            Self::Value(value) => value.0.clone().into(),
        }
    }

    /// What an expression calls `this`.
    pub fn value(&self) -> Value {
        match self {
            Self::Bytes(bytes) => Value::text_or_bytes(bytes),
            Self::Value(value) => value.0.clone(),
        }
    }
}

/// The records that a result is made from.
#[derive(Clone, Default)]
pub struct Parents(pub IdRuns);

/// Each run is stored as it differs from the one before, which takes a few bytes.
impl Serialize for Parents {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut before = RecordId::default();
        serializer.collect_seq(self.0.0.iter().map(|(first, length)| {
            let before = std::mem::replace(&mut before, *first);
            (first.epoch ^ before.epoch, first.counter.wrapping_sub(before.counter), *length)
        }))
    }
}

impl<'de> Deserialize<'de> for Parents {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut first = RecordId::default();
        let runs = Vec::<(u64, u64, u64)>::deserialize(deserializer)?.into_iter().map(|(epoch, gap, length)| {
            first = RecordId { epoch: first.epoch ^ epoch, counter: first.counter.wrapping_add(gap) };
            (first, length)
        });
        Ok(Self(IdRuns(runs.collect())))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct HeldId(u64, u64);

impl HeldId {
    pub fn of(record: &Record) -> Self {
        Self(record.id.epoch, record.id.counter)
    }

    pub fn id(self) -> RecordId {
        RecordId { epoch: self.0, counter: self.1 }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Held {
    id: HeldId,
    pub time: i64,
    attributes: Stored<Map>,
    pub body: Body,
}

impl Held {
    pub fn of(record: &Record) -> Result<Self, String> {
        let (id, attributes) = (HeldId::of(record), Stored(record.attributes.clone()));
        Ok(Self { id, time: record.time.as_microsecond(), attributes, body: Body::of(&record.content)? })
    }

    /// A record that descends from this one, and has its attributes.
    pub fn child(&self, content: impl Into<Content>, session: &mut Session) -> Record {
        session.create_after(&IdRuns(vec![(self.id.id(), 1)]), content, self.attributes.0.clone())
    }

    /// The record as it was, under a new id.
    pub fn revive(&self, session: &mut Session) -> Record {
        Record { time: from_micros(self.time), ..self.child(self.body.content(), session) }
    }
}

/// The attributes on which several records agree.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Common(Option<Stored<Map>>);

impl Common {
    pub fn add(&mut self, attributes: &Map) {
        let Some(Stored(common)) = &mut self.0 else { return self.0 = Some(Stored(attributes.clone())) };
        let agrees = |(name, value): &&(_, Value)| attributes.get(weirgate_core::Text::as_str(name)) == Some(value);
        if !common.is_shared_with(attributes) && !common.entries().iter().all(|entry| agrees(&entry)) {
            *common = Map::from_distinct(common.entries().iter().filter(agrees).cloned().collect());
        }
    }

    pub fn attributes(&self) -> Map {
        self.0.as_ref().map(|common| common.0.clone()).unwrap_or_default()
    }
}
