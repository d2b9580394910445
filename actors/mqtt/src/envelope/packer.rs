//! Fills one envelope from the records that a sink holds, and keeps envelopes at a size that suits the link.

use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytes::Bytes;
use weirgate_core::memory::batch_records;
use weirgate_core::{Content, Outcome, RecordId};

use super::format::{Block, Load, Packed};
use crate::mqtt_out::Parcels;

/// With its wrapping, under the 128 KB that the strictest cloud services take.
const LARGEST: usize = 120_000;
const SMALLEST: usize = 512;
const SLOW_LINK_SIZE: usize = 4 << 10;
/// Envelopes shrink when they wait this long behind each other, since other sinks on the connection wait with them.
const QUEUEING: Duration = Duration::from_secs(1);
/// After this many got through, a larger one is tried again.
const SUCCESSES_TO_RAISE: u32 = 256;

pub struct Size {
    usual: usize,
    /// Larger ones have been refused, or seem to vanish.
    ceiling: usize,
    successes: u32,
    quickest: Duration,
}

impl Default for Size {
    fn default() -> Self {
        Self { usual: 2 * SLOW_LINK_SIZE, ceiling: LARGEST, successes: 0, quickest: Duration::MAX }
    }
}

impl Size {
    /// What to fill an envelope to, and the most that it may hold for the sake of one record.
    pub fn within(&self, limit: usize) -> (usize, usize) {
        let most = self.ceiling.min(limit);
        (self.usual.min(most), most)
    }

    pub fn note_answer(&mut self, round_trip: Duration, was_full: bool) {
        self.quickest = self.quickest.min(round_trip);
        self.usual = match round_trip - self.quickest {
            waited if waited > QUEUEING => (self.usual / 4 * 3).max(SLOW_LINK_SIZE),
            waited if waited < QUEUEING / 2 && was_full => (self.usual / 4 * 5).min(LARGEST),
            _ => self.usual,
        };
        self.successes += 1;
        if self.successes.is_multiple_of(SUCCESSES_TO_RAISE) {
            self.ceiling = (self.ceiling * 2).min(LARGEST);
        }
    }

    /// False if envelopes cannot get any smaller.
    pub fn note_too_large(&mut self, size: usize) -> bool {
        (self.ceiling, self.successes) = (self.ceiling.min(size / 2).max(SMALLEST), 0);
        size > SMALLEST
    }
}

/// Where the next envelope starts.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub token: u64,
    /// For a record that goes in parts, how many of its bytes lie before.
    pub within: Option<(RecordId, u64)>,
}

/// What an envelope holds, before it is compressed.
pub struct Filling {
    block: Vec<u8>,
    /// The content's size, and where these bytes of it lie.
    part: Option<(u64, u64, Vec<u8>)>,
}

impl Filling {
    pub fn size(&self) -> usize {
        self.block.len() + self.part.as_ref().map_or(0, |(.., bytes)| bytes.len())
    }

    pub fn load<'a>(&'a self, room: &'a mut Vec<u8>) -> Load<'a> {
        match &self.part {
            None => Load::Records(Packed::of(&self.block, room)),
            Some((size, at, bytes)) => {
                Load::Part { record: Packed::plain(&self.block), size: *size, at: *at, bytes: Packed::of(bytes, room) }
            }
        }
    }
}

#[derive(Default)]
pub struct Packer {
    pub cursor: Cursor,
    /// A large parsed record as it leaves, so that it is not written out again for each part.
    written: Option<(RecordId, Bytes)>,
}

impl Packer {
    /// Whether there is enough for a full envelope.
    pub fn has(&self, parcels: &Parcels, bytes: usize) -> bool {
        let (mut sum, waiting) = (0, (self.cursor.token..parcels.end()).filter_map(|token| parcels.get(token)));
        waiting.zip(1..).any(|(record, count)| {
            sum += record.content.size() + 8;
            sum >= bytes as u64 || count == batch_records()
        })
    }

    /// Gives nothing if no record is left. One that no envelope within `firm_limit` can hold fails.
    pub fn fill(&mut self, parcels: &mut Parcels, (usual, most): (usize, usize), firm_limit: usize) -> Option<Filling> {
        let (mut block, mut bytes) = (Block::default(), Vec::new());
        while self.cursor.token < parcels.end() {
            let token = self.cursor.token;
            if let Some((record, offset)) = parcels.get(token).zip(parcels.offset(token)) {
                let limit = if block.is_empty() { most } else { usual };
                let is_begun = self.cursor.within.is_some_and(|(id, _)| id == record.id);
                let may_fit = matches!(record.content, Content::Value(_)) || record.content.size() < limit as u64;
                bytes.clear();
                let is_loaded = !is_begun && may_fit && record.content.write_to(&mut bytes).is_ok();
                if !(is_loaded && block.add(offset, record, &bytes, limit)) {
                    if !block.is_empty() {
                        break;
                    }
                    match self.next_part(parcels, (usual, most), firm_limit.clamp(SMALLEST, LARGEST)) {
                        Ok(part) => return Some(part),
                        Err(error) => {
                            parcels.settle(token, Outcome::Failed(format!("no envelope can hold it: {error}")))
                        }
                    }
                }
            }
            self.cursor.token += 1;
        }
        (!block.is_empty()).then(|| Filling { block: block.finish(), part: None })
    }

    fn next_part(&mut self, parcels: &Parcels, (usual, most): (usize, usize), limit: usize) -> io::Result<Filling> {
        let token = self.cursor.token;
        let (record, offset) = parcels.get(token).zip(parcels.offset(token)).expect("the caller has just seen it");
        let mut block = Block::default();
        // A low ceiling passes, so only the firm limit says that a record can never go.
        if !block.add(offset, record, &[], limit) {
            return Err(io::Error::other(format!("its attributes take more than {limit} bytes")));
        }
        let block = block.finish();
        let in_memory = match (&record.content, self.written.take()) {
            (Content::File(_), _) => None,
            (_, Some((id, bytes))) if id == record.id => Some(bytes),
            (content, _) => Some(content.to_bytes(u64::MAX)?),
        };
        let size = in_memory.as_ref().map_or(record.content.size(), |bytes| bytes.len() as u64);
        let at = self.cursor.within.filter(|(id, at)| *id == record.id && *at < size).map_or(0, |(_, at)| at);
        let room = usual.min(most.saturating_sub(block.len())).max(SMALLEST / 2).min(limit - block.len());
        let mut bytes = vec![0; (size - at).min(room as u64) as usize];
        let end = at + bytes.len() as u64;
        match (&in_memory, &record.content) {
            (Some(all), _) => bytes.copy_from_slice(&all[at as usize..end as usize]),
            (None, Content::File(claim)) => claim.open()?.read_exact_at(&mut bytes, at)?,
            (None, _) => unreachable!("only a file is not in memory"),
        }
        self.written = in_memory.filter(|_| end < size).map(|all| (record.id, all));
        self.cursor = match end < size {
            true => Cursor { token, within: Some((record.id, end)) },
            false => Cursor { token: token + 1, within: None },
        };
        Ok(Filling { block, part: Some((size, at, bytes)) })
    }
}
