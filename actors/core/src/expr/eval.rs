//! Works out a term for one record, borrowing from the record wherever it can.

use std::borrow::Cow::{self, Borrowed, Owned};
use std::cell::Cell;
use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::FieldUse;
use super::helpers::Helper;
use super::library::Call;
use crate::{Content, Map, Record, Text, Value, json};

#[derive(Debug)]
pub enum Term {
    Constant(Value),
    /// A device value that is not set, with the mistake to show unless a default covers it.
    Absent(String),
    This,
    Field(Text),
    Id,
    Time,
    Attribute(Text),
    Attributes,
    Local(usize),
    Get(Box<Term>, Box<Term>),
    /// A whole path, and the record of whether it is ever there.
    Named(Box<Term>, Arc<FieldUse>),
    Defined(Box<Term>),
    Default(Box<Term>, Box<Term>),
    Not(Box<Term>),
    And(Box<Term>, Box<Term>),
    Or(Box<Term>, Box<Term>),
    Choose(Box<Term>, Box<Term>, Box<Term>),
    Compare(Box<Term>, Vec<(Comparison, Term)>),
    Arithmetic(Arithmetic, Box<Term>, Box<Term>),
    Concat(Box<Term>, Box<Term>),
    List(Vec<Term>),
    Map(Vec<(Term, Term)>),
    Library(Call, Vec<Term>),
    /// One of our own filters, its subject and its arguments.
    Helper(&'static Helper, Box<Term>, Vec<Term>),
}

#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    In,
    NotIn,
}

#[derive(Clone, Copy, Debug)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}

pub struct Frame<'a> {
    pub record: &'a Record,
    pub locals: Vec<Value>,
    /// A comparison was false for want of a value.
    pub lacked_a_value: Cell<bool>,
}

impl<'a> Frame<'a> {
    pub fn of(record: &'a Record) -> Self {
        Self { record, locals: Vec::new(), lacked_a_value: Cell::new(false) }
    }
}

pub enum Problem<'a> {
    Missing(Option<&'a FieldUse>),
    Failed(String),
}

impl From<String> for Problem<'_> {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

impl fmt::Display for Problem<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Missing(Some(field)) => write!(formatter, "the record has no `{}`", field.name),
            Self::Missing(None) => formatter.write_str("a value is missing"),
            Self::Failed(reason) => formatter.write_str(reason),
        }
    }
}

type Evaluated<'a, T = Cow<'a, Value>> = Result<T, Problem<'a>>;

const MISSING: Problem = Problem::Missing(None);

impl Term {
    pub fn eval<'a>(&'a self, frame: &Frame<'a>) -> Evaluated<'a> {
        let record = frame.record;
        Ok(match self {
            Self::Constant(value) => Borrowed(value),
            Self::Absent(_) => return Err(MISSING),
            Self::This => whole(&record.content)?,
            Self::Field(name) => match &record.content {
                Content::Value(Value::Map(fields)) => Borrowed(fields.get(name).ok_or(MISSING)?),
                Content::Value(_) => return Err(MISSING),
                _ => return Err(format!("the record is not parsed, so it has no `{name}`; add a `parse`").into()),
            },
            Self::Id => Owned(record.id.to_string().into()),
            Self::Time => Owned(record.time.into()),
            Self::Attribute(name) => Borrowed(record.attributes.get(name).ok_or(MISSING)?),
            Self::Attributes => Owned(record.attributes.clone().into()),
            Self::Local(slot) => Owned(frame.locals[*slot].clone()),
            Self::Get(parent, key) => match (parent.eval(frame)?, key.eval(frame)?) {
                (Borrowed(parent), key) => Borrowed(part(parent, &key).ok_or(MISSING)?),
                (Owned(parent), key) => Owned(part(&parent, &key).ok_or(MISSING)?.clone()),
            },
            Self::Named(path, usage) => {
                let value = path.eval(frame).map_err(|problem| match problem {
                    Problem::Missing(None) => Problem::Missing(Some(usage)),
                    other => other,
                })?;
                if !usage.found.load(Relaxed) {
                    usage.found.store(true, Relaxed);
                }
                value
            }
            Self::Defined(term) => Owned(term.eval_optional(frame)?.is_some().into()),
            Self::Default(term, fallback) => term.eval_optional(frame)?.map_or_else(|| fallback.eval(frame), Ok)?,
            Self::Not(term) => Owned((!term.eval(frame)?.is_true()).into()),
            Self::And(left, right) | Self::Or(left, right) => match left.eval(frame)? {
                left if left.is_true() == matches!(self, Self::Or(..)) => left,
                _ => right.eval(frame)?,
            },
            Self::Choose(test, yes, no) => if test.eval(frame)?.is_true() { yes } else { no }.eval(frame)?,
            Self::Compare(first, rest) => match compare_chain(first, rest, frame) {
                Err(Problem::Missing(field)) => {
                    field.inspect(|field| _ = field.misses.fetch_add(1, Relaxed));
                    frame.lacked_a_value.set(true);
                    Owned(false.into())
                }
                verdict => Owned(verdict?.into()),
            },
            Self::Arithmetic(how, left, right) => Owned(how.apply(&*left.eval(frame)?, &*right.eval(frame)?)?),
            Self::Concat(left, right) => {
                let (left, right, mut text) = (left.eval(frame)?, right.eval(frame)?, String::new());
                check_size(left.size() + right.size())?;
                write_part(&left, &mut text)?;
                write_part(&right, &mut text)?;
                Owned(text.into())
            }
            Self::List(items) => Owned(eval_all(items, frame)?.into()),
            Self::Map(entries) => {
                let entry = |(key, value): &'a (Self, Self)| {
                    Ok((key.eval(frame)?.to_string(), value.eval(frame)?.into_owned()))
                };
                Owned(entries.iter().map(entry).collect::<Evaluated<Map>>()?.into())
            }
            Self::Helper(helper, subject, arguments) => match &*subject.eval(frame)? {
                Value::Null => Owned(Value::Null),
                subject => {
                    let result = (helper.apply)(subject, &eval_all(arguments, frame)?)?;
                    check_size(result.size()).map(|()| Owned(result))?
                }
            },
            Self::Library(call, arguments) => Owned(call.apply(&eval_all(arguments, frame)?)?),
        })
    }

    fn eval_optional<'a>(&'a self, frame: &Frame<'a>) -> Evaluated<'a, Option<Cow<'a, Value>>> {
        match self.eval(frame) {
            Err(Problem::Missing(_)) => Ok(None),
            other => other.map(Some),
        }
    }
}

