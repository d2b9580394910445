#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use regex::{CaptureLocations, Regex};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::settings::{Description, Emits, Objections, parse_text};
use weirgate_core::{Content, Map, Piece, Port, Record, Session, Settings, Text, Transform, Value, json};

use super::field_path::FieldPath;
use super::rewrite;
use super::split::MAX_PART;
use crate::formats::charset::{self, Charset};
use crate::formats::csv::{self, with_csv_settings};
use crate::formats::key_value::Syntax;
use crate::formats::parts::Input;
use crate::formats::scalar::{self, Notation};
#[cfg(feature = "processing")]
use crate::formats::{cbor, influx, msgpack};

/// A parsed value takes several times the memory of its text.
const MAX_BYTES: u64 = 8 << 20;

with_csv_settings! {
    /// Reads text or bytes into fields that expressions can name. A record that cannot be read fails, unchanged.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct ParseSettings {
        /// How the text is written.
        format: Format,
        /// Parses the text in this field, and puts the result in its place. By default, the whole content.
        field: Option<FieldPath>,
        /// `regex`: a regular expression whose named groups, such as `(?<level>\w+)`, become the fields.
        pattern: Option<Pattern>,
        /// `key_value`: the character between pairs. By default white space, `,` or `;`.
        pair_separator: Option<char>,
        /// `key_value`: the character between a key and its value. By default `=`.
        key_separator: Option<char>,
        /// The encoding of content that has no byte-order mark, such as `windows-1252`. By default UTF-8.
        encoding: Option<Charset>,
        /// `influx`: the unit of the times. By default `ns`.
        #[cfg(feature = "processing")]
        precision: Option<influx::Precision>,
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// One JSON value.
    Json,
    /// Rows below a header, or with `columns` just rows. Each row becomes a record.
    Csv,
    /// Pairs such as `level=warn msg="door open"`.
    #[serde(alias = "key=value", alias = "kv", alias = "logfmt")]
    KeyValue,
    /// The named groups of `pattern`.
    Regex,
    /// One number, which expressions then call `this`.
    Number,
    /// One CBOR value.
    #[cfg(feature = "processing")]
    Cbor,
    /// One MessagePack value.
    #[cfg(feature = "processing")]
    #[serde(alias = "messagepack")]
    Msgpack,
    /// InfluxDB's line protocol. Each line becomes a record with `measurement`, `tags`, `fields` and `time`.
    #[cfg(feature = "processing")]
    Influx,
}

