//! Headless Chromium, driven over WebDriver. With `SCREENSHOTS=FOLDER`, each screen that a test walks is saved there.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{curl, free_port, program, wait_for, wait_until};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const SELECT_ALL: &str = "\u{e009}a\u{e000}";

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server";

pub struct Browser {
    driver: Child,
    session: String,
    width: u32,
    _profile: TempDir,
}

impl Browser {
    pub fn open(width: u32, height: u32) -> Self {
        let (chromium, port, profile) = (program("chromium"), free_port(), TempDir::new().unwrap());
        let mut driver = Command::new(program("chromedriver"));
        driver.arg(format!("--port={port}")).env("TMPDIR", profile.path()).stdout(Stdio::null()).process_group(0);
        let url = format!("http://127.0.0.1:{port}");
        let mut browser = Self { driver: driver.spawn().unwrap(), session: url.clone(), width, _profile: profile };
        wait_until("the driver answers", || curl("GET", &format!("{url}/status"), &[], b"").status == 200);
        let mut flags: Vec<_> = FLAGS.split(' ').chain(geteuid().is_root().then_some("--no-sandbox")).collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        let metrics =
            json!({ "width": width, "height": height, "pixelRatio": 1, "mobile": width < 700, "touch": false });
        let options = json!({ "binary": chromium, "args": flags, "mobileEmulation": { "deviceMetrics": metrics } });
        let wanted = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.call("session", json!({ "capabilities": { "alwaysMatch": wanted } })).unwrap();
        browser.session = format!("{url}/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// A GET if `body` is null.
    fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let (method, body) = if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
        let reply = curl(method, &format!("{}/{path}", self.session), &[], body.as_bytes());
        if reply.status == 200 { Ok(reply.json()["value"].take()) } else { Err(reply.body) }
    }

    pub fn go(&self, url: &str) {
        self.call("url", json!({ "url": url })).unwrap();
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).unwrap()
    }

    /// Tries until an element that matches `selector` and holds `text` takes the action.
    #[track_caller]
    fn act(&self, selector: &str, text: &str, action: &str, body: Value) {
        let find = "return [...document.querySelectorAll(arguments[0])]
            .find((it) => !it.disabled && it.checkVisibility() && it.textContent.includes(arguments[1]))";
        wait_for(&format!("`{selector}` with `{text}` takes a {action}"), || {
            let element = self.call("execute/sync", json!({ "script": find, "args": [selector, text] })).ok()?;
            let id = element.as_object()?.values().next()?.as_str()?;
            self.call(&format!("element/{id}/{action}"), body.clone()).ok()
        });
    }

    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        self.act(selector, text, "name", Value::Null);
    }

    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        self.act(selector, text, "click", json!({}));
    }

    #[track_caller]
    pub fn type_into(&self, selector: &str, keys: &str) {
        self.act(selector, "", "value", json!({ "text": keys }));
    }

    /// Wherever the focus is.
    pub fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }));
        self.call("actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] })).unwrap();
    }

    /// Checks what holds on every screen: no error, no markup from a record, and nothing wider than the window.
    #[track_caller]
    pub fn inspect(&self, screen: &str) {
        if let Some(folder) = std::env::var_os("SCREENSHOTS") {
            let picture = self.call("screenshot", Value::Null).unwrap();
            let picture = base64::engine::general_purpose::STANDARD.decode(picture.as_str().unwrap()).unwrap();
            std::fs::write(std::path::Path::new(&folder).join(format!("{screen}.png")), picture).unwrap();
        }
        let log = self.call("se/log", json!({ "type": "browser" })).unwrap();
        let is_refusal = |entry: &&Value| entry["source"] == "network" && entry.to_string().contains("/api/v1/");
        assert_eq!(log.as_array().unwrap().iter().find(|entry| !is_refusal(entry)), None, "on {screen}");
        let faults = "[window.injected, document.querySelector('#injected')]";
        assert_eq!(self.evaluate(faults), json!([null, null]), "on {screen}");
        assert!(self.evaluate("document.body.scrollWidth").as_u64() <= Some(self.width.into()), "{screen} is too wide");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let shown = self.call("execute/sync", json!({ "script": "return document.body.innerText", "args": [] }));
            eprintln!("the page shows {shown:?}, and logged {:?}", self.call("se/log", json!({ "type": "browser" })));
        }
        curl("DELETE", &self.session, &["--max-time", "10"], b"");
        _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        _ = self.driver.wait();
    }
}
