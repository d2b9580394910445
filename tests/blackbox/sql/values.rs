use super::{Brand, Database, copying, loader};
use crate::support::Agent;

/// Copies `one` into `two` directly, and into `three` as JSON text.
fn copy_twice(database: &Database, mode: &str) {
    let flow = copying(database, "table: one", database, &format!("table: two, mode: {mode}"));
    let as_json = format!(
        "  text: {{ type: set, from: rows, content: '{{{{ this }}}}' }}\n  \
                           third: {{ type: sql_out, from: text, url: '{}', table: three, mode: {mode} }}",
        database.url()
    );
    let dirty = Agent::new(&(flow + &as_json)).run_job().dead_letters();
    assert!(dirty.is_empty(), "{dirty:?}");
}

#[test]
fn postgres_values_come_through_copy_upsert_and_json_exactly() {
    let postgres = Database::new(Brand::Postgres);
    postgres.run(
        r#"CREATE TYPE mood AS ENUM ('good', 'bad');
        CREATE TABLE one (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED,
          big int8, exact numeric(60, 30), single real, level float8, is_on bool, at timestamptz, wall timestamp, day date,
          note text, raw bytea, doc json, tree jsonb, tags text[], span interval, uid uuid, net inet, feel mood, clock timetz);
        INSERT INTO one (big, exact, single, level, is_on, at, wall, day, note, raw, doc, tree, tags, span, uid, net, feel, clock) VALUES
          (9223372036854775807, 123456789012345678901234567890.000000000000000000000000000001, 3.4028235e38, 0.30000000000000004, true,
           '2027-03-28 02:30:00.123456+05:45', '2027-03-28 02:30:00.000001', '2024-02-29', E'a\tb\\N\r\n\\. ''😀', '\x00ff5c0a',
           '{"b": 1,  "b": 2}', 'null', '{a,NULL,"b\\\"c"}', '-1 mon 2 days 00:00:00.5', gen_random_uuid(), '::1/64', 'bad', '10:00+02'),
          (-9223372036854775808, -0.00001, 1e-45, '-0', false, '9999-12-31 23:59:59+00', '0044-03-15 12:00 BC', '294276-12-31', '', '',
           '"text"', '[1.10]', '{}', '0', NULL, '10.0.0.1', NULL, NULL),
          (0, 10000, 21.6, 5e-324, NULL, '-infinity', 'infinity', '-infinity', '\N', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
        INSERT INTO one (at) VALUES (NULL), ('0001-01-01 00:00+00'), ('0001-12-31 23:00+00 BC'), ('1969-12-31 23:59:59.5+00');
        CREATE TABLE two (LIKE one INCLUDING ALL); CREATE TABLE three (LIKE one INCLUDING ALL)"#,
    );
    let all = |table: &str| postgres.run(&format!("SELECT * FROM {table} ORDER BY id"));
    for mode in ["insert", "upsert"] {
        postgres.run("TRUNCATE two, three");
        copy_twice(&postgres, mode);
        assert_eq!([all("two"), all("three")], [all("one"), all("one")], "{mode}");
    }
    // JSON has no form for these.
    postgres.run("TRUNCATE two; INSERT INTO one (exact, single, level) VALUES ('NaN', '-Infinity', 'NaN')");
    Agent::new(&copying(&postgres, "table: one", &postgres, "table: two")).run_job();
    assert_eq!(all("two"), all("one"));
}

#[test]
fn mariadb_values_come_through_insert_upsert_and_json_exactly() {
    let mariadb = Database::new(Brand::Mariadb);
    mariadb.run(
        r#"SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
        CREATE TABLE one (id INT AUTO_INCREMENT PRIMARY KEY, big BIGINT UNSIGNED, exact DECIMAL(65, 30), padded DECIMAL(8, 2) ZEROFILL,
          single FLOAT, level DOUBLE, at TIMESTAMP(6) NULL, wall DATETIME(6), day DATE, span TIME(6), yr YEAR, bits BIT(64), note TEXT,
          old VARCHAR(9) CHARSET latin1, raw BLOB, doc JSON, feel ENUM('good', 'bad'), tags SET('a', 'b'), twice INT AS (yr * 2));
        INSERT INTO one VALUES
          (0, 18446744073709551615, 12345678901234567890123456789012345.000000000000000000000000000001, 1.5, 16777215, 0.30000000000000004,
           '2027-03-28 02:30:00.123456', '9999-12-31 23:59:59.999999', '2024-02-29', '-838:59:58.000001', 2155, 0xFFFFFFFFFFFFFFFE,
           'a\tb\0\\N\r\n''😀', 'größe', 0x00ff5c0a, '{"b": 1}', 'bad', 'a,b', DEFAULT),
          (1, 0, -0.00001, 0, 3.402823466e38, 5e-324, 0, '0000-00-00 12:00:00', '0000-00-00', 0, 1901, 0, '', '', '', 'null', 'good', '', DEFAULT);
        INSERT INTO one (id) VALUES (2);
        CREATE TABLE two LIKE one; CREATE TABLE three LIKE one"#,
    );
    let all =
        |table: &str| mariadb.run(&format!("SELECT *, single + 0e0, hex(raw), hex(bits) FROM {table} ORDER BY id"));
    for mode in ["insert", "upsert"] {
        mariadb.run("TRUNCATE two; TRUNCATE three");
        copy_twice(&mariadb, mode);
        assert_eq!([all("two"), all("three")], [all("one"), all("one")], "{mode}");
    }
}

#[test]
fn sqlite_values_keep_their_type_whatever_their_column() {
    let sqlite = Database::new(Brand::Sqlite);
    sqlite.run(
        "CREATE TABLE one (big INTEGER, level REAL, note TEXT, raw BLOB, loose);
         INSERT INTO one VALUES (9223372036854775807, 0.30000000000000004, 'a' || char(0) || '😀', x'00ff', 1.0),
           (20.5, 'text', '', x'', '1'), (NULL, NULL, NULL, NULL, NULL);
         CREATE TABLE two AS SELECT * FROM one WHERE 0; CREATE TABLE three (big INTEGER, level REAL, note TEXT, raw BLOB, loose)",
    );
    copy_twice(&sqlite, "insert");
    let all = |table: &str| {
        sqlite.run(&format!("SELECT quote(big), quote(level), note, quote(raw), quote(loose) FROM {table}"))
    };
    assert_eq!([all("two"), all("three")], [all("one"), all("one")]);
}

#[test]
fn a_zero_date_with_a_time_and_a_tinyint_of_22_stall_nothing() {
    let mariadb = Database::new(Brand::Mariadb);
    mariadb.run(
        "CREATE TABLE t (id INT PRIMARY KEY, at DATETIME NOT NULL, flag TINYINT(1));
         INSERT INTO t VALUES (1, '0000-00-00 12:00:00', 22), (2, '2027-01-08 12:00:00', 1)",
    );
    let mut agent = mariadb.reader("table: t, cursor: at");
    agent.run_job();
    mariadb.run("INSERT INTO t VALUES (3, '2027-01-08 12:00:01', 0)");
    let expected = [
        r#"{"id":1,"at":"0000-00-00 12:00:00","flag":22}"#,
        r#"{"id":2,"at":"2027-01-08 12:00:00","flag":1}"#,
        r#"{"id":3,"at":"2027-01-08 12:00:01","flag":0}"#,
    ];
    assert_eq!(agent.run_job().lines("out"), expected);
}

#[test]
fn names_and_values_never_become_sql() {
    for database in Database::of_each_brand() {
        let (table, order, odd) = match database.brand {
            Brand::Mariadb => ("`My \"`` t`", "`order`", "`a\"``:b?`"),
            _ => ("\"My \"\"` t\"", "\"order\"", "\"a\"\"`:b?\""),
        };
        database.run(&format!("CREATE TABLE {table} ({order} INT PRIMARY KEY, {odd} TEXT)"));
        let line = r#"{"order":1,"a\"`:b?":"'); DROP TABLE x; --\\"}"#;
        for mode in ["upsert", "insert"] {
            loader(&database.url(), &format!("table: 'My \"` t', mode: {mode}"), &[line]).run_job();
        }
        assert_eq!(database.reader("table: 'My \"` t', cursor: order").run_job().lines("out"), [line]);
    }
}
