//! What users write: expressions, templates and flow files.

use weirgate::parsers::check_workflows;
use weirgate_core::settings::{SourceFile, Unset};
use weirgate_core::testing::{device, parsed};
use weirgate_core::{Expression, Template};
use weirgate_engine::plan::{Surroundings, load};
use weirgate_store::{Quota, StorageSettings};

use super::content::REGISTRY;
use super::{Harness, MAX_INPUT, READING, owned};

pub const ALL: &[Harness] = &[
    Harness::new("expression", expression, || {
        owned([
            b"temp * 1.8 + 32 > 90 and device in ['a', 'b'] or not (gps.lat is defined) if n < 0 else big // 2 ** 3 % 7",
            b"[device[-3:] | int(0) | pack('i16le') | unpack('u8', 1) | bits(4, 2) | signed(16), list[1:] | length]",
            b"{'t': ts | to_time | unix, 'h': this | tojson | base64 | from_base64 | hex | from_hex | text | sha1}",
            b"range(3) | list | batch(2) | slice(2) | join('-') | indent(2) | replace('-', device) | split('p') | sort",
            b"'%5.2f %s' | format(exact | round(2), attr.id ~ agent.id) | shift_left(8) | default(none)",
        ])
    })
    .in_mebibytes(48),
    Harness::new("template", template, || {
        owned([
            b"up/{{ device | upper }}/{{- temp }}{# note #}{% if on %}a{% elif n %}b{% else %}c{% endif %}",
            b"{% for name, value in this | items if name %}{% set x = loop.index %}{{ x }}={{ value }}{% endfor %}",
        ])
    })
    .in_mebibytes(48),
    Harness::new("flow_file", flow_file, || {
        let files = std::fs::read_dir(CONFIGS).unwrap().map(|entry| std::fs::read(entry.unwrap().path()));
        let mut flows: Vec<_> = files.flatten().filter(|flow| flow.len() < MAX_INPUT).collect();
        flows.sort();
        flows.push(b"x-a: &a {type: generate, cron: '0 2 * * *'}\nprocessors: {a: {<<: *a, count: \"${N:-3}\"}}".into());
        flows
    })
    .in_mebibytes(48),
    Harness::new("workflow", |it| _ = check_workflows(&String::from_utf8_lossy(it), &REGISTRY).unwrap(), || {
        owned([WORKFLOWS.as_bytes()])
    })
    .in_mebibytes(48),
];

const WORKFLOWS: &str = r#"workflows:
  a:
    schedule: { cron: "30 2 * * *" }
    params: { n: 3, day: "{{ run.time | strftime('%F') }}" }
    steps:
      copy: { type: flow, processors: { g: { type: generate, count: "${params.n}" }, o: { type: stdout, from: g } } }
      call: { type: workflow, after: copy, workflow: b, params: { m: "{{ steps.copy.written }}" }, retries: 2 }
      size: { type: decision, after: [copy, call], routes: { large: steps.call.sum > 20 } }
      tell: { type: sql, after: size.large, url: "sqlite://a.db", query: "SELECT :a", params: { a: [1] } }
      stop: { type: wait, after: failure, files: [a], timeout: 1m }
  b: { params: { m: }, steps: { add: { type: program, program: /bin/true } }, outputs: { sum: "{{ steps.add.json }}" } }
"#;

const CONFIGS: &str = match option_env!("CARGO_BIN_NAME") {
    Some(_) => concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs"),
    None => concat!(env!("CARGO_MANIFEST_DIR"), "/configs"),
};

fn expression(input: &[u8]) {
    if let Ok(expression) = String::from_utf8_lossy(input).parse::<Expression>() {
        let record = parsed(READING);
        _ = expression.eval(&record);
        _ = (expression.verdict(&record), expression.key(&record));
    }
}

fn template(input: &[u8]) {
    if let Ok(template) = String::from_utf8_lossy(input).parse::<Template>() {
        let mut text = String::new();
        if template.render(&parsed(READING), &mut text).is_ok() {
            assert!(text.starts_with(template.prefix()) && template.as_constant().is_none_or(|all| all == text));
        }
    }
}

/// The YAML, and through it the settings of every processor. Loading opens no file and no connection.
fn flow_file(input: &[u8]) {
    let quota = Quota::new(&StorageSettings::default(), None).unwrap();
    let variable = &|name: &str| if name.len() > 1 { Ok("127.0.0.1".into()) } else { Err(Unset::Missing) };
    let surroundings = Surroundings { registry: &REGISTRY, device: device(), connections: None, quota, variable };
    let (plan, findings) = load(&SourceFile::new("flow.yaml", String::from_utf8_lossy(input)), &surroundings);
    assert!(plan.is_some() || findings.errors() > 0 && !findings.to_string().is_empty());
}
