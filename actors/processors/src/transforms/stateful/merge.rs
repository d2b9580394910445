//! The parts of a bin are stored in pages that are only added to, so each is written about once.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::clock::from_micros;
use weirgate_core::event::IdRuns;
use weirgate_core::session::MAX_STATE_BYTES;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Content, Moment, Period, Port, Record, Session, Settings, Value, json};

use super::check_period;
use super::held::{Body, Common, HeldId};
use super::key::{Grouping, Key, max_keys};
use super::rule::{Name, Rule, Turn, Worth, decode, encode};

const LARGEST_SIZE: ByteSize = ByteSize(8 << 20);
/// What a part takes in memory beyond its text is bounded by this many, and not by `size`.
const MOST_PARTS: u32 = 100_000;

/// Gathers records into one, which leaves when it reaches `count`, `size` or `age`. It has the time of its first
/// part, the attributes on which all agree, and `attr.count`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MergeSettings {
    /// The most records in one.
    #[serde(default = "count")]
    count: NonZeroU32,
    /// The most bytes in one, as it would be sent. A record that is larger by itself goes alone.
    #[serde(default = "size")]
    size: ByteSize,
    /// The longest that a record waits.
    #[serde(default = "age")]
    age: Period,
    /// How the parts are joined. By default a list if all are parsed, and otherwise lines.
    format: Option<Format>,
    /// Joins the parts with this text instead of a line feed. It may be empty.
    separator: Option<String>,
    /// Merges only records that have the same value. By default all.
    key: Option<Key>,
    /// The most keys to gather for at once. Beyond it the longest unseen leave early.
    #[serde(default = "max_keys")]
    max_keys: NonZeroU32,
}

fn count() -> NonZeroU32 {
    const { NonZeroU32::new(1000).unwrap() }
}

fn size() -> ByteSize {
    ByteSize(1 << 20)
}

fn age() -> Period {
    Period::seconds(60)
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// A parsed list, in which an unparsed record is text.
    List,
    /// One record a line, as it would be sent.
    Lines,
}

impl Settings for MergeSettings {
    fn check(&self, objections: &mut Objections) {
        check_period(objections, "age", Some(self.age));
        if self.size > LARGEST_SIZE {
            objections.error("size", "this is more than can be held", format!("the most is {LARGEST_SIZE}"));
        }
        if self.count.get() > MOST_PARTS {
            objections.error("count", "this is more than can be held", format!("the most is {MOST_PARTS}"));
        }
        if self.separator.is_some() && self.format == Some(Format::List) {
            objections.error("separator", "a list has no `separator`", "remove it, or `format`");
        }
    }

