//! Telling a record that a broker will never take from an outage, or from a setting that is wrong for all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::support::{MockBroker, Mosquitto, Proxy, Verdict, text};

fn distinct(payloads: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    payloads.into_iter().filter(|payload| seen.insert(payload.clone())).collect()
}

#[test]
fn records_that_make_the_broker_hang_up_become_dead_letters() {
    let big = "x".repeat(129 << 10);
    for (lines, extra) in [
        (texts([&big, "a"]), ""),
        (texts(["a", &big, &big, "b", &big, "c"]), ", max_backoff: 25ms"),
        (texts(["a", "bad", "b"]), ", max_backoff: 25ms, rate_limit: 50"),
    ] {
        let mock = MockBroker::new();
        let mut agent = sender(&lines, &format!("url: '{}', topic: up{extra}", mock.url()));
        let accepted =
            mock.serve(&[], |publish| if publish.payload.len() > 1 { Verdict::HangUp } else { Verdict::Accept });
        let (good, bad): (Vec<_>, Vec<_>) = lines.into_iter().partition(|line| line.len() == 1);
        assert!(dead_reasons(agent.start(), bad.len()).iter().all(|reason| reason.contains("hangs up")));
        agent.wait_until_queued("uplink", 0);
        assert_eq!(distinct(accepted.payloads()), good);
    }
}

#[test]
fn a_bad_record_that_fills_the_sinks_window_is_found_too_when_the_card_is_slower_than_the_broker() {
    let (local, mock) = (Mosquitto::start(), MockBroker::new());
    let mut agent =
        relay(&format!("url: '{}', topics: [s]", local.url()), &format!("url: '{}', topic: up", mock.url()));
    let accepted = mock.serve(&[], |publish| if publish.payload.len() > 1 { Verdict::HangUp } else { Verdict::Accept });
    wait_until_healthy(agent.start_with(&[("WEIRGATE_FAILPOINT", "read.before_scan:1:slow")]), "source");
    local.peer().publish("s", vec![0; 5 << 20]).publish("s", "a");
    assert!(dead_reasons(&agent, 1)[0].contains("5242880 bytes"));
    assert_eq!(accepted.payloads(), ["a"]);
}

#[test]
fn a_payload_over_mosquittos_limit_is_a_dead_letter() {
    for option in ["message_size_limit 1000", "max_packet_size 1000"] {
        let broker = Mosquitto::with(option);
        let mut reader = broker.watch("up");
        let mut agent = sender(&["x".repeat(2000), "small".into()], &format!("url: '{}', topic: up", broker.url()));
        agent.start();
        assert_eq!(reader.lines(1), ["up small"]);
        let reason = dead_reasons(&agent, 1).remove(0);
        assert!(reason.contains("too large") || reason.contains("broker's limit"), "{reason}");
    }
}

#[test]
fn an_outage_never_counts_as_poison() {
    // The broker takes connections and pings, but hangs up on every message until it is well again.
    for hang_ups in [3, 4, 5, 12, 13] {
        let mock = MockBroker::new();
        let lines = texts([&"x".repeat(5000), "a", "b"]);
        let mut agent = sender(&lines, &format!("url: '{}', topic: up, max_backoff: 25ms", mock.url()));
        let mut verdicts = (0..hang_ups).map(|_| Verdict::HangUp);
        let accepted = mock.serve(&[], move |_| verdicts.next().unwrap_or(Verdict::Accept));
        agent.start();
        wait_until("all arrive in order", || accepted.payloads().ends_with(&lines));
        assert_eq!(agent.queued("dead_letters"), 0);
    }
}

#[test]
fn a_link_that_keeps_breaking_delivers_everything_in_order() {
    let broker = Mosquitto::start();
    let (proxy, mut reader, lines) = (Proxy::to(broker.port), broker.watch("up"), numbers(20_000));
    let mut agent = sender(&lines, &format!("url: '{}', topic: up", proxy.url()));
    agent.start();
    for connections in 1..=8 {
        wait_until("it is back", || proxy.connections() >= connections);
        proxy.cut();
    }
    assert!(reader.distinct(lines.len()) == lines);
    assert_eq!(agent.queued("dead_letters"), 0);
}

