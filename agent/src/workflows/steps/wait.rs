//! The step that waits for a run's input files.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{Period, Record, Settings, Template};
use weirgate_processors::PathTemplate;

use super::previewed;
use crate::workflows::runner::Attempt;

const FIRST_LOOK: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Waits until files are there and have stopped growing. It fails at its `timeout`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitStep {
    /// The path of each.
    #[schemars(with = "Vec<Template>")]
    files: Vec<PathTemplate>,
    /// How long all of them must stay unchanged.
    #[serde(default = "default_settle")]
    settle: Period,
}

fn default_settle() -> Period {
    Period::seconds(5)
}

impl Settings for WaitStep {
    fn check(&self, objections: &mut Objections) {
        if self.files.is_empty() {
            objections.error("files", "there is no file to wait for", "write a path like \"in/{{ params.day }}.csv\"");
        }
        if let Some(at) = self.files.iter().position(|path| path.fixed_name().is_some_and(|name| name.contains('*'))) {
            objections.error(
                &format!("files.{at}"),
                "`*` matches nothing here",
                "name each file, or a file that marks the end",
            );
        }
    }
}

impl WaitStep {
    pub fn preview(&self, scope: &Record) -> Result<String, String> {
        let one = |path: &PathTemplate| previewed(&path.to_string(), || Ok(path.resolve(scope)?.display().to_string()));
        self.files.iter().map(one).collect::<Result<Vec<_>, _>>().map(|paths| paths.join(", "))
    }

    pub async fn run(&self, attempt: &Attempt) -> Result<()> {
        let paths = self.files.iter().map(|path| path.resolve(&attempt.scope)).collect::<Result<Vec<_>, _>>();
        let paths = paths.map_err(|why| anyhow!(why))?;
        let (mut seen, mut since, mut pause) = (None, Instant::now(), FIRST_LOOK);
        loop {
            let now: Result<Vec<_>, _> = paths.iter().map(|path| version_of(path)).collect();
            if seen.as_ref() != Some(&now) {
                let state = now.as_ref().err().cloned().unwrap_or("the files are still changing".into());
                if now.is_err() {
                    attempt.log(&format!("waiting for {state}"));
                }
                attempt.waits_for(move || Some(state.clone()));
                (seen, since) = (Some(now.clone()), Instant::now());
            }
            if now.is_ok() && since.elapsed() >= self.settle.0 {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

fn version_of(path: &Path) -> Result<(u64, Option<SystemTime>), String> {
    path.metadata()
        .map(|file| (file.len(), file.modified().ok()))
        .map_err(|error| format!("{}: {error}", path.display()))
}
