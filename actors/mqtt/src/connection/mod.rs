//! How to reach a broker, as the user writes it.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use weirgate_core::settings::{Objections, Resource, Scope, parse_text};
use weirgate_core::{Device, FilePath, Period, Secret, Settings};
use weirgate_net::dial;
use weirgate_net::tls::Tls;

use crate::{stable_hash, topic};

/// A connection to an MQTT broker. Processors whose connection settings are equal share one client.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    /// `mqtt://host:1883`, or `mqtts://host:8883` for TLS. With a list, the next is tried when one does not answer.
    pub url: Vec<Address>,
    /// Certificates for an `mqtts://` address.
    pub tls: Option<Tls>,
    /// By default the agent's id and a hash of the first address and the user name.
    pub client_id: Option<String>,
    /// The name to log in with.
    pub username: Option<String>,
    /// Write `"${NAME}"` to take it from the environment.
    pub password: Option<Secret>,
    /// A file that holds the password. It is read again at each connect.
    pub password_file: Option<FilePath>,
    /// The protocol version. Under 3.1.1 a broker cannot say that it refused a message.
    #[serde(default)]
    pub version: Version,
    /// Spare a link that is paid for by the byte: fewer pings and attempts, topic aliases, and heartbeats only on change.
    #[serde(default)]
    pub metered: bool,
    /// How often a quiet link is pinged, and how long the broker may take to answer, which is a minute at most.
    /// The default is 30 seconds, or 10 minutes if metered.
    pub keep_alive: Option<Period>,
    /// How long the broker keeps messages for the agent while it is away. `0s` asks for a clean session each time.
    #[serde(default = "seconds::<{ 30 * 86_400 }>")]
    pub session_expiry: Period,
    /// The longest wait between two attempts to connect. The default is 10 seconds, or 2 minutes if metered.
    pub max_backoff: Option<Period>,
    /// How many sent messages may await their acknowledgement. An MQTT 5 broker can lower it.
    #[serde(default = "default_window")]
    pub max_in_flight: NonZeroU16,
    /// Also receive what this client itself publishes. A two-way bridge would then loop.
    #[serde(default)]
    pub receive_own: bool,
    /// What the broker publishes if the agent vanishes without saying goodbye.
    pub will: Option<Will>,
}

fn seconds<const SECONDS: u64>() -> Period {
    Period::seconds(SECONDS)
}

fn default_window() -> NonZeroU16 {
    const { NonZeroU16::new(1024).unwrap() }
}

/// A last will.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Will {
    /// Where it is published. `{{ agent.id }}` and `{{ vars.x }}` may be used.
    #[serde(deserialize_with = "device_text")]
    pub topic: String,
    /// What is published. `{{ agent.id }}` and `{{ vars.x }}` may be used.
    #[serde(default, deserialize_with = "device_text")]
    pub content: String,
    /// Its quality of service.
    #[serde(default)]
    pub qos: Qos,
    /// Whether the broker keeps it for later subscribers.
    #[serde(default)]
    pub retain: bool,
}

fn device_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    parse_text(deserializer).map(|topic::DeviceText(text)| text)
}

impl Connection {
    /// It leaves out all that may change while the session should stay: passwords, certificates, timings.
    pub fn client_id(&self, device: &Device) -> String {
        self.client_id.clone().unwrap_or_else(|| {
            let broker = self.url.first().map(Address::host_and_port).unwrap_or_default();
            let identity = format!("{broker} {}", self.username.as_deref().unwrap_or_default());
            format!("{}-{:06x}", device.id, stable_hash(0, identity.as_bytes()) >> 40)
        })
    }

    pub fn keep_alive(&self) -> Duration {
        self.keep_alive.map_or(Duration::from_secs(if self.metered { 600 } else { 30 }), |period| period.0)
    }

    /// How long the broker may take to answer.
    pub fn patience(&self) -> Duration {
        self.keep_alive().min(Duration::from_secs(60))
    }

    pub fn max_backoff(&self) -> Duration {
        self.max_backoff.map_or(Duration::from_secs(if self.metered { 120 } else { 10 }), |period| period.0)
    }

    pub fn is_persistent(&self) -> bool {
        !self.session_expiry.0.is_zero()
    }

