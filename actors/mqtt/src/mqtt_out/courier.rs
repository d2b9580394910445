//! Holds a sink's parcels, feeds their records to the link, and settles each on the broker's answer.
//!
//! A refusal fails a record only once the broker has accepted a later one. Until then the cause may be a setting or
//! a permission that is wrong for all, and the backlog must wait for it to be put right.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirgate_core::{Clock, Context, Monitor, Outcome, Parcel, Record};

use super::MqttOutSettings;
use super::compose::Composer;
use super::suspicion::{Suspicion, Trial};
use crate::link::{Answer, Loss, Reason, Sender, Wire, backoff};

/// Reason codes that can only be about the message itself: too large, and not the UTF-8 that it claims to be.
const ABOUT_THE_MESSAGE: [u8; 2] = [Reason::TOO_LARGE, 0x99];
/// Reason codes that give no cause, so the record gets a second try.
const VAGUE: [u8; 2] = [0x80, 0x83];

pub struct Courier {
    state: RefCell<State>,
    /// Told when nothing is left to send, or nothing awaits an answer.
    idle: Notify,
}

struct State {
    composer: Composer,
    monitor: Monitor,
    clock: Clock,
    parcels: Parcels,
    /// The token of the next record to send.
    next: u64,
    in_flight: usize,
    /// How many records may be in flight. It is 1 after a loss, and grows with each answer.
    window: usize,
    suspicion: Suspicion,
    refused: Vec<(u64, Reason)>,
    /// The rounds in a row that ended with refusals, and when the next may start.
    retries: u32,
    paused_until: Option<Instant>,
    max_backoff: Duration,
    problem: Option<String>,
    unheard: u64,
    is_closing: bool,
}

/// Records are numbered as they are handed over, and a number is never used again.
#[derive(Default)]
struct Parcels {
    held: VecDeque<Held>,
    end: u64,
}

struct Held {
    first: u64,
    parcel: Parcel,
    decided: Vec<bool>,
    undecided: usize,
}

impl Parcels {
    fn find(&self, token: u64) -> Option<(usize, usize)> {
        let at = self.held.partition_point(|held| held.first <= token).checked_sub(1)?;
        let index = (token - self.held[at].first) as usize;
        (self.held[at].decided.get(index) == Some(&false)).then_some((at, index))
    }

    fn get(&self, token: u64) -> Option<&Record> {
        self.find(token).map(|(at, index)| &self.held[at].parcel.records()[index])
    }

    fn undecided(&self) -> impl Iterator<Item = u64> {
        self.held.iter().flat_map(|held| {
            (held.first..).zip(&held.decided).filter(|(_, decided)| !**decided).map(|(token, _)| token)
        })
    }

    fn settle(&mut self, token: u64, outcome: Outcome) {
        let Some((at, index)) = self.find(token) else { return };
        let held = &mut self.held[at];
        held.parcel.settle(index, outcome);
        (held.decided[index], held.undecided) = (true, held.undecided - 1);
        if held.undecided == 0 {
            self.held.remove(at);
        }
    }
}

impl Courier {
    pub fn new(settings: Arc<MqttOutSettings>, context: &Context) -> Self {
        let state = State {
            max_backoff: settings.connection.max_backoff.0,
            composer: Composer::new(settings, context),
            monitor: context.monitor.clone(),
            clock: context.clock.clone(),
            parcels: Parcels::default(),
            next: 0,
            in_flight: 0,
            window: usize::MAX,
            suspicion: Suspicion::default(),
            refused: Vec::new(),
            retries: 0,
            paused_until: None,
            problem: None,
            unheard: 0,
            is_closing: false,
        };
        Self { state: RefCell::new(state), idle: Notify::new() }
    }

    pub fn hold(&self, parcel: Parcel) {
        let (parcels, count) = (&mut self.state.borrow_mut().parcels, parcel.records().len());
        if count > 0 {
            parcels.held.push_back(Held { first: parcels.end, parcel, decided: vec![false; count], undecided: count });
            parcels.end += count as u64;
        }
    }

    /// Waits until more records would be sent at once, or are needed as witnesses.
    pub async fn all_sent(&self) {
        self.until(|state| state.next == state.parcels.end || state.window == 1 && state.parcels.end - state.next < 2)
            .await;
    }

    /// Sends no more, and waits for the answers to what has been sent.
    pub async fn finish(&self) {
        self.state.borrow_mut().is_closing = true;
        self.until(|state| state.in_flight == 0).await;
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        while !holds(&self.state.borrow()) {
            self.idle.notified().await;
        }
    }
}

