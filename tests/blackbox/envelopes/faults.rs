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
fn a_backlog_goes_on_when_only_the_upstream_agent_restarts() {
    let (broker, lines) = (Mosquitto::start(), noise(20_000, 60));
    let link = Proxy::to(broker.port);
    let (mut gateway, mut upstream) = (gateway(&link.url(), "", ""), upstream(&broker.url(), ""));
    link.limit_to(50_000);
    start_healthy(&mut upstream, "gateways");
    gateway.write("input", lines.join("\n") + "\n");
    gateway.start();
    wait_until("the backlog is under way", || upstream.lines("output").len() > 2000);
    assert!(upstream.kill().lines("output").len() < lines.len());
    link.limit_to(5_000_000);
    expect_exactly(&gateway, upstream.start(), &lines);
}

#[test]
fn a_relay_that_has_lost_its_data_folder_is_not_taken_to_repeat_older_records() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", ""), upstream(&broker.url(), ""));
    let mut relay = Agent::new(&gateway.read("flow.yaml").replace(
        "file_in, paths: [input]",
        &format!("mqtt_in, url: '{}', max_backoff: 200ms, topics: [relay]", broker.url()),
    ));
    relay.write("agent.yaml", "id: relay");
    gateway.write(
        "flow.yaml",
        format!(
            "connections: {{hq: {{url: '{}', max_backoff: 200ms}}}}
processors:
  logs: {{type: file_in, paths: [input]}}
  bulk: {{type: mqtt_out, from: logs, connection: hq, topic: relay, envelope: true}}
  bell: {{type: file_in, paths: [alarms]}}
  urgent: {{type: mqtt_out, from: bell, connection: hq, topic: relay, envelope: true}}",
            broker.url()
        ),
    );
    start_healthy(&mut upstream, "gateways");
    start_healthy(&mut relay, "source");
    start_healthy(&mut gateway, "bulk");
    assert_eq!(gateway.cli(&["stop", "bulk"]).code, Some(0));
    gateway.write("input", "older\n");
    gateway.wait_until_queued("bulk", 1);
    gateway.write("alarms", "newer\n");
    expect_exactly(&relay, &upstream, &["newer".into()]);
    gateway.wait_until_queued("urgent", 0);
    fs::remove_dir_all(relay.stop().path("data")).unwrap();
    start_healthy(&mut relay, "source");
    assert_eq!(gateway.cli(&["start", "bulk"]).code, Some(0));
    expect_exactly(&relay, &upstream, &["newer".into(), "older".into()]);
}

#[test]
fn a_record_whose_attributes_fit_no_envelope_is_a_dead_letter_and_the_next_one_arrives() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) =
        (gateway(&broker.url(), "", "max_message_size: 1 KiB"), upstream(&broker.url(), ""));
    let note = "\n           note: {type: set, from: source, attributes: {copy: this}}";
    gateway.write("flow.yaml", gateway.read("flow.yaml").replace("from: source", "from: note") + note);
    let lines = [noise(1, 2000), noise(1, 650), noise(1, 10)].concat();
    gateway.write("input", lines.join("\n") + "\n");
    start_healthy(&mut upstream, "gateways");
    expect_exactly(gateway.start(), &upstream, &lines[1..]);
    assert!(gateway.dead_letters()[0].to_string().contains("no envelope can hold it"));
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
