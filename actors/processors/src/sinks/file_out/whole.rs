//! One record as one file: written under a hidden name, synced, then renamed.

use std::io;

use rustix::fs::{AtFlags, OFlags, renameat, unlinkat};
use rustix::io::Errno;
use weirgate_core::{Context, Record};

use super::place::Place;
use crate::folder::rename_new;

pub fn write(place: &Place, record: &Record, overwrite: bool, context: &Context) -> io::Result<()> {
    // A resent record keeps its id, so it takes over what a crash left of it.
    let hidden = format!(".{}.{}.part", context.name, record.id);
    let written = fill(place, &hidden, record).and_then(|()| publish(place, &hidden, record, overwrite));
    if written.is_err() {
        _ = unlinkat(&place.folder, &hidden, AtFlags::empty());
    }
    written.and_then(|()| place.sync())
}

fn fill(place: &Place, hidden: &str, record: &Record) -> io::Result<()> {
    let mut file = place.open(hidden, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::TRUNC)?;
    io::copy(&mut record.content.reader()?, &mut file)?;
    file.sync_data()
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