impl Sender for Courier {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        let state = &mut *self.state.borrow_mut();
        if state.unheard > 0 {
            state.monitor.count("no_subscribers", std::mem::take(&mut state.unheard));
        }
        state.parcels.held.retain(|held| !held.parcel.is_recalled());
        state.paused_until.take_if(|until| *until <= wire.now);
        if state.paused_until.is_none() && !state.is_closing {
            state.send_more(wire);
        }
        self.idle.notify_waiters();
        state.paused_until
    }

    fn answered(&self, token: u64, answer: Answer) {
        let state = &mut *self.state.borrow_mut();
        state.in_flight -= 1;
        state.unheard += u64::from(matches!(answer, Answer::Unheard));
        if let Some(Trial::Witness(_)) = state.suspicion.answered() {
            let is_delivered = !matches!(answer, Answer::Refused(_));
            state.suspicion.delivered_witness =
                state.parcels.get(token).filter(|_| is_delivered).map(|record| record.id);
            return;
        }
        (state.window, state.next) = (state.window.saturating_add(1), state.next.max(token + 1));
        match answer {
            Answer::Refused(reason) if ABOUT_THE_MESSAGE.contains(&reason.code) => state.fail(token, &reason),
            Answer::Refused(reason) => state.refused.push((token, reason)),
            Answer::Accepted | Answer::Unheard => state.deliver(token),
        }
    }

    fn connection_lost(&self, loss: &Loss) -> bool {
        let state = &mut *self.state.borrow_mut();
        let verdict = state.suspicion.connection_lost(loss);
        let guilty = verdict.zip(state.parcels.undecided().next());
        let is_explained = guilty.is_some();
        if let Some((reason, token)) = guilty {
            let size = state.parcels.get(token).map_or(0, |record| record.content.size());
            state.parcels.settle(token, Outcome::Failed(format!("{reason}; it has about {size} bytes")));
        }
        if std::mem::take(&mut state.in_flight) > 0 {
            state.window = 1;
        }
        state.start_over();
        self.idle.notify_waiters();
        is_explained
    }

    fn problem(&self) -> Option<String> {
        self.state.borrow().problem.clone()
    }
}

impl State {
    fn send_more(&mut self, wire: &mut Wire) {
        if self.window == 1 {
            return self.send_alone(wire);
        }
        let is_broker_busy = self.refused.iter().any(|(_, reason)| reason.is_passing());
        let mut now = None;
        while self.next < self.parcels.end && self.in_flight < self.window && wire.has_room() && !is_broker_busy {
            let now = *now.get_or_insert_with(|| self.clock.now());
            self.send(wire, self.next, now);
            self.next += 1;
        }
        if self.in_flight == 0
            && (is_broker_busy || self.next == self.parcels.end)
            && let Some((_, reason)) = self.refused.first()
        {
            let problem = format!("the broker refuses messages: {reason}; they stay in the queue");
            if self.problem.as_ref() != Some(&problem) {
                self.monitor.report(&problem);
            }
            self.set_problem(Some(problem));
            self.paused_until = Some(wire.now + backoff(self.retries + 3, self.max_backoff));
            self.retries += 1;
            self.start_over();
        }
    }

    fn send_alone(&mut self, wire: &mut Wire) {
        while self.in_flight == 0 && !self.parcels.held.is_empty() && wire.has_room() && wire.is_proven() {
            let tokens: Vec<u64> = self.parcels.undecided().collect();
            let record = |place: usize| self.parcels.get(*tokens.get(place)?);
            let Some(oldest) = record(0) else { return };
            let trial =
                self.suspicion.next_trial(oldest.id, |place| Some(self.composer.differ(oldest, record(place)?)));
            let token = tokens[if let Trial::Witness(place) = trial { place } else { 0 }];
            if trial != Trial::Suspect {
                self.suspicion.delivered_witness = None;
            }
            if !self.send(wire, token, self.clock.now()) {
                self.suspicion.adjourn();
            }
        }
        if self.parcels.held.is_empty() {
            self.next = self.parcels.end;
        }
    }

    /// False if the record needed no sending.
    fn send(&mut self, wire: &mut Wire, token: u64, now: weirgate_core::Timestamp) -> bool {
        let Some(record) = self.parcels.get(token) else { return false };
        let sent = match self.suspicion.delivered_witness.take_if(|id| *id == record.id) {
            Some(_) => Err(Outcome::Delivered),
            None => self.composer.send(wire, token, record, now),
        };
        self.in_flight += usize::from(sent.is_ok());
        sent.map_err(|outcome| self.parcels.settle(token, outcome)).is_ok()
    }

    fn deliver(&mut self, token: u64) {
        self.parcels.settle(token, Outcome::Delivered);
        if self.refused.is_empty() && self.problem.is_none() {
            return;
        }
        let is_retry = self.retries > 0;
        for (earlier, reason) in std::mem::take(&mut self.refused) {
            if earlier < token && !reason.is_passing() && (is_retry || !VAGUE.contains(&reason.code)) {
                self.fail(earlier, &reason);
            } else {
                self.refused.push((earlier, reason));
            }
        }
        if self.refused.is_empty() {
            self.retries = 0;
            self.set_problem(None);
        }
    }

    fn fail(&mut self, token: u64, reason: &Reason) {
        self.parcels.settle(token, Outcome::Failed(format!("the broker refused it: {reason}")));
    }

    /// Drops the parcels, so that all that is undecided is handed over again, in order.
    fn start_over(&mut self) {
        self.parcels.held.clear();
        self.refused.clear();
        self.next = self.parcels.end;
    }

    fn set_problem(&mut self, problem: Option<String>) {
        self.monitor.set_problem(problem.clone());
        self.problem = problem;
    }
}
