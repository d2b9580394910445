use rustix::process::Signal;
use serde_json::json;

use super::{feed, reload, started, tagged, through};
use crate::support::{Agent, MockBroker, Mosquitto, free_port, wait_until};

fn uplink(sink: &str, url: &str) -> String {
    format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt] }}
  {sink}: {{ type: mqtt_out, from: lines, url: '{url}', topic: up }}"
    )
}

fn queue_a_thousand(agent: &Agent) -> Vec<String> {
    let lines: Vec<_> = (0..1000).map(|number| number.to_string()).collect();
    agent.append("in.txt", lines.join("\n") + "\n");
    wait_until("all is queued", || agent.queued("cloud") == 1000);
    lines
}

#[test]
fn sighup_and_the_command_both_apply_the_flow_file() {
    let agent = started(&tagged("a"));
    assert_eq!(feed(&agent, "1"), "a 1");
    assert_eq!(reload(&agent, &tagged("b"))["changed"], json!({ "step": ["content"] }));
    assert_eq!(feed(&agent, "2"), "b 2");
    agent.write("flow.yaml", tagged("c"));
    agent.signal(Signal::HUP);
    wait_until("it has reloaded", || agent.cli(&["flow", "show"]).stdout.contains("'c "));
    assert_eq!(feed(&agent, "3"), "c 3");
}

#[test]
fn a_flow_file_that_is_wrong_or_empty_leaves_the_old_flow_running() {
    let agent = started(&tagged("a"));
    for (flow, cause) in [(through("type: sett"), "unknown type `sett`"), (String::new(), "a flow needs 1 to")] {
        agent.write("flow.yaml", flow);
        let ran = agent.cli(&["reload"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{ran:?}");
        assert_eq!(feed(&agent, "1"), "a 1");
    }
}

#[test]
fn a_corrected_address_takes_over_the_queue_of_a_dead_or_silent_sink() {
    let (broker, silent) = (Mosquitto::start(), MockBroker::new());
    let mut cloud = broker.watch("up");
    let agent = started(&uplink("cloud", &format!("mqtt://127.0.0.1:{}", free_port())));
    let lines = queue_a_thousand(&agent);
    reload(&agent, &uplink("cloud", &silent.url()));
    let mut never_answers = silent.welcome(false, &[]);
    never_answers.next_publish();
    reload(&agent, &uplink("cloud", &broker.url()));
    assert_eq!(cloud.distinct(1000), lines);
}

#[test]
fn a_renamed_sinks_queue_is_kept_reported_and_can_be_moved() {
    let mut broker = Mosquitto::start();
    let mut cloud = broker.watch("up");
    let dead = format!("mqtt://127.0.0.1:{}", free_port());
    let mut agent = started(&uplink("cloud", &dead));
    let lines = queue_a_thousand(&agent);
    assert_eq!(reload(&agent, &uplink("cloud", &dead))["unread_queues"], json!([]));
    assert_eq!(agent.queued("cloud"), 1000);
    assert_eq!(reload(&agent, &uplink("hq", &broker.url()))["unread_queues"], json!(["cloud"]));
    agent.kill().start();
    assert_eq!(agent.queued("cloud"), 1000);
    wait_until("it is reported", || agent.cli(&["status"]).stdout.contains("no processor reads this queue"));
    assert_eq!(agent.json(&["queue", "retry", "cloud", "--to", "hq"])["records"], 1000);
    assert_eq!(cloud.distinct(1000), lines);
    broker.stop();
}

#[test]
fn unchanged_processors_stay_connected_and_a_removed_source_unsubscribes() {
    let broker = Mosquitto::start();
    let flow = |tag: &str, more: &str| {
        format!(
            "connections: {{ hq: {{ url: '{}', client_id: gateway }} }}
processors:
  in: {{ type: mqtt_in, connection: hq, topics: [in] }}
  step: {{ type: set, from: in, content: '{tag} {{{{ this }}}}' }}
  out: {{ type: mqtt_out, from: step, connection: hq, topic: out }}\n{more}",
            broker.url()
        )
    };
    let more = "  extra: { type: mqtt_in, connection: hq, topics: [extra] }\n  show: { type: stdout, from: extra }";
    let (mut peer, agent) = (broker.watch("out"), started(&flow("a", more)));
    wait_until("it has subscribed", || ["in", "extra"].iter().all(|name| agent.processor(name)["problem"].is_null()));
    assert_eq!(peer.publish("in", "1").lines(1), ["out a 1"]);
    reload(&agent, &flow("b", ""));
    assert_eq!(peer.publish("in", "2").lines(1), ["out b 2"]);
    assert_eq!(agent.processor("in")["records_in"], 2);
    wait_until("it has unsubscribed", || broker.log().contains("UNSUBSCRIBE from gateway"));
    assert_eq!(broker.log().matches("Sending CONNACK to gateway").count(), 1);
}

#[test]
fn state_outlives_a_reload() {
    let agent = started(&through("type: dedupe, key: this"));
    assert_eq!(feed(&agent, "1"), "1");
    reload(&agent, &(through("type: dedupe, key: this") + "\n  show: { type: stdout, from: lines }"));
    assert_eq!(feed(&agent, "1\n2"), "2");
}
