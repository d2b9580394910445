//! Writes the man pages and shell completions under a prefix such as `/usr`, so that no device binary has to.
//! Standard input is the `--help` of the binary that they are for, which may lack some of this build's commands.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

fn commands_listed_in(help: &str) -> Command {
    let all = weirgate::command_line();
    let is_listed = |command: &&Command| help.contains(&format!("\n  {} ", command.get_name()));
    Command::new("weirgate")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(is_listed).cloned())
}

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual PREFIX")?).join("share");
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let commands = commands_listed_in(&io::read_to_string(io::stdin())?);
    clap_mangen::generate_to(commands.clone(), folder("man/man1")?)?;
    for (shell, place, name) in [
        (Shell::Bash, "bash-completion/completions", "weirgate"),
        (Shell::Fish, "fish/vendor_completions.d", "weirgate.fish"),
        (Shell::Zsh, "zsh/vendor-completions", "_weirgate"),
    ] {
        let mut file = fs::File::create(folder(place)?.join(name))?;
        clap_complete::generate(shell, &mut commands.clone(), "weirgate", &mut file);
    }
    Ok(())
}
