//! Which rows and columns are read, in what order, and the SQL for a range of them.
//!
//! A place is the values that a row has in the columns of the order, or in the first few. An empty one bounds nothing.

use anyhow::{Context, Result, ensure};
use weirgate_core::{Text, Value};

use super::row_limit::RowLimit;
use super::settings::SqlInSettings;
use crate::column::{self, Column, Kind, Table};
use crate::drivers::Database;
use crate::stable_hash;
use crate::statement::{Dialect, Statement};

#[derive(Clone)]
pub struct Selection {
    dialect: Dialect,
    from: String,
    /// The user's own query, where nothing need be added to it. MariaDB would drop the ORDER BY of an inner one.
    verbatim: Option<String>,
    conditions: Vec<String>,
    /// Those that are fetched. Records get the first `shown`, and the rest serve only the order.
    columns: Vec<Text>,
    pub shown: usize,
    pub limit: RowLimit,
    /// Indices into `columns`: the cursor, then the key.
    pub order: Vec<usize>,
    key: Vec<usize>,
    pub cursor_may_be_null: bool,
    /// The database sees to it that no two rows have the same place.
    pub is_unique: bool,
    /// A row that comes again at a known place is the same row.
    pub trusts_place: bool,
    /// A stored position means nothing where this differs.
    pub fingerprint: u64,
    pub estimate: Option<u64>,
}

impl Selection {
    pub fn of(settings: &SqlInSettings, database: &mut Database) -> Result<Self> {
        let (dialect, query) = (database.dialect, settings.query().unwrap_or_default());
        let (from, mut table) = match &settings.table {
            Some(name) => (name.quoted(dialect), database.table(name)?),
            None => {
                (format!("({query}\n) AS q"), Table { columns: database.driver()?.columns(query)?, ..Table::default() })
            }
        };
        ensure!(!table.columns.is_empty(), "the query gives no columns");
        let find_all =
            |names: &[Text]| names.iter().map(|name| column::find(&table.columns, name)).collect::<Result<Vec<_>>>();
        let (mut fetched, given_key) = (find_all(&settings.columns)?, find_all(&settings.key)?);
        if fetched.is_empty() {
            fetched.extend(0..table.columns.len());
        }
        let cursor = find_all(settings.cursor.as_slice())?.pop();
        let is_usable =
            |key: &Vec<usize>| key.iter().all(|at| table.columns[*at].is_ordered && !table.columns[*at].may_be_null);
        let mut unique: Vec<_> = table.keys.iter().filter_map(|key| find_all(key).ok()).filter(is_usable).collect();
        if table.has_rowid {
            unique.push(vec![table.columns.len()]);
            table.columns.push(Column { may_be_null: false, ..Column::new("rowid", Kind::Integer) });
        }
        let key = if given_key.is_empty() { unique.first().cloned().unwrap_or_default() } else { given_key };
        let covers_a_key = |order: &[usize]| unique.iter().any(|key| key.iter().all(|at| order.contains(at)));
        let mut order = Vec::from_iter(cursor);
        if !covers_a_key(&order) {
            order.extend(key.iter().filter(|at| Some(**at) != cursor));
        }
        let (shown, is_unique) = (fetched.len(), covers_a_key(&order));
        for at in order.iter().chain(&key) {
            let column = &table.columns[*at];
            ensure!(
                column.is_ordered,
                "`{}` cannot be a key or a cursor, as its type does not compare as it sorts",
                column.name
            );
            if !fetched.contains(at) {
                fetched.push(*at);
            }
        }
        let name = |at: &usize| table.columns[*at].name.clone();
        let index = |at: &usize| fetched.iter().position(|it| it == at).expect("it was just added");
        let columns: Vec<_> = fetched.iter().map(name).collect();
        let twice = columns.iter().enumerate().find(|(at, name)| columns[..*at].contains(name));
        twice.map_or(Ok(()), |(_, name)| Err(anyhow::anyhow!("two columns are named `{name}`; rename one with AS")))?;
        // A cursor outlives a change of the condition, since starting over would repeat all rows.
        let narrowing = cursor.is_none().then_some((query, &settings.condition));
        let is_narrowed = settings.condition.is_some() || !settings.columns.is_empty();
        let verbatim = settings.query().filter(|_| !is_narrowed && order.is_empty()).map(String::from);
        let (places, key_places) = (Vec::from_iter(order.iter().map(index)), Vec::from_iter(key.iter().map(index)));
        let limit = match verbatim {
            Some(_) => RowLimit::unguarded(settings.max_row),
            None => {
                let columns = Vec::from_iter(fetched.iter().map(|at| &table.columns[*at]));
                RowLimit::guarding(settings.max_row, dialect, &columns, &[&places[..], &key_places].concat())
            }
        };
        let selection = Self {
            dialect,
            from,
            verbatim,
            conditions: settings.condition.iter().map(|condition| format!("({condition}\n)")).collect(),
            columns,
            shown,
            limit,
            order: places,
            key: key_places,
            cursor_may_be_null: cursor.is_some_and(|at| table.columns[at].may_be_null),
            is_unique,
            trusts_place: is_unique || cursor.is_some() && !key.is_empty(),
            fingerprint: stable_hash(&(
                settings.table.as_ref().map(ToString::to_string),
                Vec::from_iter(order.iter().map(name)),
                narrowing,
            )),
            estimate: table.rows.filter(|_| settings.condition.is_none() && cursor.is_none()),
        };
        for at in key.iter().filter(|at| table.columns[**at].may_be_null) {
            let lacking = selection.meeting(format!("{} IS NULL", dialect.quote(&name(at)))).range("1", &[], &[]);
            let found = database.first_row(&lacking.then(" LIMIT 1")).context("cannot check the key")?;
            ensure!(found.is_none(), "`{}` cannot be a key, since it is NULL in a row", name(at));
        }
        Ok(selection)
    }

