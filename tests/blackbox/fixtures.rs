//! What earlier builds have stored or sent, which every later one must open.
//!
//! `ADD_FIXTURE=1 cargo test --test blackbox fixtures` adds a folder to `tests/fixtures`. None is ever changed.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};
use weirgate::core::settings::SourceFile;
use weirgate::parsers::Bundle;

use crate::support::{Agent, MockBroker, Packet, Packets, Publish, free_port, message, retained, wait_until};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Each format, and the file whose `VERSION` or `FORMAT` it has.
const FORMATS: [(&str, &str); 12] = [
    ("store", "actors/store/src/format.rs"),
    ("run", "actors/engine/src/run/mod.rs"),
    ("file_in", "actors/processors/src/sources/file_in/stored.rs"),
    ("generate", "actors/processors/src/sources/generate.rs"),
    ("mqtt_in", "actors/mqtt/src/mqtt_in/stored.rs"),
    ("sql_in", "actors/sql/src/sql_in/lane.rs"),
    ("dedupe", "actors/processors/src/transforms/dedupe/memory.rs"),
    ("keyed", "actors/processors/src/transforms/stateful/rule.rs"),
    ("envelope_marks", "actors/mqtt/src/envelope/marks.rs"),
    ("envelope", "actors/mqtt/src/envelope/format.rs"),
    ("workflow_run", "agent/src/workflows/runner/archive.rs"),
    ("bundle", "agent/src/fleet/bundle.rs"),
];
const FIRST_LINES: &str = "{\"name\":\"a\",\"v\":10,\"ts\":1700000000}\nnot JSON\n";
const LATER_LINES: &str = r#"{"name":"b","v":10.25,"ts":1700000001}
{"name":"c","v":10.5,"ts":1700000011}
{"name":"d","v":10.75,"ts":1700000012}
"#;
const SEALED: [&str; 2] = ["one in an envelope", "two in an envelope"];
const BUNDLED_FLOW: &str = r#"processors:
  one: { type: generate, count: 1, content: '{"device":"007"}' }
  parsed: { type: parse, from: one, format: json }
  placed: { type: lookup, from: parsed, table: rooms.csv, key: device }
  out: { type: file_out, from: placed, path: out }
"#;

static FIXTURES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let all = || (1..).map(|number| PathBuf::from(format!("{ROOT}/tests/fixtures/{number}")));
    if std::env::var_os("ADD_FIXTURE").is_some() {
        add(&all().find(|folder| !folder.exists()).unwrap());
    }
    all().take_while(|folder| folder.exists()).collect()
});

fn current_versions() -> impl Iterator<Item = (&'static str, u32)> {
    FORMATS.into_iter().map(|(format, file)| {
        let source = fs::read_to_string(Path::new(ROOT).join(file)).unwrap();
        let line = source.lines().find(|line| line.contains("const VERSION:") || line.contains("const FORMAT:"));
        (format, line.unwrap().rsplit(' ').next().unwrap().trim_end_matches(';').parse().unwrap())
    })
}

fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        fs::read_dir(from).unwrap().flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    } else {
        fs::copy(from, to).unwrap();
    }
}

/// The inputs as they were when the fixture was made.
fn agent_with_inputs(flow: &Path) -> Agent {
    let agent = Agent::new(&fs::read_to_string(flow).unwrap());
    agent.write("lines", FIRST_LINES);
    let database = rusqlite::Connection::open(agent.path("rows.db")).unwrap();
    database.execute_batch("CREATE TABLE readings (id INTEGER PRIMARY KEY); INSERT INTO readings VALUES (1)").unwrap();
    agent
}

/// Starts the agent, and sends it these messages.
fn start(agent: &mut Agent, messages: impl IntoIterator<Item = Publish>) -> Packets {
    let (broker, nowhere) = (MockBroker::new(), format!("mqtt://127.0.0.1:{}", free_port()));
    agent.start_with(&[("BROKER", &broker.url()), ("NOWHERE", &nowhere)]);
    let mut packets = broker.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    (1..).zip(messages).for_each(|(pkid, publish)| packets.send(Packet::Publish(Publish { pkid, ..publish })));
    packets
}

fn export(agent: &Agent, queue: &str) -> Vec<Value> {
    let essence = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap();
        let content = [&record["content"], &record["content_base64"]].into_iter().find(|it| !it.is_null()).unwrap();
        let (text, mut checksum) = (content.to_string(), flate2::Crc::new());
        checksum.update(text.as_bytes());
        let content = if text.len() > 1000 { json!([text.len(), checksum.sum()]) } else { content.clone() };
        json!({ "id": record["id"], "time": record["time"], "attributes": record["attributes"], "content": content })
    };
    agent.cli(&["queue", "export", queue]).stdout.lines().map(essence).collect()
}

