//! Reads rows on a thread, which hands over batches together with the position after them. Both commit at once.

mod follow;
mod lane;
mod outlet;
mod poller;
mod row_limit;
mod selection;
mod settings;
mod whole;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use weirgate_core::record::PARTIAL;
use weirgate_core::{Map, Port, Progress, RunId, Session, Source, Text, Value};
use weirgate_processors::schedule::Ticker;

use self::outlet::{News, Outlet};
use self::poller::Poller;
use self::row_limit::Read;
use self::settings::SqlInSettings;
use crate::worker::{Worker, panicked};

/// The sources that are in a poll. One that fails there is opened anew, and must not wait for its next turn.
#[derive(Default)]
struct Polling(RefCell<HashSet<(u64, Text)>>);

pub struct SqlIn {
    origin: String,
    attributes: Map,
    /// A job has none.
    ticker: Option<Ticker>,
    polling: Rc<Polling>,
    name: (u64, Text),
    is_due: bool,
    is_reading: bool,
    polls: mpsc::Sender<()>,
    news: UnboundedReceiver<News>,
    _worker: Worker,
}

impl SqlIn {
    fn receive(&self, Read { fields, refusal }: Read, session: &mut Session) {
        let mut record = session.receive(&self.origin, Value::Map(fields), self.attributes.clone());
        let Some(reason) = refusal else { return session.emit(record, Port::SUCCESS) };
        record.attributes.insert(PARTIAL, true);
        session.fail(record, reason);
    }
}

impl Source for SqlIn {
    type Settings = SqlInSettings;

    fn open(settings: Arc<SqlInSettings>, session: &Session) -> Result<Self> {
        let (context, stored) = (session.context(), lane::stored(session.state()));
        let (RunId(run), polling) = (context.run, context.pool::<Polling>());
        let name = (run, context.name.clone());
        let is_unfinished = polling.0.borrow().contains(&name) || settings.cursor.is_none() && !stored.is_empty();
        // The first tick of a period comes at once anyway.
        let is_due = is_unfinished && settings.every.is_none();
        let ticker = settings.when().is_set().then(|| settings.when().ticker()).transpose()?;
        let table = settings.table.as_ref().map(ToString::to_string);
        let origin = format!("{} {}", settings.connection, table.as_deref().unwrap_or("query"));
        let ((polls, asked), (teller, news)) = (mpsc::channel(), unbounded_channel());
        let (outlet, monitor) = (Outlet::new(teller, context.batch), context.monitor.clone());
        let worker =
            Worker::spawn("sql_in", move |stop| Poller::new(settings, stored, outlet, monitor, stop).serve(&asked))?;
        let attributes = table.into_iter().map(|table| ("table", table)).collect();
        Ok(Self { origin, attributes, ticker, polling, name, is_due, is_reading: false, polls, news, _worker: worker })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        if !self.is_reading {
            if let Some(ticker) = self.ticker.as_mut().filter(|_| !self.is_due) {
                ticker.tick(session).await?;
            }
            self.polling.0.borrow_mut().insert(self.name.clone());
            (self.is_due, self.is_reading) = (false, true);
            _ = self.polls.send(());
        }
        while !session.is_full() {
            match self.news.recv().await.ok_or_else(panicked)? {
                News::Page { rows, key, position, receipt, is_full } => {
                    rows.into_iter().for_each(|row| self.receive(row, session));
                    session.set_state(&key, position);
                    // The end of a poll may follow any other page, and shares its commit.
                    if is_full {
                        session.after_commit(move || drop(receipt));
                        break;
                    }
                }
                News::Position(key, Some(position)) => session.set_state(&key, position),
                News::Position(key, None) => session.remove_state(&key),
                News::Pause => break,
                News::Failed(error) => return Err(error),
                News::Done => {
                    self.polling.0.borrow_mut().remove(&self.name);
                    self.is_reading = false;
                    return Ok(if self.ticker.is_some() { Progress::More } else { Progress::End });
                }
            }
        }
        Ok(Progress::More)
    }

    async fn close(self) {
        self.polling.0.borrow_mut().remove(&self.name);
    }
}
