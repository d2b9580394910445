//! A device's default id: the same at every start, and different for each agent and each cloned card.

use std::fs;
use std::io;
use std::path::Path;

use weirgate_core::Text;

const FILE_NAME: &str = "identity";
/// What tells a board from its clones, where there is such a thing.
const SERIAL_NUMBERS: [&str; 2] = ["/sys/firmware/devicetree/base/serial-number", "/sys/devices/soc0/serial_number"];

pub fn is_valid(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The id kept in the data folder, unless the card was cloned from another board, and else a new one.
pub fn of_device(data_dir: &Path) -> Text {
    let kept = fs::read_to_string(data_dir.join(FILE_NAME)).unwrap_or_default();
    match kept.trim().split_once(' ') {
        Some((id, board)) if is_valid(id) && board == digest(&serial_number()) => id.into(),
        _ => {
            let machine = fs::read("/etc/machine-id").unwrap_or_default();
            let (host, folder) = (rustix::system::uname(), std::path::absolute(data_dir).unwrap_or_default());
            let parts = [&serial_number(), &machine, host.nodename().to_bytes(), folder.as_os_str().as_encoded_bytes()];
            format!("gw-{}", digest(&parts.join(&0))).into()
        }
    }
}

/// Keeps the id, so that a new host name or container does not end the device's MQTT sessions.
pub fn keep(data_dir: &Path) -> io::Result<()> {
    let (path, line) = (data_dir.join(FILE_NAME), format!("{} {}\n", of_device(data_dir), digest(&serial_number())));
    match fs::read_to_string(&path) {
        Ok(kept) if kept == line => Ok(()),
        _ => weirgate_store::write_atomically(&path, line.as_bytes()),
    }
}

fn serial_number() -> Vec<u8> {
    SERIAL_NUMBERS.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default()
}

fn digest(bytes: &[u8]) -> String {
    format!("{:012x}", twox_hash::XxHash3_64::oneshot(bytes) >> 16)
}
