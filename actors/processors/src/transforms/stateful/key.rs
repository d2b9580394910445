//! What tells one device's records from another's.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::{Expression, Map, Record, Text, Value};

pub const TOPIC: &str = "topic";

/// One expression or several, each with the name of the field that shows it in a result.
#[derive(JsonSchema)]
#[schemars(inline, with = "Expression", description = "", extend("type" = ["string", "array"]))]
pub struct Key(Vec<(Text, Expression)>);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut parts: Vec<(Text, Expression)> = Vec::new();
        for part in Vec::<Expression>::deserialize(deserializer)? {
            let is_path = part.source().chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
            let last = part.source().rsplit('.').next().filter(|last| is_path && *last != "this").unwrap_or("key");
            let is_taken = parts.iter().any(|(name, _)| name == last);
            parts.push((if is_taken { format!("{last}_{}", parts.len() + 1).into() } else { last.into() }, part));
        }
        Ok(Self(parts))
    }
}

impl Key {
    pub fn parts(&self) -> impl Iterator<Item = &Expression> {
        self.0.iter().map(|(_, part)| part)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }
}

pub fn max_keys() -> NonZeroU32 {
    const { NonZeroU32::new(10_000).unwrap() }
}

#[derive(Clone, Copy)]
pub enum Grouping<'a> {
    By(&'a Key),
    /// By topic or else by Modbus unit. Records with neither are one group.
    ByDevice,
    Together,
}

fn device_of(record: &Record) -> Option<(&'static str, &Value)> {
    let attribute = |name| Some((name, record.attributes.get(name)?));
    attribute(TOPIC).or_else(|| attribute("unit").filter(|(_, unit)| unit.as_integer().is_some()))
}

impl<'a> Grouping<'a> {
    pub fn of(key: &'a Option<Key>, otherwise: Self) -> Self {
        key.as_ref().map_or(otherwise, Self::By)
    }

    /// The same in every build, since state is stored under it.
    pub fn id(self, record: &Record) -> Result<u128, String> {
        match self {
            Self::By(key) => key.0.iter().try_fold(0_u128, |id, (_, part)| Ok(id.wrapping_mul(31) ^ part.key(record)?)),
            Self::ByDevice => Ok(device_of(record).map_or(0, |(_, device)| match device.as_integer() {
                Some(unit) => unit as u128,
                None => device.as_str().map_or(0, |topic| twox_hash::XxHash3_128::oneshot(topic.as_bytes())),
            })),
            Self::Together => Ok(0),
        }
    }

    /// The key as fields.
    pub fn labels(self, record: &Record) -> Result<Map, String> {
        match self {
            Self::By(key) => {
                key.0.iter().map(|(name, part)| Ok((name.clone(), part.eval(record)?.into_owned()))).collect()
            }
            Self::ByDevice => Ok(device_of(record).map(|(name, device)| (name, device.clone())).into_iter().collect()),
            Self::Together => Ok(Map::default()),
        }
    }

    /// Differs where the ids would.
    pub fn source(self) -> String {
        match self {
            Self::By(key) => key.0.iter().map(|(_, part)| part.source()).collect::<Vec<_>>().join("\n"),
            Self::ByDevice | Self::Together => String::new(),
        }
    }
}
