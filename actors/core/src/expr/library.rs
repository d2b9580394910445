//! minijinja's filters, tests and functions, and our own few, applied to our values.

use std::sync::{Arc, LazyLock};

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value as Jinja};

use super::helpers;
use crate::room::{self, Room};
use crate::settings::suggest;
use crate::{Map, Value, json};

/// Only for suggestions: minijinja does not list its own.
const FILTERS: &str = "abs batch bool capitalize default dictsort first float format groupby int items join last length \
                       lines list lower map max min reject rejectattr replace reverse round safe select selectattr sort \
                       split string sum title tojson trim unique upper urlencode zip";
const TESTS: &str = "boolean defined divisibleby endingwith even float integer mapping none number odd sequence \
                     startingwith string undefined";
/// What minijinja lets a call build or visit for each unit of fuel.
const FUEL_BYTES: usize = 64;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some((room::MAX_BYTES / FUEL_BYTES) as u64));
    environment.add_filter("string", |value: &Jinja| ours(value).map(|value| value.to_string()));
    environment.add_filter("tojson", |value: &Jinja| {
        ours(value).map(|value| String::from_utf8_lossy(&json::to_vec(&value)).into_owned())
    });
    // minijinja's own write `True` and `None`, and turn NaN into 0.
    environment.add_filter("join", |state: &State, items: &Jinja, between: Option<&str>| {
        let between = between.unwrap_or_default();
        let text = |item: Jinja| {
            let text = ours(&item)?.to_string();
            state.consume_fuel((text.len() + between.len()).div_ceil(FUEL_BYTES) as u64).map(|()| text)
        };
        Ok::<_, Error>(items.try_iter()?.map(text).collect::<Result<Vec<_>, _>>()?.join(between))
    });
    environment.add_filter("int", int);
    environment.add_filter("float", |state: &State, value: &Jinja, default: Option<Jinja>, named: Kwargs| {
        as_number(value, |value| minijinja::filters::float(state, value, default, named))
    });
    environment
});

fn int(state: &State, value: &Jinja, default: Option<Jinja>, base: Option<u32>, named: Kwargs) -> Result<Jinja, Error> {
    let float = value.as_str().map_or_else(|| f64::try_from(value.clone()).ok(), |text| text.trim().parse().ok());
    match float.filter(|float| float.is_nan() || float.abs() >= i128::MAX as f64) {
        Some(_) if base.is_none() && !named.has("base") => {
            let default = default.map_or_else(|| named.get("default"), |default| Ok(Some(default)))?;
            default.ok_or_else(|| invalid(format_args!("{value} does not fit in an integer")))
        }
        _ => as_number(value, |value| minijinja::filters::int(state, value, default, base, named)),
    }
}