/// Appends a value to text that is being built. Null has no text, or it would pass for the word.
pub fn write_part(value: &Value, out: &mut String) -> Result<(), String> {
    if *value == Value::Null {
        return Err("a value is null; `| tojson` writes that as `null`".into());
    }
    value.write_text(out);
    Ok(())
}

/// For steps that can double a value, and can be chained.
fn check_size(bytes: usize) -> Result<(), String> {
    const MAX_BYTES: usize = 16 << 20;
    if bytes > MAX_BYTES { Err(format!("a result is over {} MiB", MAX_BYTES >> 20)) } else { Ok(()) }
}

fn eval_all<'a>(terms: &'a [Term], frame: &Frame<'a>) -> Evaluated<'a, Vec<Value>> {
    terms.iter().map(|term| term.eval(frame).map(Cow::into_owned)).collect()
}

fn whole(content: &Content) -> Result<Cow<'_, Value>, String> {
    match content {
        Content::Value(value) => Ok(Borrowed(value)),
        Content::Bytes(bytes) => Ok(Owned(Value::text_or_bytes(bytes))),
        Content::File(_) => Err("the content is a large file, which an expression cannot read; `split` it".into()),
    }
}

fn part<'a>(parent: &'a Value, key: &Value) -> Option<&'a Value> {
    match (parent, key) {
        (Value::Map(map), Value::Text(key)) => map.get(key),
        (Value::Map(map), Value::Int(key)) => map.get(itoa::Buffer::new().format(*key)),
        (Value::List(items), Value::Int(index)) => {
            items.get(usize::try_from(if *index < 0 { index + items.len() as i64 } else { *index }).ok()?)
        }
        _ => None,
    }
}

fn compare_chain<'a>(first: &'a Term, rest: &'a [(Comparison, Term)], frame: &Frame<'a>) -> Evaluated<'a, bool> {
    let mut left = first.eval(frame)?;
    let is_null_test =
        |one: &Term, other: &Term| [one, other].iter().any(|it| matches!(it, Term::Constant(Value::Null)));
    for (how, right_term) in rest {
        let right = right_term.eval(frame)?;
        if !how.holds(&left, &right)? {
            if matches!(*left, Value::Null) != matches!(*right, Value::Null) && !is_null_test(first, right_term) {
                frame.lacked_a_value.set(true);
            }
            return Ok(false);
        }
        left = right;
    }
    Ok(true)
}

impl Comparison {
    fn holds(self, left: &Value, right: &Value) -> Result<bool, String> {
        let ordered = |accept: fn(Ordering) -> bool| match order(left, right) {
            Some(ordering) => Ok(ordering.is_some_and(accept)),
            None if *left == Value::Null || *right == Value::Null => Ok(false),
            None => Err(mismatch("compare", left, right)),
        };
        match self {
            Self::Equal => Ok(equal(left, right)),
            Self::Unequal => Ok(!equal(left, right)),
            Self::Less => ordered(Ordering::is_lt),
            Self::AtMost => ordered(Ordering::is_le),
            Self::Greater => ordered(Ordering::is_gt),
            Self::AtLeast => ordered(Ordering::is_ge),
            Self::In => contains(right, left),
            Self::NotIn => contains(right, left).map(|found| !found),
        }
    }
}

