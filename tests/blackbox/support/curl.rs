//! HTTP requests, made as a user would make them.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::program;

#[derive(Debug)]
pub struct Reply {
    /// 0 if there was none.
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn json(self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn is(&self, status: u16, cause: &str) {
        assert!(self.status == status && self.body.contains(cause), "{self:?}");
    }
}

pub fn curl(method: &str, url: &str, options: &[&str], body: &[u8]) -> Reply {
    let mut curl = Command::new(program("curl"));
    curl.args(["-sig", "--noproxy", "*", "--path-as-is", "-H", "Expect:", "-X", method, url]).args(options);
    curl.args(if body.is_empty() { &[][..] } else { &["--data-binary", "@-"] });
    let mut curl = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    curl.stdin.take().unwrap().write_all(body).unwrap();
    let output = String::from_utf8_lossy(&curl.wait_with_output().unwrap().stdout).into_owned();
    let (head, body) = output.split_once("\r\n\r\n").unwrap_or_default();
    let status = head.split(' ').nth(1).map_or(0, |status| status.parse().unwrap());
    Reply { status, head: head.to_lowercase(), body: body.into() }
}
