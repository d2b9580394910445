//! Finds damage in the write-ahead log that a crash has left. SQLite takes the first bad frame for the log's end, and
//! drops all that follows without a word. That is right only for a write which a power cut has torn.
//!
//! The layout is in section 4 of <https://sqlite.org/fileformat2.html>.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::num::Wrapping;
use std::path::{Path, PathBuf};

use crate::database::PAGE_BYTES;

const HEADER: usize = 32;
const FRAME_HEADER: usize = 24;
const FRAME: usize = FRAME_HEADER + PAGE_BYTES as usize;

type Sum = [Wrapping<u32>; 2];

pub fn path_of(database: &Path) -> PathBuf {
    database.with_extension("db-wal")
}

pub fn is_damaged(database: &Path) -> io::Result<bool> {
    match File::open(path_of(database)).and_then(holds_damage) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => Ok(false),
        verdict => verdict,
    }
}

/// A sound log ends in an unexpected end of file.
fn holds_damage(mut log: impl Read) -> io::Result<bool> {
    let (mut header, mut frame) = ([0; HEADER], [0; FRAME]);
    log.read_exact(&mut header)?;
    let word = if header[3] & 1 == 1 { u32::from_be_bytes } else { u32::from_le_bytes };
    let add = |sum: Sum, bytes: &[u8]| {
        bytes.as_chunks::<4>().0.as_chunks::<2>().0.iter().fold(sum, |[one, other], [first, second]| {
            let one = one + other + Wrapping(word(*first));
            [one, one + other + Wrapping(word(*second))]
        })
    };
    let (salt, mut before) = (&header[16..24], stored_sum(&header[24..]));
    if add(Sum::default(), &header[..24]) != before {
        return Ok(true);
    }
    let (mut has_ended, mut follows_a_commit) = (false, false);
    loop {
        log.read_exact(&mut frame)?;
        let (sum, stored) = (add(add(before, &frame[..8]), &frame[FRAME_HEADER..]), stored_sum(&frame[16..]));
        let wrong_salt = frame[8..16].iter().zip(salt).filter(|(own, wanted)| own != wanted).count();
        let is_sound = wrong_salt == 0 && sum == stored;
        // Nothing is written after a commit until all before it is synced.
        let was_synced = has_ended && is_sound && follows_a_commit;
        let has_one_wrong_byte = match wrong_salt {
            0 => is_one_byte_apart(sum, stored),
            1 => sum == stored,
            _ => false,
        };
        if was_synced || !has_ended && has_one_wrong_byte {
            return Ok(true);
        }
        (has_ended, follows_a_commit, before) = (has_ended || !is_sound, is_sound && frame[4..8] != [0; 4], stored);
    }
}

fn stored_sum(bytes: &[u8]) -> Sum {
    [0, 1].map(|at| Wrapping(u32::from_be_bytes(bytes.as_chunks().0[at])))
}

/// Whether one changed byte explains the difference, where a torn write changes many. The sum is linear, so the
/// difference can be run backwards to the word in which it began.
fn is_one_byte_apart(sum: Sum, stored: Sum) -> bool {
    let is_one_byte = |change: Wrapping<u32>| {
        [change.0, change.0.wrapping_neg()].iter().any(|it| *it != 0 && it >> (it.trailing_zeros() / 8 * 8) <= 0xFF)
    };
    let [mut one, mut other] = [stored[0] - sum[0], stored[1] - sum[1]];
    let is_in_the_stored_sum = other.0 == 0 && is_one_byte(one);
    is_in_the_stored_sum
        || (0..FRAME / 8).any(|_| {
            let began_here = (one.0 == 0 || one == other) && is_one_byte(other);
            other -= one;
            one -= other;
            began_here
        })
}
