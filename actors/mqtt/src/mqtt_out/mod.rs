//! The sink that publishes records.

mod compose;
mod courier;
mod parcels;
mod rate;
mod suspicion;

use std::num::NonZeroU32;
use std::rc::Rc;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use weirgate_core::settings::{Description, IndexMap, Objections};
use weirgate_core::{ByteSize, Context, Parcel, Period, Settings, Sink, Template, Text};

pub use self::compose::render_topic;
use self::courier::Courier;
pub(crate) use self::parcels::Parcels;
pub(crate) use self::rate::RateLimit;
use crate::envelope::Dispatcher;
use crate::{Connection, Link, Qos, Version, topic};

/// Publishes each record to an MQTT broker. A record leaves the queue only when the broker has accepted it.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MqttOutSettings {
    /// The broker.
    pub(crate) connection: Connection,
    /// Where to publish. Each value but `attr.topic` and the like must fit in one level, unless it is marked `| safe`.
    topic: Template,
    /// At 0 a record leaves the queue once it is written to the socket, and a broken connection loses it.
    #[serde(default)]
    qos: Qos,
    /// Whether the broker keeps the message for later subscribers. `keep` follows the attribute `retain`.
    #[serde(default)]
    retain: Retain,
    /// The most messages to send in a second.
    pub(crate) rate_limit: Option<NonZeroU32>,
    /// A record whose payload is larger than this, as it would be sent, fails. Envelopes stay under it.
    pub(crate) max_message_size: Option<ByteSize>,
    /// How long a message is of use, counted from when it was received. One that outlives this in the queue is dropped.
    message_expiry: Option<Period>,
    /// The MQTT 5 content type.
    content_type: Option<Template>,
    /// The MQTT 5 response topic.
    response_topic: Option<Template>,
    /// The MQTT 5 correlation data.
    correlation_data: Option<Template>,
    /// MQTT 5 user properties, by name.
    #[serde(default)]
    user_properties: IndexMap<String, Template>,
    /// Pass on the MQTT 5 properties and expiry that a record came with, where no setting replaces them.
    #[serde(default = "yes")]
    keep_properties: bool,
    /// Send to another agent's `mqtt_in`: compressed, exactly once, and released only when that agent has stored them.
    #[serde(default)]
    envelope: bool,
    /// With `envelope`: how long a record may wait for others to share one.
    pub(crate) linger: Option<Period>,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Retain {
    #[default]
    No,
    Yes,
    Keep,
}

weirgate_core::text_schema!(Retain, { "enum": [false, true, "keep"] });

impl FromStr for Retain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "false" | "no" | "off" => Ok(Self::No),
            "true" | "yes" | "on" => Ok(Self::Yes),
            "keep" => Ok(Self::Keep),
            _ => Err(format!("`{text}` is not a choice here\nwrite true, false or keep")),
        }
    }
}

impl Serialize for Retain {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if *self == Self::Keep {
            serializer.serialize_str("keep")
        } else {
            serializer.serialize_bool(*self == Self::Yes)
        }
    }
}

impl MqttOutSettings {
    /// The first key in use that only MQTT 5 can carry.
    fn property_key(&self) -> Option<&'static str> {
        let keys = [
            ("content_type", self.content_type.is_some()),
            ("response_topic", self.response_topic.is_some()),
            ("correlation_data", self.correlation_data.is_some()),
            ("user_properties", !self.user_properties.is_empty()),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }

    fn envelope_topic(&self) -> Option<&str> {
        self.topic.as_constant().filter(|_| self.envelope)
    }

    fn check_envelope(&self, objections: &mut Objections) {
        if self.envelope_topic().is_none() {
            let help = "write one like up/{{ agent.id }}; each record keeps its attributes, `topic` among them";
            objections.error("topic", "an envelope holds many records, so its topic cannot depend on one", help);
        }
        let unfit = [
            ("qos", self.qos == Qos::AtMostOnce),
            ("retain", self.retain != Retain::No),
            ("message_expiry", self.message_expiry.is_some()),
        ];
        for key in unfit.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).chain(self.property_key()) {
            let help = "remove it, or set it on the receiving agent's own output; `max_age` drops old records";
            objections.error(key, format!("`{key}` does not apply to envelopes"), help);
        }
        if self.max_message_size.is_some_and(|size| size < ByteSize(1 << 10)) {
            objections.error("max_message_size", "an envelope needs at least 1 KiB", "add a unit, as in 128 KB");
        }
    }
}

impl Settings for MqttOutSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check("connection", objections);
        for (key, template) in [("topic", Some(&self.topic)), ("response_topic", self.response_topic.as_ref())] {
            let Some(template) = template else { continue };
            let mut fixed =
                template.as_constant().into_iter().chain(template.literals().filter(|text| !text.is_empty()));
            if let Err(fault) = fixed.try_for_each(topic::check_name) {
                objections.error(
                    key,
                    format!("the topic {fault}"),
                    "a message goes to one topic, like up/{{ attr.topic }}",
                );
            } else if template.literals().any(|text| text.contains('{') && text.contains('}')) {
                let help = "for a field write {{ name }}, and for a captured level {{ attr.name }}";
                objections.warning(key, "single braces are sent as they are", help);
            }
        }
        if let Some(key) = self.property_key().filter(|_| self.connection.version == Version::V3) {
            objections.error(key, format!("MQTT 3.1.1 cannot carry `{key}`"), "remove it, or use `version: 5`");
        }
        if self.envelope {
            self.check_envelope(objections);
        } else if self.linger.is_some() {
            objections.error("linger", "only envelopes gather records", "add `envelope: true`, or remove `linger`");
        }
        if self.message_expiry.is_some_and(|expiry| expiry.0.is_zero()) {
            objections.error("message_expiry", "every message would expire at once", "leave the key out for no expiry");
        }
    }

    fn describe(&self) -> Description {
        Description {
            needs_stored_records: self.envelope,
            resources: self.connection.resources(),
            ..Description::default()
        }
    }
}

pub struct MqttOut {
    link: Link,
    way: Way,
}

enum Way {
    Plain(Rc<Courier>),
    InEnvelopes(Rc<Dispatcher>),
}

impl Drop for MqttOut {
    fn drop(&mut self) {
        if let Way::InEnvelopes(dispatcher) = &self.way {
            dispatcher.stop();
        }
    }
}

impl Sink for MqttOut {
    type Settings = MqttOutSettings;

    fn open(settings: Arc<MqttOutSettings>, context: &Context) -> Result<Self> {
        let link = Link::open(&settings.connection, &context.device, &context.monitor)?;
        if let Some(topic) = settings.envelope_topic() {
            return Ok(Self { way: Way::InEnvelopes(Dispatcher::start(&settings, topic, &link, context)?), link });
        }
        let courier = Rc::new(Courier::new(settings, context));
        link.attach(courier.clone());
        Ok(Self { link, way: Way::Plain(courier) })
    }

    fn destination(&self) -> Text {
        self.link.address()
    }

    async fn ready(&mut self) -> Result<usize> {
        self.link.connected().await;
        Ok(match &self.way {
            Way::Plain(courier) => courier.room().await,
            Way::InEnvelopes(dispatcher) => dispatcher.room().await,
        })
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        match &self.way {
            Way::Plain(courier) => courier.hold(parcel),
            Way::InEnvelopes(dispatcher) => dispatcher.hold(parcel),
        }
        self.link.wake();
        Ok(())
    }

    fn flush(&mut self) {
        if let Way::InEnvelopes(dispatcher) = &self.way {
            dispatcher.flush();
            self.link.wake();
        }
    }
}
