//! Records from one agent to another, exactly once, through a broker that may drop, repeat or die.
//!
//! - The sender numbers its envelopes within a *pass*, which starts at its oldest unreleased record. The receiver takes
//!   them only in that order, so a lost one is never overtaken.
//! - The receiver answers after its own commit, and only that answer releases records.
//! - A sender that hears nothing sends a probe, not the data. It starts a new pass when told that something is missing.
//! - The receiver commits, with the records, how far it has come in the sender's queue, and drops what is behind that.

mod answers;
mod dispatcher;
pub mod format;
mod marks;
mod packer;
mod unpacker;

pub use self::dispatcher::Dispatcher;
pub use self::unpacker::Unpacker;

/// It follows from the envelope's own topic, so a sender cannot make the receiver publish anywhere else.
fn answer_topic(envelope_topic: &str) -> String {
    format!("weirgate-ack/{envelope_topic}")
}
