//! Asking for runs of workflows, changing them and looking at them.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::{Text, Timestamp, Value};

use super::audit::LOCAL_USER;
use super::{Commands, WrongCall};
use crate::workflows::{self, Book, Definition, Line, MAX_DATA, Preview, Request, Run, Summary};

/// Each run keeps the text that it started with.
const MAX_TEXT_BYTES: usize = 1 << 20;
const LOG_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Submission {
    /// A flow file with `workflows`. Its processors and triggers are not used. The default is the running flow.
    pub text: Option<String>,
    /// Needed if the file has several.
    pub workflow: Option<Text>,
    pub params: serde_json::Map<String, serde_json::Value>,
    /// Store the run, and let it wait for `start`.
    pub hold: bool,
}

impl Submission {
    pub fn request(&self, book: Rc<Book>, owner: &str) -> Result<Request> {
        // Before they are copied.
        let fits = serde_json::to_writer(&mut vec![0; MAX_DATA.0 as usize][..], &self.params).is_ok();
        ensure!(fits, WrongCall(format!("the parameters are over the limit of {MAX_DATA}")));
        let workflow = book.workflow(self.workflow.as_deref())?.name.clone();
        let params = self.params.iter().map(|(name, value)| Ok((name.as_str(), Value::deserialize(value)?)));
        let params = params.collect::<Result<_>>()?;
        Ok(Request { params, owner: owner.into(), is_held: self.hold, ..Request::new(book, workflow) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobAction {
    Start,
    Suspend,
    Resume,
    Kill,
    Rerun,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Jobs {
    /// Those of the running flow.
    pub workflows: Vec<KnownWorkflow>,
    /// Newest first.
    pub runs: Vec<Summary>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct KnownWorkflow {
    pub name: String,
    /// `schedule`, `message`, both or neither.
    pub triggers: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JobLog {
    pub run: Summary,
    pub lines: Vec<Line>,
}

/// A token is the same owner from every address. `None` for a user on the device.
fn from_afar(who: &str) -> Option<&str> {
    (!who.starts_with(LOCAL_USER)).then(|| who.rsplit_once(" from ").map_or(who, |(owner, _)| owner))
}

impl Commands {
    fn request(&self, who: &str, submission: &Submission, path: Option<PathBuf>) -> Result<Request> {
        let (flows, is_confined) = (self.runs.flows()?, from_afar(who).is_some());
        let definition = match submission.text.clone() {
            None => Definition::of(&flows.running()),
            Some(text) => {
                ensure!(text.len() <= MAX_TEXT_BYTES, WrongCall("the file is over the limit of 1 MiB".into()));
                let name = path.as_deref().and_then(|path| path.file_name()).unwrap_or("workflow.yaml".as_ref());
                let beside_own = std::path::absolute(flows.path.with_file_name(name))?;
                Definition::submitted(path.filter(|_| !is_confined).unwrap_or(beside_own), text, is_confined)
            }
        };
        submission.request(self.runs.book(&definition)?, from_afar(who).unwrap_or(who))
    }

    pub(super) async fn submit(&self, who: &str, submission: &Submission, path: Option<PathBuf>) -> Result<Summary> {
        self.runs.submit(self.request(who, submission, path)?).await
    }

    pub(super) fn preview(&self, who: &str, submission: &Submission, path: Option<PathBuf>) -> Result<Preview> {
        let flows = self.runs.flows()?;
        Preview::of(&self.request(who, submission, path)?, &flows.config, &flows.registry, &flows.path)
    }

    pub(super) async fn change_run(&self, who: &str, id: u64, action: JobAction, from: Vec<Text>) -> Result<Summary> {
        let by = from_afar(who).unwrap_or(who).to_owned();
        let edit = move |run: &mut Run| match action {
            JobAction::Start => run.start(),
            JobAction::Suspend => run.suspend(),
            JobAction::Resume => run.resume(),
            JobAction::Kill => run.kill(&by, Timestamp::now()),
            JobAction::Rerun => run.rerun(&from),
        };
        self.runs.change(id, from_afar(who), edit).await
    }

    pub(super) async fn jobs(&self, workflow: Option<&str>, limit: usize) -> Result<Jobs> {
        let known = self.flows.iter().flat_map(|flows| workflows::names_in(&flows.running().file));
        let describe =
            |(name, keys): (_, Vec<&str>)| KnownWorkflow { name, triggers: keys.into_iter().map(Into::into).collect() };
        let runs = self.runs.list().await?.into_iter().filter(|run| workflow.is_none_or(|name| run.workflow == name));
        Ok(Jobs { workflows: known.map(describe).collect(), runs: runs.take(limit).collect() })
    }

    pub(super) async fn job_log(&self, id: u64, after: u64) -> Result<JobLog> {
        let (news, mut read) = (self.runs.news(), self.runs.read(id, after).await?);
        if read.1.is_empty() && !read.0.summary.state.has_ended() && self.flows.is_some() {
            _ = tokio::time::timeout(LOG_WAIT, news).await;
            read = self.runs.read(id, after).await?;
        }
        Ok(JobLog { run: read.0.summary, lines: read.1 })
    }
}
