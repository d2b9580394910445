use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::process::Command;

use serde_json::{Value, json};

use super::{printed, printing};
use crate::support::{Agent, free_port, program, wait_for_port, wait_until};

/// On a device that is eight hours ahead of UTC.
fn listening(settings: &str) -> (Agent, u16) {
    let port = free_port();
    let mut agent = printing(&format!("type: syslog_in, listen: '127.0.0.1:{port}', {settings}"));
    agent.start_with(&[("TZ", "CST-8")]);
    wait_for_port(port);
    (agent, port)
}

fn messages(agent: &Agent, count: usize) -> Vec<Value> {
    printed(agent, count).iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn logger(port: u16, zone: &str, options: &str) {
    let mut logger = Command::new(program("logger"));
    logger.env("TZ", zone).args([
        "-n",
        "127.0.0.1",
        "-P",
        &port.to_string(),
        "-t",
        "pump",
        "--id=81",
        "-p",
        "local3.err",
    ]);
    assert!(logger.args(options.split(' ')).arg("[warn] dry run").status().unwrap().success());
}

fn seconds_from_now(time: &Value) -> i64 {
    (time.as_str().unwrap().parse::<weirgate::core::Timestamp>().unwrap().as_second()
        - weirgate::core::Timestamp::now().as_second())
    .abs()
}

#[test]
fn logger_is_understood_in_both_rfcs_over_udp_and_tcp_on_one_address() {
    let (agent, port) = listening("");
    let ways =
        ["-d --rfc3164", "-T --rfc3164", "-d --rfc5424", "-T --rfc5424 --octet-count --sd-id a@1 --sd-param x=\"7\""];
    for (at, options) in ways.into_iter().enumerate() {
        logger(port, "CST-8", options);
        let message = &messages(&agent, at + 1)[at];
        let fields =
            ["facility", "severity", "level", "app", "pid", "message", "sender", "error"].map(|name| &message[name]);
        assert_eq!(
            json!(fields),
            json!(["local3", "err", 3, "pump", "81", "[warn] dry run", "127.0.0.1", null]),
            "{options}"
        );
        assert!(message["host"].is_string() && seconds_from_now(&message["time"]) < 120, "{message}");
    }
    assert_eq!(messages(&agent, 4)[3]["data"]["a@1"]["x"], "7");
}

#[test]
fn a_sender_in_another_zone_has_its_time_read_in_that_zone() {
    let (agent, port) = listening("time_zone: UTC");
    logger(port, "UTC", "-d --rfc3164");
    assert!(seconds_from_now(&messages(&agent, 1)[0]["time"]) < 120);
}

#[test]
fn a_message_that_does_not_parse_goes_on_with_its_text_its_sender_and_a_flag() {
    let (agent, port) = listening("");
    let (socket, cisco) = (UdpSocket::bind("127.0.0.1:0").unwrap(), "7: *Mar  1 00:00:09.123: %LINK-3-X: down");
    for datagram in [format!("<189>{cisco}").as_bytes(), b"no priority\n", b"[warn] low", b"<13>app: caf\xE9"] {
        socket.send_to(datagram, ("127.0.0.1", port)).unwrap();
    }
    let messages = messages(&agent, 4);
    assert!(messages.iter().map(|it| &it["message"]).eq([cisco, "no priority", "[warn] low", "caf\u{FFFD}"]));
    assert!(messages.iter().all(|it| it["sender"] == "127.0.0.1" && it["error"].is_string()));
    assert_eq!(json!([messages[0]["severity"], messages[3]["raw"]]), json!(["notice", "PDEzPmFwcDogY2Fm6Q=="]));
}

#[test]
fn counted_frames_arrive_byte_by_byte_beside_a_connection_that_sends_lines() {
    let (agent, port) = listening("max_frame: 100");
    let [mut counted, mut lines] = [(); 2].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());
    counted.set_nodelay(true).unwrap();
    lines.write_all(b"<13>first").unwrap();
    for byte in b"9 <13>a\nb c9 <13>hello" {
        counted.write_all(&[*byte]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    messages(&agent, 2);
    lines.write_all(format!(" line\r\n500 <13>{}<13>last\n", "x".repeat(496)).as_bytes()).unwrap();
    assert!(messages(&agent, 4).iter().map(|it| &it["message"]).eq(["a\nb c", "hello", "first line", "last"]));
    wait_until("the long one is a dead letter", || agent.queued("dead_letters") == 1);
}
