//! An MQTT 5 server that does what a test tells it to, for the ways of brokers that cannot be run here.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use rumqttc::v5::mqttbytes::v5::PingResp;

use super::{PATIENCE, Packet, Packets, Publish, free_port, text, wait_for};

pub struct MockBroker {
    listener: TcpListener,
}

/// What to do with a message.
pub enum Verdict {
    Accept,
    Refuse(u8),
    HangUp,
}

/// The messages that a [serving](MockBroker::serve) broker has accepted. It serves until this is dropped.
pub struct Accepted(Arc<Mutex<Vec<Publish>>>);

impl MockBroker {
    pub fn new() -> Self {
        let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { listener }
    }

    pub fn url(&self) -> String {
        format!("mqtt://{}", self.listener.local_addr().unwrap())
    }

    /// Takes a connection and reads its CONNECT, which is left unanswered.
    #[track_caller]
    pub fn accept(&self) -> Packets {
        let mut packets = Packets::new(wait_for("the agent connects", || self.listener.accept().ok()).0);
        assert!(matches!(packets.next(), Packet::Connect(..)));
        packets
    }

    /// Takes a connection and accepts it, with these encoded CONNACK properties.
    #[track_caller]
    pub fn welcome(&self, session_present: bool, properties: &[u8]) -> Packets {
        let mut packets = self.accept();
        packets.send_bytes(&connack(session_present, properties));
        packets
    }

    /// Accepts connections on another thread, and asks `judge` about each message.
    pub fn serve(self, properties: &[u8], mut judge: impl FnMut(&Publish) -> Verdict + Send + 'static) -> Accepted {
        let (accepted, connack) = (Arc::new(Mutex::new(Vec::new())), connack(false, properties));
        let weak = Arc::downgrade(&accepted);
        thread::spawn(move || {
            while weak.strong_count() > 0 {
                let Ok((socket, _)) = self.listener.accept() else {
                    thread::sleep(std::time::Duration::from_millis(5));
                    continue;
                };
                let mut packets = Packets::new(socket);
                while let (Ok(packet), Some(accepted)) = (packets.next_within(PATIENCE), weak.upgrade()) {
                    match packet {
                        Packet::Connect(..) => packets.send_bytes(&connack),
                        Packet::PingReq(_) => packets.send(Packet::PingResp(PingResp)),
                        Packet::Publish(publish) => match judge(&publish) {
                            Verdict::HangUp => break,
                            Verdict::Refuse(code) => packets.answer(&publish, code),
                            Verdict::Accept => {
                                accepted.lock().unwrap().push(publish.clone());
                                packets.answer(&publish, 0);
                            }
                        },
                        _ => break,
                    }
                }
            }
        });
        Accepted(accepted)
    }
}

fn connack(session_present: bool, properties: &[u8]) -> Vec<u8> {
    let size = properties.len() as u8;
    [&[0x20, size + 3, session_present.into(), 0, size], properties].concat()
}

impl Accepted {
    pub fn messages(&self) -> Vec<Publish> {
        self.0.lock().unwrap().clone()
    }

    pub fn payloads(&self) -> Vec<String> {
        self.messages().iter().map(|publish| text(&publish.payload)).collect()
    }
}

/// The broker's side.
impl Packets {
    /// Sends a PUBACK with this reason code, unless the message has QoS 0.
    pub fn answer(&mut self, publish: &Publish, code: u8) {
        let [high, low] = publish.pkid.to_be_bytes();
        if publish.pkid != 0 {
            self.send_bytes(&[0x40, 3, high, low, code]);
        }
    }

    /// The next packet that is no ping. Pings are answered.
    #[track_caller]
    pub fn next_but_pings(&mut self) -> Packet {
        loop {
            match self.next() {
                Packet::PingReq(_) => self.send(Packet::PingResp(PingResp)),
                other => return other,
            }
        }
    }

    #[track_caller]
    pub fn next_publish(&mut self) -> Publish {
        match self.next_but_pings() {
            Packet::Publish(publish) => publish,
            other => panic!("expected a PUBLISH, got {other:?}"),
        }
    }

    /// Reads a SUBSCRIBE, and gives the SUBACK with this reason code for the test to send.
    #[track_caller]
    pub fn suback(&mut self, code: u8) -> [u8; 6] {
        let Packet::Subscribe(subscribe) = self.next_but_pings() else { panic!("expected a SUBSCRIBE") };
        let [high, low] = subscribe.pkid.to_be_bytes();
        [0x90, 4, high, low, 0, code]
    }
}
