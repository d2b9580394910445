//! The pushes and key changes that the broker retains for this device, and which of them is to be done next.

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};
use tokio::sync::Notify;

use super::Member;
use super::ledger::Ledger;
use crate::fleet::protocol::{Action, KeyChange, Push};
use crate::fleet::signed::Signed;

#[derive(Clone, Copy)]
pub enum Address {
    All,
    ThisDevice,
    /// Passed on by another node of its cluster, whichever of them it was meant for.
    Cluster,
}

#[derive(Default)]
pub struct Orders {
    /// By address: the payload, to be read again when the keys change, and the pushes in it that count.
    pub(super) held: RefCell<[(Vec<u8>, Vec<Push>); 3]>,
    changed: Notify,
}

impl Orders {
    /// Rollbacks come first, the newest flow next. If that is rejected, the one before it gets its turn.
    fn first(&self, ledger: &Ledger) -> Option<Push> {
        let held = self.held.borrow();
        let rank = |push: &&Push| match push.action {
            Action::Undo(version) => ledger.can_undo(version).then_some((true, version)),
            Action::Run(_) => ledger.is_new(push.version).then_some((false, push.version)),
        };
        held.iter().flat_map(|(_, pushes)| pushes).filter(|push| rank(push).is_some()).max_by_key(rank).cloned()
    }

    pub fn set_aside(&self, push: &Push) {
        self.held.borrow_mut().iter_mut().for_each(|(_, pushes)| pushes.retain(|it| it != push));
    }
}

impl Member {
    /// Waits for the push that is to be done next to be one that `wanted` accepts.
    pub(super) async fn next_push(&self, wanted: impl Fn(&Push) -> bool) -> Push {
        loop {
            let first = self.orders.first(&self.membership.ledger());
            match first.filter(&wanted) {
                Some(push) => return push,
                None => self.orders.changed.notified().await,
            }
        }
    }

    /// Earlier lines stay in a payload for devices that were off, so only the last can be news, or be refused.
    pub(super) fn take_pushes(&self, address: Address, payload: &[u8], is_replay: bool) {
        let (keys, mut pushes, mut refusal) = (self.membership.trusted_keys(), Vec::new(), None);
        let mut admit = |push: Push| {
            if !matches!(address, Address::Cluster) && !push.to.matches(&self.id, &self.labels) {
                ensure!(matches!(address, Address::All), "version {} is meant for {}", push.version, push.to);
                return Ok(());
            }
            let (version, current) = (push.version, self.membership.ledger().current().pushed_as);
            let is_old = matches!(push.action, Action::Run(_)) && version < current;
            pushes.push(push);
            ensure!(!is_old || is_replay, "version {version} is not newer than version {current}");
            Ok(())
        };
        for line in Signed::<Push>::read_lines(payload, &self.membership.topics) {
            refusal = line.and_then(|signed| signed.trusted_by(&keys)).and_then(&mut admit).err();
        }
        if refusal.is_some() || !is_replay {
            self.membership.set_refused(refusal.map(|error| format!("{error:#}")));
        }
        self.orders.held.borrow_mut()[address as usize] = (payload.into(), pushes);
        self.orders.changed.notify_one();
    }

    /// For the audit log.
    pub(super) fn signer_of(&self, push: &Push) -> String {
        let (held, keys) = (self.orders.held.borrow(), self.membership.trusted_keys());
        let mut lines =
            held.iter().flat_map(|(payload, _)| Signed::<Push>::read_lines(payload, &self.membership.topics));
        let signer = |line: Result<Signed<Push>>| {
            let signed = line.ok().filter(|signed| signed.body == *push)?;
            let name = format!("fleet key {}", signed.signer());
            signed.trusted_by(&keys).is_ok().then_some(name)
        };
        lines.find_map(signer).unwrap_or_else(|| "fleet".into())
    }

    /// Each change may be signed by a key that the one before it brought.
    pub(super) fn take_key_changes(&self, payload: &[u8]) {
        let before = self.membership.ledger().keys.version;
        for line in Signed::<KeyChange>::read_lines(payload, &self.membership.topics) {
            if let Err(error) = line.and_then(|signed| self.change_keys(signed)) {
                tracing::warn!("refused a change of keys: {error:#}");
            }
        }
        if self.membership.ledger().keys.version > before {
            self.membership.set_refused(None);
            for address in [Address::All, Address::ThisDevice, Address::Cluster] {
                let (payload, _) = self.orders.held.borrow()[address as usize].clone();
                self.take_pushes(address, &payload, true);
            }
        }
    }

    fn change_keys(&self, signed: Signed<KeyChange>) -> Result<()> {
        let mut keys = self.membership.ledger().keys.clone();
        if signed.body.version <= keys.version {
            return Ok(());
        }
        let who = format!("fleet key {}", signed.signer());
        let KeyChange { version, trust, revoke } = signed.trusted_by(&self.membership.trusted_keys())?;
        keys.version = version;
        keys.revoked.retain(|key| !trust.contains(key));
        keys.trusted.extend(trust);
        keys.revoked.extend(revoke);
        let names: Vec<_> = self.membership.keys_after(&keys).iter().map(ToString::to_string).collect();
        if names.is_empty() {
            bail!("it would leave no key");
        }
        self.membership.record(|ledger| ledger.keys = keys)?;
        let outcome = format!("the trusted keys are now {}", names.join(", "));
        self.commands.audit.record(&who, &format!("change of keys {version}"), Ok(&outcome));
        tracing::info!("{outcome}");
        Ok(())
    }
}
