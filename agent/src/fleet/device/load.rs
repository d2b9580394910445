//! From a bundle to a flow that is checked for this device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use weirgate_core::registry::Role;
use weirgate_core::settings::{Finding, Findings, Node, SourceFile};
use weirgate_engine::Plan;
use weirgate_store::WhenFull;

use super::confine::Confinement;
use super::membership::put;
use crate::commands::Commands;
use crate::fleet::keys::sha256;
use crate::fleet::{Bundle, place_carried_files};
use crate::flows::{Flow, Flows, Origin};

/// The settings by which a sink drops records from its queue, besides `when_full`.
const EXPIRY_KEYS: [&str; 3] = ["max_age", "latest_by", "message_expiry"];

pub struct Candidate {
    pub flow: Flow,
    document: Node,
    files: Vec<(PathBuf, Vec<u8>)>,
}

/// Checks a bundle, and puts its files in their places under `folder`.
pub fn unpack(bundle: &Bundle, flows: &Flows, folder: &Path) -> Result<Candidate> {
    let candidate = check(bundle, flows, folder)?;
    candidate.write_files()?;
    Ok(candidate)
}

/// Writes nothing. Mistakes come back as findings.
pub fn check(bundle: &Bundle, flows: &Flows, folder: &Path) -> Result<Candidate> {
    // Relative paths start where those of the device's own flow do.
    let name = Path::new(&bundle.name).file_name().unwrap_or("flow.yaml".as_ref());
    let file = SourceFile::new(flows.path.with_file_name(name), &bundle.flow);
    let (mut document, mut files) = (Node::parse(&file), Vec::new());
    for written in bundle.file_names() {
        let content = bundle.file(written)?;
        files.push((written, place_of(folder, written, &content), content));
    }
    let carried: Vec<_> = files.iter().map(|(written, place, _)| (String::clone(written), place.clone())).collect();
    document.iter_mut().for_each(|document| place_carried_files(document, &carried));
    let (plan, mut warnings) = plan(document.clone(), flows)?;
    let files: Vec<_> = files.into_iter().map(|(_, place, content)| (place, content)).collect();
    Confinement { file: &file, carried: &carried, config: &flows.config, own_flow: &flows.path }
        .check_plan(&plan, &mut warnings);
    match document {
        Ok(document) if warnings.errors() == 0 => {
            let flow = Flow { file, plan, warnings, origin: Origin::Pushed, pushed_as: 0, carried };
            #[cfg(feature = "workflows")]
            crate::workflows::Definition::of(&flow).load(&flows.config, &flows.registry, &flows.path)?;
            Ok(Candidate { flow, document, files })
        }
        _ => Err(warnings.into()),
    }
}

/// The place depends only on the content, so a processor whose files are the same keeps running.
fn place_of(folder: &Path, name: &str, content: &[u8]) -> PathBuf {
    let name = Path::new(name).file_name().unwrap_or("file".as_ref());
    folder.join("files").join(&sha256(content)[..16]).join(name)
}

/// Deletes the files under `folder` that neither the running flow nor a workflow's run needs.
pub fn tidy_files(folder: &Path, commands: &Commands) {
    let Ok(flows) = commands.flows() else { return };
    let used: Vec<_> = flows.running().carried.iter().map(|(_, place)| place.clone()).collect();
    #[cfg(feature = "workflows")]
    let used = [used, commands.runs.carried_files()].concat();
    let is_used = |place: &Path| used.iter().any(|file| file.starts_with(place));
    let places = std::fs::read_dir(folder.join("files")).into_iter().flatten().flatten().map(|entry| entry.path());
    places.filter(|place| !is_used(place)).for_each(|place| _ = std::fs::remove_dir_all(place));
}

fn plan(document: Result<Node, Finding>, flows: &Flows) -> Result<(Plan, Findings)> {
    let may_read = |name: &str| flows.config.settings.allow.may_read(name);
    let load = AssertUnwindSafe(|| flows.config.plan_parsed(document, &flows.registry, &may_read));
    catch_unwind(load).unwrap_or_else(|_| Err(anyhow!("the agent failed while it was checking the flow")))
}

impl Candidate {
    pub fn write_files(&self) -> Result<()> {
        self.files.iter().try_for_each(|(place, content)| put(place, content))
    }

    /// Finds what is wrong with its tables and modules, which are put in their places for that.
    pub fn with_files_tried(self, flows: &Flows) -> Result<Self> {
        let transforms = self.flow.plan.steps.iter().filter(|step| step.role == Role::Transform);
        let is_read = |place: &PathBuf| transforms.clone().any(|step| step.reach.files.iter().any(|it| it.0 == *place));
        self.files.iter().filter(|(place, _)| is_read(place)).try_for_each(|(place, content)| put(place, content))?;
        Ok(Self { flow: self.flow.with_files_tried(&flows.config)?, ..self })
    }

    /// The same flow, except that it drops no queued record which `good` would have kept.
    pub fn on_trial(&self, good: &Plan, flows: &Flows) -> Result<Flow> {
        let mut document = self.document.clone();
        for (name, settings) in document.get_mut("processors").map(Node::entries_mut).unwrap_or_default() {
            let name = name.as_str().unwrap_or_default();
            let (before, is_sink) =
                (good.step(name), self.flow.plan.step(name).is_some_and(|it| it.role == Role::Sink));
            for key in EXPIRY_KEYS.into_iter().filter(|_| is_sink) {
                match (settings.get_mut(key), before.and_then(|step| step.settings.get(key))) {
                    (Some(rule), Some(earlier)) => rule.clone_from(earlier),
                    _ => drop(settings.take(|written| written == key)),
                }
            }
        }
        let (mut plan, _) = plan(Ok(document), flows)?;
        for share in &mut plan.shares {
            let before = good.share_of(&share.queue.name);
            if !before.is_some_and(|it| it.when_full == WhenFull::DropOldest && it.limit <= share.limit) {
                share.when_full = WhenFull::Hold;
            }
        }
        (plan.version, plan.is_on_trial) = (self.flow.plan.version, true);
        Ok(Flow { plan, warnings: Default::default(), ..self.flow.clone() })
    }
}
