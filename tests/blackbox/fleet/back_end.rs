//! Another back end, written from docs/fleet-protocol.md, that shares no code with the agent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA256, digest};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use super::Fleet;
use crate::support::{Peer, retained};

pub struct BackEnd {
    key: Ed25519KeyPair,
    pub peer: Peer,
    pub prefix: &'static str,
}

impl BackEnd {
    pub fn new(fleet: &Fleet, key_file: &str) -> Self {
        let der = STANDARD.decode(&fleet.desk.lines(key_file)[1]).unwrap();
        let key = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der).unwrap();
        Self { key, peer: fleet.broker.peer(), prefix: "weirgate" }
    }

    pub fn sign(&self, kind: &str, body: &Value) -> String {
        let signature = self.key.sign(format!("weirgate-1\n{kind}\n{}\n{body}", self.prefix).as_bytes());
        let (key, signature) = (STANDARD.encode(self.key.public_key()), STANDARD.encode(signature));
        json!({ "key": key, "signature": signature, "body": body.to_string() }).to_string()
    }

    /// Uploads a flow, and gives the body of a push of it.
    pub fn body(&mut self, version: u64, to: Value, flow: &str) -> Value {
        let bundle = json!({ "format": 1, "name": "flow.yaml", "flow": flow, "files": {} }).to_string();
        let sha256: String = digest(&SHA256, bundle.as_bytes()).as_ref().iter().map(|it| format!("{it:02x}")).collect();
        self.peer.send(retained(&format!("weirgate/bundles/{sha256}/0"), &bundle));
        let bundle = json!({ "sha256": sha256, "size": bundle.len() });
        let run = json!({ "bundle": bundle, "trial_ms": 0, "max_failure_percent": 10 });
        json!({ "version": version, "to": to, "action": { "run": run } })
    }

    pub fn send(&mut self, payload: &str) {
        self.peer.send(retained("weirgate/devices/gw/pushes", payload));
    }
}
