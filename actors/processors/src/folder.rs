//! Folders whose entries survive a power cut.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, fsync, renameat, renameat_with, statat};
use rustix::io::Errno;

/// Some network file systems cannot sync a folder, and need not.
pub fn sync_folder(folder: impl AsFd) -> io::Result<()> {
    match fsync(folder) {
        Err(Errno::INVAL) => Ok(()),
        result => Ok(result?),
    }
}

/// Opens a folder, after making it and its parents if they are missing.
pub fn open_folder(path: &Path) -> io::Result<File> {
    let open = || Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into());
    match (open(), path.parent()) {
        (Err::<_, io::Error>(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            let parent = open_folder(parent)?;
            fs::create_dir_all(path)?;
            sync_folder(parent)?;
            open()
        }
        (opened, _) => opened,
    }
}

/// Renames, or fails with `EXIST`. Relative paths are taken from `folder`.
pub fn rename_new(folder: impl AsFd, from: &Path, to: &Path) -> Result<(), Errno> {
    match renameat_with(&folder, from, &folder, to, RenameFlags::NOREPLACE) {
        // The file system lacks the flag.
        Err(Errno::INVAL | Errno::NOSYS) => match statat(&folder, to, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => Err(Errno::EXIST),
            Err(_) => renameat(&folder, from, &folder, to),
        },
        renamed => renamed,
    }
}
