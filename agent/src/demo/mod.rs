//! `weirgate demo`: a real agent loses its uplink for a while, and a broker counts what arrives.

mod cloud;
mod gateway;
mod screen;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

use self::cloud::{Cloud, Tally};
use self::gateway::{Figures, Gateway};
use self::screen::{Screen, Style};

const READINGS: u64 = 650;
/// The uplink is down while the sensors make these readings, so a slow machine shows the same story.
const OUTAGE: Range<u64> = 155..455;
const FRAME: Duration = Duration::from_millis(100);
const STAY_CYCLE_SECONDS: u64 = 60;
const STAY_UP_SECONDS: u64 = 40;
const PATIENCE: Duration = Duration::from_secs(120);

const NEXT_STEPS: &str = r#"
Try a flow of your own. It needs no broker:

cat > flow.yaml <<'END'
processors:
  tick: { type: generate, every: 1s, content: "hello {{ attr.sequence }}" }
  show: { type: stdout, from: tick }
END
weirgate check flow.yaml    # explains any mistake
weirgate run flow.yaml      # Ctrl-C stops it
weirgate status             # in another terminal, in the same folder

The source's configs/ folder has flows for MQTT sensors, log files and CSV."#;

/// Succeeds only if every reading arrived, in order.
pub async fn run(stays: bool) -> Result<()> {
    // Caught, so that the agent and its folder are cleaned up.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let is_shown = Cell::new(false);
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hang_up.recv() => {}
        outcome = show(stays, &is_shown) => return outcome,
    }
    ensure!(is_shown.get(), "the demo was stopped before its end");
    Ok(())
}

async fn show(stays: bool, is_shown: &Cell<bool>) -> Result<()> {
    let (screen, cloud) = (Screen::new(), Cloud::start().await?);
    let flow = include_str!("flow.yaml").replace("READINGS", &READINGS.to_string());
    let flow = flow.replace("UPLINK", &cloud.uplink.to_string());
    screen.say(&screen.paint(Style::Bold, "Weirgate demo: three pumps, one broker, and an uplink that fails"))?;
    screen.say("It takes about 15 seconds and leaves nothing behind. A real agent runs:\n")?;
    flow.lines().try_for_each(|line| screen.say(&format!("  {line}")))?;
    let mut gateway = Gateway::start(&flow)?;
    screen.say(&format!("\nWatch it in the console: {}", gateway.console))?;
    if !stays {
        screen.say("(`weirgate demo --stay` keeps the console open afterwards.)")?;
    }
    screen.say(&format!("\n{}", screen.heading()))?;

    let most_queued = match follow(&screen, &cloud, &mut gateway).await {
        Err(error) if !error.is::<io::Error>() => bail!("{error}; the agent's log:\n{}", gateway.log()),
        followed => followed?,
    };
    let Tally { repeated, last_message, .. } = cloud.tally();
    let verdict = format!("All {READINGS} readings arrived, in order, as counted at the broker.");
    screen.say(&format!("\n{}", screen.paint(Style::Green, &verdict)))?;
    screen.say(&format!("{most_queued} of them waited on disk, safe from a crash or a power cut."))?;
    if repeated > 0 {
        screen.say(&format!("{repeated} came twice, because the cut swallowed the acknowledgement."))?;
    }
    screen.say(&format!("The last one: {last_message}"))?;
    screen.say(NEXT_STEPS)?;
    if stays {
        is_shown.set(true);
        gateway.go_on_with(&include_str!("staying.yaml").replace("UPLINK", &cloud.uplink.to_string()))?;
        screen.say("\nThe pumps go on until Ctrl-C, now with a bad reading and an outage from time to time.")?;
        screen.say(&format!("The console: {}", gateway.console))?;
        return stay(&cloud, &mut gateway).await;
    }
    Ok(())
}

async fn stay(cloud: &Cloud, gateway: &mut Gateway) -> Result<()> {
    for second in (0..STAY_CYCLE_SECONDS).cycle() {
        if second == 0 || second == STAY_UP_SECONDS {
            cloud.set_uplink(second == 0);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        ensure!(gateway.exit_status()?.is_none(), "the agent has ended; its log:\n{}", gateway.log());
    }
    Ok(())
}

/// Works the uplink and reports, until all has arrived. Gives the queue's greatest depth.
async fn follow(screen: &Screen, cloud: &Cloud, gateway: &mut Gateway) -> Result<u64> {
    let (began, mut figures) = (Instant::now(), Figures::default());
    let (mut is_up, mut second, mut most_queued) = (true, 1, 0);
    loop {
        tokio::time::sleep(FRAME).await;
        let (ended, tally) = (gateway.exit_status()?, cloud.tally());
        ensure!(tally.astray == 0, "reading {} is missing or out of order", tally.in_order + 1);
        ensure!(began.elapsed() < PATIENCE, "only {} of {READINGS} readings arrived", tally.in_order);
        if let Some(status) = ended {
            ensure!(status.success(), "the agent failed ({status})");
            if tally.in_order == READINGS {
                screen.say(&screen.row(second, is_up, Figures { read: READINGS, queued: 0 }, READINGS))?;
                return Ok(most_queued);
            }
        }
        figures = gateway.figures().await.unwrap_or(figures);
        most_queued = most_queued.max(figures.queued);
        let row = screen.row(second, is_up, figures, tally.in_order);
        if began.elapsed().as_secs() >= second {
            screen.say(&row)?;
            second = began.elapsed().as_secs() + 1;
        } else {
            screen.flash(&row)?;
        }
        if is_up == OUTAGE.contains(&figures.read) {
            is_up = !is_up;
            cloud.set_uplink(is_up);
            screen.say(&match is_up {
                false => {
                    screen.paint(Style::Red, "  -- The uplink is cut. The pumps carry on, and readings queue on disk.")
                }
                true => screen.paint(Style::Green, "  -- The uplink is back. The queue drains, oldest first."),
            })?;
        }
    }
}
