use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use super::mock::Mock;
use super::{Nginx, noise};
use crate::support::{Agent, Authority, LOOPBACK, Server, free_port, program, wait_for_port, wait_until};

/// A job that sends each line.
fn sending(lines: &str, url: &str, settings: &str) -> Agent {
    let agent = Agent::new(&format!(
        "processors:\n  lines: {{ type: file_in, paths: [lines], follow: false }}\n  \
         output: {{ type: http_out, from: lines, url: '{url}', {settings} }}"
    ));
    agent.write("lines", lines);
    agent
}

fn tls(authority: &Authority, with_certificate: bool) -> String {
    let [ca, cert, key] = ["ca.crt", "both.crt", "both.key"].map(|name| authority.path(name).display().to_string());
    if with_certificate {
        format!("tls: {{ ca: {ca}, cert: {cert}, key: {key} }}")
    } else {
        format!("tls: {{ ca: {ca} }}")
    }
}

fn secure_nginx(authority: &Authority) -> Nginx {
    authority.issue("both", LOOPBACK);
    let folder = authority.path("").display().to_string();
    Nginx::start(&format!(
        "ssl_certificate {folder}both.crt; ssl_certificate_key {folder}both.key; ssl_client_certificate {folder}ca.crt; \
         ssl_verify_client on;"
    ))
}

#[test]
fn nginx_takes_records_from_a_client_with_a_certificate() {
    let authority = Authority::new();
    let nginx = secure_nginx(&authority);
    let settings = format!("method: PUT, path: 'in/{{{{ this }}}}', {}", tls(&authority, true));
    let mut agent = sending("a b\né?\n", &nginx.url, &settings);
    assert!(!agent.run_job().log().contains("WARN"));
    assert_eq!([nginx.file("in/a b"), nginx.file("in/é?")], ["a b".as_bytes(), "é?".as_bytes()]);

    let other = Authority::new();
    let mut stranger = sending("a\n", &nginx.url, &tls(&other, false));
    stranger.start();
    wait_until("it is explained", || {
        stranger.log().contains("the server's certificate is not from a trusted authority")
    });
}

#[test]
fn a_missing_client_certificate_makes_no_dead_letter() {
    let authority = Authority::new();
    let nginx = secure_nginx(&authority);
    let mut agent = sending("a\nb\n", &nginx.url, &tls(&authority, false));
    agent.start();
    wait_until("it is tried again", || agent.processor("output")["counters"]["retries"].as_u64() >= Some(2));
    assert!(agent.log().contains("No required SSL certificate"));
    assert_eq!(agent.queued("dead_letters"), 0);
}

#[test]
fn a_large_file_is_streamed_and_one_that_nginx_finds_too_large_fails_alone() {
    let nginx = Nginx::start("client_max_body_size 40m;");
    let mut agent = Agent::new(&format!(
        "processors:\n  files: {{ type: file_in, paths: ['in/*'], format: whole, follow: false }}\n  \
         output: {{ type: http_out, from: files, url: '{}', method: PUT, path: '{{{{ attr.file }}}}' }}",
        nginx.url
    ));
    let large = noise(4 << 20).repeat(10);
    agent.write("in/a", [&large[..], b"!"].concat());
    agent.write("in/b", &large);
    assert!(agent.run_job().log().contains("413 Payload Too Large") || agent.log().contains("413 Content Too Large"));
    assert!(nginx.file("b") == large && agent.queued("dead_letters") == 1);
}

#[test]
fn a_proxy_with_a_login_carries_plain_and_tls_requests() {
    let (authority, port) = (Authority::new(), free_port());
    std::fs::write(authority.path("proxy.conf"), format!("Port {port}\nListen 127.0.0.1\nBasicAuth gw secret\n"))
        .unwrap();
    let mut tinyproxy = Command::new(program("tinyproxy"));
    let proxy = Server::start(tinyproxy.args(["-d", "-c"]).arg(authority.path("proxy.conf")), &authority.path("log"));
    wait_for_port(port);
    let through = |password| {
        format!("method: PUT, proxy: {{ url: 'http://127.0.0.1:{port}', username: gw, password: {password} }}")
    };
    let (plain, secure) = (Nginx::start(""), secure_nginx(&authority));
    sending("1\n2\n", &format!("{}/got", plain.url), &through("secret")).run_job();
    sending("3\n4\n", &format!("{}/got", secure.url), &format!("{}, {}", through("secret"), tls(&authority, true)))
        .run_job();
    assert_eq!([plain.file("got"), secure.file("got")], [b"2", b"4"]);
    assert!(proxy.log().contains("PUT http://127.0.0.1") && proxy.log().contains("CONNECT 127.0.0.1"));

    let mut refused = sending("5\n", &secure.url, &format!("{}, {}", through("wrong"), tls(&authority, true)));
    refused.start();
    wait_until("the proxy is named", || refused.log().contains(&format!("the proxy 127.0.0.1:{port}: it answered 40")));
}

