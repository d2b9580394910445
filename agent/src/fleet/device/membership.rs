//! A device's place in its fleet: its ledger, its kept bundles, whom it trusts, and what it has to report.

use std::cell::{Cell, Ref, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Notify;
use weirgate_core::{Clock, FilePath, Monitor, Period};
use weirgate_store::{create_private, write_atomically};

use super::ledger::{Good, KeyChanges, Ledger};
use super::load;
use super::starts::ShortRuns;
use crate::commands::Commands;
use crate::config::Config;
use crate::fleet::keys::sha256;
use crate::fleet::protocol::{Standing, Topics, Verdict};
use crate::fleet::{Bundle, FleetSettings, PublicKey};
use crate::flows::{Flow, Flows};

const REJECTIONS_SHOWN: usize = 3;
const REASON_BYTES: usize = 600;

pub struct Membership {
    pub topics: Topics,
    /// That of the management link.
    pub monitor: Monitor,
    /// Told when there is something new to report.
    pub(super) changed: Notify,
    pub(super) short_runs: ShortRuns,
    /// Set while the flow is waiting to start.
    pub(super) put_off_by: Cell<Option<Duration>>,
    pub(super) folder: PathBuf,
    key_files: Vec<FilePath>,
    ledger: RefCell<Ledger>,
    stuck: RefCell<Option<Verdict>>,
    refused: RefCell<Option<String>>,
}

impl Membership {
    /// The caller holds the data folder's lock.
    pub fn open(config: &Config, settings: &FleetSettings) -> Result<Self> {
        let folder = std::path::absolute(config.data_dir.join("fleet"))?;
        Ok(Self {
            topics: settings.topics(),
            monitor: Monitor::new("fleet", Clock::system()),
            changed: Notify::new(),
            short_runs: ShortRuns::in_folder(&config.data_dir),
            put_off_by: Cell::default(),
            key_files: settings.trusted_keys.clone(),
            ledger: RefCell::new(Ledger::read(&folder)),
            folder,
            stuck: RefCell::default(),
            refused: RefCell::default(),
        })
    }

    /// It cannot fail, since a device must stay in reach.
    pub fn flow_at_start(&self, flows: &Flows) -> Flow {
        let trial = self.ledger().trial;
        if let Some(version) = trial {
            self.reject(version, "the agent crashed or lost power during the trial");
        }
        self.put_off_by.set(self.short_runs.pause());
        let Some(pause) = self.put_off_by.get().map(Period) else { return self.best_flow(flows) };
        let (version, count) = (self.ledger().current().version, self.short_runs.count());
        let why = format!("the agent crashed or lost power soon after each of {count} starts, so it waits for {pause}");
        self.set_stuck(Some((version, &why)));
        Flow::none()
    }

    /// The last good flow, or else the best that can be loaded.
    pub(super) fn best_flow(&self, flows: &Flows) -> Flow {
        self.short_runs.add();
        let kept = self.ledger().good.clone();
        let own = kept.iter().all(|good| good.bundle.is_some()).then(Good::default);
        for good in kept.iter().rev().chain(&own) {
            let why = match self.load(good, flows) {
                Ok(flow) => return flow,
                Err(error) => flows.explain(&error),
            };
            if good.bundle.as_ref().is_some_and(|digest| self.kept_bundle(digest).is_err()) {
                // Its push counts as new again, so the broker's copy replaces it.
                let ledger = &mut *self.ledger.borrow_mut();
                ledger.good.retain(|it| it != good);
                ledger.good.extend(ledger.good.is_empty().then(Good::default));
            }
            if self.stuck.borrow().is_none() {
                self.set_stuck(Some((good.version, &why)));
            }
        }
        Flow::none()
    }

    pub(super) fn load(&self, good: &Good, flows: &Flows) -> Result<Flow> {
        let mut flow = match &good.bundle {
            Some(digest) => load::unpack(&self.kept_bundle(digest)?, flows, &self.folder)?.flow,
            None if flows.path.exists() => flows.read_local()?,
            None => {
                tracing::info!("there is no {}, so nothing runs until a flow is pushed", flows.path.display());
                Flow::none()
            }
        };
        (flow.plan.version, flow.pushed_as) = (good.version, good.bundle.as_ref().map_or(0, |_| good.pushed_as));
        Ok(flow)
    }

    pub fn has_pushed_flow(&self) -> bool {
        self.ledger().current().bundle.is_some()
    }

    /// Makes the device's own flow file the one to run, until a newer push comes.
    pub fn return_to_own_flow(&self) -> Result<()> {
        let own = Good { pushed_as: self.ledger().current().pushed_as, ..Good::default() };
        if *self.ledger().current() != own {
            self.record(|ledger| ledger.confirm(own))?;
        }
        self.set_stuck(None);
        Ok(())
    }

    pub fn standing(&self, running: &Flow) -> Standing {
        let rejected = &self.ledger().rejected;
        Standing {
            version: running.plan.version,
            pushed_as: running.pushed_as,
            origin: running.origin,
            on_trial: running.plan.is_on_trial,
            rejected: rejected.iter().rev().take(REJECTIONS_SHOWN).cloned().collect(),
            stuck: self.stuck.borrow().clone(),
            refused: self.refused.borrow().clone(),
        }
    }

    pub(super) fn ledger(&self) -> Ref<'_, Ledger> {
        self.ledger.borrow()
    }

    /// The change counts only if it has reached the disk.
    pub(super) fn record(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let mut changed = self.ledger().clone();
        change(&mut changed);
        changed.write(&self.folder).with_context(|| format!("cannot write to {}", self.folder.display()))?;
        if changed.current() != self.ledger().current() {
            self.short_runs.forget();
        }
        self.ledger.replace(changed);
        self.changed.notify_one();
        Ok(())
    }

    /// Holds even if it cannot be written: then the trial's mark on the disk says the same at the next start.
    pub(super) fn reject(&self, version: u64, reason: &str) {
        tracing::warn!("version {version} is rejected: {reason}");
        self.ledger.borrow_mut().reject(version, abridged(reason));
        self.get_unstuck(version);
        self.record(|_| ()).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }

    /// Ends a trial with no verdict, so that its push may be tried again.
    pub(super) fn call_off_trial(&self) {
        if self.ledger.borrow_mut().trial.take().is_some() {
            self.record(|_| ()).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }

    pub(super) fn set_stuck(&self, stuck: Option<(u64, &str)>) {
        match stuck {
            Some((0, reason)) => tracing::error!("cannot run the device's own flow: {reason}"),
            Some((version, reason)) => tracing::warn!("cannot run version {version}: {reason}"),
            None => {}
        }
        self.stuck.replace(stuck.map(|(version, reason)| Verdict { version, reason: abridged(reason) }));
        self.changed.notify_one();
    }

    /// What it has to say of another version, such as one that it could not start with, still stands.
    pub(super) fn get_unstuck(&self, version: u64) {
        self.stuck.borrow_mut().take_if(|stuck| stuck.version == version);
        self.changed.notify_one();
    }

    pub(super) fn set_refused(&self, reason: Option<String>) {
        let reason = reason.as_deref().map(abridged);
        if self.refused.replace(reason.clone()) != reason {
            reason.inspect(|reason| tracing::warn!("refused a push: {reason}"));
            self.changed.notify_one();
        }
    }

    pub(super) fn trusted_keys(&self) -> Vec<PublicKey> {
        self.keys_after(&self.ledger().keys)
    }

    /// A file that cannot be read does not take the other keys with it.
    pub(super) fn keys_after(&self, changes: &KeyChanges) -> Vec<PublicKey> {
        let read = |path: &FilePath| PublicKey::read(path).inspect_err(|error| tracing::warn!("{error:#}")).ok();
        let of_files = self.key_files.iter().filter_map(read).flatten().filter(|key| !changes.trusted.contains(key));
        of_files.chain(changes.trusted.iter().cloned()).filter(|key| !changes.revoked.contains(key)).collect()
    }

    pub(super) fn keep_bundle(&self, digest: &str, bytes: &[u8]) -> Result<()> {
        put(&self.folder.join("bundles").join(digest), bytes)
    }

    fn kept_bundle(&self, digest: &str) -> Result<Bundle> {
        let path = self.folder.join("bundles").join(digest);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(sha256(&bytes) == digest, "{} is damaged", path.display());
        Bundle::from_bytes(&bytes)
    }

    /// Deletes the bundles of flows that are no longer kept, and the files that are not in use.
    pub(super) fn tidy(&self, commands: &Commands) {
        let bundles = fs::read_dir(self.folder.join("bundles")).into_iter().flatten().flatten();
        let is_kept = |name: &str| self.ledger().good.iter().any(|good| good.bundle.as_deref() == Some(name));
        for bundle in bundles.filter(|entry| !is_kept(&entry.file_name().to_string_lossy())) {
            _ = fs::remove_file(bundle.path());
        }
        load::tidy_files(&self.folder, commands);
    }
}

/// Writes nothing if the file is as it should be.
pub fn put(path: &Path, content: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    let written = path.parent().map_or(Ok(()), create_private).and_then(|()| write_atomically(path, content));
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn abridged(text: &str) -> String {
    crate::logging::beginning(text, REASON_BYTES)
}
