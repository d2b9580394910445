//! Turns globs into the regular files that match, and the places to watch for more.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use glob::{MatchOptions, Pattern};
use weirgate_core::FilePath;

use super::settings::{FileInSettings, Parsed};
use super::stored::{Identity, Stamp};

const LIKE_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

pub struct Glob {
    written: PathBuf,
    /// The folder above the first wildcard.
    root: PathBuf,
    steps: Vec<Step>,
}

enum Step {
    Name(OsString),
    Wildcard(Pattern),
    AnyDepth,
}

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.ends_with('/') {
            return Err(format!("this names no file\nfor the files in a folder, write {text}*"));
        }
        let written = text.parse::<FilePath>()?.to_path_buf();
        // Only what the user wrote is a glob: the flow's own folder may have brackets in its name.
        let parts: Vec<_> = Path::new(text).iter().collect();
        let is_wild = |part: &std::ffi::OsStr| part.to_string_lossy().contains(['*', '?', '[']);
        let fixed = parts.iter().position(|part| is_wild(part)).unwrap_or(parts.len() - 1);
        let root = written.ancestors().nth(parts.len() - fixed).unwrap_or(Path::new("/")).into();
        let step = |part: &&std::ffi::OsStr| match &*part.to_string_lossy() {
            "**" => Ok(Step::AnyDepth),
            text if is_wild(part) => pattern(text).map(Step::Wildcard),
            _ => Ok(Step::Name(part.into())),
        };
        let mut steps = parts[fixed..].iter().map(step).collect::<Result<Vec<_>, _>>()?;
        steps.dedup_by(|one, other| matches!((one, other), (Step::AnyDepth, Step::AnyDepth)));
        if matches!(steps.last(), Some(Step::AnyDepth)) {
            steps.push(Step::Wildcard(pattern("*")?));
        }
        Ok(Self { written, root, steps })
    }
}

fn pattern(text: &str) -> Result<Pattern, String> {
    let help = "`**` stands alone between slashes, as in logs/**/*.log, and a literal `[` is written `[[]`";
    Pattern::new(text).map_err(|error| format!("this is no glob: {}\n{help}", error.msg))
}

impl Glob {
    pub fn as_bytes(&self) -> &[u8] {
        self.written.as_os_str().as_encoded_bytes()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn matches(&self, path: &Path) -> bool {
        fn follows(steps: &[Step], path: &Path) -> bool {
            let mut rest = path.iter();
            let (Some(step), Some(name)) = (steps.first(), rest.next()) else {
                return steps.is_empty() && path.as_os_str().is_empty();
            };
            match step {
                Step::AnyDepth => follows(&steps[1..], path) || (step.allows(name) && follows(steps, rest.as_path())),
                _ => step.allows(name) && follows(&steps[1..], rest.as_path()),
            }
        }
        path.strip_prefix(&self.root).is_ok_and(|below| follows(&self.steps, below))
    }
}

impl Step {
    fn allows(&self, name: &std::ffi::OsStr) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Wildcard(pattern) => pattern.matches_with(&name.to_string_lossy(), LIKE_A_SHELL),
            Self::AnyDepth => !name.as_encoded_bytes().starts_with(b"."),
        }
    }
}

pub enum Exclusion {
    Name(Pattern),
    Path(Glob),
}

impl FromStr for Exclusion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            // At any depth means anywhere, not only below the flow's folder.
            _ if text.starts_with("**/") => pattern(text).map(Self::Name),
            _ if text.contains('/') => text.parse().map(Self::Path),
            _ => pattern(&format!("**/{text}")).map(Self::Name),
        }
    }
}

impl FileInSettings {
    pub fn selects(&self, path: &Path) -> bool {
        self.paths.iter().any(|glob| glob.0.matches(path)) && !self.excludes(path)
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_leading_dot: false, ..LIKE_A_SHELL };
        self.move_to.as_ref().is_some_and(|folder| path.starts_with(folder))
            || self.exclude.iter().any(|exclusion| match &exclusion.0 {
                Exclusion::Name(pattern) => pattern.matches_with(&path.to_string_lossy(), options),
                Exclusion::Path(glob) => path.ancestors().any(|path| glob.matches(path)),
            })
    }
}

