//! Finds the delimiter and the header in the first rows.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use weirgate_core::Text;

use super::cells::Cutter;
use super::trimmings::{goes_with_units, is_no_value, is_unit};
use super::{Options, count_lines};
use crate::formats::scalar::{self, Notation};

/// [`Layout::learn`] never asks for more text than this.
pub const HEAD_BYTES: usize = 256 << 10;
const SAMPLE_ROWS: usize = 64;
/// Some loggers write a row of units, and then one that says how each value was sampled.
const MOST_UNIT_ROWS: usize = 2;
/// The first wins a tie: a comma turns up inside cells far more often than the others.
const DELIMITERS: [u8; 4] = *b"\t;|,";
pub(super) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Stored with a file's offset, so its fields must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub(super) delimiter: u8,
    pub(super) headings: Vec<Text>,
}

impl Layout {
    /// Gives the layout and the offset in `head` at which the data starts, or `None` if there is no data yet.
    /// `is_whole` says that nothing follows `head`.
    pub fn learn(head: &[u8], is_whole: bool, options: &Options) -> Result<Option<(Self, usize)>, String> {
        let (start, announced) = skip_preface(head);
        let sample = |delimiter| (delimiter, sample(head, start, is_whole, delimiter, options));
        let (delimiter, rows) = match options.delimiter.or(announced) {
            Some(delimiter) => sample(delimiter),
            None => {
                let used = DELIMITERS.into_iter().rev().filter(|delimiter| head.contains(delimiter));
                let scored = used.map(sample).map(|sample| (score(&sample.1, options), sample));
                let best = scored.filter(|(score, _)| score.1 > 0).max_by_key(|(score, _)| *score);
                best.map_or_else(|| sample(b','), |(_, sample)| sample)
            }
        };
        let is_final = is_whole || head.len() >= HEAD_BYTES || rows.len() == SAMPLE_ROWS;
        let given: Vec<Text> = options.columns.iter().map(Text::from).collect();
        let header = match options.header_line {
            None if !given.is_empty() => {
                let has_begun = !rows.is_empty() || head.len() >= HEAD_BYTES;
                return Ok(has_begun.then_some((Self { delimiter, headings: given }, start)));
            }
            Some(line) if rows.first().is_some_and(|row| row.line != line) => {
                return Err(format!("line {line} is empty, so it is not the header; correct `header_line`"));
            }
            Some(_) => rows.first(),
            None => find_header(&rows, is_final)?.map_or(Ok(None), |top| below_notes(top, &rows, is_final))?,
        };
        let Some(header) = header else {
            let is_endless = !is_whole && head.len() >= HEAD_BYTES;
            return if is_endless {
                Err(format!("there is no header in the first {HEAD_BYTES} bytes"))
            } else {
                Ok(None)
            };
        };
        let below = rows_below(header, &rows);
        if !is_final && below.len() <= MOST_UNIT_ROWS && below.iter().all(Row::may_be_units) {
            return Ok(None);
        }
        if options.header_line.is_none() && header.is_data_like(below.first()) {
            let line = header.line;
            return Err(format!(
                "line {line} looks like data; if it is the header set `header_line`, and otherwise set `columns`"
            ));
        }
        let data = below.iter().find(|row| row.has_figures()).or(below.get(1));
        let units = below.iter().take(MOST_UNIT_ROWS).take_while(|row| data.is_some_and(|data| row.is_units_of(data)));
        let start = units.last().unwrap_or(header).end;
        let headings = if given.is_empty() { header.cells.clone() } else { Ok(given) };
        let headings = headings.map_err(|error| format!("line {}: {error}", header.line))?;
        Ok(Some((Self { delimiter, headings }, start)))
    }

    /// A name for each column. An empty heading becomes `column_3`, and a repeated one `name_2`.
    pub(super) fn names(&self) -> Vec<Text> {
        let written: HashSet<&Text> = self.headings.iter().collect();
        let mut taken = HashSet::new();
        let name = |(heading, place): (&Text, usize)| {
            let plain = if heading.is_empty() { format!("column_{place}").into() } else { heading.clone() };
            let mut name = plain.clone();
            let mut copy = 1;
            while taken.contains(&name) || (name != *heading && written.contains(&name)) {
                // Counting on from the column's place bounds the work on a header of a thousand equal names.
                copy = if copy < 9 { copy + 1 } else { place.max(copy + 1) };
                name = format!("{plain}_{copy}").into();
            }
            taken.insert(name.clone());
            name
        };
        self.headings.iter().zip(1..).map(name).collect()
    }
}

/// Steps over a byte-order mark and Excel's `sep=;` line, and gives the delimiter which that names.
fn skip_preface(head: &[u8]) -> (usize, Option<u8>) {
    let start = if head.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let line = head[start..].split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    match line.strip_prefix(b"\"").unwrap_or(line).split_at_checked(4) {
        Some((key, [delimiter, rest @ ..]))
            if key.eq_ignore_ascii_case(b"sep=") && rest.iter().all(|it| it == delimiter || b"\"\r\n".contains(it)) =>
        {
            (start + line.len(), Some(*delimiter))
        }
        _ => (start, None),
    }
}

