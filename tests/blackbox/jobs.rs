//! Flows that end: their totals, limits and progress, and what it means to run one again.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Agent, Mosquitto, Ran, program, wait_until};

const PARSING: &str = "processors:
  lines: { type: file_in, paths: [in.txt], follow: false }
  rows: { type: parse, from: lines, format: json }
  wanted: { type: filter, from: rows, when: n % 10 != 5 }
  out: { type: file_out, from: wanted, path: out.txt }
";

#[test]
fn a_dead_letter_that_fills_a_batch_does_not_hide_the_next_file() {
    let mut agent =
        Agent::new(&(PARSING.replace("[in.txt]", "[folder, in.txt]") + "limits: { records_per_second: 10 }"));
    agent.write("folder/other", "");
    agent.write("in.txt", "{\"n\":1}\n");
    agent.start().wait();
    assert_eq!((agent.read("out.txt").as_str(), agent.queued("dead_letters")), ("{\"n\":1}\n", 1));
}

/// Of every hundred lines, one is no JSON and ten are filtered out.
fn parsing(lines: usize, limits: &str) -> Agent {
    let agent = Agent::new(&format!("{PARSING}limits: {{ {limits} }}"));
    let line = |n: usize| if n % 100 == 99 { "broken\n".into() } else { format!("{{\"n\":{n}}}\n") };
    agent.write("in.txt", (0..lines).map(line).collect::<String>());
    agent
}

fn run(agent: &Agent, options: &[&str]) -> (Ran, Value) {
    let ran = agent.cli(&[&["run", "flow.yaml", "--json"], options].concat());
    let summary = serde_json::from_str(ran.stdout.lines().last().unwrap_or_default());
    let summary = summary.unwrap_or_else(|_| panic!("{ran:?}"));
    (ran, summary)
}

/// Its outcome, and how many were read, written, dirty and dropped.
fn counts(summary: &Value) -> Value {
    ["outcome", "read", "written", "dirty", "dropped"].map(|key| summary[key].clone()).into()
}

#[test]
fn a_job_sums_itself_up_and_run_again_reads_only_what_is_new() {
    let agent = parsing(5000, "");
    let (ran, first) = run(&agent, &[]);
    assert_eq!((ran.code, counts(&first)), (Some(0), json!(["finished", 5000, 4450, 50, 500])));
    assert!(ran.stderr.contains("5,000 read, 4,450 written, 50 dirty, 500 dropped; "), "{ran:?}");
    assert!(!ran.stderr.contains(['\r', '\x1b']), "{ran:?}");
    let seconds = |key: &str| first[key].as_f64().unwrap();
    assert!(seconds("writer_wait_seconds") > 0.0 && seconds("writer_wait_seconds") <= seconds("seconds"), "{first}");
    assert!((seconds("records_per_second") - 5000.0 / seconds("seconds")).abs() < 0.1, "{first}");

    agent.append("in.txt", "{\"n\":1}\n");
    let (_, second) = run(&agent, &[]);
    assert_eq!(counts(&second), json!(["finished", 1, 1, 0, 0]));
    assert_ne!(second["id"], first["id"]);
    assert!(run(&agent, &[]).0.stderr.contains("nothing new to read"));
    assert_eq!(agent.lines("out.txt").len(), 4451);
    assert_eq!(counts(&run(&agent, &["--restart"]).1), json!(["finished", 5001, 4451, 50, 500]));
}

#[test]
fn a_job_that_is_killed_at_each_durable_step_ends_with_exact_totals() {
    let mut agent = parsing(30_000, "errors: 300");
    for point in ["root.after_ack:1", "sink.before_release:2", "root.after_ack:3", "sink.after_finish:1"] {
        let ended = agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:crash"))]).wait();
        assert_eq!(ended.code(), None, "{point} was not reached");
    }
    assert_eq!(counts(&run(&agent, &[]).1), json!(["finished", 30_000, 26_700, 300, 3000]));
    assert_eq!((agent.lines("out.txt").len(), agent.queued("dead_letters")), (26_700, 300));
}

