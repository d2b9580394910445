//! Figures and columns for a terminal.

use std::io::{self, Write};

use weirgate_core::Timestamp;
use weirgate_core::monitor::printable;

/// The first `left` columns are text, and the rest figures.
pub fn print(out: &mut impl Write, heading: &[&str], left: usize, rows: Vec<Vec<String>>) -> io::Result<()> {
    // Any cell may have come from a remote device.
    let rows = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>());
    let rows: Vec<Vec<_>> = std::iter::once(heading.iter().map(|&title| title.into()).collect()).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    for row in &rows {
        let pad = |(column, (cell, &width)): (usize, (&String, _))| match column < left {
            true => format!("{cell:<width$}"),
            false => format!("{cell:>width$}"),
        };
        writeln!(out, "{}", row.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// The first `most` characters, with a mark if there were more.
pub fn abridged(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// With commas between thousands.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// In its two largest units.
pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0..10 => format!("{seconds:.1}s"),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3600 => format!("{}m {}s", whole / 60, whole % 60),
        whole @ 3600..86_400 => format!("{}h {}m", whole / 3600, whole / 60 % 60),
        whole => format!("{}d {}h", whole / 86_400, whole / 3600 % 24),
    }
}

pub fn age(then: Timestamp, now: Timestamp) -> String {
    duration(now.duration_since(then).as_secs_f64().max(0.0))
}
