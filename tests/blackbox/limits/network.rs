//! What senders and callers bring.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use weirgate_mqtt::parsers::{Envelope, Frame, Load, Packed};

use super::content::gzip_of_spaces;
use super::*;
use crate::support::{
    MockBroker, PATIENCE, Packet, Packets, Publish, curl, free_port, message, wait_for_port, wait_until,
};

fn start(source: &str, settings: &str) -> Agent {
    let mut agent = agent_with(&format!("step: {{ type: {source} }}"));
    agent.write("agent.yaml", settings);
    let command = capped(&agent, &["run"]);
    agent.spawn(command).wait_until_running();
    agent
}

fn listening(kind: &str) -> (Agent, u16) {
    let port = free_port();
    let agent = start(&format!("{kind}, listen: '127.0.0.1:{port}'"), "{}");
    wait_for_port(port);
    (agent, port)
}

fn connect(port: u16) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[track_caller]
fn wait_for_outcomes(agent: &Agent, passed: usize, refused: usize) {
    wait_until("all have an outcome", || {
        agent.lines("passed").len() == passed && agent.lines("refused").len() >= refused
    });
}

/// The link must be kept for as long as the agent.
fn sent_over_mqtt(payloads: impl IntoIterator<Item = Vec<u8>>) -> (Agent, Packets) {
    let broker = MockBroker::new();
    let agent = start(&format!("mqtt_in, url: '{}', topics: [s]", broker.url()), "{}");
    let mut packets = broker.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    for (pkid, payload) in (1..).zip(payloads) {
        packets.send(Packet::Publish(Publish { pkid, ..message("s", payload) }));
    }
    (agent, packets)
}

#[test]
fn an_mqtt_message_that_is_too_large_is_refused() {
    let (agent, _link) = sent_over_mqtt([8 * MIB + 1, HUGE, 1].map(|size| vec![b'a'; size]));
    wait_for_outcomes(&agent, 1, 2);
    assert_refused(&agent, 2, "8 MiB");
}

/// It has so many empty records, and is padded to at least `size` before it is deflated.
fn envelope(records: usize, size: usize, is_deflated: bool) -> Vec<u8> {
    let (zeros, steps, no_attributes) = (vec![0_u8; records], vec![1_u8; records], vec![Vec::<u8>::new()]);
    let counted_up = vec![1_i64; records];
    let columns = (&steps, &zeros, &counted_up, &zeros, &zeros, &zeros, no_attributes);
    let (mut block, mut room) = (weirgate::core::stored::write(Vec::new(), &columns), Vec::new());
    block.resize(size.max(block.len()), 0);
    let load = Load::Records(if is_deflated { Packed::of(&block, &mut room) } else { Packed::plain(&block) });
    Frame::Envelope(Envelope { sender: "gw", sink: "up", pass: [0; 8], number: 0, load }).write()
}

#[test]
fn an_envelope_that_is_too_large_or_has_too_many_records_is_refused() {
    let too_large = [(128 * KIB + 1, false), (7 * MIB, false), (128 * KIB + 1, true), (HUGE, true)];
    let too_large = too_large.map(|(size, is_deflated)| envelope(1, size, is_deflated));
    let too_many = [2049, 21_000].map(|records| envelope(records, 0, true));
    let (agent, _link) = sent_over_mqtt(too_large.into_iter().chain(too_many).chain([envelope(2048, 128 * KIB, true)]));
    wait_for_outcomes(&agent, 2048, 0);
    let refusals = ["more than 128 KiB", "more than 2048 records"].map(|words| {
        let errors = agent.processor("step")["errors"].as_array().unwrap().clone();
        errors.iter().find(|it| it["message"].as_str().unwrap().contains(words)).map(|it| it["count"].clone())
    });
    assert_eq!(refusals, [Some(4.into()), Some(2.into())]);
}

