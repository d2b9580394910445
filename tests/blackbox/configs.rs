//! The examples in configs/.

use std::fs;
use std::path::Path;

use crate::support::{Agent, wait_until};

fn folder() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/configs"))
}

fn example(name: &str) -> String {
    fs::read_to_string(folder().join(name)).unwrap()
}

#[test]
fn every_example_passes_check_without_a_warning() {
    let names = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let flows: Vec<_> =
        names.filter(|name| name.ends_with(".yaml") && !name.ends_with(".test.yaml") && name != "agent.yaml").collect();
    assert!(flows.len() >= 5);
    for name in flows {
        let agent = Agent::new(&example(&name));
        agent.write("agent.yaml", example("agent.yaml"));
        let output = agent
            .command(&["check", "flow.yaml"])
            .envs(["HQ_HOST", "AWS_IOT_HOST", "NIFI_HOST", "THING_NAME"].map(|name| (name, "127.0.0.1")))
            .output()
            .unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && !said.contains("warning:"), "{name}: {said}");
    }
}

#[test]
fn the_first_flow_prints_the_warm_readings_and_ends() {
    let lines = Agent::new(&example("first.yaml")).run_job().lines("stdout");
    assert_eq!(lines.len(), 5);
    assert_eq!(lines[0], r#"{"device":"pump-1","temp":21,"site":"north","temp_f":69.8}"#);
}

#[test]
fn the_drop_folder_passes_each_row_of_overlapping_exports_once() {
    let mut agent = Agent::new(&example("csv-drop-folder.yaml"));
    agent.write("inbox/monday.csv", "\u{feff}Meters;\r\nid;kwh\r\n007;12,5\r\n");
    agent.start();
    wait_until("the first file is moved", || agent.path("done/monday.csv").exists());
    agent.write("inbox/tuesday.csv", "id,kwh\n007,12.5\n008,3\n");
    wait_until("its new row is out", || agent.read("out/rows.jsonl").contains("008"));
    assert_eq!(agent.stop().lines("out/rows.jsonl"), [r#"{"id":"007","kwh":12.5}"#, r#"{"id":"008","kwh":3}"#]);
}

#[test]
fn the_log_example_reads_what_dpkg_writes() {
    let flow = example("logs-to-mqtt.yaml").replace("[/var/log/dpkg.log]", "[dpkg.log], follow: false");
    let mut agent =
        Agent::new(&format!("{}  show: {{ type: stdout, from: entry }}", &flow[..flow.find("  hq:").unwrap()]));
    agent.write(
        "dpkg.log",
        "2027-01-02 10:00:00 startup packages remove\n2027-01-02 10:00:01 upgrade jq:armhf 1.9 1.10\n",
    );
    let entry = r#"{"time":"2027-01-02 10:00:01","action":"upgrade","package":"jq:armhf","old":"1.9","new":"1.10"}"#;
    assert_eq!(agent.run_job().lines("stdout"), [entry]);
    assert!(agent.dead_letters().is_empty());
}
