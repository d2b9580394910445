//! `weirgate test`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use weirgate_core::Registry;

use super::{check, counted, print_json, wrong_call};
use crate::config::Config;
use crate::flow_test::{Script, Verdict};

const INFIX: &str = ".test";

/// A flow and its tests, from the name of either.
fn pair(named: &Path) -> (PathBuf, PathBuf) {
    let (stem, extension) =
        (named.file_stem().unwrap_or_default().to_string_lossy(), named.extension().unwrap_or("yaml".as_ref()));
    let beside =
        |infix| named.with_file_name(format!("{}{infix}.{}", stem.trim_end_matches(INFIX), extension.display()));
    (if stem.ends_with(INFIX) { beside("") } else { named.to_owned() }, beside(INFIX))
}

pub async fn run(
    mut flows: Vec<PathBuf>,
    config: &dyn Fn() -> Result<Config>,
    registry: &Registry,
    json: bool,
    out: &mut impl Write,
) -> Result<()> {
    if flows.is_empty() {
        flows.push(config()?.default_flow);
    }
    let (mut pairs, mut verdicts): (Vec<_>, Vec<Verdict>) =
        (flows.iter().map(|named| pair(named)).collect(), Vec::new());
    pairs.dedup();
    for (flow, tests) in pairs {
        let script = Script::read(&tests).map_err(wrong_call)?;
        let (device, flow) = script.with_environment(|| {
            let config = script.apply_to(config()?);
            anyhow::Ok((config.device(), check::load(&config, Some(&flow), registry)?))
        })?;
        verdicts.extend(script.play(&flow.plan, &device).await?);
    }
    let failed = verdicts.iter().filter(|verdict| !verdict.passed).count();
    if json {
        print_json(
            out,
            &serde_json::json!({ "passed": verdicts.len() - failed, "failed": failed, "tests": verdicts }),
        )?;
    } else {
        verdicts.iter().try_for_each(|verdict| write!(out, "{verdict}"))?;
        writeln!(out, "{} passed", counted((verdicts.len() - failed) as u64, "test"))?;
    }
    out.flush()?;
    ensure!(failed == 0, "{} failed", counted(failed as u64, "test"));
    Ok(())
}
