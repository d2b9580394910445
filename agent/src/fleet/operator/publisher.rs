//! Puts signed pushes and key changes where devices look for them, now or when they come back.

use anyhow::Result;

use super::{Entry, Operator};
use crate::fleet::protocol::{Action, KeyChange, Push};
use crate::fleet::signed::{Signable, Signed};
use crate::fleet::{Selector, SigningKey};

/// A push stays until this many later ones cover it, so a device that was off has a flow to fall back on.
const DEPTH: usize = 3;

pub struct Publisher {
    pub operator: Operator,
    pub key: SigningKey,
}

impl Publisher {
    pub(super) fn sign<T: Signable>(&self, body: T) -> Result<Signed<T>> {
        Signed::new(body, &self.key, &self.operator.topics)
    }

    pub(super) async fn note(&self, entry: &Entry) -> Result<()> {
        self.operator.note(self.sign(entry.clone())?).await
    }

    /// For devices that are online, and so have dealt with whatever their topic held.
    pub(super) async fn send(&self, version: u64, action: &Action, ids: &[String]) -> Result<()> {
        let message = |id: &String| {
            let push = self.sign(Push { version, to: Selector::one(id), action: action.clone() })?;
            Ok((self.operator.topics.device(id, "pushes"), push.line().into()))
        };
        self.operator.retain(ids.iter().map(message).collect::<Result<Vec<_>>>()?).await
    }

    /// Adds a push to the earlier ones. One for ids goes to each device's own topic, and names only that device.
    pub(super) async fn announce(&self, push: &Push) -> Result<()> {
        let topics = &self.operator.topics;
        let addressed: Vec<_> = match &push.to {
            Selector::Ids(ids) => ids.iter().map(|id| (topics.device(id, "pushes"), Selector::one(id))).collect(),
            to => vec![(topics.all("pushes"), to.clone())],
        };
        let names: Vec<_> = addressed.iter().map(|(topic, _)| topic.clone()).collect();
        let add = |at: usize, lines: &mut Vec<Signed<Push>>| {
            lines.push(self.sign(Push { to: addressed[at].1.clone(), ..push.clone() })?);
            *lines = (0..lines.len())
                .filter(|at| is_needed(&lines[*at], &lines[at + 1..]))
                .map(|at| lines[at].clone())
                .collect();
            Ok(())
        };
        self.amend(&names, add).await
    }

    pub(super) async fn announce_keys(&self, change: KeyChange) -> Result<()> {
        let line = self.sign(change)?;
        let add = |_, lines: &mut Vec<_>| {
            lines.push(line.clone());
            Ok(())
        };
        self.amend(&[self.operator.topics.all("keys")], add).await
    }

    /// Signs what this key has signed with another, for the history and for `offline` devices, which will not accept
    /// this key by the time they read it.
    pub async fn hand_over_to(&self, successor: &SigningKey, offline: &[String]) -> Result<()> {
        let topics = &self.operator.topics;
        let pushes: Vec<_> =
            offline.iter().map(|id| topics.device(id, "pushes")).chain([topics.all("pushes")]).collect();
        self.amend::<Push>(&pushes, |_, lines| self.sign_again(lines, successor)).await?;
        self.amend::<Entry>(&[topics.operators("history")], |_, lines| self.sign_again(lines, successor)).await
    }

    fn sign_again<T: Signable + Clone>(&self, lines: &mut [Signed<T>], successor: &SigningKey) -> Result<()> {
        for line in lines.iter_mut().filter(|line| *line.signer() == self.key.public()) {
            *line = Signed::new(line.body.clone(), successor, &self.operator.topics)?;
        }
        Ok(())
    }

    /// Changes the lines on each topic. Those of other keys stay as they are, and those with no valid signature go.
    async fn amend<T: Signable>(
        &self,
        topics: &[String],
        change: impl Fn(usize, &mut Vec<Signed<T>>) -> Result<()>,
    ) -> Result<()> {
        let (mut retained, mut changed) = (self.operator.read(topics).await?, Vec::new());
        for (at, topic) in topics.iter().enumerate() {
            let before = retained.remove(topic).unwrap_or_default();
            let mut lines = Signed::read_lines(&before, &self.operator.topics).flatten().collect();
            change(at, &mut lines)?;
            let after = lines.iter().map(Signed::line).collect::<String>().into_bytes();
            changed.extend((after != before).then(|| (topic.clone(), after)));
        }
        self.operator.retain(changed).await
    }
}

/// Only a line's own signer can make it needless, as nobody here knows which other keys the devices trust.
fn is_needed(line: &Signed<Push>, later: &[Signed<Push>]) -> bool {
    let later = later.iter().filter(|it| it.signer() == line.signer()).map(|it| &it.body);
    let (flows, undos): (Vec<_>, Vec<_>) =
        later.filter(|it| it.to.covers(&line.body.to)).partition(|it| matches!(it.action, Action::Run(_)));
    let is_undone = undos.iter().any(|it| it.action == Action::Undo(line.body.version));
    let is_old_undo = matches!(line.body.action, Action::Undo(_)) && undos.len() >= 2 * DEPTH;
    flows.len() < DEPTH && !is_undone && !is_old_undo
}
