//! Draws lines, CSV rows or JSON items from a record's content, holding no more than one of them in memory.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::{Error, Result, bail, ensure};
use bytes::{Buf, Bytes};
use weirgate_core::record::PARTIAL;
use weirgate_core::{ByteSize, Content, Importer, Map, Piece, json};

use super::charset::{self, Charset};
use super::csv::{self, Layout, Table};

const READ_BYTES: usize = 64 << 10;

/// The content being cut, and what its pieces need.
pub struct Input {
    /// Read and not yet taken.
    ahead: Bytes,
    rest: Option<Box<dyn Read + Send>>,
    /// Goes before a failed row that has been decoded, so that a retry does not decode it again.
    mark: &'static str,
    max_part: usize,
    importer: Importer,
    attributes: Map,
}

enum Cut {
    Part(Bytes),
    TooLong,
    End,
}

impl Input {
    pub fn open(
        content: &Content,
        attributes: &Map,
        max_part: ByteSize,
        importer: &Importer,
        charset: Option<Charset>,
    ) -> io::Result<Self> {
        let (ahead, rest): (_, Option<Box<dyn Read + Send>>) = match content {
            Content::File(claim) => (Bytes::new(), Some(Box::new(charset::decoding(claim.open()?, charset)))),
            in_memory => (charset::decode(in_memory.to_bytes(u64::MAX)?, charset), None),
        };
        let max_part = usize::try_from(max_part.0).unwrap_or(usize::MAX);
        let mark = if charset.is_some() { "\u{feff}" } else { "" };
        Ok(Self { ahead, rest, mark, max_part, importer: importer.clone(), attributes: attributes.clone() })
    }

    /// Doubles what is ahead, so that searching it again stays linear. False at the end.
    fn read_more(&mut self) -> io::Result<bool> {
        let Some(rest) = &mut self.rest else { return Ok(false) };
        let wanted = self.ahead.len().max(READ_BYTES);
        let mut joined = Vec::with_capacity(self.ahead.len() + wanted);
        joined.extend_from_slice(&self.ahead);
        if rest.take(wanted as u64).read_to_end(&mut joined)? < wanted {
            self.rest = None;
        }
        self.ahead = joined.into();
        Ok(true)
    }

    /// Takes the text up to the length that `find` gives, or the last of it.
    fn cut(&mut self, mut find: impl FnMut(&[u8]) -> Option<usize>) -> io::Result<Cut> {
        loop {
            let found = find(&self.ahead);
            let length = found.unwrap_or(self.ahead.len());
            if length > self.max_part {
                return Ok(Cut::TooLong);
            }
            if found.is_some() || !self.read_more()? {
                return Ok(if length == 0 { Cut::End } else { Cut::Part(self.ahead.split_to(length)) });
            }
        }
    }

    /// Takes the text up to `separator` as a failed piece. It is streamed to a file, so that none of it is lost.
    fn set_aside(&mut self, separator: &[u8], reason: String) -> io::Result<Piece> {
        let (importer, start) = (self.importer.clone(), self.ahead.slice(..self.ahead.len().min(READ_BYTES)));
        let mut part = Until { input: self, separator, length: 0, has_ended: false };
        if let Ok(content) = importer.import(&mut part, start.len() as u64) {
            return Ok(Piece { failure: Some(reason), ..Piece::new(content) });
        }
        io::copy(&mut part, &mut io::sink())?;
        let start = start.slice(..start.len().min(part.length));
        let mut attributes = self.attributes.clone();
        attributes.insert(PARTIAL, true);
        let failure = Some(format!("{reason}; there was room for only its start"));
        Ok(Piece { content: start.into(), attributes: Some(attributes), failure })
    }

    fn too_long(&self, what: &str, number: u64) -> String {
        format!("{what} {number} is over the `max_part` of {}", ByteSize(self.max_part as u64))
    }

    /// The parts between separators, or with `None` the lines. Empty ones are skipped, and blank lines.
    pub fn separated(mut self, separator: Option<Bytes>) -> impl Iterator<Item = Result<Piece>> + Send {
        let (what, is_lines) = if separator.is_some() { ("part", false) } else { ("line", true) };
        let separator = separator.unwrap_or(Bytes::from_static(b"\n"));
        let (finder, mut number) = (memchr::memmem::Finder::new(&separator).into_owned(), 0);
        draw(move || {
            loop {
                number += 1;
                let mut part = match self.cut(|text| Some(finder.find(text)? + separator.len()))? {
                    Cut::Part(part) => part,
                    Cut::TooLong => return Ok(Some(self.set_aside(&separator, self.too_long(what, number))?)),
                    Cut::End => return Ok(None),
                };
                let bare = part.strip_suffix(&*separator).unwrap_or(&part);
                part.truncate(bare.strip_suffix(b"\r").filter(|_| is_lines).unwrap_or(bare).len());
                if !(if is_lines { part.trim_ascii_start() } else { &part }).is_empty() {
                    return Ok(Some(Piece::new(part)));
                }
            }
        })
    }

