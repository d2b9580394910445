//! Short runs of `tests/torture`.

use std::process::Command;

use crate::support::{Ran, free_port, libfaketime, program};

fn torture(arguments: &[&str]) -> Ran {
    _ = (program("mosquitto_sub"), libfaketime());
    // A run that fails leaves its files for a look.
    let scratch = tempfile::TempDir::new().unwrap();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/torture/torture.py"));
    command.args([env!("CARGO_BIN_EXE_weirgate"), "--rate", "30", "--port", &free_port().to_string()]);
    Ran::of(command.args(arguments).env("TMPDIR", scratch.path()))
}

#[test]
fn every_record_is_accounted_for_under_two_faults_of_each_kind() {
    let ran = torture(&["--faults", "20"]);
    assert!(ran.code == Some(0) && ran.stdout.contains("passed 20 faults"), "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn a_card_that_lies_about_fsync_fails_the_run() {
    let ran = torture(&["--faults", "10", "--only", "power_cut", "--lying-fsync"]);
    let is_caught = ["readings are missing", "took effect twice"].iter().any(|words| ran.stdout.contains(words));
    assert!(ran.code == Some(1) && is_caught, "{}{}", ran.stdout, ran.stderr);
}
