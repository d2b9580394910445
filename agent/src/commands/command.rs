//! What can be asked of an agent, as it travels through every door.

#[cfg(feature = "workflows")]
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use weirgate_core::Text;

#[cfg(feature = "provenance")]
use super::Filter;
#[cfg(feature = "workflows")]
use super::{JobAction, Submission};
use super::{Selection, WrongCall};
use crate::logging::Level;

/// Parsed, a small value takes forty times its size.
const MAX_VALUES: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    /// Answers with `Status`.
    Status,
    /// Answers with `Records`: those that match, from the offset `from` on.
    QueueRead {
        selection: Selection,
        from: u64,
        limit: usize,
    },
    /// Answers with a piece of a large record's content in base64, from the byte `at` on. It is empty at the end.
    QueueContent {
        selection: Selection,
        from: u64,
        at: u64,
    },
    /// Feeds records to the processor `to`, or each to the one it failed in. Answers with `Moved`.
    QueueRetry {
        selection: Selection,
        to: Option<Text>,
    },
    /// Answers with `Moved`.
    QueuePurge {
        selection: Selection,
    },
    LogLevel {
        level: Level,
    },
    /// Reads the flow file again. Answers with `Applied`.
    Reload {
        /// Even if that replaces a pushed flow.
        #[serde(default)]
        local: bool,
    },
    /// Answers with `FlowText`.
    FlowGet,
    /// Answers with `Graph`.
    FlowGraph,
    /// Checks a flow and runs it on recent input, changing nothing. Answers with `Checked`.
    FlowCheck {
        text: String,
        /// What it changes is held to `allow` in agent.yaml.
        #[serde(default)]
        confined: bool,
    },
    /// Writes the flow file and runs it. Answers with `Applied`.
    FlowApply {
        text: String,
        #[serde(default)]
        confined: bool,
    },
    /// Answers with the names of the processors that are held back.
    ProcessorStop {
        processor: Text,
    },
    ProcessorStart {
        processor: Text,
    },
    /// Waits up to a second for records from `processor` or `processor.port`. Answers with `Tapped`.
    Tap {
        output: String,
        tap: Option<u32>,
    },
    /// Answers with `Found`.
    #[cfg(feature = "provenance")]
    ProvenanceSearch {
        filter: Filter,
        after: Option<String>,
        limit: usize,
    },
    /// Answers with `Lineage`.
    #[cfg(feature = "provenance")]
    ProvenanceLineage {
        id: String,
    },
    /// Answers with `Shown`.
    #[cfg(feature = "provenance")]
    ProvenanceShow {
        id: String,
    },
    /// Answers with `Replayed`.
    #[cfg(feature = "provenance")]
    ProvenanceReplay {
        filter: Filter,
        to: Option<Text>,
        dry_run: bool,
    },
    /// Answers with the new run's summary, or for a dry run with its preview.
    #[cfg(feature = "workflows")]
    JobSubmit {
        #[serde(flatten)]
        submission: Submission,
        /// Where the text is from, so that its relative paths start there. It counts only for a user on the device.
        path: Option<PathBuf>,
        #[serde(default)]
        dry_run: bool,
    },
    /// Answers with the run's summary.
    #[cfg(feature = "workflows")]
    JobChange {
        id: u64,
        action: JobAction,
        /// For a rerun, steps to run again though they succeeded.
        #[serde(default)]
        from: Vec<Text>,
    },
    /// Answers with `Jobs`.
    #[cfg(feature = "workflows")]
    JobList {
        workflow: Option<Text>,
        limit: usize,
    },
    /// Answers with the run.
    #[cfg(feature = "workflows")]
    JobShow {
        id: u64,
    },
    /// Answers with `JobLog`. While the run goes on, it waits up to a second for lines past the number `after`.
    #[cfg(feature = "workflows")]
    JobLogs {
        id: u64,
        after: u64,
    },
    /// Asks each node for its status. Answers with [`crate::cluster::ClusterStatus`].
    #[cfg(feature = "cluster")]
    ClusterStatus,
    /// Has a node close its sources and move its records to the others. It goes on after the answer.
    #[cfg(feature = "cluster")]
    ClusterOffload {
        node: String,
    },
    #[cfg(feature = "cluster")]
    ClusterResume {
        node: String,
    },
    #[cfg(feature = "cluster")]
    ClusterRemove {
        node: String,
    },
    /// Answers with the latest of `Change`, newest first.
    Audit {
        limit: usize,
    },
}

impl Command {
    pub fn read(json: &[u8]) -> Result<Self> {
        limit_values(json)?;
        serde_json::from_slice(json).map_err(|error| WrongCall(format!("this is no command: {error}")).into())
    }

    pub(super) fn changes_something(&self) -> bool {
        match self {
            Self::Status | Self::QueueRead { .. } | Self::QueueContent { .. } | Self::Audit { .. } => false,
            Self::FlowGet | Self::FlowGraph | Self::FlowCheck { .. } | Self::Tap { .. } => false,
            #[cfg(feature = "provenance")]
            Self::ProvenanceSearch { .. } | Self::ProvenanceLineage { .. } | Self::ProvenanceShow { .. } => false,
            #[cfg(feature = "provenance")]
            Self::ProvenanceReplay { dry_run, .. } => !dry_run,
            #[cfg(feature = "workflows")]
            Self::JobList { .. } | Self::JobShow { .. } | Self::JobLogs { .. } => false,
            #[cfg(feature = "workflows")]
            Self::JobSubmit { dry_run, .. } => !dry_run,
            #[cfg(feature = "cluster")]
            Self::ClusterStatus => false,
            _ => true,
        }
    }

    /// For the log. A flow's text and a run's parameters are left out, as they may hold a password.
    pub fn summary(&self) -> String {
        let mut summary = serde_json::to_value(self).unwrap_or_default();
        summary.as_object_mut().into_iter().for_each(|keys| keys.retain(|key, _| key != "text" && key != "params"));
        summary.to_string()
    }
}

/// Refuses JSON before it is parsed. Each value but the outermost comes after a bracket or a comma outside a string.
pub fn limit_values(json: &[u8]) -> Result<()> {
    let (mut bytes, mut is_in_string, mut values) = (json.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => values += 1,
            _ => {}
        }
    }
    ensure!(values <= MAX_VALUES, WrongCall(format!("the command is over the limit of {MAX_VALUES} values")));
    Ok(())
}
