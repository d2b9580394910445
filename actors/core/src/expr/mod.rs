//! Expressions and `{{ }}` templates: one language, with minijinja's syntax, filters and tests.
//!
//! minijinja parses; the tree is then compiled into terms that read a record in place. That is what lets a
//! comparison with a missing field be false, as in SQL, while a missing name anywhere else is a failure.

mod compile;
mod eval;
mod helpers;
mod library;
mod template;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use minijinja::machinery::{Token, tokenize};

use self::compile::Compiler;
use self::eval::{Frame, Problem, Term};
pub use self::helpers::binary::crc16;
pub use self::helpers::time::to_time;
pub use self::template::{Insertion, Template};
use crate::settings::{Scope, Shape, text_schema};
use crate::{Record, Text, Value, json};

#[derive(Debug)]
pub struct Expression {
    source: Text,
    term: Term,
    reads_content: bool,
}

text_schema!(Expression, "expression", ["string", "number", "boolean"]);

impl FromStr for Expression {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let help = match source.trim() {
            braced if braced.starts_with("{{") => "an expression is written without `{{ }}`",
            _ if source.contains("&&") || source.contains("||") => "write `and`, `or` and `not`",
            _ if source.contains(" = ") => "write `==` to compare",
            _ => "text inside an expression needs quotes of its own, as in status == 'ok'",
        };
        Self::compile(source, help)
    }
}

impl Expression {
    fn compile(source: &str, syntax_help: &str) -> Result<Self, String> {
        check_length(source, true)?;
        let tree = minijinja::machinery::parse_expr(source).map_err(|error| syntax_error(&error, syntax_help))?;
        let mut compiler = Compiler::default();
        let term = compiler.term(&tree)?;
        Ok(Self { source: source.into(), term, reads_content: compiler.names_content })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it names `this` or a field.
    pub fn reads_content(&self) -> bool {
        self.reads_content
    }

    /// The error is a reason fit for a dead letter.
    pub fn eval<'a>(&'a self, record: &'a Record) -> Result<Cow<'a, Value>, String> {
        self.term.eval(&Frame::of(record)).map_err(|problem| self.explain(&problem))
    }

    /// `None` where the record lacks a field that is needed, which is counted as in a comparison.
    pub fn eval_if_present<'a>(&'a self, record: &'a Record) -> Result<Option<Cow<'a, Value>>, String> {
        match self.term.eval(&Frame::of(record)) {
            Err(Problem::Missing(field)) => {
                field.inspect(|field| _ = field.misses.fetch_add(1, Relaxed));
                Ok(None)
            }
            evaluated => evaluated.map(Some).map_err(|problem| self.explain(&problem)),
        }
    }

    /// Like [`Self::is_true`], but `None` where it is false and a field was missing or null: the record does not tell.
    pub fn verdict(&self, record: &Record) -> Result<Option<bool>, String> {
        let frame = Frame::of(record);
        match self.term.eval(&frame) {
            Ok(value) if value.is_true() => Ok(Some(true)),
            Ok(value) => Ok((!frame.lacked_a_value.get() && *value != Value::Null).then_some(false)),
            Err(Problem::Missing(_)) => self.eval_if_present(record).map(|_| None),
            Err(problem) => Err(self.explain(&problem)),
        }
    }

    fn explain(&self, problem: &Problem) -> String {
        format!("in `{}`: {problem}", self.source)
    }

    pub fn is_true(&self, record: &Record) -> Result<bool, String> {
        self.eval(record).map(|value| value.is_true())
    }

    /// A 128-bit hash of the value, the same in every build, for grouping and for finding repeats.
    pub fn key(&self, record: &Record) -> Result<u128, String> {
        let hash = twox_hash::XxHash3_128::oneshot_with_seed;
        Ok(match &*self.eval(record)? {
            Value::Text(text) => hash(1, text.as_bytes()),
            Value::Bytes(bytes) => hash(1, bytes),
            Value::Int(number) => hash(0, itoa::Buffer::new().format(*number).as_bytes()),
            other => hash(0, &json::to_vec(other)),
        })
    }
}

/// The parser builds a chain of operators into a tree of any depth, and dropping that would overflow the stack.
fn check_length(source: &str, is_expression: bool) -> Result<(), String> {
    const MAX_TOKENS: usize = 10_000;
    let mut in_tag = 0;
    for (token, _) in tokenize(source, is_expression, Default::default()).map_while(Result::ok) {
        in_tag = if matches!(token, Token::VariableStart | Token::BlockStart) { 0 } else { in_tag + 1 };
        if in_tag > MAX_TOKENS {
            return Err(format!("this has over {MAX_TOKENS} words and signs\nput a long list in `vars`"));
        }
    }
    Ok(())
}

fn syntax_error(error: &minijinja::Error, help: &str) -> String {
    format!("this does not parse: {}\n{help}", error.detail().unwrap_or("syntax error"))
}

/// An expression in a place where people are apt to write plain text instead. `check` points that out.
#[derive(Debug)]
pub struct Formula(pub Expression);

text_schema!(Formula, "expression", ["string", "number", "boolean"]);

impl FromStr for Formula {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let help = format!("for the text itself, put it under `values`, or quote it twice: \"'{source}'\"");
        if source.trim_start().starts_with("{{") || source.contains("&&") || source.contains("||") {
            return source.parse().map(Self);
        }
        let is_prose = source.chars().all(|it| it.is_alphabetic() || it == ' ');
        let expression = Expression::compile(source, &help).map_err(|error| match error.split_once('\n') {
            Some((message, _)) if is_prose => format!("{message}\n{help}"),
            _ => error,
        })?;
        let is_word = |text: &str| text.chars().all(|it| it.is_alphanumeric() || it == '_');
        let is_joined = source.contains(['-', '/']) && source.split(['-', '/']).all(|it| !it.is_empty() && is_word(it));
        let starts_with_digit = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
        if is_joined && source.split(['-', '/']).filter(|it| starts_with_digit(it)).count() >= 3 {
            return Err(format!("`{source}` would be worked out as arithmetic\n{help}"));
        }
        Scope::with(|scope| {
            let Some(node) = &scope.current else { return };
            let is_field =
                matches!(&expression.term, Term::Named(path, _) if matches!(**path, Term::Field(_))) && is_word(source);
            let is_quoted = matches!(node.shape, Shape::Scalar { quoted: true, .. });
            let words = node.span.file.text.split(|it: char| !it.is_alphanumeric() && it != '_');
            if is_field && (is_quoted || words.filter(|word| *word == source).count() == 1) {
                let message = format!("`{source}` reads the field of that name; it is not the text \"{source}\"");
                scope.warn(message, format!("{help}; for the field, write this.{source}"));
            } else if is_joined && source.contains('-') && !starts_with_digit(source) {
                scope.warn(
                    format!("`{source}` is a subtraction"),
                    format!("{help}; to subtract, put spaces around `-`"),
                );
            }
        });
        Ok(Self(expression))
    }
}

/// How one name in an expression has fared, so that a misspelt one can be reported.
#[derive(Debug, Default)]
pub struct FieldUse {
    pub name: Text,
    found: AtomicBool,
    misses: AtomicU64,
    reported: AtomicBool,
}

impl FieldUse {
    /// How many comparisons were false because it was missing.
    pub fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    pub fn never_seen(&self) -> bool {
        !self.found.load(Relaxed) && self.misses() > 0
    }

    /// True once, when it has been missed this often and never found.
    pub fn becomes_suspect(&self, misses: u64) -> bool {
        self.never_seen() && self.misses() >= misses && !self.reported.swap(true, Relaxed)
    }
}
