//! The command line. Exit status 0 is success, 1 a failed run, and 2 a wrong call or file.

mod audit;
mod check;
#[cfg(feature = "cluster")]
mod cluster;
mod door;
mod fleet;
#[cfg(feature = "workflows")]
mod job;
#[cfg(feature = "workflows")]
mod job_views;
#[cfg(feature = "field")]
mod modbus;
mod operate;
mod progress;
#[cfg(feature = "provenance")]
mod provenance;
mod queue;
mod status;
mod table;
#[cfg(feature = "processing")]
mod test;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Result;
use clap::{Parser, Subcommand};
use weirgate_core::Registry;
use weirgate_core::settings::Findings;

use self::door::Door;
use self::progress::Progress;
use crate::commands::{WrongCall, is_wrong_call};
use crate::config::Config;
use crate::logging::{self, Format, Level, LogSettings};
use crate::{agent, footprint};
#[cfg(feature = "authoring")]
use crate::{flows::Graph, reference};

/// Collects, transforms, stores and forwards data, and loses none of it.
#[derive(Parser)]
#[command(name = "weirgate", version)]
struct Cli {
    #[command(subcommand)]
    action: Action,
    /// The device's settings [default: agent.yaml here or in /etc/weirgate, if there is one]
    #[arg(long, global = true, env = "WEIRGATE_CONFIG", value_name = "AGENT")]
    config: Option<PathBuf>,
    /// Where queues and state are kept [default: data_dir in agent.yaml, or ./weirgate-data]
    #[arg(long, global = true, env = "WEIRGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Answer in JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Run a flow, until it is stopped or its sources have ended and all is delivered
    Run {
        /// [default: flow in agent.yaml, or flow.yaml]
        flow: Option<PathBuf>,
        /// Begin a new run, in which sources and stateful processors forget where they were
        #[arg(long)]
        restart: bool,
        /// [default: info]
        #[arg(long, env = "WEIRGATE_LOG")]
        log_level: Option<Level>,
        /// [default: text]
        #[arg(long)]
        log_format: Option<Format>,
    },
    /// Find the mistakes in a flow without running it
    Check {
        /// [default: flow in agent.yaml, or flow.yaml]
        flow: Option<PathBuf>,
    },
    /// Play the tests in FLOW.test.yaml against a flow, on a virtual clock and with nothing connected
    #[cfg(feature = "processing")]
    Test {
        /// [default: flow in agent.yaml, or flow.yaml]
        #[arg(value_name = "FLOW")]
        flows: Vec<PathBuf>,
    },
    /// Draw a flow, as text for Mermaid or Graphviz
    #[cfg(feature = "authoring")]
    Graph {
        /// [default: flow in agent.yaml, or flow.yaml]
        flow: Option<PathBuf>,
        #[arg(long, default_value = "mermaid", value_parser = ["mermaid", "dot"])]
        format: String,
    },
    /// Watch simulated sensors get through an outage of their uplink; it needs nothing else
    #[cfg(feature = "demo")]
    Demo {
        /// Go on afterwards, with the console open, until Ctrl-C
        #[arg(long)]
        stay: bool,
    },
    #[command(flatten)]
    Operate(operate::Action),
    /// Push flows to many devices, and operate them, through their MQTT broker
    Fleet(Box<fleet::Fleet>),
    /// Talk to a Modbus unit, with no flow
    #[cfg(feature = "field")]
    #[command(subcommand)]
    Modbus(modbus::Action),
    /// Kill this process group once standard input closes
    #[cfg(feature = "workflows")]
    #[command(hide = true)]
    Guard { group: i32 },
    /// Describe the settings of every processor type, or of one
    #[cfg(feature = "authoring")]
    Reference {
        #[arg(value_name = "TYPE")]
        kind: Option<String>,
    },
    /// Print the JSON Schema of a flow file, for editors
    #[cfg(feature = "authoring")]
    Schema {
        /// That of agent.yaml instead
        #[arg(long)]
        agent: bool,
    },
}

