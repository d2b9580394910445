//! What the routes do.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use super::{ADMIN, FLOW, READER, Site};
use crate::support::{program, wait_for, wait_until};

fn count(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

#[test]
fn promtool_accepts_the_metrics_and_they_count_what_happened() {
    let site = Site::start(FLOW, "");
    site.agent.append("in.txt", "{\"temp\":1}\n\n{\"temp\":2}\noops\n");
    let metrics = wait_for("both are delivered", || {
        let delivered = "weirgate_processor_records_out_total{processor=\"plain\",type=\"file_out\"} 2\n";
        Some(site.call(READER, "GET /metrics", "").body).filter(|metrics| metrics.contains(delivered))
    });
    assert!(metrics.contains("weirgate_queue_records{queue=\"dead_letters\"} 1\n"), "{metrics}");
    assert!(metrics.contains("{processor=\"lines\",event=\"empty_lines\"} 1\n"), "{metrics}");
    site.agent.write("metrics", metrics);
    let mut promtool = Command::new(program("promtool"));
    let checked = promtool.args(["check", "metrics"]).stdin(File::open(site.agent.path("metrics")).unwrap());
    let checked = checked.output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
}

#[test]
fn a_flow_is_validated_then_applied_and_each_change_is_audited_with_who_made_it() {
    let mut site = Site::start(FLOW, "");
    let finding = &site.post("flow/validate", FLOW.replace("from: reading", "from: readin")).json()["findings"][0];
    assert_eq!([&finding["line"], &finding["column"]], [4, 31]);
    let utf_16 = format!("\u{feff}{}", FLOW.replace("30", "10").replace('\n', "\r\n"));
    let utf_16: Vec<_> = utf_16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(site.call(ADMIN, "PUT /api/v1/flow", utf_16).json()["changed"], json!({ "level": ["routes"] }));
    assert_eq!(site.post("processors/alarm/stop", "").json(), json!(["alarm"]));
    site.agent.append("in.txt", "{\"temp\":20}\n");
    wait_until("it waits", || count(&site.get("queues/alarm")["records"]) == 1);
    site.agent.json(&["start", "alarm"]);
    site.post("processors/alarn/start", "").is(404, "did you mean `alarm`");
    let audit = site.get("audit");
    assert_eq!(audit, site.agent.kill().json(&["audit"]));
    let for_people = site.agent.cli(&["audit"]).stdout;
    assert!(for_people.contains(": processor start (processor: alarn)\n  FAILED: there is no"), "{for_people}");
    assert!(!for_people.contains("{\""), "{for_people}");
    let tell = |it: &Value| format!("{} {} {}", it["who"], it["what"].as_str().unwrap(), it["succeeded"]);
    let told: Vec<_> = audit.as_array().unwrap().iter().map(tell).collect();
    assert_eq!(told.len(), 4, "{told:?}");
    assert_eq!(told[0], r#""token ana from 127.0.0.1" {"command":"processor_start","processor":"alarn"} false"#);
    assert!(told[1].starts_with("\"local user ") && told[3].contains("flow_apply") && !told[3].contains("in.txt"));
}

#[test]
fn dead_letters_are_listed_retried_and_purged_and_never_purged_by_mistake() {
    let site = Site::start(FLOW, "");
    site.agent.append("in.txt", "a\nb\nc\n{\"id\":9007199254740993}\n");
    wait_until("all are dead letters", || site.agent.queued("dead_letters") == 4);
    let first = site.get("dead-letters?limit=2&failed_in=reading");
    let rest = site.get(&format!("dead-letters?from={}", first["next"]));
    assert_eq!(
        [&rest["records"][0]["content"], &rest["records"][1]["content"]["id"]],
        [&json!("c"), &json!(9007199254740993_u64)]
    );
    site.post("dead-letters/purge", "").is(400, "every record");
    site.post("dead-letters/purge", r#"{"all": true, "failedIn": "x"}"#).is(400, "did you mean `failed_in`");
    site.post("dead-letters/purge?reason=x", r#"{"all": true}"#).is(400, "JSON body");
    assert_eq!(
        site.post("dead-letters/purge", json!({ "id": [first["records"][0]["id"]] }).to_string()).json()["records"],
        1
    );
    assert_eq!(site.post("dead-letters/retry", r#"{"reason": "JSON", "to": "plain"}"#).json()["records"], 2);
    wait_until("they are written", || site.agent.lines("mild.txt") == ["b", "c"]);
    assert_eq!(site.get("queues").as_array().unwrap().iter().map(|it| it["records"].as_u64().unwrap()).max(), Some(1));
}

#[test]
fn a_record_is_tapped_found_followed_and_replayed() {
    let site = Site::start(FLOW, "");
    let tap = site.get("tap/level.hot")["tap"].take();
    site.agent.append("in.txt", "{\"temp\":20}\n{\"temp\":40}\n");
    let tapped = wait_for("it passes", || site.get(&format!("tap/level.hot?tap={tap}"))["records"].get(0).cloned());
    let id = tapped["record"]["id"].as_str().unwrap();
    let search = "provenance?kind=send&kind=receive&when=temp+%3E+30&since=5m&attr=file%3Din.txt";
    wait_until("it was sent", || count(&site.get(search)["events"]) == 2);
    assert_eq!(site.get(&search.replace("send&kind=", "send,")), site.get(search));
    let page = site.get(&format!("{search}&limit=1"));
    let older = site.get(&format!("{search}&after={}", page["next"].as_str().unwrap()));
    assert_eq!(
        [&page["events"][0]["kind"], &older["events"][0]["kind"], &older["events"][0]["id"]],
        ["send", "receive", id]
    );
    assert_eq!(site.get(&format!("provenance/{id}"))["record"]["content"], json!({ "temp": 40 }));
    assert_eq!(site.post("provenance/replay", r#"{"since": "5m", "dry_run": true}"#).json()["records"], 2);
    let replayed = site.post("provenance/replay", json!({ "id": [id] }).to_string()).json();
    wait_until("it is sent again", || site.agent.lines("hot.txt").len() == 2);
    assert_eq!(site.get(&format!("provenance/{id}/lineage"))["records"][0]["children"], replayed["ids"]);
    assert_eq!(site.agent.lines("mild.txt").len(), 1);
}

#[test]
fn a_wrong_request_is_told_what_is_wrong() {
    let site = Site::start(FLOW, "");
    for (operation, body, status, cause) in [
        ("GET /api/v1/provenance?procesor=x", "", 400, "did you mean `processor`"),
        ("GET /api/v1/provenance?limit=many", "", 400, "no whole number"),
        ("GET /api/v1/provenance?since=1m&since=2m", "", 400, "given twice"),
        ("GET /api/v1/provenance?after=x", "", 400, "earlier search"),
        ("GET /api/v1/queues/no%20such%2Fqueue", "", 404, "no queue `no such/queue`"),
        ("GET /api/v1/provenance/1-1", "", 404, "nothing is known"),
        ("GET /api/v1/provenance/1-1/lineage", "", 404, "nothing is known"),
        ("POST /api/v1/provenance/replay", "{", 400, "no JSON object"),
        ("POST /api/v1/provenance/replay", "{}", 400, "say which records"),
        ("PUT /api/v1/flow", "", 400, "unchanged"),
        ("PUT /api/v1/flow", &"#".repeat(1_100_000), 413, "1 MiB"),
        ("DELETE /api/v1/flow", "", 405, "GET, PUT"),
        ("GET /api/v2/status", "", 404, "openapi.json"),
    ] {
        site.call(ADMIN, operation, body).is(status, cause);
    }
    assert_eq!(site.agent.read("flow.yaml"), FLOW);
}
