//! Messages on their way out: packet ids, the window, and whom to tell of each answer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{BufRead, Read};
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;
use weirgate_core::{ByteSize, Text};

use super::aliases::{Alias, Aliases};
use super::echoes::{self, Echoes};
use super::subscriptions::Subscriptions;
use crate::frame::{PublishHead, Reason, Welcome};
use crate::{Connection, Properties, Qos, Version, properties, topic};

/// Packet ids up to this one are for messages, and the rest for subscriptions.
pub const LAST_PUBLISH_ID: u16 = 60_000;
/// No message is added to a write of this size.
pub const WRITE_BYTES: usize = 128 << 10;

pub struct Publication<'a> {
    pub topic: &'a str,
    pub qos: Qos,
    pub retain: bool,
    /// Left out under 3.1.1.
    pub properties: Option<&'a Properties>,
}

pub enum Payload<'a> {
    Bytes(&'a [u8]),
    /// Read as the socket takes it. It must give exactly this many bytes.
    Stream(Box<dyn BufRead>, u64),
}

pub enum Answer {
    /// Acknowledged, or at QoS 0 written to the socket.
    Accepted,
    /// Acknowledged by a broker that has no subscriber for it.
    Unheard,
    Refused(Reason),
}

/// How a connection ended.
pub struct Loss {
    /// The broker hung up, and did not blame its own state. A message may have been the cause.
    pub hung_up: bool,
    pub reason: Option<Reason>,
}

/// Something that has messages to send. Its methods must not use the link.
pub trait Sender {
    /// Sends what it has while the wire has room. Gives a time at which to be asked again, if it waits for one.
    fn fill(&self, wire: &mut Wire) -> Option<Instant>;

    fn answered(&self, token: u64, answer: Answer);

    /// No answer will come to what was sent. True if the cause is known and gone, so that no back-off is needed.
    fn connection_lost(&self, loss: &Loss) -> bool;

    /// What keeps it from working although the link is up.
    fn problem(&self) -> Option<String> {
        None
    }

    fn is_finished(&self) -> bool {
        false
    }
}

/// Which sender sent a message, and what it calls it.
type Ticket = (u64, u64);

#[derive(Default)]
pub struct Outbox {
    /// Each with its own number and its user's.
    senders: VecDeque<(u64, u64, Rc<dyn Sender>)>,
    attached: u64,
    /// The start of the topics that only this user may publish to.
    pub reserved: Option<(u64, Text)>,
    flight: Flight,
}

/// What has been sent on this connection.
#[derive(Default)]
struct Flight {
    /// By packet id, from the oldest that has no answer.
    tickets: VecDeque<Option<Ticket>>,
    /// The oldest packet id, less one.
    oldest: usize,
    unanswered: usize,
    /// QoS 0 messages that are not written yet.
    unwritten: Vec<Ticket>,
    stream: Option<std::io::Take<Box<dyn BufRead>>>,
    aliases: Aliases,
    last_topic: Text,
    last_terms: Option<(u64, Qos, bool)>,
}

/// A sender's access to the connection.
pub struct Wire<'a> {
    pub now: Instant,
    line: Line<'a>,
    proof_wanted: bool,
    flight: &'a mut Flight,
    sender: u64,
    forbidden: Option<&'a str>,
}

