//! Follows files in rounds. A round reads each file that has changed, oldest first, to the end that it has then:
//! so a rotated file is finished before its successor, and no busy file starves the others.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use weirgate_core::session::State;
use weirgate_core::{ByteSize, Context};

use super::find::Found;
use super::frame::Ending;
use super::input::{Input, open_file};
use super::outbox::Outbox;
use super::reader::{Reader, Turn};
use super::settings::{FileInSettings, Start};
use super::stored::{Identity, STARTED, Stamp, Stored, Tailed, Watched, hash};
use super::watch::Watcher;

/// The files read last stay open, so that one which is deleted can still be finished.
const MAX_OPEN: usize = 64;
/// After this long without a change a file is closed, so that its volume can be unmounted.
const KEPT_OPEN: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Present,
    /// Its content was overwritten, which the next listing has yet to follow up.
    Replaced,
    /// Its volume or folder is out of reach, and may come back.
    Away,
    /// It has no name any more, and is forgotten once it is quiet.
    Gone,
}

pub struct Tracked {
    pub stored: Tailed,
    pub presence: Presence,
    /// The stamp that was seen last, and since when.
    pub seen: (Stamp, Instant),
    /// Reading failed for a cause that may pass without the file changing.
    pub is_failing: bool,
}

impl Tracked {
    fn new(stored: Tailed) -> Self {
        Self { seen: (stored.stamp, Instant::now()), stored, presence: Presence::Present, is_failing: false }
    }
}

pub struct Tail {
    pub settings: Arc<FileInSettings>,
    pub context: Context,
    pub watcher: Watcher,
    pub outbox: Outbox,
    /// Numbered in the order they were found.
    pub files: BTreeMap<u64, Tracked>,
    pub by_location: HashMap<PathBuf, u64>,
    /// To be read in the next round.
    pub changed: BTreeSet<u64>,
    /// To be read again at a set time, changed or not.
    timers: HashMap<u64, Instant>,
    open: VecDeque<(u64, Arc<File>)>,
    skips_existing: bool,
    /// `None` until these paths have been listed once.
    pub watched_since: Option<(i64, i64)>,
}

impl Tail {
    pub fn new(
        settings: Arc<FileInSettings>,
        context: Context,
        state: State,
        watcher: Watcher,
        outbox: Outbox,
    ) -> Self {
        let stored = Tailed::load(&state, &context.monitor);
        let files: BTreeMap<_, _> = stored.map(|(number, file)| (number, Tracked::new(file))).collect();
        let changed = files.iter().filter(|(_, file)| !file.stored.is_drained).map(|(number, _)| *number).collect();
        let skips_existing = settings.start == Start::End && state.iter().next().is_none();
        let (by_location, timers, open) = Default::default();
        let watched = Watched::load(&state, &context.monitor).find(|(_, it)| it.paths == hash_of_paths(&settings));
        let watched_since = watched.map(|(_, it)| it.since);
        Self {
            settings,
            context,
            watcher,
            outbox,
            files,
            by_location,
            changed,
            timers,
            open,
            skips_existing,
            watched_since,
        }
    }

    pub fn run(mut self) {
        for file in self.files.values().filter(|file| file.stored.awaits_writer) {
            self.watcher.assume_being_written(&file.stored.location);
        }
        let mut needs_listing = true;
        while !self.outbox.is_closed() {
            if needs_listing || self.watcher.is_listing_due() {
                self.reconcile();
                self.note_first_listing();
                self.open.retain(|(number, _)| {
                    self.changed.contains(number) || self.files[number].seen.1.elapsed() < KEPT_OPEN
                });
            }
            if std::mem::take(&mut self.skips_existing) {
                self.skip_existing();
            }
            if !self.settings.follow {
                self.expect_changed();
            }
            needs_listing = !self.read_round();
            if needs_listing {
                continue;
            }
            if !self.settings.follow && self.timers.is_empty() {
                return self.outbox.send_last();
            }
            self.outbox.send();
            self.watcher.wait(self.timers.values().min().copied(), |path| {
                let number = self.by_location.get(path).filter(|_| self.settings.follow);
                number.map(|number| self.changed.insert(*number)).is_some()
            });
            let now = Instant::now();
            self.changed.extend(self.timers.extract_if(|_, due| *due <= now).map(|(number, _)| number));
        }
    }

