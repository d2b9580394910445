use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Description, Objections};
use weirgate_core::{ByteSize, Settings, Text};

use crate::Connection;
use crate::statement::TableName;

/// Writes each record as a row in SQLite, PostgreSQL or MySQL, a field to the column of its name. A row that the
/// database refuses fails; an outage is waited out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlOutSettings {
    pub connection: Connection,
    /// As `name` or `schema.name`. It must exist, or be made in `before`.
    pub table: TableName,
    /// What happens to a row whose key is taken.
    #[serde(default)]
    mode: Mode,
    /// With `upsert`: the columns of a unique index. By default the primary key.
    #[serde(default)]
    pub key: Vec<Text>,
    /// Writes only these fields. Without it, a field that has no column fails its record.
    #[serde(default)]
    pub columns: Vec<Text>,
    /// Statements that run once before a run's first row, and not again when it resumes.
    #[serde(default)]
    pub before: Vec<String>,
    /// Statements that run once when a job has written its last row.
    #[serde(default)]
    pub after: Vec<String>,
    /// The most rows in one transaction. It takes what is waiting, and never waits for more.
    #[serde(default = "default_rows")]
    pub batch_rows: NonZeroU16,
    /// The most bytes in one transaction.
    #[serde(default = "default_size")]
    pub batch_size: ByteSize,
    /// Notes each insert in the table `weirgate_marks`, in the same transaction, so that no crash repeats a row.
    #[serde(default = "yes")]
    exactly_once: bool,
}

fn default_rows() -> NonZeroU16 {
    const { NonZeroU16::new(4096).unwrap() }
}

fn default_size() -> ByteSize {
    ByteSize(4 << 20)
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// It fails.
    #[default]
    Insert,
    /// It updates the row that is there.
    Upsert,
}

impl SqlOutSettings {
    pub fn is_upsert(&self) -> bool {
        self.mode == Mode::Upsert
    }

    /// An upsert may be repeated.
    pub fn marks_rows(&self) -> bool {
        self.exactly_once && !self.is_upsert()
    }

    pub fn has_statements(&self) -> bool {
        !self.before.is_empty() || !self.after.is_empty()
    }
}

impl Settings for SqlOutSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check_under("connection", objections);
        if !self.key.is_empty() && !self.is_upsert() {
            objections.error("key", "`key` has no effect on an insert", "add `mode: upsert`, or remove `key`");
        }
    }

    fn describe(&self) -> Description {
        Description { needs_stored_records: self.marks_rows(), ..Description::default() }
    }
}
