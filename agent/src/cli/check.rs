//! `weirgate check`, and the same check before a run.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use weirgate_core::Registry;
use weirgate_core::settings::{Finding, Findings, SourceFile};
use weirgate_engine::Plan;

use super::{counted, print_json, wrong_call};
use crate::config::Config;

/// Gives the plan and its warnings.
pub fn load(config: &Config, flow: Option<&Path>, registry: &Registry) -> Result<(Plan, Findings)> {
    let hint = |error: anyhow::Error| match flow {
        Some(_) => error,
        None => anyhow::anyhow!("{error:#}; name a flow file"),
    };
    let file = SourceFile::read(flow.unwrap_or(&config.default_flow)).map_err(hint);
    file.and_then(|file| config.plan(&file, registry)).map_err(wrong_call)
}

pub fn report(loaded: Result<(Plan, Findings)>, json: bool, out: &mut impl Write) -> Result<()> {
    let findings = loaded.as_ref().map_or_else(|error| error.downcast_ref(), |(_, warnings)| Some(warnings));
    if let Some(findings) = findings.filter(|_| json) {
        let findings: Vec<_> = findings.all().iter().map(as_json).collect();
        print_json(out, &serde_json::json!({ "valid": loaded.is_ok(), "findings": findings }))?;
        out.flush()?;
    }
    let (plan, warnings) = loaded?;
    if !json {
        write!(io::stderr(), "{warnings}")?;
        let kind = if plan.is_job() { "a job that ends by itself" } else { "a flow that runs until stopped" };
        let warned = if warnings.all().is_empty() { String::new() } else { format!("; {}", tally(&warnings)) };
        writeln!(out, "valid: {kind}, with {}{warned}", counted(plan.steps.len() as u64, "processor"))?;
    }
    Ok(())
}

pub fn tally(findings: &Findings) -> String {
    let counts = [(findings.errors(), "error"), (findings.all().len() - findings.errors(), "warning")];
    let parts: Vec<_> = counts.iter().filter(|it| it.0 > 0).map(|(count, noun)| counted(*count as u64, noun)).collect();
    parts.join(", ")
}

pub fn log(warnings: &Findings) {
    for Finding { span, message, help, .. } in warnings.all() {
        tracing::warn!("{}:{}: {message}; {help}", span.file.path.display(), span.line_and_column().0);
    }
}

fn as_json(finding: &Finding) -> serde_json::Value {
    let (line, column) = finding.span.line_and_column();
    serde_json::json!({
        "severity": finding.label(),
        "file": finding.span.file.path.to_string_lossy(),
        "line": line,
        "column": column,
        "message": finding.message,
        "help": finding.help,
    })
}
