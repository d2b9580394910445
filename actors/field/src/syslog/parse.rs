//! Reads RFC 5424, and as much of anything else as is plainly an RFC 3164 header. What is not stays in `message`.

use std::borrow::Cow;

use bytes::Bytes;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use weirgate_core::{Map, Text, Timestamp, Value};

const SEVERITIES: [&str; 8] = ["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"];
const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp", "ntp",
    "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const MAX_TAG_BYTES: usize = 128;
/// A repeated name is found by a scan, so a message may have only so many.
const MAX_PARAMETERS: usize = 256;

type Fields = Vec<(Text, Value)>;

pub struct Parser {
    zone: TimeZone,
    /// The last time without a year, which most messages share with the one before: as written, when, and as read.
    last_stamp: (Text, i64, Timestamp),
}

impl Parser {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, last_stamp: Default::default() }
    }

    /// The fields in `of_sender` are added.
    pub fn read(&mut self, bytes: Bytes, received: Timestamp, of_sender: &Map) -> Value {
        let decoded = str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Cow::Borrowed);
        let text = decoded.trim_end_matches(['\n', '\r', '\0']);
        let mut fields = Vec::with_capacity(10);
        let (message, mut error) = match priority(text) {
            None => (text, Some("there is no priority")),
            Some((priority, rest)) => {
                add(&mut fields, "facility", FACILITIES[priority / 8]);
                add(&mut fields, "severity", SEVERITIES[priority % 8]);
                add(&mut fields, "level", priority as i64 % 8);
                self.header(rest, received, &mut fields)
            }
        };
        add(&mut fields, "message", message);
        fields.extend_from_slice(of_sender.entries());
        if matches!(decoded, Cow::Owned(_)) {
            add(&mut fields, "raw", bytes.clone());
            error = Some("the text is not UTF-8; `raw` holds its bytes");
        }
        error.into_iter().for_each(|error| add(&mut fields, "error", error));
        Map::from_distinct(fields).into()
    }

    /// Gives the message, and what is wrong.
    fn header<'a>(
        &mut self,
        text: &'a str,
        received: Timestamp,
        fields: &mut Fields,
    ) -> (&'a str, Option<&'static str>) {
        let known = fields.len();
        if let Some(message) = text.strip_prefix("1 ").and_then(|rest| self.modern(rest, fields)) {
            return (message.strip_prefix('\u{feff}').unwrap_or(message), None);
        }
        fields.truncate(known);
        let Some((time, rest)) = self.stamp(text.trim_start(), received) else {
            return match tag(text, fields) {
                Some(message) => (message, None),
                None => (text, Some("there is no header of either RFC")),
            };
        };
        add(fields, "time", time);
        if let Some(message) = tag(rest, fields) {
            return (message, None);
        }
        let is_host =
            |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._:".contains(&it));
        let Some((host, rest)) = rest.split_once(' ').filter(|(host, _)| is_host(host)) else { return (rest, None) };
        add(fields, "host", host);
        (tag(rest, fields).unwrap_or(rest), None)
    }

    /// RFC 5424, after its version.
    fn modern<'a>(&self, text: &'a str, fields: &mut Fields) -> Option<&'a str> {
        let mut words = text.splitn(6, ' ');
        if let Some(time) = Some(words.next()?).filter(|time| *time != "-") {
            add(fields, "time", self.iso_time(time)?);
        }
        for name in ["host", "app", "pid", "msgid"] {
            Some(words.next()?).filter(|word| *word != "-").into_iter().for_each(|word| add(fields, name, word));
        }
        let rest = words.next()?;
        let rest = rest.strip_prefix('-').or_else(|| structured_data(rest, fields))?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix(' ') }
    }

    fn iso_time(&self, text: &str) -> Option<Timestamp> {
        text.parse().ok().or_else(|| self.zone.to_timestamp(text.contains('T').then(|| text.parse().ok())??).ok())
    }

    /// `Oct  3 09:05:00`, perhaps with a year before the time, or an ISO time; and what follows it.
    fn stamp<'a>(&mut self, text: &'a str, received: Timestamp) -> Option<(Timestamp, &'a str)> {
        let word = |text: &'a str| Some(text.trim_start()).map(|text| text.split_once(' ').unwrap_or((text, "")));
        let (first, rest) = word(text)?;
        let Some(month) = MONTHS.iter().position(|name| *name == first) else {
            return Some((self.iso_time(first)?, rest));
        };
        let (day, rest) = word(rest)?;
        let (third, rest) = word(rest)?;
        let year = third.parse::<i16>().ok();
        let (time, rest) = if year.is_some() { word(rest)? } else { (third, rest) };
        let written = &text[..text.len() - rest.len()];
        if self.last_stamp.0 != written || self.last_stamp.1 != received.as_second() {
            let (day, time) = (day.parse().ok()?, time.trim_end_matches(':').parse::<Time>().ok()?);
            let in_year = |year| {
                let date = Date::new(year, month as i8 + 1, day).ok()?;
                let ambiguous = self.zone.to_ambiguous_timestamp(DateTime::from_parts(date, time));
                // When summer time ends, an hour comes twice.
                Some([ambiguous.earlier().ok()?, ambiguous.later().ok()?])
            };
            let this_year = self.zone.to_datetime(received).year();
            let candidates =
                year.map_or(this_year - 1..=this_year + 1, |year| year..=year).filter_map(in_year).flatten();
            let nearest = candidates.min_by_key(|time| time.duration_since(received).abs())?;
            self.last_stamp = (written.into(), received.as_second(), nearest);
        }
        Some((self.last_stamp.2, rest))
    }
}

