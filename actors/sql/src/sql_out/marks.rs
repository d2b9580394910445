//! The table `weirgate_marks`, in which the destination itself says what a crash must not repeat.
//!
//! - A mark commits with the rows that it lists, each by its offset in the queue and its id. A record is left out only
//!   if both match, so a purge, a retry, or a data folder that was wiped or restored, can never cost a row.
//! - Marks are numbered. A commit that was under way at a crash clashes with the next mark, which then waits for it.
//! - Mark 0 commits with `before`, and is dated together with `after`.
//! - A writer is one sink in one run, and touches no other's marks until they are long finished.

use std::collections::VecDeque;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use weirgate_core::{RecordId, Timestamp, Value, stored};

use crate::drivers::{Database, Refused};
use crate::statement::{Dialect, Statement, TableName};

const TABLE: &str = "weirgate_marks";
const VERSION: u8 = 1;
/// Far more than a queue hands over again: those in flight, and a thousand before them.
const KEPT_RECORDS: u64 = 32_768;
const KEPT_MARKS: usize = 8192;
const MARKS_BETWEEN_CLEANINGS: i64 = 64;
const KEPT_SECONDS: i64 = 30 * 86_400;

/// Records whose offsets and ids both count up: the first offset, the first id's epoch and counter, and how many.
type Stretch = (u64, u64, u64, u64);

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    New,
    Begun,
    Finished,
}

pub struct Marks {
    /// Quoted.
    table: String,
    writer: String,
    pub stage: Stage,
    next: i64,
    /// How many records each of the latest marks lists, and their sum.
    recent: (VecDeque<u64>, u64),
    /// What was marked before this connection, by offset.
    earlier: Vec<Stretch>,
}

