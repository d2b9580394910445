//! The source that polls Modbus units.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, Emits, IndexMap, Objections};
use weirgate_core::{Map, Period, Port, Progress, Session, Settings, Source, Text, Value};
use weirgate_net::Trouble;
use weirgate_processors::schedule::{Ticker, When};

use super::map::Field;
use super::plan::{self, Span};
use super::{Bus, Connection, Fault, Order, Rest, Table};

const UNIT: &str = "unit";
/// A unit that stays silent is asked again after at most this many timeouts.
const LONGEST_REST: u32 = 30;

/// Polls Modbus units, and makes one record for each: `unit`, then the fields. One that could not be read is null.
///
/// It sets the attributes `unit` and `quality` (`good`, `partial` or `offline`), and `problem` unless all is good.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModbusInSettings {
    connection: Connection,
    /// The time between polls. The first comes at once.
    every: Option<Period>,
    /// A schedule instead, as for `generate`.
    cron: Option<String>,
    /// The time zone of `cron`. By default UTC.
    time_zone: Option<String>,
    /// The units that have this map. By default unit 1.
    #[serde(default = "first_unit")]
    units: Vec<u8>,
    /// The register map, by field name.
    fields: IndexMap<String, Field>,
    /// The order of each value's bytes.
    #[serde(default)]
    order: Order,
    /// Values with up to this many unused addresses between them are read in one request.
    #[serde(default)]
    max_gap: u16,
    /// The most registers in one request, for units that take fewer than the standard allows.
    #[serde(default = "standard_limit")]
    max_registers: u16,
}

fn first_unit() -> Vec<u8> {
    vec![1]
}

fn standard_limit() -> u16 {
    Table::Holding.limit()
}

impl ModbusInSettings {
    fn when(&self) -> When<'_> {
        When(self.every, &self.cron, &self.time_zone)
    }
}

impl Settings for ModbusInSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        self.when().require(objections);
        self.fields.iter().for_each(|(name, field)| field.check(name, false, objections));
        if self.fields.is_empty() {
            objections.error(
                "fields",
                "there is nothing to read",
                "add a field like `volts: { address: 0, type: f32 }`",
            );
        } else if self.fields.contains_key(UNIT) {
            objections.error("fields.unit", "`unit` holds the unit's number", "choose another name");
        }
        if self.units.is_empty() || (1..self.units.len()).any(|at| self.units[..at].contains(&self.units[at])) {
            objections.error("units", "each unit must be named once", "write a list like [1, 2, 3]");
        }
        if let Some(mistake) = self.units.iter().find_map(|unit| self.connection.check_unit(*unit).err()) {
            objections.error("units", mistake, "units start at 1");
        }
        if !(1..=standard_limit()).contains(&self.max_registers) {
            objections.error("max_registers", "this is out of range", "write a number from 1 to 125");
        }
    }

    fn describe(&self) -> Description {
        let resources = self.connection.resources();
        Description { emits: Emits::Parsed, runs_once: true, resources, ..Description::default() }
    }
}

struct Unit {
    id: u8,
    /// The spans of each request, as far as the unit has been found to take them together.
    requests: Vec<Range<usize>>,
    rest: Rest,
    problem: Option<String>,
}

/// One for each span.
type Readings = Vec<Result<Vec<u16>, Fault>>;

pub struct ModbusIn {
    settings: Arc<ModbusInSettings>,
    ticker: Ticker,
    bus: Bus,
    /// Sorted, and each once.
    spans: Vec<Span>,
    units: Vec<Unit>,
    next_unit: usize,
    /// Why the bus could not be reached in this round.
    down: Option<Fault>,
    trouble: Trouble,
}

impl Source for ModbusIn {
    type Settings = ModbusInSettings;

    fn open(settings: Arc<ModbusInSettings>, session: &Session) -> Result<Self> {
        let spans = settings.fields.values().flat_map(|field| [Some(field.span()), field.exponent_span()]);
        let mut spans: Vec<_> = spans.flatten().collect();
        spans.sort();
        spans.dedup();
        let requests = plan::merge(&spans, settings.max_gap, settings.max_registers);
        let unit = |id: &u8| Unit { id: *id, requests: requests.clone(), rest: Rest::default(), problem: None };
        Ok(Self {
            ticker: settings.when().ticker()?,
            bus: Bus::new(&settings.connection, session.context()),
            units: settings.units.iter().map(unit).collect(),
            trouble: Trouble::new(&session.context().monitor),
            next_unit: 0,
            down: None,
            spans,
            settings,
        })
    }

