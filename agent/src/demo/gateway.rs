//! The agent under show: this same program, run and asked for its status as a user would.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

pub struct Gateway {
    folder: TempDir,
    agent: Child,
    /// With its token.
    pub console: String,
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub read: u64,
    pub queued: u64,
}

impl Gateway {
    pub fn start(flow: &str) -> Result<Self> {
        let folder = TempDir::with_prefix("weirgate-demo-").context("cannot make a temporary folder; set TMPDIR")?;
        let (address, token) = (std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?, crate::web::new_token()?);
        let web = format!("{{ listen: '{address}', tokens: {{ demo: {{ token: '{token}', role: admin }} }} }}");
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        fs::write(folder.path().join("agent.yaml"), format!("id: demo\nweb: {web}\n"))?;
        Ok(Self { agent: spawn(&folder, flow)?, console: format!("http://{address}/#token={token}"), folder })
    }

    /// Runs another flow on the same data, once the first has ended.
    pub fn go_on_with(&mut self, flow: &str) -> Result<()> {
        spawn(&self.folder, flow).map(|agent| self.agent = agent)
    }

    /// `None` while the agent is starting or ending.
    pub async fn figures(&self) -> Option<Figures> {
        // On a stopped agent, `status` opens the data folder itself, and would be in the way of one that is starting.
        std::os::unix::net::UnixStream::connect(self.folder.path().join("data/control.sock")).ok()?;
        let mut command = command(&self.folder).ok()?;
        let output =
            tokio::task::spawn_blocking(move || command.args(["status", "--json"]).output()).await.ok()?.ok()?;
        let status: Value = serde_json::from_slice(&output.stdout).ok()?;
        let figure = |list: &str, name: &str, key: &str| {
            status[list].as_array()?.iter().find(|entry| entry["name"] == name)?[key].as_u64()
        };
        Some(Figures {
            read: figure("processors", "sensors", "records_out")?,
            queued: figure("queues", "cloud", "records").unwrap_or_default(),
        })
    }

    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.agent.try_wait()?)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

fn spawn(folder: &TempDir, flow: &str) -> Result<Child> {
    fs::write(folder.path().join("flow.yaml"), flow)?;
    let log = File::create(folder.path().join("log"))?;
    let agent = command(folder)?.args(["run", "flow.yaml"]).stdout(Stdio::null()).stderr(log).spawn();
    agent.context("cannot start the agent")
}

/// Keeps clear of any agent that is installed on this machine.
fn command(folder: &TempDir) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.current_dir(folder).stdin(Stdio::null());
    command
        .env("WEIRGATE_DATA_DIR", folder.path().join("data"))
        .env("WEIRGATE_CONFIG", folder.path().join("agent.yaml"));
    Ok(command)
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.agent.kill();
        _ = self.agent.wait();
    }
}
