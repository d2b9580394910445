//! Writes rows on a thread. Parcels wait there in order, so the next transaction is ready when one commits.

mod marks;
mod rows;
mod settings;
mod writer;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use tokio::sync::oneshot;
use weirgate_core::{Context, Parcel, Sink, Text};

use self::settings::SqlOutSettings;
use self::writer::{Order, Writer};
use crate::worker::{Worker, panicked};

pub struct SqlOut {
    destination: Text,
    orders: mpsc::Sender<Order>,
    /// Until a parcel has been written, each is waited for. So the pauses between failed attempts grow.
    has_written: bool,
    /// Why a parcel that was not waited for came back.
    failure: Rc<RefCell<Option<anyhow::Error>>>,
    _worker: Worker,
}

impl Sink for SqlOut {
    type Settings = SqlOutSettings;

    fn open(settings: Arc<SqlOutSettings>, context: &Context) -> Result<Self> {
        let destination = format!("{} {}", settings.connection, settings.table).into();
        let ((orders, inbox), context) = (mpsc::channel(), context.clone());
        let worker = Worker::spawn("sql_out", move |stop| Writer::new(settings, &context, stop).serve(&inbox))?;
        Ok(Self { destination, orders, has_written: false, failure: Rc::default(), _worker: worker })
    }

    fn destination(&self) -> Text {
        self.destination.clone()
    }

    async fn ready(&mut self) -> Result<usize> {
        self.failure.take().map_or(Ok(usize::MAX), Err)
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        _ = self.orders.send(Order::Write { first: parcel.first_offset(), records: parcel.records().to_vec(), reply });
        let settled = async move {
            let (outcomes, result) = replied.await.map_err(|_| panicked())?;
            parcel.conclude(outcomes, result.is_ok());
            result
        };
        if !std::mem::replace(&mut self.has_written, true) {
            return settled.await;
        }
        let failure = self.failure.clone();
        tokio::task::spawn_local(async move {
            if let Err(error) = settled.await {
                failure.borrow_mut().get_or_insert(error);
            }
        });
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        _ = self.orders.send(Order::Finish(reply));
        replied.await.map_err(|_| panicked())?
    }
}
