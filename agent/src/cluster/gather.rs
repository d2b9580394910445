//! The commands that, given to one node, cover the cluster.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::Cluster;
use super::mail::Ask;
use super::view::Overview;
use crate::commands::{Command, Commands, Filter, Found, Hit, Lineage, MAX_HITS, Replayed, Shown, Status, WrongCall};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    #[serde(flatten)]
    pub overview: Overview,
    /// Of each node that has answered, this one included.
    pub statuses: BTreeMap<String, Status>,
}

pub fn concerns_other_nodes(command: &Command) -> bool {
    use Command::*;
    matches!(
        command,
        ProvenanceSearch { .. }
            | ProvenanceLineage { .. }
            | ProvenanceShow { .. }
            | ProvenanceReplay { .. }
            | ClusterOffload { .. }
            | ClusterResume { .. }
    )
}

impl Commands {
    pub fn cluster(&self) -> Result<&Cluster> {
        let alone = || WrongCall("this agent is in no cluster; `cluster:` in agent.yaml makes it a node of one".into());
        Ok(self.flows()?.cluster.as_deref().ok_or_else(alone)?)
    }

    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        let cluster = self.cluster()?;
        let mut statuses = BTreeMap::from([(cluster.id().to_owned(), self.redacted_status().await?)]);
        let answers = match cluster.view() {
            Ok(view) => cluster.ask_others(&view, |_| Some(Ask::Status)).await,
            Err(_) => BTreeMap::new(),
        };
        let mut overview = cluster.overview(&self.flows()?.running().plan);
        for (id, answer) in answers {
            match (answer, overview.nodes.iter_mut().find(|node| node.id == id)) {
                (Ok(status), _) => _ = statuses.insert(id, status),
                (Err(error), Some(node)) => node.problem = Some(format!("{error:#}")),
                (Err(_), None) => {}
            }
        }
        Ok(ClusterStatus { overview, statuses })
    }
}

impl Cluster {
    /// Carries out a command on the nodes that it concerns.
    pub async fn execute(&self, commands: &Commands, who: &str, command: Command) -> Result<Box<RawValue>> {
        let round = Round { cluster: self, commands, who };
        Ok(match &command {
            Command::ProvenanceSearch { filter, after, limit } => {
                to_raw_value(&round.search(filter, after.as_deref(), (*limit).clamp(1, MAX_HITS)).await?)?
            }
            Command::ProvenanceLineage { .. } => to_raw_value(&round.joined(&command, join_lineages).await?)?,
            Command::ProvenanceShow { .. } => to_raw_value(&round.joined(&command, join_shown).await?)?,
            Command::ProvenanceReplay { .. } => to_raw_value(&round.replay(&command).await?)?,
            Command::ClusterOffload { node } | Command::ClusterResume { node } if node != self.id() => {
                let view = self.view()?;
                ensure!(view.ids().contains(node), view.no_such_node(node));
                let away = format!("`{node}` is disconnected, and its queues are on its own disk; start it first");
                ensure!(view.present.contains_key(node), WrongCall(away));
                let ask = Ask::command(who, &command).context("cannot write the command")?;
                self.ask(&view, node, ask).await?
            }
            _ => commands.execute_here(who, command).await?,
        })
    }
}

struct Round<'a> {
    cluster: &'a Cluster,
    commands: &'a Commands,
    who: &'a str,
}