/// minijinja's conversions refuse padding, such as a payload's line end, and do not show the text.
fn as_number(value: &Jinja, convert: impl FnOnce(&Jinja) -> Result<Jinja, Error>) -> Result<Jinja, Error> {
    let Some(text) = value.as_str().map(str::trim) else { return convert(value) };
    convert(&text.into()).map_err(|error| match error.kind() {
        ErrorKind::InvalidOperation => invalid(format_args!("`{text:.40}` is not a number")),
        _ => error,
    })
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn ours(value: &Jinja) -> Result<Value, Error> {
    from_jinja(value).map_err(invalid)
}

pub fn check_filter(name: &str) -> Result<(), String> {
    match ENVIRONMENT.empty_state().apply_filter(name, &[]) {
        Err(error) if error.kind() == ErrorKind::UnknownFilter => {
            let ours: Vec<_> = helpers::ALL.iter().map(helpers::Helper::name).collect();
            Err(unknown("filter", name, &format!("{FILTERS} {}", ours.join(" "))))
        }
        _ => Ok(()),
    }
}

pub fn check_test(name: &str) -> Result<(), String> {
    match ENVIRONMENT.empty_state().perform_test(name, &[]) {
        Err(error) if error.kind() == ErrorKind::UnknownTest => Err(unknown("test", name, TESTS)),
        _ => Ok(()),
    }
}

pub fn check_function(name: &str) -> Result<(), String> {
    match name {
        "range" | "dict" => Ok(()),
        "now" => Err("there is no function `now`\n`attr.time` is when the record was received".into()),
        _ if helpers::find(name).is_some() || check_filter(name).is_ok() => {
            Err(format!("`{name}` is a filter\nwrite it as `value | {name}`"))
        }
        _ => Err(unknown("function", name, "dict range")),
    }
}

fn unknown(what: &str, name: &str, known: &str) -> String {
    format!("there is no {what} `{name}`\n{}", suggest(name, known.split_whitespace()))
}

/// A minijinja expression over arguments named `a0`, `a1` and so on.
#[derive(Debug)]
pub struct Call(Box<minijinja::Expression<'static, 'static>>);

impl Call {
    pub fn new(source: &str) -> Result<Self, String> {
        let expression = ENVIRONMENT.compile_expression_owned(source.to_owned()).map_err(|error| error.to_string())?;
        Ok(Self(Box::new(expression)))
    }

    pub fn apply(&self, arguments: &[Value]) -> Result<Value, String> {
        let arguments = Jinja::from_object(Arguments(arguments.iter().map(to_jinja).collect()));
        let explain = |error: Error| match error.kind() {
            ErrorKind::OutOfFuel => format!("one filter may build and visit {} MiB", room::MAX_BYTES >> 20),
            kind => error.detail().map_or_else(|| kind.to_string(), String::from),
        };
        from_jinja(&self.0.eval(arguments).map_err(explain)?)
    }
}

#[derive(Debug)]
struct Arguments(Vec<Jinja>);

impl Object for Arguments {
    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Jinja> {
        self.0.get(name.strip_prefix('a')?.parse::<usize>().ok()?).cloned()
    }
}

/// A list or map that minijinja reads in place, or an integer too long for it, which it can only pass on.
#[derive(Debug)]
struct Shared(Value);

impl Object for Shared {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        match self.0 {
            Value::List(_) => ObjectRepr::Seq,
            Value::Map(_) => ObjectRepr::Map,
            _ => ObjectRepr::Plain,
        }
    }

    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        match &self.0 {
            Value::List(items) => items.get(key.as_usize()?).map(to_jinja),
            Value::Map(map) => map.get(key.as_str()?).map(to_jinja),
            _ => None,
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match &self.0 {
            Value::List(items) => Enumerator::Seq(items.len()),
            Value::Map(map) => {
                let entries = map.entries().iter().map(|(key, value)| (key.as_str().into(), to_jinja(value)));
                Enumerator::RevKeyValueIter(Box::new(entries.collect::<Vec<_>>().into_iter()))
            }
            _ => Enumerator::Empty,
        }
    }
}

fn to_jinja(value: &Value) -> Jinja {
    match value {
        Value::Null => ().into(),
        Value::Bool(truth) => (*truth).into(),
        Value::Int(number) => (*number).into(),
        Value::UInt(number) => (*number).into(),
        Value::Float(number) => (*number).into(),
        Value::Decimal(digits) if digits.contains(['.', 'e', 'E']) => value.as_float().into(),
        Value::Decimal(_) => value.as_integer().map_or_else(|| Jinja::from_object(Shared(value.clone())), Jinja::from),
        Value::Time(time) => time.to_string().into(),
        Value::Text(text) => text.as_str().into(),
        Value::Bytes(bytes) => Jinja::from_bytes(bytes.to_vec()),
        Value::List(_) | Value::Map(_) => Jinja::from_object(Shared(value.clone())),
    }
}

pub fn from_jinja(value: &Jinja) -> Result<Value, String> {
    from_jinja_in(&mut Room::default(), value)
}

/// minijinja shares a text that a list repeats, and here each item has its own.
fn from_jinja_in(room: &mut Room, value: &Jinja) -> Result<Value, String> {
    if let Some(Shared(ours)) = value.downcast_object_ref() {
        return Ok(ours.clone());
    }
    room.take(value.as_bytes().map_or(0, <[u8]>::len))?;
    let items = || value.try_iter().map_err(|error| error.to_string());
    Ok(match value.kind() {
        ValueKind::None => Value::Null,
        ValueKind::Bool => value.is_true().into(),
        ValueKind::Number if value.is_integer() => json::number(&value.to_string()),
        ValueKind::Number => f64::try_from(value.clone()).map_err(|error| error.to_string())?.into(),
        ValueKind::String => value.as_str().unwrap_or_default().into(),
        ValueKind::Bytes => bytes::Bytes::copy_from_slice(value.as_bytes().unwrap_or_default()).into(),
        ValueKind::Seq | ValueKind::Iterable => {
            room.take_collection()?;
            let item = |item: Jinja| {
                room.take_item()?;
                from_jinja_in(room, &item)
            };
            items()?.map(item).collect::<Result<Vec<_>, _>>()?.into()
        }
        ValueKind::Map => {
            room.take_collection()?;
            let entry = |key: Jinja| {
                room.take_field()?;
                Ok((key.to_string(), from_jinja_in(room, &value.get_item(&key).unwrap_or_default())?))
            };
            items()?.map(entry).collect::<Result<Map, String>>()?.into()
        }
        _ => return Err("the result is undefined".into()),
    })
}
