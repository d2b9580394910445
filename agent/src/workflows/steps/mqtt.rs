//! The step that publishes a message.

use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;
use weirgate_core::settings::Objections;
use weirgate_core::{Clock, Monitor, Record, Settings, Template};
use weirgate_mqtt::link::Publication;
use weirgate_mqtt::{Connection, Link, Qos, render_topic, topic};

use super::{content, previewed};
use crate::workflows::runner::Attempt;
use crate::workflows::values::Binding;

/// Publishes one message. It succeeds when the broker has accepted it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MqttStep {
    pub connection: Connection,
    /// Where to publish. Each value must fit in one level, unless it is marked `| safe`.
    topic: Template,
    /// A text to send. By default the message is empty.
    content: Option<Template>,
    /// A value to send as JSON instead.
    json: Option<Binding>,
    /// At 0 the step succeeds once the message is written to the socket.
    #[serde(default)]
    qos: Qos,
    /// Whether the broker keeps the message for later subscribers.
    #[serde(default)]
    retain: bool,
}

impl Settings for MqttStep {
    fn check(&self, objections: &mut Objections) {
        self.connection.check("connection", objections);
        if let Some(Err(fault)) = self.topic.as_constant().map(topic::check_name) {
            objections.error("topic", format!("the topic {fault}"), "a message goes to one topic, like jobs/done");
        }
        if self.content.is_some() && self.json.is_some() {
            objections.error("json", "`content` and `json` are both set", "remove one of them");
        }
    }
}

impl MqttStep {
    fn topic(&self, scope: &Record) -> Result<String, String> {
        let mut topic = String::new();
        render_topic(&self.topic, scope, &mut topic)?;
        topic::check_name(&topic).map(|()| topic).map_err(|fault| format!("the topic {fault}"))
    }

    pub fn preview(&self, scope: &Record) -> Result<String, String> {
        previewed(self.topic.source(), || self.topic(scope))
    }

    pub async fn run(&self, attempt: &Attempt) -> Result<()> {
        let topic = self.topic(&attempt.scope).map_err(|why| anyhow!(why))?;
        let payload = content(self.content.as_ref(), self.json.as_ref(), &attempt.scope)?.unwrap_or_default();
        let (connection, device, qos, retain) =
            (self.connection.clone(), attempt.flows.config.device(), self.qos, self.retain);
        let (monitor, (_is_wanted, withdrawn)) = (Monitor::silent(Clock::system()), oneshot::channel::<()>());
        attempt.waits_for({
            let monitor = monitor.clone();
            move || monitor.snapshot().problem
        });
        // The links are on the flow's thread, and a second client with the same id would evict them.
        let publish = async move || {
            let link = Link::open(&connection, &device, &monitor)?;
            tokio::select! {
                published = link.publish(Publication { topic: &topic, qos, retain, properties: None }, &payload) => published,
                _ = withdrawn => Ok(()),
            }
        };
        attempt.flows.engine.on_flow_thread(publish).await?
    }
}
