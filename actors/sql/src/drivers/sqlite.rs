//! SQLite. SQL text reaches no file but the one in the URL, and nothing that the agent's own store shares.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, ErrorCode, OpenFlags};
use weirgate_core::{Map, Text, Value};

use super::{Driver, EachRow, Insert, Purpose, Refused, count_of, keys_of, text_or_bytes};
use crate::column::{Column, Kind, Table, position};
use crate::statement::{Dialect, Statement, TableName};
use crate::worker::Stop;

const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const STEPS_BETWEEN_LOOKS: i32 = 10_000;
/// These hold for the whole process.
const SHARED_PRAGMAS: [&str; 4] =
    ["temp_store_directory", "data_store_directory", "hard_heap_limit", "soft_heap_limit"];

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path, purpose: Purpose, stop: Stop) -> Result<Self> {
        let flags = match purpose {
            Purpose::Reading => OpenFlags::SQLITE_OPEN_READ_ONLY,
            Purpose::Writing => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        };
        ensure!(purpose == Purpose::Writing || path.try_exists()?, "there is no such file");
        let mut connection =
            Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX).map_err(fault)?;
        connection.busy_timeout(LOCK_PATIENCE)?;
        connection.authorizer(Some(authorize))?;
        connection.progress_handler(STEPS_BETWEEN_LOOKS, Some(move || stop.has_come()))?;
        // With less, a power cut can bring back the journal of a transaction that has committed.
        connection.execute_batch("PRAGMA synchronous = EXTRA").map_err(fault)?;
        Ok(Self(connection))
    }
}

fn authorize(context: AuthContext<'_>) -> Authorization {
    match context.action {
        // A plain VACUUM attaches a temporary database, which has no name.
        AuthAction::Attach { filename: "" } => Authorization::Allow,
        // A file's name that is an expression comes as an unknown action.
        AuthAction::Attach { .. } | AuthAction::Unknown { code: rusqlite::ffi::SQLITE_ATTACH, .. } => {
            Authorization::Deny
        }
        AuthAction::Pragma { pragma_name, .. }
            if SHARED_PRAGMAS.iter().any(|it| it.eq_ignore_ascii_case(pragma_name)) =>
        {
            Authorization::Deny
        }
        _ => Authorization::Allow,
    }
}

/// Leaves out the SQL text, which rusqlite would repeat.
fn fault(error: Error) -> anyhow::Error {
    let (code, message) = match error {
        Error::SqlInputError { error, msg, .. } | Error::SqliteFailure(error, Some(msg)) => (error.code, msg),
        other => return anyhow!("{other}"),
    };
    match code {
        ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch | ErrorCode::TooBig => Refused(message).into(),
        ErrorCode::AuthorizationForStatementDenied => anyhow!("SQL may reach only the database in `url`: {message}"),
        _ => anyhow!(message),
    }
}

/// By SQLite's rules of affinity.
fn column_of(name: &str, declared: &str) -> Column {
    let declared = declared.to_ascii_uppercase();
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let kind = match declared.as_str() {
        "" | "ANY" => Kind::Other,
        _ if has(&["INT"]) => Kind::Integer,
        _ if has(&["CHAR", "CLOB", "TEXT"]) => Kind::Other,
        _ if has(&["BLOB"]) => Kind::Binary,
        _ if has(&["REAL", "FLOA", "DOUB"]) => Kind::Double,
        _ => Kind::Decimal,
    };
    Column { may_be_large: kind != Kind::Integer && kind != Kind::Double, ..Column::new(name, kind) }
}

fn bind<'a>(statement: &mut rusqlite::Statement, values: impl Iterator<Item = &'a Value>) -> Result<()> {
    for (number, value) in (1_usize..).zip(values) {
        let bound = match value {
            Value::Null => statement.raw_bind_parameter(number, ValueRef::Null),
            Value::Bool(truth) => statement.raw_bind_parameter(number, truth),
            Value::Int(integer) => statement.raw_bind_parameter(number, integer),
            // SQLite would make NULL of a NaN.
            Value::Float(float) if !float.is_nan() => statement.raw_bind_parameter(number, float),
            Value::Text(text) => statement.raw_bind_parameter(number, text.as_str()),
            Value::Bytes(bytes) => statement.raw_bind_parameter(number, &bytes[..]),
            // Of one length, so that times sort as text does.
            Value::Time(time) if time.subsec_nanosecond() % 1000 == 0 => {
                statement.raw_bind_parameter(number, format!("{time:.6}"))
            }
            other => statement.raw_bind_parameter(number, other.to_string()),
        };
        bound.map_err(fault)?;
    }
    Ok(())
}

