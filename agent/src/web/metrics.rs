//! The status in Prometheus's text format.

use std::fmt::Write;

use weirgate_engine::ProcessorStatus;
use weirgate_store::QueueReport;

use crate::commands::Status;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A name, what it means, and its value for one subject. A name that ends in `_total` is a counter.
type Metric<Of> = (&'static str, &'static str, fn(&Of) -> f64);

const OF_AGENT: [Metric<Status>; 7] = [
    ("uptime_seconds", "Time since the agent started.", |it| it.uptime_seconds as f64),
    ("flow_version", "The version of the running flow.", |it| it.flow.flow_version as f64),
    ("storage_used_bytes", "What the data folder holds.", |it| it.storage.used_bytes as f64),
    ("storage_max_bytes", "The storage quota.", |it| it.storage.max_bytes as f64),
    ("storage_failing", "1 while records cannot be stored.", |it| it.storage.problem.is_some().into()),
    ("storage_damaged", "1 if damage was found and set aside.", |it| (!it.storage.damage.is_empty()).into()),
    ("non_finite_numbers_total", "NaNs and infinities written as null.", |it| it.non_finite_as_null as f64),
];

const OF_PROCESSOR: [Metric<ProcessorStatus>; 8] = [
    ("records_in_total", "Records that it took in.", |it| it.figures.totals.records_in as f64),
    ("records_out_total", "Records that it passed on or delivered.", |it| it.figures.totals.records_out as f64),
    ("records_dropped_total", "Records dropped by a rule of the flow.", |it| it.figures.totals.dropped as f64),
    ("records_failed_total", "Records that left by its failure port.", |it| it.figures.totals.failed as f64),
    ("input_wait_seconds_total", "Time spent waiting for input.", |it| it.figures.input_wait_seconds),
    ("output_wait_seconds_total", "Time spent waiting for its output.", |it| it.figures.output_wait_seconds),
    ("failing", "1 while something keeps it from working.", |it| it.figures.problem.is_some().into()),
    ("held", "1 while it, or a transform that it feeds, is stopped.", |it| it.held.into()),
];

const OF_QUEUE: [Metric<QueueReport>; 5] = [
    ("records", "Records that wait in it.", |it| it.records as f64),
    ("bytes", "What they take on disk.", |it| it.bytes as f64),
    ("max_bytes", "Its share of the quota.", |it| it.max_bytes.map_or(f64::NAN, |bytes| bytes as f64)),
    ("full", "1 while it holds a sender back.", |it| it.full.into()),
    ("records_dropped_total", "Records dropped to make room.", |it| it.dropped as f64),
];

#[cfg(feature = "workflows")]
const OF_WORKFLOW: [Metric<crate::workflows::WorkflowStatus>; 4] = [
    ("runs_unfinished", "Runs that are held, queued, running or suspended.", |it| it.unfinished as f64),
    ("runs_failed_total", "Runs that have failed.", |it| it.failures as f64),
    ("failing", "1 from a run that fails until a later one succeeds.", |it| it.failed.is_some().into()),
    ("last_success_timestamp_seconds", "When a run last succeeded, or 0.", |it| {
        it.succeeded_at.map_or(0.0, |time| time.as_second() as f64)
    }),
];

struct Page(String);

impl Page {
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        samples.into_iter().for_each(|(labels, value)| _ = writeln!(self.0, "{name}{labels} {value}"));
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!(
        "{{{}}}",
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)))).join(",")
    )
}

pub fn render(status: &Status) -> String {
    let (mut page, processors) = (Page(String::new()), &status.flow.processors);
    let identity = labels(&[("id", &status.id), ("version", &status.version)]);
    page.add("weirgate_info", "The device's id and the agent's version.", [(identity, 1.0)]);
    for (name, help, value) in OF_AGENT {
        page.add(&format!("weirgate_{name}"), help, [(String::new(), value(status))]);
    }
    for (name, help, value) in OF_PROCESSOR {
        let sample = |it: &ProcessorStatus| (labels(&[("processor", &it.name), ("type", &it.kind)]), value(it));
        page.add(&format!("weirgate_processor_{name}"), help, processors.iter().map(sample));
    }
    let counters = processors.iter().flat_map(|processor| {
        let named = |event: &str| labels(&[("processor", &processor.name), ("event", event)]);
        processor.figures.counters.iter().map(move |(event, count)| (named(event), *count as f64))
    });
    page.add("weirgate_processor_events_total", "What only some processors count, such as shed records.", counters);
    let queues = || status.queues.iter().map(|queue| (labels(&[("queue", &queue.name)]), &queue.report));
    for (name, help, value) in OF_QUEUE {
        page.add(&format!("weirgate_queue_{name}"), help, queues().map(|(labels, queue)| (labels, value(queue))));
    }
    let age = |queue: &QueueReport| queue.oldest.map_or(0.0, |time| status.time.duration_since(time).as_secs_f64());
    let ages = queues().map(|(labels, queue)| (labels, age(queue).max(0.0)));
    page.add("weirgate_queue_oldest_age_seconds", "How long ago its oldest record was received.", ages);
    #[cfg(feature = "workflows")]
    for (name, help, value) in OF_WORKFLOW {
        let samples = status.workflows.iter().map(|it| (labels(&[("workflow", &it.name)]), value(it)));
        page.add(&format!("weirgate_workflow_{name}"), help, samples);
    }
    page.add("process_resident_memory_bytes", "Resident memory.", resident_bytes().map(|it| (String::new(), it)));
    let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    let cpu = (String::new(), cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9);
    page.add("process_cpu_seconds_total", "User and system CPU time.", [cpu]);
    page.0
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
