//! The data folder: private to its user, and held by one process at a time.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weirgate_core::RecordId;

/// The kernel drops the lock with the process, so a crash leaves nothing to clean up.
pub struct DataFolder {
    path: PathBuf,
    _lock: File,
}

#[derive(Debug)]
pub struct InUse(PathBuf);

impl std::fmt::Display for InUse {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "another agent is using {}; stop it, or give this one its own --data-dir", self.0.display())
    }
}

impl std::error::Error for InUse {}

impl DataFolder {
    /// Creates the folder if need be. `patience` covers a holder that is just finishing.
    pub fn lock(path: &Path, patience: Duration) -> Result<Self> {
        let open = || create_private(path).and_then(|()| File::open(path));
        let lock = open().with_context(|| format!("cannot use {} as the data folder", path.display()))?;
        let began = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: std::path::absolute(path)?, _lock: lock }),
                Err(TryLockError::WouldBlock) if began.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => return Err(InUse(path.into()).into()),
                Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the data folder"),
            }
        }
    }

    pub fn holds_queues(&self) -> bool {
        self.path.join(crate::database::FILE_NAME).exists()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A random number that lasts as long as the folder's queues do. Call it before they are created.
pub(crate) fn origin(folder: Option<&Path>) -> u64 {
    let fresh = RecordId::epoch() >> 2;
    let Some(folder) = folder else { return fresh };
    let path = folder.join("origin");
    let kept = fs::read(&path).ok().and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes);
    kept.filter(|kept| *kept < 1 << 62 && folder.join(crate::database::FILE_NAME).exists()).unwrap_or_else(|| {
        // A full disk must not prevent a start, and another number costs only repeats.
        _ = write_atomically(&path, &fresh.to_le_bytes());
        fresh
    })
}

/// Syncs each new folder's parent too, or a power cut could take the folder with all that was synced inside it.
pub fn create_private(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let new = path.ancestors().take_while(|folder| !folder.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(new).try_for_each(sync_folder)
}

pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub(crate) fn free_space(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// After a power cut the file holds the old content or the new, never a part.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), sync_folder)
}
