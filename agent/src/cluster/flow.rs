//! One flow on every node.
//!
//! - In a fleet, a push that one node has confirmed is passed on as it was signed. Each other node checks the signature
//!   and gives it a trial, as if it had been addressed to it. Nothing unsigned is taken.
//! - Otherwise the flow travels as a bundle. A node holds it to `allow`, unless it is the same as its own flow file.
//! - Each node keeps the last bundle, to start with while ZooKeeper is away and to give back if ZooKeeper loses it.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use weirgate_core::Timestamp;
use weirgate_core::settings::SourceFile;
use zookeeper_client::{CreateMode, Error, Stat};

use super::mail::Ask;
use super::view::View;
use super::zookeeper::{BUNDLES, FLOW, Session, allow};
use super::{Cluster, Node};
use crate::fleet::device::{Relay, load, put};
use crate::fleet::{Bundle, nonce};
use crate::flows::{Flow, Flows, Origin, version_at};

const FORMAT: u32 = 1;
const FILE_NAME: &str = "flow.json";
/// Enough for a node that returns to find the last few rollbacks.
const PUSHES_KEPT: usize = 8;
const UNSIGNED: &str = "a node in a fleet takes only signed flows; use `weirgate fleet push`";

/// What ZooKeeper holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shared {
    Bundle {
        version: u64,
        by: String,
        place: String,
    },
    /// Signed lines, by version.
    Pushes(BTreeMap<u64, String>),
}

/// The cluster's flow, as a node keeps it.
#[derive(Serialize, Deserialize)]
pub struct Kept {
    format: u32,
    cluster: String,
    version: u64,
    /// It was this node's own flow file when it came, and so is not held to `allow`.
    is_own: bool,
    bundle: Bundle,
}

impl Kept {
    pub fn read(folder: &Path, cluster: &str) -> Option<Self> {
        let kept = serde_json::from_slice::<Self>(&std::fs::read(folder.join(FILE_NAME)).ok()?);
        let kept = kept.inspect_err(|error| tracing::warn!("the kept copy of the cluster's flow is damaged: {error}"));
        kept.ok().filter(|kept| kept.format == FORMAT && kept.cluster == cluster)
    }
}

impl Session {
    /// One that was written with another password counts as none, so the nodes write theirs again.
    async fn shared_flow(&self) -> Result<(Option<Shared>, Stat)> {
        let (value, stat) = self.client.get_data(FLOW).await?;
        let shared = self.unseal(FLOW, &value).ok().map(|json| serde_json::from_slice(&json)).transpose();
        Ok((shared.context("the cluster's flow was written by a newer agent")?, stat))
    }

    /// False if another has been shared since `before`.
    async fn share_bundle(&self, kept: &Kept, by: &str, before: &Stat) -> Result<bool> {
        let (older, place) = (self.client.list_children(BUNDLES).await?, format!("{BUNDLES}/{}", nonce()?));
        self.put(&place, kept.bundle.to_bytes(), CreateMode::Persistent).await?;
        let shared = Shared::Bundle { version: kept.version, by: by.into(), place: place.clone() };
        let mut writer = self.client.new_multi_writer();
        writer.add_set_data(FLOW, &self.encode(FLOW, &shared)?, Some(before.version))?;
        older.iter().try_for_each(|name| writer.add_delete(&format!("{BUNDLES}/{name}"), None))?;
        match writer.commit().await.map_err(Error::from) {
            Err(Error::BadVersion | Error::NoNode) => self.discard(&place).await.map(|()| false),
            written => Ok(written.map(|_| true)?),
        }
    }
}

impl Cluster {
    /// The cluster's flow as this node last ran it, or else its own.
    pub fn flow_at_start(&self, flows: &Flows, own: Flow) -> Flow {
        let Some(kept) = self.kept_flow.borrow().clone() else { return own };
        if own.origin == Origin::Local && !Bundle::pack(&own.file).is_ok_and(|it| it.has_same_content(&kept.bundle)) {
            let path = flows.path.display();
            tracing::info!("{path} differs from the cluster's flow; `weirgate reload --local` gives it to every node");
        }
        let loaded = self.load(&kept, flows);
        loaded
            .inspect_err(|error| tracing::warn!("cannot run the cluster's flow: {}", flows.explain(error)))
            .unwrap_or(own)
    }

