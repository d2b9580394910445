//! Judges a pushed flow by comparing it with the one before. It fails if it makes more dead letters, or if a
//! processor cannot work for a reason that was not there already.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::time::sleep;
use weirgate_core::record::{ERROR, FAILED_IN};
use weirgate_core::registry::Role;
use weirgate_core::{Port, Timestamp};
use weirgate_engine::plan::Step;
use weirgate_engine::{FlowStatus, Plan, ProcessorStatus};
use weirgate_store::{DEAD_LETTERS, Key, MAIN_FLOW, Wait};

use super::Member;
use crate::fleet::protocol::{PROLONGED, Run};
use crate::flows::{DryRun, Flows};

/// A flow that has just started is still connecting, which must not pass for an outage.
const SETTLING: Duration = Duration::from_secs(3);
/// With this many dead letters, a trial does not wait for its end.
const CONCLUSIVE: u64 = 10;
const LOOKS: u32 = 20;

pub struct Judge {
    length: Duration,
    margin: f64,
    began: Timestamp,
    candidate: Plan,
    before: Plan,
    status_before: FlowStatus,
    dead_letters_before: u64,
    /// The share of its input that the flow before was failing.
    usual_share: f64,
}

struct Trouble {
    text: String,
    /// It is in something that the push did not change.
    may_be_chance: bool,
}

