//! Named points around each durable step, at which a test can make a debug build die or fail.
//!
//! `WEIRGATE_FAILPOINT=NAME:N:ACTION` strikes the Nth time that NAME is reached. The action is `crash`
//! (as by kill -9), `error` (an I/O error) or `full` (no space). `slow` delays that time and each later one.
//! Release builds contain none of this.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::process::{Signal, getpid, kill_process};

pub fn reach(point: &str) -> io::Result<()> {
    static ARMED: LazyLock<String> = LazyLock::new(|| std::env::var("WEIRGATE_FAILPOINT").unwrap_or_default());
    static REACHED: AtomicU64 = AtomicU64::new(0);
    if !cfg!(debug_assertions) {
        return Ok(());
    }
    let armed = ARMED.strip_prefix(point).and_then(|rest| rest.strip_prefix(':')?.split_once(':'));
    let Some((Ok(nth), action)) = armed.map(|(nth, action)| (nth.parse::<u64>(), action)) else { return Ok(()) };
    let reached = REACHED.fetch_add(1, Ordering::Relaxed) + 1;
    match action {
        "slow" if reached >= nth => std::thread::sleep(std::time::Duration::from_millis(100)),
        _ if reached != nth => {}
        "full" => return Err(Errno::NOSPC.into()),
        "error" => return Err(Errno::IO.into()),
        _ => kill_process(getpid(), Signal::KILL)?,
    }
    Ok(())
}
