//! Outside programs that tests need. One that is missing is installed, or fails the run.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

/// The path of a program from the Debian package of the same name.
pub fn program(name: &str) -> PathBuf {
    program_in(name, name)
}

pub fn program_in(package: &str, name: &str) -> PathBuf {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _alone = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
    let path = env::var_os("PATH").unwrap_or_default();
    let find =
        || env::split_paths(&path).chain(["/usr/sbin".into()]).map(|folder| folder.join(name)).find(|it| it.is_file());
    find()
        .or_else(|| {
            (apt_get(&["update"]) | apt_get(&["install", "-y", "--no-install-recommends", package])).then(find)?
        })
        .unwrap_or_else(|| {
            panic!("the tests need {name}, and `apt-get install {package}` failed: install it and run them again")
        })
}

fn apt_get(arguments: &[&str]) -> bool {
    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]).args(arguments);
    command.status().is_ok_and(|status| status.success())
}
