//! One run of the agent: from a locked data folder and a checked plan to a clean stop.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};
use weirgate_core::monitor::Totals;
use weirgate_core::registry::Role;
use weirgate_core::{Clock, Registry};
use weirgate_engine::Engine;
use weirgate_store::{DataFolder, InUse, Store};

use crate::commands::{Command, Commands, Status, is_dead_letters};
use crate::config::Config;
use crate::fleet::device::Attendance;
use crate::flows::{Flow, Flows};
use crate::job::{Job, Summary};
use crate::{control, footprint, identity, systemd};

/// Long enough for a command on the stopped agent's folder to finish, or for a killed agent to be gone.
pub const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// Whatever hangs, such as a dead disk, the process ends this long after it is told to stop.
const STOP_DEADLINE: Duration = Duration::from_secs(10);

pub struct Agent {
    pub commands: Rc<Commands>,
    pub engine: Engine,
    pub flows: Rc<Flows>,
    store: Store,
    _control: Option<control::Server>,
    _folder: Option<DataFolder>,
}

impl Agent {
    /// Needs a running actix system. No flow runs until one is applied to the engine.
    pub async fn open(config: &Rc<Config>, registry: Rc<Registry>, flow_file: PathBuf) -> Result<Self> {
        let folder = match DataFolder::lock(&config.data_dir, LOCK_PATIENCE) {
            Err(error) if config.store_folder().is_none() && !error.is::<InUse>() => {
                tracing::warn!("{error:#}; `weirgate status` will not reach this agent");
                None
            }
            locked => Some(locked?),
        };
        if config.settings.id.is_none()
            && let Some(Err(error)) = config.store_folder().map(identity::keep)
        {
            tracing::warn!("cannot keep the device's id in the data folder: {error}");
        }
        let (clock, device) = (Clock::system(), config.device());
        let store = Store::open(config.store_folder(), &config.settings.storage, clock.clone()).await?;
        let engine = Engine::start(store.clone(), device, clock);
        let flows = Rc::new(Flows::new(config.clone(), registry, engine.clone(), flow_file)?);
        let commands = Rc::new(Commands::new(config, store.clone(), Some(flows.clone())));
        #[cfg(feature = "workflows")]
        crate::workflows::serve_triggers(&commands).await?;
        let control = folder.as_ref().and_then(|folder| {
            let server = control::Server::start(folder.path(), commands.clone());
            server.inspect_err(|error| tracing::warn!("`weirgate status` will not reach this agent: {error}")).ok()
        });
        Ok(Self { commands, engine, flows, store, _control: control, _folder: folder })
    }

    /// Stops the flow and closes the store. Gives the status at the end.
    pub async fn stop(self) -> Result<Status> {
        #[cfg(feature = "workflows")]
        self.commands.runs.stop().await;
        let flow = self.engine.stop().await?;
        self.engine.on_flow_thread(weirgate_mqtt::close_links).await?;
        let status = self.commands.keep_last_status(flow).await?;
        self.store.close().await?;
        Ok(status)
    }
}

/// What an agent runs first.
pub enum FirstFlow {
    Checked(Box<Flow>),
    /// In a fleet: the last good push, or else this file, or else nothing.
    OfFleet(PathBuf),
}

