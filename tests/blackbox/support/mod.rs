mod agent;
#[cfg(feature = "web")]
pub mod browser;
mod certificates;
mod clock;
#[cfg(feature = "web")]
mod curl;
mod lines;
mod mock_broker;
mod mosquitto;
mod packets;
mod peer;
mod programs;
mod proxy;
mod server;

use std::time::{Duration, Instant};

pub use self::agent::{Agent, Ran};
pub use self::certificates::{Authority, LOOPBACK};
pub use self::clock::libfaketime;
#[cfg(feature = "web")]
pub use self::curl::{Reply, curl};
pub use self::lines::{assert_same, noise};
pub use self::mock_broker::{MockBroker, Verdict};
pub use self::mosquitto::Mosquitto;
pub use self::packets::{NoPacket, Packet, Packets, Publish, message, retained, text};
pub use self::peer::Peer;
pub use self::programs::program;
pub use self::proxy::Proxy;
pub use self::server::{Server, wait_for_port};

/// Generous, because tests share a machine. No test asserts on speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Some(found) => return found,
            None if began.elapsed() > PATIENCE => panic!("gave up waiting until {what}"),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// For long work: patience starts anew whenever the figure that `probe` gives instead has moved.
#[track_caller]
pub fn wait_while_it_moves<T>(what: &str, mut probe: impl FnMut() -> Result<T, u64>) -> T {
    let (began, mut last) = (Instant::now(), None);
    loop {
        assert!(began.elapsed() < 15 * PATIENCE, "it moves, and never gets to where {what}");
        match wait_for(what, || Some(probe()).filter(|it| it.as_ref().err().is_none_or(|now| Some(*now) != last))) {
            Ok(found) => return found,
            Err(figure) => last = Some(figure),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A loopback port that nothing listens on. It is below the range that outgoing connections take theirs from,
/// so it stays free while a server is down.
pub fn free_port() -> u16 {
    use std::sync::atomic::{AtomicU32, Ordering};
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + ((std::process::id() % 50 * 400 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 22_000) as u16;
    // The probe does not listen, since a process that another test is starting may hold a copy of it for a moment.
    let is_free = |port: &u16| {
        let probe = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        probe.set_reuse_address(true).unwrap();
        probe.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], *port)).into()).is_ok()
    };
    wait_for("a port is free", || Some(next()).filter(is_free))
}

/// A flow from configs/, with each of these texts replaced.
#[track_caller]
pub fn recipe(name: &str, changes: &[(&str, &str)]) -> String {
    let flow = std::fs::read_to_string(format!("{}/configs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    changes.iter().fold(flow, |flow, (old, new)| {
        assert!(flow.contains(old), "{name} has no `{old}`");
        flow.replace(old, new)
    })
}