#[test]
fn a_wrong_topic_keeps_the_backlog_and_the_log_names_it() {
    const RIGHT: &str = "devices/dev1/messages/events/";
    let (mock, hang_ups) = (MockBroker::new(), Arc::new(AtomicUsize::new(0)));
    let mut agent = sender(&numbers(50), &format!("url: '{}', topic: sensors/t, max_backoff: 25ms", mock.url()));
    let (counter, mut is_mended) = (hang_ups.clone(), false);
    let accepted = mock.serve(&[], move |publish| {
        if publish.topic != RIGHT {
            counter.fetch_add(1, SeqCst);
        } else if !std::mem::replace(&mut is_mended, true) {
            counter.store(0, SeqCst);
        }
        if publish.topic == RIGHT { Verdict::Accept } else { Verdict::HangUp }
    });
    agent.start();
    wait_until("it has tried many times", || hang_ups.load(SeqCst) > 30);
    agent.stop();
    assert_eq!((agent.queued("uplink"), agent.queued("dead_letters")), (50, 0));
    assert!(agent.log().contains("the last packet sent was PUBLISH to `sensors/t`"));

    agent.write("flow.yaml", agent.read("flow.yaml").replace("sensors/t", RIGHT));
    agent.start().wait_until_queued("uplink", 0);
    assert_eq!((accepted.payloads(), hang_ups.load(SeqCst)), (numbers(50), 0));
}

#[test]
fn a_refusal_of_everything_keeps_the_backlog_until_it_ends() {
    for code in [0x87, 0x97] {
        let (mock, is_allowed) = (MockBroker::new(), Arc::new(AtomicBool::new(false)));
        let mut agent = sender(&numbers(50), &format!("url: '{}', topic: up", mock.url()));
        let (allowed, mut has_begun) = (is_allowed.clone(), false);
        let accepted = mock.serve(&[], move |publish| {
            has_begun |= allowed.load(SeqCst) && text(&publish.payload) == "1";
            if has_begun { Verdict::Accept } else { Verdict::Refuse(code) }
        });
        wait_for_problem(agent.start(), "uplink", &format!("(0x{code:02X}); they stay in the queue"));
        assert_eq!(agent.queued("uplink"), 50);
        is_allowed.store(true, SeqCst);
        agent.wait_until_queued("uplink", 0);
        wait_until_healthy(&agent, "uplink");
        assert_eq!((accepted.payloads(), agent.queued("dead_letters")), (numbers(50), 0));
    }
}

#[test]
fn a_topic_that_is_denied_while_others_pass_is_a_dead_letter() {
    // With no limit on its queues, Mosquitto 2.0.11 also hangs up after each refusal.
    for (queue_limit, extra) in [(1000, ""), (1000, ", rate_limit: 20"), (0, ""), (0, ", rate_limit: 20")] {
        let mut broker = Mosquitto::stopped();
        std::fs::write(broker.path("acl"), "topic readwrite up/open\n").unwrap();
        let options = format!("max_queued_messages {queue_limit}\nacl_file {}", broker.path("acl").display());
        let mut reader = broker.configure(&options).resume().watch("up/#");
        let keys = format!("url: '{}', topic: 'up/{{{{ this }}}}'{extra}", broker.second_url("mqtt"));
        let mut agent = sender(&texts(["open", "shut", "shut", "open"]), &keys);
        agent.start();
        assert_eq!(reader.lines(2), ["up/open open", "up/open open"]);
        assert!(dead_reasons(&agent, 2).iter().all(|reason| reason.contains("not authorized")));
        agent.wait_until_queued("uplink", 0);
    }
}
