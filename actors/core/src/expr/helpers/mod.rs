//! Our own filters, for times, bytes, bits and hashes. They work on our values directly. Null stays null.

pub mod binary;
#[cfg(test)]
mod tests;
pub mod time;

use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use ring::{digest, hmac};

use self::binary::{
    bit_field, bytes_of, crc16, from_base64, from_hex, hex, integer, pack, shift, signed, text, unpack,
};
use self::time::{add, floor, instant, seconds_between, strftime};
use crate::Value;

type Applied = Result<Value, String>;
type Apply = fn(&Value, &[Value]) -> Applied;

#[derive(Debug)]
pub struct Helper {
    /// Its name, and an example of its arguments.
    pub usage: &'static str,
    pub arguments: RangeInclusive<usize>,
    pub apply: Apply,
}

impl Helper {
    const fn new(usage: &'static str, arguments: RangeInclusive<usize>, apply: Apply) -> Self {
        Self { usage, arguments, apply }
    }

    pub fn name(&self) -> &'static str {
        self.usage.split('(').next().unwrap_or_default()
    }
}

pub fn find(name: &str) -> Option<&'static Helper> {
    ALL.iter().find(|helper| helper.name() == name)
}

pub static ALL: &[Helper] = &[
    Helper::new("to_time('%d.%m.%Y %H:%M', 'Europe/Berlin')", 0..=2, time::convert),
    Helper::new("unix", 0..=0, |it, _| Ok(instant(it)?.as_second().into())),
    Helper::new("unix_ms", 0..=0, |it, _| Ok(instant(it)?.as_millisecond().into())),
    Helper::new("strftime('%F %H:%M', 'Europe/Berlin')", 1..=2, strftime),
    Helper::new("add_time('-5m')", 1..=1, |it, with| add(instant(it)?, word(&with[0])?)),
    Helper::new("floor_time('15m')", 1..=1, |it, with| floor(instant(it)?, word(&with[0])?)),
    Helper::new("seconds_since(attr.time)", 1..=1, |it, with| Ok(seconds_between(instant(&with[0])?, instant(it)?))),
    Helper::new("bytes", 0..=0, |it, _| Ok(Bytes::from(bytes_of(it)?.into_owned()).into())),
    Helper::new("text('windows-1252')", 0..=1, text),
    Helper::new("hex", 0..=0, |it, _| match it.as_integer() {
        Some(number @ 0..) => Ok(format!("{number:x}").into()),
        _ => Ok(hex(&bytes_of(it)?)),
    }),
    Helper::new("from_hex", 0..=0, |it, _| from_hex(word(it)?)),
    Helper::new("base64", 0..=0, |it, _| Ok(STANDARD.encode(bytes_of(it)?).into())),
    Helper::new("from_base64", 0..=0, |it, _| from_base64(word(it)?)),
    Helper::new("unpack('i16le', 2)", 1..=2, unpack),
    Helper::new("pack('u16be')", 1..=1, |it, with| pack(it, word(&with[0])?)),
    Helper::new("bit(3)", 1..=1, |it, with| Ok((bit_field(it, &with[0], &1.into())? == 1).into())),
    Helper::new("bits(4, 2)", 2..=2, |it, with| Ok(bit_field(it, &with[0], &with[1])?.into())),
    Helper::new("bit_and(0xff)", 1..=1, |it, with| Ok((integer(it)? & integer(&with[0])?).into())),
    Helper::new("bit_or(0x80)", 1..=1, |it, with| Ok((integer(it)? | integer(&with[0])?).into())),
    Helper::new("bit_xor(0xff)", 1..=1, |it, with| Ok((integer(it)? ^ integer(&with[0])?).into())),
    Helper::new("shift_left(8)", 1..=1, |it, with| {
        Ok(integer(it)?.checked_mul(1 << shift(&with[0])?).ok_or("the result is too large for an integer")?.into())
    }),
    Helper::new("shift_right(8)", 1..=1, |it, with| Ok((integer(it)? >> shift(&with[0])?).into())),
    Helper::new("signed(16)", 1..=1, |it, with| {
        Ok(signed(bit_field(it, &0.into(), &with[0])?, shift(&with[0])?).into())
    }),
    Helper::new("crc16", 0..=0, |it, _| Ok(u32::from(crc16(&bytes_of(it)?)).into())),
    Helper::new("crc32", 0..=0, |it, _| Ok(crc32fast::hash(&bytes_of(it)?).into())),
    Helper::new("hash", 0..=0, |it, _| Ok(twox_hash::XxHash3_64::oneshot(&hashed(it)).into())),
    Helper::new("sha1", 0..=0, |it, _| {
        Ok(hex(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &hashed(it)).as_ref()))
    }),
    Helper::new("sha256", 0..=0, |it, _| Ok(hex(digest::digest(&digest::SHA256, &hashed(it)).as_ref()))),
    Helper::new("hmac_sha256(vars.key)", 1..=1, |it, with| {
        Ok(hex(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &bytes_of(&with[0])?), &hashed(it)).as_ref()))
    }),
];

fn word(value: &Value) -> Result<&str, String> {
    value.as_str().ok_or_else(|| format!("text is needed here, not {}", value.kind()))
}

/// Bytes as they are, and anything else as a template shows it.
fn hashed(value: &Value) -> std::borrow::Cow<'_, [u8]> {
    match value {
        Value::Text(text) => text.as_bytes().into(),
        Value::Bytes(bytes) => bytes[..].into(),
        other => other.to_string().into_bytes().into(),
    }
}
