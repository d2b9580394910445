//! `weirgate check`: each mistake with its line, a caret and a suggestion.

use crate::support::{Agent, Ran};

const FLOW: &str = "\
processors:
  source: { type: mqtt_in, url: 'mqtt://127.0.0.1:1', topics: [s] }
  reading: { type: parse, from: source, format: json }
  warm: { type: filter, from: reading, when: temp > 20 }
  convert: { type: set, from: warm, fields: { f: temp * 1.8 } }
  show: { type: stdout, from: convert }
";

fn check(flow: &str) -> Ran {
    Agent::new(flow).cli(&["check", "flow.yaml"])
}

/// The line number, the text above the carets, the message and the help of the first finding.
fn first_finding(ran: &Ran) -> (usize, String, String, String) {
    let [message, _, shown, carets, help] = ran.stderr.lines().take(5).collect::<Vec<_>>()[..] else {
        panic!("{ran:?}")
    };
    let marked = shown.chars().zip(carets.chars()).filter(|(_, mark)| *mark == '^').map(|(letter, _)| letter);
    (shown.split(' ').next().unwrap().parse().unwrap(), marked.collect(), message.into(), help.into())
}

#[test]
fn a_sound_flow_passes_and_leaves_no_data_folder() {
    let agent = Agent::new(FLOW);
    let ran = agent.cli(&["check"]);
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""));
    assert_eq!(ran.stdout, "valid: a flow that runs until stopped, with 5 processors\n");
    assert!(!agent.path("data").exists());
}

#[test]
fn a_no_break_space_is_named() {
    for (plain, pasted) in [("  show", "\u{a0}\u{a0}show"), ("warm: ", "warm:\u{a0}"), ("temp > 20", "temp\u{a0}> 20")]
    {
        let ran = check(&FLOW.replace(plain, pasted));
        assert!(ran.code == Some(2) && ran.stderr.contains("has a no-break space"), "{ran:?}");
    }
}

