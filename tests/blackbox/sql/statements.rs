//! The single statements that a workflow runs.

use std::sync::Arc;

use weirgate::core::{Map, Value, json, testing};
use weirgate_sql::{Connection, Executed, MAX_ROWS, execute};

use super::{Brand, Database};

fn connection(database: &Database) -> Arc<Connection> {
    testing::settings(&format!("url: '{}'", database.url()))
}

#[tokio::test]
async fn a_statement_has_its_parameters_bound_and_gives_its_rows_or_how_many_it_changed() {
    let parameters = Map::from_iter([("id", Value::Int(i64::MAX)), ("note", "'; --:id".into())]);
    for database in Database::of_each_brand() {
        let connection = connection(&database);
        let run = async |statement: &str| {
            let Executed { rows, changed } = execute(&connection, statement, &parameters).await?;
            let rows = json::to_vec(&Vec::from_iter(rows.into_iter().map(Value::Map)).into());
            anyhow::Ok(format!("{} {changed}", String::from_utf8(rows)?))
        };
        assert_eq!(run("CREATE TABLE t (id BIGINT, note TEXT);").await.unwrap(), "[] 0");
        assert_eq!(run("INSERT INTO t VALUES (:id, :note), (1, ':note')").await.unwrap(), "[] 2");
        let found = run("SELECT * FROM t WHERE id = :id OR id > :id").await.unwrap();
        assert_eq!(found, r#"[{"id":9223372036854775807,"note":"'; --:id"}] 0"#);
        let many = format!("SELECT n FROM {}", database.numbers(MAX_ROWS as u64 + 1));
        assert!(run(&many).await.unwrap_err().to_string().contains("more than 1000 rows"));
        assert!(run("DELETE FROM t; DROP TABLE t").await.is_err());
        assert_eq!(run("DELETE FROM t").await.unwrap(), "[] 2");
    }
}

#[tokio::test]
async fn a_statement_that_is_given_up_is_cancelled_on_the_server() {
    for database in Database::servers() {
        let (sleep, running) = match database.brand {
            Brand::Postgres => (
                "SELECT pg_sleep(600)",
                "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
            ),
            _ => (
                "SELECT sleep(600)",
                "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND state = 'User sleep'",
            ),
        };
        let (connection, none) = (connection(&database), Map::default());
        tokio::select! {
            biased;
            ended = execute(&connection, sleep, &none) => panic!("{ended:?}"),
            () = async { database.wait_for(running, "1") } => {}
        }
        database.wait_for(running, "0");
    }
}