    fn to_keep(&self, bundle: Bundle, version: u64, is_own: bool) -> Kept {
        Kept { format: FORMAT, cluster: self.settings.name.clone(), version, is_own, bundle }
    }

    fn receive(&self, bundle: Bundle, version: u64, flows: &Flows) -> Kept {
        let own = SourceFile::read(&flows.path).and_then(|file| Bundle::pack(&file));
        let is_own = own.is_ok_and(|own| own.has_same_content(&bundle));
        self.to_keep(bundle, version, is_own)
    }

    fn load(&self, kept: &Kept, flows: &Flows) -> Result<Flow> {
        let mut flow = match kept.is_own {
            true => flows.check_local(SourceFile::new(&flows.path, &kept.bundle.flow))?,
            false => load::unpack(&kept.bundle, flows, &self.folder)?.with_files_tried(flows)?.flow,
        };
        flow.plan.version = kept.version;
        Ok(flow)
    }

    /// A node that cannot write it still runs it, and asks ZooKeeper again at its next start.
    fn keep(&self, kept: Kept) {
        let written =
            serde_json::to_vec(&kept).map_err(Into::into).and_then(|json| put(&self.folder.join(FILE_NAME), &json));
        written.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        self.kept_flow.replace(Some(Rc::new(kept)));
    }

    /// Refuses a flow that this node may not give to the others, or that one of them could not run.
    pub async fn propose(&self, flow: &Flow, flows: &Flows) -> Result<()> {
        ensure!(flows.membership.is_none(), UNSIGNED);
        let (bundle, view) = (String::from_utf8(Bundle::pack(&flow.file)?.to_bytes())?, self.view()?);
        let answers = self.ask_others::<()>(&view, |_| Some(Ask::CheckFlow(bundle.clone()))).await;
        answers.into_iter().try_for_each(|(id, answer)| answer.with_context(|| format!("on the node {id}")))
    }

    /// Makes a flow of this node the cluster's, and gives it its version.
    pub async fn share(&self, mut flow: Flow) -> Result<Flow> {
        let (session, bundle) = (self.view()?.session.clone(), Bundle::pack(&flow.file)?);
        let (shared, stat) = session.shared_flow().await?;
        let latest = if let Some(Shared::Bundle { version, .. }) = shared { version } else { 0 };
        let is_same = self
            .kept_flow
            .borrow()
            .as_ref()
            .is_some_and(|it| it.version == latest && it.bundle.has_same_content(&bundle));
        let kept =
            self.to_keep(bundle, if is_same { latest } else { version_at(Timestamp::now()).max(latest + 1) }, true);
        let is_shared = is_same || session.share_bundle(&kept, self.id(), &stat).await?;
        ensure!(is_shared, "the flow has just been changed through another node; look at that, and try again");
        flow.plan.version = kept.version;
        self.keep(kept);
        self.announce(|own| own.refusal = None);
        Ok(flow)
    }
}

impl Node {
    pub(super) fn check_bundle(&self, bytes: &[u8]) -> Result<()> {
        ensure!(self.relay.is_none(), UNSIGNED);
        let kept = self.cluster.receive(Bundle::from_bytes(bytes)?, 0, &self.flows);
        self.cluster.load(&kept, &self.flows).map(drop)
    }

    pub(super) async fn follow_flow(self: Rc<Self>) {
        let node = &*self;
        let follow = async |view: Rc<View>| {
            let is_news = node.flow_seen.get() != Some(view.flow_stamp);
            let refusal = match &node.relay {
                Some(relay) => node.relay_pushes(relay, &view.session, is_news).await?,
                None if is_news => node.take_flow(&view.session).await?,
                None => return Ok(()),
            };
            if let Some(refusal) = refusal.as_ref().filter(|_| refusal != node.cluster.presence.borrow().refusal) {
                tracing::warn!("{refusal}");
            }
            node.cluster.announce(|own| own.refusal = refusal);
            if node.flow_seen.replace(Some(view.flow_stamp)) != Some(view.flow_stamp) {
                node.cluster.news.notify_one();
            }
            Ok(())
        };
        self.cluster.at_each_view(follow).await;
    }

