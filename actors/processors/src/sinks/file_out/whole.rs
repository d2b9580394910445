//! One record as one file: written under a hidden name, synced, then renamed.

use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, unlinkat};
use rustix::io::Errno;
use weirgate_core::{Context, Record};

use super::place::Place;
use super::repeat::{Bookmark, Comparison};
use crate::folder::rename_new;

pub fn write(place: &Place, record: &Record, overwrite: bool, context: &Context) -> io::Result<()> {
    if is_written(place, record).unwrap_or(false) {
        return place.sync();
    }
    // A resent record keeps its id, so it takes over what a crash left of it.
    let hidden = format!(".{}.{}.part", context.name, record.id);
    let written = fill(place, &hidden, record).and_then(|()| publish(place, &hidden, record, overwrite));
    if written.is_err() {
        _ = unlinkat(&place.folder, &hidden, AtFlags::empty());
    }
    written.and_then(|()| place.sync())
}

/// Whether the file is this very record, written before a crash. Another with the same bytes is a second file.
fn is_written(place: &Place, record: &Record) -> io::Result<bool> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(openat(&place.folder, place.name, flags, Mode::empty())?);
    if Bookmark::find(&file, record.id).is_none() {
        return Ok(false);
    }
    let mut comparison = Comparison { file: &file, size: file.metadata()?.len(), at: 0, differs: false };
    io::copy(&mut record.content.reader()?, &mut comparison)?;
    Ok(!comparison.differs && comparison.at == comparison.size)
}

fn fill(place: &Place, hidden: &str, record: &Record) -> io::Result<()> {
    let mut file = place.open(hidden, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::TRUNC)?;
    io::copy(&mut record.content.reader()?, &mut file)?;
    Bookmark::default().set(&file, record.id);
    file.sync_all()
}

fn publish(place: &Place, hidden: &str, record: &Record, overwrite: bool) -> io::Result<()> {
    let Place { folder, name, .. } = place;
    if overwrite {
        return Ok(renameat(folder, hidden, folder, *name)?);
    }
    match rename_new(folder, hidden.as_ref(), name.as_ref()) {
        Err(Errno::EXIST) => {
            let (stem, extension) = name.split_at(name.rfind('.').filter(|dot| *dot > 0).unwrap_or(name.len()));
            Ok(renameat(folder, hidden, folder, format!("{stem}.{}{extension}", record.id))?)
        }
        renamed => Ok(renamed?),
    }
}
