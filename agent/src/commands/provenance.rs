//! Searching the provenance, following a record through it, and sending records again.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use weirgate_core::event::EventKind;
use weirgate_core::settings::{Scope, suggest};
use weirgate_core::{Content, Expression, Period, RecordId, Text, Timestamp};
use weirgate_engine::RETRY_SUFFIX;
use weirgate_store::Key;
use weirgate_store::provenance::{Cursor, Entry, Member, Provenance, Query, Replay, StoredCopy};

use super::{Commands, NotFound, QueuedRecord, WrongCall};
use crate::logging::beginning;

pub const MAX_HITS: usize = 1000;
const PREVIEW_BYTES: u64 = 200;
/// How much of a large record's file is shown.
const FILE_START_BYTES: u64 = 4096;

/// The events that meet every condition given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// Only the records with these ids
    #[arg(value_name = "ID")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub id: Vec<String>,
    /// From this time on: 2027-01-04T02:00:00Z, or how long ago, as in 15m
    #[arg(
        long,
        value_name = "TIME",
        help = "From this time on: 02:00, '2027-01-04 02:00', or how long ago, as in 15m"
    )]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// Before this time
    #[arg(long, value_name = "TIME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    /// Only what happened in this processor
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processor: Option<Text>,
    /// Only these kinds: create, receive, fetch, fork, join, clone, modify, route, drop, send, expire, replay
    #[arg(long, value_delimiter = ',', value_parser = kind_named)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kind: Vec<EventKind>,
    /// Only events whose origin, port, destination or reason contains this text
    #[arg(long, value_name = "TEXT")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// Only records with this attribute, as NAME=VALUE; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attr: Vec<String>,
    /// Only records for which this expression is true, as in temp > 20
    #[arg(long, value_name = "EXPRESSION")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
}

fn kind_named(name: &str) -> Result<EventKind, serde::de::value::Error> {
    EventKind::deserialize(name.into_deserializer())
}

fn wrong(message: String) -> anyhow::Error {
    WrongCall(message.replace('\n', "; ")).into()
}

