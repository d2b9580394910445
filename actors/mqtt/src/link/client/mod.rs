//! The protocol as a state machine: bytes and the time go in, bytes and a deadline come out.

mod receive;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::Notify;
use weirgate_core::{Monitor, Period, Text};

pub use self::receive::Farewell;
use super::echoes::Echoes;
use super::inbox::Inbox;
use super::outbox::{Line, Outbox};
use super::subscriptions::Subscriptions;
use super::{AWAITS_FLOW, Interest, Loss};
use crate::frame::{self, Welcome};
use crate::{Address, Connection};

/// How long a full intake may keep the socket unread before messages are passed over to get at what follows.
const STALL: Duration = Duration::from_secs(1);
/// A broker that answers pings but not a message gets this many times the usual patience.
const ANSWER_PATIENCE: u32 = 4;

pub struct Client {
    settings: Connection,
    client_id: String,
    pub address: Text,
    /// Bytes to write.
    pub out: Vec<u8>,
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub subscriptions: Subscriptions,
    echoes: Echoes,
    users: Vec<(u64, Monitor)>,
    last_user: u64,
    /// Why there is no connection.
    outage: String,
    health_changed: bool,
    pub flush_wanted: bool,
    /// The session is another client's, whose other messages must stay in it.
    pub is_guest: bool,
    /// How many connections have ended.
    pub losses: u64,
    /// Time-outs since a message was last answered. Each doubles the patience, so that a slow link gets through.
    timeouts: u32,
    visit: Visit,
}

/// What lasts for one connection.
struct Visit {
    welcome: Option<Welcome>,
    last_read: Instant,
    last_write: Instant,
    /// Since when an answer of any kind is awaited with no sign of life.
    silent_since: Option<Instant>,
    /// Since when the oldest message or subscription has awaited its own answer.
    unanswered_since: Option<Instant>,
    pings: u64,
    pongs: u64,
    /// The number of the last ping that was asked for.
    wanted_ping: u64,
    /// A sender waits for a ping to be answered.
    is_proof_wanted: bool,
    /// Since when the next message has been left unread, because the intake is full.
    full_since: Option<Instant>,
    is_paused: bool,
    /// Messages were passed over unacknowledged, so the broker must be made to send them again.
    needs_redelivery: bool,
    skipping: Option<receive::Skip>,
    has_progressed: bool,
    has_reported_stray: bool,
    has_reported_shed: bool,
}

impl Visit {
    fn new(now: Instant) -> Self {
        Self {
            welcome: None,
            last_read: now,
            last_write: now,
            silent_since: Some(now),
            unanswered_since: None,
            pings: 0,
            pongs: 0,
            wanted_ping: 0,
            is_proof_wanted: false,
            full_since: None,
            is_paused: false,
            needs_redelivery: false,
            skipping: None,
            has_progressed: false,
            has_reported_stray: false,
            has_reported_shed: false,
        }
    }
}

impl Client {
    pub fn new(settings: &Connection, client_id: &str, now: Instant) -> Self {
        let address: Text = settings.url.first().map(Address::to_string).unwrap_or_default().into();
        Self {
            settings: settings.clone(),
            client_id: client_id.into(),
            outage: format!("connecting to {address}"),
            address,
            out: Vec::new(),
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            subscriptions: Subscriptions::default(),
            echoes: Echoes::default(),
            users: Vec::new(),
            last_user: 0,
            health_changed: false,
            flush_wanted: false,
            is_guest: false,
            losses: 0,
            timeouts: 0,
            visit: Visit::new(now),
        }
    }

    pub fn add_user(&mut self, monitor: Monitor) -> u64 {
        self.last_user += 1;
        self.users.push((self.last_user, monitor));
        self.show_health();
        self.last_user
    }

    pub fn remove_user(&mut self, user: u64) {
        self.users.retain(|(it, _)| *it != user);
        self.outbox.detach(user);
    }

    pub fn subscribe(&mut self, user: u64, interest: Interest) -> (u64, Rc<Notify>) {
        self.subscriptions.add(&interest);
        let joined = self.inbox.join(user, interest);
        self.show_health();
        joined
    }

