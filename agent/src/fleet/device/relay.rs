//! A device's pushes on their way to and from the other nodes of its cluster.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::orders::Address;
use super::{Attendance, Member};
use crate::fleet::protocol::{Action, Push};
use crate::fleet::signed::Signed;

pub struct Relay(Rc<Member>);

impl Attendance {
    pub fn relay(&self) -> Relay {
        Relay(self.member.clone())
    }
}

impl Relay {
    /// Takes the signed lines that the cluster has, by version.
    pub fn take(&self, lines: &BTreeMap<u64, String>) {
        self.0.take_pushes(Address::Cluster, lines.values().cloned().collect::<String>().as_bytes(), true);
    }

    fn pushes_to(&self, address: Address) -> Vec<Push> {
        self.0.orders.held.borrow()[address as usize].1.clone()
    }

    /// Rollbacks, and the flows that have passed their trial here.
    fn proven(&self) -> Vec<Push> {
        let ledger = self.0.membership.ledger();
        let is_proven = |push: &Push| {
            matches!(push.action, Action::Undo(_)) || ledger.good.iter().any(|it| it.is_push(push.version))
        };
        [Address::All, Address::ThisDevice].into_iter().flat_map(|it| self.pushes_to(it)).filter(is_proven).collect()
    }

    /// Whether the cluster, which keeps the newest `kept`, lacks one.
    pub fn has_pushes_to_pass_on(&self, kept: usize) -> bool {
        let known = self.pushes_to(Address::Cluster);
        let is_late = |push: &Push| known.iter().filter(|it| it.version > push.version).count() >= kept;
        self.proven().iter().any(|push| !known.contains(push) && !is_late(push))
    }

    pub fn pushes_to_pass_on(&self) -> BTreeMap<u64, String> {
        let (member, proven, keys) = (&self.0, self.proven(), self.0.membership.trusted_keys());
        let held = member.orders.held.borrow();
        let lines = held.iter().flat_map(|(payload, _)| Signed::<Push>::read_lines(payload, &member.membership.topics));
        let lines = lines.flatten().filter(|line| proven.contains(&line.body) && keys.contains(line.signer()));
        lines.map(|line| (line.body.version, line.line())).collect()
    }

    /// Why this device does not run the newest flow of its cluster.
    pub fn refusal(&self) -> Option<String> {
        let (pushes, standing) =
            (self.pushes_to(Address::Cluster), self.0.membership.standing(&self.0.flows.running()));
        let lines = self.0.orders.held.borrow()[Address::Cluster as usize].0.split(|byte| *byte == b'\n').count() - 1;
        let is_in_force = |push: &&Push| !pushes.iter().any(|it| it.action == Action::Undo(push.version));
        let newest = pushes.iter().filter(|push| matches!(push.action, Action::Run(_))).rfind(is_in_force);
        let rejection = standing.rejected.iter().find(|it| Some(it.version) == newest.map(|push| push.version));
        let rejection =
            rejection.map(|it| format!("rejected version {} of the cluster's flow: {}", it.version, it.reason));
        rejection.or(standing
            .refused
            .filter(|_| lines > pushes.len())
            .map(|why| format!("refused the cluster's flow: {why}")))
    }
}
