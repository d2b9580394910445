//! Replaces a damaged database with a new one that holds every row still readable, under the same offsets.
//!
//! The new file is complete and synced before the old one moves, so a crash at any step loses nothing more.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::types::Value;
use rusqlite::{Connection, ErrorCode, params_from_iter};

use crate::damage::Damage;
use crate::database::{self, Catalogue, Database, FILE_NAME, Fault, PAGE_BYTES, QUEUE_COLUMNS, Write};
use crate::folder::sync_folder;
use crate::pages::{self, Checksums};
use crate::{Quota, failpoint, log};

const DRAFT_NAME: &str = "salvaged.db";
const ROWS_A_COMMIT: u64 = 64;

/// Finishes a replacement that a crash cut short between its two renames.
pub fn resume(folder: &Path) -> io::Result<()> {
    if !folder.join(FILE_NAME).exists() && folder.join(DRAFT_NAME).exists() {
        fs::rename(folder.join(DRAFT_NAME), folder.join(FILE_NAME))?;
        sync_folder(folder)?;
    }
    Ok(())
}

/// The database must be closed.
pub fn replace(folder: &Path, quota: &Quota, damage: &Damage, cause: &str) -> Result<()> {
    let (path, draft) = (folder.join(FILE_NAME), folder.join(DRAFT_NAME));
    _ = (fs::remove_file(&draft), fs::remove_file(log::path_of(&draft)));
    let (fresh, _) = Database::open(Some(&draft), quota).context("cannot create a new database")?;
    let outcome = match copy_all(&path, &fresh, &draft) {
        Err(Fault::Corrupt(cause)) => format!("its records are lost, except any copied before this: {cause}"),
        // The disk is full or failing, and the next attempt may save them all.
        copied => copied.context("cannot copy the damaged database")?,
    };
    if !fresh.0.is_autocommit() {
        fresh.0.execute_batch("COMMIT").context("cannot write the new database")?;
    }
    fresh.checkpoint().context("cannot write the new database")?;
    drop(fresh);
    failpoint::reach("salvage.before_move")?;
    let aside = damage.place_for(FILE_NAME)?;
    damage.report(&format!("the database was damaged ({cause}) and is set aside as {}; {outcome}", aside.display()));
    if log::path_of(&path).exists() {
        fs::rename(log::path_of(&path), log::path_of(&aside))?;
    }
    fs::rename(&path, &aside)?;
    failpoint::reach("salvage.after_move")?;
    Ok(resume(folder)?)
}

/// Says what was saved and what is lost.
fn copy_all(path: &Path, fresh: &Database, fresh_path: &Path) -> database::Result<String> {
    let roots = match open_damaged(path, Checksums::Verified).and_then(|old| old.roots(Catalogue::Schema)) {
        Err(Fault::Corrupt(_)) => {
            fresh.checkpoint()?;
            mend_first_page(path, fresh_path)?;
            open_damaged(path, Checksums::Ignored)?.roots(Catalogue::Spare)?
        }
        roots => roots?,
    };
    let old = open_damaged(path, Checksums::Ignored)?;
    _ = old.checkpoint();
    let mut copier = Copier { old: &old.0, fresh: &fresh.0, children: read_pointer_maps(path)?, rows: 0, gaps: 0 };
    fresh.0.execute_batch("BEGIN")?;
    let is_state_whole = copier.copy("state", "state", "")?;
    if !is_state_whole {
        copier.copy("state", "state", "ORDER BY owner DESC, key DESC")?;
    }
    for (queue, root) in roots {
        fresh.write(&Write::Create(queue.clone()))?;
        copier.copy_tree(&database::table(&queue), root)?;
    }
    let of_records = match (copier.rows, copier.gaps) {
        (rows, 0) => format!("{rows} rows were saved, and what stood on a damaged page may be lost or sent again"),
        (rows, gaps) => format!("{rows} rows were saved, and the records in {gaps} unreadable places are lost"),
    };
    let of_state = "; positions or state are lost too, so records may be read or sent again";
    Ok(of_records + if is_state_whole { "" } else { of_state })
}

fn open_damaged(path: &Path, checksums: Checksums) -> database::Result<Database> {
    let old = pages::open(path, checksums)?;
    // A writable schema also makes SQLite read a file that is shorter than its header says.
    old.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON")?;
    Ok(Database(old))
}

