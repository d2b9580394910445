//! `wasm`, `exec`, and a program with a type of its own.

mod exec;
mod wasm;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use self::wasm::compile;
use crate::support::Agent;

fn example_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name)
}

fn example(name: &str) -> Agent {
    let agent = Agent::new("");
    for file in fs::read_dir(example_folder(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), agent.path("").join(file.file_name())).unwrap();
    }
    agent
}

/// A job that sends each of these words through `step`, and prints what comes out.
fn words_through(words: &str, step: &str) -> Agent {
    let agent = Agent::new(&format!(
        "processors:
  words: {{type: file_in, paths: [words.txt], follow: false}}
  step: {{from: words, {step}}}
  out: {{type: stdout, from: step}}\n"
    ));
    agent.write("words.txt", words.replace(' ', "\n") + "\n");
    agent
}

/// Checks the dead letters: each one's content, and a part of its reason.
#[track_caller]
fn assert_failed(agent: &Agent, expected: &[(&str, &str)]) {
    let dead = agent.dead_letters();
    assert_eq!(dead.len(), expected.len(), "{dead:#?}");
    for (letter, (content, reason)) in dead.iter().zip(expected) {
        assert!(
            letter["content"] == *content && letter["attributes"]["error"].as_str().unwrap().contains(reason),
            "{letter}"
        );
    }
}

#[test]
fn a_rust_program_registers_a_type_whose_state_outlives_a_run() {
    // `cargo test` has built it already, unless only this binary was asked for.
    let program = Path::new(env!("CARGO_BIN_EXE_weirgate")).with_file_name("examples/own_type");
    if !program.exists() {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--example", "own_type"]).args((!cfg!(debug_assertions)).then_some("--release"));
        assert!(build.status().unwrap().success());
    }
    let agent = example("own_type");
    let printed = |argument| {
        String::from_utf8(Command::new(&program).arg(argument).current_dir(agent.path("")).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!([printed("run"), printed("run")], ["1.0 km\n3.0 km\n6.0 km\n", "7.0 km\n9.0 km\n12.0 km\n"]);
    assert!(printed("reference").contains("What to add up."));
}
