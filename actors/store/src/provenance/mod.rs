//! The provenance repository: what happened to each record, and the way back to its content.
//!
//! - Each commit stores its events, and where it put its records, as one row in the same transaction.
//! - Events and delivered records have shares of their own, and are the first to go when space is short.
//! - The actor runs on the thread that opened the store, so that searching takes no time from the writer.

pub(crate) mod format;
mod id_set;
mod index;
mod lineage;
mod reader;
mod replay;
mod search;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;

use actix::{Actor, Addr, Context, Handler};
use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::{ByteSize, Clock, Period, RecordId, Text, Timestamp};

pub(crate) use self::format::{Placement, decode_events, encode_events};
pub(crate) use self::id_set::{IdSet, ranges};
pub(crate) use self::index::{Block, CREATE_TABLE, Sieve};
pub use self::lineage::{Member, Relatives};
use self::reader::Reader;
pub use self::replay::{Replay, Replayed};
pub use self::search::{Cursor, Hits, Query, StoredCopy};
use crate::content::Volumes;
use crate::queues::{Queues, WriteArrears};
use crate::{ask, one_way_messages};

/// How much of the records' history is kept. `provenance: off` is short for `enabled: false`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ProvenanceSettings {
    /// Record what happens to each record.
    pub enabled: bool,
    /// The share of `storage.max_size` for events. The default is a thirty-second of it, at most 64 MiB.
    /// Content, for `show` and `replay`, has the share `storage.archive`.
    pub max_size: Option<ByteSize>,
    /// Deletes events, and delivered records, that are older than this. By default only size limits them.
    pub max_age: Option<Period>,
}

impl Default for ProvenanceSettings {
    fn default() -> Self {
        Self { enabled: true, max_size: None, max_age: None }
    }
}

/// An event, as it happened to one record.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub kind: EventKind,
    pub processor: Text,
    pub flow_version: u64,
    /// The origin, port, destination or reason.
    pub detail: Text,
}

impl Entry {
    fn of(&Event { time, kind, ref processor, flow_version, ref detail, .. }: &Event) -> Self {
        Self { time, kind, processor: processor.clone(), flow_version, detail: detail.clone() }
    }
}

struct Repository(Reader);

impl Actor for Repository {
    type Context = Context<Self>;
}

type Running = Pin<Box<dyn Future<Output = ()>>>;

/// Work on the stored history. Jobs run side by side, a short read at a time.
struct Job(Box<dyn FnOnce(Reader) -> Running + Send>);

one_way_messages!(Job);

impl Handler<Job> for Repository {
    type Result = ();

    fn handle(&mut self, Job(job): Job, _: &mut Context<Self>) {
        actix::spawn(job(self.0.clone()));
    }
}

/// The handle on the provenance repository.
#[derive(Clone)]
pub struct Provenance {
    repository: Addr<Repository>,
    clock: Clock,
}

impl Provenance {
    pub(crate) fn start(queues: Addr<Queues>, volumes: Arc<Volumes>, clock: Clock) -> Self {
        Self { repository: Repository(Reader { queues, volumes }).start(), clock }
    }

    /// Up to `limit` hits, from the newest on or from after a cursor.
    pub async fn search(&self, query: Query, after: Option<Cursor>, limit: usize) -> Result<Hits> {
        self.run(async move |reader| reader.search(&query, after, limit).await).await
    }

    /// The record itself comes first, then its ancestors, then its descendants. Empty if it is unknown.
    pub async fn lineage(&self, id: RecordId) -> Result<Vec<Member>> {
        self.run(async move |reader| reader.lineage(id).await).await
    }

    /// What `keep` makes of the newest stored copy of each record that has one.
    pub async fn copies<T>(&self, ids: Vec<RecordId>, keep: fn(StoredCopy) -> T) -> Result<HashMap<RecordId, T>>
    where
        T: Send + 'static,
    {
        self.run(async move |reader| reader.copies(ids.into_iter().collect(), keep).await).await
    }

    pub async fn replay(&self, replay: Replay) -> Result<Replayed> {
        let clock = self.clock.clone();
        self.run(async move |reader| reader.replay(&replay, &clock).await).await
    }

    /// The retained events that name this record, as subject or as parent, oldest first.
    pub async fn events_of(&self, id: RecordId) -> Result<Vec<Event>> {
        self.run(async move |reader| {
            let mut events = Vec::new();
            reader.each_event_of([id].into_iter().collect(), |event| events.push(event)).await?;
            Ok(events)
        })
        .await
    }

    async fn run<T: Send + 'static>(&self, job: impl AsyncFnOnce(Reader) -> Result<T> + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.repository.do_send(Job(Box::new(|reader| {
            Box::pin(async move {
                _ = ask(&reader.queues, WriteArrears).await;
                _ = reply.send(job(reader).await);
            })
        })));
        answer.await.ok().context("the store is closed")?
    }
}
