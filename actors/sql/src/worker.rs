//! A thread for work with a database. It is told to stop when its owner drops it, and never holds up an exit.

use anyhow::{Context, Result};
use tokio::sync::watch;

pub struct Worker {
    _hang_up: watch::Sender<()>,
}

impl Worker {
    pub fn spawn(name: &str, work: impl FnOnce(Stop) + Send + 'static) -> Result<Self> {
        let (hang_up, stop) = watch::channel(());
        std::thread::Builder::new().name(name.into()).spawn(|| work(Stop(stop))).context("cannot start a thread")?;
        Ok(Self { _hang_up: hang_up })
    }
}

#[derive(Clone)]
pub struct Stop(watch::Receiver<()>);

impl Stop {
    pub fn has_come(&self) -> bool {
        self.0.has_changed().is_err()
    }

    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub async fn comes(&mut self) {
        _ = self.0.changed().await;
    }
}

pub fn panicked() -> anyhow::Error {
    anyhow::anyhow!("the thread that works with the database panicked")
}
