//! Starts Weirgate or a peer on one job, and reads what it has used.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::ends::Ends;
use crate::programs::program;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Forwarder {
    Weirgate,
    /// Two bridges, with a snapshot of its memory each second.
    Mosquitto,
    /// It stores nothing.
    NodeRed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    /// MQTT to MQTT.
    Relay,
    /// The lines of a file to MQTT.
    Tail,
    /// The same, with parsing, a filter and a computed field between.
    Transform,
}

pub struct Running {
    child: Child,
    folder: PathBuf,
}

/// An empty folder on the same disk as the build.
pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(folder.join("data")).unwrap();
    folder
}

/// `WEIRGATE` names another build to measure.
pub fn weirgate() -> Command {
    Command::new(std::env::var_os("WEIRGATE").unwrap_or(env!("CARGO_BIN_EXE_weirgate").into()))
}

pub fn agent(folder: &Path, processors: &[String]) -> Command {
    fs::write(folder.join("flow.yaml"), format!("processors: {{{}}}", processors.join(", "))).unwrap();
    let mut command = weirgate();
    command.args(["run", "--data-dir", "data"]);
    command
}

impl Forwarder {
    /// It reads `readings.jsonl` in `folder`, and keeps its data there.
    pub fn command(self, job: Job, ends: &Ends, folder: &Path) -> Command {
        let Ends { sender_port, uplink_port, .. } = ends;
        match self {
            Self::Weirgate => {
                let file = "{type: file_in, paths: [readings.jsonl]}";
                let (steps, topic) = match job {
                    Job::Relay => (
                        format!("last: {{type: mqtt_in, url: 'mqtt://127.0.0.1:{sender_port}', topics: ['meters/#']}}"),
                        "up/{{ attr.topic }}",
                    ),
                    Job::Tail => (format!("last: {file}"), "up/lines"),
                    Job::Transform => (
                        format!(
                            "lines: {file}, reading: {{type: parse, from: lines, format: json}}, \
                             warm: {{type: filter, from: reading, when: temp > 20}}, \
                             last: {{type: set, from: warm, fields: {{fahrenheit: temp * 1.8 + 32}}}}"
                        ),
                        "up/{{ meter }}",
                    ),
                };
                let url = format!("mqtt://127.0.0.1:{uplink_port}");
                agent(folder, &[steps, format!("up: {{type: mqtt_out, from: last, url: '{url}', topic: '{topic}'}}")])
            }
            Self::Mosquitto => {
                let settings = include_str!("mosquitto.conf").replace("SENDER_PORT", &sender_port.to_string());
                mosquitto(folder, &settings.replace("UPLINK_PORT", &uplink_port.to_string()))
            }
            Self::NodeRed => {
                let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("node-red");
                let script = home.join("node_modules/node-red/red.js");
                if !script.exists() {
                    let mut npm = Command::new(program("npm"));
                    assert!(
                        npm.args(["install", "--silent", "node-red@5", "--prefix"])
                            .arg(&home)
                            .status()
                            .unwrap()
                            .success()
                    );
                }
                let flow = include_str!("node-red.json").replace("UPLINK_PORT", &uplink_port.to_string());
                let flow = flow.replace("AFTER_READING", if job == Job::Tail { "send" } else { "decode" });
                fs::write(folder.join("flows.json"), flow).unwrap();
                let mut command = Command::new("node");
                command.arg(script).args([
                    "--no-telemetry",
                    "-u",
                    ".",
                    "-D",
                    "httpAdminRoot=false",
                    "-D",
                    "httpNodeRoot=false",
                    "flows.json",
                ]);
                command
            }
        }
    }
}

pub fn mosquitto(folder: &Path, settings: &str) -> Command {
    fs::write(folder.join("mosquitto.conf"), settings).unwrap();
    let mut command = Command::new(program("mosquitto"));
    command.args(["-c", "mosquitto.conf"]);
    command
}

/// Makes each fsync as slow as a memory card's. The forwarder stays our child, so its figures can be read.
pub fn with_slow_disk(command: &Command) -> Command {
    let mut traced = Command::new(program("strace"));
    traced.args(["-Df", "--seccomp-bpf", "-o/dev/null", "-e", "trace=/sync$", "-e", "inject=/sync$:delay_exit=10ms"]);
    traced.arg(command.get_program()).args(command.get_args());
    traced
}

impl Running {
    pub fn start(mut command: Command, folder: &Path) -> Self {
        let log = fs::File::create(folder.join("log")).unwrap();
        command.current_dir(folder).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { child: command.spawn().unwrap(), folder: folder.into() }
    }

    fn figure(&self, file: &str, name: &str) -> f64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap();
        text.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
    }

    pub fn peak_mib(&self) -> f64 {
        self.figure("status", "VmHWM:") / 1024.0
    }

    pub fn bytes_written(&self) -> f64 {
        self.figure("io", "write_bytes:")
    }

    /// Of the threads that it has now.
    pub fn cpu_seconds(&self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let times = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        times.filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9
    }

    pub fn bytes_on_disk(&self) -> f64 {
        fn below(path: &Path) -> u64 {
            let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| below(&entry.path()));
            inside.sum::<u64>() + fs::metadata(path).map_or(0, |file| file.blocks() * 512)
        }
        below(&self.folder.join("data")) as f64
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
