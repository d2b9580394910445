//! Stands between the agent and a server on loopback, and fails as real links do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::free_port;

pub struct Proxy {
    pub port: u16,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    is_down: bool,
    is_dropped: bool,
    /// Everything is swallowed from the moment a client sends these bytes.
    trigger: Option<Vec<u8>>,
    is_mute: bool,
    sockets: Vec<TcpStream>,
    connections: usize,
    bytes_a_second: Option<u32>,
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        let proxy = Self { port: free_port(), shared: Arc::default() };
        let (listener, shared) = (TcpListener::bind(("127.0.0.1", proxy.port)).unwrap(), proxy.shared.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if state.is_dropped {
                    return;
                }
                let server = (!state.is_down).then(|| TcpStream::connect(("127.0.0.1", server_port)).ok());
                let Some(server) = server.flatten() else { continue };
                state.connections += 1;
                for (from, to, is_client) in [(&client, &server, true), (&server, &client, false)] {
                    let (from, to, shared) = (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    thread::spawn(move || carry(from, to, is_client, &shared));
                }
                state.sockets.extend([client, server]);
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.port)
    }

    /// How many connections it has passed on.
    pub fn connections(&self) -> usize {
        self.shared.lock().unwrap().connections
    }

    /// Slows what clients send.
    pub fn limit_to(&self, bytes_a_second: u32) {
        self.shared.lock().unwrap().bytes_a_second = Some(bytes_a_second);
    }

    /// Closes the open connections.
    pub fn cut(&self) {
        self.shared.lock().unwrap().sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Closes the open connections, and each new one.
    pub fn go_down(&self) {
        self.shared.lock().unwrap().is_down = true;
        self.cut();
    }

    /// Swallows everything in both directions, once a client has sent `bytes`.
    pub fn mute_at(&self, bytes: impl AsRef<[u8]>) {
        self.shared.lock().unwrap().trigger = Some(bytes.as_ref().to_vec());
    }

    pub fn is_mute(&self) -> bool {
        self.shared.lock().unwrap().is_mute
    }

    /// Carries new connections. Open ones are cut, since they may have lost bytes.
    pub fn restore(&self) {
        self.go_down();
        let shared = &mut *self.shared.lock().unwrap();
        (shared.is_down, shared.is_mute) = (false, false);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_client: bool, shared: &Mutex<Shared>) {
    _ = to.set_nodelay(true);
    let mut chunk = vec![0; 1 << 16];
    while let Ok(read @ 1..) = from.read(&mut chunk) {
        let mut state = shared.lock().unwrap();
        let trigger = state.trigger.as_ref().filter(|_| is_client);
        let cut_at =
            trigger.and_then(|trigger| chunk[..read].windows(trigger.len()).position(|bytes| bytes == trigger));
        let passed = if state.is_mute { 0 } else { cut_at.unwrap_or(read) };
        if cut_at.is_some() {
            (state.is_mute, state.trigger) = (true, None);
        }
        let rate = state.bytes_a_second.filter(|_| is_client);
        drop(state);
        rate.inspect(|rate| thread::sleep(Duration::from_secs(read as u64) / *rate));
        if to.write_all(&chunk[..passed]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.lock().unwrap().is_dropped = true;
        self.cut();
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
