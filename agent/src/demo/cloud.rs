//! The far end of the demo: an embedded broker, a count of what reaches it, and an uplink that can be cut.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rumqttd::{Broker, Config, ConnectionSettings, Notification, RouterConfig, ServerSettings};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// What a subscriber at the broker has seen. It owes nothing to the agent's own figures.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// Readings 1 to this one have all arrived, in order.
    pub in_order: u64,
    pub repeated: u64,
    /// Readings that came before their turn, or were not readings.
    pub astray: u64,
    pub last_message: String,
}

impl Tally {
    fn add(&mut self, topic: &[u8], payload: &[u8]) {
        let reading: serde_json::Value = serde_json::from_slice(payload).unwrap_or_default();
        match reading["n"].as_u64() {
            Some(number) if number == self.in_order + 1 => self.in_order = number,
            Some(number) if number <= self.in_order => self.repeated += 1,
            _ => self.astray += 1,
        }
        self.last_message = format!("{}  {}", String::from_utf8_lossy(topic), String::from_utf8_lossy(payload));
    }
}

pub struct Cloud {
    /// Where the agent connects.
    pub uplink: SocketAddr,
    is_up: watch::Sender<bool>,
    tally: Arc<Mutex<Tally>>,
}

impl Cloud {
    /// The broker has no way to stop, so its threads end with the process.
    pub async fn start() -> Result<Self> {
        let entrance = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?.local_addr()?;
        let mut broker = Broker::new(config(address));
        let (mut requests, mut messages) = broker.link("tally")?;
        requests.subscribe("up/#")?;
        std::thread::spawn(move || broker.start().is_ok());

        let cloud = Self { uplink: entrance.local_addr()?, is_up: watch::Sender::new(true), tally: Arc::default() };
        let tally = cloud.tally.clone();
        std::thread::spawn(move || {
            while let Ok(notification) = messages.recv() {
                match notification {
                    Some(Notification::Forward(message)) => {
                        let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
                        tally.add(&message.publish.topic, &message.publish.payload);
                    }
                    // The broker pauses a subscriber after a burst, until it asks for more.
                    Some(Notification::Unschedule) => drop(messages.ready()),
                    _ => {}
                }
            }
        });
        let is_up = cloud.is_up.subscribe();
        tokio::spawn(async move {
            while let Ok((agent, _)) = entrance.accept().await {
                tokio::spawn(carry(agent, address, is_up.clone()));
            }
        });
        Ok(cloud)
    }

    pub fn set_uplink(&self, is_up: bool) {
        self.is_up.send_replace(is_up);
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Passes bytes both ways until the uplink is cut.
async fn carry(mut agent: TcpStream, broker: SocketAddr, mut is_up: watch::Receiver<bool>) {
    let pass = async { tokio::io::copy_bidirectional(&mut agent, &mut TcpStream::connect(broker).await?).await };
    tokio::select! {
        biased;
        _ = is_up.wait_for(|is_up| !is_up) => {}
        _ = pass => {}
    }
}

fn config(listen: SocketAddr) -> Config {
    let connections = ConnectionSettings {
        connection_timeout_ms: 10_000,
        max_payload_size: 64 << 10,
        max_inflight_count: 100,
        auth: None,
        external_auth: None,
        dynamic_filters: true,
    };
    let server = ServerSettings { name: "broker".into(), listen, tls: None, next_connection_delay_ms: 1, connections };
    let router = RouterConfig {
        max_connections: 16,
        max_outgoing_packet_count: 200,
        max_segment_size: 1 << 20,
        max_segment_count: 4,
        ..RouterConfig::default()
    };
    Config { router, v5: Some(HashMap::from([("demo".into(), server)])), ..Config::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tally_tells_repeats_from_gaps() {
        let mut tally = Tally::default();
        [1, 2, 2, 3, 5].iter().for_each(|n| tally.add(b"up/x", format!(r#"{{"n":{n}}}"#).as_bytes()));
        assert_eq!((tally.in_order, tally.repeated, tally.astray), (3, 1, 1));
    }
}
