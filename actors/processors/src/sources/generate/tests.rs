use std::time::Duration;

use weirgate_core::testing::{Bench, START, check, context, settings};
use weirgate_core::{Clock, Timestamp};

use super::*;
use crate::schedule::Schedule;

type Generating = Bench<GenerateSettings>;

async fn read(bench: &mut Generating, source: &mut Generate) -> (Vec<String>, Progress) {
    let (emitted, progress) = bench.read(source).await.unwrap();
    (emitted.texts("success"), progress)
}

/// A wall clock that starts at `start` and follows tokio's paused one.
fn running_clock(start: Timestamp) -> Clock {
    let began = tokio::time::Instant::now();
    Clock::new(move || start + began.elapsed())
}

fn schedule(yaml: &str) -> Schedule {
    let settings = settings::<GenerateSettings>(yaml);
    settings.when().schedule(settings.when().zone().unwrap()).unwrap().unwrap()
}

#[tokio::test]
async fn a_count_is_made_in_full_batches_and_resumes_after_a_crash() {
    let (mut bench, mut made) = (Generating::new("{ count: 5000, content: '{{ attr.sequence }}' }"), Vec::new());
    for expected in [Progress::More, Progress::More, Progress::End, Progress::End] {
        let mut source = bench.open().unwrap();
        let (texts, progress) = read(&mut bench, &mut source).await;
        made.extend(texts);
        assert_eq!(progress, expected);
    }
    assert!(made.into_iter().eq((1..=5000).map(|number| number.to_string())));
    assert_eq!(bench.session.state().get(STATE_KEY).unwrap()[..], [1, 0x88, 0x27]);
}

#[tokio::test]
async fn large_content_makes_small_batches() {
    let mut bench = Generating::new(&format!("{{ count: 100, content: {} }}", "x".repeat(300_000)));
    let mut source = bench.open().unwrap();
    assert_eq!(read(&mut bench, &mut source).await.0.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_timer_makes_up_no_missed_tick_and_stores_nothing() {
    let mut bench = Generating::new("{ every: 1s, content: hi }");
    let mut source = bench.open().unwrap();
    read(&mut bench, &mut source).await;
    tokio::time::advance(Duration::from_secs(100)).await;
    let began = tokio::time::Instant::now();
    for _ in 0..3 {
        assert_eq!(read(&mut bench, &mut source).await.0, ["hi"]);
    }
    assert_eq!(began.elapsed().as_secs(), 2);
    assert_eq!(bench.session.state().iter().count(), 0);
}

#[test]
fn a_change_of_summer_time_neither_silences_a_frequent_job_nor_repeats_a_daily_one() {
    let slots = |cron: &str, start: &str| {
        let (schedule, start) =
            (schedule(&format!("{{ cron: '{cron}', time_zone: Europe/Berlin }}")), start.parse().unwrap());
        let all = std::iter::successors(Some(start), |slot| schedule.after(*slot).ok()).skip(1);
        all.take_while(|slot| *slot <= start + Duration::from_secs(6 * 3600)).count()
    };
    for night in ["2026-10-24T22:00:00Z", "2027-03-27T22:00:00Z"] {
        assert_eq!([slots("* * * * *", night), slots("30 2 * * *", night)], [360, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_time_of_day_is_in_utc_and_is_not_repeated_when_the_clock_is_set_back() {
    let daily = schedule("cron: 30 8 * * *");
    let first = daily.wait(&running_clock(START), None).await.unwrap();
    assert_eq!(first.to_string(), "2027-01-15T08:30:00Z");
    assert_eq!(daily.wait(&running_clock(START), Some(first)).await.unwrap().to_string(), "2027-01-16T08:30:00Z");
}

#[tokio::test(start_paused = true)]
async fn a_daily_job_that_has_run_is_not_repeated_after_a_restart_with_the_clock_set_back() {
    let mut bench = Generating::new("{ cron: 30 8 * * *, content: '{{ attr.time }}' }");
    for day in [15, 16] {
        let (ports, state) = (bench.settings.describe().ports, bench.session.state().clone());
        bench.session = Session::new(context(running_clock(START)), &ports, state);
        let mut source = bench.open().unwrap();
        assert_eq!(read(&mut bench, &mut source).await.0, [format!("2027-01-{day}T08:30:00Z")]);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (yaml, message) in [
        ("content: hi", "nothing says when"),
        ("every: 0s", "shortest period"),
        ("{ every: 1s, cron: '* * * * *' }", "both set"),
        ("cron: often", "not a schedule"),
        ("cron: 0 0 30 2 *", "never comes"),
        ("{ cron: '* * * * *', time_zone: Mars/Base }", "Mars/Base"),
        ("{ count: 1, content: '{{ n }}' }", "attr.sequence"),
    ] {
        let findings = check::<GenerateSettings>(yaml).1.to_string();
        assert!(findings.contains(message), "{findings}");
    }
}
