//! What is stored about each file: a version byte, then postcard. These types must not change.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weirgate_core::session::State;
use weirgate_core::{Monitor, Text};

use crate::formats::csv::Layout;

const VERSION: u8 = 1;
/// Present once `start: end` has been applied.
pub const STARTED: &str = "started";

/// When these `paths` were first followed. What was rotated earlier is history, and what was rotated later is owed.
#[derive(Serialize, Deserialize)]
pub struct Watched {
    pub paths: u64,
    /// As a file's time of change.
    pub since: (i64, i64),
}

impl Stored for Watched {
    const PREFIX: &str = "watched/";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
    /// Tells a reused inode apart, where the file system records it. Otherwise zero.
    pub born: u64,
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self { device: metadata.dev(), inode: metadata.ino(), born: born.unwrap_or_default().as_nanos() as u64 }
    }

    /// Whether the volume that held this file at `path` is not mounted now.
    pub fn is_unmounted(self, path: &Path) -> bool {
        let nearest = path.ancestors().find_map(|place| place.metadata().ok());
        let has_neighbours = || path.parent().and_then(|folder| folder.read_dir().ok()?.next()).is_some();
        nearest.is_some_and(|place| place.dev() != self.device) && !has_neighbours()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

/// How far a file has been read, and hashes by which its content is known again under any name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// In bytes as they are in the file, after gzip is undone and before any decoding.
    pub offset: u64,
    /// Of the first [`Self::HEAD`] bytes, and of the last [`Self::TAIL`], before the offset.
    pub head: u64,
    pub tail: u64,
}

impl Position {
    pub const HEAD: u64 = 1024;
    pub const TAIL: u64 = 256;
}

pub fn hash(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// One generation of a file that is read in pieces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tailed {
    /// The name that it was found under, which its records carry.
    #[serde(with = "any_path")]
    pub origin: PathBuf,
    /// Where it is now.
    #[serde(with = "any_path")]
    pub location: PathBuf,
    pub identity: Identity,
    /// As it was when last read.
    pub stamp: Stamp,
    pub position: Position,
    /// With that stamp, nothing was left to read.
    pub is_drained: bool,
    /// Its last line is unfinished, and its writer had it open.
    pub awaits_writer: bool,
    /// The position is inside a multi-line record that is too long.
    pub is_in_overlong: bool,
    pub layout: Option<Layout>,
}

/// A file that was read whole, or passed over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Taken {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub identity: Identity,
    pub stamp: Stamp,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Read,
    /// It was there at the first start.
    Skipped,
    /// It is tried again when the limit is higher than this.
    TooLarge(u64),
}

pub trait Stored: Serialize + DeserializeOwned {
    const PREFIX: &str;

    fn key(number: u64) -> Text {
        format!("{}{number}", Self::PREFIX).into()
    }

    fn encode(&self) -> Bytes {
        weirgate_core::stored::write(vec![VERSION], self).into()
    }

    /// Each with its number. One that is damaged is reported and left out, so its file is read again.
    fn load(state: &State, monitor: &Monitor) -> impl Iterator<Item = (u64, Self)> {
        state.iter().filter_map(move |(key, value)| {
            let number = key.strip_prefix(Self::PREFIX)?.parse().ok()?;
            let decoded = weirgate_core::stored::read(VERSION, value);
            if decoded.is_none() {
                monitor.report("the stored place in one file cannot be understood, so that file is read again");
            }
            Some((number, decoded?))
        })
    }
}

impl Stored for Tailed {
    const PREFIX: &str = "tail/";
}

impl Stored for Taken {
    const PREFIX: &str = "whole/";
}

/// serde's own form refuses a path that is not UTF-8.
mod any_path {
    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().as_bytes().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Vec::deserialize(deserializer).map(|bytes| OsString::from_vec(bytes).into())
    }
}
