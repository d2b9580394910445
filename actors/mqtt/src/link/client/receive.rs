//! What the client does with each packet from the broker.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Buf;
use weirgate_core::Text;

use super::{Client, STALL};
use crate::Version;
use crate::frame::{self, Header, Reason, Welcome};
use crate::link::{AWAITS_FLOW, Message};

/// What a packet may hold besides a payload.
const MAX_OVERHEAD: usize = 256 << 10;
const URGENT_BYTES: usize = 1 << 10;
const MALFORMED: &str = "the broker sent a malformed packet";

/// The broker's DISCONNECT.
#[derive(Debug)]
pub struct Farewell(pub Reason);

impl fmt::Display for Farewell {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the broker disconnected: {}", self.0)
    }
}

impl std::error::Error for Farewell {}

/// The rest of a PUBLISH that is being read past.
pub struct Skip {
    remaining: usize,
    /// Its QoS, its packet id and what is known of it, if it is then to be delivered.
    oversize: Option<(u8, u16, Message)>,
}

enum Admission {
    Take,
    Wait,
    /// Leave it unacknowledged, and have it sent again later.
    Defer,
    Shed,
}

impl Client {
    /// Handles the whole packets at the start of `input`, and says how many bytes it has used.
    pub fn receive(&mut self, input: &[u8], now: Instant) -> Result<usize> {
        let (mut rest, max_size) = (input, self.inbox.max_size());
        self.visit.is_paused = false;
        while self.skip(&mut rest)
            && let Some(header) = Header::read(rest)?
        {
            ensure!(self.is_connected() != (header.kind() == frame::CONNACK), "the answer is not MQTT");
            let packet = rest.get(..header.size + header.body_size);
            if header.kind() != frame::PUBLISH {
                ensure!(header.body_size <= MAX_OVERHEAD, MALFORMED);
                let Some(packet) = packet else { break };
                self.control(header, packet, now)?;
                rest.advance(packet.len());
                continue;
            }
            let admission = if self.is_urgent(header, rest) { Admission::Take } else { self.admit(header.qos(), now) };
            let fits = header.body_size as u64 <= max_size.saturating_add(MAX_OVERHEAD as u64);
            match (admission, packet) {
                (Admission::Wait, _) => {
                    self.visit.is_paused = true;
                    break;
                }
                (Admission::Take, Some(packet)) if fits => {
                    self.publish(header, &packet[header.size..], now).context(MALFORMED)?;
                    rest.advance(packet.len());
                }
                (Admission::Take, None) if fits => break,
                // It may turn out to be urgent.
                (_, None) if header.body_size <= URGENT_BYTES => break,
                (admission, _) => {
                    let start = &packet.unwrap_or(rest)[header.size..];
                    if !self.begin_skip(header, start, admission)? {
                        break;
                    }
                }
            }
        }
        Ok(input.len() - rest.len())
    }

    /// Whether a message passes a full intake.
    fn is_urgent(&self, header: Header, input: &[u8]) -> bool {
        let topic = || str::from_utf8(frame::take_topic_and_id(&mut &input[header.size..], header)?.0).ok();
        self.inbox.is_full() && header.qos() == 0 && topic().is_some_and(|topic| self.inbox.has_spare_room(topic))
    }

    /// Holding the broker back is best. But it also holds back the answers to what this client sends, which may be the
    /// very thing that would make room; and QoS 0 would be dropped by the broker, uncounted.
    fn admit(&mut self, qos: u8, now: Instant) -> Admission {
        if qos > 0 && (self.visit.needs_redelivery || AWAITS_FLOW.get() && self.settings.is_persistent()) {
            return Admission::Defer;
        }
        if !self.inbox.is_full() {
            self.visit.full_since = None;
            return Admission::Take;
        }
        let is_stalled = now >= *self.visit.full_since.get_or_insert(now) + STALL;
        let must_read_on = self.outbox.is_waiting() || self.visit.is_proof_wanted || self.inbox.has_urgent();
        match qos {
            0 if is_stalled => Admission::Shed,
            _ if !is_stalled || !must_read_on => Admission::Wait,
            _ if self.settings.is_persistent() => Admission::Defer,
            _ => Admission::Shed,
        }
    }

    /// False if too little of the packet is here yet.
    fn begin_skip(&mut self, header: Header, start: &[u8], admission: Admission) -> Result<bool> {
        let mut rest = start;
        let Some((topic, id)) = frame::take_topic_and_id(&mut rest, header) else {
            ensure!(start.len() < header.body_size, MALFORMED);
            return Ok(false);
        };
        let topic = Text::from_utf8_lossy(topic);
        let mut skip = Skip { remaining: header.size + header.body_size, oversize: None };
        match admission {
            Admission::Defer => self.visit.needs_redelivery = true,
            Admission::Shed => self.shed(&topic, header.qos(), id),
            Admission::Take | Admission::Wait => {
                let properties = frame::take_properties(&mut rest, self.settings.version);
                if properties.is_none() && start.len() < MAX_OVERHEAD {
                    return Ok(false);
                }
                let oversize = Some((header.body_size - (start.len() - rest.len())) as u64);
                let properties = properties.and_then(frame::read_properties).map(Box::new);
                let (retain, is_replay) = (header.retain(), self.is_replay(header, &topic));
                let message = Message { topic, retain, is_replay, oversize, properties, ..Message::default() };
                skip.oversize = Some((header.qos(), id, message));
            }
        }
        self.visit.skipping = Some(skip);
        Ok(true)
    }

