//! The task that keeps a link connected, and moves bytes between its client and a socket.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};
use weirgate_net::{backoff, tls};

use super::client::{Client, Farewell};
use super::dial::{Dialer, Socket};
use super::outbox::WRITE_BYTES;
use super::{Loss, Reason, Shared};
use crate::Address;

const READ_BYTES: usize = 128 << 10;
/// A connection that lasts this long was a good one.
const STEADY: Duration = Duration::from_secs(10);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

/// Runs until the link ends. It first lets `rivals`, which had the same client id, say goodbye.
pub async fn run(link: Rc<Shared>, rivals: Vec<Rc<Shared>>) {
    /// Nobody waits for ever on a task that panicked.
    struct Ended<'a>(&'a Shared);

    impl Drop for Ended<'_> {
        fn drop(&mut self) {
            self.0.ended.set(true);
            self.0.changed.notify_waiters();
        }
    }
    let _ended = Ended(&link);
    for rival in rivals {
        rival.until(|| rival.ended.get()).await;
    }
    let mut driver = Driver { link: &link, dialer: Dialer::default(), failures: 0, short_visits: 0, last_report: None };
    // An address is kept for as long as it works, since the session is there.
    let (addresses, mut at, mut tried) = (&link.settings.url, 0, 0);
    while let Some(address) = addresses.get(at).filter(|_| !link.is_ending(Instant::now())) {
        if !driver.visit(address).await {
            (at, tried) = ((at + 1) % addresses.len(), tried + 1);
            if tried < addresses.len() {
                continue;
            }
        }
        tried = 0;
        unless_ended(&link, sleep(backoff(driver.failures, link.settings.max_backoff()))).await;
        driver.failures += 1;
    }
}

async fn unless_ended<T>(link: &Shared, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut timer) = (pin!(work), pin!(sleep(Duration::ZERO)));
    poll_fn(|context| {
        link.driver.set(Some(context.waker().clone()));
        if let Some(end) = link.ends_at.get() {
            timer.as_mut().reset(end.into());
            if timer.as_mut().poll(context).is_ready() {
                return Poll::Ready(None);
            }
        }
        work.as_mut().poll(context).map(Some)
    })
    .await
}

struct Driver<'a> {
    link: &'a Shared,
    dialer: Dialer,
    failures: u32,
    /// How many connections in a row the broker has soon closed.
    short_visits: u32,
    last_report: Option<(String, Instant)>,
}

impl Driver<'_> {
    /// Makes one connection and serves it to its end. True if the broker accepted it.
    async fn visit(&mut self, address: &Address) -> bool {
        let link = self.link;
        let Some(dialed) = unless_ended(link, self.dialer.dial(link, address)).await else { return false };
        let began = Instant::now();
        let served = match dialed {
            Ok((socket, password)) => serve(link, address, socket, &password).await,
            Err(error) => Err(error),
        };
        link.meter.borrow_mut().watch(None);
        let client = &mut *link.client.borrow_mut();
        let was_connected = client.is_connected();
        match served {
            Ok(()) => {
                client.end(format!("connecting to {address}"), &Loss { hung_up: false, reason: None });
                self.failures = 0;
            }
            Err(error) => self.fail(client, address, &error, began.elapsed() >= STEADY),
        }
        link.changed.notify_waiters();
        was_connected
    }

    fn fail(&mut self, client: &mut Client, address: &Address, error: &anyhow::Error, was_steady: bool) {
        let reason = error.downcast_ref::<Farewell>().map(|farewell| farewell.0.clone());
        let is_taken_over = reason.as_ref().is_some_and(|reason| reason.code == Reason::TAKEN_OVER);
        let io_error = error.downcast_ref::<io::Error>();
        let is_closed = io_error.is_some_and(|error| {
            use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
            matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
        });
        let hung_up = is_closed || reason.as_ref().is_some_and(|reason| !reason.is_passing());
        let cause = match io_error.and_then(|error| tls::explain(error, "broker", "mqtt://")) {
            Some(explanation) => explanation,
            None if is_closed => "the broker closed the connection".into(),
            None => format!("{error:#}"),
        };
        let mut outage;
        if client.is_connected() {
            outage = format!("lost {address}: {cause}");
            self.short_visits = if is_closed && !was_steady { self.short_visits + 1 } else { 0 };
            if let Some(packet) = client.outbox.last_unanswered() {
                outage += &format!("; the last packet sent was {packet}");
            }
            if is_taken_over || self.short_visits >= 2 && !client.outbox.is_waiting() {
                let id = &self.link.client_id;
                outage += &format!(
                    "; another client probably uses the id `{id}`: give each its own `client_id` or agent `id`"
                );
            }
            if was_steady {
                self.failures = 0;
            } else if client.has_progressed() && !is_taken_over {
                self.failures = self.failures.min(4);
            }
            client.count("disconnects", 1);
            self.last_report = None;
        } else {
            outage = format!("cannot connect to {address}: {cause}");
            // Settings that have worked before are not the cause.
            if is_closed && client.losses == 0 {
                outage += " before accepting it; check whether this port needs mqtts://, a client certificate or `version: 3.1.1`";
            }
        }
        // A long outage is one warning in ten minutes, not one for each attempt.
        let is_known = |(last, at): &(String, Instant)| *last == outage && at.elapsed() < Duration::from_secs(600);
        if !self.last_report.as_ref().is_some_and(is_known) {
            client.report(&outage);
            self.last_report = Some((outage.clone(), Instant::now()));
        }
        if client.end(outage, &Loss { hung_up, reason }) {
            (self.failures, self.short_visits) = (0, 0);
        }
    }
}

