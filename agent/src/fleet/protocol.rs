//! The topics of a fleet, and the messages on them.

use std::ops::Range;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::selector::Labels;
use super::signed::Signable;
use super::{PublicKey, Selector};
use crate::flows::Origin;
use crate::identity;

pub const DEFAULT_PREFIX: &str = "weirgate";
/// No payload is larger. AWS IoT Core takes 128 KB.
pub const MAX_PAYLOAD: usize = 96 << 10;
pub const MAX_BUNDLE: usize = 4 << 20;
/// The largest answer to a command, all parts together.
pub const MAX_ANSWER: usize = 32 << 20;
/// An outage that the push may not have caused prolongs a trial to this many times its length.
pub const PROLONGED: u32 = 4;
/// With the three that follow, this keeps to the eight levels of AWS IoT Core.
const MAX_PREFIX_LEVELS: usize = 5;

/// The names of the topics under one prefix.
#[derive(Clone, Debug)]
pub struct Topics(String);

impl FromStr for Topics {
    type Err = String;

    fn from_str(prefix: &str) -> Result<Self, String> {
        let prefix = prefix.trim_end_matches('/');
        let is_valid = prefix.split('/').all(identity::is_valid) && prefix.split('/').count() <= MAX_PREFIX_LEVELS;
        let rule = || format!("a prefix has 1 to {MAX_PREFIX_LEVELS} levels of letters, digits, `.`, `_` and `-`");
        is_valid.then(|| Self(prefix.into())).ok_or_else(rule)
    }
}

impl Topics {
    pub fn prefix(&self) -> &str {
        &self.0
    }

    /// `pushes`, `keys` or `call`.
    pub fn all(&self, leaf: &str) -> String {
        format!("{}/all/{leaf}", self.0)
    }

    /// `pushes` or `command` to the device, and `status`, `online`, `heartbeat` or `answer` from it.
    pub fn device(&self, id: &str, leaf: &str) -> String {
        format!("{}/devices/{id}/{leaf}", self.0)
    }

    /// The id and the leaf of a device's topic.
    pub fn split<'t>(&self, topic: &'t str) -> Option<(&'t str, &'t str)> {
        let rest = topic.strip_prefix(&self.0)?.strip_prefix("/devices/")?;
        rest.split_once('/').filter(|(id, _)| identity::is_valid(id))
    }

    /// `history` or `roster`.
    pub fn operators(&self, leaf: &str) -> String {
        format!("{}/operators/{leaf}", self.0)
    }

    /// The topic of each chunk, and the bytes of the bundle that it holds.
    pub fn chunks(&self, bundle: &BundleId) -> Vec<(String, Range<usize>)> {
        let size = bundle.size.min(MAX_BUNDLE as u64) as usize;
        let chunk = |(number, start): (usize, usize)| {
            (format!("{}/bundles/{}/{number}", self.0, bundle.sha256), start..size.min(start + MAX_PAYLOAD))
        };
        (0..size).step_by(MAX_PAYLOAD).enumerate().map(chunk).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleId {
    pub sha256: String,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Push {
    pub version: u64,
    pub to: Selector,
    pub action: Action,
}

impl Signable for Push {
    const KIND: &str = "push";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Run(Run),
    /// A device that runs this version goes back to what it ran before, and no device takes it any more.
    Undo(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub bundle: BundleId,
    /// With 0, a valid flow is confirmed at once.
    pub trial_ms: u64,
    /// How many more records in a hundred may become dead letters than under the flow before.
    pub max_failure_percent: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyChange {
    pub version: u64,
    pub trust: Vec<PublicKey>,
    pub revoke: Vec<PublicKey>,
}

impl Signable for KeyChange {
    const KIND: &str = "keys";
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub device: String,
    /// From an earlier answer.
    pub session: Option<String>,
    pub id: String,
    pub ask: Ask,
}

impl Signable for Request {
    const KIND: &str = "command";
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Does nothing, and so needs no session.
    Hello,
    Command(Box<RawValue>),
    DryRun(BundleId),
}

/// The `text` of all parts together is the answer.
#[derive(Serialize, Deserialize)]
pub struct AnswerPart {
    pub id: String,
    pub session: String,
    pub part: usize,
    pub parts: usize,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The version of the program.
    pub agent: String,
    pub labels: Labels,
    pub keys: Vec<PublicKey>,
    #[serde(flatten)]
    pub standing: Standing,
    /// Why the running flow would not pass its trial now.
    pub relapse: Option<String>,
    /// The agent has started since its last trial, so `relapse` tells nothing.
    pub restarted: bool,
    pub health: Health,
}

/// Where a device stands with the pushes that it has seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Standing {
    pub version: u64,
    /// After a rollback, the version that the flow was first pushed as. Otherwise the same as `version`.
    pub pushed_as: u64,
    pub origin: Origin,
    pub on_trial: bool,
    /// The highest of the versions that it will never run.
    pub rejected: Vec<Verdict>,
    /// What it should be running and is not. It keeps trying.
    pub stuck: Option<Verdict>,
    /// Why it ignored the last push that it was sent.
    pub refused: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verdict {
    pub version: u64,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// Nothing keeps a processor, a queue or the storage from working.
    pub ok: bool,
    pub queued: u64,
    pub oldest_seconds: Option<u64>,
    pub dead_letters: u64,
    /// How often the processors' recent errors have occurred.
    pub errors: u64,
    /// The first few.
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    pub version: u64,
    pub on_trial: bool,
    pub health: Health,
}
