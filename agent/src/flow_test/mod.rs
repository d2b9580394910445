//! Plays a flow's tests: records are put in where its sources would, and what reaches its sinks is compared.

mod compare;
mod script;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use weirgate_core::clock::{CLOCK_UNSET, VirtualTime, is_synced};
use weirgate_core::monitor::printable;
use weirgate_core::registry::Role;
use weirgate_core::settings::{Emits, Finding, Findings, IndexMap, Node, Scope, suggest};
use weirgate_core::{Clock, Content, Device, Map, Period, Port, Record, RecordId, Text, Timestamp, Value, json};
use weirgate_engine::{Plan, Rehearsal, plan};
use weirgate_mqtt::topic::Filter;
use weirgate_store::DEAD_LETTERS;

use self::compare::{Got, difference, from_hex};
pub use self::script::Script;
use self::script::{Expected, Step};
use crate::flows::Destinations;

/// 2027-01-01T00:00:00Z.
const START: Timestamp = Timestamp::constant(1_798_761_600, 0);
/// The most records that may wait to be compared.
const MAX_OUTPUTS: usize = 100_000;

#[derive(Serialize)]
pub struct Verdict {
    pub name: String,
    pub passed: bool,
    /// Where it failed, and how.
    pub report: Vec<String>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{} {}", if self.passed { "ok  " } else { "FAIL" }, printable(&self.name))?;
        self.report.iter().try_for_each(|line| writeln!(out, "     {line}"))
    }
}

impl Script {
    /// Each test starts with empty state. Mistakes in the tests come back as [`Findings`].
    pub async fn play(&self, plan: &Plan, device: &Arc<Device>) -> Result<Vec<Verdict>> {
        let (mut verdicts, mut findings) = (Vec::new(), Findings::default());
        for (name, steps) in &self.tests.tests {
            let nodes = self.document.get("tests").and_then(|tests| tests.get(name)).map_or(&[][..], Node::items);
            let mut stage = Stage::new(self, plan, device);
            for (step, node) in steps.iter().zip(nodes) {
                if let Err(mistake) = stage.check(step) {
                    let (message, help) = mistake.split_once('\n').unwrap_or((&mistake, ""));
                    findings.push(Finding::error(&node.span, message).help(help));
                }
            }
            if findings.errors() == 0 {
                let report = stage.play(steps, nodes).await;
                verdicts.push(Verdict { name: name.clone(), passed: report.is_empty(), report });
            }
        }
        if findings.errors() == 0 { Ok(verdicts) } else { Err(findings.into()) }
    }
}

struct Stage<'a> {
    plan: &'a Plan,
    device: &'a Arc<Device>,
    ignored: &'a [String],
    time: VirtualTime,
    clock: Clock,
    rehearsal: Rehearsal<'a>,
    destinations: Destinations<'a>,
    /// What has reached each sink since the last `expect`.
    got: IndexMap<Text, Vec<Got>>,
}

impl<'a> Stage<'a> {
    fn new(Script { tests, .. }: &'a Script, plan: &'a Plan, device: &'a Arc<Device>) -> Self {
        let time = VirtualTime::starting_at(tests.start.map_or(START, |start| start.0));
        let (clock, destinations) = (time.clock(), Destinations::of(plan, device));
        let rehearsal = Rehearsal::new(plan, device.clone(), clock.clone()).timed(tests.run_programs);
        Self { plan, device, ignored: &tests.ignore, time, clock, rehearsal, destinations, got: IndexMap::new() }
    }

    /// A second line is a suggestion.
    fn check(&self, step: &Step) -> Result<(), String> {
        step.check()?;
        if step.sends() {
            self.input(step)?;
        }
        let ends = self.plan.steps.iter().filter(|step| step.role != Role::Source && !self.rehearsal.runs(step));
        let ends: Vec<_> = ends.map(|step| step.name.as_str()).chain([DEAD_LETTERS]).collect();
        match step.expect.iter().flat_map(IndexMap::keys).find(|name| !ends.contains(&name.as_str())) {
            Some(name) => Err(format!("the flow has no sink `{name}`\n{}", suggest(name, ends))),
            None => Ok(()),
        }
    }

    /// Empty if the test passes. What comes after the last `expect` was not expected.
    async fn play(&mut self, steps: &[Step], nodes: &[Node]) -> Vec<String> {
        let ending = Step { expect: Some(IndexMap::new()), ..Step::default() };
        for (step, node) in steps.iter().zip(nodes).chain(nodes.last().map(|last| (&ending, last))) {
            let lines = self.act(step).await.unwrap_or_else(|error| vec![printable(&format!("{error:#}"))]);
            if !lines.is_empty() {
                let (file, line) = (node.span.file.path.display(), node.span.line_and_column().0);
                let when = if std::ptr::eq(step, &ending) { "not expected after the last step, " } else { "" };
                let place = format!("{file}:{line}: {when}{} after the start", Period(self.clock.steady()));
                return std::iter::once(place).chain(lines).collect();
            }
        }
        Vec::new()
    }

