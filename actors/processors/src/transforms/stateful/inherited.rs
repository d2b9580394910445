//! The state that a transform finds when its `type` was changed while the agent was stopped.

use weirgate_core::Session;
use weirgate_core::session::State;

use super::keyed::{Contents, SHAPE};
use super::latest::LatestSettings;
use super::merge::MergeSettings;
use super::rule::{Name, Rule, Turn, decode};
use super::sample::SampleSettings;
use super::window::WindowSettings;

/// The key under which the state names its type.
pub const TYPE: &str = "type";

pub fn is_of_another_type<R: Rule>(state: &State) -> bool {
    state.get(TYPE).is_some_and(|stored| stored != R::TYPE.as_bytes())
}

/// Emits what the other type held, as that would have done, and clears the state.
pub fn pass_on(session: &mut Session) {
    let stored = session.state().get(TYPE).cloned().unwrap_or_default();
    match str::from_utf8(&stored).unwrap_or_default() {
        LatestSettings::TYPE => flush::<LatestSettings>(session),
        MergeSettings::TYPE => flush::<MergeSettings>(session),
        SampleSettings::TYPE => flush::<SampleSettings>(session),
        WindowSettings::TYPE => flush::<WindowSettings>(session),
        _ => {}
    }
    let is_the_rules = |key: &&str| [TYPE, SHAPE].contains(key) || Name::read(key).is_some();
    let keys: Vec<String> =
        session.state().iter().map(|it| it.0.as_str()).filter(is_the_rules).map(String::from).collect();
    keys.iter().for_each(|key| session.remove_state(key));
}

fn flush<R: Rule>(session: &mut Session) {
    let Some((_, shape)) = session.state().get(SHAPE).and_then(|it| decode::<(String, R::Shape)>(it)) else { return };
    let names: Vec<_> = session.state().iter().filter_map(|(key, _)| Name::read(key)).collect();
    for name in names {
        let stored = session.state().get(&name.text()).and_then(|bytes| decode::<Contents<R::Memory>>(bytes));
        let Some(Contents { labels, mut memory, .. }) = stored else { continue };
        let (at, time) = (session.moment(), session.now());
        R::flush(&mut memory, &mut Turn { session, shape: &shape, name, labels: &labels.0, at, time, started: at });
    }
}
