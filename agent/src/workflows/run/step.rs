//! One step of a run: its rules, its state, and which of its ways out are taken.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Period, Text, Timestamp, Value};

use super::{BRANCH, DONE, FAILURE, SUCCESS};
use crate::workflows::values::Data;

const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);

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
    pub(super) fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Retrying)
    }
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

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    Open,
    Taken,
    Untaken,
    Broken,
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

    pub(super) fn fails_its_run(&self) -> bool {
        self.state == StepState::Failed && !self.rules.may_fail
    }

    pub(super) fn end(&mut self, state: StepState, now: Timestamp) {
        (self.state, self.retry_at) = (state, None);
        self.ended = self.started.map(|_| now);
    }

    pub(super) fn fail_or_retry(&mut self, setbacks: u32, error: String, now: Timestamp) {
        self.error = Some(error);
        if setbacks > self.rules.retries {
            return self.end(StepState::Failed, now);
        }
        (self.state, self.retry_at) = (StepState::Retrying, now.checked_add(self.backoff()).ok());
    }

    pub(super) fn link(&self, port: &str) -> Link {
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
