//! A file of tests, as it is written.

use std::path::Path;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::settings::{self, Findings, IndexMap, Node, Objections, Scope, SourceFile, parse_text};
use weirgate_core::{Period, Settings, Timestamp, Value};

use crate::config::Config;

/// `agent.id` where neither the tests nor agent.yaml set it, so that no result depends on the machine.
const DEVICE_ID: &str = "gateway";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Tests {
    id: Option<String>,
    labels: IndexMap<String, String>,
    vars: IndexMap<String, Value>,
    env: IndexMap<String, String>,
    pub start: Option<Time>,
    pub ignore: Vec<String>,
    pub run_programs: bool,
    pub tests: IndexMap<String, Vec<Step>>,
}

#[derive(Clone, Copy, JsonSchema)]
pub struct Time(#[schemars(with = "String")] pub Timestamp);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer).map(Self)
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Step {
    pub send: Option<Value>,
    pub send_hex: Option<String>,
    pub from: Option<String>,
    pub topic: Option<String>,
    pub attributes: IndexMap<String, Value>,
    pub wait: Option<Period>,
    pub set_clock: Option<Time>,
    pub restart: bool,
    pub end: bool,
    #[serde(deserialize_with = "even_if_empty")]
    pub expect: Option<IndexMap<String, Vec<Expected>>>,
}

fn even_if_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Expected {
    #[serde(alias = "path")]
    pub topic: Option<String>,
    pub content: Option<Value>,
    pub hex: Option<String>,
    pub includes: IndexMap<String, Value>,
    pub attributes: IndexMap<String, Value>,
    pub error: Option<String>,
}

impl Settings for Tests {
    fn check(&self, objections: &mut Objections) {
        if self.tests.values().all(Vec::is_empty) {
            objections.error("tests", "there is no test", "under `tests:`, write each as its name and a list of steps");
        }
    }
}

impl Step {
    pub fn sends(&self) -> bool {
        self.send.is_some() || self.send_hex.is_some()
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let actions = [
            self.send.is_some(),
            self.send_hex.is_some(),
            self.wait.is_some(),
            self.set_clock.is_some(),
            self.restart,
            self.end,
            self.expect.is_some(),
        ];
        if actions.iter().filter(|is_set| **is_set).count() != 1 {
            return Err("a step has one of `send`, `send_hex`, `wait`, `set_clock`, `restart`, `end` and `expect`");
        }
        let describes_a_record = self.from.is_some() || self.topic.is_some() || !self.attributes.is_empty();
        if describes_a_record && !self.sends() {
            Err("`from`, `topic` and `attributes` go with `send`")
        } else {
            Ok(())
        }
    }
}

pub struct Script {
    pub tests: Tests,
    pub document: Node,
}

impl Script {
    /// Mistakes come back as [`Findings`].
    pub fn read(path: &Path) -> Result<Self> {
        let (file, mut findings) =
            (SourceFile::read(path).context("a flow's tests belong beside it")?, Findings::default());
        let document = Node::parse(&file).map_err(|mistake| findings.push(mistake)).ok();
        let (tests, _) = Scope::default().enter(|| settings::read_checked(document.as_ref()?, &mut findings));
        tests.zip(document).map(|(tests, document)| Self { tests, document }).ok_or_else(|| findings.into())
    }

    /// Runs `load` with the variables of `env` set.
    pub fn with_environment<T>(&self, load: impl FnOnce() -> T) -> T {
        let variables = self
            .tests
            .env
            .iter()
            .filter(|(name, value)| !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'));
        let before: Vec<_> = variables.clone().map(|(name, _)| (name, std::env::var_os(name))).collect();
        // SAFETY: `weirgate test` has no other thread that reads the environment.
        variables.for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
        let loaded = load();
        for (name, value) in before {
            // SAFETY: as above.
            unsafe { value.map_or_else(|| std::env::remove_var(name), |value| std::env::set_var(name, value)) }
        }
        loaded
    }

    pub fn apply_to(&self, mut config: Config) -> Config {
        let (device, tests) = (&mut config.settings, &self.tests);
        device.id = tests.id.clone().or(device.id.take()).or(Some(DEVICE_ID.into()));
        device.labels.extend(tests.labels.clone());
        device.vars.extend(tests.vars.clone());
        config
    }
}
