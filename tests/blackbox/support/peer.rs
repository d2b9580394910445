//! Another client of a broker, with a lasting session.

use std::collections::{HashSet, VecDeque};
use std::net::TcpStream;

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Connect, ConnectProperties, ConnectReturnCode, Filter, PubAck, PubRel, Subscribe};

use super::{Packet, Packets, Publish, message, text};

pub struct Peer {
    port: u16,
    id: String,
    packets: Packets,
    received: VecDeque<Publish>,
}

impl Peer {
    pub fn connect(port: u16) -> Self {
        let id = format!("peer-{}", fastrand::u64(..));
        Self { packets: log_in(port, &id), port, id, received: VecDeque::new() }
    }

    /// Resumes the session, as after a restart of the broker.
    pub fn reconnect(&mut self) {
        self.packets = log_in(self.port, &self.id);
    }

    /// Messages keep their retain flag as published.
    pub fn subscribe(&mut self, filter: &str) {
        let filter = Filter { preserve_retain: true, ..Filter::new(filter, QoS::AtLeastOnce) };
        self.packets.send(Packet::Subscribe(Subscribe { pkid: 1, ..Subscribe::new(filter, None) }));
        assert!(matches!(self.answer(), Packet::SubAck(_)));
    }

    /// At QoS 1. It returns once the broker has the message.
    pub fn publish(&mut self, topic: &str, payload: impl AsRef<[u8]>) -> &mut Self {
        self.send(message(topic, payload))
    }

    pub fn send(&mut self, publish: Publish) -> &mut Self {
        let qos = publish.qos;
        self.packets.send(Packet::Publish(Publish { pkid: u16::from(qos != QoS::AtMostOnce), ..publish }));
        if qos != QoS::AtMostOnce && matches!(self.answer(), Packet::PubRec(_)) {
            self.packets.send(Packet::PubRel(PubRel::new(1, None)));
            self.answer();
        }
        self
    }

    #[track_caller]
    pub fn receive(&mut self) -> Publish {
        while self.received.is_empty() {
            assert_eq!(self.read(), None);
        }
        self.received.pop_front().unwrap()
    }

    /// The next messages, each as `topic payload`.
    #[track_caller]
    pub fn lines(&mut self, count: usize) -> Vec<String> {
        let line = |publish: Publish| format!("{} {}", text(&publish.topic), text(&publish.payload));
        (0..count).map(|_| line(self.receive())).collect()
    }

    /// The first `count` different payloads, since delivery is at least once.
    #[track_caller]
    pub fn distinct(&mut self, count: usize) -> Vec<String> {
        let mut seen = HashSet::new();
        std::iter::repeat_with(|| text(&self.receive().payload))
            .filter(|it| seen.insert(it.clone()))
            .take(count)
            .collect()
    }

    fn answer(&mut self) -> Packet {
        std::iter::repeat_with(|| self.read()).flatten().next().unwrap()
    }

    /// Keeps a message, and gives any other packet.
    #[track_caller]
    fn read(&mut self) -> Option<Packet> {
        match self.packets.next() {
            Packet::Publish(publish) => {
                if publish.qos == QoS::AtLeastOnce {
                    self.packets.send(Packet::PubAck(PubAck::new(publish.pkid, None)));
                }
                self.received.push_back(publish);
                None
            }
            other => Some(other),
        }
    }
}

fn log_in(port: u16, id: &str) -> Packets {
    let mut packets = Packets::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
    let properties = Some(ConnectProperties { session_expiry_interval: Some(3600), ..ConnectProperties::new() });
    packets.send(Packet::Connect(
        Connect { keep_alive: 600, client_id: id.into(), clean_start: false, properties },
        None,
        None,
    ));
    assert!(matches!(packets.next(), Packet::ConnAck(answer) if answer.code == ConnectReturnCode::Success));
    packets
}
