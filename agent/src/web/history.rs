//! Rates and depths over time, for the console's plots. It lives in memory and has a fixed size for each processor.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;
use weirgate_core::{Text, Timestamp};

use crate::commands::Status;

pub const PACE: Duration = Duration::from_secs(2);
const POINTS: usize = 300;
/// Looks for each point: ten minutes, two hours and a day in all.
const STRIDES: [u64; 3] = [1, 12, 144];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    InPerSecond,
    OutPerSecond,
    FailedPerSecond,
    /// The most that a queue held.
    QueuedRecords,
    StorageBytes,
}

impl Measure {
    fn is_rate(self) -> bool {
        self < Self::QueuedRecords
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Plots {
    step_seconds: u64,
    /// The time of each series' last value.
    #[schemars(with = "String")]
    end: Timestamp,
    series: Vec<Series>,
}

#[derive(Serialize, JsonSchema)]
pub struct Series {
    measure: Measure,
    /// A processor or a queue.
    name: Text,
    /// Oldest first.
    values: Vec<f32>,
}

#[derive(Default)]
struct Line {
    /// A rate's counter, at the last look.
    total: u64,
    /// By stride: the points, and the sum of a rate or the peak of a depth since the last of them.
    tracks: [(VecDeque<f32>, f32); STRIDES.len()],
}

#[derive(Default)]
pub struct History {
    lines: BTreeMap<(Measure, Text), Line>,
    looks: u64,
    last_look: Option<Instant>,
    ends: [Timestamp; STRIDES.len()],
}

impl History {
    /// What the status no longer has is forgotten.
    pub fn note(&mut self, status: &Status) {
        let of_processors = status.flow.processors.iter().flat_map(|processor| {
            let (name, totals) = (processor.name.as_str(), processor.figures.totals);
            let measures = [Measure::InPerSecond, Measure::OutPerSecond, Measure::FailedPerSecond];
            measures.into_iter().zip([totals.records_in, totals.records_out, totals.failed]).map(move |it| (name, it))
        });
        let of_queues = status.queues.iter().map(|it| (it.name.as_str(), (Measure::QueuedRecords, it.report.records)));
        let storage = ("storage", (Measure::StorageBytes, status.storage.used_bytes));
        let elapsed = self.last_look.replace(Instant::now()).map_or(PACE, |last| last.elapsed());
        self.add(of_processors.chain(of_queues).chain([storage]), elapsed, status.time);
    }

    fn add<'a>(&mut self, figures: impl Iterator<Item = (&'a str, (Measure, u64))>, elapsed: Duration, now: Timestamp) {
        let mut before = std::mem::take(&mut self.lines);
        self.looks += 1;
        let is_due = STRIDES.map(|stride| self.looks.is_multiple_of(stride));
        for (name, (measure, figure)) in figures {
            let key = (measure, Text::from(name));
            let mut line = before.remove(&key).unwrap_or_default();
            // A processor that was changed counts from zero again.
            let more = figure.checked_sub(std::mem::replace(&mut line.total, figure)).unwrap_or(figure);
            for (((points, pending), stride), is_due) in line.tracks.iter_mut().zip(STRIDES).zip(is_due) {
                *pending = match measure.is_rate() {
                    true => *pending + more as f32 / elapsed.as_secs_f32().max(0.1) / stride as f32,
                    false => pending.max(figure as f32),
                };
                if is_due {
                    points.drain(..(points.len() + 1).saturating_sub(POINTS));
                    points.push_back(std::mem::take(pending));
                }
            }
            self.lines.insert(key, line);
        }
        self.ends.iter_mut().zip(is_due).filter(|(_, is_due)| *is_due).for_each(|(end, _)| *end = now);
    }

    /// The finest track that reaches this far back.
    pub fn plots(&self, seconds: u64) -> Plots {
        let steps = STRIDES.map(|stride| stride * PACE.as_secs());
        let track = steps.iter().position(|step| step * POINTS as u64 >= seconds).unwrap_or(steps.len() - 1);
        let series = |((measure, name), line): (&(Measure, Text), &Line)| Series {
            measure: *measure,
            name: name.clone(),
            values: line.tracks[track].0.iter().copied().collect(),
        };
        Plots { step_seconds: steps[track], end: self.ends[track], series: self.lines.iter().map(series).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_span_has_mean_rates_and_peak_depths_and_no_track_grows_without_bound() {
        let mut history = History::default();
        for look in 1..=1200 {
            let figures = [("a", (Measure::OutPerSecond, look * 24)), ("q", (Measure::QueuedRecords, look % 12))];
            history.add(figures.into_iter(), PACE, Timestamp::UNIX_EPOCH);
        }
        let (short, long) = (history.plots(600), history.plots(7200));
        assert_eq!((short.step_seconds, &short.series[0].values), (2, &vec![12.0; 300]));
        assert_eq!([&long.series[0].values, &long.series[1].values], [&vec![12.0; 100], &vec![11.0; 100]]);
    }
}
