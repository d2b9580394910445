//! The source that reads what a program prints.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use weirgate_core::settings::{Description, Emits, Objections, Program};
use weirgate_core::{ByteSize, Map, Period, Progress, Session, Settings, Source};
use weirgate_net::{Trouble, backoff};
use weirgate_processors::process::Process;
use weirgate_processors::schedule::{Ticker, When};

use crate::framing::{Frame, Framer, Rule};
use crate::intake::{Arrival, Feeder, Intake};

/// The state: the id of the job's run in which `once` has been done.
const DONE_IN: &str = "done_in";
const DEFAULT_TIMEOUT: Period = Period::seconds(60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// A program that has run for this long is taken to work.
const STEADY: Duration = Duration::from_secs(2);

/// Runs a program and makes a record of each line that it prints: on a schedule, or else all the time, starting it
/// again when it ends. What it writes to standard error is logged. While the flow is full, the program is held back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecInSettings {
    /// The path of the program. No shell is involved. A pushed flow needs it under `allow.programs`.
    program: Program,
    /// Its arguments.
    #[serde(default)]
    args: Vec<String>,
    /// The time between runs. The first comes at once, and two never overlap.
    every: Option<Period>,
    /// A schedule instead, as for `generate`.
    cron: Option<String>,
    /// The time zone of `cron`. By default UTC.
    time_zone: Option<String>,
    /// Runs it only once instead, and ends when it does.
    #[serde(default)]
    once: bool,
    /// What makes a record.
    #[serde(default)]
    format: Format,
    /// A run that takes longer is killed, not counting the time that it is held back. By default a minute on a schedule, and otherwise no limit.
    timeout: Option<Period>,
    /// A longer record becomes a dead letter that holds its start.
    #[serde(default = "default_max_frame")]
    max_frame: ByteSize,
}

fn default_max_frame() -> ByteSize {
    ByteSize(1 << 20)
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// Each line that is not empty.
    #[default]
    Lines,
    /// All that one run prints. If the run fails, that is a dead letter.
    Whole,
}

impl ExecInSettings {
    fn when(&self) -> When<'_> {
        When(self.every, &self.cron, &self.time_zone)
    }
}

impl Settings for ExecInSettings {
    fn check(&self, objections: &mut Objections) {
        self.when().check(objections);
        Rule::check(&None, self.max_frame, objections);
        if self.once && self.when().is_set() {
            objections.error("once", "`once` and a schedule are both set", "remove one of them");
        }
        if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            objections.error("timeout", "every run would be killed", "write a time such as 30s");
        }
        if !self.program.0.is_file() {
            let help = "write its whole path, or one from the flow's folder; PATH is not searched";
            objections.warning("program", format!("{} is not there", self.program.0.display()), help);
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Unparsed, finite: self.once, ..Description::default() }
    }
}

type Run = Pin<Box<dyn Future<Output = Result<(), String>>>>;

pub struct ExecIn {
    settings: Arc<ExecInSettings>,
    ticker: Ticker,
    /// It advances only while the source is read from, which holds the program back.
    run: Option<Run>,
    /// When the run began, put off by the time that it has been held back.
    began: Rc<Cell<Instant>>,
    last_read: Instant,
    has_run: bool,
    restarts: u32,
    trouble: Trouble,
    intake: Intake,
}

impl Source for ExecIn {
    type Settings = ExecInSettings;

    fn open(settings: Arc<ExecInSettings>, session: &Session) -> Result<Self> {
        let intake = Intake::new(settings.program.0.display().to_string(), session.context());
        let (ticker, trouble) = (settings.when().ticker()?, Trouble::new(&session.context().monitor));
        let done_in = session.state().get(DONE_IN).filter(|_| session.context().is_job);
        let has_run = done_in.is_some_and(|run| *run == session.context().run.to_string());
        let (began, last_read) = (Rc::new(Cell::new(Instant::now())), Instant::now());
        Ok(Self { settings, ticker, run: None, began, last_read, has_run, restarts: 0, trouble, intake })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        self.began.update(|began| began + self.last_read.elapsed());
        while self.intake.is_empty() {
            let Some(run) = &mut self.run else {
                if self.settings.once && self.has_run {
                    if session.context().is_job {
                        session.set_state(DONE_IN, session.context().run.to_string());
                    }
                    return Ok(Progress::End);
                }
                if !self.ticker.tick(session).await? && self.has_run {
                    sleep(backoff(self.restarts + 2, LONGEST_BACKOFF)).await;
                }
                self.began.set(Instant::now());
                self.run = Some(Box::pin(run(self.settings.clone(), self.intake.feeder.clone(), self.began.clone())));
                continue;
            };
            let may_be_steady = self.restarts > 0 && !self.settings.when().is_set();
            tokio::select! {
                biased;
                () = self.intake.wait() => {}
                ending = run => {
                    session.context().monitor.count(if ending.is_ok() { "runs" } else { "failed_runs" }, 1);
                    self.trouble.set(ending.err());
                    (self.run, self.has_run, self.restarts) = (None, true, self.restarts.saturating_add(1));
                }
                () = tokio::time::sleep_until(self.began.get() + STEADY), if may_be_steady => {
                    self.restarts = 0;
                    self.trouble.set(None);
                }
            }
        }
        self.intake.read(session).await;
        self.last_read = Instant::now();
        Ok(Progress::More)
    }
}

async fn run(settings: Arc<ExecInSettings>, feeder: Arc<Feeder>, began: Rc<Cell<Instant>>) -> Result<(), String> {
    let ExecInSettings { program: Program(program), args, format, max_frame, .. } = &*settings;
    let mut framer = Framer::new(if *format == Format::Whole { Rule::Whole } else { Rule::Lines }, *max_frame);
    let to_its_end = async {
        let (mut process, _, output) =
            Process::start(program, args).map_err(|error| format!("it cannot start: {error}"))?;
        feeder.pump(output, &mut framer, &Map::default()).await.map_err(|error| error.to_string())?;
        let (how, is_success) = process.ending().await;
        if is_success { Ok(()) } else { Err(how) }
    };
    let ending = match settings.timeout.or(settings.when().is_set().then_some(DEFAULT_TIMEOUT)) {
        Some(limit) => {
            let mut to_its_end = pin!(to_its_end);
            loop {
                match timeout_at(began.get() + limit.0, &mut to_its_end).await {
                    Ok(ending) => break ending,
                    Err(_) if began.get().elapsed() >= limit.0 => break Err(format!("it was killed after {limit}")),
                    Err(_) => {}
                }
            }
        }
        None => to_its_end.await,
    };
    let ending = ending.map_err(|how| format!("{} failed: {how}", program.display()));
    // A job that fails must leave more than a line in the log.
    let rest = framer.finish().or_else(|| (settings.once && ending.is_err()).then(|| Frame::whole(b"")));
    if let Some(rest) = rest {
        let frame = Frame { fault: ending.clone().err(), ..rest };
        feeder.put(Arrival { frame, time: feeder.clock.now(), attributes: Map::default() }).await;
    }
    ending
}
