//! What sinks are told of a job's run.

use weirgate_core::RunId;
use weirgate_store::StorageSettings;

use crate::rig::{Rig, run};

const JOB: &str = "  numbers: { type: numbers, count: 100 }
  risky: { type: act, from: numbers, act: panic, count: 7 }
  near: { type: collect, from: risky }
  far: { type: collect, from: risky }";

fn finishes(rig: &Rig, sink: &str) -> Vec<RunId> {
    rig.seen(|seen| seen.finishes.get(sink).cloned().unwrap_or_default())
}

#[test]
fn a_sink_finishes_after_all_sinks_have_delivered_and_is_asked_until_it_succeeds_in_the_same_run() {
    run(async {
        let rig = Rig::new(StorageSettings::default()).await;
        rig.seen(|seen| (seen.down.insert("far".into()), seen.unable_to_finish.insert("near".into())));
        rig.apply(JOB).await;
        let has_ended = async || rig.engine.status().await.unwrap().processors[2].ended;
        rig.until("the near sink has had everything", has_ended).await;
        assert_eq!(finishes(&rig, "near"), []);

        rig.seen(|seen| seen.down.clear());
        rig.until("it is asked again", async || finishes(&rig, "near").len() >= 2).await;
        assert!(!rig.engine.is_finished());
        let rig = rig.restart().await;
        rig.seen(|seen| seen.unable_to_finish.clear());
        rig.apply(JOB).await;
        rig.finish().await;
        let asked = finishes(&rig, "near");
        assert!(asked.len() >= 3 && asked.iter().all(|run| *run == asked[0]), "{asked:?}");
        let totals = rig.engine.status().await.unwrap().run.unwrap();
        assert_eq!((totals.id, totals.read, totals.written, totals.dirty), (asked[0].to_string(), 100, 198, 1));
    });
}

#[test]
fn a_finished_job_begins_a_new_run_when_it_is_changed_or_started_and_not_at_a_reload() {
    run(async {
        let mut rig = Rig::new(StorageSettings::default()).await;
        for flow in [JOB, JOB, &JOB.replace("count: 100", "count: 101")] {
            rig.apply(flow).await;
            rig.finish().await;
        }
        assert_eq!(finishes(&rig, "near").len(), 2);
        rig = rig.restart().await;
        rig.apply(&JOB.replace("count: 100", "count: 101")).await;
        rig.finish().await;
        let [first, second, third] = finishes(&rig, "near")[..] else { panic!("there were not three runs") };
        assert!(first != second && second != third && first != third);
    });
}

#[test]
fn no_sink_finishes_past_an_error_limit() {
    run(async {
        for limit in ["errors: 0", "error_share: 0.5%"] {
            let rig = Rig::new(StorageSettings::default()).await;
            rig.apply(&format!("{JOB}\nlimits: {{ {limit} }}")).await;
            rig.finish().await;
            assert!(rig.engine.status().await.unwrap().run.unwrap().failure.is_some());
            assert_eq!(finishes(&rig, "near"), []);
        }
    });
}
