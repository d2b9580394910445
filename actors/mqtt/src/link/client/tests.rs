//! The state machine alone, on a clock that the test moves.

use std::cell::{Cell, RefCell};

use weirgate_core::{Clock, testing};

use super::*;
use crate::Qos;
use crate::frame::{Header, PublishHead};
use crate::link::{Answer, Held, Payload, Publication, Retained, Sender, Terms, Wire};

const SECOND: Duration = Duration::from_secs(1);
const LOST: Loss = Loss { hung_up: false, reason: None };

struct Rig {
    client: Client,
    now: Instant,
    input: Vec<u8>,
}

impl Rig {
    fn new(keys: &str) -> Self {
        let (settings, now) = (Connection::parse(&format!("{{url: 'mqtt://broker', {keys}}}")), Instant::now());
        Self { client: Client::new(&settings, "id", now), now, input: Vec::new() }
    }

    fn subscribe(&mut self, name: &str, filter: &str, held: Option<Held>) -> u64 {
        let user = self.client.add_user(Monitor::new(name, Clock::system()));
        let (name, filters) = (name.into(), vec![filter.parse().unwrap()]);
        let interest = Interest {
            name,
            filters,
            qos: Qos::AtLeastOnce,
            retained: Retained::Once,
            max_size: 1 << 20,
            held,
            is_urgent: false,
        };
        self.client.subscribe(user, interest).0
    }

    fn attach(&mut self, messages: u64) -> Rc<Counter> {
        let sender = Rc::new(Counter { end: messages, ..Counter::default() });
        self.client.outbox.attach(0, sender.clone());
        sender
    }

    /// Connects and grants every subscription. Gives what was sent after the CONNECT.
    fn connect(&mut self, session_present: bool) -> Vec<(u8, Vec<u8>)> {
        self.client.end(String::new(), &LOST);
        self.client.begin(&"mqtt://broker".parse().unwrap(), "", self.now).unwrap();
        (self.client.out, self.input) = (Vec::new(), Vec::new());
        self.feed(&[frame::CONNACK, 2, session_present.into(), 0]);
        let sent = self.sent();
        for (kind, body) in &sent {
            match *kind {
                0x80 => self.feed(&[frame::SUBACK, 4, body[0], body[1], 0, 1]),
                frame::PINGREQ => self.feed(&[frame::PINGRESP, 0]),
                _ => {}
            }
        }
        sent
    }

    fn feed(&mut self, bytes: &[u8]) {
        self.input.extend(bytes);
        self.client.heard(self.now);
        let used = self.client.receive(&self.input, self.now).unwrap();
        self.input.drain(..used);
    }

    fn publish(&self, topic: &str, id: u16, payload: &[u8]) -> Vec<u8> {
        let (mut packet, head) = (Vec::new(), PublishHead { topic, id: Some(id), retain: false, properties: None });
        head.write(&mut packet, self.client.settings.version, payload.len() as u64).unwrap();
        [&packet, payload].concat()
    }

    fn deliver(&mut self, topic: &str, id: u16, payload: &[u8]) {
        self.feed(&self.publish(topic, id, payload));
    }

    fn puback(&mut self, id: u16) {
        self.feed(&[&[frame::PUBACK, 2][..], &id.to_be_bytes()].concat());
    }

    /// The type and body of each packet that is due.
    fn sent(&mut self) -> Vec<(u8, Vec<u8>)> {
        self.client.advance(self.now).unwrap();
        let out = std::mem::take(&mut self.client.out);
        let (mut rest, mut packets) = (&out[..], Vec::new());
        while let Some(header) = Header::read(rest).unwrap() {
            packets.push((header.kind(), rest[header.size..][..header.body_size].to_vec()));
            rest = &rest[header.size + header.body_size..];
            self.client.wrote(false, self.now);
        }
        packets
    }

    fn kinds_sent(&mut self) -> Vec<u8> {
        self.sent().into_iter().map(|(kind, _)| kind).collect()
    }

    fn acks(&mut self) -> Vec<u16> {
        let acks = self.sent().into_iter().filter(|(kind, _)| *kind == frame::PUBACK);
        acks.map(|(_, body)| u16::from_be_bytes([body[0], body[1]])).collect()
    }

    /// Takes all that waits, and gives the receipt's number with the payloads' sizes.
    fn take(&mut self, subscriber: u64) -> (u64, Vec<u64>) {
        let mut sizes = Vec::new();
        let last = self.client.inbox.take(subscriber, |message| {
            sizes.push(message.oversize.unwrap_or(message.payload.len() as u64));
            true
        });
        (last.unwrap_or_default(), sizes)
    }

    fn commit(&mut self, subscriber: u64) -> Vec<u64> {
        let (last, sizes) = self.take(subscriber);
        self.client.inbox.acknowledge(subscriber, last);
        sizes
    }
}

