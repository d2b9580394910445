//! Moves queued records from one node into the same queue of another.
//!
//! - Records leave the sender's queue only on the receiver's answer, which follows its commit.
//! - The receiver commits, with them, the offset and id of the last. So a load that comes again is not taken twice.
//! - Content that is in a file goes in parts, and is never held in memory.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;
use weirgate_core::clock::from_micros;
use weirgate_core::content::{Assembly, Part};
use weirgate_core::event::{Event, EventKind};
use weirgate_core::stored::Stored;
use weirgate_core::{Content, Map, Record, RecordId, Text, Timestamp, Value};
use weirgate_store::{Commit, Key, MAIN_FLOW, Release, Wait};

use super::Node;
use super::mail::Ask;
use super::view::View;
use crate::commands::WrongCall;

const LOAD_BYTES: u64 = 512 << 10;
/// A commit that has waited this long for room is withdrawn.
const ROOM_PATIENCE: Duration = Duration::from_secs(10);
/// The owner of the marks in the receiver's state. No processor can have this name.
const MARKS: &str = "cluster.offloads";

/// A receiver that is only being restarted is waited for, since it may have the last load.
const TIMEOUTS_TO_RETURN: u32 = 6;

/// For each queue, the node that was last sent a load, and when. Staying with one keeps the records in order.
pub type Receivers = HashMap<Key, (String, Instant)>;

/// Consecutive records of one queue.
#[derive(Serialize, Deserialize)]
pub struct Load {
    queue: (Text, Text),
    first: u64,
    records: Vec<Packed>,
}

#[derive(Serialize, Deserialize)]
struct Packed {
    id: (u64, u64),
    time: i64,
    attributes: Stored<Map>,
    form: Form,
    content: Stored<Value>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Form {
    Parsed,
    Bytes,
    /// Such a record is alone in its load.
    Part {
        size: u64,
        at: u64,
    },
}

impl Packed {
    /// Of a file, the part from `at` on.
    fn of(record: &Record, at: u64) -> Result<Self> {
        let (form, content) = match &record.content {
            Content::Value(value) => (Form::Parsed, value.clone()),
            Content::Bytes(bytes) => (Form::Bytes, Value::Bytes(bytes.clone())),
            Content::File(claim) => {
                let (size, path) = (claim.size(), claim.0.path());
                let mut part = vec![0; size.saturating_sub(at).min(LOAD_BYTES) as usize];
                let read = claim.open().and_then(|file| file.read_exact_at(&mut part, at));
                read.with_context(|| format!("cannot read the record {} in {}", record.id, path.display()))?;
                (Form::Part { size, at }, Value::Bytes(part.into()))
            }
        };
        let (id, attributes) = ((record.id.epoch, record.id.counter), Stored(record.attributes.clone()));
        Ok(Self { id, time: record.time.as_microsecond(), attributes, form, content: Stored(content) })
    }

    fn unpack(self) -> Record {
        let content = match (self.form, self.content.0) {
            (Form::Bytes | Form::Part { .. }, Value::Bytes(bytes)) => Content::Bytes(bytes),
            (_, value) => Content::Value(value),
        };
        let id = RecordId { epoch: self.id.0, counter: self.id.1 };
        Record { id, time: from_micros(self.time), attributes: self.attributes.0, content }
    }
}

/// How many of these go in one load. The size of a record in a file keeps it apart from the others.
fn load_length(records: &[Record]) -> usize {
    let mut room = LOAD_BYTES;
    let fits = |record: &&Record| {
        let left = room.checked_sub(record.size()).filter(|_| !matches!(record.content, Content::File(_)));
        left.inspect(|left| room = *left).is_some()
    };
    records.iter().take_while(fits).count().max(1)
}

fn mark(offset: u64, id: RecordId) -> String {
    format!("1 {offset} {id}")
}

impl Node {
    /// Returns when the queue is empty, or the offload is called off.
    pub(super) async fn move_queue(&self, queue: &Key, receivers: &mut Receivers) -> Result<()> {
        while self.cluster.is_offloading() {
            let page = self.store.read_verified(queue, 0, Wait::No).await?;
            let (mut first, mut rest) = (page.first, &page.records[..]);
            if rest.is_empty() {
                break;
            }
            while !rest.is_empty() {
                let records;
                (records, rest) = rest.split_at(load_length(rest));
                if let Some(damage) = records[0].content.damage() {
                    let id = records[0].id;
                    bail!("cannot move the record {id}: {damage}; `weirgate queue purge {queue} --id {id}` drops it");
                }
                let receiver = self.place_load(queue, first, records, receivers).await?;
                first += records.len() as u64;
                let event =
                    Event::new(EventKind::Route, &queue.name, Timestamp::now(), &format!("offloaded to {receiver}"));
                let (events, release) = (
                    vec![event.of(records.iter().map(|it| it.id))],
                    Release { queue: queue.clone(), position: first, erase: true },
                );
                _ = weirgate_store::failpoint::reach("cluster.before_release");
                self.store.commit(Commit { events, release: Some(release), ..Commit::default() }).await?;
            }
        }
        Ok(())
    }

