//! `weirgate top`: the live view for a terminal.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use weirgate_core::monitor::printable;
use weirgate_core::{ByteSize, Text};
use weirgate_engine::ProcessorStatus;
use weirgate_store::DEAD_LETTERS;

use super::door::Door;
use super::table::{self, age, duration, grouped};
use super::{counted, status};
use crate::commands::{Command, Status, WrongCall};

const PACE: Duration = Duration::from_secs(1);
const TREND_POINTS: usize = 12;
const FILL_CELLS: u64 = 8;
/// A terminal with fewer columns gets no trend.
const WIDE: usize = 100;

/// The alternate screen, with keys read as they are typed. Dropping it puts the terminal back.
struct Screen(Option<Termios>);

impl Screen {
    fn open() -> Self {
        let before = termios::tcgetattr(io::stdin()).ok();
        if let Some(mut unbuffered) = before.clone() {
            unbuffered.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &unbuffered);
        }
        // Lines are not wrapped, so the terminal cuts them at its edge whatever their letters' widths.
        print!("\x1b[?1049h\x1b[?25l\x1b[?7l");
        Self(before)
    }

    fn size() -> (usize, usize) {
        let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 0);
        size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = write!(io::stdout(), "\x1b[?7h\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
        self.0.iter().for_each(|before| _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, before));
    }
}

/// What each processor had passed on at each of the last looks.
type Trends = HashMap<Text, VecDeque<u64>>;

/// Into a pipe, it prints one frame.
pub async fn run(door: &mut Door, out: &mut impl Write) -> Result<()> {
    let (mut status, mut trends): (Status, _) = (door.call(Command::Status).await?, Trends::new());
    ensure!(status.running, WrongCall("the agent is not running; `weirgate status` shows its queues".into()));
    if !io::stdout().is_terminal() {
        return frame(&status, &trends, 0)?.iter().try_for_each(|line| Ok(writeln!(out, "{line}")?));
    }
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (_screen, (quit, has_quit)) = (Screen::open(), oneshot::channel());
    std::thread::spawn(|| {
        io::stdin().lock().bytes().map_while(Result::ok).any(|key| key == b'q').then(|| quit.send(()))
    });
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let show = async {
        loop {
            follow(&mut trends, &status);
            let (columns, rows) = Screen::size();
            let lines = frame(&status, &trends, columns)?;
            let shown = lines.iter().take(rows.saturating_sub(1)).map(|line| paint(line, has_colour));
            write!(out, "\x1b[H{}\x1b[J\x1b[{rows}Hq quits", shown.collect::<String>())?;
            out.flush()?;
            tokio::time::sleep(PACE).await;
            status = door.call(Command::Status).await?;
        }
    };
    tokio::select! {
        failed = show => failed,
        Ok(()) = has_quit => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

fn paint(line: &str, has_colour: bool) -> String {
    let has = |words: &[&str]| line.split("  ").any(|cell| words.contains(&cell.trim()));
    let style = match has_colour {
        _ if line.starts_with("PROCESSOR") => "7",
        true if has(&["FAILING", "FULL"]) => "31",
        true if has(&["stopped", "held"]) => "33",
        _ => "0",
    };
    format!("\x1b[2K\x1b[{style}m{line}\x1b[0m\r\n")
}

fn follow(trends: &mut Trends, status: &Status) {
    let mut before = std::mem::take(trends);
    for ProcessorStatus { name, figures, .. } in &status.flow.processors {
        let mut totals = before.remove(name).unwrap_or_default();
        totals.push_back(figures.totals.records_out);
        totals.drain(..totals.len().saturating_sub(TREND_POINTS + 1));
        trends.insert(name.clone(), totals);
    }
}

fn sparkline(totals: &VecDeque<u64>) -> String {
    let steps = || totals.iter().zip(totals.iter().skip(1)).map(|(before, after)| after.saturating_sub(*before));
    let most = steps().max().unwrap_or_default().max(1);
    steps().map(|step| [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'][(step * 7).div_ceil(most) as usize]).collect()
}

fn frame(status: &Status, trends: &Trends, columns: usize) -> Result<Vec<String>> {
    let queue_of = |name: &str| status.queues.iter().find(|queue| queue.name == name).map(|queue| &queue.report);
    let row = |processor @ ProcessorStatus { name, kind, figures, .. }: &ProcessorStatus| {
        let queue = queue_of(name);
        let state = match processor {
            ProcessorStatus { stopped: true, .. } => "stopped",
            _ if figures.problem.is_some() => "FAILING",
            _ if queue.is_some_and(|queue| queue.full) => "FULL",
            ProcessorStatus { held: true, .. } => "held",
            ProcessorStatus { ended: true, .. } => "ended",
            _ => "ok",
        };
        let mut cells = vec![name.to_string(), kind.to_string(), state.into()];
        cells.extend([figures.in_per_second, figures.out_per_second].map(status::rate));
        cells.push(grouped(figures.totals.failed));
        cells.extend(queue.map_or_else(Default::default, |queue| {
            let filled = (queue.bytes * FILL_CELLS).div_ceil(queue.max_bytes.unwrap_or(u64::MAX).max(1));
            let bar = (0..FILL_CELLS).map(|cell| if cell < filled { '█' } else { '·' }).collect();
            [grouped(queue.records), bar, queue.oldest.map(|time| age(time, status.time)).unwrap_or_default()]
        }));
        cells.push(format!("{:>TREND_POINTS$}", trends.get(name).map(sparkline).unwrap_or_default()));
        cells
    };
    let heading = ["PROCESSOR", "TYPE", "STATE", "IN/S", "OUT/S", "FAILED", "QUEUED", "FILL", "OLDEST", "TREND"];
    let shown = heading.len() - usize::from(columns < WIDE);
    let (mut table, rows) = (Vec::new(), status.flow.processors.iter().map(|it| row(it)[..shown].to_vec()));
    table::print(&mut table, &heading[..shown], 3, rows.collect())?;
    let (used, max) = (ByteSize(status.storage.used_bytes), ByteSize(status.storage.max_bytes));
    let dead = counted(queue_of(DEAD_LETTERS).map_or(0, |queue| queue.records), "dead letter");
    let title =
        format!("{}, up {}; storage {used} of {max}; {dead}", status.id, duration(status.uptime_seconds as f64));
    let (table, notes) = (String::from_utf8(table)?, status::notes(status));
    let lines = [&title, ""].into_iter().chain(table.lines()).chain([""]).chain(notes.iter().map(String::as_str));
    Ok(lines.map(printable).collect())
}
