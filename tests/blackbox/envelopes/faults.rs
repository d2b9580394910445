//! Exactly once, whatever dies.

use std::fs;
use std::time::Duration;

use super::*;

#[test]
fn each_line_arrives_exactly_once_through_20_kills_of_all_three_and_cuts_between_them() {
    let (mut broker, lines) = (Mosquitto::as_installed(), noise(84_000, 30));
    let links = [Proxy::to(broker.port), Proxy::to(broker.port)];
    let (mut gateway, mut upstream) = (gateway(&links[0].url(), "", ""), upstream(&links[1].url(), ""));
    // Slow enough for each fault to find envelopes under way.
    links[0].limit_to(1_000_000);
    let mut random = fastrand::Rng::with_seed(20);
    let written = |upstream: &Agent| fs::metadata(upstream.path("output")).map_or(0, |file| file.len());
    _ = (gateway.start(), upstream.start());
    let mut batches = lines.chunks(1000);
    for _ in 0..20 {
        let mut faults = [0, 1, 2, 3];
        random.shuffle(&mut faults);
        let before = written(&upstream);
        batches.by_ref().take(4).for_each(|batch| gateway.append("input", batch.join("\n") + "\n"));
        wait_until("lines are arriving", || written(&upstream) > before);
        for fault in faults {
            match fault {
                0 => _ = gateway.kill().start(),
                1 => _ = upstream.kill().start(),
                2 => _ = broker.kill().resume(),
                _ => links[random.usize(..2)].cut(),
            }
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
        }
    }
    batches.for_each(|batch| gateway.append("input", batch.join("\n") + "\n"));
    expect_exactly(&gateway, &upstream, &lines);
}

#[test]
fn what_was_stored_upstream_and_not_answered_is_sent_again_and_dropped_as_a_repeat() {
    let (broker, lines) = (Mosquitto::start(), noise(50, 30));
    let link = Proxy::to(broker.port);
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", ""), upstream(&link.url(), ""));
    start_healthy(&mut upstream, "gateways");
    link.mute_at("weirgate-ack");
    gateway.write("input", lines.join("\n") + "\n");
    gateway.start();
    wait_until("they are stored upstream", || upstream.lines("output").len() == 50);
    assert_eq!(gateway.kill().queued("up"), 50);
    upstream.kill();
    link.restore();
    expect_exactly(gateway.start(), upstream.start(), &lines);
    assert!(upstream.processor("gateways")["counters"]["repeats"].as_u64().unwrap() >= 50);
}

#[test]
fn a_gateway_that_has_lost_its_data_folder_is_not_taken_to_repeat_itself() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "follow: false", ""), upstream(&broker.url(), ""));
    start_healthy(&mut upstream, "gateways");
    gateway.write("input", "same\n");
    fs::remove_dir_all(gateway.run_job().path("data")).unwrap();
    expect_exactly(gateway.run_job(), &upstream, &["same".into(), "same".into()]);
}

#[test]
fn envelopes_shrink_to_a_limit_that_the_broker_states_or_refuses_by_or_keeps_to_itself() {
    let lines = [noise(2000, 30), noise(2, 20_000)].concat();
    for (limit, version) in [
        ("max_packet_size 3000", "5"),
        ("message_size_limit 3000", "5"),
        ("message_size_limit 3000", "3.1.1"),
        ("max_packet_size 3000", "3.1.1"),
    ] {
        let broker = Mosquitto::with(limit);
        let (mut gateway, mut upstream) =
            (gateway(&broker.url(), "", &format!("version: {version}")), upstream(&broker.url(), ""));
        start_healthy(&mut upstream, "gateways");
        gateway.write("input", lines.join("\n") + "\n");
        expect_exactly(gateway.start(), &upstream, &lines);
    }
}

#[test]
fn an_upstream_agent_whose_queue_is_full_holds_the_gateway_back_and_loses_nothing() {
    let (broker, lines) = (Mosquitto::as_installed(), noise(20_000, 60));
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", ""), upstream(&broker.url(), "max_size: 128 KiB"));
    start_healthy(&mut upstream, "gateways");
    assert_eq!(upstream.cli(&["stop", "out"]).code, Some(0));
    gateway.write("input", lines.join("\n") + "\n");
    wait_for_problem(gateway.start(), "held up");
    assert!(gateway.queued("up") > 15_000);
    assert_eq!(upstream.cli(&["start", "out"]).code, Some(0));
    expect_exactly(&gateway, &upstream, &lines);
}

#[test]
fn answers_get_through_when_the_same_connection_is_held_back_by_a_full_queue() {
    let (broker, lines) = (Mosquitto::start(), noise(120, 50_000));
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", "max_size: 256 KiB"), upstream(&broker.url(), ""));
    let source = format!("mqtt_in, url: '{}', max_backoff: 200ms, topics: [s]", broker.url());
    gateway.write("flow.yaml", gateway.read("flow.yaml").replace("file_in, paths: [input]", &source));
    start_healthy(&mut gateway, "source");
    let mut sensor = broker.peer();
    lines.iter().for_each(|line| _ = sensor.publish("s", line));
    expect_exactly(&gateway, upstream.start(), &lines);
}
