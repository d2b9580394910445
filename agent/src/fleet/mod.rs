//! Control of many devices through their MQTT broker. `docs/fleet-protocol.md` describes what is sent.
//!
//! The broker is trusted to carry messages and for nothing else: a device acts only on what a trusted key has signed.

mod bundle;
pub mod device;
pub mod keys;
pub mod operator;
mod post;
pub mod protocol;
mod selector;
mod settings;
mod signed;

pub use self::bundle::{Bundle, place_carried_files};
pub use self::keys::{PublicKey, SigningKey};
#[cfg(feature = "cluster")]
pub use self::keys::{nonce, random, sha256};
pub use self::selector::Selector;
pub use self::settings::{Allow, FleetSettings};
