//! The source that reads a serial port.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use weirgate_core::settings::{Description, Emits, Objections, Resource};
use weirgate_core::{ByteSize, Map, Period, Progress, Session, Settings, Source};
use weirgate_net::{Task, Trouble, backoff};

use super::port::Wire;
use super::{Connection, Link};
use crate::framing::{Framer, Rule};
use crate::intake::{Arrival, Feeder, Intake};

const READ_BYTES: usize = 4 << 10;
/// Bytes that come sooner than this after the port is opened may be the tail of a frame. USB adds 16 ms.
pub const JOINING_TIME: Duration = Duration::from_millis(50);

/// Makes a record of each line or frame that arrives on a serial port. While the flow is full, they are shed and
/// counted. A frame of which only a part was heard, because the port was opened or lost meanwhile, is counted too.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SerialInSettings {
    connection: Connection,
    /// What ends a frame, such as `"\x03"`. By default CR, LF or both.
    delimiter: Option<String>,
    /// A frame ends when the line has been silent for this long instead.
    silence: Option<Period>,
    /// A longer frame becomes a dead letter that holds its start.
    #[serde(default = "crate::default_max_frame")]
    max_frame: ByteSize,
}

impl Settings for SerialInSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        Rule::check(&self.delimiter, self.max_frame, objections);
        if self.delimiter.is_some() && self.silence.is_some() {
            objections.error("silence", "`delimiter` and `silence` are both set", "remove one of them");
        } else if self.silence.is_some_and(|silence| silence.0 < self.connection.byte_time() * 2) {
            objections.error("silence", "this is less than two bytes take", "write a time like 50ms");
        }
    }

    fn describe(&self) -> Description {
        let input = Resource { name: format!("the input of {}", self.connection.resolved()), terms: None };
        Description {
            emits: Emits::Unparsed,
            resources: vec![self.connection.resource("raw"), input],
            ..Description::default()
        }
    }
}

pub struct SerialIn {
    reader: Task,
    intake: Intake,
}

impl Source for SerialIn {
    type Settings = SerialInSettings;

    fn open(settings: Arc<SerialInSettings>, session: &Session) -> Result<Self> {
        let intake = Intake::new(settings.connection.device.display().to_string(), session.context());
        let link = Link::new(settings.connection.clone(), "raw", session.context().pool());
        Ok(Self { reader: Task::spawn(follow(link, settings, intake.feeder.clone())), intake })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        self.intake.read(session).await;
        Ok(Progress::More)
    }

    async fn close(self) {
        self.reader.stop().await;
    }
}

async fn follow(mut link: Link, settings: Arc<SerialInSettings>, feeder: Arc<Feeder>) {
    let rule = match (&settings.delimiter, settings.silence) {
        (Some(delimiter), _) => Rule::Delimiter(delimiter.clone().into()),
        (None, Some(_)) => Rule::Whole,
        (None, None) => Rule::SerialLines,
    };
    let (mut trouble, mut failures) = (Trouble::new(&feeder.monitor), 0);
    loop {
        let mut framer = Framer::new(rule.clone(), settings.max_frame);
        let Err(error) = async {
            let wire = link.wire()?;
            trouble.set(None);
            let heard = listen(wire, &mut framer, &settings, &feeder, &mut failures).await;
            heard.with_context(|| format!("cannot read {}", settings.connection.device.display()))
        }
        .await;
        if framer.finish().is_some() {
            feeder.monitor.count("partial_frames", 1);
        }
        trouble.set(Some(format!("{error:#}")));
        failures += 1;
        sleep(backoff(failures, crate::LONGEST_BACKOFF)).await;
    }
}

async fn listen(
    mut wire: Wire,
    framer: &mut Framer,
    settings: &SerialInSettings,
    feeder: &Feeder,
    failures: &mut u32,
) -> std::io::Result<Infallible> {
    let offer = |frame| feeder.offer(Arrival { frame, time: feeder.clock.now(), attributes: Map::default() });
    let silence = settings.silence.map(|silence| silence.0);
    let joining_time = (JOINING_TIME + settings.connection.byte_time() * 2).max(silence.unwrap_or_default());
    let mut is_in_frame =
        timeout(joining_time, wire.read_buf(framer.input(READ_BYTES))).await.ok().transpose()?.is_some();
    if is_in_frame {
        framer.skip_this_frame();
        feeder.monitor.count("partial_frames", 1);
    }
    *failures = 0;
    loop {
        std::iter::from_fn(|| framer.next()).for_each(offer);
        let read = wire.read_buf(framer.input(READ_BYTES));
        is_in_frame = match silence.filter(|_| is_in_frame) {
            Some(silence) => timeout(silence, read).await.ok().transpose()?.is_some(),
            None => read.await? > 0,
        };
        if !is_in_frame {
            framer.finish().into_iter().for_each(offer);
        }
    }
}
