//! The source that reads raw TCP and UDP.

use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Progress, Session, Settings, Source};
use weirgate_net::tls::ServerTls;
use weirgate_net::{Listen, Task, Trouble, backoff, dial};

use crate::LONGEST_BACKOFF;
use crate::framing::{Framer, Rule};
use crate::intake::{Feeder, Intake, sent_by};
use crate::listener::{Listener, Ports, Protocol, default_max_connections};

/// Makes a record of each line or frame on a TCP connection, and of each UDP datagram. It sets `attr.sender`.
///
/// No sender gets an acknowledgement. While the flow is full, TCP is held back, and UDP is shed and counted.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SocketInSettings {
    /// The address and port to listen on, such as `0.0.0.0:9000`.
    listen: Option<Listen>,
    /// Connects to this host and TCP port instead, and again whenever the connection ends.
    connect: Option<Peer>,
    /// What to listen for.
    #[serde(default)]
    protocol: Protocol,
    /// Listens for TLS with this certificate, and not for UDP.
    tls: Option<ServerTls>,
    /// What ends a frame on TCP, such as `"\x03"`. By default LF or CR LF.
    delimiter: Option<String>,
    /// Each frame on TCP has this many bytes instead.
    length: Option<NonZeroU16>,
    /// A longer frame becomes a dead letter that holds its start.
    #[serde(default = "crate::default_max_frame")]
    max_frame: ByteSize,
    /// Further connections wait until one ends.
    #[serde(default = "default_max_connections")]
    max_connections: NonZeroU16,
}

#[derive(Clone)]
struct Peer(String, u16);

weirgate_core::text_schema!(Peer, "address", "string");

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = dial::host_and_port(text)?;
        Ok(Self(host, port.ok_or("the port is missing\nwrite it like 192.168.1.30:4001")?))
    }
}

impl SocketInSettings {
    fn ports(&self) -> Option<Ports<'_>> {
        let Self { protocol, max_frame, max_connections, .. } = *self;
        Some(Ports { listen: self.listen?, protocol, tls: self.tls.as_ref(), max_frame, max_connections })
    }

    fn rule(&self) -> Rule {
        match (&self.delimiter, self.length) {
            (Some(delimiter), _) => Rule::Delimiter(delimiter.clone().into()),
            (None, Some(length)) => Rule::Length(length.get().into()),
            (None, None) => Rule::Lines,
        }
    }
}

impl Settings for SocketInSettings {
    fn check(&self, objections: &mut Objections) {
        match (self.ports(), &self.connect) {
            (Some(ports), None) => ports.check(objections),
            (None, None) => objections.error("", "there is no address", "add `listen: 0.0.0.0:9000`, or `connect`"),
            (Some(_), Some(_)) => {
                objections.error("connect", "`listen` and `connect` are both set", "remove one of them")
            }
            (None, Some(_)) if self.tls.is_some() || self.protocol == Protocol::Udp => {
                objections.error("connect", "`connect` speaks plain TCP", "remove `tls` and `protocol`");
            }
            (None, Some(_)) => {}
        }
        Rule::check(&self.delimiter, self.max_frame, objections);
        if self.delimiter.is_some() && self.length.is_some() {
            objections.error("length", "`delimiter` and `length` are both set", "remove one of them");
        } else if self.length.is_some_and(|length| u64::from(length.get()) > self.max_frame.0) {
            objections.error("length", "every frame would be over `max_frame`", "raise `max_frame`");
        }
    }

    fn describe(&self) -> Description {
        let resources = self.ports().map(|ports| ports.resources()).unwrap_or_default();
        Description { emits: Emits::Unparsed, resources, ..Description::default() }
    }
}

pub struct SocketIn(Listener);

impl Source for SocketIn {
    type Settings = SocketInSettings;

    fn open(settings: Arc<SocketInSettings>, session: &Session) -> Result<Self> {
        let Some(peer) = settings.connect.clone() else {
            return settings.ports().expect("it was checked").open(settings.rule(), session).map(Self);
        };
        let intake = Intake::new(dial::authority(&peer.0, peer.1), session.context());
        let stream = Task::spawn(follow(peer, settings, intake.feeder.clone()));
        Ok(Self(Listener::of_one(stream, intake)))
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        self.0.intake.read(session).await;
        Ok(Progress::More)
    }

    async fn close(self) {
        self.0.close().await;
    }
}

async fn follow(Peer(host, port): Peer, settings: Arc<SocketInSettings>, feeder: Arc<Feeder>) {
    let (mut trouble, mut failures) = (Trouble::new(&feeder.monitor), 0);
    loop {
        let began = Instant::now();
        let visit = async {
            let socket = timeout(LONGEST_BACKOFF * 2, dial::connect(&host, port)).await??;
            dial::watch_peer(&socket);
            trouble.set(None);
            let attributes = sent_by(socket.peer_addr()?.ip());
            feeder.drain(socket, Framer::new(settings.rule(), settings.max_frame), attributes).await
        };
        let cause = visit.await.map_or_else(|error| error.to_string(), |()| "it closed the connection".into());
        trouble.set(Some(format!("cannot read from {}: {cause}", dial::authority(&host, port))));
        failures = if began.elapsed() > LONGEST_BACKOFF { 0 } else { failures + 1 };
        sleep(backoff(failures, LONGEST_BACKOFF)).await;
    }
}