impl Marks {
    /// Keeps them in the schema of `target`.
    pub fn load(database: &mut Database, target: &TableName, writer: u64) -> Result<Self> {
        let name = TableName { schema: target.schema.clone(), name: TABLE.into() };
        let table = name.quoted(database.dialect);
        if database.driver()?.table(&name)?.columns.is_empty() {
            let (bytes, options) = match database.dialect {
                Dialect::Sqlite => ("BLOB", " WITHOUT ROWID"),
                Dialect::Postgres => ("BYTEA", ""),
                Dialect::Mysql => ("MEDIUMBLOB", " ENGINE InnoDB"),
            };
            let columns =
                format!("writer CHAR(16), mark BIGINT, written {bytes}, finished BIGINT, PRIMARY KEY (writer, mark)");
            let creation = database.script(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns}){options}"));
            creation.map_err(|error| {
                anyhow!("cannot create `{name}`: {error:#}; have an administrator create it, or do without `before` and `after` and set `exactly_once: false`")
            })?;
        }
        let writer = format!("{writer:016x}");
        let mut marks =
            Self { table, writer, stage: Stage::New, next: 1, recent: Default::default(), earlier: Vec::new() };
        let listed = marks.own(database, "SELECT mark, written, finished FROM", "").then(" ORDER BY mark");
        for row in database.rows(&listed).with_context(|| format!("cannot read `{name}`"))? {
            match &row[..] {
                [Value::Int(0), _, Value::Null] => marks.stage = Stage::Begun,
                [Value::Int(0), ..] => marks.stage = Stage::Finished,
                [Value::Int(number), Value::Bytes(bytes), _] if bytes.first() == Some(&VERSION) => {
                    let stretches: Vec<Stretch> = postcard::from_bytes(&bytes[1..]).context("a mark is damaged")?;
                    marks.next = *number;
                    marks.count(stretches.iter().map(|(.., length)| length).sum());
                    marks.earlier.extend(stretches);
                }
                _ => anyhow::bail!("`{name}` holds a mark of an unknown format"),
            }
        }
        marks.earlier.sort_unstable();
        Ok(marks)
    }

    pub fn has(&self, offset: u64, id: RecordId) -> bool {
        let candidates = &self.earlier[..self.earlier.partition_point(|(first, ..)| *first <= offset)];
        // Stretches overlap only where a restored data folder used the same offsets again.
        let mut near = candidates.iter().rev().take_while(|(first, ..)| offset - first <= u16::MAX.into()).take(8);
        near.any(|(first, epoch, counter, length)| {
            offset - first < *length && id == RecordId { epoch: *epoch, counter: counter.wrapping_add(offset - first) }
        })
    }

    /// The first step of the transaction that writes these records.
    pub fn add(&self, database: &mut Database, records: impl Iterator<Item = (u64, RecordId)>) -> Result<()> {
        let mut stretches: Vec<Stretch> = Vec::new();
        for (offset, id) in records {
            match stretches.last_mut() {
                Some((first, epoch, counter, length))
                    if (*first + *length, *epoch, counter.wrapping_add(*length)) == (offset, id.epoch, id.counter) =>
                {
                    *length += 1
                }
                _ => stretches.push((offset, id.epoch, id.counter, 1)),
            }
        }
        self.insert(database, self.next, Bytes::from(stored::write(vec![VERSION], &stretches)).into())?;
        if self.next % MARKS_BETWEEN_CLEANINGS == 0 {
            let oldest = self.next - self.recent.0.len() as i64;
            run(database, &self.own(database, "DELETE FROM", "").then(" AND mark > 0 AND mark < ").bind(oldest))?;
        }
        Ok(())
    }

    /// Notes that a mark of so many records has committed.
    pub fn count(&mut self, records: u64) {
        let (counts, sum) = &mut self.recent;
        counts.push_back(records);
        (self.next, *sum) = (self.next + 1, *sum + records);
        while counts.len() > KEPT_MARKS || *sum - counts[0] >= KEPT_RECORDS {
            *sum -= counts.pop_front().unwrap_or_default();
        }
    }

    /// Runs `before`, unless this run has.
    pub fn begin(&mut self, database: &mut Database, before: &[String]) -> Result<()> {
        if self.stage == Stage::New {
            // The mark comes last, since MySQL commits by itself at a statement such as TRUNCATE.
            database.transaction(|database| {
                run_all(database, before, "before")?;
                self.insert(database, 0, Value::Null)
            })?;
            self.stage = Stage::Begun;
        }
        Ok(())
    }

    /// Rows that come after the end make `after` due again.
    pub fn reopen(&mut self, database: &mut Database) -> Result<()> {
        if self.stage == Stage::Finished {
            run(database, &self.own(database, "UPDATE", " SET finished = NULL"))?;
            self.stage = Stage::Begun;
        }
        Ok(())
    }

    /// Runs `after`, unless this run has, and clears away the marks of rows.
    pub fn finish(&mut self, database: &mut Database, after: &[String], now: Timestamp) -> Result<()> {
        if self.stage == Stage::Finished {
            return Ok(());
        }
        let now = now.max(weirgate_core::clock::EARLIEST_SYNCED).as_second();
        database.transaction(|database| {
            run_all(database, after, "after")?;
            run(database, &self.own(database, "DELETE FROM", "").then(" AND mark > 0"))?;
            let dating = database.statement(format!("UPDATE {} SET finished = ", self.table)).bind(now);
            run(database, &dating.then(" WHERE writer = ").bind(self.writer.as_str()))
        })?;
        if self.stage == Stage::Begun {
            self.stage = Stage::Finished;
            run(
                database,
                &database.statement(format!("DELETE FROM {} WHERE finished < ", self.table)).bind(now - KEPT_SECONDS),
            )?;
        }
        Ok(())
    }

    fn own(&self, database: &Database, verb: &str, change: &str) -> Statement {
        database.statement(format!("{verb} {}{change} WHERE writer = ", self.table)).bind(self.writer.as_str())
    }

    fn insert(&self, database: &mut Database, number: i64, written: Value) -> Result<()> {
        let insert = database.statement(format!("INSERT INTO {} (writer, mark, written) VALUES (", self.table));
        run(database, &insert.bind(self.writer.as_str()).then(", ").bind(number).then(", ").bind(written).then(")"))
    }
}

/// No record is to blame for what goes wrong here.
fn run(database: &mut Database, statement: &Statement) -> Result<()> {
    database.rows(statement).map(drop).map_err(|error| match error.is::<Refused>() {
        true => anyhow!("an earlier connection has committed meanwhile, so `{TABLE}` is read again"),
        false => error.context(format!("cannot write to `{TABLE}`")),
    })
}

fn run_all(database: &mut Database, statements: &[String], setting: &str) -> Result<()> {
    (1..).zip(statements).try_for_each(|(number, text)| {
        database.script(text).with_context(|| format!("statement {number} of `{setting}` failed"))
    })
}
