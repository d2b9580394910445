//! The harnesses of `tests/fuzz`, on seeded changes to their sound inputs.

#[path = "../fuzz/harnesses/mod.rs"]
mod harnesses;

use std::fs;
use std::panic::catch_unwind;

use fastrand::Rng;

use self::harnesses::{Harness, MAX_INPUT};

const FUZZ: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz");
/// How much input each harness gets, so that those with long seeds take no longer than the rest.
const BYTES_EACH: usize = 60_000;

fn change(input: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut Rng) {
    const ODD: [&[u8]; 8] =
        [b"\0", b"\xFF\xFF\xFF\xFF", b"\x80", b"\n", b"\"", b"\\", "é".as_bytes(), b"99999999999999999999"];
    let at = random.usize(..=input.len());
    let part = at..(at + random.usize(..8)).min(input.len());
    let other = &seeds[random.usize(..seeds.len())];
    let borrowed = other.iter().copied().skip(random.usize(..other.len())).take(random.usize(..24));
    let (replaced, new): (_, Vec<u8>) = match random.u8(..8) {
        0 => (at..input.len(), Vec::new()),
        1 => (part, Vec::new()),
        2 => (part, ODD[random.usize(..ODD.len())].into()),
        3 => (at..at, input[part].repeat(random.usize(..40))),
        4 => (part, borrowed.collect()),
        _ => (at..(at + 1).min(input.len()), vec![random.u8(..)]),
    };
    input.splice(replaced, new);
    input.truncate(MAX_INPUT);
}

/// Gives the first input that fails.
fn try_changes(harness: &Harness) -> Option<String> {
    let (seeds, mut random, mut bytes) = ((harness.seeds)(), Rng::with_seed(7), 0);
    let found = fs::read_dir(format!("{FUZZ}/found/{}", harness.name)).into_iter().flatten();
    let found = found.map(|entry| fs::read(entry.unwrap().path()).unwrap());
    let changed = std::iter::from_fn(|| {
        let mut input = seeds[random.usize(..seeds.len())].clone();
        (0..random.u8(1..4)).for_each(|_| change(&mut input, &seeds, &mut random));
        bytes += input.len() + 32;
        (bytes < BYTES_EACH).then_some(input)
    });
    let mut inputs = seeds.iter().cloned().chain(found).chain(changed);
    let failing = inputs.find(|input| catch_unwind(|| harness.run(input)).is_err())?;
    Some(format!("{}: b\"{}\"", harness.name, failing.escape_ascii()))
}

#[test]
fn no_parser_panics_or_takes_much_memory_and_what_it_reads_survives_a_round_trip() {
    assert_eq!(Vec::from_iter(harnesses::all().filter_map(try_changes)), [""; 0]);
}

#[test]
fn each_harness_is_a_fuzz_target() {
    let manifest = fs::read_to_string(format!("{FUZZ}/Cargo.toml")).unwrap();
    let targets = manifest.lines().filter_map(|line| line.strip_prefix("  { name = \"")?.split('"').next());
    assert_eq!(Vec::from_iter(targets), Vec::from_iter(harnesses::all().map(|harness| harness.name)));
}
