//! Bytes and bits. Text counts as its UTF-8 bytes, since a binary payload that happens to be valid is read as text.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};

use super::{Applied, word};
use crate::Value;

const MOST_BITS: u32 = 64;

/// Bytes, text, or a list of numbers from 0 to 255 and of further bytes.
pub fn bytes_of(value: &Value) -> Result<Cow<'_, [u8]>, String> {
    match value {
        Value::Bytes(bytes) => Ok(bytes[..].into()),
        Value::Text(text) => Ok(text.as_bytes().into()),
        Value::List(items) => {
            let mut joined = Vec::with_capacity(items.len());
            for item in items.iter() {
                match item.as_integer() {
                    Some(number) => joined.push(u8::try_from(number).map_err(|_| format!("{number} is no byte"))?),
                    None => joined.extend_from_slice(&bytes_of(item)?),
                }
            }
            Ok(joined.into())
        }
        other => Err(format!("bytes or text are needed here, not {}", other.kind())),
    }
}

pub fn text(value: &Value, arguments: &[Value]) -> Applied {
    let named = |label: &str| Encoding::for_label(label.as_bytes()).ok_or(format!("`{label}` is no known encoding"));
    let (encoding, bytes) = (arguments.first().map_or(Ok(UTF_8), |label| named(word(label)?))?, bytes_of(value)?);
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
    text.map(|text| text.as_ref().into()).ok_or_else(|| format!("the bytes are not {}", encoding.name()))
}

pub fn hex(bytes: &[u8]) -> Value {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect::<String>().into()
}

pub fn from_hex(text: &str) -> Applied {
    let letters =
        text.strip_prefix("0x").unwrap_or(text).chars().filter(|it| !it.is_whitespace() && !":-".contains(*it));
    let digits: Option<Vec<_>> = letters.map(|letter| letter.to_digit(16)).collect();
    let digits =
        digits.filter(|it| it.len() % 2 == 0).ok_or_else(|| format!("`{text:.40}` is not pairs of hex digits"))?;
    Ok(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect::<Bytes>().into())
}

/// Either alphabet, with or without padding.
pub fn from_base64(text: &str) -> Applied {
    let plain = text.replace('-', "+").replace('_', "/").replace(['\r', '\n'], "");
    let bytes = STANDARD_NO_PAD.decode(plain.trim_end_matches('='));
    bytes.map(|bytes| Bytes::from(bytes).into()).map_err(|_| format!("`{text:.40}` is not Base64"))
}

/// A number's form, written like `i16le`.
struct Layout {
    kind: u8,
    bytes: usize,
    is_little_endian: bool,
}

impl Layout {
    fn of(name: &str) -> Result<Self, String> {
        let bare = name.strip_suffix("le").or(name.strip_suffix("be")).unwrap_or(name);
        let layout = |kind: &u8, bytes| Ok(Self { kind: *kind, bytes, is_little_endian: name.ends_with("le") });
        match bare.as_bytes().split_first() {
            Some((kind @ (b'u' | b'i'), b"8")) => layout(kind, 1),
            Some((kind @ (b'u' | b'i'), b"16")) => layout(kind, 2),
            Some((kind @ (b'u' | b'i'), b"24")) => layout(kind, 3),
            Some((kind @ (b'u' | b'i' | b'f'), b"32")) => layout(kind, 4),
            Some((kind @ (b'u' | b'i' | b'f'), b"64")) => layout(kind, 8),
            _ => Err(format!("`{name}` is no type like u8, i16le, u32be or f32le")),
        }
    }
}

pub fn unpack(value: &Value, arguments: &[Value]) -> Applied {
    let (name, bytes) = (word(&arguments[0])?, bytes_of(value)?);
    let (layout, offset) = (Layout::of(name)?, arguments.get(1).map_or(Ok(0), integer)?);
    let part = usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..)?.get(..layout.bytes));
    let part = part.ok_or_else(|| format!("{} bytes hold no {name} at offset {offset}", bytes.len()))?;
    let push = |raw: u64, byte: &u8| raw << 8 | u64::from(*byte);
    let raw = if layout.is_little_endian { part.iter().rev().fold(0, push) } else { part.iter().fold(0, push) };
    Ok(match (layout.kind, layout.bytes) {
        (b'f', 4) => Value::from_f32(f32::from_bits(raw as u32)),
        (b'f', _) => f64::from_bits(raw).into(),
        (b'i', bytes) => signed(raw.into(), 8 * bytes as u32).into(),
        _ => raw.into(),
    })
}

pub fn pack(value: &Value, name: &str) -> Applied {
    let layout = Layout::of(name)?;
    let float = || value.as_float().ok_or_else(|| format!("a number is needed here, not {}", value.kind()));
    let raw = match (layout.kind, 8 * layout.bytes as u32) {
        (b'f', 32) => (float()? as f32).to_bits().into(),
        (b'f', _) => float()?.to_bits(),
        (kind, bits) => {
            let (number, least) = (integer(value)?, if kind == b'i' { -(1 << (bits - 1)) } else { 0 });
            let fits = (least..least + (1 << bits)).contains(&number);
            fits.then_some(number as u64).ok_or_else(|| format!("{number} does not fit in {name}"))?
        }
    };
    let mut bytes = raw.to_le_bytes()[..layout.bytes].to_vec();
    if !layout.is_little_endian {
        bytes.reverse();
    }
    Ok(Bytes::from(bytes).into())
}

/// A float counts where it is whole, as after `round`.
pub fn integer(value: &Value) -> Result<i128, String> {
    let whole = || value.as_float().filter(|it| it.fract() == 0.0 && it.abs() < 2e19).map(|it| it as i128);
    value.as_integer().or_else(whole).ok_or_else(|| format!("`{:.40}` is not a whole number", value.to_string()))
}

pub fn shift(bits: &Value) -> Result<u32, String> {
    let count = u32::try_from(integer(bits)?).ok().filter(|count| *count <= MOST_BITS);
    count.ok_or_else(|| format!("{bits} is not a number of bits from 0 to {MOST_BITS}"))
}

pub fn bit_field(value: &Value, lowest: &Value, count: &Value) -> Result<i128, String> {
    Ok((integer(value)? >> shift(lowest)?) & ((1 << shift(count)?) - 1))
}

/// The two's complement reading of a number that fits in `bits`.
pub fn signed(raw: i128, bits: u32) -> i128 {
    if raw * 2 >= 1 << bits { raw - (1 << bits) } else { raw }
}

/// As Modbus has it.
pub fn crc16(bytes: &[u8]) -> u16 {
    let step = |crc: u16, _| if crc & 1 == 1 { crc >> 1 ^ 0xA001 } else { crc >> 1 };
    bytes.iter().fold(0xFFFF, |crc, byte| (0..8).fold(crc ^ u16::from(*byte), step))
}
