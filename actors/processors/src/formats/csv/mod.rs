//! CSV as people and spreadsheets save it. A file reads like a clean one, or the error names the cause and the fix.
//!
//! [`Layout::learn`] looks at the start of the text. A [`Table`] then finds where each row ends and decodes it.
//! The text is UTF-8, and may start with a byte-order mark.

mod cells;
mod layout;
#[cfg(test)]
mod tests;
mod trimmings;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::settings::parse_text;
use weirgate_core::{Map, Text, Value};

use self::cells::Cutter;
use self::layout::BYTE_ORDER_MARK;
pub use self::layout::{HEAD_BYTES, Layout};
use super::scalar::{self, Decimal, Notation};

/// Declares a settings struct with the keys of [`Options`] added, and a method `csv` that gathers them.
/// It stands in for `#[serde(flatten)]`, which would lose the place of a mistake.
macro_rules! with_csv_settings {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        $visibility struct $name {
            $($fields)*
            /// CSV: the character between cells, or `tab`. By default `,`, `;`, tab or `|`, whichever the text uses.
            delimiter: Option<$crate::formats::csv::Delimiter>,
            /// CSV: names for the columns of text that has no header.
            #[serde(default)]
            columns: Vec<String>,
            /// CSV: the line that holds the header, from 1. By default it is found below any title. With `columns`,
            /// that line is skipped.
            header_line: Option<std::num::NonZeroU32>,
            /// The decimal mark, for numbers that can be read in two ways, such as `1.234` and `1,234`.
            decimal: Option<$crate::formats::scalar::Decimal>,
            /// Fields that stay text even where they look like numbers.
            #[serde(default)]
            text_fields: Vec<String>,
            /// CSV: what becomes of a row of totals or a note below the header. By default it fails, and `lookup` keeps it.
            totals: Option<$crate::formats::csv::Totals>,
        }

        impl $name {
            pub fn csv(&self) -> $crate::formats::csv::Options {
                $crate::formats::csv::Options {
                    delimiter: self.delimiter.map(|delimiter| delimiter.0),
                    columns: self.columns.clone(),
                    header_line: self.header_line.map(|line| line.get().into()),
                    decimal: self.decimal,
                    text_fields: self.text_fields.clone(),
                    totals: self.totals,
                }
            }
        }
    };
}
pub(crate) use with_csv_settings;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub delimiter: Option<u8>,
    pub columns: Vec<String>,
    pub header_line: Option<u64>,
    pub decimal: Option<Decimal>,
    pub text_fields: Vec<String>,
    pub totals: Option<Totals>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Totals {
    /// It goes to `failure`, since it would be counted twice as a record and missed if it is one.
    Fail,
    /// It is left out.
    Skip,
    /// It is a record like any other.
    Keep,
}

#[derive(Clone, Copy, Debug, JsonSchema)]
#[schemars(inline)]
pub struct Delimiter(#[schemars(with = "String")] pub u8);

impl std::str::FromStr for Delimiter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.as_bytes() {
            b"tab" | b"\\t" => Ok(Self(b'\t')),
            [byte] if !b"\"\r\n".contains(byte) => Ok(Self(*byte)),
            _ => Err("this cannot separate cells\nwrite one ASCII character, such as \";\", or `tab`"),
        }
    }
}

impl<'de> Deserialize<'de> for Delimiter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

struct Column {
    name: Text,
    /// As the header has it, which may be empty or repeated.
    heading: Text,
    stays_text: bool,
}

/// Reads the rows below a header. Making one takes some microseconds, so keep it for all the rows.
pub struct Table {
    cutter: Cutter,
    columns: Vec<Column>,
    notation: Notation,
    totals: Totals,
    /// The last row was the header over again, so its units may come next.
    follows_header: bool,
}

impl Table {
    pub fn new(layout: &Layout, options: &Options) -> Self {
        let column = |(name, heading): (Text, &Text)| Column {
            stays_text: options.text_fields.iter().any(|field| *field == name),
            heading: heading.clone(),
            name,
        };
        // Spreadsheets use another delimiter exactly where the comma is the decimal mark.
        let unstated = if layout.delimiter == b',' { Notation::PointLikely } else { Notation::Unknown };
        Self {
            cutter: Cutter::new(layout.delimiter),
            columns: layout.names().into_iter().zip(&layout.headings).map(column).collect(),
            notation: Notation::stated_or(options.decimal, unstated),
            // Rows without a header come from a device, which adds nothing up.
            totals: options.totals.unwrap_or(if options.columns.is_empty() { Totals::Fail } else { Totals::Keep }),
            follows_header: false,
        }
    }

    /// The length of the first row with its line end, or `None` if it has not ended. A quoted cell may span lines.
    pub fn row_end(&mut self, text: &[u8]) -> Option<usize> {
        self.cutter.row_end(text)
    }

    /// One row, with or without its line end, as a map. `None` for an empty row or the header over again.
    /// Empty and absent cells are null. The error is a reason that lacks only the line.
    pub fn decode(&mut self, row: &[u8]) -> Result<Option<Value>, String> {
        // Files that were joined bring their marks along.
        let cells = self.cutter.cut(row.strip_prefix(BYTE_ORDER_MARK).unwrap_or(row))?;
        let mut filled = cells.clone().filter(|cell| !cell.is_empty());
        let Some(label) = filled.next() else { return Ok(None) };
        let is_table = self.columns.len() > 1;
        let is_header = is_table && cells.clone().eq(self.columns.iter().map(|column| column.heading.as_str()));
        let follows_header = std::mem::replace(&mut self.follows_header, is_header);
        if is_header || (follows_header && trimmings::are_units(cells.clone())) {
            return Ok(None);
        }
        if is_table && self.totals != Totals::Keep {
            let is_sum = |cell: &str| cell.contains(|it: char| it.is_ascii_digit()) || trimmings::is_no_value(cell);
            let is_total = trimmings::is_total(label) && filled.all(is_sum);
            if is_total || trimmings::is_note(label, cells.clone().nth(1).is_none()) {
                let what = if is_total { "a row of totals" } else { "a note" };
                let reason = format!("`{label:.40}` looks like {what}; set `totals` to `skip` or `keep`");
                return if self.totals == Totals::Skip { Ok(None) } else { Err(reason) };
            }
        }
        let (mut cells, mut fields) = (cells.fuse(), Vec::with_capacity(self.columns.len()));
        for column in &self.columns {
            let value = match cells.next().unwrap_or_default() {
                "" if column.heading.is_empty() => continue,
                "" => Value::Null,
                cell if column.stays_text => cell.into(),
                cell => scalar::infer(cell, self.notation).map_err(|error| format!("in `{}`, {error}", column.name))?,
            };
            fields.push((column.name.clone(), value));
        }
        match cells.find(|cell| !cell.is_empty()) {
            None => Ok(Some(Map::from_distinct(fields).into())),
            Some(extra) => Err(format!(
                "`{extra:.40}` is beyond the last of the {} columns; quote a cell that holds the delimiter, \
                 or set `delimiter` or `header_line`",
                self.columns.len()
            )),
        }
    }
}

/// How many line ends the text has, of any of the three kinds.
pub fn count_lines(text: &[u8]) -> u64 {
    let ends = memchr::memchr2_iter(b'\n', b'\r', text);
    ends.filter(|at| !text[*at..].starts_with(b"\r\n")).count() as u64
}