/// The first page is rewritten most often. An empty database's leads to the state, which has the spare catalogue.
fn mend_first_page(path: &Path, empty_database: &Path) -> io::Result<()> {
    const PAGE_COUNT: std::ops::Range<usize> = 28..32;
    let mut page = [0; PAGE_BYTES as usize];
    File::open(empty_database)?.read_exact_at(&mut page, 0)?;
    // SQLite then goes by the size of the file. The checksum no longer fits, so nothing takes this for a sound page.
    page[PAGE_COUNT].fill(0);
    File::options().write(true).open(path)?.write_all_at(&page, 0)
}

/// The pages below each page of a tree. Auto-vacuum keeps every page's parent apart from the tree itself, in maps of
/// five-byte entries: on page 2, and after each run of the pages that one map describes.
fn read_pointer_maps(path: &Path) -> io::Result<HashMap<u32, Vec<u32>>> {
    const TREE_PAGE: u8 = 5;
    let (file, mut map, mut children) = (File::open(path)?, [0; PAGE_BYTES as usize], HashMap::<_, Vec<_>>::new());
    let pages = (file.metadata()?.len() / PAGE_BYTES) as u32;
    for page in (2..=pages).step_by(map.len() / 5 + 1) {
        if file.read_exact_at(&mut map, u64::from(page - 1) * PAGE_BYTES).is_ok() {
            for (child, [kind, parent @ ..]) in (page + 1..=pages).zip(map.as_chunks::<5>().0) {
                if *kind == TREE_PAGE {
                    children.entry(u32::from_be_bytes(*parent)).or_default().push(child);
                }
            }
        }
    }
    Ok(children)
}

struct Copier<'a> {
    old: &'a Connection,
    fresh: &'a Connection,
    children: HashMap<u32, Vec<u32>>,
    rows: u64,
    gaps: u64,
}

impl Copier<'_> {
    /// Has SQLite read the tree below `page` as a table. If that fails, it tries each branch, and a leaf backwards.
    fn copy_tree(&mut self, table: &str, page: u32) -> database::Result<()> {
        self.old.execute_batch(&format!(
            "BEGIN; DELETE FROM sqlite_schema;
             INSERT INTO sqlite_schema VALUES ('table', 'part', 'part', {page}, 'CREATE TABLE part {QUEUE_COLUMNS}');
             PRAGMA writable_schema = RESET; PRAGMA writable_schema = ON"
        ))?;
        let is_whole = self.copy("part", table, "")?;
        let branches = self.children.remove(&page).filter(|_| !is_whole).unwrap_or_default();
        if !is_whole && branches.is_empty() {
            self.gaps += 1;
            self.copy("part", table, "ORDER BY first DESC")?;
        }
        self.old.execute_batch("ROLLBACK")?;
        branches.into_iter().try_for_each(|branch| self.copy_tree(table, branch))
    }

    /// Copies until the old database fails. True if it got to the end.
    fn copy(&mut self, from: &str, to: &str, order: &str) -> database::Result<bool> {
        let mut select = match self.old.prepare(&format!("SELECT * FROM {from} {order}")) {
            Ok(select) => select,
            Err(error) => return stop_at(error),
        };
        let columns = select.column_count();
        let blanks = vec!["?"; columns].join(",");
        let mut insert = self.fresh.prepare(&format!("INSERT OR IGNORE INTO {to} VALUES ({blanks})"))?;
        let mut rows = select.query([])?;
        loop {
            let row = match rows.next() {
                Ok(Some(row)) => row,
                Ok(None) => return Ok(true),
                Err(error) => return stop_at(error),
            };
            let values = (0..columns).map(|at| row.get(at)).collect::<Result<Vec<Value>, _>>();
            let Some(values) = values.ok().filter(|values| is_sound(values)) else {
                self.gaps += 1;
                continue;
            };
            if insert.execute(params_from_iter(values))? > 0 {
                self.rows += 1;
                if self.rows.is_multiple_of(ROWS_A_COMMIT) {
                    self.fresh.execute_batch("COMMIT; BEGIN")?;
                }
            }
        }
    }
}

/// Only damage leaves a gap. A card that fails for now ends the attempt.
fn stop_at(error: rusqlite::Error) -> database::Result<bool> {
    if error.sqlite_error_code() == Some(ErrorCode::SystemIoFailure) { Err(error.into()) } else { Ok(false) }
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
