//! The JSON Lines that an `exec` program reads and writes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use weirgate_core::{Content, Record, Value, json};

use crate::transforms::extensions::{Emission, MAX_BYTES, parse_emitted, too_much};

/// Appends the line for one record.
pub fn write_request(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let (key, content) = match &record.content {
        Content::Value(value) => ("value", value.clone()),
        other => {
            let bytes = other.to_bytes(MAX_BYTES.0).map_err(|error| error.to_string())?;
            str::from_utf8(&bytes).map_or_else(|_| ("base64", bytes.clone().into()), |text| ("text", text.into()))
        }
    };
    let parts = [
        ("id", record.id.to_string().into()),
        ("time", record.time.into()),
        ("attributes", record.attributes.clone().into()),
    ];
    let entries = parts.into_iter().chain([(key, content)]).map(|(key, value)| (key.into(), value));
    json::write(&weirgate_core::Map::from_distinct(entries.collect()).into(), out);
    out.push(b'\n');
    Ok(())
}

pub enum Reply {
    Emit(Emission),
    Ack,
    Fail(String),
}

/// The id that a line is about, and what it says. `None` for an empty line.
pub fn read_reply(line: &[u8], ports: &[String]) -> Result<Option<(Value, Reply)>, String> {
    if line.trim_ascii().is_empty() {
        return Ok(None);
    }
    let stray = || {
        format!(
            "it wrote `{:.60}`, which is no emit, ack or fail; logs go to standard error",
            String::from_utf8_lossy(line).trim()
        )
    };
    let reply = parse_emitted(line).map_err(|_| stray())?.ok_or_else(too_much)?;
    let Value::Map(reply) = reply else { return Err(stray()) };
    if let Some(id) = reply.get("ack") {
        return Ok(Some((id.clone(), Reply::Ack)));
    }
    if let Some(id) = reply.get("fail") {
        let reason = reply
            .get("reason")
            .map_or("the program gave no reason".into(), |reason| format!("{:.1000}", reason.to_string()));
        return Ok(Some((id.clone(), Reply::Fail(reason))));
    }
    let (id, mut emission) = (reply.get("emit").ok_or_else(stray)?, Emission::default());
    for (key, value) in reply.entries() {
        match (key.as_str(), value) {
            ("emit", _) => {}
            ("value", value) => emission.content = Some(value.clone().into()),
            ("text", Value::Text(text)) => emission.content = Some(text.as_str().into()),
            ("base64", Value::Text(text)) => {
                emission.content =
                    Some(Bytes::from(STANDARD.decode(text).map_err(|_| "its `base64` is not Base64")?).into());
            }
            ("attributes", Value::Map(attributes)) => emission.attributes = attributes.clone(),
            ("port", Value::Text(port)) => emission.set_port(port, ports)?,
            _ => {
                return Err(format!(
                    "an emit takes `value`, `text`, `base64`, `attributes` and `port`, and not `{key:.40}` as {}",
                    value.kind()
                ));
            }
        }
    }
    Ok(Some((id.clone(), Reply::Emit(emission))))
}
