use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use weirgate_core::clock::from_micros;
use weirgate_core::{Map, Record};

use super::*;
use crate::{Commit, Key, Release, StorageSettings, Store};

const START: i64 = 1_800_000_000;

fn at(second: u64) -> Timestamp {
    from_micros((START + second as i64) * 1_000_000)
}

/// Every hundredth is of an older epoch, as a backlog's are.
fn id(number: u64) -> RecordId {
    RecordId { epoch: if number.is_multiple_of(100) { 1 } else { 2 }, counter: number }
}

fn with_store(provenance: ProvenanceSettings, clock: Clock, test: impl AsyncFnOnce(&Store)) {
    actix::System::new().block_on(async {
        let store = Store::open(None, &StorageSettings { provenance, ..StorageSettings::default() }, clock).await;
        test(&store.unwrap()).await;
    });
}

/// One commit that receives a record at the second of its number, and sends all before `sent`.
async fn receive(store: &Store, number: u64, sent: u64) {
    let (queue, mut commit) = (Key::new("main", "out"), Commit::default());
    let attributes = Map::from_iter([("seventh", number % 7)]);
    let record = Record { id: id(number), time: at(number), attributes, content: format!("{{\"n\":{number}}}").into() };
    commit.events.push(Event::new(EventKind::Receive, "in", at(number), "").of([record.id]));
    commit.append(&queue, vec![record], 10);
    commit.release = Some(Release { queue, position: sent, erase: false });
    store.commit(commit).await.unwrap();
}

/// In pages of 7.
async fn numbers(store: &Store, query: Query) -> Vec<u64> {
    let (mut all, mut after) = (Vec::new(), None);
    loop {
        let page = store.provenance().search(query.clone(), after, 7).await.unwrap();
        all.extend(page.hits.iter().map(|(id, ..)| id.counter));
        after = page.next;
        if after.is_none() {
            all.reverse();
            return all;
        }
    }
}

#[test]
fn the_index_rules_out_nothing_that_matches_even_as_old_rows_go() {
    let settings = ProvenanceSettings { max_size: Some(ByteSize(400 << 10)), ..ProvenanceSettings::default() };
    with_store(settings, Clock::system(), async |store| {
        for number in 0..5000 {
            receive(store, number, 0).await;
        }
        let all = numbers(store, Query::default()).await;
        let oldest = all[0];
        assert!(oldest > 0 && oldest < 3000 && all == Vec::from_iter(oldest..5000), "{oldest}");
        for number in (oldest..5000).step_by(31).chain([4000, 4095, 4096, 4999]) {
            assert_eq!(numbers(store, Query { ids: vec![id(number)], ..Query::default() }).await, [number]);
            let copies = store.provenance().copies(vec![id(number)], |copy| copy.is_waiting).await.unwrap();
            assert_eq!(copies.get(&id(number)), Some(&true));
        }
        let minute = Query { since: Some(at(4070)), until: Some(at(4130)), ..Query::default() };
        assert_eq!(numbers(store, minute).await, Vec::from_iter(4070..4130));
        let by_attribute = Query { attributes: vec![("seventh".into(), "3".into())], ..Query::default() };
        assert_eq!(numbers(store, by_attribute).await, Vec::from_iter((oldest..5000).filter(|it| it % 7 == 3)));
        let by_content = Query { condition: Some(Arc::new("n == 4444".parse().unwrap())), ..Query::default() };
        assert_eq!(numbers(store, by_content).await, [4444]);
        assert_eq!(store.report().await.unwrap().queues[0].1.records, 5000);
    });
}

#[test]
fn old_events_and_delivered_records_expire_and_undelivered_ones_stay() {
    static NOW: AtomicI64 = AtomicI64::new(0);
    let settings = ProvenanceSettings { max_age: Some(Period::seconds(10)), ..ProvenanceSettings::default() };
    with_store(settings, Clock::new(|| at(NOW.load(Relaxed) as u64)), async |store| {
        for number in 1..=20 {
            receive(store, number, number.min(5)).await;
        }
        NOW.store(25, Relaxed);
        while numbers(store, Query::default()).await.len() == 20 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        assert_eq!(numbers(store, Query::default()).await, Vec::from_iter(15..=20));
        let (reply, queue) = (oneshot::channel(), Key::new("main", "out"));
        store.queues.do_send(crate::queues::ReadRows(queue, 0..100, reply.0));
        let stored: Vec<_> = reply.1.await.unwrap().unwrap().rows.iter().map(|(first, _)| *first).collect();
        assert_eq!(stored, Vec::from_iter(5..20));
    });
}

#[test]
fn a_lineage_crosses_joins_and_counts_the_relatives_it_does_not_name() {
    with_store(ProvenanceSettings::default(), Clock::system(), async |store| {
        let event = |kind, second| Event::new(kind, "p", at(second), "");
        let events = vec![
            event(EventKind::Receive, 0).of([id(1)]),
            event(EventKind::Fork, 1).from([id(1)]).of((2..52).map(id)),
            event(EventKind::Join, 2).from((2..52).map(id)).of([id(60)]),
            event(EventKind::Clone, 3).from([id(59), id(60)]).of([id(61), id(62)]),
        ];
        let state = vec![(Key::new("main", "p"), ("key".into(), None))];
        store.commit(Commit { events, state, ..Commit::default() }).await.unwrap();
        let family = store.provenance().lineage(id(40)).await.unwrap();
        let facts: Vec<_> = family.iter().map(|it| (it.id.counter, it.parents.count, it.children.count)).collect();
        assert_eq!(facts, [(40, 1, 1), (1, 0, 50), (60, 50, 1), (62, 1, 0)]);
        assert!(store.provenance().lineage(id(99)).await.unwrap().is_empty());
    });
}
