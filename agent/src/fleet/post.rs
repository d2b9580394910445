//! Sends and receives a fleet's messages from any thread, over a link that a flow may share.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_core::{Clock, Device, Monitor};
use weirgate_mqtt::link::{Interest, Message, Publication, Retained, Subscription};
use weirgate_mqtt::topic::Filter;
use weirgate_mqtt::{Connection, Link, Qos, Version};

use super::protocol::MAX_PAYLOAD;

/// AWS IoT Core takes 100 messages a second from a connection.
const PACE: Duration = Duration::from_millis(12);
/// Brokers that store retained messages in a database limit how often a topic's may change.
pub const RETAIN_PACE: Duration = Duration::from_millis(1050);
/// Makes up for a message that the broker dropped without ending the connection.
const RENEWAL: Duration = Duration::from_secs(3600);
const METERED_RENEWAL: Duration = Duration::from_secs(86_400);
const POLL: Duration = Duration::from_millis(5);
const CLOSED: &str = "the link to the broker is closed";

#[derive(Clone)]
pub struct Post {
    errands: mpsc::UnboundedSender<Errand>,
    pub monitor: Monitor,
}

enum Errand {
    Publish { topic: String, payload: Vec<u8>, retain: bool, is_eager: bool, done: oneshot::Sender<Result<()>> },
    Listen { filters: Vec<Filter>, qos: Qos, heard: mpsc::Sender<Heard> },
}

pub enum Heard {
    Message(Message),
    /// The broker has answered the subscriptions, at first or on a new connection. The error is its refusal.
    Subscribed(Result<(), String>),
}

/// Dropping it unsubscribes.
pub struct Listener(mpsc::Receiver<Heard>);

impl Listener {
    /// It may be dropped at any point.
    pub async fn next(&mut self) -> Result<Heard> {
        self.0.recv().await.context(CLOSED)
    }
}

impl Post {
    /// Call it on the thread whose links it is to share. Topics that start with `reserved` are kept from flows.
    pub fn open(connection: Connection, device: Arc<Device>, monitor: Monitor, reserved: Option<&str>) -> Result<Self> {
        let link = Rc::new(Link::open(&connection, &device, &monitor)?);
        reserved.inspect(|prefix| link.reserve(prefix));
        let (errands, waiting) = mpsc::unbounded_channel();
        actix::spawn(Office { link, connection, device }.run(waiting));
        Ok(Self { errands, monitor })
    }

    /// Takes its place in the order at once. The future waits for a connection and the broker's answer, and
    /// dropping it withdraws a message that is not sent yet.
    pub fn publish(&self, topic: String, payload: Vec<u8>, retain: bool) -> impl Future<Output = Result<()>> + use<> {
        self.send(topic, payload, retain, false)
    }

    /// Does not keep the [`RETAIN_PACE`] under MQTT 5, where a broker that minds can refuse it. Then publish it again.
    pub fn try_to_retain(&self, topic: String, payload: Vec<u8>) -> impl Future<Output = Result<()>> + use<> {
        self.send(topic, payload, true, true)
    }

    fn send(
        &self,
        topic: String,
        payload: Vec<u8>,
        retain: bool,
        is_eager: bool,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (done, outcome) = oneshot::channel();
        _ = self.errands.send(Errand::Publish { topic, payload, retain, is_eager, done });
        async { outcome.await.ok().context(CLOSED)? }
    }

    /// Retained messages come again with each new connection.
    pub fn listen<'a>(&self, filters: impl IntoIterator<Item = &'a String>, qos: Qos) -> Result<Listener> {
        let filters = filters.into_iter().map(|filter| filter.parse().map_err(|why: String| anyhow!(why)));
        let (heard, listener) = mpsc::channel(16);
        _ = self.errands.send(Errand::Listen { filters: filters.collect::<Result<_>>()?, qos, heard });
        Ok(Listener(listener))
    }

    /// Why there is no connection.
    pub fn problem(&self) -> Option<String> {
        self.monitor.snapshot().problem
    }
}

/// The payload, unless it is over the limit.
pub fn payload_of(message: &Message) -> Result<&[u8]> {
    let size = message.oversize.unwrap_or(message.payload.len() as u64);
    ensure!(size <= MAX_PAYLOAD as u64, "it has {size} bytes, over the limit of {MAX_PAYLOAD}");
    Ok(&message.payload)
}

/// The end on the link's thread.
#[derive(Clone)]
struct Office {
    link: Rc<Link>,
    connection: Connection,
    device: Arc<Device>,
}

impl Office {
    async fn run(self, mut errands: mpsc::UnboundedReceiver<Errand>) {
        let (mut next_turn, mut retained_until) = (Instant::now(), HashMap::<String, Instant>::new());
        while let Some(errand) = errands.recv().await {
            match errand {
                Errand::Listen { filters, qos, heard } => drop(actix::spawn(self.clone().listen(filters, qos, heard))),
                Errand::Publish { topic, payload, retain, is_eager, mut done } => {
                    let (mut at, link) = (next_turn.max(Instant::now()), self.link.clone());
                    next_turn = at + PACE;
                    if retain {
                        retained_until.retain(|_, until| *until > at);
                        if !is_eager || self.connection.version == Version::V3 {
                            at = retained_until.get(&topic).copied().unwrap_or(at);
                        }
                        retained_until.insert(topic.clone(), at + RETAIN_PACE);
                    }
                    actix::spawn(async move {
                        let publication =
                            Publication { topic: &topic, qos: Qos::AtLeastOnce, retain, properties: None };
                        let publish = async {
                            sleep_until(at).await;
                            link.publish(publication, &payload).await
                        };
                        tokio::select! {
                            outcome = publish => drop(done.send(outcome)),
                            () = done.closed() => {}
                        }
                    });
                }
            }
        }
    }

    async fn listen(self, filters: Vec<Filter>, qos: Qos, heard: mpsc::Sender<Heard>) {
        // The first share shows the link's problems for all.
        let monitor = Monitor::silent(Clock::system());
        while !heard.is_closed()
            && let Ok(link) = Link::open(&self.connection, &self.device, &monitor)
        {
            let (lost, name) = (link.lost(), filters.first().map(Filter::as_str).unwrap_or_default().into());
            let (filters, max_size) = (filters.clone(), MAX_PAYLOAD as u64);
            let (retained, held, is_urgent) = (Retained::Always, None, true);
            let subscription = link.subscribe(Interest { name, filters, qos, retained, max_size, held, is_urgent });
            tokio::select! {
                () = forward(&subscription, &heard) => {}
                () = heard.closed() => {}
                () = lost => {}
                () = sleep(if self.connection.metered { METERED_RENEWAL } else { RENEWAL }) => {}
            }
            subscription.cancel();
        }
    }
}

async fn forward(subscription: &Subscription, heard: &mpsc::Sender<Heard>) {
    let mut told = None;
    loop {
        let (outcome, mut messages) = (subscription.outcome(), Vec::new());
        let keep = |message: &Message| {
            messages.push(Heard::Message(message.clone()));
            true
        };
        subscription.take_held();
        subscription.take(keep).into_iter().for_each(|receipt| receipt.acknowledge());
        if let Some(outcome) = outcome.filter(|outcome| told.as_ref() != Some(outcome)) {
            messages.push(Heard::Subscribed(told.insert(outcome).clone()));
        }
        for message in messages {
            _ = heard.send(message).await;
        }
        if told.is_some() {
            subscription.wait().await;
        } else {
            subscription.link().connected().await;
            _ = tokio::time::timeout(POLL, subscription.wait()).await;
        }
    }
}
