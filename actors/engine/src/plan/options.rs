//! The settings that the engine gives every processor of a role.

use std::num::NonZeroU8;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use weirgate_core::settings::{Objections, RunOn};
use weirgate_core::{ByteSize, Expression, Period, Settings};
use weirgate_store::WhenFull;

const MAX_CONCURRENCY: u8 = 64;
const SMALLEST_QUEUE: ByteSize = ByteSize(16 << 10);

/// Every source takes this too.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SourceOptions {
    /// The nodes of a cluster that run it. The default is `primary` for `modbus_in`, `sql_in` and `http_poll`, and
    /// otherwise `all`. A single agent runs every source.
    pub run_on: Option<RunOn>,
}

impl Settings for SourceOptions {}

/// Every transform that keeps no state takes these too.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TransformOptions {
    /// How many instances run, each on a thread of its own. The default is one, on the flow's thread.
    pub concurrency: Option<NonZeroU8>,
    /// Sends all records with the same value to the same instance, and keeps their order.
    /// Without it, whole batches take turns, and all records keep their order.
    pub group_by: Option<Expression>,
}

impl TransformOptions {
    pub fn instances(&self) -> usize {
        self.concurrency.map_or(1, |count| count.get().into())
    }
}

impl Settings for TransformOptions {
    fn check(&self, objections: &mut Objections) {
        if self.instances() > MAX_CONCURRENCY.into() {
            objections.error("concurrency", format!("the limit is {MAX_CONCURRENCY}"), "one for each core is enough");
        }
        if self.group_by.is_some() && self.instances() == 1 {
            objections.warning("group_by", "`group_by` has no effect on one instance", "add `concurrency: 2`");
        }
    }
}

/// Every sink takes these too. They govern its stored queue.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SinkOptions {
    /// The queue's share of the quota. Queues without one share the rest equally.
    pub max_size: Option<ByteSize>,
    /// What happens when the queue is full. The default is `hold`.
    pub when_full: Option<WhenFull>,
    /// Drops, and counts, records that were received longer ago than this instead of sending them.
    pub max_age: Option<Period>,
    /// Of the waiting records that have the same value, sends only the newest.
    pub latest_by: Option<Expression>,
}

impl Settings for SinkOptions {
    fn check(&self, objections: &mut Objections) {
        if self.max_size.is_some_and(|size| size < SMALLEST_QUEUE) {
            objections.error(
                "max_size",
                format!("a queue needs at least {SMALLEST_QUEUE}"),
                "add a unit, as in 64 MiB",
            );
        }
        if self.max_age.is_some_and(|age| age.0.is_zero()) {
            objections.error("max_age", "every record would be dropped", "leave `max_age` out for no limit");
        }
    }
}

/// A schema with nothing to look up elsewhere.
pub fn schema_of(schema: fn(&mut SchemaGenerator) -> Schema) -> serde_json::Value {
    schema(&mut SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator()).into()
}
