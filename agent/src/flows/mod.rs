//! The flow that runs, and the one way to change it: for SIGHUP, commands and pushes alike.

mod confined;
mod destinations;
mod difference;
mod dry_run;
mod graph;
mod secrets;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use twox_hash::XxHash3_64;
use weirgate_core::settings::{Findings, SourceFile};
use weirgate_core::{Registry, Timestamp};
use weirgate_engine::{Engine, Plan};

pub use self::destinations::Destinations;
pub use self::difference::Difference;
pub use self::dry_run::DryRun;
pub use self::graph::Graph;
#[cfg(feature = "workflows")]
pub use self::secrets::{HIDDEN, SHORTEST_SECRET, is_secret_name};
pub use self::secrets::{Redactor, first_written_secret, hide_secrets, restore_secrets, without_named_secrets};
#[cfg(feature = "cluster")]
use crate::cluster::Cluster;
use crate::commands::{WrongCall, is_wrong_call};
use crate::config::Config;
use crate::fleet::device::Membership;
use crate::logging::shortened;

/// A checked flow.
#[derive(Clone)]
pub struct Flow {
    pub file: Arc<SourceFile>,
    pub plan: Plan,
    pub warnings: Findings,
    pub origin: Origin,
    /// The version of the push that brought it, or 0. After a rollback, its plan has a later one.
    pub pushed_as: u64,
    /// The files that came with its push: each as it is written, and where it is kept.
    pub carried: Vec<(String, PathBuf)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// There is no flow.
    #[default]
    None,
    /// The device's own flow file.
    Local,
    Pushed,
}

impl Flow {
    /// Mistakes come back as [`Findings`].
    pub fn local(file: Arc<SourceFile>, config: &Config, registry: &Registry) -> Result<Self> {
        let (plan, warnings) = config.plan(&file, registry)?;
        Self { file, plan, warnings, origin: Origin::Local, pushed_as: 0, carried: Vec::new() }.with_files_tried(config)
    }

    /// Finds what is wrong with its tables and modules. A mistake may quote them, so a flow that has been refused
    /// already opens none.
    pub fn with_files_tried(mut self, config: &Config) -> Result<Self> {
        if self.warnings.errors() == 0 {
            self.plan.try_files(&config.device(), &mut self.warnings);
        }
        if self.warnings.errors() == 0 { Ok(self) } else { Err(self.warnings.into()) }
    }

    pub fn none() -> Self {
        let (file, plan) = (SourceFile::new("", ""), Plan::empty());
        Self { file, plan, warnings: Findings::default(), origin: Origin::None, pushed_as: 0, carried: Vec::new() }
    }
}

/// A mistake or a warning, without the line it is in, which may hold a secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Remark {
    /// `error` or `warning`.
    pub severity: String,
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub message: String,
    pub help: String,
}

impl Remark {
    pub fn all(findings: &Findings, redactor: &Redactor) -> Vec<Self> {
        let remark = |finding: &weirgate_core::settings::Finding| {
            let (line, column) = finding.span.line_and_column();
            let (severity, file) = (finding.label().into(), finding.span.file.path.to_string_lossy().into());
            let [message, help] = [&finding.message, &finding.help].map(|text| shortened(&redactor.apply(text)));
            Self { severity, file, line, column, message, help }
        };
        findings.all().iter().map(remark).collect()
    }

    /// In one line.
    pub fn errors(findings: &Findings, redactor: &Redactor) -> String {
        let remarks = Self::all(findings, redactor);
        remarks.iter().filter(|it| it.severity == "error").map(ToString::to_string).collect::<Vec<_>>().join(" | ")
    }
}

impl std::fmt::Display for Remark {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { file, line, column, message, help, .. } = self;
        write!(out, "{file}:{line}:{column}: {message}{}{help}", if help.is_empty() { "" } else { "; " })
    }
}

pub struct Flows {
    pub config: Rc<Config>,
    pub registry: Rc<Registry>,
    pub engine: Engine,
    /// The device's own flow file.
    pub path: PathBuf,
    /// `None` for an agent that is in no fleet.
    pub membership: Option<Rc<Membership>>,
    #[cfg(feature = "cluster")]
    pub cluster: Option<Rc<Cluster>>,
    pub changed_at: Cell<Instant>,
    /// Told of each change.
    pub switched: Notify,
    /// False until the first flow runs.
    pub has_begun: Cell<bool>,
    running: RefCell<Rc<Flow>>,
}

