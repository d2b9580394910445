//! Settings as tables.

use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde_json::Value;
use weirgate_core::Registry;
use weirgate_core::registry::{Kind, Role};
use weirgate_core::settings::suggest;
use weirgate_engine::plan::{Limits, schema_of};

use super::{connections, properties, role_options};
use crate::config::AgentSettings;

const INTRODUCTION: &str = "# Reference

`weirgate reference` prints this page from the settings in the code, and `weirgate reference TYPE` one part of it.

Every processor has a `type`, and all but sources a `from`: `name`, `name.port`, or a list of those. A lone value stands
for a list of one. A size is written like `64 MiB`, and a period like `250ms`, `30s` or `7d`. A relative path starts at
the folder of the file it is written in.

";

/// The whole reference, or the part about one type.
pub fn markdown(registry: &Registry, only: Option<&str>) -> Result<String> {
    if let Some(name) = only {
        let names = registry.kinds().iter().map(|kind| kind.name);
        let kind = registry.get(name).ok_or_else(|| anyhow!("there is no type `{name}`; {}", suggest(name, names)))?;
        let shared = [role_options(kind.role), schema_of(kind.schema)["properties"]["connection"].take()];
        return Ok(processor(kind) + &shared.iter().filter(|it| !it.is_null()).map(section).collect::<String>());
    }
    let mut page = INTRODUCTION.to_owned();
    for (title, roles) in [
        ("Sources", &[Role::Source][..]),
        ("Transforms", &[Role::Transform, Role::StatefulTransform]),
        ("Sinks", &[Role::Sink]),
    ] {
        page += &format!("## {title}\n\n{}", section(&role_options(roles[0])));
        page.extend(registry.kinds().iter().filter(|kind| roles.contains(&kind.role)).map(processor));
    }
    #[cfg(feature = "workflows")]
    page.push_str(&super::workflows::markdown());
    page += "## Connections\n\n";
    page.extend(connections(registry).iter().map(section));
    page += &format!("## Limits\n\n{}", section(&schema_of(Limits::json_schema)));
    Ok(format!("{page}## agent.yaml\n\n{}\n", section(&schema_of(AgentSettings::json_schema)).trim_end()))
}

fn processor(kind: &Kind) -> String {
    format!("### `{}`\n\n{}", kind.name, section(&schema_of(kind.schema)))
}

pub(super) fn section(schema: &Value) -> String {
    let (description, rows) = (schema["description"].as_str(), rows(schema, ""));
    let table = (!rows.is_empty()).then(|| format!("| key | value | default | meaning |\n|---|---|---|---|\n{rows}\n"));
    description.map(|text| format!("{text}\n\n")).unwrap_or_default() + &table.unwrap_or_default()
}

fn rows(schema: &Value, prefix: &str) -> String {
    let mut text = String::new();
    for (key, setting) in properties(schema) {
        if key == "connection" {
            let meaning = "A shared [connection](#connections). Or write its keys, such as `url`, here.";
            text += &format!("| `{prefix}connection` | name | | {meaning} |\n");
            continue;
        }
        // An optional value's schema is a choice between its own and null.
        let inner = setting["anyOf"].get(0).unwrap_or(&setting);
        let is_required = schema["required"].as_array().is_some_and(|keys| keys.contains(&key.as_str().into()));
        let default = match &setting["default"] {
            _ if is_required => "required".into(),
            Value::String(text) if !text.is_empty() => format!("`{}`", text.escape_debug()),
            value @ (Value::Bool(_) | Value::Number(_)) => format!("`{value}`"),
            _ => String::new(),
        };
        let own = setting["description"].as_str().or(inner["description"].as_str()).map(String::from);
        let choices = inner["oneOf"].as_array().into_iter().flatten();
        let choices =
            choices.filter_map(|it| Some(format!("{}: {}", literal(it.get("const")?), it["description"].as_str()?)));
        let meaning = own.into_iter().chain(choices).collect::<Vec<_>>().join(" ");
        let cells = [format!("`{prefix}{key}`"), value_kind(inner), default, meaning];
        text += &format!("| {} |\n", cells.map(|cell| cell.replace('\n', " ").replace('|', "\\|")).join(" | "));
        text += &rows(inner, &format!("{prefix}{key}."));
        text += &rows(&inner["additionalProperties"], &format!("{prefix}{key}.NAME."));
    }
    text
}

fn literal(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("`{value}`"), |text| format!("`{text}`"))
}

fn value_kind(schema: &Value) -> String {
    let variants = schema["oneOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
    let choices =
        variants.iter().flat_map(|it| it.get("const").into_iter().chain(it["enum"].as_array().into_iter().flatten()));
    let mut choices: Vec<_> = choices.filter(|choice| !choice.is_null()).map(literal).collect();
    choices.dedup();
    let json_type = schema["type"].as_str().or(schema["type"][0].as_str());
    match (json_type, schema["format"].as_str()) {
        _ if !choices.is_empty() => choices.join(", "),
        (Some("string"), format) => format.unwrap_or("text").into(),
        (Some("integer" | "number"), _) => "number".into(),
        (Some("boolean"), _) => "`true`, `false`".into(),
        (Some("array"), _) => format!("list of {}", value_kind(&schema["items"])),
        (Some("object"), _) if schema["properties"].is_object() => "keys".into(),
        (Some("object"), _) => format!("name: {}", value_kind(&schema["additionalProperties"])),
        _ => "any".into(),
    }
}
