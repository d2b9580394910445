//! Lines to and from a running program.

use std::io;
use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::process::Process;
use crate::transforms::extensions::{MAX_BYTES, too_much};

/// Base64 and escapes make a line longer than its content.
const MAX_LINE: usize = 2 * MAX_BYTES.0 as usize;
/// A line that is longer gets all its room at once, since doubling could take twice the limit.
const LONG_LINE: usize = 256 << 10;

pub struct Child {
    /// It is dropped first, which asks the program to end.
    input: Sender,
    process: Process,
    output: BufReader<Receiver>,
    /// What is still to be written to it.
    pub unsent: Vec<u8>,
    line: Vec<u8>,
}

impl Child {
    pub fn start(program: &Path, arguments: &[String]) -> io::Result<Self> {
        let (process, input, output) = Process::start(program, arguments)?;
        let output = BufReader::with_capacity(64 << 10, output);
        Ok(Self { input, process, output, unsent: Vec::new(), line: Vec::new() })
    }

    /// Whether a line can be had without waiting.
    pub fn has_line(&self) -> bool {
        memchr::memchr(b'\n', self.output.buffer()).is_some()
    }

    /// Writes what is unsent while it waits, since the program may not read on until it has been read from.
    pub async fn next_line(&mut self) -> Result<Vec<u8>, String> {
        loop {
            let mut most = LONG_LINE;
            if self.line.len() >= LONG_LINE {
                self.line.reserve_exact(MAX_LINE - self.line.len());
                most = MAX_LINE;
            }
            let mut output = (&mut self.output).take((most - self.line.len()) as u64);
            let (input, unsent) = (&mut self.input, &self.unsent);
            tokio::select! {
                biased;
                _ = output.read_until(b'\n', &mut self.line) => {
                    if most == MAX_LINE || self.line.len() < LONG_LINE || self.line.ends_with(b"\n") {
                        break;
                    }
                }
                // If it has stopped reading, its output will tell why.
                written = input.write(unsent), if !unsent.is_empty() => drop(self.unsent.drain(..written.unwrap_or(self.unsent.len()))),
            }
        }
        match self.line.last() {
            Some(b'\n') => Ok(std::mem::take(&mut self.line)),
            _ if self.line.len() == MAX_LINE => Err(too_much()),
            _ => Err(self.process.ending().await.0),
        }
    }

    /// For a program that cannot be trusted to end when asked.
    pub fn kill(self) {
        self.process.kill();
    }
}
