//! MySQL and MariaDB, through prepared statements: the text protocol would round a FLOAT to six digits.
//!
//! The driver is given no handler for LOAD DATA LOCAL, so a server that asks for a file gets none.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use jiff::tz::Offset;
use mysql_async::consts::{ColumnFlags, ColumnType};
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, Error, IoError, Opts, OptsBuilder, Params, SslOpts, TlsError, Value as Cell};
use weirgate_core::{Map, Text, Value};
use weirgate_net::tls::{self, Tls};

use super::server::{Line, explain_tls, push_date, push_time};
use super::{Driver, EachRow, Insert, Purpose, Refused, count_of, keys_of, text_or_bytes};
use crate::column::{Column, Kind, Table};
use crate::connection::Login;
use crate::statement::{Dialect, Statement, TableName};
use crate::worker::Stop;

const BINARY_CHARACTER_SET: u16 = 63;
/// What a statement's packet takes beside its values.
const PACKET_OVERHEAD: usize = 1024;

/// The server waits for a slow flow, and through the pause between two polls.
const SESSION: &str =
    "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, net_write_timeout = 2000000, wait_timeout = 2000000";
/// MariaDB and MySQL each read only their own of the comments.
const READING: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY; \
                       SET sql_select_limit = 18446744073709551615 /*M! , max_statement_time = 0 */ /*!50708 , max_execution_time = 0 */";
/// Otherwise the server cuts what does not fit, and numbers a row whose key is 0. A transaction whose link has
/// died would keep its locks for hours.
const WRITING: &str = "SET sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES', 'NO_AUTO_VALUE_ON_ZERO') \
     /*M!100300 , idle_transaction_timeout = 120 */";

/// Faults of a row whose SQLSTATE does not say so: too large, cut, no default, wrong value, no partition, a check.
const REFUSALS: [u16; 8] = [1118, 1265, 1364, 1366, 1411, 1526, 3819, 4025];

pub struct Mysql {
    /// Taken only to close it.
    connection: Option<Conn>,
    max_packet: usize,
    line: Line,
}

impl Mysql {
    pub fn connect(login: &Login, purpose: Purpose, stop: Stop) -> Result<Self> {
        let Login { server, user, password, tls } = login;
        let options = OptsBuilder::default()
            .ip_or_hostname(&server.host)
            .tcp_port(server.port)
            .socket(server.socket.as_ref().map(|path| path.to_string_lossy()))
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(60)))
            .user(Some(user))
            .pass(password.as_ref())
            .db_name(Some(&server.database))
            .max_allowed_packet(Some(1 << 30))
            .ssl_opts(tls.as_ref().map(secure).transpose()?)
            .init(vec![SESSION, if purpose == Purpose::Reading { READING } else { WRITING }]);
        let mut line = Line::new(stop)?;
        let connection = line.connect(async { Conn::new(options).await.map_err(fault) })?;
        let mut mysql = Self { connection: Some(connection), max_packet: usize::MAX, line };
        let told = mysql.rows(&Statement::new(Dialect::Mysql, "SELECT @@max_allowed_packet"))?;
        mysql.max_packet = told.iter().flatten().find_map(count_of).map_or(usize::MAX, |bytes| bytes as usize);
        Ok(mysql)
    }

    fn parts(&mut self) -> (&mut Conn, &mut Line) {
        (self.connection.as_mut().expect("it is open until it is dropped"), &mut self.line)
    }
}

fn secure(settings: &Tls) -> Result<SslOpts> {
    // The driver makes its own configuration. This one only says what is wrong with the files.
    tls::load(settings)?;
    let authorities = tls::authorities(settings.ca.as_deref())?.into_iter().map(|it| it.to_vec().into());
    let read = |path: Option<&std::path::Path>| path.map(weirgate_net::read_credential).transpose();
    let pair = read(settings.cert.as_deref())?.zip(read(settings.key.as_deref())?);
    Ok(SslOpts::default()
        .with_disable_built_in_roots(true)
        .with_root_certs(authorities.collect())
        .with_client_identity(
            pair.map(|(cert, key)| ClientIdentity::new(cert.into_bytes().into(), key.into_bytes().into())),
        )
        .with_danger_tls_hostname_override(settings.server_name.clone()))
}

fn fault(error: Error) -> anyhow::Error {
    match error {
        Error::Server(told) => {
            let is_refusal = ["22", "23", "44", "45"].iter().any(|class| told.state.starts_with(class));
            if is_refusal || REFUSALS.contains(&told.code) {
                Refused(told.message).into()
            } else {
                anyhow!(told.message)
            }
        }
        Error::Io(IoError::Io(error)) => explain_tls(&error).map_or_else(|| error.into(), |told| anyhow!(told)),
        Error::Io(IoError::Tls(TlsError::Tls(error))) => fault(Error::Io(IoError::Io(std::io::Error::other(error)))),
        Error::Driver(error) => anyhow!("{error}"),
        other => anyhow!("{other}"),
    }
}

