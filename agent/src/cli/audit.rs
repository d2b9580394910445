//! `weirgate audit`.

use std::io::Write;

use anyhow::Result;
use weirgate_core::monitor::printable;

use super::door::Door;
use super::print_json;
use crate::commands::{Change, Command, in_words};

pub async fn show(door: &mut Door, limit: usize, json: bool, out: &mut impl Write) -> Result<()> {
    let changes: Vec<Change> = door.call(Command::Audit { limit }).await?;
    if json {
        return print_json(out, &changes);
    }
    if changes.is_empty() {
        writeln!(out, "nobody has changed anything")?;
    }
    for Change { time, who, what, succeeded, outcome } in changes {
        let [who, what, outcome] = [who, in_words(&what), in_words(&outcome)].map(|text| printable(&text));
        let (verdict, colon) = (if succeeded { "done" } else { "FAILED" }, if outcome.is_empty() { "" } else { ": " });
        writeln!(out, "{time:.0} {who}: {what}\n  {verdict}{colon}{outcome}")?;
    }
    Ok(())
}
