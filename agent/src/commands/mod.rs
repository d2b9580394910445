//! Every operation on an agent is one typed command. Each way in, such as the control socket, is a thin door to these.

mod queue;
mod status;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::Mutex;
use weirgate_core::Text;
use weirgate_engine::Engine;
use weirgate_store::Store;

pub use self::queue::{Moved, QueuedRecord, Records, Selection};
pub use self::status::{QueueStatus, Status};
use crate::config::Config;
use crate::logging::{self, Level};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    /// Answers with [`Status`].
    Status,
    /// Answers with [`Records`]: those that match, from the offset `from` on.
    QueueRead {
        selection: Selection,
        from: u64,
        limit: usize,
    },
    /// Feeds records to the processor `to`, or each to the one it failed in. Answers with [`Moved`].
    QueueRetry {
        selection: Selection,
        to: Option<Text>,
    },
    /// Answers with [`Moved`].
    QueuePurge {
        selection: Selection,
    },
    LogLevel {
        level: Level,
    },
}

impl Command {
    fn changes_something(&self) -> bool {
        !matches!(self, Self::Status | Self::QueueRead { .. })
    }
}

/// The caller's mistake, as opposed to a failure of the agent.
#[derive(Debug)]
pub struct WrongCall(pub String);

impl std::fmt::Display for WrongCall {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for WrongCall {}

pub struct Commands {
    store: Store,
    /// `None` when the commands work on a stopped agent's data folder.
    engine: Option<Engine>,
    id: Text,
    store_folder: Option<PathBuf>,
    started: Instant,
    /// Changes are made one at a time.
    changing: Mutex<()>,
}

impl Commands {
    pub fn new(config: &Config, store: Store, engine: Option<Engine>) -> Self {
        let (id, store_folder) = (config.device().id.clone(), config.store_folder().map(Into::into));
        Self { store, engine, id, store_folder, started: Instant::now(), changing: Mutex::new(()) }
    }

    pub async fn execute(&self, command: Command) -> Result<Box<RawValue>> {
        let _turn = if command.changes_something() { Some(self.changing.lock().await) } else { None };
        let began = Instant::now();
        let answer = self.answer(&command).await;
        if command.changes_something() && self.engine.is_some() {
            let outcome = answer.as_ref().map_or_else(|error| format!("{error:#}"), ToString::to_string);
            tracing::info!("{} took {:.0?}: {outcome}", serde_json::to_string(&command)?, began.elapsed());
        }
        answer
    }

    async fn answer(&self, command: &Command) -> Result<Box<RawValue>> {
        Ok(match command {
            Command::Status => to_raw_value(&self.status().await?)?,
            Command::QueueRead { selection, from, limit } => to_raw_value(&self.read(selection, *from, *limit).await?)?,
            Command::QueueRetry { selection, to } => to_raw_value(&self.retry(selection, to.as_deref()).await?)?,
            Command::QueuePurge { selection } => to_raw_value(&self.purge(selection).await?)?,
            Command::LogLevel { level } => {
                ensure!(
                    self.engine.is_some(),
                    WrongCall("the agent is not running; set log.level in agent.yaml".into())
                );
                logging::set_level(*level);
                to_raw_value(level)?
            }
        })
    }
}
