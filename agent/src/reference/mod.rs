//! The processor reference and the JSON Schemas, both made from the typed settings.

mod markdown;
#[cfg(feature = "workflows")]
mod workflows;

use schemars::JsonSchema;
use serde_json::{Map, Value, json};
use weirgate_core::Registry;
use weirgate_core::registry::{Kind, Role};
use weirgate_engine::plan::{Limits, SinkOptions, SourceOptions, TransformOptions, schema_of};

pub use self::markdown::markdown;
use crate::config::AgentSettings;

const DRAFT: &str = "http://json-schema.org/draft-07/schema#";

pub fn agent_schema() -> Value {
    let mut schema = schema_of(AgentSettings::json_schema);
    schema["properties"]["storage"] = json!({ "anyOf": [schema["properties"]["storage"], { "const": "memory" }] });
    inline_connection(&mut schema["properties"]["fleet"]);
    schema["$schema"] = DRAFT.into();
    as_written(schema)
}

pub fn flow_schema(registry: &Registry) -> Value {
    let names: Vec<_> = registry.kinds().iter().map(|kind| kind.name).collect();
    let by_type =
        |kind: &Kind| json!({ "if": { "properties": { "type": { "const": kind.name } } }, "then": processor(kind) });
    #[cfg_attr(not(feature = "workflows"), expect(unused_mut))]
    let mut schema = json!({
        "$schema": DRAFT,
        "title": "Weirgate flow",
        "type": "object",
        "required": ["processors"],
        "additionalProperties": false,
        "patternProperties": { "^x-": {} },
        "properties": {
            "connections": { "type": "object", "additionalProperties": { "anyOf": connections(registry) } },
            "limits": schema_of(Limits::json_schema),
            "processors": {
                "type": "object",
                "additionalProperties": {
                    "type": "object",
                    "required": ["type"],
                    "properties": { "type": { "enum": names } },
                    "allOf": registry.kinds().iter().map(by_type).collect::<Vec<_>>(),
                },
            },
        },
    });
    #[cfg(feature = "workflows")]
    workflows::add_to_schema(&mut schema, registry);
    as_written(schema)
}

/// The schema of each different kind of connection.
fn connections(registry: &Registry) -> Vec<Value> {
    let mut found: Vec<Value> = Vec::new();
    for kind in registry.kinds() {
        let connection = schema_of(kind.schema)["properties"]["connection"].take();
        if !connection.is_null() && !found.iter().any(|known| known["properties"] == connection["properties"]) {
            found.push(connection);
        }
    }
    found
}

fn role_options(role: Role) -> Value {
    match role {
        Role::Transform => schema_of(TransformOptions::json_schema),
        Role::Sink => schema_of(SinkOptions::json_schema),
        Role::Source => schema_of(SourceOptions::json_schema),
        Role::StatefulTransform => Value::Null,
    }
}

fn properties(schema: &Value) -> Map<String, Value> {
    schema["properties"].as_object().cloned().unwrap_or_default()
}

/// A type's own settings, with the keys that the engine adds.
fn processor(kind: &Kind) -> Value {
    let mut schema = schema_of(kind.schema);
    inline_connection(&mut schema);
    let mut keys = properties(&schema);
    let mut required = schema["required"].as_array().cloned().unwrap_or_default();
    keys.insert("type".into(), json!({ "const": kind.name }));
    if kind.role != Role::Source {
        let from = "The processors whose records it gets: `name`, or `name.port`.";
        keys.insert("from".into(), json!({ "description": from, "type": "array", "items": { "type": "string" } }));
        required.push("from".into());
    }
    keys.extend(properties(&role_options(kind.role)));
    (schema["properties"], schema["required"]) = (keys.into(), required.into());
    schema
}

/// A connection is named, or its keys are written beside the others.
fn inline_connection(schema: &mut Value) {
    let mut keys = properties(schema);
    let Some(connection) = keys.shift_remove("connection") else { return };
    keys.extend(properties(&connection));
    let name = json!({ "description": "The name of a shared connection.", "type": ["string", "object"] });
    keys.insert("connection".into(), name);
    schema["properties"] = keys.into();
    schema["required"].as_array_mut().into_iter().for_each(|required| required.retain(|key| key != "connection"));
}

/// Widens a schema to what the YAML reader takes: a lone value for a list, and `${VARIABLE}` for a number.
fn as_written(schema: Value) -> Value {
    match schema {
        Value::Array(items) => items.into_iter().map(as_written).collect(),
        Value::Object(keys) => {
            let mut schema: Value = keys.into_iter().map(|(key, value)| (key, as_written(value))).collect();
            let is = |kind: &str| {
                schema["type"] == kind || schema["type"].as_array().is_some_and(|it| it.contains(&kind.into()))
            };
            let other = if is("array") && schema["items"].is_object() {
                schema["items"].clone()
            } else if !is("string") && (is("integer") || is("number") || is("boolean")) {
                json!({ "type": "string", "pattern": "\\$\\{" })
            } else {
                return schema;
            };
            let description = schema.as_object_mut().and_then(|keys| keys.shift_remove("description"));
            let mut either = json!({ "anyOf": [schema, other] });
            description.into_iter().for_each(|description| either["description"] = description);
            either
        }
        other => other,
    }
}
