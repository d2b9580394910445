use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weirgate_core::settings::{SourceFile, Unset};
use weirgate_core::{Clock, Device, Record, RecordId};
use weirgate_engine::plan::{Surroundings, load};
use weirgate_engine::{Engine, Plan};
use weirgate_store::{Key, MAIN_FLOW, QueueReport, StorageSettings, Store, Wait};

use crate::processors::{Seen, registry, seen};

const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(test: impl Future<Output = ()>) {
    actix::System::new().block_on(test);
}

pub struct Rig {
    pub store: Store,
    pub engine: Engine,
    pub folder: TempDir,
    settings: StorageSettings,
    device: Arc<Device>,
}

impl Rig {
    pub async fn new(settings: StorageSettings) -> Self {
        let device = Arc::new(Device { id: RecordId::fresh().to_string().into(), ..Device::default() });
        Self::open(TempDir::new().unwrap(), settings, device).await
    }

    async fn open(folder: TempDir, settings: StorageSettings, device: Arc<Device>) -> Self {
        let store = Store::open((!settings.memory).then(|| folder.path()), &settings, Clock::system()).await.unwrap();
        Self { engine: Engine::start(store.clone(), device.clone(), Clock::system()), store, folder, settings, device }
    }

    pub async fn restart(self) -> Self {
        self.engine.stop().await.unwrap();
        self.store.close().await.unwrap();
        Self::open(self.folder, self.settings, self.device).await
    }

    fn plan(&self, processors: &str) -> Plan {
        let (device, quota, variable) = (self.device.clone(), *self.store.quota(), &|_: &str| Err(Unset::Missing));
        let surroundings = Surroundings { registry: &registry(), device, connections: None, quota, variable };
        let (plan, findings) = load(&SourceFile::new("flow.yaml", format!("processors:\n{processors}")), &surroundings);
        plan.unwrap_or_else(|| panic!("{findings}"))
    }

    pub async fn apply(&self, processors: &str) {
        self.engine.apply(self.plan(processors)).await.unwrap();
    }

    pub async fn finish(&self) {
        if tokio::time::timeout(PATIENCE, self.engine.finished()).await.is_err() {
            panic!("the job is stuck: {:?}\n{:?}", self.engine.status().await, self.store.report().await);
        }
    }

    pub async fn until(&self, what: &str, holds: impl AsyncFn() -> bool) {
        let began = Instant::now();
        while !holds().await {
            assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub fn seen<T>(&self, visit: impl FnOnce(&mut Seen) -> T) -> T {
        seen(&self.device, visit)
    }

    pub fn acknowledged(&self, source: &str) -> u64 {
        self.seen(|seen| seen.acknowledged.get(source).copied().unwrap_or_default())
    }

    /// In the order of first arrival. A record that is sent again keeps its id.
    pub fn delivered(&self, sink: &str) -> Vec<String> {
        let (all, mut ids) = (self.seen(|seen| seen.delivered.get(sink).cloned()), HashSet::new());
        all.into_iter().flatten().filter(|(id, _)| ids.insert(*id)).map(|(_, label)| label).collect()
    }

    pub async fn queue(&self, name: &str) -> QueueReport {
        let mut queues = self.store.report().await.unwrap().queues.into_iter();
        queues.find(|(key, _)| key.name == name).unwrap().1
    }

    pub async fn dead_letters(&self) -> Vec<Record> {
        let (mut all, mut from) = (Vec::new(), 0);
        loop {
            let page = self.store.read(&Key::new(MAIN_FLOW, "dead_letters"), from, Wait::No).await.unwrap();
            if page.records.is_empty() {
                return all;
            }
            from = page.end();
            all.extend(page.records);
        }
    }
}
