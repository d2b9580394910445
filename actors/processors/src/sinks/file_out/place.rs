//! From a record to a place on disk that is inside the sink's folder.
//!
//! The folder is the user's, and may be reached through links. Below it, names come from records: each is opened
//! from its parent's descriptor without following a link, so no name and no race leads out.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;
use serde::{Deserialize, Deserializer};
use weirgate_core::expr::Insertion;
use weirgate_core::settings::parse_text;
use weirgate_core::{FilePath, Record, Template};

use crate::folder::{open_folder, sync_folder};

const MAX_DEPTH: usize = 32;
const MAX_NAME_BYTES: usize = 255;

pub struct PathTemplate {
    template: Template,
    folder: FilePath,
    /// How much of each rendering spells the folder.
    folder_length: usize,
}

impl FromStr for PathTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let template: Template = text.parse()?;
        let folder_length = template.prefix().rfind('/').map_or(0, |slash| slash + 1);
        let folder = if folder_length == 0 { "." } else { &template.prefix()[..folder_length] }.parse()?;
        let path = Self { template, folder, folder_length };
        if text.ends_with('/') || text.is_empty() {
            return Err("this names no file\nadd a file name, as in out/records.jsonl".into());
        }
        if path.template.literals().skip(usize::from(!path.template.prefix().is_empty())).any(|it| it.contains("/../"))
        {
            return Err("`..` cannot follow a `{{ }}`\nwrite the folder without it".into());
        }
        path.fixed_name().map_or(Ok(()), check_name)?;
        Ok(path)
    }
}

impl<'de> Deserialize<'de> for PathTemplate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl fmt::Display for PathTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let source = self.template.source();
        let name = source.strip_prefix(&self.template.prefix()[..self.folder_length]).unwrap_or(source);
        self.folder.join(name).display().fmt(formatter)
    }
}

impl PathTemplate {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn fixed_name(&self) -> Option<&str> {
        self.template.as_constant().map(|path| &path[self.folder_length..])
    }

    pub fn is_open_ended(&self) -> bool {
        self.template.literals().next().is_none()
    }

    /// The record's path below the folder. The error is a reason fit for a dead letter.
    pub fn render<'t>(&self, record: &Record, text: &'t mut String) -> Result<&'t str, String> {
        text.clear();
        self.template.render_vetted(record, text, &|Insertion { text, from_content }| match text {
            "" if from_content => Err("a field is empty, so it names no file".into()),
            _ if from_content && text.contains('/') => {
                Err(format!("the field {text:?} has a `/`; add `| safe` to let it name folders"))
            }
            _ => Ok(()),
        })?;
        let name = &text[self.folder_length..];
        if self.folder_length == 0 && name.starts_with('/') {
            return Err(format!("the path {text:?} is not allowed: it would leave its folder"));
        }
        check_name(name).map_err(|why| format!("the path {text:?} is not allowed: {why}"))?;
        Ok(name.trim_start_matches('/'))
    }

    /// The whole path, for one who only reads it.
    pub fn resolve(&self, record: &Record) -> Result<PathBuf, String> {
        self.render(record, &mut String::new()).map(|name| self.folder.join(name))
    }

    /// Why the record's own path can never be written. With a fixed path, no error is a record's fault.
    pub fn fault_of_record(&self, error: &io::Error) -> Option<&'static str> {
        match Errno::from_io_error(error).filter(|_| self.fixed_name().is_none())? {
            Errno::LOOP => Some("it is a symbolic link, which could lead out of the folder"),
            Errno::NOTDIR => Some("a part of the path is a file or a symbolic link, not a folder"),
            Errno::ISDIR => Some("it is a folder"),
            Errno::NXIO => Some("it is not a regular file"),
            Errno::NAMETOOLONG => Some("the name is too long"),
            Errno::INVAL | Errno::ILSEQ => Some("the file system does not allow this name"),
            _ => None,
        }
    }
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let parts = || name.split('/');
    match parts().next_back() {
        _ if parts().any(|part| part == "..") => Err("`..` would leave its folder"),
        Some("" | ".") => Err("it ends in no file name"),
        _ if name.contains(char::is_control) => Err("it has a control character"),
        _ if parts().any(|part| part.len() > MAX_NAME_BYTES) => Err("a name in it is over 255 bytes"),
        _ if parts().count() > MAX_DEPTH => Err("it is over 32 folders deep"),
        _ => Ok(()),
    }
}

/// A file's name, and the open folder that it is in.
pub struct Place<'a> {
    pub folder: OwnedFd,
    pub name: &'a str,
    /// The user wrote the whole path, so it may be a link or a device.
    pub is_fixed: bool,
}

impl<'a> Place<'a> {
    /// Makes the folders that are missing.
    pub fn reach(path: &PathTemplate, name: &'a str) -> io::Result<Self> {
        // The error loses its number, as this folder is no record's fault.
        let mut folder = open_folder(path.folder()).map_err(io::Error::other)?.into();
        let (folders, name) = name.rsplit_once('/').unwrap_or(("", name));
        for part in folders.split('/').filter(|part| !part.is_empty()) {
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            folder = match openat(&folder, part, flags, Mode::empty()) {
                Err(Errno::NOENT) => {
                    match mkdirat(&folder, part, Mode::from(0o777)) {
                        Ok(()) | Err(Errno::EXIST) => sync_folder(&folder)?,
                        Err(error) => return Err(error.into()),
                    }
                    openat(&folder, part, flags, Mode::empty())?
                }
                opened => opened?,
            };
        }
        Ok(Self { folder, name, is_fixed: path.fixed_name().is_some() })
    }

    /// Makes the file if it is missing. It never waits for the other end of a pipe.
    pub fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let flags = if self.is_fixed { flags } else { flags | OFlags::NOFOLLOW };
        Ok(openat(&self.folder, name, flags, Mode::from(0o666))?.into())
    }

    pub fn sync(&self) -> io::Result<()> {
        sync_folder(&self.folder)
    }
}
