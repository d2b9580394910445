use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::support::{Agent, PATIENCE};

const FLOW: &str = "processors:
  tick: { type: generate, every: 1h, content: x }
  out: { type: stdout, from: tick }
";

fn next_state(socket: &UnixDatagram) -> String {
    let mut state = [0; 64];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = socket.recv(&mut state).unwrap();
    String::from_utf8_lossy(&state[..length]).into_owned()
}

#[test]
fn systemd_hears_that_the_agent_is_ready_alive_and_stopping() {
    let mut agent = Agent::new(FLOW);
    let path = agent.path("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    agent.start_with(&[("NOTIFY_SOCKET", path.to_str().unwrap()), ("WATCHDOG_USEC", "600000")]);
    assert_eq!([(); 3].map(|()| next_state(&socket)), ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    agent.signal(rustix::process::Signal::TERM);
    assert_eq!(std::iter::repeat_with(|| next_state(&socket)).find(|it| it != "WATCHDOG=1").unwrap(), "STOPPING=1");
    assert_eq!(agent.wait().code(), Some(0));
}

#[test]
fn an_abstract_socket_is_reached_and_the_watchdog_of_another_process_is_not_fed() {
    let name = format!("weirgate-test-{}", std::process::id());
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let mut agent = Agent::new(FLOW);
    agent.start_with(&[("NOTIFY_SOCKET", &format!("@{name}")), ("WATCHDOG_USEC", "3000"), ("WATCHDOG_PID", "1")]);
    assert_eq!(next_state(&socket), "READY=1");
    agent.stop();
    assert_eq!(next_state(&socket), "STOPPING=1");
}
