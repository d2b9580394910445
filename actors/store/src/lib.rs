//! The three repositories, as actors. The first two have a thread of their own.
//!
//! *Queues* alone writes the database. *Content* keeps large bodies as files. *Provenance* reads the events
//! that were committed with the records. [`Store`] is the handle through which their messages are sent.

mod content;
mod damage;
mod database;
pub mod failpoint;
mod folder;
mod format;
mod key;
mod log;
mod messages;
mod pages;
pub mod provenance;
mod queues;
mod quota;
mod salvage;

use std::path::Path;
use std::sync::Arc;

use actix::{Actor, Addr, Arbiter, Handler, Message};
use anyhow::{Context, Result};
use tokio::sync::oneshot;
use weirgate_core::Clock;
use weirgate_core::content::ContentStore;
use weirgate_core::session::State;

use self::content::{ContentRepository, SharedVolumes, Volumes};
pub use self::folder::{DataFolder, InUse, create_private, write_atomically};
pub use self::key::{DEAD_LETTERS, Key, MAIN_FLOW};
pub use self::messages::*;
use self::provenance::Provenance;
use self::queues::Queues;
pub use self::quota::{QueueSpec, Quota, StorageSettings, WhenFull};

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::format::{Body, VERSION, decode_records, encode_records, ids_with, open};
    pub use crate::provenance::format::{decode_events, encode_events};
}

/// Declares messages that are answered, if at all, through a channel they carry: actix skips a handler whose
/// own reply future was dropped, and a commit must never be skipped.
#[macro_export]
macro_rules! one_way_messages {
    ($($message:ty),* $(,)?) => {$(
        impl actix::Message for $message {
            type Result = ();
        }
    )*};
}

#[derive(Clone)]
pub struct Store {
    queues: Addr<Queues>,
    provenance: Provenance,
    volumes: Arc<Volumes>,
    quota: Quota,
    spares_flash: bool,
    origin: u64,
    thread: actix::ArbiterHandle,
}

impl Store {
    /// With no folder, everything is kept in memory. Needs a running actix system.
    pub async fn open(folder: Option<&Path>, settings: &StorageSettings, clock: Clock) -> Result<Self> {
        let quota = Quota::new(settings, folder)?;
        let (thread, spares_flash) = (Arbiter::new().handle(), folder.is_some() && !settings.write_at_once);
        let content = ContentRepository::start_in_arbiter(&thread, |_| ContentRepository);
        let volumes = Volumes::open(folder, settings, &quota, content)?;
        let origin = folder::origin(folder);
        let (reply, opened) = oneshot::channel();
        let (folder, shared, own_clock) = (folder.map(Path::to_owned), volumes.clone(), clock.clone());
        thread.spawn_fn(move || _ = reply.send(Queues::open(folder, quota, shared, own_clock).map(Actor::start)));
        let queues = opened.await?.inspect_err(|_| _ = thread.stop())?;
        let provenance = Provenance::start(queues.clone(), volumes.clone(), clock);
        Ok(Self { queues, provenance, volumes, quota, spares_flash, origin, thread })
    }

    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    /// Added to an offset, it gives one that no earlier queue of this name has used.
    pub fn origin(&self) -> u64 {
        self.origin
    }

    pub fn content(&self) -> Arc<dyn ContentStore> {
        Arc::new(SharedVolumes(self.volumes.clone()))
    }

    /// Creates these queues where they are new, and gives each its share. Any other queue keeps what it holds.
    pub fn declare(&self, queues: Vec<Share>) {
        self.queues.do_send(Declare(queues));
    }

    /// Resolves once the commit is durable. It waits, without limit, for room and for a failing disk.
    /// Commits of one sender take effect in order only if it waits for each. Dropping the future withdraws
    /// a commit that is still waiting.
    pub async fn commit(&self, commit: Commit) -> Result<()> {
        self.ask(|reply| Submit(commit, reply)).await
    }

    /// Tries the light path for a [deliverable](Commit::is_deliverable) commit, and gives it back if a queue is behind.
    /// Once it is taken its sender may make the next, and the receiver tells when it is delivered or stored.
    pub async fn offer(&self, commit: Commit) -> Result<Result<oneshot::Receiver<()>, Box<Commit>>> {
        self.ask(|reply| Offer(commit, reply)).await
    }

    /// Makes sure that no crash sends this queue's released records again, unless the disk is failing.
    pub async fn write_releases(&self, queue: &Key) -> Result<()> {
        self.ask(|reply| WriteReleases(queue.clone(), reply)).await
    }

    /// Whether commits may gather, or take the light path.
    pub fn spares_flash(&self) -> bool {
        self.spares_flash
    }

    /// Writes part of a huge tree to a file. Nothing sees it until a commit includes what this gives back.
    pub async fn spill(&self, commit: Commit) -> Result<Spilled> {
        self.ask(|reply| Spill(commit, reply)).await
    }

    /// The next records at or after `from`. A queue has one reader that waits, and any number that do not.
    pub async fn read(&self, queue: &Key, from: u64, wait: Wait) -> Result<Page> {
        self.ask(|reply| Read { queue: queue.clone(), from, wait, reply }).await
    }

    /// The same for a reader that will use the content. A file that no longer fits its checksum cannot be opened.
    pub async fn read_verified(&self, queue: &Key, from: u64, wait: Wait) -> Result<Page> {
        let page = self.read(queue, from, wait).await?;
        self.volumes.verify(&page.records).await;
        Ok(page)
    }

    /// Follows the last batch of a finite input through the queue.
    pub fn end_stream(&self, queue: &Key) {
        self.queues.do_send(EndOfStream(queue.clone()));
    }

    pub async fn state(&self, owner: &Key) -> Result<State> {
        self.ask(|reply| LoadState(owner.clone(), reply)).await?
    }

    pub async fn report(&self) -> Result<Report> {
        self.ask(Inspect).await
    }

    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// Writes what was waiting for the next commit, and closes the database.
    pub async fn close(&self) -> Result<()> {
        let closed = self.ask(Close).await;
        self.thread.stop();
        closed
    }

    async fn ask<M, T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> M) -> Result<T>
    where
        M: Message<Result = ()> + Send + 'static,
        Queues: Handler<M> + Actor<Context = actix::Context<Queues>>,
    {
        ask(&self.queues, message).await
    }
}

async fn ask<M, T>(queues: &Addr<Queues>, message: impl FnOnce(oneshot::Sender<T>) -> M) -> Result<T>
where
    M: Message<Result = ()> + Send + 'static,
    Queues: Handler<M> + Actor<Context = actix::Context<Queues>>,
{
    let (reply, answer) = oneshot::channel();
    queues.do_send(message(reply));
    answer.await.ok().context("the store is closed, or cannot be read")
}
