//! One run of a workflow, as a state machine that does no I/O and reads no clock.
//!
//! A step is decided once all that it comes after have ended. It is blocked if one that it needs has failed, it runs
//! if any of its links is taken, and otherwise it is skipped.

#[cfg(test)]
#[path = "run_tests.rs"]
mod tests;

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::suggest;
use weirgate_core::{ByteSize, Map, Period, Record, RecordId, Text, Timestamp, Value};

use super::values::Data;

/// As a port, it is taken when its step fails. Alone, it is taken when the rest of the run has failed.
pub const FAILURE: &str = "failure";
/// The port that is taken however its step ends.
pub const DONE: &str = "done";
pub const SUCCESS: &str = "success";
/// The output of a decision.
pub const BRANCH: &str = "branch";
/// What expressions can read of every step, beside its outputs.
pub const STEP_FIELDS: [&str; 3] = ["state", "error", "attempts"];
pub const RUN_FIELDS: [&str; 5] = ["id", "workflow", "time", "error", "failed_step"];

const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);
/// For the outputs of all the steps of a run.
const MAX_OUTPUTS: ByteSize = ByteSize(1 << 20);
const INTERRUPTED: &str = "the agent stopped while it ran";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    /// It waits for `start`.
    Held,
    /// It waits for earlier runs of its workflow.
    #[default]
    Queued,
    Running,
    Suspended,
    Succeeded,
    Failed,
    Killed,
}

impl RunState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Killed)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    #[default]
    Pending,
    Running,
    /// It waits for its next attempt.
    Retrying,
    Succeeded,
    Failed,
    /// Its way was not taken, or its `when` was false.
    Skipped,
    /// A step that it needs has failed, or the run ended before it.
    Blocked,
    Killed,
}

impl StepState {
    fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Retrying)
    }
}

macro_rules! shown_as_serialized {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}
shown_as_serialized!(RunState, StepState);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub id: u64,
    pub workflow: Text,
    pub state: RunState,
    /// A token, a fleet's key or a local user; or `schedule` or `message` for a run that a trigger started.
    pub owner: String,
    #[schemars(with = "String")]
    pub created: Timestamp,
    #[schemars(with = "Option<String>")]
    pub started: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub ended: Option<Timestamp>,
    pub error: Option<String>,
    /// The step of another run that this one is.
    pub parent: Option<Parent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Parent {
    pub id: u64,
    pub step: Text,
    pub attempt: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    #[serde(flatten)]
    pub summary: Summary,
    /// The slot of its schedule, or else when it was asked for.
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub params: Data,
    pub outputs: Data,
    pub steps: Vec<StepRun>,
}

/// What a workflow's file says of a step's place in the graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub name: Text,
    #[serde(rename = "type")]
    pub kind: Text,
    /// Each is `STEP`, `STEP.PORT` or `failure`.
    pub after: Vec<Text>,
    pub retries: u32,
    pub retry_delay: Period,
    pub may_fail: bool,
    /// It goes on from where it was after a restart.
    pub resumes: bool,
    /// It comes, directly or not, after `failure`.
    pub follows_failure: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepRun {
    #[serde(flatten)]
    pub rules: Rules,
    pub state: StepState,
    /// How often it has been started, reruns included.
    pub attempts: u32,
    pub failures: u32,
    pub interruptions: u32,
    /// Its `when` was false, so what comes after it still runs.
    pub is_waived: bool,
    #[schemars(with = "Option<String>")]
    pub started: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub ended: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub retry_at: Option<Timestamp>,
    pub error: Option<String>,
    pub outputs: Data,
}

/// How an attempt ended. One that failed may have outputs too.
#[derive(Debug, Default)]
pub struct Ending {
    pub outputs: Data,
    pub error: Option<String>,
}

/// What becomes of a step whose turn has come.
pub enum Verdict {
    Waive,
    End(Ending),
    Start,
    /// Too many others are at work.
    Wait,
}