/// The commands and their options, from which the man pages and shell completions are made.
pub fn command_line() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// Runs the `weirgate` command with the built-in processor types, and those that `add_types` adds.
pub fn main(add_types: fn(&mut Registry)) -> ExitCode {
    footprint::release_code();
    footprint::load_code_on_demand();
    // Parsing the command line is a run's first peak, and no other command lasts long enough to gain.
    if std::env::args_os().any(|argument| argument == "run") {
        footprint::map_code_in_stripes();
    }
    let cli = Cli::parse();
    footprint::release_code();
    let mut registry = crate::registry();
    add_types(&mut registry);
    let Err(error) = actix::System::new().block_on(cli.execute(&Rc::new(registry))) else { return ExitCode::SUCCESS };
    // The reader of our output, such as `head`, has seen enough.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    match error.downcast_ref::<Findings>() {
        Some(findings) => logging::tell(format_args!("{findings}{}", check::tally(findings))),
        None => logging::tell(format_args!("error: {error:#}")),
    }
    ExitCode::from(if is_wrong_call(&error) { 2 } else { 1 })
}

/// Counts an error as the caller's.
fn wrong_call(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Findings>() { error } else { WrongCall(format!("{error:#}")).into() }
}

impl Cli {
    async fn execute(self, registry: &Rc<Registry>) -> Result<()> {
        let config = || Config::load(self.config.as_deref(), self.data_dir.as_deref()).map_err(wrong_call);
        let out = &mut io::BufWriter::new(io::stdout());
        match self.action {
            Action::Run { flow, restart, log_level, log_format } => {
                let config = config()?;
                let no_restart = "in a cluster, positions are the cluster's; give a source a new name to start it over";
                anyhow::ensure!(!restart || config.cluster_name().is_none(), WrongCall(no_restart.into()));
                let first = check::first_flow(&config, flow, registry)?;
                let LogSettings { level, format } = config.settings.log;
                let format = log_format.unwrap_or(format);
                logging::start(LogSettings { level: log_level.unwrap_or(level), format });
                let mut progress = Progress::new(&first, matches!(format, Format::Text));
                let watch = Box::new(move |summary: &_| progress.show(summary));
                if let Some(summary) = agent::run(Rc::new(config), registry.clone(), first, restart, watch).await? {
                    progress::conclude(&summary, restart, self.json, out)?;
                }
            }
            Action::Check { flow } => {
                let loaded = config().and_then(|config| check::load(&config, flow.as_deref(), registry));
                check::report(loaded, self.json, out)?;
            }
            #[cfg(feature = "processing")]
            Action::Test { flows } => test::run(flows, &config, registry, self.json, out).await?,
            #[cfg(feature = "authoring")]
            Action::Graph { flow, format } => {
                let graph = Graph::of(&check::load(&config()?, flow.as_deref(), registry)?.plan);
                match format.as_str() {
                    _ if self.json => print_json(out, &graph)?,
                    "dot" => write!(out, "{}", graph.dot())?,
                    _ => write!(out, "{}", graph.mermaid())?,
                }
            }
            #[cfg(feature = "demo")]
            Action::Demo { stay } => crate::demo::run(stay).await?,
            Action::Operate(action) => {
                let own =
                    Config::load_for_commands(self.config.as_deref(), self.data_dir.as_deref()).map_err(wrong_call)?;
                match action {
                    #[cfg(feature = "workflows")]
                    operate::Action::Job(job) if job.lacks_agent(&own.data_dir).await => {
                        job.run_alone(config()?, registry, self.json, out).await?
                    }
                    action => Door::with(&own, async |door| action.run(door, self.json, out).await).await?,
                }
            }
            #[cfg(feature = "workflows")]
            Action::Guard { group } => crate::workflows::guard_process_group(group)?,
            Action::Fleet(fleet) => fleet.run(self.json, out).await?,
            #[cfg(feature = "field")]
            Action::Modbus(action) => action.run(self.json, out).await?,
            #[cfg(feature = "authoring")]
            Action::Reference { kind } => {
                write!(out, "{}", reference::markdown(registry, kind.as_deref()).map_err(wrong_call)?)?
            }
            #[cfg(feature = "authoring")]
            Action::Schema { agent: false } => writeln!(out, "{:#}", reference::flow_schema(registry))?,
            #[cfg(feature = "authoring")]
            Action::Schema { agent: true } => writeln!(out, "{:#}", reference::agent_schema())?,
        }
        Ok(out.flush()?)
    }
}

fn print_json(out: &mut impl Write, answer: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(answer)?)?)
}

/// "1 record", "2 records".
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", table::grouped(count), if count == 1 { "" } else { "s" })
}
