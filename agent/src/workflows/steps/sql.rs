//! The step that runs an SQL statement.

use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{Map, Record, Settings, Value};
use weirgate_sql::Connection;

use super::preview_all;
use crate::workflows::runner::Attempt;
use crate::workflows::values::{Bindings, resolve_all};

/// Runs one statement. Its outputs are `rows`, `row` if there is a first, and `changed`, the number of rows changed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlStep {
    connection: Connection,
    /// The statement, with `:name` for each value.
    query: String,
    /// The values, which are bound and never become part of the statement.
    #[serde(default)]
    params: Bindings,
}

impl Settings for SqlStep {
    fn check(&self, objections: &mut Objections) {
        self.connection.check_under("connection", objections);
        // PostgreSQL writes nested arrays with the same braces.
        let is_value =
            |rest: &str| ["params", "steps", "run", "vars", "agent"].iter().any(|it| rest.trim().starts_with(it));
        if self.query.split("{{").skip(1).any(is_value) {
            let help = "write :name in it, and `params: { name: \"{{ … }}\" }` beside it";
            objections.error("query", "a statement is no template", help);
        }
    }
}

impl SqlStep {
    pub fn preview(&self, scope: &Record) -> Result<String, String> {
        let words: Vec<_> = self.query.split_whitespace().collect();
        Ok(format!("{} {}", words.join(" "), preview_all(&self.params, scope)?))
    }

    pub async fn run(&self, attempt: &Attempt, outputs: &mut Map) -> Result<()> {
        let params = resolve_all(&self.params, &attempt.scope).map_err(|why| anyhow!(why))?;
        let executed = weirgate_sql::execute(&self.connection, &self.query, &params).await?;
        outputs.insert("changed", executed.changed);
        executed.rows.first().into_iter().for_each(|row| outputs.insert("row", row.clone()));
        outputs.insert("rows", executed.rows.into_iter().map(Value::from).collect::<Vec<_>>());
        Ok(())
    }
}
