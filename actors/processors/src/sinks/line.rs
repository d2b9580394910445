//! Records as lines, gathered into large writes.

use std::io::{self, BufRead, Write};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Content;

const WRITE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LineBreaks {
    /// Write the record byte for byte.
    #[default]
    Keep,
    /// Write each line feed as `\n` and each carriage return as `\r`.
    Escape,
}

/// One record, ready to be written. A stored file stays on disk and is streamed.
#[derive(Default)]
pub struct Line {
    breaks: LineBreaks,
    bytes: Vec<u8>,
    stored: Option<(Box<dyn BufRead + Send>, u64)>,
}

impl Line {
    pub fn new(breaks: LineBreaks) -> Self {
        Self { breaks, ..Self::default() }
    }

    pub fn load(&mut self, content: &Content) -> io::Result<()> {
        self.bytes.clear();
        self.stored = None;
        match content {
            Content::File(_) => self.stored = Some((content.reader()?, content.size())),
            in_memory => in_memory.write_to(&mut self.bytes)?,
        }
        Ok(())
    }

    /// With its line feed, and before any escaping.
    pub fn size(&self) -> u64 {
        self.stored.as_ref().map_or(self.bytes.len() as u64, |(_, size)| *size) + 1
    }

    /// Gives the number of bytes written. A record that ends in a line feed gets no second one.
    pub fn write_to(&mut self, out: &mut impl Write) -> io::Result<u64> {
        let mut from_memory = self.bytes.as_slice();
        let reader: &mut dyn BufRead = match &mut self.stored {
            Some((reader, _)) => reader,
            None => &mut from_memory,
        };
        let (mut written, mut is_ended) = (0, false);
        loop {
            let part = reader.fill_buf()?;
            let (length, Some(&last)) = (part.len(), part.last()) else { break };
            written += match self.breaks {
                LineBreaks::Keep => out.write_all(part).map(|()| length)?,
                LineBreaks::Escape => write_escaped(part, out)?,
            } as u64;
            is_ended = last == b'\n' && self.breaks == LineBreaks::Keep;
            reader.consume(length);
        }
        if !is_ended {
            out.write_all(b"\n")?;
        }
        Ok(written + u64::from(!is_ended))
    }
}

pub fn buffered<W: Write>(out: W) -> io::BufWriter<W> {
    io::BufWriter::with_capacity(WRITE_BYTES, out)
}

fn write_escaped(bytes: &[u8], out: &mut impl Write) -> io::Result<usize> {
    let (mut from, mut breaks) = (0, 0);
    for at in memchr::memchr2_iter(b'\n', b'\r', bytes) {
        out.write_all(&bytes[from..at])?;
        out.write_all(if bytes[at] == b'\n' { b"\\n" } else { b"\\r" })?;
        (from, breaks) = (at + 1, breaks + 1);
    }
    out.write_all(&bytes[from..]).map(|()| bytes.len() + breaks)
}
