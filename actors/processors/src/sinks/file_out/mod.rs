//! Writes records to files. A record is delivered only once its file, and the way to it, are synced.
//!
//! No file stays open between batches, so descriptors are bounded and other programs may move the files.

mod append;
pub mod place;
mod repeat;
#[cfg(test)]
mod tests;
mod whole;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Description, IndexMap, Objections};
use weirgate_core::{ByteSize, Context, Outcome, Parcel, Period, Record, Settings, Sink, Text};

use self::append::Appender;
use self::place::{PathTemplate, Place};
use self::repeat::Bookmark;
use super::line::{Line, LineBreaks};
use super::worker::{Outcomes, Worker};

/// Appends each record to a file as a line, or writes it as a file of its own. A record is delivered once it is synced
/// to disk. One whose path is not allowed fails; a full disk is waited out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileOutSettings {
    /// The file, such as `out/{{ device }}.jsonl`. It cannot leave the folder written before the first `{{`.
    /// Missing folders are made.
    #[schemars(with = "weirgate_core::Template")]
    path: PathTemplate,
    /// How records are laid out in files.
    #[serde(default)]
    format: Format,
    /// With `lines`: what to do with line breaks inside an unparsed record.
    #[serde(default)]
    line_breaks: LineBreaks,
    /// With `lines`: when to rename the file to `NAME.000001`, `NAME.000002` and so on, and begin a new one.
    rotate: Option<Rotation>,
    /// With `whole`: replace a file of the same name. Otherwise the new file gets the record's id in its name.
    #[serde(default)]
    overwrite: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// One record a line.
    #[default]
    Lines,
    /// One record a file, which appears under its name only when it is complete.
    Whole,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rotation {
    /// Rotate before a line would take the file past this size.
    size: Option<ByteSize>,
    /// Rotate at the first record of each such period, counted in UTC: `1d` rotates after midnight.
    every: Option<Period>,
    /// How many rotated files to keep. Older ones are deleted. Without it, all are kept.
    keep: Option<usize>,
}

impl Settings for FileOutSettings {
    fn check(&self, objections: &mut Objections) {
        match (self.format, self.rotate) {
            (Format::Whole, Some(_)) => {
                objections.error("rotate", "whole files are not rotated", "remove `rotate`, or use `format: lines`");
            }
            (_, Some(Rotation { size: None, every: None, .. })) => {
                objections.error("rotate", "this does not say when to rotate", "add `size: 10 MiB` or `every: 1d`");
            }
            (_, Some(Rotation { size: Some(ByteSize(0)), .. })) => {
                objections.error("rotate.size", "this size is zero", "write a size like 10 MiB");
            }
            (_, Some(Rotation { every: Some(every), .. })) if every < Period::seconds(1) => {
                objections.error("rotate.every", "this period is too short", "write 1s or more");
            }
            _ => {}
        }
        if self.overwrite && self.format == Format::Lines {
            objections.error("overwrite", "lines are always appended", "add `format: whole`, or remove `overwrite`");
        }
        if self.line_breaks != LineBreaks::Keep && self.format == Format::Whole {
            objections.error("line_breaks", "whole files are written byte for byte", "remove `line_breaks`");
        }
        if self.path.is_open_ended() {
            let message = "a record can choose any file beside the flow file, or the flow file itself";
            objections.warning("path", message, "begin the path with a folder, as in out/{{ name }}");
        }
    }

    fn describe(&self) -> Description {
        Description { knows_last_parcel: self.format == Format::Lines, ..Description::default() }
    }
}

pub struct FileOut {
    worker: Worker,
    destination: Text,
}

impl Sink for FileOut {
    type Settings = FileOutSettings;

    fn open(settings: Arc<FileOutSettings>, context: &Context) -> Result<Self> {
        let destination = settings.path.to_string().into();
        let mut writer = Writer { settings, context: context.clone(), repeating: HashMap::new() };
        let worker = Worker::spawn("file_out", move |records, outcomes| writer.write(records, outcomes))?;
        Ok(Self { worker, destination })
    }

