//! A running program and its three pipes. Dropping it ends the program, and all that it started.

use std::cell::RefCell;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal, waitid,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::task::JoinHandle;
use tracing::Instrument;

use crate::transforms::extensions::MAX_BYTES;

/// Base64 and escapes make a line longer than its content.
const MAX_LINE: u64 = 2 * MAX_BYTES.0;
const MAX_LOG_LINE: u64 = 1000;
/// How long a program has to end by itself once its input is closed.
const GRACE: Duration = Duration::from_millis(500);

pub struct Child {
    process: Option<std::process::Child>,
    input: Option<Sender>,
    output: BufReader<Receiver>,
    /// What is still to be written to it.
    pub unsent: Vec<u8>,
    line: Vec<u8>,
    last_log: Rc<RefCell<String>>,
    logger: JoinHandle<()>,
}

impl Child {
    pub fn start(program: &Path, arguments: &[String]) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command.env_remove("NOTIFY_SOCKET");
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut process = command.spawn()?;
        let piped = "all three are piped";
        let input = Sender::from_owned_fd(process.stdin.take().expect(piped).into())?;
        let output =
            BufReader::with_capacity(64 << 10, Receiver::from_owned_fd(process.stdout.take().expect(piped).into())?);
        let (errors, last_log) = (Receiver::from_owned_fd(process.stderr.take().expect(piped).into())?, Rc::default());
        let logger = tokio::task::spawn_local(log(errors, Rc::clone(&last_log)).in_current_span());
        Ok(Self {
            process: Some(process),
            input: Some(input),
            output,
            unsent: Vec::new(),
            line: Vec::new(),
            last_log,
            logger,
        })
    }

    /// Whether a line can be had without waiting.
    pub fn has_line(&self) -> bool {
        memchr::memchr(b'\n', self.output.buffer()).is_some()
    }

    /// Writes what is unsent while it waits, since the program may not read on until it has been read from.
    pub async fn next_line(&mut self) -> Result<Vec<u8>, String> {
        loop {
            let mut output = (&mut self.output).take(MAX_LINE - self.line.len() as u64);
            let (input, unsent) = (self.input.as_mut().expect("it is open until the drop"), &self.unsent);
            tokio::select! {
                biased;
                _ = output.read_until(b'\n', &mut self.line) => break,
                // If it has stopped reading, its output will tell why.
                written = input.write(unsent), if !unsent.is_empty() => drop(self.unsent.drain(..written.unwrap_or(self.unsent.len()))),
            }
        }
        match self.line.last() {
            Some(b'\n') => Ok(std::mem::take(&mut self.line)),
            _ if self.line.len() as u64 == MAX_LINE => Err("it wrote a line that is too long".into()),
            _ => Err(self.how_it_ended().await),
        }
    }

    async fn how_it_ended(&mut self) -> String {
        _ = tokio::time::timeout(GRACE, &mut self.logger).await;
        let mut status = None;
        for _ in 0..20 {
            status = self.process.as_ref().and_then(exit_of);
            if status.is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let (how, said) = (status.unwrap_or("it closed its output".into()), self.last_log.borrow());
        if said.is_empty() { how } else { format!("{how} after saying: {said}") }
    }
}

/// It leaves the process unreaped, so that its id cannot be another's when the group is killed.
fn exit_of(process: &std::process::Child) -> Option<String> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = waitid(WaitId::Pid(Pid::from_child(process)), options).ok()??;
    let exited = status.exit_status().map(|code| format!("it exited with status {code}"));
    exited.or(status.terminating_signal().map(|signal| format!("it was killed by signal {signal}")))
}

async fn log(errors: Receiver, last: Rc<RefCell<String>>) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(MAX_LOG_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        if !line.trim_ascii().is_empty() {
            last.replace(String::from_utf8_lossy(line.trim_ascii()).into_owned());
            tracing::warn!("{}", last.borrow());
        }
        line.clear();
    }
}

impl Child {
    /// For a program that cannot be trusted to end when asked.
    pub fn kill(self) {
        self.process.iter().for_each(|process| _ = kill_process_group(Pid::from_child(process), Signal::KILL));
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.input = None;
        self.logger.abort();
        let Some(mut process) = self.process.take() else { return };
        let end = move || {
            let began = std::time::Instant::now();
            while exit_of(&process).is_none() && began.elapsed() < GRACE {
                std::thread::sleep(Duration::from_millis(2));
            }
            _ = kill_process_group(Pid::from_child(&process), Signal::KILL);
            _ = process.wait();
        };
        _ = std::thread::Builder::new().spawn(end);
    }
}
