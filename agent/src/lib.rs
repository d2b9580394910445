//! The Weirgate agent. A program can add processor types of its own to [`registry`], and hand that to [`main`].

mod agent;
mod cli;
mod commands;
mod config;
mod control;
#[cfg(feature = "demo")]
mod demo;
mod fleet;
#[cfg(feature = "processing")]
mod flow_test;
mod flows;
mod footprint;
mod identity;
mod job;
mod logging;
mod reference;
mod systemd;
#[cfg(feature = "web")]
mod web;
#[cfg(feature = "workflows")]
mod workflows;

pub use cli::{command_line, main};
pub use weirgate_core as core;

/// The built-in processor types.
pub fn registry() -> core::Registry {
    let mut registry = core::Registry::default();
    weirgate_mqtt::register(&mut registry);
    weirgate_processors::register(&mut registry);
    #[cfg(feature = "field")]
    weirgate_field::register(&mut registry);
    #[cfg(feature = "http")]
    weirgate_http::register(&mut registry);
    #[cfg(feature = "sql")]
    weirgate_sql::register(&mut registry);
    #[cfg(feature = "workflows")]
    workflows::register(&mut registry);
    registry
}
