//! Each kind of step.

use serde_json::{Value, json};

use super::crashes::{has_ended, pid_in};
use super::{foreground, inner, shell, started, states, step, wait_for_run, workflow};
use crate::http::mock::Mock;
use crate::support::{Agent, Mosquitto, Ran, recipe, text, wait_until};

#[test]
fn the_example_uploads_a_days_rows_and_raises_its_alarm_when_it_cannot() {
    let broker = Mosquitto::start();
    let server = Mock::start(|request, _| if request.line.contains("01-05") { "500 Broken" } else { "200 OK" });
    let changes = [
        ("https://${HQ_HOST}", &*server.url),
        ("mqtts://${HQ_HOST}", &broker.url()),
        ("retries: 5\n        retry_delay: 1m", "retries: 1\n        retry_delay: 1ms"),
    ];
    let (agent, mut alarms) = (Agent::new(&recipe("nightly-export.yaml", &changes)), broker.watch("alarms/gw"));
    agent.write("agent.yaml", "id: gw");
    let rows = "CREATE TABLE readings (day TEXT, kwh INT);
        INSERT INTO readings VALUES ('2026-01-01', 1), ('2027-01-04', 2), ('2027-01-04', 3), ('2027-01-05', 4)";
    rusqlite::Connection::open(agent.path("line.db")).unwrap().execute_batch(rows).unwrap();

    let run = foreground(&agent, 0, &["-p", "day=2027-01-04"]);
    assert_eq!((&run["outputs"], &step(&run, "trim")["outputs"]["changed"]), (&json!({ "rows": 2 }), &json!(1)));
    let upload = server.requests(1).remove(0);
    let sent = std::io::read_to_string(flate2::read::GzDecoder::new(&upload.body[..])).unwrap();
    assert_eq!(upload.line, "PUT /exports/gw/2027-01-04.jsonl.gz");
    assert_eq!(sent, "{\"day\":\"2027-01-04\",\"kwh\":2}\n{\"day\":\"2027-01-04\",\"kwh\":3}\n");
    assert_eq!(std::fs::read_dir(agent.path("out")).unwrap().count(), 0);

    let empty = states(&foreground(&agent, 0, &["-p", "day=2027-01-03"]));
    assert!(empty.ends_with("pack=skipped upload=skipped tidy=skipped trim=succeeded alarm=skipped"), "{empty}");

    let failed = foreground(&agent, 1, &["-p", "day=2027-01-05"]);
    assert!(states(&failed).ends_with("upload=failed tidy=blocked trim=blocked alarm=succeeded"), "{failed}");
    let alarm: Value = serde_json::from_str(&text(&alarms.receive().payload)).unwrap();
    assert!(alarm["day"] == "2027-01-05" && alarm["error"].as_str().unwrap().contains("answered 500"), "{alarm}");
    assert_eq!(server.requests(0).len(), 3);
}

#[test]
fn a_value_stays_text_in_a_command_a_statement_an_address_and_a_flow() {
    let server = Mock::start(|_, _| "200 OK");
    let steps = [
        "echo: { type: program, program: /bin/echo, args: ['{{ params.text }}'] }",
        "pack: { type: program, program: /bin/echo, args: ['{{ params.text }}.tgz'] }",
        &shell("script", "echo {{ params.text }}", ""),
        "ask: { type: sql, url: 'sqlite://x.db', query: 'SELECT :text AS said', params: { text: '{{ params.text }}' } }",
        &format!(
            "call: {{ type: http, url: '{}', path: '{{{{ params.text }}}}', json: ['{{{{ params.text }}}}'] }}",
            server.url
        ),
        "copy: { type: flow, processors: { a: { type: generate, count: 1 }, b: { type: file_out, from: a, path: 'o/${params.text}' } } }",
    ];
    let (agent, odd) = (Agent::new(&workflow("params: { text: }", &steps)), "../a'; \"$(touch x)\"");
    agent.write("x.db", "");
    let run = foreground(&agent, 1, &["-p", &format!("text={odd}")]);
    assert_eq!(step(&run, "echo")["outputs"]["stdout"], odd);
    assert_eq!(step(&run, "ask")["outputs"]["row"]["said"], odd);
    let request = server.requests(1).remove(0);
    assert!(request.line.starts_with("POST /..%2Fa%27"), "{request:?}");
    assert_eq!(request.text(), json!([odd]).to_string());
    for name in ["copy", "script"] {
        assert!(step(&run, name)["error"].as_str().unwrap().contains("no plain word"), "{run}");
    }
    for run in [run, foreground(&agent, 1, &["-p", "text=/etc/a"])] {
        assert!(step(&run, "pack")["error"].as_str().unwrap().contains("another folder"), "{run}");
    }
    let run = foreground(&agent, 1, &["-p", "text=--help"]);
    assert!(step(&run, "echo")["error"].as_str().unwrap().contains("pass for an option"), "{run}");
}

#[test]
fn a_time_out_or_a_kill_ends_a_program_with_its_children_and_a_called_workflow() {
    let hang = shell("hang", "sleep 600 & echo $! > pid; wait", "");
    let agent = started(&(workflow("", &["call: { type: workflow, workflow: inner }"]) + &inner(&[&hang])));
    agent.json(&["job", "start", "main"]);
    let child = pid_in(&agent, "pid");
    assert!(agent.cli(&["job", "kill", "2"]).stderr.contains("is a step of run 1"));
    assert_eq!(agent.json(&["job", "kill", "1"])["state"], "killed");
    wait_for_run(&agent, 2, "killed: hang=killed");
    wait_until("the child has ended", || has_ended(&child));

    agent.write(
        "flow.yaml",
        workflow("", &[&shell("hang", "sleep 600", "timeout: 200ms, retries: 1, retry_delay: 1ms")]),
    );
    let run = foreground(&agent, 1, &[]);
    assert_eq!((&run["error"], &step(&run, "hang")["attempts"]), (&json!("hang: it timed out after 200ms"), &json!(2)));
}

