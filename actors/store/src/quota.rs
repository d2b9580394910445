//! How the byte quota is divided. Each queue, the dead letters, the archive and the provenance have their own
//! share, so that none can starve another, and a reserve pays for the write-ahead log and for deletes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{ByteSize, FilePath};

use crate::provenance::ProvenanceSettings;
use crate::{Key, Share};

pub const QUOTA_USED_UP: &str = "the storage quota is used up";

const MIB: u64 = 1 << 20;
const SMALLEST_QUOTA: u64 = 2 * MIB;
const SMALLEST_SHARE: u64 = 16 << 10;

/// Where queues are kept, and how large they may grow. `storage: memory` is short for `memory: true`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StorageSettings {
    /// Keep everything in memory. Nothing survives a restart.
    pub memory: bool,
    /// The most that the data folder and the volumes hold together, the write-ahead log included.
    /// The default is 1 GiB or half the file system, whichever is less, and 32 MiB in memory.
    pub max_size: Option<ByteSize>,
    /// Folders for large content. Each new file goes to the one with the most free space.
    /// The default is `content` in the data folder.
    pub volumes: Vec<FilePath>,
    /// The share for delivered records. The default is a sixteenth of `max_size`, at most 16 MiB.
    pub archive: Option<ByteSize>,
    /// The share for dead letters. The default is a tenth of `max_size`.
    pub dead_letters: Option<ByteSize>,
    /// What happens when the dead letters have used up their share.
    pub dead_letters_when_full: WhenFull,
    /// It has a section of its own in agent.yaml.
    #[serde(skip)]
    pub provenance: ProvenanceSettings,
    /// Store every record before it is sent, and let no commit gather. Light traffic then writes far more.
    pub write_at_once: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenFull {
    /// Hold the senders back, and lose nothing.
    #[default]
    Hold,
    /// Drop the oldest records to make room, and count them.
    DropOldest,
}

/// What a flow asks for one queue.
pub struct QueueSpec {
    pub queue: Key,
    pub max_size: Option<u64>,
    pub when_full: WhenFull,
}

#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub max: u64,
    pub(crate) reserve: u64,
    pub(crate) archive: u64,
    /// 0 when provenance is off.
    pub(crate) provenance: u64,
    pub(crate) history_max_age: Option<Duration>,
    dead_letters: (u64, WhenFull),
}

impl Quota {
    pub fn new(settings: &StorageSettings, folder: Option<&Path>) -> Result<Self> {
        let half_the_disk = |folder: &Path| {
            let disk = folder.ancestors().find_map(|existing| rustix::fs::statvfs(existing).ok());
            disk.map_or(u64::MAX, |disk| disk.f_blocks * disk.f_frsize / 2 / MIB * MIB)
                .clamp(SMALLEST_QUOTA, 1024 * MIB)
        };
        let max = settings.max_size.map_or_else(|| folder.map_or(32 * MIB, half_the_disk), |size| size.0);
        ensure!(max >= SMALLEST_QUOTA, "storage.max_size must be at least {}", ByteSize(SMALLEST_QUOTA));
        let provenance = settings.provenance.max_size.map_or((max / 32).min(64 * MIB), |size| size.0);
        let quota = Self {
            max,
            reserve: (max / 8).clamp(MIB / 2, 16 * MIB),
            archive: settings.archive.map_or((max / 16).min(16 * MIB), |size| size.0),
            provenance: if settings.provenance.enabled { provenance } else { 0 },
            history_max_age: settings.provenance.max_age.map(|age| age.0),
            dead_letters: (settings.dead_letters.map_or(max / 10, |size| size.0), settings.dead_letters_when_full),
        };
        ensure!(
            quota.for_queues() >= max / 8,
            "storage.archive, storage.dead_letters and provenance.max_size leave too little of max_size"
        );
        Ok(quota)
    }

    pub fn keeps_provenance(&self) -> bool {
        self.provenance > 0
    }

    /// What the database and the content files may take.
    pub(crate) fn budget(&self) -> u64 {
        self.max - self.reserve
    }

    /// The log is folded into the database at this size.
    pub(crate) fn log_limit(&self) -> u64 {
        self.reserve / 8
    }

    /// A commit larger than this is written once, to a file, instead of twice through the log.
    pub(crate) fn inline_limit(&self) -> u64 {
        (self.reserve / 8).min(MIB / 2)
    }

    /// Disk space that is held in advance, and let go when another program fills the disk.
    pub(crate) fn ballast(&self) -> u64 {
        self.reserve / 4
    }

    /// Free pages up to this are kept for reuse. It is also left out of the shares, as SQLite's pages are never full.
    pub(crate) fn slack(&self) -> u64 {
        (self.max / 32).min(8 * MIB)
    }

    /// What the queues of sinks and stateful processors have between them.
    pub fn for_queues(&self) -> u64 {
        self.budget().saturating_sub(self.archive + self.provenance + self.dead_letters.0 + self.slack())
    }

    /// Queues with no `max_size` share equally what the others leave. The flow's dead letters come last.
    pub fn divide(&self, flow: &str, wanted: &[QueueSpec]) -> Result<Vec<Share>> {
        let claimed: u64 = wanted.iter().filter_map(|spec| spec.max_size).sum();
        let sharing = wanted.iter().filter(|spec| spec.max_size.is_none()).count() as u64;
        ensure!(
            claimed + sharing * SMALLEST_SHARE <= self.for_queues(),
            "the queues need {}, but storage.max_size of {} leaves them {}",
            ByteSize(claimed + sharing * SMALLEST_SHARE),
            ByteSize(self.max),
            ByteSize(self.for_queues()),
        );
        let share = |spec: &QueueSpec| Share {
            queue: spec.queue.clone(),
            limit: spec.max_size.unwrap_or_else(|| (self.for_queues() - claimed) / sharing),
            when_full: spec.when_full,
        };
        let (limit, when_full) = self.dead_letters;
        let dead_letters = Share { queue: Key::new(flow, crate::DEAD_LETTERS), limit, when_full };
        Ok(wanted.iter().map(share).chain([dead_letters]).collect())
    }
}
