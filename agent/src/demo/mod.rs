//! `weirgate demo`: a real agent loses its uplink for a while, and a broker counts what arrives.

mod cloud;
mod gateway;
mod screen;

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
pub async fn run() -> Result<()> {
    // Caught, so that the agent and its folder are cleaned up.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hang_up.recv() => {}
        outcome = show() => return outcome,
    }
    bail!("the demo was stopped before its end")
}

async fn show() -> Result<()> {
    let (screen, cloud) = (Screen::new(), Cloud::start().await?);
    let flow = include_str!("flow.yaml").replace("READINGS", &READINGS.to_string());
    let flow = flow.replace("UPLINK", &cloud.uplink.to_string());
    screen.say(&screen.paint(Style::Bold, "Weirgate demo: three pumps, one broker, and an uplink that fails"))?;
    screen.say("It takes about 15 seconds and leaves nothing behind. A real agent runs:\n")?;
    flow.lines().try_for_each(|line| screen.say(&format!("  {line}")))?;
    screen.say(&format!("\n{}", screen.heading()))?;

    let mut gateway = Gateway::start(&flow)?;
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
    Ok(screen.say(NEXT_STEPS)?)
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
