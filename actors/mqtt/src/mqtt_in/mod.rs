//! The source that subscribes to topics.

mod shared;
mod stored;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::record::{ERROR, FAILED_IN, PARTIAL};
use weirgate_core::settings::{Description, Emits, Objections, RunOn};
use weirgate_core::{ByteSize, Context, Map, Monitor, Port, Progress, Session, Settings, Source, Text};

pub use self::shared::{Seat, SharedSource};
use self::stored::Unconfirmed;
use crate::envelope::Unpacker;
use crate::link::{Held, Interest, Message, Retained, Subscription};
use crate::topic::Filter;
use crate::{Connection, Link, Qos, properties};

/// Records of one topic share their attributes, for this many topics of up to this length.
const CACHED_TOPICS: usize = 2048;
const CACHED_TOPIC_BYTES: usize = 256;

/// Subscribes to MQTT topics. A message is acknowledged to the broker only once it is stored or delivered.
///
/// It sets the attributes `topic` and `retain`, and one for each `{capture}` in the filter. An MQTT 5 message may add
/// `content_type`, `response_topic`, `correlation_data`, `user_properties`, `message_expiry` and `utf8`.
/// A record from another agent's envelope keeps its id and attributes, and gets `sender` and `envelope_topic`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MqttInSettings {
    /// The broker.
    connection: Connection,
    /// Topic filters. A level written `{name}` matches like `+`, and becomes the attribute of that name.
    topics: Vec<Filter>,
    /// At 0 the broker does not wait for the agent, so a crash or an outage loses messages.
    #[serde(default)]
    qos: Qos,
    /// What to do with the retained values that the broker sends to a new subscription.
    #[serde(default)]
    retained: Retained,
    /// A larger message is not read into memory. It leaves a dead letter that names its topic and size.
    #[serde(default = "default_max_message_size")]
    max_message_size: ByteSize,
    /// Leaves out a message that the broker sends again because its acknowledgement was lost. It costs a ping and two
    /// writes for each burst of messages, so it suits commands. A workflow's `message` has it by default.
    #[serde(default)]
    skip_resent: bool,
    /// The envelopes of other agents are unpacked and answered, unless this is false. If it is true, their senders are
    /// trusted to name each record's `topic`. Otherwise that is the envelope's, and theirs is `original_topic`.
    envelope: Option<bool>,
    /// In a cluster, the nodes share the messages out through the broker, unless this is false: then each gets all.
    /// Writing true accepts that they lose their order.
    share: Option<bool>,
    /// With `primary`, one node of a cluster takes all messages, in a session that passes from primary to primary.
    run_on: Option<RunOn>,
}

fn default_max_message_size() -> ByteSize {
    ByteSize(8 << 20)
}

impl Settings for MqttInSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check("connection", objections);
        if self.topics.is_empty() {
            objections.error("topics", "there is no topic to subscribe to", "write a filter like sensors/#");
        }
        let is_taken = |name: &&str| {
            properties::ATTRIBUTES.contains(name) || ["id", "time", ERROR, FAILED_IN, PARTIAL].contains(name)
        };
        for name in self.topics.iter().flat_map(Filter::capture_names).filter(is_taken) {
            let message = format!("`attr.{name}` already has a meaning, so `{{{name}}}` cannot be captured");
            objections.error("topics", message, format!("choose another name, such as {{device_{name}}}"));
        }
    }

    fn describe(&self) -> Description {
        Description {
            emits: Emits::Unparsed,
            mirrors_peer: true,
            resources: self.connection.resources(),
            ..Description::default()
        }
    }
}

pub struct MqttIn {
    subscription: Subscription,
    recorder: Recorder,
    unpacker: Option<Unpacker>,
}

impl Source for MqttIn {
    type Settings = MqttInSettings;

    fn open(settings: Arc<MqttInSettings>, session: &Session) -> Result<Self> {
        let context = session.context();
        let own = Arc::unwrap_or_clone(settings).on_node(&context.name, &context.device);
        let source = Self::subscribe(own, context, &context.monitor, stored::held(session))?;
        if context.device.cluster.is_some() && source.recorder.settings.run_on == Some(RunOn::Primary) {
            source.subscription.link().never_linger();
        }
        Ok(source)
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        loop {
            tokio::select! {
                biased;
                () = self.subscription.wait() => {}
                () = self.subscription.until_broker_knows(), if Unconfirmed::is_stored(session) => {
                    Unconfirmed::default().store(session);
                    return Ok(Progress::More);
                }
            }
            let has_stored = self.subscription.take_held().is_some_and(|held| stored::set_held(session, &held));
            if self.take(session, |_| true).await? || has_stored {
                return Ok(Progress::More);
            }
        }
    }

    async fn close(self) {
        self.subscription.link().flush().await;
    }
}

