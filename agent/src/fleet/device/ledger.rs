//! What a device remembers of pushes. It is kept apart from the queues, so that losing those does not lose it.
//!
//! - The file is a line with the SHA-256 of the rest, then JSON with a `format`. Empty or torn means damaged.
//! - A second copy is written after the first, so one of them is whole at any moment.
//! - A trial is written down before anything of its flow runs. Finding one at a start means that the agent died in it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use weirgate_store::{create_private, failpoint, write_atomically};

use crate::fleet::PublicKey;
use crate::fleet::keys::sha256;
use crate::fleet::protocol::Verdict;

const FORMAT: u32 = 1;
const COPIES: [&str; 2] = ["ledger", "ledger.copy"];
/// The running flow, and those that rollbacks can return to.
const GOOD_FLOWS: usize = 5;
const REJECTIONS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    /// Never empty. The last is the one to run.
    pub good: Vec<Good>,
    pub trial: Option<u64>,
    /// In the order of their versions.
    pub rejected: Vec<Verdict>,
    /// The highest version that has been dropped from `rejected`.
    forgotten: u64,
    pub keys: KeyChanges,
}

/// A flow that was confirmed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Good {
    pub version: u64,
    /// Only a push above this can replace it.
    pub pushed_as: u64,
    /// The bundle's digest, or `None` for the device's own flow file.
    pub bundle: Option<String>,
}

/// What operators have changed about the keys of agent.yaml.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyChanges {
    pub version: u64,
    pub trusted: BTreeSet<PublicKey>,
    pub revoked: BTreeSet<PublicKey>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (good, keys) = (vec![Good::default()], KeyChanges::default());
        Self { format: FORMAT, good, trial: None, rejected: Vec::new(), forgotten: 0, keys }
    }
}

impl Ledger {
    /// With no whole copy the device starts afresh, and takes what the broker retains for it.
    pub fn read(folder: &Path) -> Self {
        let whole = COPIES.iter().find_map(|name| {
            let path = folder.join(name);
            let bytes = std::fs::read(&path);
            if bytes.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                return None;
            }
            let read = bytes.map_err(Into::into).and_then(|bytes| Self::decode(&bytes));
            read.inspect_err(|error| tracing::warn!("cannot use {}: {error:#}", path.display())).ok()
        });
        whole.unwrap_or_default()
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let parts = str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n'));
        let (_, json) = parts.filter(|(sum, json)| *sum == sha256(json.as_bytes())).context("it is damaged")?;
        let ledger: Self = weirgate_core::json::read(json)?;
        ensure!(ledger.format == FORMAT && !ledger.good.is_empty(), "it was written by a newer agent");
        Ok(ledger)
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let json = serde_json::to_string(self)?;
        let text = format!("{}\n{json}", sha256(json.as_bytes()));
        failpoint::reach("fleet.before_ledger")?;
        create_private(folder)?;
        write_atomically(&folder.join(COPIES[0]), text.as_bytes())?;
        // A trial's mark is not worth the wait: without it, the push is only tried again.
        if self.trial.is_none()
            && let Err(error) = failpoint::reach("fleet.before_copy")
                .and_then(|()| write_atomically(&folder.join(COPIES[1]), text.as_bytes()))
        {
            tracing::warn!("cannot write the second copy of the fleet's ledger: {error}");
        }
        Ok(())
    }

    pub fn current(&self) -> &Good {
        self.good.last().expect("it is never empty")
    }

    pub fn is_rejected(&self, version: u64) -> bool {
        self.rejected.iter().any(|it| it.version == version)
    }

    pub fn is_new(&self, version: u64) -> bool {
        version > self.current().pushed_as.max(self.forgotten) && !self.is_rejected(version)
    }

    /// Whether undoing this version would change anything.
    pub fn can_undo(&self, version: u64) -> bool {
        self.good.iter().any(|it| it.is_push(version)) || (version > self.forgotten && !self.is_rejected(version))
    }

    pub fn confirm(&mut self, good: Good) {
        self.trial = None;
        self.good.push(good);
        self.good.drain(..self.good.len().saturating_sub(GOOD_FLOWS));
    }

    pub fn reject(&mut self, version: u64, reason: String) {
        self.trial = None;
        self.rejected.retain(|it| it.version != version);
        self.rejected.insert(self.rejected.partition_point(|it| it.version < version), Verdict { version, reason });
        if self.rejected.len() > REJECTIONS {
            self.forgotten = self.forgotten.max(self.rejected.remove(0).version);
        }
    }

    /// Takes a version out. If it was the one to run, the one before it gets the version `by`.
    pub fn undo(&mut self, version: u64, by: u64) -> Result<()> {
        let is_current = self.current().is_push(version);
        ensure!(!is_current || self.good.len() > 1, "no earlier flow is kept on the device; push one");
        self.good.retain(|it| !it.is_push(version));
        self.good.last_mut().filter(|_| is_current).into_iter().for_each(|current| current.version = by);
        self.reject(version, format!("it was rolled back by version {by}"));
        Ok(())
    }
}

impl Good {
    pub fn is_push(&self, version: u64) -> bool {
        self.bundle.is_some() && self.pushed_as == version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pushed(version: u64) -> Good {
        Good { version, pushed_as: version, bundle: Some(version.to_string()) }
    }

    #[test]
    fn a_ledger_of_the_first_format_opens() {
        let json = r#"{"format":1,"good":[{"version":9,"pushed_as":7,"bundle":"ab"}],"trial":11,"rejected":[{"version":8,"reason":"no"}],"forgotten":2,"keys":{"version":3,"trusted":["A"],"revoked":["B"]}}"#;
        let ledger = Ledger::decode(format!("{}\n{json}", sha256(json.as_bytes())).as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&ledger).unwrap(), json);
    }

    #[test]
    fn a_rejection_holds_after_it_has_left_the_list() {
        let mut ledger = Ledger::default();
        (1..=100).for_each(|version| ledger.reject(version, String::new()));
        assert_eq!(ledger.rejected.len(), REJECTIONS);
        assert_eq!((1..=101).filter(|version| ledger.is_new(*version)).collect::<Vec<_>>(), [101]);
    }

    #[test]
    fn rollbacks_go_back_one_flow_each_until_none_is_kept() {
        let mut ledger = Ledger::default();
        (1..=6).for_each(|version| ledger.confirm(pushed(version)));
        for version in (3..=6).rev() {
            ledger.undo(version, 20 - version).unwrap();
            assert_eq!(*ledger.current(), Good { version: 20 - version, ..pushed(version - 1) });
            assert!(!ledger.can_undo(version) && !ledger.is_new(version));
        }
        assert!(ledger.undo(2, 30).is_err());
    }
}
