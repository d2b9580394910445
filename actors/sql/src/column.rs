//! What a database says of its tables, and how a value is made to fit a column without changing its meaning.

use base64::Engine;
use bytes::Bytes;
use weirgate_core::{Text, Timestamp, Value, json};

use crate::statement::Dialect;

#[derive(Default)]
pub struct Table {
    pub columns: Vec<Column>,
    /// The columns of each unique index, the primary key first.
    pub keys: Vec<Vec<Text>>,
    /// SQLite's own key.
    pub has_rowid: bool,
    pub takes_copy: bool,
    pub has_transactions: bool,
    /// As the statistics have it.
    pub rows: Option<u64>,
}

#[derive(Clone)]
pub struct Column {
    pub name: Text,
    pub kind: Kind,
    pub may_be_null: bool,
    pub is_generated: bool,
    /// `>` on its values, as they were read, agrees with `ORDER BY`.
    pub is_ordered: bool,
    /// Its type takes values of a megabyte and more.
    pub may_be_large: bool,
}

impl Column {
    pub fn new(name: &str, kind: Kind) -> Self {
        Self { name: name.into(), kind, may_be_null: true, is_generated: false, is_ordered: true, may_be_large: false }
    }
}

/// The column with this name, or else the only one that differs just in case.
pub fn position(columns: &[Column], name: &str) -> Option<usize> {
    let mut alike = (0..columns.len()).filter(|at| columns[*at].name.eq_ignore_ascii_case(name));
    columns.iter().position(|column| column.name == name).or_else(|| alike.next().filter(|_| alike.next().is_none()))
}

pub fn find(columns: &[Column], name: &str) -> anyhow::Result<usize> {
    position(columns, name).ok_or_else(|| {
        let help = weirgate_core::settings::suggest(name, columns.iter().map(|column| column.name.as_str()));
        anyhow::anyhow!("there is no column `{name}`; {help}")
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(all(feature = "postgres", feature = "mysql")), allow(dead_code))]
pub enum Kind {
    Integer,
    Decimal,
    Single,
    Double,
    /// A date or a timestamp.
    Moment,
    Binary,
    Array,
    /// Text, and all that the database reads from text.
    Other,
}

impl Kind {
    /// By the name that a server's catalogue gives a type.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub fn named(name: &str) -> Self {
        match name {
            "int2" | "int4" | "int8" | "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => Self::Integer,
            "numeric" | "decimal" => Self::Decimal,
            "float4" | "float" => Self::Single,
            "float8" | "double" => Self::Double,
            "date" | "datetime" | "timestamp" | "timestamptz" => Self::Moment,
            "bytea" | "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Self::Binary,
            _ if name.starts_with('_') => Self::Array,
            _ => Self::Other,
        }
    }

    /// What to write in the place of `value`, if not itself. An error says why it cannot be written.
    pub fn fit(self, value: &Value, dialect: Dialect) -> Result<Option<Value>, String> {
        let is_sqlite = dialect == Dialect::Sqlite;
        Ok(Some(match (value, self) {
            (Value::Text(text), Self::Binary) => match base64::engine::general_purpose::STANDARD.decode(text) {
                Ok(bytes) => Bytes::from(bytes).into(),
                Err(_) if is_sqlite => return Ok(None),
                Err(_) => return Err("text for a binary column must be Base64".into()),
            },
            (Value::UInt(_) | Value::Decimal(_), Self::Integer | Self::Decimal) if is_sqlite => {
                match json::number(&value.to_string()) {
                    exact @ (Value::Int(_) | Value::Float(_)) => exact,
                    _ => return Err(format!("SQLite would round {value}; declare the column as TEXT")),
                }
            }
            // SQLite keeps any other value in any column.
            _ if is_sqlite => return Ok(None),
            (Value::Text(text), Self::Moment) if has_zone(text) => match text.parse::<Timestamp>() {
                Ok(time) => time.into(),
                // The last day of the year 9999 is beyond a timestamp.
                Err(_) => text.trim_end_matches('Z').into(),
            },
            (Value::Float(number), _) if dialect == Dialect::Mysql && !number.is_finite() => {
                return Err(format!("MySQL cannot hold {number}"));
            }
            (Value::Float(_) | Value::Decimal(_) | Value::Text(_), Self::Integer) => {
                let digits = if let Value::Float(number) = value { number.to_string() } else { value.to_string() };
                let (whole, fraction) = digits.trim().split_once('.').unwrap_or((digits.trim(), ""));
                match whole.parse::<i128>() {
                    Ok(whole) if fraction.bytes().all(|digit| digit == b'0') => whole.into(),
                    _ => return Err(format!("{digits:.80} is no whole number")),
                }
            }
            // The shortest digits of the largest single are a little more than it.
            (Value::Float(number), Self::Single) if number.abs() > f32::MAX.into() && (*number as f32).is_finite() => {
                f64::from(*number as f32).into()
            }
            (Value::Bool(truth), Self::Integer | Self::Decimal | Self::Single | Self::Double) => {
                i64::from(*truth).into()
            }
            // An ENUM would take a number for the place of a choice.
            (Value::Bool(_) | Value::Time(_) | Value::Int(_) | Value::Float(_), Self::Other)
                if dialect == Dialect::Mysql =>
            {
                value.to_string().into()
            }
            (Value::Bytes(bytes), _) if self != Self::Binary && dialect == Dialect::Postgres => {
                str::from_utf8(bytes).or(Err("these bytes are not text in UTF-8"))?.into()
            }
            (Value::List(_), Self::Array) => array_text(value).into(),
            _ => return Ok(None),
        }))
    }
}

