//! The Weirgate agent. A program can add processor types of its own through [`main`].

mod agent;
mod cli;
#[cfg(feature = "cluster")]
mod cluster;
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
#[cfg(feature = "mysql")]
mod mysql_buffers;
#[cfg(feature = "authoring")]
mod reference;
mod systemd;
#[cfg(feature = "web")]
mod web;
#[cfg(feature = "workflows")]
mod workflows;

pub use cli::{command_line, main};
pub use weirgate_core as core;

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::fleet::{Bundle, Selector};

    /// Checks a file's workflows, on a device with no settings and no variables.
    #[cfg(feature = "workflows")]
    pub fn check_workflows(text: &str, registry: &crate::core::Registry) -> anyhow::Result<String> {
        use crate::core::settings::{Node, SourceFile, Unset};
        let config = crate::config::Config::load(Some("/dev/null".as_ref()), None)?;
        let flow = Node::parse(&SourceFile::new("flow.yaml", text));
        Ok(crate::workflows::plan(flow, &config, registry, &|_| Err(Unset::Missing)).1.to_string())
    }
}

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