impl Connection {
    pub(crate) fn parse(yaml: &str) -> Self {
        use weirgate_core::settings::{Findings, Node, SourceFile, read};
        read(&Node::parse(&SourceFile::new("flow.yaml", yaml)).unwrap(), &mut Findings::default()).unwrap()
    }
}

/// Sends so many messages to `t`, and notes which are answered.
#[derive(Default)]
struct Counter {
    next: Cell<u64>,
    end: u64,
    answered: RefCell<Vec<u64>>,
}

impl Sender for Counter {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        while self.next.get() < self.end && wire.has_room() {
            let publication = Publication { topic: "t", qos: Qos::AtLeastOnce, retain: false, properties: None };
            wire.send(self.next.replace(self.next.get() + 1), &publication, Payload::Bytes(b"own"), u64::MAX).unwrap();
        }
        None
    }

    fn answered(&self, token: u64, _: Answer) {
        self.answered.borrow_mut().push(token);
    }

    fn connection_lost(&self, _: &Loss) -> bool {
        false
    }
}

#[test]
fn an_ack_waits_for_every_subscriber_and_for_all_earlier_messages() {
    let mut rig = Rig::new("");
    let (all, some) = (rig.subscribe("all", "a/#", None), rig.subscribe("some", "a/b", None));
    rig.connect(false);
    [("a/c", 9), ("a/b", 8), ("a/c", 7), ("stray", 6)].into_iter().for_each(|(topic, id)| rig.deliver(topic, id, b""));
    let (last, _) = rig.take(all);
    assert!(rig.acks().is_empty());
    rig.client.inbox.acknowledge(all, last);
    assert_eq!(rig.acks(), [9]);
    rig.commit(some);
    assert_eq!(rig.acks(), [8, 7, 6]);
}

#[test]
fn an_ack_from_a_dead_connection_is_not_sent_on_the_next() {
    let mut rig = Rig::new("");
    let source = rig.subscribe("source", "t", None);
    rig.connect(false);
    rig.deliver("t", 1, b"old");
    let (old, _) = rig.take(source);
    rig.connect(false);
    rig.deliver("t", 1, b"new");
    rig.client.inbox.acknowledge(source, old);
    assert!(rig.acks().is_empty());
    rig.commit(source);
    assert_eq!(rig.acks(), [1]);
}

#[test]
fn a_reopened_subscriber_gets_what_its_predecessor_had_not_committed() {
    let mut rig = Rig::new("");
    let first = rig.subscribe("source", "t", None);
    rig.connect(false);
    rig.deliver("t", 1, b"a");
    rig.take(first);
    rig.client.inbox.leave(first);
    rig.deliver("t", 2, b"bb");
    assert_eq!(rig.sent(), []);
    let second = rig.subscribe("source", "t", None);
    assert_eq!(rig.commit(second), [1, 2]);
    assert_eq!(rig.kinds_sent(), [frame::PUBACK; 2]);
}

#[test]
fn subscribers_can_come_and_go_while_connected() {
    let mut rig = Rig::new("");
    let old = rig.subscribe("old", "a", None);
    rig.connect(false);
    rig.deliver("a", 1, b"");
    rig.client.inbox.leave(old);
    rig.subscribe("new", "b", None);
    rig.client.forget_departed();
    assert_eq!(rig.kinds_sent(), [frame::PUBACK, 0x80, 0xA0, frame::PINGREQ]);
}

#[test]
fn a_remembered_subscription_that_stays_silent_is_confirmed() {
    let mut rig = Rig::new("keep_alive: 1h");
    let terms = vec![Terms { filter: "t".into(), qos: Qos::AtLeastOnce, no_local: true, tagged: false }];
    rig.subscribe("source", "t", Some(Held { session: "mqtt://broker:1883 as `id` with MQTT 5".into(), terms }));
    assert_eq!(rig.connect(true), []);
    rig.now += 30 * SECOND;
    assert_eq!(rig.kinds_sent(), [0x80]);
}

#[test]
fn packets_may_arrive_a_byte_at_a_time_and_an_oversize_one_is_not_buffered() {
    let mut rig = Rig::new("");
    let source = rig.subscribe("source", "t", None);
    rig.connect(false);
    for byte in
        [rig.publish("t", 1, &[0; 300]), rig.publish("t", 2, &vec![0; 1_400_000]), rig.publish("t", 3, b"x")].concat()
    {
        rig.feed(&[byte]);
        assert!(rig.input.len() < 400);
    }
    assert_eq!(rig.commit(source), [300, 1_400_000, 1]);
    assert_eq!(rig.acks(), [1, 2, 3]);
}

