//! Processors of the user's own that need no rebuild. Each answers a record with any number of others, or fails it.

mod exec;
mod wasm;

use weirgate_core::room::Room;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Content, Map, Port, Record, Session, Text, Value, json};

/// What an extension may be given as one record, and may emit for one.
const MAX_BYTES: ByteSize = ByteSize(8 << 20);
const MAX_EMITTED: usize = 10_000;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.transform::<wasm::Wasm>("wasm");
    registry.transform::<exec::Exec>("exec");
}

fn ports() -> Vec<String> {
    vec!["success".into()]
}

fn check_ports(ports: &[String], objections: &mut Objections) {
    let is_word = |port: &str| !port.is_empty() && port.chars().all(|it| it.is_alphanumeric() || "_-".contains(it));
    for (at, port) in ports.iter().enumerate() {
        if !is_word(port) || port == "failure" || ports[..at].contains(port) {
            objections.error(
                "ports",
                format!("`{port}` cannot name a port here"),
                "give each a word of its own, and not `failure`",
            );
        }
    }
}

/// Only the extension knows whether what it emits has fields, so `check` must not rule that out.
fn description(ports: &[String]) -> Description {
    Description { ports: ports.iter().map(Text::new).collect(), emits: Emits::Parsed, ..Description::default() }
}

fn too_much() -> String {
    format!("it emitted over {MAX_BYTES} or {MAX_EMITTED} records for one")
}

/// Gives nothing for JSON whose values are [too much](too_much), before they fill the memory.
fn parse_emitted(text: &[u8]) -> Result<Option<Value>, String> {
    json::parse_within(text, Room::of(MAX_BYTES.0 as usize))
}

/// One record that an extension emits.
#[derive(Default)]
struct Emission {
    /// `None` keeps the input's.
    content: Option<Content>,
    /// Added to the input's.
    attributes: Map,
    /// The index among its own ports.
    port: usize,
}

impl Emission {
    fn set_port(&mut self, name: &str, ports: &[String]) -> Result<(), String> {
        self.port = ports
            .iter()
            .position(|port| port == name)
            .ok_or_else(|| format!("`{name:.40}` is not among its `ports`"))?;
        Ok(())
    }
}

/// All that an extension has emitted for one record.
#[derive(Default)]
struct Answer {
    emissions: Vec<Emission>,
    bytes: u64,
}

impl Answer {
    fn add(&mut self, emission: Emission, ports: &[String]) -> Result<(), String> {
        self.bytes += emission.content.as_ref().map_or(0, Content::size) + emission.attributes.size() as u64;
        if self.bytes > MAX_BYTES.0 || self.emissions.len() == MAX_EMITTED {
            return Err(too_much());
        }
        if ports.is_empty() {
            return Err("it emitted a record, and has no `ports`".into());
        }
        self.emissions.push(emission);
        Ok(())
    }
}

/// A lone emission stays the same record.
fn conclude(record: Record, answer: Result<Answer, String>, session: &mut Session) {
    let send = |mut record: Record, Emission { content, attributes, port }, session: &mut Session| {
        attributes.entries().iter().for_each(|(name, value)| session.set_attribute(&mut record, name, value.clone()));
        content.into_iter().for_each(|content| session.write(&mut record, content));
        session.emit(record, Port::own(port));
    };
    match answer.map(|answer| answer.emissions) {
        Err(reason) => session.fail(record, reason),
        Ok(none) if none.is_empty() => session.remove(record, "the extension emitted nothing for it"),
        Ok(mut one) if one.len() == 1 => send(record, one.remove(0), session),
        Ok(several) => {
            for emission in several {
                send(session.create_from(&[&record], record.content.clone()), emission, session);
            }
            session.ack(record);
        }
    }
}
