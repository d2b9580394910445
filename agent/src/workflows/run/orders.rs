//! What a user can do to a run. But for a rerun, each leaves a run alone that is as it should be already.

use weirgate_core::{Text, Timestamp};

use super::step::Link;
use super::{FAILURE, Run, RunState, SUCCESS, StepRun, Summary, split_link};
use crate::workflows::values::Data;

impl Run {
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