    /// A broker allows one connection for each client id, so those who use an id must agree on everything.
    pub fn resources(&self) -> Vec<Resource> {
        let id = self.client_id(&Scope::device());
        let terms = Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(self));
        self.url.iter().map(|address| Resource { name: format!("client id `{id}` on {address}"), terms }).collect()
    }

    /// Finds what no single key shows. `under` is the key that holds these settings.
    pub fn check(&self, under: &str, objections: &mut Objections) {
        if let Some(tls) = &self.tls {
            tls.check(&format!("{under}.tls"), objections);
        }
        let mut error =
            |key: &str, message: &str, help: &str| objections.error(&format!("{under}.{key}"), message, help);
        if self.url.is_empty() {
            error("url", "there is no address", "write one like mqtt://127.0.0.1:1883");
        }
        if self.tls.is_some() && !self.url.iter().all(|address| address.tls) {
            error("url", "`tls` is set, but an mqtt:// address is not encrypted", "write mqtts://");
        }
        if self.password.is_some() && self.password_file.is_some() {
            error("password_file", "there are two passwords", "keep either `password` or `password_file`");
        }
        let has_password = self.password.is_some() || self.password_file.is_some();
        if has_password && self.username.as_deref().is_none_or(str::is_empty) && self.version == Version::V3 {
            error("version", "MQTT 3.1.1 takes no password without a user name", "add `username`");
        }
        for (key, text) in [("client_id", &self.client_id), ("username", &self.username)] {
            if let Some(Err(fault)) = text.as_deref().map(topic::check_text) {
                error(key, &format!("`{key}` {fault}"), "");
            }
        }
        if self.client_id.as_deref() == Some("") {
            error("client_id", "the client id is empty", "leave the key out to get a stable id for this device");
        }
        if !(1..=u16::MAX.into()).contains(&self.keep_alive().as_secs()) {
            error("keep_alive", "this is out of range", "write a time from 1s to 18h");
        }
        if let Some(will) = &self.will {
            if let Err(fault) = topic::check_name(&will.topic) {
                error("will.topic", &format!("the topic {fault}"), "write one like status/gateway");
            }
            if will.content.len() > topic::MAX_TEXT {
                error("will.content", "a will can hold at most 65,535 bytes", "shorten it");
            }
        }
    }
}

impl Settings for Connection {
    fn check(&self, objections: &mut Objections) {
        Self::check(self, "", objections);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub tls: bool,
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn host_and_port(&self) -> String {
        dial::authority(&self.host, self.port)
    }
}

impl FromStr for Address {
    type Err = &'static str;

    /// No message repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let tls = match scheme.to_lowercase().as_str() {
            "mqtt" | "tcp" => false,
            "mqtts" | "ssl" | "tls" => true,
            "ws" | "wss" => {
                return Err("MQTT over WebSocket is not supported\nuse the broker's mqtt:// or mqtts:// port");
            }
            _ => return Err("this is no broker address\nwrite it like mqtt://host:1883 or mqtts://host:8883"),
        };
        if rest.contains('@') {
            return Err("an address shows in logs, so it cannot hold a login\nuse `username` and `password`");
        }
        let rest = rest.trim_end_matches('/');
        if rest.contains(['/', '?', '#']) {
            return Err("a broker address ends after its port\ntopics have a key of their own");
        }
        let (host, port) = dial::host_and_port(rest)?;
        Ok(Self { tls, host, port: port.unwrap_or(if tls { 8883 } else { 1883 }) })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}://{}", if self.tls { "mqtts" } else { "mqtt" }, self.host_and_port())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum Version {
    #[serde(rename = "3.1.1")]
    V3,
    #[default]
    #[serde(rename = "5")]
    V5,
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "3.1.1" => Ok(Self::V3),
            "5" | "5.0" => Ok(Self::V5),
            _ => Err(format!("`{text}` is not a supported MQTT version\nwrite 5 or 3.1.1")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "u8")]
pub enum Qos {
    AtMostOnce,
    #[default]
    AtLeastOnce,
}

impl From<Qos> for u8 {
    fn from(qos: Qos) -> Self {
        qos as Self
    }
}

impl FromStr for Qos {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "0" => Ok(Self::AtMostOnce),
            "1" => Ok(Self::AtLeastOnce),
            _ => Err(format!("QoS `{text}` is not supported\nwrite 1 (at least once) or 0 (at most once)")),
        }
    }
}

weirgate_core::text_schema!(Address, { "type": "string" });
weirgate_core::text_schema!(Version, { "enum": [5, "5", "3.1.1"] });
weirgate_core::text_schema!(Qos, { "enum": [0, 1] });

#[cfg(test)]
mod tests;
