//! A wall clock that a test sets.

use std::fs;

use super::program;

/// What to preload. It leaves the monotonic clock alone if `FAKETIME_DONT_FAKE_MONOTONIC` is set.
pub fn libfaketime() -> String {
    program("faketime");
    let folders = fs::read_dir("/usr/lib").unwrap().flatten().map(|entry| entry.path()).chain(["/usr/lib".into()]);
    let library = folders.map(|folder| folder.join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
    library.expect("faketime comes with its library").display().to_string()
}
