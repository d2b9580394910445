//! Stored format 1. These types are apart from the run-time ones, since postcard has no field names:
//! any change here needs a new version, and every old one must still be read.
//!
//! A body is a version byte, a codec byte, the payload, and a little-endian CRC-32 of all that.
//! The payload is postcard, plain or in an LZ4 block, or else the place of such a body in a content file.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::content::{Claim, Stamp};
use weirgate_core::event::IdRuns;
use weirgate_core::stored::{ReadMap, ReadValue, ValuesOf, Writing, as_bytes, into_map};
use weirgate_core::{Content, Map, Record, RecordId, Text, Value};

use crate::provenance::{IdSet, ranges};

pub const VERSION: u8 = 1;
const PLAIN: u8 = 0;
const LZ4: u8 = 1;
const ELSEWHERE: u8 = 2;
const HEADER: usize = 2;
const CHECKSUM: usize = 4;

/// A batch of records or events, ready to be given its place in a queue.
pub struct Row {
    pub count: u64,
    /// Of its first record, in microseconds.
    pub time: i64,
    /// Those of its records, and perhaps some between them.
    pub ids: IdSet,
    /// The content files that it names.
    pub files: Vec<Claim>,
    /// The bytes in those files that count as its own.
    pub file_bytes: u64,
    pub body: Vec<u8>,
}

impl Row {
    /// What it takes of a share. Small rows pack into pages with a remainder; large ones end in a part-filled one.
    pub fn size(&self) -> u64 {
        const PAGE: u64 = crate::database::PAGE_BYTES;
        let cell = self.body.len() as u64 + 32;
        self.file_bytes + if cell < PAGE { PAGE / (PAGE / cell) } else { cell + PAGE / 4 }
    }

    pub fn is_elsewhere(&self) -> bool {
        self.body[1] == ELSEWHERE
    }

    /// Replaces the body with its place in `file`.
    pub fn move_to(&mut self, file: &Claim, offset: u64) {
        let place = Place { file: file.id(), offset, length: self.body.len() as u64 };
        self.files.push(file.clone());
        self.file_bytes += place.length;
        self.body = seal(serialize(ELSEWHERE, &place, 0));
    }
}

#[derive(Serialize, Deserialize)]
pub struct Place {
    pub file: u64,
    pub offset: u64,
    pub length: u64,
}

pub enum Body {
    Here(Bytes),
    Elsewhere(Place),
}

/// Runs of ids: the epoch XOR the one before, the gap since the run before, and the length.
pub type StoredIds = Vec<(u64, i64, u64)>;

/// Columns compress better than records do.
#[derive(Serialize, Deserialize)]
struct Batch<A, C> {
    ids: StoredIds,
    /// Runs of times: microseconds since the run before, and the length.
    times: Vec<(i64, u32)>,
    attribute_sets: Vec<A>,
    /// For each record, its index in `attribute_sets`.
    attributes: Vec<u32>,
    contents: Vec<C>,
}

#[derive(Serialize, Deserialize)]
enum StoredContent<'a, V, L> {
    Bytes(#[serde(serialize_with = "as_bytes")] &'a [u8]),
    Value(V),
    File {
        id: u64,
        size: u64,
        checksum: u32,
    },
    /// The values of a map that has the keys of the record before it.
    Alike(L),
}

pub fn store_ids(ids: &IdRuns) -> StoredIds {
    let mut after = RecordId::default();
    let run = |&(first, length): &(RecordId, u64)| {
        let stored = (first.epoch ^ after.epoch, first.counter.wrapping_sub(after.counter) as i64, length);
        after = RecordId { counter: first.counter.wrapping_add(length), ..first };
        stored
    };
    ids.0.iter().map(run).collect()
}

pub fn read_ids(stored: StoredIds) -> IdRuns {
    let mut after = RecordId::default();
    let run = |(epoch, gap, length): (u64, i64, u64)| {
        let first = RecordId { epoch: epoch ^ after.epoch, counter: after.counter.wrapping_add_signed(gap) };
        after = RecordId { counter: first.counter.wrapping_add(length), ..first };
        // Only damage makes a run that passes the last counter.
        (first, length.min(u64::MAX - first.counter))
    };
    IdRuns(stored.into_iter().map(run).collect())
}

