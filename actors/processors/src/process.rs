//! A running program. Dropping it ends the program, and all that it started.

use std::cell::RefCell;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, set_parent_process_death_signal, waitid,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tracing::Instrument;

const MAX_LOG_LINE: u64 = 1000;
/// How long a program has to end by itself once its pipes are closed.
const GRACE: Duration = Duration::from_millis(500);

pub struct Process {
    child: Option<Child>,
    last_log: Rc<RefCell<String>>,
    logger: JoinHandle<()>,
}

impl Process {
    /// Gives its standard input and output too. Its standard error goes to the log.
    pub fn start(program: &Path, arguments: &[String]) -> io::Result<(Self, Sender, Receiver)> {
        let mut command = Command::new(program);
        command.args(arguments);
        Self::spawn(command, |line| tracing::warn!("{line}"))
    }

    /// Like [`Self::start`], with each line of its standard error shown to `tell`.
    pub fn spawn(mut command: Command, tell: impl Fn(&str) + 'static) -> io::Result<(Self, Sender, Receiver)> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command.env_remove("NOTIFY_SOCKET");
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.spawn()?;
        let piped = "all three are piped";
        let input = Sender::from_owned_fd(child.stdin.take().expect(piped).into())?;
        let output = Receiver::from_owned_fd(child.stdout.take().expect(piped).into())?;
        let (errors, last_log) = (Receiver::from_owned_fd(child.stderr.take().expect(piped).into())?, Rc::default());
        let logger = tokio::task::spawn_local(log(errors, Rc::clone(&last_log), tell).in_current_span());
        Ok((Self { child: Some(child), last_log, logger }, input, output))
    }

    pub fn group(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("only dropping takes it"))
    }

    /// Waits until the program itself has ended.
    pub async fn exit(&self) -> io::Result<()> {
        let mut endings = signal(SignalKind::child())?;
        while self.child.as_ref().and_then(exit_of).is_none() {
            endings.recv().await;
        }
        Ok(())
    }

    /// `None` unless it has exited.
    pub fn status(&self) -> Option<i32> {
        exit_of(self.child.as_ref()?)?.exit_status()
    }

    /// How it ended, once its output has. The flag is true for status 0.
    pub async fn ending(&mut self) -> (String, bool) {
        _ = tokio::time::timeout(GRACE, &mut self.logger).await;
        let mut status = None;
        for _ in 0..100 {
            status = self.child.as_ref().and_then(exit_of);
            if status.is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let how = match status.map(|status| (status.exit_status(), status.terminating_signal())) {
            Some((Some(code), _)) => format!("it exited with status {code}"),
            Some((_, Some(signal))) => format!("it was killed by signal {signal}"),
            _ => "it closed its output".into(),
        };
        let said = self.last_log.borrow();
        let is_success = status.and_then(|status| status.exit_status()) == Some(0);
        (if said.is_empty() { how } else { format!("{how} after saying: {said}") }, is_success)
    }

    /// For a program that cannot be trusted to end when asked.
    pub fn kill(&self) {
        self.child.iter().for_each(|child| _ = kill_process_group(Pid::from_child(child), Signal::KILL));
    }
}

/// It leaves the process unreaped, so that its id cannot be another's when the group is killed.
fn exit_of(child: &Child) -> Option<WaitIdStatus> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(child)), options).ok()?
}

/// A long line comes in pieces. Each keeps its line break, if it has one.
pub async fn each_line(pipe: Receiver, mut take: impl FnMut(&[u8])) {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    while (&mut pipe).take(MAX_LOG_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        take(&line);
        line.clear();
        // Reads from the buffer would never let go of the thread.
        tokio::task::coop::consume_budget().await;
    }
}

async fn log(errors: Receiver, last: Rc<RefCell<String>>, tell: impl Fn(&str)) {
    each_line(errors, |line| {
        if !line.trim_ascii().is_empty() {
            last.replace(String::from_utf8_lossy(line.trim_ascii()).into_owned());
            tell(&last.borrow());
        }
    })
    .await;
}

impl Drop for Process {
    fn drop(&mut self) {
        self.logger.abort();
        let Some(mut child) = self.child.take() else { return };
        let end = move || {
            let began = std::time::Instant::now();
            while exit_of(&child).is_none() && began.elapsed() < GRACE {
                std::thread::sleep(Duration::from_millis(2));
            }
            _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            _ = child.wait();
        };
        _ = std::thread::Builder::new().spawn(end);
    }
}
