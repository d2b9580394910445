//! The source that reads the host's own figures from /proc and /sys.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{FilePath, Map, Period, Port, Progress, Session, Settings, Source, Value};
use weirgate_processors::schedule::{Ticker, When};

/// The first record's `cpu_percent` is measured over this long.
const FIRST_SAMPLE: Duration = Duration::from_millis(250);

/// Makes a record of the host's load, memory, disks, network and temperature. What the host does not tell is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostMetricsSettings {
    /// The time between records, by default a minute. The first comes at once.
    every: Option<Period>,
    /// A schedule instead, as for `generate`.
    cron: Option<String>,
    /// The time zone of `cron`. By default UTC.
    time_zone: Option<String>,
    /// A path on each file system to report. By default `/`.
    #[serde(default)]
    disks: Vec<FilePath>,
}

impl HostMetricsSettings {
    fn when(&self) -> When<'_> {
        When(self.every.or(self.cron.is_none().then_some(Period::seconds(60))), &self.cron, &self.time_zone)
    }
}

impl Settings for HostMetricsSettings {
    fn check(&self, objections: &mut Objections) {
        self.when().check(objections);
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Parsed, ..Description::default() }
    }
}

pub struct HostMetrics {
    ticker: Ticker,
    disks: Arc<[PathBuf]>,
    cpu: Option<CpuTicks>,
}

impl Source for HostMetrics {
    type Settings = HostMetricsSettings;

    fn open(settings: Arc<HostMetricsSettings>, _: &Session) -> Result<Self> {
        let named = settings.disks.iter().map(|path| path.to_path_buf());
        let disks = named.chain(settings.disks.is_empty().then(|| "/".into())).collect();
        Ok(Self { ticker: settings.when().ticker()?, disks, cpu: None })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        self.ticker.tick(session).await?;
        if self.cpu.is_none() {
            self.cpu = CpuTicks::of(&text("/proc/stat"));
            tokio::time::sleep(FIRST_SAMPLE).await;
        }
        let before = std::mem::replace(&mut self.cpu, CpuTicks::of(&text("/proc/stat")));
        let cpu_percent = before.zip(self.cpu).and_then(|(before, now)| now.percent_since(before));
        // A network file system may hang.
        let disks = self.disks.clone();
        let figures = tokio::task::spawn_blocking(move || figures(cpu_percent, &disks)).await?;
        let record = session.create(Value::from(figures), Map::default());
        session.emit(record, Port::SUCCESS);
        Ok(Progress::More)
    }
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number_at<T: std::str::FromStr>(text: &str, word: usize) -> Option<T> {
    text.split_whitespace().nth(word)?.parse().ok()
}

/// To a tenth.
fn percent(part: u64, whole: u64) -> Option<Value> {
    (whole > 0).then(|| ((part as f64 * 1000.0 / whole as f64).round() / 10.0).into())
}

fn present<const COUNT: usize>(figures: [(&str, Option<Value>); COUNT]) -> Map {
    figures.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

#[derive(Clone, Copy)]
struct CpuTicks {
    idle: u64,
    total: u64,
}

impl CpuTicks {
    fn of(stat: &str) -> Option<Self> {
        // The columns after these count time a second time.
        let ticks: Vec<u64> = (1..=8).map(|word| number_at(stat.lines().next()?, word)).collect::<Option<_>>()?;
        Some(Self { idle: ticks[3] + ticks[4], total: ticks.iter().sum() })
    }

    fn percent_since(self, before: Self) -> Option<Value> {
        let total = self.total.saturating_sub(before.total);
        percent(total.saturating_sub(self.idle.saturating_sub(before.idle)), total)
    }
}

fn figures(cpu_percent: Option<Value>, disks: &[PathBuf]) -> Map {
    let (load, memory) = (text("/proc/loadavg"), text("/proc/meminfo"));
    let bytes =
        |name| memory.lines().find_map(|line| number_at::<u64>(line.strip_prefix(name)?, 0)).map(|kib| kib * 1024);
    let (total, available) = (bytes("MemTotal:"), bytes("MemAvailable:"));
    let swap_used = bytes("SwapTotal:").zip(bytes("SwapFree:")).map(|(total, free)| total.saturating_sub(free));
    let disks: Map = disks.iter().filter_map(|path| Some((path.display().to_string(), disk(path)?))).collect();
    present([
        ("uptime_seconds", number_at::<f64>(&text("/proc/uptime"), 0).map(|seconds| (seconds as u64).into())),
        ("cpu_percent", cpu_percent),
        ("load_1", number_at(&load, 0).map(Value::Float)),
        ("load_5", number_at(&load, 1).map(Value::Float)),
        ("load_15", number_at(&load, 2).map(Value::Float)),
        ("memory_total", total.map(Value::from)),
        ("memory_available", available.map(Value::from)),
        ("memory_percent", total.zip(available).and_then(|(total, left)| percent(total.saturating_sub(left), total))),
        ("swap_used", swap_used.map(Value::from)),
        ("temperature", hottest_zone().map(Value::Float)),
        ("disks", Some(disks.into())),
        ("network", Some(interfaces(&text("/proc/net/dev")).into())),
    ])
}

/// As `df` counts: what is reserved for root is neither used nor available.
fn disk(path: &Path) -> Option<Map> {
    let about = rustix::fs::statvfs(path).ok()?;
    let used = about.f_blocks.saturating_sub(about.f_bfree);
    Some(present([
        ("total", Some((about.f_blocks * about.f_frsize).into())),
        ("available", Some((about.f_bavail * about.f_frsize).into())),
        ("percent", percent(used, used + about.f_bavail)),
    ]))
}

fn hottest_zone() -> Option<f64> {
    let zones = fs::read_dir("/sys/class/thermal").ok()?.flatten();
    zones.filter_map(|zone| number_at::<i32>(&text(zone.path().join("temp")), 0)).max().map(|it| f64::from(it) / 1000.0)
}

fn interfaces(table: &str) -> Map {
    let rows = table.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| name.trim() != "lo");
    let counters = |row: &str| {
        let columns = [("received_bytes", 0), ("sent_bytes", 8), ("receive_errors", 2), ("send_errors", 10)];
        present(columns.map(|(name, word)| (name, number_at::<u64>(row, word).map(Value::from))))
    };
    rows.map(|(name, row)| (name.trim(), counters(row))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_a_disk_counts_as_idle_and_a_guest_counts_once() {
        let before = CpuTicks::of("cpu  100 0 100 700 100 0 0 0 50 0\ncpu0 1 2").unwrap();
        let now = CpuTicks::of("cpu  120 0 105 750 125 0 0 0 70 0\n").unwrap();
        assert_eq!(now.percent_since(before), Some(25.0.into()));
        assert_eq!(now.percent_since(now), None);
    }

    #[test]
    fn each_interface_but_loopback_has_its_counters() {
        let table = "Inter-| Receive\n face |bytes\n    lo: 1 1 0 0 0 0 0 0 1 1 0 0 0 0 0 0\n  eth0:5000000000 9 2 0 0 0 0 0 70 8 3 0 0 0 0 0\n";
        let expected = r#"{"eth0":{"received_bytes":5000000000,"sent_bytes":70,"receive_errors":2,"send_errors":3}}"#;
        assert_eq!(Value::from(interfaces(table)).to_string(), expected);
    }
}
