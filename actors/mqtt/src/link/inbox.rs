//! Messages that have arrived, kept for each subscriber until it acknowledges them.
//!
//! Arrivals are numbered once for all connections, and the debts of a connection go with it. So a late
//! acknowledgement can never be taken for another message with the same packet id.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use weirgate_core::Text;

use super::Held;
use crate::topic::Filter;
use crate::{Properties, Qos, frame};

/// No message is taken in while this much awaits its acknowledgement.
const INTAKE_BYTES: usize = 4 << 20;
const SPARE_BYTES: usize = 1 << 20;
/// Small payloads share a block. It is small, since one long-lived record keeps all of it.
const BLOCK_BYTES: usize = 4 << 10;

/// What to do with the retained values that a broker sends to a new subscription.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Retained {
    /// Take only what is published from now on.
    Never,
    /// Take each value once, however often the agent restarts.
    #[default]
    Once,
    /// Take them again at each start.
    Always,
}

/// What a subscriber wants.
pub struct Interest {
    pub name: Text,
    pub filters: Vec<Filter>,
    pub qos: Qos,
    pub retained: Retained,
    /// A larger payload may be passed over, and the message marked [oversize](Message::oversize).
    pub max_size: u64,
    /// What the broker's session held when this subscriber last heard.
    pub held: Option<Held>,
    /// Its QoS 0 messages are taken even when the intake is full, since they may be what makes room.
    pub is_urgent: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub topic: Text,
    pub payload: Bytes,
    pub retain: bool,
    /// A retained value that was sent because of a subscription, not because it was just published.
    pub is_replay: bool,
    /// Its packet id, which is 0 at QoS 0 and stays the same when it is resent.
    pub id: u16,
    /// The broker has tried to send it before.
    pub is_resent: bool,
    /// The size of a payload that was too large to keep.
    pub oversize: Option<u64>,
    pub properties: Option<Box<Properties>>,
}

struct Kept {
    number: u64,
    cost: usize,
    message: Message,
}

pub struct Subscriber {
    id: u64,
    /// The user of the link that it belongs to.
    pub user: u64,
    pub interest: Interest,
    kept: VecDeque<Kept>,
    taken: usize,
    held_changed: bool,
    arrived: Rc<Notify>,
    /// It has gone, and its messages wait for a successor.
    has_left: bool,
}

#[derive(Default)]
pub struct Inbox {
    pub subscribers: Vec<Subscriber>,
    /// The acknowledgements owed on this connection: each one's arrival number, packet type and packet id.
    owed: VecDeque<(u64, u8, u16)>,
    arrivals: u64,
    bytes: usize,
    block: BytesMut,
}

impl Inbox {
    pub fn join(&mut self, user: u64, interest: Interest) -> (u64, Rc<Notify>) {
        let departed = |is_same: &dyn Fn(&Interest) -> bool| {
            self.subscribers.iter().position(|it| it.has_left && is_same(&it.interest))
        };
        // A source that was renamed is known by its filters.
        let predecessor =
            departed(&|it| it.name == interest.name).or_else(|| departed(&|it| it.filters == interest.filters));
        let predecessor = predecessor.map(|at| self.subscribers.remove(at));
        let (id, mut kept) = predecessor.map_or((user, VecDeque::new()), |it| (it.id, it.kept));
        kept.retain(|kept| {
            let is_wanted = interest.filters.iter().any(|filter| filter.matches(&kept.message.topic));
            self.bytes -= if is_wanted { 0 } else { kept.cost };
            is_wanted
        });
        let arrived = Rc::new(Notify::new());
        let subscriber = Subscriber {
            id,
            user,
            interest,
            kept,
            taken: 0,
            held_changed: true,
            arrived: arrived.clone(),
            has_left: false,
        };
        self.subscribers.push(subscriber);
        (id, arrived)
    }

    pub fn leave(&mut self, id: u64) {
        self.subscribers.iter_mut().filter(|it| it.id == id).for_each(|it| it.has_left = true);
    }

    /// Forgets the subscribers that nobody has taken over, and says how many messages went with them.
    pub fn forget_departed(&mut self) -> u64 {
        self.forget(|it| it.has_left)
    }

    pub fn forget(&mut self, chosen: impl Fn(&Subscriber) -> bool) -> u64 {
        let gone = self.subscribers.extract_if(.., |it| chosen(it));
        gone.flat_map(|subscriber| subscriber.kept).map(|kept| self.bytes -= kept.cost).count() as u64
    }

    pub fn is_full(&self) -> bool {
        self.bytes + self.owed.len() * size_of::<(u64, u8, u16)>() >= INTAKE_BYTES
    }

    pub fn has_urgent(&self) -> bool {
        self.subscribers.iter().any(|it| it.interest.is_urgent)
    }

