//! The sink that writes to a serial port.

use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_core::settings::{Description, Objections};
use weirgate_core::{Context, Outcome, Parcel, Period, Settings, Sink, Text};
use weirgate_net::{Trouble, backoff};

use super::serial_in::JOINING_TIME;
use super::{Connection, Link, is_virtual};
use crate::framing::warn_of_unread_escape;

/// Writes each record to a serial port. A record leaves the queue once it has had the time to go down the wire.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SerialOutSettings {
    connection: Connection,
    /// What to write after each record, such as `"\r\n"`, or `""` for nothing.
    #[serde(default = "line_feed")]
    delimiter: String,
    /// How long to leave the line silent after each record.
    pause: Option<Period>,
}

fn line_feed() -> String {
    "\n".into()
}

impl Settings for SerialOutSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        warn_of_unread_escape("delimiter", &self.delimiter, objections);
    }

    fn describe(&self) -> Description {
        Description { resources: vec![self.connection.resource("raw")], ..Description::default() }
    }
}

pub struct SerialOut {
    settings: Arc<SerialOutSettings>,
    link: Link,
    is_joined: bool,
    failures: u32,
    not_before: Instant,
    trouble: Trouble,
}

impl Sink for SerialOut {
    type Settings = SerialOutSettings;

    fn open(settings: Arc<SerialOutSettings>, context: &Context) -> Result<Self> {
        let (link, trouble) =
            (Link::new(settings.connection.clone(), "raw", context.pool()), Trouble::new(&context.monitor));
        Ok(Self { settings, link, is_joined: false, failures: 0, not_before: Instant::now(), trouble })
    }

    fn destination(&self) -> Text {
        self.settings.connection.device.display().to_string().into()
    }

    /// A line is slow, so records are taken one by one, and the queue's rules see each until its turn.
    async fn ready(&mut self) -> Result<usize> {
        loop {
            if self.not_before > Instant::now() {
                sleep_until(self.not_before).await;
            }
            match self.link.wire() {
                Ok(_) if self.is_joined => return Ok(1),
                // A source on this port would take an answer that came at once for the tail of a frame.
                Ok(_) => (self.is_joined, self.not_before) = (true, Instant::now() + JOINING_TIME * 3),
                Err(error) => self.note(&error),
            }
        }
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let outcome = match parcel.records()[0].content.reader() {
            Ok(content) => self.write(content).await.map(|()| Outcome::Delivered),
            Err(error) => Ok(Outcome::Failed(format!("cannot read the record: {error}"))),
        };
        match outcome.with_context(|| format!("cannot write to {}", self.destination())) {
            Ok(outcome) => {
                parcel.settle(0, outcome);
                (self.failures, self.not_before) = (0, Instant::now() + self.settings.pause.unwrap_or_default().0);
                self.trouble.set(None);
            }
            Err(error) => self.note(&error),
        }
        Ok(())
    }
}

impl SerialOut {
    fn note(&mut self, error: &anyhow::Error) {
        self.trouble.set(Some(format!("{error:#}")));
        (self.failures, self.is_joined) = (self.failures + 1, false);
        self.not_before = Instant::now() + backoff(self.failures, crate::LONGEST_BACKOFF);
    }

    async fn write(&mut self, content: impl BufRead) -> Result<()> {
        let (mut wire, began, mut written) = (self.link.wire()?, Instant::now(), 0u32);
        let mut all = content.chain(self.settings.delimiter.as_bytes());
        while let part @ [_, ..] = all.fill_buf()? {
            let count = wire.write(part).await?;
            all.consume(count);
            written = written.saturating_add(count as u32);
        }
        if !is_virtual(self.link.name()) {
            sleep((self.settings.connection.byte_time() * written).saturating_sub(began.elapsed())).await;
        }
        ensure!(wire.is_open(), "the device is gone");
        Ok(())
    }
}
