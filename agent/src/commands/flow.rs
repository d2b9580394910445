//! Reading, checking and changing the running flow.

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{SourceFile, suggest};
use weirgate_engine::plan::Step;
use weirgate_store::write_atomically;

use super::{Commands, NotFound, WrongCall};
use crate::flows::{Difference, DryRun, Flow, Flows, Origin, Remark, hide_secrets, restore_secrets};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FlowText {
    /// A password that is written out shows as `<hidden>`, which a check or an apply takes for its old value.
    pub text: String,
    pub origin: Origin,
    pub version: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    pub valid: bool,
    pub findings: Vec<Remark>,
    /// How a valid flow differs from the running one, in its settings and on recent input.
    pub dry_run: Option<DryRun>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    #[serde(flatten)]
    pub difference: Difference,
    pub warnings: Vec<Remark>,
    /// Queues that hold records and that the new flow does not read.
    pub unread_queues: Vec<String>,
}

impl Commands {
    pub fn flows(&self) -> Result<&Flows> {
        self.flows.as_deref().ok_or_else(|| WrongCall("the agent is not running".into()).into())
    }

    pub(super) fn flow_text(&self) -> Result<FlowText> {
        let flow = self.flows()?.running();
        Ok(FlowText { text: hide_secrets(&flow.file), origin: flow.origin, version: flow.plan.version })
    }

    fn check_text(&self, text: &str, is_confined: bool) -> Result<Flow> {
        let flows = self.flows()?;
        if is_confined {
            return flows.check_confined(text);
        }
        flows.check_local(restore_secrets(text, &SourceFile::new(&flows.path, &flows.running().file.text))?)
    }

    pub(super) async fn check_flow(&self, text: &str, is_confined: bool) -> Result<Checked> {
        self.try_flow(self.check_text(text, is_confined)).await
    }

    pub async fn try_flow(&self, loaded: Result<Flow>) -> Result<Checked> {
        let flows = self.flows()?;
        let remarks = |findings| Remark::all(findings, &flows.config.redactor);
        match &loaded {
            Ok(flow) => {
                let dry_run = flows.dry_run(&flow.plan).await?;
                #[cfg(feature = "workflows")]
                let dry_run =
                    DryRun { difference: dry_run.difference.with_workflows(&flows.running(), flow), ..dry_run };
                Ok(Checked { valid: true, findings: remarks(&flow.warnings), dry_run: Some(dry_run) })
            }
            Err(error) => match error.downcast_ref() {
                Some(findings) => Ok(Checked { valid: false, findings: remarks(findings), dry_run: None }),
                None => bail!(WrongCall(flows.explain(error))),
            },
        }
    }

    pub(super) async fn apply_flow(&self, text: &str, is_confined: bool) -> Result<Applied> {
        let flows = self.flows()?;
        // A cluster's flow can be changed through any node.
        if flows.config.cluster_name().is_none() {
            self.keep_pushed_flow()?;
        }
        let flow = self.admit(self.check_text(text, is_confined)).await?;
        // Through any link, and as private as it was.
        let path = flows.path.canonicalize().unwrap_or_else(|_| flows.path.clone());
        let permissions = path.metadata().map(|file| file.permissions());
        write_atomically(&path, flow.file.text.as_bytes())
            .and_then(|()| permissions.map_or(Ok(()), |it| std::fs::set_permissions(&path, it)))
            .with_context(|| format!("cannot write {}; the running flow is unchanged", path.display()))?;
        self.switch_to(flow).await
    }

    pub(super) async fn reload(&self, replaces_push: bool) -> Result<Applied> {
        if replaces_push { self.keep_trial() } else { self.keep_pushed_flow() }?;
        self.switch_to(self.admit(self.flows()?.read_local()).await?).await
    }

    /// A stray SIGHUP must not undo a push.
    fn keep_pushed_flow(&self) -> Result<()> {
        let flows = self.flows()?;
        let is_pushed =
            flows.running().origin == Origin::Pushed || flows.membership.iter().any(|it| it.has_pushed_flow());
        let refusal = "this device has a pushed flow; `weirgate reload --local` goes back to its own flow file";
        ensure!(!is_pushed, WrongCall(refusal.into()));
        Ok(())
    }

    fn keep_trial(&self) -> Result<()> {
        let is_on_trial = self.flows()?.running().plan.is_on_trial;
        ensure!(!is_on_trial, WrongCall("a pushed flow is on trial; try again after it".into()));
        Ok(())
    }

    async fn admit(&self, checked: Result<Flow>) -> Result<Flow> {
        let flows = self.flows()?;
        let refuse = |error| WrongCall(format!("the running flow is unchanged: {}", flows.explain(&error)));
        #[cfg(feature = "cluster")]
        if let (Some(cluster), Ok(flow)) = (&flows.cluster, &checked) {
            cluster.propose(flow, flows).await.map_err(refuse)?;
        }
        Ok(checked.map_err(refuse)?)
    }

    async fn switch_to(&self, flow: Flow) -> Result<Applied> {
        let flows = self.flows()?;
        #[cfg(feature = "cluster")]
        let flow = match &flows.cluster {
            Some(cluster) => cluster.share(flow).await?,
            None => flow,
        };
        let warnings = Remark::all(&flow.warnings, &flows.config.redactor);
        flows.membership.iter().try_for_each(|membership| membership.return_to_own_flow())?;
        let difference = flows.switch_to(flow).await?;
        Ok(Applied { difference, warnings, unread_queues: self.warn_of_unread_queues().await? })
    }

    pub(super) fn step(&self, name: &str) -> Result<Step> {
        let flow = self.flows()?.running();
        let hint = suggest(name, flow.plan.steps.iter().map(|step| step.name.as_str()));
        let step = flow.plan.step(name).cloned();
        step.ok_or_else(|| NotFound(format!("there is no processor `{name}`; {hint}")).into())
    }

    /// Gives the processors that are held back now.
    pub(super) async fn set_stopped(&self, name: &str, is_stopped: bool) -> Result<Vec<weirgate_core::Text>> {
        let (flows, step) = (self.flows()?, self.step(name)?);
        self.keep_trial()?;
        flows.engine.set_stopped(step.name, is_stopped).await?;
        Ok(flows.engine.status().await?.processors.into_iter().filter(|it| it.held).map(|it| it.name).collect())
    }
}
