//! What an operator has done to single processors: stopped them, or tapped them. It outlives changes of the flow.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use weirgate_core::registry::Role;
use weirgate_core::{Record, Text};

use crate::Plan;
use crate::plan::Step;
use crate::probe::{Probe, Tap};

#[derive(Default)]
pub struct Switches {
    pub stopped: HashSet<Text>,
    probes: HashMap<Text, Arc<Probe>>,
}

impl Switches {
    pub fn follow(&mut self, plan: &Plan, is_unchanged: impl Fn(&str) -> bool) {
        // A changed source may bring another kind of record.
        self.probes.iter().filter(|(name, _)| !is_unchanged(name)).for_each(|(_, probe)| probe.forget_recent());
        self.stopped.retain(|name| plan.step(name).is_some());
        let is_source = |name: &str| plan.step(name).map(|step| step.role == Role::Source);
        self.probes.retain(|name, probe| is_source(name) == Some(probe.keeps_recent()));
    }

    pub fn probe(&mut self, step: &Step) -> Arc<Probe> {
        self.probes.entry(step.name.clone()).or_insert_with(|| Arc::new(Probe::new(step.role == Role::Source))).clone()
    }

    /// A transform with no queue has nowhere to keep records, so stopping it holds back all that feeds it.
    pub fn holds(&self, plan: &Plan, name: &str) -> bool {
        let is_in_memory = |step: &Step| !step.role.has_queue();
        let is_blocked = || {
            let on_its_paths = plan.downstream(name, is_in_memory);
            on_its_paths.into_iter().any(|step| is_in_memory(step) && self.stopped.contains(&step.name))
        };
        !self.stopped.is_empty() && (self.stopped.contains(name) || is_blocked())
    }

    /// With no port, a sink shows what it is given, and any other processor all that it emits.
    pub fn tap(&mut self, plan: &Plan, step: &Step, port: Option<Text>) -> Arc<Tap> {
        let tap = Arc::default();
        if step.role != Role::Sink || port.is_some() {
            self.probe(step).attach(port, &tap);
            return tap;
        }
        for (input, from) in step.inputs.iter().filter_map(|input| Some((input, plan.step(&input.from)?))) {
            let port = input.port.0.checked_sub(1).map_or("failure".into(), |own| from.description.ports[own].clone());
            self.probe(from).attach(Some(port), &tap);
        }
        tap
    }

    pub fn recent_input(&self, plan: &Plan) -> Vec<(Text, Vec<Record>)> {
        let sources = plan.steps.iter().filter(|step| step.role == Role::Source);
        sources.filter_map(|step| Some((step.name.clone(), self.probes.get(&step.name)?.recent()))).collect()
    }
}
