//! The sending end: feeds envelopes to the link, and settles their records on the receiving agent's answer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use weirgate_core::monitor::printable;
use weirgate_core::{Context, Monitor, Outcome, Parcel, RecordId, Text};
use weirgate_net::backoff;

use super::answer_topic;
use super::format::{Answer, Envelope, Frame, Load, Trouble};
use super::packer::{Cursor, Packer, Size};
use crate::link::{self, Interest, Link, Loss, Payload, Publication, Reason, Retained, Sender, Wire};
use crate::mqtt_out::{MqttOutSettings, Parcels, RateLimit};
use crate::topic::Filter;
use crate::{Properties, Qos, stable_hash};

const ENVELOPES_IN_FLIGHT: usize = 6;
/// How long after the broker has taken all the envelopes the receiver is asked about them. It doubles with each probe.
const FIRST_PROBE: Duration = Duration::from_secs(1);
/// How often a part is offered to receivers that take turns, to find the one that has those before it.
const MAX_BOUNCES: u32 = 32;
const PROBES_BEFORE_PROBLEM: u32 = 3;
/// Room for a frame's own fields and a packet's.
const WRAPPING: usize = 80;

/// An envelope that the receiver has not answered.
struct Sent {
    /// Where the next one starts.
    end: Cursor,
    size: usize,
    was_full: bool,
    at: Instant,
}

pub struct Dispatcher {
    state: RefCell<State>,
    changed: Notify,
    listener: RefCell<Option<JoinHandle<()>>>,
}

struct State {
    topic: String,
    sender: Text,
    sink: Text,
    max_message_size: u64,
    linger: Duration,
    max_backoff: Duration,
    monitor: Monitor,
    parcels: Parcels,
    packer: Packer,
    size: Size,
    rate_limit: Option<RateLimit>,
    pass: [u8; 8],
    /// The number of the oldest envelope in `flight`, and where that starts.
    oldest: (u32, Cursor),
    flight: VecDeque<Sent>,
    /// How many may be in flight. It is one once receivers are known to take turns, so that each starts a pass.
    window: usize,
    bounces: u32,
    /// Messages that the broker has not answered.
    with_broker: usize,
    probe_at: Option<Instant>,
    /// Probes since the last answer. No envelope is added while there are any.
    probes: u32,
    /// Passes in a row that got nothing through.
    failures: u32,
    paused_until: Option<Instant>,
    lingering_since: Option<Instant>,
    /// The records below this token do not linger.
    flushed_to: u64,
    problem: Option<String>,
}

impl Dispatcher {
    /// `link` is the sink's own share, which stays with it. Call [`Self::stop`] when the sink goes.
    pub fn start(settings: &MqttOutSettings, topic: &str, link: &Link, context: &Context) -> Result<Rc<Self>> {
        let filter: Filter = answer_topic(topic).parse().map_err(anyhow::Error::msg)?;
        let answers = Link::open(&settings.connection, &context.device, &context.monitor)?.subscribe(Interest {
            name: format!("answers to {}", context.name).into(),
            filters: vec![filter],
            qos: Qos::AtMostOnce,
            retained: Retained::Never,
            max_size: 4 << 10,
            held: None,
            is_urgent: true,
        });
        let state = State {
            topic: topic.into(),
            sender: context.device.id.clone(),
            sink: context.full_name.clone(),
            max_message_size: settings.max_message_size.map_or(u64::MAX, |limit| limit.0),
            linger: settings.linger.map_or(Duration::ZERO, |linger| linger.0),
            max_backoff: settings.connection.max_backoff(),
            monitor: context.monitor.clone(),
            parcels: Parcels::default(),
            packer: Packer::default(),
            size: Size::default(),
            rate_limit: settings.rate_limit.map(|rate| RateLimit::new(rate, Instant::now())),
            pass: [0; 8],
            oldest: Default::default(),
            flight: VecDeque::new(),
            window: ENVELOPES_IN_FLIGHT,
            bounces: 0,
            with_broker: 0,
            probe_at: None,
            probes: 0,
            failures: 0,
            paused_until: None,
            lingering_since: None,
            flushed_to: 0,
            problem: None,
        };
        let dispatcher = Rc::new(Self { state: state.into(), changed: Notify::new(), listener: RefCell::default() });
        let hearer = dispatcher.clone();
        dispatcher.listener.replace(Some(tokio::task::spawn_local(async move {
            loop {
                answers.wait().await;
                answers.take_held();
                let receipt = answers.take(|message| {
                    if let Some(Ok(Frame::Answer(answer))) = Frame::read(&message.payload) {
                        hearer.state.borrow_mut().hear(answer, Instant::now());
                    }
                    true
                });
                receipt.into_iter().for_each(link::Receipt::acknowledge);
            }
        })));
        link.attach(dispatcher.clone());
        Ok(dispatcher)
    }

    pub fn stop(&self) {
        self.listener.take().inspect(|listener| listener.abort());
        self.state.borrow_mut().parcels.clear();
    }

    pub fn flush(&self) {
        let state = &mut *self.state.borrow_mut();
        state.flushed_to = state.parcels.end();
    }

