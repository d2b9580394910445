//! Reads each file whole, once it is complete.
//!
//! The state says which files were read, and commits with their records. A file is deleted or moved after that, and
//! its state is removed last: so after a crash at any point it is neither read again nor left behind.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::fs::CWD;
use rustix::io::Errno;
use weirgate_core::session::State;
use weirgate_core::{Content, Context};

use super::find::{Found, Listing};
use super::input::open_file;
use super::outbox::{Label, Outbox};
use super::settings::{FileInSettings, Start};
use super::stored::{Fate, Identity, STARTED, Stamp, Stored, Taken, hash};
use super::watch::Watcher;
use crate::folder::{open_folder, rename_new, sync_folder};

const RETRY: Duration = Duration::from_secs(1);
/// A change that is made by the path, as by `touch -c -m`, looks like a writer that never closes.
const WRITER_PATIENCE: Duration = Duration::from_secs(600);

pub struct Spool {
    settings: Arc<FileInSettings>,
    context: Context,
    watcher: Watcher,
    outbox: Outbox,
    taken: BTreeMap<u64, Taken>,
    /// Files that are not read yet, oldest first, each with the time at which it counts as complete.
    waiting: Vec<(Found, Instant)>,
    /// Files to delete or move, each with the receipt of its batch.
    to_clear: BTreeMap<u64, u64>,
    skips_existing: bool,
}

impl Spool {
    pub fn new(
        settings: Arc<FileInSettings>,
        context: Context,
        state: State,
        watcher: Watcher,
        outbox: Outbox,
    ) -> Self {
        let taken = Taken::load(&state, &context.monitor).collect();
        let skips_existing = settings.start == Start::End && state.iter().next().is_none();
        Self { settings, context, watcher, outbox, taken, waiting: vec![], to_clear: BTreeMap::new(), skips_existing }
    }

    pub fn run(mut self) {
        self.list();
        while !self.outbox.is_closed() {
            self.clear_committed();
            if self.watcher.is_listing_due() {
                self.list();
            }
            self.read_complete();
            if !self.settings.follow && self.waiting.is_empty() && self.to_clear.is_empty() {
                return self.outbox.send_last();
            }
            self.outbox.send();
            // A file that is open for writing is woken by its close.
            let closed = self.waiting.iter().filter(|(found, _)| !self.watcher.is_being_written(&found.path));
            self.watcher.wait(closed.map(|(_, due)| *due).min(), |_| false);
        }
        self.clear_committed();
    }

    fn list(&mut self) {
        let listing = self.watcher.list(&mut self.outbox);
        let known = self.recognise(&listing);
        let mut before: HashMap<_, _> = self.waiting.drain(..).map(|it| (it.0.path.clone(), it)).collect();
        for found in listing.files.into_iter().filter(|found| !known.contains(&found.path)) {
            if self.skips_existing {
                self.remember(found, Fate::Skipped);
                continue;
            }
            let unchanged = before.remove(&found.path).filter(|(earlier, _)| earlier.stamp == found.stamp);
            let due = unchanged.map_or_else(|| Instant::now() + self.settings.complete_after.0, |(_, due)| due);
            self.waiting.push((found, due));
        }
        self.outbox.expect(self.waiting.iter().map(|(found, _)| found.stamp.size).sum());
        before.keys().for_each(|path| self.outbox.clear_problem(path));
        if std::mem::take(&mut self.skips_existing) {
            self.outbox.store(STARTED.into(), Some(Bytes::new()));
        }
        self.watcher.rest();
    }

    /// Gives the paths of the files that were taken before, and forgets those that are gone or have changed.
    fn recognise(&mut self, listing: &Listing) -> HashSet<PathBuf> {
        let by_identity: HashMap<_, _> = listing.files.iter().map(|found| (found.identity, found)).collect();
        let by_path: HashMap<_, _> = listing.files.iter().map(|found| (&found.path, found)).collect();
        let (mut known, clears) = (HashSet::new(), self.clears());
        self.taken.retain(|&number, taken| {
            // Some volumes number their files afresh at each mount. Only a sure match may lead to a deletion.
            let namesake =
                by_path.get(&taken.path).filter(|found| !clears || found.identity.inode == taken.identity.inode);
            let found = by_identity.get(&taken.identity).or(namesake);
            let fits_now = matches!(taken.fate, Fate::TooLarge(limit) if limit < self.context.importer.limit);
            let Some(found) = found.filter(|found| found.stamp == taken.stamp && !fits_now) else {
                let is_out_of_reach = listing.may_hide(&taken.path) || taken.identity.is_unmounted(&taken.path);
                if !is_out_of_reach {
                    self.outbox.store(Taken::key(number), None);
                    self.outbox.clear_problem(&taken.path);
                    self.to_clear.remove(&number);
                }
                return is_out_of_reach;
            };
            if (&taken.path, taken.identity) != (&found.path, found.identity) {
                (taken.path, taken.identity) = (found.path.clone(), found.identity);
                self.outbox.store(Taken::key(number), Some(taken.encode()));
            }
            if clears && taken.fate == Fate::Read {
                self.to_clear.entry(number).or_insert_with(|| self.outbox.receipt());
            }
            known.insert(found.path.clone());
            true
        });
        known
    }

