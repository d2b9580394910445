//! Cuts a stream of bytes into frames, in bounded memory and linear time.

use bytes::Bytes;
use weirgate_core::ByteSize;
use weirgate_core::settings::Objections;

/// A dead letter keeps this much of a frame that is too long.
const KEPT_BYTES: usize = 4 << 10;
/// No syslog message is longer, so a larger count says nothing of where the next one starts.
const LONGEST_CREDIBLE: u64 = 16 << 20;
const MAX_COUNT_DIGITS: usize = 19;

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// Ends at LF or CR LF.
    Lines,
    /// Ends at CR too, as the lines of many instruments do.
    SerialLines,
    Delimiter(Bytes),
    Length(usize),
    /// RFC 6587: a count and a space ahead of the message, or else LF or NUL after it.
    Syslog,
    /// Ends only when [`Framer::finish`] is called.
    Whole,
}

impl Rule {
    pub fn check(delimiter: &Option<String>, max_frame: ByteSize, objections: &mut Objections) {
        match delimiter.as_deref() {
            Some("") => objections.error("delimiter", "the delimiter is empty", "leave it out to read lines"),
            Some(text) => warn_of_unread_escape("delimiter", text, objections),
            None => {}
        }
        if !(1..=LONGEST_CREDIBLE).contains(&max_frame.0) {
            objections.error("max_frame", "this is out of range", "write a size up to 16 MiB");
        }
    }
}

pub fn warn_of_unread_escape(key: &str, text: &str, objections: &mut Objections) {
    if ["\\r", "\\n", "\\x", "\\0"].iter().any(|escape| text.contains(escape)) {
        objections.warning(key, "this holds a backslash, not a control character", "use double quotes, as in \"\\r\"");
    }
}

#[derive(Debug, PartialEq)]
pub struct Frame {
    pub bytes: Bytes,
    /// Why this is not the whole of a frame.
    pub fault: Option<String>,
}

impl Frame {
    pub fn whole(bytes: &[u8]) -> Self {
        Self { bytes: Bytes::copy_from_slice(bytes), fault: None }
    }

    pub fn faulty(bytes: &[u8], fault: String) -> Self {
        Self { fault: Some(fault), ..Self::whole(bytes) }
    }

