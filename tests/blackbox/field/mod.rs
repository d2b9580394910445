//! The field connectors against pymodbus, socat, logger and the shell.

mod host;
mod modbus_in;
mod modbus_out;
mod recipes;
mod serial;
mod sockets;
mod syslog;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Agent, Server, free_port, program, wait_until, wait_while_it_moves};

/// An agent whose one source, `input`, has these settings and is printed.
fn printing(source: &str) -> Agent {
    Agent::new(&format!("processors:\n  input: {{ {source} }}\n  show: {{ type: stdout, from: input }}"))
}

/// What the agent has printed, once that is at least `count` lines.
#[track_caller]
fn printed(agent: &Agent, count: usize) -> Vec<String> {
    let whole =
        || agent.read("stdout").split_inclusive('\n').filter_map(|it| Some(it.strip_suffix('\n')?.into())).collect();
    wait_while_it_moves("enough is printed", || {
        let lines: Vec<String> = whole();
        if lines.len() >= count { Ok(lines) } else { Err(lines.len() as u64) }
    })
}

#[track_caller]
fn wait_for_line(agent: &Agent, line: &str) {
    wait_until(&format!("{line} is printed"), || agent.lines("stdout").iter().any(|it| it == line));
}

#[track_caller]
fn counter(agent: &Agent, processor: &str, name: &str) -> u64 {
    agent.processor(processor)["counters"][name].as_u64().unwrap_or_default()
}

#[track_caller]
fn refusal(flow: &Agent) -> String {
    let ran = flow.cli(&["check", "flow.yaml"]);
    assert_eq!(ran.code, Some(2), "{ran:?}");
    ran.stdout + &ran.stderr
}

/// Two pseudo-terminals joined by socat, as a cable with a USB adapter at the near end.
struct Cable {
    socat: Option<Server>,
    folder: TempDir,
}

impl Cable {
    fn new() -> Self {
        let mut cable = Self { socat: None, folder: TempDir::new().unwrap() };
        cable.plug_in();
        cable
    }

    fn end(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// The links `near` and `far` lead to new terminals each time.
    fn plug_in(&mut self) {
        let ends = [self.end("near"), self.end("far")];
        let mut socat = Command::new(program("socat"));
        socat.args(["-d", "-d"]).args(ends.map(|link| format!("pty,raw,echo=0,link={link}")));
        let socat = self.socat.insert(Server::start(&mut socat, &self.folder.path().join("log")));
        wait_until("the cable is there", || socat.log().contains("starting data transfer"));
    }

    fn unplug(&mut self) {
        ["near", "far", "log"].iter().for_each(|name| std::fs::remove_file(self.end(name)).unwrap());
        self.socat = None;
    }

    fn far_end(&self) -> File {
        let no_terminal = rustix::fs::OFlags::NOCTTY.bits() as i32;
        File::options().read(true).write(true).custom_flags(no_terminal).open(self.end("far")).unwrap()
    }
}

const PYMODBUS_RELEASE: &str = "pymodbus==3.17.0";

/// Its interface changes from one release to the next, so this one is installed beside the tests.
static PYMODBUS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(PYMODBUS_RELEASE.replace("==", "-"));
    if !folder.join("serial").exists() || !folder.join("pymodbus").exists() {
        let mut pip = Command::new(program("python3"));
        pip.args(["-m", "pip", "install", "--quiet", PYMODBUS_RELEASE, "pyserial==3.5", "--target"]).arg(&folder);
        assert!(pip.status().unwrap().success(), "the tests need pymodbus, and pip could not install it");
    }
    folder
});

/// Units that pymodbus serves. See units.py for the layout.
struct Units {
    server: Option<Server>,
    mode: &'static str,
    port: u16,
    cable: Option<Cable>,
    folder: TempDir,
}

impl Units {
    fn start(mode: &'static str, layout: &Value) -> Self {
        let cable = (mode == "rtu").then(Cable::new);
        let mut units = Self { server: None, mode, port: free_port(), cable, folder: TempDir::new().unwrap() };
        units.restart(layout);
        units
    }

    fn restart(&mut self, layout: &Value) {
        self.server = None;
        let port = self.cable.as_ref().map_or(self.port.to_string(), |cable| cable.end("far"));
        let mut python = Command::new(program("python3"));
        python.env("PYTHONPATH", &*PYMODBUS).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/blackbox/field/units.py"));
        let log = self.folder.path().join("log");
        _ = std::fs::remove_file(&log);
        let server = self.server.insert(Server::start(python.args([self.mode, &port, &layout.to_string()]), &log));
        wait_until("pymodbus is ready", || server.log().lines().any(|line| line == "serving"));
    }

    /// As `weirgate modbus read` takes it.
    fn address(&self) -> String {
        self.cable.as_ref().map_or(format!("{}://127.0.0.1:{}", self.mode, self.port), |cable| cable.end("near"))
    }

    /// The setting that names the bus.
    fn bus(&self) -> String {
        format!("{}: '{}'", if self.cable.is_some() { "device" } else { "url" }, self.address())
    }

    /// The reads or the writes since the last start.
    fn seen(&self, verb: &str) -> Vec<String> {
        self.server
            .as_ref()
            .unwrap()
            .log()
            .lines()
            .filter_map(|it| Some(it.strip_prefix(verb)?.trim().into()))
            .collect()
    }
}
