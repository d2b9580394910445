//! Requests, and what counts as the answer to one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The longest frame, which is that of TCP.
pub const MAX_FRAME: usize = 260;
pub const MAX_WRITTEN_REGISTERS: u16 = 123;
const EXCEPTION: u8 = 0x80;

pub type Frame = heapless::Vec<u8, MAX_FRAME>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Table {
    /// Bits that can be written (0xxxx, function 1).
    Coil = 1,
    /// Bits that can only be read (1xxxx, function 2).
    Discrete = 2,
    /// Registers that can be written (4xxxx, function 3).
    #[default]
    Holding = 3,
    /// Registers that can only be read (3xxxx, function 4).
    Input = 4,
}

impl Table {
    pub fn has_bits(self) -> bool {
        matches!(self, Self::Coil | Self::Discrete)
    }

    /// The most that one request can read.
    pub fn limit(self) -> u16 {
        if self.has_bits() { 2000 } else { 125 }
    }
}

pub struct Request(pub Frame);

impl Request {
    fn new(function: u8, address: u16, number: u16) -> Self {
        Self([function].into_iter().chain(address.to_be_bytes()).chain(number.to_be_bytes()).collect())
    }

    pub fn read(table: Table, address: u16, count: u16) -> Self {
        Self::new(table as u8, address, count)
    }

    /// A coil is one word. `as_multiple` uses function 15 or 16 even for a single value.
    pub fn write(table: Table, address: u16, words: &[u16], as_multiple: bool) -> Self {
        match (table.has_bits(), words, as_multiple) {
            (true, [word], false) => Self::new(5, address, if *word == 0 { 0 } else { 0xFF00 }),
            (false, [word], false) => Self::new(6, address, *word),
            (true, ..) => Self::new(15, address, 1).with([1, u8::from(words[0] != 0)]),
            (false, ..) => Self::new(16, address, words.len() as u16)
                .with([words.len() as u8 * 2])
                .with(words.iter().flat_map(|word| word.to_be_bytes())),
        }
    }

    fn with(mut self, more: impl IntoIterator<Item = u8>) -> Self {
        self.0.extend(more);
        self
    }

    pub fn is_read(&self) -> bool {
        self.0[0] <= Table::Input as u8
    }

    fn count(&self) -> usize {
        u16::from_be_bytes([self.0[3], self.0[4]]).into()
    }

    fn reads_bits(&self) -> bool {
        self.0[0] <= Table::Discrete as u8
    }

    /// That of an answer which is no exception.
    pub fn answer_length(&self) -> usize {
        match self.is_read() {
            true => 2 + if self.reads_bits() { self.count().div_ceil(8) } else { self.count() * 2 },
            false => 5,
        }
    }

    /// The start of `bytes`, if it has the function and the length that an answer to this request has.
    pub fn answer_in<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        if *bytes.first()? == self.0[0] | EXCEPTION {
            return bytes.get(..2);
        }
        let answer = bytes.get(..self.answer_length())?;
        let fits =
            if self.is_read() { answer[..2] == [self.0[0], answer.len() as u8 - 2] } else { *answer == self.0[..5] };
        fits.then_some(answer)
    }

    /// The registers, or a word for each bit, or the exception's code.
    pub fn decode(&self, answer: &[u8]) -> Result<Vec<u16>, u8> {
        let data = &answer[2..];
        match answer[0] {
            function if function & EXCEPTION != 0 => Err(answer[1]),
            _ if !self.is_read() => Ok(Vec::new()),
            _ if self.reads_bits() => {
                Ok((0..self.count()).map(|bit| u16::from(data[bit / 8] >> (bit % 8) & 1)).collect())
            }
            _ => Ok(data.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect()),
        }
    }
}
