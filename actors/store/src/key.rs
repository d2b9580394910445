//! Queues and state are keyed by flow and processor, so they outlive any one version of a flow.

use std::fmt;

use weirgate_core::Text;

pub const MAIN_FLOW: &str = "main";
/// Each flow's queue of failed records. No processor may have this name.
pub const DEAD_LETTERS: &str = "dead_letters";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub flow: Text,
    pub name: Text,
}

impl Key {
    /// The events are kept like a queue that nobody reads.
    pub(crate) const PROVENANCE: Self = Self { flow: Text::const_new(""), name: Text::const_new("provenance") };

    pub fn new(flow: &str, name: &str) -> Self {
        Self { flow: flow.into(), name: name.into() }
    }

    pub fn is_dead_letters(&self) -> bool {
        self.name == DEAD_LETTERS
    }

    /// Its table, and its owner in the state. SQLite's names ignore case, so a capital is written as `^` and a letter.
    pub(crate) fn stored_name(&self) -> String {
        let mut stored = String::new();
        for letter in self.flow.chars().chain(['/']).chain(self.name.chars()) {
            stored.extend(letter.is_ascii_uppercase().then_some('^'));
            stored.push(letter.to_ascii_lowercase());
        }
        stored
    }

    pub(crate) fn from_stored_name(stored: &str) -> Option<Self> {
        let mut parts = stored.split('^');
        let mut plain = parts.next()?.to_owned();
        for part in parts {
            plain += &part.get(..1)?.to_ascii_uppercase();
            plain += &part[1..];
        }
        plain.split_once('/').map(|(flow, name)| Self::new(flow, name))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.flow.as_str() {
            MAIN_FLOW | "" => formatter.pad(&self.name),
            flow => formatter.pad(&format!("{flow}/{}", self.name)),
        }
    }
}
