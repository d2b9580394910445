//! Bytes to UTF-8 text. A byte-order mark is dropped, and counts for more than any setting.

use std::io::Read;
use std::str::FromStr;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::settings::parse_text;

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline)]
pub struct Charset(#[schemars(with = "String")] pub &'static Encoding);

impl FromStr for Charset {
    type Err = String;

    fn from_str(label: &str) -> Result<Self, String> {
        let known = Encoding::for_label_no_replacement(label.as_bytes()).map(Self);
        known.ok_or_else(|| format!("`{label}` is no known encoding\ntry utf-8, utf-16le, windows-1252 or shift_jis"))
    }
}

impl<'de> Deserialize<'de> for Charset {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

/// UTF-8 is passed through, so that a bad byte fails its record and is not replaced.
fn other_than_utf8(charset: Option<Charset>) -> Option<&'static Encoding> {
    charset.map(|charset| charset.0).filter(|encoding| *encoding != UTF_8)
}

pub fn decode(raw: Bytes, charset: Option<Charset>) -> Bytes {
    match other_than_utf8(charset).or(Encoding::for_bom(&raw).map(|(encoding, _)| encoding)) {
        Some(encoding) => encoding.decode(&raw).0.into_owned().into(),
        None => raw,
    }
}

pub fn decoding(raw: impl Read + Send, charset: Option<Charset>) -> impl Read + Send {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(other_than_utf8(charset)).bom_override(true).utf8_passthru(true).strip_bom(true).build(raw)
}
