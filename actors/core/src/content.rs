//! A record's body: bytes, a parsed value, or a claim on a file that is streamed and never held in memory.

use std::fmt::Debug;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use crate::{ByteSize, Value, json};

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Bytes(Bytes),
    Value(Value),
    File(Claim),
}

impl Content {
    /// Exact for bytes and files; for a value, roughly the memory it takes.
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Value(value) => value.size() as u64,
            Self::File(claim) => claim.size(),
        }
    }

    /// Why it cannot be read, however often that is tried.
    pub fn damage(&self) -> Option<String> {
        if let Self::File(claim) = self { claim.damage() } else { None }
    }

    /// Its size as it leaves the agent. For a value that takes writing it out, and is far less than [`Self::size`].
    pub fn sent_size(&self) -> u64 {
        match self {
            Self::Value(value) => json::to_vec(value).len() as u64,
            other => other.size(),
        }
    }

    /// Appends the content as it leaves the agent: a value as compact JSON, anything else byte for byte.
    /// A file is read whole, so check [`Self::size`] first.
    pub fn write_to(&self, out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => out.extend_from_slice(bytes),
            Self::Value(value) => json::write(value, out),
            Self::File(claim) => drop(claim.open()?.read_to_end(out)?),
        }
        Ok(())
    }

    /// The same bytes as [`Self::write_to`]. A file over `limit` is refused.
    pub fn to_bytes(&self, limit: u64) -> io::Result<Bytes> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.clone()),
            Self::File(claim) if claim.size() > limit => Err(too_large(claim.size(), limit)),
            _ => {
                let mut out = Vec::new();
                self.write_to(&mut out).map(|()| out.into())
            }
        }
    }

    /// The same bytes as [`Self::write_to`], streamed.
    pub fn reader(&self) -> io::Result<Box<dyn BufRead + Send>> {
        Ok(match self {
            Self::File(claim) => Box::new(BufReader::with_capacity(64 << 10, claim.open()?)),
            in_memory => Box::new(Cursor::new(in_memory.to_bytes(u64::MAX)?)),
        })
    }
}

impl From<Bytes> for Content {
    fn from(bytes: Bytes) -> Self {
        Self::Bytes(bytes)
    }
}

impl From<Vec<u8>> for Content {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes.into())
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Bytes(Bytes::copy_from_slice(text.as_bytes()))
    }
}

impl From<Value> for Content {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

/// A share in a stored file. The file goes when no claim and no queued record names it.
#[derive(Clone, Debug)]
pub struct Claim(pub Arc<dyn StoredFile>);

impl Claim {
    /// A file that no store keeps.
    pub fn plain(path: impl Into<PathBuf>, stamp: Stamp) -> Self {
        Self(Arc::new(PlainFile(path.into(), stamp)))
    }

    pub fn id(&self) -> u64 {
        self.0.stamp().id
    }

    pub fn size(&self) -> u64 {
        self.0.stamp().size
    }

    pub fn open(&self) -> io::Result<File> {
        match self.damage() {
            Some(damage) => Err(io::Error::new(io::ErrorKind::InvalidData, damage)),
            None => File::open(self.0.path()),
        }
    }

    fn damage(&self) -> Option<String> {
        self.0.is_damaged().then(|| format!("its file {} is missing or damaged", self.0.path().display()))
    }
}

impl PartialEq for Claim {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

/// What a queued record holds of its file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub id: u64,
    pub size: u64,
    /// A CRC-32.
    pub checksum: u32,
}

pub trait StoredFile: Debug + Send + Sync {
    fn stamp(&self) -> Stamp;
    fn path(&self) -> &Path;

    /// It has been found to be missing, or to differ from its stamp.
    fn is_damaged(&self) -> bool {
        false
    }
}

#[derive(Debug)]
struct PlainFile(PathBuf, Stamp);

impl StoredFile for PlainFile {
    fn stamp(&self) -> Stamp {
        self.1
    }

    fn path(&self) -> &Path {
        &self.0
    }
}

pub trait ContentStore: Send + Sync {
    /// Reads to the end: small content stays in memory, large content is a synced file.
    /// `expected` lets a lack of room be found before anything is written.
    fn import(&self, reader: &mut dyn Read, expected: u64) -> io::Result<Content>;

    fn add_part(&self, _part: &Part) -> io::Result<Assembly> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Some bytes of a content that arrives bit by bit, and in order.
pub struct Part {
    /// A sender has one content under way. A part with another name starts a new one.
    pub sender: u64,
    pub name: u64,
    /// Of the whole content.
    pub size: u64,
    pub at: u64,
    pub bytes: Bytes,
}

pub enum Assembly {
    Grown,
    /// The part was not taken, since the next one must start here.
    EndsAt(u64),
    Whole(Content),
}

/// Brings outside bytes into the agent. It blocks, and may be sent to another thread to do so.
#[derive(Clone)]
pub struct Importer {
    pub store: Arc<dyn ContentStore>,
    /// The largest record that every queue on this processor's paths can hold.
    pub limit: u64,
}

impl Importer {
    /// Fails with `FileTooLarge` if the content can never fit, and with `StorageFull` if it cannot now.
    pub fn import(&self, reader: impl Read, expected: u64) -> io::Result<Content> {
        if expected > self.limit {
            return Err(too_large(expected, self.limit));
        }
        let content = self.store.import(&mut reader.take(self.limit.saturating_add(1)), expected)?;
        match content.size() {
            size if size > self.limit => Err(too_large(size, self.limit)),
            _ => Ok(content),
        }
    }

    /// Fails like [`Self::import`]. What has arrived outlives a restart.
    pub fn add_part(&self, part: &Part) -> io::Result<Assembly> {
        match part.at.checked_add(part.bytes.len() as u64) {
            _ if part.size > self.limit => Err(too_large(part.size, self.limit)),
            Some(end) if end <= part.size => self.store.add_part(part),
            _ => Err(io::Error::other("a part lies beyond the end of its content")),
        }
    }
}

fn too_large(size: u64, limit: u64) -> io::Error {
    let message = format!("the content is {}, over the limit of {}", ByteSize(size), ByteSize(limit));
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}
