//! Looking into a queue, and taking records out of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use weirgate_core::event::{Event, EventKind};
use weirgate_core::record::{ERROR, FAILED_IN, PARTIAL};
use weirgate_core::settings::suggest;
use weirgate_core::{Content, Record, Text, Timestamp, Value};
use weirgate_engine::RETRY_SUFFIX;
use weirgate_store::{Commit, DEAD_LETTERS, Key, MAIN_FLOW, Page, Release, Wait};

use super::{Commands, NotFound, WrongCall};

/// A multiple of three, so that the pieces' base64 can simply be joined.
const PIECE_BYTES: u64 = 3 << 18;

/// The records of a queue that meet every condition given.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, clap::Args)]
pub struct Selection {
    /// A sink's name, or the dead letters
    #[arg(default_value = DEAD_LETTERS)]
    pub queue: String,
    /// Only the record with this id; may be repeated
    #[arg(long = "id", value_name = "ID")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ids: Vec<String>,
    /// Only records that failed in this processor
    #[arg(long, value_name = "PROCESSOR")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_in: Option<String>,
    /// Only records whose reason contains this text
    #[arg(long, value_name = "TEXT")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Selection {
    fn is_everything(&self) -> bool {
        self.ids.is_empty() && self.failed_in.is_none() && self.reason.is_none()
    }

    fn matches(&self, record: &Record) -> bool {
        (self.ids.is_empty() || self.ids.contains(&record.id.to_string()))
            && self.failed_in.as_deref().is_none_or(|name| attribute(record, FAILED_IN) == name)
            && self.reason.as_deref().is_none_or(|text| attribute(record, ERROR).contains(text))
    }
}

/// Whether a queue of this name holds those of the flow, or of a workflow's step.
pub fn is_dead_letters(queue: &str) -> bool {
    queue.rsplit('/').next() == Some(DEAD_LETTERS)
}

fn attribute<'a>(record: &'a Record, name: &str) -> &'a str {
    record.attributes.get(name).and_then(Value::as_str).unwrap_or_default()
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Records {
    pub records: Vec<QueuedRecord>,
    /// The offset to go on from.
    pub next: u64,
    /// The offset that the queue's next record will get.
    pub end: u64,
}

/// It has one of the three forms of content.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct QueuedRecord {
    pub id: String,
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub attributes: Box<RawValue>,
    /// A parsed record's value, or an unparsed one's text.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "null_too")]
    pub content: Option<Box<RawValue>>,
    /// Bytes that are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_base64: Option<String>,
    /// Large content, on the agent's machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_file: Option<PathBuf>,
}

fn null_too<'de, D: serde::Deserializer<'de>>(content: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(content).map(Some)
}

