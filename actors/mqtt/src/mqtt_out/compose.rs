//! Turns a record into a message.

use std::sync::Arc;
use std::time::Duration;

use weirgate_core::clock::is_synced;
use weirgate_core::expr::Insertion;
use weirgate_core::{Content, Context, Monitor, Outcome, Record, Template, Timestamp, Value, json};

use super::{MqttOutSettings, Retain};
use crate::link::{Payload, Publication, Wire};
use crate::{Properties, Version, properties};

/// A buffer that one large record has grown is not kept.
const KEPT_BYTES: usize = 64 << 10;

pub struct Composer {
    settings: Arc<MqttOutSettings>,
    sets_properties: bool,
    monitor: Monitor,
    topic: String,
    json: Vec<u8>,
    has_reported_downgrade: bool,
}

impl Composer {
    pub fn new(settings: Arc<MqttOutSettings>, context: &Context) -> Self {
        let sets_properties = settings.property_key().is_some() || settings.message_expiry.is_some();
        let (monitor, topic, json) = (context.monitor.clone(), String::new(), Vec::new());
        Self { settings, sets_properties, monitor, topic, json, has_reported_downgrade: false }
    }

    /// Sends a record, or gives the outcome that it has instead.
    pub fn send(&mut self, wire: &mut Wire, token: u64, record: &Record, now: Timestamp) -> Result<(), Outcome> {
        let mut properties = self.properties(record).map_err(Outcome::Failed)?;
        if let Some(properties) = &mut properties {
            properties.message_expiry_interval = self.time_left(properties, record, now)?;
        }
        self.topic.clear();
        render_topic(&self.settings.topic, record, &mut self.topic).map_err(Outcome::Failed)?;
        let (qos, retain) = (self.settings.qos, self.retains(record));
        if (qos > wire.max_qos() || retain && !wire.can_retain()) && !self.has_reported_downgrade {
            let lacking = if qos > wire.max_qos() { "QoS 1" } else { "retained messages" };
            self.monitor.report(format_args!("the broker does not offer {lacking}, so messages are sent without"));
            self.has_reported_downgrade = true;
        }
        let payload = match &record.content {
            Content::Bytes(bytes) => Payload::Bytes(bytes),
            Content::Value(value) => {
                self.json.clear();
                self.json.shrink_to(KEPT_BYTES);
                json::write(value, &mut self.json);
                Payload::Bytes(&self.json)
            }
            file => {
                let reader =
                    file.reader().map_err(|error| Outcome::Failed(format!("cannot read the content: {error}")))?;
                Payload::Stream(reader, file.size())
            }
        };
        if let Some(properties) = &mut properties {
            // The content may have changed since the claim was made, and a broker may check it.
            properties
                .payload_format_indicator
                .take_if(|_| !matches!(payload, Payload::Bytes(bytes) if str::from_utf8(bytes).is_ok()));
        }
        let properties = properties.as_ref().filter(|_| self.settings.connection.version == Version::V5);
        let limit = self.settings.max_message_size.map_or(u64::MAX, |limit| limit.0);
        wire.send(token, &Publication { topic: &self.topic, qos, retain, properties }, payload, limit)
            .map_err(Outcome::Failed)
    }

    /// Whether a broker has a plain reason to take `other` and not `suspect`.
    pub fn differ(&self, suspect: &Record, other: &Record) -> bool {
        let topic = |record| {
            let mut topic = String::new();
            self.settings.topic.render(record, &mut topic).map(|()| topic)
        };
        suspect.content.size() > (2 * other.content.size()).max(1 << 10)
            || self.retains(suspect) && !self.retains(other)
            || topic(suspect) != topic(other)
    }

    fn retains(&self, record: &Record) -> bool {
        match self.settings.retain {
            Retain::Keep => record.attributes.get(properties::RETAIN).is_some_and(Value::is_true),
            fixed => fixed == Retain::Yes,
        }
    }

    fn properties(&self, record: &Record) -> Result<Option<Properties>, String> {
        let settings = &*self.settings;
        let kept = if settings.keep_properties { properties::from_attributes(&record.attributes) } else { None };
        if !self.sets_properties {
            return Ok(kept);
        }
        let mut properties = kept.unwrap_or_default();
        let render = |template: &Template| {
            let mut text = String::new();
            template.render(record, &mut text).map(|()| text)
        };
        if let Some(template) = &settings.content_type {
            properties.content_type = Some(render(template)?);
        }
        if let Some(template) = &settings.response_topic {
            render_topic(template, record, properties.response_topic.insert(String::new()))?;
        }
        if let Some(template) = &settings.correlation_data {
            properties.correlation_data = Some(render(template)?.into());
        }
        properties.user_properties.retain(|(name, _)| !settings.user_properties.contains_key(name));
        for (name, template) in &settings.user_properties {
            properties.user_properties.push((name.clone(), render(template)?));
        }
        Ok(Some(properties))
    }

    /// In whole seconds, rounded up.
    fn time_left(&self, properties: &Properties, record: &Record, now: Timestamp) -> Result<Option<u32>, Outcome> {
        let inherited =
            properties.message_expiry_interval.filter(|it| *it > 0).map(|it| Duration::from_secs(it.into()));
        let Some(life) = self.settings.message_expiry.map(|expiry| expiry.0).or(inherited) else { return Ok(None) };
        // A clock that was set meanwhile says nothing of the record's age.
        let age = Duration::try_from(now.duration_since(record.time))
            .ok()
            .filter(|_| is_synced(record.time) == is_synced(now));
        match life.saturating_sub(age.unwrap_or_default()) {
            Duration::ZERO => Err(Outcome::Expired("message_expiry")),
            left => Ok(Some(left.as_secs_f64().ceil() as u32)),
        }
    }
}

/// A record's own text stays inside its level, and cannot lead to the broker's `$` topics.
pub fn render_topic(template: &Template, record: &Record, topic: &mut String) -> Result<(), String> {
    let is_first = std::cell::Cell::new(template.prefix().is_empty());
    template.render_vetted(record, topic, &|Insertion { text, from_content }| {
        let fault = match text {
            _ if is_first.replace(false) & from_content && text.starts_with('$') => "would start the topic with `$`",
            "" if from_content => "would leave a level empty",
            _ if from_content && text.contains('/') => "holds `/`, which would add a level",
            _ => return Ok(()),
        };
        Err(format!("the value {:?} {fault}; mark it `| safe` if that is meant", &text[..text.floor_char_boundary(80)]))
    })
}
