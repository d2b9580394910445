//! The whole agent with one more processor type, `odometer`, which keeps a running total across crashes.
//!
//!     cargo run --example own_type -- run examples/own_type/flow.yaml

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate::core::{Expression, Port, Session, Settings, Transform};

/// Adds up a value over all records, and sets `attr.total` on each.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OdometerSettings {
    /// What to add up.
    add: Expression,
}

impl Settings for OdometerSettings {}

struct Odometer {
    settings: Arc<OdometerSettings>,
    total: f64,
}

impl Transform for Odometer {
    type Settings = OdometerSettings;

    const STATEFUL: bool = true;

    fn open(settings: Arc<OdometerSettings>, session: &Session) -> Result<Self> {
        let stored = session.state().get("total").map(|bytes| bytes[..].try_into()).transpose()?;
        Ok(Self { settings, total: stored.map_or(0.0, f64::from_le_bytes) })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(mut record) = session.get() {
            match self.settings.add.eval(&record).and_then(|value| value.as_float().ok_or("not a number".into())) {
                Ok(more) => {
                    self.total += more;
                    session.set_attribute(&mut record, "total", self.total);
                    session.emit(record, Port::SUCCESS);
                }
                Err(reason) => session.fail(record, reason),
            }
        }
        session.set_state("total", self.total.to_le_bytes().to_vec());
        Ok(())
    }
}

fn main() -> ExitCode {
    weirgate::main(|registry| {
        registry.transform::<Odometer>("odometer");
    })
}