    fn meeting(&self, condition: String) -> Self {
        Self { conditions: [&self.conditions[..], &[condition]].concat(), ..self.clone() }
    }

    /// The rows that have a cursor, and those that have none, which go by their key alone.
    pub fn split_by_null(&self) -> [Self; 2] {
        let cursor = self.ordered(0);
        let without = self.meeting(format!("{cursor} IS NULL"));
        let key = Vec::from_iter(self.key.iter().copied().filter(|at| *at != self.order[0]));
        [self.meeting(format!("{cursor} IS NOT NULL")), Self { order: key, ..without }]
    }

    /// The quoted name of this column of the order.
    pub fn ordered(&self, at: usize) -> String {
        self.dialect.quote(&self.columns[self.order[at]])
    }

    /// The columns of the order, each followed by `suffix`.
    pub fn order_list(&self, suffix: &str) -> String {
        Vec::from_iter((0..self.order.len()).map(|at| self.ordered(at) + suffix)).join(", ")
    }

    /// Selects `list` from the rows beyond `floor`, up to and including `until`.
    pub fn range(&self, list: &str, floor: &[Value], until: &[Value]) -> Statement {
        let conditions = if self.conditions.is_empty() { "1 = 1".into() } else { self.conditions.join(" AND ") };
        let statement = Statement::new(self.dialect, format!("SELECT {list} FROM {} WHERE {conditions}", self.from));
        self.bound(self.bound(statement, floor, ">", ">"), until, "<", "<=")
    }

    /// Spelt out, since MariaDB uses no index to compare rows.
    fn bound(&self, mut statement: Statement, place: &[Value], beyond: &str, last: &str) -> Statement {
        let Some((end, leading)) = place.split_last() else { return statement };
        statement = statement.then(" AND ");
        for (at, value) in leading.iter().enumerate() {
            let name = self.ordered(at);
            statement = statement.then(&format!("{name} {beyond}= ")).bind(value.clone());
            statement = statement.then(&format!(" AND ({name} {beyond} ")).bind(value.clone()).then(" OR ");
        }
        let name = self.ordered(leading.len());
        statement.then(&format!("{name} {last} ")).bind(end.clone()).then(&")".repeat(leading.len()))
    }

    pub fn rows(&self, floor: &[Value], until: &[Value]) -> Statement {
        let range = self.range(&self.limit.list, floor, until);
        match (&self.verbatim, self.order.is_empty()) {
            (Some(query), _) => Statement::new(self.dialect, query),
            (None, true) => range,
            (None, false) => range.then(&format!(" ORDER BY {}", self.order_list(""))),
        }
    }

    /// Selects the place of the row that has so many after it in the range.
    pub fn place_from_end(&self, rows: u64, floor: &[Value], until: &[Value]) -> Statement {
        let order = format!(" ORDER BY {} LIMIT 1 OFFSET {rows}", self.order_list(" DESC"));
        self.range(&self.order_list(""), floor, until).then(&order)
    }
}