#[test]
fn errors_from_before_a_kill_count_towards_the_limit() {
    let mut agent = parsing(1000, "errors: 10");
    assert_eq!(agent.start_with(&[("WEIRGATE_FAILPOINT", "sink.after_finish:1:crash")]).wait().code(), None);
    agent.append("in.txt", "the eleventh\n");
    let (ran, summary) = run(&agent, &[]);
    assert_eq!((ran.code, counts(&summary)), (Some(1), json!(["failed", 1001, 890, 11, 100])));
}

#[test]
fn past_its_error_limit_a_job_stops_and_stays_failed_until_the_limit_is_raised() {
    let agent = parsing(100_000, "errors: 5");
    let (ran, failed) = run(&agent, &[]);
    assert!(ran.code == Some(1) && ran.stderr.contains("`limits.errors` allows 5"), "{ran:?}");
    assert!(failed["outcome"] == "failed" && failed["read"].as_u64() < Some(100_000), "{failed}");
    assert!(agent.cli(&["status"]).stdout.contains("the job failed: "));
    let (ran, again) = run(&agent, &[]);
    assert_eq!((ran.code, &again["id"], &again["read"]), (Some(1), &failed["id"], &failed["read"]));

    agent.write("flow.yaml", PARSING);
    assert_eq!(counts(&run(&agent, &[]).1), json!(["finished", 100_000, 89_000, 1000, 10_000]));
    assert_eq!(agent.lines("out.txt").len(), 89_000);
}

#[test]
fn an_error_share_is_judged_at_the_end_and_counts_the_parts_of_a_record() {
    assert_eq!(run(&parsing(1000, "error_share: 1%"), &[]).0.code, Some(0));
    let agent = parsing(1000, "");
    agent.write(
        "flow.yaml",
        "limits: { error_share: 0.9% }
processors:
  file: { type: file_in, paths: [in.txt], follow: false, format: whole, complete_after: 0s }
  lines: { type: split, from: file }
  rows: { type: parse, from: lines, format: json }
  out: { type: file_out, from: rows, path: out.txt }
  rejects: { type: file_out, from: rows.failure, path: rejects.txt }",
    );
    let (ran, summary) = run(&agent, &[]);
    assert_eq!((ran.code, counts(&summary)), (Some(1), json!(["failed", 1, 1000, 10, 0])));
    assert_eq!(summary["failure"], "10 of 1000 records are dirty, and `limits.error_share` allows 0.9%");
}

#[test]
fn rate_limits_spread_a_job_over_time_in_small_batches() {
    for limit in ["records_per_second: 50", "bytes_per_second: 500"] {
        let agent = Agent::new(&format!(
            "limits: {{ {limit} }}
processors:
  some: {{ type: generate, count: 50, content: '0123456789' }}
  more: {{ type: file_in, paths: [in.txt], follow: false }}
  a: {{ type: stdout, from: some }}
  b: {{ type: stdout, from: more }}"
        ));
        agent.write("in.txt", "0123456789\n".repeat(50));
        let began = Instant::now();
        let (ran, summary) = run(&agent, &["--log-level", "debug"]);
        assert!(began.elapsed() >= Duration::from_secs(2), "{limit}");
        assert_eq!(counts(&summary), json!(["finished", 100, 100, 0, 0]));
        assert!(ran.stderr.matches("took in").count() >= 20, "{ran:?}");
    }
}

fn to_broker(broker: &Mosquitto, limits: &str) -> String {
    format!(
        "limits: {{ {limits} }}
processors:
  numbers: {{ type: generate, count: 40, content: '{{{{ attr.sequence }}}}' }}
  up: {{ type: mqtt_out, from: numbers, url: '{}', topic: t }}",
        broker.url()
    )
}

#[test]
fn a_job_gives_up_in_an_outage_and_later_sends_its_backlog_within_the_rate_limit() {
    let mut broker = Mosquitto::stopped();
    let agent = Agent::new(&to_broker(&broker, "outage: 1s"));
    let (ran, summary) = run(&agent, &[]);
    assert!(ran.code == Some(1) && ran.stderr.contains("no progress for 1s: up: "), "{ran:?}");
    assert_eq!((counts(&summary), &summary["queued"]), (json!(["gave_up", 40, 0, 0, 0]), &json!(40)));

    let mut watcher = broker.resume().watch("t");
    agent.write("flow.yaml", to_broker(&broker, "records_per_second: 40"));
    let began = Instant::now();
    assert_eq!(counts(&run(&agent, &[]).1), json!(["finished", 40, 40, 0, 0]));
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(watcher.lines(40), (1..=40).map(|n| format!("t {n}")).collect::<Vec<_>>());
}

