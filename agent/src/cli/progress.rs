//! A job's progress and its summary, for people.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use weirgate_engine::RunStatus;

use super::status::rate;
use super::table::{duration, grouped};
use crate::agent::FirstFlow;
use crate::job::{Outcome, Summary};
use crate::logging;

const BAR_WIDTH: usize = 20;
/// Lines in a log come this far apart at first, and then further, up to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(300));

pub struct Progress {
    has_bar: bool,
    began: Instant,
    next_line: Duration,
}

impl Progress {
    pub fn new(flow: &FirstFlow, is_log_text: bool) -> Self {
        let prints = matches!(flow, FirstFlow::Checked(it) if it.plan.steps.iter().any(|step| step.kind == "stdout"));
        let is_terminal = io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        // A bar would garble records that are printed on the same terminal.
        let has_bar = is_log_text && is_terminal && !(prints && io::stdout().is_terminal());
        Self { has_bar, began: Instant::now(), next_line: PAUSES.0 }
    }

    pub fn show(&mut self, summary: &Summary) {
        let (done, age) = (summary.done(), self.began.elapsed());
        if self.has_bar {
            let bar = done.map(|done| format!("[{:BAR_WIDTH$}] ", "#".repeat((done * BAR_WIDTH as f64) as usize)));
            logging::show_below(&(bar.unwrap_or_default() + &progress(summary)));
        } else if age >= self.next_line {
            self.next_line = age + (age / 4).clamp(PAUSES.0, PAUSES.1);
            tracing::info!("{}", progress(summary));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.has_bar {
            logging::show_below("");
        }
    }
}

fn progress(summary: &Summary) -> String {
    let done = summary.done();
    let percent = done.map(|done| format!("{}% ", (done * 100.0) as u64)).unwrap_or_default();
    let outlook = match (&summary.problem, done) {
        (Some(problem), _) => format!("waiting for {problem}"),
        (None, Some(done @ 0.01..1.0)) => format!("{} left", duration(summary.run.seconds * (1.0 - done) / done)),
        (None, _) => format!("{} a second", rate(summary.records_per_second)),
    };
    format!("{percent}{}; {outlook}", counts(&summary.run))
}

pub fn counts(run: &RunStatus) -> String {
    let dropped = if run.dropped > 0 { format!(", {} dropped", grouped(run.dropped)) } else { String::new() };
    format!("{} read, {} written, {} dirty{dropped}", grouped(run.read), grouped(run.written), grouped(run.dirty))
}

/// Gives an error unless the job has finished.
pub fn conclude(summary: &Summary, was_restarted: bool, json: bool, out: &mut impl Write) -> Result<()> {
    let Summary { outcome, run, queued, .. } = summary;
    let how = match outcome {
        Outcome::Finished => "finished",
        Outcome::Failed => "failed",
        Outcome::GaveUp => "gave up",
        Outcome::Running | Outcome::Stopped => "stopped",
    };
    let [age, readers, writers] = [run.seconds, run.reader_wait_seconds, run.writer_wait_seconds].map(duration);
    let queued = if *queued > 0 { format!(", {} queued", grouped(*queued)) } else { String::new() };
    let (counts, rate) = (counts(run), rate(summary.records_per_second));
    tracing::info!("{how} after {age}: {counts}{queued}; {rate} a second; readers waited {readers}, writers {writers}");
    if json {
        // On one line, which is the last even if the flow prints its records.
        writeln!(out, "{}", serde_json::to_string(summary)?)?;
        out.flush()?;
    }
    match (outcome, &run.failure) {
        (Outcome::Finished, _) if run.read + run.written == 0 && !was_restarted => {
            tracing::info!("there was nothing new to read; `--restart` reads everything again");
        }
        (Outcome::Finished, _) => {}
        (Outcome::Failed, Some(why)) => {
            bail!("the job failed: {why}\nraise the limit to go on from there, or start over with `--restart`")
        }
        (_, Some(why)) => bail!("the job gave up: {why}\nrun it again to go on from there"),
        (_, None) => bail!("the job was stopped before its end; run it again to go on from there"),
    }
    Ok(())
}
