//! Content that arrives in parts. A draft outlives a restart, so that a transfer resumes.
//!
//! - A sender has one draft, in the file `SENDER-NAME.part`. Room for all of it is taken with the first part.
//! - It is synced before it grows past each multiple of [`SYNC_BYTES`], so all below the last such multiple is sound.
//! - Its sender still has all of it, so one that is left alone is given up when space is short.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use weirgate_core::Content;
use weirgate_core::content::{Assembly, Part, Stamp};

use super::{INLINE_BYTES, Volumes, verifying};
use crate::folder::sync_folder;

const SYNC_BYTES: u64 = 1 << 20;
const MAX_DRAFTS: usize = 4096;
const LEFT_ALONE: Duration = Duration::from_secs(600);

pub struct Draft {
    name: u64,
    volume: usize,
    held: u64,
    /// What it takes of the quota.
    pub taken: u64,
    /// All that it holds, where it has no file.
    memory: Option<Vec<u8>>,
    touched: Instant,
}

/// By sender.
pub type Drafts = HashMap<u64, Draft>;

impl Draft {
    /// The sender and the draft that an earlier run left in this file.
    pub fn found(file_name: &str, volume: usize, size: u64) -> Option<(u64, Self)> {
        let (sender, name) = file_name.strip_suffix(".part")?.split_once('-')?;
        let [sender, name] = [sender, name].map(|hex| u64::from_str_radix(hex, 16).ok());
        let held = size.saturating_sub(1) / SYNC_BYTES * SYNC_BYTES;
        Some((sender?, Self { name: name?, volume, held, taken: size, memory: None, touched: Instant::now() }))
    }
}

impl Volumes {
    pub(super) fn add_part(self: &Arc<Self>, part: &Part) -> io::Result<Assembly> {
        let drafts = &mut *self.drafts.lock().unwrap_or_else(PoisonError::into_inner);
        let known = drafts.remove(&part.sender);
        let mut draft = match known {
            Some(draft) if draft.name == part.name => draft,
            other => {
                other.inspect(|draft| self.discard(part.sender, draft));
                self.begin_draft(part, drafts)?
            }
        };
        draft.touched = Instant::now();
        let assembly = self.extend(&mut draft, part);
        match &assembly {
            Ok(Assembly::Whole(_)) | Err(_) => self.discard(part.sender, &draft),
            Ok(_) => _ = drafts.insert(part.sender, draft),
        }
        assembly
    }

    /// It does nothing while a part is being written, since the store's thread must not wait for that.
    pub fn give_up_idle_drafts(&self) {
        if let Ok(mut drafts) = self.drafts.try_lock() {
            self.give_up(&mut drafts);
        }
    }

    fn give_up(&self, drafts: &mut Drafts) {
        let idle = drafts.extract_if(|_, draft| draft.touched.elapsed() >= LEFT_ALONE);
        idle.for_each(|(sender, draft)| self.discard(sender, &draft));
    }

    fn begin_draft(&self, part: &Part, drafts: &mut Drafts) -> io::Result<Draft> {
        let is_small = self.in_memory() || part.size < INLINE_BYTES / 16;
        let find_room = |drafts: &Drafts| {
            if drafts.len() >= MAX_DRAFTS {
                return Err(io::Error::other(format!("{MAX_DRAFTS} records are arriving in parts already")));
            }
            let volume = if is_small { 0 } else { self.volume_for(part.size)? };
            self.take_room(part.size).map(|()| volume)
        };
        let volume = find_room(drafts).or_else(|_| {
            self.give_up(drafts);
            find_room(drafts)
        })?;
        let memory = is_small.then(Vec::new);
        Ok(Draft { name: part.name, volume, held: 0, taken: part.size, memory, touched: Instant::now() })
    }

    fn extend(self: &Arc<Self>, draft: &mut Draft, part: &Part) -> io::Result<Assembly> {
        if part.at != draft.held {
            return Ok(Assembly::EndsAt(draft.held));
        }
        self.take_room(part.size.saturating_sub(draft.taken))?;
        (draft.taken, draft.held) = (draft.taken.max(part.size), part.at + part.bytes.len() as u64);
        if let Some(memory) = &mut draft.memory {
            memory.extend_from_slice(&part.bytes);
            let is_whole = draft.held == part.size;
            return Ok(if is_whole { Assembly::Whole(std::mem::take(memory).into()) } else { Assembly::Grown });
        }
        let path = self.draft_path(part.sender, draft);
        let file = File::options().write(true).create(part.at == 0).truncate(false).open(&path)?;
        let to_boundary = (SYNC_BYTES - part.at % SYNC_BYTES).min(part.bytes.len() as u64);
        let (head, rest) = part.bytes.split_at(to_boundary as usize);
        file.write_all_at(head, part.at)?;
        if (part.at + to_boundary).is_multiple_of(SYNC_BYTES) {
            file.sync_data()?;
        }
        file.write_all_at(rest, part.at + to_boundary)?;
        if draft.held < part.size {
            return Ok(Assembly::Grown);
        }
        file.sync_data()?;
        let (size, checksum) = verifying::measure(&path)?;
        let held = self.new_file(draft.volume, std::mem::take(&mut draft.taken));
        fs::rename(path, held.0.path())?;
        sync_folder(&self.folders[draft.volume])?;
        Ok(Assembly::Whole(Content::File(self.claim(Stamp { id: held.id(), size, checksum }))))
    }

    fn discard(&self, sender: u64, draft: &Draft) {
        self.used.fetch_sub(draft.taken, Relaxed);
        if draft.memory.is_none() {
            _ = fs::remove_file(self.draft_path(sender, draft));
        }
    }

    fn draft_path(&self, sender: u64, draft: &Draft) -> PathBuf {
        self.folders[draft.volume].join(format!("{sender:016x}-{:016x}.part", draft.name))
    }
}
