//! Keeps a device in reach when its flow ends the agent at every start, before any push could arrive.
//!
//! A power cut looks the same, so the flow is not rejected. It only starts later, and later each time.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::Member;
use crate::flows::Origin;

/// A flow that has run for this long has left time for a push.
const STEADY: Duration = Duration::from_secs(60);
const SHORT_RUNS_TOLERATED: u64 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// How many runs in a row were neither steady nor stopped. The count is a file's length, so it is never torn, and
/// needs no room on a full disk.
pub struct ShortRuns(PathBuf);

impl ShortRuns {
    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.join("short-runs"))
    }

    pub fn count(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    /// How long the flow should wait, if at all.
    pub fn pause(&self) -> Option<Duration> {
        let excess = self.count().checked_sub(SHORT_RUNS_TOLERATED + 1)?;
        Some(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << excess.min(16))))
    }

    /// A run counts as short from before it begins, until [`Self::forget`].
    pub fn add(&self) {
        let grow = || -> io::Result<()> {
            let file = File::options().create(true).append(true).open(&self.0)?;
            file.set_len(self.count() + 1)?;
            file.sync_all()
        };
        grow().unwrap_or_else(|error| tracing::warn!("cannot write {}: {error}", self.0.display()));
    }

    pub fn forget(&self) {
        _ = fs::remove_file(&self.0);
    }
}

impl Member {
    /// Starts a flow that was put off, unless another has come meanwhile, and notes when the run has become steady.
    pub(super) async fn see_start_through(self: Rc<Self>) {
        while let Some(pause) = self.membership.put_off_by.get() {
            sleep(pause).await;
            let _turn = self.commands.turn().await;
            if self.flows.running().plan.is_on_trial {
                continue;
            }
            self.membership.put_off_by.set(None);
            if self.flows.running().origin == Origin::None {
                self.membership.set_stuck(None);
                if let Err(error) = self.flows.switch_to(self.membership.best_flow(&self.flows)).await {
                    let version = self.membership.ledger().current().version;
                    self.membership.set_stuck(Some((version, &self.flows.explain(&error))));
                }
            }
        }
        sleep(STEADY).await;
        self.membership.short_runs.forget();
    }
}
