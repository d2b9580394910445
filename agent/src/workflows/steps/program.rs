//! The step that runs a program.

use std::cell::Cell;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Access, access};
use rustix::process::{Signal, kill_current_process_group};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use weirgate_core::expr::Insertion;
use weirgate_core::settings::{IndexMap, Objections, Program};
use weirgate_core::{Map, Record, Settings, Template};
use weirgate_processors::process::{Process, each_line};

use super::{MAX_TEXT_BYTES, NOT_PLAIN, is_number, is_plain, keep_answer, previewed};
use crate::workflows::runner::Attempt;
use crate::workflows::values::render;

/// For the output of a program that has ended. Only a process that has left its group can keep that open.
const DRAINING: Duration = Duration::from_secs(2);
const NOT_THERE: &str = "write its whole path, as in /usr/bin/tar";

/// Runs a program, in the folder of the file and with no shell. It succeeds if it exits with 0. All that it prints is
/// logged. Its outputs are `status`, `stdout`, and `json` if what it printed is JSON.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProgramStep {
    /// Its path. A workflow from afar needs it under `allow.programs`.
    program: Program,
    /// Its arguments. A value cannot start one with `-`, unless it is a number, follows `--` or is marked `| safe`.
    #[serde(default)]
    args: Vec<Template>,
    /// Its standard input.
    stdin: Option<Template>,
    /// Variables to add to the agent's environment. A workflow from afar may not set any.
    #[serde(default)]
    env: IndexMap<String, Template>,
}

impl Settings for ProgramStep {
    fn check(&self, objections: &mut Objections) {
        if !self.is_installed() {
            objections.warning(
                "program",
                format!("{} is no program on this machine", self.program.0.display()),
                NOT_THERE,
            );
        }
    }
}

impl ProgramStep {
    fn is_installed(&self) -> bool {
        self.program.0.is_file() && access(&*self.program.0, Access::EXEC_OK).is_ok()
    }

    fn absence(&self) -> String {
        format!("{} is no program on this machine; {NOT_THERE}", self.program.0.display())
    }

    /// Whether this argument is the code that a shell or Python is given with `-c`.
    fn is_script(&self, at: usize) -> bool {
        let name = self.program.0.file_name().unwrap_or_default().to_string_lossy();
        let option = self.args[..at].last().and_then(Template::as_constant).unwrap_or_default();
        let is_interpreter = name.ends_with("sh") || name.starts_with("python") || name == "busybox";
        is_interpreter && option.starts_with('-') && option.ends_with('c')
    }

    fn argument(&self, at: usize, scope: &Record) -> Result<String, String> {
        let (template, mut argument) = (&self.args[at], String::new());
        let follows_options = self.args[..at].iter().any(|earlier| earlier.as_constant() == Some("--"));
        let is_first = Cell::new(template.prefix().is_empty());
        // Where a value is only a part of a word, the rest may say which folder or kind of file is meant.
        let mut fixed = template.literals().filter(|text| !text.is_empty()).peekable();
        let may_be_path = fixed.peek().is_some() && fixed.all(|text| !text.contains(' '));
        let is_script = self.is_script(at);
        template.render_vetted(scope, &mut argument, &|Insertion { text, from_content }| {
            let starts_it = is_first.replace(is_first.get() && text.is_empty());
            let is_option = starts_it && !follows_options && text.starts_with('-') && !is_number(text);
            let leaves_folder = starts_it && text.starts_with('/') || text.split('/').any(|name| name == "..");
            match from_content {
                true if is_script && !is_plain(text) => {
                    Err(format!("in a script, {NOT_PLAIN}; or pass it as an argument"))
                }
                true if is_option => {
                    Err("the value would pass for an option; put `--` before it, or mark it `| safe`".into())
                }
                true if may_be_path && leaves_folder => {
                    Err("the value would lead to another folder; mark it `| safe` if that is meant".into())
                }
                _ => Ok(()),
            }
        })?;
        Ok(argument)
    }

    pub fn preview(&self, scope: &Record) -> Result<String, String> {
        let mut line = self.program.0.display().to_string();
        if !self.is_installed() {
            return Err(self.absence());
        }
        for (at, template) in self.args.iter().enumerate() {
            line += &format!(" {:?}", previewed(template.source(), || self.argument(at, scope))?);
        }
        Ok(line)
    }

    fn command(&self, folder: &Path, scope: &Record) -> Result<(Command, String), String> {
        let mut command = Command::new(&*self.program.0);
        command.current_dir(folder);
        for at in 0..self.args.len() {
            command.arg(self.argument(at, scope)?);
        }
        for (name, value) in &self.env {
            command.env(name, render(value, scope)?);
        }
        Ok((command, self.stdin.as_ref().map(|text| render(text, scope)).transpose()?.unwrap_or_default()))
    }

    pub async fn run(&self, attempt: &Attempt, outputs: &mut Map) -> Result<()> {
        ensure!(self.is_installed(), self.absence());
        let (command, stdin) = self.command(attempt.folder(), &attempt.scope).map_err(|why| anyhow!(why))?;
        let (mut process, mut input, output) = Process::spawn(command, attempt.logger())
            .with_context(|| format!("cannot start {}", self.program.0.display()))?;
        let guard = Guard::join(&process).inspect_err(|_| process.kill()).context("cannot watch over the program")?;
        let mut printed = Vec::new();
        {
            let feeding = async move { drop(input.write_all(stdin.as_bytes()).await) };
            let reading = each_line(output, |line| {
                attempt.log(&String::from_utf8_lossy(line));
                printed.extend(line.iter().take((MAX_TEXT_BYTES + 1).saturating_sub(printed.len())));
            });
            let mut talking = std::pin::pin!(async { tokio::join!(feeding, reading) });
            tokio::select! {
                _ = &mut talking => process.exit().await?,
                exited = process.exit() => {
                    process.kill();
                    exited?;
                    _ = tokio::time::timeout(DRAINING, talking).await;
                }
            }
        }
        drop(guard);
        keep_answer("stdout", &printed, attempt, outputs);
        let (how, is_success) = process.ending().await;
        process.status().into_iter().for_each(|status| outputs.insert("status", status));
        ensure!(is_success, how);
        Ok(())
    }
}

/// A process of ours in the program's group. It kills the group when it is dropped, and also when the agent dies,
/// which closes its input. So nothing that a program has started runs beside the step's next attempt.
struct Guard {
    child: Child,
    group: rustix::process::Pid,
}

impl Guard {
    fn join(process: &Process) -> io::Result<Self> {
        let (mut command, group) = (Command::new("/proc/self/exe"), process.group());
        command.arg0("weirgate").args(["guard", &group.as_raw_pid().to_string()]).process_group(group.as_raw_pid());
        Ok(Self { child: command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, group })
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        _ = rustix::process::kill_process_group(self.group, Signal::KILL);
        _ = self.child.wait();
    }
}

/// What the guard does.
pub fn guard_process_group(group: i32) -> Result<()> {
    ensure!(rustix::process::getpgrp().as_raw_pid() == group, "this is for the agent's own use");
    // A program may signal its own group.
    let _ignored = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    _ = io::stdin().read_exact(&mut [0]);
    Ok(kill_current_process_group(Signal::KILL)?)
}
