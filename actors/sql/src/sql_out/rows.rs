//! Matches a record's fields with a table's columns.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use weirgate_core::{Content, Map, Record, Text, Value, json};

use super::settings::SqlOutSettings;
use crate::column::{self, Kind, Table};
use crate::drivers::{Database, Insert};
use crate::statement::Dialect;

const MAX_JSON: u64 = 16 << 20;

/// How the records that have certain fields, in a certain order, are written.
pub struct Shape {
    names: Vec<Text>,
    /// For each of the insert's columns.
    kinds: Vec<Kind>,
    pub insert: Insert,
}

pub struct Target {
    settings: Arc<SqlOutSettings>,
    dialect: Dialect,
    table: Table,
    key: Vec<Text>,
    /// The columns that the user has chosen. Empty if none were.
    chosen: Vec<usize>,
    recent: Vec<Rc<Shape>>,
}

impl Target {
    pub fn of(settings: &Arc<SqlOutSettings>, database: &mut Database) -> Result<Self> {
        let (name, table) = (&settings.table, database.table(&settings.table)?);
        let find_all =
            |names: &[Text]| names.iter().map(|it| column::find(&table.columns, it)).collect::<Result<Vec<_>>>();
        let mut key: Vec<_> = find_all(&settings.key)?.into_iter().map(|at| table.columns[at].name.clone()).collect();
        if settings.is_upsert() && key.is_empty() {
            key = table
                .keys
                .first()
                .with_context(|| format!("an upsert needs a primary key or a unique index on `{name}`"))?
                .clone();
        }
        let is_indexed = |index: &Vec<Text>| index.len() == key.len() && index.iter().all(|it| key.contains(it));
        // The others refuse the statement themselves.
        ensure!(
            key.is_empty() || database.dialect != Dialect::Mysql || table.keys.iter().any(is_indexed),
            "`{name}` has no unique index on {}",
            key.join(", ")
        );
        ensure!(
            table.has_transactions || !settings.marks_rows(),
            "`{name}` has no transactions, so a crash could repeat rows; make it InnoDB, or set `exactly_once: false`"
        );
        let chosen = find_all(&settings.columns)?;
        Ok(Self { settings: settings.clone(), dialect: database.dialect, table, key, chosen, recent: Vec::new() })
    }

    pub fn has_transactions(&self) -> bool {
        self.table.has_transactions
    }

    /// An error says why the record can never be written.
    pub fn row(&mut self, record: &Record) -> Result<(Rc<Shape>, Map), String> {
        let parsed = match &record.content {
            Content::Value(value) => value.clone(),
            unparsed => json::parse(&unparsed.to_bytes(MAX_JSON).map_err(|error| error.to_string())?)?,
        };
        let Value::Map(mut row) = parsed else {
            return Err(format!("a row needs fields, and this is {}", parsed.kind()));
        };
        let shape = self.shape(&row)?;
        for (field, kind) in shape.insert.fields.iter().zip(&shape.kinds) {
            let (name, fitted) = (&shape.names[*field], kind.fit(&row.entries()[*field].1, self.dialect));
            if let Some(value) = fitted.map_err(|reason| format!("column `{name}`: {reason}"))? {
                row.insert(name, value);
            }
        }
        Ok((shape, row))
    }

    fn shape(&mut self, row: &Map) -> Result<Rc<Shape>, String> {
        const REMEMBERED: usize = 16;
        let names = row.entries().iter().map(|(name, _)| name);
        if let Some(shape) = self.recent.iter().find(|shape| names.clone().eq(&shape.names)) {
            return Ok(shape.clone());
        }
        let (mut columns, mut kinds, mut fields) = (Vec::<Text>::new(), Vec::new(), Vec::new());
        for (field, name) in names.clone().enumerate() {
            let column = match column::position(&self.table.columns, name) {
                Some(at) if self.chosen.is_empty() || self.chosen.contains(&at) => &self.table.columns[at],
                None if self.chosen.is_empty() => {
                    return Err(format!(
                        "`{}` has no column `{name}`; add one, or list `columns`",
                        self.settings.table
                    ));
                }
                _ => continue,
            };
            if columns.contains(&column.name) {
                return Err(format!("two fields are meant for the column `{}`", column.name));
            } else if !column.is_generated {
                columns.push(column.name.clone());
                kinds.push(column.kind);
                fields.push(field);
            }
        }
        if let Some(lacking) = self.key.iter().find(|name| !columns.contains(name)) {
            return Err(format!("the record has no `{lacking}`, which is part of the key"));
        } else if columns.is_empty() {
            return Err("the record has no field to write".into());
        }
        let (table, key) = (self.settings.table.quoted(self.dialect), self.key.clone());
        let insert = Insert { table, columns, fields, key, takes_copy: self.table.takes_copy };
        let shape = Rc::new(Shape { names: names.cloned().collect(), kinds, insert });
        self.recent.truncate(REMEMBERED - 1);
        self.recent.insert(0, shape.clone());
        Ok(shape)
    }
}