    /// Gives why this node does not run the cluster's flow. An error is worth another try.
    async fn take_flow(&self, session: &Session) -> Result<Option<String>> {
        let (cluster, flows) = (&self.cluster, &self.flows);
        let (shared, stat) = session.shared_flow().await?;
        let own_version = || cluster.kept_flow.borrow().as_ref().map_or(0, |kept| kept.version);
        let (version, by, place) = match shared {
            Some(Shared::Pushes(_)) => {
                return Ok(Some("the cluster's flow comes from a fleet, which this node is not in".into()));
            }
            Some(Shared::Bundle { version, by, place }) if version >= own_version() => (version, by, place),
            _ => return self.offer_flow(session, &stat).await,
        };
        let bytes = session.get(&place).await?;
        let _turn = self.commands.turn().await;
        let Some(bundle) = (version >= own_version()).then(|| Bundle::from_bytes(&bytes)) else {
            return Ok(None);
        };
        let is_kept =
            |bundle: &Bundle| cluster.kept_flow.borrow().as_ref().is_some_and(|it| it.bundle.has_same_content(bundle));
        if flows.running().plan.version == version && bundle.as_ref().is_ok_and(is_kept) {
            return Ok(None);
        }
        let taken = async {
            let kept = cluster.receive(bundle?, version, flows);
            let difference = flows.switch_to(cluster.load(&kept, flows)?).await?;
            cluster.keep(kept);
            anyhow::Ok(difference.to_string())
        };
        let taken = taken.await.map_err(|error| flows.explain(&error));
        load::tidy_files(&cluster.folder, &self.commands);
        let what = format!("version {version} of the cluster's flow");
        self.commands.audit.record(&format!("node {by}"), &what, taken.as_deref().map_err(String::as_str));
        taken.iter().for_each(|difference| tracing::info!("running {what}, from {by}: {difference}"));
        self.commands.warn_of_unread_queues().await?;
        Ok(taken.err().map(|reason| format!("cannot run {what}: {reason}")))
    }

    /// Gives a cluster that has no flow, or has lost its latest, this node's.
    async fn offer_flow(&self, session: &Session, before: &Stat) -> Result<Option<String>> {
        let (cluster, running) = (&self.cluster, self.flows.running());
        let kept = cluster.kept_flow.borrow().clone();
        let kept = match kept {
            Some(kept) => kept,
            None if running.origin == Origin::None => return Ok(None),
            // Its version is the lowest, so that it gives way to any flow that the cluster has had.
            None => match Bundle::pack(&running.file) {
                Ok(bundle) => Rc::new(cluster.to_keep(bundle, 1, true)),
                Err(error) => {
                    return Ok(Some(format!("cannot give its flow to the cluster: {}", self.flows.explain(&error))));
                }
            },
        };
        session.share_bundle(&kept, cluster.id(), before).await.map(|_| None)
    }

    async fn relay_pushes(&self, relay: &Relay, session: &Session, is_news: bool) -> Result<Option<String>> {
        if !is_news && !relay.has_pushes_to_pass_on(PUSHES_KEPT) {
            return Ok(relay.refusal());
        }
        let (shared, stat) = session.shared_flow().await?;
        let known = match &shared {
            Some(Shared::Pushes(lines)) => lines.clone(),
            _ => BTreeMap::new(),
        };
        relay.take(&known);
        let all: BTreeMap<_, _> = relay.pushes_to_pass_on().into_iter().chain(known.clone()).collect();
        let newest: BTreeMap<_, _> = all.into_iter().rev().take(PUSHES_KEPT).collect();
        if newest != known {
            let value = session.encode(FLOW, &Shared::Pushes(newest))?;
            allow(session.client.set_data(FLOW, &value, Some(stat.version)).await, Error::BadVersion)?;
        } else if matches!(shared, Some(Shared::Bundle { .. })) {
            tracing::warn!("the cluster's flow is ignored, since {UNSIGNED}");
        }
        Ok(relay.refusal())
    }
}
