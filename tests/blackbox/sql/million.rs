use std::os::unix::process::ExitStatusExt;

use super::{Database, copying};
use crate::support::{Agent, wait_while_it_moves};

const ROWS: u64 = 1_000_000;
const MEMORY_LIMIT: u64 = 40_000_000;
/// A debug build maps three times as much. The sweep measures all of a release's memory.
const RELEASE_CODE: u64 = 8_000_000;
/// Just before and after the source's position is stored, and between the destination's commit and the release.
const KILLS: [&str; 5] = [
    "append.before_commit:9",
    "append.after_commit:14",
    "sink.before_release:11",
    "root.after_ack:77",
    "sink.before_release:23",
];

const MARIADB_COLUMNS: &str = "id BIGINT NOT NULL, serial BIGINT UNSIGNED, price DECIMAL(30, 10), level DOUBLE, is_on BOOLEAN, \
                               seen TIMESTAMP(6) NULL, day DATE, note VARCHAR(40), raw VARBINARY(16)";
const MARIADB_ROW: &str = "n, 18446744073709551615 - n, n * 12345678901.0123456789, sqrt(n + 0.5e0), n % 3 = 0, \
     TIMESTAMP '2027-01-08 12:00:00' + INTERVAL n * 1000003 MICROSECOND, DATE '1960-01-01' + INTERVAL n % 40000 DAY, \
     CASE n % 5 WHEN 0 THEN NULL WHEN 1 THEN '' ELSE concat('😀\t\\\\N ', n) END, unhex(left(md5(n), n % 9 * 2))";
const POSTGRES_COLUMNS: &str = "id int8 NOT NULL, serial numeric(20), price numeric(30, 10), level float8, is_on bool, \
                                seen timestamptz, day date, note text, raw bytea";

/// Each server spells a row the same way, and sums a hash of that.
const MARIADB_SUM: &str = "SELECT count(*), count(DISTINCT id), sum(CAST(conv(left(md5(concat_ws(',', id, serial, price, level, is_on, \
     unix_timestamp(seen), day, coalesce(note, 'none'), lower(hex(raw)))), 12), 16, 10) AS SIGNED)) FROM";
const POSTGRES_SUM: &str = "SELECT count(*), count(DISTINCT id), sum(('x' || left(md5(concat_ws(',', id, serial, price, level, is_on::int, \
     extract(epoch FROM seen), day, coalesce(note, 'none'), encode(raw, 'hex'))), 12))::bit(48)::int8) FROM";

/// Gives the agent's peak memory once it has ended, with the code of a release in the place of its own.
fn watch(agent: &Agent) -> u64 {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", agent.pid())).unwrap_or_default();
    let figure = |text: &str, name: &str| text.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
    let mut peak = 0;
    wait_while_it_moves("the agent ends", || {
        let Some(kib) = figure(&read("status"), "RssAnon:") else { return Ok(peak + RELEASE_CODE) };
        peak = peak.max(kib << 10);
        Err(figure(&read("io"), "wchar:").unwrap_or_default() >> 20)
    })
}

fn copy_through_five_kills(flow: &str) {
    let (mut agent, mut peak) = (Agent::new(flow), 0);
    for point in KILLS {
        peak = peak.max(watch(agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:crash"))])));
        assert_eq!(agent.wait().signal(), Some(9), "{point}");
    }
    peak = peak.max(watch(agent.start()));
    assert_eq!(agent.wait().code(), Some(0));
    assert!(agent.log().contains("1,000,000 read, 1,000,000 written, 0 dirty"));
    println!("peak memory: {peak} bytes");
    assert!((RELEASE_CODE + 1..MEMORY_LIMIT).contains(&peak), "{peak} bytes");
}

#[test]
fn a_million_rows_go_from_mariadb_to_postgres_and_back_through_five_kills_each_way() {
    let [postgres, mariadb] = Database::servers();
    mariadb.run(&format!(
        "CREATE TABLE first ({MARIADB_COLUMNS}, PRIMARY KEY (id)); CREATE TABLE last ({MARIADB_COLUMNS});
         INSERT INTO first SELECT {MARIADB_ROW} FROM {}",
        mariadb.numbers(ROWS)
    ));
    postgres.run(&format!("CREATE TABLE middle ({POSTGRES_COLUMNS})"));
    let expected = mariadb.one(&format!("{MARIADB_SUM} first"));
    assert!(expected.starts_with(&format!("{ROWS}|{ROWS}|")));

    // No destination has a key while it is written, so nothing but the agent keeps a row from coming twice.
    let there = "table: middle, before: TRUNCATE middle, after: 'ALTER TABLE middle ADD PRIMARY KEY (id)'";
    copy_through_five_kills(&copying(&mariadb, "table: first", &postgres, there));
    assert_eq!(postgres.one(&format!("{POSTGRES_SUM} middle")), expected);
    copy_through_five_kills(&copying(&postgres, "table: middle", &mariadb, "table: last"));
    assert_eq!(mariadb.one(&format!("{MARIADB_SUM} last")), expected);
}
