//! The `fleet` and `allow` parts of agent.yaml.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{self, Finding, Findings, Node, Objections, Scope, Shape, SourceFile, Unset, suggest};
use weirgate_core::{Device, FilePath, Period, Settings};
use weirgate_mqtt::Connection;

use super::protocol::{DEFAULT_PREFIX, Topics};

const OWN_KEYS: [&str; 4] = ["connection", "trusted_keys", "prefix", "heartbeat"];

/// Takes flows and commands through an MQTT broker.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FleetSettings {
    pub connection: Connection,
    /// The public keys whose signatures count. They are read again for each message.
    pub trusted_keys: Vec<FilePath>,
    /// What the fleet's topics start with.
    #[serde(default = "default_prefix")]
    pub prefix: String,
    /// How often the device says how it is. On a metered connection it does so only if that has changed.
    #[serde(default = "default_heartbeat")]
    pub heartbeat: Period,
}

fn default_prefix() -> String {
    DEFAULT_PREFIX.into()
}

fn default_heartbeat() -> Period {
    Period::seconds(60)
}

/// What a flow may reach that is pushed, or changed over HTTP. By default, nothing.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Allow {
    /// Files, and folders with all that is below them, to read and to write.
    pub files: Vec<FilePath>,
    /// Programs to run.
    pub programs: Vec<FilePath>,
    /// Environment variables to read as `${NAME}`.
    pub env: Vec<String>,
}

impl Allow {
    pub fn may_read(&self, variable: &str) -> Result<(), Unset> {
        match self.env.iter().any(|allowed| allowed == variable) {
            true => Ok(()),
            false => {
                Err(Unset::Refused("a flow from afar reads only the variables under `allow.env` in agent.yaml".into()))
            }
        }
    }
}

impl Settings for FleetSettings {
    fn check(&self, objections: &mut Objections) {
        self.connection.check("connection", objections);
        if self.trusted_keys.is_empty() {
            objections.error("trusted_keys", "no key is trusted", "`weirgate fleet keygen ops` writes ops.pub");
        }
        if self.heartbeat < Period::seconds(1) {
            objections.error("heartbeat", "the shortest is 1s", "leave the key out for one a minute");
        }
    }
}

impl FleetSettings {
    /// A named connection gets the fleet's last will in `connections`, so that a flow which uses it shares the client.
    pub fn read(
        mut fleet: Node,
        connections: Option<&mut Node>,
        device: &Arc<Device>,
        findings: &mut Findings,
    ) -> Option<Self> {
        let connection =
            take_connection(&mut fleet, connections, &device.id).map_err(|mistake| findings.push(mistake)).ok()?;
        fleet.insert("connection", connection);
        let mut scope = Scope::new(device);
        scope.engine_keys = OWN_KEYS.map(String::from).into();
        scope.enter(|| settings::read_checked(&fleet, findings)).0
    }

    pub fn topics(&self) -> Topics {
        self.prefix.parse().expect("it was checked when it was read")
    }
}

fn take_connection(fleet: &mut Node, connections: Option<&mut Node>, id: &str) -> Result<Node, Finding> {
    let prefix = fleet.get("prefix").and_then(Node::as_str).unwrap_or(DEFAULT_PREFIX);
    let topics: Topics = prefix.parse().map_err(|rule| Finding::error(fleet.locate("prefix"), rule))?;
    let mut inline = fleet.take(|key| !OWN_KEYS.contains(&key));
    let connection = match (fleet.take(|key| key == "connection").get("connection"), inline.entries().first()) {
        (None, _) => {
            // With a client of its own, nothing of a session is worth keeping: all that matters is retained.
            add_defaults(&mut inline, &format!("{{ session_expiry: 0s, client_id: '{id}-fleet' }}"))?;
            &mut inline
        }
        (Some(_), Some((key, _))) => {
            let mistake = Finding::error(&key.span, format!("unknown key `{}`", key.as_str().unwrap_or_default()));
            return Err(mistake.help("beside `connection`, there are `trusted_keys`, `prefix` and `heartbeat`"));
        }
        (Some(Node { shape: Shape::Scalar { text: name, .. }, span }), None) => {
            let known = connections.iter().flat_map(|all| all.entries()).filter_map(|(key, _)| key.as_str());
            let unknown = Finding::error(span, format!("this file has no connection named `{name}`"));
            let unknown = unknown.help(suggest(name, known));
            connections.and_then(|all| all.get_mut(name)).ok_or(unknown)?
        }
        (Some(other), None) => {
            return Err(Finding::error(&other.span, "this is no name").help("write `url` straight under `fleet`"));
        }
    };
    if let Some((key, _)) = connection.entry("will") {
        return Err(Finding::error(&key.span, "fleet control sets this connection's last will").help("remove `will`"));
    }
    let online = topics.device("{{ agent.id }}", "online");
    add_defaults(connection, &format!("will: {{ topic: '{online}', content: 'false', retain: true }}"))?;
    Ok(connection.clone())
}

fn add_defaults(settings: &mut Node, yaml: &str) -> Result<(), Finding> {
    for (key, value) in Node::parse(&SourceFile::new("", yaml))?.entries() {
        if let Some(key) = key.as_str().filter(|key| settings.get(key).is_none()) {
            settings.insert(key, value.clone());
        }
    }
    Ok(())
}