/// Returns without an error when this side chose to disconnect.
async fn serve(link: &Shared, address: &Address, socket: Box<dyn Socket>, password: &str) -> Result<()> {
    link.client.borrow_mut().begin(address, password, Instant::now())?;
    let timer = Box::pin(sleep(Duration::ZERO));
    let mut pump =
        Pump { socket, input: Vec::new(), written: 0, is_full: false, is_dirty: false, write_error: None, timer };
    poll_fn(|context| pump.poll(link, context)).await?;
    if link.client.borrow_mut().say_goodbye() {
        let out = std::mem::take(&mut link.client.borrow_mut().out);
        let goodbye = async {
            pump.socket.write_all(&out[pump.written..]).await?;
            pump.socket.shutdown().await?;
            // Closing with bytes unread would reset the connection, and the broker could miss the last ones.
            tokio::io::copy(&mut pump.socket, &mut tokio::io::sink()).await
        };
        _ = timeout(GOODBYE_PATIENCE, goodbye).await;
    }
    Ok(())
}

struct Pump {
    socket: Box<dyn Socket>,
    input: Vec<u8>,
    /// How much of the client's `out` the socket has taken.
    written: usize,
    is_full: bool,
    /// The socket has taken bytes that it has not flushed.
    is_dirty: bool,
    write_error: Option<io::Error>,
    timer: Pin<Box<Sleep>>,
}

impl Pump {
    fn poll(&mut self, link: &Shared, context: &mut Context) -> Poll<Result<()>> {
        link.driver.set(Some(context.waker().clone()));
        let client = &mut *link.client.borrow_mut();
        let was_connected = client.is_connected();
        loop {
            let now = Instant::now();
            // Reading comes first, so that a time-out is never judged with the answer waiting in the socket.
            let read = self.poll_read(client, context, now);
            let was_paused = !client.wants_input();
            let used = client.receive(&self.input, now)?;
            self.input.drain(..used);
            if client.is_connected() != was_connected {
                link.changed.notify_waiters();
            }
            let has_read = read?.is_ready();
            if link.is_ending(now) || client.wants_new_connection() {
                return Poll::Ready(Ok(()));
            }
            // What the broker said before it hung up is worth more than the failed write.
            if let Some(error) = self.write_error.take_if(|_| !has_read) {
                return Poll::Ready(Err(error.into()));
            }
            let deadline = client.advance(now)?;
            let had_output = !client.out.is_empty() || self.is_dirty;
            let has_written = self.write_error.is_some()
                || match self.poll_write(client, context, now) {
                    Poll::Ready(result) => {
                        self.write_error = result.err();
                        if std::mem::take(&mut client.flush_wanted) {
                            link.changed.notify_waiters();
                        }
                        had_output
                    }
                    Poll::Pending => false,
                };
            let can_resume = was_paused && client.wants_input() || !client.wants_input() && !client.inbox.is_full();
            if has_read || has_written || can_resume || client.wants_new_connection() {
                continue;
            }
            // The timer is moved only to an earlier time, so that steady traffic does not touch it.
            let deadline = link.ends_at.get().map_or(deadline, |end| end.min(deadline)).into();
            if self.timer.is_elapsed() || deadline < self.timer.deadline() {
                self.timer.as_mut().reset(deadline);
            }
            ready!(self.timer.as_mut().poll(context));
        }
    }

    fn poll_read(&mut self, client: &mut Client, context: &mut Context, now: Instant) -> Poll<io::Result<()>> {
        if !client.wants_input() {
            return Poll::Pending;
        }
        if self.input.is_empty() {
            self.input.shrink_to(2 * READ_BYTES);
        }
        self.input.reserve(READ_BYTES.saturating_sub(self.input.len()).max(READ_BYTES / 4));
        if ready!(pin!(self.socket.read_buf(&mut self.input)).poll(context))? == 0 {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        client.heard(now);
        Poll::Ready(Ok(()))
    }

    /// Ready once all is written.
    fn poll_write(&mut self, client: &mut Client, context: &mut Context, now: Instant) -> Poll<io::Result<()>> {
        while self.written < client.out.len() {
            let was_full = std::mem::replace(&mut self.is_full, true);
            match ready!(Pin::new(&mut self.socket).poll_write(context, &client.out[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                more => (self.written, self.is_full, self.is_dirty) = (self.written + more, false, true),
            }
            client.wrote(was_full, now);
        }
        if self.is_dirty {
            ready!(Pin::new(&mut self.socket).poll_flush(context))?;
            (self.written, self.is_dirty) = (0, false);
            client.out.clear();
            client.out.shrink_to(2 * WRITE_BYTES);
            client.outbox.all_written();
        }
        Poll::Ready(Ok(()))
    }
}
