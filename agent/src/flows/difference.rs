//! How two flows differ. It names keys and never their values, which may be secret.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Text;
use weirgate_engine::Plan;
use weirgate_engine::plan::Step;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub added: Vec<Text>,
    pub removed: Vec<Text>,
    /// Each processor, with the keys that differ.
    pub changed: BTreeMap<Text, Vec<String>>,
}

impl Difference {
    pub fn between(old: &Plan, new: &Plan) -> Self {
        let only_in = |one: &Plan, other: &Plan| {
            one.steps.iter().filter(|step| other.step(&step.name).is_none()).map(|step| step.name.clone()).collect()
        };
        let changes = |step: &Step| Some((step.name.clone(), changed_keys(old.step(&step.name)?, step)));
        let changed = new.steps.iter().filter_map(changes).filter(|(_, keys)| !keys.is_empty()).collect();
        Self { added: only_in(new, old), removed: only_in(old, new), changed }
    }

    /// Workflows are no part of a plan, so they are compared as they are written.
    #[cfg(feature = "workflows")]
    pub fn with_workflows(mut self, old: &super::Flow, new: &super::Flow) -> Self {
        let names = crate::workflows::changed_between(&old.file, &new.file);
        self.changed.extend((!names.is_empty()).then(|| (crate::workflows::SECTION.into(), names)));
        self
    }
}

fn changed_keys(old: &Step, new: &Step) -> Vec<String> {
    let differs = |key: &&str| !old.settings.get(key).zip(new.settings.get(key)).is_some_and(|(a, b)| a.same_as(b));
    let written = [old, new].into_iter().flat_map(|step| step.settings.entries()).filter_map(|(key, _)| key.as_str());
    let mut keys: Vec<_> = written.filter(differs).collect();
    keys.extend((old.kind != new.kind).then_some("type"));
    keys.extend((keys.is_empty() && !old.same_as(new)).then_some("files"));
    keys.extend((old.inputs != new.inputs).then_some("from"));
    keys.sort_unstable();
    keys.dedup();
    keys.into_iter().map(String::from).collect()
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let added = self.added.iter().map(|name| format!("added {name}"));
        let changed = self.changed.iter().map(|(name, keys)| format!("changed {name} ({})", keys.join(", ")));
        let parts: Vec<_> = added.chain(changed).chain(self.removed.iter().map(|it| format!("removed {it}"))).collect();
        out.write_str(&if parts.is_empty() { "no processor changed".into() } else { parts.join(", ") })
    }
}
