//! The source that takes syslog messages.

pub mod parse;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;

use anyhow::Result;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Progress, Session, Settings, Source};
use weirgate_net::Listen;
use weirgate_net::tls::ServerTls;

use self::parse::Parser;
use crate::framing::Rule;
use crate::listener::{Listener, Ports, Protocol, default_max_connections};

/// Takes syslog messages of RFC 5424 and RFC 3164, over UDP and TCP. None is dropped for its form.
///
/// Each record has `message` and `sender`, and as far as the message says `facility`, `severity`, `level`, `time`,
/// `host`, `app`, `pid`, `msgid` and `data`. One that could not be read in full has `error`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SyslogInSettings {
    /// The address and port, such as `0.0.0.0:5514`.
    listen: Listen,
    /// What to listen for.
    #[serde(default)]
    protocol: Protocol,
    /// Listens for TLS with this certificate, and not for UDP.
    tls: Option<ServerTls>,
    /// The zone of times that name none, such as `UTC` or `Europe/Berlin`. By default this device's.
    time_zone: Option<String>,
    /// A longer message becomes a dead letter that holds its start.
    #[serde(default = "crate::default_max_frame")]
    max_frame: ByteSize,
    /// Further connections wait until one ends.
    #[serde(default = "default_max_connections")]
    max_connections: NonZeroU16,
}

impl SyslogInSettings {
    fn ports(&self) -> Ports<'_> {
        let Self { listen, protocol, max_frame, max_connections, .. } = *self;
        Ports { listen, protocol, tls: self.tls.as_ref(), max_frame, max_connections }
    }
}

impl Settings for SyslogInSettings {
    fn check(&self, objections: &mut Objections) {
        self.ports().check(objections);
        Rule::check(&None, self.max_frame, objections);
        if let Some(Err(error)) = self.time_zone.as_deref().map(TimeZone::get) {
            objections.error("time_zone", error.to_string(), "write a name like Europe/Berlin, and install tzdata");
        }
    }

    fn describe(&self) -> Description {
        Description { emits: Emits::Parsed, resources: self.ports().resources(), ..Description::default() }
    }
}

pub struct SyslogIn {
    listener: Listener,
    parser: Parser,
}

impl Source for SyslogIn {
    type Settings = SyslogInSettings;

    fn open(settings: Arc<SyslogInSettings>, session: &Session) -> Result<Self> {
        let zone = settings.time_zone.as_deref().map(TimeZone::get).transpose()?;
        let parser = Parser::new(zone.or_else(|| TimeZone::try_system().ok()).unwrap_or(TimeZone::UTC));
        Ok(Self { listener: settings.ports().open(Rule::Syslog, session)?, parser })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let Self { listener, parser } = self;
        listener.intake.read_with(session, |bytes, time, attributes| parser.read(bytes, time, attributes).into()).await;
        Ok(Progress::More)
    }

    async fn close(self) {
        self.listener.close().await;
    }
}
