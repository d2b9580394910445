//! What leaves the queue, when, and in what form.

use std::time::Duration;

use rumqttc::v5::mqttbytes::QoS;
use serde_json::json;

use super::*;
use crate::support::{MockBroker, Mosquitto, NoPacket, Proxy, Publish, Verdict, retained, text};

/// Long enough for a packet that should not be sent to show up.
const QUIET: Duration = Duration::from_millis(300);

#[test]
fn a_link_that_dies_silently_during_a_replay_loses_nothing() {
    let broker = Mosquitto::start();
    let (proxy, mut reader) = (Proxy::to(broker.port), broker.watch("up"));
    proxy.go_down();
    let lines: Vec<_> = (1..=12).map(|number| format!("reading {number}")).collect();
    let mut agent = sender(&lines, &format!("url: '{}', topic: up, keep_alive: 1s", proxy.url()));
    agent.start().wait_until_queued("uplink", 12);
    proxy.mute_at("reading 3");
    proxy.restore();
    wait_until("the silence is noticed", || proxy.is_mute() && agent.log().contains("has not answered"));
    assert!(agent.kill().queued("uplink") >= 10);

    proxy.restore();
    agent.start();
    assert_eq!(reader.distinct(12), lines);
    agent.wait_until_queued("uplink", 0);
}

#[test]
fn a_record_is_released_only_by_its_own_puback() {
    let mock = MockBroker::new();
    let mut agent = sender(&numbers(3), &format!("url: '{}', topic: up", mock.url()));
    agent.start();
    let mut packets = mock.welcome(false, &[]);
    let sent = [(); 3].map(|()| packets.next_publish());
    packets.answer(&sent[0], 0);
    packets.answer(&sent[0], 0);
    packets.answer(&sent[2], 0);
    packets.answer(&Publish { pkid: 999, ..Publish::default() }, 0);
    drop(packets);
    assert_eq!(text(&mock.welcome(true, &[]).next_publish().payload), "2");
}

#[test]
fn a_backlog_is_sent_a_whole_window_at_a_time_and_its_age_is_reported() {
    let mock = MockBroker::new();
    let mut agent = sender(&numbers(100_000), &format!("url: '{}', topic: up", mock.url()));
    agent.start().wait_until_queued("uplink", 100_000);
    let queues = agent.status()["queues"].clone();
    let queue = queues.as_array().unwrap().iter().find(|queue| queue["name"] == "uplink").unwrap();
    assert!(queue["oldest"].is_string(), "{queue}");

    // Receive Maximum is 500, and no answer comes until that many are in flight: one round trip for each window.
    let (mut packets, mut arrived) = (mock.welcome(false, &[0x21, 0x01, 0xF4]), Vec::new());
    for round in 0..200 {
        let window: Vec<_> = (0..500).map(|_| packets.next_publish()).collect();
        if round == 0 {
            assert_eq!(packets.next_within(QUIET), Err(NoPacket::Quiet));
        }
        agent.append("input", "live\n");
        window.iter().for_each(|publish| packets.answer(publish, 0));
        arrived.extend(window.iter().map(|publish| text(&publish.payload)));
    }
    assert!(arrived == numbers(100_000));
    assert_eq!(text(&packets.next_publish().payload), "live");
}

