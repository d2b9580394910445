//! `weirgate fleet list` and `weirgate fleet history`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::time::Instant;
use weirgate_core::monitor::printable;

use crate::cli::table::{self, duration, grouped};
use crate::cli::{print_json, status};
use crate::fleet::operator::{Census, Deed, Device, Entry, Operator};
use crate::fleet::protocol::Report;
use crate::fleet::{PublicKey, Selector};

const REDRAW_PACE: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn devices(
    operator: &Operator,
    selector: &Selector,
    watch: bool,
    json: bool,
    out: &mut impl Write,
) -> Result<()> {
    #[derive(Serialize)]
    struct Listed<'a> {
        id: &'a str,
        #[serde(flatten)]
        device: &'a Device,
    }
    let (mut census, mut shown) = (Census::take(operator, selector).await?, Vec::new());
    loop {
        let (selected, mut page): (Vec<_>, _) = (census.selected(selector).collect(), Vec::new());
        let listed: Vec<_> = selected.iter().map(|(id, device)| Listed { id, device }).collect();
        match (json, watch) {
            (true, true) => writeln!(page, "{}", serde_json::to_string(&listed)?)?,
            (true, false) => print_json(&mut page, &listed)?,
            (false, _) => print_devices(&selected, &mut page)?,
        }
        if page != shown {
            let before = if io::stdout().is_terminal() {
                CLEAR_SCREEN
            } else if shown.is_empty() {
                ""
            } else {
                "\n"
            };
            out.write_all(if watch && !json { before.as_bytes() } else { &[] })?;
            out.write_all(&page)?;
            out.flush()?;
            shown = page;
        }
        if !watch {
            return Ok(());
        }
        let until = Instant::now() + REDRAW_PACE;
        while census.follow(until).await? {}
    }
}

fn print_devices(devices: &[(&String, &Device)], out: &mut impl Write) -> Result<()> {
    if devices.is_empty() {
        return Ok(writeln!(out, "no such device has joined this fleet")?);
    }
    let row = |(id, Device { online, report, .. }): &(&String, &Device)| {
        let Report { labels, standing, health, .. } = report;
        let state = match (online, health.ok && standing.stuck.is_none()) {
            (false, _) => "offline",
            _ if standing.on_trial => "on trial",
            (true, true) => "ok",
            (true, false) => "degraded",
        };
        let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let oldest = health.oldest_seconds.map_or("-".into(), |seconds| duration(seconds as f64));
        let words = [id.to_string(), labels.join(","), state.into(), status::flow_name(standing)];
        words
            .into_iter()
            .chain([grouped(health.queued), oldest, grouped(health.dead_letters), grouped(health.errors)])
            .collect()
    };
    let heading = ["DEVICE", "LABELS", "STATE", "FLOW", "QUEUED", "OLDEST", "DEAD", "ERRORS"];
    table::print(out, &heading, 4, devices.iter().map(row).collect())?;
    let mut gap = "\n";
    for (id, Device { report, .. }) in devices {
        for note in status::fleet_notes(&report.standing).iter().chain(&report.health.problems) {
            writeln!(out, "{}{id}: {}", std::mem::take(&mut gap), printable(note))?;
        }
    }
    Ok(())
}

pub async fn history(operator: &Operator, json: bool, out: &mut impl Write) -> Result<()> {
    #[derive(Serialize)]
    struct Listed<'a> {
        #[serde(flatten)]
        entry: &'a Entry,
        key: &'a PublicKey,
    }
    let history = operator.history().await?;
    let listed: Vec<_> = history.0.iter().rev().map(|it| Listed { entry: &it.body, key: it.signer() }).collect();
    if json {
        return print_json(out, &listed);
    }
    if listed.is_empty() {
        return Ok(writeln!(out, "nothing has been pushed")?);
    }
    let row = |Listed { entry, key }: &Listed| {
        let keys = |verb: &str, keys: &[PublicKey]| keys.iter().map(|key| format!("{verb} {key}")).collect::<Vec<_>>();
        let what = match &entry.deed {
            Deed::Push { flow, again: None, .. } => flow.clone(),
            Deed::Push { flow, again: Some(version), .. } => format!("{flow} of {version}"),
            Deed::Undo { undone } => format!("rollback of {undone}"),
            Deed::Keys { trust, revoke } => [keys("trust", trust), keys("revoke", revoke)].concat().join(", "),
        };
        let (outcome, message) =
            (format!("{:?}", entry.outcome).to_lowercase(), entry.message.clone().unwrap_or_default());
        let words = [entry.version.to_string(), what, entry.to.to_string(), key.to_string(), message, outcome];
        words.into_iter().chain([entry.running, entry.failed].map(|count| grouped(count as u64))).collect()
    };
    let heading = ["VERSION", "WHAT", "TO", "KEY", "MESSAGE", "OUTCOME", "DONE", "FAILED"];
    Ok(table::print(out, &heading, 6, listed.iter().map(row).collect())?)
}
