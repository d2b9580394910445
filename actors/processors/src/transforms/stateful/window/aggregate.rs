//! What a window works out, in a form that can be added up pane by pane.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use weirgate_core::settings::{parse_text, suggest};
use weirgate_core::stored::Stored;
use weirgate_core::{Expression, Record, Value};

/// Stored by its place in this list.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Function {
    Count,
    Sum,
    Mean,
    Min,
    Max,
    First,
    Last,
    Delta,
    StandardDeviation,
}

const NAMES: [(&str, Function); 10] = {
    use Function::*;
    [
        ("count", Count),
        ("sum", Sum),
        ("mean", Mean),
        ("avg", Mean),
        ("min", Min),
        ("max", Max),
        ("first", First),
        ("last", Last),
        ("delta", Delta),
        ("stddev", StandardDeviation),
    ]
};

#[derive(JsonSchema)]
#[schemars(inline, with = "String")]
pub struct Aggregate {
    pub function: Function,
    pub of: Option<Expression>,
}

impl FromStr for Aggregate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let call =
            if text == "count" { Some((text, "")) } else { text.strip_suffix(')').and_then(|it| it.split_once('(')) };
        let (name, inside) =
            call.ok_or("this is not one function of a field\nwrite it like `mean(temp)` or `count()`")?;
        let Some(&(_, function)) = NAMES.iter().find(|(known, _)| *known == name.trim()) else {
            return Err(format!("a window has no function `{name}`\n{}", suggest(name, NAMES.map(|it| it.0))));
        };
        match inside.trim() {
            "" | "*" if function == Function::Count => Ok(Self { function, of: None }),
            inside => inside.parse().map(|of| Self { function, of: Some(of) }).map_err(|error: String| {
                let is_two = inside.split('(').next().is_some_and(|start| start.contains(')'));
                if is_two {
                    "this is more than one function\nwork with the results in a `set` after the window".into()
                } else {
                    error
                }
            }),
        }
    }
}

impl<'de> Deserialize<'de> for Aggregate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl Aggregate {
    /// What one record adds. As in SQL, a value that is missing or null adds nothing, and neither does NaN.
    pub fn read(&self, record: &Record, time: i64) -> Result<Tally, String> {
        let Some(of) = &self.of else { return Ok(Tally::Count(1)) };
        let is_value =
            |value: &Cow<Value>| !matches!(**value, Value::Null) && !matches!(**value, Value::Float(it) if it.is_nan());
        let Some(value) = of.eval_if_present(record)?.filter(is_value) else { return Ok(Tally::Empty) };
        let number = || {
            let hint = if value.as_str().is_some() { "; `| float` turns text into a number" } else { "" };
            value.as_float().ok_or_else(|| format!("`{}` is {}, not a number{hint}", of.source(), value.kind()))
        };
        let kept = || Stored(Value::clone(&value));
        Ok(match self.function {
            Function::Count => Tally::Count(1),
            Function::Sum | Function::Mean => {
                match value.as_integer().filter(|whole| whole.unsigned_abs() <= u64::MAX.into()) {
                    Some(whole) => Tally::Sum { count: 1, whole, fraction: None },
                    None => Tally::Sum { count: 1, whole: 0, fraction: Some((number()?, 0.0)) },
                }
            }
            Function::Min => number().map(|_| Tally::Least(kept()))?,
            Function::Max => number().map(|_| Tally::Most(kept()))?,
            Function::Delta => number().map(|_| Tally::Ends((time, kept()), (time, kept())))?,
            Function::First | Function::Last => Tally::Ends((time, kept()), (time, kept())),
            Function::StandardDeviation => Tally::Spread { count: 1.0, mean: number()?, squares: 0.0 },
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Tally {
    Empty,
    Count(u64),
    /// Integers are summed exactly, and floats along with what rounding has taken from their sum.
    Sum {
        count: u64,
        whole: i128,
        fraction: Option<(f64, f64)>,
    },
    Least(Stored<Value>),
    Most(Stored<Value>),
    /// The earliest and the latest value, with their times.
    Ends((i64, Stored<Value>), (i64, Stored<Value>)),
    /// `squares` sums the squared distances from the mean.
    Spread {
        count: f64,
        mean: f64,
        squares: f64,
    },
}

fn order(one: &Value, other: &Value) -> Option<Ordering> {
    let exact = one.as_integer().zip(other.as_integer()).map(|(one, other)| one.cmp(&other));
    exact.or_else(|| one.as_float().partial_cmp(&other.as_float()))
}

fn add_floats((sum, lost): (f64, f64), (more, more_lost): (f64, f64)) -> (f64, f64) {
    let (total, (large, small)) = (sum + more, if sum.abs() >= more.abs() { (sum, more) } else { (more, sum) });
    (total, if total.is_finite() { lost + more_lost + ((large - total) + small) } else { 0.0 })
}

impl Tally {
    pub fn add(&mut self, later: Self) {
        match (self, later) {
            (known @ Self::Empty, later) => *known = later,
            (Self::Count(count), Self::Count(more)) => *count += more,
            (
                Self::Sum { count, whole, fraction },
                Self::Sum { count: more, whole: more_whole, fraction: more_fraction },
            ) => {
                (*count, *whole) = (*count + more, *whole + more_whole);
                *fraction = more_fraction.map(|more| add_floats(fraction.unwrap_or_default(), more)).or(*fraction);
            }
            (Self::Least(known), Self::Least(new)) if order(&new.0, &known.0) == Some(Ordering::Less) => *known = new,
            (Self::Most(known), Self::Most(new)) if order(&new.0, &known.0) == Some(Ordering::Greater) => *known = new,
            (Self::Ends(first, last), Self::Ends(new_first, new_last)) => {
                if new_first.0 < first.0 {
                    *first = new_first;
                }
                if new_last.0 >= last.0 {
                    *last = new_last;
                }
            }
            (
                Self::Spread { count, mean, squares },
                Self::Spread { count: more, mean: their_mean, squares: theirs },
            ) => {
                let (gap, total) = (their_mean - *mean, *count + more);
                *squares += theirs + gap * gap * *count * more / total;
                (*mean, *count) = (*mean + gap * more / total, total);
            }
            _ => {}
        }
    }

    pub fn result(self, function: Function) -> Value {
        match (self, function) {
            (Self::Empty, Function::Count) => 0.into(),
            (Self::Empty, _) => Value::Null,
            (Self::Count(count), _) => count.into(),
            (Self::Sum { whole, fraction: None, .. }, Function::Sum) => whole.into(),
            (Self::Sum { count, whole, fraction }, _) => {
                let (sum, lost) = add_floats(fraction.unwrap_or_default(), (whole as f64, 0.0));
                ((sum + lost) / if function == Function::Mean { count as f64 } else { 1.0 }).into()
            }
            (
                Self::Least(value) | Self::Most(value) | Self::Ends((_, value), _),
                Function::Min | Function::Max | Function::First,
            )
            | (Self::Ends(_, (_, value)), Function::Last) => value.0,
            (Self::Ends((_, Stored(first)), (_, Stored(last))), _) => {
                let exact = last.as_integer().zip(first.as_integer()).and_then(|(last, first)| last.checked_sub(first));
                exact.map_or_else(
                    || (last.as_float().unwrap_or_default() - first.as_float().unwrap_or_default()).into(),
                    Value::from,
                )
            }
            (Self::Spread { count, squares, .. }, _) if count > 1.0 => (squares / (count - 1.0)).sqrt().into(),
            _ => Value::Null,
        }
    }
}
