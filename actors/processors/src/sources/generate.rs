#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::monitor::Expected;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{Map, Period, Port, Progress, Session, Settings, Source, Template};

use crate::schedule::{Ticker, When};

const SEQUENCE: &str = "sequence";
const STATE_KEY: &str = "position";
const VERSION: u8 = 1;

/// Makes records on a timer, on a schedule, or a number of them at full speed. Ticks that are missed are not made up.
/// `attr.sequence` counts from 1, and carries on after a restart if `count` is set or `content` shows it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GenerateSettings {
    /// The time between records. The first comes at once.
    every: Option<Period>,
    /// A schedule such as `*/5 * * * *`: minute, hour, day, month and weekday, with an optional second in front.
    cron: Option<String>,
    /// The time zone of `cron`, such as `Europe/Berlin`. By default UTC.
    time_zone: Option<String>,
    /// The text of each record, which may show `attr.sequence`, `attr.time`, `agent.id` and `vars`. By default empty.
    content: Option<Template>,
    /// Ends after this many records.
    count: Option<u64>,
}

impl GenerateSettings {
    fn when(&self) -> When<'_> {
        When(self.every, &self.cron, &self.time_zone)
    }
}

impl Settings for GenerateSettings {
    fn check(&self, objections: &mut Objections) {
        if !self.when().is_set() && self.count.is_none() {
            objections.error("", "nothing says when to generate", "add `every`, `cron` or `count`");
        }
        self.when().check(objections);
        if self.content.as_ref().is_some_and(Template::reads_content) {
            let help = "use `attr.sequence`, `attr.time`, `agent.id` or `vars`";
            objections.error("content", "a record that is being generated has no fields to read", help);
        }
    }

    fn describe(&self) -> Description {
        let finite = self.count.is_some();
        Description { emits: Emits::Unparsed, finite, starts_over: finite, ..Description::default() }
    }
}

/// Stored after a version byte.
#[derive(Default, Serialize, Deserialize)]
struct Position {
    made: u64,
}

pub struct Generate {
    settings: Arc<GenerateSettings>,
    ticker: Ticker,
    position: Position,
    /// Storing it costs a write for each tick.
    needs_count: bool,
    text: String,
}

impl Source for Generate {
    type Settings = GenerateSettings;

    fn open(settings: Arc<GenerateSettings>, session: &Session) -> Result<Self> {
        let stored = session.state().get(STATE_KEY).and_then(|bytes| weirgate_core::stored::read(VERSION, bytes));
        let position: Position = stored.unwrap_or_default();
        let shows_count = settings.content.as_ref().is_some_and(|content| content.source().contains(SEQUENCE));
        let (ticker, needs_count) = (settings.when().ticker()?, settings.count.is_some() || shows_count);
        if let Some(count) = settings.count {
            session.context().monitor.expect(Expected::Records(count.saturating_sub(position.made)));
        }
        Ok(Self { settings, ticker, position, needs_count, text: String::new() })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        if self.has_ended() {
            return Ok(Progress::End);
        }
        let is_paced = self.ticker.tick(session).await?;
        self.make(session);
        while !(is_paced || self.has_ended() || session.is_full()) {
            self.make(session);
        }
        if self.needs_count {
            session.set_state(STATE_KEY, weirgate_core::stored::write(vec![VERSION], &self.position));
        }
        Ok(if self.has_ended() { Progress::End } else { Progress::More })
    }
}

impl Generate {
    fn has_ended(&self) -> bool {
        self.settings.count.is_some_and(|count| self.position.made >= count)
    }

    fn make(&mut self, session: &mut Session) {
        self.position.made += 1;
        let attributes = Map::from_distinct(vec![(SEQUENCE.into(), self.position.made.into())]);
        let mut record = session.create(bytes::Bytes::new(), attributes);
        self.text.clear();
        match self.settings.content.as_ref().map_or(Ok(()), |content| content.render(&record, &mut self.text)) {
            Ok(()) => {
                record.content = self.text.as_str().into();
                session.add_made(record.content.size());
                session.emit(record, Port::SUCCESS);
            }
            Err(reason) => session.fail(record, reason),
        }
    }
}
