mod memory;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{Expression, Period, Port, Session, Settings, Transform};

use self::memory::Memory;

/// What fits into a processor's state.
const MOST_KEYS: u32 = 1_000_000;

/// Drops a record whose key has been seen lately. The keys are stored, so a crash or restart forgets none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DedupeSettings {
    /// What makes two records the same, such as `id`, `[device, seq]`, or `this` for the whole content.
    #[serde(deserialize_with = "one_or_several")]
    #[schemars(extend("type" = ["string", "array"]))]
    key: Expression,
    /// How long a key is remembered, from the record that passed. Repeats do not prolong it.
    #[serde(default = "window")]
    window: Period,
    /// The most keys to remember. Beyond it the oldest go first, counted as `forgotten_early`.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

/// To YAML, `[device, seq]` is a list and not the text of an expression.
fn one_or_several<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Expression, D::Error> {
    let parts = Vec::<String>::deserialize(deserializer)?;
    let key = match parts.as_slice() {
        [] => Err("the key is empty\nname a field, or write `this` for the whole content".into()),
        [one] => one.parse(),
        several => format!("[{}]", several.join(", ")).parse(),
    };
    key.map_err(serde::de::Error::custom)
}

fn window() -> Period {
    Period::seconds(3600)
}

fn max_keys() -> NonZeroU32 {
    const { NonZeroU32::new(100_000).unwrap() }
}

impl Settings for DedupeSettings {
    fn check(&self, objections: &mut Objections) {
        if self.max_keys.get() > MOST_KEYS {
            objections.error("max_keys", "this is more than can be stored", format!("the most is {MOST_KEYS}"));
        }
        if self.window.0.as_millis() == 0 {
            objections.error("window", "nothing would be remembered", "write a time such as 10m");
        }
    }
}

pub struct Dedupe {
    settings: Arc<DedupeSettings>,
    memory: Memory,
    /// Mixed into each key, so that those stored under another `key` setting match nothing.
    salt: u128,
}

impl Transform for Dedupe {
    type Settings = DedupeSettings;

    const STATEFUL: bool = true;

    fn open(settings: Arc<DedupeSettings>, session: &Session) -> Result<Self> {
        let memory = Memory::load(session, settings.window.0, settings.max_keys.get() as usize);
        Ok(Self { salt: twox_hash::XxHash3_128::oneshot(settings.key.source().as_bytes()), settings, memory })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        self.memory.forget_expired(session);
        while let Some(record) = session.get() {
            match self.settings.key.key(&record) {
                Ok(key) if self.memory.remember(key ^ self.salt) => session.emit(record, Port::SUCCESS),
                Ok(_) => session.remove(record, "a repeat"),
                Err(reason) => session.fail(record, reason),
            }
        }
        self.memory.store(session)
    }
}
