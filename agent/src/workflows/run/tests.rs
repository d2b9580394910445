use weirgate_core::Period;
use weirgate_core::testing::START;

use super::*;

/// A step whose name starts with `pick` decides for `left`, and one that starts with `unless` is waived.
struct ByName;

impl Judge for ByName {
    fn verdict(&mut self, run: &Run, step: usize) -> Verdict {
        match &run.steps[step].rules.name {
            name if name.starts_with("pick") => {
                Verdict::End(Ending { outputs: Data(Map::from_iter([(BRANCH, "left")])), error: None })
            }
            name if name.starts_with("unless") => Verdict::Waive,
            _ => Verdict::Start,
        }
    }

    fn outputs(&self, _: &Run) -> Result<Data, String> {
        Ok(Data::default())
    }
}

/// Each step is `name link link …`. One whose name ends in `?` may fail.
fn begun(steps: &[&str], retries: u32) -> Run {
    let step = |words: &&str| {
        let mut words = words.split(' ').map(Text::from);
        let (name, after): (_, Vec<_>) = (words.next().unwrap(), words.collect());
        let (may_fail, follows_failure) = (name.ends_with('?'), after.contains(&FAILURE.into()));
        let retry_delay = Period::seconds(10);
        StepRun::new(Rules { name, after, retries, retry_delay, may_fail, follows_failure, ..Rules::default() })
    };
    let mut run = Run { steps: steps.iter().map(step).collect(), ..Run::default() };
    run.begin(START);
    run.advance(&mut ByName, START);
    run
}

/// Ends the first attempt or pause that is under way. Steps whose names start with `bad` fail.
fn one_move(run: &mut Run) -> bool {
    let is_busy = |step: &StepRun| matches!(step.state, StepState::Running | StepState::Retrying);
    let Some(at) = run.steps.iter().position(is_busy) else { return false };
    let error = run.steps[at].rules.name.starts_with("bad").then(|| "no".into());
    match run.steps[at].state {
        StepState::Running => run.finish(at, Ending { error, ..Ending::default() }, START),
        _ => run.retry(at),
    }
    run.advance(&mut ByName, START);
    true
}

fn states(run: &Run) -> String {
    let of_steps: Vec<_> = run.steps.iter().map(|step| step.state.to_string()).collect();
    format!("{}: {}", run.summary.state, of_steps.join(" "))
}

fn played(run: &mut Run) -> String {
    while one_move(run) {}
    states(run)
}

fn result(steps: &[&str]) -> String {
    played(&mut begun(steps, 0))
}

#[test]
fn a_fork_runs_side_by_side_and_its_join_waits_for_every_branch() {
    let mut run = begun(&["a", "b a", "c a", "d b c"], 0);
    one_move(&mut run);
    assert_eq!(states(&run), "running: succeeded running running pending");
    one_move(&mut run);
    assert_eq!(states(&run), "running: succeeded succeeded running pending");
    assert_eq!(played(&mut run), "succeeded: succeeded succeeded succeeded succeeded");
}

#[test]
fn the_branch_that_a_decision_does_not_take_is_skipped_up_to_the_join() {
    let steps = ["pick", "a pick.left", "b pick.right", "c b", "join a c"];
    assert_eq!(result(&steps), "succeeded: succeeded succeeded skipped skipped succeeded");
}

#[test]
fn a_waived_step_lets_the_next_run() {
    assert_eq!(result(&["unless", "a unless"]), "succeeded: skipped succeeded");
}

#[test]
fn a_failure_blocks_what_needs_it_takes_the_error_paths_and_fails_the_run() {
    let steps =
        ["bad", "good", "join bad good", "undo bad.failure", "no good.failure", "tidy join.done", "tell failure"];
    assert_eq!(result(&steps), "failed: failed succeeded blocked succeeded skipped succeeded succeeded");
    assert_eq!(result(&["good", "tell failure"]), "succeeded: succeeded skipped");
}

#[test]
fn a_step_that_may_fail_has_a_fallback_and_the_run_goes_on() {
    let steps = ["bad?", "spare bad?.failure", "next bad? spare", "tell failure"];
    assert_eq!(result(&steps), "succeeded: failed succeeded succeeded skipped");
}

#[test]
fn the_pause_doubles_and_no_clock_makes_it_longer() {
    let mut run = begun(&["bad"], 2);
    let at = |seconds: i64| START + jiff::SignedDuration::from_secs(seconds);
    for pause in [10, 20] {
        one_move(&mut run);
        let left = [at(0), at(4), at(-86_400), at(86_400)].map(|now| run.steps[0].time_until_retry(now).as_secs());
        assert_eq!(left, [pause, pause - 4, pause, 0]);
        one_move(&mut run);
    }
    assert_eq!((played(&mut run).as_str(), run.steps[0].attempts), ("failed: failed", 3));
}

#[test]
fn an_interruption_at_any_point_changes_no_result_where_a_retry_is_allowed() {
    let steps = ["a", "b a", "bad a", "pick b", "c pick.left", "d pick.right", "join c d bad", "tell failure"];
    let expected = played(&mut begun(&steps, 1));
    for moves in 0..12 {
        let mut run = begun(&steps, 1);
        (0..moves).for_each(|_| _ = one_move(&mut run));
        run = serde_json::from_str(&serde_json::to_string(&run).unwrap()).unwrap();
        run.interrupt(START);
        assert_eq!((played(&mut run), run.steps[2].failures), (expected.clone(), 2));
    }
}

#[test]
fn an_interrupted_step_with_no_retries_fails() {
    let mut run = begun(&["a", "tell failure"], 0);
    run.interrupt(START);
    run.advance(&mut ByName, START);
    assert_eq!(played(&mut run), "failed: failed succeeded");
    assert_eq!(run.summary.error.unwrap(), format!("a: {INTERRUPTED}"));
}

#[test]
fn a_suspended_run_finishes_its_step_and_starts_no_other() {
    let mut run = begun(&["a", "b a"], 0);
    run.suspend().unwrap();
    assert_eq!(played(&mut run), "suspended: succeeded pending");
    run.resume().unwrap();
    run.advance(&mut ByName, START);
    run.kill("ana", START).unwrap();
    assert_eq!(states(&run), "killed: succeeded killed");
    assert!(run.resume().unwrap_err().contains("has ended"));
}

#[test]
fn a_rerun_keeps_what_succeeded_and_decides_the_error_paths_again() {
    let mut run = begun(&["a", "bad a", "c bad", "other", "tidy c.done", "tell failure"], 0);
    assert!(run.rerun(&[]).unwrap_err().contains("is running"));
    played(&mut run);
    let mut from_the_start = run.clone();
    run.rerun(&[]).unwrap();
    assert_eq!(states(&run), "queued: succeeded pending pending succeeded pending pending");
    from_the_start.rerun(&["a".into()]).unwrap();
    assert_eq!(states(&from_the_start), "queued: pending pending pending succeeded pending pending");
}