/// `None` for kinds that have no order between them, and `Some(None)` for NaN.
fn order(left: &Value, right: &Value) -> Option<Option<Ordering>> {
    Some(match (left, right) {
        (Value::Text(left), Value::Text(right)) => left.partial_cmp(right),
        (Value::Time(left), Value::Time(right)) => left.partial_cmp(right),
        (Value::Time(left), Value::Text(right)) => left.partial_cmp(&right.parse().ok()?),
        (Value::Text(_), Value::Time(_)) => order(right, left)?.map(Ordering::reverse),
        _ => match left.as_integer().zip(right.as_integer()) {
            Some((left, right)) => left.partial_cmp(&right),
            None => match left.as_float()?.partial_cmp(&right.as_float()?) {
                Some(Ordering::Equal) => Some(break_tie(left, right)),
                ordering => ordering,
            },
        },
    })
}

/// Orders two numbers that round to the same float.
fn break_tie(left: &Value, right: &Value) -> Ordering {
    let whole = |value: &Value| match value {
        Value::Float(float) if float.abs() < i128::MAX as f64 => Some(*float as i128),
        other => other.as_integer(),
    };
    match (left, right) {
        (Value::Decimal(left), Value::Decimal(right)) => {
            let ordering = json::significant_digits(left).cmp(&json::significant_digits(right));
            if left.starts_with('-') { ordering.reverse() } else { ordering }
        }
        _ => whole(left).zip(whole(right)).map_or(Ordering::Equal, |(left, right)| left.cmp(&right)),
    }
}

fn equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::List(left), Value::List(right)) => {
            left.len() == right.len() && left.iter().zip(right.iter()).all(|(left, right)| equal(left, right))
        }
        (Value::Map(left), Value::Map(right)) => {
            let in_right = |(key, value): &(Text, Value)| right.get(key).is_some_and(|theirs| equal(value, theirs));
            left == right || (left.len() == right.len() && left.entries().iter().all(in_right))
        }
        _ => order(left, right).map_or_else(|| left == right, |ordering| ordering == Some(Ordering::Equal)),
    }
}

fn contains(container: &Value, item: &Value) -> Result<bool, String> {
    match (container, item) {
        (Value::List(items), _) => Ok(items.iter().any(|candidate| equal(candidate, item))),
        (Value::Map(_), _) => Ok(part(container, item).is_some()),
        (Value::Text(text), Value::Text(needle)) => Ok(text.contains(needle.as_str())),
        // A log line with one stray byte is still searched.
        (Value::Bytes(bytes), Value::Text(needle)) => Ok(String::from_utf8_lossy(bytes).contains(needle.as_str())),
        (Value::Null, _) | (_, Value::Null) => Ok(false),
        _ => Err(format!("cannot look for {} in {}", item.kind(), container.kind())),
    }
}

impl Arithmetic {
    fn apply(self, left: &Value, right: &Value) -> Result<Value, String> {
        if let Some((left, right)) = left.as_integer().zip(right.as_integer()) {
            let exact = match self {
                Self::Add => Some(left.checked_add(right)),
                Self::Subtract => Some(left.checked_sub(right)),
                Self::Multiply => Some(left.checked_mul(right)),
                Self::Divide => None,
            };
            if let Some(exact) = exact {
                return exact.map(Value::from).ok_or_else(|| "the result is too large for an integer".into());
            }
        }
        Ok(match (self, left.as_float().zip(right.as_float())) {
            (Self::Add, Some((left, right))) => (left + right).into(),
            (Self::Subtract, Some((left, right))) => (left - right).into(),
            (Self::Multiply, Some((left, right))) => (left * right).into(),
            (Self::Divide, Some((_, 0.0))) => return Err("division by zero".into()),
            (Self::Divide, Some((left, right))) => (left / right).into(),
            (_, None) => match (self, left, right) {
                (Self::Add, Value::Text(left), Value::Text(right)) => {
                    check_size(left.len() + right.len()).map(|()| left.clone() + right.as_str())?.into()
                }
                (Self::Add, Value::List(left), Value::List(right)) => {
                    check_size((left.len() + right.len()) * size_of::<Value>())?;
                    [&left[..], &right[..]].concat().into()
                }
                _ => return Err(mismatch("do arithmetic on", left, right)),
            },
        })
    }
}

fn mismatch(verb: &str, left: &Value, right: &Value) -> String {
    let has_text = left.as_str().or(right.as_str()).is_some();
    let hint = if has_text { "; `| float` turns text into a number" } else { "" };
    format!("cannot {verb} {} and {}{hint}", left.kind(), right.kind())
}