/// Runs until a job is over, which `watch` sees on its way, or a signal comes. `restart` begins a new run.
pub async fn run(
    config: Rc<Config>,
    registry: Rc<Registry>,
    first: FirstFlow,
    restart: bool,
    mut watch: Box<dyn FnMut(&Summary)>,
) -> Result<Option<Summary>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (hangup, began) = (signal(SignalKind::hangup())?, Instant::now());
    footprint::release_code();
    let (path, checked) = match first {
        FirstFlow::Checked(flow) => (flow.file.path.clone(), Some(*flow)),
        FirstFlow::OfFleet(path) => (path, None),
    };
    let agent = Agent::open(&config, registry, path).await?;
    let (commands, flows) = (agent.commands.clone(), agent.flows.clone());
    let turn = commands.turn().await;
    #[cfg(feature = "web")]
    let _web = crate::web::serve_agent(&config, &commands)?;
    let flow = checked.or_else(|| Some(flows.membership.as_ref()?.flow_at_start(&flows))).unwrap_or_else(Flow::none);
    #[cfg(feature = "cluster")]
    let flow = match flows.cluster.as_ref().filter(|_| flows.membership.is_none()) {
        Some(cluster) => cluster.flow_at_start(&flows, flow),
        None => flow,
    };
    let plan = &flow.plan;
    if restart {
        weirgate_engine::restart(&agent.store, plan).await?;
    }
    let place = config.store_folder().map_or("memory".into(), |folder| folder.display().to_string());
    tracing::info!("running {} processors as {}, with queues in {place}", plan.steps.len(), config.device().id);
    footprint::release_code();
    flows.switch_to(flow).await.context("cannot start the flow")?;
    let attendance = Attendance::join(&commands, &flows, &agent.store).await?;
    #[cfg(feature = "cluster")]
    let participation = crate::cluster::Participation::begin(
        &commands,
        &flows,
        &agent.store,
        attendance.as_ref().map(Attendance::relay),
    );
    // A device stays in reach after a job, and workflows can always be started again.
    let stays = attendance.is_some() || config.cluster_name().is_some();
    #[cfg(feature = "workflows")]
    let stays = crate::workflows::take_up(&commands).await? || stays;
    drop(turn);
    agent.commands.warn_of_unread_queues().await?;
    let service = systemd::Service::ready(&agent.engine, &agent.store);
    footprint::release_code();
    let first = flows.running();
    let job = Job { engine: &agent.engine, store: &agent.store, plan: &first.plan };
    let ended = tokio::select! {
        summary = job.follow(&mut watch), if !stays => Some(summary),
        () = reload_at_each(hangup, &commands) => None,
        _ = terminate.recv() => None,
        _ = interrupt.recv() => None,
    };
    drop((service, watch));
    std::thread::spawn(|| {
        std::thread::sleep(STOP_DEADLINE);
        tracing::error!("could not stop cleanly in {} seconds; nothing acknowledged is lost", STOP_DEADLINE.as_secs());
        std::process::exit(1);
    });
    let _turn = commands.turn().await;
    #[cfg(feature = "cluster")]
    if let Some(participation) = participation {
        participation.leave().await;
    }
    if let Some(attendance) = attendance {
        attendance.leave().await;
    }
    let summary = match ended {
        None if !stays && flows.running().plan.is_job() => job.stop().await?,
        ended => ended.transpose()?,
    };
    let status = agent.stop().await?;
    let (dead, waiting): (Vec<_>, _) = status.queues.iter().partition(|queue| is_dead_letters(&queue.name));
    let [dead, waiting] = [dead, waiting].map(|queues| queues.iter().map(|queue| queue.report.records).sum::<u64>());
    if dead > 0 {
        tracing::warn!("dead letters: {dead}; `weirgate queue peek` shows why they failed");
    }
    if summary.is_none() {
        let flow = flows.running();
        let total = |role, figure: fn(&Totals) -> u64| {
            let has_role = |name: &str| flow.plan.step(name).is_some_and(|step| step.role == role);
            let of_role = status.flow.processors.iter().filter(|processor| has_role(&processor.name));
            of_role.map(|processor| figure(&processor.figures.totals)).sum::<u64>()
        };
        let (read, sent) = (total(Role::Source, |it| it.records_in), total(Role::Sink, |it| it.records_out));
        let seconds = began.elapsed().as_secs_f64();
        tracing::info!("stopped after {seconds:.1} s: {read} records read, {sent} sent, {waiting} queued");
    }
    Ok(summary)
}

async fn reload_at_each(mut hangup: Signal, commands: &Rc<Commands>) {
    while hangup.recv().await.is_some() {
        let commands = commands.clone();
        // As a task, so that a stop cannot leave a change half made.
        if let Ok(Err(error)) =
            actix::spawn(async move { commands.execute("SIGHUP", Command::Reload { local: false }).await }).await
        {
            tracing::error!("cannot reload: {error:#}");
        }
    }
}
