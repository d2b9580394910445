//! The folder `damaged`: what could not be read is kept there, with a line about it in `report.txt`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use weirgate_core::Clock;

use crate::folder::{create_private, sync_folder};

const REPORT: &str = "report.txt";
const LINES_SHOWN: usize = 10;

pub struct Damage {
    folder: Option<PathBuf>,
    clock: Clock,
}

impl Damage {
    pub fn new(data_folder: Option<&Path>, clock: Clock) -> Self {
        Self { folder: data_folder.map(|folder| folder.join("damaged")), clock }
    }

    /// A path in the folder that nothing has yet.
    pub fn place_for(&self, name: &str) -> io::Result<PathBuf> {
        let folder = self.folder.as_ref().ok_or_else(|| io::Error::other("there is no data folder"))?;
        create_private(folder)?;
        let mut places = (1..).map(|number| folder.join(format!("{number}-{}", name.replace('/', "."))));
        Ok(places.find(|place| !place.exists()).expect("the numbers never end"))
    }

    pub fn report(&self, what: &str) {
        tracing::error!("{what}");
        let Some(folder) = &self.folder else { return };
        let append = || {
            create_private(folder)?;
            let mut report = File::options().create(true).append(true).open(folder.join(REPORT))?;
            report.write_all(format!("{:.0} {what}\n", self.clock.now()).as_bytes())?;
            // The loss survives a power cut, so its report must too.
            report.sync_data()?;
            sync_folder(folder)
        };
        if let Err(error) = append() {
            tracing::error!("cannot write to {}: {error}", folder.display());
        }
    }

    /// The latest reports. They stay until the folder is deleted.
    pub fn recent(&self) -> Vec<String> {
        let text = self.folder.as_ref().and_then(|folder| fs::read_to_string(folder.join(REPORT)).ok());
        let lines: Vec<_> = text.unwrap_or_default().lines().map(String::from).collect();
        lines[lines.len().saturating_sub(LINES_SHOWN)..].to_vec()
    }
}
