use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::{Context, Parcel, Record, Settings, Sink, Text};

use super::line::{Line, LineBreaks, buffered};
use super::worker::Worker;

/// Prints each record as a line on standard output. While nothing reads it, records wait in the queue.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdoutSettings {
    /// What to do with line breaks inside an unparsed record.
    #[serde(default)]
    line_breaks: LineBreaks,
}

impl Settings for StdoutSettings {}

pub struct Stdout(Worker);

impl Sink for Stdout {
    type Settings = StdoutSettings;

    fn open(settings: Arc<StdoutSettings>, _: &Context) -> Result<Self> {
        let write = move |records: &[Record], _: &mut _| {
            print(records, settings.line_breaks).context("cannot write to standard output")
        };
        Worker::spawn("stdout", write).map(Self)
    }

    fn destination(&self) -> Text {
        "stdout".into()
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        self.0.send(parcel).await
    }
}

/// Bypasses the standard library's handle, whose lock a stalled write would keep from everyone, even at exit.
fn print(records: &[Record], breaks: LineBreaks) -> io::Result<()> {
    static ONE_SINK_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_SINK_AT_A_TIME.lock();
    let (mut out, mut line) = (buffered(File::from(io::stdout().as_fd().try_clone_to_owned()?)), Line::new(breaks));
    for record in records {
        line.load(&record.content)?;
        line.write_to(&mut out)?;
    }
    out.flush()
}
