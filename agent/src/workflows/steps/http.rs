//! The step that makes an HTTP request.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{Map, Record, Settings, Template};
use weirgate_http::call::{self, Body, Connection, Headers, Method, Target};
use weirgate_processors::PathTemplate;

use super::{content, keep_answer, previewed};
use crate::workflows::runner::Attempt;
use crate::workflows::values::Binding;

/// Makes one request. It succeeds on a 2xx answer. Its outputs are `status`, `body`, and `json` if that is JSON.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpStep {
    connection: Connection,
    /// By default GET, or POST if there is something to send.
    method: Option<Method>,
    /// Added to the path in `url`. Each value is percent-encoded.
    path: Option<Template>,
    /// Request headers, by name.
    #[serde(default)]
    headers: Headers,
    /// A text to send.
    body: Option<Template>,
    /// A value to send as JSON instead.
    json: Option<Binding>,
    /// A file to send instead. It is streamed.
    #[schemars(with = "Option<Template>")]
    file: Option<PathTemplate>,
}

impl Settings for HttpStep {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        Target::check(&self.headers, objections);
        if self.bodies() > 1 {
            let key = if self.file.is_some() { "file" } else { "json" };
            objections.error(key, "a request has one body", "keep one of `body`, `json` and `file`");
        }
    }
}

impl HttpStep {
    fn bodies(&self) -> usize {
        [self.body.is_some(), self.json.is_some(), self.file.is_some()].into_iter().filter(|is_set| *is_set).count()
    }

    fn method(&self) -> Method {
        self.method.unwrap_or(if self.bodies() > 0 { Method::Post } else { Method::Get })
    }

    pub fn preview(&self, scope: &Record) -> Result<String, String> {
        let url = &self.connection.url;
        let path = previewed(self.path.as_ref().map_or("", Template::source), || {
            Ok(Target::of(url, self.path.as_ref(), &Headers::new(), scope)?.path.path().into())
        })?;
        Ok(format!("{} {path} on {}", format!("{:?}", self.method()).to_uppercase(), url.authority))
    }

    pub async fn run(&self, attempt: &Attempt, outputs: &mut Map) -> Result<()> {
        let (url, scope) = (&self.connection.url, &attempt.scope);
        let target = Target::of(url, self.path.as_ref(), &self.headers, scope).map_err(|why| anyhow!(why))?;
        let file: Option<PathBuf> =
            self.file.as_ref().map(|it| it.resolve(scope)).transpose().map_err(|it| anyhow!(it))?;
        let body = match (file, content(self.body.as_ref(), self.json.as_ref(), scope)?) {
            (Some(path), _) => Body::file(&path).with_context(|| format!("cannot send {}", path.display()))?,
            (None, Some(bytes)) if self.json.is_some() => Body::Json(bytes),
            (None, bytes) => Body::Bytes(bytes.unwrap_or_default()),
        };
        let answer = call::once(&self.connection, self.method(), target, body).await.map_err(|why| anyhow!(why))?;
        outputs.insert("status", u32::from(answer.status));
        keep_answer("body", &answer.body.map_err(|why| anyhow!(why))?, attempt, outputs);
        Ok(())
    }
}
