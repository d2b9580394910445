//! The sink that sends records in HTTP requests, by default one request at a time so that their order holds.

mod compose;

use std::cell::RefCell;
use std::num::{NonZeroU8, NonZeroU16};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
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
    /// How many requests may be under way, each on a connection of its own. Above 1, records may arrive out of order.
    #[serde(default = "one")]
    max_in_flight: NonZeroU8,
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

fn one() -> NonZeroU8 {
    NonZeroU8::MIN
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
    clients: Vec<Client>,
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
        let clients = (0..settings.max_in_flight.get()).map(|_| Client::new(&settings.connection, context)).collect();
        let monitor = context.monitor.clone();
        Ok(Self { settings, clients, failures: 0, not_before: None, trouble: Trouble::new(&monitor), monitor })
    }

    fn destination(&self) -> Text {
        self.settings.connection.url.to_string().into()
    }

    async fn ready(&mut self) -> Result<usize> {
        if let Some(not_before) = self.not_before {
            sleep_until(not_before).await;
            self.not_before = None;
        }
        let is_single = self.settings.format == Format::Single;
        Ok(self.lanes() * if is_single { SINGLES_TAKEN } else { self.settings.batch_records.get().into() })
    }

    /// After a setback the parcel goes back to the queue, so that `max_age` applies to each attempt.
    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let (lanes, unsent) = (self.lanes(), RefCell::new(std::iter::once(0..parcel.records().len()).collect()));
        let round = Round { settings: &self.settings, monitor: &self.monitor, parcel: &parcel, unsent };
        let endings = join_all(self.clients[..lanes].iter_mut().map(|client| round.work(client))).await;
        if endings.iter().any(|(answered, _)| *answered > 0) {
            self.failures = 0;
        }
        let worst = endings.into_iter().filter_map(|(_, setback)| setback).max_by_key(|setback| setback.1);
        if let Some(Setback(_, retry_after)) = worst {
            self.failures += 1;
            let pause = backoff(self.failures + 2, self.settings.max_backoff.0).max(retry_after.unwrap_or_default());
            self.not_before = Some(Instant::now() + pause);
            self.monitor.count("retries", 1);
        }
        self.trouble.set(worst.map(|Setback(reason, _)| reason));
        Ok(())
    }
}

impl HttpOut {
    /// A server that is in trouble gets one request at a time.
    fn lanes(&self) -> usize {
        if self.failures > 0 { 1 } else { self.clients.len() }
    }
}

/// The sending of one parcel, by as many clients as share it.
struct Round<'a> {
    settings: &'a HttpOutSettings,
    monitor: &'a Monitor,
    parcel: &'a Parcel,
    /// The next to be sent is last.
    unsent: RefCell<Vec<Range<usize>>>,
}

impl Round<'_> {
    /// Gives how many requests had a final answer, and what stopped it.
    async fn work(&self, client: &mut Client) -> (usize, Option<Setback>) {
        let mut answered = 0;
        while let Some((taken, composed)) = self.take() {
            let outcome = match composed {
                Err(reason) => Outcome::Failed(reason),
                Ok(request) => match self.request(client, &request).await {
                    Ok(outcome) => {
                        answered += 1;
                        outcome
                    }
                    Err(setback) => {
                        self.unsent.take();
                        return (answered, Some(setback));
                    }
                },
            };
            if outcome == Outcome::Delivered || taken.len() == 1 {
                taken.for_each(|at| self.parcel.settle(at, outcome.clone()));
            } else {
                // Halving a refused batch finds the records that are to blame, and gets the others through.
                let middle = taken.start + taken.len() / 2;
                self.unsent.borrow_mut().extend([middle..taken.end, taken.start..middle]);
            }
        }
        (answered, None)
    }

    fn take(&self) -> Option<(Range<usize>, Result<Composed, String>)> {
        let mut unsent = self.unsent.borrow_mut();
        let Range { start, end } = unsent.pop()?;
        let most = start + usize::from(self.settings.batch_records.get());
        let composed = compose(self.settings, &self.parcel.records()[start..end.min(most)]);
        let taken = start..start + composed.as_ref().map_or(1, |request| request.count);
        unsent.extend(Some(taken.end..end).filter(|rest| !rest.is_empty()));
        Some((taken, composed))
    }

    async fn request(&self, client: &mut Client, request: &Composed) -> Result<Outcome, Setback> {
        let sent = client.send(self.settings.method, &request.target, &request.payload).await;
        let response = sent.map_err(|reason| Setback(reason, None))?;
        self.monitor.count("requests", 1);
        if response.status().is_success() {
            client.skip(response).await;
            return Ok(Outcome::Delivered);
        }
        let rejection = client.rejection(response).await;
        match !rejection.is_about_tls && self.settings.blames_record(rejection.status) {
            true => Ok(Outcome::Failed(rejection.reason)),
            false => Err(Setback(rejection.reason, rejection.retry_after)),
        }
    }
}
