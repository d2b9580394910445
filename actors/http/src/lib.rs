//! HTTP/1.1 in both directions, on hyper's single connections. Both ends speak NiFi's FlowFile v3.

pub mod call;
mod client;
mod connection;
mod flowfile;
mod http_in;
mod http_out;
mod http_poll;
mod payload;
mod target;
mod unpack;

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::flowfile::{read_head, write_head};
}

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<http_in::HttpIn>("http_in").source::<http_poll::HttpPoll>("http_poll");
    registry.sink::<http_out::HttpOut>("http_out");
}

/// The attribute that holds a body's media type, as it does for MQTT.
const CONTENT_TYPE: &str = "content_type";
/// What hyper may buffer for a connection, which is also the limit of a message's headers.
const BUFFER_BYTES: usize = 32 << 10;

fn default_max_body() -> weirgate_core::ByteSize {
    weirgate_core::ByteSize(16 << 20)
}

fn header_text(value: &hyper::header::HeaderValue) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(value.as_bytes())
}
