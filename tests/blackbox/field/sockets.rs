use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{counter, printed, printing};
use crate::support::{Agent, Authority, LOOPBACK, free_port, program, wait_for_port, wait_until};

fn listening(settings: &str) -> (Agent, u16) {
    let port = free_port();
    let mut agent = printing(&format!("type: socket_in, listen: '127.0.0.1:{port}', {settings}"));
    agent.start();
    wait_for_port(port);
    (agent, port)
}

fn socat(address: &str, input: &str) {
    let mut socat = Command::new(program("socat")).args(["-u", "-", address]).stdin(Stdio::piped()).spawn().unwrap();
    socat.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    assert!(socat.wait().unwrap().success());
}

#[test]
fn socat_is_heard_over_tcp_udp_and_tls() {
    let (agent, port) = listening("");
    socat(&format!("TCP:127.0.0.1:{port}"), "a\r\nb\nunended");
    printed(&agent, 3);
    socat(&format!("UDP:127.0.0.1:{port}"), "datagram");
    assert_eq!(printed(&agent, 4), ["a", "b", "unended", "datagram"]);

    let authority = Authority::new();
    let [ca, cert, key] = ["ca.crt", "server.crt", "server.key"].map(|name| authority.path(name).display().to_string());
    authority.issue("server", LOOPBACK);
    let (agent, port) = listening(&format!("length: 2, tls: {{ cert: {cert}, key: {key} }}"));
    socat(&format!("OPENSSL:127.0.0.1:{port},cafile={ca},commonname=localhost"), "abcd");
    assert_eq!(printed(&agent, 2), ["ab", "cd"]);
}

#[test]
fn a_device_that_is_connected_to_is_connected_to_again() {
    let device = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut agent = printing(&format!("type: socket_in, connect: '{}', delimiter: ';'", device.local_addr().unwrap()));
    agent.start();
    for frames in ["a;b;", "c;"] {
        device.accept().unwrap().0.write_all(frames.as_bytes()).unwrap();
    }
    assert_eq!(printed(&agent, 3), ["a", "b", "c"]);
}

#[test]
fn while_the_flow_takes_nothing_tcp_is_held_back_and_loses_nothing() {
    let (agent, port) = listening("");
    assert_eq!(agent.cli(&["stop", "input"]).code, Some(0));
    let lines: Vec<_> = (0..30_000).map(|number| format!("{number:0400}")).collect();
    let all = lines.join("\n");
    let sender =
        std::thread::spawn(move || TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(all.as_bytes()).unwrap());
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(agent.cli(&["start", "input"]).code, Some(0));
    sender.join().unwrap();
    wait_until("all are out", || agent.processor("show")["records_out"] == lines.len());
    assert!(printed(&agent, lines.len()) == lines);
    assert_eq!(counter(&agent, "input", "shed"), 0);
}

#[test]
fn each_datagram_is_delivered_or_counted_as_shed_whether_the_agent_or_the_kernel_ran_out_of_room() {
    let (mut agent, port) = listening("");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let flood = || (0..10_000).for_each(|_| _ = socket.send_to(&[b'x'; 1000], ("127.0.0.1", port)).unwrap());
    let mut sent = 0;
    let mut check = |agent: &Agent, more: u64, shed_before: u64| {
        sent += more;
        let shed = || counter(agent, "input", "shed");
        wait_until("all are accounted for", || agent.processor("show")["records_out"] == sent - shed());
        assert!(shed() > shed_before);
        shed()
    };
    agent.signal(Signal::STOP);
    flood();
    agent.signal(Signal::CONT);
    let shed = check(&agent, 10_000, 0);
    assert_eq!(agent.cli(&["stop", "input"]).code, Some(0));
    flood();
    assert_eq!(agent.cli(&["start", "input"]).code, Some(0));
    check(&agent, 10_000, shed);
    assert!(agent.log().contains("from a sender that cannot be held back"));

    assert_eq!(agent.cli(&["stop", "input"]).code, Some(0));
    (0..3).for_each(|_| _ = socket.send_to(b"late", ("127.0.0.1", port)).unwrap());
    assert!(agent.stop().log().contains("shed 3 messages that were not yet stored"));
}