#[test]
fn each_kind_of_mistake_is_shown_at_its_place_with_a_suggestion() {
    // What is replaced, with what; then the line, what is marked, and words of the message and of the help.
    let mistakes = [
        ("topics:", "topisc:", 2, "topisc", "unknown key", "did you mean `topics`?"),
        ("type: filter", "type: fliter", 4, "fliter", "unknown type", "did you mean `filter`?"),
        ("processors:", "procesors:", 1, "procesors", "unknown key", "did you mean `processors`?"),
        ("from: warm", "from: wram", 5, "wram", "no processor named", "did you mean `warm`?"),
        ("from: warm", "from: warm.cold", 5, "warm.cold", "no port `cold`", "warm.success"),
        ("from: source", "from: [source, convert]", 4, "reading", "cycle: ", "only move forward"),
        ("temp > 20", "temp > > 20", 4, "temp > > 20", "unexpected `>`", "quotes"),
        ("temp > 20", "temp = 20", 4, "temp = 20", "does not parse", "write `==`"),
        ("temp > 20", "temp | rond > 20", 4, "temp | rond > 20", "no filter `rond`", "did you mean `round`?"),
        ("temp > 20", "temp > vars.limit", 4, "temp > vars.limit", "`vars.limit` is not set", "agent.yaml"),
        ("127.0.0.1:1", "${NO_SUCH_HOST}", 2, "'mqtt://${NO_SUCH_HOST}'", "is not set", "give a default"),
        ("temp * 1.8", "Main hall", 5, "Main hall", "does not parse", "under `values`"),
        ("[s]", "[“s”]", 2, "“s”", "for quotes", "straight"),
        ("temp * 1.8", "temp && on", 5, "temp && on", "does not parse", "`and`"),
        ("format: json", "format: jsno", 3, "jsno", "", "did you mean `json`?"),
        ("from: reading", "from: source", 3, "reading", "nothing reads", "add a sink"),
    ];
    let mut wrong = Vec::new();
    for (sound, mistake, line, marked, message, help) in mistakes {
        let ran = check(&FLOW.replace(sound, mistake));
        let found = first_finding(&ran);
        let is_right =
            (found.0, found.1.as_str()) == (line, marked) && found.2.contains(message) && found.3.contains(help);
        wrong.extend((ran.code != Some(2) || !is_right).then(|| format!("{mistake}\n{}", ran.stderr)));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_missing_variable_is_one_mistake_and_not_also_a_bad_address() {
    assert!(check(&FLOW.replace("127.0.0.1:1", "${NO_SUCH_HOST}")).stderr.ends_with("\n1 error\n"));
}

#[test]
fn all_the_mistakes_are_found_in_one_go_and_can_be_had_as_json() {
    let agent = Agent::new(&FLOW.replace("type: filter", "type: fliter").replace("from: convert", "from: covert"));
    let ran = agent.cli(&["check", "--json"]);
    let answer: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    let lines: Vec<_> = answer["findings"].as_array().unwrap().iter().map(|it| it["line"].as_u64().unwrap()).collect();
    assert_eq!((ran.code, &answer["valid"], lines), (Some(2), &false.into(), vec![4, 6]));
    assert_eq!(agent.cli(&["run"]).code, Some(2));
}

#[test]
fn a_sink_that_could_hold_up_another_is_a_warning_until_the_flow_chooses() {
    let uplink = "  cloud: { type: mqtt_out, from: convert, url: 'mqtt://127.0.0.1:2', topic: up }\n";
    let ran = check(&(FLOW.to_owned() + uplink));
    let (line, marked, message, help) = first_finding(&ran);
    assert_eq!((ran.code, line, marked.as_str()), (Some(0), 7, "cloud"));
    assert!(message.contains("`show` gets nothing either") && help.contains("when_full: drop_oldest"), "{ran:?}");
    assert_eq!(check(&(FLOW.to_owned() + &uplink.replace("up }", "up, when_full: hold }"))).stderr, "");
}

#[test]
fn a_flow_saved_by_a_windows_editor_reads_the_same() {
    let windows = format!("\u{feff}{}\r\n", FLOW.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16] {
        let agent = Agent::new("");
        agent.write("flow.yaml", saved);
        assert_eq!(agent.cli(&["check"]).stdout, check(FLOW).stdout);
    }
}

#[test]
fn an_empty_deep_or_exploding_file_is_refused_with_the_cause() {
    let doubling = (0..40).map(|at| format!("x-{}: &a{} [*a{at}, *a{at}]\n", at + 1, at + 1)).collect::<String>();
    let files = [
        (String::new(), "processors"),
        (format!("processors: {}", "[".repeat(100_000)), "recursion limit"),
        (format!("x-0: &a0 [1]\n{doubling}"), "values"),
    ];
    for (file, cause) in files {
        let ran = check(&file);
        assert_eq!(ran.code, Some(2));
        assert!(ran.stderr.contains(cause) && ran.stderr.len() < 2000, "{:.2000}", ran.stderr);
    }
}

#[test]
fn a_huge_or_hostile_value_and_a_flood_of_mistakes_give_a_short_and_plain_answer() {
    let agent = Agent::new(&format!("processors: {{a: {{type: stdout, from: \"\\e[2J{}\"}}}}", "x".repeat(50_000)));
    for ran in [agent.cli(&["check"]), agent.cli(&["check", "--json"]), agent.cli(&["run"])] {
        let shown = ran.stdout + &ran.stderr;
        assert!(shown.contains("no processor named") && shown.len() < 6000 && !shown.contains('\x1b'), "{shown:.2000}");
    }
    let ran = check(&(0..1000).fold(FLOW.into(), |flow: String, number| flow + &format!("key{number}: 1\n")));
    assert_eq!((ran.stderr.matches("error: ").count(), ran.stderr.lines().last()), (100, Some("1,000 errors")));
    let keys: String = (0..50_000).map(|number| format!("key{number}: 1, ")).collect();
    assert!(check(&FLOW.replace("format: json", &(keys + "format: json"))).stderr.ends_with("\n100 errors\n"));
}
