//! All the SQL. The database is in WAL mode with `synchronous=FULL`, so a commit that returns survives a power cut.
//!
//! Each queue is a table whose row id is the offset of the row's first record, so appending touches one end and
//! needs no index. Rows carry a running total of their sizes, so a queue's depth is known without a scan.
//! Positions share a table with processor state, since each table touched costs a page at every commit.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bytes::Bytes;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use weirgate_core::Text;

use crate::format::{self, Body, Row};
use crate::pages::{self, Checksums};
use crate::{Key, Quota, failpoint};

pub const PAGE_BYTES: u64 = 4096;
pub const FILE_NAME: &str = "queues.db";
/// Marks a queue's own entry in the state table, apart from its processor's.
const POSITION_OWNER: &str = "position";
pub const QUEUE_COLUMNS: &str = "(first INTEGER PRIMARY KEY, count, time, bytes_before, size, files, body)";

/// Where the root page of each queue's table is written down. No table is ever dropped, so none moves.
pub enum Catalogue {
    Schema,
    /// In the state table, for when the first page of the file is lost.
    Spare,
}

#[derive(Debug)]
pub enum Fault {
    /// The file is damaged.
    Corrupt(String),
    /// There was no space, and nothing was written.
    Full,
    /// The outcome is unknown.
    Other(String),
}

pub type Result<T> = std::result::Result<T, Fault>;

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::Full,
            // The SQL is fixed, so a missing column or a value of the wrong type is damage too.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) | None => {
                Self::Corrupt(error.to_string())
            }
            Some(_) => Self::Other(error.to_string()),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::StorageFull { Self::Full } else { Self::Other(error.to_string()) }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Full => formatter.write_str("the disk is full"),
            Self::Corrupt(cause) | Self::Other(cause) => formatter.write_str(cause),
        }
    }
}

impl std::error::Error for Fault {}

/// Each gives the same result when repeated, so a transaction whose outcome is unknown can be run again.
pub enum Write {
    Create(Key),
    Append {
        queue: Key,
        first: u64,
        bytes_before: u64,
        row: Row,
    },
    Position(Key, u64),
    /// Deletes the rows whose ids are in the range.
    Delete(Key, std::ops::Range<u64>),
    State(Key, Text, Option<Bytes>),
    /// An entry of the provenance index.
    Summary(u64, Vec<u8>),
}

/// Where a queue's data lies. Offsets count records; marks are running totals of row sizes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub position: u64,
    pub end: u64,
    /// The first row that holds an undelivered record, and its time.
    pub head: Option<(u64, i64)>,
    pub start_mark: u64,
    pub head_mark: u64,
    pub end_mark: u64,
}

impl Extent {
    pub fn records(&self) -> u64 {
        self.head.map_or(0, |(row, _)| self.end.saturating_sub(self.position.max(row)))
    }

    pub fn bytes(&self) -> u64 {
        self.end_mark.saturating_sub(self.head_mark)
    }

    pub fn archive_bytes(&self) -> u64 {
        self.head_mark.saturating_sub(self.start_mark)
    }

