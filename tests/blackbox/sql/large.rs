//! Large rows.

use super::{Brand, Database, copying, ids};
use crate::limits::run_capped;
use crate::support::Agent;

const MIB: usize = 1 << 20;

#[test]
fn a_row_past_the_limit_is_a_dead_letter_with_its_key_and_the_next_is_read_in_64_mb() {
    for database in Database::of_each_brand() {
        let (columns, filled): (_, fn(usize) -> String) = match database.brand {
            Brand::Sqlite => ("note TEXT, raw BLOB", |size| format!("printf('%.*c', {size}, 'a')")),
            Brand::Postgres => ("note TEXT, raw BYTEA", |size| format!("repeat('a', {size})")),
            Brand::Mariadb => ("note LONGTEXT, raw LONGBLOB", |size| format!("repeat('a', {size})")),
        };
        let cast = if database.brand == Brand::Postgres { "::bytea" } else { "" };
        // The last but one is too large only as a whole.
        let sizes = [(1, 1), (8 * MIB + 1, 1), (65 * MIB, 1), (1, 65 * MIB), (4 * MIB, 4 * MIB + 1), (1, 1)];
        let row = |(id, (note, raw))| format!("({id}, {}, {}{cast})", filled(note), filled(raw));
        let rows = Vec::from_iter((1..).zip(sizes).map(row)).join(", ");
        database.run(&format!("CREATE TABLE t (id INT PRIMARY KEY, {columns}); INSERT INTO t VALUES {rows}"));
        for settings in ["table: t", "query: 'SELECT * FROM t', cursor: id"] {
            let mut agent = database.reader(settings);
            run_capped(&mut agent);
            assert_eq!(ids(&agent), [1, 6], "{:?} {settings}", database.brand);
            let dead = agent.dead_letters();
            assert_eq!(dead.len(), 4);
            for ((letter, id), column) in dead.iter().zip(2..).zip(["note", "note", "raw", "raw"]) {
                let reason = format!("with its `{column}` the row is over the 8 MiB of `max_row`");
                assert!(letter["attributes"]["error"].as_str().unwrap().starts_with(&reason), "{letter}");
                assert_eq!(letter["content"]["id"], id, "{letter}");
            }
        }
    }
}

#[test]
fn a_row_just_within_the_limit_is_read_and_a_refused_one_is_not_refused_again() {
    let sqlite = Database::new(Brand::Sqlite);
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, note TEXT); INSERT INTO t VALUES (1, 'four'), (2, 'five!')");
    let mut agent = sqlite.reader("table: t, cursor: id, max_row: 4");
    assert_eq!(agent.run_job().run_job().lines("out"), [r#"{"id":1,"note":"four"}"#]);
    assert_eq!(agent.dead_letters().len(), 1);
    let mut with_no_key = sqlite.reader("query: 'SELECT * FROM t', max_row: 4");
    assert_eq!((ids(with_no_key.run_job()), with_no_key.dead_letters().len()), (vec![1], 1));
}

#[test]
fn large_blobs_take_no_more_memory_than_small_rows() {
    let [postgres, mariadb] = Database::servers();
    let numbers = mariadb.numbers(120);
    mariadb.run(&format!("CREATE TABLE t (id INT PRIMARY KEY, raw LONGBLOB); INSERT INTO t SELECT n, repeat(md5(n), 16384) FROM {numbers}"));
    postgres.run("CREATE TABLE t (id INT PRIMARY KEY, raw BYTEA)");
    let mut agent = Agent::new(&copying(&mariadb, "table: t, cursor: id, every: 1h", &postgres, "table: t"));
    agent.start();
    for rows in (10..=120).step_by(10) {
        postgres.wait_for(&format!("SELECT count(*) >= {rows} FROM t"), "t");
    }
    let data = agent.usage("VmHWM") - agent.usage("RssFile");
    assert!(data < 32_000, "{data} KiB for 60 MiB of rows");
    assert_eq!(postgres.one("SELECT count(*) FROM t WHERE raw = repeat(md5(id::text), 16384)::bytea"), "120");
}
