//! The `fleet` commands that make a new version, and the dry run of one.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, FromArgMatches};
use serde_json::json;
use weirgate_core::Period;
use weirgate_core::monitor::printable;
use weirgate_core::settings::SourceFile;

use super::broker::Broker;
use crate::cli::operate::describe_check;
use crate::cli::{counted, print_json, wrong_call};
use crate::commands::{Checked, WrongCall};
use crate::fleet::operator::{
    Amount, Census, Deed, Offline, Outcome, Publisher, Remote, Rollout, State, Summary, Terms, Waves, some_of,
};
use crate::fleet::{Bundle, PublicKey, Selector};

const MAX_MESSAGE_BYTES: usize = 200;
const LONGEST_TRIAL: Period = Period::seconds(86_400);

#[derive(Args)]
pub struct Push {
    /// The flow file
    flow: PathBuf,
    /// `all`, ids like gw-1,gw-2, or labels like region=north,model=x, of which a device must have every one
    #[arg(long, value_name = "SELECTOR")]
    to: Selector,
    /// Have each device try the flow on its recent input, and show how the output would differ
    #[arg(long, conflicts_with_all = ["waves", "no_wait"])]
    dry_run: bool,
    #[command(flatten)]
    staging: Staging,
    #[command(flatten)]
    change: Change,
}

#[derive(Args)]
pub struct Staging {
    /// How long each device watches the flow before it confirms; with 0s it takes any flow that is valid
    #[arg(long, default_value = "30s", value_name = "PERIOD", value_parser = trial)]
    trial: Period,
    /// How many more of its records may become dead letters than before
    #[arg(long, default_value = "10%", value_name = "PERCENT", value_parser = percent)]
    max_failures: f64,
    /// How many devices have it after each wave, as in 1,10%,100%; a failure stops and reverts the rollout
    #[arg(long, conflicts_with = "no_wait")]
    waves: Option<Waves>,
    /// How long the devices must stay healthy after each wave's trial
    #[arg(long, default_value = "0s", value_name = "PERIOD", requires = "waves")]
    soak: Period,
    /// How many of the devices reached so far may fail, as a number or a share
    #[arg(long, default_value = "0", value_name = "AMOUNT", requires = "waves")]
    tolerate: Amount,
    /// What becomes of devices that are offline at the start
    #[arg(long, default_value = "later", conflicts_with = "no_wait")]
    offline: Offline,
}

#[derive(Args)]
pub struct Change {
    /// A note for the history
    #[arg(short, long, value_parser = message)]
    message: Option<String>,
    /// End once the broker has it
    #[arg(long)]
    no_wait: bool,
    /// How long a device may take, its trial aside, before it counts as failed
    #[arg(long, default_value = "2m", value_name = "PERIOD")]
    timeout: Period,
    /// Use this version, if devices have one from a clock that was ahead [default: the time in UTC]
    #[arg(long, value_name = "VERSION", value_parser = clap::value_parser!(u64).range(1..1 << 53))]
    as_version: Option<u64>,
}

fn trial(text: &str) -> Result<Period, String> {
    Some(text.parse()?).filter(|period| *period <= LONGEST_TRIAL).ok_or_else(|| format!("the limit is {LONGEST_TRIAL}"))
}

fn percent(text: &str) -> Result<f64, String> {
    match text.parse()? {
        Amount::Percent(percent) => Ok(percent),
        Amount::Count(0) => Ok(0.0),
        Amount::Count(_) => Err("write a share, as in 10%".into()),
    }
}

fn message(text: &str) -> Result<String, String> {
    (text.len() <= MAX_MESSAGE_BYTES)
        .then(|| text.into())
        .ok_or_else(|| format!("the limit is {MAX_MESSAGE_BYTES} bytes"))
}

impl Push {
    /// With every option at its default.
    pub fn to_one(flow: PathBuf, device: &str, dry_run: bool) -> Self {
        let matches = Self::augment_args(clap::Command::new("")).get_matches_from(["", "flow", "--to=all"]);
        let defaults = Self::from_arg_matches(&matches).expect("the arguments are fixed");
        Self { flow, to: Selector::one(device), dry_run, ..defaults }
    }

    pub async fn run(self, broker: &Broker, json: bool, out: &mut impl Write) -> Result<()> {
        let bundle = SourceFile::read(&self.flow).and_then(|file| Bundle::pack(&file)).map_err(wrong_call)?;
        let (publisher, progress) = (broker.publisher().await?, progress(json));
        bundle.file_names().for_each(|name| progress(&format!("{name} travels with the flow")));
        if self.dry_run {
            return self.try_out(publisher, &bundle, json, out).await;
        }
        let rollout = self.change.rollout(&publisher, self.to, &progress).await?;
        report(rollout.push(&bundle.to_bytes(), None, &self.staging.terms()).await?, json, out)
    }

    async fn try_out(&self, publisher: Publisher, bundle: &Bundle, json: bool, out: &mut impl Write) -> Result<()> {
        let (online, offline) = Census::take(&publisher.operator, &self.to).await?.divide(&self.to);
        ensure!(!online.is_empty(), "no device of `{}` is online", self.to);
        let mut remote = Remote::open(publisher, "+", self.change.timeout.0).await?;
        let (mut as_json, mut alike, mut failed) = (serde_json::Map::new(), BTreeMap::<_, Vec<_>>::new(), 0);
        for (id, answer) in remote.dry_run(&online, &bundle.to_bytes()).await? {
            let (value, lines) = match answer.and_then(|it| Ok(serde_json::from_slice::<Checked>(it.get().as_bytes())?))
            {
                Ok(checked) => (json!(checked), describe_check(&checked)),
                Err(error) => (json!({ "valid": false, "error": error.to_string() }), vec![error.to_string()]),
            };
            failed += u64::from(value["valid"] != true);
            as_json.insert(id.clone(), value);
            alike.entry(lines).or_default().push(id);
        }
        if json {
            print_json(out, &json!({ "devices": as_json, "offline": offline }))?;
        } else {
            alike.extend((!offline.is_empty()).then(|| (vec!["offline".into()], offline)));
            let mut groups: Vec<_> = alike.into_iter().map(|(lines, ids)| (ids, lines)).collect();
            groups.sort();
            for (ids, lines) in groups {
                writeln!(out, "{}:", some_of(&ids))?;
                lines.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
            }
        }
        ensure!(failed == 0, "the flow cannot run on {}", counted(failed, "device"));
        Ok(())
    }
}

