//! `weirgate provenance`.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use jiff::ZonedDateTime;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use weirgate_core::monitor::printable;
use weirgate_core::{Text, Timestamp};
use weirgate_store::provenance::Entry;

use super::door::Door;
use super::{counted, print_json, queue, table};
use crate::commands::{Command, Filter, Found, Lineage, Relative, Replayed, Shown, WrongCall, is_dead_letters};

const COLUMN_CHARS: usize = 60;

#[derive(Subcommand)]
pub enum Action {
    /// List what happened to records, newest first
    Search {
        #[command(flatten)]
        filter: Filter,
        /// How many events at most
        #[arg(short = 'n', long, default_value_t = 20)]
        limit: usize,
    },
    /// Show a record's way through the flow, with what it was made from and what was made from it
    Lineage { id: String },
    /// Show a record's attributes and content
    Show { id: String },
    /// Send delivered records again, each under a new id; without --kind, those that were sent
    Replay {
        #[command(flatten)]
        filter: Filter,
        /// The processor that gets them [default: the one whose queue they left]
        #[arg(long, value_name = "PROCESSOR")]
        to: Option<Text>,
        /// Really send what a search finds; without this, only say how many there are
        #[arg(long)]
        yes: bool,
    },
}

impl Action {
    pub async fn run(self, door: &mut Door, json: bool, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Search { filter, limit } => {
                search(door, in_local_time(filter, &ZonedDateTime::now()), limit, json, out).await
            }
            Self::Lineage { id } => {
                let lineage: Lineage = door.call(Command::ProvenanceLineage { id }).await?;
                if json { print_json(out, &lineage) } else { print_lineage(&lineage.records, out) }
            }
            Self::Show { id } => {
                let shown: Shown = door.call(Command::ProvenanceShow { id }).await?;
                if json { print_json(out, &shown) } else { print_shown(shown, out) }
            }
            Self::Replay { filter, to, yes } => {
                let (dry_run, filter) = (!yes && filter.id.is_empty(), in_local_time(filter, &ZonedDateTime::now()));
                report(door.call(Command::ProvenanceReplay { filter, to, dry_run }).await?, dry_run, json, out)
            }
        }
    }
}

/// Gives times without a zone that of the person who typed them. A time of day is the last that has passed, or
/// for `until` the first after `since`.
fn in_local_time(filter: Filter, now: &ZonedDateTime) -> Filter {
    let resolve = |text: &str, after: Option<&ZonedDateTime>| {
        if text.parse::<Timestamp>().is_ok() {
            return None;
        }
        if let Ok(full) = text.parse::<DateTime>() {
            return full.to_zoned_datetime(now.time_zone().clone()).ok();
        }
        let time: Time =
            format!("{text:0>5}").parse().ok().filter(|_| text.contains(':') && !text.contains(['+', '-']))?;
        let same_day = after.unwrap_or(now).with().time(time).build().ok()?;
        match after {
            Some(after) if same_day <= *after => same_day.tomorrow().ok(),
            None if same_day > *now => same_day.yesterday().ok(),
            _ => Some(same_day),
        }
    };
    let since = filter.since.as_deref().and_then(|text| resolve(text, None));
    let until = filter.until.as_deref().and_then(|text| resolve(text, since.as_ref()));
    let [since, until] = [since, until].map(|time| time.map(|time| time.timestamp().to_string()));
    Filter { since: since.or(filter.since), until: until.or(filter.until), ..filter }
}

fn local(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%F %T%.3f %Z").to_string()
}

fn kind(event: &Entry) -> String {
    format!("{:?}", event.kind).to_lowercase()
}

fn cut(text: &str) -> String {
    table::abridged(&printable(text), COLUMN_CHARS)
}

fn warn_of(missing: &[String]) {
    for node in BTreeSet::from_iter(missing) {
        crate::logging::tell(format_args!("warning: this leaves out {}", printable(node)));
    }
}

async fn search(door: &mut Door, filter: Filter, limit: usize, json: bool, out: &mut impl Write) -> Result<()> {
    let mut all = Found { events: Vec::new(), next: None, missing: Vec::new() };
    while all.events.len() < limit {
        let (after, limit) = (all.next, limit - all.events.len());
        let page: Found = door.call(Command::ProvenanceSearch { filter: filter.clone(), after, limit }).await?;
        all.events.extend(page.events);
        all.next = page.next;
        all.missing.extend(page.missing);
        if all.next.is_none() {
            break;
        }
    }
    warn_of(&all.missing);
    if json {
        return print_json(out, &all.events);
    }
    if all.events.is_empty() {
        return Ok(writeln!(out, "no retained event matches")?);
    }
    let rows = all.events.iter().map(|hit| {
        let texts = [&hit.id, hit.event.processor.as_str(), &hit.event.detail, hit.preview.as_deref().unwrap_or("-")];
        hit.node.clone().into_iter().chain([local(hit.event.time), kind(&hit.event)]).chain(texts.map(cut)).collect()
    });
    let heading = ["NODE", "TIME", "KIND", "RECORD", "PROCESSOR", "DETAIL", "CONTENT"];
    table::print(out, &heading[usize::from(all.events[0].node.is_none())..], heading.len(), rows.collect())?;
    if all.next.is_some() {
        writeln!(out, "there may be older ones; -n shows more")?;
    }
    Ok(())
}

