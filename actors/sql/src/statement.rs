//! Builds SQL text. Names are quoted and values are bound, so neither can become SQL.

use std::fmt::{self, Write};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use weirgate_core::{Map, Text, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Sqlite,
    Postgres,
    Mysql,
}

impl Dialect {
    pub fn quote(self, name: &str) -> String {
        match self {
            Self::Mysql => format!("`{}`", name.replace('`', "``")),
            _ => format!("\"{}\"", name.replace('"', "\"\"")),
        }
    }

    /// With commas between them.
    pub fn quote_all<'a>(self, names: impl IntoIterator<Item = &'a Text>) -> String {
        Vec::from_iter(names.into_iter().map(|name| self.quote(name))).join(", ")
    }

    /// Stands for the value with this number, from 1.
    pub fn placeholder(self, number: usize, out: &mut String) {
        match self {
            Self::Postgres => write!(out, "${number}").expect("a string takes any write"),
            _ => out.push('?'),
        }
    }
}

/// `table` or `schema.table`, spelt as the database lists it.
#[derive(Clone, Debug)]
pub struct TableName {
    pub schema: Option<Text>,
    pub name: Text,
}

weirgate_core::text_schema!(TableName, "name", "string");

impl FromStr for TableName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (schema, name) = text.split_once('.').map_or((None, text), |(schema, name)| (Some(schema.into()), name));
        match name.is_empty() || text.starts_with('.') || text.contains('\0') {
            true => Err("this names no table\nwrite `table` or `schema.table`"),
            false => Ok(Self { schema, name: name.into() }),
        }
    }
}

impl TableName {
    pub fn quoted(&self, dialect: Dialect) -> String {
        Vec::from_iter(self.schema.iter().chain([&self.name]).map(|part| dialect.quote(part))).join(".")
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(out, "{schema}."))?;
        out.write_str(&self.name)
    }
}

pub struct Statement {
    dialect: Dialect,
    pub text: String,
    pub values: Vec<Value>,
}

impl Statement {
    pub fn new(dialect: Dialect, text: impl Into<String>) -> Self {
        Self { dialect, text: text.into(), values: Vec::new() }
    }

    pub fn then(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        let value = value.into();
        match (&value, self.dialect) {
            // MySQL is sent a decimal as text, and would compare it as a float.
            (Value::Decimal(digits), Dialect::Mysql) if !digits.contains(['e', 'E']) => {
                let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
                self.text.push_str(&format!("CAST(? AS DECIMAL(65, {scale}))"));
            }
            _ => self.dialect.placeholder(self.values.len() + 1, &mut self.text),
        }
        self.values.push(value);
        self
    }

    /// Binds each `:name` that stands outside quotes and comments.
    pub fn with_parameters(dialect: Dialect, text: &str, parameters: &Map) -> Result<Self> {
        let (mut statement, mut rest, mut has_ended) = (Self::new(dialect, ""), text, false);
        while !rest.is_empty() {
            let (length, is_blank) = next_piece(rest, dialect);
            let (piece, after) = rest.split_at(length);
            has_ended |= piece == ";" && dialect == Dialect::Postgres;
            let is_slice = statement.text.ends_with(is_word);
            statement = match piece.strip_prefix(':').filter(|name| name.starts_with(char::is_alphabetic) && !is_slice)
            {
                _ if has_ended => {
                    ensure!(is_blank || piece == ";", "there is more than one statement");
                    statement
                }
                Some(name) => {
                    let value = parameters.get(name).with_context(|| format!("there is no parameter `{name}`"))?;
                    statement.bind(value.clone())
                }
                None => statement.then(piece),
            };
            rest = after;
        }
        Ok(statement)
    }
}

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The length of the string, comment, word or sign that `text` begins with, and whether it means nothing.
fn next_piece(text: &str, dialect: Dialect) -> (usize, bool) {
    let through = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
    let word_from = |from: usize| text[from..].find(|it| !is_word(it)).map_or(text.len(), |at| from + at);
    let escaped = |from: usize, quote: u8| {
        let mut at = from;
        while let Some(byte) = text.as_bytes().get(at).filter(|byte| **byte != quote) {
            at += if *byte == b'\\' { 2 } else { 1 };
        }
        text.len().min(at + 1)
    };
    let length = match (text.as_bytes(), dialect) {
        ([b'-', b'-', ..], _) | ([b'#', ..], Dialect::Mysql) => return (through(1, "\n"), true),
        ([b'/', b'*', ..], _) => return (through(2, "*/"), true),
        ([space, ..], _) if space.is_ascii_whitespace() => return (1, true),
        ([quote @ (b'\'' | b'"'), ..], Dialect::Mysql) => escaped(1, *quote),
        ([b'E' | b'e', b'\'', ..], Dialect::Postgres) => escaped(2, b'\''),
        ([b'\'' | b'"' | b'`', ..], _) => through(1, &text[..1]),
        ([b'[', ..], Dialect::Sqlite) => through(1, "]"),
        ([b'$', ..], Dialect::Postgres) if text[word_from(1)..].starts_with('$') => {
            through(word_from(1) + 1, &text[..=word_from(1)])
        }
        ([b':', b':', ..], _) => 2,
        ([b':', ..], _) => word_from(1),
        _ => word_from(0).max(text.ceil_char_boundary(1)),
    };
    (length, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(dialect: Dialect, text: &str) -> Result<String> {
        Ok(Statement::with_parameters(dialect, text, &Map::from_iter([("a", 1), ("größe", 2)]))?.text)
    }

    #[test]
    fn only_a_name_outside_quotes_and_comments_is_a_parameter() {
        let kept = r#"':a', "x:a", E'\':a', $t$ :a $t$, x::a, y[1:a] /* :a */ -- :a"#;
        let postgres = bound(Dialect::Postgres, &format!("SELECT :a::int, :größe, {kept}\n; -- end")).unwrap();
        assert_eq!(postgres, format!("SELECT $1::int, $2, {kept}\n"));
        let mysql = bound(Dialect::Mysql, r"SELECT '\':a', `:a`, @x:=:a # :a").unwrap();
        assert_eq!(mysql, r"SELECT '\':a', `:a`, @x:=? # :a");
    }

    #[test]
    fn a_parameter_that_is_not_given_is_named() {
        assert_eq!(bound(Dialect::Sqlite, "SELECT :b").unwrap_err().to_string(), "there is no parameter `b`");
    }
}