impl Round<'_> {
    /// The answer of each node for which there is a command. Out of touch, that is this one's alone.
    async fn ask<T: DeserializeOwned>(
        &self,
        command_for: impl Fn(&str) -> Option<Command>,
    ) -> BTreeMap<String, Result<T>> {
        let Self { cluster, commands, who } = self;
        let own = async {
            let answer = commands.execute_here(who, command_for(cluster.id())?).await;
            Some((cluster.id().to_owned(), answer.and_then(|json| Ok(serde_json::from_slice(json.get().as_bytes())?))))
        };
        let others = async {
            let Ok(view) = cluster.view() else { return BTreeMap::new() };
            let mut answers = cluster.ask_others(&view, |id| Ask::command(who, &command_for(id)?)).await;
            let absent = view.roster.keys().filter(|id| !view.present.contains_key(*id));
            answers.extend(absent.map(|id| (id.clone(), Err(anyhow!("it is disconnected")))));
            answers
        };
        let (own, mut answers) = tokio::join!(own, others);
        answers.extend(own);
        answers
    }

    /// Also says which nodes are left out, and why. If all are, the error is this node's own.
    fn sort_out<T>(&self, mut answers: BTreeMap<String, Result<T>>) -> Result<(BTreeMap<String, T>, Vec<String>)> {
        if answers.values().all(Result::is_err)
            && let Some(Err(error)) = answers.remove(self.cluster.id())
        {
            return Err(error);
        }
        let mut missing = Vec::from_iter(self.cluster.view().err().map(|error| format!("the other nodes: {error:#}")));
        let mut keep = |(id, answer): (String, Result<T>)| {
            answer.inspect_err(|error| missing.push(format!("{id}: {error:#}"))).ok().map(|answer| (id, answer))
        };
        let answers = answers.into_iter().filter_map(&mut keep).collect();
        Ok((answers, missing))
    }

    /// A record that was offloaded has a part of its history on each of two nodes.
    async fn joined<T: DeserializeOwned>(&self, command: &Command, join: fn(T, T) -> T) -> Result<T> {
        let (answers, _) = self.sort_out(self.ask(|_| Some(command.clone())).await)?;
        answers.into_values().reduce(join).context("no node has answered")
    }

    async fn replay(&self, command: &Command) -> Result<Replayed> {
        let (answers, missing) = self.sort_out(self.ask::<Replayed>(|_| Some(command.clone())).await)?;
        let mut all = Replayed { records: 0, ids: Vec::new(), left: BTreeMap::new(), missing };
        for Replayed { records, ids, left, .. } in answers.into_values() {
            all.records += records;
            all.ids.extend(ids);
            left.into_iter().for_each(|(reason, count)| *all.left.entry(reason).or_default() += count);
        }
        Ok(all)
    }

    /// Its cursor names each node that may have more, and where that goes on, as in `a=7.0.1f,b=`.
    async fn search(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Found> {
        let read = |text: &'_ str| -> Option<BTreeMap<String, String>> {
            text.split(',').map(|pair| pair.split_once('=').map(|(id, at)| (id.into(), at.into()))).collect()
        };
        let cursors = after.map(read);
        if let Some(None) = cursors {
            bail!(WrongCall("`after` is not the `next` of an earlier search".into()));
        }
        let cursor_of =
            |id: &str| cursors.iter().flatten().next().map_or(Some(String::new()), |all| all.get(id).cloned());
        let command_for = |id: &str| {
            let after = Some(cursor_of(id)?).filter(|at| !at.is_empty());
            Some(Command::ProvenanceSearch { filter: filter.clone(), after, limit })
        };
        let (pages, missing) = self.sort_out(self.ask::<Found>(command_for).await)?;
        let mut piles: Vec<_> =
            pages.into_iter().map(|(id, page)| Pile::of(cursor_of(&id).unwrap_or_default(), id, page)).collect();
        let mut events = Vec::new();
        // Past the end of one node's page, its next event could be the newest.
        while events.len() < limit && !piles.iter().any(|pile| pile.hits.is_empty() && pile.next.is_some()) {
            let newest = piles.iter_mut().max_by_key(|pile| pile.hits.front().map(|hit| hit.event.time));
            let Some(hit) = newest.and_then(Pile::take) else { break };
            events.push(hit);
        }
        let cursors: Vec<_> = piles.iter().filter_map(Pile::cursor).collect();
        Ok(Found { events, next: (!cursors.is_empty()).then(|| cursors.join(",")), missing })
    }
}

/// One node's page of a search.
struct Pile {
    node: String,
    /// Where its first hit comes after.
    at: String,
    hits: VecDeque<Hit>,
    next: Option<String>,
}

impl Pile {
    fn of(at: String, node: String, page: Found) -> Self {
        Self { node, at, hits: page.events.into(), next: page.next }
    }

    fn take(&mut self) -> Option<Hit> {
        let mut hit = self.hits.pop_front()?;
        (self.at, hit.node) = (hit.cursor.take().unwrap_or_default(), Some(self.node.clone()));
        Some(hit)
    }

    fn cursor(&self) -> Option<String> {
        Some(format!("{}={}", self.node, if self.hits.is_empty() { self.next.as_ref()? } else { &self.at }))
    }
}

fn join_lineages(mut all: Lineage, more: Lineage) -> Lineage {
    for relative in more.records {
        let Some(known) = all.records.iter_mut().find(|known| known.id == relative.id) else {
            all.records.push(relative);
            continue;
        };
        known.events.extend(relative.events);
        known.events.sort_by_key(|event| event.time);
        known.parents.extend(relative.parents);
        known.children.extend(relative.children);
        known.parent_count += relative.parent_count;
        known.child_count += relative.child_count;
        known.waiting_in = known.waiting_in.take().or(relative.waiting_in);
        known.preview = known.preview.take().or(relative.preview);
    }
    all
}

fn join_shown(one: Shown, other: Shown) -> Shown {
    let (mut best, rest) = if one.record.is_none() || other.waiting { (other, one) } else { (one, other) };
    best.events.extend(rest.events);
    best.events.sort_by_key(|event| event.time);
    best
}