    /// Each unit is a batch, so that it has its own time and waits for no other.
    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        if self.next_unit == 0 {
            self.ticker.tick(session).await?;
            self.down = None;
        }
        let at = self.next_unit;
        self.next_unit = (at + 1) % self.units.len();
        let readings = self.poll(at).await;
        let (fields, problem) = self.interpret(self.units[at].id, &readings);
        let quality = match &problem {
            None => "good",
            Some(_) if readings.iter().any(has_answer) => "partial",
            Some(_) => "offline",
        };
        let mut attributes =
            Map::from_iter([(UNIT, Value::from(u32::from(self.units[at].id))), ("quality", quality.into())]);
        if let Some(problem) = &problem {
            attributes.insert("problem", problem.as_str());
            session.count(if quality == "offline" { "offline_polls" } else { "partial_polls" }, 1);
        }
        let record = session.receive(&self.settings.connection.to_string(), Value::from(fields), attributes);
        session.emit(record, Port::SUCCESS);
        self.units[at].problem = problem;
        if self.next_unit == 0 {
            self.trouble.set(self.down.as_ref().map(Fault::to_string).or_else(|| self.problems()));
        }
        Ok(Progress::More)
    }
}

fn has_answer(reading: &Result<Vec<u16>, Fault>) -> bool {
    matches!(reading, Ok(_) | Err(Fault::Refused(_)))
}

impl ModbusIn {
    async fn poll(&mut self, at: usize) -> Readings {
        let Self { settings, bus, spans, down, .. } = self;
        let unit = &mut self.units[at];
        let resting = || (!unit.rest.is_over()).then(|| Fault::Silent(unit.problem.clone().unwrap_or_default()));
        if let Some(fault) = down.clone().or_else(resting) {
            return vec![Err(fault); spans.len()];
        }
        let (mut readings, mut next): (Readings, _) = (vec![Err(Fault::Silent(String::new())); spans.len()], 0);
        while let Some(request) = unit.requests.get(next).cloned() {
            let whole = Span::across(&spans[request.clone()]);
            match bus.read(unit.id, whole.table, whole.address, whole.count).await {
                // Halving finds the values that are to blame. The unit's next polls go round them.
                Err(Fault::Refused(2 | 3)) if request.len() > 1 => {
                    let middle = request.start + request.len() / 2;
                    unit.requests.splice(next..=next, [request.start..middle, middle..request.end]);
                    continue;
                }
                Err(fault @ Fault::Down(_)) => {
                    readings.iter_mut().filter(|it| !has_answer(it)).for_each(|it| *it = Err(fault.clone()));
                    *down = Some(fault);
                    return readings;
                }
                Err(fault @ Fault::Silent(_)) if next == 0 => {
                    // Some units answer a bad address with silence, so the next poll starts with another request.
                    unit.requests.rotate_left(1);
                    unit.rest.after_silence(settings.connection.timeout.0, LONGEST_REST);
                    return vec![Err(fault); spans.len()];
                }
                read => request.for_each(|span| {
                    let start = usize::from(spans[span].address - whole.address);
                    let own = |words: &Vec<u16>| words[start..start + usize::from(spans[span].count)].to_vec();
                    readings[span] = read.as_ref().map(own).map_err(Fault::clone);
                }),
            }
            next += 1;
        }
        unit.rest = Rest::default();
        if readings.iter().all(Result::is_err) {
            // A unit that is starting up may refuse everything, which says nothing of its map.
            unit.requests = plan::merge(spans, settings.max_gap, settings.max_registers);
        }
        readings
    }

    /// Gives the record's fields, and what is wrong with them.
    fn interpret(&self, unit: u8, readings: &Readings) -> (Map, Option<String>) {
        let order = self.settings.order;
        let words = |span| readings[self.spans.binary_search(&span).expect("each span is planned")].as_deref();
        let mut fields = vec![(Text::from(UNIT), Value::from(u32::from(unit)))];
        let mut faults: Vec<(&Fault, Vec<&str>)> = Vec::new();
        for (name, field) in &self.settings.fields {
            let value = words(field.span()).and_then(|own| {
                let exponent =
                    field.exponent_span().map(words).transpose()?.map_or(Some(0), |it| field.exponent(order, it));
                Ok(exponent.map_or(Value::Null, |exponent| field.read(order, own, exponent)))
            });
            if let Err(fault) = value {
                match faults.iter_mut().find(|(known, _)| *known == fault) {
                    Some((_, names)) => names.push(name),
                    None => faults.push((fault, vec![name])),
                }
            }
            fields.push((name.into(), value.unwrap_or_default()));
        }
        let describe = |(fault, names): &(&Fault, Vec<&str>)| match names.len() == self.settings.fields.len() {
            true => fault.to_string(),
            false => format!("{}: {fault}", names.join(", ")),
        };
        let problems: Vec<_> = faults.iter().map(describe).collect();
        (Map::from_distinct(fields), (!problems.is_empty()).then(|| problems.join("; ")))
    }

    fn problems(&self) -> Option<String> {
        let each = self.units.iter().filter_map(|unit| Some(format!("unit {}: {}", unit.id, unit.problem.as_ref()?)));
        Some(each.collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
    }
}
