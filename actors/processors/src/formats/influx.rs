//! InfluxDB's line protocol: `measurement,tag=a field=1.5,count=2i 1800000000000000000`.

use std::fmt::Write;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::{Map, Text, Timestamp, Value};

/// What a backslash escapes in each part of a line.
const IN_MEASUREMENT: &[u8] = b", ";
const IN_NAME: &[u8] = b", =";
const IN_STRING: &[u8] = b"\"\\";
/// Integers up to this are exact as floats.
const EXACT_FLOATS: u128 = 1 << 53;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    S,
    Ms,
    Us,
    #[default]
    Ns,
}

impl Precision {
    fn nanos(self) -> i128 {
        1000_i128.pow(Self::Ns as u32 - self as u32)
    }
}

/// A line as `measurement`, `tags`, `fields` and, if it has one, `time`. `None` for a comment or an empty line.
pub fn parse(line: &str, precision: Precision) -> Result<Option<Value>, String> {
    let mut rest = line.trim_ascii();
    if rest.is_empty() || rest.starts_with('#') {
        return Ok(None);
    }
    let (measurement, mut tags, mut fields) = (take(&mut rest, b", ", IN_MEASUREMENT), Vec::new(), Vec::new());
    while skip(&mut rest, ',') {
        tags.push((take_name(&mut rest)?, take(&mut rest, b", ", IN_NAME).into()));
    }
    rest = rest.trim_ascii_start();
    while fields.is_empty() || skip(&mut rest, ',') {
        fields.push((take_name(&mut rest)?, take_value(&mut rest)?));
    }
    let [tags, fields] = [tags, fields].map(|entries| Map::from_entries(entries).into());
    let mut point = vec![("measurement".into(), measurement.into()), ("tags".into(), tags), ("fields".into(), fields)];
    if !rest.is_empty() {
        let nanos = rest.trim_ascii().parse::<i64>().ok().map(|count| i128::from(count) * precision.nanos());
        let time =
            nanos.filter(|nanos| i64::try_from(*nanos).is_ok()).and_then(|it| Timestamp::from_nanosecond(it).ok());
        let time = time.ok_or_else(|| format!("`{:.40}` is not a time at this `precision`", rest.trim_ascii()))?;
        point.push(("time".into(), time.into()));
    }
    Ok(Some(Map::from_distinct(point).into()))
}

fn skip(rest: &mut &str, mark: char) -> bool {
    rest.strip_prefix(mark).inspect(|after| *rest = after).is_some()
}

/// Takes the text up to one of `ends`, and undoes its escapes.
fn take(rest: &mut &str, ends: &[u8], escaped: &[u8]) -> Text {
    let (bytes, mut text, mut from, mut at) = (rest.as_bytes(), Text::default(), 0, 0);
    while at < bytes.len() && !ends.contains(&bytes[at]) {
        if bytes[at] == b'\\' && bytes.get(at + 1).is_some_and(|next| escaped.contains(next)) {
            text.push_str(&rest[from..at]);
            (from, at) = (at + 1, at + 1);
        }
        at += 1;
    }
    text.push_str(&rest[from..at]);
    *rest = &rest[at..];
    text
}

fn take_name(rest: &mut &str) -> Result<Text, String> {
    let (before, name) = (*rest, take(rest, IN_NAME, IN_NAME));
    let is_whole = !name.is_empty() && skip(rest, '=');
    is_whole.then_some(name).ok_or_else(|| match before {
        "" => "not line protocol: it ends where `name=value` is expected".into(),
        _ => format!("not line protocol: expected `name=value` at `{before:.40}`"),
    })
}

fn take_value(rest: &mut &str) -> Result<Value, String> {
    if skip(rest, '"') {
        let text = take(rest, b"\"", IN_STRING);
        return skip(rest, '"').then(|| text.into()).ok_or("not line protocol: a quote is never closed".into());
    }
    let text = take(rest, b", ", b"");
    let value = match text.as_str() {
        "t" | "T" | "true" | "True" | "TRUE" => Some(true.into()),
        "f" | "F" | "false" | "False" | "FALSE" => Some(false.into()),
        _ if text.ends_with('i') => text[..text.len() - 1].parse::<i64>().ok().map(Value::from),
        _ if text.ends_with('u') => text[..text.len() - 1].parse::<u64>().ok().map(Value::from),
        _ => text.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from),
    };
    value.ok_or_else(|| format!("not line protocol: `{text:.40}` is no number, boolean or quoted text"))
}

