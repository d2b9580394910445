//! Frames that have arrived and wait, in bounded memory, for their source to take them.
//!
//! No sender here gets an acknowledgement. One that can be held back waits for room. What any other sends while there
//! is none is shed, as is all that is not stored when the source stops: both are counted and reported.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Notify;
use weirgate_core::record::PARTIAL;
use weirgate_core::{Clock, Content, Context, Map, Monitor, Port, Session, Timestamp};
use weirgate_net::Task;

use crate::framing::{Frame, Framer};

const MAX_BYTES: usize = 4 << 20;
const READ_BYTES: usize = 16 << 10;
const REPORT_EVERY: Duration = Duration::from_secs(5);

pub struct Arrival {
    pub frame: Frame,
    pub time: Timestamp,
    pub attributes: Map,
}

impl Arrival {
    fn size(&self) -> usize {
        size_of::<Self>() + self.frame.bytes.len()
    }
}

pub fn sent_by(sender: IpAddr) -> Map {
    Map::from_distinct(vec![("sender".into(), sender.to_canonical().to_string().into())])
}

#[derive(Default)]
struct Waiting {
    arrivals: VecDeque<Arrival>,
    bytes: usize,
}

/// The side that readers fill, from any thread.
pub struct Feeder {
    waiting: Mutex<Waiting>,
    arrived: Notify,
    room: Notify,
    /// Taken by the source, and not yet stored.
    taken: AtomicU64,
    unreported: AtomicU64,
    has_shed: Notify,
    pub clock: Clock,
    pub monitor: Monitor,
}

impl Feeder {
    /// For a sender that cannot be held back.
    pub fn offer(&self, arrival: Arrival) {
        if self.push(arrival).is_err() {
            self.shed(1);
        }
    }

    pub async fn put(&self, mut arrival: Arrival) {
        loop {
            let room = self.room.notified();
            match self.push(arrival) {
                Ok(()) => return,
                Err(refused) => arrival = refused,
            }
            room.await;
        }
    }

    /// Reads frames to the end of a stream. Those that are whole have been put by then; the rest is in `framer`.
    pub async fn pump(
        &self,
        mut stream: impl AsyncRead + Unpin,
        framer: &mut Framer,
        attributes: &Map,
    ) -> io::Result<()> {
        while stream.read_buf(framer.input(READ_BYTES)).await? > 0 {
            let time = self.clock.now();
            while let Some(frame) = framer.next() {
                self.put(Arrival { frame, time, attributes: attributes.clone() }).await;
            }
        }
        Ok(())
    }

    /// Reads a connection to its end. What is left when it breaks becomes a dead letter.
    pub async fn drain(&self, stream: impl AsyncRead + Unpin, mut framer: Framer, attributes: Map) -> io::Result<()> {
        let ending = self.pump(stream, &mut framer, &attributes).await;
        if let Some(mut frame) = framer.finish() {
            frame.fault = frame.fault.or(ending.as_ref().err().map(|error| format!("the connection broke: {error}")));
            self.put(Arrival { frame, time: self.clock.now(), attributes }).await;
        }
        ending
    }

    pub fn shed(&self, count: u64) {
        if count > 0 {
            self.monitor.count("shed", count);
            self.unreported.fetch_add(count, Relaxed);
            self.has_shed.notify_one();
        }
    }

    fn push(&self, arrival: Arrival) -> Result<(), Arrival> {
        let mut waiting = self.waiting();
        if waiting.bytes >= MAX_BYTES {
            return Err(arrival);
        }
        waiting.bytes += arrival.size();
        waiting.arrivals.push_back(arrival);
        if waiting.arrivals.len() == 1 {
            self.arrived.notify_one();
        }
        Ok(())
    }

    fn pop(&self) -> Option<Arrival> {
        let mut waiting = self.waiting();
        let Some(arrival) = waiting.arrivals.pop_front() else {
            waiting.arrivals.shrink_to(1024);
            return None;
        };
        waiting.bytes -= arrival.size();
        Some(arrival)
    }

    fn report_shed(&self, cause: &str) {
        match self.unreported.swap(0, Relaxed) {
            0 => {}
            count => self.monitor.report(format!("shed {count} messages {cause}")),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The source's side.
pub struct Intake {
    pub feeder: Arc<Feeder>,
    origin: String,
    _reporter: Task,
}

const TOO_FAST: &str = "that came faster than the flow could take them, from a sender that cannot be held back";

impl Intake {
    pub fn new(origin: String, context: &Context) -> Self {
        let (waiting, arrived, room, taken, unreported, has_shed) = Default::default();
        let (clock, monitor) = (context.clock.clone(), context.monitor.clone());
        let feeder = Arc::new(Feeder { waiting, arrived, room, taken, unreported, has_shed, clock, monitor });
        let watched = feeder.clone();
        let reporter = Task::spawn(async move {
            loop {
                watched.has_shed.notified().await;
                watched.report_shed(TOO_FAST);
                tokio::time::sleep(REPORT_EVERY).await;
            }
        });
        Self { feeder, origin, _reporter: reporter }
    }

    pub fn is_empty(&self) -> bool {
        self.feeder.waiting().arrivals.is_empty()
    }

    pub async fn wait(&self) {
        while self.is_empty() {
            self.feeder.arrived.notified().await;
        }
    }

    /// Waits for frames, and makes a batch of them as they are.
    pub async fn read(&self, session: &mut Session) {
        self.read_with(session, |bytes, _, _| bytes.into()).await;
    }

    /// `decode` gets each frame with its time of arrival and its attributes.
    pub async fn read_with(&self, session: &mut Session, mut decode: impl FnMut(Bytes, Timestamp, &Map) -> Content) {
        self.wait().await;
        let mut count = 0;
        while !session.is_full()
            && let Some(Arrival { frame, time, attributes }) = self.feeder.pop()
        {
            let content =
                if frame.fault.is_none() { decode(frame.bytes, time, &attributes) } else { frame.bytes.into() };
            let mut record = session.receive(&self.origin, content, attributes);
            record.time = time;
            count += 1;
            match frame.fault {
                None => session.emit(record, Port::SUCCESS),
                Some(fault) => {
                    record.attributes.insert(PARTIAL, true);
                    session.fail(record, fault);
                }
            }
        }
        self.feeder.room.notify_waiters();
        self.feeder.taken.fetch_add(count, Relaxed);
        let feeder = self.feeder.clone();
        session.tidy_after_commit(move || _ = feeder.taken.fetch_sub(count, Relaxed));
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.feeder.report_shed(TOO_FAST);
        let waiting = self.feeder.waiting().arrivals.len() as u64;
        self.feeder.shed(waiting + self.feeder.taken.load(Relaxed));
        self.feeder.report_shed("that were not yet stored when the source stopped");
    }
}
