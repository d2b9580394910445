//! Reading by a cursor.

use super::{Brand, Database, crash, ids, sorted, wait_for_problem};
use crate::support::{Agent, recipe, wait_until};

fn create_events(database: &Database) {
    let time = if database.brand == Brand::Mariadb { "DATETIME(6)" } else { "TIMESTAMP" };
    database
        .run(&format!("CREATE TABLE t (id INT PRIMARY KEY, at {time}, note TEXT); CREATE INDEX by_time ON t (at, id)"));
}

fn add(id: i64, second: &str) -> String {
    format!("INSERT INTO t (id, at) VALUES ({id}, '2027-01-08 12:00:{second}')")
}

#[track_caller]
fn wait_for_ids(agent: &Agent, expected: &[i64]) {
    wait_until("the rows are out", || ids(agent).len() >= expected.len());
    assert_eq!(ids(agent), expected);
}

#[test]
fn a_row_that_commits_late_behind_the_cursor_is_read_once_even_after_a_kill() {
    for database in Database::servers() {
        create_events(&database);
        // With no grace, only the open transaction can hold the floor.
        let (mut agent, mut late) =
            (database.reader("table: t, cursor: at, every: 20ms, grace: 0s"), database.session());
        late.run(&format!("BEGIN; {}", add(1, "01")));
        database.run(&add(2, "02"));
        wait_for_ids(agent.start(), &[2]);
        // After the kill `file_out` recognises only its last batch, so the one before must have left the queue.
        agent.wait_until_queued("show", 0);
        database.run(&add(3, "03"));
        wait_for_ids(&agent, &[2, 3]);
        agent.kill();
        late.run("COMMIT");
        database.run(&add(4, "04"));
        wait_for_ids(agent.start(), &[2, 3, 1, 4]);
    }
}

#[test]
fn by_default_a_job_finds_the_row_that_committed_late_in_its_next_run() {
    for database in Database::servers() {
        create_events(&database);
        let (mut agent, mut late) = (database.reader("table: t, cursor: id"), database.session());
        late.run(&format!("BEGIN; {}", add(1, "01")));
        database.run(&add(2, "02"));
        assert_eq!(ids(agent.run_job()), [2]);
        late.run("COMMIT");
        assert_eq!(ids(agent.run_job().run_job()), [2, 1]);
    }
}

#[test]
fn a_backlog_behind_an_open_transaction_waits_for_it_and_says_so() {
    for database in Database::servers() {
        create_events(&database);
        let (mut agent, mut late) = (database.reader("table: t, cursor: id"), database.session());
        late.run(&format!("BEGIN; {}", add(3000, "01")));
        database.run(&format!("INSERT INTO t (id) SELECT n FROM {} WHERE n <> 3000", database.numbers(9000)));
        wait_for_problem(agent.start(), "rows", "open transaction");
        late.run("COMMIT");
        assert_eq!(agent.wait().code(), Some(0));
        assert_eq!(sorted(ids(&agent)), Vec::from_iter(1..=9000));
    }
}

#[test]
fn five_rows_with_one_timestamp_are_read_once_in_pages_of_two() {
    for database in Database::of_each_brand() {
        create_events(&database);
        database.run(&Vec::from_iter((1..=5).map(|id| add(id, "00"))).join(";"));
        // The query has no key at all.
        for source in ["table: t", "query: 'SELECT * FROM t'"] {
            let flow = database.reading(&format!("{source}, cursor: at, grace: 0s"));
            let mut agent = Agent::new(&(flow + "limits: { records_per_second: 20 }"));
            crash(&mut agent, "root.after_ack:1");
            assert_eq!(sorted(ids(agent.run_job())), [1, 2, 3, 4, 5], "{:?} {source}", database.brand);
        }
    }
}

