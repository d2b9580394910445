//! Writes each unit's records in order, and lets no unit wait for a silent one.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use weirgate_core::memory::window_records;
use weirgate_core::{Content, Context, Outcome, Parcel, Record, Value};
use weirgate_net::Trouble;

use super::modbus_out::ModbusOutSettings;
use super::pdu::Request;
use super::{Bus, Fault, Rest};

/// A unit that stays silent is tried again after at most this many timeouts.
const LONGEST_REST: u32 = 5;

pub struct Job {
    pub parcel: Rc<Parcel>,
    pub index: usize,
    pub unit: u8,
    pub deadline: Instant,
}

enum Setback {
    /// It can never be written.
    Refused(String),
    Later(Fault),
}

impl Setback {
    fn of(fault: Fault, what: String) -> Self {
        match fault {
            // 5 and 6 say that the unit is busy.
            Fault::Refused(code) if code != 5 && code != 6 => Self::Refused(format!("{what}: {fault}")),
            _ => Self::Later(fault),
        }
    }
}

pub struct Writer {
    settings: Arc<ModbusOutSettings>,
    bus: Bus,
    /// Each with its number in the order of arrival.
    jobs: VecDeque<(u64, Job)>,
    arrived: u64,
    silent: BTreeMap<u8, (Rest, Fault)>,
    trouble: Trouble,
}

impl Writer {
    pub fn new(settings: Arc<ModbusOutSettings>, context: &Context) -> Self {
        let (bus, trouble) = (Bus::new(&settings.connection, context), Trouble::new(&context.monitor));
        Self { settings, bus, jobs: VecDeque::new(), arrived: 0, silent: BTreeMap::new(), trouble }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Job>) {
        loop {
            while let Ok(job) = inbox.try_recv() {
                self.add(job);
            }
            self.give_up_on_some();
            let each: Vec<_> = self.silent.iter().map(|(unit, (_, fault))| format!("unit {unit}: {fault}")).collect();
            self.trouble.set((!each.is_empty()).then(|| each.join("; ")));
            let rest_of = |job: &Job| self.silent.get(&job.unit).map(|(rest, _)| *rest);
            let awake = self.jobs.iter().position(|(_, job)| rest_of(job).is_none());
            // The unit that has rested longest is tried first, with its oldest record.
            let rested =
                || self.jobs.iter().enumerate().min_by_key(|(_, (_, job))| rest_of(job).map(|rest| rest.until));
            let next = awake.or_else(|| {
                rested().filter(|(_, (_, job))| rest_of(job).is_some_and(|it| it.is_over())).map(|it| it.0)
            });
            if let Some(at) = next {
                self.attempt(at).await;
                continue;
            }
            let due =
                self.jobs.iter().flat_map(|(_, job)| [Some(job.deadline), rest_of(job).and_then(|rest| rest.until)]);
            let received = match due.flatten().min() {
                Some(due) => timeout_at(due, inbox.recv()).await,
                None => Ok(inbox.recv().await),
            };
            match received {
                Ok(Some(job)) => self.add(job),
                Ok(None) => return,
                Err(_) => {}
            }
        }
    }

    fn add(&mut self, job: Job) {
        self.jobs.push_back((self.arrived, job));
        self.arrived += 1;
    }

    fn give_up_on_some(&mut self) {
        // With a full window behind it, a record would hold up every unit. Some of a window never arrive here.
        let (now, most_passed) = (Instant::now(), window_records() as u64 * 125 / 128);
        self.jobs.retain(|(number, job)| {
            let outcome = match self.silent.get(&job.unit) {
                _ if job.parcel.is_recalled() => return false,
                _ if job.deadline <= now => Outcome::Expired("max_age"),
                Some((rest, fault)) if rest.failures > 1 && self.arrived - number > most_passed => {
                    Outcome::Failed(format!("unit {}: {fault}, and {most_passed} records have come since", job.unit))
                }
                _ => return true,
            };
            job.parcel.settle(job.index, outcome);
            false
        });
        self.silent.retain(|unit, _| self.jobs.iter().any(|(_, job)| job.unit == *unit));
    }

    async fn attempt(&mut self, at: usize) {
        let job = &self.jobs[at].1;
        let outcome = match write(&mut self.bus, &self.settings, job.unit, &job.parcel.records()[job.index]).await {
            Ok(()) => Outcome::Delivered,
            Err(Setback::Refused(reason)) => Outcome::Failed(reason),
            Err(Setback::Later(fault)) => {
                let mut rest = self.silent.get(&job.unit).map(|(rest, _)| *rest).unwrap_or_default();
                rest.after_silence(self.settings.connection.timeout.0, LONGEST_REST);
                self.silent.insert(job.unit, (rest, fault));
                return;
            }
        };
        job.parcel.settle(job.index, outcome);
        self.silent.remove(&job.unit);
        self.jobs.remove(at);
    }
}

/// Every value is checked before the first is written.
async fn write(bus: &mut Bus, settings: &ModbusOutSettings, unit: u8, record: &Record) -> Result<(), Setback> {
    let Content::Value(Value::Map(values)) = &record.content else {
        return Err(Setback::Refused("the record has no fields; put a `parse` before this sink".into()));
    };
    let mut requests = Vec::new();
    for (name, field) in &settings.fields {
        let Some(value) = values.get(name) else { continue };
        let refused = |reason: String| Setback::Refused(format!("cannot write `{name}`: {reason}"));
        let mut exponent = 0;
        if let Some(span) = field.exponent_span() {
            let words = bus.read(unit, span.table, span.address, 1).await;
            let words = words
                .map_err(|fault| Setback::of(fault, format!("unit {unit} refused the scale factor of `{name}`")))?;
            exponent =
                field.exponent(settings.order, &words).ok_or_else(|| refused("the unit has no scale factor".into()))?;
        }
        let words = field.write(settings.order, value, exponent).map_err(refused)?;
        requests.push((name, Request::write(field.table, field.span().address, &words, settings.write_multiple)));
    }
    if requests.is_empty() {
        return Err(Setback::Refused("the record has none of the fields in the register map".into()));
    }
    for (written, (name, request)) in requests.iter().enumerate() {
        let before = if written > 0 { ", after taking the fields before it" } else { "" };
        bus.ask(unit, request)
            .await
            .map_err(|fault| Setback::of(fault, format!("unit {unit} refused `{name}`{before}")))?;
    }
    Ok(())
}
