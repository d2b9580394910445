use super::*;

const COUNT: &str = "{ size: 30s, fields: { n: count() } }";
const EVENTS: &str = "{ size: 10s, time: 1700000000 + t, fields: { sum: sum(t) } }";

/// The scenes on event time are in November 2023, which this shortens.
fn from_2023(expected: &str) -> String {
    expected.replace("start:", "start:2023-11-14T22:").replace("end:", "end:2023-11-14T22:")
}

#[test]
fn each_function_leaves_out_what_is_missing_and_a_bad_value_fails_its_whole_record() {
    scene::<Window>(
        "{ size: 1m, key: d, fields: { n: count(), c: count(v), sum: sum(v), mean: avg(v), lo: min(v), hi: max(v),
           a: first(v), z: last(v), up: delta(v), sd: stddev(v) } }",
        "{'d':'x','v':2}; {'d':'x','v':6}; {'d':'x'}; {'d':'x','v':null}; {'d':'x','v':'7'}; {'d':'x','v':4.0}; wait 2m",
        "0 ! `v` is text, not a number; `| float` turns text into a number
         60 {d:x,start:08:00:00Z,end:08:01:00Z,n:5,c:3,sum:12.0,mean:4.0,lo:2,hi:6,a:2,z:4.0,up:2.0,sd:2.0}",
    );
}

#[test]
fn sums_are_exact_for_integers_and_lose_nothing_to_rounding_for_floats() {
    scene::<Window>(
        "{ size: 1m, fields: { i: sum(i), f: sum(f) } }",
        "{'i':18446744073709551615,'f':1e100}; {'i':2,'f':0.5}; {'f':-1e100}; end",
        "0 {start:08:00:00Z,end:08:01:00Z,i:18446744073709551617,f:0.5}",
    );
}

#[test]
fn a_sliding_window_counts_a_record_in_each_window_that_covers_it() {
    scene::<Window>(
        "{ size: 30s, every: 10s, fields: { sum: sum(this) } }",
        "1; wait 15s; 10; wait 1h",
        "10 {start:07:59:40Z,end:08:00:10Z,sum:1}
         20 {start:07:59:50Z,end:08:00:20Z,sum:11}
         30 {start:08:00:00Z,end:08:00:30Z,sum:11}
         40 {start:08:00:10Z,end:08:00:40Z,sum:10}",
    );
}

#[test]
fn a_backlog_falls_into_the_windows_in_which_it_arrived() {
    scene::<Window>(
        COUNT,
        "queued 1; queued 2; wait 40s; queued 3; down 1m; 4; end",
        "100 {start:08:00:00Z,end:08:00:30Z,n:2}
         100 {start:08:00:30Z,end:08:01:00Z,n:1}
         100 {start:08:01:30Z,end:08:02:00Z,n:1}",
    );
}

#[test]
fn a_record_that_was_held_up_across_a_jump_does_not_keep_its_window_open() {
    scene::<Window>(
        "{ size: 30s, key: k, fields: { n: count() } }",
        "{'k':1}; clock 1h; wait 30s; clock -1h; queued {'k':1}; clock 1h; {}; wait 1m",
        "30 {k:1,start:08:00:00Z,end:08:00:30Z,n:1}
         30 ! in `k`: the record has no `k`
         60 {k:1,start:09:00:30Z,end:09:01:00Z,n:1}",
    );
}

#[test]
fn a_jump_of_eight_hours_and_back_flushes_and_realigns_with_no_burst() {
    scene::<Window>(
        COUNT,
        "1; clock 8h; 2; 3; wait 10s; clock -8h; 4; wait 1m; clock 8h; 5; clock -8h; wait 9h",
        "0 {start:08:00:00Z,end:08:00:30Z,n:1}
         10 {start:16:00:00Z,end:16:00:30Z,n:2}
         30 {start:08:00:00Z,end:08:00:30Z,n:1}
         90 {start:16:01:00Z,end:16:01:30Z,n:1}",
    );
}

#[test]
fn on_event_time_a_reading_may_be_as_late_as_allowed_and_no_later() {
    scene::<Window>(
        "{ size: 10s, time: 1700000000 + t, lateness: 5s, late: port, fields: { sum: sum(t) } }",
        "{'t':1}; {'t':2}; {'t':12}; {'t':3}; wait 1s; {'t':15}; {'t':4}; wait 1h; {'t':16}",
        &from_2023(
            "1 {start:13:20Z,end:13:30Z,sum:6}
             1 late {t:4}
             61 {start:13:30Z,end:13:40Z,sum:27}
             3601 late {t:16}",
        ),
    );
}

