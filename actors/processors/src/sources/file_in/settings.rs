use std::str::FromStr;

use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use weirgate_core::settings::{Description, Emits, Objections, parse_text};
use weirgate_core::{ByteSize, FilePath, Period, Settings};

use super::find::{Exclusion, Glob};
use crate::formats::charset::Charset;
use crate::formats::csv::{self, with_csv_settings};
use crate::formats::pattern;

const LARGEST_MAX_LINE: ByteSize = ByteSize(64 << 20);

with_csv_settings! {
    /// Reads files as lines, as CSV rows or whole. It follows growth, rotation and truncation, unpacks gzip, and
    /// stores its place in each file along with the records. Sets the attributes `path` and `file` (the name alone).
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct FileInSettings {
        /// Files or globs, with `*`, `?`, `[a-z]`, and `**` for any depth of folders. A wildcard skips hidden names.
        #[schemars(with = "Vec<FilePath>")]
        pub paths: Vec<Parsed<Glob>>,
        /// Globs to leave out. One with no `/` is compared with the file's name.
        #[serde(default)]
        #[schemars(with = "Vec<String>", skip_serializing_if = "Vec::is_empty")]
        pub exclude: Vec<Parsed<Exclusion>>,
        /// Keep waiting for new lines and new files. With `false`, the source ends when all is read.
        #[serde(default = "yes")]
        pub follow: bool,
        /// What makes a record.
        #[serde(default)]
        pub format: Format,
        /// Where to begin in the files that exist at the very first start. Later files are always read in full.
        #[serde(default)]
        pub start: Start,
        /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`. By default UTF-8.
        pub encoding: Option<Charset>,
        /// With `lines`: joins lines into one record, such as a message and its stack trace.
        pub multiline: Option<Multiline>,
        /// A longer line, row or multi-line record goes to `failure`.
        #[serde(default = "default_max_line")]
        pub max_line: ByteSize,
        /// How long a closed file must stay unchanged before it is read `whole`, or before its last line counts as
        /// complete without a line end.
        #[serde(default = "default_complete_after")]
        pub complete_after: Period,
        /// With `whole`: delete each file once its record is committed.
        #[serde(default)]
        pub delete: bool,
        /// With `whole`: move each file to this folder once its record is committed.
        pub move_to: Option<FilePath>,
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// Each line that is not blank, without its line end.
    #[default]
    Lines,
    /// Each row, parsed into fields named by the header.
    Csv,
    /// Each file, byte for byte, once it is complete.
    Whole,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    #[default]
    Beginning,
    End,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Multiline {
    /// A regular expression. A line that matches begins a record, and any other joins the one before.
    #[schemars(with = "Option<String>")]
    begins: Option<Parsed<Pattern>>,
    /// The other way round: a line that matches joins the one before.
    #[schemars(with = "Option<String>")]
    continues: Option<Parsed<Pattern>>,
    /// How long the last record of a file waits for another line.
    #[serde(default = "default_multiline_timeout")]
    pub timeout: Period,
}

impl Multiline {
    pub fn begins_record(&self, line: &[u8]) -> bool {
        let matches = |pattern: &Option<Parsed<Pattern>>| pattern.as_ref().map(|Parsed(it)| it.0.is_match(line));
        matches(&self.begins).unwrap_or_else(|| !line.is_empty() && matches(&self.continues) == Some(false))
    }
}

fn yes() -> bool {
    true
}

fn default_max_line() -> ByteSize {
    ByteSize(1 << 20)
}

fn default_complete_after() -> Period {
    Period::seconds(3)
}

fn default_multiline_timeout() -> Period {
    Period::seconds(1)
}

impl Settings for FileInSettings {
    fn check(&self, objections: &mut Objections) {
        if self.paths.is_empty() {
            objections.error("paths", "there is no file to read", "write paths: [/var/log/*.log]");
        }
        if !(ByteSize(1)..=LARGEST_MAX_LINE).contains(&self.max_line) {
            objections.error("max_line", "this is out of range", format!("write a size up to {LARGEST_MAX_LINE}"));
        }
        if self.multiline.as_ref().is_some_and(|it| it.begins.is_some() == it.continues.is_some()) {
            objections.error(
                "multiline",
                "this needs either `begins` or `continues`",
                r"for example begins: '^\d{4}-'",
            );
        }
        if self.delete && self.move_to.is_some() {
            objections.error("move_to", "a file cannot be both deleted and moved", "remove `delete` or `move_to`");
        }
        if self.move_to.as_ref().is_some_and(|to| self.paths.iter().any(|glob| glob.0.root().starts_with(to))) {
            objections.error("move_to", "the files are read from this folder", "name another, or one inside it");
        }
        let is_whole = self.format == Format::Whole;
        let to_split = "add `format: whole`; a `split` can then cut each file into lines or rows";
        let csv::Options { delimiter, columns, header_line, decimal, text_fields, totals } = self.csv();
        let for_csv = |key, is_set: bool| (key, is_set && self.format != Format::Csv, "add `format: csv`");
        let misplaced = [
            ("delete", self.delete && !is_whole, to_split),
            ("move_to", self.move_to.is_some() && !is_whole, to_split),
            ("multiline", self.multiline.is_some() && self.format != Format::Lines, "use `format: lines`"),
            ("encoding", self.encoding.is_some() && is_whole, "remove it: whole files are read byte for byte"),
            for_csv("delimiter", delimiter.is_some()),
            for_csv("columns", !columns.is_empty()),
            for_csv("header_line", header_line.is_some()),
            for_csv("totals", totals.is_some()),
            for_csv("decimal", decimal.is_some()),
            for_csv("text_fields", !text_fields.is_empty()),
        ];
        for (key, _, help) in misplaced.into_iter().filter(|(_, is_misplaced, _)| *is_misplaced) {
            objections.error(key, format!("`{key}` does not go with this format"), help);
        }
        if self.start == Start::End && (self.delete || self.move_to.is_some()) {
            objections.error("start", "the files that are there now would stay for good", "remove `start`");
        }
    }

    fn describe(&self) -> Description {
        let emits = if self.format == Format::Csv { Emits::Parsed } else { Emits::Unparsed };
        Description { emits, finite: !self.follow, ..Description::default() }
    }
}

/// A setting that is read through its `FromStr`.
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer).map(Self)
    }
}

struct Pattern(Regex);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Regex::new(text).map(Self).map_err(pattern::explain)
    }
}
