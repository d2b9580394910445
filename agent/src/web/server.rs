//! The HTTP server. Only the console's static files and `/healthz` are open. Whatever else is asked for, known or
//! not, needs a token first; no header but `Authorization` and no address has any say in that.

use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use actix_web::dev::ServerHandle;
use actix_web::http::{Method, StatusCode, Version, header};
use actix_web::middleware::DefaultHeaders;
use actix_web::web::{self, Bytes, Data, Payload, Query};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use anyhow::{Context, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use weirgate_net::tls::{ServerTls, load_server};
use weirgate_net::{Certificate, Listen};

use super::assets::ASSETS;
use super::openapi::{self, Failure};
use super::route::{JSON, Request, Route, Signature};
use super::tokens::{Tokens, User};
use crate::commands::{Busy, NotFound, WrongCall};
use crate::footprint;

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUESTS: usize = 32;
const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_BYTES_UNDER_WAY: usize = 8 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(30);
/// `/healthz` fails when the site has not said that it is well for this long.
const PULSE_PATIENCE: Duration = Duration::from_secs(10);
const IDLE_AFTER: Duration = Duration::from_secs(10);
const CONTENT_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// When a site last found itself well. `/healthz` reads only this, so that strangers cause no work.
#[derive(Clone, Default)]
pub struct Pulse(Arc<Mutex<Option<Instant>>>);

impl Pulse {
    pub fn beat(&self, is_well: bool) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = is_well.then(Instant::now);
    }

    fn is_well(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some_and(|beat| beat.elapsed() < PULSE_PATIENCE)
    }
}

pub struct Entrance<'a> {
    pub title: &'static str,
    pub listen: Listen,
    pub tls: Option<&'a ServerTls>,
    pub tokens: Tokens,
    pub pulse: Pulse,
}

/// A request for the route at this index, on its way to the site's thread.
struct Errand(usize, Request, oneshot::Sender<Result<String>>, [OwnedSemaphorePermit; 2]);

struct Shared {
    title: &'static str,
    routes: Vec<Signature>,
    tokens: Tokens,
    pulse: Pulse,
    errands: mpsc::UnboundedSender<Errand>,
    places: Arc<Semaphore>,
    /// A permit for each byte of the bodies.
    room: Arc<Semaphore>,
}

/// It stops when it is dropped.
pub struct Server {
    /// The console's address.
    pub url: String,
    handle: ServerHandle,
    pub(super) tasks: JoinSet<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.handle.stop(false));
    }
}

impl Server {
    pub(super) fn start<Site: 'static>(entrance: Entrance, site: Rc<Site>, routes: Vec<Route<Site>>) -> Result<Self> {
        let Entrance { title, listen, tls, tokens, pulse } = entrance;
        let tls = tls.map(Renewing::config).transpose()?;
        let listener = TcpListener::bind(listen.0).with_context(|| listen.failure("HTTP"))?;
        let url = format!("http{}://{}/", if tls.is_some() { "s" } else { "" }, listener.local_addr()?);
        let (errands, mut inbox) = mpsc::unbounded_channel();
        let signatures = routes.iter().map(|it| it.signature.clone()).collect();
        let [places, room] = [MAX_REQUESTS, MAX_BYTES_UNDER_WAY].map(|permits| Arc::new(Semaphore::new(permits)));
        let shared = Data::new(Shared { title, routes: signatures, tokens, pulse, errands, places, room });
        let server = HttpServer::new(move || {
            let headers = DefaultHeaders::new()
                .add((header::CONTENT_SECURITY_POLICY, CONTENT_POLICY))
                .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
                .add((header::REFERRER_POLICY, "no-referrer"))
                .add((header::CACHE_CONTROL, "no-store"));
            let app = App::new().app_data(shared.clone()).wrap(headers).default_service(web::to(answer));
            let mut paths: Vec<_> = shared.routes.iter().map(|route| route.path).collect();
            paths.dedup();
            paths.into_iter().fold(app, |app, path| app.service(web::resource(path).to(answer)))
        });
        let server = server.workers(1).disable_signals().max_connections(MAX_CONNECTIONS).tcp_nodelay(true);
        let running = match tls {
            Some(tls) => server.listen_rustls_0_23(listener, tls)?.run(),
            None => server.listen(listener)?.run(),
        };
        let handle = running.handle();
        actix::spawn(running);
        let mut tasks = JoinSet::new();
        tasks.spawn_local(async move {
            while let Some(Errand(index, request, reply, place)) = next_errand(&mut inbox).await {
                let answering = (routes[index].serve)(site.clone(), request);
                // As a task of its own, so that a client who hangs up leaves no change half made.
                actix::spawn(async move { drop((reply.send(answering.await), place)) });
            }
        });
        Ok(Self { url, handle, tasks })
    }
}

/// The code that answered the last requests would otherwise stay in memory for good.
async fn next_errand(inbox: &mut mpsc::UnboundedReceiver<Errand>) -> Option<Errand> {
    if let Ok(errand) = tokio::time::timeout(IDLE_AFTER, inbox.recv()).await {
        return errand;
    }
    footprint::release_code();
    inbox.recv().await
}

fn failure(status: StatusCode, error: impl ToString) -> HttpResponse {
    HttpResponse::build(status).json(Failure { error: error.to_string() })
}