    pub fn hold(&self, parcel: Parcel) {
        self.state.borrow_mut().parcels.push(parcel);
    }

    /// While the receiver is silent, records stay in the queue, where its rules apply.
    pub async fn room(&self) -> usize {
        while self.state.borrow().is_stalled() {
            self.changed.notified().await;
        }
        usize::MAX
    }
}

impl Sender for Dispatcher {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        let state = &mut *self.state.borrow_mut();
        state.parcels.drop_recalled();
        state.paused_until.take_if(|until| *until <= wire.now);
        if state.may_send(wire) && state.probe_at.take_if(|at| *at <= wire.now).is_some() {
            state.probe(wire);
        }
        let lingers_until = state.send_more(wire);
        self.changed.notify_waiters();
        let wait = state.rate_limit.as_ref().and_then(|limit| limit.allowance(wire.now).err());
        let times = [state.paused_until, state.probe_at, lingers_until, wait.map(|wait| wire.now + wait)];
        times.into_iter().flatten().filter(|time| *time > wire.now).min()
    }

    fn answered(&self, token: u64, answer: link::Answer) {
        let (state, now) = (&mut *self.state.borrow_mut(), Instant::now());
        state.with_broker -= 1;
        match answer {
            link::Answer::Accepted => {}
            link::Answer::Unheard => state.complain(format!("no agent subscribes to `{}`", state.topic)),
            link::Answer::Refused(reason) => {
                if reason.code != Reason::TOO_LARGE || !state.size.note_too_large(token as usize) {
                    state.complain(format!("the broker refuses envelopes: {reason}"));
                }
                // Those behind it are refused too, or not taken, and one new pass serves them all.
                if !state.flight.is_empty() {
                    state.start_over(true, now);
                }
            }
        }
        state.watch(now);
    }

    fn connection_lost(&self, _: &Loss) -> bool {
        let state = &mut *self.state.borrow_mut();
        state.with_broker = 0;
        if state.flight.is_empty() {
            state.start_over(false, Instant::now());
        } else {
            (state.probes, state.probe_at) = (1, Some(Instant::now()));
        }
        false
    }

    fn problem(&self) -> Option<String> {
        self.state.borrow().problem.clone()
    }
}

impl State {
    fn is_stalled(&self) -> bool {
        self.probes > 0 || self.paused_until.is_some()
    }

    fn may_send(&self, wire: &Wire) -> bool {
        wire.has_room() && self.rate_limit.as_ref().is_none_or(|limit| limit.allowance(wire.now).is_ok())
    }

    /// Gives the time until which it waits for more records.
    fn send_more(&mut self, wire: &mut Wire) -> Option<Instant> {
        let wrapping = WRAPPING + self.topic.len() + self.sender.len() + self.sink.len();
        let limit = (wire.max_packet().min(self.max_message_size) as usize).saturating_sub(wrapping);
        while !self.is_stalled() && self.flight.len() < self.window && self.may_send(wire) {
            if self.packer.cursor.token >= self.parcels.end() {
                return None;
            }
            let sizes = self.size.within(limit);
            let was_full = self.packer.has(&self.parcels, sizes.0);
            // Records gather while an envelope is under way, so a busier flow sends fuller ones.
            let linger = if self.packer.cursor.token < self.flushed_to { Duration::ZERO } else { self.linger };
            let lingers_until = *self.lingering_since.get_or_insert(wire.now) + linger;
            if !was_full && (!self.flight.is_empty() || lingers_until > wire.now) {
                return Some(lingers_until);
            }
            if self.flight.is_empty() {
                self.pass = stable_hash(0, RecordId::fresh().to_string().as_bytes()).to_le_bytes();
                self.oldest = (0, self.packer.cursor);
            }
            let filling = self.packer.fill(&mut self.parcels, sizes, limit)?;
            if self.packer.cursor.token >= self.parcels.end() {
                self.lingering_since = None;
            }
            if self.send(wire, filling.load(&mut Vec::new()), filling.size(), None) {
                self.flight.push_back(Sent { end: self.packer.cursor, size: filling.size(), was_full, at: wire.now });
                self.monitor.count("envelopes", 1);
                self.probe_at = None;
            }
        }
        None
    }

    fn probe(&mut self, wire: &mut Wire) {
        self.probes += 1;
        if self.probes > PROBES_BEFORE_PROBLEM && self.problem.is_none() {
            let (topic, answers) = (&self.topic, answer_topic(&self.topic));
            self.complain(format!("no agent answers on `{answers}`: the one that reads `{topic}` is away, held up, or may not publish there"));
        }
        // So that probes do not pile up for a receiver that is away.
        let expiry = Some(self.longest_wait().as_secs() as u32);
        self.send(wire, Load::Probe, 0, Some(&Properties { message_expiry_interval: expiry, ..Properties::default() }));
    }

