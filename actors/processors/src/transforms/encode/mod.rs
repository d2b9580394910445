#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::expr::to_time;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{Content, Expression, Map, Record, Session, Settings, Template, Timestamp, Transform, Value, json};

use crate::formats::csv::Delimiter;
use crate::formats::influx::{Line, Precision};
use crate::formats::scalar::{self, Decimal, Notation};
use crate::formats::{cbor, msgpack};

/// Writes a parsed record in another format than JSON. A list, as `merge` makes one, becomes a row or line for each item.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EncodeSettings {
    /// What to write.
    format: Format,
    /// Writes this value instead of the whole record.
    value: Option<Expression>,
    /// `csv`: the fields to write, in order. By default all.
    #[serde(default)]
    columns: Vec<String>,
    /// `csv`: whether the names come first. By default they do, except above a lone row with `columns`.
    header: Option<bool>,
    /// `csv`: the character between cells, or `tab`. By default `,`.
    delimiter: Option<Delimiter>,
    /// `csv`: the decimal mark. By default a point.
    decimal: Option<Decimal>,
    /// `influx`: the measurement, whose fields are the record's. Without it, the record must be as `parse` makes it.
    measurement: Option<Template>,
    /// `influx`: the fields that are tags.
    #[serde(default)]
    tags: Vec<String>,
    /// `influx`: the fields to write as integers. Other numbers are floats, so that 21 after 20.5 is no type conflict.
    #[serde(default)]
    integers: Vec<String>,
    /// `influx`: the time of the point. A field that is named here is not written again. By default `attr.time`.
    time: Option<Expression>,
    /// `influx`: the unit of the time. By default `ns`.
    precision: Option<Precision>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// Compact JSON.
    Json,
    /// CBOR.
    Cbor,
    /// MessagePack.
    #[serde(alias = "messagepack")]
    Msgpack,
    /// Rows of CSV.
    Csv,
    /// InfluxDB's line protocol.
    Influx,
    /// Bytes or text as they are, such as what `pack` made.
    Raw,
}

impl Settings for EncodeSettings {
    fn check(&self, objections: &mut Objections) {
        for (key, is_set, format) in [
            ("columns", !self.columns.is_empty(), Format::Csv),
            ("header", self.header.is_some(), Format::Csv),
            ("delimiter", self.delimiter.is_some(), Format::Csv),
            ("decimal", self.decimal.is_some(), Format::Csv),
            ("measurement", self.measurement.is_some(), Format::Influx),
            ("tags", !self.tags.is_empty(), Format::Influx),
            ("integers", !self.integers.is_empty(), Format::Influx),
            ("time", self.time.is_some(), Format::Influx),
            ("precision", self.precision.is_some(), Format::Influx),
        ] {
            if is_set && self.format != format {
                objections.error(key, format!("`{key}` has no effect with this `format`"), "remove it");
            }
        }
        if self.format == Format::Influx && self.measurement.is_none() && self.tags.len() + self.integers.len() > 0 {
            objections.error("tags", "`tags` and `integers` need a `measurement`", "add one");
        }
        if self.header == Some(false) && self.columns.is_empty() {
            objections.error("header", "nothing would say which cell is which", "add `columns`");
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Unparsed, ..Description::default() }
    }
}

pub struct Encode(Arc<EncodeSettings>);

impl Transform for Encode {
    type Settings = EncodeSettings;

    fn open(settings: Arc<EncodeSettings>, _: &Session) -> Result<Self> {
        Ok(Self(settings))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            let encoded = self.0.encode(&record);
            super::rewrite(record, encoded.map(Content::from), session);
        }
        Ok(())
    }
}

/// The maps that a value has a row or line for.
fn rows_of(value: &Value) -> Result<Vec<&Map>, String> {
    let items = if let Value::List(items) = value { items.as_slice() } else { std::slice::from_ref(value) };
    let maps = items.iter().map(|item| match item {
        Value::Map(map) => Ok(map),
        other => Err(format!("{} has no fields to write", other.kind())),
    });
    maps.collect()
}

impl EncodeSettings {
    fn encode(&self, record: &Record) -> Result<Vec<u8>, String> {
        let value = match (&self.value, &record.content) {
            (Some(value), _) => value.eval(record)?,
            (None, Content::Value(value)) => Cow::Borrowed(value),
            (None, _) => {
                return Err("the record is not parsed; add a `parse`, or set `value: this` for its text".into());
            }
        };
        let mut out = Vec::with_capacity(128);
        match (self.format, &*value) {
            (Format::Json, value) => json::write(value, &mut out),
            (Format::Cbor, value) => cbor::write(value, &mut out),
            (Format::Msgpack, value) => msgpack::write(value, &mut out),
            (Format::Raw, Value::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Format::Raw, Value::Text(text)) => out.extend_from_slice(text.as_bytes()),
            (Format::Raw, other) => return Err(format!("{} is neither bytes nor text", other.kind())),
            (Format::Csv, value) => return self.csv(value).map(String::into_bytes),
            (Format::Influx, value) => return self.influx(value, record).map(String::into_bytes),
        }
        Ok(out)
    }

