//! agent.yaml: what belongs to the device, and is the same whichever flow runs on it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{self, Finding, Findings, IndexMap, Node, Objections, Scope, Shape, SourceFile, Unset};
use weirgate_core::{Device, FilePath, Registry, Settings, Text, Value};
use weirgate_engine::plan::{self, Plan, Surroundings};
use weirgate_store::provenance::ProvenanceSettings;
use weirgate_store::{Quota, StorageSettings};

use crate::fleet::device::confine::Part;
use crate::fleet::{Allow, FleetSettings};
use crate::flows::Redactor;
use crate::identity;
use crate::logging::LogSettings;

/// Looked for in this order when none is named.
const USUAL_PLACES: [&str; 2] = ["agent.yaml", "/etc/weirgate/agent.yaml"];

/// The settings of one device. The file is optional, and so is each key.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AgentSettings {
    /// Names the device: `agent.id` in expressions, and part of each default MQTT client id.
    /// The default is made from the machine's identity at the first start, and kept in the data folder.
    pub id: Option<String>,
    /// Read as `agent.labels.NAME` in expressions.
    pub labels: IndexMap<String, String>,
    /// Read as `vars.NAME` in expressions.
    pub vars: IndexMap<String, Value>,
    /// The flow to run when the command line names none. The default is `flow.yaml` beside this file.
    pub flow: Option<FilePath>,
    /// Where queues and state are kept. The default is `weirgate-data` in the current folder.
    pub data_dir: Option<FilePath>,
    pub storage: StorageSettings,
    provenance: ProvenanceSettings,
    pub log: LogSettings,
    pub fleet: Option<FleetSettings>,
    #[cfg(feature = "cluster")]
    pub cluster: Option<crate::cluster::ClusterSettings>,
    pub allow: Allow,
    #[cfg(feature = "web")]
    pub web: crate::web::WebSettings,
    /// Named connections, which a flow uses like those in its own file.
    #[serde(rename = "connections")]
    _connections: IndexMap<String, Value>,
}

impl Settings for AgentSettings {
    fn check(&self, objections: &mut Objections) {
        if self.id.as_deref().is_some_and(|id| !identity::is_valid(id)) {
            objections.error(
                "id",
                "this id cannot be part of a topic",
                "use up to 64 letters, digits, `.`, `_` and `-`",
            );
        }
        #[cfg(feature = "web")]
        self.web.check(objections);
        #[cfg(feature = "cluster")]
        self.cluster.iter().for_each(|cluster| cluster.check(objections));
        let storage = StorageSettings { provenance: self.provenance.clone(), ..self.storage.clone() };
        if let Err(error) = Quota::new(&storage, self.data_dir.as_deref().or(Some(Path::new(".")))) {
            objections.error("storage.max_size", error.to_string(), "write sizes with a unit, as in 512 MiB");
        }
    }
}

pub struct Config {
    pub settings: AgentSettings,
    /// Where agent.yaml is, if there is one.
    pub path: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub default_flow: PathBuf,
    pub redactor: Redactor,
    pub connections: Option<Node>,
    quota: Quota,
}

impl Config {
    /// A mistake in the file comes back as [`Findings`].
    pub fn load(named: Option<&Path>, data_dir: Option<&Path>) -> Result<Self> {
        Self::load_keys(named, data_dir, None)
    }

    /// Only what leads to the agent and its data. The rest may need variables that are set for the service alone.
    pub fn load_for_commands(named: Option<&Path>, data_dir: Option<&Path>) -> Result<Self> {
        // The id is only shown, so a command does without one that it cannot read.
        Self::load_keys(named, data_dir, Some(&["id", "data_dir", "storage", "provenance"]))
            .or_else(|_| Self::load_keys(named, data_dir, Some(&["data_dir", "storage", "provenance"])))
    }

    fn load_keys(named: Option<&Path>, data_dir: Option<&Path>, only: Option<&[&str]>) -> Result<Self> {
        let path = named.or_else(|| USUAL_PLACES.into_iter().map(Path::new).find(|path| path.exists()));
        let redactor = Redactor::default();
        let (settings, connections, fleet) =
            path.map(|path| read(path, &redactor, only)).transpose()?.unwrap_or_default();
        let data_dir = data_dir.or(settings.data_dir.as_deref()).unwrap_or(Path::new("weirgate-data")).to_owned();
        let beside = || path.and_then(Path::parent).unwrap_or(Path::new("")).join("flow.yaml");
        let default_flow = settings.flow.as_deref().map_or_else(beside, Path::to_owned);
        let quota = Quota::new(&settings.storage, (!settings.storage.memory).then_some(&data_dir))?;
        let mut config =
            Self { settings, path: path.map(Into::into), data_dir, default_flow, redactor, connections, quota };
        // It comes last, since its topics and client id hold the device's id.
        if let Some(fleet) = fleet {
            let (device, mut findings) = (config.device(), Findings::default());
            let fleet = FleetSettings::read(fleet, config.connections.as_mut(), &device, &mut findings);
            config.settings.fleet = Some(fleet.ok_or(findings)?);
        }
        Ok(config)
    }

    /// `None` when everything is kept in memory.
    pub fn store_folder(&self) -> Option<&Path> {
        (!self.settings.storage.memory).then_some(&self.data_dir)
    }