#[test]
fn a_bad_topic_is_a_dead_letter_and_the_connection_stays_up() {
    let broker = Mosquitto::start();
    let mut agent = Agent::new(&format!(
        "processors:
  source: {{type: file_in, paths: [input]}}
  parsed: {{type: parse, from: source, format: json}}
  uplink: {{type: mqtt_out, from: parsed, url: '{}', client_id: edge,
    topic: '{{% if bare is not defined %}}site/{{{{ id }}}}{{% endif %}}'}}\n",
        broker.url()
    ));
    let cases = [
        (json!({"other": 1}), "id"),
        (json!({"id": "a+b"}), "wildcard `+`"),
        (json!({"id": "#"}), "wildcard `#`"),
        (json!({"id": "a/b"}), "holds `/`"),
        (json!({"id": "a\tb"}), "U+0009"),
        (json!({"id": "a\0b"}), "U+0000"),
        (json!({"id": ""}), "level empty"),
        (json!({"id": "x".repeat(70_000)}), "65,535"),
        (json!({"bare": true}), "is empty"),
    ];
    agent.write(
        "input",
        cases.iter().map(|(record, _)| format!("{record}\n")).collect::<String>() + "{\"id\":\"ok\"}\n",
    );
    let mut reader = broker.watch("#");
    agent.start();
    assert_eq!(reader.lines(1), [r#"site/ok {"id":"ok"}"#]);
    for (reason, (_, words)) in dead_reasons(&agent, cases.len()).iter().zip(cases) {
        assert!(reason.contains(words), "{reason}");
    }
    assert_eq!(broker.log().matches(" as edge ").count(), 1, "it connected once");
}

#[test]
fn the_output_decides_qos_and_retain_and_not_the_input() {
    let (local, mock) = (Mosquitto::start(), MockBroker::new());
    local.peer().send(Publish { qos: QoS::ExactlyOnce, ..retained("s", "21.5") });
    let mut agent =
        relay(&format!("url: '{}', topics: [s]", local.url()), &format!("url: '{}', topic: up", mock.url()));
    agent.start();
    let sent = mock.welcome(false, &[]).next_publish();
    assert_eq!((text(&sent.payload), sent.qos, sent.retain), ("21.5".into(), QoS::AtLeastOnce, false));
}

#[test]
fn what_the_connack_rules_out_is_not_sent() {
    let mock = MockBroker::new();
    let lines = ["x".repeat(200), "fits".into()];
    let mut agent = sender(&lines, &format!("url: '{}', topic: up, retain: true", mock.url()));
    // Maximum QoS 0, no retaining, packets of 200 bytes.
    let accepted = mock.serve(&[0x24, 0, 0x25, 0, 0x27, 0, 0, 0, 200], |_| Verdict::Accept);
    assert!(dead_reasons(agent.start(), 1)[0].contains("over the broker's limit of 200 B"));
    let sent = wait_for("the small one arrives", || accepted.messages().pop());
    assert_eq!((text(&sent.payload), sent.qos, sent.retain), ("fits".into(), QoS::AtMostOnce, false));
    assert!(agent.log().contains("does not offer QoS 1"));
}

#[test]
fn the_size_limit_applies_to_the_payload_as_encoded() {
    let mock = MockBroker::new();
    let mut agent = Agent::new(&format!(
        "processors:
  source: {{type: file_in, paths: [input]}}
  parsed: {{type: parse, from: source, format: regex, pattern: '(?P<text>.*)'}}
  uplink: {{type: mqtt_out, from: parsed, url: '{}', topic: up, max_message_size: 128 KiB}}\n",
        mock.url()
    ));
    agent.write("input", "\"".repeat(100 << 10) + "\nsmall\n");
    agent.start();
    assert_eq!(text(&mock.welcome(false, &[]).next_publish().payload), r#"{"text":"small"}"#);
    assert!(dead_reasons(&agent, 1)[0].contains("204811 bytes, over the `max_message_size` of 128 KiB"));
}

#[test]
fn a_large_file_is_streamed_as_one_message() {
    let broker = Mosquitto::start();
    let mut agent = Agent::new(&format!(
        "processors:
  source: {{type: file_in, paths: [input], format: whole, follow: false}}
  uplink: {{type: mqtt_out, from: source, url: '{}', topic: up}}\n",
        broker.url()
    ));
    let mut content = vec![0; 20 << 20];
    fastrand::Rng::with_seed(1).fill(&mut content);
    agent.write("input", &content);
    let mut reader = broker.watch("up");
    agent.run_job();
    assert!(reader.receive().payload == content);
}

#[test]
fn a_rate_limit_leaves_the_rest_in_the_queue() {
    let mock = MockBroker::new();
    let mut agent = sender(&numbers(1000), &format!("url: '{}', topic: up, rate_limit: 20", mock.url()));
    let (accepted, began) = (mock.serve(&[], |_| Verdict::Accept), std::time::Instant::now());
    agent.start();
    let payloads = wait_for("some arrive", || Some(accepted.payloads()).filter(|payloads| payloads.len() >= 10));
    // A slow machine only makes this easier to meet.
    assert!(payloads.len() as f64 <= 1.0 + 20.0 * began.elapsed().as_secs_f64());
    assert_eq!(payloads, numbers(payloads.len()));
}

#[test]
fn sigterm_stops_an_agent_whose_upstream_never_answers() {
    for answers_connect in [false, true] {
        let mock = MockBroker::new();
        let mut agent = sender(&numbers(5), &format!("url: '{}', topic: up, keep_alive: 1h", mock.url()));
        agent.start().wait_until_queued("uplink", 5);
        let mut upstream = if answers_connect { mock.welcome(false, &[]) } else { mock.accept() };
        if answers_connect {
            upstream.next_publish();
        }
        let _idle_client = std::os::unix::net::UnixStream::connect(agent.path("data/control.sock")).unwrap();
        assert_eq!(agent.stop().queued("uplink"), 5);
    }
}
