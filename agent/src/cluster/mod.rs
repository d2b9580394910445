//! Several agents that run one flow. ZooKeeper elects and keeps count; the broker shares the load.
//!
//! - Each node has its own queues, and collects and drains whatever becomes of the others or of ZooKeeper.
//! - Nodes know each other only through ZooKeeper, so none opens a port.
//! - Nothing is written, here or there, while nothing changes.

mod advice;
mod attendance;
mod coordinator;
mod flow;
mod gate;
mod gather;
mod mail;
mod offload;
mod positions;
mod settings;
mod transfer;
mod view;
mod zookeeper;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::sync::{Mutex, Notify, watch};
use weirgate_core::{Clock, Device, Monitor};
use weirgate_net::{Task, Trouble};
use weirgate_store::Store;

pub use self::advice::advise;
use self::flow::Kept;
use self::gate::Gate;
pub use self::gather::ClusterStatus;
pub use self::settings::ClusterSettings;
pub use self::view::{NodeState, NodeSummary, Overview};
use self::view::{Presence, View};
use crate::commands::Commands;
use crate::config::Config;
use crate::fleet::device::Relay;
use crate::flows::Flows;

/// What an agent knows of its cluster.
pub struct Cluster {
    settings: ClusterSettings,
    device: Arc<Device>,
    folder: PathBuf,
    gate: Gate,
    /// Renewed with each heartbeat, and `None` while this node is not in touch.
    view: watch::Sender<Option<Rc<View>>>,
    /// What this node tells the others.
    presence: RefCell<Presence>,
    /// Brings the next heartbeat forward.
    news: Notify,
    /// Shows why it is not in touch.
    monitor: Monitor,
    kept_flow: RefCell<Option<Rc<Kept>>>,
    awaited: mail::Awaited,
}

impl Cluster {
    /// The caller holds the data folder's lock.
    pub fn open(config: &Config, settings: &ClusterSettings) -> Result<Self> {
        let folder = std::path::absolute(config.data_dir.join("cluster"))?;
        let monitor = Monitor::new("cluster", Clock::system());
        let cluster = Self {
            settings: settings.clone(),
            device: config.device(),
            gate: Gate::default(),
            view: watch::Sender::new(None),
            presence: RefCell::default(),
            news: Notify::new(),
            monitor,
            kept_flow: RefCell::new(Kept::read(&folder, &settings.name).map(Rc::new)),
            awaited: mail::Awaited::default(),
            folder,
        };
        cluster.resume_offload();
        Ok(cluster)
    }

    fn id(&self) -> &str {
        &self.device.id
    }

    /// Why this node is not in touch.
    fn problem(&self) -> Option<String> {
        let why = || self.monitor.snapshot().problem.unwrap_or("connecting to ZooKeeper".into());
        self.view.borrow().is_none().then(why)
    }

    fn view(&self) -> Result<Rc<View>> {
        let why = || self.problem().unwrap_or_default();
        self.view.borrow().clone().ok_or_else(|| anyhow!("this node is not in touch with its cluster: {}", why()))
    }

    /// Calls `work` with each new view, one call at a time. A failure is logged once, and tried again with the next.
    async fn at_each_view(&self, mut work: impl AsyncFnMut(Rc<View>) -> Result<()>) {
        let (mut views, mut last_failure) = (self.view.subscribe(), None);
        while views.changed().await.is_ok() {
            let Some(view) = views.borrow_and_update().clone() else { continue };
            let failure = work(view).await.err().map(|error| format!("{error:#}"));
            if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
                self.monitor.report(failure);
            }
            last_failure = failure;
        }
    }

    fn announce(&self, change: impl FnOnce(&mut Presence)) {
        let before = self.presence.borrow().clone();
        change(&mut self.presence.borrow_mut());
        if *self.presence.borrow() != before {
            self.news.notify_one();
        }
    }
}

/// What the tasks of a running node share.
struct Node {
    cluster: Rc<Cluster>,
    commands: Rc<Commands>,
    flows: Rc<Flows>,
    store: Store,
    /// `None` outside a fleet.
    relay: Option<Relay>,
    trouble: RefCell<Trouble>,
    /// Lasts while this node is primary.
    tenure: RefCell<Option<positions::Tenure>>,
    has_mail: Notify,
    /// Offloaded records are taken in one load at a time.
    intake: Mutex<()>,
    /// The last version of the cluster's flow that this node has dealt with, as ZooKeeper numbers it.
    flow_seen: Cell<Option<i64>>,
}

/// A node's part in its cluster, from joining to leaving.
pub struct Participation {
    node: Rc<Node>,
    tasks: Vec<Task>,
}

impl Participation {
    /// Does nothing for an agent that is in no cluster. It needs no ZooKeeper to start.
    pub fn begin(commands: &Rc<Commands>, flows: &Rc<Flows>, store: &Store, relay: Option<Relay>) -> Option<Self> {
        let cluster = flows.cluster.clone()?;
        let node = Rc::new(Node {
            trouble: RefCell::new(Trouble::new(&cluster.monitor)),
            cluster,
            commands: commands.clone(),
            flows: flows.clone(),
            store: store.clone(),
            relay,
            tenure: RefCell::default(),
            has_mail: Notify::new(),
            intake: Mutex::new(()),
            flow_seen: Cell::default(),
        });
        let tasks = vec![
            Task::spawn(node.clone().attend()),
            Task::spawn(node.clone().watch_disk()),
            Task::spawn(node.clone().follow_flow()),
            Task::spawn(node.clone().read_mail()),
            Task::spawn(node.clone().look_after_absent_nodes()),
            Task::spawn(node.clone().offload_when_asked()),
        ];
        Some(Self { node, tasks })
    }

    /// Hands its roles over at once. The caller has the turn to make changes, so no flow is half applied.
    pub async fn leave(self) {
        for task in self.tasks {
            task.stop().await;
        }
        if let Some(view) = self.node.cluster.view.send_replace(None) {
            self.node.end_tenure_in_good_order().await;
            view.session.withdraw().await;
        }
    }
}
