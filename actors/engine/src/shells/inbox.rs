//! The root that feeds retried dead letters to a processor.

use weirgate_core::Port;
use weirgate_core::session::{Lane, Route};
use weirgate_store::{Release, Wait};

use super::Harness;

pub async fn run(harness: Harness) {
    harness.unless_stopped(feed(&harness)).await;
    harness.let_trees_commit().await;
}

async fn feed(harness: &Harness) -> anyhow::Result<()> {
    let (mut from, mut wait) = (0, Wait::ForRecordsOrEndOfStream);
    loop {
        harness.root.credit().await;
        let page = harness.store.read_verified(&harness.key, from, wait).await?;
        let (place, has_ended) = (harness.place.borrow().clone(), page.records.is_empty());
        from = page.end();
        let mut step =
            harness.root.open_for(&page.records, Release { queue: harness.key.clone(), position: from, erase: true });
        match &place.inlet {
            _ if has_ended => {}
            Some(inlet) => step.deliver(&place.outlets, inlet, Route::Anchored, page.records),
            None => step
                .fan_out(&place.outlets, Lane { port: Port::SUCCESS, route: Route::Anchored, records: page.records }),
        }
        step.send();
        if has_ended {
            harness.root.all_committed().await;
            (harness.on_end)();
            // Dead letters may still be retried into it.
            wait = Wait::ForRecords;
        }
    }
}
