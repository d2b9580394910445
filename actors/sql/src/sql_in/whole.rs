//! Reads all rows once: in ranges of the key, or where there is none, in whatever order they come.

use anyhow::{Result, ensure};
use weirgate_core::Value;

use super::lane::{Lane, Range, Reader, hash_of};
use super::selection::Selection;
use crate::drivers::Database;
use crate::statement::Dialect;

/// The first lane has no floor and the last no end, so together they cover any row.
pub fn split(selection: &Selection, channels: u8, database: &mut Database) -> Result<Vec<Lane>> {
    let mut bounds =
        if channels > 1 && !selection.order.is_empty() { bounds(selection, channels, database)? } else { Vec::new() };
    bounds.dedup();
    let floors = [Vec::new()].into_iter().chain(bounds.clone());
    let ranges = floors.zip(bounds.into_iter().chain([Vec::new()]));
    Ok((0..)
        .zip(ranges)
        .map(|(number, (floor, until))| Lane { floor, until, ..Lane::new(number, selection) })
        .collect())
}

/// An integer key is cut into equal ranges, which costs nothing. Any other is cut by counting rows.
fn bounds(selection: &Selection, channels: u8, database: &mut Database) -> Result<Vec<Vec<Value>>> {
    let (first, mut ends) = (selection.ordered(0), Vec::new());
    for direction in ["ASC", "DESC"] {
        let end = selection.range(&first, &[], &[]).then(&format!(" ORDER BY {first} {direction} LIMIT 1"));
        ends.extend(database.first_row(&end)?.into_iter().flatten());
    }
    if let ([Value::Int(least), Value::Int(most)], 1) = (&ends[..], selection.order.len()) {
        let (least, span) = (i128::from(*least), i128::from(*most) - i128::from(*least));
        return Ok((1..channels)
            .map(|at| vec![(least + span * i128::from(at) / i128::from(channels)).into()])
            .collect());
    }
    let counted = database.first_row(&selection.range("count(*)", &[], &[]))?;
    let share = counted.and_then(|row| row[0].as_integer()).unwrap_or_default() as u64 / u64::from(channels);
    // Each is found from the one above it, so they stay in order while the table changes.
    let mut bounds: Vec<Vec<Value>> = Vec::new();
    for _ in 1..channels {
        let above = bounds.last().map_or(&[][..], Vec::as_slice);
        bounds.extend(database.first_row(&selection.place_from_end(share, &[], above))?);
    }
    bounds.reverse();
    Ok(bounds)
}

/// Where a read without a key cannot resume, it starts over if it `may_repeat` rows.
pub fn read(lane: &mut Lane, reader: &mut Reader, selection: &Selection, may_repeat: bool) -> Result<()> {
    if !selection.order.is_empty() {
        lane.scan(reader, selection, &lane.until.clone(), Range::Settled)?;
    } else if !read_unordered(lane, reader, selection)? {
        ensure!(
            may_repeat,
            "the read cannot resume: it has no key, and its first {} rows are not those that were read before; \
             run the job with --restart, and set `key`",
            lane.count
        );
        *lane = Lane::new(lane.number, selection);
        read_unordered(lane, reader, selection)?;
    }
    lane.is_done = true;
    lane.send(reader.outlet)
}

/// Passes over the rows that were read before. False if they are not the same ones.
fn read_unordered(lane: &mut Lane, reader: &mut Reader, selection: &Selection) -> Result<bool> {
    if reader.database.dialect == Dialect::Postgres {
        // Parallel workers give their rows in another order each time.
        reader.database.script("SET max_parallel_workers_per_gather = 0")?;
    }
    let (mut to_skip, mut skipped) = (lane.count, 0_u64);
    let expected = lane.digest;
    reader.database.stream(&selection.rows(&[], &[]), &mut |mut row| {
        let too_large = selection.limit.judge(&mut row);
        let hash = hash_of(&row);
        if to_skip > 0 {
            (to_skip, skipped) = (to_skip - 1, skipped.wrapping_add(hash));
            return Ok(to_skip > 0 || skipped == expected);
        }
        (lane.count, lane.digest) = (lane.count + 1, lane.digest.wrapping_add(hash));
        if reader.outlet.add(selection.limit.pass(row, selection.shown, too_large)) {
            lane.send(reader.outlet)?;
            reader.outlet.wait_for_room(None);
        }
        Ok(true)
    })?;
    Ok(to_skip == 0 && skipped == expected)
}
