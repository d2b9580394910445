//! Replaces a damaged database with a new one that holds every row still readable, under the same offsets.
//!
//! The new file is complete and synced before the old one moves, so a crash at any step loses nothing more.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

use crate::damage::Damage;
use crate::database::{self, Database, FILE_NAME, Write};
use crate::folder::sync_folder;
use crate::{Quota, failpoint};

const DRAFT_NAME: &str = "salvaged.db";
const ROWS_A_COMMIT: u64 = 64;

/// Finishes a replacement that a crash cut short between its two renames.
pub fn resume(folder: &Path) -> std::io::Result<()> {
    if !folder.join(FILE_NAME).exists() && folder.join(DRAFT_NAME).exists() {
        fs::rename(folder.join(DRAFT_NAME), folder.join(FILE_NAME))?;
        sync_folder(folder)?;
    }
    Ok(())
}

/// The database must be closed.
pub fn replace(folder: &Path, quota: &Quota, damage: &Damage, cause: &str) -> Result<()> {
    let (path, draft) = (folder.join(FILE_NAME), folder.join(DRAFT_NAME));
    let log_of = |database: &Path| database.with_extension("db-wal");
    _ = (fs::remove_file(&draft), fs::remove_file(log_of(&draft)));
    let (fresh, _) = Database::open(Some(&draft), quota).context("cannot create a new database")?;
    let outcome = match copy_all(&path, &fresh) {
        Ok((rows, 0)) => format!("all {rows} rows that could be found were saved"),
        Ok((rows, gaps)) => format!("{rows} rows were saved, and the records in {gaps} unreadable stretches are lost"),
        Err(error) => format!("its records are lost, except any copied before this: {error}"),
    };
    _ = fresh.0.execute_batch("COMMIT");
    fresh.checkpoint().context("cannot write the new database")?;
    drop(fresh);
    failpoint::reach("salvage.before_move")?;
    let aside = damage.place_for(FILE_NAME)?;
    _ = fs::rename(log_of(&path), log_of(&aside));
    fs::rename(&path, &aside)?;
    damage.report(&format!("the database was damaged ({cause}) and is set aside as {}; {outcome}", aside.display()));
    failpoint::reach("salvage.after_move")?;
    Ok(resume(folder)?)
}

/// Gives how many rows were copied, and how many stretches could not be read.
fn copy_all(path: &Path, fresh: &Database) -> database::Result<(u64, u64)> {
    let old = Database(Connection::open(path)?);
    // A writable schema makes SQLite read a file that is shorter than its header says.
    old.0.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON")?;
    let mut copier = Copier { old: &old.0, fresh: &fresh.0, rows: 0, gaps: 0 };
    fresh.0.execute_batch("BEGIN")?;
    for queue in old.queues()? {
        fresh.write(&Write::Create(queue.clone()))?;
        copier.copy_queue(&database::table(&queue))?;
    }
    if !copier.copy("state", "")?.1 {
        copier.gaps += 1;
        copier.copy("state", "ORDER BY owner DESC, key DESC")?;
    }
    Ok((copier.rows, copier.gaps))
}

struct Copier<'a> {
    old: &'a Connection,
    fresh: &'a Connection,
    rows: u64,
    gaps: u64,
}

impl Copier<'_> {
    /// Reads up to a damaged page, finds a readable row past it by doubling steps, and reads back from there.
    fn copy_queue(&mut self, table: &str) -> database::Result<()> {
        let mut from = 0;
        loop {
            let (last, reached_end) = self.copy(table, &format!("WHERE first >= {from} ORDER BY first"))?;
            if reached_end {
                return Ok(());
            }
            self.gaps += 1;
            let stuck = last.map_or(from, |last| last.max(from));
            let is_readable = |id: &i64| {
                let sql =
                    format!("SELECT count(body || '') FROM (SELECT body FROM {table} WHERE first >= {id} LIMIT 1)");
                self.old.query_row(&sql, [], |_| Ok(())).is_ok()
            };
            let mut probes = (1..48).map(|power| stuck.saturating_add(1 << power));
            let Some(beyond) = probes.find(is_readable).filter(|beyond| *beyond > from) else { return Ok(()) };
            self.copy(table, &format!("WHERE first < {beyond} AND first > {stuck} ORDER BY first DESC"))?;
            from = beyond;
        }
    }

    /// Copies until the old database fails. Gives the last row id, and whether it got to the end.
    fn copy(&mut self, table: &str, choice: &str) -> database::Result<(Option<i64>, bool)> {
        let Ok(mut select) = self.old.prepare(&format!("SELECT * FROM {table} {choice}")) else {
            return Ok((None, false));
        };
        let columns = select.column_count();
        let mut insert =
            self.fresh.prepare(&format!("REPLACE INTO {table} VALUES ({})", vec!["?"; columns].join(",")))?;
        let (mut rows, mut last) = (select.query([])?, None);
        loop {
            let row = match rows.next() {
                Ok(Some(row)) => row,
                end => return Ok((last, end.is_ok())),
            };
            let values = (0..columns).map(|at| row.get(at)).collect::<Result<Vec<Value>, _>>();
            let Some(values) = values.ok().filter(|values| is_sound(values)) else {
                self.gaps += 1;
                continue;
            };
            last = row.get(0).ok();
            insert.execute(params_from_iter(values))?;
            self.rows += 1;
            if self.rows.is_multiple_of(ROWS_A_COMMIT) {
                self.fresh.execute_batch("COMMIT; BEGIN")?;
            }
        }
    }
}

/// Whether a row's columns have the types that reading it needs. Its body has a checksum of its own.
fn is_sound(values: &[Value]) -> bool {
    use Value::{Blob, Integer, Null, Text};
    const COUNTS: i64 = u32::MAX as i64;
    const OFFSETS: i64 = 1 << 60;
    matches!(
        values,
        [Text(_), Text(_), _]
            | [
                Integer(0..OFFSETS),
                Integer(0..COUNTS),
                Integer(_),
                Integer(0..OFFSETS),
                Integer(0..OFFSETS),
                Null | Blob(_),
                _
            ]
    )
}
