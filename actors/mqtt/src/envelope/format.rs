//! Envelope format 1. Any change here needs a new version, and every old one must still be read.
//!
//! A frame is three magic bytes, a version byte, a [`Frame`] in postcard, and a little-endian CRC-32 of all that.

use std::collections::HashMap;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::record::BATCH_RECORDS;
use weirgate_core::stored::as_bytes;
use weirgate_core::{Content, Map, Record, RecordId, Value, json};

/// No UTF-8 text starts like this.
const MAGIC: [u8; 3] = [0xF7, b'W', b'G'];
const VERSION: u8 = 1;
/// The most that one packed block may unpack to.
pub const MAX_UNPACKED: usize = 128 << 10;
/// The most that a record adds to a block, beside its content and attributes.
const RECORD_OVERHEAD: usize = 48;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame<'a> {
    #[serde(borrow)]
    Envelope(Envelope<'a>),
    Answer(Answer),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope<'a> {
    pub sender: &'a str,
    pub sink: &'a str,
    pub pass: [u8; 8],
    /// From 0 in each pass.
    pub number: u32,
    #[serde(borrow)]
    pub load: Load<'a>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Load<'a> {
    /// Asks whether all envelopes below its number have come.
    Probe,
    #[serde(borrow)]
    Records(Packed<'a>),
    /// Bytes from `at` on, of a content of `size` bytes. `record` holds the one record, with no content.
    Part { record: Packed<'a>, size: u64, at: u64, bytes: Packed<'a> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub pass: [u8; 8],
    /// The envelopes below this number are committed.
    pub next: u32,
    /// Why the pass cannot go on from there.
    pub trouble: Option<Trouble>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trouble {
    Missing,
    /// The receiver has this many bytes of the record that comes in parts.
    ResumeAt(u64),
    /// It has all of that record.
    Known,
    /// It cannot take that record now.
    Busy(String),
    /// It never can.
    Refused(String),
    /// As `Missing`, from one of several receivers that share the topic. Another may have got what is missing.
    Shared,
}

impl<'a> Frame<'a> {
    pub fn write(&self) -> Vec<u8> {
        let mut frame = weirgate_core::stored::write([&MAGIC[..], &[VERSION]].concat(), self);
        frame.extend(crc32fast::hash(&frame).to_le_bytes());
        frame
    }

    /// Gives nothing for a payload that is no frame.
    pub fn read(payload: &'a [u8]) -> Option<Result<Self>> {
        let (sealed, checksum) = payload.split_last_chunk()?;
        let (version, frame) = sealed.strip_prefix(&MAGIC)?.split_first()?;
        (crc32fast::hash(sealed) == u32::from_le_bytes(*checksum)).then(|| {
            ensure!(*version == VERSION, "it is in format {version}, from a newer Weirgate; upgrade this agent");
            Ok(postcard::from_bytes(frame)?)
        })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Packed<'a> {
    is_deflated: bool,
    #[serde(serialize_with = "as_bytes")]
    bytes: &'a [u8],
}

impl<'a> Packed<'a> {
    pub fn plain(bytes: &'a [u8]) -> Self {
        Self { is_deflated: false, bytes }
    }

    /// Deflates into `room` where that pays. Much is judged by a sample, since failing is slow.
    pub fn of(plain: &'a [u8], room: &'a mut Vec<u8>) -> Self {
        const SAMPLE: usize = 2 << 10;
        let mut pays = |plain: &[u8]| {
            room.clear();
            let mut encoder = DeflateEncoder::new(&mut *room, Compression::new(3));
            let is_whole = encoder.write_all(plain).and_then(|()| encoder.finish()).is_ok();
            is_whole && room.len() < plain.len() - plain.len() / 16
        };
        let is_promising = plain.len() < 8 * SAMPLE || pays(&plain[plain.len() / 2..][..SAMPLE]);
        if is_promising && pays(plain) { Self { is_deflated: true, bytes: room } } else { Self::plain(plain) }
    }

    pub fn unpack(&self) -> Result<Bytes> {
        let mut plain = Vec::new();
        match self.is_deflated {
            true => _ = DeflateDecoder::new(self.bytes).take(MAX_UNPACKED as u64 + 1).read_to_end(&mut plain)?,
            false => plain.extend_from_slice(self.bytes),
        }
        ensure!(plain.len() <= MAX_UNPACKED, "it unpacks to more than {} KiB", MAX_UNPACKED >> 10);
        Ok(plain.into())
    }
}

/// A block of records is this in postcard, followed by their contents. Numbers are steps from the record before, and
/// an epoch is XORed with the one before, so that the columns compress to almost nothing.
#[derive(Default, Serialize, Deserialize)]
struct Columns {
    offsets: Vec<u64>,
    epochs: Vec<u64>,
    counters: Vec<i64>,
    microseconds: Vec<i64>,
    /// For each record, its index in `attribute_sets`.
    attributes: Vec<u32>,
    lengths: Vec<u32>,
    attribute_sets: Vec<AttributeSet>,
}

type AttributeSet = Vec<(String, Attribute)>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Attribute {
    Text(String),
    Bytes(Vec<u8>),
    Microseconds(i64),
    Json(Vec<u8>),
}

fn write_attributes(attributes: &Map) -> AttributeSet {
    let write = |value: &Value| match value {
        Value::Text(text) => Attribute::Text(text.to_string()),
        Value::Bytes(bytes) => Attribute::Bytes(bytes.to_vec()),
        Value::Time(time) => Attribute::Microseconds(time.as_microsecond()),
        other => Attribute::Json(json::to_vec(other)),
    };
    attributes.entries().iter().map(|(name, value)| (name.to_string(), write(value))).collect()
}

fn read_attributes(set: AttributeSet) -> Result<Map> {
    let read = |(name, attribute): (String, Attribute)| {
        let value = match attribute {
            Attribute::Text(text) => text.as_str().into(),
            Attribute::Bytes(bytes) => Bytes::from(bytes).into(),
            Attribute::Microseconds(micros) => from_micros(micros).into(),
            Attribute::Json(text) => json::parse(&text).map_err(anyhow::Error::msg)?,
        };
        Ok((name.into(), value))
    };
    set.into_iter().map(read).collect::<Result<_>>().map(Map::from_entries)
}

/// A block that is being filled.
#[derive(Default)]
pub struct Block {
    columns: Columns,
    contents: Vec<u8>,
    sets: HashMap<AttributeSet, u32>,
    /// The index of each map that has been seen, by its address. Records of one topic or file share theirs.
    seen: HashMap<usize, (Map, u32)>,
    last: (u64, RecordId, i64),
    size: usize,
}

impl Block {
    pub fn is_empty(&self) -> bool {
        self.columns.offsets.is_empty()
    }

    /// Adds a record with this content, unless the block would then be over `limit`.
    pub fn add(&mut self, offset: u64, record: &Record, content: &[u8], limit: usize) -> bool {
        let address = record.attributes.entries().as_ptr().addr();
        let set = self.seen.get(&address).map(|(_, index)| *index).ok_or_else(|| write_attributes(&record.attributes));
        let set = set.or_else(|set| self.sets.get(&set).copied().ok_or(set));
        let set_size = set.as_ref().err().map_or(0, |set| postcard::serialized_size(set).unwrap_or(limit));
        let size = self.size + set_size + content.len();
        let steps = (
            offset.wrapping_sub(self.last.0),
            record.id.epoch ^ self.last.1.epoch,
            record.id.counter.wrapping_sub(self.last.1.counter) as i64,
            record.time.as_microsecond() - self.last.2,
        );
        if size + 2 * RECORD_OVERHEAD > limit || self.columns.offsets.len() == BATCH_RECORDS {
            return false;
        }
        let (index, columns) = (self.sets.len() as u32, &mut self.columns);
        let index = set.unwrap_or_else(|set| {
            columns.attribute_sets.push(set.clone());
            *self.sets.entry(set).or_insert(index)
        });
        self.seen.entry(address).or_insert_with(|| (record.attributes.clone(), index));
        let numbers = postcard::serialized_size(&(steps, index, content.len()));
        columns.offsets.push(steps.0);
        columns.epochs.push(steps.1);
        columns.counters.push(steps.2);
        columns.microseconds.push(steps.3);
        columns.attributes.push(index);
        columns.lengths.push(content.len() as u32);
        self.contents.extend_from_slice(content);
        self.last = (offset, record.id, record.time.as_microsecond());
        self.size = size + numbers.unwrap_or(RECORD_OVERHEAD);
        true
    }

    pub fn finish(self) -> Vec<u8> {
        let mut block = weirgate_core::stored::write(Vec::new(), &self.columns);
        block.extend_from_slice(&self.contents);
        block
    }
}

/// Each record with its offset in the sender's queue. `adorn` is applied once to each set of attributes.
pub fn read_block(packed: &Packed, adorn: impl Fn(&mut Map)) -> Result<Vec<(u64, Record)>> {
    let block = packed.unpack()?;
    let (columns, mut contents): (Columns, _) = postcard::take_from_bytes(&block)?;
    let Columns { offsets, epochs, counters, microseconds, attributes, lengths, attribute_sets } = columns;
    let counts = [epochs.len(), counters.len(), microseconds.len(), attributes.len(), lengths.len()];
    let is_sound = counts == [offsets.len(); 5] && attribute_sets.len() <= offsets.len();
    ensure!(is_sound, "its columns do not agree");
    ensure!(offsets.len() <= BATCH_RECORDS, "it has more than {BATCH_RECORDS} records");
    let mut sets = attribute_sets.into_iter().map(read_attributes).collect::<Result<Vec<_>>>()?;
    sets.iter_mut().for_each(adorn);
    let (mut offset, mut id, mut micros) = (0_u64, RecordId::default(), 0_i64);
    let record = |at: usize| {
        (offset, micros) = (offset.wrapping_add(offsets[at]), micros.wrapping_add(microseconds[at]));
        id = RecordId { epoch: id.epoch ^ epochs[at], counter: id.counter.wrapping_add_signed(counters[at]) };
        ensure!(id.counter < 1 << 62, "a record's id is out of range");
        let attributes = sets.get(attributes[at] as usize).context("a record has no attributes")?.clone();
        let content = contents.split_off(..lengths[at] as usize).context("a record is cut short")?;
        Ok((
            offset,
            Record { id, time: from_micros(micros), attributes, content: Content::from(block.slice_ref(content)) },
        ))
    };
    (0..offsets.len()).map(record).collect()
}

#[cfg(test)]
#[path = "format_tests.rs"]
mod tests;
