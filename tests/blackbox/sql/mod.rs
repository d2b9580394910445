//! `sql_in` and `sql_out` against SQLite, and real PostgreSQL and MariaDB servers.

mod access;
mod following;
#[cfg(all(feature = "web", feature = "workflows", feature = "field"))]
mod large;
mod million;
mod reading;
mod servers;
mod statements;
mod values;
mod writing;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::sync::Arc;

use rusqlite::types::ValueRef;
use serde_json::Value;
use tempfile::TempDir;

use self::servers::Instance;
use crate::support::{Agent, text, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Brand {
    Sqlite,
    Postgres,
    Mariadb,
}

/// An empty database of one test's own.
struct Database {
    brand: Brand,
    name: String,
    server: Option<Arc<Instance>>,
    folder: TempDir,
}

impl Database {
    fn new(brand: Brand) -> Self {
        let server = (brand != Brand::Sqlite).then(|| Instance::shared(brand));
        let name = if brand == Brand::Postgres { "postgres" } else { "mysql" }.into();
        let (database, name) =
            (Self { brand, name, server, folder: TempDir::new().unwrap() }, format!("d{}", fastrand::u64(..)));
        if database.server.is_some() {
            database.run(&format!("CREATE DATABASE {name}"));
        }
        Self { name, ..database }
    }

    fn servers() -> [Self; 2] {
        [Brand::Postgres, Brand::Mariadb].map(Self::new)
    }

    fn of_each_brand() -> [Self; 3] {
        [Brand::Sqlite, Brand::Postgres, Brand::Mariadb].map(Self::new)
    }

    fn server(&self) -> &Instance {
        self.server.as_ref().unwrap()
    }

    fn url(&self) -> String {
        match &self.server {
            Some(server) => self.url_for("admin", server.port),
            None => format!("sqlite://{}/test.db", self.folder.path().display()),
        }
    }

    fn url_for(&self, login: &str, port: u16) -> String {
        let scheme = if self.brand == Brand::Postgres { "postgres" } else { "mysql" };
        format!("{scheme}://{login}@127.0.0.1:{port}/{}", self.name)
    }

    /// The rows of the last statement, with `|` between cells.
    #[track_caller]
    fn run(&self, statements: &str) -> Vec<String> {
        if self.server.is_none() {
            return self.run_in_sqlite(statements);
        }
        let mut client = self.session().0.take().unwrap();
        client.stdin.take().unwrap().write_all(statements.as_bytes()).unwrap();
        let output = client.wait_with_output().unwrap();
        assert!(output.status.success(), "{statements}: {}", text(&output.stderr));
        text(&output.stdout).lines().map(|line| line.replace('\t', "|")).collect()
    }

    fn run_in_sqlite(&self, statements: &str) -> Vec<String> {
        let connection = rusqlite::Connection::open(self.folder.path().join("test.db")).unwrap();
        connection.busy_timeout(crate::support::PATIENCE).unwrap();
        let (first, last) = statements.rsplit_once(';').unwrap_or(("", statements));
        connection.execute_batch(first).unwrap();
        let mut statement = connection.prepare(last).unwrap();
        let cell = |cell: ValueRef| match cell {
            ValueRef::Null => "NULL".into(),
            ValueRef::Integer(number) => number.to_string(),
            ValueRef::Real(number) => number.to_string(),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => text(bytes),
        };
        let width = statement.column_count();
        let rows = statement
            .query_map([], |row| Ok(Vec::from_iter((0..width).map(|at| cell(row.get_ref_unwrap(at)))).join("|")));
        rows.unwrap().map(Result::unwrap).collect()
    }

    #[track_caller]
    fn one(&self, query: &str) -> String {
        self.run(query).concat()
    }

    #[track_caller]
    fn wait_for(&self, query: &str, expected: &str) {
        wait_until(&format!("{query} gives {expected} in {:?}", self.brand), || self.one(query) == expected);
    }

    /// A table of one column, `n`, from 1.
    fn numbers(&self, count: u64) -> String {
        match self.brand {
            Brand::Sqlite => {
                format!("(WITH s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s)")
            }
            Brand::Postgres => format!("generate_series(1, {count}) AS n"),
            Brand::Mariadb => format!("(SELECT CAST(seq AS SIGNED) AS n FROM seq_1_to_{count}) AS s"),
        }
    }

    fn session(&self) -> Session {
        let mut client = self.server().client(&self.name);
        Session(Some(client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    /// An agent whose `rows` reads with these settings, and prints.
    fn reader(&self, settings: &str) -> Agent {
        Agent::new(&self.reading(settings))
    }

    fn reading(&self, settings: &str) -> String {
        format!(
            "processors:\n  rows: {{ type: sql_in, url: '{}', {settings} }}\n  show: {{ type: file_out, from: rows, path: out }}\n",
            self.url()
        )
    }
}

/// A connection that stays open between statements.
struct Session(Option<Child>);

impl Session {
    fn run(&mut self, statements: &str) {
        let client = self.0.as_mut().unwrap();
        writeln!(client.stdin.as_mut().unwrap(), "{statements}; SELECT 'done';").unwrap();
        assert!(BufReader::new(client.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "done"));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|client| _ = client.wait());
    }
}

/// The `id` of each row that a [`Database::reader`] has printed.
fn ids(agent: &Agent) -> Vec<i64> {
    let rows = agent.lines("out").into_iter().filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    rows.map(|row| row["id"].as_i64().unwrap()).collect()
}

fn sorted(mut ids: Vec<i64>) -> Vec<i64> {
    ids.sort_unstable();
    ids
}

/// Runs the agent until it gets SIGKILL at this point.
#[track_caller]
fn crash(agent: &mut Agent, point: &str) {
    assert_eq!(agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:crash"))]).wait().signal(), Some(9));
}

#[track_caller]
fn wait_for_problem(agent: &Agent, processor: &str, cause: &str) {
    wait_until(cause, || agent.processor(processor)["problem"].as_str().is_some_and(|problem| problem.contains(cause)));
}

/// A flow that writes the lines of `in.jsonl` with these settings.
fn loading(url: &str, settings: &str) -> String {
    format!(
        "processors:\n  lines: {{ type: file_in, paths: [in.jsonl], follow: false }}\n  \
         store: {{ type: sql_out, from: lines, url: '{url}', {settings} }}\n"
    )
}

fn loader(url: &str, settings: &str, lines: &[&str]) -> Agent {
    let agent = Agent::new(&loading(url, settings));
    agent.write("in.jsonl", lines.join("\n") + "\n");
    agent
}

fn copying(from: &Database, reading: &str, to: &Database, writing: &str) -> String {
    format!(
        "processors:\n  rows: {{ type: sql_in, url: '{}', {reading} }}\n  store: {{ type: sql_out, from: rows, url: '{}', {writing} }}\n",
        from.url(),
        to.url()
    )
}
