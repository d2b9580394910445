//! NiFi's FlowFile v3 stream. Each file is `NiFiFF3`, a count of attributes, each key and value with its length, a
//! 64-bit length and the content. Numbers are big-endian. A count or length has 16 bits, or `FF FF` and then 32.

use std::io::{self, BufRead, ErrorKind, Read};

use weirgate_core::{Content, Map, Record, Text, Value};

pub const MEDIA_TYPE: &str = "application/flowfile-v3";
const MAGIC: &[u8; 7] = b"NiFiFF3";
const MAX_ATTRIBUTES: usize = 1024;
const MAX_ATTRIBUTE_BYTES: usize = 1 << 20;
/// NiFi replaces `uuid`, so a record's id and time travel under these.
const ID: &str = "weirgate.id";
const TIME: &str = "weirgate.time";

/// The record's attributes, and those that NiFi goes by.
pub fn attributes_of(record: &Record) -> Map {
    let mut attributes = record.attributes.clone();
    let id = Value::from(record.id.to_string());
    if attributes.get("filename").is_none() {
        attributes.insert("filename", record.attributes.get("file").unwrap_or(&id).clone());
    }
    if matches!(record.content, Content::Value(_)) {
        attributes.insert("mime.type", "application/json");
    } else if let (None, Some(media_type)) = (attributes.get("mime.type"), record.attributes.get(crate::CONTENT_TYPE)) {
        attributes.insert("mime.type", media_type.clone());
    }
    attributes.insert(ID, id);
    attributes.insert(TIME, record.time);
    attributes
}

/// Appends all that comes before the content.
pub fn write_head(attributes: &Map, content_bytes: u64, out: &mut Vec<u8>) {
    out.extend(MAGIC);
    write_length(attributes.len(), out);
    let mut shown = String::new();
    for (key, value) in attributes.entries() {
        shown.clear();
        value.write_text(&mut shown);
        for text in [key.as_str(), &shown] {
            write_length(text.len(), out);
            out.extend(text.as_bytes());
        }
    }
    out.extend(content_bytes.to_be_bytes());
}

fn write_length(length: usize, out: &mut Vec<u8>) {
    out.extend((length.min(0xFFFF) as u16).to_be_bytes());
    if length >= 0xFFFF {
        out.extend((length as u32).to_be_bytes());
    }
}

/// Reads the next file's attributes and the length of its content, or nothing at the end of the stream.
pub fn read_head(stream: &mut impl BufRead) -> io::Result<Option<(Map, u64)>> {
    if stream.fill_buf()?.is_empty() {
        return Ok(None);
    }
    if read_array(stream)? != *MAGIC {
        return Err(io::Error::new(ErrorKind::InvalidData, "this is no FlowFile v3 stream: `NiFiFF3` is missing"));
    }
    let too_large = || {
        let message = format!("a FlowFile may have {MAX_ATTRIBUTES} attributes, of 1 MiB in all");
        io::Error::new(ErrorKind::FileTooLarge, message)
    };
    let count = Some(read_length(stream)?).filter(|count| *count <= MAX_ATTRIBUTES).ok_or_else(too_large)?;
    let mut room = MAX_ATTRIBUTE_BYTES;
    let mut read_text = || {
        let length = read_length(stream)?;
        room = room.checked_sub(length).ok_or_else(too_large)?;
        let mut bytes = vec![0; length];
        fill(stream, &mut bytes)?;
        Text::from_utf8(bytes).map_err(|_| io::Error::new(ErrorKind::InvalidData, "a FlowFile attribute is not UTF-8"))
    };
    let entries = (0..count).map(|_| Ok((read_text()?, read_text()?.into()))).collect::<io::Result<_>>()?;
    Ok(Some((Map::from_entries(entries), u64::from_be_bytes(read_array(stream)?))))
}

pub fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the stream ends in the middle of a FlowFile")
}

fn read_length(stream: &mut impl Read) -> io::Result<usize> {
    Ok(match u16::from_be_bytes(read_array(stream)?) {
        0xFFFF => u32::from_be_bytes(read_array(stream)?) as usize,
        short => short.into(),
    })
}

fn read_array<const BYTES: usize>(stream: &mut impl Read) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    fill(stream, &mut bytes).map(|()| bytes)
}

fn fill(stream: &mut impl Read, bytes: &mut [u8]) -> io::Result<()> {
    stream.read_exact(bytes).map_err(|error| if error.kind() == ErrorKind::UnexpectedEof { cut_short() } else { error })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(value: &str) -> (Map, Vec<u8>) {
        let (attributes, mut bytes) = (Map::from_iter([("a", value)]), Vec::new());
        write_head(&attributes, 2, &mut bytes);
        (attributes, bytes)
    }

    #[test]
    fn a_head_has_the_bytes_that_nifi_expects() {
        assert_eq!(head("b").1, b"NiFiFF3\0\x01\0\x01a\0\x01b\0\0\0\0\0\0\0\x02");
    }

    #[test]
    fn a_length_takes_the_long_form_from_65535_up() {
        for (length, written) in [(65_534, &[0xFF, 0xFE][..]), (65_535, &[0xFF, 0xFF, 0, 0, 0xFF, 0xFF])] {
            let (attributes, bytes) = head(&"x".repeat(length));
            assert!(bytes[12..].starts_with(written));
            assert_eq!(read_head(&mut &bytes[..]).unwrap(), Some((attributes, 2)));
        }
    }

    #[test]
    fn a_head_that_is_cut_short_or_claims_too_much_is_refused() {
        let bytes = head("b").1;
        for length in 1..bytes.len() {
            assert_eq!(read_head(&mut &bytes[..length]).unwrap_err().kind(), ErrorKind::InvalidData);
        }
        for huge in [&b"NiFiFF3\xFF\xFF\xFF\xFF\xFF\xFF"[..], b"NiFiFF3\0\x01\xFF\xFF\xFF\xFF\xFF\xFF"] {
            assert_eq!(read_head(&mut &huge[..]).unwrap_err().kind(), ErrorKind::FileTooLarge);
        }
    }
}
