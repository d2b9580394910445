//! The primary's work: it tells the cluster how far each of its sources has come.
//!
//! - A position is told only when every record from before it has left every queue and window behind its source.
//! - It is written in one transaction with a check of the term, so a node that is no longer primary cannot move it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{sleep, timeout};
use weirgate_core::{ByteSize, Holding, Text};
use weirgate_engine::plan::Step;
use weirgate_mqtt::SharedSource;
use weirgate_mqtt::link::Retained;
use weirgate_net::Task;
use weirgate_store::{Key, MAIN_FLOW, QueueReport};
use zookeeper_client::{CreateMode, Error};

use super::Node;
use super::gate::{Gate, Position, Term};
use super::view::View;
use super::zookeeper::{FETCHED, MAX_VALUE, POSITIONS, PRIMARY, Session, TERM, allow};
use crate::fleet::{nonce, sha256};
use crate::flows::Flow;

/// At most this many positions of one source are written in a time-out.
const WRITES_IN_A_TIMEOUT: u32 = 2;
const LOOKS_IN_A_TIMEOUT: u32 = 20;
/// How long a primary that steps down waits for its last records to be delivered.
const PARTING_PATIENCE: Duration = Duration::from_millis(500);
const PARTING_LOOKS: Duration = Duration::from_millis(20);

/// What lets a primary write.
struct Office {
    session: Rc<Session>,
    number: i32,
    term: Arc<Term>,
}

impl Office {
    /// Writes nothing if ZooKeeper has that already.
    async fn write(&self, path: &str, content: Vec<u8>) -> Result<()> {
        let (session, limit) = (&self.session, ByteSize(MAX_VALUE as u64));
        ensure!(content.len() <= MAX_VALUE, "it is over {limit}");
        let before = allow(session.client.get_data(path).await, Error::NoNode)?;
        let mut writer = session.client.new_check_writer(TERM, Some(self.number))?;
        writer.add_check_version(PRIMARY, -1)?;
        match before {
            Some((value, _)) if session.unseal(path, &value).is_ok_and(|known| known == content) => return Ok(()),
            Some(_) => writer.add_set_data(path, &session.seal(path, content)?, None)?,
            None => writer.add_create(path, &session.seal(path, content)?, &session.options(CreateMode::Persistent))?,
        }
        Ok(writer.commit().await.map(drop)?)
    }
}

/// Dropping it closes the sources that need the primary.
pub struct Tenure {
    office: Rc<Office>,
    gate: Gate,
    _tasks: [Task; 2],
}

impl Drop for Tenure {
    fn drop(&mut self) {
        self.gate.set_term(None);
        tracing::info!("this node is no longer the primary");
    }
}

/// A name may hold letters that ZooKeeper refuses.
fn path_of(source: &str) -> String {
    format!("{POSITIONS}/{}", sha256(source.as_bytes()))
}

async fn read_positions(session: &Session) -> Result<HashMap<Text, Position>> {
    let mut positions = HashMap::new();
    for name in session.client.list_children(POSITIONS).await? {
        let path = format!("{POSITIONS}/{name}");
        let (value, _) = session.client.get_data(&path).await?;
        match session.unseal(&path, &value).and_then(|content| Ok(postcard::from_bytes(&content)?)) {
            Ok((source, position)) => _ = positions.insert(source, position),
            Err(error) => tracing::warn!("a source goes on from this node's own position, and may repeat: {error:#}"),
        }
    }
    Ok(positions)
}

impl Node {
    pub(super) async fn renew_tenure(self: &Rc<Self>, view: &View, lease_end: Duration) -> Result<()> {
        self.tenure.borrow_mut().take_if(|tenure| tenure.office.number != view.term);
        if self.tenure.borrow().is_none() {
            let term =
                Term { token: nonce()?, positions: read_positions(&view.session).await?, moved: Default::default() };
            let office = Rc::new(Office { session: view.session.clone(), number: view.term, term: Arc::new(term) });
            let tasks = [
                Task::spawn(self.clone().keep_telling_positions(office.clone())),
                Task::spawn(self.clone().fetch_retained_values(office.clone())),
            ];
            self.tenure.replace(Some(Tenure { office, gate: self.cluster.gate.clone(), _tasks: tasks }));
            tracing::info!("this node is the primary");
        }
        self.cluster.gate.set_term(self.tenure.borrow().as_ref().map(|it| (it.office.term.clone(), lease_end)));
        Ok(())
    }

    /// Tells the positions a last time, so that the next primary repeats little or nothing.
    pub(super) async fn end_tenure_in_good_order(&self) {
        let Some(office) = self.tenure.take().map(|tenure| tenure.office.clone()) else { return };
        let flow = self.flows.running();
        // What a source has read, and not yet committed, would be repeated.
        sleep(PARTING_LOOKS).await;
        let last = async {
            for step in flow.plan.steps.iter().filter(|step| step.runs_on_primary) {
                _ = self.tell_position(&office, &step.name, PARTING_LOOKS).await;
            }
        };
        _ = timeout(PARTING_PATIENCE, last).await;
    }

    /// Each source has a task of its own, so that one whose sink is down holds back no other's position.
    async fn keep_telling_positions(self: Rc<Self>, office: Rc<Office>) {
        let (mut moved, mut tellers) = (office.term.moved.subscribe(), HashMap::new());
        loop {
            for source in moved.borrow_and_update().iter() {
                let tell = || Task::spawn(self.clone().keep_telling(office.clone(), source.clone()));
                tellers.entry(source.clone()).or_insert_with(tell);
            }
            _ = moved.changed().await;
        }
    }

