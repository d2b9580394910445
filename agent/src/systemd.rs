//! Tells systemd that the agent is ready, alive or stopping, as sd_notify(3) describes.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io};

use anyhow::Result;
use tokio::task::JoinHandle;
use weirgate_engine::Engine;
use weirgate_store::Store;

/// Says "ready" when made, and "stopping" when dropped. It does nothing unless systemd started the agent.
pub struct Service {
    watchdog: Option<JoinHandle<()>>,
}

impl Service {
    pub fn ready(engine: &Engine, store: &Store) -> Self {
        notify("READY=1");
        let (engine, store) = (engine.clone(), store.clone());
        let feed = |timeout| actix::spawn(while_alive(engine, store, timeout / 3, || notify("WATCHDOG=1")));
        Self { watchdog: watchdog_timeout().map(feed) }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.watchdog.iter().for_each(JoinHandle::abort);
        notify("STOPPING=1");
    }
}

fn watchdog_timeout() -> Option<Duration> {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    number("WATCHDOG_USEC").filter(|&micros| is_ours && micros > 0).map(Duration::from_micros)
}

/// Each beat takes an answer from the flow's thread and from the store's, so one that hangs or dies ends the beats.
/// An outage or a full disk does not, since a restart would cure neither.
async fn while_alive(engine: Engine, store: Store, pause: Duration, beat: impl Fn()) {
    loop {
        if let Err(error) = ask_both(&engine, &store).await {
            return tracing::error!("{error:#}; the watchdog will restart the agent");
        }
        beat();
        tokio::time::sleep(pause).await;
    }
}

async fn ask_both(engine: &Engine, store: &Store) -> Result<()> {
    engine.on_flow_thread(async || ()).await?;
    store.report().await.map(drop)
}

fn notify(state: &str) {
    if let Some(Err(error)) = env::var_os("NOTIFY_SOCKET").map(|socket| send(&socket, state)) {
        tracing::warn!("cannot tell systemd {state}: {error}");
    }
}

fn send(socket: &OsStr, state: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(socket),
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_write_timeout(Some(Duration::from_secs(1)))?;
    sender.send_to_addr(state.as_bytes(), &address?)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use weirgate_core::Clock;
    use weirgate_store::StorageSettings;

    use super::*;

    const PAUSE: Duration = Duration::from_millis(1);

    #[test]
    fn beats_stop_while_the_flow_thread_hangs_and_end_with_the_store() {
        actix::System::new().block_on(async {
            let settings = StorageSettings { memory: true, ..Default::default() };
            let store = Store::open(None, &settings, Clock::system()).await.unwrap();
            let engine = Engine::start(store.clone(), Default::default(), Clock::system());
            let ((release, released), (hang, hangs)) = (std::sync::mpsc::channel(), tokio::sync::oneshot::channel());
            let hanging = engine.clone();
            actix::spawn(async move { hanging.on_flow_thread(async move || (hang.send(()), released.recv())).await });
            hangs.await.unwrap();

            let beats = Rc::new(Cell::new(0));
            let counter = beats.clone();
            let watchdog = actix::spawn(while_alive(engine, store.clone(), PAUSE, move || counter.update(|it| it + 1)));
            tokio::time::sleep(100 * PAUSE).await;
            assert_eq!(beats.get(), 0);

            release.send(()).unwrap();
            while beats.get() < 3 {
                tokio::time::sleep(PAUSE).await;
            }
            store.close().await.unwrap();
            tokio::time::timeout(Duration::from_secs(60), watchdog).await.unwrap().unwrap();
        });
    }
}
