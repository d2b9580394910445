//! Who changed what, through whichever door: one JSON line each in the data folder.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weirgate_core::{Timestamp, json};

const FILE_NAME: &str = "audit.jsonl";
/// At this size the file becomes `audit.jsonl.1`, replacing the one before.
const MAX_BYTES: u64 = 128 << 10;
const MAX_TEXT_BYTES: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// A token's name and its address, a local user, or a fleet's key.
    pub who: String,
    /// The command and its arguments. A flow's text is left out, as it may hold a password.
    pub what: String,
    pub succeeded: bool,
    /// The answer, or the error.
    pub outcome: String,
}

pub const LOCAL_USER: &str = "local user ";

pub fn local_user(uid: u32) -> String {
    format!("{LOCAL_USER}{uid}")
}

/// Commands and answers are kept as JSON, and errors and pushes as sentences.
pub fn in_words(text: &str) -> String {
    let Ok(mut value) = json::read::<Value>(text) else { return text.into() };
    let command = value.as_object_mut().and_then(|keys| keys.shift_remove("command"));
    match (command.map(|name| spell_out(&name).replace('_', " ")), spell_out(&value)) {
        (None, all) => all,
        (Some(command), arguments) if arguments.is_empty() => command,
        (Some(command), arguments) => format!("{command} ({arguments})"),
    }
}

/// Leaves out what is unset or empty, and the keys that only group others.
fn spell_out(value: &Value) -> String {
    let entry = |(key, value): (&String, &Value)| match spell_out(value) {
        text if text.is_empty() || key == "selection" || key == "filter" || key == "difference" => text,
        text if value.is_object() => format!("{key}: ({text})"),
        text => format!("{key}: {text}"),
    };
    let (mut parts, separator): (Vec<_>, _) = match value {
        Value::Null | Value::Bool(false) => return String::new(),
        Value::String(text) => return text.clone(),
        Value::Array(items) => (items.iter().map(spell_out).collect(), ", "),
        Value::Object(keys) => (keys.iter().map(entry).collect(), "; "),
        other => return other.to_string(),
    };
    parts.retain(|part| !part.is_empty());
    parts.join(separator)
}

pub struct Audit {
    /// `None` when everything is kept in memory.
    path: Option<PathBuf>,
    in_memory: RefCell<[Vec<u8>; 2]>,
}

impl Audit {
    pub fn new(folder: Option<&Path>) -> Self {
        Self { path: folder.map(|folder| folder.join(FILE_NAME)), in_memory: RefCell::default() }
    }

    /// A full disk must not keep an operator from making room, so a failure to write is only logged.
    pub fn record(&self, who: &str, what: &str, outcome: Result<&str, &str>) {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        let (succeeded, outcome) = (outcome.is_ok(), cut(outcome.unwrap_or_else(|error| error)));
        let change = Change { time: Timestamp::now(), who: cut(who), what: cut(what), succeeded, outcome };
        let line = serde_json::to_string(&change).expect("it is plain text") + "\n";
        let Some(path) = &self.path else {
            let [older, newer] = &mut *self.in_memory.borrow_mut();
            if newer.len() as u64 >= MAX_BYTES {
                *older = std::mem::take(newer);
            }
            return newer.extend(line.bytes());
        };
        if let Err(error) = append(path, &line) {
            tracing::error!("cannot write to {}: {error}; the entry was {line}", path.display());
        }
    }

    /// Newest first.
    pub fn latest(&self, limit: usize) -> Vec<Change> {
        let files = match &self.path {
            Some(path) => [&older(path), path].map(|path| fs::read(path).unwrap_or_default()),
            None => self.in_memory.borrow().clone(),
        };
        let lines = files.iter().flat_map(|file| file.split(|byte| *byte == b'\n')).rev();
        lines.filter_map(|line| serde_json::from_slice(line).ok()).take(limit).collect()
    }
}

fn older(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

fn append(path: &Path, line: &str) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| file.len() >= MAX_BYTES) {
        fs::rename(path, older(path))?;
    }
    let mut file = File::options().create(true).read(true).append(true).mode(0o600).open(path)?;
    // A power cut may have left half a line, which must not spoil this one.
    let mut last = *b"\n";
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    file.write_all([if last == *b"\n" { "" } else { "\n" }, line].concat().as_bytes())?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_bounded_and_a_torn_line_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE_NAME), "{\"time\":").unwrap();
        for audit in [Audit::new(Some(folder.path())), Audit::new(None)] {
            audit.record("ana", "first", Err("no"));
            assert!(matches!(&audit.latest(10)[..], [Change { succeeded: false, .. }]));
            (0..400).for_each(|number| audit.record("ana", &number.to_string(), Ok(&"é".repeat(900))));
            let kept: Vec<u32> = audit.latest(1000).iter().map(|change| change.what.parse().unwrap()).collect();
            assert!((100..300).contains(&kept.len()) && kept.iter().copied().eq((0..400).rev().take(kept.len())));
        }
    }
}
