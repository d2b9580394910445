//! Cuts a window of text into records: lines, groups of lines, or CSV rows.

use std::ops::Range;

use bytes::Bytes;
use weirgate_core::ByteSize;

use super::outbox::Outbox;
use super::settings::Multiline;
use crate::formats::csv::Table;

/// What a power cut or a truncation leaves behind. Such a run ends a line; fewer NULs are a part of it.
const FILLER: &[u8] = &[0; 4];

/// What follows the window.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Ending {
    /// More text, now or later.
    Open,
    /// No further line will join the last record.
    Paused,
    /// Nothing: the last line is complete as it is.
    Closed,
}

pub struct Framer<'a> {
    pub text: &'a Bytes,
    pub ending: Ending,
    pub max_line: usize,
    pub outbox: &'a mut Outbox,
    /// Names the place of an offset in the text, for a reason.
    pub place: &'a dyn Fn(usize) -> String,
}

/// Each method gives the length of the text that it has dealt with, and stops when the batch is full.
impl Framer<'_> {
    pub fn lines(&mut self) -> usize {
        let mut at = 0;
        while !self.outbox.is_full() {
            at = self.skip_filler(at);
            let Some((line, next)) = self.line_at(at) else { break };
            self.emit(line, false);
            at = next;
        }
        at
    }

    /// `is_in_overlong` says that the text begins, and afterwards that it ends, inside a record that is too long.
    pub fn groups(&mut self, multiline: &Multiline, is_in_overlong: &mut bool) -> usize {
        let mut done = 0;
        while !self.outbox.is_full() {
            done = self.skip_filler(done);
            let Some((mut group, mut next)) = self.line_at(done) else { break };
            *is_in_overlong &= !multiline.begins_record(&self.text[group.clone()]);
            let is_cut = loop {
                match self.line_at(next) {
                    None if self.ending == Ending::Open => return done,
                    None => break false,
                    Some((line, _)) if multiline.begins_record(&self.text[line.clone()]) => break false,
                    Some((line, _)) if line.end - group.start > self.max_line => break true,
                    Some((line, after)) if line.is_empty() => next = after,
                    Some((line, after)) => (group.end, next) = (line.end, after),
                }
            };
            *is_in_overlong |= is_cut || group.len() > self.max_line;
            self.emit(group, *is_in_overlong);
            done = next;
        }
        done
    }

    pub fn rows(&mut self, table: &mut Table) -> usize {
        let mut at = 0;
        while !self.outbox.is_full() {
            at = self.skip_filler(at);
            let rest = &self.text[at..];
            let ended = table.row_end(rest);
            let mut length = ended.unwrap_or(rest.len());
            let torn = memchr::memchr(0, &rest[..length]).filter(|nul| rest[*nul..].starts_with(FILLER));
            let is_complete =
                ended.is_some() || self.ending == Ending::Closed || (torn.is_some() && self.ending == Ending::Paused);
            if !is_complete || rest.first().is_none_or(|first| *first == 0) {
                break;
            }
            let decoded = match torn {
                Some(nul) => {
                    length = nul + 1;
                    Err("the row is cut short by NUL bytes, as after a power cut".into())
                }
                None if length > self.max_line => table.decode(&rest[..length]).and(Err(too_long(self.max_line))),
                // Old programs end a text file with Ctrl-Z.
                None if rest[..length] == *b"\x1a" => Ok(None),
                None => table.decode(&rest[..length]),
            };
            match decoded {
                Ok(Some(fields)) => self.outbox.emit(fields.into()),
                Ok(None) => self.outbox.count("empty_lines", 1),
                Err(why) => {
                    if ended.is_none() {
                        // A quote that never closes costs its own line, not all the rest of the file.
                        length = memchr::memchr2(b'\n', b'\r', &rest[..length]).map_or(length, |end| end + 1);
                    }
                    let kept = rest[..length].iter().rposition(|byte| !b"\r\n\0".contains(byte)).map_or(0, |it| it + 1);
                    let hint = if str::from_utf8(&rest[..kept]).is_err() { ", or set `encoding`" } else { "" };
                    self.fail(at..at + kept, &(why + hint));
                }
            }
            at += length;
        }
        at
    }

    /// Filler at the very end of the text stays, as a writer may have reserved that room.
    fn skip_filler(&self, at: usize) -> usize {
        if self.text.get(at) != Some(&0) {
            return at;
        }
        self.text[at..].iter().position(|byte| *byte != 0).map_or(at, |run| at + run)
    }

    /// A complete line without its end, and where the next begins.
    fn line_at(&self, start: usize) -> Option<(Range<usize>, usize)> {
        let (text, mut from) = (&self.text[..], start);
        let (end, next) = loop {
            match memchr::memchr2(b'\n', 0, &text[from..]).map(|found| from + found) {
                Some(end) if text[end] == b'\n' => break (end, end + 1),
                Some(end) if text[end..].starts_with(FILLER) => match text[end..].iter().position(|byte| *byte != 0) {
                    Some(run) => break (end, end + run),
                    None if end == start => return None,
                    None if self.ending == Ending::Open => return None,
                    None => break (end, end + 1),
                },
                Some(nul) => from = nul + 1,
                None if self.ending == Ending::Closed && text[start..].iter().any(|byte| *byte != 0) => {
                    break (text.len(), text.len());
                }
                None => return None,
            }
        };
        let is_crlf = end > start && text[end - 1] == b'\r';
        Some((start..end - usize::from(is_crlf), next))
    }

    fn emit(&mut self, record: Range<usize>, is_part: bool) {
        match record.len() {
            _ if self.text[record.clone()].trim_ascii_start().is_empty() => self.outbox.count("empty_lines", 1),
            length if is_part || length > self.max_line => self.fail(record, &too_long(self.max_line)),
            _ => self.outbox.emit(self.text.slice(record).into()),
        }
    }

    fn fail(&mut self, record: Range<usize>, why: &str) {
        let reason = format!("{}: {why}", (self.place)(record.start));
        self.outbox.fail(self.text.slice(record).into(), reason, false);
    }
}

pub fn too_long(max_line: usize) -> String {
    format!("the record is over the limit of {}; raise `max_line` to take it", ByteSize(max_line as u64))
}