    /// A bad row fails with the header above it, so that it can be retried.
    pub fn rows(mut self, options: Arc<csv::Options>) -> impl Iterator<Item = Result<Piece>> + Send {
        let (mut learnt, mut next_line) = (None, 1);
        draw(move || {
            if learnt.is_none() {
                self.read_more()?;
                learnt = self.learn(&options)?;
                next_line += learnt.as_ref().map_or(0, |(_, header)| csv::count_lines(header));
            }
            let Some((table, header)) = &mut learnt else { return Ok(None) };
            loop {
                let line = next_line;
                let row = match self.cut(|text| table.row_end(text))? {
                    Cut::Part(row) => row,
                    Cut::TooLong => {
                        next_line += 1;
                        let reason = self.too_long("the row on line", line) + ", or a quote in it is never closed";
                        return Ok(Some(self.set_aside(b"\n", reason)?));
                    }
                    Cut::End => return Ok(None),
                };
                next_line += csv::count_lines(&row);
                match table.decode(&row) {
                    Ok(None) => {}
                    Ok(Some(fields)) => return Ok(Some(Piece::new(fields))),
                    Err(error) => {
                        let hint = if str::from_utf8(&row).is_err() { ", or set `encoding`" } else { "" };
                        let failure = Some(format!("line {line}: {error}{hint}"));
                        return Ok(Some(Piece {
                            failure,
                            ..Piece::new([self.mark.as_bytes(), header, &row].concat())
                        }));
                    }
                }
            }
        })
    }

    /// Takes the text above the data.
    fn learn(&mut self, options: &csv::Options) -> Result<Option<(Table, Bytes)>> {
        loop {
            let head = &self.ahead[..self.ahead.len().min(csv::HEAD_BYTES)];
            let is_whole = self.rest.is_none() && head.len() == self.ahead.len();
            if let Some((layout, start)) = Layout::learn(head, is_whole, options).map_err(Error::msg)? {
                return Ok(Some((Table::new(&layout, options), self.ahead.split_to(start))));
            }
            if !self.read_more()? {
                return Ok(None);
            }
        }
    }

    /// The items of a JSON list.
    pub fn items(mut self) -> impl Iterator<Item = Result<Piece>> + Send {
        let (mut number, mut is_closed) = (0, false);
        draw(move || {
            if number == 0 {
                ensure!(self.next_mark()? == Some(b'['), "the content is not a JSON list; `parse` it and set `field`");
                self.ahead.advance(1);
                is_closed = self.next_mark()? == Some(b']');
                self.ahead.advance(is_closed.into());
            }
            if is_closed {
                ensure!(self.next_mark()?.is_none(), "there is more text after the JSON list");
                return Ok(None);
            }
            number += 1;
            let mut item = match self.cut(item_end)? {
                Cut::Part(item) if item_end(&item).is_some() => item,
                Cut::TooLong => bail!(self.too_long("item", number)),
                _ => bail!("the JSON list is cut short in item {number}"),
            };
            is_closed = item.split_off(item.len() - 1) == "]";
            Ok(Some(match json::parse(&item) {
                Ok(value) => Piece::new(value),
                Err(error) => Piece { failure: Some(format!("item {number}: {error}")), ..Piece::new(item) },
            }))
        })
    }

    /// Skips white space, and shows the next byte.
    fn next_mark(&mut self) -> io::Result<Option<u8>> {
        loop {
            self.ahead.advance(self.ahead.len() - self.ahead.trim_ascii_start().len());
            if !self.ahead.is_empty() || !self.read_more()? {
                return Ok(self.ahead.first().copied());
            }
        }
    }
}

fn draw(mut next: impl FnMut() -> Result<Option<Piece>> + Send) -> impl Iterator<Item = Result<Piece>> + Send {
    std::iter::from_fn(move || next().transpose())
}

/// The length of a JSON list's next item, with the `,` or `]` that follows it.
fn item_end(text: &[u8]) -> Option<usize> {
    let (mut depth, mut in_string, mut is_escaped) = (0_usize, false, false);
    for (at, byte) in text.iter().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' | b']' if depth == 0 => return Some(at + 1),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    None
}

/// Reads an input up to a separator, which it takes too.
struct Until<'a> {
    input: &'a mut Input,
    separator: &'a [u8],
    length: usize,
    has_ended: bool,
}

impl Read for Until<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.has_ended {
            return Ok(0);
        }
        let sight = out.len() + self.separator.len();
        while self.input.ahead.len() < sight && self.input.read_more()? {}
        let ahead = &mut self.input.ahead;
        let found = memchr::memmem::find(&ahead[..sight.min(ahead.len())], self.separator);
        let length = found.unwrap_or(out.len().min(ahead.len()));
        ahead.copy_to_slice(&mut out[..length]);
        ahead.advance(found.map_or(0, |_| self.separator.len()));
        (self.length, self.has_ended) = (self.length.saturating_add(length), found.is_some());
        Ok(length)
    }
}
