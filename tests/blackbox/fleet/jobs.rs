//! Workflows in a push, and `weirgate fleet on DEVICE job`.

use serde_json::json;

use super::Fleet;
use crate::workflows::{shell, states, wait_for_run, workflow};

#[test]
fn a_pushed_workflow_runs_within_allow_and_keeps_its_files_through_the_next_push() {
    let fleet = Fleet::new();
    let mut device = fleet.started_with("gw", "allow: { files: [out], programs: [/bin/echo] }");
    assert!(fleet.push_in_vain(&workflow("", &[&shell("a", "true", "")]), &[]).contains("allow.programs"));
    let steps = [
        "gate: { type: wait, files: [out/go], settle: 0s }",
        "copy: { type: flow, after: gate, processors: { rows: { type: file_in, paths: [rows.txt], follow: false }, \
            keep: { type: file_out, from: rows, path: out/rows.txt } } }",
    ];
    fleet.desk.write("rows.txt", "carried\n");
    fleet.push(&workflow("", &steps), &[]);
    let run = fleet.json(&["on", "gw", "job", "start", "main"]);
    assert!(run["owner"].as_str().unwrap().starts_with("fleet key "), "{run}");

    let echo = workflow("", &["say: { type: program, program: /bin/echo, args: [hello] }"]);
    fleet.push(&echo, &[]);
    device.stop().write("out/go", "");
    fleet.start(&mut device, &[]);
    wait_for_run(&device, 1, "succeeded");
    assert_eq!(device.read("out/rows.txt"), "carried\n");

    fleet.desk.write("once.yaml", &echo);
    let run = fleet.json(&["on", "gw", "job", "run", "once.yaml"]);
    assert_eq!((states(&run).as_str(), &run["id"]), ("succeeded: say=succeeded", &json!(2)));
    fleet.desk.write("once.yaml", workflow("", &[&shell("a", "true", "")]));
    let refused = fleet.cli(&["on", "gw", "job", "submit", "once.yaml"]);
    assert!(refused.code == Some(2) && refused.stderr.contains("allow.programs"), "{refused:?}");
}

#[test]
fn a_failed_run_shows_in_the_list_of_devices_while_the_flow_has_its_workflow() {
    let fleet = Fleet::new();
    let _device = fleet.started_with("gw", "allow: { programs: [/bin/false] }");
    let flow = workflow("", &["a: { type: program, program: /bin/false }"]);
    fleet.push(&flow, &[]);
    fleet.json_ending(1, &["on", "gw", "job", "start", "main", "--wait"]);
    let health = fleet.listed("gw")["health"].clone();
    assert!(health["ok"] == false && health["problems"].to_string().contains("main: run 1 failed"), "{health}");
    fleet.push(&flow.replace("main:", "other:"), &[]);
    assert_eq!(fleet.listed("gw")["health"]["ok"], true);
}
