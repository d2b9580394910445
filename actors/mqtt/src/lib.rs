//! The MQTT link, and the source and sink that share it.

pub fn register(_registry: &mut weirgate_core::Registry) {}
