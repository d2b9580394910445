use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use super::noise;
use crate::support::{Agent, Authority, LOOPBACK, free_port, program, wait_for_port, wait_until};

const SHOW: &str = "show: { type: stdout, from: input }";

struct Listening {
    agent: Agent,
    port: u16,
    scheme: &'static str,
}

impl Listening {
    fn start(settings: &str, rest: &str) -> Self {
        let port = free_port();
        let mut agent = Agent::new(&format!(
            "processors:\n  input: {{ type: http_in, listen: '127.0.0.1:{port}', {settings} }}\n  {rest}"
        ));
        agent.start();
        wait_for_port(port);
        Self { agent, port, scheme: if settings.contains("tls:") { "https" } else { "http" } }
    }

    /// The answer's body, and then its status.
    fn curl(&self, path: &str, options: &[&str]) -> String {
        let mut curl = Command::new(program("curl"));
        curl.current_dir(self.agent.path("")).args(["-s", "--noproxy", "*", "-w", "%{http_code}"]).args(options);
        String::from_utf8(curl.arg(format!("{}://127.0.0.1:{}{path}", self.scheme, self.port)).output().unwrap().stdout)
            .unwrap()
    }

    fn post(&self, body: &[u8], headers: &[&str]) -> String {
        self.agent.write("body", body);
        self.curl(
            "/",
            &headers.iter().flat_map(|header| ["-H", header]).chain(["--data-binary", "@body"]).collect::<Vec<_>>(),
        )
    }

