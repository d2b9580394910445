//! What happened to a record, and sending it again.

use serde_json::{Value, json};

use crate::support::{Agent, Mosquitto, wait_for, wait_until};

const SPLIT_AND_ROUTE: &str = "processors:
  lines: { type: file_in, paths: [in.txt] }
  lists: { type: parse, from: lines, format: json }
  items: { type: split, from: lists }
  level: { type: route, from: items, routes: { hot: temp > 30, cold: temp <= 30 } }
  alarm: { type: file_out, from: level.hot, path: hot.txt }
  tagged: { type: set, from: level.cold, attributes: { room: room } }
  plain: { type: file_out, from: tagged, path: cold.txt }";

const READINGS: &str = r#"[{"temp":35,"room":"a"},{"temp":20,"room":"b"},{"temp":21,"room":"c"}]
"#;

fn search(agent: &Agent, filter: &[&str]) -> Vec<Value> {
    agent.json(&[&["provenance", "search"], filter].concat()).as_array().unwrap().clone()
}

fn id_of(agent: &Agent, filter: &[&str]) -> String {
    wait_for("the event is there", || search(agent, filter).pop())["id"].as_str().unwrap().into()
}

fn story(events: &Value) -> Vec<String> {
    let tell = |event: &Value| format!("{} {}", event["kind"].as_str().unwrap(), event["processor"].as_str().unwrap());
    events.as_array().unwrap().iter().map(tell).collect()
}

fn fed(flow: &str, input: &str) -> Agent {
    let mut agent = Agent::new(flow);
    agent.write("in.txt", input);
    agent.start().wait_until_running();
    agent
}

fn all_sent() -> Agent {
    let agent = fed(SPLIT_AND_ROUTE, READINGS);
    wait_until("all three are sent", || search(&agent, &["--kind", "send"]).len() == 3);
    agent
}

#[test]
fn a_record_that_was_split_routed_and_sent_has_its_whole_lineage_after_a_kill() {
    let mut agent = fed(SPLIT_AND_ROUTE, READINGS);
    wait_until("it is written", || agent.lines("hot.txt").len() == 1);
    agent.kill().start().wait_until_running();
    let id = id_of(&agent, &["--kind", "send", "--when", "temp == 35"]);
    agent.kill();
    let records = &agent.json(&["provenance", "lineage", &id])["records"];
    assert_eq!(story(&records[0]["events"]), ["fork items", "route level", "send alarm"]);
    assert_eq!(story(&records[1]["events"]), ["receive lines", "modify lists"]);
    assert_eq!([&records[0]["parents"][0], &records[1]["child_count"]], [&records[1]["id"], &json!(3)]);
    assert_eq!(records[0]["events"][1]["detail"], "hot");
    let drawn = agent.cli(&["provenance", "lineage", records[1]["id"].as_str().unwrap()]).stdout;
    assert_eq!((drawn.matches("├─ ").count(), drawn.matches("└─ ").count()), (2, 1), "{drawn}");
}

