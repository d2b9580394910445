//! What every network connector shares: sockets, TLS from PEM files, credentials and back-off.

mod certificate;
pub mod dial;
mod listen;
mod task;
pub mod tls;
mod trouble;

use std::path::Path;
use std::time::Duration;

pub use certificate::Certificate;
pub use listen::Listen;
pub use task::Task;
pub use trouble::Trouble;
use weirgate_core::Secret;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);

/// Doubles with each failure, and is spread out so that a fleet does not come back all at once.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    (FIRST_BACKOFF * (1 << failures.min(24))).min(longest.max(FIRST_BACKOFF)).mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Reads a password, key or certificate file, with any byte-order mark that an editor gave it.
pub fn read_credential(path: &Path) -> anyhow::Result<String> {
    Ok(weirgate_core::settings::SourceFile::read(path)?.text.clone())
}

/// A secret that is written out, or else the first line of a file.
pub fn read_secret(written: Option<&Secret>, file: Option<&Path>) -> anyhow::Result<Option<String>> {
    match (written, file) {
        (None, Some(path)) => Ok(Some(read_credential(path)?.lines().next().unwrap_or_default().to_owned())),
        (written, _) => Ok(written.map(|secret| secret.expose().to_owned())),
    }
}
