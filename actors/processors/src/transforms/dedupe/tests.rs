use std::time::Duration;

use weirgate_core::testing::{self, Bench, START, check, parsed};
use weirgate_core::{Clock, Timestamp};

use super::*;

/// Each call opens a new processor on the stored state, as after a crash.
fn passed(bench: &mut Bench<DedupeSettings>, input: &str) -> String {
    bench.process::<Dedupe>(input.split(' ').map(parsed)).unwrap().texts("success").join(" ")
}

fn set_clock(bench: &mut Bench<DedupeSettings>, now: Timestamp) {
    let context = testing::context(Clock::new(move || now));
    bench.session = Session::new(context, &["success".into()], bench.session.state().clone());
}

#[test]
fn a_repeat_is_dropped_until_the_window_has_passed() {
    let mut bench = Bench::new("{ key: this, window: 10m }");
    assert_eq!(passed(&mut bench, r#"1 2 1 "1""#), r#"1 2 "1""#);
    bench.advance(Duration::from_secs(400));
    assert_eq!(passed(&mut bench, "1 3"), "3");
    bench.advance(Duration::from_secs(400));
    assert_eq!(passed(&mut bench, "1 2 3 1"), "1 2");
}

#[test]
fn a_key_may_have_several_parts_and_a_record_without_one_fails() {
    let input = [r#"{"a":1,"b":1}"#, r#"{"a":1,"b":2}"#, r#"{"b":1,"a":1,"c":0}"#, r#"{"a":1}"#].map(parsed);
    let emitted = Bench::new("key: [a, b]").process::<Dedupe>(input).unwrap();
    assert_eq!(emitted.on("success").len(), 2);
    assert_eq!(emitted.reasons(), ["in `[a, b]`: the record has no `b`"]);
}

#[test]
fn restarts_change_nothing_and_the_state_stays_within_the_cap() {
    let mut bench = Bench::<DedupeSettings>::new("{ key: this, max_keys: 100 }");
    let mut running = Dedupe::open(bench.settings.clone(), &bench.session).unwrap();
    let (mut model, mut seed) = (std::collections::VecDeque::new(), 1_u64);
    let mut random = |below: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) % below
    };
    for _ in 0..400 {
        let length = if random(10) == 0 { 250 } else { 1 + random(8) };
        let keys: Vec<_> = (0..length).map(|_| random(300).to_string()).collect();
        let mut expected = Vec::new();
        for key in &keys {
            if !model.contains(key) {
                model.push_back(key.clone());
                model.drain(..model.len().saturating_sub(100));
                expected.push(key.clone());
            }
        }
        if random(3) == 0 {
            running = Dedupe::open(bench.settings.clone(), &bench.session).unwrap();
        }
        bench.session.begin(keys.iter().map(|key| parsed(key)).collect());
        running.process(&mut bench.session).unwrap();
        assert_eq!(bench.commit().unwrap().texts("success"), expected);
        assert!(bench.session.state().iter().map(|(_, page)| page.len()).sum::<usize>() < 4500);
    }
}

#[test]
fn a_small_batch_writes_one_short_page_and_repeats_write_nothing() {
    let mut bench = Bench::<DedupeSettings>::new("key: this");
    let mut dedupe = Dedupe::open(bench.settings.clone(), &bench.session).unwrap();
    let mut written = |key: u32| {
        bench.session.begin(vec![parsed(&key.to_string())]);
        dedupe.process(&mut bench.session).unwrap();
        bench.session.commit().unwrap().state.iter().flat_map(|(_, page)| page).map(|page| page.len()).sum::<usize>()
    };
    assert!((0..2000).map(&mut written).all(|bytes| (17..700).contains(&bytes)));
    assert_eq!(written(7), 0);
}

#[test]
fn a_clock_that_is_set_or_set_back_neither_forgets_nor_keeps_for_good() {
    let (mut bench, hours) = (Bench::new("key: this"), |hours: u64| Duration::from_secs(hours * 3600));
    set_clock(&mut bench, Timestamp::UNIX_EPOCH);
    assert_eq!(passed(&mut bench, "1"), "1");
    set_clock(&mut bench, START + hours(100));
    assert_eq!(passed(&mut bench, "1 2"), "2");
    set_clock(&mut bench, START);
    assert_eq!(passed(&mut bench, "1 2 3"), "3");
    set_clock(&mut bench, START + hours(2));
    assert_eq!(passed(&mut bench, "1 2 3"), "1 2 3");
}

#[test]
fn a_clock_that_jumps_ahead_while_it_runs_forgets_nothing() {
    let mut bench = Bench::<DedupeSettings>::new("key: this");
    let mut dedupe = Dedupe::open(bench.settings.clone(), &bench.session).unwrap();
    for expected in [1, 0] {
        bench.session.begin(vec![parsed("1")]);
        dedupe.process(&mut bench.session).unwrap();
        assert_eq!(bench.commit().unwrap().records.len(), expected);
        bench.time.set(bench.session.context().clock.now() + Duration::from_secs(8 * 3600));
    }
}

#[test]
fn a_clock_that_jumps_ahead_before_a_crash_forgets_nothing() {
    let mut bench = Bench::new("key: this");
    assert_eq!(passed(&mut bench, "1"), "1");
    bench.time.set(START + Duration::from_secs(8 * 3600));
    assert_eq!(passed(&mut bench, "1 2"), "2");
}

#[test]
fn keys_stored_under_another_setting_match_nothing() {
    let mut bench = Bench::new("key: a");
    assert_eq!(passed(&mut bench, r#"{"a":1}"#), r#"{"a":1}"#);
    bench.settings = testing::settings("key: b");
    assert_eq!(passed(&mut bench, r#"{"b":1}"#), r#"{"b":1}"#);
}

#[test]
fn a_page_stored_by_the_first_release_is_understood() {
    let mut bench = Bench::new("key: this");
    let key = 0xd365e75c0696258bef31adeb624c2d0a_u128.to_le_bytes();
    let page = [&[1, 0x80, 0x80, 0xc4, 0x89, 0xe5, 0xc5, 0xb2, 0x06, 0, 0, 1][..], &key, &[0]].concat();
    bench.session.set_state("000000000000", page);
    bench.session.set_state("000000000001", &b"damaged"[..]);
    bench.commit().unwrap();
    assert_eq!(passed(&mut bench, "1 2"), "2");
    assert_eq!(bench.session.context().monitor.snapshot().errors.len(), 1);
}

#[test]
fn limits_that_cannot_work_are_refused() {
    assert_eq!(check::<DedupeSettings>("{ key: id, window: 0s, max_keys: 2000000 }").1.errors(), 2);
}