#[derive(JsonSchema)]
#[schemars(inline)]
struct Pattern(#[schemars(with = "String")] Regex);

impl std::str::FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let regex = Regex::new(text).map_err(crate::formats::pattern::explain)?;
        match regex.capture_names().flatten().next() {
            Some(_) => Ok(Self(regex)),
            None => Err("the pattern has no named group\nname each field, as in `(?<level>\\w+)`".into()),
        }
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl Settings for ParseSettings {
    fn check(&self, objections: &mut Objections) {
        if self.format == Format::Regex && self.pattern.is_none() {
            objections.error("format", "`regex` needs a `pattern`", "add one, such as `pattern: '(?<level>\\w+)'`");
        }
        let is_csv = self.format == Format::Csv;
        let has_fields = matches!(self.format, Format::Csv | Format::KeyValue | Format::Regex);
        for (key, is_misplaced) in [
            ("pattern", self.pattern.is_some() && self.format != Format::Regex),
            ("pair_separator", self.pair_separator.is_some() && self.format != Format::KeyValue),
            ("key_separator", self.key_separator.is_some() && self.format != Format::KeyValue),
            ("delimiter", self.delimiter.is_some() && !is_csv),
            ("columns", !self.columns.is_empty() && !is_csv),
            ("header_line", self.header_line.is_some() && !is_csv),
            ("text_fields", !self.text_fields.is_empty() && !has_fields),
            ("decimal", self.decimal.is_some() && !has_fields && self.format != Format::Number),
            ("totals", self.totals.is_some() && !is_csv),
            #[cfg(feature = "processing")]
            ("precision", self.precision.is_some() && self.format != Format::Influx),
            #[cfg(feature = "processing")]
            ("encoding", self.encoding.is_some() && matches!(self.format, Format::Cbor | Format::Msgpack)),
        ] {
            if is_misplaced {
                objections.error(key, format!("`{key}` has no effect with this `format`"), "remove it");
            }
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Parsed, ..Description::default() }
    }
}

impl ParseSettings {
    fn notation(&self) -> Notation {
        Notation::stated_or(self.decimal, Notation::PointLikely)
    }

    fn convert(&self, name: &str, text: &str) -> Result<Value, String> {
        if self.text_fields.iter().any(|field| field == name) {
            return Ok(text.into());
        }
        scalar::infer(text, self.notation()).map_err(|error| format!("in `{name}`, {error}"))
    }
}

pub struct Parse {
    settings: Arc<ParseSettings>,
    csv: Arc<csv::Options>,
    /// Kept from record to record, to save an allocation.
    groups: RefCell<Option<CaptureLocations>>,
}

impl Transform for Parse {
    type Settings = ParseSettings;

    fn open(settings: Arc<ParseSettings>, _: &Session) -> Result<Self> {
        Ok(Self { csv: Arc::new(settings.csv()), groups: RefCell::default(), settings })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            match self.settings.format {
                Format::Csv => self.emit_rows(record, session),
                #[cfg(feature = "processing")]
                Format::Influx => self.emit_rows(record, session),
                _ => {
                    let parsed = self.parse(&record.content);
                    rewrite(record, parsed.map(Content::Value), session);
                }
            }
        }
        Ok(())
    }
}

impl Parse {
    fn parse(&self, content: &Content) -> Result<Value, String> {
        let Some(field) = &self.settings.field else {
            return match content {
                Content::Bytes(bytes) => self.parse_bytes(bytes),
                Content::Value(value) => self.parse_value(value),
                Content::File(_) => {
                    let bytes = content.to_bytes(MAX_BYTES).map_err(|error| format!("{error}; `split` it first"))?;
                    self.parse_bytes(&bytes)
                }
            };
        };
        let (fields, text) = field.find(content)?;
        let (mut fields, value) = (fields.clone(), self.parse_value(text));
        field.insert(&mut fields, value.map_err(|error| format!("in `{field}`: {error}"))?)?;
        Ok(fields.into())
    }

    fn parse_value(&self, value: &Value) -> Result<Value, String> {
        match (value, self.settings.format) {
            #[cfg(feature = "processing")]
            (Value::Text(text), Format::Cbor | Format::Msgpack) => {
                self.parse_bytes(&Bytes::copy_from_slice(text.as_bytes()))
            }
            (Value::Text(text), _) => self.parse_text(text.as_bytes()),
            (Value::Bytes(bytes), _) => self.parse_bytes(bytes),
            (_, Format::Json) => Ok(value.clone()),
            (_, Format::Number) if value.as_float().is_some() => Ok(value.clone()),
            _ => Err(format!("this is {}, not text; name the text with `field`", value.kind())),
        }
    }

    fn parse_bytes(&self, bytes: &Bytes) -> Result<Value, String> {
        match self.settings.format {
            #[cfg(feature = "processing")]
            Format::Cbor => cbor::parse(bytes),
            #[cfg(feature = "processing")]
            Format::Msgpack => msgpack::parse(bytes),
            _ => self.parse_text(&charset::decode(bytes.clone(), self.settings.encoding)),
        }
    }

