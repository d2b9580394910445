//! Runs of workflows, over HTTP and in the console.

use serde_json::{Value, json};

use super::{ADMIN, FLOW, READER, Site};
use crate::support::browser::Browser;
use crate::support::curl;
use crate::workflows::{shell, states, wait_for_run, workflow};

const OTHER: &str = "other-0123456789abcdef";

#[test]
fn a_run_belongs_to_its_token_and_a_submitted_file_is_held_to_allow() {
    let mut site = Site::start(&workflow("", &[&shell("own", "true", "")]), "allow: { programs: [/bin/echo] }");
    let settings =
        site.agent.read("agent.yaml").replace("wall:", &format!("bo: {{ token: {OTHER}, role: admin }}, wall:"));
    site.agent.stop().write("agent.yaml", settings);
    site.agent.start_with(&[("SECRET", "hunter2-hunter2")]);
    crate::support::wait_until("it is healthy", || site.call("", "GET /healthz", "").status == 200);
    let echo = workflow(
        "params: { word: hello }",
        &["say: { type: program, program: /bin/echo, args: ['{{ params.word }}'] }"],
    );

    let created = site.post("jobs", json!({ "text": echo, "params": { "word": "hi" }, "hold": true }).to_string());
    let run: Value = serde_json::from_str(&created.body).unwrap();
    assert_eq!((created.status, &run["id"], &run["owner"]), (201, &json!(1), &json!("token ana")));
    site.call(OTHER, "POST /api/v1/jobs/1/kill", "").is(403, "belongs to token ana");
    site.call(READER, "POST /api/v1/jobs", "{}").is(403, "read-only");
    site.post("jobs/7/kill", "").is(404, "there is no run 7");
    site.post("jobs/1/start", "").is(200, "running");
    wait_for_run(&site.agent, 1, "succeeded");
    assert_eq!(site.get("jobs/1")["steps"][0]["outputs"]["stdout"], "hi");
    assert_eq!(site.get("jobs/1/logs?after=1")["lines"][0]["text"], "hi");

    let options = ["-H", &format!("Authorization: Bearer {ADMIN}"), "-H", "Content-Type: application/yaml"];
    curl("POST", &format!("{}/api/v1/jobs", site.url), &options, echo.as_bytes()).is(201, r#""id":2"#);
    site.post("jobs/dry-run", json!({ "text": echo }).to_string()).is(200, r#"/bin/echo \"hello\""#);
    let copy = "a: { type: flow, processors: { g: { type: generate, count: 1 }, o: { type: file_out, from: g, path: 'x/${params.name}' } } }";
    for (step, cause) in [
        (&*shell("a", "true", ""), "allow.programs"),
        ("a: { type: program, program: /bin/echo, args: ['${SECRET}'] }", "allow.env"),
        ("a: { type: program, program: /bin/echo, env: { A: b } }", "environment"),
        ("a: { type: wait, files: [in.txt] }", "allow.files"),
        ("a: { type: sql, url: 'sqlite://x.db', query: SELECT 1 }", "allow.files"),
        (&copy.replace("${params.name}", "y"), "allow.files"),
    ] {
        site.post("jobs", json!({ "text": workflow("", &[step]) }).to_string()).is(400, cause);
        site.call(ADMIN, "PUT /api/v1/flow", workflow("", &[step])).is(400, cause);
    }
    let filled_in = workflow("params: { name: y }", &[copy]);
    site.call(ADMIN, "PUT /api/v1/flow", &filled_in).is(400, "takes values from its run");
    site.post("jobs", json!({ "text": filled_in }).to_string()).is(201, r#""id":3"#);
    assert!(wait_for_run(&site.agent, 3, "failed")["error"].as_str().unwrap().contains("allow.files"));

    site.post("jobs", r#"{"workflow": "main"}"#).is(201, r#""id":4"#);
    assert_eq!(states(&wait_for_run(&site.agent, 4, "succeeded")), "succeeded: own=succeeded");
    assert!(site.get("openapi.json")["paths"]["/api/v1/jobs"]["post"]["responses"]["201"].is_object());
}

#[test]
fn the_console_draws_a_run_with_each_steps_state_and_time() {
    let steps = [
        &*shell("fetch", "echo '<b id=injected>'", ""),
        &shell("pack", "true", "after: fetch"),
        &shell("count", "echo 7", "after: fetch"),
        "size: { type: decision, after: [pack, count], routes: { large: steps.count.json > 5 } }",
        &shell("upload", "cat mended", "after: size.large"),
        &shell("note", "true", "after: size.otherwise"),
        &shell("alarm", "true", "after: failure"),
    ];
    let (site, browser) = (Site::start(&(workflow("", &steps) + FLOW), ""), Browser::open(1360, 860));
    browser.go(&format!("{}/#token={ADMIN}", site.url));
    browser.click("nav a", "Jobs");
    browser.click("td button", "Start");
    browser.sees(".box.failing", "uploadprogramfailed");
    browser.sees(".box", "alarmprogramsucceeded");
    browser.sees(".box", "noteprogramskipped");
    browser.sees("pre", "fetch: <b id=injected>");
    assert_eq!(browser.evaluate(r"/\ds$/.test(document.querySelector('.box').textContent)"), true);
    browser.inspect("job");
    site.agent.write("mended", "at last");
    browser.click("button", "Rerun");
    browser.click(".box", "attempt 2succeeded");
    browser.sees("dd", "at last");
    browser.click("nav a", "Jobs");
    browser.sees("tr", "Run 1mainsucceededtoken ana");
    browser.inspect("jobs");
}

#[test]
fn a_failed_run_shows_in_the_status_and_the_metrics_until_one_succeeds() {
    let site = Site::start(&workflow("", &[&shell("a", "cat mended", "")]), "");
    let metric = |name: &str| {
        let (page, start) =
            (site.call(READER, "GET /metrics", "").body, format!("weirgate_workflow_{name}{{workflow=\"main\"}} "));
        page.lines().find_map(|line| line.strip_prefix(&start)?.parse::<u64>().ok()).unwrap()
    };
    let metrics = || ["failing", "runs_failed_total", "runs_unfinished"].map(metric);
    assert_eq!(site.agent.cli(&["job", "start", "main", "--wait"]).code, Some(1));
    assert!(site.agent.cli(&["status"]).stdout.contains("workflow main: run 1 failed"));
    assert_eq!((metrics(), metric("last_success_timestamp_seconds")), ([1, 1, 0], 0));

    site.agent.write("mended", "");
    site.agent.json(&["job", "start", "main", "--wait"]);
    site.agent.json(&["job", "submit", "flow.yaml", "--hold"]);
    assert!(!site.agent.cli(&["status"]).stdout.contains("workflow main"));
    assert!(metrics() == [0, 1, 1] && metric("last_success_timestamp_seconds") > 0);
}