#[test]
fn outages_and_wrong_logins_are_waited_out_in_order_and_retry_after_is_honoured() {
    let answers = ["200 OK", "503 Busy\r\nRetry-After: 2", "401 No", "404 No", "", "500 Oops"];
    let server = Mock::start(move |_, before| answers.get(before).unwrap_or(&"200 OK"));
    let settings = "timeout: 2s, max_backoff: 100ms, token: abc, headers: { X-From: '{{ attr.file }}' }";
    let mut agent = sending("a\nb\nc\n", &format!("{}/in?key=hidden", server.url), settings);
    assert!(agent.run_job().dead_letters().is_empty());
    let requests = server.requests(8);
    assert_eq!(requests.iter().map(|it| it.text()).collect::<String>(), "abbbbbbc");
    assert!(requests[2].time - requests[1].time >= Duration::from_secs(2));
    assert_eq!(requests[1].headers["x-weirgate-id"], requests[6].headers["x-weirgate-id"]);
    let first = &requests[0];
    assert_eq!(
        [&first.line, &first.headers["authorization"], &first.headers["x-from"]],
        ["POST /in?key=hidden", "Bearer abc", "lines"]
    );
    assert!(agent.log().contains("no answer in 2s") && !agent.log().contains("hidden"));
}

#[test]
fn a_refused_batch_is_halved_until_only_the_guilty_record_is_a_dead_letter() {
    let server = Mock::start(|request, _| if request.text().contains("13") { "422 No" } else { "200 OK" });
    let lines: String = (1..=40).map(|number| format!("{number}\n")).collect();
    let mut agent = sending(&format!("{lines}not json\n41\n"), &server.url, "format: json_array, gzip: true");
    let dead = agent.run_job().dead_letters();
    let taken = server.accepted().into_iter().flat_map(|it| serde_json::from_slice::<Vec<u32>>(&it.body).unwrap());
    assert!(taken.eq((1..=41).filter(|number| *number != 13)));
    assert!(dead.iter().map(|it| &it["content"]).eq(["13", "not json"]));
    let reason = dead[0]["attributes"]["error"].as_str().unwrap();
    assert!(reason.contains("answered 422") && reason.ends_with(": said"), "{reason}");
}

#[test]
fn batches_keep_to_their_limits_and_to_one_target_each() {
    let server = Mock::start(|_, _| "200 OK");
    sending("a1\na2\na3\nb4\nb5555555\n", &server.url, "format: lines, batch_records: 2, path: '{{ this[:1] }}'")
        .run_job();
    sending("c1\nc2\nc3\n", &server.url, "format: lines, batch_size: 8").run_job();
    let sent: Vec<_> = server.accepted().iter().map(|it| format!("{} {}", it.line, it.text())).collect();
    assert_eq!(
        sent,
        ["POST /a a1\na2\n", "POST /a a3\n", "POST /b b4\n", "POST /b b5555555\n", "POST / c1\nc2\n", "POST / c3\n"]
    );
}

#[test]
fn a_server_that_never_answers_holds_up_no_stop_and_the_record_stays_queued() {
    let server = Mock::start(|_, _| "");
    let flow = format!(
        "processors:\n  tick: {{ type: generate, every: 1h }}\n  output: {{ type: http_out, from: tick, url: '{}' }}",
        server.url
    );
    let mut agent = Agent::new(&flow);
    agent.start();
    assert_eq!(server.requests(1)[0].headers["content-length"], "0");
    assert_eq!(agent.stop().queued("output"), 1);
}

#[test]
fn requests_go_side_by_side_when_that_is_allowed_and_none_is_lost_in_a_setback() {
    let server = Mock::start(|_, before| {
        if before < 3 {
            ""
        } else if before == 50 {
            "503 Busy"
        } else {
            "200 OK"
        }
    });
    let lines: String = (0..100).map(|number| format!("{number}\n")).collect();
    sending(&lines, &server.url, "max_in_flight: 4, timeout: 2s").run_job();
    let requests = server.requests(100);
    assert_eq!(BTreeSet::from_iter(requests[..4].iter().map(|it| it.text())).len(), 4, "none waited for another");
    let taken: BTreeSet<u32> = server.accepted().iter().map(|it| it.text().parse().unwrap()).collect();
    assert!(taken.into_iter().eq(0..100));
}

#[test]
fn a_server_that_answers_before_it_has_read_the_body_gets_the_next_request_without_a_time_out() {
    use std::io::{BufRead, BufReader, Read, Write};
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    socket.listen(1).unwrap();
    let listener = std::net::TcpListener::from(socket);
    let mut agent = Agent::new(&format!(
        "processors:
           lines: {{type: file_in, paths: [input]}}
           out: {{type: http_out, from: lines, url: 'http://{}', timeout: 1h}}",
        listener.local_addr().unwrap()
    ));
    agent.write("input", format!("{}\n", "x".repeat(60_000)).repeat(60));
    agent.start();
    let mut reader = BufReader::new(listener.accept().unwrap().0);
    reader.get_ref().set_read_timeout(Some(crate::support::PATIENCE)).unwrap();
    for _ in 0..60 {
        assert!(reader.by_ref().lines().map(Result::unwrap).any(|line| line.is_empty()));
        reader.get_ref().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        reader.read_exact(&mut [0; 60_000]).unwrap();
    }
    agent.wait_until_queued("out", 0);
}
