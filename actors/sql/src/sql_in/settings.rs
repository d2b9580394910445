use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Period, Settings, Text};
use weirgate_processors::schedule::When;

use crate::Connection;
use crate::statement::TableName;

const MAX_CHANNELS: u8 = 16;

/// Reads a table or a query from SQLite, PostgreSQL or MySQL, a record a row. It ends unless it has `every` or `cron`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlInSettings {
    pub connection: Connection,
    /// A table or a view, as `name` or `schema.name`. It is the records' `attr.table`.
    pub table: Option<TableName>,
    /// A SELECT statement, instead of `table`.
    query: Option<String>,
    /// The columns to read. By default all.
    #[serde(default)]
    pub columns: Vec<Text>,
    /// A condition in SQL that rows must meet.
    #[serde(rename = "where")]
    pub condition: Option<String>,
    /// A column that grows as rows are added or changed. Each poll or run then reads only what is new.
    pub cursor: Option<Text>,
    /// The columns that tell rows apart, by which a read resumes and is split. By default the table's primary key.
    #[serde(default)]
    pub key: Vec<Text>,
    /// With `cursor`: how long after a row an older one may still turn up, beyond open transactions, which are always
    /// waited for. The default is 10 seconds.
    grace: Option<Period>,
    /// Splits the key's range among this many connections and threads. Rows then keep no order.
    channels: Option<NonZeroU8>,
    /// A row with more text and bytes than this becomes a dead letter that holds its small values.
    #[serde(default = "default_max_row")]
    pub max_row: ByteSize,
    /// The time between polls. The first comes at once.
    pub every: Option<Period>,
    /// A schedule such as `*/5 * * * *`, instead of `every`.
    cron: Option<String>,
    /// The time zone of `cron`, such as `Europe/Berlin`. By default UTC.
    time_zone: Option<String>,
}

fn default_max_row() -> ByteSize {
    ByteSize(8 << 20)
}

impl SqlInSettings {
    pub fn when(&self) -> When<'_> {
        When(self.every, &self.cron, &self.time_zone)
    }

    pub fn query(&self) -> Option<&str> {
        Some(self.query.as_ref()?.trim_end_matches(|letter: char| letter == ';' || letter.is_whitespace()))
    }

    pub fn grace(&self) -> Period {
        self.grace.unwrap_or(Period::seconds(10))
    }

    pub fn channels(&self) -> u8 {
        self.channels.map_or(1, NonZeroU8::get)
    }
}

impl Settings for SqlInSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check_under("connection", objections);
        self.when().check(objections);
        match (&self.table, self.query()) {
            (None, None) => objections.error("", "nothing says what to read", "add `table` or `query`"),
            (Some(_), Some(_)) => objections.error("query", "`table` and `query` are both set", "remove one of them"),
            (None, Some("")) => objections.error("query", "the query is empty", "write a SELECT statement"),
            (None, Some(_)) if self.channels() > 1 && self.key.is_empty() => {
                objections.error("channels", "nothing says how to split the query", "add `key`");
            }
            _ => {}
        }
        let condition = self.condition.as_deref().unwrap_or_default().trim();
        if condition.ends_with(';')
            || condition.split_whitespace().next().is_some_and(|it| it.eq_ignore_ascii_case("where"))
        {
            objections.error("where", "this is more than a condition", "leave out `WHERE` and `;`");
        }
        if self.channels() > MAX_CHANNELS {
            objections.error("channels", format!("the limit is {MAX_CHANNELS}"), "one for each core is enough");
        }
        if self.cursor.is_some() && self.channels() > 1 {
            objections.error("channels", "rows are read in the order of `cursor`", "remove `channels` or `cursor`");
        }
        if self.cursor.is_none() && self.grace.is_some() {
            objections.error("grace", "`grace` has no effect without `cursor`", "remove it");
        }
    }

    fn describe(&self) -> Description {
        let (finite, starts_over) = (!self.when().is_set(), self.cursor.is_none());
        Description {
            emits: Emits::Parsed,
            finite,
            starts_over: finite && starts_over,
            runs_once: true,
            ..Description::default()
        }
    }
}
