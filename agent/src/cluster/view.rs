//! The cluster as one heartbeat has found it, and as an operator is shown it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_core::{Text, Timestamp};
use weirgate_engine::Plan;
use weirgate_mqtt::Seat;
use zookeeper_client::{Error, MultiReadResult, Stat};

use super::Cluster;
use super::zookeeper::{COORDINATOR, FLOW, PRESENT, PRIMARY, ROSTER, Session, TERM};

/// What a node says of itself.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    pub flow_version: u64,
    /// Why it does not run the cluster's flow.
    pub refusal: Option<String>,
    /// Why it has been unable to store records for a whole time-out.
    pub disk_fault: Option<String>,
    pub offload: Option<Offload>,
    /// By source.
    pub seats: BTreeMap<Text, Seat>,
}

impl Presence {
    /// Only a node with the least of all may be primary. So there is one even where each has some.
    pub fn handicap(&self) -> (bool, bool) {
        (self.disk_fault.is_some(), self.refusal.is_some())
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Offload {
    /// With what keeps it from going on.
    UnderWay(Option<String>),
    Done,
}

/// What the coordinator has noted of a node.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub is_connected: bool,
    pub since: Timestamp,
    /// It is not expected back.
    pub is_retired: bool,
    pub seats: BTreeMap<Text, Seat>,
}

pub struct View {
    pub session: Rc<Session>,
    pub present: BTreeMap<String, (Presence, Stat)>,
    pub roster: BTreeMap<String, (Entry, Stat)>,
    /// The sessions that have these roles.
    pub coordinator: Option<i64>,
    pub primary: Option<i64>,
    pub term: i32,
    /// The transaction that last changed the flow.
    pub flow_stamp: i64,
}

impl View {
    pub async fn read(session: &Rc<Session>) -> Result<Self> {
        let client = &session.client;
        // Only the leader of ZooKeeper's servers knows whether the session still stands.
        client.sync("/").await?;
        let mut reader = client.new_multi_reader();
        [COORDINATOR, PRIMARY, TERM].into_iter().try_for_each(|path| reader.add_get_data(path))?;
        let (roles, flow) = (reader.commit(), client.check_stat(FLOW));
        let (present, roster) = tokio::try_join!(read_folder(session, PRESENT), read_folder(session, ROSTER))?;
        let roles = roles.await?.into_iter().map(data).collect::<Result<Vec<_>>>()?;
        let ([coordinator, primary, Some((_, term))], Some(flow)) = (&roles[..], flow.await?) else {
            bail!(Error::NoNode)
        };
        let [coordinator, primary] = [coordinator, primary].map(|role| Some(role.as_ref()?.1.ephemeral_owner));
        let session = session.clone();
        Ok(Self { session, present, roster, coordinator, primary, term: term.version, flow_stamp: flow.mzxid })
    }

    pub fn is_coordinator(&self) -> bool {
        self.coordinator == Some(self.session.id())
    }

    pub fn is_primary(&self) -> bool {
        self.primary == Some(self.session.id())
    }

    /// The nodes that are there and are not being offloaded.
    pub fn working(&self) -> impl Iterator<Item = (&String, &Presence)> {
        self.present.iter().map(|(id, (presence, _))| (id, presence)).filter(|(_, it)| it.offload.is_none())
    }

    pub fn ids(&self) -> BTreeSet<&String> {
        self.present.keys().chain(self.roster.keys()).collect()
    }

    fn summary(&self, id: &String) -> NodeSummary {
        let (present, entry) = (self.present.get(id), self.roster.get(id).map(|(entry, _)| entry));
        let has = |role: Option<i64>| present.is_some_and(|(_, stat)| role == Some(stat.ephemeral_owner));
        let presence = present.map(|(presence, _)| presence);
        let (state, hindrance) = match presence.map(|it| it.offload.clone()) {
            None => (NodeState::Disconnected, None),
            Some(Some(Offload::UnderWay(hindrance))) => (NodeState::Offloading, hindrance),
            Some(Some(Offload::Done)) => (NodeState::Offloaded, None),
            Some(None) if entry.is_some_and(|it| it.is_connected) => (NodeState::Connected, None),
            Some(None) => (NodeState::Connecting, None),
        };
        NodeSummary {
            id: id.clone(),
            state,
            since: entry.filter(|it| it.is_connected == present.is_some()).map(|it| it.since),
            primary: has(self.primary),
            coordinator: has(self.coordinator),
            flow_version: presence.map(|it| it.flow_version),
            problem: hindrance.or_else(|| presence?.disk_fault.clone()).or_else(|| presence?.refusal.clone()),
        }
    }
}

fn data(result: MultiReadResult) -> Result<Option<(Vec<u8>, Stat)>> {
    match result {
        MultiReadResult::Data { data, stat } => Ok(Some((data, stat))),
        MultiReadResult::Error { err } if err != Error::NoNode => Err(err.into()),
        _ => Ok(None),
    }
}

/// An entry that cannot be read, as after a change of password, counts as blank.
async fn read_folder<T: DeserializeOwned + Default>(
    session: &Session,
    folder: &str,
) -> Result<BTreeMap<String, (T, Stat)>> {
    let (names, mut reader) = (session.client.list_children(folder).await?, session.client.new_multi_reader());
    names.iter().try_for_each(|name| reader.add_get_data(&format!("{folder}/{name}")))?;
    let mut entries = BTreeMap::new();
    for (name, result) in names.into_iter().zip(reader.commit().await?) {
        if let Some((value, stat)) = data(result)? {
            let entry = session.decode(&format!("{folder}/{name}"), &value).unwrap_or_default();
            entries.insert(name, (entry, stat));
        }
    }
    Ok(entries)
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    pub name: String,
    /// Why this node is not in touch with the others. It then lists none.
    pub problem: Option<String>,
    pub nodes: Vec<NodeSummary>,
    /// The sources that wait on this node, since only the primary runs them.
    pub standing_by: Vec<Text>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeSummary {
    pub id: String,
    pub state: NodeState,
    /// When it was last connected or disconnected.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    pub primary: bool,
    pub coordinator: bool,
    pub flow_version: Option<u64>,
    /// Why it does not run the cluster's flow, cannot store records, or cannot go on offloading.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Connecting,
    Connected,
    Disconnected,
    Offloading,
    Offloaded,
}

impl Cluster {
    /// From the last heartbeat, so it asks nobody.
    pub fn overview(&self, plan: &Plan) -> Overview {
        let nodes = self.view().map(|view| view.ids().into_iter().map(|id| view.summary(id)).collect());
        let waiting = plan.steps.iter().filter(|step| step.runs_on_primary && !self.gate.has_lease());
        Overview {
            name: self.settings.name.clone(),
            problem: self.problem(),
            nodes: nodes.unwrap_or_default(),
            standing_by: waiting.map(|step| step.name.clone()).collect(),
        }
    }
}
