//! The agent's side of a fleet. It runs on the control thread, and its link on the flow's, where a flow can share it.

pub mod confine;
mod deploy;
mod ledger;
pub mod load;
mod membership;
mod orders;
#[cfg(feature = "cluster")]
mod relay;
mod report;
mod requests;
mod starts;
mod trial;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use weirgate_core::Text;
use weirgate_mqtt::Qos;
use weirgate_mqtt::link::Message;
use weirgate_store::Store;

pub use self::membership::Membership;
use self::orders::{Address, Orders};
use self::requests::Sessions;
use self::trial::Judge;
#[cfg(feature = "cluster")]
pub use self::{membership::put, relay::Relay};
use super::post::{Heard, Listener, Post, payload_of};
use super::protocol::BundleId;
use super::selector::Labels;
use crate::commands::Commands;
use crate::flows::Flows;

/// QoS 0 needs no place in the broker's window, which a flow that is held back may have filled. Nothing is lost by it:
/// pushes are retained, and a command that is missed gets no answer.
const QOS: Qos = Qos::AtMostOnce;
const CHUNKS_AT_ONCE: usize = 4;
const CHUNK_PATIENCE: Duration = Duration::from_secs(60);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(2);

struct Member {
    id: Text,
    labels: Labels,
    membership: Rc<Membership>,
    flows: Rc<Flows>,
    commands: Rc<Commands>,
    store: Store,
    post: Post,
    orders: Orders,
    /// That of the push that was confirmed last.
    last_judge: RefCell<Option<Rc<Judge>>>,
    sessions: RefCell<Sessions>,
    /// How many commands are under way, and how many refusals of further ones.
    serving: Cell<usize>,
    refusing: Cell<usize>,
    fetching: Mutex<()>,
    /// It has subscribed anew, and is yet to say so.
    has_joined: Cell<bool>,
    /// An operator has called the roll.
    is_called: Cell<bool>,
}

/// A device's part in its fleet, from joining to leaving.
pub struct Attendance {
    member: Rc<Member>,
    tasks: [JoinHandle<()>; 4],
}

impl Attendance {
    /// Does nothing for an agent that is in no fleet. The flow must run first, since a shared link delivers at once.
    pub async fn join(commands: &Rc<Commands>, flows: &Rc<Flows>, store: &Store) -> Result<Option<Self>> {
        let Some((membership, settings)) = flows.membership.clone().zip(flows.config.settings.fleet.as_ref()) else {
            return Ok(None);
        };
        let (connection, device, topics) = (settings.connection.clone(), flows.config.device(), &membership.topics);
        let (id, monitor, reserved) = (device.id.clone(), membership.monitor.clone(), format!("{}/", topics.prefix()));
        let open = async move || Post::open(connection, device, monitor, Some(&reserved));
        let post = flows.engine.on_flow_thread(open).await?.context("cannot open the management link")?;
        let own = |leaf| topics.device(&id, leaf);
        let filters = [topics.all("keys"), own("pushes"), topics.all("pushes"), topics.all("call"), own("command")];
        let listener = post.listen(&filters, QOS)?;
        let member = Rc::new(Member {
            id,
            labels: flows.config.settings.labels.clone().into_iter().collect(),
            membership,
            flows: flows.clone(),
            commands: commands.clone(),
            store: store.clone(),
            post,
            orders: Orders::default(),
            last_judge: RefCell::default(),
            sessions: RefCell::default(),
            serving: Cell::new(0),
            refusing: Cell::new(0),
            fetching: Mutex::new(()),
            has_joined: Cell::new(false),
            is_called: Cell::new(false),
        });
        let tasks = [
            actix::spawn(member.clone().listen(listener)),
            actix::spawn(member.clone().deploy_pushes()),
            actix::spawn(member.clone().see_start_through()),
            actix::spawn(member.clone().keep_reporting(settings.heartbeat.0, settings.connection.metered)),
        ];
        Ok(Some(Self { member, tasks }))
    }

    /// The caller has the turn to make changes, so no push is half applied. A trial starts again at the next start.
    pub async fn leave(self) {
        self.tasks.iter().for_each(JoinHandle::abort);
        self.member.membership.call_off_trial();
        self.member.membership.short_runs.forget();
        if self.member.post.problem().is_none() {
            // A clean disconnect makes the broker drop the will.
            _ = timeout(GOODBYE_PATIENCE, self.member.tell("online", &false, true)).await;
        }
    }
}

impl Member {
    async fn listen(self: Rc<Self>, mut listener: Listener) {
        while let Ok(heard) = listener.next().await {
            match heard {
                Heard::Message(message) => self.take(&message),
                Heard::Subscribed(outcome) => {
                    outcome.unwrap_or_else(|refusal| self.membership.monitor.report(refusal));
                    self.has_joined.set(true);
                    self.membership.changed.notify_one();
                }
            }
        }
    }

    fn take(self: &Rc<Self>, message: &Message) {
        let is_own = self.membership.topics.split(&message.topic).is_some();
        let address = if is_own { Address::ThisDevice } else { Address::All };
        match (message.topic.rsplit('/').next().unwrap_or_default(), payload_of(message)) {
            ("call", _) => {
                self.is_called.set(true);
                self.membership.changed.notify_one();
            }
            ("pushes", Ok(payload)) => self.take_pushes(address, payload, message.is_replay),
            ("pushes", Err(error)) => self.membership.set_refused(Some(error.to_string())),
            ("keys", Ok(payload)) => self.take_key_changes(payload),
            (leaf, payload) => {
                if let Err(error) = payload.and_then(|payload| self.take_request(payload)) {
                    tracing::warn!("refused a message on the `{leaf}` topic: {error:#}");
                }
            }
        }
    }

    /// Subscribes to each chunk by name, since AWS IoT Core sends no retained message to a wildcard.
    async fn fetch(&self, bundle: &BundleId) -> Result<Vec<u8>> {
        let _turn = self.fetching.lock().await;
        let mut bytes = vec![0; bundle.size as usize];
        for some in self.membership.topics.chunks(bundle).chunks(CHUNKS_AT_ONCE) {
            let (mut listener, mut missing) = (self.post.listen(some.iter().map(|it| &it.0), QOS)?, some.to_vec());
            while let Some((first, _)) = missing.first() {
                let heard = timeout(CHUNK_PATIENCE, listener.next()).await;
                match heard.with_context(|| format!("the broker has not sent {first}"))?? {
                    Heard::Subscribed(outcome) => outcome.map_err(anyhow::Error::msg)?,
                    Heard::Message(Message { topic, payload, .. }) => {
                        for (_, range) in missing.extract_if(.., |(wanted, _)| *wanted == topic) {
                            ensure!(payload.len() == range.len(), "the bundle was altered: {topic} has the wrong size");
                            bytes[range].copy_from_slice(&payload);
                        }
                    }
                }
            }
        }
        ensure!(BundleId::of(&bytes) == *bundle, "the bundle was altered: it is not the one that was signed");
        Ok(bytes)
    }
}
