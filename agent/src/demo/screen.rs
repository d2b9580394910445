//! The demo's output: a row a second, which on a terminal has colour and moves in between.

use std::io::{self, IsTerminal, Write};

use super::gateway::Figures;

const READINGS_PER_BLOCK: u64 = 10;
const MAX_BLOCKS: u64 = 30;

#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

pub struct Screen {
    is_live: bool,
    has_colour: bool,
}

impl Screen {
    pub fn new() -> Self {
        let is_live = io::stdout().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        Self { is_live, has_colour: is_live && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) }
    }

    pub fn paint(&self, style: Style, text: &str) -> String {
        if self.has_colour { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.into() }
    }

    /// Prints lines that stay.
    pub fn say(&self, text: &str) -> io::Result<()> {
        writeln!(io::stdout(), "{}{}", if self.is_live { "\r\x1b[K" } else { "" }, text.trim_end_matches(' '))
    }

    /// Shows a line until the next one replaces it.
    pub fn flash(&self, text: &str) -> io::Result<()> {
        if self.is_live {
            write!(io::stdout(), "\r\x1b[K{text}")?;
        }
        io::stdout().flush()
    }

    pub fn heading(&self) -> String {
        self.paint(Style::Bold, "  time  uplink    read  arrived  on disk")
    }

    pub fn row(&self, second: u64, is_up: bool, Figures { read, queued }: Figures, arrived: u64) -> String {
        let uplink = if is_up { self.paint(Style::Green, "up  ") } else { self.paint(Style::Red, "DOWN") };
        let bar = if self.is_live { "█" } else { "#" }.repeat((queued / READINGS_PER_BLOCK).min(MAX_BLOCKS) as usize);
        format!(
            "  {second:>3}s  {uplink}    {read:>6}   {arrived:>6}   {queued:>6}  {}",
            self.paint(Style::Yellow, &bar)
        )
    }
}