fn read(cell: ValueRef) -> Value {
    match cell {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => integer.into(),
        ValueRef::Real(float) => float.into(),
        ValueRef::Text(text) => text_or_bytes(text),
        ValueRef::Blob(bytes) => Bytes::copy_from_slice(bytes).into(),
    }
}

impl Driver for Sqlite {
    fn script(&mut self, text: &str) -> Result<()> {
        // A trigger, or a constraint that says so, may have rolled back already.
        if text == "ROLLBACK" && self.0.is_autocommit() {
            return Ok(());
        }
        self.0.execute_batch(text).map_err(fault)
    }

    fn stream(&mut self, statement: &Statement, each: EachRow) -> Result<u64> {
        let mut prepared = self.0.prepare_cached(&statement.text).map_err(fault)?;
        ensure!(prepared.parameter_count() == statement.values.len(), "the SQL has a placeholder with no value");
        bind(&mut prepared, statement.values.iter())?;
        let names: Vec<Text> = prepared.column_names().map(Text::new).collect();
        let (mut rows, before) = (prepared.raw_query(), self.0.total_changes());
        while let Some(row) = rows.next().map_err(fault)? {
            let cell = |(at, name): (usize, &Text)| (name.clone(), row.get_ref(at).map_or(Value::Null, read));
            if !each(names.iter().enumerate().map(cell).collect())? {
                break;
            }
        }
        Ok(if self.0.total_changes() == before { 0 } else { self.0.changes() })
    }

    fn columns(&mut self, query: &str) -> Result<Vec<Column>> {
        let prepared = self.0.prepare(query).map_err(fault)?;
        Ok(prepared.columns().map(|it| column_of(it.name(), it.decl_type().unwrap_or_default())).collect())
    }

    fn table(&mut self, name: &TableName) -> Result<Table> {
        let about = |text: &str| Statement::new(Dialect::Sqlite, text).bind(name.name.clone());
        let listed =
            about("SELECT name, type, \"notnull\", hidden, pk FROM pragma_table_xinfo(").then(") WHERE hidden <> 1");
        let mut listed = self.rows(&listed)?;
        let column = |row: &Vec<Value>| Column {
            may_be_null: !row[2].is_true(),
            is_generated: row[3].is_true(),
            ..column_of(&row[0].to_string(), &row[1].to_string())
        };
        let mut columns: Vec<_> = listed.iter().map(column).collect();
        let indexed = about("SELECT list.name, part.name, list.origin FROM pragma_index_list(").then(
            ") AS list, pragma_index_info(list.name) AS part WHERE list.\"unique\" AND NOT list.partial \
             ORDER BY list.origin <> 'pk', list.name, part.seqno",
        );
        let indexed = self.rows(&indexed)?;
        let mut keys = keys_of(&indexed);
        // An INTEGER PRIMARY KEY has no index, and is never NULL.
        listed.retain(|row| row[4].is_true() && indexed.iter().all(|index| index[2].as_str() != Some("pk")));
        if let Some(at) = listed.first().and_then(|row| position(&columns, row[0].as_str()?)) {
            columns[at].may_be_null = false;
            keys.insert(0, vec![columns[at].name.clone()]);
        }
        let ends = format!(
            "SELECT (SELECT max(rowid) FROM {0}) - (SELECT min(rowid) FROM {0}) + 1",
            name.quoted(Dialect::Sqlite)
        );
        let span = self.rows(&Statement::new(Dialect::Sqlite, ends)).ok();
        Ok(Table {
            has_rowid: span.is_some() && position(&columns, "rowid").is_none(),
            rows: span.and_then(|rows| count_of(rows.first()?.first()?)),
            columns,
            keys,
            takes_copy: false,
            has_transactions: true,
        })
    }

    fn insert(&mut self, insert: &Insert, rows: &[&Map]) -> Result<()> {
        let mut prepared = self.0.prepare_cached(&insert.text(Dialect::Sqlite, 1)).map_err(fault)?;
        for row in rows {
            bind(&mut prepared, insert.values(row))?;
            prepared.raw_execute().map_err(fault)?;
        }
        Ok(())
    }

    fn is_usable(&self) -> bool {
        true
    }
}
