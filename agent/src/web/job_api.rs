//! The routes of workflows' runs.

use actix_web::http::{Method, StatusCode};
use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::Text;

use super::agent_api::{Agent, Limit, command};
use super::route::{Arguments, Fields, FlowFile, Input, Nothing, Request, Route};
use crate::commands::{Command, JobAction, JobLog, Jobs, NotFound, Submission};
use crate::workflows::{Preview, Run, Summary};

/// As JSON, or as the file alone.
struct Submitted(Submission);

impl Arguments for Submitted {
    fn input(_: &Method) -> Input {
        Input::JsonOrFlow(Submission::json_schema)
    }

    fn read(method: &Method, request: &Request) -> Result<Self> {
        match request.is_yaml {
            true => Ok(Self(Submission { text: Some(FlowFile::read(method, request)?.0), ..Submission::default() })),
            false => Submission::read(method, request).map(Self),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Listing {
    /// Only the runs of this one.
    workflow: Option<Text>,
    #[serde(flatten)]
    limit: Limit,
}

#[derive(Deserialize, JsonSchema)]
struct Rerun {
    /// Steps to run again, with those after them, though they succeeded.
    #[serde(default)]
    from: Vec<Text>,
}

#[derive(Deserialize, JsonSchema)]
struct Page {
    /// The number of the last line that is known.
    #[serde(default)]
    after: u64,
}

impl Fields for Submission {}
impl Fields for Listing {}
impl Fields for Rerun {}
impl Fields for Page {}

fn id(name: &str) -> Result<u64> {
    name.parse().map_err(|_| NotFound("a run's id is a number".into()).into())
}

fn change(name: &str, action: JobAction) -> Result<Command> {
    Ok(Command::JobChange { id: id(name)?, action, from: Vec::new() })
}

pub fn routes() -> Vec<Route<Agent>> {
    let mut submit = command::<Summary, _>(
        "POST /api/v1/jobs",
        "Run a workflow of the running flow, or of a file that is held to `allow`; the run belongs to the token",
        |_, Submitted(submission)| Ok(Command::JobSubmit { submission, path: None, dry_run: false }),
    );
    submit.signature.status = StatusCode::CREATED;
    vec![
        submit,
        command::<Jobs, _>("GET /api/v1/jobs", "Workflows, and their runs", |_, Listing { workflow, limit }| {
            Ok(Command::JobList { workflow, limit: limit.get() })
        }),
        command::<Preview, _>(
            "POST /api/v1/jobs/dry-run",
            "Resolve and check a run, changing nothing",
            |_, Submitted(submission)| Ok(Command::JobSubmit { submission, path: None, dry_run: true }),
        ),
        command::<Run, _>("GET /api/v1/jobs/{id}", "A run and each of its steps", |name, Nothing {}| {
            Ok(Command::JobShow { id: id(&name)? })
        }),
        command::<JobLog, _>(
            "GET /api/v1/jobs/{id}/logs",
            "A run's log; while it goes on, this waits up to a second for new lines",
            |name, Page { after }| Ok(Command::JobLogs { id: id(&name)?, after }),
        ),
        command::<Summary, _>("POST /api/v1/jobs/{id}/start", "Start a run that is held", |name, Nothing {}| {
            change(&name, JobAction::Start)
        }),
        command::<Summary, _>("POST /api/v1/jobs/{id}/suspend", "Start no more steps", |name, Nothing {}| {
            change(&name, JobAction::Suspend)
        }),
        command::<Summary, _>("POST /api/v1/jobs/{id}/resume", "Let a suspended run go on", |name, Nothing {}| {
            change(&name, JobAction::Resume)
        }),
        command::<Summary, _>("POST /api/v1/jobs/{id}/kill", "End a run at once", |name, Nothing {}| {
            change(&name, JobAction::Kill)
        }),
        command::<Summary, _>(
            "POST /api/v1/jobs/{id}/rerun",
            "Run again the steps that did not succeed, or all if the run did",
            |name, Rerun { from }| Ok(Command::JobChange { id: id(&name)?, action: JobAction::Rerun, from }),
        ),
    ]
}