fn write(value: &Value) -> Cell {
    match value {
        Value::Null => Cell::NULL,
        Value::Bool(truth) => Cell::Int((*truth).into()),
        Value::Int(number) => Cell::Int(*number),
        Value::UInt(number) => Cell::UInt(*number),
        Value::Float(number) => Cell::Double(*number),
        Value::Text(text) | Value::Decimal(text) => Cell::Bytes(text.as_bytes().into()),
        Value::Bytes(bytes) => Cell::Bytes(bytes.to_vec()),
        Value::Time(time) => {
            let at = Offset::UTC.to_datetime(*time);
            let [month, day, hour, minute, second] =
                [at.month(), at.day(), at.hour(), at.minute(), at.second()].map(|part| part as u8);
            Cell::Date(at.year() as u16, month, day, hour, minute, second, at.subsec_nanosecond() as u32 / 1000)
        }
        Value::List(_) | Value::Map(_) => Cell::Bytes(weirgate_core::json::to_vec(value)),
    }
}

fn parameters<'a>(values: impl Iterator<Item = &'a Value>, count: usize) -> Params {
    let mut cells = Vec::with_capacity(count);
    cells.extend(values.map(write));
    if cells.is_empty() { Params::Empty } else { Params::Positional(cells) }
}

fn read(cell: Cell, column: &mysql_async::Column) -> Value {
    let of = column.column_type();
    match cell {
        Cell::NULL => Value::Null,
        Cell::Int(number) => number.into(),
        Cell::UInt(number) => number.into(),
        Cell::Float(number) => Value::from_f32(number),
        Cell::Double(number) => number.into(),
        Cell::Bytes(bytes) => match of {
            ColumnType::MYSQL_TYPE_NEWDECIMAL => decimal(&String::from_utf8_lossy(&bytes)),
            ColumnType::MYSQL_TYPE_BIT => bytes.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte)).into(),
            ColumnType::MYSQL_TYPE_JSON => text_or_bytes(&bytes),
            _ if column.character_set() == BINARY_CHARACTER_SET => Bytes::from(bytes).into(),
            _ => String::from_utf8(bytes).map_or_else(|it| Bytes::from(it.into_bytes()).into(), Value::from),
        },
        Cell::Date(year, month, day, hour, minute, second, micros) => {
            if of == ColumnType::MYSQL_TYPE_TIMESTAMP {
                let [month, day, hour, minute, second] = [month, day, hour, minute, second].map(|part| part as i8);
                let at =
                    jiff::civil::DateTime::new(year as i16, month, day, hour, minute, second, micros as i32 * 1000);
                // A zero date stays text.
                if let Ok(time) = at.and_then(|at| Offset::UTC.to_timestamp(at)) {
                    return time.into();
                }
            }
            let mut text = Text::with_capacity(if micros > 0 { 32 } else { 0 });
            push_date(&mut text, year.into(), month.into(), day.into());
            if of != ColumnType::MYSQL_TYPE_DATE {
                text.push(' ');
                push_time(&mut text, seconds(0, hour, minute, second), micros.into());
            }
            text.into()
        }
        Cell::Time(is_negative, days, hour, minute, second, micros) => {
            let mut text = Text::new(if is_negative { "-" } else { "" });
            push_time(&mut text, seconds(days, hour, minute, second), micros.into());
            text.into()
        }
    }
}

fn seconds(days: u32, hour: u8, minute: u8, second: u8) -> u64 {
    ((u64::from(days) * 24 + u64::from(hour)) * 60 + u64::from(minute)) * 60 + u64::from(second)
}

/// Without the padding of ZEROFILL, which is no JSON.
fn decimal(mut digits: &str) -> Value {
    while let [b'0', b'0'..=b'9', ..] = digits.as_bytes() {
        digits = &digits[1..];
    }
    Value::Decimal(digits.into())
}

impl Driver for Mysql {
    fn script(&mut self, text: &str) -> Result<()> {
        let (connection, line) = self.parts();
        line.run(async { connection.query_drop(text).await.map_err(fault) })
    }

    fn stream(&mut self, statement: &Statement, each: EachRow) -> Result<u64> {
        let (connection, line) = self.parts();
        let changed = line.run(async {
            let values = parameters(statement.values.iter(), statement.values.len());
            let mut result = connection.exec_iter(statement.text.as_str(), values).await.map_err(fault)?;
            let columns = result.columns().unwrap_or_default();
            let names: Vec<Text> = columns.iter().map(|column| column.name_str().into()).collect();
            while let Some(row) = result.next().await.map_err(fault)? {
                let cells = row.unwrap_raw().into_iter().zip(columns.iter());
                let values = cells.map(|(cell, column)| cell.map_or(Value::Null, |cell| read(cell, column)));
                if !each(names.iter().cloned().zip(values).collect())? {
                    return Ok(None);
                }
            }
            let changed = result.affected_rows();
            result.drop_result().await.map_err(fault)?;
            Ok(Some(changed))
        })?;
        line.is_busy = changed.is_none();
        Ok(changed.unwrap_or_default())
    }

