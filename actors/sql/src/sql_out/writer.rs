//! The writing thread. It keeps the order of records, and after an outage writes nothing more.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use tokio::sync::oneshot;
use weirgate_core::stored::{self, Writing};
use weirgate_core::{Clock, Context, Map, Monitor, Outcome, Record, RecordId, Value};

use super::marks::Marks;
use super::rows::{Shape, Target};
use super::settings::SqlOutSettings;
use crate::drivers::{Database, Insert, Purpose, Refused};
use crate::stable_hash;
use crate::statement::Dialect;
use crate::worker::Stop;

/// Before a record fails for not fitting the table, that is looked at again, unless it just was.
const TARGET_SHELF_LIFE: Duration = Duration::from_millis(100);

/// After an error, the records that have no outcome are sent again.
type Reply = (Vec<Option<Outcome>>, Result<()>);

pub enum Order {
    Write { first: u64, records: Vec<Record>, reply: oneshot::Sender<Reply> },
    Finish(oneshot::Sender<Result<()>>),
}

/// A record that is ready to be written.
struct Pending {
    /// Among the records of this turn.
    index: usize,
    offset: u64,
    id: RecordId,
    shape: Rc<Shape>,
    row: Map,
}

pub struct Writer {
    settings: Arc<SqlOutSettings>,
    database: Database,
    /// Names this sink and run in the marks.
    name: u64,
    marks: Option<Marks>,
    target: Option<(Target, Instant)>,
    /// What ended the writing.
    outage: Option<String>,
    clock: Clock,
    monitor: Monitor,
}

impl Writer {
    pub fn new(settings: Arc<SqlOutSettings>, context: &Context, stop: Stop) -> Self {
        Self {
            database: Database::new(Arc::new(settings.connection.clone()), Purpose::Writing, stop),
            name: stable_hash(&(context.run.0, &context.device.id, &context.name, &settings.table.name)),
            settings,
            marks: None,
            target: None,
            outage: None,
            clock: context.clock.clone(),
            monitor: context.monitor.clone(),
        }
    }

    /// Each turn takes all the parcels that are waiting.
    pub fn serve(mut self, orders: &mpsc::Receiver<Order>) {
        while let Ok(order) = orders.recv() {
            let (mut records, mut replies) = (Vec::new(), Vec::new());
            for order in [order].into_iter().chain(orders.try_iter()) {
                match order {
                    Order::Write { first, records: more, reply } => {
                        replies.push((more.len(), reply));
                        records.extend((first..).zip(more));
                    }
                    // It comes only when every parcel has its outcome.
                    Order::Finish(reply) => _ = reply.send(self.finish()),
                }
            }
            let mut outcomes = vec![None; records.len()];
            if self.outage.is_none() && !records.is_empty() {
                self.outage = self.write(&records, &mut outcomes).err().map(|error| format!("{error:#}"));
            }
            let mut outcomes = outcomes.into_iter();
            for (count, reply) in replies {
                let result = self.outage.clone().map_or(Ok(()), |outage| Err(anyhow!(outage)));
                _ = reply.send((outcomes.by_ref().take(count).collect(), result));
            }
        }
    }