#[test]
fn datagrams_that_a_stopped_flow_has_no_room_for_are_shed_and_counted() {
    // The first is more than the agent could hold. The second is the most frames that it holds.
    for (size, count) in [(8 * KIB, HUGE / (8 * KIB)), (1, 80_000)] {
        let (agent, port) = listening("socket_in");
        assert_eq!(agent.cli(&["stop", "step"]).code, Some(0));
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        (0..count).for_each(|_| _ = socket.send_to(&vec![b'a'; size], ("127.0.0.1", port)).unwrap());
        assert_eq!(agent.cli(&["start", "step"]).code, Some(0));
        let shed = || agent.processor("step")["counters"]["shed"].as_u64().unwrap_or_default() as usize;
        wait_until("each is passed on or counted", || shed() + agent.lines("passed").len() == count);
        assert!(shed() > 0);
    }
}

#[test]
fn a_frame_that_is_too_long_is_refused() {
    for kind in ["socket_in", "syslog_in"] {
        let (agent, port) = listening(kind);
        let lines = [vec![b'a'; 64 * KIB + 1], vec![b'a'; HUGE], b"sound\n".into()];
        connect(port).write_all(&lines.join(&b'\n')).unwrap();
        wait_for_outcomes(&agent, 1, 2);
        assert_refused(&agent, 2, "64 KiB");
    }
}

#[test]
fn senders_past_the_limit_wait_their_turn() {
    const SENDERS: usize = 300;
    let (agent, port) = listening("socket_in");
    let send = |_| {
        let mut sender = connect(port);
        sender.write_all(&[b'a'; 30 * KIB]).unwrap();
        sender
    };
    drop(Vec::from_iter((0..SENDERS).map(send)));
    wait_for_outcomes(&agent, SENDERS, 0);
}

#[test]
fn a_request_past_a_limit_is_refused() {
    let (agent, port) = listening("http_in");
    let post = |header: &str, body: &[u8]| curl("POST", &format!("http://127.0.0.1:{port}/"), &["-H", header], body);
    for size in [16 * MIB + 1, HUGE] {
        post("X: y", &vec![b'a'; size]).is(413, "16 MiB");
    }
    for mebibytes in [17, 4000] {
        post("Content-Encoding: gzip", &gzip_of_spaces(mebibytes)).is(413, "16 MiB");
    }
    for head in [
        &b"\x04\x01"[..],
        b"\xFF\xFF\xFF\xFF\xFF\xFF",
        b"\0\x01\xFF\xFF\0\x10\0\x01",
        b"\0\x01\xFF\xFF\xFF\xFF\xFF\xFF",
    ] {
        post("Content-Type: application/flowfile-v3", &[b"NiFiFF3", head].concat())
            .is(413, "1024 attributes, of 1 MiB");
    }
    for size in [33 * KIB, 100 * KIB] {
        assert_eq!(post(&format!("X: {}", "a".repeat(size)), b"a").status, 431);
    }
    assert_eq!(post("X: y", b"sound").status, 200);
    wait_for_outcomes(&agent, 1, 0);
}

#[test]
fn requests_past_those_that_may_be_under_way_are_told_to_come_again() {
    let (agent, port) = listening("http_in");
    let begin = |_| {
        let mut request = connect(port);
        request.write_all(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n").unwrap();
        let mut status = String::new();
        BufReader::new(&request).read_line(&mut status).unwrap();
        (request, status)
    };
    let under_way = Vec::from_iter((0..128).map(begin));
    assert!(under_way.iter().all(|(_, status)| status.contains("100")));
    assert!((0..1000).map(begin).all(|(_, status)| status.contains("503")));
    drop(under_way);
    wait_until("one is taken", || curl("POST", &format!("http://127.0.0.1:{port}/"), &[], b"sound").status == 200);
    wait_for_outcomes(&agent, 1, 0);
}

#[test]
fn a_polled_answer_that_is_too_large_is_refused() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let agent = start(&format!("http_poll, url: 'http://{}/', every: 1s", server.local_addr().unwrap()), "{}");
    for size in [16 * MIB + 1, HUGE, 1] {
        let mut poll = server.accept().unwrap().0;
        BufReader::new(&poll).lines().map_while(Result::ok).find(String::is_empty);
        _ = poll.write_all(&[&b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"[..], &vec![b'a'; size]].concat());
    }
    wait_for_outcomes(&agent, 1, 0);
    assert!((agent.log() + &agent.read("refused")).contains("16 MiB"));
}
