//! `status`, `queue` and the log, on a running agent and on a stopped one's folder.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::{Agent, free_port, wait_until};

/// Of five lines, two are dead letters and three wait for a broker that is down.
fn agent_with_trouble() -> Agent {
    let mut agent = Agent::new(&format!(
        "processors:
           source: {{type: file_in, paths: [input]}}
           reading: {{type: parse, from: source, format: json}}
           convert: {{type: set, from: reading, fields: {{twice: n * 2}}}}
           cloud: {{type: mqtt_out, from: convert, url: 'mqtt://127.0.0.1:{}', topic: up}}",
        free_port()
    ));
    agent.write("input", "{\"n\":1}\nbroken \x1b[2J\n{\"n\":2}\n{\"m\":9}\n{\"n\":3}\n");
    agent.start().wait_until_queued("cloud", 3);
    agent.wait_until_queued("dead_letters", 2);
    agent
}

fn while_running_and_stopped(check: impl Fn(&mut Agent)) {
    check(&mut agent_with_trouble());
    check(agent_with_trouble().stop());
}

fn contents(records: &Value) -> Vec<Value> {
    records.as_array().unwrap().iter().map(|record| record["content"].clone()).collect()
}

#[test]
fn status_shows_counts_waits_depth_age_and_the_last_errors() {
    while_running_and_stopped(|agent| {
        let reading = agent.processor("reading");
        assert_eq!(["records_in", "records_out", "failed"].map(|name| reading[name].as_u64().unwrap()), [5, 4, 1]);
        assert!(reading["input_wait_seconds"].as_f64().unwrap() > 0.0);
        assert!(reading["errors"][0]["message"].as_str().unwrap().contains("JSON"), "{reading}");
        assert!(agent.processor("cloud")["output_wait_seconds"].as_f64().unwrap() > 0.0);
        let queues = agent.json(&["queue", "list"]);
        assert_eq!((&queues[0]["name"], &queues[0]["records"]), (&json!("cloud"), &json!(3)));
        assert!(queues[0]["oldest"].is_string());
        let text = agent.cli(&["status"]).stdout;
        for words in ["IN/S", "WAIT OUT", "OLDEST", "dead_letters: `weirgate queue peek` shows why"] {
            assert!(text.contains(words), "{text}");
        }
    });
}

#[test]
fn peek_and_export_show_each_reason_and_take_nothing_away() {
    while_running_and_stopped(|agent| {
        let shown = agent.cli(&["queue", "peek"]).stdout;
        assert!(shown.contains("failed in  reading") && shown.contains("failed in  convert"), "{shown}");
        assert!(!shown.contains('\x1b'), "a record's content must not steer the terminal");
        assert_eq!(contents(&agent.json(&["queue", "peek", "--failed-in", "convert"])), [json!({"m": 9})]);
        assert_eq!(contents(&agent.json(&["queue", "peek", "cloud", "-n", "1"])), [json!({"n": 1, "twice": 2})]);
        assert_eq!(contents(&agent.dead_letters().into()), [json!("broken \x1b[2J"), json!({"m": 9})]);
        assert_eq!((agent.queued("cloud"), agent.queued("dead_letters")), (3, 2));
    });
}

#[test]
fn purge_asks_first_and_deletes_only_what_was_chosen() {
    while_running_and_stopped(|agent| {
        let unconfirmed = agent.cli(&["queue", "purge"]);
        assert_eq!((unconfirmed.code, agent.queued("dead_letters")), (Some(2), 2));
        assert!(unconfirmed.stderr.contains("would delete 2 records"), "{unconfirmed:?}");
        let id = agent.dead_letters()[0]["id"].as_str().unwrap().to_owned();
        assert_eq!(agent.json(&["queue", "purge", "--id", &id, "--yes"])["records"], 1);
        assert_eq!(contents(&agent.dead_letters().into()), [json!({"m": 9})]);
        assert_eq!(agent.json(&["queue", "purge", "cloud", "--yes"])["records"], 3);
        assert_eq!(agent.queued("cloud"), 0);
    });
}

#[test]
fn a_dead_letter_that_is_retried_goes_through_the_corrected_flow_with_its_id() {
    let mut agent = agent_with_trouble();
    let id = agent.stop().dead_letters()[1]["id"].clone();
    agent.write("flow.yaml", agent.read("flow.yaml").replace("n * 2", "m * 2"));
    assert_eq!(agent.json(&["queue", "retry", "--failed-in", "convert"])["records"], 1);
    agent.start().wait_until_queued("cloud", 4);
    let retried = agent.json(&["queue", "peek", "cloud"])[3].clone();
    assert_eq!((&retried["id"], &retried["content"]), (&id, &json!({"m": 9, "twice": 18})));

    assert_eq!(agent.json(&["queue", "retry"])["records"], 1);
    wait_until("it has failed again", || agent.processor("reading")["failed"] == 1);
    agent.wait_until_queued("dead_letters", 1);
}

#[test]
fn a_wrong_queue_or_folder_is_named() {
    let misspelt = agent_with_trouble().cli(&["queue", "peek", "clod"]);
    assert!(misspelt.code == Some(2) && misspelt.stderr.contains("did you mean `cloud`?"), "{misspelt:?}");
    let never_run = Agent::new("");
    let nowhere = never_run.cli(&["status"]);
    assert!(nowhere.code == Some(2) && nowhere.stderr.contains("--data-dir"), "{nowhere:?}");
    assert!(!never_run.path("data").exists());
}

#[test]
fn commands_need_none_of_the_variables_that_only_the_service_has() {
    let mut agent = agent_with_trouble();
    agent.stop().write("agent.yaml", "{ id: '${DEVICE_ID}', vars: { site: '${SITE}' } }");
    agent.start_with(&[("DEVICE_ID", "gw-7"), ("SITE", "north")]);
    assert_eq!(agent.status()["id"], "gw-7");
    assert_eq!(agent.stop().queued("cloud"), 3);
}

#[test]
fn the_data_folder_and_its_socket_are_private() {
    let agent = agent_with_trouble();
    for name in ["data", "data/control.sock", "data/queues.db"] {
        assert_eq!(std::fs::metadata(agent.path(name)).unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
}

#[test]
fn the_log_can_be_json_names_the_processor_and_leaves_out_repeats() {
    let mut agent = agent_with_trouble();
    agent.stop().write("stderr", "");
    agent.write("agent.yaml", "log: { format: json }");
    agent.start();
    for round in 1..=30 {
        agent.append("input", "broken\n".repeat(100));
        agent.wait_until_queued("dead_letters", 2 + round * 100);
    }
    let lines: Vec<Value> = agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of_parser = lines.iter().filter(|line| line["processor"] == "reading" && line["level"] == "WARN");
    assert!((1..=10).contains(&of_parser.count()), "{lines:#?}");
}

#[test]
fn the_log_level_changes_while_the_agent_runs() {
    let agent = agent_with_trouble();
    assert!(!agent.log().contains("DEBUG"));
    assert_eq!(agent.cli(&["log-level", "debug"]).code, Some(0));
    agent.append("input", "{\"n\":4}\n");
    wait_until("a debug line comes", || agent.log().contains("DEBUG source: took in 1 records"));
}

#[test]
fn a_healthy_run_logs_no_warning() {
    let mut agent = Agent::new(
        "processors:
           ticks: {type: generate, every: 1ms, count: 20, content: tick}
           show: {type: stdout, from: ticks}",
    );
    assert_eq!(agent.run_job().lines("stdout").len(), 20);
    assert!(agent.log().lines().all(|line| line.contains(" INFO ")), "{}", agent.log());
}