    /// The broker's answer will bear `size` as its token.
    fn send(&mut self, wire: &mut Wire, load: Load, size: usize, properties: Option<&Properties>) -> bool {
        let number = self.oldest.0 + self.flight.len() as u32;
        let frame = Frame::Envelope(Envelope { sender: &self.sender, sink: &self.sink, pass: self.pass, number, load });
        let publication = Publication { topic: &self.topic, qos: Qos::AtLeastOnce, retain: false, properties };
        let sent = wire.send(size as u64, &publication, Payload::Bytes(&frame.write()), self.max_message_size);
        match &sent {
            Ok(()) => self.with_broker += 1,
            Err(reason) => {
                self.complain(format!("cannot send an envelope: {reason}"));
                self.start_over(true, wire.now);
            }
        }
        self.rate_limit.iter_mut().for_each(|limit| limit.spend(1, wire.now));
        sent.is_ok()
    }

    fn longest_wait(&self) -> Duration {
        self.max_backoff * 3 + FIRST_PROBE
    }

    /// Time counts only once the broker has everything, so a slow link is not taken for a loss.
    fn watch(&mut self, now: Instant) {
        let patience = (FIRST_PROBE * (1 << self.probes.min(16))).min(self.longest_wait());
        self.probe_at = (!self.flight.is_empty() && self.with_broker == 0).then(|| now + patience);
    }

    fn hear(&mut self, Answer { pass, next, trouble }: Answer, now: Instant) {
        if pass == self.pass && trouble == Some(Trouble::Shared) {
            self.window = 1;
            // The first of a pass is always taken, and sending it again would only repeat it to another receiver.
            if self.oldest.0 == 0 && next == 0 && self.probes == 0 {
                return;
            }
        }
        // A receiver that has restarted counts from 0 again, and its trouble is then with none of those in flight.
        let trouble = trouble.map(|trouble| if next < self.oldest.0 { Trouble::Missing } else { trouble });
        let count = next.saturating_sub(self.oldest.0) as usize;
        if pass != self.pass || self.flight.is_empty() || count > self.flight.len() {
            return;
        }
        for sent in self.flight.drain(..count) {
            (self.oldest.1.token..sent.end.token).for_each(|token| self.parcels.settle(token, Outcome::Delivered));
            (self.oldest, self.failures, self.bounces) = ((self.oldest.0 + 1, sent.end), 0, 0);
            if self.probes == 0 {
                self.size.note_answer(now - sent.at, sent.was_full);
            }
        }
        if count > 0 && self.problem.take().is_some() {
            self.monitor.set_problem(None);
        }
        let (oldest, had_stalled) = (self.oldest.1.token, self.probes > 1);
        let oldest_in_flight =
            (oldest..self.parcels.end()).find_map(|token| Some((token, self.parcels.get(token)?.id)));
        match (trouble, oldest_in_flight) {
            (None, _) if self.flight.is_empty() && had_stalled => self.start_over(false, now),
            _ if self.window == 1 && self.oldest.0 > 0 && !self.flight.is_empty() => self.start_over(false, now),
            (None, _) if count > 0 => self.probes = 0,
            (None, _) => {}
            (Some(Trouble::ResumeAt(held)), Some((_, id))) => {
                let is_behind = self.oldest.1.within.is_some_and(|(record, at)| record == id && held < at);
                self.bounces = if self.window == 1 && is_behind { (self.bounces + 1) % MAX_BOUNCES } else { 0 };
                if self.bounces == 0 {
                    self.oldest.1.within = Some((id, held));
                }
                self.start_over(false, now);
            }
            (Some(Trouble::Known), Some((token, _))) => {
                self.parcels.settle(token, Outcome::Delivered);
                self.start_over(false, now);
            }
            (Some(Trouble::Refused(reason)), Some((token, _))) => {
                self.parcels
                    .settle(token, Outcome::Failed(format!("the receiving agent refused it: {}", printable(&reason))));
                self.start_over(false, now);
            }
            (Some(Trouble::Busy(reason)), _) => {
                self.complain(format!("the receiving agent cannot take a record now: {}", printable(&reason)));
                self.start_over(true, now);
            }
            (Some(_), _) => {
                // Some brokers drop what is too large for them, or hang up on it, and say nothing.
                if let Some(lost) = self.flight.front().filter(|_| self.failures > 0) {
                    self.size.note_too_large(lost.size);
                }
                self.monitor.count("envelopes_lost", self.flight.len() as u64);
                self.start_over(true, now);
            }
        }
        self.watch(now);
    }

    /// Drops the parcels, so that all that is undecided is handed over again, in order.
    fn start_over(&mut self, has_failed: bool, now: Instant) {
        let within = if self.flight.is_empty() { self.packer.cursor.within } else { self.oldest.1.within };
        self.parcels.clear();
        self.flight.clear();
        self.packer.cursor = Cursor { token: self.parcels.end(), within };
        (self.probes, self.probe_at) = (0, None);
        if has_failed {
            self.paused_until = Some(now + backoff(self.failures, self.max_backoff));
            self.failures += 1;
        }
    }

    fn complain(&mut self, problem: String) {
        let problem = format!("{problem}; the records stay in the queue");
        if self.problem.as_ref() != Some(&problem) {
            self.monitor.report(&problem);
        }
        self.monitor.set_problem(Some(problem.clone()));
        self.problem = Some(problem);
    }
}
