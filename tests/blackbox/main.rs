//! Runs the `weirgate` binary as a user would, against real files and servers on loopback.

mod check;
mod configs;
#[cfg(feature = "demo")]
mod demo;
mod envelopes;
mod files;
mod fleet;
mod generated;
mod mqtt;
mod operating;
mod provenance;
mod reload;
mod storage;
mod support;
mod systemd;
mod transforms;
mod values;
