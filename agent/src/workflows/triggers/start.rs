//! The sink that makes a run of each record, and the way from its thread to the runner.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use weirgate_core::settings::Description;
use weirgate_core::{Content, Context, Map, Outcome, Parcel, Record, Settings, Sink, Text, Value, json};

use super::schedule::SLOT;
use super::{MESSAGE, SCHEDULE};
use crate::commands::{Commands, WrongCall};
use crate::workflows::runner::{Occupancy, Request};
use crate::workflows::values::MAX_DATA;
use crate::workflows::{Definition, Runner};

/// Starts a workflow of this file for each record, as soon as it has room for another run. The record's fields and
/// attributes fill the parameters of the same names. One that does not fit them fails.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StartSettings {
    /// Its name.
    workflow: Text,
    /// What happens to a record while the workflow has all the runs that its `concurrency` allows.
    #[serde(default)]
    when_busy: WhenBusy,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum WhenBusy {
    /// It waits in the queue.
    #[default]
    Wait,
    /// It is dropped, and counted.
    Skip,
}

impl Settings for StartSettings {
    fn describe(&self) -> Description {
        // A record that keeps its id through a crash starts one run.
        Description { needs_stored_records: true, ..Description::default() }
    }
}

#[derive(Clone)]
struct Desk {
    triggers: mpsc::UnboundedSender<(Text, Record, oneshot::Sender<Result<()>>)>,
    occupancy: watch::Receiver<Occupancy>,
}

thread_local!(static DESK: RefCell<Option<Desk>> = const { RefCell::new(None) });

/// Lets the sinks on the flow's thread start runs. Call it before the first flow is applied.
pub async fn serve_triggers(commands: &Rc<Commands>) -> Result<()> {
    let (triggers, mut inbox) = mpsc::unbounded_channel();
    let (desk, commands) = (Desk { triggers, occupancy: commands.runs.occupancy() }, commands.clone());
    commands.flows()?.engine.on_flow_thread(async move || DESK.set(Some(desk))).await?;
    actix::spawn(async move {
        while let Some((workflow, record, reply)) = inbox.recv().await {
            let request = {
                // The sink may belong to a flow that is still being switched to.
                let _turn = commands.turn().await;
                commands
                    .flows()
                    .and_then(|flows| request_of(&commands.runs, &Definition::of(&flows.running()), workflow, &record))
            };
            _ = reply.send(async { commands.runs.submit(request?).await.map(drop) }.await);
        }
    });
    Ok(())
}

fn request_of(runner: &Runner, definition: &Definition, workflow: Text, record: &Record) -> Result<Request> {
    let book = runner.book(definition)?;
    let declared = &book.workflow(Some(&workflow))?.settings.params;
    let fields = if declared.is_empty() { Map::default() } else { fields_of(record).map_err(WrongCall)? };
    let given = |name: &String| Some((name.clone(), record.attributes.get(name).or(fields.get(name))?.clone()));
    let slot = if let Some(Value::Time(slot)) = record.attributes.get(SLOT) { Some(*slot) } else { None };
    Ok(Request {
        params: declared.keys().filter_map(given).collect(),
        owner: if slot.is_some() { SCHEDULE } else { MESSAGE }.into(),
        time: Some(slot.unwrap_or(record.time)),
        once: Some(record.id.to_string()),
        ..Request::new(book.clone(), workflow)
    })
}

fn fields_of(record: &Record) -> Result<Map, String> {
    let value = match &record.content {
        Content::Value(value) => value.clone(),
        content => match content.to_bytes(MAX_DATA.0).map_err(|error| error.to_string())? {
            bytes if bytes.trim_ascii().is_empty() => Map::default().into(),
            bytes => json::parse(&bytes).map_err(|why| format!("the parameters are no JSON: {why}"))?,
        },
    };
    if let Value::Map(fields) = value { Ok(fields) } else { Err("the parameters are no JSON object".into()) }
}

pub struct StartWorkflow {
    settings: Arc<StartSettings>,
    desk: Desk,
}

impl Sink for StartWorkflow {
    type Settings = StartSettings;

    fn open(settings: Arc<StartSettings>, _: &Context) -> Result<Self> {
        Ok(Self { settings, desk: DESK.with_borrow(Clone::clone).context("this agent runs no workflows")? })
    }

    fn destination(&self) -> Text {
        format!("workflow {}", self.settings.workflow).into()
    }

    async fn ready(&mut self) -> Result<usize> {
        let StartSettings { workflow, when_busy } = &*self.settings;
        self.desk
            .occupancy
            .wait_for(|it| it.is_known && (*when_busy == WhenBusy::Skip || it.has_room_for(workflow)))
            .await?;
        Ok(1)
    }

    async fn send(&mut self, parcel: Parcel) -> Result<()> {
        let StartSettings { workflow, when_busy } = &*self.settings;
        for (at, record) in parcel.records().iter().enumerate() {
            if *when_busy == WhenBusy::Skip && !self.desk.occupancy.borrow().has_room_for(workflow) {
                tracing::warn!("skipping a run of {workflow}, since the last one goes on");
                parcel.settle(at, Outcome::Dropped("when_busy"));
                continue;
            }
            let (reply, answer) = oneshot::channel();
            _ = self.desk.triggers.send((workflow.clone(), record.clone(), reply));
            match answer.await.context("the agent is stopping")? {
                Err(error) if error.is::<WrongCall>() => parcel.settle(at, Outcome::Failed(format!("{error:#}"))),
                started => parcel.settle(at, started.map(|()| Outcome::Delivered)?),
            }
        }
        Ok(())
    }
}
