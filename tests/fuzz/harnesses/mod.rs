//! A harness for each parser that is written here. `cargo fuzz` and `cargo test` run the same ones.
//!
//! A harness panics if its parser panics, or if what was read is not written and read again alike.

mod content;
mod field;
mod language;
mod memory;
mod network;
mod sql;
mod stored;

/// The most that any harness is given.
pub const MAX_INPUT: usize = 4096;

pub struct Harness {
    pub name: &'static str,
    read: fn(&[u8]),
    /// Sound inputs, from which others are made.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// The most memory that it may hold at once.
    mebibytes: usize,
}

impl Harness {
    const fn new(name: &'static str, read: fn(&[u8]), seeds: fn() -> Vec<Vec<u8>>) -> Self {
        Self { name, read, seeds, mebibytes: 4 }
    }

    /// For a language whose stated limits let a few words build this much.
    const fn in_mebibytes(self, mebibytes: usize) -> Self {
        Self { mebibytes, ..self }
    }

    pub fn run(&self, input: &[u8]) {
        let peak = memory::peak_of(|| (self.read)(&input[..input.len().min(MAX_INPUT)]));
        assert!(peak <= self.mebibytes << 20, "{} took {peak} bytes of memory", self.name);
    }
}

pub fn all() -> impl Iterator<Item = &'static Harness> {
    [stored::ALL, network::ALL, content::ALL, field::ALL, language::ALL, sql::ALL].into_iter().flatten()
}

fn owned<const COUNT: usize>(seeds: [&[u8]; COUNT]) -> Vec<Vec<u8>> {
    seeds.map(Vec::from).into()
}

/// With its CRC-32, so that changes get past the checksum.
fn sealed(head: &[u8], input: &[u8]) -> Vec<u8> {
    let (body, mut checksum) = ([head, input].concat(), flate2::Crc::new());
    checksum.update(&body);
    [body, checksum.sum().to_le_bytes().into()].concat()
}

const READING: &str = r#"{"device":"pump-7","temp":21.5,"n":-3,"big":18446744073709551615,"exact":0.12345678901234567890,
    "ts":"2027-01-15T08:00:00Z","on":true,"none":null,"list":[1,2.5,"é",[]],"gps":{"lat":52.5}}"#;