impl Staging {
    fn terms(self) -> Terms {
        let Self { trial, max_failures, waves, soak, tolerate, offline } = self;
        Terms { trial: trial.0, max_failure_percent: max_failures, waves, offline, soak: soak.0, tolerate }
    }
}

impl Change {
    async fn rollout<'a>(
        &self,
        publisher: &'a Publisher,
        to: Selector,
        progress: &'a dyn Fn(&str),
    ) -> Result<Rollout<'a>> {
        let history = publisher.operator.history().await?;
        let version = self.as_version.unwrap_or_else(|| history.next_version(&publisher.key.public()));
        ensure!(history.get(version).is_err(), WrongCall(format!("there is a version {version} already")));
        let (message, patience) = (self.message.clone(), (!self.no_wait).then_some(self.timeout.0));
        Ok(Rollout { publisher, to, message, version, patience, progress })
    }

    pub async fn change_keys(
        &self,
        publisher: &Publisher,
        trust: Vec<PublicKey>,
        revoke: Vec<PublicKey>,
        json: bool,
        out: &mut impl Write,
    ) -> Result<()> {
        let progress = progress(json);
        report(self.rollout(publisher, Selector::All, &progress).await?.change_keys(trust, revoke).await?, json, out)
    }
}

#[derive(Args)]
pub struct Rollback {
    /// The version whose flow is to run again, after a trial [default: each device's flow from before the last push]
    #[arg(value_name = "VERSION")]
    again: Option<u64>,
    /// [default: the devices that the push was for]
    #[arg(long, value_name = "SELECTOR")]
    to: Option<Selector>,
    /// The public key of whoever made that push, if it was not you
    #[arg(long, value_name = "PUB")]
    signed_by: Option<PathBuf>,
    #[command(flatten)]
    staging: Staging,
    #[command(flatten)]
    change: Change,
}

impl Rollback {
    pub async fn run(self, broker: &Broker, json: bool, out: &mut impl Write) -> Result<()> {
        let is_staged = self.staging.waves.is_some() || self.staging.offline != Offline::Later;
        ensure!(self.again.is_some() || !is_staged, WrongCall("--waves and --offline need a VERSION".into()));
        let mut keys =
            self.signed_by.as_deref().map(PublicKey::read).transpose().map_err(wrong_call)?.unwrap_or_default();
        let (publisher, progress) = (broker.publisher().await?, progress(json));
        keys.push(publisher.key.public());
        let history = publisher.operator.history().await?;
        let entry = match self.again {
            Some(version) => history.get(version),
            None => history.last_standing().context("the history has no push to take back"),
        };
        // Whoever can write to the broker can write history, and must not get a flow signed that way.
        let unknown = "cannot rely on the history; if another operator made that push, name their key with --signed-by";
        let entry = entry.and_then(|entry| entry.clone().trusted_by(&keys).context(unknown)).map_err(wrong_call)?;
        let Deed::Push { bundle, .. } = &entry.deed else {
            bail!(WrongCall(format!("version {} is no push of a flow", entry.version)))
        };
        let rollout = self.change.rollout(&publisher, self.to.unwrap_or(entry.to), &progress).await?;
        let summary = match self.again {
            Some(_) => {
                rollout.push(&publisher.operator.download(bundle).await?, self.again, &self.staging.terms()).await?
            }
            None => {
                progress(&format!("taking back version {}", entry.version));
                rollout.undo(entry.version).await?
            }
        };
        report(summary, json, out)
    }
}

/// A reader that has gone must not break off a rollout.
fn progress(json: bool) -> impl Fn(&str) {
    move |line| {
        let line = printable(line);
        _ = if json { writeln!(io::stderr(), "{line}") } else { writeln!(io::stdout(), "{line}") };
    }
}

fn report(summary: Summary, json: bool, out: &mut impl Write) -> Result<()> {
    let Summary { version, outcome, devices } = &summary;
    let with = |is: fn(&State) -> bool| devices.iter().filter(|(_, it)| is(it)).map(|it| it.0).collect::<Vec<_>>();
    let (offline, failed) = (with(|it| *it == State::Offline), with(|it| matches!(it, State::Failed(_))));
    if json {
        print_json(out, &summary)?;
    } else if !offline.is_empty() {
        writeln!(out, "offline: {}", some_of(&offline))?;
    }
    let done = counted(with(|it| *it == State::Done).len() as u64, "device");
    match outcome {
        Outcome::Failed => bail!("version {version} has failed on {}, and is in force on {done}", some_of(&failed)),
        Outcome::Reverted => bail!("version {version} has failed on {}, and is reverted", some_of(&failed)),
        Outcome::Done if !json => Ok(writeln!(out, "version {version} is in force on {done}")?),
        Outcome::Sent if !json => Ok(writeln!(out, "no device has confirmed it yet; the broker keeps it for them")?),
        _ => Ok(()),
    }
}
