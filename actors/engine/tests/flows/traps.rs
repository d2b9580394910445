//! One test for each way in which ack trees are known to go wrong.

use std::time::Duration;

use weirgate_core::event::EventKind;
use weirgate_core::{ByteSize, Record};
use weirgate_store::StorageSettings;

use crate::processors::label;
use crate::rig::{Rig, run};

fn numbers(range: std::ops::Range<u64>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn reason(record: &Record) -> String {
    record.attributes.get("error").unwrap().to_string()
}

async fn rig_with_down(sink: &str) -> Rig {
    let rig = Rig::new(StorageSettings::default()).await;
    rig.seen(|seen| seen.down.insert(sink.into()));
    rig
}

async fn finish_with_all_up(rig: &Rig) {
    rig.seen(|seen| seen.down.clear());
    rig.finish().await;
}

#[test]
fn a_panic_makes_one_dead_letter_and_its_rolled_back_session_leaves_no_provenance() {
    run(async {
        let rig = Rig::new(StorageSettings::default()).await;
        rig.apply("  a: {type: numbers, count: 100}\n  b: {type: act, from: a, act: panic, count: 50}\n  c: {type: collect, from: b}").await;
        rig.finish().await;
        assert_eq!(rig.delivered("c"), [numbers(0..50), numbers(51..100)].concat());
        let [guilty] = &rig.dead_letters().await[..] else { panic!("there is not one dead letter") };
        assert_eq!((label(guilty), reason(guilty)), ("50".into(), "the processor panicked: on purpose".into()));
        let events = rig.store.provenance().events_of(guilty.id).await.unwrap();
        assert_eq!(events.iter().map(|event| event.kind).collect::<Vec<_>>(), [EventKind::Create, EventKind::Route]);
    });
}

#[test]
fn a_tree_ends_at_a_stateful_processor_so_the_sender_never_waits_for_what_lies_behind_it() {
    run(async {
        let rig = rig_with_down("d").await;
        let flow = "  a: {type: numbers, count: 3000}\n  b: {type: tally, from: a, seed: 1}
  c: {type: act, from: b, act: split, count: 1, pad: 100}\n  d: {type: collect, from: c, max_size: 16 KiB}";
        rig.apply(flow).await;
        rig.until("the source is done", async || rig.acknowledged("a") == 3000).await;
        rig.until("the sink's queue is full", async || rig.queue("d").await.full).await;
        assert!(rig.queue("b").await.records > 0);
        finish_with_all_up(&rig).await;
        assert_eq!(rig.delivered("d").len() + rig.dead_letters().await.len(), 3001);
    });
}

#[test]
fn a_full_queue_holds_back_its_own_source_for_as_long_as_it_takes_and_no_other() {
    run(async {
        let rig = rig_with_down("stuck").await;
        let flow = "  a: {type: numbers, count: 2000, pad: 200}\n  stuck: {type: collect, from: a, max_size: 64 KiB}
  b: {type: numbers, count: 2000}\n  free: {type: collect, from: b}";
        rig.apply(flow).await;
        rig.until("the other path is done", async || rig.delivered("free").len() == 2000).await;
        rig.until("the queue is full", async || rig.queue("stuck").await.full).await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        rig.until("the last acks are in", async || rig.queue("stuck").await.records <= rig.acknowledged("a")).await;
        let queue = rig.queue("stuck").await;
        assert!(queue.bytes <= 64 << 10 && queue.records > 100, "{queue:?}");
        assert_eq!(rig.acknowledged("a"), queue.records, "exactly what is stored is acknowledged");
        finish_with_all_up(&rig).await;
        assert_eq!((rig.delivered("stuck"), rig.dead_letters().await.len()), (numbers(0..2000), 0));
    });
}

#[test]
fn a_huge_tree_spills_to_disk_and_is_unseen_until_it_commits() {
    let is_seen_spilling = async || {
        const PARTS: u64 = 60_000;
        let rig = rig_with_down("c").await;
        let split = format!("{{type: act, from: a, act: split, count: {PARTS}, pad: 50}}");
        rig.apply(&format!("  a: {{type: numbers, count: 2}}\n  b: {split}\n  c: {{type: collect, from: b}}")).await;
        let files = || std::fs::read_dir(rig.folder.path().join("content")).unwrap().count();
        let spilled_unseen = std::cell::Cell::new(false);
        let is_done = async || {
            let (files, records) = (files(), rig.queue("c").await.records);
            assert!(records.is_multiple_of(PARTS), "a part of a tree is in the queue");
            spilled_unseen.set(spilled_unseen.get() || (files > 0 && records == 0));
            records == 2 * PARTS
        };
        rig.until("both trees are stored", is_done).await;
        finish_with_all_up(&rig).await;
        let expected = (0..2).flat_map(|record| (0..PARTS).map(move |part| format!("{record}.{part}")));
        assert!(rig.delivered("c").into_iter().eq(expected));
        spilled_unseen.get()
    };
    run(async {
        // On a busy machine, no look may fall within the spill.
        assert!(is_seen_spilling().await || is_seen_spilling().await || is_seen_spilling().await);
    });
}

#[test]
fn a_split_that_outgrows_its_queue_fails_its_record_with_the_reason() {
    run(async {
        let rig = Rig::new(StorageSettings::default()).await;
        let flow = "  a: {type: numbers, count: 1}\n  b: {type: act, from: a, act: split, count: 1000000000, pad: 50}
  c: {type: collect, from: b, max_size: 1 MiB}";
        rig.apply(flow).await;
        rig.finish().await;
        let [parent] = &rig.dead_letters().await[..] else { panic!("there is not one dead letter") };
        let expected = format!("after {} parts: its parts need more than the 1 MiB", rig.delivered("c").len());
        assert!(reason(parent).starts_with(&expected), "{}", reason(parent));
    });
}

#[test]
fn a_record_larger_than_its_share_is_refused_with_the_reason_and_the_rest_go_on() {
    run(async {
        let rig = Rig::new(StorageSettings { max_size: Some(ByteSize(4 << 20)), ..StorageSettings::default() }).await;
        let flow = "  a: {type: numbers, count: 1, pad: 40000}\n  b: {type: numbers, count: 5}
  c: {type: collect, from: [a, b], max_size: 32 KiB}";
        rig.apply(flow).await;
        rig.finish().await;
        assert_eq!(rig.delivered("c"), numbers(0..5));
        let [refused] = &rig.dead_letters().await[..] else { panic!("there is not one dead letter") };
        assert_eq!(reason(refused), "the record is 39.1 KiB, and the queue of `c` holds at most 32 KiB");
    });
}

#[test]
fn grouping_gives_each_key_one_instance_and_keeps_its_order() {
    run(async {
        let rig = Rig::new(StorageSettings::default()).await;
        let flow = "  a: {type: numbers, count: 5000}\n  b: {type: act, from: a, concurrency: 3, group_by: attr.key}
  c: {type: act, from: b, act: direct}\n  d: {type: act, from: c, concurrency: 3}\n  e: {type: collect, from: d}";
        rig.apply(flow).await;
        rig.finish().await;
        let delivered: Vec<u64> = rig.delivered("e").iter().map(|label| label.parse().unwrap()).collect();
        for key in 0..7 {
            assert!(delivered.iter().copied().filter(|number| number % 7 == key).eq((key..5000).step_by(7)));
        }
        let threads = rig.seen(|seen| seen.threads.clone());
        assert!(threads.values().all(|of_one_key| of_one_key.len() == 1));
        let used_by = |name| {
            threads
                .iter()
                .filter(|it| it.0.starts_with(name))
                .flat_map(|it| it.1)
                .collect::<std::collections::HashSet<_>>()
                .len()
        };
        assert!(used_by("b ") > 1);
        assert_eq!(used_by("d "), 1, "a direct emit chooses the instance");
    });
}

#[test]
fn unanchored_records_never_hold_the_sender_back_and_what_is_shed_is_counted() {
    run(async {
        const RECORDS: u64 = 6000;
        let rig = rig_with_down("c").await;
        let flow = "  b: {type: act, from: a, act: unanchored}\n  c: {type: collect, from: b, max_size: 16 KiB}";
        rig.apply(&format!("  a: {{type: numbers, count: {RECORDS}, pad: 50}}\n{flow}")).await;
        rig.until("the source is done", async || rig.acknowledged("a") == RECORDS).await;
        finish_with_all_up(&rig).await;
        let shed = rig.engine.status().await.unwrap().processors[1].figures.counters["shed"];
        assert!(shed > 0);
        assert_eq!(rig.delivered("c").len() as u64 + shed, RECORDS);
    });
}

#[test]
fn provenance_follows_a_record_through_a_split_and_a_fan_out_and_outlives_a_restart() {
    run(async {
        let rig = Rig::new(StorageSettings::default()).await;
        let flow = "  a: {type: numbers, count: 1}\n  b: {type: act, from: a, act: split, count: 2}
  c: {type: collect, from: b}\n  d: {type: collect, from: b}";
        rig.apply(flow).await;
        rig.finish().await;
        let (mut id, rig) = (rig.seen(|seen| seen.delivered["d"][1].0), rig.restart().await);
        let mut lineage = Vec::new();
        loop {
            let events: Vec<_> = rig
                .store
                .provenance()
                .events_of(id)
                .await
                .unwrap()
                .into_iter()
                .filter(|it| it.ids.contains(id))
                .collect();
            lineage.extend(events.iter().rev().map(|event| format!("{:?} in {}", event.kind, event.processor)));
            let Some(parent) = events[0].parents.last() else { break };
            id = parent;
        }
        assert_eq!(lineage, ["Send in d", "Clone in b", "Send in c", "Fork in b", "Create in a"]);
    });
}

#[test]
fn a_new_version_of_the_flow_keeps_an_unchanged_sink_open_and_a_changed_one_its_queue() {
    run(async {
        let rig = rig_with_down("c").await;
        let flow = |seed| {
            format!(
                "  a: {{type: numbers, count: 50}}\n  b: {{type: collect, from: a}}\n  c: {{type: collect, from: a, seed: {seed}}}"
            )
        };
        rig.apply(&flow(1)).await;
        rig.until("the source is done", async || rig.acknowledged("a") == 50).await;
        rig.apply(&flow(2)).await;
        finish_with_all_up(&rig).await;
        assert_eq!(rig.seen(|seen| (seen.opened["b"], seen.opened["c"])), (1, 2));
        assert_eq!((rig.delivered("b"), rig.delivered("c")), (numbers(0..50), numbers(0..50)));
    });
}