#[test]
fn one_reading_dated_2099_or_a_month_ahead_stops_nothing() {
    let expected = from_2023(
        "0 ! it is dated 2099-01-01T00:00:00Z, which is more than `max_ahead` after its arrival
         0 {start:13:20Z,end:13:30Z,sum:6}
         60 {start:13:30Z,end:13:40Z,sum:11}
         60 MONTH
         60 {start:13:40Z,end:13:50Z,sum:21}",
    );
    let expected = expected.replace("MONTH", "{start:2023-12-14T22:13:20Z,end:2023-12-14T22:13:30Z,sum:2592000}");
    scene::<Window>(
        EVENTS,
        "{'t':1}; {'t':2370908800}; {'t':2}; {'t':2592000}; {'t':3}; {'t':11}; wait 1m; {'t':21}; end",
        &expected,
    );
}

#[test]
fn a_device_whose_clock_ran_ahead_and_came_back_is_not_late_for_good() {
    scene::<Window>(
        "{ size: 30s, time: 1800000000 + this, fields: { n: count() } }",
        "0; 28800; 28801; 31; 32; 1; end",
        "0 {start:08:00:00Z,end:08:00:30Z,n:1}
         0 {start:16:00:00Z,end:16:00:30Z,n:2}
         0 ! it is dated 08:00:01Z, and its window has closed; raise `lateness` or `idle`
         0 {start:08:00:30Z,end:08:01:00Z,n:2}",
    );
}

#[test]
fn one_keys_time_does_not_close_anothers_window_and_neither_does_downtime() {
    scene::<Window>(
        "{ size: 10s, key: d, time: 1700000000 + t, fields: { n: count() } }",
        "{'d':1,'t':0}; {'d':2,'t':30}; {'d':2,'t':31}; down 1h; wait 1s; {'d':1,'t':1}; wait 1h",
        &from_2023(
            "3660 {d:2,start:13:50Z,end:14:00Z,n:2}
             3661 {d:1,start:13:20Z,end:13:30Z,n:2}",
        ),
    );
}

#[test]
fn a_day_runs_from_local_midnight_and_may_have_25_hours() {
    scene::<Window>(
        "{ size: 1d, time: this, time_zone: Europe/Berlin, fields: { n: count() } }",
        "'2026-10-25T00:00:00'; '2026-10-25T23:59:00'; end",
        "0 {start:2026-10-24T22:00:00Z,end:2026-10-25T23:00:00Z,n:2}",
    );
}

#[test]
fn a_change_of_settings_first_emits_what_the_old_ones_had_gathered() {
    scene::<Window>(
        COUNT,
        "5; 6; change { size: 1m, fields: { sum: sum(this) } }; 7; wait 1m",
        "0 {start:08:00:00Z,end:08:00:30Z,n:2}
         60 {start:08:00:00Z,end:08:01:00Z,sum:7}",
    );
}

#[test]
fn a_key_beyond_the_cap_fails_while_all_windows_are_open_and_finds_room_later() {
    scene::<Window>(
        "{ size: 1m, key: this, max_keys: 1, fields: { n: count() } }",
        "1; 2; wait 1m; 2; end",
        "0 ! there are already 1 keys in use; raise `max_keys`
         60 {key:1,start:08:00:00Z,end:08:01:00Z,n:1}
         60 {key:2,start:08:01:00Z,end:08:02:00Z,n:1}",
    );
}

#[test]
fn a_window_names_its_parents_from_before_a_crash() {
    let (mut bench, records) = (Bench::new(COUNT), ["1", "2", "3", "4"].map(parsed));
    let parents = [&records[3], &records[0], &records[1]];
    bench.process::<Window>(parents.map(Record::clone)).unwrap();
    bench.advance(Duration::from_secs(30));
    let events =
        bench.process::<Window>([Record { time: START + Duration::from_secs(30), ..parsed("5") }]).unwrap().events;
    assert!(events.iter().flat_map(|event| event.parents.iter()).eq(parents.map(|parent| parent.id)));
}
