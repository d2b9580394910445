//! Opening the database, and getting it back after a full disk, an I/O error or damage.

use std::fs;
use std::time::Instant;

use anyhow::{Context, ensure};

use super::writing::Transaction;
use super::{PATIENCE, Queues};
use crate::database::{Database, FILE_NAME, Fault, Result, Write};
use crate::folder::sync_folder;
use crate::{format, log, salvage};

const ALL_ROWS: std::ops::Range<u64> = 0..i64::MAX as u64;

impl Queues {
    pub(super) fn start_up(&mut self) -> anyhow::Result<()> {
        self.folder.as_deref().map(salvage::resume).transpose()?;
        let damage_before = self.damage.recent();
        self.check_log().context("cannot open the queue database")?;
        let load = |queues: &mut Self| {
            let version = queues.reopen()?;
            if version > format::VERSION {
                return Ok((version, Vec::new()));
            }
            // The log may hold commits whose fsync failed before a crash. Later ones must not rest on them.
            match queues.database()?.checkpoint() {
                Ok(()) | Err(Fault::Full) => queues.load()?,
                Err(fault) => return Err(fault),
            }
            let stored = queues.queues.iter().filter(|(_, queue)| queue.exists);
            let files = stored.map(|(key, _)| queues.database()?.files(key, ALL_ROWS)).collect::<Result<Vec<_>>>()?;
            Ok((version, files.concat()))
        };
        let loaded = self.with_repair(load).or_else(|_| {
            self.drop_ballast();
            self.with_repair(load)
        });
        let (version, files) = loaded.context("cannot open the queue database")?;
        ensure!(version <= format::VERSION, "the data folder was written by a newer Weirgate, in format {version}");
        files.into_iter().for_each(|file| self.volumes.add_use(file));
        // After a salvage, a file that no row names may belong to a lost row.
        let was_salvaged = self.damage.recent() != damage_before;
        for unused in self.volumes.take_unused() {
            let name = unused.file_name().unwrap_or_default().to_string_lossy();
            if !was_salvaged || self.damage.place_for(&name).and_then(|aside| fs::rename(&unused, aside)).is_err() {
                _ = fs::remove_file(&unused);
            }
        }
        self.take_ballast();
        Ok(())
    }

    fn check_log(&mut self) -> Result<()> {
        let path = self.folder.as_ref().map(|folder| folder.join(FILE_NAME));
        if !path.map_or(Ok(false), |path| log::is_damaged(&path))? {
            return Ok(());
        }
        // Opening the database ends the log there, and may leave pages from before and after that point side by side.
        self.damage.report("the database's log is damaged, so its latest records, positions and state are lost");
        self.repair("in its log")
    }

    /// Gives the format version.
    fn reopen(&mut self) -> Result<u8> {
        self.database = None;
        let path = self.folder.as_ref().map(|folder| folder.join(FILE_NAME));
        let (database, version) = Database::open(path.as_deref(), &self.quota)?;
        // Closing deletes the log and opening makes a new one. SQLite syncs its name, but ignores a failure to.
        self.folder.as_deref().map(sync_folder).transpose()?;
        self.database = Some(database);
        Ok(version)
    }

    /// Positions and ends that are already known never move back.
    fn load(&mut self) -> Result<()> {
        let stored = self.database()?.queues()?;
        for (key, position) in self.database()?.positions()? {
            if position.is_none() {
                self.damage
                    .report(&format!("the position of {key} was damaged, so delivered records may be sent again"));
            }
            let extent = &mut self.queue(&key).extent;
            extent.position = extent.position.max(position.unwrap_or_default());
            extent.end = extent.end.max(extent.position);
        }
        let lost = self.queues.iter().filter(|(key, queue)| queue.exists && !stored.contains(key));
        let lost: Vec<_> = lost.map(|(key, _)| key.clone()).collect();
        lost.iter().try_for_each(|key| self.database()?.write(&Write::Create(key.clone())))?;
        stored.iter().for_each(|key| self.queue(key).exists = true);
        self.measure(stored.iter().chain(&lost))
    }

    /// Runs `step`, and if it meets damage, once more on what can be salvaged.
    pub(super) fn with_repair<T>(&mut self, step: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        match step(self) {
            Err(Fault::Corrupt(cause)) => self.repair(&cause).and_then(|()| step(self)),
            other => other,
        }
    }

    fn repair(&mut self, cause: &str) -> Result<()> {
        let Some(folder) = self.folder.clone() else { return Err(Fault::Other(cause.into())) };
        self.database = None;
        salvage::replace(&folder, &self.quota, &self.damage, cause)
            .map_err(|error| Fault::Other(format!("{error:#}")))?;
        self.reopen()?;
        self.load()
    }

    pub(super) fn recover(&mut self, fault: Fault) {
        let fault = match fault {
            Fault::Corrupt(cause) => match self.repair(&cause) {
                Ok(()) => Fault::Other(cause),
                Err(fault) => fault,
            },
            other => other,
        };
        // SQLite reports some full disks as I/O errors, and the ballast comes back by itself.
        self.drop_ballast();
        if let Fault::Full = fault {
            self.short_of_space = true;
            _ = self.database().and_then(Database::checkpoint);
        }
        if self.database.is_none() {
            self.in_doubt.get_or_insert_default();
        }
        self.resting_until = Some(Instant::now() + PATIENCE / 2);
        self.set_problem(Some(fault.to_string()));
    }

    /// After a failed fsync the kernel may show data that never reached the disk. A reopened database and a
    /// checkpoint write it all afresh.
    pub(super) fn repeat(&mut self, transaction: Transaction) -> Result<()> {
        let mut refresh = || {
            let Some(folder) = &self.folder else { return Ok(()) };
            // While the disk takes no write at all, the open database at least lets the queues drain.
            let probe = folder.join("probe");
            crate::write_atomically(&probe, b"")?;
            fs::remove_file(probe)?;
            self.reopen()?;
            self.database()?.checkpoint()
        };
        match refresh().and_then(|()| self.database()?.apply(&transaction.writes)) {
            Ok(()) => self.conclude(transaction),
            Err(fault) => {
                self.in_doubt = Some(transaction);
                Err(fault)
            }
        }
    }
}
