//! Keeps a node in touch: its session, its heartbeats, and its bids for the two roles.
//!
//! A heartbeat reads, and writes only what has changed. It also renews the primary's lease, from the moment it was sent.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use actix::Arbiter;
use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use weirgate_mqtt::SharedSource;
use zookeeper_client::{AddWatchMode, CreateMode, Error, EventType, PersistentWatcher};

use super::Node;
use super::gate::now;
use super::view::View;
use super::zookeeper::{self, BUNDLES, COORDINATOR, FETCHED, MAIL, POSITIONS, PRESENT, PRIMARY, Session, TERM, allow};

const HEARTBEATS_IN_A_TIMEOUT: u32 = 5;
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// The rest of the time-out is a margin: ZooKeeper's leader hears of a heartbeat late, and clocks drift.
fn lease_length(session: &Session) -> Duration {
    session.client.session_timeout() * 2 / 3
}

impl Node {
    pub(super) async fn attend(self: Rc<Self>) {
        let (thread, mut failures) = (Arbiter::new(), 0);
        loop {
            let Err(error) = self.hold_session(&thread, &mut failures).await;
            self.tenure.take();
            self.lose_touch(&error);
            sleep(weirgate_net::backoff(failures, LONGEST_BACKOFF)).await;
            failures += 1;
        }
    }

    fn lose_touch(&self, error: &anyhow::Error) {
        self.cluster.view.send_replace(None);
        self.trouble.borrow_mut().set(Some(zookeeper::explain(error, &self.cluster.settings)));
    }

    async fn hold_session(self: &Rc<Self>, thread: &Arbiter, failures: &mut u32) -> Result<Infallible> {
        let settings = &self.cluster.settings;
        let session = Rc::new(Session::open(settings, thread).await?);
        let (granted, began) = (session.client.session_timeout(), Instant::now());
        if granted != settings.timeout.0 {
            tracing::warn!(
                "ZooKeeper grants a time-out of {granted:?}, which its tickTime bounds, and not {}",
                settings.timeout
            );
        }
        if !session.is_sealed() {
            tracing::warn!("the cluster has no password, so whoever reaches ZooKeeper can read and add records");
        }
        let mut watcher = session.client.watch("/", AddWatchMode::PersistentRecursive).await?;
        self.flow_seen.set(None);
        loop {
            let next = Instant::now() + granted / HEARTBEATS_IN_A_TIMEOUT;
            let beaten = timeout(lease_length(&session), self.beat(&session, began)).await;
            if beaten.is_err() && session.is_connected() {
                // It was only slow. The lease runs out by itself.
                continue;
            }
            if let Err(error) = beaten.unwrap_or_else(|_| Err(Error::Timeout.into())) {
                // Either the session is over, or what it stood on has been deleted.
                if session.client.state().is_terminated()
                    || matches!(error.downcast_ref(), Some(Error::NoNode | Error::NoAuth))
                {
                    return Err(error);
                }
                self.lose_touch(&error);
            } else {
                *failures = 0;
            }
            tokio::select! {
                changed = self.until_a_change(&mut watcher) => changed?,
                () = self.cluster.news.notified() => {}
                () = sleep_until(next) => {}
            }
        }
    }

    /// The watch may miss what happens while it reconnects. The next heartbeat makes up for that.
    async fn until_a_change(&self, watcher: &mut PersistentWatcher) -> Result<()> {
        loop {
            let event = watcher.changed().await;
            if event.session_state.is_terminated() {
                bail!(Error::SessionExpired);
            }
            if event.event_type == EventType::NodeCreated && event.path.starts_with(&self.cluster.mailbox()) {
                self.has_mail.notify_one();
            }
            if ![MAIL, POSITIONS, FETCHED, BUNDLES].iter().any(|folder| event.path.starts_with(folder)) {
                return Ok(());
            }
        }
    }

    async fn beat(self: &Rc<Self>, session: &Rc<Session>, began: Instant) -> Result<()> {
        let lease_end = now() + lease_length(session);
        let view = Rc::new(View::read(session).await?);
        if !view.is_primary() {
            self.tenure.take();
        }
        if !self.be_present(&view, began).await? {
            return Ok(());
        }
        self.trouble.borrow_mut().set(None);
        self.cluster.view.send_replace(Some(view.clone()));
        self.has_mail.notify_one();
        self.see_to_primary(&view, lease_end).await?;
        self.see_to_coordinator(&view).await
    }

