//! A run's log: the last lines of each step, so that a talkative one pushes out no other's.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Text, Timestamp};

const BYTES_A_STEP: usize = 16 << 10;
/// What a stored line takes beside its text.
const LINE_OVERHEAD: usize = 80;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    /// It rises through the run. A gap stands for lines that were given up.
    pub number: u64,
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub step: Text,
    pub text: String,
}

impl Line {
    fn size(&self) -> usize {
        self.text.len() + LINE_OVERHEAD
    }
}

#[derive(Default)]
struct StepLog {
    lines: VecDeque<Line>,
    bytes: usize,
    is_unsaved: bool,
}

pub struct Log {
    steps: Vec<StepLog>,
    last_number: u64,
}

impl Log {
    pub fn of(steps: impl Iterator<Item = VecDeque<Line>>) -> Self {
        let of_step =
            |lines: VecDeque<Line>| StepLog { bytes: lines.iter().map(Line::size).sum(), lines, is_unsaved: false };
        let steps: Vec<_> = steps.map(of_step).collect();
        Self { last_number: steps.iter().filter_map(|step| Some(step.lines.back()?.number)).max().unwrap_or(0), steps }
    }

    pub fn add(&mut self, at: usize, step: Text, text: String) {
        self.last_number += 1;
        let (log, line) = (&mut self.steps[at], Line { number: self.last_number, time: Timestamp::now(), step, text });
        (log.bytes, log.is_unsaved) = (log.bytes + line.size(), true);
        log.lines.push_back(line);
        while log.bytes > BYTES_A_STEP
            && let Some(oldest) = log.lines.pop_front()
        {
            log.bytes -= oldest.size();
        }
    }

    pub fn after(&self, number: u64) -> Vec<Line> {
        let mut lines: Vec<_> =
            self.steps.iter().flat_map(|step| &step.lines).filter(|it| it.number > number).cloned().collect();
        lines.sort_by_key(|line| line.number);
        lines
    }

    pub fn bytes(&self) -> usize {
        self.steps.iter().map(|step| step.bytes).sum()
    }

    pub fn take_unsaved(&mut self, mut save: impl FnMut(usize, &VecDeque<Line>)) {
        for (at, step) in self.steps.iter_mut().enumerate().filter(|(_, step)| step.is_unsaved) {
            save(at, &step.lines);
            step.is_unsaved = false;
        }
    }
}
