use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::{Expression, Port, Session, Settings, Transform};

/// Passes on the records that meet a condition, and drops the rest.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FilterSettings {
    /// The condition, such as `temp > 20`. A comparison with a missing field is false.
    when: Expression,
}

impl Settings for FilterSettings {}

pub struct Filter(Arc<FilterSettings>);

impl Transform for Filter {
    type Settings = FilterSettings;

    fn open(settings: Arc<FilterSettings>, _: &Session) -> Result<Self> {
        Ok(Self(settings))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            match self.0.when.is_true(&record) {
                Ok(true) => session.emit(record, Port::SUCCESS),
                Ok(false) => session.remove(record, self.0.when.source()),
                Err(reason) => session.fail(record, reason),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use weirgate_core::testing::{Bench, parsed};

    use super::*;

    #[test]
    fn a_record_passes_is_dropped_or_fails() {
        let input = [r#"{"temp":21}"#, r#"{"temp":20}"#, "{}", r#"{"temp":"hot"}"#].map(parsed);
        let emitted = Bench::new("when: temp > 20").process::<Filter>(input).unwrap();
        assert_eq!(emitted.texts("success"), [r#"{"temp":21}"#]);
        assert_eq!(emitted.texts("failure"), [r#"{"temp":"hot"}"#]);
        assert!(emitted.reasons()[0].contains("cannot compare text and a number"));
    }
}
