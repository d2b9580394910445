//! What operators ask for, through each door, and what workflow runs hold.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::*;
use crate::fleet::{BackEnd, Fleet};
use crate::support::{PATIENCE, Peer, Ran, Reply, curl, free_port, wait_for_port, wait_until};
use crate::workflows::{shell, states, wait_for_run, workflow};

const BEARER: &str = "Authorization: Bearer 0123456789abcdef0123";

/// An agent whose flow has the source `lines`, and a workflow with the parameter `p`.
struct Doors {
    agent: Agent,
    port: u16,
}

impl Doors {
    fn open() -> Self {
        let processors = "processors: { lines: { type: file_in, paths: [in] }, show: { type: stdout, from: lines } }";
        let flow = workflow("params: { p: '' }", &[&shell("a", "true", "")]) + processors;
        let (mut agent, port, token) = (Agent::new(&flow), free_port(), BEARER.rsplit(' ').next().unwrap());
        let tokens = format!("{{ a: {{ token: {token}, role: admin }} }}");
        agent.write("agent.yaml", format!("web: {{ listen: '127.0.0.1:{port}', tokens: {tokens} }}"));
        let command = capped(&agent, &["run"]);
        agent.spawn(command);
        wait_for_port(port);
        let doors = Self { agent, port };
        wait_until("its flow runs", || doors.rest("GET", "/healthz", b"").status == 200);
        doors
    }

    fn rest(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        curl(method, &format!("http://127.0.0.1:{}{path}", self.port), &["-H", BEARER], body)
    }

    /// Gives what waits for the answer.
    fn send(&self, command: impl ToString) -> impl FnOnce() -> String {
        let mut socket = UnixStream::connect(self.agent.path("data/control.sock")).unwrap();
        _ = socket.write_all((command.to_string() + "\n").as_bytes());
        move || first_line(socket)
    }

    fn hold(&self, mut submission: Value) -> String {
        (submission["command"], submission["hold"]) = ("job_submit".into(), true.into());
        self.send(submission)()
    }

    #[track_caller]
    fn assert_running(&self) {
        assert_eq!(self.agent.status()["running"], true);
    }
}

fn first_line(socket: impl Read) -> String {
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line).unwrap();
    line
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no `{words}` in {text:.600}");
}

/// Gives the run, which has ended.
#[track_caller]
fn run_workflow(agent: &Agent, arguments: &[&str]) -> Value {
    let ran = Ran::of(&mut capped(agent, &[&["job", "run", "flow.yaml", "--json"], arguments].concat()));
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{:?}: {:.600}", ran.code, ran.stderr))
}

