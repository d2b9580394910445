//! Who gets in, and what they can reach.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::{ADMIN, FLOW, READER, Site, curl};
use crate::support::{Agent, Authority, LOOPBACK, free_port, wait_until};

fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(map) => {
            map.values().flat_map(references).chain(map.get("$ref").and_then(Value::as_str)).collect()
        }
        Value::Array(items) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_route_of_the_openapi_document_needs_a_token_and_every_change_an_admins() {
    let site = Site::start(FLOW, "");
    site.agent.write("once.yaml", "workflows: { once: { steps: { look: { type: wait, files: [in.txt] } } } }");
    let has_run = site.agent.cli(&["job", "submit", "--hold", "once.yaml"]).code == Some(0);
    let audit = site.get("audit");
    site.agent.append("in.txt", "{\"temp\":1}\noops\n");
    wait_until("there is a dead letter", || site.agent.queued("dead_letters") == 1);
    let (document, id) = (site.get("openapi.json"), site.get("provenance")["events"][0]["id"].take());
    assert!(references(&document).iter().all(|it| document.pointer(&it[1..]).is_some()));
    let mut walked = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.replace("jobs/{id}", "jobs/1");
        let path = path.replace("{name}", "plain").replace("{output}", "plain").replace("{id}", id.as_str().unwrap());
        for (method, described) in methods.as_object().unwrap() {
            let operation = format!("{} {path}", method.to_uppercase());
            let statuses = ["", "wrong-0123456789abcdef", READER].map(|token| site.call(token, &operation, "").status);
            let expected = match method.as_str() {
                _ if path == "/healthz" => [200; 3],
                // The reader gets in, and is told that this agent is in no cluster.
                _ if path == "/api/v1/cluster" => [401, 401, 400],
                "get" => [401, 401, 200],
                _ => [401, 401, 403],
            };
            assert_eq!(statuses, expected, "{operation}");
            assert!(statuses.iter().all(|status| described["responses"].get(status.to_string()).is_some()));
            walked += 1;
        }
    }
    assert_eq!(
        (walked, site.agent.queued("dead_letters"), site.get("audit")),
        (if has_run { 37 } else { 27 } + if cfg!(feature = "cluster") { 4 } else { 0 }, 1, audit)
    );
}

#[test]
fn no_header_or_spelling_of_a_path_stands_in_for_a_token() {
    let site = Site::start(FLOW, "");
    let (cookie, basic) = (format!("Cookie: token={ADMIN}"), format!("Authorization: Basic {ADMIN}"));
    let headers = ["User-Agent: Prometheus/2", "Host: localhost", "Origin: null", "X-Forwarded-For: 127.0.0.1"];
    for header in headers.into_iter().chain(["Authorization: Bearer ", &cookie, &basic]) {
        assert_eq!(curl("GET", &format!("{}/metrics", site.url), &["-H", header], b"").status, 401, "{header}");
    }
    let in_query = format!("/api/v1/status?token={ADMIN}");
    for path in ["/healthz/../metrics", "//metrics", "/%6detrics", "/main.js/../../agent.yaml", "/unknown", &in_query] {
        assert_eq!(site.call("", &format!("GET {path}"), "").status, 401, "{path}");
    }
    let preflight = site.call("", "OPTIONS /api/v1/flow", "");
    assert!(preflight.status == 401 && !preflight.head.contains("access-control"), "{preflight:?}");
    let page = site.call("", "GET /", "");
    assert!(page.status == 200 && page.head.contains("content-security-policy: default-src 'self'"), "{page:?}");
}

#[test]
fn a_token_is_replaced_or_revoked_by_changing_its_file() {
    let site = Site::start(FLOW, "");
    let status_with = |token| site.call(token, "GET /api/v1/session", "").status;
    site.agent.write("ana.token", "another-0123456789abcdef\n");
    assert_eq!([status_with(ADMIN), status_with("another-0123456789abcdef")], [401, 200]);
    site.agent.write("ana.token", "");
    assert_eq!([status_with("another-0123456789abcdef"), status_with(" "), status_with(READER)], [401, 401, 200]);
}

