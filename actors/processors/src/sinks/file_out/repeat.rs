//! Recognises the batch that a crash makes the queue hand over again, so that its lines are not written twice.
//!
//! Before a batch is appended, an extended attribute of the file notes its first record and where it starts. A line
//! is left out only if that record comes first again, and the file holds the same bytes in the same place. A whole
//! file is a batch of one record.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use serde::{Deserialize, Serialize};
use weirgate_core::RecordId;

const ATTRIBUTE: &str = "user.weirgate.batch.1";

/// A place in a batch that has been written before.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Bookmark {
    /// How many of its next lines are in files that have been rotated away.
    pub rotated_lines: u64,
    /// Where in this file the line after those starts.
    pub start: u64,
}

impl Bookmark {
    /// A file system without extended attributes, such as FAT, gets repeats.
    pub fn set(self, file: &File, first: RecordId) {
        if let Ok(value) = postcard::to_slice(&(first.epoch, first.counter, self), &mut [0; 40]) {
            _ = fsetxattr(file, ATTRIBUTE, value, XattrFlags::empty());
        }
    }

    pub fn find(file: &File, first: RecordId) -> Option<Self> {
        let mut value = [0; 40];
        let length = fgetxattr(file, ATTRIBUTE, &mut value).ok()?;
        let (epoch, counter, bookmark) = postcard::from_bytes(&value[..length]).ok()?;
        (RecordId { epoch, counter } == first).then_some(bookmark)
    }
}

/// Compares what is written to it with a file, as far as that goes.
pub struct Comparison<'a> {
    pub file: &'a File,
    pub size: u64,
    pub at: u64,
    pub differs: bool,
}

impl Write for Comparison<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut held = vec![0; self.size.saturating_sub(self.at).min(bytes.len() as u64) as usize];
        self.file.read_exact_at(&mut held, self.at)?;
        self.differs |= !bytes.starts_with(&held);
        self.at += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