fn add(fields: &mut Fields, name: &'static str, value: impl Into<Value>) {
    fields.push((Text::const_new(name), value.into()));
}

fn priority(text: &str) -> Option<(usize, &str)> {
    let (digits, rest) = text.strip_prefix('<')?.split_once('>')?;
    let priority = digits.parse().ok().filter(|priority| *priority < FACILITIES.len() * 8 && digits.len() <= 3)?;
    Some((priority, rest))
}

/// Reads `app: ` or `app[pid]: `, and gives what follows.
fn tag<'a>(text: &'a str, fields: &mut Fields) -> Option<&'a str> {
    let (word, message) = text.split_once(' ').unwrap_or((text, ""));
    let tag = word.strip_suffix(':').filter(|tag| tag.len() <= MAX_TAG_BYTES)?;
    let (app, pid) = tag.strip_suffix(']').and_then(|tag| tag.split_once('[')).unwrap_or((tag, ""));
    // A bare number is a router's count of its messages.
    if app.bytes().all(|it| it.is_ascii_digit()) || app.contains(['[', ']', ':']) {
        return None;
    }
    add(fields, "app", app);
    if !pid.is_empty() {
        add(fields, "pid", pid);
    }
    Some(message)
}

/// Reads `[id name="value"]…` into `data`, and gives what follows. A repeated name becomes a list.
fn structured_data<'a>(mut text: &'a str, fields: &mut Fields) -> Option<&'a str> {
    let (mut elements, mut room) = (Vec::new(), MAX_PARAMETERS);
    let is_name = |name: &&str| !name.is_empty() && !name.contains([' ', '=', ']', '"']);
    while let Some(rest) = text.strip_prefix('[') {
        let id = Some(&rest[..rest.find([' ', ']'])?]).filter(is_name)?;
        let mut parameters = Map::default();
        text = &rest[id.len()..];
        while let Some(rest) = text.strip_prefix(' ') {
            let (name, rest) = rest.split_once("=\"").filter(|(name, _)| is_name(name))?;
            let value;
            (value, text) = quoted(rest)?;
            room = room.checked_sub(1)?;
            match parameters.get_mut(name) {
                Some(Value::List(values)) => std::sync::Arc::make_mut(values).push(value.into()),
                Some(first) => *first = vec![first.clone(), value.into()].into(),
                None => parameters.insert(name, value),
            }
        }
        text = text.strip_prefix(']')?;
        room = room.checked_sub(1).filter(|_| elements.iter().all(|(known, _)| known != id))?;
        elements.push((Text::from(id), parameters.into()));
    }
    (!elements.is_empty()).then(|| add(fields, "data", Map::from_distinct(elements)))?;
    Some(text)
}

/// Reads up to the closing quote. A backslash escapes only `"`, `\` and `]`.
fn quoted(mut text: &str) -> Option<(Text, &str)> {
    let mut value = Text::default();
    loop {
        let (plain, rest) = text.split_at(text.find(['"', '\\'])?);
        value += plain;
        match rest.as_bytes() {
            [b'"', ..] => return Some((value, &rest[1..])),
            [_, escaped @ (b'"' | b'\\' | b']'), ..] => {
                value.push(char::from(*escaped));
                text = &rest[2..];
            }
            _ => {
                value.push('\\');
                text = &rest[1..];
            }
        }
    }
}
