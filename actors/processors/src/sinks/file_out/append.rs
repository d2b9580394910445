//! Appending lines to one file, and rotating it.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};

use rustix::fs::{AtFlags, Dir, OFlags, fcntl_getfl, fcntl_setfl, renameat, statat, unlinkat};
use rustix::io::Errno;
use weirgate_core::{RecordId, Timestamp};

use super::Rotation;
use super::place::Place;
use super::repeat::{Bookmark, Comparison};
use crate::sinks::line::{Line, buffered};

const NUMBER_DIGITS: usize = 6;

/// Dropping it takes back what was not synced, so a retry after a full disk leaves no half line and no repeat.
pub struct Appender<'a> {
    place: &'a Place<'a>,
    /// `None` only while it is being dropped.
    out: Option<BufWriter<File>>,
    size: u64,
    /// The size to go back to, if anything was appended since the last sync.
    undo: Option<u64>,
    /// A crash cut the last line short.
    is_torn: bool,
    is_device: bool,
    modified_second: i64,
}

impl<'a> Appender<'a> {
    pub fn open(place: &'a Place<'a>) -> io::Result<Self> {
        let (file, metadata) = lock(place)?;
        let (size, is_device) = (metadata.len(), place.is_fixed && metadata.file_type().is_char_device());
        if !metadata.is_file() && !is_device {
            let message = "it is not a regular file; for a pipe, use `stdout`";
            return Err(if place.is_fixed { io::Error::other(message) } else { Errno::NXIO.into() });
        }
        let mut last = *b"\n";
        match size.checked_sub(1) {
            Some(end) => file.read_exact_at(&mut last, end)?,
            // Before its first byte, so that a file with content always has a synced name.
            None => place.sync()?,
        }
        let (out, is_torn) = (Some(buffered(file)), last != *b"\n");
        Ok(Self { place, out, size, undo: None, is_torn, is_device, modified_second: metadata.mtime() })
    }

    /// Notes that what is appended next continues the batch that starts with `first`, after this many lines.
    pub fn mark(&mut self, first: RecordId, rotated_lines: u64) {
        let start = self.size + u64::from(self.is_torn);
        Bookmark { rotated_lines, start }.set(self.out().get_ref(), first);
    }

    pub fn bookmark(&mut self, first: RecordId) -> Option<Bookmark> {
        Bookmark::find(self.out().get_ref(), first)
    }

    /// Whether the line is there already, which moves the bookmark on. What a crash left of it is cut off.
    pub fn holds(&mut self, line: &mut Line, bookmark: &mut Bookmark) -> io::Result<bool> {
        if bookmark.rotated_lines > 0 {
            bookmark.rotated_lines -= 1;
            return Ok(true);
        }
        let (size, start) = (self.size, bookmark.start);
        let mut comparison = Comparison { file: self.out().get_ref(), size, at: start, differs: start >= size };
        line.write_to(&mut comparison)?;
        match comparison {
            Comparison { differs: true, .. } => return Ok(false),
            Comparison { at, .. } if at <= size => bookmark.start = at,
            Comparison { file, .. } => {
                file.set_len(start)?;
                (self.size, self.is_torn) = (start, false);
            }
        }
        Ok(bookmark.start > start)
    }

    /// Linux keeps the pages of a failed fsync in its cache and calls them clean, so lines that are found there
    /// reach the disk only if they are written once more.
    pub fn write_again(&mut self, range: Range<u64>) -> io::Result<()> {
        const PIECE: u64 = 64 << 10;
        let file = self.out().get_ref();
        let (flags, modified) = (fcntl_getfl(file)?, file.metadata()?.modified()?);
        fcntl_setfl(file, flags - OFlags::APPEND)?;
        for at in range.clone().step_by(PIECE as usize) {
            let mut piece = vec![0; PIECE.min(range.end - at) as usize];
            file.read_exact_at(&mut piece, at)?;
            file.write_all_at(&piece, at)?;
        }
        // Rotation goes by it. Only the file's owner may set it.
        _ = file.set_modified(modified);
        Ok(fcntl_setfl(file, flags)?)
    }

    pub fn append(&mut self, line: &mut Line) -> io::Result<()> {
        self.undo.get_or_insert(self.size);
        if std::mem::take(&mut self.is_torn) {
            self.out().write_all(b"\n")?;
            self.size += 1;
        }
        self.size += line.write_to(self.out())?;
        Ok(())
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.out().flush()?;
        if !self.is_device {
            self.out().get_ref().sync_data()?;
        }
        self.undo = None;
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn has_room(&self, rotation: Rotation, more: u64) -> bool {
        self.size == 0 || self.is_device || rotation.size.is_none_or(|limit| self.size + more <= limit.0)
    }

    /// Judged by the time of the last write, so it needs no state and holds across restarts.
    pub fn is_from_another_period(&self, rotation: Rotation, now: Timestamp) -> bool {
        let differs = |seconds: i64| self.modified_second.div_euclid(seconds) < now.as_second().div_euclid(seconds);
        self.size > 0 && rotation.every.is_some_and(|every| differs(every.0.as_secs() as i64))
    }

    /// Gives the file the next number, deletes the oldest, and opens a new one.
    pub fn rotate(self, rotation: Rotation) -> io::Result<Self> {
        let Place { folder, name, .. } = self.place;
        let numbered = |number: u64| format!("{name}.{number:0NUMBER_DIGITS$}");
        let mut rotated = Vec::new();
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let number = entry.file_name().to_str().ok().and_then(|other| rotated_number(name, other));
            rotated.extend(number.map(|number| (number, entry.file_name().to_string_lossy().into_owned())));
        }
        rotated.sort();
        let next = rotated.last().map_or(1, |(last, _)| last + 1);
        renameat(folder, *name, folder, numbered(next))?;
        rotated.push((next, numbered(next)));
        for (_, old) in rotated.iter().rev().skip(rotation.keep.unwrap_or(usize::MAX)) {
            unlinkat(folder, old, AtFlags::empty())?;
        }
        let place = self.place;
        drop(self);
        Self::open(place)
    }

    fn out(&mut self) -> &mut BufWriter<File> {
        self.out.as_mut().expect("it is taken only on drop")
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        if let (Some((file, _unwritten)), Some(size)) = (self.out.take().map(BufWriter::into_parts), self.undo) {
            // If this fails too, the next open finds a torn line and ends it.
            _ = file.set_len(size);
        }
    }
}

/// Two sinks may name one file: they take turns, and one may find that the other has rotated it meanwhile.
fn lock(place: &Place) -> io::Result<(File, Metadata)> {
    loop {
        let file = place.open(place.name, OFlags::RDWR | OFlags::APPEND)?;
        // A file system without locks still serves a single sink.
        _ = file.lock();
        let metadata = file.metadata()?;
        match statat(&place.folder, place.name, AtFlags::empty()) {
            Ok(named) if named.st_ino == metadata.ino() => return Ok((file, metadata)),
            Ok(_) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The number in `NAME.000042`, also once it has been compressed to `NAME.000042.gz`.
fn rotated_number(name: &str, other: &str) -> Option<u64> {
    let suffix = other.strip_prefix(name)?.strip_prefix('.')?;
    let digits = suffix.strip_suffix(".gz").unwrap_or(suffix);
    // Eight digits are more likely someone's date.
    let is_ours = (NUMBER_DIGITS..8).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_digit());
    digits.parse().ok().filter(|_| is_ours)
}