    fn begin(&mut self) -> Result<()> {
        let settings = &self.settings;
        if self.marks.is_none() && (settings.marks_rows() || settings.has_statements()) {
            let mut marks = Marks::load(&mut self.database, &settings.table, self.name)?;
            if settings.has_statements() {
                marks.begin(&mut self.database, &settings.before)?;
            }
            self.marks = Some(marks);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.begin()?;
        let Some(marks) = &mut self.marks else { return Ok(()) };
        marks.finish(&mut self.database, &self.settings.after, self.clock.now())
    }

    fn write(&mut self, records: &[(u64, Record)], outcomes: &mut [Option<Outcome>]) -> Result<()> {
        self.begin()?;
        self.marks.iter_mut().try_for_each(|marks| marks.reopen(&mut self.database))?;
        let (mut batch, mut bytes) = (Vec::with_capacity(records.len()), 0);
        let most_rows = if self.target(Duration::MAX)?.has_transactions() { self.settings.batch_rows.get() } else { 1 };
        for (index, (offset, record)) in records.iter().enumerate() {
            if self.marks.as_ref().is_some_and(|marks| marks.has(*offset, record.id)) {
                self.monitor.count("already_written", 1);
                outcomes[index] = Some(Outcome::Delivered);
                continue;
            }
            let row = match self.target(Duration::MAX)?.row(record) {
                Err(_) => self.target(TARGET_SHELF_LIFE)?.row(record),
                fitting => fitting,
            };
            let (shape, row) = match row {
                Ok(row) => row,
                Err(reason) => {
                    outcomes[index] = Some(Outcome::Failed(reason));
                    continue;
                }
            };
            let size = row.size() as u64;
            if !batch.is_empty() && (batch.len() == usize::from(most_rows) || bytes + size > self.settings.batch_size.0)
            {
                self.write_or_divide(&batch, outcomes)?;
                batch.clear();
                bytes = 0;
            }
            batch.push(Pending { index, offset: *offset, id: record.id, shape, row });
            bytes += size;
        }
        if batch.is_empty() { Ok(()) } else { self.write_or_divide(&batch, outcomes) }
    }

    /// As it was no longer ago than `age`.
    fn target(&mut self, age: Duration) -> Result<&mut Target> {
        self.target.take_if(|(_, seen)| age < Duration::MAX && seen.elapsed() > age);
        let (target, _) = match &mut self.target {
            Some(known) => known,
            unknown => unknown.insert((Target::of(&self.settings, &mut self.database)?, Instant::now())),
        };
        Ok(target)
    }

    /// A batch that is refused is tried again in halves, down to the single rows that are to blame.
    fn write_or_divide(&mut self, batch: &[Pending], outcomes: &mut [Option<Outcome>]) -> Result<()> {
        let Err(error) = self.commit(batch) else {
            batch.iter().for_each(|written| outcomes[written.index] = Some(Outcome::Delivered));
            return Ok(());
        };
        let Refused(reason) = error.downcast().with_context(|| format!("cannot write to `{}`", self.settings.table))?;
        if let [dirty] = batch {
            outcomes[dirty.index] = Some(Outcome::Failed(reason));
            return Ok(());
        }
        let (first, second) = batch.split_at(batch.len() / 2);
        self.write_or_divide(first, outcomes)?;
        self.write_or_divide(second, outcomes)
    }

    fn commit(&mut self, batch: &[Pending]) -> Result<()> {
        let marks = self.marks.as_mut().filter(|_| self.settings.marks_rows());
        self.database.transaction(|database| {
            if let Some(marks) = &marks {
                marks.add(database, batch.iter().map(|pending| (pending.offset, pending.id)))?;
            }
            for alike in batch.chunk_by(|one, next| Rc::ptr_eq(&one.shape, &next.shape)) {
                let (insert, mut rows) = (&alike[0].shape.insert, Vec::from_iter(alike.iter().map(|it| &it.row)));
                if database.dialect == Dialect::Postgres && !insert.key.is_empty() {
                    keep_last_of_each_key(insert, &mut rows);
                }
                database.driver()?.insert(insert, &rows)?;
            }
            Ok(())
        })?;
        marks.into_iter().for_each(|marks| marks.count(batch.len() as u64));
        Ok(())
    }
}

/// PostgreSQL refuses a statement that changes a row twice.
fn keep_last_of_each_key(insert: &Insert, rows: &mut Vec<&Map>) {
    let keyed = insert.columns.iter().zip(&insert.fields).filter(|(name, _)| insert.key.contains(name));
    let (fields, mut seen) = (Vec::from_iter(keyed.map(|(_, field)| *field)), HashSet::new());
    rows.reverse();
    rows.retain(|row| {
        let key = Vec::from_iter(fields.iter().map(|field| Writing(&row.entries()[*field].1)));
        // NULL equals nothing, not even NULL.
        key.iter().any(|Writing(value)| **value == Value::Null) || seen.insert(stored::write(Vec::new(), &key))
    });
    rows.reverse();
}
