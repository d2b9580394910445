//! How a job ends. The end of the stream passes through every queue, the error limits are judged, every sink is told
//! to finish, and only then is the run closed. Past an error limit all stops where it is, and the run stays open.

use weirgate_core::registry::Role;
use weirgate_store::Key;

use super::Running;
use crate::{Plan, RunStatus};

impl Running {
    pub async fn ended(&mut self, serial: u64) {
        self.shells.iter_mut().filter(|shell| shell.serial == serial).for_each(|shell| shell.has_ended = true);
        self.pass_on_the_end().await;
    }

    pub async fn sink_finished(&mut self, serial: u64) {
        self.shells.iter_mut().filter(|shell| shell.serial == serial).for_each(|shell| shell.must_finish = false);
        self.pass_on_the_end().await;
    }

    /// Sends the end of the stream into each queue that nothing can append to any more.
    pub(super) async fn pass_on_the_end(&mut self) {
        let Some(plan) = self.plan.clone().filter(|_| self.shells.iter().any(|shell| shell.has_ended)) else { return };
        if !self.switches.stopped.is_empty() {
            return;
        }
        self.unanchored.all_committed().await;
        let mut still_fed = Vec::new();
        for shell in self.shells.iter().filter(|shell| !shell.has_ended) {
            still_fed.extend(plan.queues_fed_by(&shell.processor).map(|step| &step.name));
            still_fed.extend(shell.feeds_retries.then_some(&shell.processor));
        }
        for step in plan.steps.iter().filter(|step| step.role.has_queue() && !still_fed.contains(&&step.name)) {
            self.store.end_stream(&Key::new(&plan.flow, &step.name));
        }
        if self.shells.iter().all(|shell| shell.has_ended) && !*self.finished.borrow() {
            self.conclude(&plan).await;
        }
    }

    async fn conclude(&mut self, plan: &Plan) {
        if !self.is_closed && self.stop_if_failed(true).await {
            return;
        }
        if self.shells.iter().any(|shell| shell.must_finish) {
            return self.shells.iter().for_each(|shell| shell.place.send_modify(|place| place.is_finishing = true));
        }
        if let Some(run) = self.run.filter(|_| !std::mem::replace(&mut self.is_closed, true))
            && let Err(error) = run.close(&self.store, plan).await
        {
            tracing::warn!("cannot mark the job as finished: {error:#}");
        }
        self.announce_the_end();
    }

    /// True if the job is past an error limit.
    pub async fn stop_if_failed(&mut self, has_ended: bool) -> bool {
        let Some(ledger) = self.ledger.clone().filter(|ledger| ledger.failure(has_ended).is_some()) else {
            return false;
        };
        self.stop_in_order().await;
        self.failure = ledger.failure(has_ended);
        tracing::warn!("the job is past its error limit, and has stopped");
        self.announce_the_end();
        true
    }

    fn announce_the_end(&self) {
        self.ledger.iter().for_each(|ledger| ledger.stop_the_clock());
        self.finished.send_replace(true);
    }

    pub(super) fn run_status(&self, plan: &Plan) -> Option<RunStatus> {
        let mut unread = Some(0);
        for step in plan.steps.iter().filter(|step| step.role == Role::Source && !self.is_closed) {
            let left = self.monitors.get(&step.name).and_then(|monitor| monitor.records_to_come());
            let left = if self.has_ended(&step.name) { Some(0) } else { left };
            unread = unread.zip(left).map(|(sum, left)| left.saturating_add(sum));
        }
        Some(RunStatus { unread, failure: self.failure.clone(), ..self.ledger.as_ref()?.status() })
    }
}
