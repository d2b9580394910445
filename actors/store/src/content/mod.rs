//! Large bodies as files on one or more volumes.
//!
//! - A file and its folder are synced before any row names it.
//! - Each live claim and each stored row that names a file counts as one use. The last to go deletes it.
//! - Uses are counted again from the rows at each start, and a file with none is what a crash left behind.

mod drafts;
mod verifying;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use actix::{Actor, Addr, Context, Handler};
use anyhow::{Context as _, Result};
use weirgate_core::content::{Assembly, Claim, ContentStore, Part, Stamp, StoredFile};
use weirgate_core::{Content, RecordId};

use self::drafts::{Draft, Drafts};
use self::verifying::Verdict;
use crate::folder::{create_private, free_space, sync_folder};
use crate::format::Place;
use crate::{Quota, StorageSettings, failpoint, one_way_messages};

/// Content up to this size stays in its record.
const INLINE_BYTES: u64 = 256 << 10;

/// Deletes on the store's thread, since unlinking a large file can block for long.
pub struct ContentRepository;

impl Actor for ContentRepository {
    type Context = Context<Self>;
}

struct Discard(PathBuf);

one_way_messages!(Discard);

impl Handler<Discard> for ContentRepository {
    type Result = ();

    fn handle(&mut self, Discard(path): Discard, _: &mut Context<Self>) {
        if let Err(error) = fs::remove_file(&path) {
            tracing::debug!("cannot delete {}: {error}", path.display());
        }
    }
}

struct Entry {
    volume: usize,
    size: u64,
    uses: u32,
    verdict: Verdict,
}

pub struct Volumes {
    /// Empty when everything is kept in memory.
    folders: Vec<PathBuf>,
    /// How many of them take new files. The rest are only read.
    writable: usize,
    files: Mutex<HashMap<u64, Entry>>,
    drafts: Mutex<Drafts>,
    used: AtomicU64,
    /// What the database takes of the quota, as its writer last said.
    pub database_bytes: AtomicU64,
    quota: Quota,
    repository: Addr<ContentRepository>,
}

