//! The MQTT link, and the source and sink that share it.

mod connection;
mod envelope;
mod frame;
pub mod link;
mod mqtt_in;
mod mqtt_out;
mod properties;
pub mod topic;

pub use connection::{Address, Connection, Qos, Version, Will};
pub use link::{Link, Traffic, close_links, flow_changed, has_left_groups, leave_groups, traffic};
pub use mqtt_in::{MqttIn, Seat, SharedSource};
pub use mqtt_out::{MqttOut, render_topic};
pub use properties::Properties;
pub use weirgate_net::tls::Tls;

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::envelope::format::{Block, Envelope, Frame, Load, Packed, read_block};
    pub use crate::frame::{Header, PublishHead, Reason, Welcome, read_properties, take_properties, take_topic_and_id};
}

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<MqttIn>("mqtt_in").sink::<MqttOut>("mqtt_out");
}

/// The same in every build, since client ids and stored state depend on it.
fn stable_hash(seed: u64, bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(seed, bytes)
}