#[test]
fn a_full_intake_keeps_pinging_and_never_times_out() {
    let mut rig = Rig::new("keep_alive: 5s");
    let source = rig.subscribe("source", "t", None);
    rig.connect(false);
    (1..=5).for_each(|id| rig.deliver("t", id, &vec![0; 1 << 20]));
    for _ in 0..6 {
        rig.now += 5 * SECOND;
        assert_eq!((rig.kinds_sent(), rig.client.wants_input()), (vec![frame::PINGREQ], false));
    }
    assert_eq!(rig.commit(source).len(), 4);
    rig.feed(&[]);
    assert_eq!(rig.commit(source).len(), 1);
}

#[test]
fn a_full_intake_lets_answers_through_and_has_the_rest_sent_again() {
    let mut rig = Rig::new("");
    let (source, sender) = (rig.subscribe("source", "t", None), rig.attach(1));
    rig.connect(false);
    (1..=6).for_each(|id| rig.deliver("t", id, &vec![0; 1 << 20]));
    rig.puback(1);
    rig.now += STALL;
    rig.feed(&[]);
    assert_eq!(*sender.answered.borrow(), [0]);
    assert!(!rig.client.wants_new_connection());
    rig.commit(source);
    rig.deliver("t", 7, b"must not overtake");
    assert_eq!((rig.commit(source), rig.acks()), (vec![], vec![1, 2, 3, 4]));
    assert!(rig.client.wants_new_connection());
}

#[test]
fn a_silent_link_times_out_but_a_slow_one_does_not() {
    let mut rig = Rig::new("keep_alive: 5s");
    rig.attach(1);
    rig.connect(false);
    for _ in 0..20 {
        rig.now += 4 * SECOND;
        rig.client.wrote(true, rig.now);
        rig.sent();
    }
    rig.now += 4 * SECOND;
    rig.client.wrote(false, rig.now);
    assert_eq!(rig.client.advance(rig.now).unwrap(), rig.now + SECOND);
    assert_eq!(rig.client.advance(rig.now + SECOND).unwrap_err().to_string(), "the broker has not answered for 5s");
}

#[test]
fn a_broker_that_answers_pings_but_not_a_message_is_given_up() {
    let mut rig = Rig::new("keep_alive: 5s");
    rig.attach(1);
    rig.connect(false);
    rig.now += 20 * SECOND;
    rig.feed(&[frame::PINGRESP, 0]);
    assert!(rig.client.advance(rig.now).is_err());
}

#[test]
fn packet_ids_wrap_and_never_collide_with_one_that_is_unanswered() {
    let mut rig = Rig::new("max_in_flight: 100");
    let sender = rig.attach(130_000);
    let ids = |sent: Vec<(u8, Vec<u8>)>| sent.into_iter().map(|(_, body)| u16::from_be_bytes([body[3], body[4]]));
    let mut window: Vec<_> = ids(rig.connect(false)).collect();
    assert_eq!(window.len(), 100);
    let mut withheld = Some(window.remove(0));
    while let Some(id) = window.pop().or_else(|| withheld.take()) {
        assert_ne!(Some(id), withheld);
        rig.puback(id);
        if window.is_empty() {
            window.extend(ids(rig.sent()));
        }
    }
    let mut answered = sender.answered.take();
    answered.sort();
    assert!(answered.into_iter().eq(0..130_000));
}

#[test]
fn under_3_1_1_each_message_sent_cancels_one_echo_for_a_while() {
    let mut rig = Rig::new("version: 3.1.1");
    let source = rig.subscribe("source", "t", None);
    rig.attach(2);
    rig.connect(false);
    rig.deliver("t", 1, b"own");
    rig.deliver("t", 2, b"foreign");
    rig.now += 61 * SECOND;
    rig.deliver("t", 3, b"own");
    assert_eq!(rig.commit(source), [7, 3]);
}

#[test]
fn garbage_from_the_broker_is_an_error_and_never_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut errors = 0;
    for round in 0..3000 {
        let mut rig = Rig::new("");
        rig.subscribe("source", "#", None);
        let (size, mut first) = (random.u8(..12), frame::CONNACK);
        if round % 4 > 0 {
            rig.connect(false);
            first = random.u8(..);
        }
        let body = std::iter::repeat_with(|| random.choice([0, 0, 0, 1, 2, 3, 0x0B, 0x1F, 0x26, 0xFF]).unwrap());
        let packet: Vec<_> = [first, size].into_iter().chain(body.take(size.into())).collect();
        errors += usize::from(rig.client.receive(&packet, rig.now).is_err());
    }
    assert!(errors > 1000);
}

#[test]
fn the_default_client_id_survives_a_change_of_password_or_timing() {
    let id = |keys: &str| Connection::parse(keys).client_id(&testing::device());
    let plain = id("{url: 'mqtt://hq', username: u, password: old}");
    assert_eq!(plain, "gw-test-e51049", "a new id would abandon the sessions of devices in the field");
    assert_eq!(plain, id("{url: ['mqtt://HQ:1883/', 'mqtt://spare'], username: u, password: new, keep_alive: 5s}"));
    assert_ne!(plain, id("{url: 'mqtt://hq', username: other}"));
}