    async fn keep_telling(self: Rc<Self>, office: Rc<Office>, source: Text) {
        let (moved, period) = (&office.term.moved, office.session.client.session_timeout());
        loop {
            _ = moved.subscribe().wait_for(|moved| moved.contains(&source)).await;
            moved.send_modify(|moved| _ = moved.remove(&source));
            let pace = period / LOOKS_IN_A_TIMEOUT;
            match self.tell_position(&office, &source, pace).await {
                Ok(is_told) => sleep(if is_told { period / WRITES_IN_A_TIMEOUT } else { pace }).await,
                Err(error) => {
                    self.cluster
                        .monitor
                        .report(format_args!("cannot tell the cluster the position of {source}: {error:#}"));
                    moved.send_modify(|moved| _ = moved.insert(source.clone()));
                    sleep(period).await;
                }
            }
        }
    }

    /// False if the source has none to tell.
    async fn tell_position(&self, office: &Office, source: &Text, pace: Duration) -> Result<bool> {
        let path = path_of(source);
        loop {
            let flow = self.flows.running();
            let Some(step) = flow.plan.step(source).filter(|step| step.runs_on_primary) else { return Ok(false) };
            let position = Position::of(step.kind, &self.store.state(&Key::new(MAIN_FLOW, source)).await?);
            let is_needless = position.is_blank() && office.session.client.check_stat(&path).await?.is_none();
            if is_needless || !office.term.has_prepared(source, &position) {
                return Ok(false);
            }
            if self.until_delivered(&flow, source, pace).await? {
                let content = weirgate_core::stored::write(Vec::new(), &(source, position));
                return office.write(&path, content).await.map(|()| true);
            }
        }
    }

    /// Follows all that `source` has committed so far through the queues, in their order. False if the flow changes.
    async fn until_delivered(&self, flow: &Rc<Flow>, source: &str, pace: Duration) -> Result<bool> {
        let stays = async || {
            sleep(pace).await;
            Rc::ptr_eq(flow, &self.flows.running())
        };
        // While the disk fails, a state includes the commit that is in doubt, and the queues lack its records.
        while self.store.report().await?.problem.is_some() {
            if !stays().await {
                return Ok(false);
            }
        }
        for step in flow.plan.downstream(source, |_| true).into_iter().filter(|step| step.role.has_queue()) {
            let end = self.queue_of(step).await?.end;
            while self.queue_of(step).await.map(|queue| queue.end - queue.records)? < end {
                if !stays().await {
                    return Ok(false);
                }
            }
            let mut held = self.holdings_of(step).await?;
            while !held.is_empty() {
                // Reading a large state is dear.
                sleep(pace * 4).await;
                if !stays().await {
                    return Ok(false);
                }
                held = &held & &self.holdings_of(step).await?;
            }
        }
        Ok(Rc::ptr_eq(flow, &self.flows.running()))
    }

    async fn queue_of(&self, step: &Step) -> Result<QueueReport> {
        let (key, queues) = (Key::new(MAIN_FLOW, &step.name), self.store.report().await?.queues);
        Ok(queues.into_iter().find(|(it, _)| *it == key).map(|(_, report)| report).unwrap_or_default())
    }

    /// As its last commit has left them. A workflow holds the record that started it until that run has ended.
    pub(super) async fn holdings_of(&self, step: &Step) -> Result<HashSet<Holding>> {
        #[cfg(feature = "workflows")]
        if step.kind == "start_workflow" {
            let (runs, name) =
                (self.commands.runs.list().await?, step.settings.get("workflow").and_then(|it| it.as_str()));
            let unfinished = runs.iter().filter(|run| Some(run.workflow.as_str()) == name && !run.state.has_ended());
            return Ok(unfinished.map(|run| (run.id.into(), 0)).collect());
        }
        if !step.description.holds_records {
            return Ok(HashSet::new());
        }
        let state = self.store.state(&Key::new(MAIN_FLOW, &step.name)).await?;
        Ok(step.holdings(&self.cluster.device, state)?.into_iter().collect())
    }

    /// With `retained: once` that is done once for the cluster and each set of filters, and with `always` in each term.
    async fn fetch_retained_values(self: Rc<Self>, office: Rc<Office>) {
        let (node, mut done) = (&*self, HashSet::new());
        let fetch = async |_| {
            let flow = node.flows.running();
            for step in flow.plan.steps.iter().filter(|step| step.kind == "mqtt_in") {
                let Some(source) = SharedSource::of(&step.name, &step.settings, &node.cluster.device) else { continue };
                let filters: Vec<_> = source.filters().iter().map(|filter| filter.as_str()).collect();
                let (path, retained) =
                    (format!("{FETCHED}/{}", sha256(filters.join("\0").as_bytes())), source.retained());
                if retained == Retained::Never || done.contains(&path) {
                    continue;
                }
                if retained == Retained::Always || office.session.client.check_stat(&path).await?.is_none() {
                    let successes = Arc::new(AtomicUsize::new(0));
                    let errand = (step.name.clone(), source.fetch_retained(&step.name, successes.clone()));
                    if !node.run_errands(vec![errand], &successes).await? {
                        // A broker may refuse this client for good.
                        sleep(office.session.client.session_timeout()).await;
                        bail!("cannot fetch the retained values for {}", step.name);
                    }
                    office.write(&path, Vec::new()).await?;
                }
                done.insert(path);
            }
            Ok(())
        };
        self.cluster.news.notify_one();
        self.cluster.at_each_view(fetch).await;
    }
}
