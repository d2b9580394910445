//! Checks each request, hands its records to the source, and answers once they are stored.
//!
//! A request counts against `max_requests` until it is stored or withdrawn, even if its sender has left.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout};
use weirgate_core::{Content, Context, Map, Monitor, Text, Value};
use weirgate_net::dial::Socket;

use super::HttpInSettings;
use crate::unpack::{self, Unpacked, Unpacker};
use crate::{BUFFER_BYTES, CONTENT_TYPE, header_text};

/// How long a sender may be silent, within a request or between two.
const SENDER_PATIENCE: Duration = Duration::from_secs(30);
/// Behind a commit that takes longer, new requests are refused.
const STALLED_AFTER: Duration = Duration::from_secs(3);
/// A request that the flow has taken gets longer: a slow card may yet store it, and its sender would then repeat it.
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);
/// Closing a socket with unread input resets it, which can cost the sender the refusal that it was given.
const LINGER: Duration = Duration::from_secs(2);
/// Refusals are all counted, and one is logged this often.
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub struct Delivery {
    pub parts: Vec<(Content, Map)>,
    pub receipt: Receipt,
}

pub struct Receipt {
    stored: oneshot::Sender<()>,
    _places: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Receipt {
    pub fn is_awaited(&self) -> bool {
        !self.stored.is_closed()
    }
}

struct Refusal(StatusCode, String);

impl Refusal {
    fn full() -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, "the flow is taking nothing in: a queue is full, or it is stopped".into())
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidData => StatusCode::BAD_REQUEST,
            ErrorKind::TimedOut => StatusCode::REQUEST_TIMEOUT,
            ErrorKind::FileTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Unsupported => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

pub struct Desk {
    settings: Arc<HttpInSettings>,
    token: Option<String>,
    unpacker: Unpacker,
    places: Arc<Semaphore>,
    deliveries: mpsc::UnboundedSender<Delivery>,
    /// When each batch that is not yet stored was made, oldest first.
    uncommitted: RefCell<VecDeque<Instant>>,
    monitor: Monitor,
    reported_at: Cell<Option<Instant>>,
}

impl Desk {
    pub fn new(
        settings: Arc<HttpInSettings>,
        token: Option<String>,
        deliveries: mpsc::UnboundedSender<Delivery>,
        context: &Context,
    ) -> Self {
        Self {
            unpacker: Unpacker::new(&context.importer, settings.max_body, SENDER_PATIENCE),
            places: Arc::new(Semaphore::new(settings.max_requests.get().into())),
            uncommitted: RefCell::default(),
            monitor: context.monitor.clone(),
            reported_at: Cell::new(None),
            settings,
            token,
            deliveries,
        }
    }

    /// Gives what to do when the batch with these receipts is stored.
    pub fn await_commit(self: &Rc<Self>, receipts: Vec<Receipt>) -> impl FnOnce() + 'static {
        self.uncommitted.borrow_mut().push_back(Instant::now());
        let desk = self.clone();
        move || {
            desk.uncommitted.borrow_mut().pop_front();
            receipts.into_iter().for_each(|receipt| _ = receipt.stored.send(()));
        }
    }

    /// Serves one connection to its end.
    pub async fn attend(self: Rc<Self>, mut socket: Box<dyn Socket>, sender: IpAddr) {
        let (desk, sender) = (&*self, &Text::from(sender.to_string()));
        let service = service_fn(|request| async move { Ok::<_, Infallible>(desk.answer(request, sender).await) });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(SENDER_PATIENCE)
            .max_buf_size(BUFFER_BYTES)
            .max_header_size(BUFFER_BYTES)
            .half_close(true);
        _ = server.serve_connection(TokioIo::new(&mut socket), service).await;
        _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
    }

