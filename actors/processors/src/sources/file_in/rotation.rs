//! Matches a listing with the files that are being followed.
//!
//! - A file is known by its identity under any name, and is followed for as long as it exists.
//! - When it is gone or overwritten, a file of a related name with the same content carries on in its place.
//! - While it is still there, a copy of it under a longer name is left alone.
//! - Any other file is new. Content alone never decides, since two files may well begin alike.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{fs, io};

use super::find::{Found, Listing};
use super::input::Input;
use super::stored::{Identity, Position, Tailed};
use super::tail::{Presence, Tail};

const COMPARED_BYTES: usize = 64 << 10;

/// Every file of each folder that had to be searched, selected or not.
#[derive(Default)]
struct Folders(HashMap<PathBuf, HashMap<Identity, Found>>);

impl Folders {
    fn beside(&mut self, path: &Path) -> &HashMap<Identity, Found> {
        self.0.entry(path.parent().unwrap_or(path).into()).or_insert_with_key(|folder| {
            let files = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|it| Found::at(&it.path()));
            files.map(|found| (found.identity, found)).collect()
        })
    }
}

/// What one listing showed of the known files.
#[derive(Default)]
struct Survey {
    folders: Folders,
    claimed: HashSet<Identity>,
    /// Files that were not found, under each name that their successor's could be made from.
    missing: HashMap<PathBuf, Vec<u64>>,
    /// Those of them whose successor has been found.
    succeeded: HashSet<u64>,
    /// Names that a file has just left, and when that file was last seen to change.
    vacated: HashMap<PathBuf, (i64, i64)>,
}

impl Tail {
    pub fn reconcile(&mut self) {
        let mut vacated = HashMap::new();
        loop {
            let listing = self.watcher.list(&mut self.outbox);
            let mut survey = self.locate_known(&listing);
            vacated.extend(survey.vacated);
            survey.vacated = vacated.clone();
            if self.place_unknown(listing, survey) {
                return self.watcher.rest();
            }
        }
    }

    /// Whether a file that is about to be read from its beginning has been rotated unseen.
    pub fn has_later_copy(&self, file: &Tailed) -> bool {
        let entries = file.location.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten();
        let names = entries.flatten().filter(|entry| entry.file_name().as_bytes().starts_with(name_of(&file.location)));
        let unknown = names.map(|entry| entry.path()).filter(|path| !self.by_location.contains_key(path));
        unknown.filter_map(|path| Found::at(&path)).any(|found| is_later_copy(&found, file))
    }

    fn locate_known(&mut self, listing: &Listing) -> Survey {
        let listed: HashMap<_, _> = listing.files.iter().map(|found| (found.identity, found)).collect();
        let (mut survey, mut moved) = (Survey::default(), Vec::new());
        self.by_location.clear();
        for (&number, file) in &mut self.files {
            let Tailed { origin, location, identity, stamp, .. } = &mut file.stored;
            let found = match file.presence {
                Presence::Replaced | Presence::Gone => None,
                _ => (listed.get(identity).copied().cloned())
                    .or_else(|| Found::at(location).filter(|found| found.identity == *identity))
                    .or_else(|| survey.folders.beside(location).get(identity).cloned()),
            };
            let has_left = found.as_ref().is_none_or(|found| found.path != *location);
            if has_left && location == origin && !matches!(file.presence, Presence::Gone | Presence::Away) {
                survey.vacated.insert(origin.clone(), stamp.modified);
            }
            let Some(found) = found else {
                let names = [origin.clone(), location.clone()].into_iter().chain(without_number(location));
                names.for_each(|name| survey.missing.entry(name).or_default().push(number));
                continue;
            };
            if found.stamp != file.seen.0 || file.is_failing || file.presence == Presence::Away {
                self.changed.insert(number);
            }
            if found.stamp != file.seen.0 {
                file.seen = (found.stamp, Instant::now());
            }
            if has_left {
                self.outbox.clear_problem(location);
                moved.push(number);
            }
            (*location, file.presence) = (found.path.clone(), Presence::Present);
            self.by_location.insert(found.path, number);
            survey.claimed.insert(found.identity);
        }
        // A name stays vacated until its next file is followed, which may itself be rotated before it is seen.
        for Tailed { origin, location, stamp, .. } in self.files.values().rev().map(|file| &file.stored) {
            if origin != location && !self.by_location.contains_key(origin) {
                survey.vacated.entry(origin.clone()).or_insert(stamp.modified);
            }
        }
        // A log that is new may have been rotated before it was seen at all.
        let mut new = listing.files.iter().filter(|found| !survey.claimed.contains(&found.identity)).peekable();
        if let Some(since) = self.watched_since.filter(|_| new.peek().is_some()) {
            let known: HashSet<_> = self.files.values().map(|file| &file.stored.origin).collect();
            survey.vacated.extend(new.filter(|it| !known.contains(&it.path)).map(|it| (it.path.clone(), since)));
        }
        moved.into_iter().for_each(|number| self.save(number));
        survey
    }

