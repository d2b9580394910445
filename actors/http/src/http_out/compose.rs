//! Packs records into one request.

use hyper::header::{self, HeaderValue};
use weirgate_core::{Content, Record, Template, json};

use super::{Format, HttpOutSettings};
use crate::payload::Payload;
use crate::target::Target;
use crate::{CONTENT_TYPE, flowfile};

/// An item of a JSON list is checked in memory.
const MAX_ITEM_BYTES: u64 = 16 << 20;

pub struct Composed {
    /// How many of the records it holds.
    pub count: usize,
    pub target: Target,
    pub payload: Payload,
}

/// Takes the first record, and those after it that fit and go the same way. An error is that of the first.
pub fn compose(settings: &HttpOutSettings, records: &[Record]) -> Result<Composed, String> {
    let HttpOutSettings { connection, path, headers, format, .. } = settings;
    let target_of = |record| Target::of(&connection.url, path.as_ref(), headers, record);
    let is_one_target = path.iter().chain(headers.values()).map(Template::as_constant).all(|text| text.is_some());
    let first = &records[0];
    let (mut target, mut body, mut count) = (target_of(first)?, Vec::new(), 1);
    let mut rest = None;
    if format.streams(first) {
        first.content.reader().map_err(unreadable)?;
        format.write_head(first, first.content.size(), &mut body);
        rest = Some((first.content.clone(), if *format == Format::Lines { &b"\n"[..] } else { b"" }));
    } else {
        format.append(first, &mut body)?;
        for record in records[1..].iter().take_while(|record| *format != Format::Single && !format.streams(record)) {
            let before = body.len();
            let is_added = (is_one_target || target_of(record).is_ok_and(|own| own == target))
                && format.append(record, &mut body).is_ok();
            if !is_added || body.len() as u64 >= settings.batch_size.0 {
                body.truncate(before);
                break;
            }
            count += 1;
        }
    }
    if *format == Format::JsonArray {
        body.push(b']');
    }
    target.headers.entry(header::CONTENT_TYPE).or_insert_with(|| format.media_type(first));
    if let (Format::Single, Ok(id)) = (format, HeaderValue::try_from(first.id.to_string())) {
        target.headers.entry("x-weirgate-id").or_insert(id);
    }
    Ok(Composed { count, target, payload: Payload::new(body, rest, settings.gzip).map_err(unreadable)? })
}

impl Format {
    /// A record that is streamed from its file has a request to itself.
    fn streams(self, record: &Record) -> bool {
        matches!(record.content, Content::File(_)) && self != Self::JsonArray
    }

    fn write_head(self, record: &Record, content_bytes: u64, body: &mut Vec<u8>) {
        match self {
            Self::Single | Self::Lines => {}
            Self::JsonArray => body.push(if body.is_empty() { b'[' } else { b',' }),
            Self::Flowfile => flowfile::write_head(&flowfile::attributes_of(record), content_bytes, body),
        }
    }

    fn append(self, record: &Record, body: &mut Vec<u8>) -> Result<(), String> {
        let mut bytes = record.content.to_bytes(MAX_ITEM_BYTES).map_err(unreadable)?;
        if self == Self::JsonArray && !matches!(record.content, Content::Value(_)) {
            bytes = weirgate_processors::formats::charset::decode(bytes, None);
            json::parse(&bytes).map_err(|mistake| format!("only JSON can go into a JSON list: {mistake}"))?;
        }
        self.write_head(record, bytes.len() as u64, body);
        body.extend_from_slice(&bytes);
        if self == Self::Lines && !bytes.ends_with(b"\n") {
            body.push(b'\n');
        }
        Ok(())
    }

    fn media_type(self, first: &Record) -> HeaderValue {
        let is_json = matches!(first.content, Content::Value(_));
        let as_received = || first.attributes.get(CONTENT_TYPE)?.as_str()?.parse().ok();
        HeaderValue::from_static(match self {
            Self::Single if is_json => "application/json",
            Self::Single => return as_received().unwrap_or(HeaderValue::from_static("application/octet-stream")),
            Self::Lines if is_json => "application/x-ndjson",
            Self::Lines => "text/plain; charset=utf-8",
            Self::JsonArray => "application/json",
            Self::Flowfile => flowfile::MEDIA_TYPE,
        })
    }
}

fn unreadable(error: std::io::Error) -> String {
    format!("cannot read the record: {error}")
}