    /// False if the view does not have this node yet.
    async fn be_present(&self, view: &View, began: Instant) -> Result<bool> {
        let (cluster, session, flow) = (&self.cluster, &view.session, self.flows.running());
        let shared = flow.plan.steps.iter().filter(|step| step.kind == "mqtt_in").filter_map(|step| {
            Some((step.name.clone(), SharedSource::of(&step.name, &step.settings, &cluster.device)?.seat()?))
        });
        cluster.announce(|own| (own.flow_version, own.seats) = (flow.plan.version, shared.collect()));
        let (own, id) = (cluster.presence.borrow().clone(), cluster.id());
        let path = format!("{PRESENT}/{id}");
        match view.present.get(id) {
            None => {
                let (value, options) = (session.encode(&path, &own)?, session.options(CreateMode::Ephemeral));
                allow(session.client.create(&path, &value, &options).await, Error::NodeExists)?;
                return Ok(false);
            }
            Some((_, stat)) if stat.ephemeral_owner != session.id() => {
                if began.elapsed() < 2 * session.client.session_timeout() {
                    bail!("waiting for ZooKeeper to end the earlier session of `{id}`");
                }
                bail!("another node has the id `{id}`; give each its own `id` in agent.yaml");
            }
            Some((told, _)) if *told != own => {
                _ = session.client.set_data(&path, &session.encode(&path, &own)?, None).await?
            }
            Some(_) => {}
        }
        Ok(true)
    }

    /// It is apart from the heartbeats, since the store's thread may hang in a dead disk.
    pub(super) async fn watch_disk(self: Rc<Self>) {
        let (node, mut failing_since) = (&*self, None);
        let look = async |view: Rc<View>| {
            let (began, patience) = (Instant::now(), view.session.client.session_timeout());
            let problem = match timeout(patience, node.store.report()).await {
                Ok(report) => report.map_or_else(|error| Some(format!("{error:#}")), |report| report.problem),
                Err(_) => Some("the disk does not answer".into()),
            };
            failing_since = problem.as_ref().map(|_| failing_since.unwrap_or(began));
            let lasting = problem.filter(|_| failing_since.is_some_and(|since| since.elapsed() >= patience));
            node.cluster.announce(|own| own.disk_fault = lasting.map(|why| format!("cannot store records: {why}")));
            Ok(())
        };
        self.cluster.at_each_view(look).await;
    }

    async fn see_to_primary(self: &Rc<Self>, view: &View, lease_end: Duration) -> Result<()> {
        let (session, own) = (&view.session, self.cluster.presence.borrow().clone());
        let mut others = view.working().filter(|(id, _)| *id != self.cluster.id());
        let is_fit = own.offload.is_none() && others.all(|(_, other)| own.handicap() <= other.handicap());
        let is_connected = view.roster.get(self.cluster.id()).is_some_and(|(entry, _)| entry.is_connected);
        let mut writer = session.client.new_multi_writer();
        match view.primary {
            _ if view.is_primary() && is_fit => return self.renew_tenure(view, lease_end).await,
            _ if view.is_primary() => {
                self.end_tenure_in_good_order().await;
                writer.add_check_version(TERM, view.term)?;
                writer.add_delete(PRIMARY, None)?;
            }
            None if is_fit && is_connected && self.flow_seen.get() == Some(view.flow_stamp) => {
                writer.add_create(PRIMARY, &[], &session.options(CreateMode::Ephemeral))?;
                writer.add_set_data(TERM, &[], None)?;
            }
            _ => {}
        }
        allow(writer.commit().await, Error::NodeExists).map(drop)
    }

    async fn see_to_coordinator(&self, view: &View) -> Result<()> {
        let (client, is_fit) = (&view.session.client, self.cluster.presence.borrow().offload.is_none());
        match view.coordinator {
            _ if view.is_coordinator() && is_fit => self.keep_roster(view).await?,
            _ if view.is_coordinator() => client.delete(COORDINATOR, None).await?,
            None if is_fit => {
                let options = view.session.options(CreateMode::Ephemeral);
                allow(client.create(COORDINATOR, &[], &options).await, Error::NodeExists)?;
            }
            _ => {}
        }
        Ok(())
    }
}
