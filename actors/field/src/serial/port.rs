//! One open file for each serial port, whatever names lead to it.
//!
//! A port is closed as soon as it fails or hangs up, since a replugged adapter gets its old name back only then.
//! Each user opens it again by its own path.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{self, Poll, ready};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use serial2::SerialPort;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use weirgate_net::Task;

use super::{Connection, FlowControl, Parity, is_virtual};
use crate::pool::{Lease, Pool};

pub type Ports = Pool<Slot>;
type Slot = Rc<RefCell<Option<Open>>>;

pub struct Open {
    file: Rc<AsyncFd<SerialPort>>,
    terms: u64,
    _hang_up_watcher: Task,
}

impl Drop for Open {
    fn drop(&mut self) {
        // Others may hold the file for a moment longer.
        _ = rustix::fs::flock(&*self.file, FlockOperation::Unlock);
    }
}

/// One user's way to a port.
pub struct Link {
    pub settings: Connection,
    terms: u64,
    ports: Rc<Ports>,
    lease: Option<Lease<Slot>>,
}

impl Link {
    pub fn new(settings: Connection, protocol: &str, ports: Rc<Ports>) -> Self {
        Self { terms: settings.terms(protocol), settings, ports, lease: None }
    }

    /// Opens the port unless it is open. Keep the wire only while it is in use.
    pub fn wire(&mut self) -> Result<Wire> {
        let is_usable = |slot: &Lease<Slot>| slot.borrow().as_ref().is_some_and(|open| open.terms == self.terms);
        let slot = match self.lease.take().filter(is_usable) {
            Some(slot) => slot,
            None => self.ports.lease(&self.settings.resolved()),
        };
        if !is_usable(&slot) {
            let is_free = slot.is_alone() || slot.borrow().is_none();
            ensure!(is_free, "another processor uses {} with different settings", slot.name());
            slot.take();
            let file = open(&self.settings, slot.name());
            let file = Rc::new(file.with_context(|| format!("cannot open {}", self.settings.device.display()))?);
            let wire = Wire { file: file.clone(), slot: Rc::downgrade(&slot) };
            let watcher = Task::spawn(async move {
                _ = wire.file.ready(Interest::ERROR).await;
                wire.close();
            });
            slot.replace(Some(Open { file, terms: self.terms, _hang_up_watcher: watcher }));
        }
        let file = slot.borrow().as_ref().expect("it was just opened").file.clone();
        Ok(Wire { file, slot: Rc::downgrade(self.lease.insert(slot)) })
    }

    /// The resolved name of the port that was last opened.
    pub fn name(&self) -> &str {
        self.lease.as_ref().map_or("", Lease::name)
    }
}

fn open(settings: &Connection, path: &str) -> Result<AsyncFd<SerialPort>> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty()).map_err(|error| match error {
        Errno::ACCESS => anyhow!("permission denied; add the agent's user to the group `dialout`"),
        other => io::Error::from(other).into(),
    })?;
    let locked = rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive);
    ensure!(locked != Err(Errno::WOULDBLOCK), "another program, such as a running agent, has it open");
    let port = SerialPort::from(file);
    let mut line = port.get_configuration().map_err(|_| anyhow!("it is no serial port"))?;
    line.set_raw();
    line.set_baud_rate(settings.baud.get())?;
    if !is_virtual(path) {
        line.set_char_size(settings.data_bits.try_into()?);
        line.set_stop_bits(settings.stop_bits.try_into()?);
        line.set_parity(match settings.parity {
            Parity::None => serial2::Parity::None,
            Parity::Even => serial2::Parity::Even,
            Parity::Odd => serial2::Parity::Odd,
        });
    }
    line.set_flow_control(match settings.flow_control {
        FlowControl::None => serial2::FlowControl::None,
        FlowControl::RtsCts => serial2::FlowControl::RtsCts,
        FlowControl::XonXoff => serial2::FlowControl::XonXoff,
    });
    let termios = line.as_termios_mut();
    termios.c_cflag |= libc::CLOCAL | libc::CREAD;
    // A garbled byte then reads as NUL. Left out, it would turn 12.5 into 1.5.
    termios.c_iflag = termios.c_iflag & !libc::IGNPAR | libc::INPCK;
    port.set_configuration(&line).with_context(|| format!("it does not take {settings}"))?;
    if settings.rs485 {
        port.set_rs4xx_mode(serial2::rs4xx::Rs485Config::new()).context("its driver has no RS-485 mode")?;
    }
    port.discard_input_buffer()?;
    let interest = Interest::READABLE | Interest::WRITABLE | Interest::ERROR;
    // SAFETY: the port owns its descriptor, and neither closes nor changes it before it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(port, interest) }.map_err(io::Error::from)?)
}

/// Reads and writes an open port. An error closes it for all its users, and so does the end of its input.
pub struct Wire {
    file: Rc<AsyncFd<SerialPort>>,
    slot: Weak<RefCell<Option<Open>>>,
}

impl Wire {
    pub fn is_open(&self) -> bool {
        self.slot
            .upgrade()
            .is_some_and(|slot| slot.borrow().as_ref().is_some_and(|it| Rc::ptr_eq(&it.file, &self.file)))
    }

    fn close(&self) {
        if self.is_open() {
            self.slot.upgrade().map(|slot| slot.take());
        }
    }

    fn judge(&self, transferred: io::Result<usize>) -> io::Result<usize> {
        let is_gone =
            transferred.as_ref().map_or_else(|error| error.raw_os_error() == Some(libc::EIO), |count| *count == 0);
        let judged = if is_gone { Err(io::Error::other("the device is gone")) } else { transferred };
        judged.inspect_err(|_| self.close())
    }
}

impl AsyncRead for Wire {
    fn poll_read(self: Pin<&mut Self>, task: &mut task::Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.file.poll_read_ready(task))?;
            if let Ok(read) = guard.try_io(|file| Ok(rustix::io::read(file, buffer.initialize_unfilled())?)) {
                return Poll::Ready(self.judge(read).map(|count| buffer.advance(count)));
            }
        }
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, task: &mut task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.file.poll_write_ready(task))?;
            if let Ok(written) = guard.try_io(|file| Ok(rustix::io::write(file, bytes)?)) {
                return Poll::Ready(self.judge(written));
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