/// A row that is not empty.
struct Row {
    line: u64,
    end: usize,
    follows_gap: bool,
    cells: Result<Vec<Text>, String>,
}

impl Row {
    fn cells(&self) -> &[Text] {
        self.cells.as_deref().unwrap_or_default()
    }

    fn filled(&self) -> impl Iterator<Item = &Text> {
        self.cells().iter().filter(|cell| !cell.is_empty())
    }

    /// Without the empty cells that a spreadsheet pads it with.
    fn width(&self) -> usize {
        self.cells().iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn has_figures(&self) -> bool {
        self.filled().any(|cell| is_figure(cell))
    }

    /// Its cells that are filled, in the columns where `data` has a number.
    fn above_numbers<'a>(&'a self, data: &'a Self) -> impl Iterator<Item = (usize, &'a Text)> + Clone {
        self.cells()
            .iter()
            .enumerate()
            .filter(move |(at, cell)| !cell.is_empty() && data.cells().get(*at).is_some_and(is_number))
    }

    fn lacks_first_cell(&self) -> bool {
        self.cells().first().is_some_and(Text::is_empty)
    }

    fn may_be_units(&self) -> bool {
        !self.has_figures() && (self.lacks_first_cell() || self.filled().any(|cell| is_unit(cell)))
    }

    /// Most of its cells must be known as units, since names such as `t` and `h` are units too. Any words will do
    /// that stand only above numbers, in a row without the time or name that the data starts with.
    fn is_units_of(&self, data: &Self) -> bool {
        let strangers = self.filled().filter(|cell| !is_unit(cell) && !goes_with_units(cell)).count();
        let units = self.above_numbers(data).filter(|(_, cell)| is_unit(cell)).count();
        let words = self.above_numbers(data).filter(|(_, cell)| !is_no_value(cell)).count();
        let only_explains = self.lacks_first_cell() && !data.lacks_first_cell() && words == self.filled().count();
        let is_rule = self.cells.is_ok() && self.filled().all(|cell| cell.trim_start_matches(['-', '=']).is_empty());
        !self.has_figures() && (units > 2 * strangers || only_explains || is_rule)
    }

    /// A heading that is a figure is a year, or else some column changes its kind below the header.
    fn is_data_like(&self, below: Option<&Self>) -> bool {
        let is_year = |cell: &Text| cell.parse::<u16>().is_ok_and(|year| (1950..2100).contains(&year));
        let kind = |cell: &Text| (is_figure(cell), is_number(cell));
        let mut columns = self.cells().iter().zip(below.map_or(&[][..], Self::cells));
        self.filled().any(|cell| is_figure(cell) && !is_year(cell))
            && columns.all(|(own, other)| is_no_value(own) || is_no_value(other) || kind(own) == kind(other))
    }

    fn is_all_figures(&self) -> bool {
        self.has_figures() && self.filled().all(|cell| is_figure(cell))
    }
}

fn is_number(cell: &Text) -> bool {
    !matches!(scalar::number(cell, Notation::Unknown), Ok(None))
}

/// A number, date or time: something that is seldom a column's name.
pub(super) fn is_figure(cell: &str) -> bool {
    cell.contains(|it: char| it.is_ascii_digit())
        && cell.chars().all(|it| it.is_ascii_digit() || "+-.,:/ TZ()".contains(it))
        && !cell.starts_with(['T', 'Z'])
}

fn sample(head: &[u8], start: usize, is_whole: bool, delimiter: u8, options: &Options) -> Vec<Row> {
    let (mut cutter, mut rows, mut follows_gap) = (Cutter::new(delimiter), Vec::new(), false);
    let (mut end, mut line) = (start, 1 + count_lines(&head[..start]));
    while rows.len() < SAMPLE_ROWS && end < head.len() {
        let Some(length) = cutter.row_end(&head[end..]).or(is_whole.then_some(head.len() - end)) else { break };
        let text = &head[end..end + length];
        end += length;
        let row = Row { line, end, follows_gap, cells: cutter.cut(text).map(|cells| cells.map(Text::new).collect()) };
        follows_gap = row.cells.is_ok() && row.width() == 0;
        if !follows_gap && line >= options.header_line.unwrap_or_default() {
            rows.push(row);
        }
        line += count_lines(text);
    }
    rows
}

/// Whether a delimiter gives the stated columns, and how many rows on end it divides. Zero rules it out.
fn score(rows: &[Row], options: &Options) -> (bool, usize) {
    let is_divided = |row: &Row| row.cells().len() > 1;
    let run = rows.split(|row| !is_divided(row)).map(<[Row]>::len).max().unwrap_or_default();
    let is_stray = run == 1 && !is_divided(&rows[0]) && (options.header_line.is_some() || rows.len() > 3);
    (rows.first().is_some_and(|row| row.cells().len() == options.columns.len()), if is_stray { 0 } else { run })
}