    async fn act(&mut self, step: &Step) -> Result<Vec<String>> {
        self.run(false).await?;
        if step.sends() {
            let (from, port, record) = self.input(step).map_err(anyhow::Error::msg)?;
            self.rehearsal.inject(from, port, vec![record]);
        }
        step.set_clock.iter().for_each(|time| self.time.set(time.0));
        if step.restart {
            self.clock = self.time.clock();
            self.rehearsal.restart(self.clock.clone());
        }
        self.wait(step.wait.unwrap_or_default().0).await?;
        if step.end {
            self.run(true).await?;
            while let Some(wait) = self.rehearsal.due_in().filter(|_| self.rehearsal.holds_records_back()) {
                self.time.advance(wait);
                self.run(true).await?;
            }
        }
        Ok(step.expect.as_ref().map(|expected| self.compare(expected)).unwrap_or_default())
    }

    async fn wait(&mut self, mut left: Duration) -> Result<()> {
        self.run(false).await?;
        while let Some(wait) = self.rehearsal.due_in().filter(|wait| *wait <= left) {
            self.time.advance(wait);
            left -= wait;
            self.run(false).await?;
        }
        self.time.advance(left);
        Ok(())
    }

    async fn run(&mut self, has_ended: bool) -> Result<()> {
        for (to, record) in self.rehearsal.run(has_ended).await? {
            let (to, detail) = self.destinations.place(to, &record);
            if !self.ignored.iter().any(|ignored| *ignored == to) {
                self.got.entry(to).or_default().push(Got { detail, record });
            }
        }
        ensure!(self.got.values().map(Vec::len).sum::<usize>() <= MAX_OUTPUTS, "over {MAX_OUTPUTS} records have come");
        Ok(())
    }

    fn compare(&mut self, expected: &IndexMap<String, Vec<Expected>>) -> Vec<String> {
        let (mut got, mut lines) = (std::mem::take(&mut self.got), Vec::new());
        expected.keys().for_each(|name| _ = got.entry(name.into()).or_default());
        for (name, got) in got {
            let difference = difference(expected.get(name.as_str()).map_or(&[], Vec::as_slice), &got);
            lines.extend((!difference.is_empty()).then(|| format!("{name}:")));
            lines.extend(difference);
        }
        lines
    }

    fn origin(&self, from: Option<&str>) -> Result<(&'a plan::Step, Port), String> {
        let sources: Vec<_> =
            self.plan.steps.iter().filter(|step| step.role == Role::Source).map(|step| step.name.as_str()).collect();
        let from = from.or(sources.first().copied().filter(|_| sources.len() == 1));
        let from = from
            .ok_or_else(|| format!("the flow has several sources\nadd `from:` with one of {}", sources.join(", ")))?;
        let (name, port) = from.split_once('.').unwrap_or((from, "success"));
        let names = self.plan.steps.iter().map(|step| step.name.as_str());
        let step = self
            .plan
            .step(name)
            .ok_or_else(|| format!("there is no processor named `{name}`\n{}", suggest(name, names)))?;
        let own = step.description.ports.iter().position(|known| known == port).map(Port::own);
        let port = own
            .or((port == "failure").then_some(Port::FAILURE))
            .ok_or_else(|| format!("`{name}` has no port `{port}`"))?;
        Ok((step, port))
    }

    fn input(&self, step: &Step) -> Result<(&'a plan::Step, Port, Record), String> {
        let (from, port) = self.origin(step.from.as_deref())?;
        let content = match &step.send {
            None => from_hex(step.send_hex.as_deref().unwrap_or_default())
                .ok_or("`send_hex` takes pairs of hex digits")?
                .into(),
            Some(Value::Text(text)) => text.as_str().into(),
            Some(value) if from.description.emits == Emits::Unparsed => json::to_vec(value).into(),
            Some(value) => Content::Value(value.clone()),
        };
        let (time, mut attributes) = (self.clock.now(), self.attributes_of(from, step.topic.as_deref())?);
        if !is_synced(time) {
            attributes.insert(CLOCK_UNSET, true);
        }
        step.attributes.iter().for_each(|(name, value)| attributes.insert(name, value.clone()));
        Ok((from, port, Record { id: RecordId::fresh(), time, attributes, content }))
    }

    /// Those that `mqtt_in` would set.
    fn attributes_of(&self, from: &plan::Step, topic: Option<&str>) -> Result<Map, String> {
        let mut attributes: Map = topic.map(|topic| ("topic", topic)).into_iter().collect();
        if let Some(topic) = topic.filter(|_| from.kind == "mqtt_in") {
            let written = from.settings.get("topics").map_or(&[][..], Node::items).iter().filter_map(Node::as_str);
            let (filter, _) = Scope::new(self.device)
                .enter(|| written.filter_map(|it| it.parse::<Filter>().ok()).find(|it| it.matches(topic)));
            let filter = filter.ok_or_else(|| format!("`{}` does not subscribe to `{topic}`", from.name))?;
            attributes.insert("retain", false);
            filter.captures(topic).for_each(|(name, level)| attributes.insert(name, level));
        }
        Ok(attributes)
    }
}
