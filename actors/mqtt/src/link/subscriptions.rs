//! Brings the subscriptions in the broker's session into line with what the subscribers want.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::inbox::Subscriber;
use super::outbox::LAST_PUBLISH_ID;
use super::{Interest, Message, Retained};
use crate::frame::{self, Reason, Welcome};
use crate::topic::Filter;
use crate::{Connection, Qos, Version, stable_hash};

/// How long until a refused filter is asked for again, or one that is only remembered is confirmed.
const RECHECK: Duration = Duration::from_secs(30);

/// One subscription as the broker knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub filter: String,
    pub qos: Qos,
    pub no_local: bool,
    /// It has a subscription identifier. A broker may send a copy for each filter that matches, and only the
    /// identifiers tell those from repeats, so filters that overlap get one.
    pub tagged: bool,
}

impl Terms {
    fn is_shared(&self) -> bool {
        self.filter.starts_with("$share/")
    }

    pub fn tag(&self) -> usize {
        (stable_hash(0, self.filter.as_bytes()) % frame::MAX_BODY + 1) as usize
    }
}

/// The subscriptions that a broker has confirmed, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// The client id, the address and the protocol version.
    pub session: String,
    pub terms: Vec<Terms>,
}

struct Wanted {
    filter: Filter,
    terms: Terms,
    retained: Retained,
}

enum Request {
    Subscribe(Terms),
    Unsubscribe(String),
}

#[derive(Default)]
pub struct Subscriptions {
    held: Held,
    wanted: Vec<Wanted>,
    /// Filters to ask for even though they seem to be held.
    doubted: Vec<String>,
    requests: HashMap<u16, Request>,
    last_id: u16,
    refused: Vec<(String, Reason)>,
    /// Filters whose retained values may be arriving, each with the number of the ping that follows its SUBSCRIBE.
    replaying: Vec<(Filter, u64)>,
    has_connected: bool,
    unanswered_connects: u64,
    /// `held` comes from an earlier run, and no message has shown it to be true.
    is_hearsay: bool,
    pub recheck_at: Option<Instant>,
    pub is_stale: bool,
    /// It gives up its shared subscriptions, and still takes what they have brought.
    pub is_leaving_groups: bool,
}

impl Subscriptions {
    pub fn held(&self) -> &Held {
        &self.held
    }

    pub fn add(&mut self, interest: &Interest) {
        if let Some(held) = interest.held.as_ref().filter(|_| !self.has_connected) {
            // Where two subscribers remember differently, nothing is relied on.
            let is_first = self.held == Held::default();
            let odd = |one: &Held, other: &Held| {
                let is_odd = |terms: &&Terms| one.session != other.session || !other.terms.contains(terms);
                one.terms.iter().filter(is_odd).cloned().collect::<Vec<_>>()
            };
            if is_first {
                self.held = held.clone();
            }
            let (lacking, extra) = (odd(&self.held, held), odd(held, &self.held));
            self.doubted.extend(lacking.iter().chain(&extra).map(|terms| terms.filter.clone()));
            self.held.terms.extend(extra);
            self.is_hearsay = true;
        }
        if interest.retained == Retained::Always {
            self.doubted.extend(interest.filters.iter().map(|filter| filter.as_str().to_owned()));
        }
        self.is_stale = true;
    }

    pub fn connecting(&mut self) {
        self.unanswered_connects += 1;
    }

    pub fn connected(&mut self, session: String, welcome: &Welcome, now: Instant) {
        // A CONNECT whose answer was lost may have made this session, with nothing in it.
        let may_be_empty = std::mem::take(&mut self.unanswered_connects) > 1;
        if !welcome.session_present {
            self.held.terms.clear();
        } else if self.held.session != session || may_be_empty {
            self.doubted.extend(self.held.terms.iter().map(|terms| terms.filter.clone()));
        }
        // Another node of a cluster may have taken the session out of its groups meanwhile.
        self.doubted.extend(self.held.terms.iter().filter(|it| it.is_shared()).map(|terms| terms.filter.clone()));
        // A request that was never answered may or may not have been carried out.
        for (_, request) in self.requests.drain() {
            self.doubted.push(match request {
                Request::Subscribe(terms) => terms.filter,
                Request::Unsubscribe(filter) => filter,
            });
        }
        // A run can end between making a new session and subscribing.
        self.is_hearsay &= welcome.session_present;
        self.recheck_at = self.is_hearsay.then_some(now + RECHECK);
        self.held.session = session;
        self.refused.clear();
        self.replaying.clear();
        (self.has_connected, self.is_stale) = (true, true);
    }

