//! An outside program that runs for as long as a test holds it.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::wait_until;

pub struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    /// All that it prints is appended to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { child, log: log.into() }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{} holds:\n{}", self.log.display(), self.log());
        }
    }
}

#[track_caller]
pub fn wait_for_port(port: u16) {
    wait_until("the port is open", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}
