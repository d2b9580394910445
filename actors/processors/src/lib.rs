//! The built-in processors. Each is one module, its tests and one line in its folder's `register`.

mod folder;
pub mod formats;
pub mod process;
pub mod schedule;
mod sinks;
mod sources;
mod transforms;

pub use sinks::PathTemplate;

pub fn register(registry: &mut weirgate_core::Registry) {
    sources::register(registry);
    transforms::register(registry);
    sinks::register(registry);
}
