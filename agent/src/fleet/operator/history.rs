//! What operators have done to a fleet: one signed line for each version, retained on the broker. No device reads it.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use weirgate_core::Timestamp;

use super::Operator;
use crate::fleet::protocol::{BundleId, MAX_PAYLOAD};
use crate::fleet::signed::{Signable, Signed};
use crate::fleet::{PublicKey, Selector};
use crate::flows::version_at;

const MAX_ENTRIES: usize = 100;
/// In a version's digits. Another operator's clock may be this far ahead.
const A_DAY: u64 = 1_000_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub version: u64,
    pub to: Selector,
    #[serde(flatten)]
    pub deed: Deed,
    pub message: Option<String>,
    pub outcome: Outcome,
    /// How many devices had taken it, and how many had not, when the command ended.
    pub running: usize,
    pub failed: usize,
    /// It was left for every selected device, including those that were offline.
    pub is_for_all: bool,
}

impl Signable for Entry {
    const KIND: &str = "history";
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "deed", rename_all = "snake_case")]
pub enum Deed {
    Push {
        flow: String,
        bundle: BundleId,
        /// The earlier version whose flow this is.
        again: Option<u64>,
    },
    Undo {
        undone: u64,
    },
    Keys {
        trust: Vec<PublicKey>,
        revoke: Vec<PublicKey>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Nobody saw it end.
    Sent,
    Done,
    Failed,
    Reverted,
}

/// Oldest first.
pub struct History(pub Vec<Signed<Entry>>);

impl History {
    /// The time in UTC, as in 20270104185232, or one more than the last. So it is new even if the history was lost.
    pub fn next_version(&self, own: &PublicKey) -> u64 {
        let now = version_at(Timestamp::now());
        let credible = self.0.iter().filter(|it| it.signer() == own || it.body.version < now + A_DAY);
        credible.map(|it| it.body.version.saturating_add(1)).fold(now, u64::max)
    }

    pub fn get(&self, version: u64) -> Result<&Signed<Entry>> {
        let found = self.0.iter().find(|it| it.body.version == version);
        found.with_context(|| format!("there is no version {version}; `weirgate fleet history` lists them"))
    }

    /// The newest push that is not rolled back.
    pub fn last_standing(&self) -> Option<&Signed<Entry>> {
        let is_undone =
            |version| self.0.iter().any(|it| matches!(it.body.deed, Deed::Undo { undone } if undone == version));
        self.0.iter().rev().find(|it| matches!(it.body.deed, Deed::Push { .. }) && !is_undone(it.body.version))
    }

    pub fn holds(&self, wanted: &BundleId) -> bool {
        self.0.iter().any(|it| matches!(&it.body.deed, Deed::Push { bundle, .. } if bundle == wanted))
    }

    fn payload(&self) -> Vec<u8> {
        self.0.iter().map(Signed::line).collect::<String>().into()
    }

    /// Drops the oldest entries until it fits. Gives the bundles that no device can need any more.
    fn trim(&mut self) -> Vec<BundleId> {
        let mut unused = Vec::new();
        while self.0.len() > MAX_ENTRIES || (self.0.len() > 1 && self.payload().len() > MAX_PAYLOAD) {
            let Entry { to, deed, outcome, .. } = self.0.remove(0).body;
            let replaces = |later: &Entry| {
                let has_worked = matches!(later.deed, Deed::Push { .. }) && later.outcome == Outcome::Done;
                has_worked && later.is_for_all && later.to.covers(&to)
            };
            let is_replaced = outcome == Outcome::Reverted || self.0.iter().any(|later| replaces(&later.body));
            if let Deed::Push { bundle, .. } = deed {
                unused.extend((is_replaced && !self.holds(&bundle)).then_some(bundle));
            }
        }
        unused
    }
}

impl Operator {
    pub async fn history(&self) -> Result<History> {
        let payload = self.read_one(&self.topics.operators("history")).await?;
        Ok(History(Signed::read_lines(&payload, &self.topics).flatten().collect()))
    }

    /// Adds an entry, or replaces the one with its version. Another operator may have written since the last look.
    pub(super) async fn note(&self, entry: Signed<Entry>) -> Result<()> {
        let mut history = self.history().await?;
        history.0.retain(|it| it.body.version != entry.body.version);
        history.0.insert(history.0.partition_point(|it| it.body.version < entry.body.version), entry);
        let unused = history.trim();
        self.retain([(self.topics.operators("history"), history.payload())]).await?;
        for bundle in unused {
            self.discard(&bundle).await?;
        }
        Ok(())
    }
}