    #[track_caller]
    fn expect_printed(&self, lines: &[&str]) {
        wait_until("all is printed", || self.agent.lines("stdout").len() >= lines.len());
        assert_eq!(self.agent.lines("stdout"), lines);
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    flate2::read::GzEncoder::new(bytes, Default::default()).read_to_end(&mut compressed).unwrap();
    compressed
}

#[test]
fn a_post_becomes_a_record_with_what_the_request_said() {
    let told =
        "{{ attr.sender }} {{ attr.path }} {{ attr.query }} {{ attr.content_type }} {{ attr.x_device }} {{ this }}";
    let rest = format!("told: {{ type: set, from: input, content: '{told}' }}\n  show: {{ type: stdout, from: told }}");
    let server = Listening::start("headers: [X-Device]", &rest);
    assert_eq!(server.curl("/a/b?c=1", &["-H", "X-Device: pump", "--json", "{\"t\":1}"]), "200");
    server.expect_printed(&[r#"127.0.0.1 /a/b c=1 application/json pump {"t":1}"#]);
    assert!(server.curl("/", &[]).ends_with("405"));
    assert!(server.post(b"x", &["Origin: http://localhost"]).ends_with("403"));
}

#[test]
fn a_token_is_needed_beyond_loopback_and_is_checked() {
    let open = Agent::new(&format!("processors:\n  input: {{ type: http_in, listen: '0.0.0.0:8080' }}\n  {SHOW}"));
    let checked = open.cli(&["check", "flow.yaml"]);
    assert!(checked.code == Some(2) && format!("{checked:?}").contains("anybody on the network"), "{checked:?}");
    let server = Listening::start("token: s3cret-token", SHOW);
    for wrong in
        [&[][..], &["Authorization: Bearer s3cret"], &["Authorization: Bearer "], &["Authorization: s3cret-token"]]
    {
        assert!(server.post(b"no", wrong).ends_with("401"), "{wrong:?}");
    }
    assert_eq!(server.post(b"bearer", &["Authorization: Bearer s3cret-token"]), "200");
    assert_eq!(server.curl("/", &["-u", "any:s3cret-token", "-d", "basic"]), "200");
    server.expect_printed(&["bearer", "basic"]);
    assert!(!server.agent.log().contains("s3cret"));
}

#[test]
fn over_tls_only_a_client_with_a_certificate_is_admitted() {
    let authority = Authority::new();
    authority.issue("both", LOOPBACK);
    let [ca, cert, key] = ["ca.crt", "both.crt", "both.key"].map(|name| authority.path(name).display().to_string());
    let server = Listening::start(&format!("tls: {{ cert: {cert}, key: {key}, client_ca: {ca} }}"), SHOW);
    assert_eq!(server.curl("/", &["--cacert", &ca, "-d", "no"]), "000");
    assert_eq!(server.curl("/", &["--cacert", &ca, "--cert", &cert, "--key", &key, "-d", "yes"]), "200");
    server.expect_printed(&["yes"]);
}

#[test]
fn all_that_got_200_survives_a_kill_and_a_full_queue_gives_503() {
    let sink =
        format!("up: {{ type: http_out, from: input, url: 'http://127.0.0.1:{}', max_size: 64 KiB }}", free_port());
    let mut server = Listening::start("", &sink);
    let answers =
        noise(1 << 20).chunks(8000).map(|body| server.post(body, &[])).take_while(|it| it == "200").count() as u64;
    assert!((2..20).contains(&answers), "{answers}");
    assert!(server.curl("/", &["-i", "-d", "more"]).contains("503 Service Unavailable\r\nretry-after: 1\r\n"));
    assert_eq!(server.agent.kill().queued("up"), answers);
}

#[test]
fn a_body_is_limited_as_sent_and_as_inflated() {
    let server =
        Listening::start("max_body: 1 MiB", "keep: { type: file_out, from: input, path: kept, format: whole }");
    let (fits, twice) = (noise(1 << 20), vec![b'x'; 2 << 20]);
    let (zipped, chunked) = ("Content-Encoding: gzip", "Transfer-Encoding: chunked");
    for (body, headers) in [(&gzip(&twice), &[zipped][..]), (&twice, &[chunked]), (&twice, &[]), (&twice, &["Expect:"])]
    {
        assert_eq!(server.post(body, headers), "the body is over the limit of 1 MiB\n413", "{headers:?}");
    }
    assert!(server.post(&gzip(&twice)[..100], &[zipped]).ends_with("400"));
    assert!(server.post(b"x", &["Content-Encoding: br"]).ends_with("415"));
    assert_eq!(server.agent.processor("input")["records_in"], 0);
    for (body, sent, header) in [(&fits[..], &fits, chunked), (&fits[..500_000], &gzip(&fits[..500_000]), zipped)] {
        assert_eq!(server.post(sent, &[header]), "200");
        let kept = || {
            std::fs::read_dir(server.agent.path("")).unwrap().any(|it| {
                std::fs::read(it.as_ref().unwrap().path()).is_ok_and(|bytes| bytes == body)
                    && it.unwrap().file_name() != "body"
            })
        };
        wait_until("it is written whole", kept);
    }
}

#[test]
fn requests_beyond_the_cap_are_refused_and_half_a_request_holds_up_no_stop() {
    let mut server = Listening::start("max_requests: 2", SHOW);
    let begin = || {
        let mut socket = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
        socket.write_all(b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n").unwrap();
        socket.read_exact(&mut [0; 25]).and_then(|()| socket.write_all(b"half")).unwrap();
        socket
    };
    let [abandoned, _stalled] = [begin(), begin()];
    assert_eq!(server.post(b"third", &[]), "too many requests are under way\n503");
    drop(abandoned);
    wait_until("there is room again", || server.post(b"whole", &[]) == "200");
    server.expect_printed(&["whole"]);
    server.agent.stop();
}

#[test]
fn a_flowfile_stream_is_taken_whole_or_not_at_all() {
    let rest =
        "told: { type: set, from: input, content: '{{ attr.a }} {{ this }}' }\n  show: { type: stdout, from: told }";
    let (server, kind) = (Listening::start("", rest), "Content-Type: application/flowfile-v3");
    let two = b"NiFiFF3\0\x01\0\x01a\0\x01b\0\0\0\0\0\0\0\x02hi".repeat(2);
    assert_eq!(server.post(&two[..two.len() - 1], &[kind]), "the stream ends in the middle of a FlowFile\n400");
    assert_eq!(server.post(&two, &[kind]), "200");
    assert_eq!(server.post(&gzip(&two), &[kind, "flowfile-gzipped: true"]), "200");
    server.expect_printed(&["b hi"; 4]);
}