    /// Whether an urgent subscriber wants this topic, and may have a message although the intake is full.
    pub fn has_spare_room(&self, topic: &str) -> bool {
        let wants = |it: &&Subscriber| it.interest.filters.iter().any(|filter| filter.matches(topic));
        let takers = self.subscribers.iter().filter(wants);
        takers.clone().any(|it| it.interest.is_urgent)
            && takers.filter(|it| it.interest.is_urgent).flat_map(|it| &it.kept).map(|it| it.cost).sum::<usize>()
                < SPARE_BYTES
    }

    pub fn owes_nothing(&self) -> bool {
        self.owed.is_empty()
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    pub fn owes_any_up_to(&self, arrival: u64) -> bool {
        self.owed.front().is_some_and(|(number, ..)| *number <= arrival)
    }

    pub fn max_size(&self) -> u64 {
        self.subscribers.iter().map(|it| it.interest.max_size).max().unwrap_or_default()
    }

    /// Copies a payload, so that no record keeps the read buffer alive.
    pub fn copy(&mut self, payload: &[u8]) -> Bytes {
        if payload.len() > BLOCK_BYTES / 4 {
            return Bytes::copy_from_slice(payload);
        }
        if self.block.capacity() < payload.len() {
            self.block = BytesMut::with_capacity(BLOCK_BYTES);
        }
        self.block.extend_from_slice(payload);
        self.block.split().freeze()
    }

    /// Notes an arrival, whose acknowledgement waits for all who are then given it.
    pub fn owe(&mut self, qos: u8, id: u16) {
        self.arrivals += 1;
        if qos > 0 {
            // QoS 2 comes only from a session that another program left behind.
            self.owed.push_back((self.arrivals, if qos == 1 { frame::PUBACK } else { frame::PUBREC }, id));
        }
    }

    /// The latest arrival is never acknowledged, so the broker keeps it for the session's next connection.
    pub fn leave_with_broker(&mut self) {
        self.owed.pop_back_if(|(number, ..)| *number == self.arrivals);
    }

    pub fn owe_completion(&mut self, id: u16) {
        self.owed.push_back((self.arrivals, frame::PUBCOMP, id));
    }

    /// Gives the latest arrival to each subscriber that `wants` it. If none does, it is given back.
    pub fn deliver(
        &mut self,
        message: Message,
        size: usize,
        wants: impl Fn(&Interest, &Message) -> bool,
    ) -> Option<Message> {
        let (number, cost) = (self.arrivals, size + size_of::<Kept>());
        let mut give = |subscriber: &mut Subscriber, message| {
            if subscriber.taken == subscriber.kept.len() {
                subscriber.arrived.notify_one();
            }
            subscriber.kept.push_back(Kept { number, cost, message });
            self.bytes += cost;
        };
        let mut takers = self.subscribers.iter_mut().filter(|it| wants(&it.interest, &message));
        let Some(first) = takers.next() else { return Some(message) };
        takers.for_each(|other| give(other, message.clone()));
        give(first, message);
        None
    }

    pub fn is_empty(&self, id: u64) -> bool {
        self.subscribers.iter().all(|it| it.id != id || it.kept.is_empty())
    }

    pub fn has_news(&self, id: u64) -> bool {
        self.subscribers.iter().any(|it| it.id == id && (it.held_changed || it.taken < it.kept.len()))
    }

    /// Gives the arrival number of the last message that was taken.
    pub fn take(&mut self, id: u64, mut take: impl FnMut(&Message) -> bool) -> Option<u64> {
        let subscriber = self.subscribers.iter_mut().find(|it| it.id == id)?;
        let count = subscriber.kept.range(subscriber.taken..).take_while(|kept| take(&kept.message)).count();
        subscriber.taken += count;
        (count > 0).then(|| subscriber.kept[subscriber.taken - 1].number)
    }

    pub fn acknowledge(&mut self, id: u64, last: u64) {
        let Some(subscriber) = self.subscribers.iter_mut().find(|it| it.id == id) else { return };
        let count = subscriber.kept.partition_point(|kept| kept.number <= last);
        self.bytes -= subscriber.kept.drain(..count).map(|kept| kept.cost).sum::<usize>();
        subscriber.taken = subscriber.taken.saturating_sub(count);
    }

    pub fn write_acks(&mut self, out: &mut Vec<u8>) {
        let oldest_kept = self.subscribers.iter().filter_map(|it| it.kept.front()).map(|kept| kept.number).min();
        let count = self.owed.partition_point(|(number, ..)| oldest_kept.is_none_or(|oldest| *number < oldest));
        self.owed.drain(..count).for_each(|(_, kind, id)| frame::write_ack(out, kind, id));
    }

    /// Messages stay, since the broker may have lost its copy.
    pub fn connection_lost(&mut self) {
        self.owed.clear();
    }

    pub fn announce_held_changed(&mut self) {
        for subscriber in &mut self.subscribers {
            subscriber.held_changed = true;
            subscriber.arrived.notify_one();
        }
    }

    pub fn take_held_changed(&mut self, id: u64) -> bool {
        self.subscribers.iter_mut().any(|it| it.id == id && std::mem::take(&mut it.held_changed))
    }
}
