//! The commands that work on an agent, whether it is on this machine or in a fleet.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use weirgate_core::Text;
use weirgate_core::monitor::printable;
use weirgate_core::settings::SourceFile;

use super::door::Door;
use super::{audit, counted, print_json, queue, status, top, wrong_call};
use crate::commands::{Applied, Checked, Command, FlowText, Tapped, TappedRecord, WrongCall};
use crate::flows::DryRun;
use crate::logging::Level;

#[derive(Subcommand)]
pub enum Action {
    /// Show each processor's rates, queue and errors, on a running or a stopped agent
    Status,
    /// Watch rates, queues and errors live in the terminal
    Top,
    /// Look into queues and dead letters, and retry or purge their records
    #[command(subcommand)]
    Queue(queue::Action),
    /// Find out what happened to records, and send them again
    #[command(subcommand)]
    #[cfg(feature = "provenance")]
    Provenance(super::provenance::Action),
    /// Run workflows, and look at their runs
    #[command(subcommand)]
    #[cfg(feature = "workflows")]
    Job(super::job::Action),
    /// Show the nodes of this agent's cluster, and offload or remove one
    #[command(subcommand)]
    #[cfg(feature = "cluster")]
    Cluster(super::cluster::Action),
    /// Read the flow file again, and change only what differs; SIGHUP does the same
    Reload {
        /// Go back to the device's own flow file, even if a pushed flow is running
        #[arg(long)]
        local: bool,
    },
    /// Show the running flow, try another on recent input, or replace it
    #[command(subcommand)]
    Flow(FlowAction),
    /// Stop one processor, until it is started or the agent restarts; its records wait
    Stop { processor: Text },
    /// Start a processor that was stopped
    Start { processor: Text },
    /// Show records as they leave a processor, or as they reach a sink
    Tap {
        #[arg(value_name = "PROCESSOR[.PORT]")]
        output: String,
        /// End after this many
        #[arg(short = 'n', long)]
        limit: Option<usize>,
    },
    /// Show who changed what, newest first
    Audit {
        /// How many changes at most
        #[arg(short = 'n', long, default_value_t = 20)]
        limit: usize,
    },
    /// Change how much the running agent logs
    LogLevel { level: Level },
}

#[derive(Subcommand)]
pub enum FlowAction {
    /// Print the running flow, with its passwords hidden
    Show,
    /// Run a flow on the agent's recent input and show how the output would differ; nothing is sent or stored
    Try { flow: PathBuf },
    /// Write a flow into the agent's flow file, and run it
    Apply { flow: PathBuf },
}

impl Action {
    pub async fn run(self, door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
        let read = |path: PathBuf| SourceFile::read(&path).map(|file| file.text.clone()).map_err(wrong_call);
        match self {
            Self::Top if !json => top::run(door, out).await,
            Self::Status | Self::Top => status::show(door, json, out).await,
            Self::Audit { limit } => audit::show(door, limit, json, out).await,
            Self::Queue(action) => action.run(door, json, out).await,
            #[cfg(feature = "provenance")]
            Self::Provenance(action) => action.run(door, json, out).await,
            #[cfg(feature = "workflows")]
            Self::Job(action) => action.run(door, json, out).await,
            #[cfg(feature = "cluster")]
            Self::Cluster(action) => action.run(door, json, out).await,
            Self::Reload { local } => apply(door, Command::Reload { local }, json, out).await,
            Self::Flow(FlowAction::Apply { flow }) => {
                apply(door, Command::FlowApply { text: read(flow)?, confined: false }, json, out).await
            }
            Self::Flow(FlowAction::Try { flow }) => try_flow(door, read(flow)?, json, out).await,
            Self::Flow(FlowAction::Show) => {
                let flow: FlowText = door.call(Command::FlowGet).await?;
                let mut lines = flow.text.lines().map(printable);
                if json { print_json(out, &flow) } else { lines.try_for_each(|line| Ok(writeln!(out, "{line}")?)) }
            }
            Self::Stop { processor } => switch(door, Command::ProcessorStop { processor }, json, out).await,
            Self::Start { processor } => switch(door, Command::ProcessorStart { processor }, json, out).await,
            Self::Tap { output, limit } => tap(door, output, limit.unwrap_or(usize::MAX), json, out).await,
            Self::LogLevel { level } => door.call::<Level>(Command::LogLevel { level }).await.map(drop),
        }
    }
}

