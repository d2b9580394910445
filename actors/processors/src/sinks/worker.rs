//! A thread for a sink's blocking writes. Unlike the runtime's pool, one that is stuck does not hold up an exit.

use std::sync::mpsc;

use anyhow::{Context as _, Result, anyhow};
use tokio::sync::oneshot;
use weirgate_core::{Outcome, Parcel, Record};

/// One for each record. After an error, those left `None` are sent again.
pub type Outcomes = [Option<Outcome>];

type Reply = (Vec<Option<Outcome>>, Result<()>);

pub struct Worker(mpsc::Sender<(Vec<Record>, oneshot::Sender<Reply>)>);

impl Worker {
    /// When `write` succeeds, each record that it gave no other outcome counts as delivered.
    pub fn spawn(
        name: &str,
        mut write: impl FnMut(&[Record], &mut Outcomes) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let worker = Self(jobs);
        let work = move || {
            for (records, reply) in inbox {
                let mut outcomes = vec![None; records.len()];
                let result = write(&records, &mut outcomes);
                _ = reply.send((outcomes, result));
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(work).context("cannot start a thread")?;
        Ok(worker)
    }

    pub async fn send(&self, parcel: Parcel) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        _ = self.0.send((parcel.records().to_vec(), reply));
        let (outcomes, result) = replied.await.map_err(|_| anyhow!("the writing thread panicked"))?;
        parcel.conclude(outcomes, result.is_ok());
        result
    }
}
