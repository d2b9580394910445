//! One run of a workflow, as a state machine that does no I/O and reads no clock.
//!
//! A step is decided once all that it comes after have ended. It is blocked if one that it needs has failed, it runs
//! if any of its links is taken, and otherwise it is skipped.

mod orders;
mod step;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::suggest;
use weirgate_core::{ByteSize, Map, Record, RecordId, Text, Timestamp, Value};

use self::step::Link;
pub use self::step::{Rules, StepRun, StepState};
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

/// The step and the port of `STEP` or `STEP.PORT`.
pub fn split_link(link: &str) -> (&str, &str) {
    link.split_once('.').unwrap_or((link, SUCCESS))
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
}