impl Flows {
    pub fn new(config: Rc<Config>, registry: Rc<Registry>, engine: Engine, path: PathBuf) -> Result<Self> {
        let membership = config.settings.fleet.as_ref().map(|it| Membership::open(&config, it).map(Rc::new));
        let (membership, running) = (membership.transpose()?, RefCell::new(Rc::new(Flow::none())));
        let (changed_at, switched) = (Cell::new(Instant::now()), Notify::new());
        Ok(Self {
            #[cfg(feature = "cluster")]
            cluster: config.settings.cluster.as_ref().map(|it| Cluster::open(&config, it).map(Rc::new)).transpose()?,
            config,
            registry,
            engine,
            path,
            membership,
            changed_at,
            switched,
            has_begun: Cell::new(false),
            running,
        })
    }

    pub fn running(&self) -> Rc<Flow> {
        self.running.borrow().clone()
    }

    pub fn check_local(&self, file: Arc<SourceFile>) -> Result<Flow> {
        Flow::local(file, &self.config, &self.registry)
    }

    pub fn read_local(&self) -> Result<Flow> {
        self.check_local(SourceFile::read(&self.path)?)
    }

    /// Why a flow could not be loaded, in one line that holds no secret.
    pub fn explain(&self, error: &anyhow::Error) -> String {
        let Some(findings) = error.downcast_ref() else { return self.config.redactor.apply(&format!("{error:#}")) };
        Remark::errors(findings, &self.config.redactor)
    }

    /// An error as another machine may see it.
    pub fn for_afar(&self, error: &anyhow::Error) -> anyhow::Error {
        match self.explain(error) {
            text if is_wrong_call(error) => WrongCall(text).into(),
            text => anyhow::anyhow!(text),
        }
    }

    async fn run(&self, plan: &Plan) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = &self.cluster {
            return cluster.run(plan, &self.engine).await;
        }
        self.engine.apply(plan.clone()).await
    }

    /// After an error the flow that ran before runs again. The caller has the turn to make changes.
    pub async fn switch_to(&self, mut flow: Flow) -> Result<Difference> {
        // Outside a fleet or a cluster nobody gives out versions, and events should still tell one edit from the next.
        if self.membership.is_none() && self.config.cluster_name().is_none() {
            flow.plan.version = saved_at(&self.path).unwrap_or_default();
        }
        // A device starts again by itself, which is no request to run its job again.
        if self.membership.is_some() && self.config.cluster_name().is_none() && flow.plan.is_job() {
            flow.plan.one_off = Some(XxHash3_64::oneshot_with_seed(flow.pushed_as, flow.file.text.as_bytes()));
        }
        let before = self.running();
        if let Err(error) = self.run(&flow.plan).await {
            self.run(&before.plan).await?;
            return Err(error);
        }
        for warning in Remark::all(&flow.warnings, &self.config.redactor) {
            tracing::warn!("{warning}");
        }
        let difference = Difference::between(&before.plan, &flow.plan);
        #[cfg(feature = "workflows")]
        let difference = difference.with_workflows(&before, &flow);
        let has_flow = flow.origin != Origin::None;
        self.running.replace(Rc::new(flow));
        self.has_begun.set(true);
        if difference != Difference::default() {
            self.changed_at.set(Instant::now());
        }
        self.switched.notify_one();
        self.engine.on_flow_thread(async move || weirgate_mqtt::flow_changed(has_flow)).await?;
        Ok(difference)
    }

    /// Runs the flow and a candidate on the sources' recent input, and sends and stores nothing.
    pub async fn dry_run(&self, candidate: &Plan) -> Result<DryRun> {
        let input = self.engine.recent_input().await?;
        Ok(DryRun::compare(&self.running().plan, candidate, &input, &self.config))
    }
}

fn saved_at(path: &Path) -> Option<u64> {
    Timestamp::try_from(path.metadata().ok()?.modified().ok()?).ok().map(version_at)
}

/// In UTC, as in 20270104185232, like the version of a push.
pub fn version_at(time: Timestamp) -> u64 {
    time.strftime("%Y%m%d%H%M%S").to_string().parse().unwrap_or_default()
}