    fn read_complete(&mut self) {
        let mut is_held_up = false;
        for (found, due) in std::mem::take(&mut self.waiting) {
            if due > Instant::now() || self.watcher.is_being_written(&found.path) || self.outbox.is_closed() {
                if due.elapsed() > WRITER_PATIENCE && self.watcher.is_being_written(&found.path) {
                    let message =
                        format!("{} still seems open for writing; if it is not, `touch` it", found.path.display());
                    self.outbox.warn(&found.path, message);
                }
                self.waiting.push((found, due));
                continue;
            }
            // Smaller files must not overtake one that waits for room, or it might wait for ever.
            let imported = if is_held_up { Err(ErrorKind::StorageFull.into()) } else { self.import(&found) };
            match imported {
                Ok(Some(content)) => self.emit(found, content),
                Ok(None) => {
                    let due = Instant::now() + self.settings.complete_after.0;
                    self.outbox.clear_problem(&found.path);
                    self.waiting.extend(Found::at(&found.path).map(|changed| (changed, due)));
                }
                Err(error) if error.kind() == ErrorKind::FileTooLarge => self.refuse(found, &error),
                Err(error) if error.kind() == ErrorKind::StorageFull => {
                    is_held_up = true;
                    self.outbox.set_problem(&found.path, format!("waiting for room to store {}", found.path.display()));
                    self.waiting.push((found, Instant::now() + RETRY));
                }
                Err(_) if self.outbox.is_closed() => {}
                Err(error) => {
                    self.outbox.cannot_read(&found.path, error);
                    let due = Instant::now() + self.settings.complete_after.0.max(RETRY);
                    self.waiting.extend(self.settings.follow.then_some((found, due)));
                }
            }
            self.outbox.send_if_full();
            self.clear_committed();
        }
    }

    /// `None` if the file is not as it was listed, before the copy or after it.
    fn import(&self, found: &Found) -> io::Result<Option<Content>> {
        let is_as_listed = || is_unchanged(&found.path, found.identity, found.stamp);
        if !is_as_listed() {
            return Ok(None);
        }
        let file = UntilClosed(open_file(&found.path)?, &self.outbox);
        let content = self.context.importer.import(file, found.stamp.size)?;
        Ok(is_as_listed().then_some(content))
    }

    fn emit(&mut self, found: Found, content: Content) {
        self.outbox.begin(&Label::of(&found.path));
        self.outbox.emit(content);
        self.outbox.note_read(found.stamp.size);
        let number = self.remember(found, Fate::Read);
        if self.clears() {
            self.to_clear.insert(number, self.outbox.receipt());
        }
    }

    fn refuse(&mut self, found: Found, error: &io::Error) {
        let path = found.path.display();
        let reason = format!("{path} is left where it is: {error}; raise `storage.max_size`, or read it as `lines`");
        self.outbox.begin(&Label::of(&found.path));
        self.outbox.fail(Bytes::new().into(), reason, true);
        self.remember(found, Fate::TooLarge(self.context.importer.limit));
    }

    fn remember(&mut self, Found { path, identity, stamp }: Found, fate: Fate) -> u64 {
        let number = self.taken.last_key_value().map_or(0, |(last, _)| last + 1);
        self.outbox.clear_problem(&path);
        let taken = Taken { path, identity, stamp, fate };
        self.outbox.store(Taken::key(number), Some(taken.encode()));
        self.taken.insert(number, taken);
        number
    }

    fn clears(&self) -> bool {
        self.settings.delete || self.settings.move_to.is_some()
    }

    fn clear_committed(&mut self) {
        let committed: Vec<_> = self.to_clear.extract_if(.., |_, receipt| self.outbox.is_committed(*receipt)).collect();
        let mut folders = HashSet::new();
        for (number, _) in committed {
            let Taken { path, identity, stamp, .. } = &self.taken[&number];
            // One that has changed since is a new file, for the next listing.
            let cleared = match &self.settings.move_to {
                _ if !is_unchanged(path, *identity, *stamp) => continue,
                Some(folder) => move_into(folder, path),
                None => fs::remove_file(path),
            };
            if let Err(error) = cleared {
                self.outbox.warn(path, format!("{} was read, but cannot be removed: {error}", path.display()));
                continue;
            }
            self.outbox.clear_problem(path);
            folders.extend(self.settings.move_to.as_deref().into_iter().chain(path.parent()).map(PathBuf::from));
            self.outbox.store(Taken::key(number), None);
            self.taken.remove(&number);
        }
        // Before the state goes, or a power cut could bring back a file that is no longer known.
        for folder in folders {
            _ = File::open(folder).and_then(sync_folder);
        }
    }
}

fn is_unchanged(path: &Path, identity: Identity, stamp: Stamp) -> bool {
    Found::at(path).is_some_and(|now| (now.identity, now.stamp) == (identity, stamp))
}

/// Never replaces a file: the second `a.csv` becomes `a.csv.1`.
fn move_into(folder: &Path, path: &Path) -> io::Result<()> {
    let (opened, name) = (open_folder(folder)?, path.file_name().unwrap_or_default());
    let rename = |from: &Path| {
        let mut to = folder.join(name);
        for copy in 1.. {
            match rename_new(CWD, from, &to) {
                Err(Errno::EXIST) => to = folder.join(name).with_added_extension(copy.to_string()),
                renamed => return renamed,
            }
        }
        Err(Errno::EXIST)
    };
    match rename(path) {
        Err(Errno::XDEV) => {
            let hidden = folder.join(format!(".{:x}.part", hash(path.as_os_str().as_encoded_bytes())));
            let copied = fs::copy(path, &hidden).and_then(|_| File::open(&hidden)?.sync_all());
            copied.and_then(|()| Ok(rename(&hidden)?)).inspect_err(|_| _ = fs::remove_file(&hidden))?;
            sync_folder(opened)?;
            fs::remove_file(path)
        }
        renamed => Ok(renamed?),
    }
}

/// Gives up a long copy when the source is closed.
struct UntilClosed<'a>(File, &'a Outbox);

impl Read for UntilClosed<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.1.is_closed() { Err(io::Error::other("the agent is stopping")) } else { self.0.read(out) }
    }
}
