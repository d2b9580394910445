//! The source that takes POST requests.

mod desk;

use std::num::NonZeroU16;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, FilePath, Port, Progress, Secret, Session, Settings, Source};
use weirgate_net::tls::ServerTls;
use weirgate_net::{Listen, Task, read_secret};

use self::desk::{Delivery, Desk};
use crate::target::Header;

/// There is room for connections that are kept open between requests.
const CONNECTIONS_FOR_EACH_REQUEST: usize = 4;

/// Makes a record of the body of each POST or PUT, or of each FlowFile in one. It answers 200 only once they are
/// stored, and 503 while they cannot be.
///
/// It sets the attributes `sender`, `path`, `query` and `content_type`. A FlowFile brings its own.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpInSettings {
    /// The address and port, such as `0.0.0.0:8080`. Any but a loopback address needs a token or `tls.client_ca`.
    listen: Listen,
    /// What senders must show, as a Bearer token or as a Basic password. Write `"${NAME}"` to take it from the environment.
    token: Option<Secret>,
    /// A file that holds the token.
    token_file: Option<FilePath>,
    /// Serves HTTPS with this certificate.
    tls: Option<ServerTls>,
    /// Request headers to keep as attributes. `X-Device-Id` becomes `attr.x_device_id`.
    #[serde(default)]
    headers: Vec<Header>,
    /// A larger body, as sent or inflated, is answered with 413.
    #[serde(default = "crate::default_max_body")]
    max_body: ByteSize,
    /// A request beyond this many at a time is answered with 503.
    #[serde(default = "default_max_requests")]
    max_requests: NonZeroU16,
}

fn default_max_requests() -> NonZeroU16 {
    const { NonZeroU16::new(128).unwrap() }
}

impl Settings for HttpInSettings {
    fn check(&self, objections: &mut Objections) {
        let checks_certificates = self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
        match (&self.token, &self.token_file) {
            (Some(_), Some(_)) => objections.error("token_file", "there are two tokens", "keep one of them"),
            (Some(token), None) if token.expose().trim().is_empty() => {
                objections.error("token", "the token is empty", "make one with `openssl rand -hex 16`");
            }
            (None, None) if !self.listen.0.ip().is_loopback() && !checks_certificates => {
                let help = "add `token`, `token_file` or `tls.client_ca`, or listen on 127.0.0.1";
                objections.error("listen", "anybody on the network could post to this address", help);
            }
            _ => {}
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Unparsed, resources: vec![self.listen.resource("TCP")], ..Description::default() }
    }
}

pub struct HttpIn {
    origin: String,
    desk: Rc<Desk>,
    deliveries: mpsc::UnboundedReceiver<Delivery>,
    server: Task,
}

impl Source for HttpIn {
    type Settings = HttpInSettings;

    fn open(settings: Arc<HttpInSettings>, session: &Session) -> Result<Self> {
        let token = read_secret(settings.token.as_ref(), settings.token_file.as_deref())?;
        let token = token.map(|token| token.trim().to_owned());
        ensure!(token.as_deref() != Some(""), "the file in `token_file` is empty");
        let (sender, deliveries) = mpsc::unbounded_channel();
        let desk = Rc::new(Desk::new(settings.clone(), token, sender, session.context()));
        let (serving, most) = (desk.clone(), usize::from(settings.max_requests.get()) * CONNECTIONS_FOR_EACH_REQUEST);
        let attend = move |socket, sender| serving.clone().attend(socket, sender);
        let server = settings.listen.serve(settings.tls.as_ref(), most, &session.context().monitor, attend)?;
        let origin = format!("{}://{}", if settings.tls.is_some() { "https" } else { "http" }, settings.listen);
        Ok(Self { origin, desk, deliveries, server })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let (mut next, mut receipts) = (self.deliveries.recv().await, Vec::new());
        while let Some(Delivery { parts, receipt }) = next {
            // A sender that has been told 503 meanwhile will send it again.
            if receipt.is_awaited() {
                for (content, attributes) in parts {
                    let record = session.receive(&self.origin, content, attributes);
                    session.emit(record, Port::SUCCESS);
                }
                receipts.push(receipt);
            }
            next = if session.is_full() { None } else { self.deliveries.try_recv().ok() };
        }
        session.after_commit(self.desk.await_commit(receipts));
        Ok(Progress::More)
    }

    async fn close(self) {
        drop(self.deliveries);
        // Lets the last answers be written.
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.server.stop().await;
    }
}
