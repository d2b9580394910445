//! A file's bytes by offset, with gzip undone, and those bytes as text.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;
use rustix::fs::{Mode, OFlags};

use super::stored::{Position, Stamp, hash};

const GZIP: &[u8] = b"\x1f\x8b\x08";
const OTHER_ARCHIVES: [(&str, &[u8]); 4] =
    [("xz", b"\xfd7zXZ\0"), ("zstd", b"\x28\xb5\x2f\xfd"), ("zip", b"PK\x03\x04"), ("lz4", b"\x04\x22\x4d\x18")];

/// It does not wait if a pipe has taken the file's place.
pub fn open_file(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub struct Input {
    file: Arc<File>,
    pub stamp: Stamp,
    gzip: Option<Gzip>,
}

impl Input {
    /// Sees the file as it is now: bytes that are appended later are left for the next turn.
    pub fn new(file: Arc<File>) -> io::Result<Self> {
        let stamp = Stamp::of(&file.metadata()?);
        let mut input = Self { file, stamp, gzip: None };
        let magic = input.window(0, 10)?;
        let is_bzip2 = magic.starts_with(b"BZh") && magic.ends_with(b"1AY&SY");
        let other = OTHER_ARCHIVES.iter().find(|(_, own)| magic.starts_with(own)).map(|(name, _)| *name);
        if let Some(name) = other.or(is_bzip2.then_some("bzip2")) {
            let message =
                format!("it is packed with {name}, and only gzip is unpacked; `exclude` it, or read it `whole`");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        input.gzip = magic.starts_with(GZIP).then(|| Gzip::new(&input.file));
        Ok(input)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(open_file(path)?.into())
    }

    /// A second cursor on the same file.
    pub fn fork(&self) -> Self {
        Self { file: self.file.clone(), stamp: self.stamp, gzip: self.gzip.as_ref().map(|_| Gzip::new(&self.file)) }
    }

    pub fn is_gzip(&self) -> bool {
        self.gzip.is_some()
    }

    /// Why a gzip stream stopped short of its proper end, once that point has been reached.
    pub fn damage(&self) -> Option<&io::Error> {
        self.gzip.as_ref()?.damage.as_ref()
    }

    /// Fewer than `length` bytes means that the end was reached. In gzip, going back starts all over.
    pub fn window(&mut self, from: u64, length: usize) -> io::Result<Bytes> {
        if let Some(gzip) = &mut self.gzip {
            if from < gzip.start {
                *gzip = Gzip::new(&self.file);
            }
            return Ok(gzip.window(from, length));
        }
        let length = self.stamp.size.saturating_sub(from).min(length as u64) as usize;
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let at = from + bytes.len() as u64;
            if rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut bytes), at)? == 0 {
                break;
            }
        }
        bytes.truncate(length);
        Ok(bytes.into())
    }

    /// The position at `offset`, or `None` if the content is shorter.
    pub fn position_at(&mut self, offset: u64) -> io::Result<Option<Position>> {
        let head = hash(&self.window(0, offset.min(Position::HEAD) as usize)?);
        let length = offset.min(Position::TAIL);
        let tail = self.window(offset - length, length as usize)?;
        Ok((tail.len() as u64 == length).then(|| Position { offset, head, tail: hash(&tail) }))
    }

    pub fn holds(&mut self, position: Position) -> io::Result<bool> {
        Ok(position.offset == 0 || self.position_at(position.offset)? == Some(position))
    }

    pub fn length(&mut self) -> u64 {
        self.gzip.as_mut().map_or(self.stamp.size, |gzip| {
            gzip.window(u64::MAX, 0);
            gzip.start
        })
    }

    pub fn stream(&mut self, from: u64, to: u64) -> impl Read {
        Range { input: self, from, to }
    }
}

struct Range<'a> {
    input: &'a mut Input,
    from: u64,
    to: u64,
}

impl Read for Range<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.input.window(self.from, (self.to - self.from).min(out.len() as u64) as usize)?;
        out[..bytes.len()].copy_from_slice(&bytes);
        self.from += bytes.len() as u64;
        Ok(bytes.len())
    }
}

