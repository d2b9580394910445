//! PostgreSQL. Plain inserts go through COPY.

pub mod values;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;
use weirgate_core::{Map, Text, Value};
use weirgate_net::dial::{self, Socket};

use self::values::{Bound, Decoder, Raw, decoder, push_cell};
use super::server::{Line, explain_tls};
use super::{Driver, EachRow, Insert, Purpose, Refused, count_of, keys_of};
use crate::column::{Column, Kind, Table};
use crate::connection::Login;
use crate::statement::{Dialect, Statement, TableName};
use crate::worker::Stop;

/// The server reads one piece while the next is made.
const COPY_PIECE: usize = 16 << 10;
const MAX_PREPARED: usize = 64;

/// Without the probes, a transaction whose link has died would keep its locks for hours.
const SESSION: &str = "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET extra_float_digits = 3; \
                       SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 6;";
/// A read lasts as long as the flow takes to accept its rows.
const READING: &str =
    "SET default_transaction_read_only = on; SET statement_timeout = 0; SET synchronize_seqscans = off";
/// A record is released on the word of a commit, so that must be on disk.
const WRITING: &str =
    "SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Postgres {
    /// Taken only to close it.
    client: Option<Client>,
    connection: JoinHandle<()>,
    prepared: HashMap<String, tokio_postgres::Statement>,
    login: Login,
    line: Line,
}

type AnySocket = Box<dyn Socket + Send>;

