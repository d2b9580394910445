//! A gateway and an upstream agent, with a broker between them.

mod faults;
mod large;

use serde_json::json;

use crate::support::{Agent, Mosquitto, Proxy, assert_same, noise, wait_for, wait_until};

/// Sends the lines of the file `input`.
fn gateway(url: &str, source_keys: &str, sink_keys: &str) -> Agent {
    let agent = Agent::new(&format!(
        "processors:
           source: {{type: file_in, paths: [input], {source_keys}}}
           up: {{type: mqtt_out, from: source, url: '{url}', max_backoff: 200ms, topic: 'up/{{{{ agent.id }}}}',
                envelope: true, {sink_keys}}}"
    ));
    agent.write("agent.yaml", "id: gw-1");
    agent
}

/// Writes what it gets to the file `output`.
fn upstream(url: &str, sink_keys: &str) -> Agent {
    Agent::new(&format!(
        "processors:
           gateways: {{type: mqtt_in, url: '{url}', max_backoff: 200ms, topics: ['up/{{site}}']}}
           out: {{type: file_out, from: gateways, path: output, {sink_keys}}}"
    ))
}

#[track_caller]
fn start_healthy(agent: &mut Agent, processor: &str) {
    agent.start();
    wait_until("it is connected", || agent.processor(processor).get("problem").is_some_and(|it| it.is_null()));
}

#[track_caller]
fn wait_for_problem(agent: &Agent, words: &str) {
    wait_until(words, || agent.processor("up")["problem"].as_str().is_some_and(|problem| problem.contains(words)));
}

#[track_caller]
fn expect_exactly(gateway: &Agent, upstream: &Agent, lines: &[String]) {
    let size: usize = lines.iter().map(|line| line.len() + 1).sum();
    wait_until("all has arrived", || {
        std::fs::metadata(upstream.path("output")).is_ok_and(|it| it.len() >= size as u64)
    });
    gateway.wait_until_queued("up", 0);
    upstream.wait_until_queued("out", 0);
    assert_same(&upstream.lines("output"), lines);
}

fn bytes_on_the_wire(agent: &Agent) -> u64 {
    let traffic = &agent.status()["connections"][0];
    traffic["bytes_sent"].as_u64().unwrap() + traffic["bytes_received"].as_u64().unwrap()
}

#[test]
fn a_record_keeps_its_id_time_and_attributes_and_is_released_only_by_the_upstream_agent() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", ""), upstream(&broker.url(), ""));
    gateway.write("input", "reading\n");
    wait_for_problem(gateway.start(), "no agent subscribes to `up/gw-1`");
    let sent = gateway.json(&["queue", "peek", "up"])[0].clone();

    upstream.start().wait_until_running();
    gateway.wait_until_queued("up", 0);
    wait_until("it is written", || upstream.read("output") == "reading\n");
    let id = sent["id"].as_str().unwrap();
    let shown = upstream.cli(&["provenance", "show", id, "--json"]).stdout;
    for words in
        ["\"sender\": \"gw-1\"", "\"site\": \"gw-1\"", "\"file\": \"input\"", "\"envelope_topic\": \"up/gw-1\""]
    {
        assert!(shown.replace("\":\"", "\": \"").contains(words), "{shown}");
    }
    assert!(shown.contains(&sent["time"].as_str().unwrap()[..23]), "{shown}");
    assert!(upstream.cli(&["provenance", "lineage", id]).stdout.contains("gw-1 through mqtt://"));
    assert_eq!(gateway.processor("up")["problem"], json!(null));
}

