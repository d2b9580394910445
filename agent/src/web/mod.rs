//! The REST API, the metrics and the console: one more thin door to the agent's commands.
//!
//! The server has one worker on a thread of its own. It checks a request's token, and hands the request to the
//! thread that started it, where the commands live.

mod agent_api;
mod assets;
mod fleet_api;
mod history;
#[cfg(feature = "workflows")]
mod job_api;
mod metrics;
mod openapi;
mod route;
mod server;
mod settings;
mod tokens;

pub use self::agent_api::serve_agent;
pub use self::fleet_api::serve_fleet;
pub use self::settings::WebSettings;
#[cfg(feature = "demo")]
pub use self::tokens::new_token;