    pub fn recheck(&mut self) {
        if std::mem::take(&mut self.is_hearsay) {
            let quiet = self.wanted.iter().filter(|it| it.retained != Retained::Always);
            self.doubted.extend(quiet.map(|it| it.terms.filter.clone()));
        }
        self.doubted.extend(self.refused.iter().map(|(filter, _)| filter.clone()));
        (self.recheck_at, self.is_stale) = (None, true);
    }

    /// Asks for what is missing and gives up what is no longer wanted, a filter to a packet since some services take
    /// few. True if ping number `ping` must follow, to mark the end of the retained values.
    pub fn reconcile(
        &mut self,
        out: &mut Vec<u8>,
        subscribers: &[Subscriber],
        (settings, welcome): (&Connection, &Welcome),
        ping: u64,
    ) -> Result<bool> {
        if !self.is_stale || !self.requests.is_empty() {
            return Ok(false);
        }
        self.is_stale = false;
        self.wanted = merge(subscribers, settings, welcome);
        self.wanted.retain(|it| !(self.is_leaving_groups && it.filter.is_shared()));
        let doubted = std::mem::take(&mut self.doubted);
        let mut next_id = || {
            self.last_id = self.last_id.checked_add(1).unwrap_or_default().max(LAST_PUBLISH_ID + 1);
            self.last_id
        };
        let replaying = self.replaying.len();
        for Wanted { filter, terms, retained } in &self.wanted {
            let is_settled = self.held.terms.contains(terms) || self.refused.iter().any(|(it, _)| *it == terms.filter);
            if !is_settled || doubted.contains(&terms.filter) {
                let id = next_id();
                frame::write_subscribe(out, settings.version, id, terms, *retained)?;
                self.requests.insert(id, Request::Subscribe(terms.clone()));
                let is_new = !self.held.terms.iter().any(|held| held.filter == terms.filter);
                let replays = *retained == Retained::Always || *retained == Retained::Once && is_new;
                self.replaying.extend(replays.then(|| (filter.clone(), ping)));
            }
        }
        for held in self.held.terms.iter().filter(|held| self.wanted.iter().all(|it| it.terms.filter != held.filter)) {
            let id = next_id();
            frame::write_unsubscribe(out, settings.version, id, &held.filter)?;
            self.requests.insert(id, Request::Unsubscribe(held.filter.clone()));
        }
        Ok(self.replaying.len() > replaying)
    }

