//! The receiving end: turns envelopes into records, and answers each after its commit.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use weirgate_core::content::{Assembly, Part};
use weirgate_core::monitor::printable;
use weirgate_core::{Map, Monitor, Port, Record, Session, Text};

use super::answers::Answers;
use super::format::{Answer, Envelope, Frame, Load, Trouble, read_block};
use super::marks::Marks;
use crate::link::{Link, Message, Waker};
use crate::{properties, stable_hash};

/// Past this all are forgotten, which costs each sender that is in the middle of a pass a new one.
const MAX_PASSES: usize = 65_536;
const MAX_NAME_BYTES: usize = 512;

pub struct Unpacker {
    /// What to answer each stream. It runs ahead of the commits, and goes with the source if one fails.
    passes: HashMap<u64, Answer>,
    answers: Rc<Answers>,
    link: Waker,
    part: Option<Arrived>,
    /// Otherwise any client could pass its records off as coming from a topic that the broker denies it.
    trusts_topics: bool,
    is_shared: bool,
}

/// One sink of one agent, on one topic.
struct Stream {
    key: u64,
    topic: Text,
    origin: String,
}

/// A part that is still to be written.
struct Arrived {
    stream: Stream,
    offset: u64,
    record: Record,
    size: u64,
    at: u64,
    bytes: Bytes,
}

impl Unpacker {
    pub fn new(link: &Link, monitor: &Monitor, trusts_topics: bool, is_shared: bool) -> Self {
        let answers = Rc::new(Answers::new(monitor.clone()));
        link.attach(answers.clone());
        Self { passes: HashMap::new(), answers, link: link.waker(), part: None, trusts_topics, is_shared }
    }

    /// False if the message is no envelope. `captured` gives the attributes that the filter takes from its topic.
    pub fn take(
        &mut self,
        session: &mut Session,
        broker: &str,
        message: &Message,
        captured: impl FnOnce() -> Map,
    ) -> bool {
        let Some(frame) = Frame::read(&message.payload) else { return false };
        let opened = frame.and_then(|frame| match frame {
            Frame::Envelope(envelope) => self.open(session, broker, &message.topic, &envelope, &captured()),
            // A wide filter also brings the answers that are meant for others.
            Frame::Answer(_) => Ok(()),
        });
        if let Err(error) = opened {
            session.count("unreadable_envelopes", 1);
            session.report(format_args!(
                "cannot read an envelope on `{}`, so its sender keeps it: {error:#}",
                message.topic
            ));
        }
        true
    }

    /// [`Self::write_part`] must come before the next message.
    pub fn has_part(&self) -> bool {
        self.part.is_some()
    }

    pub async fn write_part(&mut self, session: &mut Session) -> Result<()> {
        let Some(Arrived { stream, offset, record, size, at, bytes }) = self.part.take() else { return Ok(()) };
        let name = stable_hash(size, record.id.to_string().as_bytes());
        let (importer, part) = (session.context().importer.clone(), Part { sender: stream.key, name, size, at, bytes });
        let trouble = match tokio::task::spawn_blocking(move || importer.add_part(&part)).await? {
            Ok(Assembly::Grown) => None,
            Ok(Assembly::EndsAt(held)) => Some(Trouble::ResumeAt(held)),
            Ok(Assembly::Whole(content)) => {
                receive(session, &stream, vec![(offset, Record { content, ..record })]);
                None
            }
            Err(error) => {
                session.report(format_args!("cannot take a record from {}: {error}", stream.origin));
                let trouble = if error.kind() == ErrorKind::FileTooLarge { Trouble::Refused } else { Trouble::Busy };
                Some(trouble(error.to_string()))
            }
        };
        self.advance(&stream, trouble);
        self.answer(session, stream);
        Ok(())
    }

    fn open(
        &mut self,
        session: &mut Session,
        broker: &str,
        topic: &Text,
        envelope: &Envelope,
        captured: &Map,
    ) -> Result<()> {
        let Envelope { sender, sink, pass, number, load } = envelope;
        ensure!(sender.len().max(sink.len()) <= MAX_NAME_BYTES, "its sender's name is too long");
        let key = stable_hash(0, format!("{topic}\0{sender}\0{sink}").as_bytes());
        let stream = Stream { key, topic: topic.clone(), origin: format!("{} through {broker}", printable(sender)) };
        if self.passes.len() >= MAX_PASSES {
            self.passes.clear();
        }
        let fresh = Answer { pass: *pass, next: 0, trouble: None };
        let state = self.passes.entry(key).or_insert(fresh.clone());
        if state.pass != *pass {
            *state = fresh;
        }
        let trusts_topics = self.trusts_topics;
        let adorn = |attributes: &mut Map| {
            if !trusts_topics && let Some(claimed) = attributes.remove(properties::TOPIC) {
                attributes.insert("original_topic", claimed);
            }
            for (name, value) in captured.entries() {
                if !properties::ATTRIBUTES.contains(&name.as_str()) || attributes.get(name).is_none() {
                    attributes.insert(name, value.clone());
                }
            }
            attributes.insert("envelope_topic", topic.as_str());
            attributes.insert("sender", *sender);
        };
        match (number.cmp(&state.next), load) {
            _ if state.trouble.is_some() => {}
            (Ordering::Greater, _) if self.is_shared => state.trouble = Some(Trouble::Shared),
            (Ordering::Greater, _) => state.trouble = Some(Trouble::Missing),
            (Ordering::Less, _) | (_, Load::Probe) => {}
            (_, Load::Records(block)) => {
                receive(session, &stream, read_block(block, adorn)?);
                self.advance(&stream, None);
            }
            (_, Load::Part { record, size, at, bytes }) => {
                let (offset, record) = read_block(record, adorn)?.pop().context("a part names no record")?;
                if !Marks::of(key, session).is_repeat(offset, record.id) {
                    self.part = Some(Arrived { stream, offset, record, size: *size, at: *at, bytes: bytes.unpack()? });
                    return Ok(());
                }
                session.count("repeats", 1);
                self.advance(&stream, Some(Trouble::Known));
            }
        }
        self.answer(session, stream);
        Ok(())
    }

    fn advance(&mut self, stream: &Stream, trouble: Option<Trouble>) {
        if let Some(state) = self.passes.get_mut(&stream.key) {
            state.next = state.next.saturating_add(trouble.is_none().into());
            state.trouble = trouble;
        }
    }

    fn answer(&self, session: &mut Session, stream: Stream) {
        let Some(answer) = self.passes.get(&stream.key).cloned() else { return };
        let (answers, link) = (self.answers.clone(), self.link.clone());
        session.acknowledge_after_commit(move || {
            answers.add(stream.key, &stream.topic, answer);
            link.wake();
        });
    }
}

/// Emits those that are no repeats.
fn receive(session: &mut Session, stream: &Stream, records: Vec<(u64, Record)>) {
    let (mut marks, mut repeats, count) = (Marks::of(stream.key, session), 0, records.len() as u64);
    for (offset, record) in records {
        if marks.is_repeat(offset, record.id) {
            repeats += 1;
            continue;
        }
        marks.note(offset, record.id);
        let record = session.take_over(&stream.origin, record);
        session.emit(record, Port::SUCCESS);
    }
    if repeats > 0 {
        session.count("repeats", repeats);
    }
    if repeats < count {
        marks.store(stream.key, session);
    }
}