#[test]
fn with_only_an_address_the_agent_makes_a_private_token_and_keeps_it() {
    let (mut agent, port) = (Agent::new(FLOW), free_port());
    agent.write("agent.yaml", format!("web: {{ listen: 'localhost:{port}' }}"));
    agent.start();
    wait_until("it says where the token is", || agent.log().contains("data/web-token"));
    let token = agent.read("data/web-token");
    let header = format!("Authorization: Bearer {}", token.trim());
    agent.stop().start();
    let session = || curl("GET", &format!("http://127.0.0.1:{port}/api/v1/session"), &["-H", &header], b"");
    wait_until("the token works after a restart", || session().body.contains(r#""role":"admin""#));
    assert_eq!(agent.path("data/web-token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!agent.log().contains(token.trim()));
}

#[test]
fn unsafe_or_unusable_settings_are_refused_before_anything_listens() {
    let (agent, taken) = (Agent::new(FLOW), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (free, taken) = (format!("listen: '127.0.0.1:{}'", free_port()), taken.local_addr().unwrap());
    agent.write("short", "secret\n");
    for (web, action, cause) in [
        ("listen: '0.0.0.0:8686'".into(), "check", "without TLS"),
        ("listen: '[::]:8686'".into(), "check", "without TLS"),
        ("tokens: { a: { token: short } }".into(), "check", "shorter than 16"),
        ("tokens: { a: { role: admin } }".into(), "check", "either `token` or `token_file`"),
        (format!("{free}, token_file: short"), "run", "shorter than 16"),
        (format!("{free}, token_file: absent"), "run", "cannot read"),
        (format!("{free}, tokens: {{ a: {{ token: {ADMIN} }}, b: {{ token: {ADMIN} }} }}"), "run", "same as another"),
        (format!("listen: '{taken}'"), "run", "cannot listen for HTTP"),
    ] {
        agent.write("agent.yaml", format!("web: {{ {web} }}"));
        let ran = agent.cli(&[action, "flow.yaml"]);
        assert!(ran.code != Some(0) && ran.stderr.contains(cause), "{web}: {ran:?}");
    }
    agent.write("agent.yaml", "web: { listen: '0.0.0.0:8686', plain_http: true }");
    assert_eq!(agent.cli(&["check", "flow.yaml"]).code, Some(0));
}

#[test]
fn over_tls_it_answers_no_plain_request_and_takes_up_a_renewed_certificate() {
    let (mut agent, port, authorities) = (Agent::new(FLOW), free_port(), [Authority::new(), Authority::new()]);
    let install = |agent: &Agent, authority: &Authority| {
        authority.issue("web", LOOPBACK);
        ["web.crt", "web.key"].into_iter().for_each(|name| agent.write(name, authority.read(name)));
    };
    install(&agent, &authorities[0]);
    agent.write("agent.yaml", format!("web: {{ listen: '127.0.0.1:{port}', tls: {{ cert: web.crt, key: web.key }} }}"));
    agent.start();
    for authority in &authorities {
        install(&agent, authority);
        let (url, ca) = (format!("https://127.0.0.1:{port}/healthz"), authority.path("ca.crt"));
        wait_until("it is trusted", || curl("GET", &url, &["--cacert", ca.to_str().unwrap()], b"").status == 200);
    }
    assert_eq!(curl("GET", &format!("http://127.0.0.1:{port}/healthz"), &[], b"").status, 0);
}

#[test]
fn what_a_flow_changes_over_http_reaches_only_what_agent_yaml_allows() {
    let (here, there) = (free_port(), free_port());
    let flow = format!(
        "{FLOW}  up: {{ type: mqtt_out, from: reading, url: 'mqtt://127.0.0.1:{here}', topic: a, username: u, password: plain-secret }}
  hq: {{ type: mqtt_out, from: reading, connection: hq, topic: b }}
connections:
  hq: {{ url: 'mqtt://127.0.0.1:{here}', client_id: hq, username: u, password: '${{SECRET}}' }}
"
    );
    let site = Site::start(&flow, "allow: { files: [exports, ana.token], env: [UNIT] }");
    let shown = site.get("flow")["text"].as_str().unwrap().to_owned();
    let with = |processor: &str| shown.replace("  up:", &format!("  new: {{ from: reading, {processor} }}\n  up:"));
    let moved = |key: &str| shown.replace(&format!("{here}', {key}"), &format!("{there}', {key}"));
    for (edited, cause) in [
        (with("type: file_out, path: elsewhere.txt"), "allow.files"),
        (with("type: file_out, path: exports/../agent.yaml"), "may not use"),
        (shown.replace("[in.txt]", "[ana.token]"), "own settings, keys or data"),
        (with("type: file_out, path: 'exports/${SECRET}'"), "allow.env"),
        (moved("client_id"), "allow.env"),
        (moved("topic"), "hidden secret"),
        (shown.replace("<hidden>", "&it <hidden>, client_id: *it"), "hidden secret"),
    ] {
        site.call(ADMIN, "PUT /api/v1/flow", &edited).is(400, cause);
        let checked = site.post("flow/validate", &edited);
        assert!(checked.body.contains(r#""valid":false"#) && !checked.body.contains("hunter2"), "{checked:?}");
    }
    assert_eq!(site.agent.read("flow.yaml"), flow);
    let allowed =
        with("type: file_out, path: 'exports/${UNIT}.txt'").replace("30", "40").replace("topic: a", "topic: c");
    site.call(ADMIN, "PUT /api/v1/flow", allowed).json();
    site.agent.append("in.txt", "{\"temp\":35}\n");
    wait_until("both have it", || ["exports/celsius.txt", "mild.txt"].iter().all(|it| site.agent.lines(it).len() == 1));
    assert!(site.agent.read("flow.yaml").contains("plain-secret") && !shown.contains("plain-secret"));
}

#[cfg(feature = "processing")]
#[test]
fn a_table_that_is_not_allowed_is_not_opened_to_check_a_flow() {
    let site = Site::start(FLOW, "allow: { files: [hot.txt] }");
    site.agent.write("private.csv", "confidential,b\n1,2\n");
    let edited = FLOW.replace("from: level.hot", "from: named")
        + "  named: { type: lookup, from: level.hot, table: private.csv, key: temp, column: a }";
    for reply in [site.post("flow/validate", &edited), site.call(ADMIN, "PUT /api/v1/flow", &edited)] {
        assert!(reply.body.contains("allow.files") && !reply.body.contains("confidential"), "{reply:?}");
    }
}
