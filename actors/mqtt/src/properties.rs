//! The MQTT 5 properties of a message, and the attributes that stand for them.

pub use rumqttc::v5::mqttbytes::v5::PublishProperties as Properties;
use weirgate_core::{Map, Value};

use crate::topic;

pub const TOPIC: &str = "topic";
pub const RETAIN: &str = "retain";
const CONTENT_TYPE: &str = "content_type";
const RESPONSE_TOPIC: &str = "response_topic";
const CORRELATION_DATA: &str = "correlation_data";
const USER_PROPERTIES: &str = "user_properties";
const MESSAGE_EXPIRY: &str = "message_expiry";
const UTF8: &str = "utf8";

/// The attributes that `mqtt_in` sets.
pub const ATTRIBUTES: [&str; 8] =
    [TOPIC, RETAIN, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA, USER_PROPERTIES, MESSAGE_EXPIRY, UTF8];

pub fn to_attributes(properties: &Properties, attributes: &mut Map) {
    let values = [
        (CONTENT_TYPE, properties.content_type.as_deref().map(Value::from)),
        (RESPONSE_TOPIC, properties.response_topic.as_deref().map(Value::from)),
        (CORRELATION_DATA, properties.correlation_data.as_ref().map(Value::text_or_bytes)),
        (USER_PROPERTIES, (!properties.user_properties.is_empty()).then(|| group(&properties.user_properties).into())),
        (MESSAGE_EXPIRY, properties.message_expiry_interval.map(Value::from)),
        (UTF8, (properties.payload_format_indicator == Some(1)).then_some(true.into())),
    ];
    for (name, value) in values {
        if let Some(value) = value {
            attributes.insert(name, value);
        }
    }
}

/// A name that is repeated gets a list.
fn group(pairs: &[(String, String)]) -> Map {
    let mut grouped = weirgate_core::settings::IndexMap::<&str, Vec<Value>>::new();
    for (name, value) in pairs {
        grouped.entry(name).or_default().push(value.as_str().into());
    }
    let one_or_list = |mut values: Vec<Value>| if values.len() == 1 { values.remove(0) } else { values.into() };
    grouped.into_iter().map(|(name, values)| (name, one_or_list(values))).collect()
}

/// Gives nothing if no attribute stands for a property.
pub fn from_attributes(attributes: &Map) -> Option<Properties> {
    let mut found: Option<Properties> = None;
    for (name, value) in attributes.entries() {
        match (name.as_str(), value) {
            (_, Value::Null) => {}
            (CONTENT_TYPE, _) => found.get_or_insert_default().content_type = Some(value.to_string()),
            (RESPONSE_TOPIC, _) => found.get_or_insert_default().response_topic = Some(value.to_string()),
            (CORRELATION_DATA, _) => {
                let data = if let Value::Bytes(data) = value { data.clone() } else { value.to_string().into() };
                found.get_or_insert_default().correlation_data = Some(data);
            }
            (USER_PROPERTIES, Value::Map(pairs)) => {
                let out = &mut found.get_or_insert_default().user_properties;
                for (name, value) in pairs.entries() {
                    let values = if let Value::List(values) = value { values } else { std::slice::from_ref(value) };
                    out.extend(values.iter().map(|value| (name.to_string(), value.to_string())));
                }
            }
            (MESSAGE_EXPIRY, _) => {
                found.get_or_insert_default().message_expiry_interval = value.as_float().map(|it| it.ceil() as u32);
            }
            (UTF8, Value::Bool(true)) => found.get_or_insert_default().payload_format_indicator = Some(1),
            _ => {}
        }
    }
    found
}

/// Finds what would corrupt the packet, or make a broker hang up.
pub fn check(properties: &Properties) -> Result<(), String> {
    if let Some(name) = &properties.response_topic {
        topic::check_name(name).map_err(|fault| format!("the response topic {fault}"))?;
    }
    if let Some(text) = &properties.content_type {
        topic::check_text(text).map_err(|fault| format!("the content type {fault}"))?;
    }
    if properties.correlation_data.as_ref().is_some_and(|data| data.len() > topic::MAX_TEXT) {
        return Err("the correlation data has more than the 65,535 bytes that MQTT allows".into());
    }
    let mut texts = properties.user_properties.iter().flat_map(|(name, value)| [name, value]);
    texts.try_for_each(|text| topic::check_text(text)).map_err(|fault| format!("a user property {fault}"))
}