#[test]
fn a_restart_drops_the_backlog_only_where_the_sources_give_it_again() {
    let mut broker = Mosquitto::stopped();
    let copy = to_broker(&broker, "");
    let from_file =
        copy.replace("generate, count: 40, content: '{{ attr.sequence }}'", "file_in, paths: [in.txt], follow: false");
    let mut agents = [Agent::new(&copy), Agent::new(&from_file)];
    for agent in &mut agents {
        agent.write("in.txt", "line\n".repeat(40));
        agent.start().wait_until_queued("up", 40);
        agent.signal(Signal::TERM);
        assert_eq!(agent.wait().code(), Some(1));
        assert!(agent.log().contains("40 read, 0 written, 0 dirty, 40 queued"), "{}", agent.log());
        agent.write("in.txt", "");
    }
    broker.resume();
    assert_eq!(counts(&run(&agents[0], &["--restart"]).1), json!(["finished", 40, 40, 0, 0]));
    assert_eq!(counts(&run(&agents[1], &["--restart"]).1), json!(["finished", 0, 40, 0, 0]));
}

#[test]
fn a_terminal_shows_a_bar_that_gives_way_to_the_summary() {
    let mut broker = Mosquitto::stopped();
    let agent = Agent::new(&format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt], follow: false }}
  near: {{ type: file_out, from: lines, path: out.txt }}
  far: {{ type: mqtt_out, from: lines, url: '{}', topic: t }}",
        broker.url()
    ));
    agent.write("in.txt", "line\n".repeat(100));
    let mut terminal = Command::new(program("script"));
    terminal.args(["-qefc", &format!("stty cols 90; '{}' run flow.yaml", env!("CARGO_BIN_EXE_weirgate")), "screen"]);
    terminal.current_dir(agent.path("")).env("TERM", "xterm");
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let half = "\r\x1b[K[##########          ] 50% 100 read, 100 written, 0 dirty; waiting for far: ";
    wait_until("the bar is half full", || agent.read("screen").contains(half));
    broker.resume();
    wait_until("it ends", || terminal.try_wait().unwrap().is_some());
    let screen = agent.read("screen");
    assert!(screen.rsplit_once("\r\x1b[K").unwrap().1.contains("100 read, 200 written"), "{screen}");
    assert!(screen.split(['\r', '\n']).all(|line| !line.starts_with("\x1b[K[") || line.len() <= 3 + 89), "{screen}");
}

#[test]
fn a_log_gets_a_line_of_progress_now_and_then() {
    let mut agent = parsing(10_000, "records_per_second: 20");
    agent.start();
    wait_until("progress is logged", || agent.log().contains(" left\n"));
    let run = &agent.status()["run"];
    let all = run["read"].as_u64().unwrap() + run["unread"].as_u64().unwrap();
    assert!((9000..15_000).contains(&all), "{run}");
}

#[test]
fn wrong_limits_are_refused_with_their_cause() {
    let stream = PARSING.replace(", follow: false", "");
    for (flow, limits, complaint) in [
        (PARSING, "error_share: 0.5", "`0.5` is not a percentage"),
        (PARSING, "error_share: 101%", "`101%` is not a percentage"),
        (PARSING, "records_per_second: 0", "flow.yaml:6:31"),
        (PARSING, "bytes_per_second: 0", "nothing would ever be read"),
        (PARSING, "outage: 0s", "would give up"),
        (PARSING, "error: 3", "did you mean `errors`"),
        (&stream, "errors: 3", "`limits` are for a job, and `lines` never ends"),
    ] {
        let ran = Agent::new(&format!("{flow}limits: {{ {limits} }}")).cli(&["check", "flow.yaml"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(complaint), "{limits}: {ran:?}");
    }
}
