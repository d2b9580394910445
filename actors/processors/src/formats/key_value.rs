//! `key=value` pairs, as in logfmt and on serial lines.

use weirgate_core::room::Room;
use weirgate_core::{Map, Text, Value};

use super::scalar;

#[derive(Clone, Copy)]
pub struct Syntax {
    /// By default white space, a comma or a semicolon.
    pub between_pairs: Option<char>,
    pub after_key: char,
}

impl Syntax {
    /// A value without quotes runs up to the next key, so it may hold spaces or a decimal comma.
    /// `convert` gives the value of such a text, from its key and itself.
    pub fn read(self, text: &str, convert: impl Fn(&str, &str) -> Result<Value, String>) -> Result<Map, String> {
        let (mut rest, mut fields) = (text.trim_matches(|it| self.is_gap(it)), Vec::new());
        let mut room = Room::default();
        loop {
            room.take_field()?;
            let expected = || format!("expected `key{}value` at `{rest:.40}`", self.after_key);
            let (key, after) = self.key(rest).ok_or_else(expected)?;
            let (value, after) = match after.trim_start().strip_prefix('"') {
                Some(quoted) => unquote(quoted).ok_or_else(|| format!("the quotes around `{key}` are never closed"))?,
                None => {
                    let (bare, after) = after.split_at(self.next_pair(after));
                    (convert(key, bare.trim_end_matches(|it| self.is_gap(it)).trim_start())?, after)
                }
            };
            fields.push((Text::new(key), value));
            rest = after.trim_start_matches(|it| self.is_gap(it));
            if rest.is_empty() {
                return Ok(Map::from_entries(fields));
            }
        }
    }

    fn separates(self, it: char) -> bool {
        self.between_pairs.map_or(it.is_whitespace() || it == ',' || it == ';', |separator| it == separator)
    }

    fn is_gap(self, it: char) -> bool {
        self.separates(it) || it.is_whitespace()
    }

    /// The key that the text starts with, and what follows its `=`.
    fn key(self, text: &str) -> Option<(&str, &str)> {
        let (key, rest) = text.split_at(text.find(|it| it == self.after_key || it == '"' || self.separates(it))?);
        let rest = rest.trim_start_matches(' ').strip_prefix(self.after_key)?;
        Some((key.trim(), rest)).filter(|(key, _)| !key.is_empty())
    }

    fn next_pair(self, text: &str) -> usize {
        let mut starts = text.match_indices(|it| self.separates(it)).map(|(at, separator)| at + separator.len());
        // In `at=2027-01-31 12:00:00`, with `:` after keys, `12` is no key.
        let is_key = |(key, _): (&str, &str)| self.after_key == '=' || !scalar::is_digits(key);
        starts.find(|at| self.key(&text[*at..]).is_some_and(is_key)).unwrap_or(text.len())
    }
}

/// The text up to the closing quote, and what follows it.
fn unquote(text: &str) -> Option<(Value, &str)> {
    let (mut characters, mut value) = (text.chars(), Text::default());
    loop {
        match characters.next()? {
            '"' => return Some((value.into(), characters.as_str())),
            '\\' => match characters.next()? {
                'n' => value.push('\n'),
                't' => value.push('\t'),
                escaped @ ('"' | '\\') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            other => value.push(other),
        }
    }
}
