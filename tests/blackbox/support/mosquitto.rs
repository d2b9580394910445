//! A real Mosquitto on loopback. It keeps its sessions across a restart, and queues without limit.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Authority, Peer, free_port, program, wait_until};

pub struct Mosquitto {
    folder: TempDir,
    child: Option<Child>,
    /// Plain and open to all.
    pub port: u16,
    /// The port that the options given to [`Self::configure`] apply to.
    pub second_port: u16,
}

impl Mosquitto {
    pub fn start() -> Self {
        Self::with("")
    }

    pub fn with(options: &str) -> Self {
        let mut broker = Self::stopped();
        broker.configure(options).resume();
        broker
    }

    pub fn stopped() -> Self {
        let mut broker =
            Self { folder: TempDir::new().unwrap(), child: None, port: free_port(), second_port: free_port() };
        broker.configure("");
        broker
    }

    /// The options for TLS with the certificate that `authority` issued under `name`.
    pub fn tls_options(authority: &Authority, name: &str) -> String {
        let [ca, cert, key] =
            ["ca.crt".into(), format!("{name}.crt"), format!("{name}.key")].map(|it: String| authority.path(&it));
        format!("cafile {}\ncertfile {}\nkeyfile {}\n", ca.display(), cert.display(), key.display())
    }

    /// Takes effect at the next start. The options follow the second listener, so they are its own or global.
    pub fn configure(&mut self, options: &str) -> &mut Self {
        let (folder, Self { port, second_port, .. }) = (self.folder.path().display(), &self);
        // Started by root, it would otherwise become a user that cannot read the folder.
        let configuration = format!(
            "user root\nper_listener_settings true\nlog_type all\nmax_queued_messages 0\nset_tcp_nodelay true\n\
             persistence true\npersistence_location {folder}/\n\
             listener {port} 127.0.0.1\nallow_anonymous true\n\
             listener {second_port} 127.0.0.1\nallow_anonymous true\n{options}\n"
        );
        fs::write(self.path("mosquitto.conf"), configuration).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.port)
    }

    pub fn second_url(&self, scheme: &str) -> String {
        format!("{scheme}://127.0.0.1:{}", self.second_port)
    }

    pub fn peer(&self) -> Peer {
        Peer::connect(self.port)
    }

    /// A peer that is subscribed to `filter`.
    pub fn watch(&self, filter: &str) -> Peer {
        let mut peer = self.peer();
        peer.subscribe(filter);
        peer
    }

    /// Of every run so far, with a line for each packet.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    pub fn resume(&mut self) -> &mut Self {
        assert!(self.child.is_none(), "the broker is already running");
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = Command::new(program("mosquitto"));
        command.arg("-c").arg(self.path("mosquitto.conf")).stdout(log.try_clone().unwrap()).stderr(log);
        self.child = Some(command.spawn().unwrap());
        wait_until("Mosquitto listens", || {
            assert!(self.child.as_mut().unwrap().try_wait().unwrap().is_none(), "Mosquitto ended:\n{}", self.log());
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
        self
    }

    /// Stops it in good order, so that it saves its sessions.
    pub fn stop(&mut self) -> &mut Self {
        let mut child = self.child.take().expect("the broker is running");
        // A signal that comes before the first answer may find no handler.
        drop(self.peer());
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        child.wait().unwrap();
        self
    }

    /// With none of the settings that keep messages: it queues 1,000 for a client, and saves nothing.
    pub fn as_installed() -> Self {
        let mut broker = Self::stopped();
        fs::write(broker.path("mosquitto.conf"), format!("listener {} 127.0.0.1\nallow_anonymous true\n", broker.port))
            .unwrap();
        broker.resume();
        broker
    }

    pub fn kill(&mut self) -> &mut Self {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            _ = child.wait();
        }
        self
    }

    /// Makes a stopped broker lose its sessions and retained messages.
    pub fn forget(&mut self) -> &mut Self {
        fs::remove_file(self.path("mosquitto.db")).unwrap();
        self
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        self.kill();
    }
}
