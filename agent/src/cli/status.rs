//! `weirgate status` for people.

use std::io::Write;

use anyhow::Result;
use weirgate_core::ByteSize;
use weirgate_core::monitor::printable;
use weirgate_engine::ProcessorStatus;
use weirgate_mqtt::Traffic;
use weirgate_store::DEAD_LETTERS;

use super::door::Door;
use super::table::{self, age, duration, grouped};
use super::{counted, print_json};
use crate::commands::{Command, QueueStatus, Status, is_dead_letters};
use crate::fleet::protocol::Standing;
use crate::flows::Origin;
use crate::logging::shortened;

pub async fn show(door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
    let status: Status = door.call(Command::Status).await?;
    if json {
        return print_json(out, &status);
    }
    let state = match (status.running, status.stopped_at) {
        (true, _) => format!("running for {}", duration(status.uptime_seconds as f64)),
        (false, Some(time)) => {
            format!("not running (figures from its last clean stop, {} ago)", age(time, status.time))
        }
        (false, None) => "not running".into(),
    };
    let (used, max) = (ByteSize(status.storage.used_bytes), ByteSize(status.storage.max_bytes));
    writeln!(out, "{} is {state}; storage holds {used} of {max}", printable(&status.id))?;
    if let Some(written) = &status.written {
        writeln!(out, "{} written to disk, which is {} a day", ByteSize(written.bytes), ByteSize(written.bytes_a_day))?;
    }
    if let Some(fleet) = &status.fleet {
        let trial = if fleet.standing.on_trial { ", on trial" } else { "" };
        writeln!(out, "its flow is {}{trial}", flow_name(&fleet.standing))?;
    }
    if let Some(run) = &status.flow.run {
        writeln!(out, "the job's run: {}", super::progress::counts(run))?;
    }
    writeln!(out)?;
    #[cfg(feature = "cluster")]
    if status.cluster.is_some() {
        super::cluster::print_nodes(&door.call(Command::ClusterStatus).await?, out)?;
    }
    if !status.flow.processors.is_empty() {
        let heading = ["PROCESSOR", "TYPE", "IN", "OUT", "DROPPED", "FAILED", "IN/S", "OUT/S", "WAIT IN", "WAIT OUT"];
        table::print(out, &heading, 2, status.flow.processors.iter().map(processor_row).collect())?;
        writeln!(out)?;
    }
    print_queues(&status, out)?;
    if !status.connections.is_empty() {
        writeln!(out)?;
        let heading = ["CONNECTION", "CLIENT ID", "SENT", "RECEIVED", "PACKETS", "CONNECTS"];
        table::print(out, &heading, 2, status.connections.iter().map(connection_row).collect())?;
    }
    let notes = notes(&status);
    #[cfg(feature = "cluster")]
    let notes = [status.cluster.as_ref().map(super::cluster::cluster_notes).unwrap_or_default(), notes].concat();
    if !notes.is_empty() {
        writeln!(out)?;
    }
    notes.iter().try_for_each(|note| Ok(writeln!(out, "{}", printable(&shortened(note)))?))
}

pub fn rate(rate: f64) -> String {
    if rate < 100.0 { format!("{rate:.1}") } else { grouped(rate as u64) }
}

fn processor_row(ProcessorStatus { name, kind, figures, .. }: &ProcessorStatus) -> Vec<String> {
    let totals = [figures.totals.records_in, figures.totals.records_out, figures.totals.dropped, figures.totals.failed];
    let rates = [figures.in_per_second, figures.out_per_second].map(rate);
    let waits = [figures.input_wait_seconds, figures.output_wait_seconds].map(duration);
    [name.to_string(), kind.to_string()].into_iter().chain(totals.map(grouped)).chain(rates).chain(waits).collect()
}

fn connection_row(traffic: &Traffic) -> Vec<String> {
    let bytes = [traffic.bytes_sent, traffic.bytes_received].map(|bytes| ByteSize(bytes).to_string());
    let counts = [traffic.packets_sent + traffic.packets_received, traffic.connects].map(grouped);
    [traffic.address.to_string(), printable(&traffic.client_id)].into_iter().chain(bytes).chain(counts).collect()
}

