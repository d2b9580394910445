//! Client ids, logins, addresses and wills.

use std::process::Command;

use super::*;
use crate::support::{MockBroker, Mosquitto, free_port, program};

fn findings(flow: &str) -> String {
    let ran = Agent::new(flow).cli(&["check", "flow.yaml"]);
    assert_eq!(ran.code, Some(2), "{ran:?}");
    ran.stdout + &ran.stderr
}

#[test]
fn check_rejects_one_client_id_on_two_different_connections() {
    let said = findings(
        "processors:
  source: {type: mqtt_in, url: 'mqtt://127.0.0.1:1', client_id: gw, topics: [s]}
  uplink: {type: mqtt_out, from: source, url: 'mqtt://127.0.0.1:1', client_id: gw, keep_alive: 5s, topic: up}\n",
    );
    assert!(said.contains("client id `gw`"), "{said}");
}

#[test]
fn check_rejects_bad_filters_and_topics() {
    let said = findings(
        "processors:
  source: {type: mqtt_in, url: 'mqtt://127.0.0.1:1', topics: ['a/#/b']}
  uplink: {type: mqtt_out, from: source, url: 'mqtt://127.0.0.1:2', topic: 'up/#', will: {topic: 'gone/+'}}\n",
    );
    for words in ["`#` must be a whole level, and the last", "wildcard `#`", "wildcard `+`"] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn cloned_devices_that_evict_each_other_are_told_why() {
    let broker = Mosquitto::start();
    let mut agents = [(); 2].map(|()| relay_on(&broker.url(), "s"));
    for agent in &mut agents {
        agent.write("agent.yaml", "id: clone\n");
        agent.start();
    }
    wait_until("both name the cause", || {
        agents.iter().all(|it| it.log().contains("another client probably uses the id `clone-"))
    });
}

#[test]
fn the_next_address_is_tried_when_one_is_down() {
    let (mut first, second) = (Mosquitto::start(), Mosquitto::start());
    let (mut first_reader, mut second_reader) = (first.watch("up"), second.watch("up"));
    let urls = format!("['mqtt://127.0.0.1:{}', '{}', '{}']", free_port(), first.url(), second.url());
    let mut agent = sender(&texts(["1"]), &format!("url: {urls}, topic: up"));
    agent.start();
    assert_eq!(first_reader.lines(1), ["up 1"]);
    agent.wait_until_queued("uplink", 0);
    first.stop();
    agent.append("input", "2\n");
    assert_eq!(second_reader.lines(1), ["up 2"]);
}

#[test]
fn passwords_come_from_the_environment_or_a_file_and_never_show() {
    let mut broker = Mosquitto::stopped();
    let passwords = broker.path("passwords");
    program("mosquitto");
    let made = Command::new("mosquitto_passwd").args(["-c", "-b"]).arg(&passwords).args(["gw", "s3cret word"]).status();
    assert!(made.unwrap().success());
    let options = format!("allow_anonymous false\npassword_file {}", passwords.display());
    let mut reader = broker.configure(&options).resume().watch("up");
    let keys = format!("url: '{}', topic: up, username: gw", broker.second_url("mqtt"));

    let mut agent = sender(&texts(["env"]), &format!("{keys}, version: 3.1.1, password: '${{WORD}}'"));
    agent.start_with(&[("WORD", "s3cret word")]);
    assert_eq!(reader.lines(1), ["up env"]);
    agent.stop();

    let mut agent = sender(&texts(["file"]), &format!("{keys}, password_file: word"));
    agent.write("word", "s3cret old\n");
    wait_for_problem(agent.start(), "uplink", "refused the connection: not authorized");
    agent.write("word", "\u{feff}s3cret word\r\n");
    assert_eq!(reader.lines(1), ["up file"]);
    assert!(!(agent.log() + &agent.status().to_string()).contains("s3cret"));
}

#[test]
fn the_will_is_published_after_a_kill_and_not_after_a_stop() {
    for version in ["5", "3.1.1"] {
        let broker = Mosquitto::start();
        let will = "will: {topic: 'status/{{ agent.id }}', content: gone}";
        let mut agent = sender(&[], &format!("url: '{}', version: {version}, topic: up, {will}", broker.url()));
        agent.write("agent.yaml", "id: gw-7\n");
        let mut reader = broker.watch("status/#");
        wait_until_healthy(agent.start(), "uplink");
        agent.stop();
        wait_until_healthy(agent.start(), "uplink");
        reader.publish("status/mark", "between");
        agent.kill();
        assert_eq!(reader.lines(2), ["status/mark between", "status/gw-7 gone"]);
    }
}

#[test]
fn a_server_that_speaks_something_else_is_named_as_such() {
    let mock = MockBroker::new();
    let mut agent = sender(&[], &format!("url: '{}', topic: up", mock.url()));
    agent.start();
    for (answer, words) in [(&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "not MQTT"), (&[0x20, 2, 0, 1], "3.1.1")] {
        let mut packets = mock.accept();
        packets.send_bytes(answer);
        wait_for_problem(&agent, "uplink", words);
    }
}
