//! The light path: a sender is answered on the destination's ack, or else on the fsync.

use std::time::{Duration, Instant};

use super::*;
use crate::support::{MockBroker, NoPacket, Packet, Packets, Publish, message, text, wait_for, wait_until};

/// An agent between two brokers that the test plays.
struct Relay {
    agent: Agent,
    brokers: [MockBroker; 2],
    sender: Packets,
    uplink: Packets,
}

impl Relay {
    fn start(agent_settings: &str) -> Self {
        let brokers = [MockBroker::new(), MockBroker::new()];
        let mut agent = Agent::new(&format!(
            "processors:
               source: {{type: mqtt_in, url: '{}', topics: [s]}}
               wanted: {{type: filter, from: source, when: this != 'unwanted'}}
               out: {{type: mqtt_out, from: wanted, url: '{}', topic: up}}",
            brokers[0].url(),
            brokers[1].url()
        ));
        agent.write("agent.yaml", agent_settings);
        agent.start();
        let (mut sender, uplink) = (brokers[0].welcome(false, &[]), brokers[1].welcome(false, &[]));
        let grant = sender.suback(1);
        sender.send_bytes(&grant);
        wait_until("both ends are up", || ["source", "out"].iter().all(|it| agent.processor(it)["problem"].is_null()));
        Self { agent, brokers, sender, uplink }
    }

    /// One on which `exchange` was over before the agent could take its destination for late.
    fn after_prompt(exchange: impl Fn(&mut Self)) -> Self {
        wait_for("the test keeps up", || {
            let (mut relay, began) = (Self::start("{}"), Instant::now());
            exchange(&mut relay);
            (began.elapsed() < Duration::from_millis(750)).then_some(relay)
        })
    }

    fn offer(&mut self, id: u16, payload: &str) {
        self.sender.send(Packet::Publish(Publish { pkid: id, ..message("s", payload) }));
    }

    #[track_caller]
    fn expect_ack(&mut self, id: u16) {
        assert!(matches!(self.sender.next_but_pings(), Packet::PubAck(ack) if ack.pkid == id));
    }

    /// How often the write-ahead log grows while 60 messages pass, one at a time.
    fn writes_in_a_trickle(&mut self, payload: &str) -> usize {
        let mut sizes = Vec::new();
        for id in 1..=60 {
            std::thread::sleep(Duration::from_millis(20));
            self.offer(id, payload);
            if payload != "unwanted" {
                let publish = self.uplink.next_publish();
                self.uplink.answer(&publish, 0);
            }
            self.expect_ack(id);
            sizes.push(fs::metadata(self.agent.path("data/queues.db-wal")).unwrap().len());
        }
        sizes.dedup();
        sizes.len() - 1
    }
}

#[test]
fn a_trickle_that_is_delivered_or_filtered_out_is_not_written_message_by_message() {
    // An answer that a busy machine makes late rightly has a second's messages stored.
    wait_until("a trickle passes unwritten", || Relay::start("{}").writes_in_a_trickle("reading") < 10);
    assert!(Relay::start("{}").writes_in_a_trickle("unwanted") < 10);
    assert!(Relay::start("storage: { write_at_once: true }").writes_in_a_trickle("reading") > 50);
}

/// Whether 60 messages that are sent without waiting share a few commits. All are acknowledged when it returns.
fn shares_commits(agent: &Agent, mut sender: Packets) -> bool {
    let offer = |id| {
        std::thread::sleep(Duration::from_millis(20));
        sender.send(Packet::Publish(Publish { pkid: id, ..message("s", "reading") }));
        fs::metadata(agent.path("data/queues.db-wal")).unwrap().len()
    };
    let mut sizes = Vec::from_iter((1..=60).map(offer));
    (1..=60).for_each(|id| assert!(matches!(sender.next_but_pings(), Packet::PubAck(ack) if ack.pkid == id)));
    sizes.dedup();
    sizes.len() < 15
}

