//! Sessions, retained values and acknowledgements on the way in.

use rumqttc::v5::mqttbytes::QoS;

use super::*;
use crate::support::{MockBroker, Mosquitto, Packet, Publish, message, retained};

#[test]
fn it_subscribes_again_when_the_broker_has_lost_its_session() {
    let mut broker = Mosquitto::start();
    let mut agent = relay_on(&broker.url(), "s");
    wait_until_healthy(agent.start(), "source");
    broker.stop().forget();
    wait_for_problem(&agent, "source", "cannot connect");
    broker.resume();
    wait_until_healthy(&agent, "source");
    let mut reader = broker.watch("up/#");
    broker.peer().publish("s", "after");
    assert_eq!(reader.lines(1), ["up/s after"]);
}

#[test]
fn it_subscribes_again_when_a_connect_whose_answer_was_lost_may_have_made_the_session() {
    let mock = MockBroker::new();
    let mut agent = relay_on(&mock.url(), "s");
    agent.start();
    let mut packets = mock.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    wait_until_healthy(&agent, "source");
    drop(packets);
    drop(mock.accept());
    assert!(matches!(mock.welcome(true, &[]).next_but_pings(), Packet::Subscribe(_)));
}

#[test]
fn it_is_healthy_only_after_a_successful_suback() {
    let mock = MockBroker::new();
    let mut agent = relay_on(&mock.url(), "s");
    agent.start();
    let mut packets = mock.welcome(false, &[]);
    let refusal = packets.suback(0x87);
    wait_for_problem(&agent, "source", "subscribing to `s`");
    packets.send_bytes(&refusal);
    wait_for_problem(&agent, "source", "refused the subscription to `s`: not authorized");
    drop(packets);

    let mut packets = mock.welcome(true, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    wait_until_healthy(&agent, "source");
}

#[test]
fn an_edited_topic_list_takes_effect_in_the_old_session() {
    for version in ["5", "3.1.1"] {
        let broker = Mosquitto::start();
        let keys = format!("url: '{}', version: {version}, client_id: edge", broker.url());
        let mut agent =
            relay(&format!("{keys}, topics: ['a/#']"), &format!("{keys}, topic: 'up/{{{{ attr.topic }}}}'"));
        let (mut reader, mut writer) = (broker.watch("up/#"), broker.peer());
        wait_until_healthy(agent.start(), "source");
        writer.publish("a/1", "first");
        assert_eq!(reader.lines(1), ["up/a/1 first"]);
        agent.stop();
        writer.publish("a/1", "queued");

        agent.write("flow.yaml", agent.read("flow.yaml").replace("a/#", "b/#"));
        agent.start();
        wait_until("the old filter is gone", || broker.log().contains("Sending UNSUBACK to edge"));
        writer.publish("a/1", "unwanted").publish("b/1", "wanted");
        assert_eq!(reader.lines(1), ["up/b/1 wanted"]);
        assert_eq!(agent.processor("source")["counters"]["unsubscribed"], 1);
        wait_until("all three are acknowledged", || broker.log().matches("Received PUBACK from edge").count() == 3);
    }
}

/// Restarts the agent three times over a retained value, and counts its subscriptions and the values it passed on.
fn restart_over_a_retained_value(connection: &str, source: &str) -> (usize, usize) {
    let broker = Mosquitto::start();
    let keys = format!("url: '{}', client_id: edge, {connection}", broker.url());
    let mut agent =
        relay(&format!("{keys}, topics: [s/t], {source}"), &format!("{keys}, topic: 'up/{{{{ attr.retain }}}}'"));
    let (mut reader, mut writer, mut values) = (broker.watch("up/#"), broker.peer(), 0);
    writer.send(retained("s/t", "21.5"));
    for _ in 0..4 {
        wait_until_healthy(agent.start(), "source");
        writer.publish("s/t", "live");
        while let [line] = &reader.lines(1)[..]
            && line != "up/false live"
        {
            assert_eq!(line, "up/true 21.5");
            values += 1;
        }
        agent.stop();
    }
    (broker.log().matches("Received SUBSCRIBE from edge").count(), values)
}

#[test]
fn a_retained_value_is_taken_once_and_a_resumed_session_is_not_subscribed_again() {
    assert_eq!(restart_over_a_retained_value("version: 5", ""), (1, 1));
    assert_eq!(restart_over_a_retained_value("version: 3.1.1", ""), (1, 1));
}

#[test]
fn a_retained_value_is_taken_once_even_when_each_session_is_new() {
    assert_eq!(restart_over_a_retained_value("version: 5, session_expiry: 0s", ""), (4, 1));
    assert_eq!(restart_over_a_retained_value("version: 3.1.1, session_expiry: 0s", ""), (4, 1));
}

#[test]
fn retained_values_can_be_taken_always_or_never() {
    assert_eq!(restart_over_a_retained_value("version: 5", "retained: always"), (4, 4));
    assert_eq!(restart_over_a_retained_value("version: 5", "retained: never"), (1, 0));
    assert_eq!(restart_over_a_retained_value("version: 3.1.1", "retained: never"), (1, 0));
}

#[test]
fn the_same_value_published_again_with_retain_is_a_new_reading() {
    let broker = Mosquitto::start();
    let (mut agent, mut reader, mut writer) = (relay_on(&broker.url(), "s"), broker.watch("up/#"), broker.peer());
    writer.send(retained("s", "21.5"));
    agent.start();
    assert_eq!(reader.lines(1), ["up/s 21.5"]);
    writer.send(retained("s", "21.5")).publish("s", "end");
    assert_eq!(reader.lines(2), ["up/s 21.5", "up/s end"]);
}

#[test]
fn a_kill_in_mid_stream_leaves_no_gap() {
    let broker = Mosquitto::start();
    let (mut agent, mut reader, mut writer) = (relay_on(&broker.url(), "s"), broker.watch("up/#"), broker.peer());
    wait_until_healthy(agent.start(), "source");
    let readings = numbers(1000);
    for (at, reading) in readings.iter().enumerate() {
        writer.publish("s", reading);
        if at % 300 == 150 {
            agent.kill();
            wait_until_healthy(agent.start(), "source");
        }
    }
    assert_eq!(reader.distinct(readings.len()), readings);
}

#[test]
fn what_has_been_acknowledged_survives_a_kill_and_acks_come_in_order() {
    let (mock, down) = (MockBroker::new(), Mosquitto::stopped());
    let mut agent = relay(&format!("url: '{}', topics: [s]", mock.url()), &format!("url: '{}', topic: up", down.url()));
    agent.start();
    let mut packets = mock.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    let ids: Vec<u16> = (1..=500).rev().collect();
    ids.iter().for_each(|id| packets.send(Packet::Publish(Publish { pkid: *id, ..message("s", id.to_string()) })));
    for id in ids {
        assert!(matches!(packets.next_but_pings(), Packet::PubAck(ack) if ack.pkid == id));
    }
    assert_eq!(agent.kill().queued("uplink"), 500);
}

#[test]
fn a_flow_held_up_for_longer_than_the_keep_alive_stays_connected_and_loses_no_qos_1() {
    let (local, mut remote) = (Mosquitto::start(), Mosquitto::start());
    let (mut reader, mut writer) = (remote.watch("up"), local.peer());
    remote.stop();
    let mut agent = relay(
        &format!("url: '{}', client_id: edge, keep_alive: 8s, topics: [s]", local.url()),
        &format!("url: '{}', topic: up, max_size: 1 MiB, max_backoff: 200ms", remote.url()),
    );
    wait_until_healthy(agent.start(), "source");
    let before = agent.usage("VmHWM");
    let noise = std::iter::repeat_with(fastrand::alphanumeric).take(64 << 10).collect::<String>();
    (0..1000).for_each(|number| _ = writer.publish("s", format!("{number} {noise}")));
    let pings = || local.log().matches("Received PINGREQ from edge").count();
    let held_at = pings();
    wait_until("it has pinged twice while held up", || pings() >= held_at + 2);
    assert!(agent.usage("VmHWM") - before < 40 << 10, "64 MB was offered, and must stay with the broker");

    remote.resume();
    reader.reconnect();
    (0..1000).for_each(|number| assert!(reader.receive().payload == format!("{number} {noise}")));
    assert_eq!(local.log().matches(" as edge ").count(), 1, "it connected once");
}

#[test]
fn qos_0_that_cannot_be_held_back_is_shed_and_counted() {
    let (mock, down) = (MockBroker::new(), Mosquitto::stopped());
    let uplink = format!("url: '{}', topic: up, max_size: 1 MiB", down.url());
    let mut agent = relay(&format!("url: '{}', topics: [s]", mock.url()), &uplink);
    agent.start();
    let mut packets = mock.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(100 << 10).collect();
    (0..400).for_each(|_| packets.send(Packet::Publish(Publish { qos: QoS::AtMostOnce, ..message("s", &noise) })));
    wait_until("most are counted as shed", || agent.processor("source")["counters"]["shed"].as_u64() > Some(200));
    assert!(agent.log().contains("being shed"));
}

#[test]
fn an_oversize_message_leaves_a_dead_letter_and_the_next_one_arrives() {
    for version in ["5", "3.1.1"] {
        let broker = Mosquitto::start();
        let keys = format!("url: '{}', version: {version}, client_id: edge", broker.url());
        let mut agent =
            relay(&format!("{keys}, topics: ['s/#'], max_message_size: 1000"), &format!("{keys}, topic: up"));
        let (mut reader, mut writer) = (broker.watch("up"), broker.peer());
        writer.send(retained("s/kept", vec![b'x'; 30 << 20]));
        wait_until_healthy(agent.start(), "source");
        writer.publish("s/over", [b'x'; 1001]).publish("s/fits", [b'y'; 1000]);

        assert_eq!(reader.receive().payload, [b'y'; 1000][..]);
        let reasons = dead_reasons(&agent, 2);
        assert!(reasons[0].contains("`s/kept` has 31457280 bytes"), "{reasons:?}");
        assert!(reasons[1].contains("`s/over` has 1001 bytes"), "{reasons:?}");
        assert_eq!(agent.dead_letters()[0]["attributes"]["partial"], true);
        assert!(agent.usage("RssAnon") < 20 << 10);
        wait_until("all three are acknowledged", || broker.log().matches("Received PUBACK from edge").count() == 3);
        assert_eq!(broker.log().matches(" as edge ").count(), 1, "it connected once");
    }
}

#[test]
fn sources_with_overlapping_filters_each_get_one_copy() {
    for (version, second) in [("5", "'+/b', 'a/b'"), ("3.1.1", "'a/b'")] {
        let broker = Mosquitto::start();
        let keys = format!("url: '{}', version: {version}", broker.url());
        let mut agent = relay(&format!("{keys}, topics: ['a/#']"), &format!("{keys}, topic: to/one/x"));
        agent.append("flow.yaml", format!("  second: {{type: mqtt_in, {keys}, topics: [{second}]}}\n"));
        agent.append("flow.yaml", format!("  other: {{type: mqtt_out, from: second, {keys}, topic: to/two/x}}\n"));
        let (mut one, mut two) = (broker.watch("to/one/x"), broker.watch("to/two/x"));
        agent.start();
        ["source", "second"].into_iter().for_each(|source| wait_until_healthy(&agent, source));
        broker.peer().publish("a/b", "both").publish("a/c", "first").publish("a/b", "end");
        assert_eq!(one.lines(3), ["to/one/x both", "to/one/x first", "to/one/x end"]);
        assert_eq!(two.lines(2), ["to/two/x both", "to/two/x end"]);
    }
}
