//! The part of the schema and of the reference that describes `workflows`.

use schemars::JsonSchema;
use serde_json::{Value, json};
use weirgate_core::Registry;
use weirgate_engine::plan::schema_of;

use super::markdown::section;
use super::{inline_connection, processor, properties};
use crate::workflows::{KINDS, SECTION, StepOptions, WorkflowSettings};

const TRIGGERS: [(&str, &str, &str); 2] = [
    ("schedule", "schedule", "Starts it on a schedule: the settings of [`schedule`](#schedule), or its `cron` alone."),
    (
        "message",
        "mqtt_in",
        "Starts it for each message: the settings of `mqtt_in`, or of the source that `type` names.",
    ),
];

fn workflow() -> Value {
    let mut schema = schema_of(WorkflowSettings::json_schema);
    for (key, _, description) in TRIGGERS {
        schema["properties"][key] = json!({ "description": description });
    }
    schema["properties"]["steps"] = json!({ "description": "Its steps.", "type": "object" });
    schema["required"] = json!(["steps"]);
    schema
}

/// Adds them to the schema of a flow file.
pub fn add_to_schema(flow: &mut Value, registry: &Registry) {
    let mut schema = workflow();
    for (key, kind) in TRIGGERS.iter().filter_map(|(key, kind, _)| Some((*key, registry.get(kind)?))) {
        let other = json!({ "type": ["string", "object"], "required": ["type"] });
        let mut own = processor(kind);
        own["required"].as_array_mut().into_iter().for_each(|required| required.retain(|key| key != "type"));
        schema["properties"][key]["anyOf"] = json!([own, other]);
    }
    let by_type = KINDS.iter().map(|kind| {
        let mut own = schema_of(kind.schema);
        inline_connection(&mut own);
        let mut keys = properties(&own);
        keys.insert("type".into(), json!({ "const": kind.name }));
        keys.extend(properties(&schema_of(StepOptions::json_schema)));
        own["properties"] = keys.into();
        json!({ "if": { "properties": { "type": { "const": kind.name } } }, "then": own })
    });
    schema["properties"]["steps"]["additionalProperties"] = json!({
        "type": "object",
        "required": ["type"],
        "properties": { "type": { "enum": KINDS.iter().map(|kind| kind.name).collect::<Vec<_>>() } },
        "allOf": by_type.collect::<Vec<_>>(),
    });
    flow["properties"][SECTION] = json!({ "type": "object", "additionalProperties": schema });
    flow["anyOf"] = json!([{ "required": flow["required"].take() }, { "required": [SECTION] }]);
    flow["required"] = json!([]);
}

pub fn markdown() -> String {
    let steps =
        KINDS.iter().map(|kind| format!("### The step `{}`\n\n{}", kind.name, section(&schema_of(kind.schema))));
    let options = section(&schema_of(StepOptions::json_schema));
    format!("## Workflows\n\n{}{options}{}", section(&workflow()), steps.collect::<String>())
}
