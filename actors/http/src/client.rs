//! One connection to one server, kept open between requests, directly or through a proxy.

use std::error::Error;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context as _, Result, anyhow, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{timeout, timeout_at};
use weirgate_core::monitor::printable;
use weirgate_core::{Clock, Context, Monitor};
use weirgate_net::dial::{self, Securer, Socket};
use weirgate_net::{Task, tls};

use crate::connection::{Connection, Proxy};
use crate::payload::{Body, Payload};
use crate::target::{Method, Target};
use crate::{BUFFER_BYTES, header_text};

/// Reading more of an answer that nobody needs costs more than a new connection.
const MAX_SKIPPED_BYTES: usize = 64 << 10;
const NUDGE_AFTER: Duration = Duration::from_millis(50);
const EXCERPT_CHARS: usize = 200;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How nginx, Go and Apache say in a 400 that the client's certificate is missing or bad, or that TLS is.
const TLS_COMPLAINTS: [&str; 5] = [
    "No required SSL certificate",
    "SSL certificate error",
    "sent to HTTPS port",
    "request to an HTTPS server",
    "SSL-enabled server port",
];

pub struct Client {
    settings: Connection,
    securer: Securer,
    link: Option<Link>,
    monitor: Monitor,
    clock: Clock,
}

struct Link {
    sender: SendRequest<Body>,
    /// What each request bears, unless it has its own.
    headers: HeaderMap,
    /// Has the connection polled. After an answer that overtook its request's body, hyper may sleep though it is free.
    nudge: Rc<Notify>,
    _driver: Task,
}

/// An answer whose status is not 2xx.
pub struct Rejection {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub is_about_tls: bool,
    pub reason: String,
}

impl Client {
    pub fn new(settings: &Connection, context: &Context) -> Self {
        let (monitor, clock) = (context.monitor.clone(), context.clock.clone());
        Self { settings: settings.clone(), securer: Securer::default(), link: None, monitor, clock }
    }

    /// The error says in full what went wrong, and with whom.
    pub async fn send(
        &mut self,
        method: Method,
        target: &Target,
        payload: &Payload,
    ) -> Result<Response<Incoming>, String> {
        let sent = self.send_on_any_link(method, target, payload).await;
        sent.map_err(|error| format!("cannot reach {}: {}", self.settings.url, explain(&error)))
    }

    /// Reads an answer's body out of the way.
    pub async fn skip(&mut self, response: Response<Incoming>) -> Vec<u8> {
        self.read_start(response).await.unwrap_or_else(|part| part)
    }

    /// Reads a body, or enough of it to show that it is large. The error is what came before it broke off.
    pub async fn read_start(&mut self, response: Response<Incoming>) -> Result<Vec<u8>, Vec<u8>> {
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        let read = async {
            while let Some(frame) = body.frame().await {
                bytes.extend_from_slice(&frame.ok()?.into_data().unwrap_or_default());
                (bytes.len() <= MAX_SKIPPED_BYTES).then_some(())?;
            }
            Some(())
        };
        let is_whole = timeout(self.settings.timeout.0, read).await == Ok(Some(()));
        if !is_whole {
            self.link = None;
        }
        if is_whole || bytes.len() > MAX_SKIPPED_BYTES { Ok(bytes) } else { Err(bytes) }
    }

    pub async fn rejection(&mut self, response: Response<Incoming>) -> Rejection {
        let (status, retry_after) = (response.status(), self.retry_after(response.headers()));
        let location = response.headers().get(header::LOCATION).filter(|_| status.is_redirection()).cloned();
        let body = self.skip(response).await;
        let detail = match location {
            Some(location) => format!("it points to {}", header_text(&location).split('?').next().unwrap_or_default()),
            None => String::from_utf8_lossy(&body).split_whitespace().collect::<Vec<_>>().join(" "),
        };
        let is_about_tls =
            status == StatusCode::BAD_REQUEST && TLS_COMPLAINTS.iter().any(|words| detail.contains(words));
        if is_about_tls || status == StatusCode::UNAUTHORIZED || status == StatusCode::FORBIDDEN {
            // The next connection reads the token and the certificates again.
            self.link = None;
        }
        let excerpt = printable(&detail.chars().take(EXCERPT_CHARS).collect::<String>());
        let reason =
            format!("{} answered {status}{}{excerpt}", self.settings.url, if excerpt.is_empty() { "" } else { ": " });
        Rejection { status, retry_after, is_about_tls, reason }
    }

    fn retry_after(&self, headers: &HeaderMap) -> Option<Duration> {
        let date = |name| httpdate::parse_http_date(headers.get(name)?.to_str().ok()?).ok();
        let wait = match header_text(headers.get(header::RETRY_AFTER)?).trim().parse() {
            Ok(seconds) => Duration::from_secs(seconds),
            // The server's clock is the one that its date goes by.
            Err(_) => {
                let own = UNIX_EPOCH + Duration::from_secs(self.clock.now().as_second().try_into().ok()?);
                date(header::RETRY_AFTER)?.duration_since(date(header::DATE).unwrap_or(own)).ok()?
            }
        };
        Some(wait.min(LONGEST_RETRY_AFTER))
    }

