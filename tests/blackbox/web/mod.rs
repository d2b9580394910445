//! The REST API, the metrics and the console.

mod access;
mod api;
mod console;
#[cfg(all(feature = "workflows", feature = "field"))]
mod jobs;

use serde_json::Value;

use crate::support::{Agent, Reply, curl, free_port, wait_until};

const ADMIN: &str = "admin-0123456789abcdef";
const READER: &str = "reader-0123456789abcdef";

const FLOW: &str = "processors:
  lines: { type: file_in, paths: [in.txt] }
  reading: { type: parse, from: lines, format: json }
  level: { type: route, from: reading, routes: { hot: temp > 30, mild: temp <= 30 } }
  alarm: { type: file_out, from: level.hot, path: hot.txt }
  plain: { type: file_out, from: level.mild, path: mild.txt }
";

/// A running agent with the admin token `ana` and the read-only one `wall`.
struct Site {
    agent: Agent,
    url: String,
}

impl Site {
    fn start(flow: &str, more_settings: &str) -> Self {
        let (mut agent, port) = (Agent::new(flow), free_port());
        let tokens = format!("{{ ana: {{ token_file: ana.token, role: admin }}, wall: {{ token: {READER} }} }}");
        agent.write("agent.yaml", format!("web: {{ listen: '127.0.0.1:{port}', tokens: {tokens} }}\n{more_settings}"));
        agent.write("ana.token", format!("\u{feff}{ADMIN}\r\n"));
        agent.write("in.txt", "");
        agent.start_with(&[("SECRET", "hunter2-hunter2"), ("UNIT", "celsius")]);
        let site = Self { agent, url: format!("http://127.0.0.1:{port}") };
        wait_until("it is healthy", || site.call("", "GET /healthz", "").status == 200);
        site
    }

    /// `operation` is a method and a path.
    fn call(&self, token: &str, operation: &str, body: impl AsRef<[u8]>) -> Reply {
        let ((method, path), header) = (operation.split_once(' ').unwrap(), format!("Authorization: Bearer {token}"));
        let options = if token.is_empty() { &[][..] } else { &["-H", &header] };
        curl(method, &format!("{}{path}", self.url), options, body.as_ref())
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.call(READER, &format!("GET /api/v1/{path}"), "").json()
    }

    fn post(&self, path: &str, body: impl AsRef<[u8]>) -> Reply {
        self.call(ADMIN, &format!("POST /api/v1/{path}"), body)
    }
}