impl QueuedRecord {
    pub(super) fn of(record: Record) -> Result<Self> {
        let (content, content_base64, content_file) = match record.content {
            Content::Value(value) => (Some(to_raw_value(&value)?), None, None),
            Content::Bytes(bytes) => match str::from_utf8(&bytes) {
                Ok(text) => (Some(to_raw_value(text)?), None, None),
                Err(_) => (None, Some(Value::Bytes(bytes).to_string()), None),
            },
            Content::File(claim) => (None, None, Some(std::path::absolute(claim.0.path())?)),
        };
        let attributes = to_raw_value(&Value::Map(record.attributes))?;
        Ok(Self { id: record.id.to_string(), time: record.time, attributes, content, content_base64, content_file })
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Moved {
    pub records: u64,
    /// Records that matched and stayed, by the reason.
    pub left: BTreeMap<String, u64>,
}

/// Where a record that is taken out of its queue goes.
enum Fate {
    Deleted,
    FedTo(Text),
    Stays(String),
}

impl Commands {
    /// Its key, and the offset after its last record.
    async fn find(&self, name: &str) -> Result<(Key, u64)> {
        let queues = self.store.report().await?.queues;
        match queues.iter().find(|(key, _)| key.to_string() == name) {
            Some((key, report)) => Ok((key.clone(), report.end)),
            None => {
                let status = self.status().await?;
                let known = status.queues.iter().map(|queue| queue.name.as_str());
                let is_unused = name == DEAD_LETTERS || status.flow.processors.iter().any(|it| it.name == name);
                let hint = suggest(name, known.filter(|known| *known != DEAD_LETTERS).chain([DEAD_LETTERS]));
                ensure!(
                    is_unused && (!status.running || name == DEAD_LETTERS),
                    NotFound(format!("there is no queue `{name}`; {hint}"))
                );
                Ok((Key::new(MAIN_FLOW, name), 0))
            }
        }
    }

    pub(super) async fn read(&self, selection: &Selection, mut from: u64, limit: usize) -> Result<Records> {
        let (queue, end) = self.find(&selection.queue).await?;
        let mut records = Vec::new();
        while records.is_empty() && from < end {
            let page = self.store.read(&queue, from, Wait::No).await?;
            from = if page.records.is_empty() { end } else { page.end() };
            for (offset, record) in (page.first..).zip(page.records).filter(|(_, record)| selection.matches(record)) {
                if records.len() == limit.max(1) {
                    from = offset;
                    break;
                }
                records.push(QueuedRecord::of(record)?);
            }
        }
        Ok(Records { records, next: from, end })
    }

    pub(super) async fn content(&self, selection: &Selection, from: u64, at: u64) -> Result<String> {
        let record = self.read(selection, from, 1).await?.records.pop();
        let path = record.and_then(|it| it.content_file).context("the record has left the queue")?;
        let mut file = match File::open(&path) {
            // Its reason says so, and the dead letters behind it must still come out.
            Err(_) if at == 0 && is_dead_letters(&selection.queue) && !path.exists() => return Ok(String::new()),
            opened => opened.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut piece = Vec::new();
        file.seek(SeekFrom::Start(at))?;
        file.take(PIECE_BYTES).read_to_end(&mut piece)?;
        Ok(STANDARD.encode(piece))
    }

    pub(super) async fn purge(&self, selection: &Selection) -> Result<Moved> {
        self.take_out(selection, |_| Fate::Deleted).await
    }

    pub(super) async fn retry(&self, selection: &Selection, to: Option<&str>) -> Result<Moved> {
        let (status, (queue, _)) = (self.status().await?, self.find(&selection.queue).await?);
        let names = status.flow.processors.iter().map(|processor| processor.name.as_str());
        // A stopped agent may be started with another flow, and so may a workflow's step.
        let is_running = status.running && queue.flow == MAIN_FLOW;
        let exists = |name: &str| !name.is_empty() && (!is_running || names.clone().any(|known| known == name));
        match to {
            Some(to) if !exists(to) => {
                bail!(WrongCall(format!("there is no processor `{to}`; {}", suggest(to, names))))
            }
            Some(to) if to == queue.name => {
                bail!(WrongCall(format!("those records are already waiting for `{to}`")))
            }
            None if !queue.is_dead_letters() => {
                bail!(WrongCall("say which processor gets them, with --to".into()))
            }
            _ => {}
        }
        let fate = |record: &Record| match to.unwrap_or(attribute(record, FAILED_IN)) {
            _ if record.attributes.get(PARTIAL).is_some_and(Value::is_true) && queue.is_dead_letters() => {
                Fate::Stays("they hold only a part of what arrived".into())
            }
            processor if exists(processor) => Fate::FedTo(processor.into()),
            gone => Fate::Stays(format!("the flow has no processor `{gone}`; choose one with --to")),
        };
        let moved = self.take_out(selection, fate).await;
        if let Some(engine) = &self.engine {
            engine.feed_retries().await?;
        }
        moved
    }

    /// Goes through the queue a page at a time, each in one commit. What stays goes to the back, in its order.
    async fn take_out(&self, selection: &Selection, fate: impl Fn(&Record) -> Fate) -> Result<Moved> {
        let (queue, end) = self.find(&selection.queue).await?;
        let has_reader = self.status().await?.queues.iter().any(|it| it.name == selection.queue && !it.unread);
        let refusal =
            "picking records out of a queue that is being sent would break its order; take all, or stop the agent";
        let is_being_sent = self.engine.is_some() && has_reader && !queue.is_dead_letters();
        ensure!(selection.is_everything() || !is_being_sent, WrongCall(refusal.into()));
        let (mut moved, mut from) = (Moved::default(), 0);
        if self.read(selection, 0, 1).await?.records.is_empty() {
            return Ok(moved);
        }
        while from < end {
            let mut page = self.store.read(&queue, from, Wait::No).await?;
            page.records.truncate(end.saturating_sub(page.first) as usize);
            from = if page.records.is_empty() { end } else { page.end() };
            let mut commit =
                sort_out(&queue, page, |record| selection.matches(record).then(|| fate(record)), &mut moved);
            commit.release = Some(Release { queue: queue.clone(), position: from, erase: true });
            self.store.commit(commit).await?;
        }
        Ok(moved)
    }
}

fn sort_out(queue: &Key, page: Page, fate: impl Fn(&Record) -> Option<Fate>, moved: &mut Moved) -> Commit {
    let (mut commit, now) = (Commit::default(), Timestamp::now());
    let mut purged = Event::new(EventKind::Drop, &queue.name, now, "purged");
    let mut retried = Event::new(EventKind::Replay, &queue.name, now, "retried");
    for mut record in page.records {
        let destination = match fate(&record) {
            Some(Fate::Deleted) => {
                purged.ids.push(record.id);
                moved.records += 1;
                continue;
            }
            Some(Fate::FedTo(processor)) => {
                retried.ids.push(record.id);
                moved.records += 1;
                if queue.is_dead_letters() {
                    _ = (record.attributes.remove(ERROR), record.attributes.remove(FAILED_IN));
                }
                Key { flow: queue.flow.clone(), name: processor + RETRY_SUFFIX }
            }
            Some(Fate::Stays(reason)) => {
                *moved.left.entry(reason).or_default() += 1;
                queue.clone()
            }
            None => queue.clone(),
        };
        let bytes = record.size();
        commit.append(&destination, vec![record], bytes);
    }
    commit.events.extend([purged, retried].into_iter().filter(|event| !event.ids.is_empty()));
    commit
}
