//! Stands in front of Mosquitto and imposes the rules of AWS IoT Core that fleet control has to keep.

use std::collections::HashSet;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::RetainForwardRule;

use crate::support::{PATIENCE, Packet, Packets, free_port, text};

#[derive(Clone, Default)]
pub struct Seen {
    pub client_ids: Vec<String>,
    pub breaches: Vec<String>,
}

pub struct StrictBroker {
    pub url: String,
    seen: Arc<Mutex<Seen>>,
}

impl StrictBroker {
    pub fn before(mosquitto_port: u16) -> Self {
        let (listener, seen) = (TcpListener::bind(("127.0.0.1", free_port())).unwrap(), Arc::<Mutex<Seen>>::default());
        let broker = Self { url: format!("mqtt://{}", listener.local_addr().unwrap()), seen: seen.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(("127.0.0.1", mosquitto_port)).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (from, to, seen) = (from.try_clone().unwrap(), to.try_clone().unwrap(), seen.clone());
                    thread::spawn(move || carry(from, to, &seen));
                }
            }
        });
        broker
    }

    pub fn seen(&self) -> Seen {
        self.seen.lock().unwrap().clone()
    }
}

fn carry(from: TcpStream, to: TcpStream, seen: &Mutex<Seen>) {
    let (mut input, mut output) = (Packets::new(from), Packets::new(to.try_clone().unwrap()));
    let mut filters = HashSet::new();
    while let Ok(mut packet) = input.next_within(PATIENCE * 10) {
        let is_kept = match &mut packet {
            Packet::Connect(connect, ..) => {
                seen.lock().unwrap().client_ids.push(connect.client_id.clone());
                true
            }
            Packet::ConnAck(answer) => {
                let granted = answer.properties.as_mut().unwrap();
                (granted.subscription_identifiers_available, granted.max_qos) = (Some(0), Some(1));
                true
            }
            Packet::Publish(publish) => {
                let is_small = publish.payload.len() <= 128_000 && text(&publish.topic).split('/').count() <= 8;
                is_small && publish.qos != QoS::ExactlyOnce
            }
            Packet::Subscribe(subscribe) => {
                for filter in subscribe.filters.iter_mut().filter(|it| it.path.contains(['+', '#'])) {
                    filter.retain_forward_rule = RetainForwardRule::Never;
                }
                filters.extend(subscribe.filters.iter().map(|it| it.path.clone()));
                subscribe.filters.len() <= 8 && filters.len() <= 50
            }
            Packet::Unsubscribe(unsubscribe) => {
                filters.retain(|filter| !unsubscribe.filters.contains(filter));
                true
            }
            Packet::Disconnect(_) => return output.send_bytes(&[0xE0, 0]),
            _ => true,
        };
        if !is_kept {
            seen.lock().unwrap().breaches.push(format!("{packet:?}").chars().take(200).collect());
            break;
        }
        output.send(packet);
    }
    _ = to.shutdown(Shutdown::Both);
}