#[test]
fn in_an_outage_a_trickle_shares_its_commits_and_all_that_is_acknowledged_is_stored() {
    // A busy machine may make the sender fall silent, which rightly ends the sharing.
    wait_until("the messages share commits", || {
        let Relay { mut agent, brokers: [_broker, far], sender, uplink } = Relay::start("{}");
        drop((far, uplink));
        wait_until("the uplink is down", || !agent.processor("out")["problem"].is_null());
        let are_shared = shares_commits(&agent, sender);
        assert_eq!(agent.kill().queued("out"), 60);
        are_shared
    });
}

#[test]
fn a_trickle_into_a_stateful_transform_shares_its_commits_too() {
    wait_until("the messages share commits", || {
        let broker = MockBroker::new();
        let mut agent = Agent::new(&format!(
            "processors:
               source: {{type: mqtt_in, url: '{}', topics: [s]}}
               sums: {{type: window, from: source, size: 1000d, fields: {{n: count()}}}}
               out: {{type: stdout, from: sums}}",
            broker.url()
        ));
        agent.start();
        let mut sender = broker.welcome(false, &[]);
        let grant = sender.suback(1);
        sender.send_bytes(&grant);
        shares_commits(&agent, sender)
    });
}

#[test]
fn a_message_that_is_acknowledged_while_the_destination_is_silent_has_been_stored_and_is_sent_once() {
    let mut relay = Relay::after_prompt(|relay| {
        relay.offer(1, "first");
        relay.offer(2, "second");
        let sent = [relay.uplink.next_publish(), relay.uplink.next_publish()];
        relay.uplink.answer(&sent[0], 0);
        relay.expect_ack(1);
    });
    relay.expect_ack(2);
    assert_eq!(relay.uplink.next_within(Duration::from_millis(300)).err(), Some(NoPacket::Quiet));
    let queued = relay.agent.kill().json(&["queue", "peek", "out"]);
    assert_eq!((queued.as_array().unwrap().len(), queued[0]["content"].as_str()), (1, Some("second")));
}

#[test]
fn unwritten_records_keep_their_place_when_the_connection_is_lost() {
    let mut relay = Relay::start("{}");
    relay.offer(1, "1");
    relay.uplink.next_publish();
    drop(relay.uplink);
    relay.sender.send(Packet::Publish(Publish { pkid: 2, ..message("s", "2") }));
    let mut uplink = relay.brokers[1].welcome(false, &[]);
    for expected in ["1", "2"] {
        let publish = uplink.next_publish();
        assert_eq!(text(&publish.payload), expected);
        uplink.answer(&publish, 0);
    }
}

#[test]
fn a_record_that_the_destination_refuses_is_a_stored_dead_letter_before_its_sender_is_answered() {
    let mut relay = Relay::after_prompt(|relay| {
        relay.offer(1, "too large");
        let publish = relay.uplink.next_publish();
        relay.uplink.answer(&publish, 0x95);
        relay.expect_ack(1);
    });
    assert_eq!((relay.agent.kill().queued("dead_letters"), relay.agent.queued("out")), (1, 0));
}

#[test]
fn after_a_late_delivery_the_light_path_is_taken_again() {
    let mut relay = Relay::start("{}");
    relay.offer(100, "late");
    let publish = relay.uplink.next_publish();
    relay.expect_ack(100);
    relay.uplink.answer(&publish, 0);
    wait_until("messages pass unwritten", || relay.writes_in_a_trickle("reading") < 10);
}

#[test]
fn commits_that_nobody_waits_for_gather_and_a_stop_writes_them() {
    let flow = held_flow("", "").replace("type: file_in, paths: [input]", "type: generate, every: 20ms, content: tick");
    let mut agent = Agent::new(&flow);
    agent.start();
    let mut depths = Vec::new();
    wait_until("150 are stored", || {
        depths.push(agent.queued("out"));
        depths.last() >= Some(&150)
    });
    depths.dedup();
    assert!(depths.len() < 20, "{depths:?}");
    assert_eq!(agent.stop().processor("source")["records_out"], agent.queued("out"));
}