fn has_zone(text: &str) -> bool {
    let time_of_day = text.as_bytes().get("2000-01-01 00:00".len()..).unwrap_or_default();
    time_of_day.iter().any(|byte| matches!(byte, b'Z' | b'z' | b'+' | b'-'))
}

/// As PostgreSQL reads an array.
fn array_text(value: &Value) -> String {
    match value {
        Value::Null => "NULL".into(),
        Value::List(items) => format!("{{{}}}", Vec::from_iter(items.iter().map(array_text)).join(",")),
        item => format!("\"{}\"", item.to_string().replace('\\', r"\\").replace('"', "\\\"")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(json: &str, kind: Kind, dialect: Dialect) -> String {
        let value = json::parse(json.as_bytes()).unwrap();
        kind.fit(&value, dialect).map_or_else(|reason| reason, |fitted| fitted.unwrap_or(value).to_string())
    }

    #[test]
    fn a_number_is_never_rounded_to_fit_an_integer_or_sqlite() {
        assert_eq!(fitted("20.0", Kind::Integer, Dialect::Postgres), "20");
        assert_eq!(fitted("20.5", Kind::Integer, Dialect::Mysql), "20.5 is no whole number");
        assert!(fitted("0.12345678901234567890123", Kind::Decimal, Dialect::Sqlite).contains("would round"));
        assert!(fitted("18446744073709551615", Kind::Integer, Dialect::Sqlite).contains("would round"));
    }

    #[test]
    fn a_time_with_an_offset_is_written_in_utc() {
        assert_eq!(fitted("\"2027-01-08T14:00:00+02:00\"", Kind::Moment, Dialect::Mysql), "2027-01-08T12:00:00Z");
        assert_eq!(fitted("\"2027-01-08 14:00:00\"", Kind::Moment, Dialect::Mysql), "2027-01-08 14:00:00");
    }

    #[test]
    fn a_list_becomes_an_array() {
        assert_eq!(fitted(r#"[1,null,"a\"\\"]"#, Kind::Array, Dialect::Postgres), r#"{"1",NULL,"a\"\\"}"#);
    }
}
