//! One operation of an API. The same value serves it and describes it, so the OpenAPI document cannot drift.

use std::pin::Pin;
use std::rc::Rc;

use actix_web::http::{Method, StatusCode};
use actix_web::web::Bytes;
use anyhow::Result;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use weirgate_core::settings::{SourceFile, suggest};

use super::settings::Role;
use super::tokens::User;
use crate::commands::{WrongCall, limit_values};

pub const JSON: &str = "application/json";
pub const YAML: &str = "application/yaml";

/// A request whose token allows it.
pub struct Request {
    pub user: User,
    /// The user and the address, for the audit log.
    pub who: String,
    /// What stands for the `{name}` in the route's path, if it has one.
    pub name: String,
    pub query: Vec<(String, String)>,
    #[cfg(feature = "workflows")]
    pub is_yaml: bool,
    pub body: Bytes,
}

pub type Describe = fn(&mut SchemaGenerator) -> Schema;
pub type Answering = Pin<Box<dyn Future<Output = Result<String>>>>;

#[derive(Clone, Copy)]
pub enum Input {
    Query(Describe),
    Json(Describe),
    /// A flow file as it is.
    Flow,
    /// Either of those two, by the `Content-Type`.
    #[cfg(feature = "workflows")]
    JsonOrFlow(Describe),
}

/// What the server's thread and the OpenAPI document know of a route.
#[derive(Clone)]
pub struct Signature {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    pub input: Input,
    pub answer: Describe,
    pub media_type: &'static str,
    /// That of a success.
    pub status: StatusCode,
}

impl Signature {
    /// Even a check of a flow is an admin's, since it runs that flow's transforms.
    pub fn needs(&self) -> Role {
        if self.method == Method::GET { Role::ReadOnly } else { Role::Admin }
    }
}

pub struct Route<Site> {
    pub signature: Signature,
    pub serve: Box<dyn Fn(Rc<Site>, Request) -> Answering>,
}

/// What a route takes besides its path.
pub trait Arguments: Sized + 'static {
    fn input(method: &Method) -> Input;
    fn read(method: &Method, request: &Request) -> Result<Self>;
}

/// In the query string of a GET, and otherwise a JSON body, which may be left out.
pub trait Fields: DeserializeOwned + JsonSchema + 'static {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

impl Fields for Nothing {}

pub struct FlowFile(pub String);

fn wrong(message: impl ToString) -> anyhow::Error {
    WrongCall(message.to_string()).into()
}

impl Arguments for FlowFile {
    fn input(_: &Method) -> Input {
        Input::Flow
    }

    fn read(_: &Method, request: &Request) -> Result<Self> {
        from_query::<Nothing>(&request.query)?;
        Ok(Self(SourceFile::decode("the flow".as_ref(), &request.body).map_err(wrong)?.text.clone()))
    }
}

impl<F: Fields> Arguments for F {
    fn input(method: &Method) -> Input {
        if method == Method::GET { Input::Query(F::json_schema) } else { Input::Json(F::json_schema) }
    }

    fn read(method: &Method, request: &Request) -> Result<Self> {
        if method == Method::GET {
            return from_query(&request.query);
        }
        // Conditions in the wrong place must not be taken for none.
        if let Some((key, _)) = request.query.first() {
            return Err(wrong(format!("`{key}` is in the query string; this takes its arguments as a JSON body")));
        }
        let body = if request.body.trim_ascii().is_empty() { b"{}" } else { &request.body[..] };
        limit_values(body)?;
        let fields: Map<_, _> =
            serde_json::from_slice(body).map_err(|it| wrong(format!("the body is no JSON object: {it}")))?;
        let known = fields_of::<F>();
        fields.keys().try_for_each(|key| field(&known, key).map(drop))?;
        serde_json::from_value(fields.into()).map_err(wrong)
    }
}

fn fields_of<F: JsonSchema>() -> Map<String, Value> {
    let schema = F::json_schema(&mut SchemaGenerator::default());
    schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default()
}

fn field<'a>(known: &'a Map<String, Value>, key: &str) -> Result<&'a Value> {
    let hint =
        || if known.is_empty() { "this takes none".into() } else { suggest(key, known.keys().map(String::as_str)) };
    known.get(key).ok_or_else(|| wrong(format!("there is no argument `{key}`; {}", hint())))
}

/// A query string has only text, so the schema says what is a number, and which key may be repeated.
fn from_query<F: Fields>(query: &[(String, String)]) -> Result<F> {
    let (known, mut fields) = (fields_of::<F>(), Map::new());
    for (key, text) in query {
        let schema = field(&known, key)?;
        // Fixed words, such as kinds of event, may also be listed with commas. Free text may hold one.
        let items = text.split(|letter| letter == ',' && schema["items"].get("$ref").is_some()).map(Value::from);
        let types = &schema["type"];
        let is = |name: &str| *types == name || types.as_array().is_some_and(|types| types.iter().any(|it| it == name));
        let value = match fields.remove(key) {
            Some(Value::Array(earlier)) => earlier.into_iter().chain(items).collect(),
            Some(_) => return Err(wrong(format!("`{key}` is given twice"))),
            None if is("array") => items.collect(),
            None if is("integer") => {
                text.parse::<u64>().map_err(|_| wrong(format!("`{key}` is no whole number")))?.into()
            }
            None => text.as_str().into(),
        };
        fields.insert(key.clone(), value);
    }
    serde_json::from_value(fields.into()).map_err(wrong)
}

impl<Site: 'static> Route<Site> {
    /// `operation` is a method and a path. `serve` gives the JSON of an `Answer`.
    pub fn new<Answer: JsonSchema, A: Arguments>(
        operation: &'static str,
        summary: &'static str,
        serve: impl AsyncFn(&Site, &Request, A) -> Result<String> + Copy + 'static,
    ) -> Self {
        let (method, path) = operation.split_once(' ').expect("an operation has a method");
        let method: Method = method.parse().expect("it is a method of HTTP");
        let (input, answer) = (A::input(&method), SchemaGenerator::subschema_for::<Answer>);
        let signature = Signature {
            method: method.clone(),
            path,
            summary,
            input,
            answer,
            media_type: JSON,
            status: StatusCode::OK,
        };
        let serve = move |site: Rc<Site>, request: Request| -> Answering {
            let arguments = A::read(&method, &request);
            Box::pin(async move { serve(&site, &request, arguments?).await })
        };
        Self { signature, serve: Box::new(serve) }
    }

    pub fn answering_in(mut self, media_type: &'static str) -> Self {
        self.signature.media_type = media_type;
        self
    }
}

pub fn to_json(answer: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(answer)?)
}

#[derive(serde::Serialize, JsonSchema)]
pub struct Session {
    #[serde(flatten)]
    user: User,
    /// `agent` or `fleet`.
    site: &'static str,
}

impl Session {
    pub fn route<Site: 'static>(site: &'static str) -> Route<Site> {
        Route::new::<Self, _>(
            "GET /api/v1/session",
            "The token's name and role",
            async move |_, request, Nothing {}| to_json(&Self { user: request.user.clone(), site }),
        )
    }
}