impl Volumes {
    pub fn open(
        data_folder: Option<&Path>,
        settings: &StorageSettings,
        quota: &Quota,
        repository: Addr<ContentRepository>,
    ) -> Result<Arc<Self>> {
        let (folders, writable) = match data_folder {
            Some(data_folder) => known_folders(data_folder, settings).context("cannot prepare the content volumes")?,
            None => Default::default(),
        };
        let (mut files, mut drafts) = (HashMap::new(), Drafts::new());
        for (volume, folder) in folders.iter().enumerate() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let (Ok(name), Ok(about)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
                let id = name.strip_suffix(".bin").and_then(|id| u64::from_str_radix(id, 16).ok());
                files
                    .extend(id.map(|id| (id, Entry { volume, size: about.len(), uses: 0, verdict: Verdict::Unknown })));
                drafts.extend(Draft::found(&name, volume, about.len()));
            }
        }
        let used = AtomicU64::new(files.values().map(|it| it.size).chain(drafts.values().map(|it| it.taken)).sum());
        let (files, drafts, quota, database_bytes) = (Mutex::new(files), Mutex::new(drafts), *quota, AtomicU64::new(0));
        Ok(Arc::new(Self { folders, writable, files, drafts, used, database_bytes, quota, repository }))
    }

    pub fn in_memory(&self) -> bool {
        self.folders.is_empty()
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn add_use(&self, id: u64) {
        self.files().entry(id).and_modify(|entry| entry.uses += 1);
    }

    pub fn end_use(&self, id: u64) {
        let mut files = self.files();
        let Some(entry) = files.get_mut(&id) else { return };
        entry.uses = entry.uses.saturating_sub(1);
        if entry.uses == 0 {
            self.used.fetch_sub(entry.size, Relaxed);
            self.repository.do_send(Discard(self.path(entry.volume, id)));
            files.remove(&id);
        }
    }

    /// Forgets the files that nothing uses, and gives their paths.
    pub fn take_unused(&self) -> Vec<PathBuf> {
        let mut files = self.files();
        let forget = |(id, entry): (u64, Entry)| {
            self.used.fetch_sub(entry.size, Relaxed);
            self.path(entry.volume, id)
        };
        files.extract_if(|_, entry| entry.uses == 0).map(forget).collect()
    }

    pub fn claim(self: &Arc<Self>, stamp: Stamp) -> Claim {
        self.add_use(stamp.id);
        Claim(Arc::new(Use { stamp, path: self.path_of(stamp.id), volumes: self.clone() }))
    }

    /// Keeps a file from being deleted. The claim is no record's content.
    pub fn hold(self: &Arc<Self>, id: u64) -> Claim {
        self.claim(Stamp { id, ..Stamp::default() })
    }

    pub fn read(&self, place: &Place) -> io::Result<Vec<u8>> {
        let mut body = vec![0; place.length as usize];
        File::open(self.path_of(place.file))?.read_exact_at(&mut body, place.offset)?;
        Ok(body)
    }

    /// Writes a new file durably. Room for `expected` bytes is taken first; `fill` takes more through its writer.
    pub fn write(
        self: &Arc<Self>,
        expected: u64,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Claim> {
        let volume = self.volume_for(expected)?;
        // Until the file is whole this is its only use, so any failure deletes it.
        let draft = self.new_file(volume, 0);
        let (id, file) = (draft.id(), File::create_new(draft.0.path())?);
        let mut writer = Metered { volumes: self, id, file, written: 0, taken: 0, checksum: crc32fast::Hasher::new() };
        writer.take_room(expected)?;
        fill(&mut writer)?;
        failpoint::reach("content.before_sync")?;
        writer.file.sync_data()?;
        sync_folder(&self.folders[volume])?;
        failpoint::reach("content.after_sync")?;
        self.used.fetch_sub(writer.taken - writer.written, Relaxed);
        self.files().entry(id).and_modify(|entry| entry.size = writer.written);
        Ok(self.claim(Stamp { id, size: writer.written, checksum: writer.checksum.finalize() }))
    }

    fn volume_for(&self, bytes: u64) -> io::Result<usize> {
        let free = self.folders[..self.writable].iter().map(|folder| free_space(folder)).enumerate();
        match free.max_by_key(|(_, free)| *free).ok_or_else(|| io::Error::other("there is no volume"))? {
            (_, free) if free < bytes + self.quota.ballast() => {
                Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is full"))
            }
            (volume, _) => Ok(volume),
        }
    }

    /// A name for a file, for which room has been taken.
    fn new_file(self: &Arc<Self>, volume: usize, size: u64) -> Claim {
        let id = RecordId::fresh();
        let id = id.epoch.wrapping_add(id.counter);
        self.files().insert(id, Entry { volume, size, uses: 0, verdict: Verdict::sound() });
        self.hold(id)
    }

    fn take_room(&self, more: u64) -> io::Result<()> {
        let room = self.quota.budget().saturating_sub(self.database_bytes.load(Relaxed));
        let fits = |used: u64| Some(used + more).filter(|used| more == 0 || *used <= room);
        let taken = self.used.try_update(Relaxed, Relaxed, fits);
        taken.map(drop).map_err(|_| io::Error::new(io::ErrorKind::StorageFull, crate::quota::QUOTA_USED_UP))
    }

    fn path_of(&self, id: u64) -> PathBuf {
        self.path(self.files().get(&id).map_or(0, |entry| entry.volume), id)
    }

    fn path(&self, volume: usize, id: u64) -> PathBuf {
        self.folders.get(volume).cloned().unwrap_or_default().join(format!("{id:016x}.bin"))
    }

    fn files(&self) -> MutexGuard<'_, HashMap<u64, Entry>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The folders that take new files, then any earlier ones, which may still hold queued content; and how many take
/// new files. In a volume the agent has a folder of its own, so that several can share one.
fn known_folders(data_folder: &Path, settings: &StorageSettings) -> Result<(Vec<PathBuf>, usize)> {
    let list = data_folder.join("volumes");
    let listed = fs::read_to_string(&list).unwrap_or_default();
    let mut known: Vec<_> = listed.lines().map(PathBuf::from).collect();
    let mut folders = Vec::new();
    for volume in &settings.volumes {
        let earlier = known.iter().find(|folder| folder.parent() == Some(volume)).cloned();
        let folder = earlier.unwrap_or_else(|| volume.join(format!("weirgate-{:08x}", RecordId::fresh().epoch as u32)));
        known.retain(|other| *other != folder);
        folders.push(folder);
    }
    let listing: String = folders.iter().chain(&known).map(|folder| format!("{}\n", folder.display())).collect();
    if listing != listed {
        crate::write_atomically(&list, listing.as_bytes())?;
    }
    let writable = folders.len().max(1);
    folders.push(data_folder.join("content"));
    folders.extend(known);
    for folder in &folders[..writable] {
        create_private(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    Ok((folders, writable))
}

/// Counts each byte against the quota before it is written.
struct Metered<'a> {
    volumes: &'a Volumes,
    id: u64,
    file: File,
    written: u64,
    taken: u64,
    checksum: crc32fast::Hasher,
}

impl Metered<'_> {
    fn take_room(&mut self, total: u64) -> io::Result<()> {
        let (volumes, more) = (self.volumes, total.saturating_sub(self.taken));
        if more == 0 {
            return Ok(());
        }
        volumes.take_room(more)?;
        self.taken = total;
        volumes.files().entry(self.id).and_modify(|entry| entry.size = total);
        Ok(())
    }
}

impl Write for Metered<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.take_room(self.written + bytes.len() as u64)?;
        let written = self.file.write(bytes)?;
        self.written += written as u64;
        self.checksum.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ContentStore for SharedVolumes {
    fn import(&self, reader: &mut dyn Read, expected: u64) -> io::Result<Content> {
        let inline = if self.0.in_memory() { u64::MAX } else { INLINE_BYTES };
        let mut head = Vec::with_capacity(expected.min(INLINE_BYTES) as usize);
        if (reader.take(inline).read_to_end(&mut head)? as u64) < inline {
            return Ok(head.into());
        }
        let mut all = io::BufReader::with_capacity(INLINE_BYTES as usize, head.as_slice().chain(reader));
        self.0.write(expected, |file| io::copy(&mut all, file).map(drop)).map(Content::File)
    }

    fn add_part(&self, part: &Part) -> io::Result<Assembly> {
        self.0.add_part(part)
    }
}

pub struct SharedVolumes(pub Arc<Volumes>);

struct Use {
    stamp: Stamp,
    path: PathBuf,
    volumes: Arc<Volumes>,
}

impl std::fmt::Debug for Use {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.path.fmt(formatter)
    }
}

impl StoredFile for Use {
    fn stamp(&self) -> Stamp {
        self.stamp
    }

    fn is_damaged(&self) -> bool {
        self.volumes.files().get(&self.stamp.id).is_none_or(|entry| matches!(entry.verdict, Verdict::Damaged))
    }

    fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.volumes.end_use(self.stamp.id);
    }
}