/// Writes one line, part by part, in their order. What it is given can never start another part or line.
pub struct Line<'a> {
    out: &'a mut String,
    /// Where the measurement and tags end, once there is a field.
    series_end: Option<usize>,
}

impl<'a> Line<'a> {
    pub fn new(measurement: &str, out: &'a mut String) -> Result<Self, String> {
        if measurement.is_empty() || measurement.starts_with('#') {
            return Err(format!("`{measurement:.40}` cannot name a measurement"));
        }
        write_name(measurement, IN_MEASUREMENT, out)?;
        Ok(Self { out, series_end: None })
    }

    /// One that is null or empty is left out.
    pub fn tag(&mut self, name: &str, value: &Value) -> Result<(), String> {
        let shown = value.as_str().map_or_else(|| value.to_string().into(), std::borrow::Cow::Borrowed);
        if *value == Value::Null || shown.is_empty() {
            return Ok(());
        }
        self.start(',', name)?;
        write_name(&shown, IN_NAME, self.out)
    }

    /// Null, NaN and infinity are left out, and the parts of a list or map are fields of their own.
    pub fn field(&mut self, name: &str, value: &Value, is_integer: &dyn Fn(&str) -> bool) -> Result<(), String> {
        let mut part = |part: &dyn std::fmt::Display, value| self.field(&format!("{name}_{part}"), value, is_integer);
        match value {
            Value::Null => return Ok(()),
            Value::Float(number) if !number.is_finite() => return Ok(()),
            Value::Map(map) => return map.entries().iter().try_for_each(|(key, value)| part(key, value)),
            Value::List(items) => return items.iter().enumerate().try_for_each(|(at, item)| part(&at, item)),
            _ => {}
        }
        let mark = if self.series_end.is_some() { ',' } else { ' ' };
        self.series_end.get_or_insert(self.out.len());
        self.start(mark, name)?;
        match (value, value.as_integer().filter(|number| is_integer(name) || number.unsigned_abs() > EXACT_FLOATS)) {
            (Value::Int(_), Some(number)) => _ = write!(self.out, "{number}i"),
            (Value::UInt(_), Some(number)) => _ = write!(self.out, "{number}u"),
            (Value::Bool(_) | Value::Int(_) | Value::Float(_) | Value::Decimal(_), _) => value.write_text(self.out),
            _ => {
                self.out.push('"');
                escape(&value.to_string().replace('\n', "\\n").replace('\r', "\\r"), IN_STRING, self.out);
                self.out.push('"');
            }
        }
        Ok(())
    }

    /// Gives the place in the text where its measurement and tags end.
    pub fn end(self, time: Timestamp, precision: Precision) -> Result<usize, String> {
        let series_end = self.series_end.ok_or("a line needs a field that is not null")?;
        let nanos =
            i64::try_from(time.as_nanosecond()).map_err(|_| format!("line protocol cannot hold the time {time}"))?;
        self.out.push(' ');
        Value::Int(nanos.div_euclid(precision.nanos() as i64)).write_text(self.out);
        Ok(series_end)
    }

    fn start(&mut self, mark: char, name: &str) -> Result<(), String> {
        self.out.push(mark);
        write_name(name, IN_NAME, self.out)?;
        self.out.push('=');
        Ok(())
    }
}

/// Readers differ on a backslash before an escape or at the end, so neither is written.
fn write_name(text: &str, escaped: &[u8], out: &mut String) -> Result<(), String> {
    let is_unclear = |at: usize| text.as_bytes().get(at + 1).is_none_or(|next| escaped.contains(next));
    if text.is_empty() || text.bytes().enumerate().any(|(at, byte)| byte < b' ' || (byte == b'\\' && is_unclear(at))) {
        return Err(format!("line protocol cannot hold {text:.40?} as a name or tag"));
    }
    escape(text, escaped, out);
    Ok(())
}

fn escape(text: &str, escaped: &[u8], out: &mut String) {
    let mut from = 0;
    for (at, _) in text.bytes().enumerate().filter(|(_, byte)| escaped.contains(byte)) {
        out.extend([&text[from..at], "\\"]);
        from = at;
    }
    out.push_str(&text[from..]);
}
