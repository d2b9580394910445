//! Records are numbers, and a part of record `7` is `7.0`. What each processor does to one depends on it alone.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Description;
use weirgate_core::testing::text_of;
use weirgate_core::*;

/// What the processors of one test saw, by processor. Tests are told apart by their device's id.
#[derive(Default)]
pub struct Seen {
    /// How many records the source has acknowledged to its sender.
    pub acknowledged: BTreeMap<Text, u64>,
    pub delivered: BTreeMap<Text, Vec<(RecordId, String)>>,
    pub threads: BTreeMap<String, HashSet<ThreadId>>,
    pub opened: BTreeMap<Text, u32>,
    /// Sinks that are away.
    pub down: HashSet<Text>,
    /// The run of each time that a sink was asked to finish.
    pub finishes: BTreeMap<Text, Vec<RunId>>,
    pub unable_to_finish: HashSet<Text>,
}

pub fn seen<T>(device: &Device, visit: impl FnOnce(&mut Seen) -> T) -> T {
    static ALL: Mutex<BTreeMap<Text, Seen>> = Mutex::new(BTreeMap::new());
    visit(ALL.lock().unwrap().entry(device.id.clone()).or_default())
}

pub fn registry() -> Registry {
    let mut registry = Registry::default();
    registry.source::<Numbers>("numbers").transform::<Chaos>("chaos").transform::<Tally>("tally");
    registry.transform::<Act>("act").sink::<Collect>("collect");
    registry
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Knobs {
    count: u64,
    seed: u64,
    /// Random bytes added to each record, after a space.
    pad: usize,
    act: String,
    flaky: bool,
}

impl Settings for Knobs {
    fn describe(&self) -> Description {
        Description { finite: true, ..Description::default() }
    }
}

fn stored_number(session: &Session) -> u64 {
    session.state().get("number").map_or(0, |bytes| u64::from_le_bytes(bytes[..].try_into().unwrap()))
}

fn padded(text: String, pad: usize) -> String {
    if pad == 0 {
        text
    } else {
        text + " " + &std::iter::repeat_with(fastrand::alphanumeric).take(pad).collect::<String>()
    }
}

pub fn label(record: &Record) -> String {
    text_of(record).split(' ').next().unwrap().into()
}

struct Numbers(Arc<Knobs>, fastrand::Rng);

impl Source for Numbers {
    type Settings = Knobs;

    fn open(knobs: Arc<Knobs>, _: &Session) -> Result<Self> {
        Ok(Self(knobs, fastrand::Rng::new()))
    }

    async fn read(&mut self, session: &mut Session) -> Result<Progress> {
        let mut next = stored_number(session);
        let end = (next + 1 + roll(self.0.seed, &next.to_string()) % 40).min(self.0.count);
        while next < end && !session.is_full() {
            let record = session.create(padded(next.to_string(), self.0.pad), Map::from_iter([("key", next % 7)]));
            session.emit(record, Port::SUCCESS);
            next += 1;
        }
        session.set_state("number", next.to_le_bytes().to_vec());
        let context = session.context().clone();
        session.after_commit(move || {
            let before = seen(&context.device, |seen| seen.acknowledged.insert(context.name.clone(), next));
            assert!(before.unwrap_or_default() <= next, "acks are out of order");
        });
        match self.1.u8(..40) {
            0 if self.0.flaky => bail!("the source stumbled"),
            _ => Ok(if next == self.0.count { Progress::End } else { Progress::More }),
        }
    }
}

fn roll(seed: u64, text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (seed, text).hash(&mut hasher);
    hasher.finish()
}

pub enum Fate {
    Pass,
    Drop,
    Fail,
    Panic,
    Error,
    NoOutcome,
    Split(u64),
}

pub fn fate(seed: u64, label: &str) -> Fate {
    match roll(seed, label) % 400 {
        0..20 => Fate::Drop,
        20..24 => Fate::Fail,
        24 => Fate::Panic,
        25 => Fate::Error,
        26 => Fate::NoOutcome,
        27 if !label.contains('.') => Fate::Split(2500),
        28..40 => Fate::Split(3),
        _ => Fate::Pass,
    }
}

/// Without the hook, so that the tests' output stays readable.
fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

fn split(session: &mut Session, record: Record, parts: u64, pad: usize) {
    let parent = label(&record);
    session.split(
        record,
        Port::SUCCESS,
        (0..parts).map(move |at| Ok(Piece::new(padded(format!("{parent}.{at}"), pad)))),
    );
}

struct Chaos(u64);

impl Transform for Chaos {
    type Settings = Knobs;

    fn open(knobs: Arc<Knobs>, _: &Session) -> Result<Self> {
        Ok(Self(knobs.seed))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            match fate(self.0, &label(&record)) {
                Fate::Pass => session.emit(record, Port::SUCCESS),
                Fate::Drop => session.remove(record, "chaos"),
                Fate::Fail => session.fail(record, "chaos"),
                Fate::Panic => panic_quietly(),
                Fate::Error => bail!("chaos"),
                Fate::NoOutcome => {}
                Fate::Split(parts) => split(session, record, parts, 0),
            }
        }
        Ok(())
    }
}