/// The header is the first row unless what stands above another is clearly a title.
fn find_header(rows: &[Row], is_final: bool) -> Result<Option<&Row>, String> {
    let is_lone = |row: &Row| row.width() == 1 || (row.filled().count() == 1 && row.cells().len() > 2);
    // In a file of one column, a stray delimiter does not turn all the rows above it into a title.
    let starts_table = |at: &usize| {
        let is_data = rows[*at].has_figures() && rows[..*at].iter().skip(1).any(Row::is_all_figures);
        !is_data && rows.get(at + 1).map_or(*at < 2, |below| below.cells().len() > 1)
    };
    let first = rows.iter().position(|row| !is_lone(row)).filter(starts_table);
    let table = &rows[first.unwrap_or_default()..];
    let has_data = table.len() > 3 || table.get(1).is_some_and(|below| first.is_some() || below.has_figures());
    let Some(top) = table.first().filter(|_| has_data || is_final) else { return Ok(None) };
    if top.is_all_figures() {
        let above = first.and_then(|first| rows[..first].last());
        return above.filter(|above| above.cells().len() == top.cells().len()).map(Some).ok_or_else(|| {
            let line = top.line;
            format!("line {line} holds only figures, so it is no header; set `columns`, `header_line` or `delimiter`")
        });
    }
    let as_wide = |width: usize| table.iter().filter(|row| row.width() == width).count();
    let usual = table.iter().map(Row::width).max_by_key(|width| (as_wide(*width), *width)).unwrap_or_default();
    let at = table.iter().position(|row| row.width() == usual).unwrap_or_default();
    let rival = &table[at];
    if at == 0 || rival.has_figures() || rival.filled().count() < usual.max(2) {
        return Ok(Some(top));
    }
    let is_wider = table[..at].iter().all(|row| row.width() < usual);
    let heads_figures = table.get(at + 1).map(|below| below.cells().iter().take(usual).any(|cell| is_figure(cell)));
    match (is_wider, heads_figures, rival.follows_gap) {
        (true, None, _) if !is_final => Ok(None),
        (true, Some(true), _) | (true, Some(_), true) | (false, Some(true), true) => Ok(Some(rival)),
        (false, ..) | (true, None, _) => Ok(Some(top)),
        _ => Err(doubt(top, rival)),
    }
}

fn doubt(top: &Row, rival: &Row) -> String {
    format!("the header could be line {} or line {}; set `header_line`", top.line, rival.line)
}

fn rows_below<'a>(row: &Row, rows: &'a [Row]) -> &'a [Row] {
    &rows[rows.partition_point(|other| other.line <= row.line)..]
}

/// Notes can be as wide as the table. They show in a later row of names that stands right above the first numbers.
fn below_notes<'a>(top: &'a Row, rows: &'a [Row], is_final: bool) -> Result<Option<&'a Row>, String> {
    let below = rows_below(top, rows);
    let is_note = |row: &Row| row.filled().next().is_some_and(|first| first.ends_with(':') || first.starts_with('#'));
    let Some(first) = below.iter().position(|row| row.has_figures() && !is_note(row)) else {
        if !is_final && below.len() <= 8 && (is_note(top) || top.has_figures()) {
            return Ok(None);
        }
        // With no numbers to go by, `Exported:,Monday` or `# site, north` may as well be the header.
        let is_remark = match top.cells() {
            [first, second, ..] => first.starts_with("# ") || (first.ends_with(':') && !second.ends_with(':')),
            _ => false,
        };
        let rival = below.iter().find(|row| is_remark && !is_note(row));
        return rival.map_or(Ok(Some(top)), |rival| Err(doubt(top, rival)));
    };
    let (data, rest) = (&below[first], &below[first + 1..]);
    let Some(rival) = below[..first].iter().rfind(|row| !row.is_units_of(data)) else { return Ok(Some(top)) };
    let names: Vec<_> = rival.above_numbers(data).collect();
    // A word that stands for a missing reading comes again, in its row or in its column.
    let is_name = |(at, cell): &(usize, &Text)| {
        let repeats = rival.filled().filter(|other| other == cell).count() > 1
            || rest.iter().any(|row| row.cells().get(*at) == Some(cell));
        !is_no_value(cell)
            && !repeats
            && !cell.starts_with(|first: char| first.is_ascii_digit() || "<>".contains(first))
    };
    if names.is_empty() || !names.iter().all(is_name) || rival.has_figures() || rival.filled().count() < data.width() {
        return Ok(Some(top));
    }
    match is_note(top) || top.has_figures() || rival.follows_gap || top.filled().count() != rival.width() {
        true => Ok(Some(rival)),
        false => Err(doubt(top, rival)),
    }
}
