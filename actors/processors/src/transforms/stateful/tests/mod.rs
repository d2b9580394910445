//! Each scene is played twice: by one transform, and by a new one on the stored state for every batch and timer,
//! as after a crash. Both must emit the same.

mod gathering;
mod watching;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use weirgate_core::testing::{self, Bench, START, check, parsed, text_of};
use weirgate_core::{Period, Record, Session, Settings, Transform};

use super::*;

type Window = Keyed<window::WindowSettings>;
type Alarm = Keyed<alarm::AlarmSettings>;
type Deadband = Keyed<deadband::DeadbandSettings>;
type Latest = Keyed<latest::LatestSettings>;
type Sample = Keyed<sample::SampleSettings>;
type Merge = Keyed<merge::MergeSettings>;

struct Stage<T: Transform> {
    bench: Bench<T::Settings>,
    transform: T,
    crashes: bool,
    emitted: Vec<String>,
}

impl<T: Transform> Stage<T> {
    fn new(yaml: &str, crashes: bool) -> Self {
        let bench = Bench::new(yaml);
        Self {
            transform: T::open(Arc::clone(&bench.settings), &bench.session).unwrap(),
            bench,
            crashes,
            emitted: Vec::new(),
        }
    }

    fn reopen(&mut self, clock: weirgate_core::Clock) {
        let (ports, state) = (self.bench.settings.describe().ports, self.bench.session.state().clone());
        self.bench.session = Session::new(testing::context(clock), &ports, state);
        self.transform = T::open(self.bench.settings.clone(), &self.bench.session).unwrap();
    }

    fn session(&mut self, input: Vec<Record>, verb: fn(&mut T, &mut Session) -> anyhow::Result<()>) {
        if self.crashes {
            self.reopen(self.bench.session.context().clock.clone());
        }
        self.bench.session.begin(input);
        verb(&mut self.transform, &mut self.bench.session).unwrap();
        let second = self.bench.session.context().clock.steady().as_secs_f64();
        for (port, record) in self.bench.commit().unwrap().records {
            let text = match port.as_str() {
                "success" => text_of(&record),
                "failure" => format!("! {}", record.attributes.get("error").unwrap()),
                other => format!("{other} {}", text_of(&record)),
            };
            self.emitted
                .push(format!("{second} {}", text.replace('"', "").replace("2027-01-15T", "").replace('\n', "|")));
        }
    }

    fn wait(&mut self, mut left: Duration) {
        while let Some(wait) =
            self.transform.due().map(|due| self.bench.session.until(due)).filter(|wait| *wait <= left)
        {
            self.bench.advance(wait);
            left -= wait;
            self.session(Vec::new(), T::wake);
        }
        self.bench.advance(left);
    }

    /// A step is `wait 5s`, `down 5s` (the agent is stopped), `clock -8h`, `change SETTINGS`, `end`, or the JSON of a
    /// record with an optional `topic>` before it. `queued` before a record keeps it in the queue until the next.
    fn play(&mut self, steps: &str) {
        let (period, mut queued) = (|text: &str| text.parse::<Period>().unwrap().0, Vec::new());
        for step in steps.split([';', '\n']).map(str::trim) {
            let clock = self.bench.session.context().clock.clone();
            match step.split_once(' ').unwrap_or((step, "")) {
                ("wait", time) if queued.is_empty() => self.wait(period(time)),
                ("wait", time) => self.bench.advance(period(time)),
                ("down", time) => {
                    self.bench.advance(period(time));
                    self.reopen(self.bench.time.clock());
                }
                ("clock", by) => self.bench.time.set(clock.now() + by.parse::<jiff::SignedDuration>().unwrap()),
                ("change", yaml) => {
                    self.bench.settings = testing::settings(yaml);
                    self.reopen(clock);
                }
                ("end", _) => self.session(Vec::new(), |it, session| it.flush(session).map(drop)),
                (word, _) => {
                    let text = step.trim_start_matches("queued ");
                    let (topic, json) = text.split_once('>').map_or((None, text), |(topic, json)| (Some(topic), json));
                    let attributes = topic.map(|topic| ("topic", topic)).into_iter().collect();
                    queued.push(Record { time: clock.now(), attributes, ..parsed(&json.replace('\'', "\"")) });
                    if word != "queued" {
                        self.session(std::mem::take(&mut queued), T::process);
                    }
                }
            }
        }
    }
}

