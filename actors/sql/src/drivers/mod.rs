//! One blocking interface to the three kinds of database.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
mod sqlite;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use weirgate_core::{Map, Text, Value};

use crate::column::{Column, Table};
use crate::connection::{Connection, Url};
use crate::statement::{Dialect, Statement, TableName};
use crate::worker::Stop;

/// The least that any of the databases allows in a statement.
const MAX_VALUES: usize = 32_766;
const MAX_ROWS_AT_ONCE: usize = 256;
const MAX_BYTES_AT_ONCE: usize = 256 << 10;

/// Laid out as a [`Map`] holds it.
pub type Row = Vec<(Text, Value)>;
/// Takes a row, and says whether it wants more.
pub type EachRow<'a> = &'a mut dyn FnMut(Row) -> Result<bool>;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reading,
    Writing,
}

/// The database will never take the values that it was sent. Every other error is an outage.
#[derive(Debug)]
pub struct Refused(pub String);

impl fmt::Display for Refused {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

pub trait Driver {
    /// Runs statements that have no values, and ignores their rows.
    fn script(&mut self, text: &str) -> Result<()>;

    /// Gives the number of changed rows.
    fn stream(&mut self, statement: &Statement, each: EachRow) -> Result<u64>;

    /// What a query would give, without running it.
    fn columns(&mut self, query: &str) -> Result<Vec<Column>>;

    /// One that does not exist has no columns.
    fn table(&mut self, name: &TableName) -> Result<Table>;

    fn insert(&mut self, insert: &Insert, rows: &[&Map]) -> Result<()>;

    /// False after an outage, or when a result was left unread.
    fn is_usable(&self) -> bool;

    fn rows(&mut self, statement: &Statement) -> Result<Vec<Vec<Value>>> {
        let mut rows = Vec::new();
        self.stream(statement, &mut |row| {
            rows.push(row.into_iter().map(|(_, value)| value).collect());
            Ok(true)
        })?;
        Ok(rows)
    }
}

/// Connects when it is first used, and again after a result was left unread.
pub struct Database {
    pub dialect: Dialect,
    pub stop: Stop,
    connection: Arc<Connection>,
    purpose: Purpose,
    driver: Option<Box<dyn Driver>>,
}

impl Database {
    pub fn new(connection: Arc<Connection>, purpose: Purpose, stop: Stop) -> Self {
        Self { dialect: connection.dialect(), stop, connection, purpose, driver: None }
    }

    pub fn driver(&mut self) -> Result<&mut dyn Driver> {
        ensure!(!self.stop.has_come(), "the work was stopped");
        let driver = match self.driver.take() {
            Some(driver) => driver,
            None => self.connect().with_context(|| format!("cannot open {}", self.connection))?,
        };
        Ok(self.driver.insert(driver).as_mut())
    }

    fn connect(&self) -> Result<Box<dyn Driver>> {
        let (purpose, stop) = (self.purpose, self.stop.clone());
        Ok(match &self.connection.url {
            Url::Sqlite(path) => Box::new(sqlite::Sqlite::open(path, purpose, stop)?),
            #[cfg(feature = "postgres")]
            Url::Server(server) if server.dialect == Dialect::Postgres => {
                Box::new(postgres::Postgres::connect(self.connection.login(server)?, purpose, stop)?)
            }
            #[cfg(feature = "mysql")]
            Url::Server(server) if server.dialect == Dialect::Mysql => {
                Box::new(mysql::Mysql::connect(&self.connection.login(server)?, purpose, stop)?)
            }
            Url::Server(_) => anyhow::bail!("this build has no driver for it"),
        })
    }

    pub fn statement(&self, text: impl Into<String>) -> Statement {
        Statement::new(self.dialect, text)
    }

    pub fn script(&mut self, text: &str) -> Result<()> {
        self.driver()?.script(text)
    }

    pub fn stream(&mut self, statement: &Statement, each: EachRow) -> Result<u64> {
        let changed = self.driver()?.stream(statement, each)?;
        self.driver.take_if(|driver| !driver.is_usable());
        Ok(changed)
    }