impl Wire<'_> {
    pub fn has_room(&self) -> bool {
        let window = usize::from(self.line.welcome.window.min(self.line.settings.max_in_flight.get()));
        let Flight { tickets, unanswered, stream, .. } = &*self.flight;
        self.line.out.len() < WRITE_BYTES
            && *unanswered < window
            && tickets.len() < LAST_PUBLISH_ID.into()
            && stream.is_none()
    }

    /// Whether this connection has answered a ping. If not, one is sent, and the sender is asked again afterwards.
    pub fn is_proven(&mut self) -> bool {
        self.proof_wanted |= !self.line.proven;
        self.line.proven
    }

    pub fn can_retain(&self) -> bool {
        self.line.welcome.can_retain
    }

    pub fn max_packet(&self) -> u64 {
        self.line.welcome.max_packet
    }

    pub fn max_qos(&self) -> Qos {
        self.line.welcome.max_qos
    }

    /// Sends a message, with no more QoS or retaining than the broker offers. Its answer will bear `token`.
    /// The error says why this broker can never take it.
    pub fn send(
        &mut self,
        token: u64,
        publication: &Publication,
        mut payload: Payload,
        limit: u64,
    ) -> Result<(), String> {
        let Publication { topic, properties, .. } = *publication;
        topic::check_name(topic).map_err(|fault| format!("the topic {:?} {fault}", abridged(topic)))?;
        if let Some(prefix) = self.forbidden.filter(|prefix| topic.starts_with(prefix)) {
            return Err(format!("the topics under `{prefix}` are reserved for fleet control"));
        }
        properties.map_or(Ok(()), properties::check)?;
        let (qos, retain) = (publication.qos.min(self.max_qos()), publication.retain && self.can_retain());
        let (sample, size) = match &mut payload {
            Payload::Bytes(bytes) => (*bytes, bytes.len() as u64),
            Payload::Stream(reader, size) => (reader.fill_buf().map_err(|error| error.to_string())?, *size),
        };
        if size > limit {
            return Err(format!("the message has {size} bytes, over the `max_message_size` of {}", ByteSize(limit)));
        }
        let (flight, start) = (&mut *self.flight, self.line.out.len());
        let id = ((flight.oldest + flight.tickets.len()) % usize::from(LAST_PUBLISH_ID) + 1) as u16;
        let uses_aliases = self.line.settings.metered && self.line.settings.version == Version::V5;
        let alias = uses_aliases.then(|| flight.aliases.find(topic, self.line.welcome.aliases)).flatten();
        let aliased = alias.as_ref().map(|(Alias::New(alias) | Alias::Known(alias))| Properties {
            topic_alias: Some(*alias),
            ..properties.cloned().unwrap_or_default()
        });
        let head = PublishHead {
            topic: if matches!(alias, Some(Alias::Known(_))) { "" } else { topic },
            id: (qos == Qos::AtLeastOnce).then_some(id),
            retain,
            properties: aliased.as_ref().or(properties),
        };
        let packet_size =
            head.write(self.line.out, self.line.settings.version, size).map_err(|error| error.to_string())?;
        if packet_size > self.line.welcome.max_packet {
            self.line.out.truncate(start);
            let most = ByteSize(self.line.welcome.max_packet);
            return Err(format!("the packet has {packet_size} bytes, over the broker's limit of {most}"));
        }
        if let Some(Alias::New(alias)) = alias {
            flight.aliases.keep(topic, alias);
        }
        if !self.line.settings.receive_own && self.line.subscriptions.echoes(topic) {
            self.line.echoes.expect(echoes::fingerprint(topic, sample, size), self.now);
        }
        match payload {
            Payload::Bytes(bytes) => self.line.out.extend_from_slice(bytes),
            Payload::Stream(reader, size) => flight.stream = Some(reader.take(size)),
        }
        if qos == Qos::AtLeastOnce {
            flight.tickets.push_back(Some((self.sender, token)));
            flight.unanswered += 1;
        } else {
            flight.unwritten.push((self.sender, token));
        }
        flight.last_topic.clear();
        flight.last_topic.push_str(topic);
        flight.last_terms = Some((size, qos, retain));
        Ok(())
    }
}

fn abridged(topic: &str) -> &str {
    &topic[..topic.floor_char_boundary(120)]
}

/// All of a [`Wire`] that the outbox does not own.
pub struct Line<'a> {
    pub out: &'a mut Vec<u8>,
    pub settings: &'a Connection,
    pub welcome: &'a Welcome,
    pub subscriptions: &'a Subscriptions,
    pub echoes: &'a mut Echoes,
    pub proven: bool,
}

impl Outbox {
    pub fn attach(&mut self, user: u64, sender: Rc<dyn Sender>) {
        self.attached += 1;
        self.senders.retain(|(.., sender)| !sender.is_finished());
        self.senders.push_back((self.attached, user, sender));
    }

    pub fn detach(&mut self, user: u64) {
        self.senders.retain(|(_, owner, _)| *owner != user);
    }

    pub fn problem(&self, user: u64) -> Option<String> {
        self.senders.iter().filter(|(_, owner, _)| *owner == user).find_map(|(.., sender)| sender.problem())
    }

