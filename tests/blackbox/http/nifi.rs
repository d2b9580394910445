//! FlowFile v3: to a mock of NiFi's ListenHTTP, and from one agent to another.

use std::net::UdpSocket;

use super::mock::{Mock, flowfiles};
use super::noise;
use crate::support::{Agent, free_port, recipe, wait_for, wait_for_port, wait_until};

#[test]
fn the_recipe_feeds_syslog_logs_and_files_to_a_nifi_that_is_full_at_first() {
    let nifi = Mock::start(|request, before| match (&*request.line, &*request.headers["content-type"]) {
        ("POST /contentListener", "application/flowfile-v3") if before < 3 => "503 Full",
        ("POST /contentListener", "application/flowfile-v3") => "200 OK",
        _ => "500 Malformed",
    });
    let port = free_port();
    let changes = [
        ("https://${NIFI_HOST}:9443", &*nifi.url),
        ("tls: {", "# tls: {"),
        ("0.0.0.0:5514", &format!("127.0.0.1:{port}")),
        ("/var/log/app/", "logs/"),
        ("age: 10s", "age: 1s"),
    ];
    let (mut agent, report) = (Agent::new(&recipe("logs-to-nifi.yaml", &changes)), noise(600_000));
    agent.write("agent.yaml", "id: gw");
    agent.write("logs/app.log", "one\ntwo\n");
    agent.write("outbox/report.bin", &report);
    agent.start();
    wait_for_port(port);
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"<11>pump: dry run", ("127.0.0.1", port)).unwrap();

    let all = || nifi.accepted().iter().flat_map(|request| flowfiles(&request.body)).collect::<Vec<_>>();
    let of_kind =
        |kind| wait_for("each kind has come", || all().into_iter().find(|(attributes, _)| attributes["kind"] == kind));
    let ((of_event, event), (of_log, log), (of_file, file)) = (of_kind("syslog"), of_kind("log"), of_kind("file"));
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&event).unwrap()["message"], "dry run");
    assert_eq!([&of_event["mime.type"], &of_event["gateway"]], ["application/json", "gw"]);
    assert_eq!((&*of_log["filename"], log.trim_ascii_end()), ("app.log", &b"one\ntwo"[..]));
    assert!(of_file["filename"] == "report.bin" && of_file.contains_key("weirgate.id") && file == report);
    assert!(all().len() == 3 && agent.stop().dead_letters().is_empty());
}

#[test]
fn files_keep_their_names_and_bytes_from_one_agent_to_another() {
    let port = free_port();
    let mut receiver = Agent::new(&format!(
        "processors:\n  input: {{ type: http_in, listen: '127.0.0.1:{port}', token: abc }}\n  \
         keep: {{ type: file_out, from: input, path: 'kept/{{{{ attr.filename }}}}', format: whole }}"
    ));
    let mut sender = Agent::new(&format!(
        "processors:\n  files: {{ type: file_in, paths: ['in/*'], format: whole, follow: false }}\n  \
         output: {{ type: http_out, from: files, url: 'http://127.0.0.1:{port}', token: abc, format: flowfile, gzip: true }}"
    ));
    let files = [("größe.txt", b"hi".to_vec()), ("large.bin", noise(1 << 20)), ("small.bin", noise(100))];
    files.iter().for_each(|(name, bytes)| sender.write(&format!("in/{name}"), bytes));
    receiver.start();
    sender.run_job();
    for (name, bytes) in files {
        wait_until(name, || std::fs::read(receiver.path(&format!("kept/{name}"))).is_ok_and(|kept| kept == bytes));
    }
}
