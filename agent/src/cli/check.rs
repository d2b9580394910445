//! `weirgate check`, and the same check before a run.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use weirgate_core::Registry;
use weirgate_core::settings::{Findings, SourceFile};

use super::{counted, print_json, wrong_call};
use crate::agent::FirstFlow;
use crate::config::Config;
use crate::fleet::PublicKey;
use crate::flows::{Flow, Redactor, Remark};
use crate::logging;

pub fn load(config: &Config, flow: Option<&Path>, registry: &Registry) -> Result<Flow> {
    let hint = |error: anyhow::Error| match flow {
        Some(_) => error,
        None if config.default_flow.exists() => error,
        None => anyhow::anyhow!("{error:#}; name a flow file"),
    };
    let file = SourceFile::read(flow.unwrap_or(&config.default_flow)).map_err(hint);
    file.and_then(|file| Flow::local(file, config, registry)).map_err(wrong_call)
}

/// A device in a fleet starts with a flow file that is wrong or missing too, so that a push can mend it. A node of a
/// cluster needs none.
pub fn first_flow(config: &Config, flow: Option<PathBuf>, registry: &Registry) -> Result<FirstFlow> {
    let Some(fleet) = &config.settings.fleet else {
        let path = flow.as_ref().unwrap_or(&config.default_flow);
        if config.cluster_name().is_some() && !path.exists() {
            return Ok(FirstFlow::Checked(Box::new(Flow { file: SourceFile::new(path, ""), ..Flow::none() })));
        }
        return Ok(FirstFlow::Checked(Box::new(load(config, flow.as_deref(), registry)?)));
    };
    fleet.trusted_keys.iter().try_for_each(|path| PublicKey::read(path).map(drop)).map_err(wrong_call)?;
    Ok(FirstFlow::OfFleet(flow.unwrap_or_else(|| config.default_flow.clone())))
}

pub fn report(loaded: Result<Flow>, json: bool, out: &mut impl Write) -> Result<()> {
    let findings = loaded.as_ref().map_or_else(|error| error.downcast_ref(), |flow| Some(&flow.warnings));
    if let Some(findings) = findings.filter(|_| json) {
        let findings = Remark::all(findings, &Redactor::default());
        print_json(out, &serde_json::json!({ "valid": loaded.is_ok(), "findings": findings }))?;
        out.flush()?;
    }
    let flow = loaded?;
    let Flow { plan, warnings, .. } = &flow;
    if !json {
        logging::tell(warnings);
        let kind = if plan.is_job() { "a job that ends by itself" } else { "a flow that runs until stopped" };
        let warned = if warnings.all().is_empty() { String::new() } else { format!("; {}", tally(warnings)) };
        #[cfg(feature = "workflows")]
        if let count @ 1.. = crate::workflows::names_in(&flow.file).len() {
            return Ok(writeln!(out, "valid: a flow with {}{warned}", counted(count as u64, "workflow"))?);
        }
        writeln!(out, "valid: {kind}, with {}{warned}", counted(plan.steps.len() as u64, "processor"))?;
    }
    Ok(())
}

pub fn tally(findings: &Findings) -> String {
    let counts = [(findings.errors(), "error"), (findings.warnings(), "warning")];
    let parts: Vec<_> = counts.iter().filter(|it| it.0 > 0).map(|(count, noun)| counted(*count as u64, noun)).collect();
    parts.join(", ")
}
