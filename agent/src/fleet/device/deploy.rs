//! Carries out pushes, one at a time: fetch, check, run on trial, and then confirm or go back.
//!
//! The ledger's write is the one step that makes a flow the good one. A crash before it starts the old flow, and a
//! crash after it the new.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;
use weirgate_store::failpoint;

use super::Member;
use super::ledger::Good;
use super::load::{self, Candidate};
use super::trial::Judge;
use crate::fleet::Bundle;
use crate::fleet::protocol::{Action, Push, Run};
use crate::flows::Flow;
use crate::footprint;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

impl Member {
    pub(super) async fn deploy_pushes(self: Rc<Self>) {
        let mut pause = FIRST_RETRY;
        loop {
            let push = self.next_push(|_| true).await;
            let who = self.signer_of(&push);
            let done = match &push.action {
                Action::Run(run) => self.deploy(&push, run).await,
                Action::Undo(version) => self.undo(*version, push.version).await,
            };
            self.membership.tidy(&self.commands);
            self.membership.changed.notify_one();
            footprint::release_code();
            let Err(error) = done else {
                self.audit(&who, &push);
                pause = FIRST_RETRY;
                continue;
            };
            self.membership.set_stuck(Some((push.version, &self.flows.explain(&error))));
            match push.action {
                // It must not stand in the way of the push that mends the device.
                Action::Undo(_) => self.orders.set_aside(&push),
                Action::Run(_) => _ = self.unless_overtaken(&push, sleep(pause)).await,
            }
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    fn audit(&self, who: &str, push: &Push) {
        let standing = self.membership.standing(&self.flows.running());
        let rejection = standing.rejected.iter().find(|verdict| verdict.version == push.version);
        let (what, has_worked) = match push.action {
            Action::Run(_) => (format!("push of version {}", push.version), standing.pushed_as == push.version),
            Action::Undo(undone) => (format!("rollback of version {undone}"), true),
        };
        let running = format!("version {} runs", standing.version);
        let failure = rejection.map_or("a later push came first", |verdict| &verdict.reason);
        self.commands.audit.record(who, &what, if has_worked { Ok(&running) } else { Err(failure) });
    }

    async fn unless_overtaken<T>(&self, push: &Push, work: impl Future<Output = T>) -> Option<T> {
        let overtakes = |other: &Push| matches!(other.action, Action::Undo(_)) || other.version > push.version;
        tokio::select! {
            done = work => Some(done),
            _ = self.next_push(overtakes) => None,
        }
    }

    /// An error is no fault of the flow's, and so worth another try.
    async fn deploy(&self, push: &Push, run: &Run) -> Result<()> {
        let (membership, version) = (&self.membership, push.version);
        if let Err(error) = run.bundle.check() {
            membership.reject(version, &error.to_string());
            return Ok(());
        }
        let Some(bytes) = self.unless_overtaken(push, self.fetch(&run.bundle)).await.transpose()? else {
            return Ok(());
        };
        _ = failpoint::reach("fleet.fetched");
        Judge::let_flow_settle(&self.flows).await?;

        let turn = self.commands.turn().await;
        let before = self.flows.running();
        membership.record(|ledger| ledger.trial = Some(version))?;
        _ = failpoint::reach("fleet.marked");
        let (candidate, judge) = match self.examine(&bytes, version, run).await {
            Ok(both) => both,
            Err(error) => {
                membership.reject(version, &self.flows.explain(&error));
                return Ok(());
            }
        };
        let began = self.begin_trial(&candidate, &before).await;
        began.inspect_err(|_| membership.call_off_trial())?;
        drop(turn);

        let verdict = self.unless_overtaken(push, judge.watch(self)).await;
        let _turn = self.commands.turn().await;
        _ = failpoint::reach("fleet.judged");
        let Some(Ok(())) = verdict else { return self.go_back(&before, version, verdict.and_then(Result::err)).await };
        let good = Good { version, pushed_as: version, bundle: Some(run.bundle.sha256.clone()) };
        let kept = membership.keep_bundle(&run.bundle.sha256, &bytes);
        if let Err(error) = kept.and_then(|()| membership.record(|ledger| ledger.confirm(good))) {
            self.go_back(&before, version, None).await?;
            return Err(error);
        }
        _ = failpoint::reach("fleet.confirmed");
        self.last_judge.replace(Some(Rc::new(judge)));
        self.flows.switch_to(candidate.flow).await?;
        membership.set_stuck(None);
        tracing::info!("version {version} is confirmed");
        self.commands.warn_of_unread_queues().await.map(drop)
    }

    async fn examine(&self, bytes: &[u8], version: u64, run: &Run) -> Result<(Candidate, Judge)> {
        let checked = load::check(&Bundle::from_bytes(bytes)?, &self.flows, &self.membership.folder)?;
        let mut candidate = checked.with_files_tried(&self.flows)?;
        (candidate.flow.plan.version, candidate.flow.pushed_as) = (version, version);
        let judge = Judge::begin(self, &candidate.flow.plan, run).await?;
        Ok((candidate, judge))
    }

    async fn begin_trial(&self, candidate: &Candidate, before: &Flow) -> Result<()> {
        candidate.write_files()?;
        let difference = self.flows.switch_to(candidate.on_trial(&before.plan, &self.flows)?).await?;
        tracing::info!("version {} is on trial: {difference}", candidate.flow.plan.version);
        _ = failpoint::reach("fleet.on_trial");
        self.membership.set_refused(None);
        self.membership.get_unstuck(candidate.flow.plan.version);
        Ok(())
    }

    /// With no `fault`, the version may be tried again.
    async fn go_back(&self, before: &Flow, version: u64, fault: Option<anyhow::Error>) -> Result<()> {
        let switched = self.flows.switch_to(before.clone()).await;
        _ = failpoint::reach("fleet.gone_back");
        match fault {
            Some(fault) => self.membership.reject(version, &self.flows.explain(&fault)),
            None => self.membership.call_off_trial(),
        }
        switched.context("cannot go back to the last good flow")?;
        tracing::info!("the trial of version {version} is over, and the flow from before it runs again");
        self.commands.warn_of_unread_queues().await.map(drop)
    }

    /// The earlier flow has had its trial already.
    async fn undo(&self, version: u64, by: u64) -> Result<()> {
        let _turn = self.commands.turn().await;
        let mut undone = self.membership.ledger().clone();
        ensure!(by > version, "a rollback must be newer than the version that it undoes");
        undone.undo(version, by)?;
        let is_running = undone.current() != self.membership.ledger().current();
        let earlier = is_running.then(|| self.membership.load(undone.current(), &self.flows)).transpose()?;
        self.membership.record(|ledger| *ledger = undone)?;
        if let Some(earlier) = earlier {
            _ = failpoint::reach("fleet.undone");
            let difference = self.flows.switch_to(earlier).await?;
            tracing::info!("version {by} rolls back version {version}: {difference}");
            self.membership.set_stuck(None);
            self.commands.warn_of_unread_queues().await?;
        }
        self.membership.get_unstuck(version);
        Ok(())
    }
}