/// Works out what the file's expressions say.
pub trait Judge {
    fn verdict(&mut self, run: &Run, step: usize) -> Verdict;
    fn outputs(&self, run: &Run) -> Result<Data, String>;
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Open,
    Taken,
    Untaken,
    Broken,
}

/// The step and the port of `STEP` or `STEP.PORT`.
pub fn split_link(link: &str) -> (&str, &str) {
    link.split_once('.').unwrap_or((link, SUCCESS))
}

impl StepRun {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// A clock that was set back makes it no longer than it was meant to be.
    pub fn time_until_retry(&self, now: Timestamp) -> Duration {
        let left = self.retry_at.and_then(|at| Duration::try_from(at.duration_since(now)).ok());
        left.unwrap_or_default().min(self.backoff())
    }

    fn backoff(&self) -> Duration {
        let first = self.rules.retry_delay.0;
        first.saturating_mul(1 << self.failures.saturating_sub(1).min(30)).min(LONGEST_BACKOFF.max(first))
    }

    fn fails_its_run(&self) -> bool {
        self.state == StepState::Failed && !self.rules.may_fail
    }

    fn end(&mut self, state: StepState, now: Timestamp) {
        (self.state, self.retry_at) = (state, None);
        self.ended = self.started.map(|_| now);
    }

    fn fail_or_retry(&mut self, setbacks: u32, error: String, now: Timestamp) {
        self.error = Some(error);
        if setbacks > self.rules.retries {
            return self.end(StepState::Failed, now);
        }
        (self.state, self.retry_at) = (StepState::Retrying, now.checked_add(self.backoff()).ok());
    }

    fn link(&self, port: &str) -> Link {
        let is_broken = self.fails_its_run() || matches!(self.state, StepState::Blocked | StepState::Killed);
        let is_taken = match port {
            _ if !self.state.has_ended() => return Link::Open,
            DONE => true,
            FAILURE => self.state == StepState::Failed,
            _ if is_broken => return Link::Broken,
            SUCCESS => self.state != StepState::Skipped || self.is_waived,
            branch => self.outputs.0.get(BRANCH).and_then(Value::as_str) == Some(branch),
        };
        if is_taken { Link::Taken } else { Link::Untaken }
    }
}

impl Run {
    pub fn step(&self, name: &str) -> Option<&StepRun> {
        self.steps.iter().find(|step| step.rules.name == name)
    }

    pub fn require_step(&self, name: &str) -> Result<(), String> {
        let hint = || suggest(name, self.steps.iter().map(|step| step.rules.name.as_str()));
        self.step(name).map(drop).ok_or_else(|| format!("run {} has no step `{name}`; {}", self.summary.id, hint()))
    }

    /// What expressions read: `params`, `steps` and `run`.
    pub fn scope(&self) -> Record {
        let of_step = |step: &StepRun| {
            let mut fields = step.outputs.0.clone();
            let values =
                [step.state.to_string().into(), step.error.clone().unwrap_or_default().into(), step.attempts.into()];
            STEP_FIELDS.into_iter().zip::<[Value; 3]>(values).for_each(|(name, value)| fields.insert(name, value));
            (step.rules.name.clone(), fields)
        };
        let (error, step) = self.first_failure().unwrap_or_default();
        let Summary { id, workflow, .. } = &self.summary;
        let run: [Value; 5] = [(*id).into(), workflow.clone().into(), self.time.into(), error.into(), step.into()];
        let (steps, run) = (self.steps.iter().map(of_step).collect(), RUN_FIELDS.into_iter().zip(run).collect());
        let content = Value::from(Map::from_iter([("params", self.params.0.clone()), ("steps", steps), ("run", run)]));
        Record { id: RecordId::default(), time: self.time, attributes: Map::default(), content: content.into() }
    }

