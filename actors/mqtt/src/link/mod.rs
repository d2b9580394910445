//! One MQTT client, shared by all on this thread whose connection settings are equal.
//!
//! - A received message is acknowledged only when every subscriber that got it has said so, in the order of arrival,
//!   and only on the connection that it came by.
//! - The link keeps nothing that it sends. A [`Sender`] hears the answer to each message, or that the connection was
//!   lost, and sends again from its own store.
//! - Memory is bounded in both directions, and a full intake stops neither pings nor acknowledgements for long.
//!
//! `client` is the state machine and does no network I/O; `driver` is the task that connects it to a socket.

mod aliases;
mod client;
mod dial;
mod driver;
mod echoes;
mod inbox;
mod outbox;
mod subscriptions;
#[cfg(test)]
mod tests;
mod traffic;

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tokio::sync::Notify;
use weirgate_core::{Device, Monitor, Text};
pub(crate) use weirgate_net::backoff;

use self::client::Client;
pub use self::inbox::{Interest, Message, Retained};
pub use self::outbox::{Answer, Loss, Payload, Publication, Sender, Wire};
pub use self::subscriptions::{Held, Terms};
use self::traffic::Meter;
pub use self::traffic::Traffic;
use crate::Connection;
pub use crate::frame::Reason;

/// How long a link outlives its last user, so that a reload keeps it connected.
const LINGER: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);

thread_local!(static LINKS: RefCell<Vec<Rc<Shared>>> = RefCell::default());
// A session may hold messages whose subscribers are yet to come.
thread_local!(static AWAITS_FLOW: Cell<bool> = const { Cell::new(false) });
thread_local!(static LEAVES_GROUPS: Cell<bool> = const { Cell::new(false) });

struct Shared {
    settings: Connection,
    client_id: String,
    client: RefCell<Client>,
    meter: RefCell<Meter>,
    opened: Instant,
    users: Cell<usize>,
    /// When the link ends, set while it has no user.
    ends_at: Cell<Option<Instant>>,
    lingers: Cell<bool>,
    ended: Cell<bool>,
    driver: Cell<Option<std::task::Waker>>,
    /// Told when the connection comes or goes, when all has been written, and when the link has ended.
    changed: Notify,
}