/// A regular file as it was just seen.
#[derive(Clone)]
pub struct Found {
    pub path: PathBuf,
    pub identity: Identity,
    pub stamp: Stamp,
}

impl Found {
    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().filter(Metadata::is_file).map(|metadata| Self::new(path.into(), &metadata))
    }

    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self { path, identity: Identity::of(metadata), stamp: Stamp::of(metadata) }
    }
}

#[derive(Default)]
pub struct Listing {
    /// Oldest first, and each file once however many names it has.
    pub files: Vec<Found>,
    /// Folders, and links to files, whose writes their own folder does not show.
    pub to_watch: BTreeSet<PathBuf>,
    pub unreadable: BTreeMap<PathBuf, String>,
    /// Globs that matched no file.
    pub unmatched: Vec<PathBuf>,
}

impl Listing {
    pub fn make(settings: &FileInSettings) -> Self {
        let mut listing = Self::default();
        for Parsed(glob) in &settings.paths {
            let before = listing.files.len() + listing.unreadable.len();
            listing.to_watch.extend(glob.root.ancestors().find(|folder| folder.is_dir()).map(PathBuf::from));
            listing.walk(settings, &glob.root, &glob.steps);
            if listing.files.len() + listing.unreadable.len() == before {
                listing.unmatched.push(glob.written.clone());
            }
        }
        let is_link = |found: &Found| listing.to_watch.contains(&found.path);
        listing.files.sort_by_cached_key(|found| (found.stamp.modified, is_link(found), found.path.clone()));
        let mut seen = HashSet::new();
        listing.files.retain(|found| seen.insert(found.identity));
        listing
    }

    /// Whether a path that was not listed may only be out of reach.
    pub fn may_hide(&self, path: &Path) -> bool {
        !path.exists() && path.ancestors().any(|above| self.unreadable.contains_key(above))
    }

    fn walk(&mut self, settings: &FileInSettings, folder: &Path, steps: &[Step]) {
        let Some((step, rest)) = steps.split_first() else { return };
        if let Step::Name(name) = step {
            return self.reach(settings, folder.join(name), rest, true);
        }
        let entries = match fs::read_dir(folder) {
            Ok(entries) => entries.flatten().filter(|entry| step.allows(&entry.file_name())),
            Err(error) => return self.note(folder, &error),
        };
        // Collected first, so that a deep tree holds one descriptor.
        let entries: Vec<_> = entries.map(|it| (it.path(), it.file_type().is_ok_and(|it| it.is_dir()))).collect();
        if matches!(step, Step::AnyDepth) {
            self.walk(settings, folder, rest);
            // Links to folders are not followed here, as they can form a loop.
            for (path, _) in entries.into_iter().filter(|(_, is_folder)| *is_folder) {
                self.reach(settings, path, steps, false);
            }
        } else {
            entries.into_iter().for_each(|(path, _)| self.reach(settings, path, rest, false));
        }
    }

    fn reach(&mut self, settings: &FileInSettings, path: PathBuf, rest: &[Step], is_named: bool) {
        if !rest.is_empty() {
            if path.is_dir() && !settings.move_to.as_ref().is_some_and(|folder| path.starts_with(folder)) {
                self.walk(settings, &path, rest);
                self.to_watch.insert(path);
            }
            return;
        }
        if settings.excludes(&path) {
            return;
        }
        let mut metadata = fs::symlink_metadata(&path);
        if metadata.as_ref().is_ok_and(Metadata::is_symlink) {
            metadata = fs::metadata(&path);
            self.to_watch.extend(metadata.as_ref().is_ok_and(Metadata::is_file).then(|| path.clone()));
        }
        let why = match metadata {
            Ok(metadata) if metadata.is_file() => return self.files.push(Found::new(path, &metadata)),
            Ok(_) if !is_named => return,
            Ok(metadata) if metadata.is_dir() => "it is a folder; add /* to read the files in it",
            Ok(_) => "it is a pipe, socket or device, which has no place to resume from",
            Err(error) => return self.note(&path, &error),
        };
        self.unreadable.insert(path, why.into());
    }

    fn note(&mut self, path: &Path, error: &io::Error) {
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            self.unreadable.insert(path.into(), error.to_string());
        }
    }
}
