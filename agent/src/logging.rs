//! Logs on standard error, as text or JSON. The level can change while running, and repeats are rate-limited.

use std::collections::HashMap;
use std::fmt::{Debug, Display, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, callsite, span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use weirgate_core::{Timestamp, monitor};

use crate::flows::without_named_secrets;

/// One place in the code may log this many different lines for one processor in each window.
const LINES_A_WINDOW: usize = 10;
const WINDOW: Duration = Duration::from_secs(60);

/// Of a longer line, this many bytes are shown from each end.
const SHOWN_OF_EACH_END: usize = 1000;

static LEVEL: AtomicU8 = AtomicU8::new(Level::Info as u8);
/// The terminal's last line is unfinished, and the next one replaces it.
static HAS_LINE_BELOW: AtomicBool = AtomicBool::new(false);
const ERASE_LINE: &str = "\r\x1b[K";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// What is logged on standard error.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct LogSettings {
    /// The default is `info`. `weirgate log-level` changes it while the agent runs.
    pub level: Level,
    /// The default is `text`.
    pub format: Format,
}

pub fn start(settings: LogSettings) {
    set_level(settings.level);
    let logger = Logger { format: settings.format, limiter: Mutex::default() };
    if tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger)).is_ok() {
        // The engine catches a processor's panic, so one bad record in a million must not flood the log.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
}

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
    callsite::rebuild_interest_cache();
}

/// The first bytes of a text, with a mark if there were more.
pub fn beginning(text: &str, bytes: usize) -> String {
    let end = text.floor_char_boundary(bytes);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}

/// Cuts the middle out of a very long line. Secrets must be hidden first, as half of one is not recognised.
pub fn shortened(line: &str) -> String {
    let head = line.floor_char_boundary(SHOWN_OF_EACH_END);
    match line.ceil_char_boundary(line.len().saturating_sub(SHOWN_OF_EACH_END)) {
        tail if tail <= head => line.into(),
        tail => format!("{}…{}", &line[..head], &line[tail..]),
    }
}

/// Writes a message that may quote any input to standard error.
pub fn tell(message: impl Display) {
    for line in message.to_string().lines() {
        _ = writeln!(std::io::stderr(), "{}", monitor::printable(&shortened(line)));
    }
}

/// Keeps one changing line below the log, on a terminal. An empty one takes it away.
pub fn show_below(line: &str) {
    let mut terminal = std::io::stderr().lock();
    let columns = rustix::termios::tcgetwinsize(&terminal).map_or(0, |size| usize::from(size.ws_col));
    let room = columns.checked_sub(1).unwrap_or(79);
    HAS_LINE_BELOW.store(!line.is_empty(), Relaxed);
    _ = terminal.write_all(format!("{ERASE_LINE}{:.room$}", monitor::printable(line)).as_bytes());
}

fn level() -> LevelFilter {
    use LevelFilter as Filter;
    [Filter::ERROR, Filter::WARN, Filter::INFO, Filter::DEBUG, Filter::TRACE][usize::from(LEVEL.load(Relaxed))]
}

struct Logger {
    format: Format,
    limiter: Mutex<HashMap<(callsite::Identifier, String), Window>>,
}

struct Window {
    began: Instant,
    shown: heapless::Vec<u64, LINES_A_WINDOW>,
    suppressed: u64,
}

impl Window {
    fn new(now: Instant) -> Self {
        Self { began: now, shown: heapless::Vec::new(), suppressed: 0 }
    }

    /// If the line is to be shown, how many were left out since the last one.
    fn admit(&mut self, line: &str, now: Instant) -> Option<u64> {
        if now - self.began >= WINDOW {
            *self = Self { suppressed: self.suppressed, ..Self::new(now) };
        }
        let hash = twox_hash::XxHash3_64::oneshot(line.as_bytes());
        let is_repeat = self.shown.iter().filter(|shown| **shown == hash).count() >= 3;
        if is_repeat || self.shown.push(hash).is_err() {
            self.suppressed += 1;
            return None;
        }
        Some(std::mem::take(&mut self.suppressed))
    }
}

/// The message, then any other fields as `name=value`.
#[derive(Default)]
struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        _ = match field.name() {
            "message" | "name" if self.0.is_empty() => write!(self.0, "{value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        // The demo's broker is no part of the agent, and the agent tells of the others' trouble in its own words.
        *metadata.level() <= level()
            && !["rumqttd", "actix_", "zookeeper_client"].iter().any(|name| metadata.target().starts_with(name))
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(level())
    }

    fn on_new_span(&self, attributes: &span::Attributes, id: &span::Id, context: Context<S>) {
        let mut name = Line::default();
        attributes.record(&mut name);
        context.span(id).inspect(|span| span.extensions_mut().insert(name));
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let name = context.event_span(event).and_then(|span| Some(span.extensions().get::<Line>()?.0.clone()));
        let (mut line, level, processor) = (Line::default(), event.metadata().level(), name.unwrap_or_default());
        event.record(&mut line);
        line.0 = shortened(&without_named_secrets(&line.0));
        let suppressed = if *level > tracing::Level::INFO {
            0
        } else {
            let (now, mut limiter) = (Instant::now(), self.limiter.lock().unwrap_or_else(PoisonError::into_inner));
            let key = (event.metadata().callsite(), processor.clone());
            if !limiter.contains_key(&key) {
                limiter.retain(|_, window| now - window.began < 60 * WINDOW);
            }
            let Some(suppressed) = limiter.entry(key).or_insert(Window::new(now)).admit(&line.0, now) else { return };
            suppressed
        };
        let time = format!("{:.3}", Timestamp::now());
        let mut text = match self.format {
            Format::Text => {
                let speaker = if processor.is_empty() { processor } else { processor + ": " };
                let note = if suppressed > 0 { format!(" ({suppressed} more were left out)") } else { String::new() };
                format!("{time} {level:>5} {speaker}{}{note}", monitor::printable(&line.0))
            }
            Format::Json => {
                let mut object = serde_json::json!({ "time": time, "level": level.as_str(), "message": line.0 });
                if !processor.is_empty() {
                    object["processor"] = processor.into();
                }
                if suppressed > 0 {
                    object["suppressed"] = suppressed.into();
                }
                object.to_string()
            }
        };
        text.push('\n');
        let mut log = std::io::stderr().lock();
        if HAS_LINE_BELOW.swap(false, Relaxed) {
            text.insert_str(0, ERASE_LINE);
        }
        _ = log.write_all(text.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_keeps_both_its_ends_and_whole_characters() {
        let line = shortened(&format!("start{}end", "é".repeat(100_000)));
        assert!(line.starts_with("starté") && line.contains("é…é") && line.ends_with("éend") && line.len() < 2010);
        assert_eq!(shortened(&"é".repeat(1000)), "é".repeat(1000));
    }

    #[test]
    fn repeats_are_left_out_and_counted_in_the_next_window() {
        let start = Instant::now();
        let mut window = Window::new(start);
        assert_eq!((0..100).filter_map(|_| window.admit("the same", start)).count(), 3);
        assert_eq!(window.admit("another", start), Some(97));
        assert_eq!((0..100).filter_map(|n| window.admit(&format!("line {n}"), start)).count(), 6);
        assert_eq!(window.admit("the same", start + WINDOW), Some(94));
    }
}
