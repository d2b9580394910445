use std::fs;
use std::time::Duration;

use super::Nginx;
use super::mock::Mock;
use crate::support::{Agent, wait_until};

fn polling(url: &str, settings: &str) -> Agent {
    let source = format!("type: http_poll, every: 100ms, url: '{url}', {settings}");
    let mut agent =
        Agent::new(&format!("processors:\n  input: {{ {source} }}\n  show: {{ type: stdout, from: input }}"));
    agent.start();
    agent
}

#[test]
fn a_page_on_nginx_is_polled_through_its_absence_and_under_a_limit() {
    let nginx = Nginx::start("gzip on; gzip_types *; gzip_min_length 1;");
    let publish = |content: &[u8]| {
        fs::write(nginx.folder.path().join("draft"), content).unwrap();
        fs::rename(nginx.folder.path().join("draft"), nginx.folder.path().join("status")).unwrap();
    };
    let agent = polling(&format!("{}/status", nginx.url), "max_body: 1 KiB");
    let problem = || agent.processor("input")["problem"].to_string();
    wait_until("the absence is reported", || problem().contains("answered 404"));
    publish(&[b'x'; 2048]);
    wait_until("the size is reported", || problem().contains("over the limit of 1 KiB"));
    publish(br#"{"watts":410}"#);
    wait_until("it is read twice", || agent.lines("stdout").len() > 2);
    assert_eq!(agent.lines("stdout")[..2], [r#"{"watts":410}"#; 2]);
    assert_eq!(problem(), "null");
    assert!(agent.processor("input")["counters"]["failed_polls"].as_u64() >= Some(2));
}

#[test]
fn a_poll_can_post_and_keeps_away_for_as_long_as_it_is_asked() {
    let later = "429 Slow\r\nDate: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:39 GMT";
    let server = Mock::start(move |_, before| if before == 0 { later } else { "200 OK" });
    let _agent = polling(&server.url, "body: 'ask {{ 1 + 1 }}', username: gw, password: pw");
    let requests = server.requests(2);
    assert!(requests[1].time - requests[0].time >= Duration::from_secs(2));
    assert_eq!(
        [&requests[1].line, &requests[1].text(), &requests[1].headers["authorization"]],
        ["POST /", "ask 2", "Basic Z3c6cHc="]
    );
}
