//! `metered: true`, and the counts of what goes over the wire.

use super::*;
use crate::support::{Authority, LOOPBACK, MockBroker, Mosquitto, Proxy, text};

#[test]
fn a_metered_connection_pings_seldom_and_sends_each_topic_once() {
    let broker = Mosquitto::start();
    let mut reader = broker.watch("#");
    let topic = "plant/north/line-7/press/hydraulics/pressure";
    let sent = [false, true].map(|metered| {
        let mut agent = sender(&numbers(1000), &format!("url: '{}', topic: {topic}, metered: {metered}", broker.url()));
        agent.start();
        assert!((1..=1000).all(|number| reader.lines(1) == [format!("{topic} {number}")]));
        agent.wait_until_queued("uplink", 0);
        let traffic = &agent.status()["connections"][0];
        traffic["bytes_sent"].as_u64().unwrap() - 52 * traffic["packets_sent"].as_u64().unwrap()
    });
    // The payloads have 2,893 bytes, and each message 7 more with its topic, or 10 with an alias.
    assert!((53_893..55_000).contains(&sent[0]) && (12_893..14_000).contains(&sent[1]), "{sent:?}");
    assert!(broker.log().contains("k30)") && broker.log().contains("k600)"));
}

#[test]
fn aliases_start_afresh_on_each_connection_and_only_where_the_broker_offers_them() {
    let mock = MockBroker::new();
    let mut agent = sender(&numbers(2), &format!("url: '{}', topic: some/topic, metered: true", mock.url()));
    agent.start();
    let mut packets = mock.welcome(false, &[0x22, 0, 1]);
    assert_eq!([packets.next_publish(), packets.next_publish()].map(|it| text(&it.topic)), ["some/topic", ""]);
    drop(packets);
    let again = mock.welcome(false, &[]).next_publish();
    assert_eq!((text(&again.topic), again.properties), ("some/topic".into(), None));
}

#[test]
fn a_tls_session_is_resumed_after_a_cut() {
    let authority = Authority::new();
    let broker = Mosquitto::with(&Mosquitto::tls_options(authority.issue("broker", LOOPBACK), "broker"));
    let link = Proxy::to(broker.second_port);
    let keys = format!("url: 'mqtts://127.0.0.1:{}', topic: up, metered: true, tls: {{ca: ca.crt}}", link.port);
    let mut agent = sender(&numbers(1), &keys);
    agent.write("ca.crt", authority.read("ca.crt"));
    wait_until_healthy(agent.start(), "uplink");
    link.cut();
    wait_until("the session is resumed", || agent.status()["connections"][0]["resumed"] == 1);
    let shown = agent.cli(&["status"]).stdout;
    assert!(shown.contains("CONNECTS") && shown.contains(" a day"), "{shown}");
}
