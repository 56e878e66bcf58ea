//! Writes the man pages and shell completions that the packages hold.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Command;

pub fn generate(folder: &Path) -> u8 {
    write(folder)
        .inspect_err(|error| eprintln!("cannot write to {}: {error}", folder.display()))
        .map_or(1, |()| 0)
}

fn write(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Command::command(), "envoy-keeper", folder)?;
    }
    clap_mangen::generate_to(Command::command(), folder)
}