    /// Takes a SUBACK or UNSUBACK. Gives what the user should be told, if anything.
    pub fn answered(&mut self, id: u16, reason: Reason, now: Instant) -> Option<String> {
        match self.requests.remove(&id)? {
            Request::Unsubscribe(filter) => {
                self.held.terms.retain(|held| held.filter != filter);
                reason.is_refusal().then(|| format!("the broker refused to unsubscribe from `{filter}`: {reason}"))
            }
            Request::Subscribe(terms) if reason.is_refusal() => {
                let complaint = refusal(&terms.filter, &reason);
                self.held.terms.retain(|held| held.filter != terms.filter);
                self.refused.retain(|(filter, _)| *filter != terms.filter);
                self.refused.push((terms.filter, reason));
                self.recheck_at = Some(now + RECHECK);
                Some(complaint)
            }
            Request::Subscribe(terms) => {
                let lowered = (reason.code < terms.qos.into())
                    .then(|| format!("the broker grants only QoS 0 for `{}`, so messages can be lost", terms.filter));
                self.refused.retain(|(filter, _)| *filter != terms.filter);
                match self.held.terms.iter_mut().find(|held| held.filter == terms.filter) {
                    Some(held) => *held = terms,
                    None => self.held.terms.push(terms),
                }
                lowered
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn is_settled(&self) -> bool {
        !self.is_stale && self.requests.is_empty() && self.replaying.is_empty()
    }

    pub fn pong(&mut self, number: u64) {
        self.replaying.retain(|(_, ping)| *ping > number);
    }

    pub fn is_replaying(&self, topic: &str) -> bool {
        self.replaying.iter().any(|(filter, _)| filter.matches(topic))
    }

    pub fn message_arrived(&mut self) {
        self.is_hearsay = false;
    }

    /// Whether the broker will send this client's own message to `topic` back to it.
    pub fn echoes(&self, topic: &str) -> bool {
        self.wanted.iter().any(|it| !it.terms.no_local && it.filter.matches(topic))
    }

    /// Of the copies that overlapping filters bring, a subscriber takes the one for its oldest filter.
    pub fn is_for(&self, interest: &Interest, message: &Message) -> bool {
        let matching = || interest.filters.iter().filter(|filter| filter.matches(&message.topic));
        let tags = message.properties.as_ref().map_or(&[][..], |it| &it.subscription_identifiers);
        if tags.is_empty() || !self.wanted.iter().any(|it| tags.contains(&it.terms.tag())) {
            return matching().next().is_some();
        }
        // Each copy may go to another member of the group, so all must choose alike.
        if let Some(first) = matching().next().filter(|filter| filter.is_shared()) {
            return self.wanted.iter().any(|it| it.terms.filter == first.as_str() && tags.contains(&it.terms.tag()));
        }
        let mut oldest_first = self.held.terms.iter().chain(self.wanted.iter().map(|it| &it.terms));
        let oldest = oldest_first.find(|terms| matching().any(|filter| filter.as_str() == terms.filter));
        oldest.is_some_and(|terms| tags.contains(&terms.tag()))
    }

    /// What keeps a subscriber from getting its messages.
    pub fn problem(&self, interest: &Interest) -> Option<String> {
        interest.filters.iter().filter(|own| !(self.is_leaving_groups && own.is_shared())).find_map(|own| {
            let wanted = self.wanted.iter().map(|it| &it.filter);
            let same = wanted.clone().find(|it| it.as_str() == own.as_str());
            let filter = same.or_else(|| wanted.clone().find(|it| it.covers(own))).unwrap_or(own).as_str();
            let refused = self.refused.iter().find(|(it, _)| it == filter).map(|(_, reason)| refusal(filter, reason));
            let is_held = self.held.terms.iter().any(|held| held.filter == filter);
            refused.or_else(|| (!is_held).then(|| format!("subscribing to `{filter}`")))
        })
    }
}

fn refusal(filter: &str, reason: &Reason) -> String {
    format!("the broker refused the subscription to `{filter}`: {reason}")
}

/// One subscription for each filter, on the most generous terms that any subscriber asks for.
fn merge<'a>(subscribers: &'a [Subscriber], settings: &Connection, welcome: &Welcome) -> Vec<Wanted> {
    let all = || subscribers.iter().flat_map(|it| it.interest.filters.iter().map(|filter| (filter, &it.interest)));
    let mut wanted: Vec<Wanted> = Vec::new();
    for (own, interest) in all() {
        // Without identifiers, the only way to get one copy is to leave the work to the widest filter.
        let widen = |widest: &'a Filter, (other, _): (&'a Filter, _)| if other.covers(widest) { other } else { widest };
        let filter = if welcome.can_tag { own } else { all().fold(own, widen) };
        if let Some(same) = wanted.iter_mut().find(|it| it.terms.filter == filter.as_str()) {
            (same.terms.qos, same.retained) = (same.terms.qos.max(interest.qos), same.retained.max(interest.retained));
            continue;
        }
        let terms = Terms {
            filter: filter.as_str().into(),
            qos: interest.qos,
            no_local: settings.version == Version::V5 && !settings.receive_own && !filter.is_shared(),
            tagged: welcome.can_tag
                && all().any(|(other, _)| other.as_str() != filter.as_str() && other.overlaps(filter)),
        };
        wanted.push(Wanted { filter: filter.clone(), terms, retained: interest.retained });
    }
    wanted
}
