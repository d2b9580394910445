//! Reading a whole table or query.

use super::{Brand, Database, copying, crash, ids, sorted, wait_for_problem};
use crate::support::{Agent, wait_until};

const ROWS: i64 = 6000;

fn fill(database: &Database, key: &str) {
    let numbers = database.numbers(ROWS as u64);
    database.run(&format!(
        "CREATE TABLE t (id INT NOT NULL, code VARCHAR(9) NOT NULL {key}); \
         INSERT INTO t SELECT n, substr('aBcDeFg', 1 + n % 7, 1) FROM {numbers}"
    ));
}

/// An agent that was killed when it had stored some of the rows.
fn interrupted(database: &Database, settings: &str) -> Agent {
    let mut agent = Agent::new(&(database.reading(settings) + "limits: { records_per_second: 5000 }"));
    crash(&mut agent, "append.after_commit:1");
    agent.write("flow.yaml", database.reading(settings));
    agent
}

#[test]
fn a_killed_read_resumes_by_key_in_every_channel_and_a_finished_one_starts_over() {
    for database in Database::of_each_brand() {
        fill(&database, ", PRIMARY KEY (code, id)");
        for settings in ["table: t, columns: [id], channels: 3", "query: 'SELECT * FROM t;', key: id, channels: 2"] {
            let mut agent = interrupted(&database, settings);
            assert_eq!(sorted(ids(agent.run_job())), Vec::from_iter(1..=ROWS), "{:?} {settings}", database.brand);
            assert_eq!(ids(agent.run_job()).len(), 2 * ROWS as usize);
        }
    }
}

#[test]
fn a_read_with_no_key_or_one_that_is_not_unique_resumes_too() {
    for database in Database::of_each_brand() {
        fill(&database, "");
        for settings in ["table: t", "table: t, key: code", "query: 'SELECT id FROM t ORDER BY id DESC'"] {
            let read = ids(interrupted(&database, settings).run_job());
            assert!(!settings.contains("DESC") || read.is_sorted_by(|one, next| one > next));
            assert_eq!(sorted(read), Vec::from_iter(1..=ROWS), "{:?} {settings}", database.brand);
        }
    }
}

#[test]
fn a_read_with_no_key_refuses_to_resume_among_other_rows() {
    let sqlite = Database::new(Brand::Sqlite);
    fill(&sqlite, "");
    let mut agent = interrupted(&sqlite, "query: 'SELECT * FROM t'");
    sqlite.run("DELETE FROM t WHERE id = 1");
    wait_for_problem(agent.start(), "rows", "cannot resume");
    assert_eq!(agent.kill().cli(&["run", "flow.yaml", "--restart"]).code, Some(0));
    assert!(ids(&agent).ends_with(&Vec::from_iter(2..=ROWS)));
}

#[test]
fn a_mistake_in_a_name_or_a_key_is_a_problem_that_names_it() {
    for database in Database::of_each_brand() {
        database.run("CREATE TABLE t (id INT, code INT); INSERT INTO t VALUES (1, NULL)");
        for (settings, cause) in [
            ("table: missing", "no table `missing`"),
            ("table: t, cursor: cod", "did you mean `code`"),
            ("table: t, key: code", "it is NULL in a row"),
            ("query: 'SELECT id, id FROM t'", "two columns are named `id`"),
        ] {
            wait_for_problem(database.reader(settings).start(), "rows", cause);
        }
    }
}

#[test]
fn an_address_or_a_condition_with_more_than_it_may_have_is_refused() {
    let sqlite = Database::new(Brand::Sqlite);
    for (flow, cause) in [
        (sqlite.reading("table: t").replace("test.db", "test.db?mode=ro"), "takes no options"),
        (sqlite.reading("table: t, where: WHERE id > 1"), "leave out `WHERE`"),
    ] {
        let ran = Agent::new(&flow).cli(&["check"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{ran:?}");
    }
}

#[test]
fn text_that_sqlite_keeps_in_a_blob_column_is_copied_and_not_taken_for_base64() {
    let sqlite = Database::new(Brand::Sqlite);
    sqlite.run("CREATE TABLE t (raw BLOB); CREATE TABLE u (raw BLOB); INSERT INTO t VALUES ('test'), (7), (x'41')");
    Agent::new(&copying(&sqlite, "table: t", &sqlite, "table: u")).run_job();
    assert_eq!(sqlite.run("SELECT raw FROM u"), ["test", "7", "A"]);
}

#[test]
fn a_reader_that_is_held_back_lets_sqlites_writers_through() {
    let (source, target) = (Database::new(Brand::Sqlite), Database::new(Brand::Sqlite));
    source.run(&format!("CREATE TABLE t AS SELECT n AS id, randomblob(200) AS raw FROM {}", source.numbers(5000)));
    let mut agent = Agent::new(&copying(&source, "table: t", &target, "table: t, max_size: 128 KiB"));
    agent.start();
    wait_until("rows are queued", || agent.queued("store") > 0);
    source.run("INSERT INTO t VALUES (5001, NULL)");
    target.run("CREATE TABLE t (id, raw)");
    assert_eq!(agent.wait().code(), Some(0));
    assert_eq!(target.one("SELECT count(*), count(DISTINCT id) FROM t"), "5001|5001");
}
