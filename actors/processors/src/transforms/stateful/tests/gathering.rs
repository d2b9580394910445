use weirgate_core::event::EventKind;
use weirgate_core::testing::record;

use super::throttle::Throttle;
use super::*;

#[test]
fn latest_waits_for_all_names_and_shows_a_stale_value_as_null() {
    scene::<Latest>(
        "{ wait_for: [a, b], stale_after: 1m }",
        "a>1; a>2; wait 30s; b>{'x':3}; wait 40s; b>4; 5",
        "30 {a:2,b:{x:3}}
         70 {a:null,b:4}
         70 ! the record has no topic; set `name`",
    );
}

#[test]
fn latest_on_a_timer_repeats_until_all_is_stale_and_makes_up_no_tick() {
    scene::<Latest>(
        "{ key: site, name: n, value: v, every: 10s, stale_after: 65s }",
        "{'site':1,'n':'a','v':1}; {'site':1,'n':'b','v':2}; wait 10s; down 40s; wait 1h",
        "10 {site:1,a:1,b:2}
         50 {site:1,a:1,b:2}
         60 {site:1,a:1,b:2}",
    );
}

#[test]
fn a_merged_record_leaves_by_count_size_age_or_the_end() {
    scene::<Merge>(
        "{ count: 3, size: 12, age: 1m }",
        "1; 2; 3; 4; wait 30s; 5; wait 1m; 1111; 2222; 3333; 123456789012345; 6; end",
        "0 [1,2,3]\n60 [4,5]\n90 [1111,2222]\n90 [3333]\n90 [123456789012345]\n90 [6]",
    );
    scene::<Merge>("{ count: 2, key: attr.topic, format: lines }", "a>1; b>{'x':2}; b>3; a>4", "0 {x:2}|3\n0 1|4");
    scene::<Merge>("{ key: this, max_keys: 1, separator: '' }", "1; 1; 2; change count: 5; 3; end", "0 11\n0 2\n0 [3]");
}

#[test]
fn a_merged_record_names_its_parents_and_leaves_no_pages_behind() {
    let (mut bench, mut parts) = (Bench::new("count: 3"), ["a", "b", "c"].map(record));
    for (part, topic) in parts.iter_mut().zip(["x", "y", "x"]) {
        part.attributes = [("site", "north"), ("topic", topic)].into_iter().collect();
    }
    bench.process::<Merge>(parts[..2].to_vec()).unwrap();
    let emitted = bench.process::<Merge>(parts[2..].to_vec()).unwrap();
    let (merged, join) =
        (emitted.on("success")[0], emitted.events.iter().find(|it| it.kind == EventKind::Join).unwrap());
    assert_eq!(text_of(merged), "a\nb\nc");
    assert_eq!(weirgate_core::Value::Map(merged.attributes.clone()).to_string(), r#"{"site":"north","count":3}"#);
    assert!(join.ids.iter().eq([merged.id]) && join.parents.iter().eq(parts.map(|part| part.id)));
    assert!(bench.session.state().size() < 100);
}

/// The second at which each of these records, which all wait from the start, passes. It crashes after each batch.
async fn throttled(yaml: &str, mut waiting: Vec<Record>) -> Vec<f64> {
    let mut stage = Stage::<Throttle>::new(yaml, false);
    while !waiting.is_empty() {
        match stage.transform.admit(&waiting, &mut stage.bench.session).await.unwrap() {
            0 => {
                stage.bench.session.forget_time();
                let wait = stage.bench.session.until(stage.transform.due().unwrap());
                stage.bench.advance(wait);
            }
            count => {
                stage.session(waiting.drain(..count).collect(), Throttle::process);
                stage.reopen(stage.bench.time.clock());
            }
        }
    }
    stage.emitted.iter().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test]
async fn a_throttle_spaces_records_evenly_and_a_crash_gives_no_fresh_allowance() {
    let records = |count| vec![record("12345"); count];
    assert_eq!(throttled("{ records: 2, per: 1m }", records(3)).await, [0.0, 30.0, 60.0]);
    assert_eq!(throttled("{ records: 1, burst: 3 }", records(5)).await, [0.0, 0.0, 0.0, 1.0, 2.0]);
    assert_eq!(throttled("{ records: 100, bytes: 10 }", records(3)).await, [0.0, 0.5, 1.0]);
    assert_eq!(throttled("records: 10000", records(2001)).await.last(), Some(&0.2));
}
