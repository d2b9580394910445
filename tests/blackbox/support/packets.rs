//! MQTT 5 over a blocking socket, read and written by rumqttc's codec alone.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::BytesMut;
use rumqttc::v5::mqttbytes::v5::{Disconnect, DisconnectReasonCode};
pub use rumqttc::v5::mqttbytes::v5::{Packet, Publish};
use rumqttc::v5::mqttbytes::{Error, QoS};

use super::PATIENCE;

pub struct Packets {
    socket: TcpStream,
    input: BytesMut,
}

#[derive(Debug, PartialEq)]
pub enum NoPacket {
    Closed,
    Quiet,
}

impl Packets {
    pub fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self { socket, input: BytesMut::new() }
    }

    /// A failed write shows in the next read.
    pub fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, None).unwrap();
        self.send_bytes(&bytes);
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        _ = self.socket.write_all(bytes);
    }

    #[track_caller]
    pub fn next(&mut self) -> Packet {
        self.next_within(PATIENCE).expect("a packet arrives")
    }

    pub fn next_within(&mut self, patience: Duration) -> Result<Packet, NoPacket> {
        self.socket.set_read_timeout(Some(patience)).unwrap();
        loop {
            // The codec cannot read the short forms of DISCONNECT.
            if self.input.first() == Some(&0xE0) {
                self.input.clear();
                return Ok(Packet::Disconnect(Disconnect::new(DisconnectReasonCode::NormalDisconnection)));
            }
            match Packet::read(&mut self.input, None) {
                Err(Error::InsufficientBytes(_)) => {}
                packet => return Ok(packet.unwrap()),
            }
            let mut chunk = [0; 1 << 15];
            match self.socket.read(&mut chunk) {
                Ok(read @ 1..) => self.input.extend_from_slice(&chunk[..read]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(NoPacket::Quiet),
                _ => return Err(NoPacket::Closed),
            }
        }
    }
}

/// At QoS 1.
pub fn message(topic: &str, payload: impl AsRef<[u8]>) -> Publish {
    Publish::new(topic, QoS::AtLeastOnce, payload.as_ref().to_vec(), None)
}

pub fn retained(topic: &str, payload: impl AsRef<[u8]>) -> Publish {
    Publish { retain: true, ..message(topic, payload) }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
