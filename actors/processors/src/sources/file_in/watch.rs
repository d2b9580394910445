//! Sleeps until something may have changed. inotify makes that prompt; a slow poll behind it sees what inotify
//! cannot, such as writes on a network mount. Events are only hints: what is read is decided by looking.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::Read;
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use weirgate_core::Monitor;

use super::find::Listing;
use super::outbox::Outbox;
use super::settings::FileInSettings;

const SHORTEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(300);
/// How many times a listing's own processor time passes before the next: when idle, and when events call for one.
const IDLE_PAUSE: u32 = 2000;
const BUSY_PAUSE: u32 = 10;
/// After events about other files only, so that a busy neighbour costs little.
const NOISE_PAUSE: Duration = Duration::from_millis(2);

pub struct Watcher {
    settings: Arc<FileInSettings>,
    monitor: Monitor,
    bell: UnixStream,
    inotify: Option<OwnedFd>,
    /// A folder may be reached by several names.
    watched: HashMap<i32, Vec<PathBuf>>,
    /// Selected files that were written to and not closed since.
    being_written: HashSet<PathBuf>,
    /// When the next listing is due, and how soon an event can bring it forward to.
    next_listing: Instant,
    soonest_listing: Instant,
    listing_began: Duration,
    has_warned: bool,
    has_listed: bool,
    unreadable: Vec<PathBuf>,
}

impl Watcher {
    pub fn new(bell: UnixStream, settings: &Arc<FileInSettings>, monitor: &Monitor) -> Self {
        let mut watcher = Self {
            settings: settings.clone(),
            monitor: monitor.clone(),
            bell,
            inotify: None,
            watched: HashMap::new(),
            being_written: HashSet::new(),
            next_listing: Instant::now(),
            soonest_listing: Instant::now(),
            listing_began: Duration::ZERO,
            has_warned: false,
            has_listed: false,
            unreadable: Vec::new(),
        };
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        watcher.inotify = inotify.map_err(|error| watcher.warn_of_polling(error)).ok();
        watcher
    }

    pub fn is_being_written(&self, path: &Path) -> bool {
        self.being_written.contains(path)
    }

    pub fn assume_being_written(&mut self, path: &Path) {
        self.being_written.insert(path.into());
    }

    /// A job reads the files of its first listing, so that it ends.
    pub fn is_listing_due(&self) -> bool {
        self.settings.follow && Instant::now() >= self.next_listing
    }

    pub fn list_soon(&mut self) {
        self.next_listing = self.next_listing.min(self.soonest_listing);
    }

    /// Lists the files, watches their folders, and reports what cannot be listed. Follow it with [`Self::rest`].
    pub fn list(&mut self, outbox: &mut Outbox) -> Listing {
        self.listing_began = processor_time();
        self.next_listing = Instant::now() + LONGEST_POLL;
        let mut listing = Listing::make(&self.settings);
        // What appeared in a folder before its watch began raised no event.
        if self.watch(&listing.to_watch) {
            listing = Listing::make(&self.settings);
            if self.watch(&listing.to_watch) {
                self.next_listing = Instant::now();
            }
        }
        let is_first = !std::mem::replace(&mut self.has_listed, true);
        for glob in listing.unmatched.iter().filter(|_| is_first) {
            // An empty drop folder is the normal state, so only a job warns.
            match self.settings.follow {
                true => tracing::info!(parent: self.monitor.span(), "waiting for a file to match {}", glob.display()),
                false => self.monitor.report(format_args!("no file matches {}", glob.display())),
            }
        }
        let before = std::mem::replace(&mut self.unreadable, listing.unreadable.keys().cloned().collect());
        before.iter().filter(|it| !listing.unreadable.contains_key(*it)).for_each(|path| outbox.clear_problem(path));
        listing.unreadable.iter().for_each(|(path, why)| outbox.cannot_read(path, why));
        listing
    }

    /// Sets the time of the next listing by what this one cost, with all that was done about it.
    pub fn rest(&mut self) {
        let (cost, now) = (processor_time().saturating_sub(self.listing_began), Instant::now());
        self.soonest_listing = now + cost * BUSY_PAUSE;
        let poll = now + (cost * IDLE_PAUSE).clamp(SHORTEST_POLL, LONGEST_POLL);
        self.next_listing = self.next_listing.min(poll);
    }

