//! What a candidate flow would make of recent input, beside what the running flow makes of it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::registry::Role;
use weirgate_core::{Clock, Record, Text, Timestamp};
use weirgate_engine::{Plan, Rehearsal};
use weirgate_store::DEAD_LETTERS;

use super::{Destinations, Difference};
use crate::config::Config;
use crate::logging::beginning;

const EXAMPLES: usize = 5;
const OUTPUTS_SHOWN: usize = 5;
const BYTES_SHOWN: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct DryRun {
    pub difference: Difference,
    /// How many recent records were tried.
    pub inputs: u64,
    /// How many of them end differently.
    pub differing: u64,
    /// How many of them leave a dead letter.
    pub failing: Pair<u64>,
    /// Where and why the candidate first fails on a record that the running flow does not.
    pub first_failure: Option<String>,
    /// How many records reach each sink, and the dead letters.
    pub outputs: BTreeMap<Text, Pair<u64>>,
    /// The first few that differ.
    pub examples: Vec<Example>,
    /// The candidate's sources whose recent input was used.
    pub sources: Vec<Text>,
    /// The candidate's sources that have no recent input.
    pub untried: Vec<Text>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Pair<T> {
    pub running: T,
    pub candidate: T,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Example {
    pub source: Text,
    pub input: String,
    #[serde(flatten)]
    pub outputs: Pair<Vec<Output>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    /// A sink, or `dead_letters`.
    pub to: Text,
    /// The sink's `topic` or `path` for this record, or why it failed.
    pub detail: String,
    pub content: String,
}

impl DryRun {
    pub fn compare(running: &Plan, candidate: &Plan, input: &[(Text, Vec<Record>)], config: &Config) -> Self {
        let now = Timestamp::now();
        let [mut old, mut new] = [running, candidate].map(|plan| Side::new(plan, config, Clock::new(move || now)));
        let has_input = |name: &Text| input.iter().any(|(source, records)| source == name && !records.is_empty());
        let sources = candidate.steps.iter().filter(|step| step.role == Role::Source).map(|step| step.name.clone());
        let (sources, untried) = sources.partition(has_input);
        let mut run = Self { difference: Difference::between(running, candidate), sources, untried, ..Self::default() };
        let shown = |text: &str| beginning(&config.redactor.apply(text), BYTES_SHOWN);
        let abridge = |outputs: Vec<Output>| {
            let show = |it: Output| Output { detail: shown(&it.detail), content: shown(&it.content), ..it };
            outputs.into_iter().take(OUTPUTS_SHOWN).map(show).collect()
        };
        let (records, end) =
            (input.iter().flat_map(|(source, all)| all.iter().map(move |it| (source, Some(it)))), Text::default());
        for (source, record) in records.chain([(&end, None)]) {
            let (before, after) = (old.follow(source, record), new.follow(source, record));
            let fails = |outputs: &[Output]| u64::from(outputs.iter().any(|output| output.to == DEAD_LETTERS));
            run.inputs += u64::from(record.is_some());
            run.failing.running += fails(&before);
            run.failing.candidate += fails(&after);
            if run.first_failure.is_none() && fails(&before) == 0 {
                run.first_failure = after.iter().find(|it| it.to == DEAD_LETTERS).map(|it| shown(&it.detail));
            }
            before.iter().for_each(|it| run.outputs.entry(it.to.clone()).or_default().running += 1);
            after.iter().for_each(|it| run.outputs.entry(it.to.clone()).or_default().candidate += 1);
            if before != after {
                run.differing += 1;
                if run.examples.len() < EXAMPLES {
                    let outputs = Pair { running: abridge(before), candidate: abridge(after) };
                    let input = record.map_or("(the end of the input)".into(), |record| shown(&text_of(record)));
                    run.examples.push(Example { source: source.clone(), input, outputs });
                }
            }
        }
        run
    }
}

struct Side<'a> {
    rehearsal: Rehearsal<'a>,
    destinations: Destinations<'a>,
}

impl<'a> Side<'a> {
    fn new(plan: &'a Plan, config: &Config, clock: Clock) -> Self {
        let device = config.device();
        Self { destinations: Destinations::of(plan, &device), rehearsal: Rehearsal::new(plan, device, clock) }
    }

    /// With no record, what windows and the like still hold.
    fn follow(&mut self, source: &str, record: Option<&Record>) -> Vec<Output> {
        let reached = match record {
            Some(record) => self.rehearsal.follow(source, record.clone()),
            None => self.rehearsal.finish(),
        };
        let describe = |(to, record): (Text, Record)| {
            let (to, detail) = self.destinations.place(to, &record);
            Output { to, detail, content: text_of(&record) }
        };
        let mut outputs: Vec<_> = reached.into_iter().map(describe).collect();
        outputs.sort_by(|one, other| one.to.cmp(&other.to));
        outputs
    }
}

fn text_of(record: &Record) -> String {
    String::from_utf8_lossy(&record.content.to_bytes(0).unwrap_or_default()).into_owned()
}
