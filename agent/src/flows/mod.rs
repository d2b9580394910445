//! The flow that runs, and the one way to change it: for SIGHUP, commands and pushes alike.

mod difference;
mod dry_run;
mod secrets;

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Registry;
use weirgate_core::settings::{Findings, SourceFile};
use weirgate_engine::{Engine, Plan};

pub use self::difference::Difference;
pub use self::dry_run::DryRun;
pub use self::secrets::{Redactor, hide_secrets, restore_secrets};
use crate::config::Config;

/// A checked flow.
#[derive(Clone)]
pub struct Flow {
    pub file: Arc<SourceFile>,
    pub plan: Plan,
    pub warnings: Findings,
    pub origin: Origin,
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
        Ok(Self { file, plan, warnings, origin: Origin::Local })
    }

    pub fn none() -> Self {
        Self { file: SourceFile::new("", ""), plan: Plan::empty(), warnings: Findings::default(), origin: Origin::None }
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
            let [message, help] = [&finding.message, &finding.help].map(|text| redactor.apply(text));
            Self { severity, file, line, column, message, help }
        };
        findings.all().iter().map(remark).collect()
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
    running: RefCell<Rc<Flow>>,
}

impl Flows {
    pub fn new(config: Rc<Config>, registry: Rc<Registry>, engine: Engine, path: PathBuf) -> Self {
        Self { config, registry, engine, path, running: RefCell::new(Rc::new(Flow::none())) }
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
        let remarks = Remark::all(findings, &self.config.redactor);
        let errors: Vec<_> = remarks.iter().filter(|it| it.severity == "error").map(ToString::to_string).collect();
        errors.join(" | ")
    }

    /// After an error the flow that ran before runs again. The caller has the turn to make changes.
    pub async fn switch_to(&self, flow: Flow) -> Result<Difference> {
        let before = self.running();
        if let Err(error) = self.engine.apply(flow.plan.clone()).await {
            self.engine.apply(before.plan.clone()).await?;
            return Err(error);
        }
        for warning in Remark::all(&flow.warnings, &self.config.redactor) {
            tracing::warn!("{warning}");
        }
        let difference = Difference::between(&before.plan, &flow.plan);
        self.running.replace(Rc::new(flow));
        self.engine.on_flow_thread(async || weirgate_mqtt::forget_departed_subscribers()).await?;
        Ok(difference)
    }

    /// Runs the flow and a candidate on the sources' recent input, and sends and stores nothing.
    pub async fn dry_run(&self, candidate: &Plan) -> Result<DryRun> {
        let input = self.engine.recent_input().await?;
        Ok(DryRun::compare(&self.running().plan, candidate, &input, &self.config))
    }
}
