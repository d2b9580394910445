//! Holds a sink's parcels, feeds their records to the link, and settles each on the broker's answer.
//!
//! A refusal fails a record only once the broker has accepted a later one. Until then the cause may be a setting or
//! a permission that is wrong for all, and the backlog must wait for it to be put right.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirgate_core::{Clock, Context, Monitor, Outcome, Parcel, Timestamp};

use super::MqttOutSettings;
use super::compose::Composer;
use super::parcels::Parcels;
use super::rate::RateLimit;
use super::suspicion::{Suspicion, Trial};
use crate::link::{Answer, Loss, Reason, Sender, Wire, backoff};

/// Reason codes that can only be about the message itself: too large, and not the UTF-8 that it claims to be.
const ABOUT_THE_MESSAGE: [u8; 2] = [Reason::TOO_LARGE, 0x99];
/// Reason codes that give no cause, so the record gets a second try.
const VAGUE: [u8; 2] = [0x80, 0x83];
/// How many records a sink with a rate limit holds while it looks for one that the broker takes.
const LOOKAHEAD: usize = 64;

pub struct Courier {
    state: RefCell<State>,
    /// Told each time the link has had its turn.
    changed: Notify,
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
    rate_limit: Option<RateLimit>,
    suspicion: Suspicion,
    refused: Vec<(u64, Reason)>,
    /// The rounds in a row that ended with refusals, and when the next may start.
    retries: u32,
    paused_until: Option<Instant>,
    max_backoff: Duration,
    problem: Option<String>,
    unheard: u64,
    /// The last answer was a refusal that failed its record, which explains a hang-up that follows.
    has_just_failed: bool,
}

impl Courier {
    pub fn new(settings: Arc<MqttOutSettings>, context: &Context) -> Self {
        let state = State {
            max_backoff: settings.connection.max_backoff(),
            rate_limit: settings.rate_limit.map(|rate| RateLimit::new(rate, Instant::now())),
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
            has_just_failed: false,
        };
        Self { state: RefCell::new(state), changed: Notify::new() }
    }

    pub fn hold(&self, parcel: Parcel) {
        self.state.borrow_mut().parcels.push(parcel);
    }

    /// Waits until more records are wanted, and says how many. The rest stay in the queue, where its rules apply.
    pub async fn room(&self) -> usize {
        loop {
            let room = self.state.borrow().room();
            match room {
                Ok(0) => self.changed.notified().await,
                Ok(room) => return room,
                Err(wait) => tokio::time::sleep(wait).await,
            }
        }
    }
}

impl Sender for Courier {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        let state = &mut *self.state.borrow_mut();
        if state.unheard > 0 {
            state.monitor.count("no_subscribers", std::mem::take(&mut state.unheard));
        }
        state.parcels.drop_recalled();
        state.paused_until.take_if(|until| *until <= wire.now);
        let mut witness_wait = None;
        match state.paused_until {
            Some(_) => {}
            None if state.window == 1 => witness_wait = state.send_alone(wire),
            None => state.send_more(wire),
        }
        self.changed.notify_waiters();
        let wait = state.rate_limit.as_ref().and_then(|limit| limit.allowance(wire.now).err());
        state.paused_until.or(witness_wait).or(wait.map(|wait| wire.now + wait))
    }

    fn answered(&self, token: u64, answer: Answer) {
        let state = &mut *self.state.borrow_mut();
        (state.in_flight, state.has_just_failed) = (state.in_flight - 1, false);
        state.unheard += u64::from(matches!(answer, Answer::Unheard));
        if let Answer::Refused(reason) = answer {
            match state.suspicion.refused(&reason) {
                Some((Trial::Witness(_), _)) => return,
                Some((Trial::Suspect, true)) => state.fail(token, &reason),
                _ if ABOUT_THE_MESSAGE.contains(&reason.code) => state.fail(token, &reason),
                _ => state.refused.push((token, reason)),
            }
        } else if let Some(Trial::Witness(_)) = state.suspicion.accepted() {
            state.suspicion.delivered_witness = state.parcels.get(token).map(|record| record.id);
            return;
        } else {
            state.deliver(token);
        }
        (state.window, state.next) = (state.window.saturating_add(1), state.next.max(token + 1));
    }

    fn connection_lost(&self, loss: &Loss) -> bool {
        let state = &mut *self.state.borrow_mut();
        let verdict = state.suspicion.connection_lost(loss);
        let guilty = verdict.zip(state.parcels.undecided().next());
        let is_explained = std::mem::take(&mut state.has_just_failed) || guilty.is_some();
        if let Some((reason, token)) = guilty {
            let size = state.parcels.get(token).map_or(0, |record| record.content.size());
            state.parcels.settle(token, Outcome::Failed(format!("{reason}; it has about {size} bytes")));
        }
        if std::mem::take(&mut state.in_flight) > 0 || state.retries > 0 || !state.refused.is_empty() {
            state.window = 1;
        }
        state.start_over();
        self.changed.notify_waiters();
        is_explained
    }

    fn problem(&self) -> Option<String> {
        self.state.borrow().problem.clone()
    }
}