    fn note_first_listing(&mut self) {
        if self.watched_since.is_none() {
            // File times come from the system's clock, and lag it by up to a tick.
            let second = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
            let watched = Watched { paths: hash_of_paths(&self.settings), since: (second - 1, 0) };
            self.watched_since = Some(watched.since);
            self.outbox.store(Watched::key(0), Some(watched.encode()));
        }
    }

    /// Begins to follow a new file.
    pub fn admit(&mut self, found: Found, origin: PathBuf) -> u64 {
        let number = self.files.last_key_value().map_or(0, |(last, _)| last + 1);
        let Found { path: location, identity, stamp } = found;
        self.files.insert(number, Tracked::new(Tailed { origin, location, identity, stamp, ..Tailed::default() }));
        self.changed.insert(number);
        self.save(number);
        number
    }

    pub fn save(&mut self, number: u64) {
        self.outbox.store(Tailed::key(number), self.files.get(&number).map(|file| file.stored.encode()));
    }

    pub fn close_file(&mut self, number: u64) {
        self.open.retain(|(open, _)| *open != number);
    }

    pub fn open_file(&self, number: u64) -> Option<Arc<File>> {
        self.open.iter().find(|(open, _)| *open == number).map(|(_, file)| file.clone())
    }

    fn expect_changed(&mut self) {
        let changed = self.changed.iter().filter_map(|number| self.files.get(number));
        let unread = |Tracked { stored, .. }: &Tracked| {
            stored.location.metadata().map_or(0, |file| file.len().saturating_sub(stored.position.offset))
        };
        self.outbox.expect(changed.map(unread).sum());
    }

    /// False if it stopped at a file that has moved or was replaced. That needs a listing first, to keep the order.
    fn read_round(&mut self) -> bool {
        // A listing's dead letters may have filled the batch, and a reader needs room.
        self.outbox.send_if_full();
        while let Some(number) = self.changed.pop_first().filter(|_| !self.outbox.is_closed()) {
            self.timers.remove(&number);
            let Some(before) = self.files.get(&number).map(|file| file.stored.clone()) else { continue };
            let turn = self.take_turn(number);
            let is_in_place = self.conclude(number, turn);
            if self.files.get(&number).map(|file| &file.stored) != Some(&before) {
                self.save(number);
            }
            self.outbox.send_if_full();
            if !is_in_place {
                return false;
            }
        }
        true
    }

    /// `None` if the file cannot be reached where it was.
    fn take_turn(&mut self, number: u64) -> io::Result<Option<(Turn, Ending)>> {
        let Some(input) = self.input(number)? else { return Ok(None) };
        let Tracked { stored, presence, .. } = &self.files[&number];
        let is_unread = *presence == Presence::Present && stored.position.offset == 0 && stored.stamp != input.stamp;
        if is_unread && self.has_later_copy(stored) {
            return Ok(Some((Turn::Replaced, Ending::Open)));
        }
        let file = self.files.get_mut(&number).expect("it was just opened");
        if file.seen.0 != input.stamp {
            file.seen = (input.stamp, Instant::now());
        }
        let is_open = file.presence == Presence::Present && self.watcher.is_being_written(&file.stored.location);
        let ending = match file.seen.1.elapsed() {
            _ if !self.settings.follow => Ending::Closed,
            quiet if quiet >= closing_time(&self.settings) && !is_open => Ending::Closed,
            quiet if pausing_time(&self.settings).is_some_and(|pause| quiet >= pause) => Ending::Paused,
            _ => Ending::Open,
        };
        let surroundings = (&*self.settings, &self.context.importer, &mut self.outbox);
        let turn = Reader::new(surroundings, (number, &mut file.stored), input)?.read(ending)?;
        file.stored.awaits_writer = is_open && turn == Turn::Unfinished;
        Ok(Some((turn, ending)))
    }

