//! One agent in a folder of its own: `flow.yaml`, an optional `agent.yaml`, `data/`, and what it printed.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{text, wait_until, wait_while_it_moves};

pub struct Agent {
    folder: TempDir,
    child: Option<Child>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Agent {
    /// Relative paths in the flow are inside the agent's folder.
    pub fn new(flow: &str) -> Self {
        let agent = Self { folder: TempDir::new().unwrap(), child: None };
        agent.write("flow.yaml", flow);
        agent
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn append(&self, name: &str, content: impl AsRef<[u8]>) {
        self.open_to_append(name).write_all(content.as_ref()).unwrap();
    }

    /// Empty if the file is not there.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(String::from).collect()
    }

    /// Standard error of every run so far. Standard output is in the file `stdout`.
    pub fn log(&self) -> String {
        self.read("stderr")
    }

    /// `weirgate ARGUMENTS` in this agent's folder, with its data folder and its `agent.yaml` if it has one.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
        command.args(arguments).current_dir(self.folder.path()).env("WEIRGATE_DATA_DIR", self.path("data"));
        command.envs(self.path("agent.yaml").exists().then(|| ("WEIRGATE_CONFIG", self.path("agent.yaml"))));
        command.stdin(Stdio::null());
        command
    }

    pub fn start(&mut self) -> &mut Self {
        self.start_with(&[])
    }

    pub fn start_with(&mut self, environment: &[(&str, &str)]) -> &mut Self {
        let mut command = self.command(&["run", "flow.yaml"]);
        command.envs(environment.iter().copied());
        self.spawn(command)
    }

    pub fn spawn(&mut self, mut command: Command) -> &mut Self {
        assert!(self.child.is_none(), "the agent is already running");
        command.stdout(self.open_to_append("stdout")).stderr(self.open_to_append("stderr"));
        self.child = Some(command.spawn().unwrap());
        self
    }

    /// Runs a flow that ends by itself, and expects success.
    #[track_caller]
    pub fn run_job(&mut self) -> &mut Self {
        assert_eq!(self.start().wait().code(), Some(0));
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("the agent is running").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let io = format!("/proc/{}/io", self.pid());
        let megabytes_written = || {
            let text = fs::read_to_string(&io).ok()?;
            Some(text.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse::<u64>().ok()? >> 20)
        };
        let status = wait_while_it_moves("the agent exits", || {
            self.child.as_mut().unwrap().try_wait().unwrap().ok_or_else(|| megabytes_written().unwrap_or_default())
        });
        self.child = None;
        status
    }

    /// As a service manager would.
    pub fn restart_if_ended(&mut self) -> &mut Self {
        if self.child.take_if(|child| child.try_wait().unwrap().is_some()).is_some() { self.start() } else { self }
    }

    /// SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self) -> &mut Self {
        self.wait_until_running();
        self.signal(Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
        self
    }

    pub fn kill(&mut self) -> &mut Self {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
        self
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// `weirgate ARGUMENTS --json`, which must succeed.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let ran = self.cli(&[arguments, &["--json"]].concat());
        assert_eq!(ran.code, Some(0), "{ran:?}");
        serde_json::from_str(&ran.stdout).unwrap()
    }

    #[track_caller]
    pub fn wait_until_running(&self) {
        let socket = self.path("data/control.sock");
        wait_until("the agent answers", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        if self.child.is_some() {
            self.wait_until_running();
        }
        self.json(&["status"])
    }

    /// One processor's entry in the status: `records_in`, `problem`, `counters`, `errors` and so on.
    #[track_caller]
    pub fn processor(&self, name: &str) -> Value {
        named(&self.status()["processors"], name)
    }

    /// How many records wait in a sink's queue, or in `dead_letters`.
    #[track_caller]
    pub fn queued(&self, queue: &str) -> u64 {
        named(&self.status()["queues"], queue)["records"].as_u64().unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until_queued(&self, queue: &str, records: usize) {
        wait_while_it_moves(&format!("{queue} holds {records}"), || match self.queued(queue) {
            queued if queued == records as u64 => Ok(()),
            queued => Err(queued),
        });
    }

    /// Each has `id`, `time`, `attributes` (with `error` and `failed_in`) and `content`.
    #[track_caller]
    pub fn dead_letters(&self) -> Vec<Value> {
        let exported = self.cli(&["queue", "export", "dead_letters"]);
        assert_eq!(exported.code, Some(0), "{exported:?}");
        exported.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A number from `/proc/PID/status` or `/proc/PID/io`, such as `VmHWM` (in KiB) or `write_bytes`.
    pub fn usage(&self, field: &str) -> u64 {
        let text = ["status", "io"].map(|name| fs::read_to_string(format!("/proc/{}/{name}", self.pid())).unwrap());
        let line = text.iter().flat_map(|text| text.lines()).find_map(|line| line.strip_prefix(&format!("{field}:")));
        line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    fn open_to_append(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.path(name)).unwrap()
    }
}

fn named(list: &Value, name: &str) -> Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).cloned().unwrap_or_default()
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("the agent's log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(6000))..]);
        }
    }
}