impl Shared {
    /// Borrows the client to give it work.
    fn change(&self) -> RefMut<'_, Client> {
        self.wake();
        self.client.borrow_mut()
    }

    fn wake(&self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    fn end_in(&self, delay: Duration) {
        self.ends_at.set(Some(Instant::now() + delay));
        self.wake();
    }

    fn is_ending(&self, now: Instant) -> bool {
        self.ends_at.get().is_some_and(|end| end <= now)
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    fn evicts(&self, settings: &Connection, client_id: &str) -> bool {
        self.client_id == client_id && self.settings.url.iter().any(|address| settings.url.contains(address))
    }
}

/// Disconnects every link of this thread in good order, so that no last will is published. It takes a second at most.
pub async fn close_links() {
    let links = LINKS.take();
    links.iter().for_each(|link| link.end_in(Duration::ZERO));
    for link in links {
        link.until(|| link.ended.get()).await;
    }
}

/// Unsubscribes for every subscriber that has gone and has no successor. Call it once a change of flow is complete.
/// Until then their messages wait unacknowledged, since one that failed or is being restarted will want them.
///
/// While there is no flow, what a lasting session brings stays with the broker, for the flow that is to come.
pub fn flow_changed(has_flow: bool) {
    AWAITS_FLOW.set(!has_flow);
    // One that has been let go acknowledges nothing more.
    for link in LINKS.with_borrow(Vec::clone).iter().filter(|link| link.lingers.get() || link.users.get() > 0) {
        link.change().forget_departed();
    }
}

/// Takes this thread's links out of their shared subscriptions, so that the other members get all, or puts them back.
pub fn leave_groups(leaves: bool) {
    LEAVES_GROUPS.set(leaves);
    LINKS.with_borrow(Vec::clone).iter().for_each(|link| link.change().leave_groups(leaves));
}

/// Whether each broker that can be reached has confirmed that, and all that it has sent is acknowledged.
pub fn has_left_groups() -> bool {
    let has_left = |it: &Client| !it.is_connected() || it.subscriptions.is_settled() && it.inbox.owes_nothing();
    LINKS.with_borrow(|links| links.iter().all(|link| has_left(&link.client.borrow())))
}

/// Of each link of this thread.
pub fn traffic() -> Vec<Traffic> {
    let of_link = |link: &Rc<Shared>| Traffic {
        address: link.client.borrow().address.clone(),
        client_id: link.client_id.clone(),
        connected: link.client.borrow().is_connected(),
        seconds: link.opened.elapsed().as_secs(),
        ..link.meter.borrow().read()
    };
    LINKS.with_borrow(|links| links.iter().filter(|link| !link.ended.get()).map(of_link).collect())
}

/// Tells a link that a sender has something new, without being a share in it.
#[derive(Clone)]
pub struct Waker(Rc<Shared>);

impl Waker {
    pub fn wake(&self) {
        self.0.wake();
    }
}

/// One user's share in a link. Its monitor shows the link's problems.
pub struct Link {
    shared: Rc<Shared>,
    user: u64,
}

impl Link {
    /// Needs a tokio `LocalSet`, and no network. A resumed session delivers at once, and what matches no filter is
    /// dropped: so all who share a new link must subscribe before the caller next yields.
    pub fn open(settings: &Connection, device: &Device, monitor: &Monitor) -> Result<Self> {
        let client_id = settings.client_id(device);
        let shared = LINKS.with_borrow_mut(|links| {
            links.retain(|link| !link.ended.get());
            let now = Instant::now();
            let rivals: Vec<_> = links.iter().filter(|link| link.evicts(settings, &client_id)).cloned().collect();
            if let Some(same) = rivals.iter().find(|link| link.settings == *settings && !link.is_ending(now)) {
                return Ok(same.clone());
            }
            if rivals.iter().any(|link| link.users.get() > 0) {
                bail!(
                    "client id `{client_id}` is in use with other settings; share one connection, or set `client_id`"
                );
            }
            rivals.iter().for_each(|link| link.end_in(Duration::ZERO));
            let mut client = Client::new(settings, &client_id, now);
            client.leave_groups(LEAVES_GROUPS.get());
            let shared = Rc::new(Shared {
                client: RefCell::new(client),
                settings: settings.clone(),
                client_id,
                meter: RefCell::default(),
                opened: now,
                users: Cell::new(0),
                ends_at: Cell::new(None),
                lingers: Cell::new(true),
                ended: Cell::new(false),
                driver: Cell::new(None),
                changed: Notify::new(),
            });
            tokio::task::spawn_local(driver::run(shared.clone(), rivals));
            links.push(shared.clone());
            Ok(shared)
        })?;
        shared.users.set(shared.users.get() + 1);
        shared.ends_at.set(None);
        let user = shared.change().add_user(monitor.clone());
        Ok(Self { shared, user })
    }

    /// The link ends with its last user, since another agent may be about to use its client id.
    pub fn never_linger(&self) {
        self.shared.lingers.set(false);
    }

    /// For the session of a client that is away: takes it out of its groups, and acknowledges only what is subscribed to.
    pub fn be_guest(&self) {
        let client = &mut *self.shared.change();
        client.is_guest = true;
        client.leave_groups(true);
    }

    /// The address in use, or the next to be tried.
    pub fn address(&self) -> Text {
        self.shared.client.borrow().address.clone()
    }

    pub async fn connected(&self) {
        self.shared.until(|| self.shared.client.borrow().is_connected()).await;
    }

    /// Waits until the connection that is open now, or else the next one, has ended.
    pub fn lost(&self) -> impl Future<Output = ()> + use<> {
        let (shared, before) = (self.shared.clone(), self.shared.client.borrow().losses);
        async move { shared.until(|| shared.client.borrow().losses > before).await }
    }

    /// Keeps the topics that start with `prefix` for this share: no other sender may publish to them.
    pub fn reserve(&self, prefix: &str) {
        self.shared.change().outbox.reserved = Some((self.user, prefix.into()));
    }

    /// Waits until the acknowledgements given so far are written, or the connection is lost.
    pub async fn flush(&self) {
        self.shared.change().flush_wanted = true;
        self.shared
            .until(|| !self.shared.client.borrow().flush_wanted || !self.shared.client.borrow().is_connected())
            .await;
    }

    /// A subscriber with the same name as one that has gone takes over what that one had not acknowledged.
    pub fn subscribe(self, interest: Interest) -> Subscription {
        let (id, arrived) = self.shared.change().subscribe(self.user, interest);
        Subscription { link: self, id, arrived }
    }

    /// From now on the link asks `sender` for messages whenever it has room, until this share is dropped.
    pub fn attach(&self, sender: Rc<dyn Sender>) {
        self.shared.change().outbox.attach(self.user, sender);
    }

    /// Says that a sender has something new.
    pub fn wake(&self) {
        self.shared.wake();
    }

    pub fn waker(&self) -> Waker {
        Waker(self.shared.clone())
    }

    /// Waits for a connection, sends one message and waits for the broker's answer. It does not try again.
    pub async fn publish(&self, publication: Publication<'_>, payload: &[u8]) -> Result<()> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        let Publication { topic, qos, retain, properties } = publication;
        let (unsent, properties) = (Cell::new(Some((topic.to_owned(), payload.to_vec()))), properties.cloned());
        self.attach(Rc::new(outbox::Single { unsent, properties, qos, retain, answer: RefCell::new(Some(answer)) }));
        answered.await?.map_err(|reason| anyhow!("cannot publish to `{topic}`: {reason}"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.change().remove_user(self.user);
        self.shared.users.set(self.shared.users.get() - 1);
        if self.shared.users.get() == 0 && self.shared.ends_at.get().is_none() {
            self.shared.end_in(if self.shared.lingers.get() { LINGER } else { Duration::ZERO });
        }
    }
}

pub struct Subscription {
    link: Link,
    id: u64,
    arrived: Rc<Notify>,
}

impl Subscription {
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Waits until there is a message to take, or [`Self::take_held`] has news. It may be dropped at any point.
    pub async fn wait(&self) {
        while !self.link.shared.client.borrow().inbox.has_news(self.id) {
            self.arrived.notified().await;
        }
    }

    /// Shows the waiting messages to `take`, in order, until it returns false, which leaves that one for later.
    /// `take` must not use the link.
    pub fn take(&self, take: impl FnMut(&Message) -> bool) -> Option<Receipt> {
        let last = self.link.shared.client.borrow_mut().inbox.take(self.id, take)?;
        Some(Receipt { shared: self.link.shared.clone(), subscriber: self.id, last })
    }

    /// `None` until the broker has answered every subscription and a ping after them. The error is a refusal.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        let client = self.link.shared.client.borrow();
        let own = client.inbox.subscribers.iter().find(|it| it.user == self.link.user)?;
        let is_settled = client.is_connected() && client.subscriptions.is_settled();
        is_settled.then(|| client.subscriptions.problem(&own.interest).map_or(Ok(()), Err))
    }

    /// Waits until the broker has read the acknowledgement of all that has arrived, and so resends none of it.
    pub async fn until_broker_knows(&self) {
        let shared = &self.link.shared;
        let confirm = async || {
            let arrival = shared.client.borrow().inbox.arrivals();
            while shared.client.borrow().inbox.owes_any_up_to(arrival) {
                tokio::time::sleep(POLL).await;
            }
            let ping = shared.change().ask_for_ping();
            while !shared.client.borrow().has_all_before(ping) {
                tokio::time::sleep(POLL).await;
            }
        };
        loop {
            self.link.connected().await;
            tokio::select! {
                biased;
                () = self.link.lost() => {}
                () = confirm() => return,
            }
        }
    }

    /// Whether all that has been taken is acknowledged, and nothing waits.
    pub fn is_idle(&self) -> bool {
        self.link.shared.client.borrow().inbox.is_empty(self.id)
    }

    /// Unsubscribes at once, where dropping it would wait for a successor.
    pub fn cancel(self) {
        let client = &mut *self.link.shared.change();
        client.inbox.forget(|it| it.user == self.link.user);
        client.subscriptions.is_stale = true;
    }

    /// What the broker's session holds, if that has changed. Store it, and give it back in the next [`Interest`].
    pub fn take_held(&self) -> Option<Held> {
        let client = &mut *self.link.shared.client.borrow_mut();
        client.inbox.take_held_changed(self.id).then(|| client.subscriptions.held().clone())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.link.shared.change().inbox.leave(self.id);
    }
}

/// Stands for all the messages that a subscriber has taken so far.
#[must_use = "the broker sends no more once its window is full of unacknowledged messages"]
pub struct Receipt {
    shared: Rc<Shared>,
    subscriber: u64,
    last: u64,
}

impl Receipt {
    /// False while only QoS 0 messages are unacknowledged.
    pub fn is_awaited(&self) -> bool {
        !self.shared.client.borrow().inbox.owes_nothing()
    }

    /// Says that the messages are safe.
    pub fn acknowledge(self) {
        self.shared.change().inbox.acknowledge(self.subscriber, self.last);
    }
}
