//! Whole paths through real brokers.

use std::collections::HashSet;

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::PublishProperties;

use super::*;
use crate::support::{Authority, LOOPBACK, Mosquitto, Publish, message, retained, text};

const REAL_LOG: &str = "/var/log/dpkg.log";

fn a_log_and_a_live_topic_cross_a_restart(mut broker: Mosquitto, connection: &str) {
    let log = std::fs::read_to_string(REAL_LOG).unwrap();
    let lines: Vec<_> = log.lines().collect();
    assert!(lines.len() > 10, "{REAL_LOG} is too short to test with");
    // The rate limit keeps the file under way when the broker stops. Lines may repeat, so ids tell them apart.
    let mut agent = Agent::new(&format!(
        "connections:\n  hq: {connection}\nprocessors:
  log: {{type: file_in, paths: ['{REAL_LOG}']}}
  live: {{type: mqtt_in, connection: hq, topics: [live]}}
  log_up: {{type: mqtt_out, from: log, connection: hq, topic: 'log/{{{{ attr.id }}}}', rate_limit: {}}}
  live_up: {{type: mqtt_out, from: live, connection: hq, topic: up/live}}\n",
        lines.len() / 2
    ));
    let (mut log_reader, mut live_reader, mut writer) = (broker.watch("log/#"), broker.watch("up/live"), broker.peer());
    wait_until_healthy(agent.start(), "live");
    let (readings, first) = (numbers(400), log_reader.receive());
    readings[..200].iter().for_each(|reading| _ = writer.publish("live", reading));

    broker.stop().resume();
    [&mut log_reader, &mut live_reader, &mut writer].into_iter().for_each(|peer| peer.reconnect());
    readings[200..].iter().for_each(|reading| _ = writer.publish("live", reading));

    let mut ids = HashSet::new();
    let all = std::iter::once(first).chain(std::iter::repeat_with(|| log_reader.receive()));
    let arrived: Vec<_> =
        all.filter(|it| ids.insert(it.topic.clone())).take(lines.len()).map(|it| text(&it.payload)).collect();
    assert!(arrived == lines, "the log arrived changed");
    assert_eq!(live_reader.distinct(readings.len()), readings);
    assert_eq!(agent.queued("dead_letters"), 0);
}

#[test]
fn a_real_log_and_a_live_topic_arrive_whole_and_in_order_across_a_restart_over_tcp() {
    for version in ["5", "3.1.1"] {
        let broker = Mosquitto::start();
        let connection = format!("{{url: '{}', version: {version}}}", broker.url());
        a_log_and_a_live_topic_cross_a_restart(broker, &connection);
    }
}

#[test]
fn a_real_log_and_a_live_topic_arrive_whole_and_in_order_across_a_restart_over_tls() {
    let authority = Authority::new();
    authority.issue("broker", LOOPBACK).issue("device", "extendedKeyUsage=clientAuth");
    let broker = Mosquitto::with(&(Mosquitto::tls_options(&authority, "broker") + "require_certificate true"));
    let [ca, cert, key] = ["ca.crt", "device.crt", "device.key"].map(|name| authority.path(name));
    let connection =
        format!("{{url: '{}', tls: {{ca: {ca:?}, cert: {cert:?}, key: {key:?}}}}}", broker.second_url("mqtts"));
    a_log_and_a_live_topic_cross_a_restart(broker, &connection);
}

#[test]
fn a_healthy_run_logs_no_warning_and_uses_one_connection() {
    let broker = Mosquitto::start();
    let (mut reader, mut writer, mut agent) = (broker.watch("up/#"), broker.peer(), relay_on(&broker.url(), "s/#"));
    wait_until_healthy(agent.start(), "source");
    writer.publish("s/a", "1").publish("s/b", "").publish("s/ü", b"\xff\x00");
    assert_eq!(reader.lines(2), ["up/s/a 1", "up/s/b "]);
    assert_eq!(reader.receive().payload, b"\xff\x00"[..]);
    let log = agent.stop().log();
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    assert_eq!(broker.log().matches("New client connected").count(), 3, "two peers and the agent");
}

#[test]
fn a_two_way_bridge_does_not_loop() {
    for version in ["5", "3.1.1"] {
        let (here, there) = (Mosquitto::start(), Mosquitto::start());
        let [near, far] = [&here, &there].map(|broker| format!("url: '{}', version: {version}", broker.url()));
        let mut agent = Agent::new(&format!(
            "processors:
  near: {{type: mqtt_in, {near}, topics: ['t/#']}}
  far: {{type: mqtt_in, {far}, topics: ['t/#']}}
  up: {{type: mqtt_out, from: near, {far}, topic: '{{{{ attr.topic }}}}'}}
  down: {{type: mqtt_out, from: far, {near}, topic: '{{{{ attr.topic }}}}'}}\n"
        ));
        let mut peers = [here.watch("t/#"), there.watch("t/#")];
        agent.start();
        ["near", "far"].into_iter().for_each(|source| wait_until_healthy(&agent, source));
        // Each message follows any echo of the one before. An equal one from somebody else is no echo.
        for (side, payload) in [(0, "on"), (1, "on"), (1, "on"), (0, "off"), (1, "end"), (0, "end")] {
            peers[side].publish("t/x", payload);
            peers.iter_mut().for_each(|peer| assert_eq!(peer.lines(1), [format!("t/x {payload}")], "{version}"));
        }
        assert_eq!(["near", "far"].map(|source| agent.processor(source)["records_in"].clone()), [3, 3]);
    }
}

