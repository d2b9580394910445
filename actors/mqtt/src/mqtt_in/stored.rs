//! What `mqtt_in` keeps across restarts. Each value is a version byte and postcard.
//!
//! They only save work or repeats, so a value that cannot be read counts as absent.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_core::Session;

use crate::frame::RECEIVE_MAXIMUM;
use crate::link::{Held, Message, Terms};
use crate::{Qos, stable_hash};

const VERSION: u8 = 1;
const SUBSCRIPTIONS: &str = "subscriptions";
const UNCONFIRMED: &str = "unconfirmed";
/// Retained values are remembered in 256 pages of this many topics. A full page forgets its least recent.
const TOPICS_IN_PAGE: usize = 64;

#[derive(Serialize, Deserialize)]
struct StoredHeld {
    session: String,
    filters: Vec<StoredFilter>,
}

#[derive(Serialize, Deserialize)]
struct StoredFilter {
    filter: String,
    qos: u8,
    no_local: bool,
    tagged: bool,
}

/// The hash of each topic, and of its last retained payload.
type StoredPage = Vec<([u8; 8], [u8; 8])>;

fn load<T: DeserializeOwned>(session: &Session, key: &str) -> Option<T> {
    weirgate_core::stored::read(VERSION, session.state().get(key)?)
}

fn store(session: &mut Session, key: &str, value: &impl Serialize) {
    session.set_state(key, weirgate_core::stored::write(vec![VERSION], value));
}

pub fn held(session: &Session) -> Option<Held> {
    let StoredHeld { session, filters } = load(session, SUBSCRIPTIONS)?;
    let terms = filters.into_iter().map(|StoredFilter { filter, qos, no_local, tagged }| Terms {
        filter,
        qos: if qos == 0 { Qos::AtMostOnce } else { Qos::AtLeastOnce },
        no_local,
        tagged,
    });
    Some(Held { session, terms: terms.collect() })
}

/// True if that changes anything.
pub fn set_held(session: &mut Session, new: &Held) -> bool {
    let old = held(session).unwrap_or_default();
    if old == *new || old.terms.is_empty() && new.terms.is_empty() {
        return false;
    }
    let filters = new.terms.iter().cloned();
    let filters = filters.map(|Terms { filter, qos, no_local, tagged }| StoredFilter {
        filter,
        qos: qos.into(),
        no_local,
        tagged,
    });
    store(session, SUBSCRIPTIONS, &StoredHeld { session: new.session.clone(), filters: filters.collect() });
    true
}

/// Remembers a topic's retained value. True if it differs from the last.
pub fn note_retained(session: &mut Session, message: &Message) -> bool {
    let topic = stable_hash(0, message.topic.as_bytes()).to_le_bytes();
    let payload = stable_hash(message.oversize.unwrap_or_default(), &message.payload).to_le_bytes();
    let key = format!("retained/{:02x}", topic[0]);
    let mut page: StoredPage = load(session, &key).unwrap_or_default();
    if page.contains(&(topic, payload)) {
        return false;
    }
    page.retain(|(known, _)| *known != topic);
    page.insert(0, (topic, payload));
    page.truncate(TOPICS_IN_PAGE);
    store(session, &key, &page);
    true
}

/// The messages that are taken, and whose acknowledgement the broker may lack: a hash of each one's packet id, topic and
/// payload. They must be forgotten once it has that, since it may then give the id to a new message that is alike.
#[derive(Default, Serialize, Deserialize)]
pub struct Unconfirmed(Vec<u64>);

impl Unconfirmed {
    pub fn is_stored(session: &Session) -> bool {
        session.state().get(UNCONFIRMED).is_some()
    }

    pub fn load(session: &Session) -> Self {
        load(session, UNCONFIRMED).unwrap_or_default()
    }

    pub fn store(mut self, session: &mut Session) {
        self.0.drain(..self.0.len().saturating_sub(RECEIVE_MAXIMUM.into()));
        if self.0.is_empty() { session.remove_state(UNCONFIRMED) } else { store(session, UNCONFIRMED, &self) }
    }

    /// Notes the message unless it is a repeat.
    pub fn is_repeated_by(&mut self, message: &Message) -> bool {
        let hash = stable_hash(stable_hash(message.id.into(), message.topic.as_bytes()), &message.payload);
        let is_repeat = message.is_resent && self.0.contains(&hash);
        self.0.extend((!is_repeat && message.id != 0).then_some(hash));
        is_repeat
    }
}

#[cfg(test)]
mod tests {
    use weirgate_core::testing::Bench;

    use super::*;
    use crate::mqtt_in::MqttInSettings;

    fn session() -> Session {
        Bench::<MqttInSettings>::new("{connection: {url: 'mqtt://hq'}, topics: [t]}").session
    }

    #[test]
    fn subscriptions_are_stored_as_these_bytes() {
        let terms = vec![Terms { filter: "a/#".into(), qos: Qos::AtLeastOnce, no_local: true, tagged: false }];
        let (mut session, stored) = (session(), Held { session: "s".into(), terms });
        assert!(set_held(&mut session, &stored));
        assert_eq!(session.state().get("subscriptions").unwrap()[..], *b"\x01\x01s\x01\x03a/#\x01\x01\x00");
        assert!(!set_held(&mut session, &stored));
        assert_eq!(held(&session), Some(stored));
    }

    #[test]
    fn a_retained_value_is_stored_as_these_bytes() {
        let (mut session, message) =
            (session(), Message { topic: "s/t".into(), payload: "21.5".into(), ..Message::default() });
        assert!(note_retained(&mut session, &message));
        let golden = b"\x01\x01\x1a\xa1\xde\xf7\x61\xc0\xb0\x3e\x70\x61\xec\xc0\x00\xc6\x33\x6d";
        assert_eq!(session.state().get("retained/1a").unwrap()[..], *golden);
        assert!(!note_retained(&mut session, &message));
        assert!(note_retained(&mut session, &Message { payload: "22".into(), ..message }));
    }
}
