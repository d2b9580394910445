//! A device's default id: the same at every start, and different for each agent and each cloned card.
//!
//! The id is kept in the data folder on one line, followed by the marks of the board that it belongs to. A board
//! that has marks, and none of those, is running a copy of another's card, and makes an id of its own.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use weirgate_core::Text;

const FILE_NAME: &str = "identity";
const SERIAL_NUMBERS: [&str; 2] = ["sys/firmware/devicetree/base/serial-number", "sys/devices/soc0/serial_number"];

pub fn is_valid(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The id kept in the data folder, unless the card was cloned from another board, and else a new one.
pub fn of_device(data_dir: &Path) -> Text {
    Machine::this().identity(data_dir).id.into()
}

/// Keeps the id, so that a new host name or container does not end the device's MQTT sessions.
pub fn keep(data_dir: &Path) -> io::Result<()> {
    Machine::this().keep(data_dir)
}

#[derive(PartialEq)]
struct Identity {
    id: String,
    marks: BTreeSet<String>,
}

impl Identity {
    fn read(data_dir: &Path) -> Option<Self> {
        let line = fs::read_to_string(data_dir.join(FILE_NAME)).ok()?;
        let mut words = line.split_whitespace().map(String::from);
        Some(Self { id: words.next().filter(|id| is_valid(id))?, marks: words.collect() })
    }

    fn write(&self, data_dir: &Path) -> io::Result<()> {
        let line = self.marks.iter().fold(self.id.clone(), |line, mark| line + " " + mark) + "\n";
        weirgate_store::write_atomically(&data_dir.join(FILE_NAME), line.as_bytes())
    }
}

struct Machine {
    root: PathBuf,
}

impl Machine {
    fn this() -> Self {
        Self { root: "/".into() }
    }

    fn identity(&self, data_dir: &Path) -> Identity {
        let marks = self.marks();
        let is_ours = |kept: &Identity| kept.marks.is_empty() || marks.is_empty() || !kept.marks.is_disjoint(&marks);
        match Identity::read(data_dir).filter(is_ours) {
            // A port whose driver is late at this boot is still the board's.
            Some(kept) => Identity { marks: &kept.marks | &marks, ..kept },
            None => Identity { id: self.new_id(&marks, data_dir), marks },
        }
    }

    fn keep(&self, data_dir: &Path) -> io::Result<()> {
        let identity = self.identity(data_dir);
        if Identity::read(data_dir).as_ref() == Some(&identity) { Ok(()) } else { identity.write(data_dir) }
    }

    fn new_id(&self, marks: &BTreeSet<String>, data_dir: &Path) -> String {
        let mut parts: Vec<_> = marks.iter().cloned().chain(self.read("etc/machine-id")).collect();
        if parts.is_empty() {
            // Nothing else tells this machine from its clones.
            parts.extend(self.read("proc/sys/kernel/random/boot_id"));
        }
        parts.push(rustix::system::uname().nodename().to_string_lossy().into_owned());
        parts.push(std::path::absolute(data_dir).unwrap_or_default().display().to_string());
        format!("gw-{}", digest(&parts.join("\0")))
    }

    /// Digests of the board's serial number or, if it has none, of the addresses of its own network ports.
    fn marks(&self) -> BTreeSet<String> {
        if let Some(serial_number) = SERIAL_NUMBERS.iter().find_map(|path| self.read(path)) {
            return [digest(&serial_number)].into();
        }
        let ports = fs::read_dir(self.root.join("sys/class/net")).into_iter().flatten().flatten();
        ports.filter_map(|port| self.built_in_address(&port.path())).map(|address| digest(&address)).collect()
    }

    /// Leaves out virtual ports, random addresses and USB, where adapters move and many modems share one address.
    fn built_in_address(&self, port: &Path) -> Option<String> {
        let device = fs::canonicalize(port.join("device")).ok()?;
        let is_on_usb = device.iter().any(|part| part.as_encoded_bytes().starts_with(b"usb"));
        let is_permanent = fs::read_to_string(port.join("addr_assign_type")).ok()?.trim() == "0";
        self.read(port.join("address")).filter(|_| is_permanent && !is_on_usb)
    }

    /// `None` for a file that is missing or blank, or holds only zeros, as a serial number that was never set does.
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = fs::read_to_string(self.root.join(path)).ok()?;
        let text = text.trim_matches(['\0', '\n', ' ']);
        text.contains(|it| !matches!(it, '0' | ':')).then(|| text.to_owned())
    }
}

fn digest(text: &str) -> String {
    format!("{:012x}", twox_hash::XxHash3_64::oneshot(text.as_bytes()) >> 16)
}

#[cfg(test)]
#[path = "identity_tests.rs"]
mod tests;