    fn parse_text(&self, bytes: &[u8]) -> Result<Value, String> {
        // Firmware written in C often sends a string's closing NUL along.
        let bytes = bytes.strip_suffix(b"\0").unwrap_or(bytes);
        let text = || str::from_utf8(bytes).map_err(|error| format!("the text is not UTF-8: {error}; set `encoding`"));
        let settings = &*self.settings;
        match (settings.format, &settings.pattern) {
            (Format::KeyValue, _) => {
                let after_key = settings.key_separator.unwrap_or('=');
                let syntax = Syntax { between_pairs: settings.pair_separator, after_key };
                syntax.read(text()?, |key, value| settings.convert(key, value)).map(Value::Map)
            }
            (Format::Number, _) => number(text()?.trim(), settings.notation()),
            (_, Some(Pattern(regex))) => {
                let (text, mut groups) = (text()?, self.groups.borrow_mut());
                let groups = groups.get_or_insert_with(|| regex.capture_locations());
                regex.captures_read(groups, text).ok_or("the text does not match `pattern`")?;
                let named = regex.capture_names().enumerate().filter_map(|(index, name)| Some((index, name?)));
                let fields = named.map(|(index, name)| {
                    let value = groups.get(index).map(|(start, end)| settings.convert(name, &text[start..end]));
                    Ok((Text::new(name), value.transpose()?.unwrap_or_default()))
                });
                Ok(Map::from_distinct(fields.collect::<Result<_, String>>()?).into())
            }
            _ => json::parse(bytes).or_else(|error| text().and_then(|text| Err(error + json_hint(text)))),
        }
    }

    /// A lone row stays the same record.
    fn emit_rows(&self, record: Record, session: &mut Session) {
        let rows =
            super::split::cut(&record, self.settings.field.as_ref(), self.settings.encoding, |content, charset| {
                let input = Input::open(content, &record.attributes, MAX_PART, &session.context().importer, charset)?;
                #[cfg(feature = "processing")]
                if self.settings.format == Format::Influx {
                    let precision = self.settings.precision.unwrap_or_default();
                    return Ok(Box::new(input.separated(None).filter_map(move |line| point(line, precision))));
                }
                Ok(Box::new(input.rows(self.csv.clone())))
            });
        let mut rows = match rows {
            Ok(rows) => rows.fuse(),
            Err(error) => return session.fail(record, error),
        };
        match (rows.next(), rows.next()) {
            (None, _) if self.settings.format != Format::Csv => session.fail(record, "there is no line"),
            (None, _) => session.fail(record, "there is no row below the header; for rows alone, set `columns`"),
            (Some(Err(error)), _) => session.fail(record, error),
            (Some(Ok(Piece { content, failure, .. })), None) => {
                rewrite(record, failure.map_or(Ok(content), Err), session);
            }
            (first, second) => session.split(record, Port::SUCCESS, first.into_iter().chain(second).chain(rows)),
        }
    }
}

#[cfg(feature = "processing")]
fn point(line: Result<Piece>, precision: influx::Precision) -> Option<Result<Piece>> {
    let Ok(Piece { content: Content::Bytes(bytes), failure: None, .. }) = &line else { return Some(line) };
    let text = str::from_utf8(bytes).map_err(|_| "the text is not UTF-8; set `encoding`".into());
    match text.and_then(|text| influx::parse(text, precision)) {
        Ok(point) => point.map(|point| Ok(Piece::new(point))),
        Err(reason) => Some(line.map(|line| Piece { failure: Some(reason), ..line })),
    }
}

fn number(text: &str, notation: Notation) -> Result<Value, String> {
    // The standard parser knows `nan` and `inf`, which is how a sensor says that it has no reading.
    let non_finite = || text.parse::<f64>().ok().map(Value::Float);
    scalar::number(text, notation)?.or_else(non_finite).ok_or_else(|| format!("`{text:.40}` is not a number"))
}

/// The parser says only where it stopped.
fn json_hint(text: &str) -> &'static str {
    let text = text.trim();
    match text.as_bytes() {
        [] => "; the content is empty",
        [b'/' | b'#' | b'`', ..] => "; JSON has no comments or code fences",
        [b'[' | b']' | b'{' | b'}'] | [.., b','] => "; if one value spans several lines, read the file as a `whole`",
        _ if text.contains("}\n{") || text.contains("}\r\n{") => "; for JSON Lines, `split` it first",
        _ if text.contains("}\r{") => "; its lines end in CR alone, so `split` it with `separator: \"\\r\"`",
        _ => "",
    }
}
