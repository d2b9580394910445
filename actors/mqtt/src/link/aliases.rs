//! Topic aliases for what this client sends on one connection.

use std::collections::HashMap;

use weirgate_core::Text;

const MAX_ALIASES: u16 = 1024;
/// An alias takes three bytes itself.
const WORTHWHILE_TOPICS: std::ops::RangeInclusive<usize> = 4..=256;

/// The first topics keep theirs, since taking turns with too few aliases costs more than it saves.
#[derive(Default)]
pub struct Aliases(HashMap<Text, u16>);

pub enum Alias {
    /// To be sent with the topic, and then [kept](Aliases::keep).
    New(u16),
    Known(u16),
}

impl Aliases {
    pub fn find(&self, topic: &str, offered: u16) -> Option<Alias> {
        let next = self.0.len() as u16 + 1;
        let has_room = next <= offered.min(MAX_ALIASES) && WORTHWHILE_TOPICS.contains(&topic.len());
        self.0.get(topic).map(|alias| Alias::Known(*alias)).or(has_room.then_some(Alias::New(next)))
    }

    pub fn keep(&mut self, topic: &str, alias: u16) {
        self.0.insert(topic.into(), alias);
    }
}
