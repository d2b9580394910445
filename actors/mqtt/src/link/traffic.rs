//! What a link has put on the wire, as the kernel counts it.

use std::ffi::{c_int, c_void};
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Text;

/// IPv4, and TCP with timestamps.
const HEADER_BYTES: u64 = 52;

/// One connection to a broker, since it was first used.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Traffic {
    pub address: Text,
    pub client_id: String,
    pub connected: bool,
    pub seconds: u64,
    /// With TLS, and 52 bytes of IP and TCP headers for each packet.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub packets_sent: u64,
    pub packets_received: u64,
    pub connects: u64,
    /// Connects that resumed a TLS session, and so sent no certificates.
    pub resumed: u64,
}

#[derive(Default)]
pub struct Meter {
    /// Of the sockets that are closed.
    pub past: Traffic,
    socket: Option<TcpStream>,
}

/// Linux's `struct tcp_info` as far as it is read here. It is the same on every architecture.
#[repr(C)]
#[derive(Default)]
struct TcpInfo {
    before: [u64; 15],
    bytes_acked: u64,
    bytes_received: u64,
    segments_out: u32,
    segments_in: u32,
}

unsafe extern "C" {
    fn getsockopt(socket: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut u32) -> c_int;
}

impl Meter {
    /// Takes a second handle on the socket, which stays open until it is replaced.
    pub fn watch(&mut self, socket: Option<TcpStream>) {
        self.past = self.read();
        self.socket = socket;
    }

    pub fn read(&self) -> Traffic {
        const IPPROTO_TCP: c_int = 6;
        const TCP_INFO: c_int = 11;
        let (mut info, mut length, mut total) = (TcpInfo::default(), size_of::<TcpInfo>() as u32, self.past.clone());
        if let Some(socket) = &self.socket {
            // SAFETY: the kernel writes at most `length` bytes, and any bytes make a valid `TcpInfo`.
            unsafe { getsockopt(socket.as_raw_fd(), IPPROTO_TCP, TCP_INFO, (&raw mut info).cast(), &raw mut length) };
        }
        let (packets_sent, packets_received) = (u64::from(info.segments_out), u64::from(info.segments_in));
        total.bytes_sent += info.bytes_acked + packets_sent * HEADER_BYTES;
        total.bytes_received += info.bytes_received + packets_received * HEADER_BYTES;
        total.packets_sent += packets_sent;
        total.packets_received += packets_received;
        total
    }
}
