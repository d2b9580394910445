//! Flow files, what they name, and lines.

use super::*;
use crate::support::Ran;

#[track_caller]
fn check_refuses(files: &[(&str, &[u8])], words: &str) {
    let agent = Agent::new("");
    files.iter().for_each(|(name, content)| agent.write(name, content));
    let ran = Ran::of(&mut capped(&agent, &["check", "flow.yaml"]));
    let said = ran.stderr + &ran.stdout;
    assert!(ran.code == Some(2) && said.contains(words), "{words}: {:?}: {said:.600}", ran.code);
}

fn with_step(step: &str) -> String {
    format!(
        "processors:\n  a: {{type: generate, count: 1}}\n  b: {{from: a, type: {step}}}\n  c: {{type: stdout, from: b}}\n"
    )
}

#[test]
fn a_flow_file_past_a_limit_is_refused() {
    type Flow = fn(usize) -> String;
    let cases: [(Flow, _, _); 9] = [
        (|size| " ".repeat(size), [4 * MIB + 1, HUGE], "4 MiB"),
        (|depth| "- ".repeat(depth) + "1", [65, MIB], "64 levels"),
        (|count| format!("[{}]", "1,".repeat(count)), [200_000, 2_000_000], "200000 values"),
        (
            |levels| {
                (0..levels).fold("a0: &a0 1\n".into(), |all, it| format!("{all}a{0}: &a{0} [*a{it}, *a{it}]\n", it + 1))
            },
            [17, 60],
            "200000 values",
        ),
        (
            |count| (0..count).fold("processors:\n".into(), |all, it| all + &format!("  p{it}: {{type: generate}}\n")),
            [1001, 40_000],
            "1000 processors",
        ),
        (|size| format!("processors: {{? {} : {{type: generate}}}}", "p".repeat(size)), [65, MIB], "64"),
        (
            |count| {
                let steps = (0..count).map(|it| format!("s{it}: {{type: wait, files: [a]}},"));
                format!("workflows: {{main: {{steps: {{{}}}}}}}", String::from_iter(steps))
            },
            [101, 20_000],
            "100 steps",
        ),
        (|count| with_step(&format!("filter, when: 'a in [{}]'", "1,".repeat(count))), [5000, MIB], "10000 words"),
        (|depth| with_step(&format!("filter, when: 'a{}'", " + 1".repeat(depth))), [101, 4900], "deeper than 100"),
    ];
    for (flow, sizes, words) in cases {
        sizes.into_iter().for_each(|size| check_refuses(&[("flow.yaml", flow(size).as_bytes())], words));
    }
}

#[test]
fn a_table_or_a_module_that_is_too_large_is_refused() {
    for (step, most) in [("lookup, key: this, table: named", 8), ("wasm, module: named", 16)] {
        for size in [most * MIB + 1, HUGE] {
            let (flow, content) = (with_step(step), vec![b'a'; size]);
            check_refuses(&[("flow.yaml", flow.as_bytes()), ("named", &content)], &format!("{most} MiB"));
        }
    }
}

#[test]
fn a_line_that_is_too_long_is_refused_and_the_next_is_read() {
    let mut agent = agent_with("step: { type: file_in, paths: [in], follow: false }");
    agent.write("in", [vec![b'a'; MIB + 1], vec![b'a'; HUGE], b"sound\n".into()].join(&b'\n'));
    run_capped(&mut agent);
    assert_refused(&agent, 2, "1 MiB");
    assert_eq!(agent.lines("passed"), ["passed"]);
}