#[test]
fn a_command_that_is_too_large_is_refused() {
    let doors = Doors::open();
    for size in [MIB + 1, HUGE] {
        doors.rest("POST", "/api/v1/flow/validate", &vec![b' '; size]).is(413, "1 MiB");
    }
    for size in [8 * MIB + 1, HUGE] {
        assert_says(&doors.send(" ".repeat(size))(), "8 MiB");
    }
    let numbers = |count| format!(r#""params":{{"p":[{}0]}}}}"#, "0,".repeat(count));
    for count in [10_000, 500_000] {
        doors.rest("POST", "/api/v1/jobs", format!("{{{}", numbers(count)).as_bytes()).is(400, "10000 values");
    }
    assert_says(&doors.send(format!(r#"{{"command":"job_submit",{}"#, numbers(4_000_000)))(), "10000 values");
    assert_says(&doors.hold(json!({ "params": { "p": "\",[{".repeat(10_001) } })), "held");
    doors.assert_running();
}

#[test]
fn requests_past_those_that_may_be_under_way_are_told_to_come_again() {
    let doors = Doors::open();
    let begin = |size: usize| {
        let mut request = TcpStream::connect(("127.0.0.1", doors.port)).unwrap();
        let head = format!("PUT /api/v1/log-level HTTP/1.1\r\nHost: a\r\n{BEARER}\r\nContent-Length: {size}\r\n");
        request.set_read_timeout(Some(PATIENCE)).unwrap();
        request.write_all((head + "Expect: 100-continue\r\n\r\n").as_bytes()).unwrap();
        request.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
        request
    };
    for (count, size) in [(32, 1), (8, MIB)] {
        let mut under_way = Vec::from_iter((0..count).map(|_| begin(size)));
        under_way.iter_mut().for_each(|request| request.write_all(&vec![b' '; size - 1]).unwrap());
        (0..50).for_each(|_| assert_says(&first_line(begin(size)), "429"));
        for mut request in under_way {
            request.write_all(b" ").unwrap();
            assert_says(&first_line(request), "400");
        }
        // Its answer comes after theirs, and so after they have given up their places.
        doors.assert_running();
    }
}

#[test]
fn a_tap_past_those_that_may_be_open_is_refused() {
    let doors = Doors::open();
    let asked = Vec::from_iter((0..200).map(|_| doors.send(json!({ "command": "tap", "output": "lines" }))));
    let (open, refused): (Vec<_>, Vec<_>) = asked.into_iter().map(|it| it()).partition(|it| it.contains("missed"));
    assert_eq!(open.len(), 16);
    refused.iter().for_each(|answer| assert_says(answer, "16 taps are open"));
    doors.assert_running();
}

#[test]
fn a_run_past_those_that_may_be_unfinished_is_refused_until_one_ends() {
    let doors = Doors::open();
    (0..100).for_each(|_| assert_says(&doors.hold(json!({})), "held"));
    (0..100).for_each(|_| assert_says(&doors.hold(json!({})), "limit of 100"));
    doors.rest("POST", "/api/v1/jobs", b"{}").is(429, "limit of 100");
    doors.agent.json(&["job", "kill", "1"]);
    assert_says(&doors.hold(json!({})), "held");
}

#[test]
fn unfinished_runs_with_large_files_are_refused_before_they_fill_the_memory() {
    let doors = Doors::open();
    let file = |number| format!("{}# {number} {}", workflow("", &[&shell("a", "true", "")]), "a".repeat(1_000_000));
    (0..9).for_each(|number| assert_says(&doors.hold(json!({ "text": file(number) })), "held"));
    (9..12).for_each(|number| assert_says(&doors.hold(json!({ "text": file(number) })), "8 MiB"));
    assert_says(&doors.hold(json!({ "text": "#".repeat(MIB + 1) })), "1 MiB");
    doors.assert_running();
}

#[test]
fn parameters_that_are_too_large_are_refused() {
    let doors = Doors::open();
    let with_size = |size: usize| doors.hold(json!({ "params": { "p": "a".repeat(size - r#"{"p":""}"#.len()) } }));
    assert_says(&with_size(64 * KIB), "held");
    for size in [64 * KIB + 1, 8 * MIB - 100] {
        assert_says(&with_size(size), "limit of 64 KiB");
    }
    doors.assert_running();
}

#[test]
fn steps_past_those_that_may_be_at_work_wait() {
    let steps =
        Vec::from_iter((0..100).map(|at| format!("s{at}: {{ type: program, program: /bin/sleep, args: [600] }}")));
    let mut agent = Agent::new(&workflow("", &Vec::from_iter(steps.iter().map(String::as_str))));
    let command = capped(&agent, &["run"]);
    agent.spawn(command).wait_until_running();
    agent.json(&["job", "start", "main"]);
    let steps = states(&wait_for_run(&agent, 1, "running"));
    assert_eq!([steps.matches("=running").count(), steps.matches("=pending").count()], [16, 84]);
    agent.json(&["job", "kill", "1"]);
}

#[test]
fn a_long_answer_is_no_output_and_its_step_still_succeeds() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let fetch = format!("fetch: {{ type: http, url: 'http://{}/' }}", server.local_addr().unwrap());
    let print = shell("print", r"head -c {{ params.size }} /dev/zero | tr '\\0' a", "");
    let agent = Agent::new(&workflow("params: { size: 0 }", &[&print, &fetch]));
    for (size, is_kept) in [(16 * KIB, true), (16 * KIB + 1, false), (HUGE, false)] {
        let server = server.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut request = server.accept().unwrap().0;
            BufReader::new(&request).lines().map_while(Result::ok).find(String::is_empty);
            _ = request.write_all(&[&b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"[..], &vec![b'a'; size]].concat());
        });
        let run = run_workflow(&agent, &["-p", &format!("size={size}")]);
        assert_eq!(run["state"], "succeeded", "{}", run["error"]);
        let outputs = [&run["steps"][0]["outputs"]["stdout"], &run["steps"][1]["outputs"]["body"]];
        assert_eq!(outputs.map(Value::is_string), [is_kept; 2], "{size}");
    }
}

#[test]
fn a_step_whose_result_is_too_large_fails() {
    let select = |name: &str, rows: usize, bytes: usize| {
        let numbers = format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})");
        let query = format!("{numbers} SELECT printf('%.*c', {bytes}, 'a') AS a FROM n");
        format!("{name}: {{ type: sql, url: 'sqlite://test.db', query: \"{query}\" }}")
    };
    let errors_of = |steps: Vec<String>| {
        let agent = Agent::new(&workflow("", &Vec::from_iter(steps.iter().map(String::as_str))));
        agent.write("test.db", "");
        let steps = run_workflow(&agent, &[])["steps"].as_array().unwrap().clone();
        Vec::from_iter(steps.iter().map(|step| step["error"].as_str().unwrap_or("none").to_owned()))
    };
    let cases = [
        (1000, 1, "none"),
        (1001, 1, "1000 rows"),
        (100_000_000, 1, "1000 rows"),
        (64, KIB, "limit of 64 KiB"),
        (1000, 100 * KIB, "1 MiB"),
    ];
    let steps = cases.iter().enumerate().map(|(at, (rows, bytes, _))| select(&format!("s{at}"), *rows, *bytes));
    errors_of(steps.collect()).iter().zip(cases).for_each(|(error, (.., words))| assert_says(error, words));

    let errors = errors_of((0..40).map(|at| select(&format!("s{at}"), 1, 30_000)).collect());
    let (kept, refused): (Vec<_>, Vec<_>) = errors.iter().partition(|error| *error == "none");
    assert_eq!(kept.len(), MIB / 60_000);
    refused.iter().for_each(|error| assert_says(error, "over 1 MiB"));
}

/// With its device, which has joined.
fn fleet_of_one() -> (Fleet, Agent) {
    let fleet = Fleet::new();
    let (mut device, mut heartbeats) =
        (fleet.device_with("gw", ""), fleet.broker.watch("weirgate/devices/gw/heartbeat"));
    let command = capped(&device, &["run"]);
    device.spawn(command);
    heartbeats.receive();
    (fleet, device)
}

#[test]
fn a_bundle_that_is_too_large_is_refused_by_the_operator_and_by_the_device() {
    let (fleet, device) = fleet_of_one();
    let push = |sizes: &[usize]| {
        let names = Vec::from_iter((0..sizes.len()).map(|at| format!("{at}.txt")));
        for (name, size) in names.iter().zip(sizes) {
            std::fs::File::create(fleet.desk.path(name)).unwrap().set_len(*size as u64).unwrap();
        }
        let source = format!("{{ type: file_in, paths: {names:?}, follow: false }}");
        fleet.desk.write("next.yaml", format!("processors: {{ a: {source}, b: {{ type: stdout, from: a }} }}"));
        let arguments = ["fleet", "push", "next.yaml", "--to=gw", "--trial=0s", "--key=ops.key", "--url", &fleet.url];
        Ran::of(&mut capped(&fleet.desk, &arguments))
    };
    for sizes in [&[3 * MIB][..], &[HUGE], &[2 * MIB; 40]] {
        let ran = push(sizes);
        assert!(ran.code == Some(2) && ran.stderr.contains("limit of 4 MiB"), "{ran:?}");
    }
    let mut back_end = BackEnd::new(&fleet, "ops.key");
    for (version, size) in [(1, 4 * MIB + 1), (2, 1 << 40)] {
        let mut body = back_end.body(version, json!("all"), "");
        body["action"]["run"]["bundle"]["size"] = size.into();
        back_end.send(&back_end.sign("push", &body));
        assert_says(&crate::fleet::wait_for_rejection(&device, version), "limit of 4 MiB");
    }
    let largest = push(&[3 * MIB - KIB]);
    assert_eq!(largest.code, Some(0), "{largest:?}");
}

#[test]
fn a_fleet_command_that_is_too_large_is_refused_by_the_operator_and_by_the_device() {
    let (fleet, device) = fleet_of_one();
    fleet.desk.write("long.yaml", "#".repeat(96 * KIB));
    let ran = fleet.cli(&["on", "gw", "job", "submit", "long.yaml"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("limit of 96 KiB"), "{ran:?}");
    for size in [96 * KIB + 1, HUGE] {
        fleet.broker.peer().publish("weirgate/devices/gw/command", vec![b' '; size]);
        wait_until("it is refused", || device.log().contains(&format!("it has {size} bytes, over the limit")));
    }
    assert_eq!(fleet.cli(&["on", "gw", "status"]).code, Some(0));
}

#[test]
fn fleet_commands_past_those_that_may_be_under_way_are_refused() {
    let (fleet, _device) = fleet_of_one();
    let (mut back_end, mut answers) =
        (BackEnd::new(&fleet, "ops.key"), fleet.broker.watch("weirgate/devices/gw/answer"));
    let mut ask = |id: &str, session: &Value, ask: &Value| {
        let command = back_end.sign("command", &json!({ "device": "gw", "id": id, "session": session, "ask": ask }));
        back_end.peer.publish("weirgate/devices/gw/command", command);
    };
    let next = |answers: &mut Peer| serde_json::from_slice::<Value>(&answers.receive().payload).unwrap();
    ask("hello", &Value::Null, &json!("hello"));
    let session = next(&mut answers)["session"].clone();
    // Each waits for a bundle that the broker does not have. The greeting may still hold a place at first.
    let endless = json!({ "dry_run": { "sha256": "0".repeat(64), "size": 1 } });
    (1..=300).for_each(|number| ask(&number.to_string(), &session, &endless));
    let refusal = next(&mut answers);
    assert!(["16", "17"].contains(&refusal["id"].as_str().unwrap()), "{refusal}");
    assert_says(refusal["text"].as_str().unwrap(), "16 commands are under way");
    wait_until("it is still in reach", || fleet.json(&["list"])[0]["online"] == true);
}