    /// False if a known file turned out to be overwritten or the listing stale, which calls for another listing.
    fn place_unknown(&mut self, listing: Listing, mut survey: Survey) -> bool {
        let unknown = listing.files.iter().filter(|found| !survey.claimed.contains(&found.identity));
        let mut unknown: Vec<_> = unknown.map(|found| (found.clone(), true)).collect();
        survey.claimed.extend(unknown.iter().map(|(found, _)| found.identity));
        // Rotated files count even where no glob selects them.
        survey.missing.keys().chain(survey.vacated.keys()).for_each(|name| _ = survey.folders.beside(name));
        let beside = survey.folders.0.values().flat_map(HashMap::values);
        unknown.extend(beside.filter(|it| !survey.claimed.contains(&it.identity)).map(|it| (it.clone(), false)));
        // Within one tick of the clock, a rotated name is the older.
        unknown.sort_by_cached_key(|(found, _)| (found.stamp.modified, without_number(&found.path).is_none()));

        let mut new = Vec::new();
        for (found, is_selected) in unknown {
            let originals = possible_originals(&found.path);
            let source = without_suffixes(&found.path).find_map(|original| self.by_location.get(&original).copied());
            if let Some(source) = source.and_then(|number| self.files.get_mut(&number)) {
                if is_copy(&found.path, &source.stored.location).unwrap_or(false) {
                    continue;
                }
                if is_overwritten(&source.stored) || is_later_copy(&found, &source.stored) {
                    source.presence = Presence::Replaced;
                    return false;
                }
            }
            if self.hand_over(&found, &originals, &mut survey) {
                continue;
            }
            // It may be a successor that could not be compared, because it has just been renamed again.
            let is_awaited = originals.iter().any(|name| survey.missing.contains_key(name));
            if is_awaited && Found::at(&found.path).is_none_or(|now| now.identity != found.identity) {
                return false;
            }
            let was_missed = |name: &&PathBuf| survey.vacated.get(*name).is_some_and(|at| found.stamp.modified > *at);
            let missed = without_number(&found.path).filter(|name| was_missed(&name));
            if is_selected || (missed.is_some() && !self.settings.excludes(&found.path)) {
                new.push((missed.unwrap_or_else(|| found.path.clone()), found));
            }
        }
        for (origin, found) in new {
            let (location, is_twin) = (found.path.clone(), self.is_being_packed(&found.path));
            if !is_twin {
                let number = self.admit(found, origin);
                self.by_location.insert(location, number);
            }
        }
        for number in survey.missing.into_values().flatten().filter(|number| !survey.succeeded.contains(number)) {
            self.note_absence(number, &listing);
        }
        true
    }

    /// Whether this is the gzip of a file that was admitted only a moment ago.
    fn is_being_packed(&self, path: &Path) -> bool {
        let plain = path.with_extension("");
        is_packed(path) && self.by_location.contains_key(&plain) && is_copy(path, &plain).unwrap_or(false)
    }

    /// Lets `found` carry on for a missing file, if it is that file's successor.
    fn hand_over(&mut self, found: &Found, originals: &[PathBuf], survey: &mut Survey) -> bool {
        let names = originals.iter().chain([&found.path]);
        let mut numbers: Vec<u64> = names.filter_map(|name| survey.missing.get(name)).flatten().copied().collect();
        numbers.retain(|number| !survey.succeeded.contains(number));
        numbers.sort();
        numbers.dedup();
        for number in numbers {
            let held = self.open_file(number);
            let file = self.files.get_mut(&number).expect("a missing file is still tracked");
            let is_renamed = originals.contains(&file.stored.origin) || originals.contains(&file.stored.location);
            // Saved anew by an editor, or on a volume that numbers its files afresh at each mount.
            let is_same_name =
                found.path == file.stored.location && matches!(file.presence, Presence::Present | Presence::Away);
            let is_related =
                is_same_name || is_renamed || (is_packed(&found.path) && found.path != file.stored.location);
            let Some(position) = is_related.then(|| resume_in(found, &file.stored, held, is_renamed).ok()?).flatten()
            else {
                continue;
            };
            self.outbox.clear_problem(&file.stored.location);
            let Tailed { location, identity, is_drained, .. } = &mut file.stored;
            (*location, *identity, *is_drained) = (found.path.clone(), found.identity, false);
            (file.stored.position, file.presence, file.seen) =
                (position, Presence::Present, (found.stamp, Instant::now()));
            survey.succeeded.insert(number);
            self.by_location.insert(found.path.clone(), number);
            self.changed.insert(number);
            self.close_file(number);
            self.save(number);
            return true;
        }
        false
    }

    fn note_absence(&mut self, number: u64, listing: &Listing) {
        let is_deleted = self.open_file(number).is_some_and(|held| held.metadata().is_ok_and(|it| it.nlink() == 0));
        let file = self.files.get_mut(&number).expect("a missing file is still tracked");
        let Tailed { location, identity, .. } = &file.stored;
        let is_out_of_reach = || listing.may_hide(location) || (!is_deleted && identity.is_unmounted(location));
        match file.presence {
            Presence::Gone => {}
            Presence::Present | Presence::Away if is_out_of_reach() => {
                file.presence = Presence::Away;
                self.close_file(number);
            }
            before => {
                (file.presence, file.seen.1) = (Presence::Gone, Instant::now());
                self.changed.insert(number);
                if before == Presence::Replaced {
                    // What was seen last is the new content, which is read as a file of its own.
                    file.seen.0 = file.stored.stamp;
                    self.close_file(number);
                }
            }
        }
    }
}