    async fn answer(&self, request: Request<Incoming>, sender: &Text) -> Response<Full<Bytes>> {
        let Err(Refusal(status, reason)) = self.take_in(request, sender).await else { return Response::default() };
        self.monitor.count(&format!("answered_{}", status.as_str()), 1);
        if self.reported_at.get().is_none_or(|then| then.elapsed() >= REPORT_EVERY) {
            self.reported_at.set(Some(Instant::now()));
            self.monitor.report(format!("answered {sender} with {status}: {reason}"));
        }
        let mut response = Response::new(Full::from(reason + "\n"));
        *response.status_mut() = status;
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer, Basic realm=\"weirgate\"")),
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "POST, PUT")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        for (name, value) in advice.into_iter().chain([(header::CONTENT_TYPE, "text/plain; charset=utf-8")]) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn take_in(&self, request: Request<Incoming>, sender: &Text) -> Result<(), Refusal> {
        let (request, body) = request.into_parts();
        self.admit(&request)?;
        let busy = |_| Refusal(StatusCode::SERVICE_UNAVAILABLE, "too many requests are under way".into());
        let place = self.places.clone().try_acquire_owned().map_err(busy)?;
        let Unpacked { mut parts, turn } = self.unpacker.unpack(&request.headers, body).await?;
        let of_request = self.attributes(&request, sender);
        for (_, attributes) in &mut parts {
            if attributes.is_empty() {
                *attributes = of_request.clone();
                continue;
            }
            for (key, value) in of_request.entries() {
                if key == "sender" || attributes.get(key).is_none() {
                    attributes.insert(key, value.clone());
                }
            }
        }
        let (stored, is_stored) = oneshot::channel();
        _ = self.deliveries.send(Delivery { parts, receipt: Receipt { stored, _places: (place, turn) } });
        timeout(COMMIT_PATIENCE, is_stored).await.ok().and_then(Result::ok).ok_or_else(Refusal::full)
    }

    fn admit(&self, request: &Parts) -> Result<(), Refusal> {
        match &self.token {
            Some(token) if !shown_token(&request.headers).is_some_and(|it| it.ct_eq(token.as_bytes()).into()) => {
                return Err(Refusal(StatusCode::UNAUTHORIZED, "the token is missing or wrong".into()));
            }
            // Any page that is open in a browser on this device could post to a loopback address.
            None if request.headers.contains_key(header::ORIGIN) => {
                return Err(Refusal(StatusCode::FORBIDDEN, "a web page may post only where a token is set".into()));
            }
            _ => {}
        }
        if request.method != Method::POST && request.method != Method::PUT {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "only POST and PUT are taken".into()));
        }
        let is_stalled = self.uncommitted.borrow().front().is_some_and(|made| made.elapsed() >= STALLED_AFTER);
        if is_stalled { Err(Refusal::full()) } else { Ok(()) }
    }

    fn attributes(&self, request: &Parts, sender: &Text) -> Map {
        let text = |name: &header::HeaderName| request.headers.get(name).map(|it| Value::from(&*header_text(it)));
        let mut entries = Vec::with_capacity(4 + self.settings.headers.len());
        entries.extend(self.settings.headers.iter().filter_map(|it| Some((it.attribute(), text(&it.0)?))));
        entries.extend([("sender".into(), sender.clone().into()), ("path".into(), request.uri.path().into())]);
        entries.extend(request.uri.query().map(|query| ("query".into(), query.into())));
        let media_type = text(&header::CONTENT_TYPE).filter(|_| !unpack::is_flowfile(&request.headers));
        entries.extend(media_type.map(|media_type| (CONTENT_TYPE.into(), media_type)));
        Map::from_entries(entries)
    }
}

fn shown_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let shown = header_text(headers.get(header::AUTHORIZATION)?);
    let (scheme, credentials) = shown.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let login = base64::engine::general_purpose::STANDARD.decode(credentials.trim()).ok()?;
        return login.splitn(2, |byte| *byte == b':').nth(1).map(Vec::from);
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| credentials.trim().into())
}