#[test]
fn a_sender_chooses_the_topic_of_its_records_only_where_the_flow_expects_envelopes() {
    for (keys, expected) in [("", "up/gw-1 admin/reset\n"), ("envelope: true", "admin/reset -\n")] {
        let broker = Mosquitto::start();
        let mut gateway = gateway(&broker.url(), "", "");
        let claim = "\n           claim: {type: set, from: source, attributes: {topic: \"'admin/reset'\"}}";
        gateway.write("flow.yaml", gateway.read("flow.yaml").replace("from: source", "from: claim") + claim);
        let mut upstream = Agent::new(&format!(
            "processors:
               gateways: {{type: mqtt_in, url: '{}', topics: ['up/#'], {keys}}}
               line: {{type: set, from: gateways, content: \"{{{{ attr.topic }}}} {{{{ attr.original_topic | default('-') }}}}\"}}
               out: {{type: file_out, from: line, path: output}}",
            broker.url()
        ));
        start_healthy(&mut upstream, "gateways");
        gateway.write("input", "x\n");
        gateway.start();
        assert_eq!(wait_for("it is written", || Some(upstream.read("output")).filter(|it| !it.is_empty())), expected);
    }
}

#[test]
fn a_subscriber_that_is_no_agent_releases_nothing() {
    let broker = Mosquitto::start();
    let (_watcher, mut gateway) = (broker.watch("up/#"), gateway(&broker.url(), "", ""));
    gateway.write("input", "reading\n");
    wait_for_problem(gateway.start(), "no agent answers on `weirgate-ack/up/gw-1`");
    assert_eq!((gateway.queued("up"), &gateway.processor("up")["counters"]["envelopes"]), (1, &json!(1)));
}

#[test]
fn plain_messages_and_envelopes_share_a_source_under_either_protocol_version() {
    for version in ["5", "3.1.1"] {
        let broker = Mosquitto::start();
        let (mut gateway, mut upstream) =
            (gateway(&broker.url(), "", &format!("version: {version}")), upstream(&broker.url(), ""));
        upstream.write(
            "flow.yaml",
            upstream.read("flow.yaml").replace("['up/{site}']", &format!("['#'], version: {version}")),
        );
        start_healthy(&mut upstream, "gateways");
        broker.peer().publish("up/plain", "plain");
        gateway.write("input", "packed\n");
        expect_exactly(gateway.start(), &upstream, &["plain".into(), "packed".into()]);
    }
}

#[test]
fn readings_take_a_fifth_of_the_bytes_that_plain_messages_do() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut reading = |id: u64| {
        let (device, time) = (random.u8(..50), 1_700_000_000_000 + id * 10 + random.u64(..10));
        let [temp, hum] = [150..350, 200..800].map(|tenths| f64::from(random.u16(tenths)) / 10.0);
        format!(r#"{{"id":{id},"device":"d{device}","ts":{time},"temp":{temp:.1},"hum":{hum:.1},"status":"ok"}}"#)
    };
    let lines: Vec<_> = (100_000..130_000).map(&mut reading).collect();
    let [packed, plain] = ["envelope: true", "envelope: false"].map(|way| {
        let broker = Mosquitto::start();
        let (mut gateway, mut upstream) = (gateway(&broker.url(), "", ""), upstream(&broker.url(), ""));
        gateway.write("flow.yaml", gateway.read("flow.yaml").replace("envelope: true", way));
        gateway.write("input", lines.join("\n") + "\n");
        start_healthy(&mut upstream, "gateways");
        expect_exactly(gateway.start(), &upstream, &lines);
        bytes_on_the_wire(&gateway)
    });
    println!("{packed} bytes in envelopes, {plain} plain");
    assert!(plain > 30_000 * 100 && packed * 5 <= plain, "{packed} against {plain}");
}

#[test]
fn linger_lets_a_trickle_share_envelopes() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", "linger: 3s"), upstream(&broker.url(), ""));
    gateway.write(
        "flow.yaml",
        gateway.read("flow.yaml").replace("file_in, paths: [input]", "generate, every: 10ms, count: 50, content: tick"),
    );
    start_healthy(&mut upstream, "gateways");
    let began = std::time::Instant::now();
    let envelopes = gateway.run_job().processor("up")["counters"]["envelopes"].as_u64().unwrap();
    assert!(envelopes <= (began.elapsed().as_secs() / 3).max(2), "{envelopes}");
    wait_until("all have arrived", || upstream.lines("output").len() == 50);
}

#[test]
fn the_end_of_a_job_does_not_linger() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) =
        (gateway(&broker.url(), "follow: false", "linger: 1h"), upstream(&broker.url(), ""));
    gateway.write("input", "a\nb\n");
    start_healthy(&mut upstream, "gateways");
    expect_exactly(gateway.run_job(), &upstream, &["a".into(), "b".into()]);
}

#[cfg(feature = "workflows")]
#[test]
fn a_workflows_sink_does_not_make_repeats_of_what_its_namesake_in_the_main_flow_holds() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", "linger: 1h"), upstream(&broker.url(), ""));
    let sink = format!(
        "type: mqtt_out, from: ticks, url: '{}', max_backoff: 200ms, topic: up/gw-1, envelope: true",
        broker.url()
    );
    let step =
        format!("type: flow, processors: {{ticks: {{type: generate, count: 5, content: step}}, up: {{{sink}}}}}");
    gateway.append("flow.yaml", format!("\nworkflows: {{side: {{steps: {{send: {{{step}}}}}}}}}"));
    gateway.write("input", "main\n");
    start_healthy(&mut upstream, "gateways");
    gateway.start().wait_until_queued("up", 1);
    gateway.json(&["job", "start", "side"]);
    wait_until("the step's records have arrived", || upstream.lines("output").len() == 5);
    gateway.write("flow.yaml", gateway.read("flow.yaml").replace("linger: 1h", ""));
    gateway.json(&["reload"]);
    expect_exactly(&gateway, &upstream, &["step", "step", "step", "step", "step", "main"].map(String::from));
}

