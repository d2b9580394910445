//! `weirgate check` on workflows.

use super::workflow;
use crate::support::Agent;

#[test]
fn each_mistake_is_shown_at_its_line_with_a_way_out() {
    let first = "a: { type: program, program: /bin/true }";
    let flow = |settings: &str| {
        format!(
            "b: {{ type: flow, processors: {{ g: {{ type: generate, {settings} }}, o: {{ type: stdout, from: g }} }} }}"
        )
    };
    let cases = [
        ("b: { type: progam }", "did you mean `program`?"),
        ("b: { type: program, program: /bin/true, retrys: 2 }", "did you mean `retries`?"),
        ("b: { type: program, program: /bin/true, after: aa }", "there is no step named `aa`"),
        ("b: { type: program, program: /bin/true, after: a.error }", "a.failure, a.done"),
        ("b: { type: program, program: /bin/true, after: b }", "wait for each other"),
        ("b: { type: program, program: /bin/true, after: [a, a.failure] }", "whether or not this way is taken"),
        ("b: { type: program, program: /bin/true, when: steps.a.status == 0 }", "`a` may not have ended"),
        ("b: { type: decision, after: a, routes: { x: steps.a.stdot } }", "did you mean `stdout`?"),
        ("b: { type: decision, routes: { x: params.dayy } }", "did you mean `day`?"),
        ("b: { type: mqtt, url: 'mqtt://127.0.0.1', topic: t, json: { d: '{{ day }}' } }", "`day` means nothing here"),
        ("b: { type: http, connection: hq }", "there is no connection named `hq`"),
        ("b: { type: wait, files: ['${params.day}'] }", "write {{ params.day }}"),
        ("b: { type: workflow, workflow: mian }", "did you mean `main`?"),
        ("b-c: { type: program, program: /bin/true }", "cannot name a step"),
        (&flow("every: 1s"), "`g` never ends"),
        (&flow("count: 1, contnet: x"), "did you mean `content`?"),
        (&flow("count: '${params.dayy}'"), "did you mean `day`?"),
    ];
    for (second, advice) in cases {
        let ran = Agent::new(&workflow("params: { day: }", &[first, second])).cli(&["check", "flow.yaml"]);
        let is_told =
            ran.stderr.contains(advice) && ran.stderr.contains("flow.yaml:6:") && ran.stderr.ends_with("1 error\n");
        assert!(ran.code == Some(2) && is_told, "{second}\n{}", ran.stderr);
    }
    let told = |keys: &str, step: &str| Agent::new(&workflow(keys, &[step])).cli(&["check", "flow.yaml"]).stderr;
    assert!(told("schedule: { cron: '0 2 * * *', time_zone: Mars/Base }", first).contains("flow.yaml:3:47"));
    assert!(told("shedule: x", first).contains("did you mean `schedule`?"));
    assert!(told("", "a: { type: workflow, workflow: main }").contains("main -> main"));
}