impl State {
    fn room(&self) -> Result<usize, Duration> {
        match &self.rate_limit {
            None => Ok(usize::MAX),
            Some(_) if self.window == 1 || self.retries > 0 => {
                Ok(LOOKAHEAD.saturating_sub(self.parcels.undecided().count()))
            }
            Some(_) if self.next < self.parcels.end() => Ok(0),
            Some(limit) => limit.allowance(Instant::now()),
        }
    }

    fn may_send(&self, wire: &Wire) -> bool {
        wire.has_room() && self.rate_limit.as_ref().is_none_or(|limit| limit.allowance(wire.now).is_ok())
    }

    fn send_more(&mut self, wire: &mut Wire) {
        let is_broker_busy = self.refused.iter().any(|(_, reason)| reason.is_passing());
        let mut now = None;
        while self.next < self.parcels.end() && self.in_flight < self.window && self.may_send(wire) && !is_broker_busy {
            let now = *now.get_or_insert_with(|| self.clock.now());
            self.send(wire, self.next, now);
            self.next += 1;
        }
        if self.in_flight == 0
            && (is_broker_busy || self.next == self.parcels.end())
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

    /// Gives the time until which it waits for a witness, if it does.
    fn send_alone(&mut self, wire: &mut Wire) -> Option<Instant> {
        while self.in_flight == 0 && !self.parcels.is_empty() && self.may_send(wire) && wire.is_proven() {
            let tokens: Vec<u64> = self.parcels.undecided().collect();
            let record = |place: usize| self.parcels.get(*tokens.get(place)?);
            let oldest = record(0)?;
            if tokens.len() == 1
                && let Some(until) = self.suspicion.awaits_witness(oldest.id, wire.now)
            {
                return Some(until);
            }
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
        if self.parcels.is_empty() {
            self.next = self.parcels.end();
        }
        None
    }

    /// False if the record needed no sending.
    fn send(&mut self, wire: &mut Wire, token: u64, now: Timestamp) -> bool {
        let Some(record) = self.parcels.get(token) else { return false };
        let sent = match self.suspicion.delivered_witness.take_if(|id| *id == record.id) {
            Some(_) => Err(Outcome::Delivered),
            None => self.composer.send(wire, token, record, now),
        };
        if sent.is_ok() {
            self.in_flight += 1;
            self.rate_limit.iter_mut().for_each(|limit| limit.spend(1, wire.now));
        }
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
        self.has_just_failed = false;
        if self.refused.is_empty() {
            self.retries = 0;
            self.set_problem(None);
        }
    }

    fn fail(&mut self, token: u64, reason: &Reason) {
        self.has_just_failed = true;
        self.parcels.settle(token, Outcome::Failed(format!("the broker refused it: {reason}")));
    }

    /// Drops the parcels, so that all that is undecided is handed over again, in order.
    fn start_over(&mut self) {
        self.parcels.clear();
        self.refused.clear();
        self.next = self.parcels.end();
    }

    fn set_problem(&mut self, problem: Option<String>) {
        self.monitor.set_problem(problem.clone());
        self.problem = problem;
    }
}