impl MqttIn {
    /// `monitor` shows the link's problems.
    fn subscribe(settings: MqttInSettings, context: &Context, monitor: &Monitor, held: Option<Held>) -> Result<Self> {
        let max_size = settings.max_message_size.0.min(context.importer.limit);
        let subscription = Link::open(&settings.connection, &context.device, monitor)?.subscribe(Interest {
            name: context.name.clone(),
            filters: settings.topics.clone(),
            qos: settings.qos,
            retained: settings.retained,
            max_size,
            held,
            is_urgent: false,
        });
        let is_shared = settings.topics.iter().any(Filter::is_shared);
        let unpacker = (settings.envelope != Some(false))
            .then(|| Unpacker::new(subscription.link(), monitor, settings.envelope == Some(true), is_shared));
        Ok(Self { subscription, unpacker, recorder: Recorder { settings, max_size, attributes: HashMap::new() } })
    }

    /// Takes a batch of the waiting messages, and makes records of those that are wanted. False if none waited.
    async fn take(&mut self, session: &mut Session, is_wanted: impl Fn(&Message) -> bool) -> Result<bool> {
        let origin = self.subscription.link().address();
        let mut unconfirmed = self.recorder.settings.skip_resent.then(|| Unconfirmed::load(session));
        let receipt = self.subscription.take(|message| {
            if session.is_full() || self.unpacker.as_ref().is_some_and(Unpacker::has_part) {
                return false;
            }
            if unconfirmed.as_mut().is_some_and(|it| it.is_repeated_by(message)) {
                session.count("resent_skipped", 1);
                return true;
            }
            let captured = || self.recorder.attributes(message);
            if is_wanted(message)
                && !self.unpacker.as_mut().is_some_and(|unpacker| unpacker.take(session, &origin, message, captured))
            {
                self.recorder.record(session, &origin, message);
            }
            true
        });
        if let Some(unconfirmed) = unconfirmed.filter(|_| receipt.is_some()) {
            unconfirmed.store(session);
        }
        if let Some(unpacker) = &mut self.unpacker {
            unpacker.write_part(session).await?;
        }
        match receipt {
            Some(receipt) if receipt.is_awaited() => session.acknowledge_after_commit(|| receipt.acknowledge()),
            Some(receipt) => session.tidy_after_commit(|| receipt.acknowledge()),
            None => return Ok(false),
        }
        Ok(true)
    }
}

/// Turns messages into records.
struct Recorder {
    settings: MqttInSettings,
    max_size: u64,
    /// By topic, for a message that is retained and for one that is not.
    attributes: HashMap<Text, [Map; 2]>,
}

impl Recorder {
    fn record(&mut self, session: &mut Session, origin: &str, message: &Message) {
        if message.retain && !self.wants_retained(session, message) {
            return session.count("retained_skipped", 1);
        }
        let mut attributes = self.attributes(message);
        if let Some(properties) = &message.properties {
            properties::to_attributes(properties, &mut attributes);
        }
        let size = message.oversize.unwrap_or(message.payload.len() as u64);
        if size <= self.max_size {
            let record = session.receive(origin, message.payload.clone(), attributes);
            return session.emit(record, Port::SUCCESS);
        }
        attributes.insert(PARTIAL, true);
        let record = session.receive(origin, "", attributes);
        let limit = match ByteSize(self.max_size) {
            limit if limit == self.settings.max_message_size => format!("the `max_message_size` of {limit}"),
            limit => format!("the {limit} that this flow's queues can take"),
        };
        session.fail(record, format!("the message on `{}` has {size} bytes, over {limit}", message.topic));
    }

    fn wants_retained(&self, session: &mut Session, message: &Message) -> bool {
        match self.settings.retained {
            Retained::Always => true,
            Retained::Never => !message.is_replay,
            Retained::Once => stored::note_retained(session, message) || !message.is_replay,
        }
    }

    fn attributes(&mut self, message: &Message) -> Map {
        let (topic, slot) = (message.topic.as_str(), usize::from(message.retain));
        if let Some(known) = self.attributes.get(topic).map(|pair| &pair[slot]).filter(|known| !known.is_empty()) {
            return known.clone();
        }
        let mut entries =
            vec![(properties::TOPIC.into(), topic.into()), (properties::RETAIN.into(), message.retain.into())];
        if let Some(filter) = self.settings.topics.iter().find(|filter| filter.matches(topic)) {
            entries.extend(filter.captures(topic).map(|(name, level)| (name.into(), level.into())));
        }
        let attributes = Map::from_distinct(entries);
        if self.attributes.len() >= CACHED_TOPICS {
            self.attributes.clear();
        }
        if topic.len() <= CACHED_TOPIC_BYTES {
            self.attributes.entry(topic.into()).or_default()[slot] = attributes.clone();
        }
        attributes
    }
}