    pub fn forget_departed(&mut self) {
        let dropped = self.inbox.forget_departed();
        if dropped > 0 {
            self.count("unsubscribed", dropped);
        }
        self.subscriptions.is_stale = true;
    }

    pub fn leave_groups(&mut self, leaves: bool) {
        (self.subscriptions.is_leaving_groups, self.subscriptions.is_stale) = (leaves || self.is_guest, true);
        self.health_changed = true;
    }

    pub fn is_connected(&self) -> bool {
        self.visit.welcome.is_some()
    }

    pub fn has_progressed(&self) -> bool {
        self.visit.has_progressed
    }

    /// Gives the number that it will have on this connection.
    pub fn ask_for_ping(&mut self) -> u64 {
        self.visit.wanted_ping = self.visit.pings + 1;
        self.visit.wanted_ping
    }

    /// Whether all that the broker sent before its answer to this ping has been taken in.
    pub fn has_all_before(&self, ping: u64) -> bool {
        self.visit.pongs >= ping && !self.visit.needs_redelivery
    }

    pub fn wants_input(&self) -> bool {
        !self.visit.is_paused
    }

    /// Everything has been acknowledged that can be, and the rest comes again only on a new connection.
    pub fn wants_new_connection(&self) -> bool {
        self.visit.needs_redelivery && !AWAITS_FLOW.get() && self.inbox.owes_nothing() && !self.inbox.is_full()
    }

    /// Starts a connection on a new socket.
    pub fn begin(&mut self, address: &Address, password: &str, now: Instant) -> Result<()> {
        (self.address, self.visit, self.out) = (address.to_string().into(), Visit::new(now), Vec::new());
        self.subscriptions.connecting();
        frame::write_connect(&mut self.out, &self.settings, &self.client_id, password)
    }

    /// Notes that bytes were read.
    pub fn heard(&mut self, now: Instant) {
        (self.visit.last_read, self.visit.silent_since) = (now, None);
    }

    /// Notes that bytes were written. A socket that had been full takes more only if the other end is reading.
    pub fn wrote(&mut self, was_full: bool, now: Instant) {
        self.visit.last_write = now;
        if was_full {
            (self.visit.silent_since, self.visit.unanswered_since) = (None, None);
        }
    }

    /// Adds what is due to `out`, and says when to be called again at the latest.
    pub fn advance(&mut self, now: Instant) -> Result<Instant> {
        let mut wake_at = None;
        let keep_alive = self.keep_alive();
        if let Some(welcome) = self.visit.welcome
            && !self.outbox.continue_stream(&mut self.out)?
        {
            if self.subscriptions.recheck_at.is_some_and(|at| at <= now) {
                self.subscriptions.recheck();
            }
            self.inbox.write_acks(&mut self.out);
            let (subscribers, ping) = (&self.inbox.subscribers, self.visit.pings + 1);
            let is_marker_due =
                self.subscriptions.reconcile(&mut self.out, subscribers, (&self.settings, &welcome), ping)?;
            let Visit { last_read, last_write, pings, pongs, .. } = self.visit;
            let quiet_since = if pings == pongs { last_read.min(last_write) } else { last_write };
            // While a write is stuck, another ping behind it would say nothing.
            let ping_at = (self.out.is_empty() || pings == pongs).then_some(quiet_since + keep_alive);
            if is_marker_due || pings < self.visit.wanted_ping || ping_at.is_some_and(|at| at <= now) {
                self.ping(now);
            }
            let (out, settings, subscriptions) = (&mut self.out, &self.settings, &self.subscriptions);
            let line =
                Line { out, settings, welcome: &welcome, subscriptions, echoes: &mut self.echoes, proven: pongs > 0 };
            let (again, is_proof_wanted) = self.outbox.fill(line, now);
            self.visit.is_proof_wanted = is_proof_wanted;
            if is_proof_wanted && self.visit.pings == 0 && !self.outbox.is_streaming() {
                self.ping(now);
            }
            wake_at = [again, ping_at, self.subscriptions.recheck_at].into_iter().flatten().min();
        }
        if std::mem::take(&mut self.health_changed) {
            self.show_health();
        }
        let stall_at = self.visit.full_since.map(|since| since + STALL).filter(|at| *at > now);
        let deadlines = [wake_at, stall_at, self.watch(now)?];
        Ok(deadlines.into_iter().flatten().fold(now + keep_alive, Instant::min))
    }

