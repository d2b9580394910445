//! What a device says of itself: a retained status when something changes, and heartbeats in between.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_core::clock::is_synced;

use super::Member;
use super::membership::abridged;
use crate::commands::{QueueStatus, Status, is_dead_letters};
use crate::fleet::post::RETAIN_PACE;
use crate::fleet::protocol::{Health, Heartbeat, Report};

const PROBLEMS_SHOWN: usize = 3;
/// However often it is called, a device reports no faster than this.
const REST: Duration = Duration::from_millis(100);

impl Member {
    pub(super) async fn keep_reporting(self: Rc<Self>, heartbeat: Duration, is_metered: bool) {
        let mut reporter = Reporter {
            member: &self,
            heartbeat,
            is_metered,
            last_beat: None,
            sent: None,
            retained: None,
            last_retain: None,
            next_beat: None,
        };
        loop {
            if let Err(error) = reporter.report_once().await {
                // A new connection makes up for it.
                if self.post.problem().is_none() {
                    self.membership.monitor.report(&error);
                }
                reporter.next_beat = Some(Instant::now() + heartbeat);
                sleep(RETAIN_PACE).await;
            }
            sleep(REST).await;
        }
    }

    pub(super) async fn tell(&self, leaf: &str, payload: &impl Serialize, retain: bool) -> Result<()> {
        self.post.publish(self.membership.topics.device(&self.id, leaf), serde_json::to_vec(payload)?, retain).await
    }

    async fn report(&self) -> Result<Report> {
        let (status, judge) = (self.commands.status().await?, self.last_judge.borrow().clone());
        let relapse = match &judge {
            Some(judge) => judge.relapse(self, &status.flow).await?,
            None => None,
        };
        let shown = |text: &String| abridged(&self.flows.config.redactor.apply(text));
        let mut health = health(&status);
        #[cfg(feature = "workflows")]
        for run in status.workflows.iter().filter_map(|workflow| workflow.failed.as_ref()) {
            // Nothing would clear the failure of a workflow that the flow no longer has.
            if crate::workflows::names_in(&self.flows.running().file).iter().any(|(name, _)| run.workflow == name) {
                let error = run.error.as_deref().unwrap_or_default();
                health.problems.push(format!("workflow {}: run {} failed: {error}", run.workflow, run.id));
                health.ok = false;
            }
        }
        health.problems = health.problems.iter().take(PROBLEMS_SHOWN).map(shown).collect();
        Ok(Report {
            agent: status.version,
            labels: self.labels.clone(),
            keys: self.membership.trusted_keys(),
            standing: self.membership.standing(&self.flows.running()),
            relapse: relapse.as_ref().map(shown),
            restarted: judge.is_none(),
            health,
        })
    }
}

struct Reporter<'a> {
    member: &'a Member,
    heartbeat: Duration,
    is_metered: bool,
    /// The [outline] of the last heartbeat.
    last_beat: Option<Health>,
    /// The gist of the last status, and of the last that was retained.
    sent: Option<Report>,
    retained: Option<Report>,
    last_retain: Option<Instant>,
    /// `None` until the first connection.
    next_beat: Option<Instant>,
}

impl Reporter<'_> {
    /// Waits for a reason to speak, and speaks.
    async fn report_once(&mut self) -> Result<()> {
        let member = self.member;
        let may_retain_at = self.last_retain.map_or_else(Instant::now, |last| last + RETAIN_PACE);
        tokio::select! {
            () = member.membership.changed.notified() => {}
            () = member.flows.switched.notified() => {}
            () = sleep_until(may_retain_at), if self.sent != self.retained => {}
            () = sleep_until(self.next_beat.unwrap_or(may_retain_at)), if self.next_beat.is_some() => {}
        }
        if member.has_joined.take() {
            member.tell("online", &true, true).await?;
            (self.sent, self.retained, self.last_beat, self.next_beat) = (None, None, None, Some(Instant::now()));
        }
        let Some(next_beat) = self.next_beat else { return Ok(()) };
        let report = member.report().await?;
        let gist = Some(Report { health: Health { ok: report.health.ok, ..Health::default() }, ..report.clone() });
        if gist != self.retained && Instant::now() >= may_retain_at {
            (self.sent, self.retained, self.last_retain) = (gist.clone(), gist.clone(), Some(Instant::now()));
            member.tell("status", &report, true).await.inspect_err(|_| (self.sent, self.retained) = (None, None))?;
        }
        // Only a status that is not retained proves to an operator that the device is there now.
        if member.is_called.take() || gist != self.sent {
            self.sent = gist;
            member.tell("status", &report, false).await?;
        }
        if Instant::now() >= next_beat {
            self.next_beat = Some(Instant::now() + self.heartbeat);
            let Report { standing, health, .. } = report;
            let outline = Some(outline(&health));
            if !self.is_metered || outline != self.last_beat {
                let heartbeat = Heartbeat { version: standing.version, on_trial: standing.on_trial, health };
                member.tell("heartbeat", &heartbeat, false).await?;
                self.last_beat = outline;
            }
        }
        Ok(())
    }
}

/// What counts as a change: another problem, or a figure that has doubled. A few records under way are no backlog.
fn outline(health: &Health) -> Health {
    let rough = |figure: u64| figure.checked_ilog2().map_or(0, |power| u64::from(power) + 1);
    let [queued, dead_letters, errors] = [health.queued / 128, health.dead_letters, health.errors].map(rough);
    Health { queued, dead_letters, errors, oldest_seconds: None, ..health.clone() }
}

fn health(status: &Status) -> Health {
    let mut problems: Vec<_> = status.storage.problem.iter().map(|problem| format!("storage: {problem}")).collect();
    problems
        .extend(status.flow.run.iter().filter_map(|run| Some(format!("the job failed: {}", run.failure.as_ref()?))));
    for processor in &status.flow.processors {
        let problem = processor.figures.problem.as_deref().or(processor.stopped.then_some("it is stopped"));
        problems.extend(problem.map(|problem| format!("{}: {problem}", processor.name)));
    }
    for QueueStatus { name, report, unread } in &status.queues {
        problems.extend(report.full.then(|| format!("{name}: its queue is full")));
        problems.extend(unread.then(|| format!("{name}: no processor reads this queue")));
    }
    let (dead, waiting): (Vec<_>, Vec<_>) = status.queues.iter().partition(|queue| is_dead_letters(&queue.name));
    // A record from before the clock was set is of unknown age.
    let times = waiting.iter().filter_map(|it| it.report.oldest).filter(|it| is_synced(*it) == is_synced(status.time));
    Health {
        ok: problems.is_empty(),
        queued: waiting.iter().map(|queue| queue.report.records).sum(),
        oldest_seconds: times.min().map(|oldest| status.time.duration_since(oldest).as_secs().max(0) as u64),
        dead_letters: dead.iter().map(|queue| queue.report.records).sum(),
        errors: status.flow.processors.iter().flat_map(|it| &it.figures.errors).map(|error| error.count).sum(),
        problems,
    }
}