/// Numbers its records from its stored state, so one that took effect twice, or not at all, shows in all after it.
struct Tally(u64, u64);

impl Transform for Tally {
    type Settings = Knobs;
    const STATEFUL: bool = true;

    fn open(knobs: Arc<Knobs>, session: &Session) -> Result<Self> {
        Ok(Self(knobs.seed, stored_number(session)))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(mut record) = session.get() {
            self.1 += 1;
            session.set_state("number", self.1.to_le_bytes().to_vec());
            let label = label(&record);
            if let Fate::Panic = fate(self.0, &label) {
                panic_quietly();
            }
            session.write(&mut record, format!("{label}#{}", self.1));
            session.emit(record, Port::SUCCESS);
        }
        Ok(())
    }

    fn flush(&mut self, session: &mut Session) -> Result<Progress> {
        if session.state().get("flushed").is_none() {
            let total = session.create(format!("total#{}", self.1), Map::default());
            session.emit(total, Port::SUCCESS);
            session.set_state("flushed", "");
        }
        Ok(Progress::End)
    }
}

/// Does one thing to every record.
struct Act(Arc<Knobs>);

impl Transform for Act {
    type Settings = Knobs;

    fn open(knobs: Arc<Knobs>, _: &Session) -> Result<Self> {
        Ok(Self(knobs))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            match self.0.act.as_str() {
                "split" => split(session, record, self.0.count, self.0.pad),
                "panic" if label(&record) == self.0.count.to_string() => panic_quietly(),
                "direct" => session.emit_direct(record, Port::SUCCESS, 1),
                "unanchored" => session.emit_unanchored(record, Port::SUCCESS),
                _ => {
                    let key = format!("{} {}", session.context().name, record.attributes.get("key").unwrap());
                    let thread = std::thread::current().id();
                    seen(&session.context().device, |seen| seen.threads.entry(key).or_default().insert(thread));
                    session.emit(record, Port::SUCCESS);
                }
            }
        }
        Ok(())
    }
}

/// When flaky, it settles out of order, lets go of parcels half done, fails and panics.
struct Collect(Arc<Knobs>, Context);

impl Sink for Collect {
    type Settings = Knobs;

    fn open(knobs: Arc<Knobs>, context: &Context) -> Result<Self> {
        seen(&context.device, |seen| *seen.opened.entry(context.name.clone()).or_default() += 1);
        Ok(Self(knobs, context.clone()))
    }

    fn destination(&self) -> Text {
        "the test".into()
    }

    async fn ready(&mut self) -> Result<usize> {
        while seen(&self.1.device, |seen| seen.down.contains(&self.1.name)) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        Ok(if self.0.flaky { fastrand::usize(1..1000) } else { usize::MAX })
    }

    async fn finish(&mut self) -> Result<()> {
        let Context { device, name, run, .. } = &self.1;
        seen(device, |seen| {
            seen.finishes.entry(name.clone()).or_default().push(*run);
            if seen.unable_to_finish.contains(name) { bail!("not yet") } else { Ok(()) }
        })
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let mishap = if self.0.flaky { fastrand::u8(..60) } else { u8::MAX };
        let sent = if mishap < 8 { fastrand::usize(..parcel.records().len()) } else { parcel.records().len() };
        let arrivals = parcel.records()[..sent].iter().map(|record| (record.id, label(record)));
        seen(&self.1.device, |seen| seen.delivered.entry(self.1.name.clone()).or_default().extend(arrivals));
        match mishap {
            0 => bail!("the sink stumbled"),
            1 => panic_quietly(),
            2..8 => (0..sent).filter(|_| fastrand::u8(..) > 0).for_each(|at| parcel.settle(at, Outcome::Delivered)),
            8..60 => drop(tokio::task::spawn_local(async move {
                tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..3))).await;
                (0..sent).rev().for_each(|at| parcel.settle(at, Outcome::Delivered));
            })),
            _ => parcel.deliver_rest(),
        }
        Ok(())
    }
}