fn fields_of(record: &Record) -> Option<&Map> {
    match &record.content {
        Content::Value(Value::Map(fields)) => Some(fields),
        _ => None,
    }
}

fn keys(map: &Map) -> impl ExactSizeIterator<Item = &Text> {
    map.entries().iter().map(|(key, _)| key)
}

pub fn encode_records(records: &[Record]) -> Row {
    let (mut ids, mut files, mut capacity) = (IdRuns::default(), Vec::new(), 0);
    let (mut times, mut latest) = (Vec::<(i64, u32)>::new(), 0);
    for run in records.chunk_by(|one, next| one.time == next.time) {
        let micros = run[0].time.as_microsecond();
        times.push((micros - std::mem::replace(&mut latest, micros), run.len() as u32));
    }
    // Sources share one map among the records of a topic or file, so an address finds most repeats.
    let (mut attribute_sets, mut recent) = (Vec::<Writing<Map>>::new(), [0_u32; 256]);
    let (mut attributes, mut contents) = (Vec::with_capacity(records.len()), Vec::with_capacity(records.len()));
    let mut before = None;
    for record in records {
        let fields = fields_of(record);
        let alike = fields.zip(std::mem::replace(&mut before, fields)).filter(|(one, other)| keys(one).eq(keys(other)));
        ids.push(record.id);
        let address = record.attributes.entries().as_ptr() as u64;
        let index = &mut recent[(address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize];
        if !attribute_sets.get(*index as usize).is_some_and(|set| set.0.is_shared_with(&record.attributes)) {
            *index = attribute_sets.len() as u32;
            attribute_sets.push(Writing(&record.attributes));
        }
        attributes.push(*index);
        contents.push(match &record.content {
            Content::Bytes(bytes) => {
                capacity += bytes.len() + 8;
                StoredContent::Bytes(bytes)
            }
            Content::Value(value) => match alike {
                Some((fields, _)) => StoredContent::Alike(ValuesOf(fields)),
                None => StoredContent::Value(Writing(value)),
            },
            Content::File(claim) => {
                files.push(claim.clone());
                let Stamp { id, size, checksum } = claim.0.stamp();
                StoredContent::File { id, size, checksum }
            }
        });
    }
    let time = times.first().map_or(0, |(micros, _)| *micros);
    let batch = Batch { ids: store_ids(&ids), times, attribute_sets, attributes, contents };
    let body = seal(compress(serialize(PLAIN, &batch, capacity)));
    let (ids, file_bytes) = (IdSet::from_iter(ranges(&ids)).coarsened(3), files.iter().map(Claim::size).sum());
    Row { count: records.len() as u64, time, ids, file_bytes, files, body }
}

/// `claim` gives a share in the stored file with this stamp.
pub fn decode_records(payload: &Bytes, claim: impl Fn(Stamp) -> Claim) -> Result<Vec<Record>> {
    let batch: Batch<ReadMap, StoredContent<ReadValue, Vec<ReadValue>>> = postcard::from_bytes(payload)?;
    let sets: Vec<_> = batch.attribute_sets.into_iter().map(|set| into_map(set, Some(payload))).collect();
    let (ids, mut latest) = (read_ids(batch.ids), 0_i64);
    let times = batch.times.into_iter().flat_map(|(step, length)| {
        latest = latest.wrapping_add(step);
        std::iter::repeat_n(from_micros(latest), length as usize)
    });
    let mut records = Vec::with_capacity(batch.contents.len());
    for (((id, time), set), content) in ids.iter().zip(times).zip(batch.attributes).zip(batch.contents) {
        let attributes = sets.get(set as usize).context("a record names attributes that are not there")?.clone();
        let content = match content {
            StoredContent::Bytes(bytes) => payload.slice_ref(bytes).into(),
            StoredContent::Value(value) => value.into_value(Some(payload)).into(),
            StoredContent::File { id, size, checksum } => Content::File(claim(Stamp { id, size, checksum })),
            StoredContent::Alike(values) => {
                let before = records.last().and_then(fields_of).filter(|before| before.len() == values.len());
                let names = keys(before.context("a record is like one that is not there")?).cloned();
                let values = values.into_iter().map(|value| value.into_value(Some(payload)));
                Value::Map(Map::from_distinct(names.zip(values).collect())).into()
            }
        };
        records.push(Record { id, time, attributes, content });
    }
    Ok(records)
}

/// The ids of the records that have all these attributes, as a template shows them. No content is decoded.
pub fn ids_with(payload: &Bytes, wanted: &[(Text, String)]) -> Result<IdRuns> {
    type BeforeContents<'a> = (StoredIds, Vec<(i64, u32)>, Vec<ReadMap<'a>>, Vec<u32>);
    if wanted.is_empty() {
        return Ok(read_ids(postcard::from_bytes(payload)?));
    }
    let (ids, _, sets, attributes): BeforeContents = postcard::from_bytes(payload)?;
    let mut shown = String::new();
    let mut is_wanted = |(name, value): (&str, ReadValue)| {
        let mut values = wanted.iter().filter(|(wanted, _)| wanted == name).peekable();
        if values.peek().is_some() {
            shown.clear();
            value.into_value(Some(payload)).write_text(&mut shown);
        }
        values.filter(|(_, value)| *value == shown).count()
    };
    let has_all = |set: ReadMap| set.into_iter().map(&mut is_wanted).sum::<usize>() == wanted.len();
    let (sets, mut found) = (Vec::from_iter(sets.into_iter().map(has_all)), IdRuns::default());
    if sets.contains(&true) {
        let ids = read_ids(ids);
        found.extend(
            ids.iter().zip(attributes).filter(|(_, set)| sets.get(*set as usize) == Some(&true)).map(|it| it.0),
        );
    }
    Ok(found)
}