    fn describe(&self) -> Description {
        let emits = match self.shape().format {
            Some(Format::List) => Emits::Parsed,
            Some(Format::Lines) => Emits::Unparsed,
            None => Emits::AsReceived,
        };
        Description { emits, holds_records: true, ..Description::default() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Joining {
    format: Option<Format>,
    separator: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Bin {
    count: u32,
    /// Of the parts and what stands between them.
    bytes: u64,
    opened: Moment,
    time: i64,
    attributes: Common,
    pages: u32,
    #[serde(skip)]
    unstored: Vec<(HeldId, Body)>,
}

fn page_name(key: Name, page: u32) -> String {
    format!("{}/{page}", key.text())
}

impl Joining {
    fn length_of(&self, body: &Body) -> u64 {
        match body {
            Body::Bytes(bytes) if self.format != Some(Format::List) => bytes.len() as u64,
            other => json::to_vec(&other.value()).len() as u64,
        }
    }

    fn join(&self, parts: &[(HeldId, Body)], bytes: u64) -> Content {
        let is_parsed = |(_, body): &(_, Body)| matches!(body, Body::Value(_));
        if self.format.map_or_else(|| parts.iter().all(is_parsed), |format| format == Format::List) {
            return Value::from(parts.iter().map(|(_, body)| body.value()).collect::<Vec<_>>()).into();
        }
        let mut joined = Vec::with_capacity(bytes as usize);
        for (at, (_, body)) in parts.iter().enumerate() {
            joined.extend_from_slice(if at == 0 { b"" } else { self.separator.as_bytes() });
            match body {
                Body::Bytes(bytes) => joined.extend_from_slice(bytes),
                Body::Value(value) => json::write(&value.0, &mut joined),
            }
        }
        joined.into()
    }
}

impl Rule for MergeSettings {
    type Memory = Bin;
    type Shape = Joining;

    const TYPE: &str = "merge";

    fn grouping(&self) -> (Grouping<'_>, NonZeroU32) {
        (Grouping::of(&self.key, Grouping::Together), self.max_keys)
    }

    fn shape(&self) -> Joining {
        let format = self.format.or(self.separator.as_ref().map(|_| Format::Lines));
        Joining { format, separator: self.separator.clone().unwrap_or("\n".into()) }
    }

    fn take(&self, bin: &mut Bin, mut record: Record, turn: &mut Turn<Joining>) {
        let is_alone = matches!(record.content, Content::File(_)) && record.content.size() > self.size.0;
        if is_alone && turn.shape.format != Some(Format::List) {
            Self::flush(bin, turn);
            turn.session.set_attribute(&mut record, "count", 1);
            return turn.session.emit(record, Port::SUCCESS);
        }
        let body = match &record.content {
            Content::Value(_) => Body::of(&record.content),
            bytes => bytes.to_bytes(LARGEST_SIZE.0).map(Body::Bytes).map_err(|error| error.to_string()),
        };
        let body = match body {
            Ok(body) => body,
            Err(reason) => return turn.session.fail(record, reason),
        };
        let (length, between) = (turn.shape.length_of(&body), turn.shape.separator.len() as u64);
        let may_be_list = turn.shape.format.map_or(matches!(body, Body::Value(_)), |format| format == Format::List);
        let room = self.size.0.saturating_sub(if may_be_list { "[]".len() as u64 } else { 0 });
        if bin.bytes + between + length > room {
            Self::flush(bin, turn);
        }
        if bin.count == 0 {
            (bin.opened, bin.time) = (turn.at, record.time.as_microsecond());
        }
        bin.bytes += length + if bin.count == 0 { 0 } else { between };
        bin.count += 1;
        bin.attributes.add(&record.attributes);
        bin.unstored.push((HeldId::of(&record), body));
        turn.absorb(record, "gathered");
        if bin.count >= self.count.get() || bin.bytes >= room || turn.session.state().size() > MAX_STATE_BYTES / 2 {
            Self::flush(bin, turn);
        }
    }

    fn due(&self, bin: &Bin, _: Moment) -> Option<Moment> {
        (bin.count > 0).then(|| bin.opened + self.age.0)
    }

    fn wake(&self, bin: &mut Bin, turn: &mut Turn<Joining>) {
        Self::flush(bin, turn);
    }

    fn flush(bin: &mut Bin, turn: &mut Turn<Joining>) {
        let (bin, mut parts) = (std::mem::take(bin), Vec::new());
        for name in (0..bin.pages).map(|page| page_name(turn.name, page)) {
            match turn.session.state().get(&name).and_then(|page| decode::<Vec<_>>(page)) {
                Some(page) => parts.extend(page),
                None => turn.session.report("a page of gathered records cannot be read, and they are lost"),
            }
            turn.session.remove_state(&name);
        }
        parts.extend(bin.unstored);
        if parts.is_empty() {
            return;
        }
        let (mut parents, mut attributes) = (IdRuns::default(), bin.attributes.attributes());
        parents.extend(parts.iter().map(|(id, _)| id.id()));
        attributes.insert("count", parts.len() as u64);
        let merged = turn.session.create_after(&parents, turn.shape.join(&parts, bin.bytes), attributes);
        turn.session.emit(Record { time: from_micros(bin.time), ..merged }, Port::SUCCESS);
    }

    fn held(bin: &Bin) -> Vec<i64> {
        Vec::from_iter((bin.count > 0).then_some(bin.opened.0))
    }

    fn worth(&self, bin: &Bin) -> Worth {
        if bin.count == 0 { Worth::Nothing } else { Worth::Spare }
    }

    fn store_pages(bin: &mut Bin, name: Name, session: &mut Session) {
        if !bin.unstored.is_empty() {
            session.set_state(&page_name(name, bin.pages), encode(&std::mem::take(&mut bin.unstored)));
            bin.pages += 1;
        }
    }
}
