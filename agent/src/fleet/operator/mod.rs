//! The operator's side of a fleet. It keeps nothing of its own: all that it needs is retained on the broker.

mod census;
mod history;
mod progress;
mod publisher;
mod remote;
mod rollout;
mod waves;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::time::{sleep, timeout};
use weirgate_core::{Clock, Monitor};
use weirgate_mqtt::{Connection, Qos};

pub use self::census::{Census, Device};
pub use self::history::{Deed, Entry, Outcome};
#[cfg(feature = "web")]
pub use self::progress::verdict_on_push;
pub use self::progress::{State, some_of};
pub use self::publisher::Publisher;
pub use self::remote::Remote;
pub use self::rollout::{Offline, Rollout, Summary, Terms};
pub use self::waves::{Amount, Waves};
use super::post::{Heard, Listener, Post, payload_of};
use super::protocol::{BundleId, MAX_PAYLOAD, Topics};

/// AWS IoT Core allows a connection 50 subscriptions.
const TOPICS_AT_ONCE: usize = 20;
/// Some brokers send retained messages a little after they have confirmed the subscription.
const STRAGGLERS: Duration = Duration::from_millis(250);
const BROKER_PATIENCE: Duration = Duration::from_secs(60);
const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub struct Operator {
    post: Post,
    topics: Topics,
}

impl Operator {
    /// Fails at the first failure to connect. Later ones are waited out.
    pub async fn connect(connection: Connection, topics: Topics) -> Result<Self> {
        let post = Post::open(connection, Arc::default(), Monitor::silent(Clock::system()), None)?;
        while post.problem().is_some() {
            if let Some(error) = post.monitor.snapshot().errors.pop() {
                bail!(error.message);
            }
            sleep(Duration::from_millis(2)).await;
        }
        Ok(Self { post, topics })
    }

    /// What keeps it from its broker now.
    #[cfg(feature = "web")]
    pub fn problem(&self) -> Option<String> {
        self.post.problem()
    }

    /// What is retained on these topics. Each is asked for by name, which works on every broker.
    async fn read(&self, topics: &[String]) -> Result<HashMap<String, Vec<u8>>> {
        let mut found = HashMap::new();
        for some in topics.chunks(TOPICS_AT_ONCE) {
            let (mut listener, mut is_subscribed) = (self.post.listen(some, Qos::AtLeastOnce)?, false);
            while !some.iter().all(|topic| found.contains_key(topic)) {
                let heard = match is_subscribed {
                    true => timeout(STRAGGLERS, listener.next()).await.ok(),
                    false => Some(self.patiently(listener.next()).await),
                };
                match heard.transpose()? {
                    Some(Heard::Subscribed(outcome)) => {
                        is_subscribed = outcome.map(|()| true).map_err(|it| anyhow!(it))?
                    }
                    Some(Heard::Message(message)) => {
                        found.insert(message.topic.to_string(), payload_of(&message).unwrap_or_default().to_vec());
                    }
                    // What was on its way when the connection broke is not known to be absent.
                    None if self.post.problem().is_some() => is_subscribed = false,
                    None => break,
                }
            }
        }
        Ok(found)
    }

    async fn read_one(&self, topic: &String) -> Result<Vec<u8>> {
        Ok(self.read(std::slice::from_ref(topic)).await?.remove(topic).unwrap_or_default())
    }

    /// Returns once the broker has confirmed the filters. What it sends before that goes to `early`.
    async fn listen(&self, filters: &[String], mut early: impl FnMut(Heard)) -> Result<Listener> {
        let mut listener = self.post.listen(filters, Qos::AtLeastOnce)?;
        loop {
            match self.patiently(listener.next()).await? {
                Heard::Subscribed(outcome) => return outcome.map(|()| listener).map_err(|it| anyhow!(it)),
                heard => early(heard),
            }
        }
    }

    /// Replaces what is retained on each topic. An empty payload deletes it.
    async fn retain(&self, messages: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<()> {
        let mut sent = Vec::new();
        for (topic, payload) in messages {
            ensure!(payload.len() <= MAX_PAYLOAD, "`{topic}` would be over the limit of {MAX_PAYLOAD} bytes");
            sent.push((self.post.try_to_retain(topic.clone(), payload.clone()), topic, payload));
        }
        for (first, topic, payload) in sent {
            let mut outcome = self.patiently(first).await;
            for _ in 1..ATTEMPTS {
                if outcome.is_err() {
                    outcome = self.patiently(self.post.publish(topic.clone(), payload.clone(), true)).await;
                }
            }
            outcome?;
        }
        Ok(())
    }

    async fn upload(&self, bundle: &[u8]) -> Result<BundleId> {
        let id = BundleId::of(bundle);
        self.retain(self.topics.chunks(&id).into_iter().map(|(topic, range)| (topic, bundle[range].to_vec()))).await?;
        Ok(id)
    }

    pub async fn download(&self, id: &BundleId) -> Result<Vec<u8>> {
        id.check()?;
        let topics: Vec<_> = self.topics.chunks(id).into_iter().map(|(topic, _)| topic).collect();
        let mut chunks = self.read(&topics).await?;
        let bytes: Vec<_> = topics.iter().flat_map(|topic| chunks.remove(topic).unwrap_or_default()).collect();
        ensure!(
            BundleId::of(&bytes) == *id,
            "the broker no longer has that flow as it was signed; push its file again"
        );
        Ok(bytes)
    }

    async fn discard(&self, id: &BundleId) -> Result<()> {
        id.check()?;
        self.retain(self.topics.chunks(id).into_iter().map(|(topic, _)| (topic, Vec::new()))).await
    }

    async fn patiently<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = timeout(BROKER_PATIENCE, work).await;
        outcome.ok().with_context(|| self.post.problem().unwrap_or("the broker does not answer".into()))?
    }
}
