use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use super::{feed, reload, started, tagged, through};
use crate::support::{free_port, wait_until};

#[test]
fn a_stopped_sink_queues_its_records_until_it_is_started() {
    let agent = started(&tagged("a"));
    assert_eq!(agent.json(&["stop", "out"])["held"], json!(["out"]));
    reload(&agent, &tagged("b"));
    agent.append("in.txt", "1\n2\n");
    wait_until("both are queued", || agent.queued("out") == 2);
    assert_eq!((agent.read("out.txt"), &agent.processor("out")["stopped"]), (String::new(), &json!(true)));
    agent.json(&["start", "out"]);
    wait_until("both are written", || agent.lines("out.txt") == ["b 1", "b 2"]);
}

#[test]
fn a_stopped_transform_holds_its_source_back() {
    let agent = started(&tagged("a"));
    assert_eq!(agent.json(&["stop", "step"])["held"], json!(["lines", "step"]));
    agent.append("in.txt", "1\n");
    assert_eq!(agent.cli(&["stop", "stepp"]).code, Some(2));
    reload(&agent, &tagged("b"));
    assert_eq!(agent.processor("step")["records_in"], 0);
    agent.json(&["start", "step"]);
    wait_until("it is written", || agent.lines("out.txt") == ["b 1"]);
}

#[test]
fn a_tap_shows_what_leaves_a_port_or_reaches_a_sink() {
    let agent = started(&through("type: parse, format: json"));
    for (output, content) in [("step.failure", json!("oops")), ("out", json!({ "t": 1 }))] {
        let mut tap = agent.command(&["tap", output, "-n", "1", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
        wait_until("the tap has seen a record", || {
            agent.append("in.txt", "oops\n{\"t\":1}\n");
            tap.try_wait().unwrap().is_some()
        });
        let line = BufReader::new(tap.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["record"]["content"], content);
    }
    assert!(agent.cli(&["tap", "step.falure"]).stderr.contains("did you mean `failure`"));
}

#[test]
fn a_flow_is_tried_on_recent_input_and_nothing_is_sent_or_stored() {
    let agent = started(&tagged("a"));
    feed(&agent, "1");
    feed(&agent, "oops");
    agent.write("next.yaml", through("type: parse, format: json"));
    let run = &agent.json(&["flow", "try", "next.yaml"])["dry_run"];
    assert_eq!([&run["inputs"], &run["differing"], &run["failing"]["candidate"]], [2, 2, 1]);
    let shown = agent.cli(&["flow", "try", "next.yaml"]).stdout;
    assert!(shown.contains("- out (out.txt): a 1\n  + out (out.txt): 1\n"), "{shown}");
    assert_eq!(feed(&agent, "3"), "a 3");
    assert_eq!((agent.lines("out.txt").len(), agent.queued("dead_letters")), (3, 0));
}

#[test]
fn an_applied_flow_outlives_a_restart_and_its_password_is_never_shown() {
    let url = format!("mqtt://127.0.0.1:{}", free_port());
    let sink =
        format!("\n  up: {{ type: mqtt_out, from: step, url: '{url}', topic: up, username: u, password: hunter2 }}");
    let mut agent = started(&(tagged("a") + &sink));
    let shown = agent.cli(&["flow", "show"]).stdout;
    agent.write("next.yaml", shown.replace("'a ", "'b "));
    assert_eq!(agent.json(&["flow", "apply", "next.yaml"])["changed"], json!({ "step": ["content"] }));
    agent.kill().start();
    assert_eq!(feed(&agent, "1"), "b 1");
    assert!(agent.read("flow.yaml").contains("hunter2") && !(shown + &agent.log()).contains("hunter2"));
}

#[test]
fn a_changed_source_is_said_to_be_untried_and_its_old_input_is_forgotten_once_it_runs() {
    let agent = started(&tagged("a"));
    feed(&agent, "1");
    agent.write("next.yaml", tagged("a").replace("in.txt", "other.txt"));
    assert!(agent.cli(&["flow", "try", "next.yaml"]).stdout.contains("the change to lines is not tried"));
    agent.json(&["flow", "apply", "next.yaml"]);
    assert!(agent.cli(&["flow", "try", "next.yaml"]).stdout.contains("lines has no recent input"));
}