    /// Lets the senders take turns. Gives the time at which one wants another, and whether one wants a ping.
    pub fn fill<'a>(&'a mut self, line: Line<'a>, now: Instant) -> (Option<Instant>, bool) {
        let before = line.out.len();
        let mut wire = Wire { now, line, proof_wanted: false, flight: &mut self.flight, sender: 0, forbidden: None };
        let turns = self.senders.iter().filter_map(|(number, user, sender)| {
            wire.sender = *number;
            wire.forbidden = self.reserved.as_ref().filter(|(owner, _)| owner != user).map(|it| it.1.as_str());
            sender.fill(&mut wire)
        });
        let again = turns.min();
        if wire.line.out.len() > before && !wire.has_room() {
            self.senders.rotate_left(1);
        }
        (again, wire.proof_wanted)
    }

    /// Adds more of a streamed payload. True while it is unfinished, and so nothing else may be written.
    pub fn continue_stream(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        let Some(stream) = &mut self.flight.stream else { return Ok(false) };
        let wanted = stream.limit().min(WRITE_BYTES.saturating_sub(out.len()) as u64);
        let read = stream.take(wanted).read_to_end(out).context("cannot read a record's content")?;
        ensure!(read as u64 == wanted, "a record's content is shorter than it was");
        self.flight.stream.take_if(|stream| stream.limit() == 0);
        Ok(self.is_streaming())
    }

    pub fn is_streaming(&self) -> bool {
        self.flight.stream.is_some()
    }

    pub fn is_waiting(&self) -> bool {
        self.flight.unanswered > 0
    }

    /// Takes a PUBACK. True if it was for the oldest message.
    pub fn answered(&mut self, id: u16, reason: Reason) -> bool {
        let (flight, ids) = (&mut self.flight, usize::from(LAST_PUBLISH_ID));
        let at = (usize::from(id) + ids - 1 - flight.oldest) % ids;
        let slot = flight.tickets.get_mut(at).filter(|_| (1..=LAST_PUBLISH_ID).contains(&id));
        let Some(ticket) = slot.and_then(Option::take) else { return false };
        flight.unanswered -= 1;
        while flight.tickets.front() == Some(&None) {
            flight.tickets.pop_front();
            flight.oldest = (flight.oldest + 1) % ids;
        }
        let answer = match reason.code {
            Reason::NO_SUBSCRIBERS => Answer::Unheard,
            _ if reason.is_refusal() => Answer::Refused(reason),
            _ => Answer::Accepted,
        };
        self.tell(ticket, answer);
        at == 0
    }

    pub fn all_written(&mut self) {
        if !self.is_streaming() {
            std::mem::take(&mut self.flight.unwritten)
                .into_iter()
                .for_each(|ticket| self.tell(ticket, Answer::Accepted));
        }
    }

    /// The last message sent, if the broker has not shown that it took it.
    pub fn last_unanswered(&self) -> Option<String> {
        let (size, qos, retain) =
            self.flight.last_terms.filter(|(_, qos, _)| self.is_waiting() || *qos == Qos::AtMostOnce)?;
        let (topic, retained) = (abridged(&self.flight.last_topic), if retain { ", retained" } else { "" });
        Some(format!("PUBLISH to `{topic}` ({size} bytes, QoS {}{retained})", u8::from(qos)))
    }

    /// True if a sender knows the cause.
    pub fn connection_lost(&mut self, loss: &Loss) -> bool {
        self.flight = Flight::default();
        self.senders.iter().filter(|(.., sender)| sender.connection_lost(loss)).count() > 0
    }

    fn tell(&self, (number, token): Ticket, answer: Answer) {
        if let Some((.., sender)) = self.senders.iter().find(|(it, ..)| *it == number) {
            sender.answered(token, answer);
        }
    }
}

/// The sender behind [`super::Link::publish`].
pub struct Single {
    pub unsent: Cell<Option<(String, Vec<u8>)>>,
    pub properties: Option<Properties>,
    pub qos: Qos,
    pub retain: bool,
    pub answer: RefCell<Option<oneshot::Sender<Result<(), String>>>>,
}

impl Single {
    fn finish(&self, result: Result<(), String>) {
        self.answer.take().map(|answer| answer.send(result));
    }
}

impl Sender for Single {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        if wire.has_room() && !self.is_finished() {
            let ((topic, payload), properties) = (self.unsent.take()?, &self.properties);
            let publication =
                Publication { topic: &topic, qos: self.qos, retain: self.retain, properties: properties.as_ref() };
            if let Err(reason) = wire.send(0, &publication, Payload::Bytes(&payload), u64::MAX) {
                self.finish(Err(reason));
            }
        }
        None
    }

    fn answered(&self, _: u64, answer: Answer) {
        self.finish(if let Answer::Refused(reason) = answer {
            Err(format!("the broker refused it: {reason}"))
        } else {
            Ok(())
        });
    }

    fn connection_lost(&self, _: &Loss) -> bool {
        self.finish(Err("the connection was lost".into()));
        false
    }

    fn is_finished(&self) -> bool {
        self.answer.borrow().as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}
