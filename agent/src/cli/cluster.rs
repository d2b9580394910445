//! `weirgate cluster`.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use weirgate_core::monitor::{Totals, printable};

use super::door::Door;
use super::status::{notes, rate};
use super::table::{self, age, grouped};
use super::{counted, print_json};
use crate::cluster::{ClusterStatus, NodeState, NodeSummary, Overview};
use crate::commands::{Command, Status};
use crate::logging::{self, shortened};

const LOOKS_APART: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Action {
    /// Show each node, and the processors and queues of all together
    Status,
    /// Close a node's sources and move its queued records to the others, so that it can be retired
    Offload {
        node: String,
        /// Return at once; the node goes on by itself
        #[arg(long)]
        no_wait: bool,
    },
    /// Put a node that was offloaded back to work
    Resume { node: String },
    /// Take a node that is gone for good off the list
    Remove { node: String },
}

impl Action {
    pub async fn run(self, door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
        let outcome = match self {
            Self::Status => {
                let cluster: ClusterStatus = door.call(Command::ClusterStatus).await?;
                return if json { print_json(out, &cluster) } else { print_whole(&cluster, out) };
            }
            Self::Offload { node, no_wait } => {
                door.call::<()>(Command::ClusterOffload { node: node.clone() }).await?;
                if no_wait {
                    format!("{node} is being offloaded")
                } else {
                    wait_until_empty(door, &node).await?;
                    format!("{node} is empty, and can be stopped")
                }
            }
            Self::Resume { node } => {
                door.call::<()>(Command::ClusterResume { node: node.clone() }).await?;
                format!("{node} is back at work")
            }
            Self::Remove { node } => {
                door.call::<()>(Command::ClusterRemove { node: node.clone() }).await?;
                format!("the coordinator is removing {node}")
            }
        };
        if json {
            print_json(out, &serde_json::json!({ "outcome": outcome }))
        } else {
            Ok(writeln!(out, "{}", printable(&outcome))?)
        }
    }
}

async fn wait_until_empty(door: &mut Door, id: &str) -> Result<()> {
    let (mut last, mut has_begun) = (String::new(), false);
    loop {
        tokio::time::sleep(LOOKS_APART).await;
        let ClusterStatus { overview, statuses } = door.call(Command::ClusterStatus).await?;
        let node = overview.nodes.into_iter().find(|node| node.id == id);
        let news = match (node.as_ref().map(|node| node.state), statuses.get(id)) {
            (Some(NodeState::Offloaded), _) => return Ok(()),
            (Some(NodeState::Connected), _) if has_begun => bail!("the offload was called off"),
            (Some(NodeState::Disconnected), _) => format!("{id} is disconnected, and goes on when it is back"),
            (_, status) => {
                let left = status.map(|it| {
                    format!("{} left", counted(it.queues.iter().map(|it| it.report.records).sum(), "record"))
                });
                let problem = node.as_ref().and_then(|node| node.problem.clone()).or(overview.problem);
                left.into_iter().chain(problem).collect::<Vec<_>>().join("; ")
            }
        };
        has_begun |= node.is_some_and(|node| node.state == NodeState::Offloading);
        if news != last && !news.is_empty() {
            logging::tell(printable(&news));
        }
        last = news;
    }
}

/// The records that wait in a node's queues, and its dead letters.
fn backlog(status: &Status) -> [u64; 2] {
    let queues = |dead| status.queues.iter().filter(move |queue| crate::commands::is_dead_letters(&queue.name) == dead);
    [false, true].map(|dead| queues(dead).map(|queue| queue.report.records).sum())
}

pub fn print_nodes(ClusterStatus { overview, statuses }: &ClusterStatus, out: &mut impl Write) -> Result<()> {
    let row = |node: &NodeSummary| {
        let roles = [(node.primary, "primary"), (node.coordinator, "coordinator")];
        let roles: Vec<_> = roles.iter().filter(|(has, _)| *has).map(|(_, role)| *role).collect();
        let state = format!("{:?}", node.state).to_lowercase();
        let since = node.since.map(|since| age(since, weirgate_core::Timestamp::now()));
        let [queued, dead] =
            statuses.get(&node.id).map_or([None, None], |status| backlog(status).map(|it| Some(grouped(it))));
        let figures = [since, node.flow_version.map(|version| version.to_string()), queued, dead];
        [node.id.clone(), state, roles.join(", ")]
            .into_iter()
            .chain(figures.map(|it| it.unwrap_or("-".into())))
            .collect()
    };
    if !overview.nodes.is_empty() {
        let heading = ["NODE", "STATE", "ROLES", "FOR", "FLOW", "QUEUED", "DEAD LETTERS"];
        table::print(out, &heading, 3, overview.nodes.iter().map(row).collect())?;
        writeln!(out)?;
    }
    Ok(())
}

fn print_whole(cluster: &ClusterStatus, out: &mut impl Write) -> Result<()> {
    let ClusterStatus { overview, statuses } = cluster;
    writeln!(
        out,
        "{}: {} of {} answered\n",
        overview.name,
        statuses.len(),
        counted(overview.nodes.len().max(1) as u64, "node")
    )?;
    print_nodes(cluster, out)?;
    let (mut order, mut sums) = (Vec::new(), BTreeMap::<_, (Totals, f64, u64)>::new());
    for status in statuses.values() {
        for processor in &status.flow.processors {
            let key = (&processor.name, &processor.kind);
            order.extend((!sums.contains_key(&key)).then_some(key));
            let (totals, pace, queued) = sums.entry(key).or_default();
            *totals += processor.figures.totals;
            *pace += processor.figures.out_per_second;
            *queued +=
                status.queues.iter().filter(|it| it.name == processor.name).map(|it| it.report.records).sum::<u64>();
        }
    }
    let rows = order.into_iter().map(|key| {
        let (totals, pace, queued) = sums[&key];
        let counts = [totals.records_in, totals.records_out, totals.dropped, totals.failed, queued].map(grouped);
        [key.0.to_string(), key.1.to_string()].into_iter().chain(counts).chain([rate(pace)]).collect()
    });
    table::print(out, &["PROCESSOR", "TYPE", "IN", "OUT", "DROPPED", "FAILED", "QUEUED", "OUT/S"], 2, rows.collect())?;
    let of_nodes =
        statuses.iter().flat_map(|(id, status)| notes(status).into_iter().map(move |note| format!("{id}: {note}")));
    let all: Vec<_> = cluster_notes(overview).into_iter().chain(of_nodes).collect();
    if !all.is_empty() {
        writeln!(out)?;
    }
    all.iter().try_for_each(|note| Ok(writeln!(out, "{}", printable(&shortened(note)))?))
}

pub fn cluster_notes(Overview { problem, nodes, standing_by, .. }: &Overview) -> Vec<String> {
    let of_nodes = nodes.iter().filter_map(|node| Some(format!("{}: {}", node.id, node.problem.as_ref()?)));
    let primary = nodes.iter().find(|node| node.primary);
    let waiting = standing_by.iter().map(|source| match primary {
        Some(node) => format!("{source} runs on the primary, {}", node.id),
        None => format!("{source} waits for a primary"),
    });
    problem.iter().cloned().chain(of_nodes).chain(waiting).map(|note| format!("cluster: {note}")).collect()
}
