//! serde over a YAML [`Node`], so that an error from any settings type gets the place of the value at fault.

use std::fmt::{self, Display};

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, IntoDeserializer, Unexpected, Visitor};

use super::finding::nearest;
use super::{Node, Scope, Shape, Span, suggest};

#[derive(Debug, Default)]
pub struct Mistake {
    pub span: Option<Span>,
    pub message: String,
    pub help: String,
    /// The required key that is absent.
    pub missing: Option<&'static str>,
    /// The key that an unknown one probably stands for.
    pub meant: Option<String>,
}

type Error = Box<Mistake>;

impl Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Mistake {}

impl de::Error for Error {
    fn custom<T: Display>(text: T) -> Self {
        let text = text.to_string();
        let (message, help) = text.split_once('\n').unwrap_or((&text, ""));
        Box::new(Mistake { message: message.into(), help: help.into(), ..Mistake::default() })
    }

    fn invalid_type(found: Unexpected, expected: &dyn de::Expected) -> Self {
        let found = match found {
            Unexpected::Str(text) => format!("`{text}`"),
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => "keys and values".into(),
            Unexpected::Unit => "nothing".into(),
            other => other.to_string(),
        };
        let expected = match expected.to_string().as_str() {
            "u8" | "u16" | "u32" | "u64" | "usize" => "a whole number, 0 or more".into(),
            "i32" | "i64" => "a whole number".into(),
            "f32" | "f64" => "a number".into(),
            "a boolean" => "true or false".into(),
            "a string" | "path string" => "text".into(),
            "a sequence" => "a list".into(),
            other if other.starts_with("struct ") || other == "a map" => "keys and values".into(),
            other if other.starts_with("a nonzero") => "a whole number, 1 or more".into(),
            other => other.to_owned(),
        };
        Self::custom(format_args!("found {found} where {expected} should be\nwrite {expected} here"))
    }

    fn invalid_value(found: Unexpected, expected: &dyn de::Expected) -> Self {
        match expected.to_string().as_str() {
            "u8" => Self::custom("this is out of range\nwrite a number from 0 to 255"),
            "u16" => Self::custom("this is out of range\nwrite a number from 0 to 65535"),
            _ => Self::invalid_type(found, expected),
        }
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format_args!("`{name}` is not a choice here\n{}", suggest(name, known.iter().copied())))
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        let engine_keys = Scope::with(|scope| scope.engine_keys.clone());
        let engine_keys = engine_keys.iter().map(String::as_str).filter(|key| *key != name && !known.contains(key));
        let known: Vec<_> = known.iter().copied().chain(engine_keys).collect();
        let mut error = Self::custom(format_args!("unknown key `{name}`\n{}", suggest(name, known.iter().copied())));
        error.meant = nearest(name, &known).map(String::from);
        error
    }

    fn missing_field(name: &'static str) -> Self {
        let mut error = Self::custom(format_args!("`{name}` is missing\nadd `{name}: …`"));
        error.missing = Some(name);
        error
    }
}

impl Node {
    /// Gives an error that has no place yet this node's.
    fn place<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.map_err(|mut error| {
            error.span.get_or_insert_with(|| self.span.clone());
            error
        })
    }

    fn visit_list<'de, V: Visitor<'de>>(&'de self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(self.items().iter()))
    }

    fn visit_entries<'de, V: Visitor<'de>>(&'de self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new(self.entries().iter().map(|(key, value)| (key, value))))
    }
}

fn visit_plain<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Error> {
    let digits = text.trim_start_matches(['-', '+']);
    // `007` is a name more often than a number.
    let is_padded = digits.starts_with('0') && digits[1..].starts_with(|next: char| next.is_ascii_digit());
    let is_numeric = !is_padded && digits.starts_with(|first: char| first.is_ascii_digit() || first == '.');
    let is_fraction = text.contains(['.', 'e', 'E']);
    match (text, text.parse(), text.parse(), text.parse::<f64>()) {
        ("true" | "True" | "TRUE", ..) => visitor.visit_bool(true),
        ("false" | "False" | "FALSE", ..) => visitor.visit_bool(false),
        (_, Ok(number), ..) if is_numeric => visitor.visit_u64(number),
        (_, _, Ok(number), _) if is_numeric => visitor.visit_i64(number),
        (.., Ok(number)) if is_numeric && is_fraction && number.is_finite() => visitor.visit_f64(number),
        _ => visitor.visit_str(text),
    }
}

/// Numbers may be quoted, as `"${PORT}"` has to be.
macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.as_str() {
                Some(text) if !self.is_null() => self.place(visit_plain(text, visitor)),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.as_str().is_some() {
            Scope::with(|scope| scope.current = Some(self.clone()));
        }
        self.place(match &self.shape {
            _ if self.is_null() => visitor.visit_unit(),
            Shape::Scalar { text, quoted: true } => visitor.visit_str(text),
            Shape::Scalar { text, quoted: false } => visit_plain(text, visitor),
            Shape::List(_) => self.visit_list(visitor),
            Shape::Map(_) => self.visit_entries(visitor),
        })
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.shape {
            Shape::Scalar { text, quoted } if *quoted || !self.span.text().is_empty() => {
                Scope::with(|scope| scope.current = Some(self.clone()));
                self.place(visitor.visit_str(text))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.as_str().map(str::to_lowercase).as_deref() {
            Some("true" | "yes" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "off") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.place(if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        self.place(visitor.visit_newtype_struct(self))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.place(self.visit_list(visitor))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.shape {
            Shape::List(_) => self.place(Err(de::Error::invalid_type(Unexpected::Seq, &visitor))),
            _ if self.is_null() => self.place(self.visit_entries(visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.place(match self.as_str() {
            Some(name) => visitor.visit_enum(name.into_deserializer()),
            None => Err(de::Error::custom("this should be a single word")),
        })
    }

    numbers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64);
    numbers!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    serde::forward_to_deserialize_any!(bytes byte_buf unit unit_struct tuple tuple_struct ignored_any);
}

impl<'de> IntoDeserializer<'de, Error> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
