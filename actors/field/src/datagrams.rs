//! Receives UDP on a thread of its own, so that a busy flow does not overflow the kernel's small buffer.

use std::io::ErrorKind;
use std::net::{IpAddr, Shutdown, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::SockRef;
use weirgate_core::{ByteSize, Map};
use weirgate_net::Listen;

use crate::framing::Frame;
use crate::intake::{Arrival, Feeder, sent_by};

/// The kernel grants no more than `net.core.rmem_max`.
const KERNEL_BUFFER_BYTES: usize = 4 << 20;
const LARGEST_DATAGRAM: usize = 65_536;
/// How soon after traffic the kernel is asked what it dropped. It is not asked while all is quiet.
const TALLY_AFTER: Duration = Duration::from_secs(1);
/// More than the kernel's buffer can hold.
const MOST_AFTER_STOP: usize = 20_000;

pub struct Datagrams {
    shared: Arc<(UdpSocket, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
}

impl Datagrams {
    pub fn receive(listen: Listen, max_frame: ByteSize, feeder: &Arc<Feeder>) -> Result<Self> {
        let socket = UdpSocket::bind(listen.0).with_context(|| listen.failure("UDP"))?;
        _ = SockRef::from(&socket).set_recv_buffer_size(KERNEL_BUFFER_BYTES);
        let (shared, feeder) = (Arc::new((socket, AtomicBool::new(false))), feeder.clone());
        let own = shared.clone();
        let work = move || receive(&own.0, &own.1, max_frame.0 as usize, &feeder);
        let thread = std::thread::Builder::new().name("udp".into()).spawn(work).context("cannot start a thread")?;
        Ok(Self { shared, thread: Some(thread) })
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.shared.1.store(true, Relaxed);
        // Linux wakes the reader, even though it reports that the socket is not connected.
        _ = SockRef::from(&self.shared.0).shutdown(Shutdown::Read);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn receive(socket: &UdpSocket, is_stopped: &AtomicBool, max: usize, feeder: &Feeder) {
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    let mut last_sender: Option<(IpAddr, Map)> = None;
    let (mut untallied_since, mut dropped, mut after_stop) = (None, 0, 0);
    let mut tally = || {
        let before = dropped;
        dropped = dropped_by_kernel(socket).unwrap_or(before);
        feeder.shed(dropped.saturating_sub(before));
    };
    while after_stop < MOST_AFTER_STOP {
        match socket.recv_from(&mut buffer) {
            Ok((length @ 1.., sender)) => {
                let sender = sender.ip();
                last_sender.take_if(|(last, _)| *last != sender);
                let attributes = last_sender.get_or_insert_with(|| (sender, sent_by(sender))).1.clone();
                let bytes = &buffer[..length];
                let frame = if length > max { Frame::too_long(bytes, max) } else { Frame::whole(bytes) };
                feeder.offer(Arrival { frame, time: feeder.clock.now(), attributes });
                after_stop += usize::from(is_stopped.load(Relaxed));
                if untallied_since.is_none() {
                    untallied_since = Some(Instant::now());
                    _ = socket.set_read_timeout(Some(TALLY_AFTER));
                }
            }
            _ if is_stopped.load(Relaxed) => break,
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                feeder.monitor.report(format!("cannot receive: {error}"));
                std::thread::sleep(Duration::from_millis(100));
            }
            _ => {}
        }
        if untallied_since.take_if(|since| since.elapsed() >= TALLY_AFTER).is_some() {
            _ = socket.set_read_timeout(None);
            tally();
        }
    }
    tally();
}

/// The last column of the socket's row in the kernel's table.
fn dropped_by_kernel(socket: &UdpSocket) -> Option<u64> {
    let inode = rustix::fs::fstat(socket).ok()?.st_ino.to_string();
    let table = if socket.local_addr().ok()?.is_ipv4() { "/proc/net/udp" } else { "/proc/net/udp6" };
    let rows = std::fs::read_to_string(table).ok()?;
    let own = rows.lines().find(|row| row.split_whitespace().nth(9) == Some(&inode))?;
    own.split_whitespace().next_back()?.parse().ok()
}