    fn csv(&self, value: &Value) -> Result<String, String> {
        let (rows, mut out) = (rows_of(value)?, String::with_capacity(128));
        let mut columns: weirgate_core::settings::IndexMap<&str, ()> =
            self.columns.iter().map(|name| (name.as_str(), ())).collect();
        if columns.is_empty() {
            columns.extend(rows.iter().flat_map(|row| row.entries()).map(|(name, _)| (name.as_str(), ())));
        }
        if self.header.unwrap_or(self.columns.is_empty() || matches!(value, Value::List(_))) {
            columns.keys().enumerate().for_each(|(at, name)| self.cell(at, &(*name).into(), &mut out));
            out.push('\n');
        }
        for row in rows {
            columns
                .keys()
                .enumerate()
                .for_each(|(at, name)| self.cell(at, row.get(name).unwrap_or(&Value::Null), &mut out));
            out.push('\n');
        }
        out.pop();
        Ok(out)
    }

    fn cell(&self, at: usize, value: &Value, out: &mut String) {
        let delimiter = char::from(self.delimiter.map_or(b',', |delimiter| delimiter.0));
        out.extend((at > 0).then_some(delimiter));
        let start = out.len();
        match value {
            Value::Null => {}
            Value::Float(_) | Value::Decimal(_) if self.decimal == Some(Decimal::Comma) => {
                out.push_str(&value.to_string().replace('.', ","))
            }
            Value::Text(text) if is_formula(text) => out.extend(["'", text]),
            other => other.write_text(out),
        }
        let cell = &out[start..];
        if cell.contains([delimiter, '"', '\n', '\r']) || cell.starts_with([' ', '\t']) || cell.ends_with([' ', '\t']) {
            let doubled = out.split_off(start).replace('"', "\"\"");
            out.extend(["\"", &doubled, "\""]);
        }
    }

    fn influx(&self, value: &Value, record: &Record) -> Result<String, String> {
        let (rows, mut out, mut undated) = (rows_of(value)?, String::with_capacity(128), HashSet::new());
        for (at, row) in rows.iter().copied().enumerate() {
            out.extend((at > 0).then_some('\n'));
            let item =
                Record { content: Value::Map(row.clone()).into(), attributes: record.attributes.clone(), ..*record };
            let start = out.len();
            let (series_end, time) = self.line(row, &item, &mut out)?;
            // The database would keep only the last of them.
            if rows.len() > 1 && time == record.time && !undated.insert(out[start..series_end].to_owned()) {
                return Err("two points have the same tags and no time of their own, so one would replace the other; \
                            set `time` to a field, or `encode` before `merge`"
                    .into());
            }
        }
        Ok(out)
    }

    /// Gives where its measurement and tags end, and its time.
    fn line(&self, row: &Map, record: &Record, out: &mut String) -> Result<(usize, Timestamp), String> {
        let mut time = self.time.as_ref().map(|time| time.eval(record)).transpose()?;
        let mut line;
        if let Some(measurement) = &self.measurement {
            let mut name = String::new();
            measurement.render(record, &mut name)?;
            line = Line::new(&name, out)?;
            self.tags.iter().try_for_each(|tag| line.tag(tag, row.get(tag).unwrap_or(&Value::Null)))?;
            let is_used = |name: &str| {
                self.tags.iter().any(|tag| tag == name) || self.time.as_ref().is_some_and(|it| it.source() == name)
            };
            for (name, value) in row.entries().iter().filter(|(name, _)| !is_used(name)) {
                line.field(name, value, &|name| self.integers.iter().any(|integer| integer == name))?;
            }
        } else {
            let part = |name| if let Some(Value::Map(part)) = row.get(name) { part.entries() } else { &[] };
            let name = row.get("measurement").and_then(Value::as_str);
            line = Line::new(name.ok_or("the record has no `measurement`; set one")?, out)?;
            part("tags").iter().try_for_each(|(name, value)| line.tag(name, value))?;
            part("fields").iter().try_for_each(|(name, value)| line.field(name, value, &|_| true))?;
            time = time.or(row.get("time").map(Cow::Borrowed));
        }
        let time = time.map_or(Ok(record.time), |time| to_time(&time, &TimeZone::UTC))?;
        Ok((line.end(time, self.precision.unwrap_or_default())?, time))
    }
}

/// Text that a spreadsheet would run.
fn is_formula(text: &str) -> bool {
    let is_number = || scalar::number(text, Notation::Stated(Decimal::Point)).is_ok_and(|number| number.is_some());
    text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']) && !is_number()
}
