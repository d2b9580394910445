//! Runs the `weirgate` binary as a user would, against real files and servers on loopback.

mod check;
#[cfg(all(feature = "cluster", feature = "sql", feature = "processing", feature = "web"))]
mod cluster;
mod configs;
#[cfg(feature = "demo")]
mod demo;
mod docs;
mod envelopes;
#[cfg(all(feature = "extensions", feature = "processing"))]
mod extensions;
#[cfg(all(feature = "field", feature = "processing"))]
mod field;
mod files;
#[cfg(all(feature = "provenance", feature = "workflows"))]
mod fixtures;
mod fleet;
mod generated;
#[cfg(all(feature = "http", feature = "field", feature = "processing"))]
mod http;
mod jobs;
#[cfg(all(feature = "web", feature = "workflows", feature = "field"))]
mod limits;
mod mqtt;
mod operating;
#[cfg(all(feature = "workflows", feature = "field", feature = "postgres"))]
mod parsers;
#[cfg(feature = "processing")]
mod processing;
mod provenance;
mod reload;
#[cfg(all(feature = "postgres", feature = "mysql"))]
mod sql;
mod storage;
mod support;
mod systemd;
#[cfg(feature = "processing")]
mod torture;
mod transforms;
mod values;
mod views;
#[cfg(feature = "web")]
mod web;
#[cfg(all(feature = "workflows", feature = "field"))]
mod workflows;
