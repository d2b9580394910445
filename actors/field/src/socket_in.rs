//! The source that reads raw TCP and UDP.

use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use weirgate_core::settings::{Description, Emits, Objections, Resource};
use weirgate_core::{ByteSize, Progress, Session, Settings, Source};
use weirgate_net::tls::ServerTls;
use weirgate_net::{Listen, Task, Trouble, backoff, dial};

use crate::LONGEST_BACKOFF;
use crate::datagrams::Datagrams;
use crate::framing::{Framer, Rule};
use crate::intake::{Feeder, Intake, sent_by};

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

pub fn default_max_connections() -> NonZeroU16 {
    const { NonZeroU16::new(256).unwrap() }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
    #[default]
    Both,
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

/// How a source listens.
pub struct Ports<'a> {
    pub listen: Listen,
    pub protocol: Protocol,
    pub tls: Option<&'a ServerTls>,
    pub max_frame: ByteSize,
    pub max_connections: NonZeroU16,
}

impl Ports<'_> {
    fn has_tcp(&self) -> bool {
        self.protocol != Protocol::Udp
    }

    fn has_udp(&self) -> bool {
        self.protocol != Protocol::Tcp && self.tls.is_none()
    }

    pub fn check(&self, objections: &mut Objections) {
        if !self.has_tcp() && !self.has_udp() {
            objections.error("tls", "TLS does not run over UDP", "remove `protocol` or `tls`");
        }
    }

    pub fn resources(&self) -> Vec<Resource> {
        let used = [("TCP", self.has_tcp()), ("UDP", self.has_udp())].into_iter().filter(|(_, is_used)| *is_used);
        used.map(|(protocol, _)| self.listen.resource(protocol)).collect()
    }

    pub fn open(&self, rule: Rule, session: &Session) -> Result<Listener> {
        let intake = Intake::new(self.listen.to_string(), session.context());
        let (feeder, max_frame) = (intake.feeder.clone(), self.max_frame);
        let datagrams = self.has_udp().then(|| Datagrams::receive(self.listen, max_frame, &feeder)).transpose()?;
        let read = move |socket, sender| {
            let (feeder, framer) = (feeder.clone(), Framer::new(rule.clone(), max_frame));
            async move { _ = feeder.drain(socket, framer, sent_by(sender)).await }
        };
        let serve = || self.listen.serve(self.tls, self.max_connections.get().into(), &intake.feeder.monitor, read);
        Ok(Listener { streams: self.has_tcp().then(serve).transpose()?, _datagrams: datagrams, intake })
    }
}

/// The intake is dropped last, so that it counts all that the others have put into it.
pub struct Listener {
    streams: Option<Task>,
    _datagrams: Option<Datagrams>,
    pub intake: Intake,
}

impl Listener {
    pub async fn close(mut self) {
        if let Some(streams) = self.streams.take() {
            streams.stop().await;
        }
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
        let streams = Some(Task::spawn(follow(peer, settings, intake.feeder.clone())));
        Ok(Self(Listener { streams, _datagrams: None, intake }))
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