    async fn send_on_any_link(
        &mut self,
        method: Method,
        target: &Target,
        payload: &Payload,
    ) -> Result<Response<Incoming>> {
        if let Some(link) = self.link.take() {
            match self.send_on(link, method, target, payload).await {
                // A server may close an idle connection just as it is used.
                Err(error) if error.is::<hyper::Error>() => {}
                sent => return sent,
            }
        }
        let patience = self.settings.timeout;
        let link = timeout(patience.0, self.connect()).await.map_err(|_| anyhow!("no connection in {patience}"))??;
        self.send_on(link, method, target, payload).await
    }

    async fn send_on(
        &mut self,
        mut link: Link,
        method: Method,
        target: &Target,
        payload: &Payload,
    ) -> Result<Response<Incoming>> {
        let (url, patience) = (&self.settings.url, self.settings.timeout);
        let mut request = Request::new(payload.open().context("the record's file cannot be read")?);
        *request.method_mut() = method.into();
        *request.uri_mut() = match self.settings.proxy.is_some() && !url.is_secure {
            true => format!("http://{}{}", url.authority, target.path).try_into()?,
            false => target.path.clone().into(),
        };
        let mut headers = link.headers.clone();
        headers.extend(target.headers.clone());
        if payload.is_compressed() {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if method != Method::Get && hyper::body::Body::is_end_stream(request.body()) {
            headers.insert(header::CONTENT_LENGTH, 0.into());
        }
        *request.headers_mut() = headers;
        let progress = request.body().progress.clone();
        let response = {
            let mut exchange = pin!(async {
                loop {
                    match timeout(NUDGE_AFTER, link.sender.ready()).await {
                        Ok(ready) => break ready?,
                        Err(_) => link.nudge.notify_one(),
                    }
                }
                link.sender.send_request(request).await
            });
            loop {
                match timeout_at(progress.get() + patience.0, &mut exchange).await {
                    Ok(response) => break response?,
                    Err(_) => ensure!(progress.get().elapsed() < patience.0, "no answer in {patience}"),
                }
            }
        };
        self.link = Some(link);
        Ok(response)
    }

    async fn connect(&mut self) -> Result<Link> {
        let url = &self.settings.url;
        if url.is_secure
            && let Some(warning) = self.securer.refresh(self.settings.tls.as_ref())?
        {
            self.monitor.report(warning);
        }
        let mut headers = HeaderMap::from_iter(self.settings.credentials()?);
        headers.insert(header::HOST, url.authority.parse()?);
        headers.insert(header::USER_AGENT, HeaderValue::from_static(concat!("weirgate/", env!("CARGO_PKG_VERSION"))));
        let mut socket: Box<dyn Socket> = match &self.settings.proxy {
            None => Box::new(dial::connect(&url.host, url.port).await?),
            Some(proxy) => {
                let context = || format!("the proxy {}", proxy.url.authority);
                let socket = dial::connect(&proxy.url.host, proxy.url.port).await.with_context(context)?;
                if url.is_secure {
                    tunnel(socket, proxy, dial::authority(&url.host, url.port)).await.with_context(context)?
                } else {
                    headers.extend(proxy.login().map(|login| (header::PROXY_AUTHORIZATION, login)));
                    Box::new(socket)
                }
            }
        };
        if url.is_secure {
            socket = Box::new(self.securer.secure(socket, &url.host, "server", "http://").await?);
        }
        let (sender, driver) = builder().handshake(TokioIo::new(socket)).await?;
        let nudge = Rc::new(Notify::new());
        let nudged = nudge.clone();
        let drive = async move {
            let mut driver = pin!(driver);
            loop {
                tokio::select! {
                    _ = &mut driver => break,
                    () = nudged.notified() => {}
                }
            }
        };
        Ok(Link { sender, headers, nudge, _driver: Task::spawn(drive) })
    }
}

fn builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    // Small devices often know `Content-Length` in no other spelling.
    builder.title_case_headers(true).max_buf_size(BUFFER_BYTES);
    builder
}

async fn tunnel(socket: TcpStream, proxy: &Proxy, authority: String) -> Result<Box<dyn Socket>> {
    let (mut sender, driver) = builder().handshake(TokioIo::new(socket)).await?;
    let _driver = Task::spawn(async { _ = driver.with_upgrades().await });
    let mut request = Request::connect(&authority).header(header::HOST, &authority).body(Body::empty())?;
    request.headers_mut().extend(proxy.login().map(|login| (header::PROXY_AUTHORIZATION, login)));
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}

/// Under TLS 1.3 a server refuses a client's certificate only after the handshake, so any error may stem from TLS.
fn explain(error: &anyhow::Error) -> String {
    let of_tls = |cause: &(dyn Error + 'static)| tls::explain(cause.downcast_ref::<io::Error>()?, "server", "http://");
    error.chain().find_map(of_tls).unwrap_or_else(|| format!("{error:#}"))
}
