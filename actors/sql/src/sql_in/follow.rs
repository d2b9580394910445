//! Reads what is new by a cursor, and loses no row that commits late.
//!
//! A row gets its cursor before it commits, so one may turn up behind rows that have been read. New rows are passed on
//! at once, but the floor stays below them, and the range above it is read again at each poll. The floor rises to a
//! horizon, which is a place that was once the newest, only when the transactions that were open then have ended.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weirgate_core::Value;

use super::lane::{Lane, MAX_AHEAD, Range, Reader};
use super::selection::Selection;
use crate::drivers::Database;
use crate::statement::Dialect;

const MAX_HORIZONS: usize = 64;
/// The grace covers so many of the newest rows. So a backlog need not wait for it.
const GRACED_ROWS: u64 = 1024;

/// A transaction has its `now()` before it writes, so those that have only begun count too.
const POSTGRES_OPEN: &str = "SELECT 'process ' || pid || ' (' || virtualxid || ')' FROM pg_locks JOIN pg_stat_activity USING (pid) \
     WHERE locktype = 'virtualxid' AND granted AND datname = current_database() AND usesysid IS NOT NULL \
     AND pid <> pg_backend_pid() AND application_name <> 'weirgate sql_in' \
     UNION ALL SELECT 'prepared transaction ' || gid FROM pg_prepared_xacts WHERE database = current_database()";
/// A statement has its `NOW()` while it waits for a lock. What has been written shows in [`committed_part`].
const MYSQL_OPEN: &str = "SELECT CONCAT('connection ', id) FROM information_schema.processlist \
     WHERE command IN ('Query', 'Execute', 'Bulk_execute') AND id <> CONNECTION_ID() AND info NOT LIKE 'SELECT %' \
     AND coalesce(db, DATABASE()) = DATABASE()";

struct Horizon {
    place: Vec<Value>,
    seen_at: Instant,
    /// The grace is over, and `open` was noted again then.
    is_aged: bool,
    open: Vec<Value>,
}

#[derive(Default)]
pub struct Horizons(VecDeque<Horizon>);

impl Horizons {
    /// False if rows have to wait until a transaction ends.
    pub fn catch_up(
        &mut self,
        lane: &mut Lane,
        reader: &mut Reader,
        selection: &Selection,
        grace: Duration,
    ) -> Result<bool> {
        if selection.order.is_empty() {
            let is_complete = lane.scan(reader, selection, &[], Range::Open)?;
            ensure!(
                is_complete,
                "the cursor is NULL in over {MAX_AHEAD} rows; set `key`, or leave them out with `where`"
            );
            return Ok(true);
        }
        let Some(newest) = reader.database.first_row(&selection.place_from_end(0, &lane.floor, &[]))? else {
            self.0.clear();
            return Ok(true);
        };
        self.note(&newest, open_transactions(reader.database)?, grace);
        if let Some(aged) = self.0.iter().rposition(|it| it.is_aged && it.open.is_empty())
            && settle(lane, reader, selection, &self.0[aged].place)?
        {
            self.0.drain(..=aged);
        }
        if let Some(closed) = self.0.iter().rfind(|it| it.open.is_empty())
            && let Some(deep) =
                reader.database.first_row(&selection.place_from_end(GRACED_ROWS, &lane.floor, &closed.place))?
        {
            settle(lane, reader, selection, &deep)?;
        }
        lane.scan(reader, selection, &newest, Range::Open)
    }

    fn note(&mut self, newest: &[Value], open: Vec<Value>, grace: Duration) {
        if self.0.back().is_none_or(|last| last.place != newest) {
            self.0.truncate(MAX_HORIZONS - 1);
            self.0.push_back(Horizon {
                place: newest.into(),
                seen_at: Instant::now(),
                is_aged: false,
                open: open.clone(),
            });
        }
        for horizon in &mut self.0 {
            horizon.open.retain(|transaction| open.contains(transaction));
            if !horizon.is_aged && horizon.seen_at.elapsed() >= grace {
                (horizon.is_aged, horizon.open) = (true, open.clone());
            }
        }
    }

    /// The transaction that has been open longest, where the database names it.
    pub fn obstacle(&self) -> Option<&Value> {
        self.0.front()?.open.first()
    }
}

/// SQLite has one writer at a time, so its rows commit in order.
fn open_transactions(database: &mut Database) -> Result<Vec<Value>> {
    let text = match database.dialect {
        Dialect::Sqlite => return Ok(Vec::new()),
        Dialect::Postgres => POSTGRES_OPEN,
        Dialect::Mysql => MYSQL_OPEN,
    };
    Ok(database.rows(&database.statement(text))?.concat())
}

/// Raises the floor towards `until`. True if it got there.
fn settle(lane: &mut Lane, reader: &mut Reader, selection: &Selection, until: &[Value]) -> Result<bool> {
    let part = match reader.database.dialect {
        Dialect::Mysql => committed_part(reader.database, selection, &lane.floor, until.into())?,
        _ => Some(until.into()),
    };
    let Some(part) = part else { return Ok(false) };
    Ok(lane.scan(reader, selection, &part, Range::Settled)? && part == until)
}

/// The end of a range in which no row is uncommitted. MySQL lists open transactions only to an administrator, but
/// shows what they have written to anyone. So the range is halved until it looks the same with and without that.
fn committed_part(
    database: &mut Database,
    selection: &Selection,
    floor: &[Value],
    mut until: Vec<Value>,
) -> Result<Option<Vec<Value>>> {
    let list = format!("count(*), sum(crc32(concat_ws(',', {})))", selection.order_list(""));
    loop {
        let mut digest = |level: &str| {
            database.script(&format!("SET SESSION TRANSACTION ISOLATION LEVEL READ {level}"))?;
            anyhow::Ok(database.rows(&selection.range(&list, floor, &until))?.concat())
        };
        let (written, committed) = (digest("UNCOMMITTED")?, digest("COMMITTED")?);
        if written == committed {
            return Ok(Some(until));
        }
        let rows = committed.first().and_then(Value::as_integer).unwrap_or_default() as u64;
        match database.first_row(&selection.place_from_end(rows.div_ceil(2), floor, &until))? {
            Some(middle) if middle != until => until = middle,
            _ => return Ok(None),
        }
    }
}