async fn dial(login: &Login) -> Result<AnySocket> {
    let server = &login.server;
    if let Some(path) = server.socket.as_deref() {
        let path = if path.is_dir() { path.join(format!(".s.PGSQL.{}", server.port)) } else { path.into() };
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let socket = tokio::net::TcpStream::connect((server.host.as_str(), server.port)).await?;
    socket.set_nodelay(true)?;
    dial::watch_peer(&socket);
    Ok(Box::new(socket))
}

fn securer(login: &Login) -> Result<Option<<MakeRustlsConnect as MakeTlsConnect<AnySocket>>::TlsConnect>> {
    let Some(tls) = &login.tls else { return Ok(None) };
    let mut maker = MakeRustlsConnect::new(Arc::unwrap_or_clone(weirgate_net::tls::load(tls)?));
    let name = tls.server_name.as_ref().unwrap_or(&login.server.host);
    Ok(Some(MakeTlsConnect::<AnySocket>::make_tls_connect(&mut maker, name)?))
}

impl Postgres {
    pub fn connect(login: Login, purpose: Purpose, stop: Stop) -> Result<Self> {
        let (mut config, mut line) = (Config::new(), Line::new(stop)?);
        let (name, session) = match purpose {
            Purpose::Reading => ("weirgate sql_in", READING),
            Purpose::Writing => ("weirgate", WRITING),
        };
        config.user(&login.user).dbname(&login.server.database).application_name(name);
        config.ssl_mode(if login.tls.is_some() { SslMode::Require } else { SslMode::Disable });
        if let Some(password) = &login.password {
            config.password(password);
        }
        let (client, connection) = line.connect(async {
            let socket = dial(&login).await?;
            let (client, connection) = match securer(&login)? {
                Some(tls) => config.connect_raw(socket, tls).await.map(|(client, it)| (client, serve(it))),
                None => config.connect_raw(socket, NoTls).await.map(|(client, it)| (client, serve(it))),
            }
            .map_err(fault)?;
            client.batch_execute(&format!("{SESSION} {session}")).await.map_err(fault)?;
            Ok((client, connection))
        })?;
        Ok(Self { client: Some(client), connection, prepared: HashMap::new(), login, line })
    }

    fn parts(&mut self) -> (&Client, &mut Line) {
        (self.client.as_ref().expect("it is open until it is dropped"), &mut self.line)
    }

    fn prepare(&mut self, text: &str) -> Result<tokio_postgres::Statement> {
        if let Some(prepared) = self.prepared.get(text) {
            return Ok(prepared.clone());
        }
        let (client, line) = self.parts();
        let prepared = line.run(async { client.prepare(text).await.map_err(fault) })?;
        // A query is planned anew for its values, and follows a change of its table.
        if prepared.columns().is_empty() {
            if self.prepared.len() == MAX_PREPARED {
                self.prepared.clear();
            }
            self.prepared.insert(text.into(), prepared.clone());
        }
        Ok(prepared)
    }

    fn copy(&mut self, insert: &Insert, rows: &[&Map]) -> Result<()> {
        let columns = Dialect::Postgres.quote_all(&insert.columns);
        let prepared = self.prepare(&format!("COPY {} ({columns}) FROM STDIN", insert.table))?;
        let (client, line) = self.parts();
        let copying = async {
            let mut sink = pin!(client.copy_in(&prepared).await?);
            let (mut rows, mut scratch) = (rows.iter(), String::new());
            while rows.len() > 0 {
                let mut piece = Vec::with_capacity(COPY_PIECE + COPY_PIECE / 8);
                while piece.len() < COPY_PIECE
                    && let Some(row) = rows.next()
                {
                    for value in insert.values(row) {
                        push_cell(value, &mut piece, &mut scratch);
                        piece.push(b'\t');
                    }
                    piece.pop();
                    piece.push(b'\n');
                }
                sink.send(Bytes::from(piece)).await?;
            }
            sink.finish().await
        };
        line.run(async { copying.await.map(drop).map_err(fault) })
    }
}

/// The client's next call tells of any error.
fn serve(connection: impl Future<Output: Send> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(async { drop(connection.await) })
}

fn fault(error: tokio_postgres::Error) -> anyhow::Error {
    let Some(told) = error.as_db_error() else {
        return explain_tls(&error).map_or_else(|| error.into(), |explained| anyhow!(explained));
    };
    let (code, message) = (told.code().code(), told.message());
    // Bad data, a broken constraint, a trigger's objection, or a row too large for an index.
    if !["21", "22", "23", "44", "P0", "54000"].iter().any(|class| code.starts_with(class)) {
        return anyhow!("{message}");
    }
    let column = told.where_().and_then(|place| place.split_once(", column ")?.1.split(':').next());
    Refused(column.map_or_else(|| message.into(), |column| format!("column `{column}`: {message}"))).into()
}

fn column_of(name: &str, type_name: &str) -> Column {
    let kind = Kind::named(type_name);
    let may_be_large = kind == Kind::Array || ["text", "varchar", "bytea", "json", "jsonb", "xml"].contains(&type_name);
    Column { may_be_large, ..Column::new(name, kind) }
}

impl Driver for Postgres {
    fn script(&mut self, text: &str) -> Result<()> {
        let (client, line) = self.parts();
        line.run(async { client.batch_execute(text).await.map_err(fault) })
    }

    fn stream(&mut self, statement: &Statement, each: EachRow) -> Result<u64> {
        let mut prepared = self.prepare(&statement.text)?;
        let names: Vec<Text> = prepared.columns().iter().map(|column| column.name().into()).collect();
        let are_known: Vec<_> = prepared.columns().iter().map(|column| decoder(column.type_()).is_some()).collect();
        if are_known.contains(&false) {
            let list = |cast: &str| {
                let cell = |(at, is_known): (usize, &bool)| format!("c{at}{}", if *is_known { "" } else { cast });
                Vec::from_iter(are_known.iter().enumerate().map(cell)).join(", ")
            };
            let (inner, outer) = (list(""), list("::text"));
            prepared = self
                .prepare(&format!("WITH weirgate ({inner}) AS ({}\n) SELECT {outer} FROM weirgate", statement.text))?;
        }
        let decoders = prepared.columns().iter().map(|column| decoder(column.type_()));
        let decoders: Vec<Decoder> = decoders.collect::<Option<_>>().context("a column has changed its type")?;
        let (client, line) = self.parts();
        let counted = line.run(async {
            let mut rows = pin!(client.query_raw(&prepared, statement.values.iter().map(Bound)).await.map_err(fault)?);
            while let Some(row) = rows.try_next().await.map_err(fault)? {
                let mut cells = Vec::with_capacity(names.len());
                for (at, (name, decode)) in names.iter().zip(&decoders).enumerate() {
                    let value = row.try_get::<_, Option<Raw>>(at)?.map_or(Some(Value::Null), |raw| decode(raw.0));
                    let Some(value) = value else { bail!("the server garbled `{name}`") };
                    cells.push((name.clone(), value));
                }
                if !each(cells)? {
                    return Ok(None);
                }
            }
            Ok(Some(rows.rows_affected().unwrap_or_default()))
        })?;
        line.is_busy = counted.is_none();
        // The server counts the rows of a query too.
        let is_query = !names.is_empty() && !statement.text.to_ascii_uppercase().contains("RETURNING");
        Ok(counted.filter(|_| !is_query).unwrap_or_default())
    }

    fn columns(&mut self, query: &str) -> Result<Vec<Column>> {
        let prepared = self.prepare(query)?;
        Ok(prepared.columns().iter().map(|it| column_of(it.name(), it.type_().name())).collect())
    }

    fn table(&mut self, name: &TableName) -> Result<Table> {
        let about = |before: &str, after: &str| {
            let statement = Statement::new(Dialect::Postgres, before).then(" = to_regclass(");
            statement.bind(name.quoted(Dialect::Postgres)).then(") ").then(after)
        };
        let listed = self.rows(&about(
            "SELECT attname, coalesce(base.typname, own.typname), attnotnull, attgenerated <> '', \
             relkind IN ('r', 'p') AND NOT relrowsecurity AND NOT relhasrules, reltuples::int8 \
             FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid JOIN pg_type own ON own.oid = atttypid \
             LEFT JOIN pg_type base ON base.oid = own.typbasetype WHERE attrelid",
            "AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        ))?;
        // The index of a table that others inherit from does not cover their rows.
        let indexed = self.rows(&about(
            "SELECT indexrelid::int8, attname FROM pg_index JOIN pg_class ON pg_class.oid = indrelid \
             CROSS JOIN unnest(indkey::int2[]) WITH ORDINALITY AS part (number, place) \
             LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number WHERE indrelid",
            "AND indisunique AND indisvalid AND indpred IS NULL AND place <= indnkeyatts \
             AND NOT (relhassubclass AND relkind = 'r') ORDER BY NOT indisprimary, indexrelid, place",
        ))?;
        let column = |row: &Vec<Value>| Column {
            may_be_null: !row[2].is_true(),
            is_generated: row[3].is_true(),
            ..column_of(&row[0].to_string(), &row[1].to_string())
        };
        Ok(Table {
            columns: listed.iter().map(column).collect(),
            keys: keys_of(&indexed),
            has_rowid: false,
            takes_copy: listed.first().is_some_and(|row| row[4].is_true()),
            has_transactions: true,
            rows: listed.first().and_then(|row| count_of(&row[5])),
        })
    }

    fn insert(&mut self, insert: &Insert, rows: &[&Map]) -> Result<()> {
        if insert.takes_copy && insert.key.is_empty() {
            return self.copy(insert, rows);
        }
        for chunk in insert.chunks(rows) {
            let prepared = self.prepare(&insert.text(Dialect::Postgres, chunk.len()))?;
            let values: Vec<_> = chunk.iter().flat_map(|row| insert.values(row)).map(Bound).collect();
            let (client, line) = self.parts();
            line.run(async { client.execute_raw(&prepared, values).await.map_err(fault) })?;
        }
        Ok(())
    }

    fn is_usable(&self) -> bool {
        !self.line.is_busy
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let Some(cancel) = self.client.take().map(|client| client.cancel_token()) else { return };
        if !self.line.is_busy {
            return self.line.part(&mut self.connection);
        }
        self.connection.abort();
        self.line.part(async {
            let socket = dial(&self.login).await?;
            match securer(&self.login)? {
                Some(tls) => cancel.cancel_query_raw(socket, tls).await?,
                None => cancel.cancel_query_raw(socket, NoTls).await?,
            }
            anyhow::Ok(())
        });
    }
}
