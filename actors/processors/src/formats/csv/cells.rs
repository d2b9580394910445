//! Cuts text into rows and cells. csv-core undoes the quoting; padding around a cell is dropped here.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

pub struct Cutter {
    /// Built at the first quote, since that takes longer than reading a short row.
    unquoter: Option<Reader>,
    delimiter: u8,
    /// The cells of the last row, unquoted and joined, and where each ends.
    joined: Vec<u8>,
    ends: Vec<usize>,
}

impl Cutter {
    pub fn new(delimiter: u8) -> Self {
        Self { unquoter: None, delimiter, joined: vec![], ends: vec![] }
    }

    pub fn row_end(&mut self, text: &[u8]) -> Option<usize> {
        let mut end = memchr::memchr3(b'\n', b'\r', b'"', text)? + 1;
        if text[end - 1] == b'"' {
            end = self.scan(text).0?;
        }
        match (text[end - 1], text.get(end)) {
            (b'\r', Some(b'\n')) => Some(end + 1),
            // Its `\n` may be on the way.
            (b'\r', None) => None,
            _ => Some(end),
        }
    }

    pub fn cut(&mut self, row: &[u8]) -> Result<impl Iterator<Item = &str> + Clone + use<'_>, String> {
        if let (_, false) = self.scan(row) {
            return Err(
                "a cell's opening quote has no closing one at its end; write a quote in a cell as `\"\"`".into()
            );
        }
        let joined = &self.joined[..self.ends.last().copied().unwrap_or_default()];
        let text = str::from_utf8(joined).ok().filter(|text| self.ends.iter().all(|end| text.is_char_boundary(*end)));
        let text = text.ok_or("the text is not UTF-8; save the file as \"CSV UTF-8\"")?;
        Ok(self.ends.iter().scan(0, |start, end| Some(&text[std::mem::replace(start, *end)..*end])))
    }

    /// Reads the cells of the first row. Gives its length if it ended, and whether its quotes were in order.
    fn scan(&mut self, text: &[u8]) -> (Option<usize>, bool) {
        self.ends.clear();
        let (mut at, mut well_quoted) = (0, true);
        loop {
            let is_padding = |byte: &&u8| b" \t".contains(byte) && **byte != self.delimiter;
            at += text[at..].iter().take_while(is_padding).count();
            let start = self.ends.last().copied().unwrap_or_default();
            let (result, read, written) = self.read_cell(&text[at..], start);
            let has_ended = matches!(result, ReadFieldResult::Field { .. });
            let raw = &text[at..at + read - usize::from(has_ended && read > 0)];
            let bare = raw.trim_ascii_end();
            if bare.starts_with(b"\"") {
                well_quoted &= bare.ends_with(b"\"") && memchr::memchr_iter(b'"', bare).count().is_multiple_of(2);
            }
            self.ends.push(start + written.saturating_sub(raw.len() - bare.len()));
            at += read;
            if result != (ReadFieldResult::Field { record_end: false }) {
                return (has_ended.then_some(at), well_quoted);
            }
        }
    }

    fn read_cell(&mut self, text: &[u8], start: usize) -> (ReadFieldResult, usize, usize) {
        if !text.starts_with(b"\"") {
            let end = memchr::memchr3(self.delimiter, b'\n', b'\r', text);
            let cell = &text[..end.unwrap_or(text.len())];
            self.joined.truncate(start);
            self.joined.extend_from_slice(cell);
            let ended = end.map(|end| ReadFieldResult::Field { record_end: text[end] != self.delimiter });
            return (ended.unwrap_or(ReadFieldResult::InputEmpty), end.map_or(cell.len(), |end| end + 1), cell.len());
        }
        let unquoter = self.unquoter.get_or_insert_with(|| ReaderBuilder::new().delimiter(self.delimiter).build());
        unquoter.reset();
        let (mut read, mut written) = (0, 0);
        // To csv-core, empty input is the end of the file.
        while read < text.len() {
            if self.joined.len() <= start + written {
                self.joined.resize((start + written) * 2 + 256, 0);
            }
            let (result, more_read, more) = unquoter.read_field(&text[read..], &mut self.joined[start + written..]);
            (read, written) = (read + more_read, written + more);
            if result != ReadFieldResult::OutputFull {
                return (result, read, written);
            }
        }
        (ReadFieldResult::InputEmpty, read, written)
    }
}
