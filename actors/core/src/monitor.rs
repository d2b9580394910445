//! What one processor has done and how it is, for `weirgate status` and the logs. It needs no timer.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::expr::FieldUse;
use crate::{Clock, Text, Timestamp};

const RECENT_ERRORS: usize = 5;
const RATE_SECONDS: usize = 10;
const MAX_ERROR_CHARS: usize = 400;
/// After this many misses and no hit, a field's name is more likely wrong than rare.
const MISSES_BEFORE_WARNING: u64 = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Totals {
    pub records_in: u64,
    pub records_out: u64,
    pub dropped: u64,
    pub failed: u64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.records_in += more.records_in;
        self.records_out += more.records_out;
        self.dropped += more.dropped;
        self.failed += more.failed;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Working,
    WaitingForInput,
    WaitingForOutput,
}

/// What a finite source has still to read, for a job's progress bar. An estimate will do.
#[derive(Clone, Copy)]
pub enum Expected {
    /// This many more records, beyond those of its committed sessions.
    Records(u64),
    /// Of the bytes that were left when it was opened, its records so far took `read`.
    Bytes { read: u64, total: u64 },
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecentError {
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub message: String,
    pub count: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    #[serde(flatten)]
    pub totals: Totals,
    /// Over the last ten seconds.
    pub in_per_second: f64,
    pub out_per_second: f64,
    pub input_wait_seconds: f64,
    pub output_wait_seconds: f64,
    /// What keeps it from working now.
    pub problem: Option<String>,
    pub counters: BTreeMap<Text, u64>,
    /// Names that its expressions compare and that no record has had.
    pub never_seen: Vec<Text>,
    pub errors: Vec<RecentError>,
}

/// Text from outside with its control characters spelt out, so that it can neither forge a log line nor steer a terminal.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| if letter.is_control() { letter.escape_debug().collect() } else { String::from(letter) };
    text.chars().map(spell).collect()
}

#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

impl PartialEq for Monitor {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

struct Shared {
    span: tracing::Span,
    is_silent: bool,
    clock: Clock,
    started: Instant,
    figures: Mutex<Figures>,
}

struct Figures {
    totals: Totals,
    /// Seconds since the start, and the records in and out during that second.
    seconds: [(u64, [u64; 2]); RATE_SECONDS],
    activity: (Activity, Instant),
    spent: [Duration; 3],
    /// And how many records had come in when that was said.
    expected: Option<(Expected, u64)>,
    problem: Option<String>,
    counters: BTreeMap<Text, u64>,
    fields: Vec<Arc<FieldUse>>,
    errors: heapless::Deque<RecentError, RECENT_ERRORS>,
}

impl Figures {
    fn spent(&self, activity: Activity) -> Duration {
        let (current, since) = self.activity;
        self.spent[activity as usize] + if current == activity { since.elapsed() } else { Duration::ZERO }
    }
}

impl Monitor {
    pub fn new(processor: &str, clock: Clock) -> Self {
        // At the error level, so that no log level hides which processor spoke.
        Self::with(tracing::error_span!(parent: None, "processor", name = %processor), false, clock)
    }

    /// For a processor that is only being tried out: it logs nothing.
    pub fn silent(clock: Clock) -> Self {
        Self::with(tracing::Span::none(), true, clock)
    }

    fn with(span: tracing::Span, is_silent: bool, clock: Clock) -> Self {
        let started = Instant::now();
        let figures = Mutex::new(Figures {
            totals: Totals::default(),
            seconds: Default::default(),
            activity: (Activity::WaitingForInput, started),
            spent: Default::default(),
            expected: None,
            problem: None,
            counters: BTreeMap::new(),
            fields: Vec::new(),
            errors: heapless::Deque::new(),
        });
        Self(Arc::new(Shared { span, is_silent, clock, started, figures }))
    }

    pub fn span(&self) -> &tracing::Span {
        &self.0.span
    }

