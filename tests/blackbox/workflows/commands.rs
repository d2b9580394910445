//! `weirgate job`.

use serde_json::json;

use super::{foreground, inner, runs, shell, started, states, step, until_there, wait_for_run, workflow};
use crate::support::Agent;

#[test]
fn a_run_is_held_started_suspended_resumed_and_rerun_and_the_next_waits_its_turn() {
    let steps = [
        shell("first", &format!("echo first >> trace; {}", until_there("go")), ""),
        shell("second", "cat mended", "after: first"),
    ];
    let mut agent = started(&workflow("", &[&steps[0], &steps[1]]));
    assert_eq!(agent.cli(&["job", "submit", "flow.yaml", "--hold"]).stdout, "1\n");
    wait_for_run(&agent, 1, "held: first=pending");
    assert_eq!(agent.json(&["job", "start", "1"])["state"], "running");
    assert_eq!(agent.json(&["job", "start", "main"])["state"], "queued");
    agent.json(&["job", "suspend", "1"]);
    agent.write("go", "");
    wait_for_run(&agent, 1, "suspended: first=succeeded second=pending");
    wait_for_run(agent.stop(), 2, "queued");
    agent.json(&["job", "kill", "2"]);
    agent.start().wait_until_running();
    assert_eq!(agent.cli(&["job", "resume", "1", "--wait"]).code, Some(1));

    agent.write("mended", "yes");
    assert_eq!(states(&agent.json(&["job", "rerun", "1", "--wait"])), "succeeded: first=succeeded second=succeeded");
    assert_eq!(agent.lines("trace").len(), 1);
    agent.stop().json(&["job", "rerun", "1", "--from", "first", "--wait"]);
    assert_eq!(agent.lines("trace").len(), 2);
    let log = agent.cli(&["job", "logs", "1", "second"]).stdout;
    assert!(
        log.contains("second: failed: it exited with status 1")
            && log.contains("second: yes")
            && !log.contains("first")
    );
    assert!(agent.cli(&["job", "list"]).stdout.contains("killed by local user"));
    for (call, cause) in
        [("show 9", "there is no run 9"), ("suspend 1", "has ended"), ("logs 1 frist", "did you mean `first`")]
    {
        let ran = agent.cli(&[&["job"], &call.split(' ').collect::<Vec<_>>()[..]].concat());
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{ran:?}");
    }
}

#[test]
fn a_dry_run_resolves_everything_and_changes_nothing() {
    let steps = [
        "make: { type: program, program: /bin/touch, args: ['{{ params.name }}-{{ params.size * 2 }}'] }",
        "show: { type: program, after: make, program: /bin/echo, args: ['{{ steps.make.status }}'] }",
    ];
    let mut agent = Agent::new(&workflow("params: { name: , size: 1 }", &steps));
    let dry_run = ["job", "submit", "--dry-run", "flow.yaml", "-p", "name=a", "-p", "size=21"];
    let preview = agent.json(&dry_run);
    assert_eq!(preview["params"], json!({ "name": "a", "size": 21 }));
    assert_eq!(preview["steps"][0]["action"], "/bin/touch \"a-42\"");
    assert_eq!(preview["steps"][1]["action"], "/bin/echo \"{{ steps.make.status }}\"");
    assert!(!agent.path("data").exists());

    agent.start().wait_until_running();
    assert_eq!(agent.json(&dry_run), preview);
    for (param, cause) in [("size=2", "`name`: it has no default"), ("nme=a", "did you mean `name`")] {
        let ran = agent.cli(&[&dry_run[..4], &["-p", param]].concat());
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{ran:?}");
    }
    assert!(agent.cli(&[&dry_run[..6], &["-p", "size=many"]].concat()).stderr.contains("must be a number"));
    agent.write("flow.yaml", agent.read("flow.yaml").replace("/bin/touch", "touch"));
    let ran = agent.cli(&dry_run);
    assert!(ran.code == Some(2) && ran.stdout.contains("is no program on this machine"), "{ran:?}");
    assert!(runs(&agent).is_empty() && !agent.path("a-42").exists() && agent.read("data/audit.jsonl").is_empty());
}

#[test]
fn a_retry_of_a_called_workflow_goes_on_from_the_step_that_failed() {
    let steps =
        [shell("once", "echo once >> trace", ""), shell("flaky", "[ -e tried ] || ! touch tried", "after: once")];
    let main = workflow("", &["call: { type: workflow, workflow: inner, retries: 1, retry_delay: 1ms }"]);
    let agent = Agent::new(&(main + &inner(&[&steps[0], &steps[1]])));
    assert_eq!(step(&foreground(&agent, 0, &[]), "call")["attempts"], 2);
    assert_eq!((agent.lines("trace").len(), runs(&agent).len()), (1, 2));
}
