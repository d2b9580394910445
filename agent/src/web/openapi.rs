//! The OpenAPI 3.1 document of a list of routes.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value, json};

use super::route::{Input, JSON, Signature, YAML};
use super::settings::Role;

pub const PATH: &str = "/api/v1/openapi.json";

/// The body of every answer that is no success.
#[derive(Serialize, JsonSchema)]
pub struct Failure {
    pub error: String,
}

pub fn document(title: &str, routes: &[Signature]) -> Value {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    paths[PATH]["get"] = json!({
        "operationId": "get_openapi",
        "summary": "This document",
        "responses": { "200": { "description": "Done" }, "401": failure("There is no valid token", &mut schemas) },
    });
    paths["/healthz"]["get"] = json!({
        "operationId": "get_healthz",
        "summary": "Whether it works; this alone needs no token",
        "security": [],
        "responses": { "200": { "description": "It works" }, "503": { "description": "It is stuck, or cannot store" } },
    });
    json!({
        "openapi": "3.1.0",
        "info": { "title": title, "version": env!("CARGO_PKG_VERSION") },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "schemas": schemas.take_definitions(true),
        },
    })
}

fn failure(description: &str, schemas: &mut SchemaGenerator) -> Value {
    json!({ "description": description, "content": { JSON: { "schema": schemas.subschema_for::<Failure>() } } })
}

fn operation(route: &Signature, schemas: &mut SchemaGenerator) -> Value {
    let words = route.path.trim_start_matches("/api/v1").replace(['/', '-'], "_").replace('{', "by_").replace('}', "");
    let mut operation = json!({
        "operationId": route.method.as_str().to_lowercase() + &words,
        "summary": route.summary,
        "responses": {
            route.status.as_str(): { "description": "Done", "content": { route.media_type: { "schema": (route.answer)(schemas) } } },
            "400": failure("The request is wrong", schemas),
            "401": failure("There is no valid token", schemas),
            "default": failure("It could not be done", schemas),
        },
    });
    if route.needs() == Role::Admin {
        operation["responses"]["403"] = failure("The token is read-only", schemas);
    }
    let named = route.path.split(['{', '}']).nth(1);
    let in_path = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
    let mut parameters = Vec::from_iter(named.map(in_path));
    let body = |media_type: &str, schema: Value| json!({ "content": { media_type: { "schema": schema } } });
    match route.input {
        Input::Flow => operation["requestBody"] = body(YAML, json!({ "type": "string" })),
        #[cfg(feature = "workflows")]
        Input::JsonOrFlow(describe) => {
            operation["requestBody"] = body(JSON, describe(schemas).into());
            operation["requestBody"]["content"][YAML] = json!({ "schema": { "type": "string" } });
        }
        Input::Json(describe) => {
            let schema = describe(schemas);
            if schema.get("properties").is_some() {
                operation["requestBody"] = body(JSON, schema.into());
            }
        }
        Input::Query(describe) => {
            let in_query = |(name, schema): (&String, &Value)| {
                let description = schema["description"].as_str().unwrap_or_default();
                json!({ "name": name, "in": "query", "description": description, "schema": schema })
            };
            let schema = describe(schemas);
            parameters.extend(schema.get("properties").and_then(Value::as_object).into_iter().flatten().map(in_query));
        }
    }
    operation["parameters"] = parameters.into();
    operation
}
