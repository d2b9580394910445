//! SQL as users write it, and values as PostgreSQL sends them.

use weirgate_core::{Map, json};
use weirgate_sql::parsers::{Dialect, Statement, TableName, Type, decoder};

use super::{Harness, owned};

pub const ALL: &[Harness] = &[
    Harness::new("sql_statement", statement, || {
        owned([
            br#"SELECT ':a', "b:a", `c`, [d], E'\'', $x$:a$x$, n::int, m[1:a] /* :a */ WHERE a = :a; -- :a"#,
            b"s.t",
        ])
    }),
    Harness::new("postgres_value", postgres_value, || {
        owned([b"\0\x02\0\0\x40\0\0\x02\0\x0C\x13\x88", b"\0\x03\x08\x15\x33\x80\0\0", b"\xFF\xFF\0\x01"])
    }),
];

fn statement(input: &[u8]) {
    const VALUE: &str = "'; DROP TABLE readings; --";
    let text = String::from_utf8_lossy(input);
    for dialect in [Dialect::Sqlite, Dialect::Postgres, Dialect::Mysql] {
        if let Ok(statement) = Statement::with_parameters(dialect, &text, &Map::from_iter([("a", VALUE)])) {
            assert!(text.contains(VALUE) || !statement.text.contains(VALUE));
            assert!(!statement.values.is_empty() || text.starts_with(&statement.text));
        }
        // Whatever a name holds, it stays inside its quotes.
        if let Ok(table) = text.parse::<TableName>() {
            let quoted = table.quoted(dialect);
            assert_eq!(Statement::with_parameters(dialect, &quoted, &Map::default()).unwrap().text, quoted);
        }
    }
}

fn postgres_value(input: &[u8]) {
    const MOST_DIGITS: usize = 4300;
    let types = [Type::NUMERIC, Type::DATE, Type::TIMESTAMP, Type::TIMESTAMPTZ, Type::FLOAT4, Type::JSONB, Type::BOOL];
    for value in types.iter().filter_map(|of| decoder(of).unwrap()(input)) {
        let text = json::to_vec(&value);
        assert!(text.len() > MOST_DIGITS || json::parse(&text).is_ok());
    }
}
