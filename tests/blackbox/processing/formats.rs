use std::process::Command;

use super::*;
use crate::support::program;

fn run(name: &str, arguments: &[&str], agent: &Agent) -> Vec<u8> {
    let output = Command::new(program(name)).args(arguments).current_dir(agent.path("")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

#[test]
fn small_and_large_content_is_packed_for_the_usual_tools_and_unpacked_from_them() {
    let mut random = fastrand::Rng::with_seed(1);
    let large: String = (0..200_000).map(|_| format!("{}\n", random.u64(..))).collect();
    for (tool, text) in ["gzip", "zstd"].into_iter().flat_map(|tool| [(tool, "short\n"), (tool, &large)]) {
        let mut agent = Agent::new(&format!(
            "processors:
  files: {{type: file_in, paths: [packed], format: whole, follow: false}}
  plain: {{type: decompress, from: files}}
  again: {{type: compress, from: plain, format: {tool}}}
  out: {{type: file_out, from: again, path: out, format: whole}}"
        ));
        agent.write("plain", text);
        agent.write("packed", run(tool, &["-c", "plain"], &agent));
        assert!(run(tool, &["-dc", "out"], agent.run_job()) == text.as_bytes(), "{tool}");
    }
}

#[test]
fn files_as_people_save_them_give_the_same_result_as_clean_ones() {
    let flow = "processors:
  rows: {type: file_in, paths: [a.csv], format: csv, follow: false}
  lines: {type: file_in, paths: [b.jsonl], follow: false}
  whole: {type: file_in, paths: [c.json], format: whole, follow: false}
  items: {type: split, from: whole, format: json}
  copy: {type: file_in, paths: [d.jsonl], format: whole, follow: false}
  cut: {type: split, from: copy}
  parsed: {type: parse, from: [lines, cut], format: json}
  placed: {type: lookup, from: [rows, parsed, items], table: rooms.csv, key: id}
  out: {type: stdout, from: placed}\n";
    let clean =
        [flow, "id,v\na,-1.5\n", "{\"id\":\"a\",\"v\":-1.5}\n", "[{\"id\":\"a\",\"v\":-1.5}]", "id,room\na,hall\n"];
    let mut saved = clean.map(|text| format!("\u{feff}\r\n{}\r\n", text.replace('\n', "\r\n")));
    saved[1] = "\u{feff}Meter readings;\r\nExported:;Monday\r\n;\r\nid;v\r\n;kWh\r\na;(1,5)\r\n;\r\n".into();
    saved[2] += "  \r\n";
    saved[4] = "\u{feff}Rooms\r\n\r\nid;room\r\n\"a\"; hall\r\n".into();
    for texts in [clean.map(String::from), saved] {
        let mut agent = Agent::new("");
        agent.write("d.jsonl", &texts[2]);
        ["flow.yaml", "a.csv", "b.jsonl", "c.json", "rooms.csv"]
            .iter()
            .zip(texts)
            .for_each(|(name, text)| agent.write(name, text));
        assert_eq!(agent.run_job().lines("stdout"), [r#"{"id":"a","v":-1.5,"room":"hall"}"#; 4]);
        assert!(agent.dead_letters().is_empty());
    }
}

#[test]
fn check_points_at_a_table_that_cannot_be_used() {
    let agent = following("type: lookup, table: rooms.csv, key: id");
    agent.write("rooms.csv", "name,room\na,hall\n");
    let ran = agent.cli(&["check"]);
    assert!(
        ran.code == Some(2) && ran.stderr.contains("it has no column `id`") && ran.stderr.contains("flow.yaml:4"),
        "{ran:?}"
    );
}
