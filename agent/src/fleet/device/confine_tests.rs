use std::fs;
use std::os::unix::fs::symlink;

use schemars::JsonSchema;
use serde::Deserialize;
use tempfile::TempDir;
use weirgate_core::settings::Program;
use weirgate_core::{Session, Settings, Transform};

use super::*;

/// A type such as a program that embeds the agent might add.
struct Run;

#[derive(Deserialize, JsonSchema)]
struct RunSettings {
    #[serde(rename = "program")]
    _program: Program,
}

impl Settings for RunSettings {}

impl Transform for Run {
    type Settings = RunSettings;

    fn open(_: Arc<RunSettings>, _: &Session) -> anyhow::Result<Self> {
        Ok(Self)
    }

    fn process(&mut self, _: &mut Session) -> anyhow::Result<()> {
        anyhow::bail!("the flow is only checked")
    }
}

const AGENT: &str = "id: gw
vars: { logs: logs, outside: ../../log }
connections:
  hq: { url: 'mqtts://127.0.0.1', client_id: thing, tls: { cert: certs/gw.crt, key: certs/gw.key } }
fleet: { connection: hq, trusted_keys: [ops.pub] }
allow: { files: [., ../log/one.txt], programs: [../bin/good] }";

/// The help of each objection to a flow with these processors beside a source `in` and its sink.
fn objections(processors: &str) -> Vec<String> {
    objections_with("", processors)
}

fn objections_with(more_settings: &str, processors: &str) -> Vec<String> {
    let root = TempDir::new().unwrap();
    let etc = root.path().join("etc");
    ["etc/data", "etc/logs", "log", "bin"].iter().for_each(|it| fs::create_dir_all(root.path().join(it)).unwrap());
    fs::write(etc.join("agent.yaml"), format!("{AGENT}\n{more_settings}")).unwrap();
    symlink(root.path().join("log"), etc.join("link")).unwrap();
    symlink(root.path().join("missing"), etc.join("dangling")).unwrap();
    fs::write(root.path().join("bin/1"), "").unwrap();
    symlink(root.path().join("bin/1"), etc.join("renewed.pem")).unwrap();
    let config = Config::load(Some(&etc.join("agent.yaml")), Some(&etc.join("data"))).unwrap();
    let mut registry = crate::registry();
    registry.transform::<Run>("run");
    let flow = format!(
        "processors:\n  in: {{ type: generate, every: 1s, content: x }}\n  out: {{ type: stdout, from: in }}\n  {processors}"
    );
    let file = SourceFile::new(etc.join("pushed.yaml"), flow);
    let ((plan, _), mut findings) = (config.plan(&file, &registry).unwrap(), Findings::default());
    Confinement { file: &file, carried: &[], config: &config, own_flow: &etc.join("flow.yaml") }
        .check_plan(&plan, &mut findings);
    findings.all().iter().map(|finding| finding.help.clone()).collect()
}

fn writing(path: &str) -> Vec<String> {
    objections(&format!("it: {{ type: file_out, from: in, path: '{path}' }}"))
}

fn reading(paths: &str) -> Vec<String> {
    objections(&format!("it: {{ type: file_in, paths: ['{paths}'] }}\n  show: {{ type: stdout, from: it }}"))
}

#[track_caller]
fn assert_refused(objections: Vec<String>, cause: &str) {
    assert!(objections.len() == 1 && objections[0].contains(cause), "{objections:?}");
}

#[test]
fn files_under_an_allowed_folder_and_a_single_allowed_file_can_be_used() {
    for path in ["out.txt", "new/deep/out.txt", "logs/{{ attr.id }}", "out-{{ attr.id }}", "../log/one.txt"] {
        assert_eq!(writing(path), [""; 0], "{path}");
    }
    for paths in ["*.log", "logs/**", "link/one.txt"] {
        assert_eq!(reading(paths), [""; 0], "{paths}");
    }
}

#[test]
fn no_link_or_dots_lead_out_of_an_allowed_folder() {
    for path in ["../log/two.txt", "link/two.txt", "../etcetera/x", "link/{{ attr.id }}"] {
        assert_refused(writing(path), "allow.files");
    }
    for paths in ["logs/*/../../../log/*", "absent/../../log/two.txt", "dangling"] {
        assert_refused(reading(paths), "`..`");
    }
}

#[test]
fn a_template_of_constants_is_judged_by_where_it_leads() {
    assert_eq!(writing("{{ vars.logs }}/out.txt"), [""; 0]);
    assert_refused(writing("logs/{{ vars.outside }}/out.txt"), "allow.files");
}

#[test]
fn the_agents_own_files_are_closed_even_inside_an_allowed_folder() {
    for path in ["agent.yaml", "ops.pub", "flow.yaml", "data/fleet/ledger", "certs/gw.key", "./{{ attr.id }}"] {
        assert_refused(writing(path), "agent's own");
    }
    for paths in ["*", "*.yaml", "**/*.db", "d*/*", "data/*", "device.env", "logs/../agent.yaml"] {
        assert_refused(reading(paths), "agent's own");
    }
}

#[cfg(feature = "web")]
#[test]
fn the_web_tokens_and_key_are_closed_also_where_a_wildcard_would_find_them_behind_a_link() {
    let web = "web:
  token_file: admin.token
  tokens: { wall: { token_file: link/wall.secret } }
  tls: { cert: web.crt, key: renewed.pem, client_ca: clients.crt }";
    for paths in ["admin.token", "data/web-token", "web.crt", "clients.crt", "renewed.pem", "*.pem", "l*/*.secret"] {
        let flow = format!("it: {{ type: file_in, paths: ['{paths}'] }}\n  show: {{ type: stdout, from: it }}");
        assert_refused(objections_with(web, &flow), "agent's own");
    }
}

#[test]
fn only_listed_programs_can_be_named() {
    let running = |program| {
        objections(&format!("it: {{ type: run, from: in, program: {program} }}\n  end: {{ type: stdout, from: it }}"))
    };
    assert_eq!(running("../bin/good"), [""; 0]);
    assert_refused(running("../bin/other"), "allow.programs");
    assert_refused(running("in-an-allowed-folder"), "allow.programs");
}

#[test]
fn the_fleets_connection_can_be_shared_but_not_its_topics_or_client_id() {
    let sink = |keys| objections(&format!("it: {{ type: mqtt_out, from: in, when_full: hold, {keys} }}"));
    let source = |keys| objections(&format!("it: {{ type: mqtt_in, {keys} }}\n  show: {{ type: stdout, from: it }}"));
    assert_eq!(sink("connection: hq, topic: up"), [""; 0]);
    assert_eq!(source("connection: hq, topics: ['down/#']"), [""; 0]);
    assert_eq!(source("url: 'mqtt://127.0.0.1', topics: ['#']"), [""; 0]);
    assert_refused(sink("connection: hq, topic: weirgate/devices/gw/status"), "fleet control");
    assert_refused(sink("url: 'mqtt://localhost', client_id: thing, topic: up"), "fleet control");
    assert_refused(sink("url: 'mqtt://localhost', will: { topic: weirgate/all/pushes }, topic: up"), "fleet control");
    assert_refused(source("connection: hq, topics: ['+/all/#']"), "fleet control");
}
