//! How the agent is: from the engine while it runs, and from what it left in the data folder once it has stopped.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Text, Timestamp, json};
use weirgate_engine::{FlowStatus, RETRY_SUFFIX};
use weirgate_mqtt::Traffic;
use weirgate_store::{MAIN_FLOW, QueueReport, Report, write_atomically};

use super::Commands;
use crate::fleet::protocol::Standing;
use crate::flows::without_named_secrets;

const LAST_STATUS: &str = "last-status.json";

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub id: Text,
    pub version: String,
    pub running: bool,
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub uptime_seconds: u64,
    /// For a stopped agent, when the processors' figures were taken: at its last clean stop.
    #[schemars(with = "Option<String>")]
    pub stopped_at: Option<Timestamp>,
    #[serde(flatten)]
    pub flow: FlowStatus,
    pub queues: Vec<QueueStatus>,
    pub storage: Report,
    #[cfg(feature = "workflows")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workflows: Vec<crate::workflows::WorkflowStatus>,
    /// What the running agent has written to any disk, output files included. Some kernels do not count it.
    pub written: Option<Written>,
    #[serde(default)]
    pub connections: Vec<Traffic>,
    /// NaNs and infinities that were written as `null`.
    pub non_finite_as_null: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetStatus>,
    #[cfg(feature = "cluster")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<crate::cluster::Overview>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FleetStatus {
    #[serde(flatten)]
    pub standing: Standing,
    /// What keeps the management link from working.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueueStatus {
    pub name: String,
    #[serde(flatten)]
    pub report: QueueReport,
    /// No processor of the running flow reads it.
    pub unread: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Written {
    pub bytes: u64,
    /// At the rate since the store was opened, taken over a minute at least.
    pub bytes_a_day: u64,
}

impl Written {
    pub(super) fn so_far() -> Option<u64> {
        let counts = std::fs::read_to_string("/proc/self/io").ok()?;
        counts.lines().find_map(|line| line.strip_prefix("write_bytes: "))?.parse().ok()
    }

    fn since(before: Option<u64>, seconds: u64) -> Option<Self> {
        let bytes = Self::so_far()?.saturating_sub(before?);
        Some(Self { bytes, bytes_a_day: (bytes as f64 * 86_400.0 / seconds.max(60) as f64) as u64 })
    }
}

impl Status {
    /// Passes the processors' errors and problems through `hide`.
    pub fn redacted(mut self, hide: impl Fn(&str) -> String) -> Self {
        for figures in self.flow.processors.iter_mut().map(|processor| &mut processor.figures) {
            let texts = figures.errors.iter_mut().map(|error| &mut error.message).chain(&mut figures.problem);
            texts.for_each(|text| *text = hide(text));
        }
        self
    }
}

impl Commands {
    pub async fn status(&self) -> Result<Status> {
        match &self.engine {
            Some(engine) => self.status_with(engine.status().await?).await,
            None => {
                let kept = self.store_folder.as_ref().and_then(|folder| std::fs::read(folder.join(LAST_STATUS)).ok());
                let mut last: Status = kept.and_then(|kept| serde_json::from_slice(&kept).ok()).unwrap_or_default();
                for figures in last.flow.processors.iter_mut().map(|processor| &mut processor.figures) {
                    (figures.in_per_second, figures.out_per_second, figures.problem) = (0.0, 0.0, None);
                }
                let Status { id, stopped_at, uptime_seconds, non_finite_as_null, .. } = last;
                let now = self.status_with(last.flow).await?;
                Ok(Status {
                    id: if id.is_empty() { now.id } else { id },
                    stopped_at,
                    uptime_seconds,
                    non_finite_as_null,
                    ..now
                })
            }
        }
    }

    /// For another machine: no variable's value shows in an error.
    pub async fn redacted_status(&self) -> Result<Status> {
        let redactor = &self.flows()?.config.redactor;
        Ok(self.status().await?.redacted(|text| redactor.apply(text)))
    }

    async fn status_with(&self, flow: FlowStatus) -> Result<Status> {
        let mut storage = self.store.report().await?;
        let is_running = self.engine.is_some();
        let is_in_flow = |name: &str| flow.processors.iter().any(|processor| processor.name == name);
        let mut queues = Vec::new();
        for (key, report) in std::mem::take(&mut storage.queues) {
            let is_own =
                report.max_bytes.is_some() || (!is_running && (is_in_flow(&key.name) || key.is_dead_letters()));
            // The queues of a workflow's step wait for its next run.
            let unread = is_running
                && !is_own
                && key.flow == MAIN_FLOW
                && !key.name.strip_suffix(RETRY_SUFFIX).is_some_and(is_in_flow);
            if is_own || report.records > 0 {
                queues.push(QueueStatus { name: key.to_string(), report, unread });
            }
        }
        let connections = match &self.engine {
            Some(engine) => engine.on_flow_thread(async || weirgate_mqtt::traffic()).await?,
            None => Vec::new(),
        };
        let status = Status {
            written: Written::since(self.written_before, self.started.elapsed().as_secs()).filter(|_| is_running),
            connections,
            id: self.id.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            running: is_running,
            time: Timestamp::now(),
            uptime_seconds: self.started.elapsed().as_secs(),
            stopped_at: None,
            flow,
            queues,
            storage,
            #[cfg(feature = "workflows")]
            workflows: self.runs.status().await?,
            non_finite_as_null: json::non_finite_written(),
            #[cfg(feature = "cluster")]
            cluster: self.flows.as_ref().and_then(|it| Some(it.cluster.as_ref()?.overview(&it.running().plan))),
            fleet: self.flows.as_ref().and_then(|flows| {
                let membership = flows.membership.as_ref()?;
                let problem = membership.monitor.snapshot().problem;
                Some(FleetStatus { standing: membership.standing(&flows.running()), problem })
            }),
        };
        Ok(status.redacted(without_named_secrets))
    }

    /// Leaves the processors' figures and errors for `status` on the stopped agent.
    pub async fn keep_last_status(&self, flow: FlowStatus) -> Result<Status> {
        let status = Status { stopped_at: Some(Timestamp::now()), ..self.status_with(flow).await? };
        if let Some(folder) = &self.store_folder
            && let Err(error) = write_atomically(&folder.join(LAST_STATUS), &serde_json::to_vec(&status)?)
        {
            tracing::warn!("cannot keep the last status in the data folder: {error}");
        }
        Ok(status)
    }

    /// Gives their names.
    pub async fn warn_of_unread_queues(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for QueueStatus { name, report, .. } in self.status().await?.queues.iter().filter(|queue| queue.unread) {
            let cure = format!("`weirgate queue retry {name} --to PROCESSOR` moves them");
            tracing::warn!("no processor reads the queue {name}, which holds {} records; {cure}", report.records);
            names.push(name.clone());
        }
        Ok(names)
    }
}
