//! Random flows under restarts and reloads, against a model that works out each record's fate with plain loops.

use std::collections::BTreeMap;
use std::time::Duration;

use weirgate_store::StorageSettings;

use crate::processors::{Fate, fate, label};
use crate::rig::{Rig, run};

const RECORDS: u64 = 600;

#[derive(Default)]
struct Model {
    flow: String,
    names: u64,
    sinks: BTreeMap<String, Vec<String>>,
    /// Where each failed, and its label.
    dead_letters: Vec<(String, String)>,
}

impl Model {
    /// Adds one or two readers of `from`, and all that follows them.
    fn grow(&mut self, from: &str, input: &[String], depth: u8, random: &mut fastrand::Rng) {
        for _ in 0..random.u8(1..3) {
            self.names += 1;
            let (name, seed, mut output) = (format!("p{}", self.names), random.u64(..1000), Vec::new());
            let settings = match if depth == 3 { 0 } else { random.u8(..6) } {
                0 => {
                    self.flow +=
                        &format!("  {name}: {{type: collect, from: {from}, flaky: true, max_size: 256 KiB}}\n");
                    self.sinks.insert(name, input.to_vec());
                    continue;
                }
                1 => {
                    for label in input {
                        match fate(seed, label) {
                            Fate::Panic => self.dead_letters.push((name.clone(), label.clone())),
                            _ => output.push(format!("{label}#{}", output.len() + 1)),
                        }
                    }
                    output.push(format!("total#{}", output.len()));
                    format!("type: tally, seed: {seed}")
                }
                _ => {
                    for label in input {
                        match fate(seed, label) {
                            Fate::Pass => output.push(label.clone()),
                            Fate::Drop => {}
                            Fate::Split(parts) => output.extend((0..parts).map(|at| format!("{label}.{at}"))),
                            _ => self.dead_letters.push((name.clone(), label.clone())),
                        }
                    }
                    format!("type: chaos, seed: {seed}, concurrency: {}", random.u8(1..4))
                }
            };
            self.flow += &format!("  {name}: {{from: {from}, {settings}}}\n");
            self.grow(&name, &output, depth + 1, random);
        }
    }
}

async fn check(seed: u64) {
    let (mut random, mut model) = (fastrand::Rng::with_seed(seed), Model::default());
    model.flow = format!("  source: {{type: numbers, count: {RECORDS}, seed: {seed}, flaky: true}}\n");
    model.grow("source", &(0..RECORDS).map(|number| number.to_string()).collect::<Vec<_>>(), 0, &mut random);
    let in_memory = seed % 4 == 3;
    let mut rig = Rig::new(StorageSettings { memory: in_memory, ..StorageSettings::default() }).await;
    for _ in 0..5 {
        rig.apply(&model.flow).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..40))).await;
        if random.bool() && !in_memory {
            rig = rig.restart().await;
        }
    }
    rig.apply(&model.flow).await;
    rig.finish().await;
    let context = format!("seed {seed}:\n{}", model.flow);
    assert_eq!(rig.acknowledged("source"), RECORDS, "{context}");
    for (sink, expected) in &model.sinks {
        let delivered = rig.delivered(sink);
        let differs = delivered.iter().zip(expected).position(|(delivered, expected)| delivered != expected);
        let first_wrong = differs.map(|at| (&delivered[at], &expected[at]));
        assert_eq!((first_wrong, delivered.len()), (None, expected.len()), "{sink} of {context}");
        assert_eq!(rig.queue(sink).await.records, 0, "{sink} of {context}");
    }
    let failed =
        |record: &weirgate_core::Record| (record.attributes.get("failed_in").unwrap().to_string(), label(record));
    let mut dead_letters: Vec<_> = rig.dead_letters().await.iter().map(failed).collect();
    dead_letters.sort();
    model.dead_letters.sort();
    assert_eq!(dead_letters, model.dead_letters, "{context}");
    rig.engine.stop().await.unwrap();
}

/// `MODEL_SEEDS=100..200` tries others.
#[test]
fn every_record_ends_as_the_model_says_once_and_in_order() {
    let seeds = std::env::var("MODEL_SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).for_each(|seed| run(check(seed)));
}