    fn conclude(&mut self, number: u64, turn: io::Result<Option<(Turn, Ending)>>) -> bool {
        let file = self.files.get_mut(&number).expect("only a tracked file has a turn");
        let (is_gone, quiet_since) = (file.presence == Presence::Gone, file.seen.1);
        let was_failing = std::mem::take(&mut file.is_failing);
        match turn {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                let message = format!("waiting for room to store a line of {}", file.stored.location.display());
                self.outbox.set_problem(&file.stored.location, message);
                self.timers.insert(number, Instant::now() + RETRY);
            }
            Err(_) | Ok(None | Some((Turn::Replaced, _) | (_, Ending::Closed))) if is_gone => {
                file.stored.is_drained |= matches!(turn, Ok(Some((Turn::Drained, _))));
                self.forget(number);
            }
            Err(error) => {
                file.is_failing = error.kind() != ErrorKind::InvalidData;
                self.outbox.cannot_read(&file.stored.location, error);
            }
            Ok(None) if file.presence == Presence::Away => {}
            Ok(None) => {
                file.is_failing = true;
                // The second time it waits for a regular listing, so that it cannot spin.
                return was_failing;
            }
            Ok(Some((Turn::Replaced, _))) => {
                file.presence = Presence::Replaced;
                self.close_file(number);
                return false;
            }
            Ok(Some((turn, ending))) => {
                file.stored.is_drained = turn == Turn::Drained;
                self.outbox.clear_problem(&file.stored.location);
                let closing = (!file.stored.awaits_writer).then(|| closing_time(&self.settings));
                let next = match ending {
                    _ if turn == Turn::Drained && !is_gone => None,
                    Ending::Open => pausing_time(&self.settings).or(closing),
                    Ending::Paused => closing,
                    Ending::Closed => None,
                };
                self.timers.extend(next.map(|wait| (number, quiet_since + wait)));
            }
        }
        true
    }

    fn input(&mut self, number: u64) -> io::Result<Option<Input>> {
        let Tracked { stored, presence, .. } = &self.files[&number];
        let held = self.open.iter().position(|(open, _)| *open == number).and_then(|at| self.open.remove(at));
        let file = match held {
            Some((_, file)) => file,
            None if *presence != Presence::Present => return Ok(None),
            None => match open_file(&stored.location) {
                Ok(file) if Identity::of(&file.metadata()?) == stored.identity => Arc::new(file),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => return Ok(None),
            },
        };
        self.open.truncate(MAX_OPEN - 1);
        self.open.push_front((number, file.clone()));
        Input::new(file).map(Some)
    }

    fn forget(&mut self, number: u64) {
        let Some(Tracked { stored, seen, .. }) = self.files.remove(&number) else { return };
        self.close_file(number);
        self.outbox.clear_problem(&stored.location);
        let unread = seen.0.size.max(stored.stamp.size).saturating_sub(stored.position.offset);
        if unread > 0 && !stored.is_drained {
            self.outbox.count("abandoned_bytes", unread);
            let (path, unread) = (stored.location.display(), ByteSize(unread));
            self.context.monitor.report(format_args!("{path} was deleted or overwritten with {unread} unread"));
        }
    }

    /// All positions and the mark go in one batch, or a crash would bring the skipped lines back.
    fn skip_existing(&mut self) {
        for number in self.files.keys().copied().collect::<Vec<_>>() {
            let Ok(Some(input)) = self.input(number) else { continue };
            let file = &mut self.files.get_mut(&number).expect("it was just opened").stored;
            let surroundings = (&*self.settings, &self.context.importer, &mut self.outbox);
            // An error shows again when the file is read.
            _ = Reader::new(surroundings, (number, file), input).and_then(Reader::skip_to_end);
            if file.is_drained {
                self.changed.remove(&number);
            }
            self.save(number);
        }
        self.outbox.store(STARTED.into(), Some(Default::default()));
    }
}

fn hash_of_paths(settings: &FileInSettings) -> u64 {
    hash(&Vec::from_iter(settings.paths.iter().map(|glob| glob.0.as_bytes())).join(&0))
}

fn pausing_time(settings: &FileInSettings) -> Option<Duration> {
    settings.multiline.as_ref().map(|multiline| multiline.timeout.0)
}

fn closing_time(settings: &FileInSettings) -> Duration {
    settings.complete_after.0.max(pausing_time(settings).unwrap_or_default())
}
