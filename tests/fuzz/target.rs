//! Every fuzz target: each runs the harness of its own name.

#![no_main]

mod harnesses;

use std::path::Path;
use std::sync::LazyLock;

use harnesses::Harness;

static HARNESS: LazyLock<&Harness> = LazyLock::new(|| {
    let program = std::env::current_exe().unwrap();
    harnesses::all().find(|harness| program.ends_with(harness.name)).unwrap()
});

fn plant_seeds() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(HARNESS.name);
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in (HARNESS.seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| HARNESS.run(input));