#[test]
fn a_message_that_was_delivered_unwritten_is_found_shown_and_replayed_and_keeps_its_lineage_through_a_kill() {
    let broker = Mosquitto::start();
    let flow = SPLIT_AND_ROUTE
        .replace("file_in, paths: [in.txt]", &format!("mqtt_in, url: '{}', topics: [in]", broker.url()))
        .replace("file_out, from: level.hot, path: hot.txt", "mqtt_out, from: level.hot, topic: hot, url: URL")
        .replace("URL", &format!("'{}'", broker.url()));
    let (mut agent, mut cloud) = (fed(&flow, ""), broker.watch("hot"));
    let is_up = |name: &&str| agent.processor(name)["name"] == *name && agent.processor(name)["problem"].is_null();
    wait_until("both ends are up", || ["lines", "alarm"].iter().all(is_up));
    broker.peer().publish("in", r#"[{"temp":35},{"temp":36}]"#);
    let sent = cloud.lines(2);
    let id = id_of(&agent, &["--kind", "send", "--when", "temp == 35", "--attr", "topic=in"]);
    assert_eq!(agent.json(&["provenance", "show", &id])["record"]["content"], json!({ "temp": 35 }));
    agent.json(&["provenance", "replay", &id]);
    assert_eq!(cloud.lines(1), sent[..1]);
    let records = &agent.kill().json(&["provenance", "lineage", &id])["records"];
    assert_eq!(story(&records[0]["events"]), ["fork items", "route level", "send alarm"]);
    assert_eq!(story(&records[1]["events"]), ["receive lines", "modify lists"]);
}

#[test]
fn events_are_found_by_id_time_processor_kind_attribute_and_content() {
    let agent = all_sent();
    let found = |filter: &[&str]| story(&search(&agent, filter).into());
    assert_eq!(found(&["--processor", "alarm"]), ["send alarm"]);
    assert_eq!(found(&["--kind", "receive,route", "--detail", "hot"]), ["route level"]);
    assert_eq!(found(&["--attr", "room=b"]), ["send plain", "modify tagged", "route level", "fork items"]);
    assert_eq!(found(&["--when", "temp > 20", "--kind", "send"]).len(), 2);
    assert_eq!(found(&[&id_of(&agent, &["--kind", "receive"])]), ["fork items", "modify lists", "receive lines"]);
    assert_eq!((found(&["--since", "1h"]).len(), found(&["--until", "1h"]).len()), (13, 0));
    let shown = agent.json(&["provenance", "show", &id_of(&agent, &["--attr", "room=c"])]);
    assert_eq!(shown["record"]["content"], json!({ "temp": 21, "room": "c" }));
    assert_eq!([&shown["record"]["attributes"]["room"], &shown["queue"]], ["c", "plain"]);
}

#[test]
fn a_wrong_search_says_what_is_wrong() {
    let agent = fed(SPLIT_AND_ROUTE, "");
    for (call, cause) in [
        (&["search", "nonsense"][..], "is no record id"),
        (&["search", "--since", "yesterdayish"], "is no time"),
        (&["search", "--since", "1m", "--until", "1h"], "is not before"),
        (&["search", "--attr", "room"], "topic=sensors/a"),
        (&["search", "--when", "temp >"], "does not parse"),
        (&["search", "--kind", "sent"], "expected one of"),
        (&["show", "1-1"], "nothing is known"),
        (&["replay"], "say which records"),
    ] {
        let ran = agent.cli(&[&["provenance"], call].concat());
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{call:?}: {ran:?}");
    }
}

#[test]
fn what_was_sent_is_replayed_in_order_to_the_same_sinks_under_new_ids() {
    let agent = all_sent();
    let asked = agent.cli(&["provenance", "replay", "--since", "1h"]);
    assert!(asked.code == Some(2) && asked.stderr.contains("would send 3 records"), "{asked:?}");
    let replayed = agent.json(&["provenance", "replay", "--since", "1h", "--yes"]);
    wait_until("they are sent again", || search(&agent, &["--kind", "send"]).len() == 6);
    let cold = agent.lines("cold.txt");
    assert_eq!((replayed["records"].as_u64(), agent.lines("hot.txt").len(), &cold[..2]), (Some(3), 2, &cold[2..]));
    let records = &agent.json(&["provenance", "lineage", replayed["ids"][0].as_str().unwrap()])["records"];
    assert_eq!([&records[0]["events"][0]["kind"], &records[1]["events"][0]["kind"]], ["replay", "fork"]);
}

#[test]
fn one_record_is_replayed_to_another_processor_while_the_agent_is_stopped() {
    let mut agent = all_sent();
    let id = id_of(&agent, &["--processor", "alarm"]);
    assert_eq!(agent.cli(&["provenance", "replay", &id, "--to", "plane"]).code, Some(2));
    agent.stop().json(&["provenance", "replay", &id, "--to", "plain"]);
    agent.start();
    wait_until("it is written", || agent.lines("cold.txt").last() == agent.lines("hot.txt").first());
}

#[test]
fn a_waiting_record_and_a_dead_letter_are_shown_and_not_replayed() {
    let agent = fed(SPLIT_AND_ROUTE, "");
    agent.json(&["stop", "alarm"]);
    agent.append("in.txt", format!("{READINGS}oops \x1b[2J\n"));
    let waiting = id_of(&agent, &["--when", "temp == 35"]);
    assert_eq!(agent.json(&["provenance", "lineage", &waiting])["records"][0]["waiting_in"], "alarm");
    let dead = agent.cli(&["provenance", "show", &id_of(&agent, &["--detail", "failure"])]).stdout;
    assert!(dead.contains("waiting in  dead_letters") && dead.contains("oops") && !dead.contains('\x1b'), "{dead}");
    wait_until("the others are sent", || search(&agent, &["--kind", "send"]).len() == 2);
    let replayed = agent.json(&["provenance", "replay", "--kind", "route", "--yes"]);
    assert_eq!((replayed["records"].as_u64(), replayed["left"].as_object().unwrap().len()), (Some(2), 2));
}

#[test]
fn a_large_record_is_replayed_from_its_file() {
    let flow = "processors:
  files: { type: file_in, paths: [in.txt], format: whole, follow: false }
  copy: { type: file_out, from: files, path: out.txt }";
    let (mut agent, content) = (Agent::new(flow), "0123456789".repeat(300_000));
    agent.write("in.txt", &content);
    let id = id_of(agent.run_job(), &["--kind", "send"]);
    assert!(agent.json(&["provenance", "show", &id])["content_start"].as_str().unwrap().starts_with("0123"));
    agent.json(&["provenance", "replay", &id]);
    assert!(agent.run_job().lines("out.txt") == [content.as_str(); 2]);
}

#[test]
fn with_provenance_off_records_flow_and_no_event_is_kept() {
    let mut agent = Agent::new(SPLIT_AND_ROUTE);
    agent.write("agent.yaml", "provenance: off");
    agent.write("in.txt", READINGS);
    agent.start();
    wait_until("they are written", || agent.lines("cold.txt").len() == 2);
    assert!(agent.cli(&["provenance", "search"]).stderr.contains("provenance is off"));
    agent.stop().write("agent.yaml", "provenance: on");
    assert!(search(&agent, &[]).is_empty());
}

#[test]
fn while_searches_run_the_flow_goes_on_and_the_log_stays_within_its_limit() {
    const ROUNDS: usize = 12;
    const LINES: usize = 2500;
    /// An eighth of the default reserve, twice.
    const LOG_LIMIT: u64 = 4 << 20;
    let flow = "processors:
  lines: { type: file_in, paths: [in.txt] }
  copy: { type: file_out, from: lines, path: out.txt }";
    let (agent, mut largest_log) = (fed(flow, ""), 0);
    let line = |_| std::iter::repeat_with(fastrand::alphanumeric).take(150).chain(['\n']).collect::<String>();
    for round in 1..=ROUNDS {
        let mut command = agent.command(&["provenance", "search", "--when", "'no such text' in this"]);
        let mut searches = [(); 3].map(|()| command.stdout(std::process::Stdio::null()).spawn().unwrap());
        (0..5).for_each(|_| agent.append("in.txt", (0..LINES / 5).map(line).collect::<String>().repeat(3)));
        wait_until("it is delivered", || {
            largest_log = largest_log.max(agent.path("data/queues.db-wal").metadata().map_or(0, |log| log.len()));
            agent.path("out.txt").metadata().is_ok_and(|out| out.len() == (round * LINES * 3 * 151) as u64)
        });
        assert!(searches.iter_mut().all(|search| search.wait().unwrap().success()));
    }
    let stored = agent.status()["storage"]["used_bytes"].as_u64().unwrap();
    assert!(largest_log <= LOG_LIMIT && stored > 2 * LOG_LIMIT, "{largest_log} of {stored}");
}
