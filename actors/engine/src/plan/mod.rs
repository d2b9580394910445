//! From a flow file to a checked graph.

mod graph;
mod limits;
mod load;
mod options;

use std::sync::Arc;

use weirgate_core::monitor::printable;
use weirgate_core::registry::{Opener, Role};
use weirgate_core::session::State;
use weirgate_core::settings::{Description, Finding, Findings, Node, Reach, Span};
use weirgate_core::{Clock, Context, Device, Holding, Monitor, Port, Session, Text, testing};
use weirgate_store::{MAIN_FLOW, Share};

pub use self::limits::Limits;
pub use self::load::{Surroundings, connect, keys_of, load, load_parsed};
pub use self::options::{SinkOptions, SourceOptions, TransformOptions, schema_of};
use crate::shells::guarded;

#[derive(Clone)]
pub struct Plan {
    pub flow: Text,
    /// Recorded with each provenance event.
    pub version: u64,
    /// The state of each processor that it changes is kept, until a plan that is not on trial is applied.
    pub is_on_trial: bool,
    /// Names a job that is not to run again once it has finished, even after a restart.
    pub one_off: Option<u64>,
    /// Each comes after all that feed it, and otherwise in the order of the file.
    pub steps: Vec<Step>,
    pub shares: Vec<Share>,
    pub limits: Limits,
}

/// One processor of a flow.
#[derive(Clone)]
pub struct Step {
    pub name: Text,
    pub kind: &'static str,
    pub role: Role,
    /// A source that, in a cluster, the primary alone runs.
    pub runs_on_primary: bool,
    pub opener: Opener,
    pub description: Description,
    pub inputs: Vec<Input>,
    pub transform: Arc<TransformOptions>,
    pub sink: Arc<SinkOptions>,
    pub reach: Reach,
    /// Its settings, with variables and its connection filled in, and without `from`.
    pub settings: Node,
    pub name_span: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub from: Text,
    pub port: Port,
}

impl Plan {
    /// The plan of an agent that has no flow yet.
    pub fn empty() -> Self {
        let (steps, shares, limits) = Default::default();
        Self { flow: MAIN_FLOW.into(), version: 0, is_on_trial: false, one_off: None, steps, shares, limits }
    }

    /// A flow of finite sources is a job, which ends by itself.
    pub fn is_job(&self) -> bool {
        !self.steps.is_empty() && self.steps.iter().all(|step| step.role != Role::Source || step.description.finite)
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name)
    }

    /// The steps that read `port` of `from`.
    pub fn readers(&self, from: &str, port: Port) -> impl Iterator<Item = &Step> {
        let input = Input { from: from.into(), port };
        self.steps.iter().filter(move |step| step.inputs.contains(&input))
    }

    /// The steps that `from` leads to, going on past those that `passes` accepts.
    pub fn downstream(&self, from: &str, passes: impl Fn(&Step) -> bool) -> Vec<&Step> {
        let (mut open, mut reached) = (vec![from], Vec::new());
        for step in &self.steps {
            if step.inputs.iter().any(|input| open.contains(&input.from.as_str())) {
                open.extend(passes(step).then_some(step.name.as_str()));
                reached.push(step);
            }
        }
        reached
    }

    /// The queues in which the trees that pass through `from` end.
    pub fn queues_fed_by(&self, from: &str) -> impl Iterator<Item = &Step> {
        self.downstream(from, |step| !step.role.has_queue()).into_iter().filter(|step| step.role.has_queue())
    }

    /// Opens each transform that reads a file, such as a table or a module, to find what is wrong with that. This is
    /// apart from loading, since a pushed flow must first be found to have the right to its files.
    pub fn try_files(&self, device: &Arc<Device>, findings: &mut Findings) {
        for step in self.steps.iter().filter(|step| !step.description.has_side_effects) {
            let Some((_, span)) = step.reach.files.first() else { continue };
            if let Err(error) = step.holdings(device, State::default()) {
                findings.push(Finding::error(span, printable(&format!("{error:#}"))));
            }
        }
    }

    pub fn share_of(&self, name: &str) -> Option<&Share> {
        self.shares.iter().find(|share| share.queue.name == name)
    }
}

impl Step {
    /// Opens a transform apart from the flow, to learn which records it holds back in this state.
    pub fn holdings(&self, device: &Arc<Device>, state: State) -> anyhow::Result<Vec<Holding>> {
        let (Opener::Transform(open), clock) = (&self.opener, Clock::system()) else { return Ok(Vec::new()) };
        let (device, monitor) = (device.clone(), Monitor::silent(clock.clone()));
        let context = Context { device, monitor, ..testing::context(clock) };
        let session = Session::new(context, &self.description.ports, state);
        guarded(|| Ok(open(&session)?.holdings(&session)))
    }

    /// Whether a running instance of `self` can stand for `other`, wherever each is wired.
    pub fn same_as(&self, other: &Self) -> bool {
        let same_files = self.reach.files.iter().map(|it| &it.0).eq(other.reach.files.iter().map(|it| &it.0));
        self.kind == other.kind && self.settings.same_as(&other.settings) && same_files
    }
}
