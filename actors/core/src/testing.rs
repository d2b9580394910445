//! Runs one processor with no engine: give it settings and input, and look at each port.

use std::io::{self, Read};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::clock::VirtualTime;
use crate::content::ContentStore;
use crate::event::Event;
use crate::parcel::{Round, Slip};
use crate::record::{BatchSize, Growth};
use crate::session::{AfterCommit, State};
use crate::settings::{self, Findings, Node, Scope, SourceFile};
use crate::{
    Clock, Content, Context, Device, Importer, Map, Monitor, Parcel, Progress, Record, RecordId, RunId, Session,
    Settings, Source, Text, Timestamp, Transform,
};

/// Where the clock of a [`Bench`] starts: 2027-01-15T08:00:00Z.
pub const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

struct InMemory;

impl ContentStore for InMemory {
    fn import(&self, reader: &mut dyn Read, _: u64) -> io::Result<Content> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes.into())
    }
}

pub fn device() -> Arc<Device> {
    Arc::new(Device { id: "gw-test".into(), ..Device::default() })
}

pub fn context(clock: Clock) -> Context {
    let importer = Importer { store: Arc::new(InMemory), limit: 64 << 20 };
    let (monitor, batch) = (Monitor::new("tested", clock.clone()), BatchSize::for_queue(importer.limit));
    Context {
        name: "tested".into(),
        full_name: "tested".into(),
        device: device(),
        monitor,
        clock,
        importer,
        growth: Growth::default(),
        run: RunId::default(),
        is_job: false,
        batch,
    }
}

pub fn record(content: impl Into<Content>) -> Record {
    Record { id: RecordId::fresh(), time: START, attributes: Map::default(), content: content.into() }
}

/// # Panics
/// If `text` is not JSON.
pub fn parsed(text: &str) -> Record {
    record(crate::json::parse(text.as_bytes()).expect("the test's JSON is valid"))
}

/// The content as it would leave the agent.
pub fn text_of(record: &Record) -> String {
    String::from_utf8_lossy(&record.content.to_bytes(u64::MAX).expect("the content can be read")).into_owned()
}

/// Reads settings, and gives them along with all that `check` would say.
pub fn check<S: Settings>(yaml: &str) -> (Option<S>, Findings) {
    let mut findings = Findings::default();
    let node = Node::parse(&SourceFile::new("flow.yaml", yaml)).map_err(|mistake| findings.push(mistake));
    let (settings, reach) = Scope::new(&device()).enter(|| settings::read_checked(&node.ok()?, &mut findings));
    reach.warnings.into_iter().for_each(|warning| findings.push(warning));
    (settings, findings)
}

/// # Panics
/// If the settings have a mistake.
pub fn settings<S: Settings>(yaml: &str) -> Arc<S> {
    let (settings, findings) = check(yaml);
    Arc::new(settings.unwrap_or_else(|| panic!("{findings}")))
}

/// A parcel for a sink, and the slip on which its outcomes appear.
pub fn parcel(records: Vec<Record>) -> (Parcel, Rc<Slip>) {
    Parcel::new(0, records, &Round::new(|| {}))
}

/// What a committed session gave.
#[derive(Default)]
pub struct Emitted {
    pub records: Vec<(Text, Record)>,
    pub events: Vec<Event>,
    pub after_commit: Vec<AfterCommit>,
}

impl Emitted {
    pub fn on(&self, port: &str) -> Vec<&Record> {
        self.records.iter().filter(|(name, _)| name == port).map(|(_, record)| record).collect()
    }

    pub fn texts(&self, port: &str) -> Vec<String> {
        self.on(port).into_iter().map(text_of).collect()
    }

    /// The reason of each failed record.
    pub fn reasons(&self) -> Vec<String> {
        let reasons = self.on("failure").into_iter().filter_map(|record| record.attributes.get(crate::record::ERROR));
        reasons.map(ToString::to_string).collect()
    }

    /// Does what the engine does once the batch is durable.
    pub fn make_durable(&mut self) {
        self.after_commit.drain(..).for_each(|action| action());
    }
}

/// A session with state and a clock that outlive the processors opened on it, as across a restart.
pub struct Bench<S> {
    pub settings: Arc<S>,
    pub session: Session,
    pub time: VirtualTime,
}

impl<S: Settings> Bench<S> {
    pub fn new(yaml: &str) -> Self {
        let (settings, time) = (settings::<S>(yaml), VirtualTime::starting_at(START));
        let session = Session::new(context(time.clock()), &settings.describe().ports, State::default());
        Self { session, settings, time }
    }

    pub fn advance(&self, by: Duration) {
        self.time.advance(by);
    }

    /// Opens a new transform and gives it one batch.
    pub fn process<T: Transform<Settings = S>>(&mut self, input: impl IntoIterator<Item = Record>) -> Result<Emitted> {
        let mut transform = T::open(self.settings.clone(), &self.session)?;
        self.session.begin(input.into_iter().collect());
        transform.process(&mut self.session)?;
        self.commit()
    }

    pub fn open<T: Source<Settings = S>>(&self) -> Result<T> {
        T::open(self.settings.clone(), &self.session)
    }

    pub async fn read<T: Source<Settings = S>>(&mut self, source: &mut T) -> Result<(Emitted, Progress)> {
        // An earlier read may have been dropped by a time-out.
        self.session.rollback();
        let progress = source.read(&mut self.session).await?;
        Ok((self.commit()?, progress))
    }

    pub fn commit(&mut self) -> Result<Emitted> {
        let ports: Vec<Text> = std::iter::once("failure".into()).chain(self.settings.describe().ports).collect();
        let mut effects = self.session.commit()?;
        let mut emitted = Emitted { after_commit: effects.after_commit, ..Emitted::default() };
        loop {
            let chunk = effects.output.next_chunk(self.session.context());
            emitted.events.extend(chunk.events);
            for lane in chunk.lanes {
                emitted.records.extend(lane.records.into_iter().map(|record| (ports[lane.port.0].clone(), record)));
            }
            if !effects.output.has_more() {
                return Ok(emitted);
            }
        }
    }
}