    pub fn rows(&mut self, statement: &Statement) -> Result<Vec<Vec<Value>>> {
        self.driver()?.rows(statement)
    }

    pub fn first_row(&mut self, statement: &Statement) -> Result<Option<Vec<Value>>> {
        Ok(self.rows(statement)?.into_iter().next())
    }

    pub fn table(&mut self, name: &TableName) -> Result<Table> {
        let table = self.driver()?.table(name)?;
        ensure!(!table.columns.is_empty(), "{} has no table `{name}` that this user can see", self.connection);
        Ok(table)
    }

    /// After a refusal it is rolled back. After any other error the database must be dropped.
    pub fn transaction(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.script(if self.dialect == Dialect::Sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" })?;
        let result = work(self).and_then(|()| self.script("COMMIT"));
        if result.as_ref().is_err_and(|error| error.is::<Refused>()) {
            self.script("ROLLBACK")?;
        }
        result
    }
}

/// How rows that all have the same fields are written.
pub struct Insert {
    /// Quoted.
    pub table: String,
    pub columns: Vec<Text>,
    /// For each column, the index of its field in a row.
    pub fields: Vec<usize>,
    /// For an upsert, the columns that say which row is meant.
    pub key: Vec<Text>,
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub takes_copy: bool,
}

impl Insert {
    fn values<'a>(&'a self, row: &'a Map) -> impl Iterator<Item = &'a Value> {
        self.fields.iter().map(|field| &row.entries()[*field].1)
    }

    /// Each has a power of two of rows, so that few statements need preparing.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
    fn chunks<'a>(&self, mut rows: &'a [&'a Map]) -> impl Iterator<Item = &'a [&'a Map]> + use<'a> {
        let most = (MAX_VALUES / self.columns.len()).clamp(1, MAX_ROWS_AT_ONCE);
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let fitting = rows.iter().take(most).take_while(|row| {
                bytes += row.size();
                bytes <= MAX_BYTES_AT_ONCE
            });
            rows.split_off(..1 << fitting.count().max(1).ilog2())
        })
    }

    fn text(&self, dialect: Dialect, rows: usize) -> String {
        let width = self.columns.len();
        let overriding = if dialect == Dialect::Postgres { " OVERRIDING SYSTEM VALUE" } else { "" };
        let mut text =
            format!("INSERT INTO {} ({}){overriding} VALUES (", self.table, dialect.quote_all(&self.columns));
        for at in 0..rows * width {
            text.push_str(match at {
                0 => "",
                _ if at % width == 0 => "),(",
                _ => ",",
            });
            dialect.placeholder(at + 1, &mut text);
        }
        let Some(first) = self.key.first().map(|name| dialect.quote(name)) else { return text + ")" };
        let change = |name: String| match dialect {
            Dialect::Mysql => format!("{name} = VALUES({name})"),
            _ => format!("{name} = excluded.{name}"),
        };
        let others = self.columns.iter().filter(|name| !self.key.contains(name));
        let (changes, key) =
            (Vec::from_iter(others.map(|name| change(dialect.quote(name)))), dialect.quote_all(&self.key));
        match (dialect, changes.join(", ").as_str()) {
            (Dialect::Mysql, "") => format!("{text}) ON DUPLICATE KEY UPDATE {first} = {first}"),
            (Dialect::Mysql, changes) => format!("{text}) ON DUPLICATE KEY UPDATE {changes}"),
            (_, "") => format!("{text}) ON CONFLICT ({key}) DO NOTHING"),
            (_, changes) => format!("{text}) ON CONFLICT ({key}) DO UPDATE SET {changes}"),
        }
    }
}

/// From rows that give an index and one of its columns. An index over an expression is left out.
fn keys_of(rows: &[Vec<Value>]) -> Vec<Vec<Text>> {
    let columns = |index: &[Vec<Value>]| index.iter().map(|row| row[1].as_str().map(Text::new)).collect();
    rows.chunk_by(|one, next| one[0] == next[0]).filter_map(columns).collect()
}

fn count_of(value: &Value) -> Option<u64> {
    value.as_integer()?.try_into().ok()
}

fn text_or_bytes(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| bytes::Bytes::copy_from_slice(bytes).into(), Value::from)
}
