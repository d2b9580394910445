//! One turn at one file: from its stored position to the end that it has now.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use weirgate_core::{ByteSize, Importer};

use super::frame::{Ending, Framer, too_long};
use super::input::{Codec, Input};
use super::outbox::{Label, Outbox};
use super::settings::{FileInSettings, Format};
use super::stored::{Position, Stored, Tailed, hash};
use crate::formats::csv::{HEAD_BYTES, Layout, Table};

/// About one batch of short lines.
const WINDOW: usize = 192 << 10;
/// How much of a line a dead letter keeps when the whole is too large for its queue.
const SAMPLE_BYTES: u64 = 4 << 10;

#[derive(PartialEq)]
pub enum Turn {
    Drained,
    /// It ends in a record that is not complete yet.
    Unfinished,
    /// The content is not what was read before.
    Replaced,
}

pub struct Reader<'a> {
    settings: &'a FileInSettings,
    importer: &'a Importer,
    outbox: &'a mut Outbox,
    number: u64,
    file: &'a mut Tailed,
    input: Input,
    /// Follows behind `input`, so that going back in gzip does not start all over each time.
    rereader: Option<Input>,
    codec: Codec,
    label: Label,
    max_line: usize,
}

impl<'a> Reader<'a> {
    pub fn new(
        (settings, importer, outbox): (&'a FileInSettings, &'a Importer, &'a mut Outbox),
        (number, file): (u64, &'a mut Tailed),
        mut input: Input,
    ) -> io::Result<Self> {
        let codec = Codec::of(&input.window(0, 3)?, settings.encoding.as_ref().map(|it| it.0));
        let (label, max_line) = (Label::of(&file.origin), settings.max_line.0.min(importer.limit / 2) as usize);
        Ok(Self { settings, importer, outbox, number, file, input, rereader: None, codec, label, max_line })
    }

    /// Puts the position after the last complete line.
    pub fn skip_to_end(mut self) -> io::Result<()> {
        let mut end = if self.input.is_gzip() { 0 } else { self.input.stamp.size };
        while end > 0 {
            let from = end.saturating_sub(WINDOW as u64) & !1;
            let raw = self.input.window(from, (end - from) as usize)?;
            if let Some(last) = self.codec.ends_of(&raw, self.line_ends()).next_back() {
                return self.move_to(from + last as u64);
            }
            end = from;
        }
        (self.file.stamp, self.file.is_drained) = (self.input.stamp, self.input.is_gzip());
        Ok(())
    }

    /// `ending` is what follows the end of the file.
    pub fn read(mut self, ending: Ending) -> io::Result<Turn> {
        // Spares unpacking it all again when it has only been renamed.
        if self.input.is_gzip() && self.file.is_drained && self.file.stamp == self.input.stamp {
            return Ok(Turn::Drained);
        }
        if !self.input.holds(self.file.position)? {
            return Ok(Turn::Replaced);
        }
        (self.file.stamp, self.file.is_drained) = (self.input.stamp, false);
        let mut table = None;
        if self.settings.format == Format::Csv {
            self.learn_layout(ending)?;
            let Some(layout) = &self.file.layout else { return self.at_end(ending, ending != Ending::Closed) };
            table = Some(Table::new(layout, &self.settings.csv()));
        }
        // `filler` is how many NULs after the position have been passed over.
        let (mut length, mut filler) = (WINDOW, 0);
        while !self.outbox.is_closed() {
            let position = self.file.position;
            let start = position.offset.max(self.codec.mark) + filler;
            // The bytes before the position come in the same read, so a truncation cannot slip in between.
            let lead = if start <= Position::HEAD { start } else { Position::TAIL } as usize;
            let window = self.input.window(start - lead as u64, lead + length)?;
            if window.len() < lead || (filler == 0 && start == position.offset && !ends_at(&window[..lead], position)) {
                return Ok(Turn::Replaced);
            }
            let (raw, is_at_end) = (window.slice(lead..), window.len() < lead + length);
            let is_largest = length >= 2 * self.max_line * self.codec.width() + WINDOW;
            let window_ending = match is_at_end {
                true => self.ending(ending),
                false if is_largest || raw.ends_with(&[0; 64]) => Ending::Paused,
                false => Ending::Open,
            };
            let used = self.frame(&raw, start, window_ending, table.as_mut());
            let is_filler = || raw[used..].iter().all(|byte| *byte == 0);
            if used > 0 {
                let (read, offset) = (&window[..lead + used], start + used as u64);
                match start <= Position::HEAD || position.offset >= Position::HEAD {
                    true => self.file.position = advance(position, read, offset),
                    false => self.move_to(offset)?,
                }
                (length, filler) = (WINDOW, 0);
                // Offsets count unpacked bytes, so a gzip file's progress is known only at its end.
                self.outbox.note_read(if self.input.is_gzip() { 0 } else { used as u64 });
                let was_cut_short = self.outbox.is_full();
                self.save();
                if was_cut_short || !is_at_end {
                    continue;
                }
            }
            if is_at_end {
                self.outbox.note_read(if self.input.is_gzip() { self.input.stamp.size } else { 0 });
                return self.at_end(ending, !is_filler());
            } else if is_filler() {
                filler += raw.len() as u64;
            } else if !is_largest {
                length *= 2;
            } else if self.fail_overlong(start, ending)? {
                (length, filler) = (WINDOW, 0);
            } else {
                break;
            }
        }
        Ok(Turn::Unfinished)
    }

    /// Gives the number of raw bytes that became records.
    fn frame(&mut self, raw: &Bytes, start: u64, ending: Ending, table: Option<&mut Table>) -> usize {
        let (codec, text) = (self.codec, self.codec.decode(raw));
        let place = |at| place(&self.label, start + codec.raw_length(raw, &text, at) as u64);
        self.outbox.begin(&self.label);
        let mut framer = Framer { text: &text, ending, max_line: self.max_line, outbox: self.outbox, place: &place };
        let used = match (table, &self.settings.multiline) {
            (Some(table), _) => framer.rows(table),
            (None, Some(multiline)) => framer.groups(multiline, &mut self.file.is_in_overlong),
            (None, None) => framer.lines(),
        };
        codec.raw_length(raw, &text, used)
    }

    /// gzip says itself whether it is complete.
    fn ending(&self, of_plain_file: Ending) -> Ending {
        match self.input.damage() {
            Some(error) if error.kind() == ErrorKind::UnexpectedEof => Ending::Open,
            _ if self.input.is_gzip() => Ending::Closed,
            _ => of_plain_file,
        }
    }

    fn at_end(&self, ending: Ending, has_rest: bool) -> io::Result<Turn> {
        match self.input.damage() {
            Some(_) if ending != Ending::Closed => Ok(Turn::Unfinished),
            Some(error) => Err(io::Error::new(ErrorKind::InvalidData, format!("its gzip data is damaged: {error}"))),
            None if has_rest => Ok(Turn::Unfinished),
            None => Ok(Turn::Drained),
        }
    }

    /// The header is settled only once a row stands below it, since it may yet turn out to be a title.
    fn learn_layout(&mut self, ending: Ending) -> io::Result<()> {
        if self.file.layout.is_some() {
            return Ok(());
        }
        let (start, length) = (self.codec.mark, HEAD_BYTES * self.codec.width() + 2);
        let raw = self.input.window(start, length)?;
        let (text, is_whole) = (self.codec.decode(&raw), raw.len() < length && self.ending(ending) == Ending::Closed);
        let learnt = Layout::learn(&text, is_whole, &self.settings.csv());
        let learnt = learnt.map_err(|why| io::Error::new(ErrorKind::InvalidData, why))?;
        if let Some((layout, data)) = learnt.filter(|(_, data)| !text[*data..].trim_ascii().is_empty()) {
            self.move_to(self.file.position.offset.max(start + self.codec.raw_length(&raw, &text, data) as u64))?;
            self.file.layout = Some(layout);
        }
        Ok(())
    }

    /// Makes a dead letter of the line at `start`, streamed. False if the line has not ended yet.
    fn fail_overlong(&mut self, start: u64, ending: Ending) -> io::Result<bool> {
        let mut from = start;
        let (end, next) = loop {
            let raw = self.input.window(from, WINDOW + Position::TAIL as usize)?;
            match self.codec.ends_of(&raw, self.line_ends()).next().map(|after| from + after as u64) {
                Some(next) => break (next - self.codec.width() as u64, next),
                None if raw.len() > WINDOW => from += WINDOW as u64,
                None if self.ending(ending) == Ending::Closed => {
                    break (from + raw.len() as u64, from + raw.len() as u64);
                }
                None => return Ok(false),
            }
        };
        let why = match end - start > self.max_line as u64 {
            true => too_long(self.max_line),
            false => "a quote opens in this row and never closes".into(),
        };
        let reason = format!("{}: {why}", place(&self.label, start));
        let rereader = self.rereader.get_or_insert_with(|| self.input.fork());
        self.outbox.begin(&self.label);
        match self.importer.import(rereader.stream(start, end), end - start) {
            Ok(line) => self.outbox.fail(line, reason, false),
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                let sample = rereader.window(start, SAMPLE_BYTES.min(self.importer.limit / 2) as usize)?;
                self.outbox.fail(sample.into(), format!("{reason} (it has {})", ByteSize(end - start)), true);
            }
            Err(error) => return Err(error),
        }
        self.move_to(next)?;
        self.file.is_in_overlong = self.settings.multiline.is_some();
        self.save();
        Ok(true)
    }

    fn move_to(&mut self, offset: u64) -> io::Result<()> {
        let rereader = self.rereader.get_or_insert_with(|| self.input.fork());
        let position = match self.file.position {
            known if known.offset >= Position::HEAD => {
                Some(advance(known, &rereader.window(offset - Position::TAIL, Position::TAIL as usize)?, offset))
            }
            _ => rereader.position_at(offset)?,
        };
        // In a file that has just shrunk no hash can match, so the next look finds it replaced.
        self.file.position = position.unwrap_or(Position { offset, ..self.file.position });
        Ok(())
    }

    fn line_ends(&self) -> &'static [u8] {
        if self.settings.format == Format::Csv { b"\n\r" } else { b"\n" }
    }

    fn save(&mut self) {
        self.outbox.store(Tailed::key(self.number), Some(self.file.encode()));
        self.outbox.send_if_full();
    }
}

fn place(label: &Label, offset: u64) -> String {
    format!("{} at byte {offset}", label.origin)
}

fn tail_hash(read: &[u8]) -> u64 {
    hash(&read[read.len().saturating_sub(Position::TAIL as usize)..])
}

fn ends_at(read: &[u8], position: Position) -> bool {
    position.offset == 0 || tail_hash(read) == position.tail
}

/// `read` ends at `offset`, and begins at zero if the head was not complete before.
fn advance(before: Position, read: &[u8], offset: u64) -> Position {
    let head = match before.offset < Position::HEAD {
        true => hash(&read[..read.len().min(Position::HEAD as usize)]),
        false => before.head,
    };
    Position { offset, head, tail: tail_hash(read) }
}
