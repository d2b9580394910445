//! The coordinator's work: it connects, disconnects and removes nodes, and sees to what the broker keeps for them.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;
use weirgate_core::clock::is_synced;
use weirgate_core::registry::OpenSource;
use weirgate_core::{Text, Timestamp};
use weirgate_mqtt::SharedSource;
use zookeeper_client::{CreateMode, Error};

use super::view::{Entry, Offload, View};
use super::zookeeper::{ROSTER, allow};
use super::{Cluster, Node};
use crate::commands::WrongCall;

/// A node that has lost only ZooKeeper may join its groups again, and die later.
const TIMEOUTS_BETWEEN_VISITS: u32 = 6;

impl View {
    async fn note(&self, id: &str, entry: &Entry) -> Result<()> {
        let (client, path) = (&self.session.client, format!("{ROSTER}/{id}"));
        let (value, options) = (self.session.encode(&path, entry)?, self.session.options(CreateMode::Persistent));
        match self.roster.get(id) {
            Some((_, stat)) => {
                allow(client.set_data(&path, &value, Some(stat.version)).await, Error::BadVersion).map(drop)
            }
            None => allow(client.create(&path, &value, &options).await, Error::NodeExists).map(drop),
        }
    }
}

impl Cluster {
    /// The coordinator does the rest.
    pub async fn retire(&self, id: &str) -> Result<()> {
        let view = self.view()?;
        let still_there =
            format!("`{id}` is running; `weirgate cluster offload {id}` empties it, and then it can be stopped");
        ensure!(!view.present.contains_key(id), WrongCall(still_there));
        let Some((entry, _)) = view.roster.get(id) else { bail!(view.no_such_node(id)) };
        view.note(id, &Entry { is_retired: true, ..entry.clone() }).await
    }
}

impl Node {
    pub(super) async fn keep_roster(&self, view: &View) -> Result<()> {
        for id in view.ids() {
            let before = view.roster.get(id).map(|(entry, _)| entry.clone()).unwrap_or_default();
            let mut entry = Entry { is_connected: view.present.contains_key(id), ..before.clone() };
            if let Some((presence, _)) = view.present.get(id) {
                (entry.is_retired, entry.seats) = (presence.offload == Some(Offload::Done), presence.seats.clone());
            }
            if entry.is_connected != before.is_connected {
                entry.since = Timestamp::now();
                tracing::info!("the node {id} is {}", if entry.is_connected { "connected" } else { "disconnected" });
            }
            if entry != before {
                view.note(id, &entry).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn look_after_absent_nodes(self: Rc<Self>) {
        let (node, mut due) = (&*self, HashMap::<String, Instant>::new());
        let look = async |view: Rc<View>| {
            let timeout = view.session.client.session_timeout();
            due.retain(|id, _| view.is_coordinator() && view.roster.contains_key(id) && !view.present.contains_key(id));
            let absent = view.roster.iter().filter(|(id, _)| view.is_coordinator() && !view.present.contains_key(*id));
            for (id, (entry, stat)) in absent {
                // One that is only being restarted is left its session.
                if *due.entry(id.clone()).or_insert(Instant::now() + timeout) > Instant::now() && !entry.is_retired {
                    continue;
                }
                let Some(is_emptied) = node.empty_seats(entry).await? else { continue };
                due.insert(id.clone(), Instant::now() + timeout * TIMEOUTS_BETWEEN_VISITS);
                if !is_emptied {
                    tracing::warn!(
                        "cannot take over what the broker keeps for {id}, which may still be connected there"
                    );
                }
                let away = Timestamp::now().duration_since(entry.since).unsigned_abs();
                if entry.is_retired
                    || is_emptied && is_synced(entry.since) && away >= node.cluster.settings.remove_after.0
                {
                    let removed = view.session.client.delete(&format!("{ROSTER}/{id}"), Some(stat.version)).await;
                    allow(removed, Error::BadVersion)?.inspect(|()| tracing::info!("the node {id} is removed"));
                }
                // The view is old by now.
                break;
            }
            Ok(())
        };
        self.cluster.at_each_view(look).await;
    }

    /// `None` while this node is not in the groups itself, since one with no member loses its messages.
    async fn empty_seats(&self, entry: &Entry) -> Result<Option<bool>> {
        let (flow, status) = (self.flows.running(), self.flows.engine.status().await?);
        let mut seated = status.processors.iter().filter(|it| entry.seats.contains_key(&it.name));
        if seated.any(|it| it.held || it.figures.problem.is_some()) {
            return Ok(None);
        }
        let successes = Arc::new(AtomicUsize::new(0));
        let visits = entry.seats.iter().filter_map(|(name, seat)| {
            let source = SharedSource::of(name, &flow.plan.step(name)?.settings, &self.cluster.device)?;
            // With one id on every node, each has a broker of its own.
            let is_apart = source.seat()?.client_id != seat.client_id;
            is_apart.then(|| (name.clone(), source.visit(seat, successes.clone())))
        });
        self.run_errands(visits.collect(), &successes).await.map(Some)
    }

    /// True if each has counted a success.
    pub(super) async fn run_errands(&self, errands: Vec<(Text, OpenSource)>, successes: &AtomicUsize) -> Result<bool> {
        let count = errands.len();
        self.flows.engine.run_errands(errands).await?;
        Ok(successes.load(Ordering::Relaxed) == count)
    }
}