async fn apply(door: &mut Door, command: Command, json: bool, out: &mut impl Write) -> Result<()> {
    let applied: Applied = door.call(command).await?;
    if json {
        return print_json(out, &applied);
    }
    let warnings = applied.warnings.iter().map(|warning| format!("warning: {warning}"));
    let unread = applied.unread_queues.iter().map(|name| {
        format!("the queue {name} is kept, and nothing reads it; `weirgate queue retry {name} --to PROCESSOR` moves it")
    });
    let mut lines = std::iter::once(format!("running: {}", applied.difference)).chain(warnings).chain(unread);
    lines.try_for_each(|line| Ok(writeln!(out, "{}", printable(&line))?))
}

async fn try_flow(door: &mut Door, text: String, json: bool, out: &mut impl Write) -> Result<()> {
    let checked: Checked = door.call(Command::FlowCheck { text, confined: false }).await?;
    if json {
        print_json(out, &checked)?;
    } else {
        describe_check(&checked).iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
    }
    ensure!(checked.valid, WrongCall("the flow is not valid".into()));
    Ok(())
}

pub fn describe_check(checked: &Checked) -> Vec<String> {
    let findings = checked.findings.iter().map(|it| format!("{}: {it}", it.severity));
    findings.chain(checked.dry_run.iter().flat_map(describe_dry_run)).collect()
}

fn describe_dry_run(run: &DryRun) -> Vec<String> {
    let verdict = format!("{} of {} would end differently", run.differing, counted(run.inputs, "recent record"));
    let mut lines = vec![run.difference.to_string(), verdict];
    lines.extend(run.untried.iter().map(|source| format!("  {source} has no recent input to try")));
    let changed = run.difference.changed.keys().filter(|name| run.sources.contains(name));
    lines.extend(changed.map(|source| format!("  the change to {source} is not tried, as its input is from before")));
    lines.extend(run.outputs.iter().map(|(to, count)| format!("  {to}: {} -> {}", count.running, count.candidate)));
    for example in &run.examples {
        lines.push(format!("from {}: {}", example.source, example.input));
        let (running, candidate) = (&example.outputs.running, &example.outputs.candidate);
        for (sign, outputs, others) in [('-', running, candidate), ('+', candidate, running)] {
            lines.extend(outputs.is_empty().then(|| format!("  {sign} nothing")));
            for output in outputs.iter().filter(|output| !others.contains(output)) {
                let detail = if output.detail.is_empty() { String::new() } else { format!(" ({})", output.detail) };
                lines.push(format!("  {sign} {}{detail}: {}", output.to, output.content));
            }
        }
    }
    lines
}

async fn switch(door: &mut Door, command: Command, json: bool, out: &mut impl Write) -> Result<()> {
    let held: Vec<String> = door.call(command).await?;
    match json {
        true => print_json(out, &serde_json::json!({ "held": held })),
        false if held.is_empty() => Ok(writeln!(out, "every processor is running")?),
        false => Ok(writeln!(out, "stopped or held back: {}", printable(&held.join(", ")))?),
    }
}

async fn tap(door: &mut Door, output: String, mut limit: usize, json: bool, out: &mut impl Write) -> Result<()> {
    let mut tap = None;
    while limit > 0 {
        let tapped: Tapped = door.call(Command::Tap { output: output.clone(), tap }).await?;
        for shown @ TappedRecord { port, record } in tapped.records.iter().take(limit) {
            let line = match (&record.content, &record.content_base64) {
                _ if json => serde_json::to_string(shown)?,
                (Some(content), _) => weirgate_core::json::read(content.get()).unwrap_or(content.to_string()),
                (_, Some(base64)) => format!("base64 {base64}"),
                _ => "(large content)".into(),
            };
            match json {
                true => writeln!(out, "{line}")?,
                false => writeln!(out, "{:.3} {} {}", record.time, printable(port), printable(&line))?,
            }
        }
        out.flush()?;
        (tap, limit) = (Some(tapped.tap), limit.saturating_sub(tapped.records.len()));
        if tapped.missed > 0 && limit > 0 {
            writeln!(std::io::stderr(), "({} passed unseen)", counted(tapped.missed, "record"))?;
        }
    }
    Ok(())
}