/// Where to go on in `found`, if it has the content that was read of `file`.
fn resume_in(
    found: &Found,
    file: &Tailed,
    held: Option<Arc<fs::File>>,
    is_renamed: bool,
) -> io::Result<Option<Position>> {
    let (mut input, position) = (Input::open(&found.path)?, file.position);
    if position.offset == 0 {
        // With nothing read there is no hash, but a descriptor that is still held shows the content.
        let Some(held) = held.filter(|_| is_renamed) else {
            // Failing that, the oldest rotated file that is as recent stands in. Read in full, it can lose nothing.
            let is_rotated = without_number(&found.path).is_some_and(|name| name == file.origin);
            let is_as_recent = file.stamp.size > 0 && found.stamp.modified >= file.stamp.modified;
            return Ok((is_rotated && is_as_recent).then_some(position));
        };
        let start = Input::new(held)?.window(0, COMPARED_BYTES)?;
        return Ok((!start.is_empty() && start == input.window(0, COMPARED_BYTES)?).then_some(position));
    }
    let head = input.position_at(position.offset.min(Position::HEAD))?;
    if head.is_none_or(|start| start.head != position.head) {
        return Ok(None);
    }
    match input.position_at(position.offset)? {
        Some(same) => Ok(Some(same).filter(|same| *same == position)),
        // Lines that were written between a copy and the truncation were read, but are not in the copy.
        None if is_renamed && input.damage().is_none() => {
            let length = input.length();
            input.position_at(length)
        }
        None => Ok(None),
    }
}

/// Whether `path` begins as `original` does, and has nothing more as far as they are compared.
fn is_copy(path: &Path, original: &Path) -> io::Result<bool> {
    let (mut copy, mut original) = (Input::open(path)?, Input::open(original)?);
    let is_longer = !copy.is_gzip() && !original.is_gzip() && copy.stamp.size > original.stamp.size;
    Ok(!is_longer && original.window(0, COMPARED_BYTES)?.starts_with(&copy.window(0, COMPARED_BYTES)?))
}

/// Of a file from which nothing was read, only a rotated copy shows that it has been filled and emptied since.
fn is_later_copy(found: &Found, file: &Tailed) -> bool {
    file.position.offset == 0
        && found.stamp.modified > file.stamp.modified
        && without_number(&found.path).is_some_and(|name| name == file.origin && name == file.location)
}

fn is_overwritten(file: &Tailed) -> bool {
    Found::at(&file.location).is_none_or(|found| found.identity != file.identity)
        || Input::open(&file.location).and_then(|mut input| input.holds(file.position)).is_ok_and(|holds| !holds)
}

fn is_packed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "gz")
}

fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

fn renamed(path: &Path, parts: &[&[u8]]) -> PathBuf {
    path.with_file_name(OsStr::from_bytes(&parts.concat()))
}

/// Where a suffix could begin in a name, last first.
fn cuts(name: &[u8]) -> impl Iterator<Item = usize> {
    (1..name.len()).rev().filter(|at| b".-_".contains(&name[*at]))
}

/// For `a.log.1.gz`: `a.log.1`, `a.log` and `a`.
fn without_suffixes(path: &Path) -> impl Iterator<Item = PathBuf> {
    cuts(name_of(path)).map(|cut| renamed(path, &[&name_of(path)[..cut]]))
}

/// `a.log` for `a.log.1`, `a.log.2.gz` and `a.log-2027-01-15`.
fn without_number(path: &Path) -> Option<PathBuf> {
    let name = name_of(path).strip_suffix(b".gz").unwrap_or(name_of(path));
    let is_number = |text: &[u8]| {
        text.first().is_some_and(u8::is_ascii_digit) && text.iter().all(|it| it.is_ascii_digit() || b"-_".contains(it))
    };
    cuts(name).filter(|cut| is_number(&name[cut + 1..])).last().map(|cut| renamed(path, &[&name[..cut]]))
}

/// The names from which rotation could have made this one: by a suffix, or by a number before the extension as in
/// `a-2027-01-15.log`, in the same folder or into one below it.
fn possible_originals(path: &Path) -> Vec<PathBuf> {
    let name = name_of(path).strip_suffix(b".gz").unwrap_or(name_of(path));
    let (stem, extension) = name.split_at(name.iter().rposition(|byte| *byte == b'.').unwrap_or(0));
    let numbered = cuts(stem).filter(|cut| stem.get(cut + 1).is_some_and(u8::is_ascii_digit));
    let beside: Vec<_> =
        without_suffixes(path).chain(numbered.map(|cut| renamed(path, &[&stem[..cut], extension]))).collect();
    let above = beside.iter().filter_map(|it| Some(it.parent()?.with_file_name(it.file_name()?))).collect();
    [beside, above].concat()
}