#[test]
fn microseconds_stay_in_values_and_in_the_cursor_so_the_second_poll_is_empty() {
    for database in Database::of_each_brand() {
        create_events(&database);
        database.run(&[add(1, "00.123456"), add(2, "00.123789")].join(";"));
        let mut agent = database.reader("table: t, columns: [at], cursor: at, grace: 0s");
        let expected = [r#"{"at":"2027-01-08 12:00:00.123456"}"#, r#"{"at":"2027-01-08 12:00:00.123789"}"#];
        assert_eq!(agent.run_job().run_job().lines("out"), expected);
        database.run(&add(0, "00.123790"));
        assert_eq!(agent.run_job().lines("out")[2..], [r#"{"at":"2027-01-08 12:00:00.123790"}"#]);
    }
}

#[test]
fn a_row_whose_cursor_is_null_is_read_and_again_when_it_gets_one() {
    for database in Database::of_each_brand() {
        create_events(&database);
        let mut agent = database.reader("table: t, cursor: at");
        database.run(&format!("INSERT INTO t (id) VALUES (1); {}", add(2, "00")));
        assert_eq!(ids(agent.run_job()), [2, 1]);
        database.run("INSERT INTO t (id) VALUES (3); UPDATE t SET at = '2027-01-08 12:00:05' WHERE id = 1");
        assert_eq!(ids(agent.run_job().run_job()), [2, 1, 1, 3]);
    }
}

#[test]
fn a_second_change_within_one_tick_of_the_cursor_is_not_lost() {
    let sqlite = Database::new(Brand::Sqlite);
    create_events(&sqlite);
    sqlite.run(&[add(1, "00"), add(2, "01")].join(";"));
    let mut agent = sqlite.reader("table: t, cursor: at");
    agent.run_job();
    sqlite.run("UPDATE t SET note = 'changed'");
    assert_eq!(ids(agent.run_job().run_job()), [1, 2, 2]);
}

#[test]
fn polls_that_find_nothing_write_nothing() {
    let sqlite = Database::new(Brand::Sqlite);
    create_events(&sqlite);
    for settings in ["cursor: id", "channels: 2"] {
        let mut agent = sqlite.reader(&format!("table: t, every: 5ms, {settings}"));
        agent.start().wait_until_running();
        let log = || std::fs::read(agent.path("data/queues.db-wal")).unwrap();
        wait_until("dozens of polls have left the store as it was", || {
            let (before, reads) = (log(), agent.usage("syscr"));
            wait_until("it has polled", || agent.usage("syscr") > reads + 200);
            log() == before
        });
    }
}

#[test]
fn the_sync_example_carries_new_and_changed_rows_to_the_head_office() {
    let [postgres, mariadb] = Database::servers();
    mariadb.run(
        "CREATE TABLE orders (id INT PRIMARY KEY, state TEXT, updated_at TIMESTAMP(6) DEFAULT NOW(6) ON UPDATE NOW(6))",
    );
    postgres.run("CREATE TABLE orders (site TEXT, id INT, state TEXT, updated_at TIMESTAMPTZ, PRIMARY KEY (site, id))");
    let (line, office) = (mariadb.url(), postgres.url());
    let changes = [
        ("mysql://gateway@127.0.0.1/line", line.as_str()),
        ("postgres://gateway@${HQ_HOST}/plant", &office),
        (", password_file: line.password", ""),
        (", password_file: hq.password, tls: {}", ""),
        ("every: 10s", "every: 20ms"),
    ];
    let mut agent = Agent::new(&recipe("sql-sync.yaml", &changes));
    agent.write("agent.yaml", "id: north");
    mariadb.run("INSERT INTO orders (id, state) VALUES (1, 'open'), (2, 'open')");
    agent.start();
    postgres.wait_for("SELECT count(*) FROM orders", "2");
    mariadb.run("UPDATE orders SET state = 'done' WHERE id = 1");
    postgres.wait_for("SELECT site, id, state, ';' FROM orders ORDER BY id", "north|1|done|;north|2|open|;");
    assert!(!agent.stop().log().contains("WARN"));
}
