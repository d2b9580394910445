//! What every network connector shares: TLS from PEM files, credentials and back-off.

pub mod tls;

use std::path::Path;
use std::time::Duration;

const FIRST_BACKOFF: Duration = Duration::from_millis(25);

/// Doubles with each failure, and is spread out so that a fleet does not come back all at once.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    (FIRST_BACKOFF * (1 << failures.min(24))).min(longest.max(FIRST_BACKOFF)).mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Reads a password, key or certificate file, with any byte-order mark that an editor gave it.
pub fn read_credential(path: &Path) -> anyhow::Result<String> {
    Ok(weirgate_core::settings::SourceFile::read(path)?.text.clone())
}
