#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Objections, suggest};
use weirgate_core::{ByteSize, Content, FilePath, Importer, Map, Port, Record, Session, Settings, Transform, Value};

use super::field_path::FieldPath;
use super::split::MAX_PART;
use super::stateful::Key;
use crate::formats::charset::Charset;
use crate::formats::csv::{Totals, with_csv_settings};
use crate::formats::parts::Input;

/// The table is held in memory, where it takes several times its size.
const MAX_TABLE: ByteSize = ByteSize(8 << 20);
/// While records come, the file is looked at this often.
const RECHECK: Duration = Duration::from_secs(1);
const BETWEEN_PARTS: &str = "\u{1f}";

with_csv_settings! {
    /// Adds the cells of a CSV table's matching row to each record. The table is read again when its file changes.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct LookupSettings {
        /// The CSV file. It travels with a pushed flow.
        table: FilePath,
        /// What to look up, such as `device` or `[site, attr.unit]`. It is compared as text.
        key: Key,
        /// The column to look in, for each part of `key`. By default the one of the same name.
        #[serde(default)]
        column: Vec<String>,
        /// The columns to add. By default all the others. A field of the same name is replaced.
        #[serde(default)]
        fields: Vec<String>,
        /// Puts the cells inside this field.
        into: Option<FieldPath>,
        /// Adds the cells as attributes, which leaves the content as it is.
        #[serde(default)]
        as_attributes: bool,
        /// What becomes of a record that matches no row.
        #[serde(default)]
        missing: Missing,
        /// The encoding of a table that has no byte-order mark, such as `windows-1252`. By default UTF-8.
        encoding: Option<Charset>,
    }
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Missing {
    /// It goes to `failure`, and can be retried once the table has its row.
    #[default]
    Fail,
    /// It goes on unchanged.
    Pass,
    /// It is dropped.
    Drop,
}

impl Settings for LookupSettings {
    fn check(&self, objections: &mut Objections) {
        if !self.column.is_empty() && self.column.len() != self.key.names().count() {
            objections.error(
                "column",
                "`column` and `key` differ in length",
                "name one column for each part of the key",
            );
        }
        if self.as_attributes && self.into.is_some() {
            objections.error("into", "`into` has no effect with `as_attributes`", "remove one of them");
        }
    }
}

type Rows = HashMap<String, Map>;

/// Differs whenever the file has been written or replaced.
type Version = Option<(u64, u64, i64, i64)>;

impl LookupSettings {
    fn version(&self) -> Version {
        fs::metadata(&self.table).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    }

    fn load(&self, importer: &Importer) -> Result<Rows> {
        self.read(importer).with_context(|| format!("cannot use the table {}", self.table.display()))
    }

    fn read(&self, importer: &Importer) -> Result<Rows> {
        let (text, mut options) = (super::read_file(&self.table, MAX_TABLE)?, self.csv());
        let columns =
            if self.column.is_empty() { self.key.names().map(String::from).collect() } else { self.column.clone() };
        options.text_fields.extend(columns.clone());
        // Nothing adds these rows up, so a total or a note is only a key that no record has.
        options.totals.get_or_insert(Totals::Keep);
        let mut rows = Rows::new();
        for row in
            Input::open(&text.into(), &Map::default(), MAX_PART, importer, self.encoding)?.rows(Arc::new(options))
        {
            let row = row?;
            let Content::Value(Value::Map(mut cells)) = row.content else { bail!(row.failure.unwrap_or_default()) };
            if let Some(absent) = columns.iter().chain(&self.fields).find(|name| cells.get(name).is_none()) {
                let names = cells.entries().iter().map(|(name, _)| name.as_str());
                bail!("it has no column `{absent}`; {}", suggest(absent, names));
            }
            let mut key = String::new();
            columns.iter().for_each(|column| write_part(cells.get(column).unwrap_or(&Value::Null), &mut key));
            match self.fields.as_slice() {
                [] => columns.iter().for_each(|column| drop(cells.remove(column))),
                fields => cells = fields.iter().filter_map(|name| Some((name, cells.get(name)?.clone()))).collect(),
            }
            // A row with no key, such as a note, can match nothing.
            if !shown(&key).is_empty() && rows.insert(key.clone(), cells.clone()).is_some_and(|other| other != cells) {
                bail!("two rows have the key `{}`", shown(&key));
            }
        }
        ensure!(!rows.is_empty(), "it has no rows");
        Ok(rows)
    }

    fn add(&self, cells: &Map, record: &mut Record) -> Result<(), String> {
        let fields = match &mut record.content {
            _ if self.as_attributes => &mut record.attributes,
            Content::Value(Value::Map(fields)) => fields,
            _ => return Err("the record has no fields to add to; `parse` it, or set `as_attributes`".into()),
        };
        match &self.into {
            Some(into) => into.insert(fields, cells.clone().into())?,
            None => cells.entries().iter().for_each(|(name, cell)| fields.insert(name, cell.clone())),
        }
        Ok(())
    }
}

fn write_part(part: &Value, key: &mut String) {
    match part {
        Value::Null => {}
        Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e15 => {
            Value::Int(*number as i64).write_text(key)
        }
        other => other.write_text(key),
    }
    key.push_str(BETWEEN_PARTS);
}

fn shown(key: &str) -> String {
    key.trim_end_matches(BETWEEN_PARTS).replace(BETWEEN_PARTS, ", ")
}

pub struct Lookup {
    settings: Arc<LookupSettings>,
    rows: Rows,
    version: Version,
    checked: Duration,
}

impl Transform for Lookup {
    type Settings = LookupSettings;

    fn open(settings: Arc<LookupSettings>, session: &Session) -> Result<Self> {
        let (version, context) = (settings.version(), session.context());
        Ok(Self { rows: settings.load(&context.importer)?, settings, version, checked: context.clock.steady() })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        self.refresh(session);
        let (settings, mut key) = (&self.settings, String::new());
        while let Some(mut record) = session.get() {
            key.clear();
            let written =
                settings.key.parts().try_for_each(|part| part.eval(&record).map(|part| write_part(&part, &mut key)));
            match (written.map(|()| self.rows.get(&key)), settings.missing) {
                (Ok(Some(cells)), _) => match settings.add(cells, &mut record) {
                    Ok(()) => {
                        session.modify(&mut record);
                        session.emit(record, Port::SUCCESS);
                    }
                    Err(reason) => session.fail(record, reason),
                },
                (Ok(None), Missing::Pass) => session.emit(record, Port::SUCCESS),
                (Ok(None), Missing::Drop) => session.remove(record, "not in the table"),
                (Ok(None), Missing::Fail) => {
                    session.fail(record, format!("the table has no row for `{:.80}`", shown(&key)))
                }
                (Err(reason), _) => session.fail(record, reason),
            }
        }
        Ok(())
    }
}

impl Lookup {
    /// A file that cannot be used leaves the last good table in place.
    fn refresh(&mut self, session: &Session) {
        let (context, now) = (session.context(), session.context().clock.steady());
        if now < self.checked + RECHECK {
            return;
        }
        self.checked = now;
        if std::mem::replace(&mut self.version, self.settings.version()) != self.version {
            let problem = self.settings.load(&context.importer).map(|rows| self.rows = rows).err();
            problem.iter().for_each(|problem| session.report(problem));
            context.monitor.set_problem(problem.map(|problem| format!("{problem:#}; the last good one is in use")));
        }
    }
}
