use std::fs;

use rustix::process::Signal;

use crate::support::{Agent, curl, wait_until};

fn start_demo(options: &[&str]) -> Agent {
    let mut demo = Agent::new("");
    fs::create_dir(demo.path("tmp")).unwrap();
    let mut command = demo.command(&[&["demo"], options].concat());
    command.env("TMPDIR", demo.path("tmp"));
    demo.spawn(command);
    demo
}

fn has_left_nothing(demo: &Agent) -> bool {
    fs::read_dir(demo.path("tmp")).unwrap().next().is_none() && !demo.path("data").exists()
}

#[test]
fn the_demo_shows_the_queue_growing_and_everything_arriving() {
    let mut demo = start_demo(&["--stay"]);
    wait_until("it stays", || demo.read("stdout").contains("The console: "));
    let link =
        demo.lines("stdout").iter().find_map(|line| Some(line.split_once("in the console: ")?.1.to_owned())).unwrap();
    let (site, token) = link.split_once("#token=").unwrap();
    let (url, header) = (format!("{site}api/v1/provenance?processor=alarms"), format!("Authorization: Bearer {token}"));
    wait_until("the console has alarms", || curl("GET", &url, &["-H", &header], b"").body.contains("pump-"));
    demo.signal(Signal::INT);
    assert_eq!(demo.wait().code(), Some(0));
    let shown = demo.read("stdout");
    let outage = shown.lines().filter(|line| line.contains("DOWN"));
    let depths: Vec<u64> = outage.map(|row| row.split_whitespace().nth(4).unwrap().parse().unwrap()).collect();
    assert!(depths.is_sorted() && depths.last() > Some(&100), "{shown}");
    assert!(shown.contains("All 650 readings arrived, in order") && !shown.contains('\x1b'), "{shown}");
    assert_eq!(demo.log(), "");
    assert!(has_left_nothing(&demo));

    let suggested = shown.split("END").nth(1).unwrap().trim_start_matches('\'');
    let mut next = Agent::new(suggested);
    next.start();
    wait_until("the suggested flow prints", || next.read("stdout").starts_with("hello 1\n"));
    next.stop();
}

#[test]
fn an_interrupted_demo_cleans_up_and_claims_no_success() {
    let mut demo = start_demo(&[]);
    wait_until("it is under way", || demo.read("stdout").contains("s  up"));
    demo.signal(Signal::INT);
    assert_eq!(demo.wait().code(), Some(1));
    assert!(has_left_nothing(&demo));
}