#[test]
fn properties_cross_the_bridge_and_settings_add_to_them() {
    let broker = Mosquitto::start();
    let url = broker.url();
    let mut agent = relay(
        &format!("url: '{url}', topics: ['tele/{{device}}/#']"),
        &format!(
            "url: '{url}', topic: 'up/{{{{ attr.device }}}}/{{{{ attr.user_properties.unit }}}}', retain: keep, \
             user_properties: {{was: '{{{{ attr.content_type }}}}'}}"
        ),
    );
    let mut reader = broker.watch("up/#");
    wait_until_healthy(agent.start(), "source");
    let pairs =
        |pairs: &[(&str, &str)]| pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let sent = PublishProperties {
        payload_format_indicator: Some(1),
        content_type: Some("text/plain".into()),
        response_topic: Some("reply/7".into()),
        correlation_data: Some(vec![0xFF, 0].into()),
        user_properties: pairs(&[("unit", "C"), ("tag", "a"), ("tag", "b")]),
        ..Default::default()
    };
    let mut writer = broker.peer();
    writer.send(Publish { properties: Some(sent.clone()), ..retained("tele/d1/temp", "21.5") });
    writer.send(Publish { properties: Some(sent.clone()), ..message("tele/d2", "22") });

    let (first, second) = (reader.receive(), reader.receive());
    assert_eq!((text(&first.topic), first.retain), ("up/d1/C".into(), true));
    assert_eq!((text(&second.topic), second.retain), ("up/d2/C".into(), false));
    let user_properties = pairs(&[("unit", "C"), ("tag", "a"), ("tag", "b"), ("was", "text/plain")]);
    assert_eq!(first.properties, Some(PublishProperties { user_properties, ..sent }));
}

#[test]
fn time_in_the_queue_counts_against_a_messages_expiry() {
    let (local, mut remote) = (Mosquitto::start(), Mosquitto::start());
    let mut reader = remote.watch("up");
    remote.stop();
    let mut agent =
        relay(&format!("url: '{}', topics: [s]", local.url()), &format!("url: '{}', topic: up", remote.url()));
    wait_until_healthy(agent.start(), "source");
    let mut writer = local.peer();
    for (payload, seconds) in [("stale", 2), ("fresh", 1000)] {
        let properties = Some(PublishProperties { message_expiry_interval: Some(seconds), ..Default::default() });
        writer.send(Publish { properties, ..message("s", payload) });
    }
    agent.wait_until_queued("uplink", 2);
    std::thread::sleep(std::time::Duration::from_secs(2));
    remote.resume();
    reader.reconnect();

    let arrived = reader.receive();
    assert_eq!(text(&arrived.payload), "fresh");
    assert!((800..=998).contains(&arrived.properties.unwrap().message_expiry_interval.unwrap()));
    wait_until("the stale one is counted", || agent.processor("uplink")["dropped"] == 1);
}

#[test]
fn a_burst_through_one_shared_connection_does_not_freeze_it() {
    let broker = Mosquitto::start();
    let connection = format!("url: '{}', max_in_flight: 10", broker.url());
    let mut agent = relay(&format!("{connection}, topics: [s]"), &format!("{connection}, topic: up, max_size: 1 MiB"));
    let (mut reader, mut writer) = (broker.watch("up"), broker.peer());
    wait_until_healthy(agent.start(), "source");
    agent.stop();
    // More than the intake and the queue hold, so the answers that make room are stuck behind messages.
    let readings: Vec<_> = (0..10_000).map(|number| format!("{number:02000}")).collect();
    readings.iter().for_each(|reading| _ = writer.publish("s", reading));
    agent.start();
    assert!(reader.distinct(readings.len()) == readings);
}

#[test]
fn one_output_that_is_down_starves_neither_the_input_nor_the_other_output() {
    let (broker, mut late) = (Mosquitto::start(), Mosquitto::start());
    let (mut reader, mut late_reader, mut writer) = (broker.watch("up/#"), late.watch("up"), broker.peer());
    late.stop();
    let mut agent = relay_on(&broker.url(), "s");
    agent.append("flow.yaml", format!("  late: {{type: mqtt_out, from: source, url: '{}', topic: up}}\n", late.url()));
    wait_until_healthy(agent.start(), "source");
    // More than the broker may have in flight to the agent.
    let readings = numbers(5000);
    readings.iter().for_each(|reading| _ = writer.publish("s", reading));
    assert!(reader.distinct(readings.len()) == readings);
    late.resume();
    late_reader.reconnect();
    assert!(late_reader.distinct(readings.len()) == readings);
}

#[test]
fn qos_0_works_in_both_directions() {
    let broker = Mosquitto::start();
    let keys = format!("url: '{}', qos: 0", broker.url());
    let (mut agent, mut reader) =
        (relay(&format!("{keys}, topics: [s]"), &format!("{keys}, topic: up")), broker.watch("up"));
    wait_until_healthy(agent.start(), "source");
    broker.peer().publish("s", "1");
    let arrived = reader.receive();
    assert_eq!((text(&arrived.payload), arrived.qos), ("1".into(), QoS::AtMostOnce));
    agent.wait_until_queued("uplink", 0);
}
