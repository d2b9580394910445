//! The MQTT link, and the source and sink that share it.

mod connection;
mod frame;
pub mod link;
mod mqtt_in;
mod mqtt_out;
mod properties;
mod tls;
pub mod topic;

pub use connection::{Address, Connection, Qos, Tls, Version, Will};
pub use link::{Link, close_links, forget_departed_subscribers};
pub use mqtt_in::MqttIn;
pub use mqtt_out::MqttOut;
pub use properties::Properties;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<MqttIn>("mqtt_in").sink::<MqttOut>("mqtt_out");
}

/// The same in every build, since client ids and stored state depend on it.
fn stable_hash(seed: u64, bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(seed, bytes)
}

/// Reads a password, key or certificate file, with any byte-order mark that an editor gave it.
fn read_credential(path: &std::path::Path) -> anyhow::Result<String> {
    Ok(weirgate_core::settings::SourceFile::read(path)?.text.clone())
}
