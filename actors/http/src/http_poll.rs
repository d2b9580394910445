//! The source that fetches an address on a schedule.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{
    ByteSize, Content, Map, Period, Port, Progress, Record, RecordId, Session, Settings, Source, Template,
};
use weirgate_net::Trouble;
use weirgate_processors::schedule::{Ticker, When};

use crate::client::Client;
use crate::connection::Connection;
use crate::payload::Payload;
use crate::target::{Headers, Method, Target};
use crate::unpack::{self, Unpacker};
use crate::{CONTENT_TYPE, header_text};

/// Fetches an address on a schedule, and makes a record of each 2xx answer. A poll that fails is counted and
/// reported, and is not made up.
///
/// It sets the attributes `status` and `content_type`. Its templates may show `attr.time`, `agent` and `vars`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpPollSettings {
    connection: Connection,
    /// The time between polls. The first comes at once.
    every: Option<Period>,
    /// A schedule instead, as for `generate`.
    cron: Option<String>,
    /// The time zone of `cron`. By default UTC.
    time_zone: Option<String>,
    /// By default GET, or POST if there is a `body`.
    method: Option<Method>,
    /// Added to the path in `url`. Each value is percent-encoded.
    path: Option<Template>,
    /// Request headers, by name.
    #[serde(default)]
    headers: Headers,
    /// What to send.
    body: Option<Template>,
    /// A poll fails if its answer is larger, as sent or inflated.
    #[serde(default = "crate::default_max_body")]
    max_body: ByteSize,
}

impl HttpPollSettings {
    fn when(&self) -> When<'_> {
        When(self.every, &self.cron, &self.time_zone)
    }
}

impl Settings for HttpPollSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        self.when().require(objections);
        Target::check(&self.headers, objections);
        let headers = self.headers.values().map(|template| ("headers", Some(template)));
        for (key, template) in headers.chain([("path", self.path.as_ref()), ("body", self.body.as_ref())]) {
            if template.is_some_and(Template::reads_content) {
                objections.error(key, "a poll has no fields to read", "use `attr.time`, `agent.id` or `vars`");
            }
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Unparsed, runs_once: true, ..Description::default() }
    }
}

pub struct HttpPoll {
    settings: Arc<HttpPollSettings>,
    ticker: Ticker,
    client: Client,
    unpacker: Unpacker,
    /// Until when the server has asked to be left alone.
    not_before: Instant,
    trouble: Trouble,
}

impl Source for HttpPoll {
    type Settings = HttpPollSettings;

    fn open(settings: Arc<HttpPollSettings>, session: &Session) -> Result<Self> {
        let context = session.context();
        Ok(Self {
            ticker: settings.when().ticker()?,
            client: Client::new(&settings.connection, context),
            unpacker: Unpacker::new(&context.importer, settings.max_body, settings.connection.timeout.0),
            not_before: Instant::now(),
            trouble: Trouble::new(&context.monitor),
            settings,
        })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let parts = loop {
            self.ticker.tick(session).await?;
            if Instant::now() < self.not_before {
                continue;
            }
            let time = session.context().clock.now();
            let blank =
                Record { id: RecordId::default(), time, attributes: Map::default(), content: Bytes::new().into() };
            let polled = self.poll(&blank).await;
            self.trouble.set(polled.as_ref().err().cloned());
            match polled {
                Ok(parts) => break parts,
                Err(_) => session.context().monitor.count("failed_polls", 1),
            }
        };
        let origin = self.settings.connection.url.to_string();
        for (content, attributes) in parts {
            let record = session.receive(&origin, content, attributes);
            session.emit(record, Port::SUCCESS);
        }
        Ok(Progress::More)
    }
}

impl HttpPoll {
    /// Templates are worked out for `blank`.
    async fn poll(&mut self, blank: &Record) -> Result<Vec<(Content, Map)>, String> {
        let HttpPollSettings { connection, method, path, headers, body, .. } = &*self.settings;
        let (mut target, mut text) = (Target::of(&connection.url, path.as_ref(), headers, blank)?, String::new());
        target.headers.entry(header::ACCEPT_ENCODING).or_insert(HeaderValue::from_static("gzip"));
        body.as_ref().map_or(Ok(()), |body| body.render(blank, &mut text))?;
        let payload = Payload::new(text.into(), None, false).map_err(|error| error.to_string())?;
        let method = method.unwrap_or(if body.is_some() { Method::Post } else { Method::Get });
        let response = self.client.send(method, &target, &payload).await?;
        if !response.status().is_success() {
            let rejection = self.client.rejection(response).await;
            self.not_before = Instant::now() + rejection.retry_after.unwrap_or_default();
            return Err(rejection.reason);
        }
        let (answer, body) = response.into_parts();
        let unpacked = self.unpacker.unpack(&answer.headers, body).await;
        let mut parts =
            unpacked.map_err(|error| format!("cannot take the answer of {}: {error}", connection.url))?.parts;
        let media_type = answer.headers.get(header::CONTENT_TYPE).filter(|_| !unpack::is_flowfile(&answer.headers));
        for (_, attributes) in &mut parts {
            attributes.insert("status", u32::from(answer.status.as_u16()));
            media_type.into_iter().for_each(|it| attributes.insert(CONTENT_TYPE, &*header_text(it)));
        }
        Ok(parts)
    }
}