    fn destination(&self) -> Text {
        self.destination.clone()
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        self.worker.send(parcel).await
    }
}

struct Writer {
    settings: Arc<FileOutSettings>,
    context: Context,
    /// The files in which the last batch was all a repeat, so that the next may be too.
    repeating: HashMap<String, Bookmark>,
}

impl Writer {
    fn write(&mut self, records: &[Record], outcomes: &mut Outcomes) -> Result<()> {
        let path = &self.settings.clone().path;
        for (name, indices) in self.group_by_file(records, outcomes) {
            let Err(error) = self.write_file(&name, &indices, records, outcomes) else { continue };
            let what = format!("cannot write {}", path.folder().join(&name).display());
            let Some(fault) = path.fault_of_record(&error) else { return Err(error).context(what) };
            for index in indices {
                outcomes[index].get_or_insert_with(|| Outcome::Failed(format!("{what}: {fault}")));
            }
        }
        Ok(())
    }

    /// The records of each file, in order. Those with no valid path fail.
    fn group_by_file(&self, records: &[Record], outcomes: &mut Outcomes) -> IndexMap<String, Vec<usize>> {
        if let Some(name) = self.settings.path.fixed_name() {
            return IndexMap::from([(name.into(), (0..records.len()).collect())]);
        }
        let (mut files, mut text) = (IndexMap::<String, Vec<usize>>::new(), String::new());
        for (index, record) in records.iter().enumerate() {
            match self.settings.path.render(record, &mut text) {
                Ok(name) => match files.get_mut(name) {
                    Some(indices) => indices.push(index),
                    None => drop(files.insert(name.into(), vec![index])),
                },
                Err(reason) => outcomes[index] = Some(Outcome::Failed(reason)),
            }
        }
        files
    }

    fn write_file(
        &mut self,
        name: &str,
        indices: &[usize],
        records: &[Record],
        outcomes: &mut Outcomes,
    ) -> std::io::Result<()> {
        let place = Place::reach(&self.settings.path, name)?;
        let mut deliver = |indices: &[usize]| indices.iter().for_each(|at| outcomes[*at] = Some(Outcome::Delivered));
        if self.settings.format == Format::Whole {
            for &index in indices {
                whole::write(&place, &records[index], self.settings.overwrite, &self.context)?;
                deliver(&[index]);
            }
            return Ok(());
        }
        let (rotation, now) = (self.settings.rotate.unwrap_or_default(), self.context.clock.now());
        let (mut file, mut line) = (Appender::open(&place)?, Line::new(self.settings.line_breaks));
        let (first, mut repeats) = (records[indices[0]].id, 0);
        if let Some(mut bookmark) = self.repeating.remove(name).or_else(|| file.bookmark(first)) {
            let found_from = bookmark.start;
            for &index in indices {
                line.load(&records[index].content)?;
                if !file.holds(&mut line, &mut bookmark)? {
                    break;
                }
                repeats += 1;
            }
            if bookmark.start > found_from {
                file.write_again(found_from..bookmark.start)?;
            }
            if repeats == indices.len() && (bookmark.rotated_lines > 0 || bookmark.start < file.size()) {
                self.repeating.insert(name.into(), bookmark);
            }
        }
        if repeats == 0 || file.bookmark(first).is_none() && repeats < indices.len() {
            file.mark(first, repeats as u64);
        }
        let (mut synced, mut is_stale) = (0, file.is_from_another_period(rotation, now));
        for (at, &index) in indices.iter().enumerate().skip(repeats) {
            line.load(&records[index].content)?;
            if std::mem::take(&mut is_stale) || !file.has_room(rotation, line.size()) {
                file.sync()?;
                deliver(&indices[synced..at]);
                (file, synced) = (file.rotate(rotation)?, at);
                file.mark(first, at as u64);
            }
            file.append(&mut line)?;
        }
        file.sync().map(|()| deliver(&indices[synced..]))
    }
}
