//! Outside programs that tests need. One that is missing is installed, or fails the run.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

pub fn program(name: &str) -> PathBuf {
    // All at once, so that no test waits for apt in the middle of its work.
    static INSTALLING: Once = Once::new();
    INSTALLING.call_once(|| _ = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/install")).status());
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).chain(["/usr/sbin".into()]).map(|it| it.join(name)).find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{name} is needed and could not be installed: install it, and run this again"))
}