    /// The first in the file, and not in time, so that it is the same whichever branch was quicker.
    fn first_failure(&self) -> Option<(String, Text)> {
        let failed = self.steps.iter().filter(|step| step.fails_its_run());
        let StepRun { rules, error, .. } = failed.min_by_key(|step| step.rules.follows_failure)?;
        Some((format!("{}: {}", rules.name, error.as_deref().unwrap_or_default()), rules.name.clone()))
    }

    fn link(&self, link: &str) -> Link {
        let mut main_path = self.steps.iter().filter(|step| !step.rules.follows_failure);
        match split_link(link) {
            _ if link == FAILURE && main_path.clone().any(|step| !step.state.has_ended()) => Link::Open,
            _ if link == FAILURE && main_path.any(StepRun::fails_its_run) => Link::Taken,
            (name, port) => self.step(name).map_or(Link::Untaken, |step| step.link(port)),
        }
    }

    /// Leaves the queue.
    pub fn begin(&mut self, now: Timestamp) {
        self.summary.state = RunState::Running;
        self.summary.started.get_or_insert(now);
    }

    /// Decides and starts each step whose turn has come, and ends the run after the last.
    pub fn advance(&mut self, judge: &mut impl Judge, now: Timestamp) {
        if self.summary.state != RunState::Running {
            return;
        }
        while (0..self.steps.len()).any(|at| self.decide(at, judge, now)) {}
        if self.steps.iter().all(|step| step.state.has_ended()) {
            match self.first_failure().map_or_else(|| judge.outputs(self), |(error, _)| Err(error)) {
                Ok(outputs) => {
                    self.outputs = outputs;
                    self.end(RunState::Succeeded, None, now);
                }
                Err(error) => self.end(RunState::Failed, Some(error), now),
            }
        }
    }

    /// True if the step has changed.
    fn decide(&mut self, at: usize, judge: &mut impl Judge, now: Timestamp) -> bool {
        if self.steps[at].state != StepState::Pending {
            return false;
        }
        let links: Vec<_> = self.steps[at].rules.after.iter().map(|link| self.link(link)).collect();
        if links.contains(&Link::Open) {
            return false;
        }
        if links.contains(&Link::Broken) || !(links.is_empty() || links.contains(&Link::Taken)) {
            self.steps[at]
                .end(if links.contains(&Link::Broken) { StepState::Blocked } else { StepState::Skipped }, now);
            return true;
        }
        let (verdict, step) = (judge.verdict(self, at), &mut self.steps[at]);
        match verdict {
            Verdict::Wait => return false,
            Verdict::Waive => (step.state, step.is_waived) = (StepState::Skipped, true),
            Verdict::Start | Verdict::End(_) => {
                (step.state, step.attempts) = (StepState::Running, step.attempts + 1);
                step.started.get_or_insert(now);
            }
        }
        if let Verdict::End(ending) = verdict {
            self.finish(at, ending, now);
        }
        true
    }

    /// Ends the attempt that is running.
    pub fn finish(&mut self, at: usize, Ending { mut outputs, mut error }: Ending, now: Timestamp) {
        self.steps[at].outputs = Data::default();
        if self.steps.iter().map(|step| &step.outputs).chain([&outputs]).map(|it| it.0.size() as u64).sum::<u64>()
            > MAX_OUTPUTS.0
        {
            (outputs, error) =
                (Data::default(), Some(format!("the outputs of the run's steps are over {MAX_OUTPUTS}")));
        }
        let step = &mut self.steps[at];
        step.outputs = outputs;
        match error {
            Some(error) => {
                step.failures += 1;
                step.fail_or_retry(step.failures, error, now);
            }
            None => {
                step.error = None;
                step.end(StepState::Succeeded, now);
            }
        }
    }

    /// Ends the pause before a step's next attempt.
    pub fn retry(&mut self, at: usize) {
        (self.steps[at].state, self.steps[at].retry_at) = (StepState::Pending, None);
    }