    /// Gives the node that has taken them. Only one that refuses, or is gone, is passed over.
    async fn place_load(
        &self,
        queue: &Key,
        first: u64,
        records: &[Record],
        receivers: &mut Receivers,
    ) -> Result<String> {
        let view = self.cluster.view()?;
        let (last, patience) = (receivers.get(queue), view.session.client.session_timeout() * TIMEOUTS_TO_RETURN);
        if let Some((id, _)) = last.filter(|(id, asked)| !view.present.contains_key(id) && asked.elapsed() < patience) {
            bail!("waiting for {id} to return");
        }
        let mut others: Vec<_> = view.working().map(|(id, _)| id).filter(|id| *id != self.cluster.id()).collect();
        // The same after a restart, and different for each queue.
        others.sort_by_key(|id| {
            (last.is_none_or(|last| last.0 != **id), XxHash3_64::oneshot(format!("{queue} {id}").as_bytes()))
        });
        let mut refusal = anyhow!("no other node is connected");
        for id in others {
            receivers.insert(queue.clone(), (id.clone(), Instant::now()));
            match self.send_load(&view, id, queue, first, records).await {
                Ok(()) => return Ok(id.clone()),
                Err(error) if error.is::<WrongCall>() => refusal = error.context(id.clone()),
                Err(error) => return Err(error.context(format!("cannot move the queue {queue} to {id}"))),
            }
        }
        Err(refusal.context(format!("cannot move the queue {queue}")))
    }

    async fn send_load(&self, view: &View, id: &str, queue: &Key, first: u64, records: &[Record]) -> Result<()> {
        let mut next = Some(0);
        while let Some(at) = next {
            let records = records.iter().map(|record| Packed::of(record, at)).collect::<Result<_>>()?;
            let load = Load { queue: (queue.flow.clone(), queue.name.clone()), first, records };
            next = self.cluster.ask(view, id, Ask::TakeRecords(load)).await?;
        }
        Ok(())
    }

    /// Answers where the next part must start, or nothing once all is stored. A [`WrongCall`] is a refusal.
    pub(super) async fn take_load(&self, from: &str, Load { queue, first, records }: Load) -> Result<Option<u64>> {
        let (_turn, queue) = (self.intake.lock().await, Key::new(&queue.0, &queue.1));
        let (owner, stream) = (Key::new(MAIN_FLOW, MARKS), format!("{from} {queue}"));
        let form = records.first().map(|record| record.form);
        let mut records: Vec<_> = records.into_iter().map(Packed::unpack).collect();
        let marks: Vec<_> = (first..).zip(&records).map(|(offset, record)| mark(offset, record.id)).collect();
        let taken = self.store.state(&owner).await?.get(&stream).cloned();
        let repeats =
            marks.iter().position(|mark| taken.as_deref() == Some(mark.as_bytes())).map_or(0, |last| last + 1);
        records.drain(..repeats);
        let Some((record, last)) = records.first_mut().zip(marks.last()) else { return Ok(None) };
        ensure!(!self.cluster.is_offloading(), WrongCall("it is being offloaded itself".into()));
        if let (Some(Form::Part { size, at }), Content::Bytes(bytes)) = (form, &record.content) {
            self.find_room(&queue, size).await?;
            let [sender, name] = [&stream, last].map(|text| XxHash3_64::oneshot(text.as_bytes()));
            let (part, content) = (Part { sender, name, size, at, bytes: bytes.clone() }, self.store.content());
            let end = at
                .checked_add(part.bytes.len() as u64)
                .filter(|end| *end <= size)
                .context("a part is out of bounds")?;
            match tokio::task::spawn_blocking(move || content.add_part(&part)).await? {
                Ok(Assembly::Grown) => return Ok(Some(end)),
                Ok(Assembly::EndsAt(held)) => return Ok(Some(held)),
                Ok(Assembly::Whole(content)) => record.content = content,
                Err(error) => bail!(WrongCall(error.to_string())),
            }
        }
        let bytes = records.iter().map(Record::size).sum();
        self.find_room(&queue, bytes).await?;
        let event = Event::new(EventKind::Receive, &queue.name, Timestamp::now(), &format!("offloaded from {from}"));
        let mut commit = Commit { events: vec![event.of(records.iter().map(|it| it.id))], ..Commit::default() };
        commit.append(&queue, records, bytes);
        commit.state.push((owner, (stream.into(), Some(last.clone().into()))));
        let committed = tokio::time::timeout(ROOM_PATIENCE, self.store.commit(commit)).await;
        committed.map_err(|_| WrongCall("its storage is full".into()))??;
        _ = weirgate_store::failpoint::reach("cluster.after_intake");
        self.flows.engine.feed_retries().await.map(|()| None)
    }

    /// A queue that drops its oldest records must not do so for these.
    async fn find_room(&self, queue: &Key, bytes: u64) -> Result<()> {
        let queues = self.store.report().await?.queues;
        let own = queues.iter().find(|(key, _)| key == queue).map(|(_, report)| report);
        let is_full = own.is_some_and(|it| it.records > 0 && it.max_bytes.is_some_and(|most| it.bytes + bytes > most));
        ensure!(!is_full, WrongCall("its queue is full".into()));
        Ok(())
    }
}