    pub fn too_long(bytes: &[u8], max: usize) -> Self {
        let fault = format!("the frame is longer than the {} of `max_frame`", ByteSize(max as u64));
        Self::faulty(&bytes[..bytes.len().min(KEPT_BYTES)], fault)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Skip {
    Nothing,
    ToEndOfFrame,
    Bytes(usize),
}

pub struct Framer {
    rule: Rule,
    max: usize,
    buffer: Vec<u8>,
    /// Where the next frame starts.
    start: usize,
    /// How much of it is known to hold no end.
    searched: usize,
    skip: Skip,
}

impl Framer {
    pub fn new(rule: Rule, max_frame: ByteSize) -> Self {
        Self { rule, max: max_frame.0 as usize, buffer: Vec::new(), start: 0, searched: 0, skip: Skip::Nothing }
    }

    /// Where to append what arrives, with room for this many bytes.
    pub fn input(&mut self, room: usize) -> &mut Vec<u8> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.reserve(room);
        &mut self.buffer
    }

    /// For a stream that was joined in the middle of a frame.
    pub fn skip_this_frame(&mut self) {
        self.skip = Skip::ToEndOfFrame;
    }

    /// Empty frames are passed over.
    #[allow(clippy::should_implement_trait, reason = "it has more after each input")]
    pub fn next(&mut self) -> Option<Frame> {
        loop {
            if let Skip::Bytes(count) = self.skip {
                let skipped = count.min(self.rest().len());
                self.advance(skipped);
                self.skip = if skipped == count { Skip::Nothing } else { Skip::Bytes(count - skipped) };
            }
            if self.rest().is_empty() {
                return None;
            }
            let frame = match (self.skip, self.declared()) {
                (Skip::Nothing, Some((head, length))) => self.cut_counted(head, length)?,
                _ => self.cut_at_end()?,
            };
            if !frame.bytes.is_empty() || frame.fault.is_some() {
                return Some(frame);
            }
        }
    }

    /// Ends the frame that is under way, as the end of the stream does. Call [`Self::next`] first.
    pub fn finish(&mut self) -> Option<Frame> {
        let frame = match self.declared() {
            _ if self.skip != Skip::Nothing || self.rest().is_empty() => None,
            Some((head, length)) => {
                let fault = format!("the stream ended after {} of {length} bytes", self.rest().len() - head);
                Some(Frame::faulty(&self.rest()[head..], fault))
            }
            None => Some(Frame::whole(self.rest())),
        };
        self.advance(self.rest().len());
        self.skip = Skip::Nothing;
        frame
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    fn advance(&mut self, bytes: usize) {
        (self.start, self.searched) = (self.start + bytes, 0);
    }

    /// The size of the next frame's count, and of the frame, if that is known ahead.
    fn declared(&self) -> Option<(usize, u64)> {
        match self.rule {
            Rule::Length(length) => Some((0, length as u64)),
            Rule::Syslog => {
                let rest = self.rest();
                let digits = rest.iter().take(MAX_COUNT_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
                // A line with no priority may start with a number too.
                let count = rest[digits..].starts_with(b" <").then(|| str::from_utf8(&rest[..digits]).ok())??;
                Some((digits + 1, count.parse().ok()?))
            }
            _ => None,
        }
    }

    fn cut_counted(&mut self, head: usize, length: u64) -> Option<Frame> {
        let body = &self.rest()[head..];
        if length > self.max as u64 {
            let frame = Frame::too_long(&body[..length.min(body.len() as u64) as usize], self.max);
            self.skip =
                if length > LONGEST_CREDIBLE { Skip::ToEndOfFrame } else { Skip::Bytes(head + length as usize) };
            return Some(frame);
        }
        let frame = Frame::whole(body.get(..length as usize)?);
        self.advance(head + length as usize);
        Some(frame)
    }

    /// Gives an empty frame for the end of one that is being skipped.
    fn cut_at_end(&mut self) -> Option<Frame> {
        let (rest, is_skipping) = (self.rest(), self.skip != Skip::Nothing);
        let unsearched = &rest[self.searched..];
        let (end, width) = match &self.rule {
            Rule::Lines => (memchr::memchr(b'\n', unsearched), 1),
            Rule::SerialLines => (memchr::memchr2(b'\n', b'\r', unsearched), 1),
            Rule::Syslog => (memchr::memchr2(b'\n', 0, unsearched), 1),
            Rule::Delimiter(delimiter) => (memchr::memmem::find(unsearched, delimiter), delimiter.len()),
            Rule::Length(_) | Rule::Whole => (None, 1),
        };
        let Some(end) = end.map(|end| self.searched + end) else {
            // The last bytes may be the start of a delimiter, or the CR of a CR LF.
            let searched = rest.len().saturating_sub(width - 1);
            let is_too_long = searched > self.max + usize::from(self.rule == Rule::Lines && rest.ends_with(b"\r"));
            let frame = (is_too_long && !is_skipping).then(|| Frame::too_long(rest, self.max));
            self.searched = searched;
            if is_too_long || is_skipping {
                self.advance(searched);
                self.skip = if self.skip == Skip::Nothing { Skip::ToEndOfFrame } else { self.skip };
            }
            return frame;
        };
        let bytes = match &rest[..end] {
            _ if is_skipping => &[],
            [line @ .., b'\r'] if self.rule == Rule::Lines => line,
            bytes => bytes,
        };
        let frame = if bytes.len() > self.max { Frame::too_long(bytes, self.max) } else { Frame::whole(bytes) };
        self.advance(end + width);
        self.skip = Skip::Nothing;
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frames of `stream`, which must be the same however it arrives. A faulty one shows as `!`.
    fn frames(rule: Rule, stream: &str) -> Vec<String> {
        let cut = |chunk_bytes: usize| {
            let (mut framer, mut frames) = (Framer::new(rule.clone(), ByteSize(10)), Vec::new());
            for chunk in stream.as_bytes().chunks(chunk_bytes) {
                framer.input(0).extend(chunk);
                frames.extend(std::iter::from_fn(|| framer.next()));
                assert!(framer.rest().len() <= 24, "memory is bounded");
            }
            frames.extend(framer.finish());
            let show =
                |frame: Frame| frame.fault.map_or(String::from_utf8(frame.bytes.into()).unwrap(), |_| "!".into());
            frames.into_iter().map(show).collect::<Vec<_>>()
        };
        (1..stream.len()).for_each(|chunk_bytes| assert_eq!(cut(chunk_bytes), cut(stream.len()), "{chunk_bytes}"));
        cut(1)
    }

    #[test]
    fn lines_end_as_their_senders_end_them() {
        assert_eq!(frames(Rule::Lines, "a\r\n\nb\rc\n0123456789\r\nlast"), ["a", "b\rc", "0123456789", "last"]);
        assert_eq!(frames(Rule::SerialLines, "a\r\nb\rc\n"), ["a", "b", "c"]);
        assert_eq!(frames(Rule::Delimiter("<>".into()), "a<b<>0123456789<><>c"), ["a<b", "0123456789", "c"]);
    }

    #[test]
    fn a_frame_that_is_too_long_costs_only_itself() {
        let long = "x".repeat(50);
        assert_eq!(frames(Rule::Lines, &format!("a\n{long}\nb\n{long}")), ["a", "!", "b", "!"]);
        assert_eq!(frames(Rule::Delimiter("<>".into()), &format!("{long}<>b<>")), ["!", "b"]);
        assert_eq!(frames(Rule::Whole, &long), ["!"]);
    }

    #[test]
    fn a_fixed_length_that_is_cut_short_is_faulty() {
        assert_eq!(frames(Rule::Length(3), "ab\ncdefg"), ["ab\n", "cde", "!"]);
    }

    #[test]
    fn syslog_takes_both_framings_and_caps_the_declared_length() {
        assert_eq!(
            frames(Rule::Syslog, "9 <13>a\nb c9 <13>hello<13>x\n12 monkeys\0"),
            ["<13>a\nb c", "<13>hello", "<13>x", "12 monkeys"]
        );
        assert_eq!(frames(Rule::Syslog, "14 <13>a\nb\nc\nd\nef5 <13>z"), ["!", "<13>z"]);
        assert_eq!(frames(Rule::Syslog, "999999999 <13>a\n<13>b\n9 <13>c"), ["!", "<13>b", "!"]);
    }
}