#[test]
fn a_backlog_of_tiny_records_does_not_linger() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), "", "linger: 1h"), upstream(&broker.url(), ""));
    gateway.write("input", "1\n".repeat(100_000));
    start_healthy(&mut upstream, "gateways");
    gateway.start();
    wait_until("less than an envelope's worth is left", || upstream.lines("output").len() > 100_000 - 2048);
}

#[test]
fn an_alarm_overtakes_a_backlog_on_a_slow_connection_that_they_share() {
    let broker = Mosquitto::start();
    let link = Proxy::to(broker.port);
    link.limit_to(50_000);
    let mut gateway = Agent::new(&format!(
        "connections: {{hq: {{url: '{}'}}}}
processors:
  logs: {{type: file_in, paths: [input]}}
  bulk: {{type: mqtt_out, from: logs, connection: hq, topic: up/bulk, envelope: true}}
  bell: {{type: file_in, paths: [alarms]}}
  urgent: {{type: mqtt_out, from: bell, connection: hq, topic: up/alarms, envelope: true}}",
        link.url()
    ));
    let mut upstream = upstream(&broker.url(), "");
    start_healthy(&mut upstream, "gateways");
    gateway.write("input", noise(50_000, 100).join("\n") + "\n");
    gateway.start();
    wait_until("the backlog is under way", || upstream.lines("output").len() > 3000);
    gateway.write("alarms", "fire\n");
    gateway.wait_until_running();
    wait_until("the alarm is queued", || {
        gateway.queued("urgent") == 1 || gateway.processor("urgent")["records_out"] == 1
    });
    let before = upstream.processor("gateways")["records_out"].as_u64().unwrap() as usize;
    let place = wait_for("the alarm arrives", || upstream.lines("output").iter().position(|line| line == "fire"));
    // The link carries about 500 lines a second.
    assert!(place < before + 2500, "{} lines went first", place - before);
    assert_eq!(link.connections(), 1);
}

#[test]
fn the_example_flows_work_together_under_the_documented_acl() {
    let read = |name: &str| std::fs::read_to_string(format!("{}/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let (sensors, mut hq) = (Mosquitto::start(), Mosquitto::stopped());
    let page = read("docs/envelopes.md");
    std::fs::write(hq.path("acl"), page.split_once("```conf\n").unwrap().1.split_once("```").unwrap().0).unwrap();
    hq.configure(&format!("acl_file {}", hq.path("acl").display())).resume();
    let login = |user: &str| format!("\"{}\", username: {user}", hq.second_url("mqtt"));
    let flow = read("configs/envelopes-gateway.yaml").replace("\"mqtts://${HQ_HOST}\"", &login("gw-1"));
    let mut gateway = Agent::new(&flow.replace("mqtt://127.0.0.1:1883", &sensors.url()).replace("10s", "1s"));
    let mut upstream =
        Agent::new(&read("configs/envelopes-upstream.yaml").replace("\"mqtt://127.0.0.1:1883\"", &login("upstream")));
    gateway.write("agent.yaml", "id: gw-1");
    start_healthy(&mut upstream, "gateways");
    start_healthy(&mut gateway, "sensors");
    sensors.peer().publish("sensors/pump", "21.5");
    wait_until("it is written", || upstream.read("received/gw-1.log").ends_with("Z sensors/pump 21.5\n"));
    gateway.wait_until_queued("cloud", 0);
}

#[test]
fn check_says_what_cannot_go_with_envelopes() {
    for (keys, words) in [("retain: true", "`retain` does not apply"), ("qos: 0", "`qos` does not apply")] {
        let ran = gateway("mqtt://127.0.0.1:1", "", keys).cli(&["check"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(words), "{ran:?}");
    }
    let agent = gateway("mqtt://127.0.0.1:1", "", "");
    agent.write("flow.yaml", agent.read("flow.yaml").replace("agent.id", "attr.file"));
    assert!(agent.cli(&["check"]).stderr.contains("its topic cannot depend on one"));
}
