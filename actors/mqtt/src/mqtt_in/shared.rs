//! `mqtt_in` on the nodes of a cluster, and the two things that a shared subscription leaves undone.
//!
//! - A broker goes on giving a share to a member that is away, for as long as its session lasts. So another node
//!   visits that session: it takes it out of the group, and takes in what has gathered there.
//! - A broker sends no retained values to a shared subscription. So one node fetches them on a plain one.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weirgate_core::registry::{AnySource, LocalFuture, OpenSource};
use weirgate_core::settings::{self, Findings, Node, RunOn, Scope};
use weirgate_core::{Device, Monitor, Period, Progress, Session, Source};

use super::{MqttIn, MqttInSettings};
use crate::link::{Held, Retained, Terms};
use crate::topic::Filter;
use crate::{Connection, Qos};

/// A session counts as empty once the broker has sent nothing for this long.
const QUIET: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(15);

impl MqttInSettings {
    /// What the source `name` does on this device.
    pub(super) fn on_node(mut self, name: &str, device: &Device) -> Self {
        let Some(cluster) = &device.cluster else { return self };
        if self.run_on == Some(RunOn::Primary) {
            let primary = Device { id: format!("{cluster}-primary").into(), ..Device::default() };
            self.connection = self.connection.as_client(self.connection.client_id(&primary));
        } else if self.share != Some(false) {
            self.topics = self.topics.iter().map(|filter| filter.shared_in(&format!("{cluster}-{name}"))).collect();
        }
        self
    }
}

impl Connection {
    /// The last will tells of the agent, and so stays with the agent's own client.
    fn as_client(&self, client_id: String) -> Self {
        Self { client_id: Some(client_id), will: None, ..self.clone() }
    }
}

/// One node's place in the groups of one source, which the broker keeps while the node is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub client_id: String,
    filters: Vec<String>,
}

/// An `mqtt_in`, as far as it shares its messages with other nodes.
pub struct SharedSource {
    settings: MqttInSettings,
    client_id: String,
}

impl SharedSource {
    /// `None` if these settings share nothing.
    pub fn of(name: &str, settings: &Node, device: &Arc<Device>) -> Option<Self> {
        let read = || settings::read::<MqttInSettings>(settings, &mut Findings::default());
        let mut settings = Scope::new(device).enter(read).0?.on_node(name, device);
        settings.topics.retain(Filter::is_shared);
        let is_shared = !settings.topics.is_empty() && settings.run_on != Some(RunOn::Primary);
        is_shared.then(|| Self { client_id: settings.connection.client_id(device), settings })
    }

    pub fn filters(&self) -> &[Filter] {
        &self.settings.topics
    }

    pub fn retained(&self) -> Retained {
        self.settings.retained
    }

    /// `None` if the session ends with its connection.
    pub fn seat(&self) -> Option<Seat> {
        let filters = self.filters().iter().map(|filter| filter.as_str().into()).collect();
        self.settings.connection.is_persistent().then(|| Seat { client_id: self.client_id.clone(), filters })
    }

    /// A source that empties another node's seat. It gives up as soon as that node takes its session back.
    pub fn visit(mut self, seat: &Seat, successes: Arc<AtomicUsize>) -> OpenSource {
        self.settings.connection = self.settings.connection.as_client(seat.client_id.clone());
        let terms =
            |filter: &String| Terms { filter: filter.clone(), qos: Qos::AtLeastOnce, no_local: false, tagged: false };
        let held = Held { session: String::new(), terms: seat.filters.iter().map(terms).collect() };
        Errand::opener(self.settings, Some(held), successes)
    }

    /// A source that takes the retained values.
    pub fn fetch_retained(mut self, name: &str, successes: Arc<AtomicUsize>) -> OpenSource {
        let settings = &mut self.settings;
        let connection = settings.connection.as_client(format!("{}-{name}", self.client_id));
        settings.connection = Connection { session_expiry: Period::default(), ..connection };
        settings.topics = settings.topics.iter().map(Filter::unshared).collect();
        // At QoS 0 no window holds any of them back behind the ping that marks their end.
        (settings.qos, settings.retained, settings.envelope) = (Qos::AtMostOnce, Retained::Always, Some(false));
        Errand::opener(self.settings, None, successes)
    }
}

struct Errand {
    source: MqttIn,
    /// It is in another node's session, and not after retained values.
    is_guest: bool,
    lost: Pin<Box<dyn Future<Output = ()>>>,
    last_progress: Instant,
    is_done: bool,
    /// Counts the errands that were done to their end.
    successes: Arc<AtomicUsize>,
}

impl Errand {
    fn opener(settings: MqttInSettings, held: Option<Held>, successes: Arc<AtomicUsize>) -> OpenSource {
        Arc::new(move |session| {
            let (context, is_guest) = (session.context(), held.is_some());
            let monitor = Monitor::silent(context.clock.clone());
            let source = MqttIn::subscribe(settings.clone(), context, &monitor, held.clone())?;
            let link = source.subscription.link();
            link.never_linger();
            if is_guest {
                link.be_guest();
            }
            let (lost, successes) = (Box::pin(link.lost()), successes.clone());
            Ok(Box::new(Self { source, is_guest, lost, last_progress: Instant::now(), is_done: false, successes }))
        })
    }

    async fn next(&mut self, session: &mut Session) -> Result<Progress> {
        loop {
            let was_idle = self.source.subscription.is_idle();
            let is_quiet = tokio::select! {
                biased;
                () = &mut self.lost => return Ok(Progress::End),
                () = self.source.subscription.wait() => false,
                () = tokio::time::sleep(QUIET) => was_idle,
            };
            let (outcome, is_guest) = (self.source.subscription.outcome(), self.is_guest);
            self.source.subscription.take_held();
            let has_taken = self.source.take(session, |message| is_guest || message.is_replay).await?;
            // Live messages keep coming to a plain subscription, so there the end is the answer to the ping.
            let has_all = if is_guest { is_quiet && !has_taken } else { !session.is_full() };
            self.is_done = has_all && outcome == Some(Ok(()));
            if has_taken || !was_idle {
                self.last_progress = Instant::now();
            }
            if self.is_done || self.last_progress.elapsed() > PATIENCE || outcome.is_some_and(|it| it.is_err()) {
                return Ok(Progress::End);
            }
            if has_taken {
                return Ok(Progress::More);
            }
        }
    }
}

impl AnySource for Errand {
    fn read<'a>(&'a mut self, session: &'a mut Session) -> LocalFuture<'a, Result<Progress>> {
        Box::pin(self.next(session))
    }

    fn close(self: Box<Self>) -> LocalFuture<'static, ()> {
        self.successes.fetch_add(self.is_done.into(), Ordering::Relaxed);
        Box::pin(Source::close(self.source))
    }
}
