//! Checks a file against its record's checksum before any of it is sent, since a sent byte cannot be taken back.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_core::content::Claim;
use weirgate_core::{Content, Record};

use super::Volumes;

/// A file that is sent at once, or to several sinks, or again after a lost connection, is not read for this each time.
const TRUSTED_FOR: Duration = Duration::from_secs(600);

pub enum Verdict {
    Unknown,
    SoundAt(Instant),
    Damaged,
}

impl Verdict {
    pub fn sound() -> Self {
        Self::SoundAt(Instant::now())
    }

    fn is_due(&self) -> bool {
        !matches!(self, Self::SoundAt(then) if then.elapsed() < TRUSTED_FOR)
    }
}

/// A file's size and checksum.
pub fn measure(path: &Path) -> io::Result<(u64, u32)> {
    let (mut reader, mut size) = (BufReader::with_capacity(64 << 10, File::open(path)?), 0);
    let mut checksum = crc32fast::Hasher::new();
    loop {
        let length = reader.fill_buf().inspect(|bytes| checksum.update(bytes))?.len();
        if length == 0 {
            return Ok((size, checksum.finalize()));
        }
        size += length as u64;
        reader.consume(length);
    }
}

impl Volumes {
    pub async fn verify(self: &Arc<Self>, records: &[Record]) {
        for record in records {
            if let Content::File(claim) = &record.content
                && self.files().get(&claim.id()).is_some_and(|entry| entry.verdict.is_due())
            {
                let (volumes, claim) = (self.clone(), claim.clone());
                _ = tokio::task::spawn_blocking(move || volumes.judge(&claim)).await;
            }
        }
    }

    fn judge(&self, claim: &Claim) {
        let stamp = claim.0.stamp();
        let verdict = match measure(claim.0.path()) {
            Ok(found) if found == (stamp.size, stamp.checksum) => Verdict::sound(),
            // It may pass, and is no proof of damage.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return,
            _ => Verdict::Damaged,
        };
        self.files().entry(stamp.id).and_modify(|entry| entry.verdict = verdict);
    }
}
