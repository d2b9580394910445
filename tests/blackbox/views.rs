//! `weirgate graph` and `weirgate top`.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::{Agent, program, wait_until};

const FLOW: &str = "processors:
  lines: { type: file_in, paths: [in.txt] }
  graph: { type: route, from: lines, routes: { long: this | length > 3 } }
  end: { type: file_out, from: [graph.long, graph.failure], path: out.txt }";

#[test]
fn a_flow_is_drawn_for_mermaid_and_for_graphviz() {
    let agent = Agent::new(FLOW);
    let mermaid = r#"flowchart LR
  p0(["lines<br>file_in"])
  p1["graph<br>route"]
  p2[("end<br>file_out")]
  p0 --> p1
  p1 -->|"long"| p2
  p1 -.->|"failure"| p2
"#;
    assert_eq!(agent.cli(&["graph", "flow.yaml"]).stdout, mermaid);
    agent.write("flow.dot", agent.cli(&["graph", "flow.yaml", "--format", "dot"]).stdout);
    let drawn = Command::new(program("dot")).arg("-Tplain").arg(agent.path("flow.dot")).output().unwrap();
    let drawn = String::from_utf8(drawn.stdout).unwrap();
    assert_eq!([drawn.matches("\nnode ").count(), drawn.matches("\nedge ").count()], [3, 3], "{drawn}");
}

#[test]
fn top_follows_a_running_agent_in_a_terminal_and_puts_the_terminal_back() {
    let mut agent = Agent::new(FLOW);
    agent.write("in.txt", "");
    agent.start().wait_until_running();
    let mut terminal = Command::new(program("script"));
    let top = format!("stty cols 120 rows 30; '{}' top; stty -a", env!("CARGO_BIN_EXE_weirgate"));
    terminal.args(["-qefc", &top]).arg(agent.path("screen")).env("WEIRGATE_DATA_DIR", agent.path("data"));
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    wait_until("it is drawn", || agent.read("screen").contains("q quits"));
    agent.json(&["stop", "end"]);
    agent.append("in.txt", "long one\n");
    let shows_it = |line: &str| line.contains("stopped") && line.contains("1  █·······");
    wait_until("it shows the queue", || agent.read("screen").lines().any(shows_it));
    terminal.stdin.as_ref().unwrap().write_all(b"q").unwrap();
    assert!(terminal.wait().unwrap().success());
    let screen = agent.read("screen");
    assert!(screen.contains('▇') && screen.rsplit_once("\x1b[?1049l").unwrap().1.contains(" icanon "), "{screen}");
    let piped = agent.cli(&["top"]).stdout;
    assert!(piped.lines().any(shows_it) && !piped.contains('\x1b'), "{piped}");
    assert_eq!(agent.stop().cli(&["top"]).code, Some(2));
}
