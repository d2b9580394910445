//! Reads files. A thread of its own does all the blocking work and hands over one batch at a time.
//!
//! - A batch holds its records together with the state that says they were read, so both commit or neither does.
//! - No byte is kept between turns: what is not a record yet is simply read again from the stored offset.
//! - A file is deleted or moved only after the commit of its record.

mod find;
mod frame;
mod input;
mod outbox;
mod reader;
mod rotation;
mod settings;
mod spool;
mod stored;
mod tail;
#[cfg(test)]
mod tests;
mod watch;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, Result, bail};
use tokio::sync::{mpsc, oneshot};
use weirgate_core::record::PARTIAL;
use weirgate_core::{Port, Progress, Session, Source};

use self::outbox::{Batch, Item, Outbox};
use self::settings::{FileInSettings, Format};
use self::spool::Spool;
use self::tail::Tail;
use self::watch::Watcher;

pub struct FileIn {
    batches: mpsc::Receiver<Batch>,
    /// The number of the last batch that is durable and asked to be told so.
    committed: Arc<AtomicU64>,
    /// A byte wakes the thread, and so does hanging up.
    bell: Rc<UnixStream>,
    thread_ended: oneshot::Receiver<()>,
}

impl Source for FileIn {
    type Settings = FileInSettings;

    fn open(settings: Arc<FileInSettings>, session: &Session) -> Result<Self> {
        let (context, state) = (session.context().clone(), session.state().clone());
        let (bell, far_end) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        let (sender, batches) = mpsc::channel(1);
        let (running, thread_ended) = oneshot::channel();
        let committed = Arc::<AtomicU64>::default();
        let outbox = Outbox::new(sender, committed.clone(), &context, settings.follow);
        let work = move || {
            let watcher = Watcher::new(far_end, &settings, &context.monitor);
            match settings.format {
                Format::Whole => Spool::new(settings, context, state, watcher, outbox).run(),
                Format::Lines | Format::Csv => Tail::new(settings, context, state, watcher, outbox).run(),
            }
            drop(running);
        };
        std::thread::Builder::new().name("file_in".into()).spawn(work).context("cannot start a thread")?;
        Ok(Self { batches, committed, bell: Rc::new(bell), thread_ended })
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let Some(batch) = self.batches.recv().await else { bail!("the reading thread panicked") };
        for (label, items) in batch.files {
            for item in items {
                match item {
                    Item::Record(content) => {
                        let record = session.receive(&label.origin, content, label.attributes.clone());
                        session.emit(record, Port::SUCCESS);
                    }
                    Item::Failure(failure) => {
                        let mut record = session.receive(&label.origin, failure.content, label.attributes.clone());
                        if failure.is_partial {
                            record.attributes.insert(PARTIAL, true);
                        }
                        session.fail(record, failure.reason);
                    }
                }
            }
        }
        if let Some(expected) = batch.expected {
            session.context().monitor.expect(expected);
        }
        batch.counters.into_iter().for_each(|(name, more)| session.count(name, more));
        for (key, value) in batch.state {
            match value {
                Some(value) => session.set_state(&key, value),
                None => session.remove_state(&key),
            }
        }
        if let Some(number) = batch.receipt {
            let (committed, bell) = (self.committed.clone(), self.bell.clone());
            session.after_commit(move || {
                committed.store(number, Ordering::Release);
                _ = (&*bell).write(&[0]);
            });
        }
        Ok(batch.progress)
    }

    async fn close(mut self) {
        self.hang_up();
        _ = (&mut self.thread_ended).await;
    }
}

impl FileIn {
    fn hang_up(&mut self) {
        self.batches.close();
        _ = self.bell.shutdown(std::net::Shutdown::Both);
    }
}

impl Drop for FileIn {
    fn drop(&mut self) {
        self.hang_up();
    }
}
