//! Sizes, periods, paths and secrets as people write them.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Scope;

/// Implements `Deserialize` through `FromStr`, and a schema of text whose `format` names the type in the reference.
/// Or it takes a whole schema.
#[macro_export]
macro_rules! text_schema {
    ($type:ty, $format:literal, $json_types:tt) => {
        $crate::text_schema!($type, { "type": $json_types, "format": $format });
    };
    ($type:ty, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::settings::parse_text(deserializer)
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Reads a setting through its `FromStr`. Unlike `#[serde(try_from)]`, an error points at the value itself.
pub fn parse_text<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(deserializer: D) -> Result<T, D::Error> {
    struct Parser<T>(std::marker::PhantomData<T>);

    impl<T: FromStr<Err: fmt::Display>> serde::de::Visitor<'_> for Parser<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("text")
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }
    deserializer.deserialize_str(Parser(std::marker::PhantomData))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

text_schema!(ByteSize, "size", ["string", "integer"]);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale: Option<u64> = match unit.trim().to_lowercase().as_str() {
            "" | "b" => Some(1),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            "k" | "kib" => Some(1 << 10),
            "m" | "mib" => Some(1 << 20),
            "g" | "gib" => Some(1 << 30),
            _ => None,
        };
        let number = number.trim().parse::<f64>().ok().filter(|number| (0.0..1e15).contains(number));
        let size = number.zip(scale).map(|(number, scale)| Self(((number * scale as f64) as u64).min(1 << 60)));
        size.ok_or_else(|| format!("`{text}` is not a size\nwrite it like 512 KiB, 64 MiB or 2 GB"))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        let (unit, scale) = units.into_iter().find(|(_, scale)| self.0 >= *scale).unwrap_or(("B", 1));
        let decimals = usize::from(!self.0.is_multiple_of(scale));
        formatter.pad(&format!("{:.decimals$} {unit}", self.0 as f64 / scale as f64))
    }
}

/// A length of time that is not negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Period(pub Duration);

text_schema!(Period, "period", "string");

impl Period {
    /// Longer ones would overflow a deadline, and mean "never" anyway.
    const LONGEST: Duration = Duration::from_secs(20 * 366 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let days_as_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
        let signed = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days_as_24_hours));
        let duration = signed.ok().and_then(|signed| Duration::try_from(signed).ok());
        let period = duration.filter(|duration| *duration <= Self::LONGEST).map(Self);
        period
            .ok_or_else(|| format!("`{text}` is not a length of time\nwrite it with a unit: 250ms, 30s, 5m, 2h or 7d"))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{:#}", jiff::SignedDuration::try_from(self.0).unwrap_or(jiff::SignedDuration::MAX)))
    }
}

macro_rules! serialize_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
serialize_as_text!(ByteSize, Period);

/// An absolute path. A relative one is taken from the folder of the file that it is written in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FilePath(PathBuf);

text_schema!(FilePath, "path", "string");

impl FromStr for FilePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with("~/") {
            return Err("`~` is not expanded here\nwrite \"${HOME}/…\" instead".into());
        }
        Scope::with(|scope| {
            let span = scope.current.as_ref().map(|node| node.span.clone());
            let folder = span.as_ref().and_then(|span| span.file.path.parent()).unwrap_or(Path::new(""));
            let path = std::path::absolute(folder.join(text)).map_err(|error| format!("this is no path: {error}"))?;
            scope.reach.files.extend(span.map(|span| (path.clone(), span)));
            Ok(Self(path))
        })
    }
}

impl Deref for FilePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for FilePath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

/// A program that a processor runs. A pushed flow may name only those that agent.yaml allows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program(pub FilePath);

text_schema!(Program, "path", "string");

impl FromStr for Program {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = text.parse()?;
        Scope::with(|scope| scope.reach.programs.extend(scope.reach.files.pop()));
        Ok(Self(path))
    }
}

/// Text that never shows in a log or a status.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, schemars::JsonSchema)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}
