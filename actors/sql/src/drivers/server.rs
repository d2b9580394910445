//! What the drivers of the two servers share: a runtime to block on, and dates as text.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use weirgate_core::Text;

use super::Refused;
use crate::worker::Stop;

const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
const PARTING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Line {
    runtime: Runtime,
    stop: Stop,
    /// The server may still be running a statement.
    pub is_busy: bool,
}

impl Line {
    pub fn new(stop: Stop) -> Result<Self> {
        Ok(Self { runtime: Builder::new_current_thread().enable_all().build()?, stop, is_busy: false })
    }

    pub fn run<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(async {
            tokio::select! {
                biased;
                result = work => result,
                () = self.stop.comes() => bail!("the work was stopped"),
            }
        });
        self.is_busy = result.as_ref().is_err_and(|error| !error.is::<Refused>() && self.stop.has_come());
        result
    }

    pub fn connect<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run(async { timeout(CONNECT_PATIENCE, work).await.ok().context("the server does not answer")? })
    }

    /// Runs `work` briefly, even after a stop.
    pub fn part(&self, work: impl Future) {
        self.runtime.block_on(async { drop(timeout(PARTING_PATIENCE, work).await) });
    }
}

/// Says what to do about an error that comes from TLS.
pub fn explain_tls(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.find_map(|cause| weirgate_net::tls::explain(cause.downcast_ref()?, "server", "no TLS"))
}

fn push_digits(out: &mut Text, number: u64, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number);
    (digits.len()..width).for_each(|_| out.push('0'));
    out.push_str(digits);
}

/// `2027-01-08`.
pub fn push_date(out: &mut Text, year: u64, month: u64, day: u64) {
    push_digits(out, year, 4);
    for part in [month, day] {
        out.push('-');
        push_digits(out, part, 2);
    }
}

/// `12:00:00`, and six digits more unless the second is whole.
pub fn push_time(out: &mut Text, seconds: u64, micros: u64) {
    push_digits(out, seconds / 3600, 2);
    for part in [seconds / 60 % 60, seconds % 60] {
        out.push(':');
        push_digits(out, part, 2);
    }
    if micros > 0 {
        out.push('.');
        push_digits(out, micros, 6);
    }
}