    /// True once nothing is being read past.
    fn skip(&mut self, input: &mut &[u8]) -> bool {
        let Some(skip) = &mut self.visit.skipping else { return true };
        let passed = skip.remaining.min(input.len());
        input.advance(passed);
        skip.remaining -= passed;
        let Some(finished) = self.visit.skipping.take_if(|skip| skip.remaining == 0) else { return false };
        if let Some((qos, id, message)) = finished.oversize {
            self.inbox.owe(qos, id);
            let size = message.topic.len() + message.properties.as_ref().map_or(0, |_| MAX_OVERHEAD);
            self.deliver(message, size);
        }
        true
    }

    fn shed(&mut self, topic: &str, qos: u8, id: u16) {
        self.inbox.owe(qos, id);
        let is_first = !std::mem::replace(&mut self.visit.has_reported_shed, true);
        let losers =
            self.inbox.subscribers.iter().filter(|it| it.interest.filters.iter().any(|filter| filter.matches(topic)));
        for (_, monitor) in losers.filter_map(|loser| self.users.iter().find(|(user, _)| *user == loser.user)) {
            monitor.count("shed", 1);
            if is_first {
                monitor.report("messages are being shed: the flow is held up, and the broker keeps only QoS 1 in a lasting session");
            }
        }
    }

    fn is_replay(&self, header: Header, topic: &str) -> bool {
        // Under MQTT 5 the flag is kept as published, so it is set on live messages too.
        header.retain() && (self.settings.version == Version::V3 || self.subscriptions.is_replaying(topic))
    }

    fn publish(&mut self, header: Header, mut body: &[u8], now: Instant) -> Option<()> {
        let (topic, id) = frame::take_topic_and_id(&mut body, header)?;
        let topic = str::from_utf8(topic).map_or_else(|_| Text::from_utf8_lossy(topic), Text::new);
        let properties = match frame::take_properties(&mut body, self.settings.version)? {
            [] => None,
            block => Some(Box::new(frame::read_properties(block)?)),
        };
        self.inbox.owe(header.qos(), id);
        let (retain, is_replay) = (header.retain(), self.is_replay(header, &topic));
        if is_replay || !self.echoes.cancels(&topic, body, now) {
            let (payload, is_resent) = (self.inbox.copy(body), header.is_resent());
            let message = Message { topic, payload, retain, is_replay, id, is_resent, oversize: None, properties };
            self.deliver(message, header.body_size);
        }
        Some(())
    }

    fn deliver(&mut self, message: Message, size: usize) {
        let stray = self.inbox.deliver(message, size, |interest, message| self.subscriptions.is_for(interest, message));
        let Some(Message { topic, .. }) = stray else { return self.subscriptions.message_arrived() };
        if self.is_guest {
            return self.inbox.leave_with_broker();
        }
        let mut filters = self.inbox.subscribers.iter().flat_map(|it| &it.interest.filters);
        if !filters.any(|filter| filter.matches(&topic)) {
            self.count("unsubscribed", 1);
            if !std::mem::replace(&mut self.visit.has_reported_stray, true) {
                tracing::info!(
                    "dropping messages such as {topic:?}, which {} kept for an earlier filter",
                    self.address
                );
            }
        }
    }

    fn control(&mut self, header: Header, packet: &[u8], now: Instant) -> Result<()> {
        let (mut body, version) = (&packet[header.size..], self.settings.version);
        match header.kind() {
            frame::PUBACK => {
                let id = body.try_get_u16().context(MALFORMED)?;
                let reason = if body.is_empty() { Reason::default() } else { Reason::read(body) };
                self.visit.has_progressed |= !reason.is_refusal();
                if self.outbox.answered(id, reason) {
                    (self.visit.unanswered_since, self.timeouts) = (None, 0);
                }
            }
            frame::CONNACK => {
                let welcome = Welcome::read(packet, header, version)?;
                let dialect = if version == Version::V3 { "3.1.1" } else { "5" };
                let session = format!("{} as `{}` with MQTT {dialect}", self.address, self.client_id);
                tracing::info!("connected to {session}");
                self.subscriptions.connected(session, &welcome, now);
                if !welcome.session_present {
                    self.inbox.announce_held_changed();
                }
                (self.visit.welcome, self.health_changed) = (Some(welcome), true);
            }
            frame::SUBACK | frame::UNSUBACK => {
                let id = body.try_get_u16().context(MALFORMED)?;
                frame::take_properties(&mut body, version).context(MALFORMED)?;
                let reason = Reason::of(body.first().copied().unwrap_or_default());
                if let Some(complaint) = self.subscriptions.answered(id, reason, now) {
                    self.report(&complaint);
                }
                if !self.subscriptions.is_waiting() {
                    self.inbox.announce_held_changed();
                }
                self.health_changed = true;
            }
            frame::PUBREL => self.inbox.owe_completion(body.try_get_u16().context(MALFORMED)?),
            frame::PINGRESP => {
                self.visit.pongs = self.visit.pings.min(self.visit.pongs + 1);
                self.subscriptions.pong(self.visit.pongs);
            }
            frame::DISCONNECT => return Err(Farewell(Reason::read(body)).into()),
            other => bail!("the broker sent an unexpected packet, of type {}", other >> 4),
        }
        Ok(())
    }
}