fn describe(event: &Entry) -> String {
    let detail = if event.detail.is_empty() { String::new() } else { format!(": {}", event.detail) };
    let Entry { time, processor, flow_version, .. } = event;
    printable(&format!("{}  {:<7} {processor} (flow {flow_version}){detail}", local(*time), kind(event)))
}

/// A tree from each of the oldest ancestors. A record with several parents is drawn under the last of them.
fn print_lineage(records: &[Relative], out: &mut impl Write) -> Result<()> {
    let is_child =
        |child: &Relative, parent: &Relative| child.parents.contains(&parent.id) || parent.children.contains(&child.id);
    let parents = |child| records.iter().filter(move |parent| is_child(child, parent));
    let mut open: Vec<_> =
        records.iter().rev().filter(|it| parents(it).next().is_none()).map(|it| (it, "".into(), "".into())).collect();
    let mut drawn = HashSet::new();
    while let Some((record, branch, indent)) = open.pop() {
        let (branch, indent): (String, String) = (branch, indent);
        if !parents(record).all(|parent| drawn.contains(&parent.id)) || !drawn.insert(&record.id) {
            writeln!(out, "{branch}joins {}, below", printable(&record.id))?;
            continue;
        }
        let mark = if record.id == records[0].id { "  <- this one" } else { "" };
        writeln!(out, "{branch}{}{mark}", printable(&record.id))?;
        let children: Vec<_> = records.iter().filter(|child| is_child(child, record)).collect();
        let unshown = |all: u64, shown: usize| Some(all.saturating_sub(shown as u64)).filter(|more| *more > 0);
        let others = unshown(record.parent_count, parents(record).count());
        let notes = (others.map(|more| format!("made from {}", counted(more, "more record"))).into_iter())
            .chain(record.events.is_empty().then(|| "its own events are no longer retained".into()))
            .chain(record.events.iter().map(describe))
            .chain(record.waiting_in.iter().map(|queue| format!("waiting in {}", printable(queue))))
            .chain(record.preview.iter().map(|content| format!("content: {}", cut(content))))
            .chain(
                unshown(record.child_count, children.len())
                    .map(|more| format!("{} made from it", counted(more, "more record"))),
            );
        for note in notes {
            writeln!(out, "{indent}{} {note}", if children.is_empty() { " " } else { "│" })?;
        }
        for (from_last, child) in children.into_iter().rev().enumerate() {
            let (branch, trunk) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            open.push((child, format!("{indent}{branch}"), format!("{indent}{trunk}")));
        }
    }
    Ok(())
}

fn print_shown(shown: Shown, out: &mut impl Write) -> Result<()> {
    match shown.record.zip(shown.queue) {
        Some((record, queue)) => {
            queue::print_record(record, is_dead_letters(&queue), usize::MAX, out)?;
            if let Some(start) = shown.content_start {
                writeln!(out, "{:>10}  {}", "it starts", printable(&start))?;
            }
            writeln!(out, "{:>10}  {}", if shown.waiting { "waiting in" } else { "has left" }, printable(&queue))?;
        }
        None => writeln!(out, "its content is not stored: it never reached a queue, or has left the archive")?,
    }
    writeln!(out)?;
    shown.events.iter().try_for_each(|event| Ok(writeln!(out, "{}", describe(event))?))
}

fn report(replayed: Replayed, dry_run: bool, json: bool, out: &mut impl Write) -> Result<()> {
    warn_of(&replayed.missing);
    let records = counted(replayed.records, "record");
    let left =
        replayed.left.iter().map(|(why, count)| format!("{} left out: {}", counted(*count, "record"), printable(why)));
    let left: Vec<_> = left.collect();
    let why = if left.is_empty() { "no record that was sent matches".into() } else { left.join("; ") };
    ensure!(replayed.records > 0, "nothing to replay: {why}");
    if dry_run {
        let left = if left.is_empty() { String::new() } else { format!(" ({why})") };
        bail!(WrongCall(format!("this would send {records} again{left}; add --yes to do it")));
    }
    match &replayed.ids[..] {
        _ if json => return print_json(out, &replayed),
        [only] => writeln!(out, "{records} replayed, as {}", printable(only))?,
        _ => writeln!(out, "{records} replayed; `weirgate provenance search --kind replay` lists them")?,
    }
    left.iter().try_for_each(|line| Ok(writeln!(out, "{line}")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_of_day_are_the_last_such_stretch_in_the_callers_zone() {
        let now: ZonedDateTime = "2027-01-04T02:30[+01:00]".parse().unwrap();
        let resolve = |since: &str, until: &str| {
            let filter = Filter { since: Some(since.into()), until: Some(until.into()), ..Filter::default() };
            let filter = in_local_time(filter, &now);
            format!("{} {}", filter.since.unwrap(), filter.until.unwrap())
        };
        assert_eq!(resolve("2:00", "03:00"), "2027-01-04T01:00:00Z 2027-01-04T02:00:00Z");
        assert_eq!(resolve("23:00", "01:00"), "2027-01-03T22:00:00Z 2027-01-04T00:00:00Z");
        assert_eq!(resolve("2027-01-02", "2027-01-02 06:30"), "2027-01-01T23:00:00Z 2027-01-02T05:30:00Z");
        assert_eq!(resolve("2027-01-02T00:00:00-05:00", "15m"), "2027-01-02T00:00:00-05:00 15m");
    }
}
