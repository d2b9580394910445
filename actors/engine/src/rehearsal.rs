//! Runs a plan's transforms on sample records, with no queue, no stored state, and no source or sink opened.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use weirgate_core::registry::{AnyTransform, OpenTransform, Opener};
use weirgate_core::session::{Lane, Route, State};
use weirgate_core::{Clock, Context, Device, Monitor, Port, Record, Session, Text, testing};
use weirgate_store::DEAD_LETTERS;

use crate::Plan;
use crate::plan::Step;
use crate::shells::guarded;

/// What one input may turn into, at each step.
const MAX_PARTS: usize = 10_000;
const MAX_BYTES: u64 = 4 << 20;

/// The transform is dropped after a failure, as in its shell.
type Instance = (Session, Option<Box<dyn AnyTransform>>);

pub struct Rehearsal<'a> {
    plan: &'a Plan,
    context: Context,
    transforms: HashMap<&'a str, Instance>,
}

impl<'a> Rehearsal<'a> {
    /// Stateful transforms start empty, and remember from one record to the next.
    pub fn new(plan: &'a Plan, device: Arc<Device>, clock: Clock) -> Self {
        Self { plan, context: Context { device, ..testing::context(clock) }, transforms: HashMap::new() }
    }

    /// What becomes of a record from `source`: each result, with its sink or [`DEAD_LETTERS`].
    pub fn follow(&mut self, source: &str, record: Record) -> Vec<(Text, Record)> {
        let (plan, mut results) = (self.plan, Vec::new());
        let mut waiting: HashMap<&str, Vec<Record>> = HashMap::new();
        for step in &plan.steps {
            let input = waiting.remove(step.name.as_str()).unwrap_or_default();
            let lanes = match &step.opener {
                Opener::Source(_) if step.name == source => vec![lane(Port::SUCCESS, vec![record.clone()])],
                Opener::Source(_) => continue,
                Opener::Transform(open) => input.into_iter().flat_map(|it| self.transform(step, open, it)).collect(),
                Opener::Sink(_) => {
                    results.extend(input.iter().map(|record| (step.name.clone(), record.clone())));
                    plan.readers(&step.name, Port::SUCCESS)
                        .take(1)
                        .map(|_| lane(Port::SUCCESS, input.clone()))
                        .collect()
                }
            };
            for Lane { port, mut records, .. } in lanes {
                records.truncate(MAX_PARTS);
                for reader in plan.readers(&step.name, port) {
                    let input = waiting.entry(&reader.name).or_default();
                    input.extend(records.iter().take(MAX_PARTS - input.len()).cloned());
                }
                if plan.readers(&step.name, port).next().is_none() {
                    if let Some(name) = port.0.checked_sub(1).map(|own| &step.description.ports[own]) {
                        let reason = format!("it left by `{}.{name}`, which nothing reads", step.name);
                        records.iter_mut().for_each(|record| record.mark_failed(&step.name, &reason));
                    }
                    results.extend(records.into_iter().map(|record| (DEAD_LETTERS.into(), record)));
                }
            }
        }
        results
    }

    fn transform(&mut self, step: &'a Step, open: &OpenTransform, mut record: Record) -> Vec<Lane> {
        let (session, transform) = self.transforms.entry(&step.name).or_insert_with(|| {
            let monitor = Monitor::silent(self.context.clock.clone());
            let context = Context { name: step.name.clone(), monitor, ..self.context.clone() };
            (Session::new(context, &step.description.ports, State::default()), None)
        });
        session.begin(vec![record.clone()]);
        let lanes: Result<_> = guarded(|| {
            let mut opened = transform.take().map_or_else(|| open(session), Ok)?;
            opened.process(session)?;
            *transform = Some(opened);
            let (mut output, mut lanes) = (session.commit()?.output, Vec::new());
            loop {
                lanes.extend(output.next_chunk(session.context()).lanes);
                let parts = lanes.iter().flat_map(|lane: &Lane| &lane.records);
                let fits = parts.clone().count() <= MAX_PARTS && parts.map(Record::size).sum::<u64>() <= MAX_BYTES;
                ensure!(fits, "it has too many parts for a dry run");
                if !output.has_more() {
                    return Ok(lanes);
                }
            }
        });
        lanes.unwrap_or_else(|error| {
            session.rollback();
            record.mark_failed(&step.name, &format!("{error:#}"));
            vec![lane(Port::FAILURE, vec![record])]
        })
    }
}

fn lane(port: Port, records: Vec<Record>) -> Lane {
    Lane { port, route: Route::Anchored, records }
}
