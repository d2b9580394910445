//! `weirgate job`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use weirgate_core::monitor::printable;
use weirgate_core::settings::SourceFile;
use weirgate_core::{Registry, Text, Timestamp};

use super::door::Door;
use super::{job_views, print_json, wrong_call};
use crate::agent::Agent;
use crate::commands::{Command, JobAction, JobLog, Submission, WrongCall, local_user};
use crate::config::Config;
use crate::control::Client;
use crate::flows::Flow;
use crate::logging::{self, Level, LogSettings};
use crate::workflows::{Definition, Preview, Run, RunState, Summary};

/// A talkative program must not make a follower ask without pause.
const FOLLOWING_PACE: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Action {
    /// Run a workflow in the foreground, with or without an agent, and exit with 0 if it succeeds
    Run(File),
    /// Hand a workflow to the agent for one run, and print the run's id
    Submit {
        #[command(flatten)]
        file: File,
        /// Store the run, and let it wait for `start`
        #[arg(long)]
        hold: bool,
        /// Resolve and check everything, show what each step would do, and change nothing
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Start a workflow of the running flow, or a run that is held
    Start {
        #[arg(value_name = "WORKFLOW|ID")]
        what: String,
        #[command(flatten)]
        params: Params,
        #[command(flatten)]
        wait: Wait,
    },
    /// Let the running steps finish, and start no others
    Suspend {
        #[arg(value_parser = run_id)]
        id: u64,
    },
    /// Let a suspended run go on
    Resume {
        #[arg(value_parser = run_id)]
        id: u64,
        #[command(flatten)]
        wait: Wait,
    },
    /// End a run and its programs at once, with no error path
    Kill {
        #[arg(value_parser = run_id)]
        id: u64,
    },
    /// Run again the steps that did not succeed, or all if the run did
    Rerun {
        #[arg(value_parser = run_id)]
        id: u64,
        /// Run this step and those after it again too; may be repeated
        #[arg(long, value_name = "STEP")]
        from: Vec<Text>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show the runs, newest first
    List {
        workflow: Option<Text>,
        /// How many at most
        #[arg(short = 'n', long, default_value_t = 20)]
        limit: usize,
    },
    /// Show each step of a run, with its state, time and outputs
    Show {
        #[arg(value_parser = run_id)]
        id: u64,
    },
    /// Show what a run's steps have done and printed
    Logs {
        #[arg(value_parser = run_id)]
        id: u64,
        /// Only this step
        step: Option<Text>,
        /// Go on until the run ends
        #[arg(short, long)]
        follow: bool,
    },
}

#[derive(Args)]
pub struct File {
    /// A flow file with `workflows`
    file: PathBuf,
    /// Needed if the file has several
    workflow: Option<Text>,
    #[command(flatten)]
    params: Params,
}

#[derive(Args)]
pub struct Params {
    /// A parameter; may be repeated
    #[arg(short = 'p', long = "param", value_name = "NAME=VALUE", value_parser = param)]
    params: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Wait {
    /// Follow the run, and exit with 0 if it succeeds; with no agent, it runs in the foreground
    #[arg(long)]
    wait: bool,
}

fn run_id(text: &str) -> Result<u64, &'static str> {
    text.parse().map_err(|_| "a run's id is a number; `weirgate job list` shows them")
}

fn param(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it like day=2027-01-04")
}

impl Params {
    fn submission(&self, workflow: Option<Text>) -> Submission {
        let params = self.params.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
        Submission { workflow, params, ..Submission::default() }
    }
}

impl File {
    fn read(&self) -> Result<(Submission, PathBuf)> {
        let text = Some(SourceFile::read(&self.file).map_err(wrong_call)?.text.clone());
        Ok((Submission { text, ..self.params.submission(self.workflow.clone()) }, std::path::absolute(&self.file)?))
    }
}

impl Action {
    fn is_followed(&self) -> bool {
        match self {
            Self::Submit { wait, .. }
            | Self::Start { wait, .. }
            | Self::Resume { wait, .. }
            | Self::Rerun { wait, .. } => wait.wait,
            other => matches!(other, Self::Run(_)),
        }
    }

    /// Whether it must be carried out [alone](Self::run_alone).
    pub async fn lacks_agent(&self, data_dir: &Path) -> bool {
        let can_be_alone = self.is_followed() || matches!(self, Self::Submit { dry_run: true, .. });
        let is_absent = |error: std::io::Error| error.kind() != std::io::ErrorKind::PermissionDenied;
        can_be_alone && Client::connect(data_dir).await.is_err_and(is_absent)
    }

    pub async fn run(self, door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
        let (is_followed, change) =
            (self.is_followed(), |id, action| Command::JobChange { id, action, from: Vec::new() });
        let submit = |file: File, hold, dry_run| {
            let (submission, path) = file.read()?;
            anyhow::Ok(Command::JobSubmit { submission: Submission { hold, ..submission }, path: Some(path), dry_run })
        };
        let command = match self {
            Self::Submit { file, dry_run: true, .. } => {
                return job_views::preview(&door.call(submit(file, false, true)?).await?, json, out);
            }
            Self::Run(file) => submit(file, false, false)?,
            Self::Submit { file, hold, .. } => submit(file, hold, false)?,
            Self::Start { what, params, .. } => match what.parse() {
                Ok(_) if !params.params.is_empty() => bail!(WrongCall("a held run has its parameters already".into())),
                Ok(id) => change(id, JobAction::Start),
                Err(_) => {
                    Command::JobSubmit { submission: params.submission(Some(what.into())), path: None, dry_run: false }
                }
            },
            Self::Suspend { id } => change(id, JobAction::Suspend),
            Self::Resume { id, .. } => change(id, JobAction::Resume),
            Self::Kill { id } => change(id, JobAction::Kill),
            Self::Rerun { id, from, .. } => Command::JobChange { id, action: JobAction::Rerun, from },
            Self::List { workflow, limit } => {
                return job_views::list(&door.call(Command::JobList { workflow, limit }).await?, json, out);
            }
            Self::Show { id } => return job_views::run(&door.call(Command::JobShow { id }).await?, json, out),
            Self::Logs { id, step, follow } => return logs(door, id, step, follow, json, out).await,
        };
        let (is_new, asked_at) = (matches!(command, Command::JobSubmit { .. }), Timestamp::now());
        let Summary { id, workflow, state, .. } = match door.call(command).await? {
            Summary { id, .. } if is_followed => {
                return follow(door, id, (!is_new).then_some(asked_at), json, out).await;
            }
            summary if json => return print_json(out, &summary),
            summary => summary,
        };
        match is_new {
            true => Ok(writeln!(out, "{id}")?),
            false => Ok(writeln!(out, "run {id} of {}: {state}", printable(&workflow))?),
        }
    }

    /// With no agent in the data folder. It runs no flow, no trigger and no other run that is stored there.
    pub async fn run_alone(
        self,
        config: Config,
        registry: &Rc<Registry>,
        json: bool,
        out: &mut impl Write,
    ) -> Result<()> {
        let who = local_user(rustix::process::geteuid().as_raw());
        let (action, request) = match self {
            Self::Run(ref file) | Self::Submit { ref file, .. } => {
                let (submission, path) = file.read()?;
                let definition = Definition::submitted(path, submission.text.clone().unwrap_or_default(), false);
                let request =
                    submission.request(definition.load(&config, registry, &config.default_flow)?.into(), &who)?;
                request.prepare(0)?;
                if !self.is_followed() {
                    return job_views::preview(
                        &Preview::of(&request, &config, registry, &config.default_flow)?,
                        json,
                        out,
                    );
                }
                (self, Some(request))
            }
            Self::Start { what, .. } if what.parse::<u64>().is_err() => {
                bail!(WrongCall(format!("the agent is not running; `weirgate job run FILE {what}` needs none")))
            }
            other => (other, None),
        };
        logging::start(LogSettings { level: Level::Error, ..config.settings.log });
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let config = Rc::new(config);
        let agent = Agent::open(&config, registry.clone(), config.default_flow.clone()).await?;
        let work = async {
            agent.flows.switch_to(Flow::none()).await?;
            let left_over = match &request {
                Some(request) => agent.commands.runs.left_over(request).await?,
                None => None,
            };
            left_over.inspect(|id| logging::tell(format_args!("going on with run {id}, which was cut off")));
            let action = left_over.map_or(action, |id| Self::Resume { id, wait: Wait { wait: true } });
            let done = action.run(&mut Door::Here(agent.commands.clone(), who), json, out).await;
            // Another `job run` may have found this process as its agent.
            out.flush()?;
            agent.commands.runs.until_idle().await;
            done
        };
        let cut_off = || anyhow::anyhow!("the run was stopped before its end; run it again to go on from there");
        let done = tokio::select! {
            done = work => done,
            _ = terminate.recv() => Err(cut_off()),
            _ = interrupt.recv() => Err(cut_off()),
        };
        agent.stop().await.and(done)
    }
}

async fn each_page(
    door: &mut Door,
    id: u64,
    until_end: bool,
    mut show: impl FnMut(JobLog) -> Result<()>,
) -> Result<()> {
    let mut after = 0;
    loop {
        let log: JobLog = door.call(Command::JobLogs { id, after }).await?;
        let is_last = log.run.state.has_ended() || !until_end || matches!(door, Door::Stopped(..));
        after = log.lines.last().map_or(after, |line| line.number);
        show(log)?;
        if is_last {
            return Ok(());
        }
        tokio::time::sleep(FOLLOWING_PACE).await;
    }
}

async fn logs(
    door: &mut Door,
    id: u64,
    step: Option<Text>,
    follow: bool,
    json: bool,
    out: &mut impl Write,
) -> Result<()> {
    if let Some(step) = &step {
        door.call::<Run>(Command::JobShow { id }).await?.require_step(step).map_err(WrongCall)?;
    }
    each_page(door, id, follow, |log| {
        for line in log.lines.iter().filter(|line| step.as_ref().is_none_or(|step| line.step == step)) {
            writeln!(out, "{}", if json { serde_json::to_string(line)? } else { job_views::line(line) })?;
        }
        Ok(out.flush()?)
    })
    .await
}

/// The log goes to standard error, and the result to standard output.
async fn follow(door: &mut Door, id: u64, since: Option<Timestamp>, json: bool, out: &mut impl Write) -> Result<()> {
    each_page(door, id, true, |log| {
        let lines = log.lines.iter().filter(|line| since.is_none_or(|since| line.time >= since));
        lines.for_each(|line| logging::tell(job_views::line(line)));
        Ok(())
    })
    .await?;
    let run: Run = door.call(Command::JobShow { id }).await?;
    job_views::run(&run, json, out)?;
    out.flush()?;
    let Summary { state, error, .. } = run.summary;
    ensure!(state == RunState::Succeeded, "run {id} did not succeed: {}", error.unwrap_or_default());
    Ok(())
}