    pub fn add(&self, more: Totals) {
        let second = self.0.started.elapsed().as_secs();
        let figures = &mut *self.figures();
        figures.totals += more;
        let slot = &mut figures.seconds[second as usize % RATE_SECONDS];
        let [before_in, before_out] = if slot.0 == second { slot.1 } else { [0, 0] };
        *slot = (second, [before_in + more.records_in, before_out + more.records_out]);
        for field in figures.fields.iter().filter(|field| field.becomes_suspect(MISSES_BEFORE_WARNING)) {
            tracing::warn!(parent: self.span(), "no record so far has `{}`, so comparisons with it are false", field.name);
        }
    }

    /// Adds to a counter at once. Inside a session, [`crate::Session::count`] waits for the commit.
    pub fn count(&self, name: &str, more: u64) {
        *self.figures().counters.entry(name.into()).or_default() += more;
    }

    /// Logs an error and keeps it among the recent ones.
    pub fn report(&self, error: impl Display) {
        let message: String = format!("{error:#}").chars().take(MAX_ERROR_CHARS).collect();
        if !self.0.is_silent {
            tracing::warn!(parent: self.span(), "{message}");
        }
        let (time, errors) = (self.0.clock.now(), &mut self.figures().errors);
        if let Some(same) = errors.iter_mut().find(|recent| recent.message == message) {
            (same.time, same.count) = (time, same.count + 1);
            return;
        }
        if errors.is_full() {
            errors.pop_front();
        }
        errors.push_back(RecentError { time, message, count: 1 }).expect("room was just made");
    }

    /// Says what keeps the processor from working, or with `None` that nothing does. It logs nothing.
    pub fn set_problem(&self, problem: Option<String>) {
        self.figures().problem = problem;
    }

    pub fn has_problem(&self) -> bool {
        self.figures().problem.is_some()
    }

    pub fn set_activity(&self, activity: Activity) {
        let (now, figures) = (Instant::now(), &mut *self.figures());
        let (before, since) = std::mem::replace(&mut figures.activity, (activity, now));
        figures.spent[before as usize] += now - since;
    }

    pub fn spent(&self, activity: Activity) -> Duration {
        self.figures().spent(activity)
    }

    /// May be called at any time, from any thread, and again when more is known.
    pub fn expect(&self, expected: Expected) {
        let figures = &mut *self.figures();
        figures.expected = Some((expected, figures.totals.records_in));
    }

    pub fn records_to_come(&self) -> Option<u64> {
        let figures = self.figures();
        let so_far = figures.totals.records_in;
        match figures.expected? {
            (Expected::Records(more), before) => Some(more.saturating_sub(so_far - before)),
            (Expected::Bytes { read, .. }, _) if read == 0 || so_far == 0 => None,
            (Expected::Bytes { read, total }, _) => {
                Some((total.saturating_sub(read) as f64 / read as f64 * so_far as f64) as u64)
            }
        }
    }

    pub fn watch_fields(&self, fields: Vec<Arc<FieldUse>>) {
        self.figures().fields = fields;
    }

    pub fn snapshot(&self) -> Snapshot {
        let figures = self.figures();
        let elapsed = self.0.started.elapsed().as_secs_f64();
        let oldest = (elapsed as u64).saturating_sub(RATE_SECONDS as u64 - 1);
        let rate = |way: usize| {
            let recent = figures.seconds.iter().filter(|(second, _)| *second >= oldest);
            recent.map(|(_, counts)| counts[way]).sum::<u64>() as f64 / (elapsed - oldest as f64).max(1.0)
        };
        let mut counters = figures.counters.clone();
        let missed: u64 = figures.fields.iter().map(|field| field.misses()).sum();
        if missed > 0 {
            counters.insert("missing_in_comparison".into(), missed);
        }
        let mut errors: Vec<_> = figures.errors.iter().cloned().collect();
        errors.sort_by_key(|error| error.time);
        Snapshot {
            totals: figures.totals,
            in_per_second: rate(0),
            out_per_second: rate(1),
            input_wait_seconds: figures.spent(Activity::WaitingForInput).as_secs_f64(),
            output_wait_seconds: figures.spent(Activity::WaitingForOutput).as_secs_f64(),
            problem: figures.problem.clone(),
            counters,
            never_seen: figures.fields.iter().filter(|it| it.never_seen()).map(|it| it.name.clone()).collect(),
            errors,
        }
    }

    fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.figures.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