async fn answer(shared: Data<Shared>, http: HttpRequest, body: Payload) -> HttpResponse {
    let method = if http.method() == Method::HEAD { &Method::GET } else { http.method() };
    if let Some(open) = (method == Method::GET).then(|| open_page(&shared, http.path())).flatten() {
        return open;
    }
    let Some(user) = bearer(&http).and_then(|token| shared.tokens.user_of(token)) else {
        let error = "this needs a valid token, in the header `Authorization: Bearer TOKEN`".into();
        return HttpResponse::Unauthorized()
            .insert_header((header::WWW_AUTHENTICATE, "Bearer"))
            .json(Failure { error });
    };
    if method == Method::GET && http.path() == openapi::PATH {
        return HttpResponse::Ok().json(openapi::document(shared.title, &shared.routes));
    }
    let pattern = http.match_pattern();
    let here = || shared.routes.iter().enumerate().filter(|(_, route)| Some(route.path) == pattern.as_deref());
    match here().find(|(_, route)| route.method == method) {
        Some((_, route)) if user.role < route.needs() => {
            failure(StatusCode::FORBIDDEN, format!("the token `{}` is read-only", user.name))
        }
        Some((index, route)) => match run(&shared, index, user, &http, body).await {
            Ok(answer) => HttpResponse::build(route.status).content_type(route.media_type).body(answer),
            Err((status, error)) => failure(status, error),
        },
        None if here().next().is_some() => {
            let allowed = Vec::from_iter(here().map(|(_, route)| route.method.as_str())).join(", ");
            let error = format!("this path takes {allowed}");
            HttpResponse::MethodNotAllowed().insert_header((header::ALLOW, allowed)).json(Failure { error })
        }
        None => failure(StatusCode::NOT_FOUND, format!("there is no such path; {} lists them", openapi::PATH)),
    }
}

fn open_page(shared: &Shared, path: &str) -> Option<HttpResponse> {
    if path == "/healthz" {
        let is_well = shared.pulse.is_well();
        let status = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        return Some(HttpResponse::build(status).content_type(JSON).body(format!("{{\"ok\":{is_well}}}")));
    }
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, content) = ASSETS.iter().find(|(name, _)| *name == wanted)?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(HttpResponse::Ok().content_type(media_type).body(*content))
}

fn bearer(http: &HttpRequest) -> Option<&str> {
    let (scheme, token) = http.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

type Refusal = (StatusCode, String);

async fn run(shared: &Shared, index: usize, user: User, http: &HttpRequest, body: Payload) -> Result<String, Refusal> {
    let busy = |_| (StatusCode::TOO_MANY_REQUESTS, format!("{MAX_REQUESTS} requests are under way already"));
    let place = shared.places.clone().try_acquire_owned().map_err(busy)?;
    let (size, full) = (body_size(http), "the requests under way are at their limit of 8 MiB");
    let room = shared.room.clone().try_acquire_many_owned(size as u32);
    let room = room.map_err(|_| (StatusCode::TOO_MANY_REQUESTS, full.into()))?;
    let query = Query::from_query(http.query_string()).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    let address = http.peer_addr().as_ref().map(SocketAddr::ip).map(|ip| format!(" from {}", ip.to_canonical()));
    let request = Request {
        who: format!("token {}{}", user.name, address.unwrap_or_default()),
        user,
        name: http.match_info().load::<Vec<String>>().unwrap_or_default().concat(),
        query: query.0,
        #[cfg(feature = "workflows")]
        is_yaml: actix_web::HttpMessage::content_type(http).ends_with("yaml"),
        body: if size == 0 { Bytes::new() } else { read_body(body).await? },
    };
    let (reply, answer) = oneshot::channel();
    _ = shared.errands.send(Errand(index, request, reply, [place, room]));
    match answer.await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(error)) if error.is::<NotFound>() => Err((StatusCode::NOT_FOUND, format!("{error:#}"))),
        #[cfg(feature = "workflows")]
        Ok(Err(error)) if error.is::<crate::workflows::NotOwner>() => {
            Err((StatusCode::FORBIDDEN, format!("{error:#}")))
        }
        Ok(Err(error)) if error.is::<Busy>() => Err((StatusCode::TOO_MANY_REQUESTS, format!("{error:#}"))),
        Ok(Err(error)) if error.is::<WrongCall>() => Err((StatusCode::BAD_REQUEST, format!("{error:#}"))),
        Ok(Err(error)) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))),
        Err(_) => Err((StatusCode::SERVICE_UNAVAILABLE, "the agent stopped before it answered".into())),
    }
}

/// The most that will be read of it.
fn body_size(http: &HttpRequest) -> usize {
    let length = || http.headers().get(header::CONTENT_LENGTH)?.to_str().ok()?.parse::<usize>().ok();
    match *http.method() {
        Method::GET | Method::HEAD => 0,
        _ if http.headers().contains_key(header::TRANSFER_ENCODING) => MAX_BODY_BYTES,
        _ if http.version() < Version::HTTP_2 && !http.headers().contains_key(header::CONTENT_LENGTH) => 0,
        _ => length().unwrap_or(MAX_BODY_BYTES).min(MAX_BODY_BYTES),
    }
}

async fn read_body(body: Payload) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(BODY_PATIENCE, body.to_bytes_limited(MAX_BODY_BYTES)).await {
        Ok(Ok(read)) => read.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string())),
        Ok(Err(_)) => Err((StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 1 MiB".into())),
        Err(_) => Err((StatusCode::REQUEST_TIMEOUT, "the body did not arrive within 30 seconds".into())),
    }
}

/// actix takes its TLS settings once, and asks this for each connection's certificate.
#[derive(Debug)]
struct Renewing(Mutex<Certificate>);

impl Renewing {
    fn config(settings: &ServerTls) -> Result<ServerConfig> {
        let mut config = load_server(settings)?;
        config.cert_resolver = Arc::new(Self(Certificate::load(settings)?.into()));
        Ok(config)
    }
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let mut certificate = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        certificate.current(&|warning| tracing::warn!("web server: {warning}")).cert_resolver.resolve(hello)
    }
}
