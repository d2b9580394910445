//! The functions that a module may import. Each piece of data is an address and a length in its own memory.

use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use wasmi::{Caller, Engine, Error, Linker, Memory, StoreLimits, TrapCode};
use weirgate_core::{Content, Monitor, Record, Value};

use super::WasmSettings;
use crate::transforms::extensions::{Answer, Emission, MAX_BYTES, parse_emitted, too_much};

pub const MODULE: &str = "weirgate";
/// What a call costs, besides one for each byte that it moves. Calls would otherwise be a way round the fuel.
const CALL_FUEL: u64 = 100;
const LOG_FUEL: u64 = 100_000;
const MAX_ATTRIBUTES: usize = 256;
const MAX_MESSAGE: usize = 1000;

pub struct Host {
    pub limits: StoreLimits,
    pub memory: Option<Memory>,
    settings: Arc<WasmSettings>,
    config: Bytes,
    monitor: Monitor,
    record: Option<Record>,
    content: Bytes,
    /// The port and attributes for what is emitted from now on.
    next: Emission,
    answer: Answer,
    failure: Option<String>,
}

impl Host {
    pub fn new(settings: Arc<WasmSettings>, config: Bytes, limits: StoreLimits, monitor: &Monitor) -> Self {
        let (memory, record, content, next, answer, failure) = Default::default();
        Self { limits, memory, settings, config, monitor: monitor.clone(), record, content, next, answer, failure }
    }

    pub fn begin(&mut self, record: &Record, content: Bytes) {
        _ = self.end();
        (self.record, self.content) = (Some(record.clone()), content);
    }

    pub fn end(&mut self) -> Result<Answer, String> {
        (self.record, self.content, self.next) = Default::default();
        let answer = take(&mut self.answer);
        self.failure.take().map_or(Ok(answer), Err)
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let record = self.record.as_ref()?;
        match name {
            "id" => Some(record.id.to_string().into()),
            "time" => Some(record.time.into()),
            _ => record.attributes.get(name).cloned(),
        }
    }

    fn emit(&mut self, content: Option<Content>) -> Result<(), Error> {
        let emission = Emission { content, attributes: self.next.attributes.clone(), port: self.next.port };
        self.answer.add(emission, &self.settings.ports).map_err(Error::new)
    }
}

type Call<'a> = Caller<'a, Host>;

fn charge(call: &mut Call, fuel: u64) -> Result<(), Error> {
    let left = call.get_fuel()?.checked_sub(fuel).ok_or(TrapCode::OutOfFuel)?;
    call.set_fuel(left)
}

fn span<'a>(call: &'a mut Call, address: u32, length: u32) -> Result<&'a mut [u8], Error> {
    charge(call, CALL_FUEL + u64::from(length))?;
    let memory = call.data().memory.ok_or_else(|| Error::new("it called the agent before `_initialize`"))?;
    let span = memory.data_mut(call).get_mut(address as usize..).and_then(|rest| rest.get_mut(..length as usize));
    span.ok_or(TrapCode::MemoryOutOfBounds.into())
}

fn text(call: &mut Call, address: u32, length: u32) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(span(call, address, length)?).into_owned())
}

/// Copies as much as fits, and gives the whole length.
fn give(call: &mut Call, data: &[u8], address: u32, room: u32) -> Result<i32, Error> {
    let length = room.min(data.len() as u32);
    span(call, address, length)?.copy_from_slice(&data[..length as usize]);
    Ok(data.len() as i32)
}

pub fn linker(engine: &Engine) -> Result<Linker<Host>, wasmi::errors::LinkerError> {
    let mut linker = Linker::new(engine);
    linker.func_wrap(MODULE, "content", |mut call: Call, address: u32, room: u32| {
        let content = call.data().content.clone();
        give(&mut call, &content, address, room)
    })?;
    linker.func_wrap(MODULE, "config", |mut call: Call, address: u32, room: u32| {
        let config = call.data().config.clone();
        give(&mut call, &config, address, room)
    })?;
    linker.func_wrap(MODULE, "attribute", |mut call: Call, name: u32, length: u32, address: u32, room: u32| {
        let name = text(&mut call, name, length)?;
        call.data()
            .attribute(&name)
            .map_or(Ok(-1), |value| give(&mut call, value.to_string().as_bytes(), address, room))
    })?;
    linker.func_wrap(
        MODULE,
        "set_attribute",
        |mut call: Call, name: u32, name_length: u32, value: u32, length: u32| {
            let (name, value) = (text(&mut call, name, name_length)?, text(&mut call, value, length)?);
            let attributes = &mut call.data_mut().next.attributes;
            attributes.insert(&name, value);
            let fits = attributes.len() <= MAX_ATTRIBUTES && attributes.size() as u64 <= MAX_BYTES.0;
            fits.then_some(()).ok_or_else(|| Error::new("it set too many attributes"))
        },
    )?;
    linker.func_wrap(MODULE, "set_port", |mut call: Call, address: u32, length: u32| {
        let (name, host) = (text(&mut call, address, length)?, call.data_mut());
        host.next.set_port(&name, &host.settings.ports).map_err(Error::new)
    })?;
    linker.func_wrap(MODULE, "emit", |mut call: Call, address: u32, length: u32| {
        let bytes = Bytes::copy_from_slice(span(&mut call, address, length)?);
        call.data_mut().emit(Some(bytes.into()))
    })?;
    linker.func_wrap(MODULE, "emit_json", |mut call: Call, address: u32, length: u32| {
        let value = parse_emitted(span(&mut call, address, length)?);
        let value = value.map_err(|error| Error::new(format!("what it emitted is {error}")))?;
        call.data_mut().emit(Some(value.ok_or_else(|| Error::new(too_much()))?.into()))
    })?;
    linker.func_wrap(MODULE, "pass", |mut call: Call| call.data_mut().emit(None))?;
    linker.func_wrap(MODULE, "fail", |mut call: Call, address: u32, length: u32| {
        call.data_mut().failure = Some(text(&mut call, address, length.min(MAX_MESSAGE as u32))?);
        Ok(())
    })?;
    linker.func_wrap(MODULE, "log", |mut call: Call, address: u32, length: u32| {
        charge(&mut call, LOG_FUEL)?;
        let message = text(&mut call, address, length.min(MAX_MESSAGE as u32))?;
        call.data().monitor.report(message);
        Ok(())
    })?;
    Ok(linker)
}
