//! The sink that sends records in HTTP requests, one request at a time so that their order holds.

mod compose;

use std::num::NonZeroU16;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};
use weirgate_core::settings::Objections;
use weirgate_core::{ByteSize, Context, Monitor, Outcome, Parcel, Period, Settings, Sink, Template, Text};
use weirgate_net::{Trouble, backoff};

use self::compose::{Composed, compose};
use crate::client::Client;
use crate::connection::Connection;
use crate::target::{Headers, Method, Target};

/// How many single records to take at a time. The queue's rules no longer see those that have been taken.
const SINGLES_TAKEN: usize = 32;

/// Sends records to an HTTP server. A record leaves the queue when the answer is 2xx.
///
/// It fails on an answer that blames the record, such as 400 or 413. On any other it is sent again, with back-off.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpOutSettings {
    /// The server.
    connection: Connection,
    /// The request's method.
    #[serde(default = "post")]
    method: Method,
    /// Added to the path in `url`. Each value is percent-encoded, and only `attr.topic` and the like keep their `/`.
    path: Option<Template>,
    /// Request headers, by name.
    #[serde(default)]
    headers: Headers,
    /// How records are put into requests.
    #[serde(default)]
    format: Format,
    /// The most records in one request. It takes those that wait, and waits for no more.
    #[serde(default = "default_batch_records")]
    batch_records: NonZeroU16,
    /// The most bytes in one request, before compression. A larger record goes alone.
    #[serde(default = "default_batch_size")]
    batch_size: ByteSize,
    /// Compresses the body with gzip.
    #[serde(default)]
    gzip: bool,
    /// Statuses on which a record is sent again, though it would otherwise fail.
    #[serde(default)]
    retry_on: Vec<u16>,
    /// Statuses on which a record fails, though it would otherwise be sent again.
    #[serde(default)]
    fail_on: Vec<u16>,
    /// The longest wait between two attempts, unless `Retry-After` asks for more.
    #[serde(default = "default_max_backoff")]
    max_backoff: Period,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// Each record is the body of a request of its own.
    #[default]
    Single,
    /// Several records, each ending in a line feed.
    Lines,
    /// Several JSON records as a list.
    JsonArray,
    /// Several records with their attributes, as NiFi's FlowFile v3.
    Flowfile,
}

fn post() -> Method {
    Method::Post
}

fn default_batch_records() -> NonZeroU16 {
    const { NonZeroU16::new(1000).unwrap() }
}

fn default_batch_size() -> ByteSize {
    ByteSize(1 << 20)
}

fn default_max_backoff() -> Period {
    Period::seconds(30)
}

impl Settings for HttpOutSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        Target::check(&self.headers, objections);
        for (key, statuses) in [("retry_on", &self.retry_on), ("fail_on", &self.fail_on)] {
            if statuses.iter().any(|status| !(300..600).contains(status)) {
                objections.error(key, "this is no status of a refusal", "write numbers from 300 to 599");
            }
        }
        if let Some(status) = self.retry_on.iter().find(|status| self.fail_on.contains(status)) {
            objections.error("fail_on", format!("{status} is in `retry_on` too"), "remove it from one of them");
        }
    }
}

impl HttpOutSettings {
    /// A wrong login or address would refuse every record alike, and must not make a whole backlog fail.
    fn blames_record(&self, status: StatusCode) -> bool {
        match status.as_u16() {
            status if self.fail_on.contains(&status) => true,
            status if self.retry_on.contains(&status) => false,
            404 | 410 => self.path.as_ref().is_some_and(|path| path.as_constant().is_none()),
            401..=403 | 405 | 407 | 408 | 411 | 421 | 423..=426 | 429 => false,
            _ => status.is_client_error(),
        }
    }
}

pub struct HttpOut {
    settings: Arc<HttpOutSettings>,
    client: Client,
    failures: u32,
    not_before: Option<Instant>,
    trouble: Trouble,
    monitor: Monitor,
}

/// Why a request is to be made again, and how long the server wants to be left alone.
struct Setback(String, Option<Duration>);

impl Sink for HttpOut {
    type Settings = HttpOutSettings;

    fn open(settings: Arc<HttpOutSettings>, context: &Context) -> Result<Self> {
        let (client, monitor) = (Client::new(&settings.connection, context), context.monitor.clone());
        Ok(Self { settings, client, failures: 0, not_before: None, trouble: Trouble::new(&monitor), monitor })
    }

    fn destination(&self) -> Text {
        self.settings.connection.url.to_string().into()
    }

    async fn ready(&mut self) -> Result<usize> {
        if let Some(not_before) = self.not_before {
            sleep_until(not_before).await;
            self.not_before = None;
        }
        Ok(if self.settings.format == Format::Single {
            SINGLES_TAKEN
        } else {
            self.settings.batch_records.get().into()
        })
    }

    /// After a setback the parcel goes back to the queue, so that `max_age` applies to each attempt.
    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        if let Err(Setback(reason, retry_after)) = self.send_all(&parcel).await {
            self.failures += 1;
            let pause = backoff(self.failures + 2, self.settings.max_backoff.0).max(retry_after.unwrap_or_default());
            self.not_before = Some(Instant::now() + pause);
            self.monitor.count("retries", 1);
            self.trouble.set(Some(reason));
        }
        Ok(())
    }
}

impl HttpOut {
    async fn send_all(&mut self, parcel: &Parcel) -> Result<(), Setback> {
        let settle = |range: Range<usize>, outcome: Outcome| range.for_each(|at| parcel.settle(at, outcome.clone()));
        // The next to be sent is last.
        let mut unsent = Vec::from([0..parcel.records().len()]);
        while let Some(range) = unsent.pop() {
            let composed = compose(&self.settings, &parcel.records()[range.clone()]);
            let taken = range.start..range.start + composed.as_ref().map_or(1, |request| request.count);
            unsent.extend(Some(taken.end..range.end).filter(|rest| !rest.is_empty()));
            let outcome = match composed {
                Ok(request) => self.request(&request).await?,
                Err(reason) => Outcome::Failed(reason),
            };
            if outcome == Outcome::Delivered || taken.len() == 1 {
                settle(taken, outcome);
            } else {
                // Halving a refused batch finds the records that are to blame, and gets the others through.
                let middle = taken.start + taken.len() / 2;
                unsent.extend([middle..taken.end, taken.start..middle]);
            }
        }
        Ok(())
    }

    async fn request(&mut self, request: &Composed) -> Result<Outcome, Setback> {
        let sent = self.client.send(self.settings.method, &request.target, &request.payload).await;
        let response = sent.map_err(|reason| Setback(reason, None))?;
        self.monitor.count("requests", 1);
        let outcome = if response.status().is_success() {
            self.client.skip(response).await;
            Outcome::Delivered
        } else {
            let rejection = self.client.rejection(response).await;
            if rejection.is_about_tls || !self.settings.blames_record(rejection.status) {
                return Err(Setback(rejection.reason, rejection.retry_after));
            }
            Outcome::Failed(rejection.reason)
        };
        self.failures = 0;
        self.trouble.set(None);
        Ok(outcome)
    }
}
