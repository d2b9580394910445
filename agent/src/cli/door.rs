//! How the command line reaches an agent: through its socket if it runs, and else straight in its data folder.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use weirgate_core::Clock;
use weirgate_store::{DataFolder, InUse, Store};

use crate::commands::{Command, Commands, WrongCall, local_user};
use crate::config::Config;
use crate::control::Client;
use crate::fleet::operator::Remote;
use crate::logging::{self, Level, LogSettings};

/// An agent that is starting or stopping holds the folder, and does not answer.
const PATIENCE: Duration = Duration::from_secs(15);

pub enum Door {
    Running(Client),
    /// With the user who called, since the process takes on the folder's owner.
    Stopped(Box<Commands>, String, Store, DataFolder),
    /// An agent in this process, and the user who called.
    #[cfg(feature = "workflows")]
    Here(std::rc::Rc<Commands>, String),
    /// The device with this id, through its fleet's broker.
    Remote(Box<Remote>, String),
}

impl Door {
    pub async fn with<T>(config: &Config, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut door = Self::open(config).await?;
        let done = work(&mut door).await;
        if let Self::Stopped(_, _, store, _folder) = door {
            store.close().await?;
        }
        done
    }

    pub async fn call<T: DeserializeOwned>(&mut self, command: Command) -> Result<T> {
        let answer = match self {
            Self::Running(client) => client.call(&command).await?,
            Self::Stopped(commands, who, ..) => commands.execute(who, command).await?,
            #[cfg(feature = "workflows")]
            Self::Here(commands, who) => commands.execute(who, command).await?,
            Self::Remote(remote, device) => remote.call(device, &command).await?,
        };
        weirgate_core::json::read(answer.get()).context("cannot read the agent's answer; is it another version?")
    }

    async fn open(config: &Config) -> Result<Self> {
        let (path, began) = (&config.data_dir, Instant::now());
        loop {
            match Client::connect(path).await {
                Ok(client) => return Ok(Self::Running(client)),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!("{} is private to the agent's user; try again with sudo", path.display())
                }
                Err(_) => {}
            }
            let nothing = format!(
                "no agent is running in {}, and it holds no queues; name the folder with --data-dir",
                path.display()
            );
            ensure!(path.is_dir(), WrongCall(nothing));
            match DataFolder::lock(path, Duration::ZERO) {
                Err(error) if error.is::<InUse>() && began.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Err(error) if error.is::<InUse>() => bail!("the agent in {} does not answer", path.display()),
                locked => {
                    let folder = locked?;
                    ensure!(folder.holds_queues(), WrongCall(nothing));
                    let who = local_user(rustix::process::geteuid().as_raw());
                    become_owner(path)?;
                    logging::start(LogSettings { level: Level::Warn, ..LogSettings::default() });
                    let store = Store::open(Some(path), &config.settings.storage, Clock::system()).await?;
                    return Ok(Self::Stopped(Box::new(Commands::new(config, store.clone(), None)), who, store, folder));
                }
            }
        }
    }
}

/// Under sudo, new files must still belong to the agent's user. Threads that start later inherit this.
fn become_owner(folder: &Path) -> Result<()> {
    use rustix::process::{Gid, Uid, geteuid};
    let owner = std::fs::metadata(folder)?;
    if geteuid().is_root() && owner.uid() != 0 {
        rustix::thread::set_thread_gid(Gid::from_raw(owner.gid()))?;
        rustix::thread::set_thread_uid(Uid::from_raw(owner.uid()))?;
    }
    Ok(())
}