    /// After a restart. Interruptions are counted apart from failures, so that a power cut costs no step an attempt.
    pub fn interrupt(&mut self, now: Timestamp) {
        for step in self.steps.iter_mut().filter(|step| step.state == StepState::Running && !step.rules.resumes) {
            step.interruptions += 1;
            step.fail_or_retry(step.interruptions, INTERRUPTED.into(), now);
        }
    }

    /// Ends it at once, with no error path.
    pub fn end(&mut self, state: RunState, error: Option<String>, now: Timestamp) {
        for step in self.steps.iter_mut().filter(|step| !step.state.has_ended()) {
            step.end(if step.started.is_some() { StepState::Killed } else { StepState::Blocked }, now);
        }
        (self.summary.state, self.summary.error, self.summary.ended) = (state, error, Some(now));
    }

    /// Each of these four leaves a run alone that is as it should be already.
    pub fn start(&mut self) -> Result<(), String> {
        self.refuse_if_ended()?;
        if self.summary.state == RunState::Held {
            self.summary.state = RunState::Queued;
        }
        Ok(())
    }

    pub fn suspend(&mut self) -> Result<(), String> {
        self.refuse_if_ended()?;
        self.summary.state = RunState::Suspended;
        Ok(())
    }

    pub fn resume(&mut self) -> Result<(), String> {
        self.start()?;
        if self.summary.state == RunState::Suspended {
            self.summary.state = if self.summary.started.is_some() { RunState::Running } else { RunState::Queued };
        }
        Ok(())
    }

    pub fn kill(&mut self, by: &str, now: Timestamp) -> Result<(), String> {
        if self.summary.state != RunState::Killed {
            self.refuse_if_ended()?;
            self.end(RunState::Killed, Some(format!("killed by {by}")), now);
        }
        Ok(())
    }

    fn refuse_if_ended(&self) -> Result<(), String> {
        match self.summary {
            Summary { id, state, .. } if state.has_ended() => {
                Err(format!("run {id} has ended: {state}; `rerun` runs it again"))
            }
            _ => Ok(()),
        }
    }

    /// Runs again what did not succeed, the steps named in `from`, and all that comes after those.
    /// If that is nothing, it runs everything again.
    pub fn rerun(&mut self, from: &[Text]) -> Result<(), String> {
        let Summary { id, state, .. } = self.summary;
        if !state.has_ended() {
            return Err(format!("run {id} is {state}; wait for its end, or kill it"));
        }
        from.iter().try_for_each(|name| self.require_step(name))?;
        let is_everything = state == RunState::Succeeded && from.is_empty();
        let is_chosen =
            |step: &StepRun| is_everything || step.link(SUCCESS) == Link::Broken || from.contains(&step.rules.name);
        let mut again: Vec<_> =
            self.steps.iter().filter(|step| is_chosen(step)).map(|step| step.rules.name.clone()).collect();
        let follows = |step: &&StepRun, again: &[Text]| {
            let is_again = |name: &str| again.iter().any(|it| it == name);
            let main_path_again = || self.steps.iter().any(|it| !it.rules.follows_failure && is_again(&it.rules.name));
            let leads_here =
                |link: &Text| if link == FAILURE { main_path_again() } else { is_again(split_link(link).0) };
            !is_again(&step.rules.name) && step.rules.after.iter().any(leads_here)
        };
        while let Some(next) = self.steps.iter().find(|step| follows(step, &again)) {
            again.push(next.rules.name.clone());
        }
        for step in self.steps.iter_mut().filter(|step| again.contains(&step.rules.name)) {
            *step = StepRun { attempts: step.attempts, ..StepRun::new(step.rules.clone()) };
        }
        self.outputs = Data::default();
        self.summary =
            Summary { state: RunState::Queued, started: None, ended: None, error: None, ..self.summary.clone() };
        Ok(())
    }
}