    /// Waits for an event, the bell, `deadline` or the next listing. `touch` is told of each path that was written
    /// to, and says whether it knows that file.
    pub fn wait(&mut self, deadline: Option<Instant>, mut touch: impl FnMut(&Path) -> bool) {
        let listing = if self.settings.follow { self.next_listing } else { Instant::now() + LONGEST_POLL };
        let until = deadline.map_or(listing, |deadline| deadline.min(listing));
        let timeout = Timespec::try_from(until.saturating_duration_since(Instant::now())).unwrap_or_default();
        let sources = [Some(self.bell.as_fd()), self.inotify.as_ref().map(AsFd::as_fd)].into_iter().flatten();
        let mut sources: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        _ = poll(&mut sources, Some(&timeout));
        let is_ready = |at: usize| sources.get(at).is_some_and(|source| !source.revents().is_empty());
        let (has_rung, has_events) = (is_ready(0), is_ready(1));
        if has_rung {
            _ = self.bell.read(&mut [0; 64]);
        }
        if has_events {
            let mut matters = has_rung || until <= Instant::now();
            for (path, flags) in self.take_events() {
                matters |= self.heed(path, flags, &mut touch);
            }
            if !matters {
                std::thread::sleep(NOISE_PAUSE);
            }
        }
    }

    fn take_events(&mut self) -> Vec<(PathBuf, ReadFlags)> {
        const MOST_AT_ONCE: usize = 16_384;
        let (mut buffer, mut events) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let Some(inotify) = &self.inotify else { return events };
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while (events.len() < MOST_AT_ONCE || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            let places = self.watched.get(&event.wd()).into_iter().flatten();
            events.extend(places.map(|it| (name.map_or_else(|| it.clone(), |name| it.join(name)), event.events())));
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                events.push((PathBuf::new(), event.events()));
            }
        }
        events
    }

    /// False if the event is about some other file.
    fn heed(&mut self, path: PathBuf, flags: ReadFlags, touch: &mut impl FnMut(&Path) -> bool) -> bool {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.being_written.clear();
        }
        let is_write = flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE);
        let is_about_folders = ReadFlags::ISDIR | ReadFlags::QUEUE_OVERFLOW | ReadFlags::IGNORED | ReadFlags::MOVE_SELF;
        let is_known = touch(&path);
        if !is_known && !flags.intersects(is_about_folders) && !self.settings.selects(&path) {
            return false;
        }
        if !(is_known && is_write) {
            self.list_soon();
        }
        // A new file is open before its first write. A new link to an old one raises no close.
        let is_fresh = |it: Metadata| it.is_file() && it.len() == 0 && it.nlink() == 1;
        let is_opened = flags.contains(ReadFlags::CREATE) && path.symlink_metadata().is_ok_and(is_fresh);
        if is_opened || flags.contains(ReadFlags::MODIFY) {
            self.being_written.insert(path);
        } else if !flags.contains(ReadFlags::ATTRIB) {
            self.being_written.remove(&path);
        }
        true
    }

    /// True if a place is watched that was not before.
    fn watch(&mut self, places: &BTreeSet<PathBuf>) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB | WatchFlags::EXCL_UNLINK;
        let flags = writes | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
        let (before, mut is_over_limit) = (take(&mut self.watched), false);
        for place in places {
            match inotify::add_watch(inotify, place, flags) {
                Ok(watch) => self.watched.entry(watch).or_default().push(place.clone()),
                Err(error) => is_over_limit |= error == Errno::NOSPC,
            }
        }
        for watch in before.keys().filter(|watch| !self.watched.contains_key(watch)) {
            _ = inotify::remove_watch(inotify, *watch);
        }
        self.being_written.retain(|path| path.exists());
        if is_over_limit {
            self.warn_of_polling("fs.inotify.max_user_watches is used up");
        }
        self.watched.keys().any(|watch| !before.contains_key(watch))
    }

    fn warn_of_polling(&mut self, why: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.has_warned, true) {
            self.monitor.report(format_args!("inotify failed, so changes are found later, by polling: {why}"));
        }
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
