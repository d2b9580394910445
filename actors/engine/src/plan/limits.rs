//! The `limits` of a job.

use std::num::NonZeroU64;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{ByteSize, Period, Settings, text_schema};

/// What a [job](jobs.md) is held to. They go under `limits:` in its flow file.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// The most that its sources read together, and that each sink writes.
    pub records_per_second: Option<NonZeroU64>,
    /// The same, in bytes of content.
    pub bytes_per_second: Option<ByteSize>,
    /// The job fails as soon as more records than this are dirty.
    pub errors: Option<u64>,
    /// The job fails if, at its end, more than this share of its records is dirty, such as `0.5%`.
    pub error_share: Option<Percent>,
    /// The job gives up when a problem has kept it from any progress for this long. The default is `5m`.
    pub outage: Option<Period>,
}

impl Settings for Limits {
    fn check(&self, objections: &mut Objections) {
        if self.bytes_per_second == Some(ByteSize(0)) {
            objections.error("bytes_per_second", "nothing would ever be read", "leave it out for no limit");
        }
        if self.outage.is_some_and(|outage| outage.0.is_zero()) {
            objections.error("outage", "the job would give up while it connects", "write a time such as 30s, or 365d");
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Percent(pub f64);

text_schema!(Percent, "percentage", "string");

impl FromStr for Percent {
    type Err = String;

    /// The sign is required, since `0.5` could mean a half or a half percent.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let percent = number.filter(|number| (0.0..=100.0).contains(number)).map(Self);
        percent.ok_or_else(|| format!("`{text}` is not a percentage\nwrite it like 0.5% or 10%"))
    }
}
