//! Listens on a TCP and a UDP port, for `socket_in` and `syslog_in`.

use std::num::NonZeroU16;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Objections, Resource};
use weirgate_core::{ByteSize, Session};
use weirgate_net::tls::ServerTls;
use weirgate_net::{Listen, Task};

use crate::datagrams::Datagrams;
use crate::framing::{Framer, Rule};
use crate::intake::{Intake, sent_by};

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
    /// For a source that makes its own connection, in `stream`.
    pub fn of_one(stream: Task, intake: Intake) -> Self {
        Self { streams: Some(stream), _datagrams: None, intake }
    }

    pub async fn close(mut self) {
        if let Some(streams) = self.streams.take() {
            streams.stop().await;
        }
    }
}