/// Reads from its own offset, so that several can share a descriptor.
struct Cursor(Arc<File>, u64);

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(out, self.1).inspect(|read| self.1 += *read as u64)
    }
}

struct Gzip {
    decoder: Box<MultiGzDecoder<Cursor>>,
    /// The bytes that were unpacked last, and their offset.
    held: Bytes,
    start: u64,
    damage: Option<io::Error>,
}

impl Gzip {
    fn new(file: &Arc<File>) -> Self {
        Self {
            decoder: Box::new(MultiGzDecoder::new(Cursor(file.clone(), 0))),
            held: Bytes::new(),
            start: 0,
            damage: None,
        }
    }

    fn window(&mut self, from: u64, length: usize) -> Bytes {
        const SKIPPED_AT_ONCE: u64 = 64 << 10;
        loop {
            let passed = (from - self.start).min(self.held.len() as u64);
            (self.held, self.start) = (self.held.slice(passed as usize..), self.start + passed);
            if self.start == from || self.unpack((from - self.start).min(SKIPPED_AT_ONCE) as usize) == 0 {
                break;
            }
        }
        if self.start == from && self.held.len() < length {
            self.unpack(length - self.held.len());
        }
        self.held.slice(..length.min(self.held.len()))
    }

    fn unpack(&mut self, more: usize) -> usize {
        let mut bytes = Vec::with_capacity(self.held.len() + more);
        bytes.extend_from_slice(&self.held);
        if self.damage.is_none() {
            self.damage = (&mut self.decoder).take(more as u64).read_to_end(&mut bytes).err();
        }
        let gained = bytes.len() - self.held.len();
        self.held = bytes.into();
        gained
    }
}

/// A file's encoding.
#[derive(Clone, Copy)]
pub struct Codec {
    encoding: &'static Encoding,
    /// The length of the byte-order mark.
    pub mark: u64,
}

impl Codec {
    pub fn of(head: &[u8], stated: Option<&'static Encoding>) -> Self {
        let (encoding, mark) = Encoding::for_bom(head).unwrap_or((stated.unwrap_or(UTF_8), 0));
        Self { encoding, mark: mark as u64 }
    }

    /// UTF-8 is passed on as it is, valid or not.
    pub fn decode(self, raw: &Bytes) -> Bytes {
        if self.encoding == UTF_8 {
            return raw.clone();
        }
        self.encoding.decode_without_bom_handling(raw).0.into_owned().into()
    }

    /// How many raw bytes gave the first `length` of `text`, which end the text, a line or a run of NULs.
    pub fn raw_length(self, raw: &[u8], text: &[u8], length: usize) -> usize {
        if self.encoding == UTF_8 || length == 0 {
            return length;
        }
        // These three decode one for one in every encoding, so counting them finds the place.
        let breaks = memchr::memchr3_iter(b'\n', b'\r', 0, &text[..length]).count();
        let ends_in_break = b"\n\r\0".contains(&text[length - 1]);
        let mut ends = self.ends_of(raw, b"\n\r\0");
        breaks.checked_sub(1).filter(|_| ends_in_break).and_then(|last| ends.nth(last)).unwrap_or(raw.len())
    }

    /// The offset just after each of these ASCII characters.
    pub fn ends_of<'a>(self, raw: &'a [u8], characters: &'a [u8]) -> impl DoubleEndedIterator<Item = usize> + 'a {
        let (width, is_big) = (self.width(), self.encoding == UTF_16BE);
        let is_wanted = move |unit: &[u8]| match *unit {
            [byte] => characters.contains(&byte),
            [0, byte] if is_big => characters.contains(&byte),
            [byte, 0] if !is_big => characters.contains(&byte),
            _ => false,
        };
        raw.chunks_exact(width)
            .enumerate()
            .filter(move |(_, unit)| is_wanted(unit))
            .map(move |(at, _)| (at + 1) * width)
    }

    /// The bytes in an ASCII character.
    pub fn width(self) -> usize {
        if self.encoding == UTF_16LE || self.encoding == UTF_16BE { 2 } else { 1 }
    }
}
