//! Pushes and commands from an operator's folder to real agents, through a real Mosquitto.

mod back_end;
mod brokers;
#[cfg(feature = "web")]
mod console;
mod crashes;
#[cfg(all(feature = "extensions", feature = "processing"))]
mod extensions;
#[cfg(all(feature = "workflows", feature = "field"))]
mod jobs;
mod keys;
mod pushing;
mod refusals;
mod remote;
mod strict_broker;
mod trial;
mod waves;

use std::process::Command;

use serde_json::Value;

pub use self::back_end::BackEnd;
use crate::reload::{feed, tagged, through};
use crate::support::{Agent, Mosquitto, Ran, wait_for, wait_until};

/// Long enough for a connection on a busy machine.
const TRIAL: &str = "3s";
/// No test waits for this one's end.
const ENDLESS: &str = "1h";

pub struct Fleet {
    pub broker: Mosquitto,
    /// The operator's folder, with `ops.key` and `ops.pub`. No agent runs in it.
    pub desk: Agent,
    /// Where the operator and the devices connect.
    pub url: String,
}

impl Fleet {
    pub fn new() -> Self {
        Self::on(Mosquitto::start())
    }

    fn on(broker: Mosquitto) -> Self {
        let desk = Agent::new("");
        desk.json(&["fleet", "keygen", "ops"]);
        Self { url: broker.url(), broker, desk }
    }

    /// A device that is not started, whose own flow tags lines with `own`.
    pub fn device_with(&self, id: &str, settings: &str) -> Agent {
        let device = Agent::new(&tagged("own"));
        device.write("in.txt", "");
        device.write("ops.pub", self.desk.read("ops.pub"));
        let defaults = [
            ("fleet:", format!("{{ url: '{}', trusted_keys: [ops.pub] }}", self.url)),
            ("allow:", "{ files: [.] }".into()),
        ];
        let missing = defaults.iter().filter(|(key, _)| !settings.contains(key));
        let defaults: String = missing.map(|(key, value)| format!("{key} {value}\n")).collect();
        device.write("agent.yaml", format!("id: {id}\n{defaults}{settings}\n"));
        device
    }

    fn started_with(&self, id: &str, settings: &str) -> Agent {
        let mut device = self.device_with(id, settings);
        self.start(&mut device, &[]);
        device
    }

    fn started(&self, id: &str) -> Agent {
        self.started_with(id, "")
    }

    /// Returns once the device has joined.
    fn start(&self, device: &mut Agent, environment: &[(&str, &str)]) {
        let id = device.lines("agent.yaml")[0].replace("id: ", "");
        let mut heartbeats = self.broker.watch(&format!("weirgate/devices/{id}/heartbeat"));
        device.start_with(environment);
        heartbeats.receive();
    }

    /// `weirgate fleet ARGUMENTS`.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.desk.command(&[&["fleet"], arguments].concat());
        command.env("WEIRGATE_FLEET_URL", &self.url).env("WEIRGATE_FLEET_KEY", "ops.key");
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    #[track_caller]
    fn json_ending(&self, code: i32, arguments: &[&str]) -> Value {
        let ran = self.cli(&[arguments, &["--json"]].concat());
        assert_eq!(ran.code, Some(code), "{ran:?}");
        serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.json_ending(0, arguments)
    }

    #[track_caller]
    fn push_ending(&self, code: i32, flow: &str, options: &[&str]) -> Value {
        self.desk.write("next.yaml", flow);
        let defaults = [["--to", "all"], ["--trial", "0s"]].into_iter().filter(|it| !options.contains(&it[0]));
        let defaults: Vec<_> = defaults.flatten().collect();
        self.json_ending(code, &[&["push", "next.yaml"], options, &defaults].concat())
    }

    /// Gives the version. By default it is for all, and has no trial.
    #[track_caller]
    fn push(&self, flow: &str, options: &[&str]) -> u64 {
        self.push_ending(0, flow, options)["version"].as_u64().unwrap()
    }

    /// Gives the reason of the device `gw`.
    #[track_caller]
    fn push_in_vain(&self, flow: &str, options: &[&str]) -> String {
        self.push_ending(1, flow, options)["devices"]["gw"]["reason"].as_str().unwrap().into()
    }

    #[track_caller]
    fn listed(&self, id: &str) -> Value {
        self.json(&["list", id])[0].clone()
    }
}

#[track_caller]
fn standing(device: &Agent) -> Value {
    device.status()["fleet"].clone()
}

#[track_caller]
fn wait_for_version(device: &Agent, version: u64, is_on_trial: bool) {
    wait_until(&format!("version {version} runs"), || {
        let standing = standing(device);
        standing["version"] == version && standing["on_trial"] == is_on_trial
    });
}

/// Gives the reason.
#[track_caller]
pub fn wait_for_rejection(device: &Agent, version: u64) -> String {
    wait_for("it is rejected", || {
        let rejected = standing(device)["rejected"].as_array()?.clone();
        Some(rejected.iter().find(|it| it["version"] == version)?["reason"].as_str()?.into())
    })
}

/// Reads `in.txt` and publishes its lines to `up`.
fn uplink(keys: &str) -> String {
    format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt] }}
  cloud: {{ type: mqtt_out, from: lines, topic: up, {keys} }}"
    )
}

fn dead_url() -> String {
    format!("url: 'mqtt://127.0.0.1:{}'", crate::support::free_port())
}
