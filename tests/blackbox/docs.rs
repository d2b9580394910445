//! The pages in docs/, followed as they are written.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Agent, Mosquitto, Ran};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md")).chain([root().join("README.md")]);
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// Each fenced block's language and text.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2)
}

fn shell(agent: &Agent, script: &str) -> Ran {
    let programs = Path::new(env!("CARGO_BIN_EXE_weirgate")).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec 2>&1; PATH='{}':$PATH; {script}", programs.display())]);
    Ran::of(shell.current_dir(agent.path("")).env("WEIRGATE_DATA_DIR", agent.path("data")))
}

/// A transcript shows some of the lines that are printed, in their order, with `…` for any text.
fn follow(agent: &Agent, transcript: &str) {
    for step in transcript.split("$ ").skip(1) {
        let (command, shown) = step.split_once('\n').unwrap();
        let printed = shell(agent, command).stdout;
        let mut rest = printed.as_str();
        for piece in shown.split(['\n', '…']) {
            rest = rest.split_once(piece).unwrap_or_else(|| panic!("`{command}` lacks `{piece}`:\n{printed}")).1;
        }
    }
}

#[test]
fn the_tutorial_works_as_it_is_written() {
    let (mut agent, mut broker, mut watcher) = (Agent::new(""), Mosquitto::stopped(), None);
    let page = fs::read_to_string(root().join("docs/tutorial.md")).unwrap();
    for (language, text) in blocks(&page.replace("mqtt://127.0.0.1:18830", &broker.url())) {
        match language {
            "json" => agent.write("readings.jsonl", text),
            "yaml" => agent.write("flow.yaml", text),
            "console" => follow(&agent, text),
            "sh" if text.starts_with("mosquitto") => watcher = Some(broker.resume().watch("up/#")),
            "sh" => {
                agent.start().wait_until_running();
                assert_eq!(shell(&agent, text).code, Some(0));
            }
            _ => assert_eq!(watcher.take().unwrap().lines(3), text.lines().collect::<Vec<_>>()),
        }
    }
    assert!(watcher.is_none());
    agent.stop();
}

#[test]
#[cfg(all(feature = "processing", feature = "extensions", feature = "field", feature = "http"))]
fn every_whole_flow_on_a_page_passes_check() {
    let is_flow = |(language, text): &(&str, &str)| *language == "yaml" && text.lines().any(|it| it == "processors:");
    let mut checked = 0;
    for (path, page) in pages() {
        for (_, flow) in blocks(&page).filter(is_flow) {
            let variables = flow.split("${").skip(1).filter_map(|rest| rest.split([':', '}']).next());
            let agent = Agent::new(flow);
            let ran = Ran::of(agent.command(&["check"]).envs(variables.map(|name| (name, "long.enough.example"))));
            assert_eq!(ran.code, Some(0), "{}: {}", path.display(), ran.stderr);
            checked += 1;
        }
    }
    assert!(checked > 15);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), ""))
    };
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let links = prose(&page).flat_map(|text| text.split("](").skip(1)).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.parent().unwrap().join(file) };
            let has_heading =
                |text: String| prose(&text).flat_map(str::lines).filter_map(anchor).any(|it| it == heading);
            if !target.exists() || !heading.is_empty() && !fs::read_to_string(&target).is_ok_and(has_heading) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