/// A body that holds `payload`.
pub fn pack(payload: &impl Serialize) -> Vec<u8> {
    seal(compress(serialize(PLAIN, payload, 0)))
}

/// A state value, checksummed like a row.
pub fn encode_state(value: &[u8]) -> Vec<u8> {
    seal([&[VERSION, PLAIN], value].concat())
}

/// Checks a body and takes it out of its wrapping.
pub fn open(body: Bytes) -> Result<Body> {
    let (sealed, checksum) = body.split_last_chunk::<CHECKSUM>().context("it is cut short")?;
    ensure!(crc32fast::hash(sealed) == u32::from_le_bytes(*checksum), "its checksum is wrong");
    Ok(match sealed {
        [VERSION, PLAIN, payload @ ..] => Body::Here(body.slice_ref(payload)),
        [VERSION, LZ4, packed @ ..] => Body::Here(lz4_flex::block::decompress_size_prepended(packed)?.into()),
        [VERSION, ELSEWHERE, place @ ..] => Body::Elsewhere(postcard::from_bytes(place)?),
        _ => bail!("its format is unknown"),
    })
}

fn serialize(codec: u8, payload: &impl Serialize, capacity: usize) -> Vec<u8> {
    let mut body = Vec::with_capacity(capacity + 1024);
    body.extend([VERSION, codec]);
    weirgate_core::stored::write(body, payload)
}

/// Compresses where that saves an eighth. A large body is judged by a sample, since failing is slow.
fn compress(body: Vec<u8>) -> Vec<u8> {
    const SAMPLE: usize = 4 << 10;
    let pays = |packed: usize, plain: usize| packed < plain - plain / 8;
    let payload = &body[HEADER..];
    if payload.len() > 16 * SAMPLE {
        let sample = &payload[payload.len() / 2..][..SAMPLE];
        if !pays(lz4_flex::block::compress(sample).len(), SAMPLE) {
            return body;
        }
    }
    let packed = lz4_flex::block::compress_prepend_size(payload);
    if !pays(packed.len(), payload.len()) {
        return body;
    }
    let mut body = Vec::with_capacity(HEADER + packed.len() + CHECKSUM);
    body.extend([VERSION, LZ4]);
    body.extend_from_slice(&packed);
    body
}

fn seal(mut body: Vec<u8>) -> Vec<u8> {
    let checksum = crc32fast::hash(&body);
    body.extend(checksum.to_le_bytes());
    body
}

#[cfg(test)]
#[path = "format_tests.rs"]
mod tests;
