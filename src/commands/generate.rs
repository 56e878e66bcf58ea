//! Writes the man pages and shell completions that the packages hold.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Command;

pub fn generate(folder: &Path) -> u8 {
    let Err(error) = write(folder) else { return 0 };
    eprintln!("cannot write to {}: {error}", folder.display());
    1
}

fn write(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Command::command(), "envoy-keeper", folder)?;
    }
    clap_mangen::generate_to(Command::command(), folder)
}