/// Each line of `expected` is the second at which a record leaves, and its content without quotes or today's date.
#[track_caller]
fn scene<T: Transform>(yaml: &str, steps: &str, expected: &str) {
    for crashes in [false, true] {
        let mut stage = Stage::<T>::new(yaml, crashes);
        stage.play(steps);
        assert_eq!(stage.emitted, expected.lines().map(str::trim).collect::<Vec<_>>(), "with crashes: {crashes}");
    }
}

#[track_caller]
fn refused<T: Transform>(yaml: &str, message: &str) {
    let findings = check::<T::Settings>(yaml).1.to_string();
    assert!(findings.contains(message), "{findings}");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    refused::<Window>("{ size: 1m, every: 7s, fields: { n: count } }", "does not divide");
    refused::<Window>("{ size: 1d, every: 1s, fields: { n: count } }", "over 1000 windows");
    refused::<Window>("{ size: 0s, fields: { n: count } }", "shortest time");
    refused::<Window>("{ size: 1m, fields: { n: meen(t) } }", "mean");
    refused::<Window>("{ size: 1m, fields: { n: max(t) - min(t) } }", "more than one function");
    refused::<Window>("{ size: 1m, key: n, fields: { n: count } }", "sets `n` itself");
    refused::<Window>("{ size: 1m, time_zone: Mars/Base, fields: { n: count } }", "no known time zone");
    refused::<Alarm>("hold: 5s", "nothing would raise");
    refused::<Deadband>("fields: { t: wide }", "not a band");
    refused::<Sample>("{ every: 1s, one_in: 2 }", "either");
    refused::<Merge>("size: 1 GiB", "the most is 8 MiB");
    refused::<throttle::Throttle>("per: 1m", "needs a rate");
}

#[test]
fn with_nothing_pending_no_timer_is_set_and_a_quiet_reading_changes_no_state() {
    fn is_at_rest<T: Transform>(yaml: &str) -> bool {
        let mut stage = Stage::<T>::new(yaml, false);
        stage.play("{'t':1}; wait 1h");
        stage.transform.due().is_none()
    }
    assert!(is_at_rest::<Window>("{ size: 1m, fields: { n: count } }") && is_at_rest::<Merge>("count: 5"));
    assert!(is_at_rest::<Deadband>("heartbeat: 1m") && is_at_rest::<Alarm>("silence: 1m"));
    assert!(is_at_rest::<Sample>("{ every: 1m, keep: last }"));
    assert!(is_at_rest::<Latest>("{ name: t, every: 1m, stale_after: 5m }"));
    let mut stage = Stage::<Alarm>::new("{ when: t > 5, hold: 1m }", false);
    stage.play("{'t':1}; {'t':2}");
    assert_eq!(stage.bench.session.state().iter().count(), 0);
}

#[test]
fn a_timer_goes_on_across_a_reboot_by_the_wall_clock_unless_that_is_unset() {
    for (wall_after_boot, left) in [(START + Duration::from_secs(40), 20), (weirgate_core::Timestamp::UNIX_EPOCH, 60)] {
        let mut stage = Stage::<Merge>::new("age: 1m", false);
        stage.play("1");
        stage.reopen(weirgate_core::Clock::new(move || wall_after_boot));
        stage.session(Vec::new(), Merge::wake);
        let wait = stage.bench.session.until(stage.transform.due().unwrap());
        assert!((left - 10..=left).contains(&wait.as_secs()), "{wait:?}");
    }
}
