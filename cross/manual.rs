//! Writes the man pages and shell completions under a prefix such as `/usr`, so that no device binary has to.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual PREFIX")?).join("share");
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(weirgate::command_line(), folder("man/man1")?)?;
    for (shell, place, name) in [
        (Shell::Bash, "bash-completion/completions", "weirgate"),
        (Shell::Fish, "fish/vendor_completions.d", "weirgate.fish"),
        (Shell::Zsh, "zsh/vendor-completions", "_weirgate"),
    ] {
        let mut file = fs::File::create(folder(place)?.join(name))?;
        clap_complete::generate(shell, &mut weirgate::command_line(), "weirgate", &mut file);
    }
    Ok(())
}