/// Reads all that the data folder holds, and then runs on from it: what comes out depends on every stored state.
fn open(fixture: &Path, wait_for_results: impl Fn(&Agent)) -> Value {
    let mut agent = agent_with_inputs(&fixture.join("flow.yaml"));
    copy(&fixture.join("data"), &agent.path("data"));
    let (queued, dead) = (export(&agent, "out"), export(&agent, "dead_letters"));
    let history = agent.json(&["provenance", "search", dead[0]["id"].as_str().unwrap()]);
    let events = history.as_array().unwrap().iter().map(|it| json!([it["time"], it["kind"], it["processor"]]));
    let run = agent.json(&["job", "show", "1"]);
    let steps = run["steps"].as_array().unwrap().iter().map(|it| json!([it["name"], it["state"], it["outputs"]]));

    agent.append("lines", LATER_LINES);
    rusqlite::Connection::open(agent.path("rows.db")).unwrap().execute("INSERT INTO readings VALUES (2)", []).unwrap();
    let repeated = message("up/gw", fs::read(fixture.join("envelope")).unwrap());
    let _broker = start(&mut agent, [repeated, message("up/plain", "after the repeated envelope")]);
    for name in ["dedupe", "deadband", "sample", "latest", "alarm", "merge", "window"] {
        wait_until("the later lines are through", || agent.processor(name)["records_in"].as_u64() >= Some(3));
    }
    wait_for_results(&agent);
    let status = agent.stop().status();
    assert!(status["storage"]["damage"] == json!([]) && !agent.log().contains("cannot be"), "{}", agent.log());
    let mut results = Vec::from_iter(export(&agent, "out").drain(queued.len()..).map(|it| it["content"].to_string()));
    results.sort();
    let run = json!([run["state"], run["params"], Vec::from_iter(steps)]);
    json!({ "workflow_run": run, "queued": queued, "dead_letters": dead, "provenance": Vec::from_iter(events), "results": results })
}

fn add(fixture: &Path) {
    // Never in CI, and what it records is read before it is committed.
    let let_it_finish = |_: &Agent| std::thread::sleep(Duration::from_secs(10));
    fs::create_dir(fixture).unwrap();
    let write = |name: &str, content: &[u8]| fs::write(fixture.join(name), content).unwrap();
    write("versions", String::from_iter(current_versions().map(|(name, it)| format!("{name} {it}\n"))).as_bytes());
    copy(&fixture.with_file_name("flow.yaml"), &fixture.join("flow.yaml"));

    let operator = Agent::new(BUNDLED_FLOW);
    operator.write("rooms.csv", "device,room\n007,hall\n");
    write("bundle", &Bundle::pack(&SourceFile::read(&operator.path("flow.yaml")).unwrap()).unwrap().to_bytes());

    let broker = MockBroker::new();
    let mut gateway = Agent::new(&format!(
        "processors:
           lines: {{ type: file_in, paths: [lines] }}
           out: {{ type: mqtt_out, from: lines, url: '{}', topic: up/gw, envelope: true }}",
        broker.url()
    ));
    gateway.write("lines", SEALED.join("\n") + "\n");
    gateway.start();
    let mut uplink = broker.welcome(false, &[]);
    let grant = uplink.suback(1);
    uplink.send_bytes(&grant);
    let envelope = uplink.next_publish().payload;
    write("envelope", &envelope);

    let mut agent = agent_with_inputs(&fixture.join("flow.yaml"));
    agent.write("large", "too large to stay in its record\n".repeat(8200));
    let _broker = start(&mut agent, [retained("up/state", "retained"), message("up/gw", envelope)]);
    agent.json(&["job", "start", "greet"]);
    let_it_finish(&agent);
    fs::remove_file(agent.stop().path("data/reserve")).unwrap();
    copy(&agent.path("data"), &fixture.join("data"));
    write("expected.json", format!("{:#}\n", open(fixture, let_it_finish)).as_bytes());
}

#[test]
fn every_version_of_every_format_has_a_fixture() {
    let kept = String::from_iter(FIXTURES.iter().map(|it| fs::read_to_string(it.join("versions")).unwrap()));
    for (format, current) in current_versions() {
        for version in (1..=current).map(|version| format!("{format} {version}")) {
            assert!(kept.lines().any(|line| line == version), "{version} has no fixture; see docs/testing.md");
        }
    }
}

#[test]
fn every_data_folder_is_read_whole_and_its_flow_goes_on_where_it_was() {
    for fixture in FIXTURES.iter() {
        let expected: Value = serde_json::from_slice(&fs::read(fixture.join("expected.json")).unwrap()).unwrap();
        let records = ["queued", "results"].iter().map(|part| expected[part].as_array().unwrap().len() as u64).sum();
        let opened = open(fixture, |agent| wait_until("all results are there", || agent.queued("out") >= records));
        assert_eq!(opened, expected, "{}", fixture.display());
    }
}

#[test]
fn every_envelope_is_unpacked() {
    for fixture in FIXTURES.iter() {
        let mut agent = Agent::new(
            "processors:
               messages: { type: mqtt_in, url: '${BROKER}', topics: ['up/#'] }
               out: { type: file_out, from: messages, path: out }",
        );
        let _broker = start(&mut agent, [message("up/gw", fs::read(fixture.join("envelope")).unwrap())]);
        wait_until("its records are out", || agent.lines("out") == SEALED);
    }
}

#[test]
fn every_bundle_holds_a_flow_that_runs_with_its_files() {
    for fixture in FIXTURES.iter() {
        let bundle = Bundle::from_bytes(&fs::read(fixture.join("bundle")).unwrap()).unwrap();
        let mut agent = Agent::new(&bundle.flow);
        bundle.file_names().for_each(|name| agent.write(name, bundle.file(name).unwrap()));
        assert_eq!(agent.run_job().lines("out"), [r#"{"device":"007","room":"hall"}"#]);
    }
}
