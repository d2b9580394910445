//! Keeps a row that is over `max_row` out of the flow, and a value that is over it out of memory.
//!
//! A driver holds each row whole before anything can look at it. So the statement itself puts NULL in the place of such a
//! value, and says in a last column which it was.

use weirgate_core::{ByteSize, Map, Text, Value};

use crate::column::{Column, Kind};
use crate::drivers::Row;
use crate::statement::Dialect;

/// A refused row keeps the values up to this size, by which it can be found.
const KEPT_BYTES: usize = 1 << 10;
/// Neither of PostgreSQL's compressors does better.
const BEST_COMPRESSION: u64 = 256;

/// A row on its way to the flow.
pub struct Read {
    pub fields: Map,
    /// Why these are only some of its fields.
    pub refusal: Option<String>,
}

#[derive(Clone)]
pub struct RowLimit {
    most: ByteSize,
    /// What to select.
    pub list: String,
    has_last_column: bool,
}

impl RowLimit {
    /// For a statement that must stay as it was written.
    pub fn unguarded(most: ByteSize) -> Self {
        Self { most, list: String::new(), has_last_column: false }
    }

    /// The columns of the `order` come as they are, since a read goes on from them.
    pub fn guarding(most: ByteSize, dialect: Dialect, columns: &[&Column], order: &[usize]) -> Self {
        let (mut list, mut cases) = (Vec::new(), String::new());
        for (at, column) in columns.iter().enumerate() {
            let name = dialect.quote(&column.name);
            if !column.may_be_large || order.contains(&at) {
                list.push(name);
                continue;
            }
            let is_over = match dialect {
                // The size as stored costs nothing to ask, and spares writing each value out as text.
                Dialect::Postgres if column.kind != Kind::Binary => format!(
                    "pg_column_size({name}) > {} AND octet_length({name}::text) > {}",
                    most.0 / BEST_COMPRESSION,
                    most.0
                ),
                _ => format!("octet_length({name}) > {}", most.0),
            };
            let value = match (dialect, column.kind) {
                // SQLite keeps text in a BLOB column, and `sql_out` would take that for Base64.
                (Dialect::Sqlite, Kind::Binary) => {
                    format!("iif(typeof({name}) = 'text', CAST({name} AS BLOB), {name})")
                }
                _ => name.clone(),
            };
            list.push(format!("CASE WHEN {is_over} THEN NULL ELSE {value} END AS {name}"));
            cases += &format!(" WHEN {is_over} THEN {at}");
        }
        let has_last_column = !cases.is_empty();
        list.extend(has_last_column.then(|| format!("CASE{cases} END AS weirgate_withheld")));
        Self { most, list: list.join(", "), has_last_column }
    }

    /// Takes the last column off. Gives the name of the largest value of a row that is over the limit.
    pub fn judge(&self, row: &mut Row) -> Option<Text> {
        let withheld = row.pop_if(|_| self.has_last_column).and_then(|(_, at)| at.as_integer());
        let largest = || {
            let is_over = row.iter().map(|(_, value)| length(value) as u64).sum::<u64>() > self.most.0;
            is_over.then(|| row.iter().max_by_key(|(_, value)| length(value)))?
        };
        withheld.and_then(|at| row.get(at as usize)).or_else(largest).map(|(name, _)| name.clone())
    }

    /// `too_large` is what [`Self::judge`] gave. A record gets the first `shown` columns.
    pub fn pass(&self, mut row: Row, shown: usize, too_large: Option<Text>) -> Read {
        match too_large {
            None => row.truncate(shown),
            Some(_) => row.retain(|(_, value)| *value != Value::Null && length(value) <= KEPT_BYTES),
        }
        let refusal = too_large.map(|name| {
            format!("with its `{name}` the row is over the {} of `max_row`, so it is left in the database", self.most)
        });
        Read { fields: Map::from_distinct(row), refusal }
    }
}

fn length(value: &Value) -> usize {
    match value {
        Value::Text(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}