fn time(text: &str) -> Result<Timestamp> {
    let ago = || Timestamp::now().checked_sub(text.parse::<Period>().ok()?.0).ok();
    let help = "write it like 2027-01-04T02:00:00Z, or say how long ago, as in 15m";
    text.parse().ok().or_else(ago).ok_or_else(|| wrong(format!("`{text}` is no time; {help}")))
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Found {
    /// Newest first.
    pub events: Vec<Hit>,
    /// Give this as `after` to go on. A long search answers early, so there may be more even after a short page.
    pub next: Option<String>,
    /// The nodes of a cluster that were not searched, each with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Hit {
    pub id: String,
    #[serde(flatten)]
    pub event: Entry,
    /// The start of the record's content as it was stored, if it still is.
    pub preview: Option<String>,
    /// In a cluster, the node on which it happened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Where its node's search goes on after it. Only nodes tell each other that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub cursor: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Lineage {
    /// The record itself, then its ancestors, then its descendants.
    pub records: Vec<Relative>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Relative {
    pub id: String,
    pub events: Vec<Entry>,
    /// The first few of `parent_count`.
    pub parents: Vec<String>,
    pub parent_count: u64,
    /// The first few of `child_count`.
    pub children: Vec<String>,
    pub child_count: u64,
    /// The queue that it has yet to leave.
    pub waiting_in: Option<String>,
    pub preview: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Shown {
    pub events: Vec<Entry>,
    /// As it was stored. Absent if it never reached a queue, or has left the archive.
    pub record: Option<QueuedRecord>,
    /// The queue that stored it.
    pub queue: Option<String>,
    /// It has not left that queue yet.
    pub waiting: bool,
    /// The start of content that is in a file.
    pub content_start: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Replayed {
    pub records: u64,
    /// The first few of the new ids.
    pub ids: Vec<String>,
    /// Records that matched and were not replayed, by the reason.
    pub left: BTreeMap<String, u64>,
    /// The nodes of a cluster that had no part in it, each with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
}

fn start_of(content: &Content, bytes: u64) -> String {
    let mut start = Vec::new();
    // What cannot be read shows as empty; `show` names the file.
    _ = content.reader().and_then(|reader| reader.take(bytes + 1).read_to_end(&mut start));
    beginning(&String::from_utf8_lossy(&start), bytes as usize)
}

fn texts(ids: &[RecordId]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

impl Commands {
    fn provenance(&self) -> Result<&Provenance> {
        let is_off = self.engine.is_some() && !self.store.quota().keeps_provenance();
        ensure!(!is_off, WrongCall("provenance is off in agent.yaml".into()));
        Ok(self.store.provenance())
    }

    fn query(&self, filter: &Filter) -> Result<Query> {
        let attribute = |pair: &String| match pair.split_once('=') {
            Some((name, value)) => Ok((name.strip_prefix("attr.").unwrap_or(name).into(), value.into())),
            None => Err(wrong(format!("`{pair}` is not an attribute and its value; write it like topic=sensors/a"))),
        };
        let scope = self.flows.as_ref().map_or_else(Scope::default, |flows| Scope::new(&flows.config.device()));
        let condition = scope.enter(|| filter.when.as_deref().map(str::parse::<Expression>)).0;
        let query = Query {
            ids: filter.id.iter().map(|id| id.trim().parse().map_err(wrong)).collect::<Result<_>>()?,
            since: filter.since.as_deref().map(time).transpose()?,
            until: filter.until.as_deref().map(time).transpose()?,
            processor: filter.processor.clone(),
            kinds: filter.kind.clone(),
            detail: filter.detail.clone(),
            attributes: filter.attr.iter().map(attribute).collect::<Result<_>>()?,
            condition: condition.transpose().map_err(wrong)?.map(Arc::new),
        };
        if let Some((since, until)) = query.since.zip(query.until) {
            ensure!(since < until, WrongCall(format!("`since` ({since}) is not before `until` ({until})")));
        }
        Ok(query)
    }

    pub(super) async fn search(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Found> {
        let (provenance, after) = (self.provenance()?, after.map(str::parse).transpose().map_err(wrong)?);
        let found = provenance.search(self.query(filter)?, after, limit.clamp(1, MAX_HITS)).await?;
        let ids = found.hits.iter().map(|(id, ..)| *id).collect();
        let previews = provenance.copies(ids, |copy| start_of(&copy.record.content, PREVIEW_BYTES)).await?;
        let is_node = self.flows.as_ref().is_some_and(|flows| flows.config.cluster_name().is_some());
        let hit = |(id, event, cursor): (RecordId, _, Cursor)| {
            let (preview, cursor) = (previews.get(&id).cloned(), is_node.then(|| cursor.to_string()));
            Hit { id: id.to_string(), event, preview, node: None, cursor }
        };
        Ok(Found {
            events: found.hits.into_iter().map(hit).collect(),
            next: found.next.map(|next| next.to_string()),
            missing: Vec::new(),
        })
    }

    async fn family(&self, id: &str) -> Result<Vec<Member>> {
        let family = self.provenance()?.lineage(id.trim().parse().map_err(wrong)?).await?;
        let unknown = format!("nothing is known of {id}: it is another agent's, or older than what is retained");
        ensure!(!family.is_empty(), NotFound(unknown));
        Ok(family)
    }

    pub(super) async fn lineage(&self, id: &str) -> Result<Lineage> {
        let family = self.family(id).await?;
        let describe = |copy: StoredCopy| {
            (copy.is_waiting.then(|| copy.queue.to_string()), Some(start_of(&copy.record.content, PREVIEW_BYTES)))
        };
        let mut copies = self.provenance()?.copies(family.iter().map(|member| member.id).collect(), describe).await?;
        let relative = |Member { id, events, parents, children }| {
            let (waiting_in, preview) = copies.remove(&id).unwrap_or_default();
            Relative {
                id: id.to_string(),
                events,
                parents: texts(&parents.named),
                parent_count: parents.count,
                children: texts(&children.named),
                child_count: children.count,
                waiting_in,
                preview,
            }
        };
        Ok(Lineage { records: family.into_iter().map(relative).collect() })
    }

    pub(super) async fn show(&self, id: &str) -> Result<Shown> {
        let Member { id, events, .. } = self.family(id).await?.swap_remove(0);
        let copy = self.provenance()?.copies(vec![id], |copy| copy).await?.remove(&id);
        let file = copy.as_ref().map(|copy| &copy.record.content).filter(|it| matches!(it, Content::File(_)));
        Ok(Shown {
            events,
            content_start: file.map(|file| start_of(file, FILE_START_BYTES)),
            queue: copy.as_ref().map(|copy| copy.queue.to_string()),
            waiting: copy.as_ref().is_some_and(|copy| copy.is_waiting),
            record: copy.map(|copy| QueuedRecord::of(copy.record)).transpose()?,
        })
    }

    pub(super) async fn replay(&self, filter: &Filter, to: Option<&str>, is_dry_run: bool) -> Result<Replayed> {
        let refusal = "say which records to replay: by id, time, processor, attribute or content";
        ensure!(*filter != Filter::default(), WrongCall(refusal.into()));
        let mut query = self.query(filter)?;
        if query.kinds.is_empty() {
            query.kinds.push(EventKind::Send);
            query
                .kinds
                .extend((!query.ids.is_empty()).then_some([EventKind::Expire, EventKind::Drop]).iter().flatten());
        }
        let status = self.status().await?;
        let names: Vec<_> = status.flow.processors.into_iter().map(|processor| processor.name).collect();
        // A stopped agent may be started with another flow.
        if let Some(to) = to.filter(|to| status.running && !names.iter().any(|name| name == to)) {
            return Err(wrong(format!(
                "there is no processor `{to}`; {}",
                suggest(to, names.iter().map(Text::as_str))
            )));
        }
        let to = to.map(Text::from);
        let destination = Box::new(move |from: &Key| match to.as_ref().unwrap_or(&from.name) {
            gone if status.running && !names.contains(gone) => {
                Err(format!("the flow has no processor `{gone}`; choose one with --to"))
            }
            name => Ok(Key { flow: from.flow.clone(), name: name.clone() + RETRY_SUFFIX }),
        });
        let replay = Replay { query, destination, flow_version: status.flow.flow_version, is_dry_run };
        let replayed = self.provenance()?.replay(replay).await;
        if let Some(engine) = self.engine.as_ref().filter(|_| !is_dry_run) {
            engine.feed_retries().await?;
        }
        replayed.map(|done| Replayed {
            records: done.records,
            ids: texts(&done.ids),
            left: done.left,
            missing: Vec::new(),
        })
    }
}
