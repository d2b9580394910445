//! Checks that each name in an expression will be there when it is read.

use weirgate_core::Text;
use weirgate_core::settings::{Finding, Findings, Node, Reach, Span, suggest};

use super::links::Steps;
use super::load::Draft;
use crate::workflows::run::{RUN_FIELDS, STEP_FIELDS};

/// A path such as `steps.copy.written`, and where it is read.
pub type Use = (Text, Span);

pub fn uses_of(reach: &Reach) -> Vec<Use> {
    reach.content_fields.iter().map(|(field, span)| (field.name.clone(), span.clone())).collect()
}

fn keys(map: Option<&Node>) -> Vec<&str> {
    map.map_or(&[][..], Node::entries).iter().filter_map(|(key, _)| key.as_str()).collect()
}

pub struct Names<'a> {
    pub workflow: &'a Node,
    pub section: &'a Node,
    pub drafts: &'a [Draft],
}

impl Names<'_> {
    /// Defaults come before every step, and outputs after them all.
    pub fn check_workflow(&self, uses: &[Use], findings: &mut Findings) {
        let defaults = self.workflow.get("params").map(|params| &params.span.bytes);
        for used in uses {
            let is_default = defaults.is_some_and(|bytes| bytes.contains(&used.1.bytes.start));
            let earlier = (0..self.drafts.len()).filter(|_| !is_default).collect();
            self.check(std::slice::from_ref(used), &earlier, findings);
        }
        for (key, _) in self.workflow.get("outputs").map_or(&[][..], Node::entries) {
            if let Some(name) = key.as_str().filter(|name| STEP_FIELDS.contains(name)) {
                let mistake = Finding::error(&key.span, format!("every step has `{name}` already"));
                findings.push(mistake.help("choose another name for this output"));
            }
        }
    }

    pub fn check(&self, uses: &[Use], earlier: &Steps, findings: &mut Findings) {
        for (path, span) in uses {
            if let Some((message, help)) = self.fault(path, earlier) {
                findings.push(Finding::error(span, message).help(help));
            }
        }
    }

    fn fault(&self, path: &str, earlier: &Steps) -> Option<(String, String)> {
        let unknown = |message: String, name: &str, known: Vec<&str>, otherwise: &str| {
            let help = || Some(suggest(name, known.iter().copied())).filter(|help| !help.is_empty());
            (!known.contains(&name)).then(|| (message, help().unwrap_or(otherwise.into())))
        };
        let parts: Vec<_> = path.split('[').next()?.split('.').collect();
        match parts[..] {
            ["params" | "steps" | "run"] | ["this", ..] => None,
            ["params", name, ..] => {
                let known = keys(self.workflow.get("params"));
                unknown(format!("there is no parameter `{name}`"), name, known, "add it under `params:`")
            }
            ["run", name, ..] => unknown(format!("a run has no `{name}`"), name, RUN_FIELDS.into(), ""),
            ["steps", name, ref rest @ ..] => {
                let Some(at) = self.drafts.iter().position(|draft| draft.name() == name) else {
                    let known = self.drafts.iter().map(Draft::name).collect();
                    return unknown(format!("there is no step named `{name}`"), name, known, "");
                };
                if !earlier.contains(&at) {
                    let help = format!("only what comes `after: {name}`, directly or not, can read it");
                    return Some((format!("`{name}` may not have ended when this is read"), help));
                }
                let (field, draft) = (rest.first()?, &self.drafts[at]);
                let called = draft.written.get("workflow").and_then(|name| self.section.get(name.as_str()?));
                let known =
                    [draft.kind?.outputs, &keys(called.and_then(|it| it.get("outputs"))), &STEP_FIELDS].concat();
                unknown(format!("`{name}` has no output `{field}`"), field, known, "")
            }
            _ => {
                let help =
                    "a workflow reads `params.NAME`, `steps.STEP.NAME` and `run.NAME`; text needs quotes of its own";
                Some((format!("`{path}` means nothing here"), help.into()))
            }
        }
    }
}
