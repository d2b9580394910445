//! One statement on a connection of its own.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::oneshot;
use weirgate_core::{ByteSize, Map};

use crate::Connection;
use crate::drivers::{Database, Purpose};
use crate::statement::Statement;
use crate::worker::{Worker, panicked};

/// A statement that gives more rows or bytes than these fails.
pub const MAX_ROWS: usize = 1000;
pub const MAX_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Executed {
    pub rows: Vec<Map>,
    /// How many rows it inserted, updated or deleted.
    pub changed: u64,
}

/// Runs one statement, with each `:name` bound to that parameter. Dropping the future cancels the statement.
pub async fn execute(connection: &Connection, statement: &str, parameters: &Map) -> Result<Executed> {
    let statement = Statement::with_parameters(connection.dialect(), statement, parameters)?;
    let (connection, (reply, replied)) = (Arc::new(connection.clone()), oneshot::channel());
    let _worker = Worker::spawn("sql", move |stop| {
        let result = run(&mut Database::new(connection, Purpose::Writing, stop), &statement);
        _ = reply.send(result);
    })?;
    replied.await.map_err(|_| panicked())?
}

fn run(database: &mut Database, statement: &Statement) -> Result<Executed> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let changed = database.stream(statement, &mut |row| {
        let row = Map::from_entries(row);
        bytes += row.size();
        rows.push(row);
        ensure!(
            rows.len() <= MAX_ROWS && bytes <= MAX_BYTES,
            "the statement gives more than {MAX_ROWS} rows or {}; add LIMIT, or read them with `sql_in`",
            ByteSize(MAX_BYTES as u64)
        );
        Ok(true)
    })?;
    Ok(Executed { rows, changed })
}
