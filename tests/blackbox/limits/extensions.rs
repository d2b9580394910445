//! What `wasm` and `exec` emit. Each record says how much of what.

use super::*;
use crate::extensions::compile;

/// It writes in pieces, since it has no more memory than the agent.
const PROGRAM: &str = r#"
import json, sys
write = sys.stdout.write
for line in sys.stdin:
    record = json.loads(line)
    id, (kind, count) = record["id"], record["text"].split()
    start, piece, end = {
        "text": ('{"emit":"%s","text":"' % id, "a", '"}\n'),
        "values": ('{"emit":"%s","value":[' % id, "0,", '0]}\n'),
        "records": ("", '{"emit":"%s"}\n' % id, ""),
    }[kind]
    write(start)
    for done in range(0, int(count), 10000):
        write(piece * min(10000, int(count) - done))
    print(end + '{"ack":"%s"}' % id, flush=True)
"#;

const MODULE: &str = r#"
#include "weirgate.h"
static unsigned long long room[15 << 17];
EXPORT(process) void process(void) {
    char line[32], *text = (char *)room;
    unsigned count = 0, length = (unsigned)content(line, sizeof line);
    for (unsigned at = 0; at < length; at++)
        if (line[at] <= '9' && line[at] >= '0') count = count * 10 + (unsigned)(line[at] - '0');
    if (line[0] == 'r') while (count--) pass();
    if (line[0] == 't') for (unsigned part; count; count -= part) emit(text, part = count < sizeof room ? count : sizeof room);
    if (line[0] == 'v') {
        for (unsigned at = 0; at <= count / 4; at++) room[at] = 0x302C302C302C302C;
        text[0] = '[', text[2 * count] = ']';
        emit_json(text, 2 * count + 1);
    }
}
"#;

fn refuses_too_much(step: &str, prepare: impl Fn(&Agent)) {
    let too_much = [("text", [8 * MIB + 1, HUGE]), ("values", [263_000, 7_000_000]), ("records", [10_001, 5_000_000])];
    let source = "input: { type: file_in, paths: [in], follow: false }";
    let mut agent = agent_with(&format!("{source}\n  step: {{ from: input, type: {step} }}"));
    let lines = too_much.iter().flat_map(|(kind, counts)| counts.map(|count| format!("{kind} {count}\n")));
    agent.write("in", String::from_iter(lines) + "values 3\n");
    prepare(&agent);
    run_capped(&mut agent);
    assert_refused(&agent, 6, "over 8 MiB or 10000 records");
    assert_eq!(agent.lines("passed"), ["passed"]);
}

#[test]
fn a_program_that_emits_too_much_fails_only_that_record() {
    let step = format!("exec, program: {:?}, args: [emit.py]", program("python3"));
    refuses_too_much(&step, |agent| agent.write("emit.py", PROGRAM));
}

#[test]
fn a_module_that_emits_too_much_fails_only_that_record() {
    refuses_too_much("wasm, module: emit.wasm, fuel: 1000000000", |agent| {
        agent.write("emit.c", MODULE);
        compile(agent, "emit");
    });
}
