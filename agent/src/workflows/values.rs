//! What steps hand to each other, and how a file says what goes where.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{self, MapAccess, SeqAccess};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use weirgate_core::settings::IndexMap;
use weirgate_core::{ByteSize, Expression, Map, Record, Template, Value, json};

use crate::flows::{HIDDEN, is_secret_name, without_named_secrets};

/// For a run's parameters, and for the outputs of one step, as JSON.
pub const MAX_DATA: ByteSize = ByteSize(64 << 10);

/// Named values, stored as JSON with every digit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Data(pub Map);

impl Data {
    /// The values as they are after a restart, so that a crash changes no result, and without the device's secrets.
    pub fn settled(values: Map) -> Result<Self, String> {
        let text = json::to_vec(&map_texts(&values.into(), &|_, text| without_named_secrets(text).into()));
        if text.len() as u64 > MAX_DATA.0 {
            return Err(format!("they take {} bytes, over the limit of {MAX_DATA}", text.len()));
        }
        Self::parse(&text)
    }

    fn parse(text: &[u8]) -> Result<Self, String> {
        match json::parse(text)? {
            Value::Map(map) => Ok(Self(map)),
            other => Err(format!("found {} where names and values should be", other.kind())),
        }
    }

    /// For people: text under a name such as `token` is hidden, and so is any text that repeats it.
    pub fn shown(&self, secrets: &[String]) -> Self {
        let hide =
            |name: &str, text: &str| if is_secret_name(name) { HIDDEN.into() } else { hidden(text, secrets).into() };
        match map_texts(&self.0.clone().into(), &hide) {
            Value::Map(map) => Self(map),
            _ => Self::default(),
        }
    }

    /// The texts under names such as `token`.
    pub fn secrets(&self) -> Vec<String> {
        let found = std::cell::RefCell::new(Vec::new());
        map_texts(&self.0.clone().into(), &|name, text| {
            let is_secret = is_secret_name(name) && text.len() >= crate::flows::SHORTEST_SECRET;
            found.borrow_mut().extend(is_secret.then(|| text.to_owned()));
            Value::Null
        });
        found.into_inner()
    }
}

pub fn hidden(text: &str, secrets: &[String]) -> String {
    secrets.iter().fold(text.into(), |text, secret| text.replace(secret, HIDDEN))
}

/// `change` gets each text, and the name that it is under.
fn map_texts(value: &Value, change: &dyn Fn(&str, &str) -> Value) -> Value {
    fn under(name: &str, value: &Value, change: &dyn Fn(&str, &str) -> Value) -> Value {
        match value {
            Value::Text(text) => change(name, text),
            Value::List(items) => items.iter().map(|item| under(name, item, change)).collect::<Vec<_>>().into(),
            Value::Map(map) => {
                Map::from_iter(map.entries().iter().map(|(name, value)| (name.clone(), under(name, value, change))))
                    .into()
            }
            other => other.clone(),
        }
    }
    under("", value, change)
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Value::Map(self.0.clone()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(Box::<RawValue>::deserialize(deserializer)?.get().as_bytes()).map_err(de::Error::custom)
    }
}

impl JsonSchema for Data {
    fn schema_name() -> Cow<'static, str> {
        "Values".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({ "type": "object" })
    }
}

pub type Bindings = IndexMap<String, Binding>;

/// Any YAML value, in which each text is a template. A text that is one `{{ }}` alone keeps the kind of its value.
#[derive(Debug)]
pub enum Binding {
    Fixed(Value),
    Whole(Expression),
    Text(Template),
    List(Vec<Binding>),
    Map(Bindings),
}

impl Binding {
    pub fn resolve(&self, scope: &Record) -> Result<Value, String> {
        Ok(match self {
            Self::Fixed(value) => value.clone(),
            Self::Whole(expression) => expression.eval(scope)?.into_owned(),
            Self::Text(template) => render(template, scope)?.into(),
            Self::List(items) => items.iter().map(|item| item.resolve(scope)).collect::<Result<Vec<_>, _>>()?.into(),
            Self::Map(entries) => resolve_all(entries, scope)?.into(),
        })
    }
}

pub fn resolve_all(bindings: &Bindings, scope: &Record) -> Result<Map, String> {
    bindings.iter().map(|(name, binding)| Ok((name.as_str(), binding.resolve(scope)?))).collect()
}

pub fn render(template: &Template, scope: &Record) -> Result<String, String> {
    let mut text = String::new();
    template.render(scope, &mut text).map(|()| text)
}

struct BindingReader;

impl<'de> de::Visitor<'de> for BindingReader {
    type Value = Binding;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Binding, E> {
        Ok(Binding::Fixed(Value::Null))
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Binding, E> {
        Ok(Binding::Fixed(truth.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Binding, E> {
        Ok(Binding::Fixed(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Binding, E> {
        Ok(Binding::Fixed(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Binding, E> {
        Ok(Binding::Fixed(number.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Binding, E> {
        let inside = text.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        match inside.filter(|inside| !inside.contains("{{")) {
            Some(expression) => expression.trim().parse().map(Binding::Whole),
            None => text.parse().map(Binding::Text),
        }
        .map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Binding, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Binding::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Binding, A::Error> {
        Bindings::deserialize(de::value::MapAccessDeserializer::new(entries)).map(Binding::Map)
    }
}

impl<'de> Deserialize<'de> for Binding {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BindingReader)
    }
}

impl JsonSchema for Binding {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Value::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Value::json_schema(generator)
    }
}
