//! `weirgate queue`.

use std::io::Write;

use anyhow::{Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Subcommand;
use serde_json::Value;
use weirgate_core::Text;
use weirgate_core::monitor::printable;
use weirgate_core::record::{ERROR, FAILED_IN};

use super::door::Door;
use super::{counted, print_json, status, table};
use crate::commands::{Command, Moved, QueuedRecord, Records, Selection, Status, WrongCall, is_dead_letters};

const PEEKED_CHARS: usize = 300;

#[derive(Subcommand)]
pub enum Action {
    /// List the queues, with their depth and age
    List,
    /// Show the oldest records of a queue, and leave them there
    Peek {
        #[command(flatten)]
        selection: Selection,
        /// How many at most
        #[arg(short = 'n', long, default_value_t = 10)]
        limit: usize,
    },
    /// Write a queue's records to standard output as JSON Lines, and leave them there
    Export(Selection),
    /// Feed dead letters to the processors they failed in again, or any queue's records to another processor
    Retry {
        #[command(flatten)]
        selection: Selection,
        /// The processor that gets them
        #[arg(long, value_name = "PROCESSOR")]
        to: Option<Text>,
    },
    /// Delete a queue's records for good
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Really delete them; without this, only say how many there are
        #[arg(long)]
        yes: bool,
    },
}

impl Action {
    pub async fn run(self, door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
        let (command, verb) = match self {
            Self::List => {
                let status: Status = door.call(Command::Status).await?;
                return if json { print_json(out, &status.queues) } else { status::print_queues(&status, out) };
            }
            Self::Peek { selection, limit } => return peek(door, &selection, limit, json, out).await,
            Self::Export(selection) => {
                let visit = async |door: &mut Door, from, record| export(door, &selection, from, record, out).await;
                return each(door, &selection, usize::MAX, visit).await;
            }
            Self::Purge { selection, yes: false } => {
                let mut count = 0;
                each(door, &selection, usize::MAX, async |_, _, _| {
                    count += 1;
                    Ok(())
                })
                .await?;
                let what = format!("{} from {}", counted(count, "record"), selection.queue);
                bail!(WrongCall(format!("this would delete {what} for good; add --yes to do it")));
            }
            Self::Purge { selection, yes: true } => (Command::QueuePurge { selection }, "deleted"),
            Self::Retry { selection, to } => (Command::QueueRetry { selection, to }, "queued again"),
        };
        let moved: Moved = door.call(command).await?;
        if json {
            return print_json(out, &moved);
        }
        writeln!(out, "{} {verb}", counted(moved.records, "record"))?;
        moved
            .left
            .iter()
            .try_for_each(|(why, count)| Ok(writeln!(out, "{} left: {}", counted(*count, "record"), printable(why))?))
    }
}

/// Visits the matching records that are in the queue when it starts, each with the offset of its page.
async fn each(
    door: &mut Door,
    selection: &Selection,
    mut limit: usize,
    mut visit: impl AsyncFnMut(&mut Door, u64, QueuedRecord) -> Result<()>,
) -> Result<()> {
    let (mut from, mut end) = (0, u64::MAX);
    while limit > 0 && from < end {
        let page: Records = door.call(Command::QueueRead { selection: selection.clone(), from, limit }).await?;
        (end, limit) = (end.min(page.end), limit.saturating_sub(page.records.len()));
        for record in page.records {
            visit(door, from, record).await?;
        }
        from = page.next;
    }
    Ok(())
}

async fn peek(door: &mut Door, selection: &Selection, limit: usize, json: bool, out: &mut impl Write) -> Result<()> {
    let mut records = Vec::new();
    each(door, selection, limit, async |_, _, record| {
        records.push(record);
        Ok(())
    })
    .await?;
    if json {
        return print_json(out, &records);
    }
    if records.is_empty() {
        writeln!(out, "no such records in {}", selection.queue)?;
    }
    for record in records {
        print_record(record, is_dead_letters(&selection.queue), PEEKED_CHARS, out)?;
        writeln!(out)?;
    }
    Ok(())
}

/// Each line but the reason is cut at `most` characters.
pub fn print_record(record: QueuedRecord, is_dead: bool, most: usize, out: &mut impl Write) -> Result<()> {
    let mut attributes: serde_json::Map<String, Value> = weirgate_core::json::read(record.attributes.get())?;
    let mut line = |label: &str, text: &str| {
        let shown = table::abridged(text, if label == "reason" { usize::MAX } else { most });
        writeln!(out, "{label:>10}  {}", printable(&shown))
    };
    line("id", &format!("{}, received {:.3}", record.id, record.time))?;
    for (label, name) in [("failed in", FAILED_IN), ("reason", ERROR)].iter().filter(|_| is_dead) {
        line(label, attributes.shift_remove(*name).unwrap_or_default().as_str().unwrap_or_default())?;
    }
    if !attributes.is_empty() {
        line("attributes", &Value::Object(attributes).to_string())?;
    }
    match (record.content, record.content_base64, record.content_file) {
        (Some(content), ..) => {
            line("content", &weirgate_core::json::read(content.get()).unwrap_or(content.to_string()))?
        }
        (_, Some(base64), _) => line("base64", &base64)?,
        (.., file) => line("file", &file.unwrap_or_default().to_string_lossy())?,
    }
    Ok(())
}

/// Large content is streamed into the line, so that an export is complete in itself. It comes through the door, as
/// its file may be on another machine.
async fn export(
    door: &mut Door,
    queue: &Selection,
    from: u64,
    mut record: QueuedRecord,
    out: &mut impl Write,
) -> Result<()> {
    let is_large = record.content_file.take().is_some();
    let line = serde_json::to_string(&record)?;
    if !is_large {
        return Ok(writeln!(out, "{line}")?);
    }
    write!(out, "{},\"content_base64\":\"", line.strip_suffix('}').unwrap_or_default())?;
    let (selection, mut at) = (Selection { ids: vec![record.id], ..queue.clone() }, 0);
    loop {
        let piece: String = door.call(Command::QueueContent { selection: selection.clone(), from, at }).await?;
        if piece.is_empty() {
            return Ok(writeln!(out, "\"}}")?);
        }
        at += STANDARD.decode(&piece)?.len() as u64;
        out.write_all(piece.as_bytes())?;
    }
}
