//! The private Unix socket in the data folder: one command a line in, one answer a line out, both JSON.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use weirgate_core::ByteSize;

use crate::commands::{Answer, Command, Commands, local_user};

const FILE_NAME: &str = "control.sock";
const MAX_COMMAND_BYTES: u64 = 8 << 20;

/// A socket's path may have about a hundred bytes, so a deep folder is reached through its descriptor.
fn short_path(folder: &Path) -> io::Result<(PathBuf, Option<File>)> {
    let path = folder.join(FILE_NAME);
    if path.as_os_str().len() < 100 {
        return Ok((path, None));
    }
    let folder = File::open(folder)?;
    Ok((format!("/proc/self/fd/{}/{FILE_NAME}", folder.as_raw_fd()).into(), Some(folder)))
}

pub struct Server {
    path: PathBuf,
    task: JoinHandle<()>,
}

impl Server {
    /// The caller holds the folder's lock, so a socket that is there is a dead agent's.
    pub fn start(folder: &Path, commands: Rc<Commands>) -> io::Result<Self> {
        let (path, _folder) = short_path(folder)?;
        _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        let task = actix::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(actix::spawn(serve(client, commands.clone()))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Self { path: folder.join(FILE_NAME), task })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
        _ = fs::remove_file(&self.path);
    }
}

async fn serve(client: UnixStream, commands: Rc<Commands>) -> Result<()> {
    let uid = client.peer_cred()?.uid();
    ensure!([0, rustix::process::geteuid().as_raw()].contains(&uid));
    let (mut client, who) = (BufReader::new(client), local_user(uid));
    loop {
        let mut line = Vec::new();
        (&mut client).take(MAX_COMMAND_BYTES).read_until(b'\n', &mut line).await?;
        if line.len() as u64 == MAX_COMMAND_BYTES && !line.ends_with(b"\n") {
            let refusal = format!("the command is over the limit of {}", ByteSize(MAX_COMMAND_BYTES));
            send(client.get_mut(), &Answer::WrongCall(refusal)).await?;
        }
        ensure!(line.ends_with(b"\n"));
        let outcome = async { commands.execute(&who, Command::read(&line)?).await };
        send(client.get_mut(), &Answer::from(outcome.await)).await?;
    }
}

async fn send(socket: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(socket.write_all(&line).await?)
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    pub async fn connect(folder: &Path) -> io::Result<Self> {
        let (path, _folder) = short_path(folder)?;
        Ok(Self(BufReader::new(UnixStream::connect(path).await?)))
    }

    pub async fn call(&mut self, command: &Command) -> Result<Box<RawValue>> {
        let mut line = Vec::new();
        // The agent refuses a command that is too large before it has read it all.
        _ = send(self.0.get_mut(), command).await;
        let is_read = self.0.read_until(b'\n', &mut line).await.is_ok();
        ensure!(is_read && line.ends_with(b"\n"), "the agent stopped before it answered");
        Answer::read(&line)
    }
}
