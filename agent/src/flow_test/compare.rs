//! What reached a sink beside what was expected there.

use weirgate_core::monitor::printable;
use weirgate_core::settings::IndexMap;
use weirgate_core::{Map, Record, Value, json};

use super::script::Expected;

/// So that 69.8 is 21 * 1.8 + 32.
const ROUNDING: f64 = 1e-9;
const LINES_SHOWN: usize = 40;
const CHARS_SHOWN: usize = 300;
/// How far ahead a match is looked for, to tell a record that is missing from one that differs.
const LOOK_AHEAD: usize = 20;

pub struct Got {
    /// The topic or path, or why it failed.
    pub detail: String,
    pub record: Record,
}

pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digits: Vec<_> =
        text.chars().filter(|it| !it.is_whitespace()).map(|it| it.to_digit(16)).collect::<Option<_>>()?;
    (digits.len() % 2 == 0).then(|| digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect())
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn shown(value: Option<&Value>) -> String {
    value.map_or("nothing".into(), |value| String::from_utf8_lossy(&json::to_vec(value)).into_owned())
}

/// The order of fields does not count, and neither does the kind of a number.
fn compare(place: &str, expected: Option<&Value>, got: Option<&Value>, found: &mut Vec<String>) {
    let inside =
        |key: &dyn std::fmt::Display| if place == "content" { key.to_string() } else { format!("{place}.{key}") };
    let is_close = |(one, other): (f64, f64)| (one - other).abs() <= ROUNDING * one.abs().max(other.abs());
    match (expected, got) {
        (Some(Value::Map(expected)), Some(Value::Map(got))) => {
            let extra = got.entries().iter().filter(|(key, _)| expected.get(key).is_none());
            for (key, _) in expected.entries().iter().chain(extra) {
                compare(&inside(key), expected.get(key), got.get(key), found);
            }
        }
        (Some(Value::List(expected)), Some(Value::List(got))) => {
            (0..expected.len().max(got.len()))
                .for_each(|at| compare(&inside(&at), expected.get(at), got.get(at), found));
        }
        (Some(one), Some(other))
            if one.as_integer().and(other.as_integer()).is_none()
                && one.as_float().zip(other.as_float()).is_some_and(is_close) => {}
        _ if shown(expected) == shown(got) => {}
        _ => found.push(format!("{place}: expected {}, got {}", shown(expected), shown(got))),
    }
}

impl Got {
    fn bytes(&self) -> Vec<u8> {
        self.record.content.to_bytes(u64::MAX).unwrap_or_default().into()
    }

    fn line(&self) -> String {
        let bytes = self.bytes();
        format!("{} {}", self.detail, str::from_utf8(&bytes).map_or_else(|_| to_hex(&bytes), String::from))
    }
}

impl Expected {
    fn differences(&self, got: &Got) -> Vec<String> {
        let (bytes, mut found) = (got.bytes(), Vec::new());
        let text = Value::from(String::from_utf8_lossy(&bytes).into_owned());
        let value = json::parse(&bytes).unwrap_or_else(|_| text.clone());
        if let Some(topic) = &self.topic {
            compare("topic", Some(&topic.as_str().into()), Some(&got.detail.as_str().into()), &mut found);
        }
        if let Some(content) = &self.content {
            compare(
                "content",
                Some(content),
                Some(if content.as_str().is_some() { &text } else { &value }),
                &mut found,
            );
        }
        if let Some(hex) = self.hex.as_ref().filter(|hex| from_hex(hex).is_none_or(|expected| expected != bytes)) {
            found.push(format!("hex: expected {hex}, got {}", to_hex(&bytes)));
        }
        let mut some_of = |prefix: &str, expected: &IndexMap<String, Value>, got: &Map| {
            expected
                .iter()
                .for_each(|(name, value)| compare(&format!("{prefix}{name}"), Some(value), got.get(name), &mut found));
        };
        some_of("", &self.includes, &if let Value::Map(fields) = value { fields } else { Map::default() });
        some_of("attr.", &self.attributes, &got.record.attributes);
        let reason = got.record.attributes.get(weirgate_core::record::ERROR).map(Value::to_string).unwrap_or_default();
        if let Some(error) =
            self.error.as_ref().filter(|error| !got.detail.contains(*error) && !reason.contains(*error))
        {
            found.push(format!("error: expected it to mention `{error}`"));
        }
        found
    }

    fn line(&self) -> String {
        let some = |prefix, fields: &IndexMap<String, Value>| {
            (!fields.is_empty()).then(|| format!("{prefix} {}", Value::Map(fields.clone().into_iter().collect())))
        };
        let content = self.content.as_ref().map(Value::to_string);
        let parts = [
            self.topic.clone(),
            self.error.clone(),
            content,
            self.hex.clone(),
            some("including", &self.includes),
            some("with attributes", &self.attributes),
        ];
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
            .filter(|line| !line.is_empty())
            .unwrap_or("any record".into())
    }
}

/// Empty if they agree. Otherwise lines with `-` for what was expected, and `+` for what came instead.
pub fn difference(mut expected: &[Expected], mut got: &[Got]) -> Vec<String> {
    let (mut lines, mut differs) = (Vec::new(), false);
    let mut note = |mark: char, text: &str| {
        differs |= mark != ' ';
        let cut = if text.chars().count() > CHARS_SHOWN { "…" } else { "" };
        lines.push(format!(
            "{} {}{cut}",
            if mark == '?' { "   ".into() } else { mark.to_string() },
            printable(&format!("{:.CHARS_SHOWN$}", text.trim_start()))
        ));
    };
    let fits = |expected: &Expected, got: &Got| expected.differences(got).is_empty();
    loop {
        let (takes_expected, takes_got) = match (expected.first(), got.first()) {
            (None, None) => break,
            (Some(one), Some(other)) if fits(one, other) => {
                note(' ', &other.line());
                (expected, got) = (&expected[1..], &got[1..]);
                continue;
            }
            (Some(one), Some(_))
                if got.len() > expected.len() && got.iter().take(LOOK_AHEAD).any(|it| fits(one, it)) =>
            {
                (false, true)
            }
            (Some(_), Some(other))
                if expected.len() > got.len() && expected.iter().take(LOOK_AHEAD).any(|it| fits(it, other)) =>
            {
                (true, false)
            }
            (one, other) => (one.is_some(), other.is_some()),
        };
        let one = takes_expected.then(|| expected.split_off_first()).flatten().inspect(|one| note('-', &one.line()));
        let other = takes_got.then(|| got.split_off_first()).flatten().inspect(|other| note('+', &other.line()));
        one.zip(other).iter().flat_map(|(one, other)| one.differences(other)).for_each(|found| note('?', &found));
    }
    let first = lines.iter().position(|line| !line.starts_with(' ')).unwrap_or_default();
    lines.drain(..if differs { first.saturating_sub(3) } else { lines.len() });
    if lines.len() > LINES_SHOWN {
        let more = lines.split_off(LINES_SHOWN).len();
        lines.push(format!("  and {more} more lines"));
    }
    lines
}