    pub fn device(&self) -> Arc<Device> {
        Arc::new(Device {
            id: self.settings.id.as_deref().map_or_else(|| identity::of_device(&self.data_dir), Text::from),
            labels: self.settings.labels.clone().into_iter().collect(),
            vars: self.settings.vars.clone().into_iter().collect(),
            cluster: self.cluster_name().map(Text::from),
        })
    }

    pub fn cluster_name(&self) -> Option<&str> {
        cfg_select! {
            feature = "cluster" => { self.settings.cluster.as_ref().map(|cluster| cluster.name.as_str()) }
            _ => { None }
        }
    }

    /// Gives the plan and its warnings. Mistakes come back as [`Findings`].
    pub fn plan(&self, flow: &Arc<SourceFile>, registry: &Registry) -> Result<(Plan, Findings)> {
        self.plan_parsed(Node::parse(flow), registry, &|_| Ok(()))
    }

    /// `may_read` is asked about each environment variable.
    pub fn plan_parsed(
        &self,
        flow: Result<Node, Finding>,
        registry: &Registry,
        may_read: &dyn Fn(&str) -> Result<(), Unset>,
    ) -> Result<(Plan, Findings)> {
        #[cfg(feature = "workflows")]
        let (plan, findings) = crate::workflows::plan(flow, self, registry, may_read);
        #[cfg(not(feature = "workflows"))]
        let (plan, findings) =
            self.load_plan(flow, registry, &|name| may_read(name).and_then(|()| self.variable(name)));
        match plan.filter(|_| findings.errors() == 0) {
            Some(plan) => Ok((plan, findings)),
            None => Err(findings.into()),
        }
    }

    /// The plan is of no use if a finding is an error.
    pub fn load_plan(
        &self,
        flow: Result<Node, Finding>,
        registry: &Registry,
        variable: &dyn Fn(&str) -> Result<String, Unset>,
    ) -> (Option<Plan>, Findings) {
        let (device, connections, quota) = (self.device(), self.connections.as_ref(), self.quota);
        let (plan, mut findings) =
            plan::load_parsed(flow, &Surroundings { registry, device, connections, quota, variable });
        plan.iter().flat_map(|plan| &plan.steps).for_each(|step| self.check_client_id(&step.into(), &mut findings));
        #[cfg(feature = "cluster")]
        plan.iter().for_each(|plan| crate::cluster::advise(plan, &self.device(), &mut findings));
        (plan, findings)
    }

    pub fn variable(&self, name: &str) -> Result<String, Unset> {
        variable(name, &self.redactor)
    }

    pub fn check_client_id(&self, part: &Part, findings: &mut Findings) {
        let Some(fleet) = &self.settings.fleet else { return };
        for own in Scope::new(&self.device()).enter(|| fleet.connection.resources()).0 {
            if part.resources.iter().any(|it| it.name == own.name && it.terms != own.terms) {
                let mistake = Finding::error(part.name_span, format!("the management link uses {} too", own.name));
                findings.push(mistake.help("set another `client_id`, or share a connection of agent.yaml by name"));
            }
        }
    }
}

fn variable(name: &str, redactor: &Redactor) -> Result<String, Unset> {
    std::env::var(name).inspect(|value| redactor.note(name, value)).map_err(|_| Unset::Missing)
}

/// Gives the settings, and what is written under `connections` and `fleet`.
fn read(
    path: &Path,
    redactor: &Redactor,
    only: Option<&[&str]>,
) -> Result<(AgentSettings, Option<Node>, Option<Node>)> {
    let mut findings = Findings::default();
    let node = Node::parse(&SourceFile::read(path)?).map_err(|mistake| findings.push(mistake));
    let read = node.ok().and_then(|mut node| {
        node.take(|key| only.is_some_and(|wanted| !wanted.contains(&key)));
        node.expand_variables(&|name| variable(name, redactor), &mut findings);
        spell_out(&mut node, "storage", "memory", ("memory", "true"));
        spell_out(&mut node, "provenance", "off", ("enabled", "false"));
        spell_out(&mut node, "provenance", "on", ("enabled", "true"));
        let fleet = node.take(|key| key == "fleet").get("fleet").filter(|fleet| !fleet.is_null()).cloned();
        let (settings, _) = Scope::default().enter(|| settings::read_checked(&node, &mut findings));
        let mut settings: AgentSettings = settings?;
        #[cfg(feature = "cluster")]
        if fleet.is_none() && settings.cluster.as_ref().is_some_and(|cluster| cluster.is_open_to_others()) {
            let message = "with no password, whoever reaches ZooKeeper could change this node's flow";
            let help = "add `password_file`; configs/cluster sets ZooKeeper up for it";
            findings.push(Finding::error(node.locate("cluster.zookeeper"), message).help(help));
        }
        settings.storage.provenance = settings.provenance.clone();
        Some((settings, node.get("connections").cloned(), fleet))
    });
    read.filter(|_| findings.errors() == 0).ok_or_else(|| findings.into())
}

/// Turns `section: word` into the one setting that it is short for.
fn spell_out(settings: &mut Node, section: &str, word: &str, (key, value): (&str, &str)) {
    if let Some(word) = settings.get(section).filter(|written| written.as_str() == Some(word)).cloned() {
        let mut long = settings.take(|key| key == section);
        long.shape = Shape::Map(Vec::new());
        long.insert(key, Node { shape: Shape::Scalar { text: value.into(), quoted: false }, ..word });
        settings.insert(section, long);
    }
}