    /// The id below which all rows are delivered.
    pub fn archive_end(&self) -> u64 {
        self.head.map_or(self.end, |(row, _)| row)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Pages {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

struct Heading {
    first: u64,
    end: u64,
    time: i64,
    bytes_before: u64,
    size: u64,
}

pub struct Database(pub(crate) Connection);

pub fn table(queue: &Key) -> String {
    format!("\"{}\"", queue.stored_name().replace('"', "\"\""))
}

impl Database {
    /// With no path, in memory. Also gives the format version that it was written in.
    pub fn open(path: Option<&Path>, quota: &Quota) -> Result<(Self, u8)> {
        if let Some(path) = path.filter(|path| !path.exists()) {
            // The log takes the database's permissions.
            File::options().create(true).append(true).mode(0o600).open(path)?;
        }
        let connection = path.map_or_else(Connection::open_in_memory, |path| pages::open(path, Checksums::Verified))?;
        connection.set_prepared_statement_cache_capacity(64);
        // The folder's lock keeps others out, and exclusive mode spares the shared-memory file.
        connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version == 0 {
            pages::leave_room_for_checksums(&connection);
            connection.execute_batch(&format!("PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL"))?;
        }
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -1024;
             PRAGMA cell_size_check = ON; PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {}",
            quota.log_limit() / PAGE_BYTES,
            quota.log_limit() * 2,
        ))?;
        if version == 0 {
            connection.execute_batch(&format!(
                "BEGIN;
                 CREATE TABLE IF NOT EXISTS state (owner TEXT, key TEXT, value BLOB, PRIMARY KEY (owner, key)) WITHOUT ROWID;
                 {};
                 PRAGMA user_version = {};
                 COMMIT",
                crate::provenance::CREATE_TABLE,
                format::VERSION
            ))?;
        }
        Ok((Self(connection), version))
    }

    pub fn queues(&self) -> Result<Vec<Key>> {
        Ok(self.roots(Catalogue::Schema)?.into_iter().map(|(queue, _)| queue).collect())
    }

    pub fn roots(&self, catalogue: Catalogue) -> Result<Vec<(Key, u32)>> {
        let mut tables = self.0.prepare(match catalogue {
            Catalogue::Schema => "SELECT name, rootpage FROM sqlite_schema WHERE type = 'table'",
            Catalogue::Spare => "SELECT key, value FROM state WHERE owner = 'root'",
        })?;
        let tables = tables.query_map([], |row| row.try_into())?.collect::<rusqlite::Result<Vec<(String, u32)>>>()?;
        Ok(tables.iter().filter_map(|(name, root)| Some((Key::from_stored_name(name)?, *root))).collect())
    }

    /// One transaction, and one fsync.
    pub fn apply(&self, writes: &[Write]) -> Result<()> {
        let has_records = |write: &Write| matches!(write, Write::Append { queue, .. } if *queue != Key::PROVENANCE);
        let points = [
            (writes.iter().any(has_records), ["append.before_commit", "append.after_commit"]),
            (
                writes.iter().any(|it| matches!(it, Write::Position(..))),
                ["release.before_commit", "release.after_commit"],
            ),
            (writes.iter().any(|it| matches!(it, Write::Delete(..))), ["delete.before_commit", "delete.after_commit"]),
        ];
        let reach = |step: usize| points.iter().filter(|it| it.0).try_for_each(|it| failpoint::reach(it.1[step]));
        let transaction = self.0.unchecked_transaction()?;
        writes.iter().try_for_each(|write| self.write(write))?;
        reach(0)?;
        transaction.commit()?;
        reach(1).map_err(|error| Fault::Other(error.to_string()))
    }

    pub fn write(&self, write: &Write) -> Result<()> {
        match write {
            Write::Create(queue) => self.0.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {0} {QUEUE_COLUMNS};
                 CREATE INDEX IF NOT EXISTS \"files of {1} ON {0} (first) WHERE files IS NOT NULL;
                 REPLACE INTO state SELECT 'root', name, rootpage FROM sqlite_schema WHERE type = 'table'",
                table(queue),
                &table(queue)[1..],
            ))?,
            Write::Append { queue, first, bytes_before, row } => {
                let files: Vec<_> = row.files.iter().flat_map(|file| file.id().to_le_bytes()).collect();
                let files = Some(files).filter(|files| !files.is_empty());
                let sql = format!("INSERT OR REPLACE INTO {} VALUES (?, ?, ?, ?, ?, ?, ?)", table(queue));
                let values = params![first, row.count, row.time, bytes_before, row.size(), files, row.body];
                self.0.prepare_cached(&sql)?.execute(values)?;
            }
            Write::Position(queue, position) => {
                self.set_state(POSITION_OWNER, &queue.stored_name(), Some(&position.to_le_bytes()))?;
            }
            Write::Delete(queue, ids) => {
                let sql = format!("DELETE FROM {} WHERE first >= ? AND first < ?", table(queue));
                self.0.prepare_cached(&sql)?.execute([ids.start, ids.end])?;
                if *queue == Key::PROVENANCE {
                    self.delete_summaries(ids.end)?;
                }
            }
            Write::Summary(id, body) => self.put_summary(*id, body)?,
            Write::State(owner, key, value) => _ = self.set_state(&owner.stored_name(), key, value.as_deref())?,
        }
        Ok(())
    }

    fn set_state(&self, owner: &str, key: &str, value: Option<&[u8]>) -> rusqlite::Result<usize> {
        match value.map(format::encode_state) {
            Some(value) => self.0.prepare_cached("REPLACE INTO state VALUES (?, ?, ?)")?.execute((owner, key, value)),
            None => self.0.prepare_cached("DELETE FROM state WHERE owner = ? AND key = ?")?.execute((owner, key)),
        }
    }

    /// A damaged value is `None`.
    pub fn state(&self, owner: &str) -> Result<Vec<(String, Option<Bytes>)>> {
        let mut entries = self.0.prepare_cached("SELECT key, value FROM state WHERE owner = ?")?;
        let checked = |value: Vec<u8>| match format::open(value.into()) {
            Ok(Body::Here(value)) => Some(value),
            _ => None,
        };
        let entries = entries.query_map([owner], |row| Ok((row.get(0)?, row.get(1).ok().and_then(checked))))?;
        Ok(entries.collect::<rusqlite::Result<_>>()?)
    }

    /// A damaged position is `None`.
    pub fn positions(&self) -> Result<Vec<(Key, Option<u64>)>> {
        let read = |(name, value): (String, Option<Bytes>)| {
            Some((Key::from_stored_name(&name)?, value.and_then(|it| Some(u64::from_le_bytes(*it.first_chunk()?)))))
        };
        Ok(self.state(POSITION_OWNER)?.into_iter().filter_map(read).collect())
    }

    /// `known` gives the position, and an end that must not move back even if the last row was lost.
    pub fn extent(&self, queue: &Key, known: &Extent) -> Result<Extent> {
        let position = known.position;
        let last = self.heading(queue, "WHERE first >= ? ORDER BY first DESC", 0)?;
        let (end, end_mark) = last.map_or((0, 0), |last| (last.end, last.bytes_before.saturating_add(last.size)));
        let head = match self.heading(queue, "WHERE first <= ? ORDER BY first DESC", position)? {
            Some(partly_delivered) if partly_delivered.end > position => Some(partly_delivered),
            _ => self.heading(queue, "WHERE first > ? ORDER BY first", position)?,
        };
        Ok(Extent {
            position,
            end: end.max(position).max(known.end),
            start_mark: self.heading(queue, "WHERE first >= ? ORDER BY first", 0)?.map_or(0, |row| row.bytes_before),
            head_mark: head.as_ref().map_or(end_mark, |head| head.bytes_before),
            head: head.map(|head| (head.first, head.time)),
            end_mark,
        })
    }

    /// The id and mark of the first row from `from` on that starts at or past `mark`.
    pub fn row_at_mark(&self, queue: &Key, from: u64, mark: u64) -> Result<Option<(u64, u64)>> {
        let sql = format!("SELECT first, bytes_before FROM {} WHERE first >= ? AND bytes_before >= ?", table(queue));
        Ok(self.0.prepare_cached(&sql)?.query_row([from, mark], |row| Ok((row.get(0)?, row.get(1)?))).optional()?)
    }

    fn heading(&self, queue: &Key, choice: &str, offset: u64) -> Result<Option<Heading>> {
        let sql = format!("SELECT first, count, time, bytes_before, size FROM {} {choice} LIMIT 1", table(queue));
        let read = |row: &rusqlite::Row| {
            let first: u64 = row.get(0)?;
            let end = first + u64::from(row.get::<_, u32>(1)?);
            Ok(Heading { first, end, time: row.get(2)?, bytes_before: row.get(3)?, size: row.get(4)? })
        };
        Ok(self.0.prepare_cached(&sql)?.query_row([offset], read).optional()?)
    }

    /// Shows `visit` the id, count and body of the row that holds offset `from` and of those after, while it says so.
    pub fn scan(&self, queue: &Key, from: u64, mut visit: impl FnMut(u64, u64, Bytes) -> bool) -> Result<()> {
        let sql = format!(
            "SELECT first, count, body FROM {0} WHERE first >= coalesce((SELECT max(first) FROM {0} WHERE first <= ?), 0)",
            table(queue)
        );
        let mut statement = self.0.prepare_cached(&sql)?;
        let mut rows = statement.query([from])?;
        while let Some(row) = rows.next()? {
            let (first, count): (u64, u32) = (row.get(0)?, row.get(1)?);
            let body = || row.get_ref(2).ok()?.as_bytes().ok().map(Bytes::copy_from_slice);
            if (first >= from || first + u64::from(count) > from)
                && !visit(first, count.into(), body().unwrap_or_default())
            {
                break;
            }
        }
        Ok(())
    }

    /// The content files named by the rows in a range of ids, once for each naming.
    pub fn files(&self, queue: &Key, ids: std::ops::Range<u64>) -> Result<Vec<u64>> {
        let sql = format!("SELECT files FROM {} WHERE files IS NOT NULL AND first >= ? AND first < ?", table(queue));
        let (mut statement, mut files) = (self.0.prepare_cached(&sql)?, Vec::new());
        for named in statement.query_map([ids.start, ids.end], |row| row.get::<_, Vec<u8>>(0))? {
            files.extend(named?.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        }
        Ok(files)
    }

    pub fn pages(&self) -> Result<Pages> {
        let bytes = |sql| self.0.prepare_cached(sql)?.query_row([], |row| Ok(row.get::<_, u64>(0)? * PAGE_BYTES));
        Ok(Pages { total_bytes: bytes("PRAGMA page_count")?, free_bytes: bytes("PRAGMA freelist_count")? })
    }

    /// Takes up to this many bytes of free pages out of the file.
    pub fn shrink(&self, bytes: u64) -> Result<()> {
        let mut statement = self.0.prepare(&format!("PRAGMA incremental_vacuum({})", bytes.div_ceil(PAGE_BYTES)))?;
        let mut steps = statement.query([])?;
        while steps.next()?.is_some() {}
        Ok(())
    }

    /// Folds the log into the database and empties it. Unlike the automatic checkpoint, this reports its errors.
    pub fn checkpoint(&self) -> Result<()> {
        Ok(self.0.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
    }
}