    fn columns(&mut self, query: &str) -> Result<Vec<Column>> {
        let (connection, line) = self.parts();
        let prepared = line.run(async { connection.prep(query).await.map_err(fault) })?;
        let column = |it: &mysql_async::Column| Column {
            is_ordered: !it.flags().intersects(ColumnFlags::ENUM_FLAG | ColumnFlags::SET_FLAG)
                && it.column_type() != ColumnType::MYSQL_TYPE_FLOAT,
            may_be_large: it.column_length() >= 1 << 20,
            ..Column::new(&it.name_str(), Kind::Other)
        };
        Ok(prepared.columns().iter().map(column).collect())
    }

    fn table(&mut self, name: &TableName) -> Result<Table> {
        let about = |before: &str, after: &str| {
            let statement = Statement::new(Dialect::Mysql, before).then(" WHERE table_schema = ");
            let statement = match &name.schema {
                Some(schema) => statement.bind(schema.clone()),
                None => statement.then("DATABASE()"),
            };
            statement.then(" AND table_name = ").bind(name.name.clone()).then(after)
        };
        let listed = self.rows(&about(
            "SELECT column_name, CAST(data_type AS CHAR), is_nullable = 'YES', extra RLIKE '(VIRTUAL|STORED) GENERATED' \
             FROM information_schema.columns",
            " ORDER BY ordinal_position",
        ))?;
        let indexed = self.rows(&about(
            "SELECT index_name, column_name FROM information_schema.statistics",
            " AND non_unique = 0 ORDER BY index_name <> 'PRIMARY', index_name, seq_in_index",
        ))?;
        let facts = self.rows(&about(
            "SELECT table_rows, transactions = 'NO' FROM information_schema.tables \
             LEFT JOIN information_schema.engines USING (engine)",
            "",
        ))?;
        let column = |row: &Vec<Value>| {
            let of = row[1].to_string();
            let kind = if of == "bit" || of == "year" { Kind::Integer } else { Kind::named(&of) };
            Column {
                may_be_large: ["mediumtext", "longtext", "mediumblob", "longblob", "json"].contains(&of.as_str()),
                may_be_null: row[2].is_true(),
                is_generated: row[3].is_true(),
                is_ordered: !["enum", "set", "float"].contains(&of.as_str()),
                ..Column::new(&row[0].to_string(), kind)
            }
        };
        Ok(Table {
            columns: listed.iter().map(column).collect(),
            keys: keys_of(&indexed),
            has_rowid: false,
            takes_copy: false,
            has_transactions: facts.iter().all(|row| !row[1].is_true()),
            rows: facts.first().and_then(|row| count_of(&row[0])),
        })
    }

    fn insert(&mut self, insert: &Insert, rows: &[&Map]) -> Result<()> {
        let max_packet = self.max_packet;
        let (connection, line) = self.parts();
        let encode = |chunk: &[&Map]| {
            // The server would hang up, which looks like an outage.
            if matches!(chunk, [row] if row.size() + PACKET_OVERHEAD > max_packet) {
                return Err(Refused("the row is larger than the server's max_allowed_packet".into()));
            }
            Ok((
                chunk.len(),
                parameters(chunk.iter().flat_map(|row| insert.values(row)), chunk.len() * insert.fields.len()),
            ))
        };
        line.run(async {
            let mut chunks = insert.chunks(rows).map(encode);
            let (mut next, mut prepared) = (chunks.next(), None);
            while let Some((count, values)) = next.transpose()? {
                let statement = match prepared.take().filter(|(rows, _)| *rows == count) {
                    Some((_, statement)) => statement,
                    None => connection.prep(insert.text(Dialect::Mysql, count)).await.map_err(fault)?,
                };
                // The next chunk is made while the server works.
                let (done, made) = tokio::join!(connection.exec_drop(&statement, values), async { chunks.next() });
                done.map_err(fault)?;
                (next, prepared) = (made, Some((count, statement)));
            }
            Ok(())
        })
    }

    fn is_usable(&self) -> bool {
        !self.line.is_busy
    }
}

impl Drop for Mysql {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        if !self.line.is_busy {
            return self.line.part(connection.disconnect());
        }
        let (id, options): (_, Opts) = (connection.id(), connection.opts().clone());
        self.line.part(async {
            let mut other = Conn::new(options).await?;
            other.query_drop(format!("KILL {id}")).await?;
            other.disconnect().await
        });
    }
}
