use super::*;
use crate::support::program;

const UNRULY: &str = r#"
#include "weirgate.h"
static volatile int seen;
static int deep(volatile int at) { return at < 0 ? 0 : deep(at + 1) + deep(at + 2); }
EXPORT(process) void process(void) {
    char word[32];
    content(word, sizeof word);
    seen++;
    switch (word[0]) {
    case 'l': for (;;) seen++;
    case 't': __builtin_trap();
    case 'g': __builtin_wasm_memory_grow(0, 1000); break;
    case 'r': seen = deep(0); break;
    case 'w': emit((void *)0x7fffffff, 5); break;
    case 'f': for (;;) pass();
    case 'n': pass(); fail(TEXT("no")); break;
    case 'd': break;
    case 's': word[0] = (char)('0' + seen); emit(word, 1); break;
    case 'c': emit(word, (unsigned)config(word, sizeof word)); break;
    case 'a':
        set_attribute(TEXT("from"), word, (unsigned)attribute(TEXT("file"), word, sizeof word));
        set_port(TEXT("other"));
        pass();
    }
}
"#;

pub fn compile(agent: &Agent, name: &str) {
    program("lld");
    let mut clang = Command::new(program("clang"));
    clang.args([
        "--target=wasm32",
        "-O2",
        "-nostdlib",
        "-Wl,--no-entry",
        "-Wall",
        "-Wextra",
        "-Wconversion",
        "-Werror",
        "-I",
    ]);
    clang
        .arg(example_folder("wasm"))
        .arg(format!("{name}.c"))
        .arg(format!("-o{name}.wasm"))
        .current_dir(agent.path(""));
    assert!(clang.status().unwrap().success());
}

#[test]
fn the_wasm_example_passes_its_tests() {
    let agent = example("wasm");
    compile(&agent, "decode");
    let ran = agent.cli(&["test"]);
    assert!(ran.stdout.ends_with("2 tests passed\n") && ran.code == Some(0), "{ran:?}");
}

#[test]
fn a_module_that_loops_traps_or_grows_fails_its_record_and_the_flow_goes_on() {
    let words = "seen seen loop seen trap grow recurse wild flood no drop seen config attribute";
    let mut agent =
        words_through(words, "type: wasm, module: unruly.wasm, fuel: 1000000, config: {a: 1}, ports: [success, other]");
    agent.append("flow.yaml", "  other: {type: file_out, from: step.other, path: 'other-{{ attr.from }}'}");
    agent.write("unruly.c", UNRULY);
    compile(&agent, "unruly");
    // Its memory lasts from record to record, until it traps.
    assert_eq!(agent.run_job().lines("stdout"), ["1", "2", "1", "3", r#"{"a":1}"#]);
    assert_eq!(agent.lines("other-words.txt"), ["attribute"]);
    let reasons = [
        "`fuel` of 1000000",
        "unreachable",
        "`memory` of 16 MiB",
        "the module failed",
        "out of bounds",
        "10000 records",
        "no",
    ];
    assert_failed(
        &agent,
        &["loop", "trap", "grow", "recurse", "wild", "flood", "no"].into_iter().zip(reasons).collect::<Vec<_>>(),
    );
}

#[test]
fn check_says_what_is_wrong_with_a_module() {
    let agent = words_through("", "type: wasm, module: m.wasm");
    let refusal = |message: &str| {
        let ran = agent.cli(&["check"]);
        assert!(ran.code == Some(2) && ran.stderr.contains(message), "{ran:?}");
    };
    refusal("No such file");
    agent.write("m.wasm", "(module)");
    refusal("not binary WebAssembly");
    for (source, message) in [
        ("EXPORT(other) void other(void) {}", "no function `process`"),
        ("static volatile int n; EXPORT(_initialize) void start(void) { for (;;) n++; }", "`fuel`"),
        (
            r#"__attribute__((import_module("wasi"), import_name("f"))) void f(void); EXPORT(process) void p(void) { f(); }"#,
            "imports `wasi.f`",
        ),
    ] {
        agent.write("m.c", format!("#include \"weirgate.h\"\n{source}"));
        compile(&agent, "m");
        refusal(message);
    }
}