pub fn print_queues(status: &Status, out: &mut impl Write) -> Result<()> {
    let row = |QueueStatus { name, report, .. }: &QueueStatus| {
        let limit = report.max_bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string());
        let oldest = report.oldest.map_or("-".into(), |time| age(time, status.time));
        vec![name.clone(), grouped(report.records), ByteSize(report.bytes).to_string(), limit, oldest]
    };
    Ok(table::print(out, &["QUEUE", "RECORDS", "SIZE", "LIMIT", "OLDEST"], 1, status.queues.iter().map(row).collect())?)
}

pub fn flow_name(standing: &Standing) -> String {
    match standing.origin {
        Origin::None => "none".into(),
        Origin::Local => "local".into(),
        Origin::Pushed => standing.version.to_string(),
    }
}

/// A rejection is old news once a later version is in force.
pub fn fleet_notes(Standing { version, rejected, stuck, refused, .. }: &Standing) -> Vec<String> {
    let stuck = stuck.iter().map(|it| match it.version {
        0 => format!("cannot run its own flow: {}", it.reason),
        version => format!("cannot run version {version}: {}", it.reason),
    });
    let rejected = rejected.first().filter(|it| it.version > *version);
    let rejected = rejected.map(|it| format!("rejected version {}: {}", it.version, it.reason));
    stuck.chain(rejected).chain(refused.iter().map(|reason| format!("refused a push: {reason}"))).collect()
}

/// What an operator should know, the most pressing first.
pub fn notes(status: &Status) -> Vec<String> {
    let mut notes: Vec<_> = status.storage.problem.iter().map(|problem| format!("storage: {problem}")).collect();
    notes.extend(status.storage.damage.iter().map(|damage| format!("storage: {damage}")));
    notes.extend(status.flow.run.iter().filter_map(|run| Some(format!("the job failed: {}", run.failure.as_ref()?))));
    #[cfg(feature = "workflows")]
    for run in status.workflows.iter().filter_map(|workflow| workflow.failed.as_ref()) {
        let ago = run.ended.map(|ended| format!(" {} ago", age(ended, status.time))).unwrap_or_default();
        let error = run.error.as_deref().unwrap_or_default();
        notes.push(format!("workflow {}: run {} failed{ago}: {error}", run.workflow, run.id));
    }
    if let Some(fleet) = &status.fleet {
        let all = fleet.problem.iter().cloned().chain(fleet_notes(&fleet.standing));
        notes.extend(all.map(|note| format!("fleet: {note}")));
    }
    for QueueStatus { name, report, unread } in &status.queues {
        let held = "its queue is full, and holds its senders back";
        let stranded = format!("no processor reads this queue; `weirgate queue retry {name} --to PROCESSOR` moves it");
        let dropped = format!("{} dropped to make room", counted(report.dropped, "record"));
        let of_step = if name == DEAD_LETTERS { String::new() } else { format!(" {name}") };
        let dead = &format!("`weirgate queue peek{of_step}` shows why they failed");
        let has_dead_letters = is_dead_letters(name) && report.records > 0;
        let all = [(report.full, held), (*unread, &stranded), (report.dropped > 0, &dropped), (has_dead_letters, dead)];
        notes.extend(all.iter().filter(|(applies, _)| *applies).map(|(_, note)| format!("{name}: {note}")));
    }
    for ProcessorStatus { name, figures, stopped, .. } in &status.flow.processors {
        notes.extend(
            (*stopped && status.running).then(|| format!("{name}: stopped; `weirgate start {name}` starts it")),
        );
        notes.extend(figures.problem.iter().map(|problem| format!("{name}: now: {problem}")));
        notes.extend(
            figures.never_seen.iter().map(|field| format!("{name}: no record has had `{field}`; is it misspelt?")),
        );
        for error in &figures.errors {
            let times = if error.count > 1 { format!(", {} times", grouped(error.count)) } else { String::new() };
            notes.push(format!("{name}: {} ago{times}: {}", age(error.time, status.time), error.message));
        }
        let counters: Vec<_> =
            figures.counters.iter().map(|(what, count)| format!("{what} {}", grouped(*count))).collect();
        notes.extend((!counters.is_empty()).then(|| format!("{name}: {}", counters.join(", "))));
    }
    let nulls = status.non_finite_as_null;
    notes.extend(
        (nulls > 0).then(|| format!("{} with no JSON form (NaN, infinity) sent as null", counted(nulls, "number"))),
    );
    notes
}