impl Judge {
    pub async fn let_flow_settle(flows: &Flows) -> Result<()> {
        let has_problem = |status: FlowStatus| status.processors.iter().any(|it| it.figures.problem.is_some());
        while flows.changed_at.get().elapsed() < SETTLING && has_problem(flows.engine.status().await?) {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Call it while the old flow still runs. Fails if the candidate does not even pass on recent input.
    pub async fn begin(member: &Member, candidate: &Plan, run: &Run) -> Result<Self> {
        let (flows, before) = (&member.flows, member.flows.running().plan.clone());
        let input = flows.engine.recent_input().await?;
        let old = DryRun::compare(&before, &before, &input, &flows.config);
        let judge = Self {
            length: Duration::from_millis(run.trial_ms.min(u32::MAX.into())),
            margin: run.max_failure_percent / 100.0,
            began: Timestamp::now(),
            candidate: candidate.clone(),
            before,
            status_before: flows.engine.status().await?,
            dead_letters_before: dead_letters_so_far(member).await?,
            usual_share: share(old.failing.running, old.inputs),
        };
        let DryRun { inputs, failing, first_failure, .. } = judge.rehearse(flows, Timestamp::MIN).await?;
        if run.trial_ms > 0 && share(failing.candidate.saturating_sub(failing.running), inputs) > judge.margin {
            let (failed, why) = (failing.candidate, first_failure.unwrap_or_default());
            bail!("it fails on {failed} of {inputs} recent records, such as in {why}");
        }
        Ok(judge)
    }

    /// The error is the reason to go back.
    pub async fn watch(&self, member: &Member) -> Result<()> {
        if self.length.is_zero() {
            return Ok(());
        }
        let (began, mut troubled) = (Instant::now(), heapless::HistoryBuf::<bool, { LOOKS as usize / 4 }>::new());
        loop {
            sleep((self.length / LOOKS).min(Duration::from_secs(1))).await;
            let (status, is_over) = (member.flows.engine.status().await?, began.elapsed() >= self.length);
            if let Some(failures) = self.failures(member, &status, if is_over { 1 } else { CONCLUSIVE }).await? {
                bail!(failures);
            }
            let link =
                member.post.problem().map(|text| Trouble { text: format!("fleet: {text}"), may_be_chance: true });
            let trouble = self.new_trouble(&status).or(link);
            troubled.write(trouble.is_some());
            // Several looks, since a connection that keeps breaking is sound at some of them.
            let is_lasting = troubled.iter().filter(|it| **it).count() * 2 > troubled.len();
            match trouble {
                None if is_over && !is_lasting => return Ok(()),
                Some(Trouble { text, may_be_chance: false }) if is_over && is_lasting => bail!(text),
                Some(Trouble { text, .. }) if began.elapsed() >= self.length * PROLONGED => bail!(text),
                _ => {}
            }
        }
    }

    /// What has gone wrong with a confirmed flow since, for a rollout that is still under way.
    pub async fn relapse(&self, member: &Member, status: &FlowStatus) -> Result<Option<String>> {
        if status.flow_version != self.candidate.version || self.length.is_zero() {
            return Ok(None);
        }
        let trouble = self.new_trouble(status).filter(|trouble| !trouble.may_be_chance).map(|trouble| trouble.text);
        Ok(self.failures(member, status, 1).await?.or(trouble))
    }

    fn is_unchanged(&self, name: &str) -> bool {
        self.before.step(name).zip(self.candidate.step(name)).is_some_and(|(old, new)| old.same_as(new))
    }

    /// Runs both flows on the input since then, of the sources that mean the same in both.
    async fn rehearse(&self, flows: &Flows, since: Timestamp) -> Result<DryRun> {
        let mut input = flows.engine.recent_input().await?;
        input.retain(|(source, _)| self.is_unchanged(source));
        input.iter_mut().for_each(|(_, records)| records.retain(|record| record.time >= since));
        Ok(DryRun::compare(&self.before, &self.candidate, &input, &flows.config))
    }

    async fn failures(&self, member: &Member, status: &FlowStatus, at_least: u64) -> Result<Option<String>> {
        let end = dead_letters_so_far(member).await?;
        let dead = end.saturating_sub(self.dead_letters_before);
        let (handled, allowed) = (self.handled(status).max(dead), self.margin + self.usual_share_of_ends());
        if dead < at_least || share(dead, handled) <= allowed + self.usual_share {
            return Ok(None);
        }
        // Bad input that happens to come during the trial would have failed before too.
        let run = self.rehearse(&member.flows, self.began).await?;
        if share(dead, handled) <= allowed + share(run.failing.running, run.inputs) {
            return Ok(None);
        }
        let newest = member.store.read(&Key::new(MAIN_FLOW, DEAD_LETTERS), end - 1, Wait::No).await?.records;
        let attribute = |name| newest.first().and_then(|it| it.attributes.get(name)).map(ToString::to_string);
        let [place, why] = [FAILED_IN, ERROR].map(|name| attribute(name).unwrap_or_default());
        Ok(Some(format!("{dead} of {handled} records became dead letters, such as in {place}: {why}")))
    }

    /// The new input, or the backlog that a sink has worked through if that is more.
    fn handled(&self, status: &FlowStatus) -> u64 {
        let since_push = |now: &ProcessorStatus| {
            // A changed processor counts from zero.
            let old =
                self.status_before.processors.iter().find(|it| it.name == now.name && self.is_unchanged(&it.name));
            now.figures.totals.records_in.saturating_sub(old.map_or(0, |it| it.figures.totals.records_in))
        };
        let is_source = |it: &&ProcessorStatus| self.candidate.step(&it.name).is_some_and(|it| it.role == Role::Source);
        let input = status.processors.iter().filter(is_source).map(since_push).sum();
        status.processors.iter().map(since_push).fold(input, u64::max)
    }

    /// What the old sources and sinks were failing, which no rehearsal shows.
    fn usual_share_of_ends(&self) -> f64 {
        let makes_dead_letters = |it: &&ProcessorStatus| {
            let is_end = self.before.step(&it.name).is_some_and(|step| matches!(step.role, Role::Source | Role::Sink));
            is_end && self.before.readers(&it.name, Port::FAILURE).next().is_none()
        };
        let ends = self.status_before.processors.iter().filter(makes_dead_letters);
        ends.map(|it| share(it.figures.totals.failed, it.figures.totals.records_in)).sum()
    }

    fn new_trouble(&self, status: &FlowStatus) -> Option<Trouble> {
        let troubled = self.status_before.processors.iter().filter(|it| it.figures.problem.is_some());
        let troubled_before: Vec<_> = troubled.filter_map(|it| self.before.step(&it.name)).collect();
        let trouble = |processor: &ProcessorStatus| {
            let (problem, step) = (processor.figures.problem.as_ref()?, self.candidate.step(&processor.name)?);
            let is_new = !troubled_before.iter().any(|old| has_same_peer(old, step));
            is_new.then(|| Trouble {
                text: format!("{}: {problem}", step.name),
                may_be_chance: self.is_unchanged(&step.name),
            })
        };
        status.processors.iter().filter_map(trouble).min_by_key(|trouble| trouble.may_be_chance)
    }
}

/// Whether one outage would stop both, whatever they are called.
fn has_same_peer(one: &Step, other: &Step) -> bool {
    let [ours, theirs] = [one, other].map(|step| {
        let url = step.settings.get("connection").and_then(|connection| connection.get("url"));
        let places = step.reach.files.iter().map(|(path, _)| path.to_string_lossy());
        match url {
            Some(url) => url.items().iter().filter_map(|it| Some(it.as_str()?.into())).collect(),
            None => places.collect::<Vec<_>>(),
        }
    });
    ours == theirs && (!ours.is_empty() || one.name == other.name)
}

/// How many there have ever been, whatever was purged since.
async fn dead_letters_so_far(member: &Member) -> Result<u64> {
    let queues = member.store.report().await?.queues;
    Ok(queues.iter().filter(|(key, _)| *key == Key::new(MAIN_FLOW, DEAD_LETTERS)).map(|(_, queue)| queue.end).sum())
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}