#[test]
fn a_talkative_program_has_a_bounded_log_and_no_half_of_an_output() {
    let agent = Agent::new(&workflow("", &[&shell("talk", "seq 30000", "")]));
    assert_eq!(step(&foreground(&agent, 0, &[]), "talk")["outputs"], json!({ "status": 0 }));
    let log = agent.cli(&["job", "logs", "1"]).stdout;
    assert!(log.len() < 20_000 && log.contains("talk: 30000\n") && log.contains("not kept as an output"), "{log}");
}

#[test]
fn a_run_waits_for_its_input_files_and_says_which_never_came() {
    let wait = |keys: &str| format!("input: {{ type: wait, files: [a.csv, 'in/{{{{ params.day }}}}.csv'], {keys} }}");
    let agent = started(&workflow(
        "params: { day: monday }",
        &[&wait("settle: 10ms"), &shell("read", "cat in/*", "after: input")],
    ));
    agent.write("a.csv", "");
    agent.json(&["job", "start", "main"]);
    wait_until("it waits", || agent.cli(&["job", "logs", "1"]).stdout.contains("in/monday.csv"));
    agent.write("new", "rows");
    std::fs::create_dir(agent.path("in")).unwrap();
    std::fs::rename(agent.path("new"), agent.path("in/monday.csv")).unwrap();
    assert_eq!(step(&wait_for_run(&agent, 1, "succeeded"), "read")["outputs"]["stdout"], "rows");

    agent.write("flow.yaml", workflow("params: { day: tuesday }", &[&wait("timeout: 100ms")]));
    let error = foreground(&agent, 1, &[])["error"].to_string();
    assert!(error.contains("timed out") && error.contains("in/tuesday.csv"), "{error}");
}

#[test]
fn a_flows_position_carries_on_from_run_to_run_also_past_one_that_broke_its_error_limit() {
    let copy = "copy: { type: flow, limits: { errors: 0 }, processors: { lines: { type: file_in, paths: [in.txt], follow: false }, \
        read: { type: parse, from: lines, format: json }, keep: { type: file_out, from: read, path: '${vars.name}.txt' } } }";
    let agent = Agent::new(&workflow("", &[copy]));
    agent.write("agent.yaml", "vars: { name: out }");
    for (line, code) in [("1\n", 0), ("{\n", 1), ("2\n", 0)] {
        agent.append("in.txt", line);
        assert_eq!(step(&foreground(&agent, code, &[]), "copy")["outputs"]["read"], 1);
    }
    assert_eq!(agent.read("out.txt"), "1\n2\n");
    assert!(agent.cli(&["job", "logs", "2"]).stdout.contains("queue peek main.copy/dead_letters"));
    assert_eq!(agent.cli(&["queue", "export", "main.copy/dead_letters"]).stdout.lines().count(), 1);
    agent.write("flow.yaml", agent.read("flow.yaml").replace("limits: { errors: 0 }", "restart: true"));
    assert_eq!(step(&foreground(&agent, 0, &[]), "copy")["outputs"]["read"], 3);
}

#[test]
fn secrets_stay_out_of_stored_runs_and_of_all_that_is_shown() {
    let leak = shell(
        "leak",
        "echo ${API_TOKEN} {{ params.password }}; echo ${API_TOKEN} {{ params.password }} >&2; exit 1",
        "",
    );
    let agent = Agent::new(&workflow("params: { password: }", &[&leak]));
    let mut shown = String::new();
    for call in [
        "submit --dry-run flow.yaml -p password=sesame-22",
        "run flow.yaml -p password=sesame-22",
        "show 1 --json",
        "logs 1",
        "list",
    ] {
        let arguments: Vec<_> = ["job"].into_iter().chain(call.split(' ')).collect();
        let ran = Ran::of(agent.command(&arguments).env("API_TOKEN", "hunter2-hunter2"));
        shown += &(ran.stdout + &ran.stderr);
    }
    shown += &agent.read("data/audit.jsonl");
    assert!(
        shown.contains("${API_TOKEN} <hidden>") && !shown.contains("hunter2") && !shown.contains("sesame"),
        "{shown}"
    );
    assert!(!agent.read("data/queues.db").contains("hunter2"));
}

#[test]
fn the_dead_letters_of_a_step_are_shown_and_can_be_retried_in_its_next_run() {
    let flow = |format: &str| {
        let rows = "rows: { type: file_in, paths: [in.txt], follow: false }";
        let rest = "keep: { type: file_out, from: read, path: out.txt }";
        let read = format!("read: {{ type: set, from: rows, content: '{format}' }}");
        workflow("", &[&format!("copy: {{ type: flow, processors: {{ {rows}, {read}, {rest} }} }}")])
    };
    let agent = started(&flow("{{ attr.missing }}"));
    agent.write("in.txt", "one\n");
    agent.json(&["job", "start", "main", "--wait"]);
    assert!(agent.cli(&["status"]).stdout.contains("`weirgate queue peek main.copy/dead_letters`"));
    assert!(agent.cli(&["queue", "peek", "main.copy/dead_letters"]).stdout.contains("failed in  read"));
    assert_eq!(agent.json(&["queue", "retry", "main.copy/dead_letters"])["records"], 1);
    agent.write("flow.yaml", flow("mended"));
    agent.json(&["reload"]);
    agent.json(&["job", "start", "main", "--wait"]);
    assert_eq!(agent.lines("out.txt"), ["mended"]);
}