    /// Adds the last acknowledgements and a DISCONNECT. False if a message is half written, which rules that out.
    pub fn say_goodbye(&mut self) -> bool {
        let can = self.is_connected() && !self.outbox.is_streaming();
        if can {
            self.inbox.write_acks(&mut self.out);
            self.out.extend_from_slice(&[frame::DISCONNECT, 0]);
        }
        can
    }

    /// Ends a connection or an attempt at one. True if a sender knows the cause.
    pub fn end(&mut self, outage: String, loss: &Loss) -> bool {
        (self.outage, self.out) = (outage, Vec::new());
        self.losses += u64::from(self.is_connected());
        self.inbox.connection_lost();
        let is_explained = self.visit.welcome.take().is_some() && self.outbox.connection_lost(loss);
        self.show_health();
        is_explained
    }

    /// Tells every user of the link.
    pub fn report(&self, message: &str) {
        self.monitors().for_each(|monitor| monitor.report(message));
    }

    pub fn count(&self, name: &str, more: u64) {
        self.monitors().for_each(|monitor| monitor.count(name, more));
    }

    /// Each once, though a processor may have several shares.
    fn monitors(&self) -> impl Iterator<Item = &Monitor> {
        let is_first = |at: usize, monitor: &Monitor| self.users[..at].iter().all(|(_, earlier)| earlier != monitor);
        self.users.iter().enumerate().filter(move |(at, (_, it))| is_first(*at, it)).map(|(_, (_, monitor))| monitor)
    }

    fn keep_alive(&self) -> Duration {
        let granted = self.visit.welcome.and_then(|welcome| welcome.keep_alive);
        self.settings.keep_alive().min(granted.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into())))
    }

    fn ping(&mut self, now: Instant) {
        self.out.extend_from_slice(&[frame::PINGREQ, 0]);
        (self.visit.pings, self.visit.last_write) = (self.visit.pings + 1, now);
    }

    /// Fails if an answer is overdue, and else says when one will be. No time counts while the socket is left unread.
    fn watch(&mut self, now: Instant) -> Result<Option<Instant>> {
        let patience = self.keep_alive().min(self.settings.patience())
            * (1 << if self.is_connected() { self.timeouts.min(3) } else { 0 });
        let visit = &mut self.visit;
        let awaits_answer = self.outbox.is_waiting() || self.subscriptions.is_waiting();
        let awaits_anything =
            awaits_answer || visit.pings > visit.pongs || visit.welcome.is_none() || self.outbox.is_streaming();
        let clocks = [
            (&mut visit.silent_since, awaits_anything, patience),
            (&mut visit.unanswered_since, awaits_answer, patience * ANSWER_PATIENCE),
        ];
        let mut earliest: Option<Instant> = None;
        for (since, runs, limit) in clocks {
            *since = (runs && !visit.is_paused).then(|| since.unwrap_or(now));
            let Some(deadline) = since.map(|since| since + limit) else { continue };
            if deadline <= now {
                self.timeouts += u32::from(self.outbox.is_waiting());
                bail!("the broker has not answered for {}", Period(limit));
            }
            earliest = Some(earliest.map_or(deadline, |earliest| earliest.min(deadline)));
        }
        Ok(earliest)
    }

    fn show_health(&self) {
        let problem = |(user, _): &(u64, Monitor)| {
            let mut subscribers = self.inbox.subscribers.iter().filter(|it| it.user == *user);
            subscribers.find_map(|it| self.subscriptions.problem(&it.interest)).or_else(|| self.outbox.problem(*user))
        };
        for monitor in self.monitors() {
            monitor.set_problem(match self.is_connected() {
                true => self.users.iter().filter(|(_, own)| own == monitor).find_map(problem),
                false => Some(self.outage.clone()),
            });
        }
    }
}
