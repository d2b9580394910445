//! The sink that writes records' fields to Modbus units.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::Instant;
use weirgate_core::clock::is_synced;
use weirgate_core::settings::{Description, IndexMap, Objections};
use weirgate_core::{Clock, Context, Expression, Outcome, Parcel, Period, Record, RecordId, Settings, Sink, Text};
use weirgate_net::Task;

use super::map::Field;
use super::writer::{Job, Writer};
use super::{Connection, Order};

/// The two clocks are not read at one instant, and the wall clock may be nudged.
const SLACK: Duration = Duration::from_secs(1);
/// For this long after a boot, a board with no battery may go by the time at which it last ran.
const CLOCK_SETTLING: Duration = Duration::from_secs(600);

/// Writes the fields of each record that the register map names. A record for a silent unit waits until `max_age`,
/// and those for other units go past it. One that a unit refuses, or that has no such field, fails.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModbusOutSettings {
    pub connection: Connection,
    /// The unit to write to: a number, or an expression such as `this.unit`. By default unit 1.
    unit: Option<Expression>,
    /// The register map, by field name. Fields are written in this order, each in a request of its own.
    pub fields: IndexMap<String, Field>,
    /// The order of each value's bytes.
    #[serde(default)]
    pub order: Order,
    /// Uses functions 15 and 16 for a single value too, for units that lack 5 and 6.
    #[serde(default)]
    pub write_multiple: bool,
    /// A record that is older, or whose age is in doubt, is dropped and counted. This sink must have it.
    pub max_age: Period,
}

impl Settings for ModbusOutSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check(objections);
        self.fields.iter().for_each(|(name, field)| field.check(name, true, objections));
        if self.fields.is_empty() {
            objections.error(
                "fields",
                "there is nothing to write",
                "add a field like `limit: { address: 0, max: 100 }`",
            );
        }
    }

    fn describe(&self) -> Description {
        Description { resources: self.connection.resources(), ..Description::default() }
    }
}

impl ModbusOutSettings {
    fn unit_of(&self, record: &Record) -> Result<u8, String> {
        let Some(unit) = self.unit.as_ref().map(|unit| unit.eval(record)).transpose()? else { return Ok(1) };
        // A level of a topic is text.
        let number =
            unit.as_integer().and_then(|number| number.try_into().ok()).or_else(|| unit.as_str()?.parse().ok());
        self.connection.check_unit(number.ok_or("the unit is no number from 0 to 255")?)
    }
}

pub struct ModbusOut {
    settings: Arc<ModbusOutSettings>,
    clock: Clock,
    jobs: mpsc::UnboundedSender<Job>,
    _writer: Task,
}

impl Sink for ModbusOut {
    type Settings = ModbusOutSettings;

    fn open(settings: Arc<ModbusOutSettings>, context: &Context) -> Result<Self> {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let writer = Task::spawn(Writer::new(settings.clone(), context).run(inbox));
        Ok(Self { settings, clock: context.clock.clone(), jobs, _writer: writer })
    }

    fn destination(&self) -> Text {
        self.settings.connection.to_string().into()
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let parcel = Rc::new(parcel);
        for (index, record) in parcel.records().iter().enumerate() {
            let time_left = age(record, &self.clock).and_then(|age| self.settings.max_age.0.checked_sub(age));
            match (time_left, self.settings.unit_of(record)) {
                (None, _) => parcel.settle(index, Outcome::Expired("max_age")),
                (_, Err(reason)) => parcel.settle(index, Outcome::Failed(reason)),
                (Some(time_left), Ok(unit)) => {
                    let job = Job { parcel: parcel.clone(), index, unit, deadline: Instant::now() + time_left };
                    self.jobs.send(job).map_err(|_| anyhow::anyhow!("the writer panicked"))?;
                }
            }
        }
        Ok(())
    }
}

/// Other sinks send a record whose age is in doubt. A setpoint is better lost than written a night late.
fn age(record: &Record, clock: &Clock) -> Option<Duration> {
    let is_of_this_run = record.id.epoch == RecordId::epoch();
    let is_clock_sure = is_of_this_run || is_synced(record.time) && clock.steady() >= CLOCK_SETTLING;
    let since = clock.now().duration_since(record.time);
    let age = Duration::try_from(since).ok().or((since.unsigned_abs() <= SLACK).then_some(Duration::ZERO))?;
    (is_clock_sure && age <= clock.steady() + SLACK).then_some(age)
}

#[cfg(test)]
mod tests {
    use weirgate_core::Timestamp;
    use weirgate_core::clock::VirtualTime;
    use weirgate_core::testing::{START, record};

    use super::*;

    /// The age in seconds of a record stamped at `START`, when the clock shows `shown` seconds later.
    fn age_after(is_of_this_run: bool, uptime: u64, shown: i64) -> Option<u64> {
        let (time, mut record) = (VirtualTime::starting_at(START), record(""));
        time.advance(Duration::from_secs(uptime));
        time.set(Timestamp::from_second(START.as_second() + shown).unwrap());
        record.id.epoch ^= u64::from(!is_of_this_run);
        age(&record, &time.clock()).map(|age| age.as_secs())
    }

    #[test]
    fn a_setpoint_has_an_age_only_if_no_reboot_or_step_of_the_clock_can_hide_it() {
        assert_eq!(age_after(true, 30, 10), Some(10));
        assert_eq!(age_after(false, 3600, 10), Some(10), "the agent was restarted");
        assert_eq!(age_after(false, 30, 10), None, "the board booted with the time at which it lost power");
        assert_eq!(age_after(false, 3600, 4000), None, "it is from before the boot");
        assert_eq!(age_after(true, 3600, -60), None, "the clock was set back");
    }
}
