//! `check-upgrade`: a running keeper asks a new file whether it can take over.
//!
//! Every later keeper must keep this command, its arguments and its answer.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::parent_id;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use keeper_core::exit;
use keeper_core::saved::SavedState;
use keeper_core::supervisor::Supervisor;
use keeper_host::config::variables;
use keeper_host::env::Env;
use keeper_host::procfs::value;

use crate::cli::Command;
use crate::process::reexec;
use crate::runtime::resume::{CAN_TAKE_OVER, now, read_bootstraps};

/// Answers a running keeper. `arguments` are that keeper's own, without its name.
pub fn check_upgrade(state: &Path, arguments: Vec<OsString>, env: &Env) -> u8 {
    match check(state, arguments, env) {
        Ok(()) => super::say(CAN_TAKE_OVER),
        Err(error) => {
            eprintln!("{error:#}");
            return exit::CONFIG;
        }
    }
    0
}

fn check(path: &Path, arguments: Vec<OsString>, env: &Env) -> Result<()> {
    let state = SavedState::parse(&fs::read(path).context("cannot read the saved state")?)?;
    if path.starts_with("/dev/fd") {
        check_no_wrapper(&state, env)?;
    }
    let line = [OsString::from("envoy-keeper")].into_iter().chain(arguments);
    let Command::Run(options) = variables::parse(line, env)? else {
        bail!("only `run` can be taken over")
    };
    let settings = super::parse_config(&options, env)?.0.settings;
    Supervisor::restore(&state, read_bootstraps(&state)?, settings, now(), Vec::new()).map(drop)
}

/// The new keeper has to be the very process that the running one is, with its variables.
fn check_no_wrapper(state: &SavedState, env: &Env) -> Result<()> {
    let parent_of = |pid| value(&fs::read_to_string(format!("/proc/{pid}/status")).ok()?, "PPid:");
    let mut keepers = state.processes.iter().filter_map(|envoy| parent_of(envoy.info.pid));
    ensure!(
        keepers.all(|keeper| keeper == u64::from(parent_id())),
        "it is a wrapper that does not exec the keeper; make it do so"
    );
    ensure!(
        env.get(reexec::VARIABLE).is_some(),
        "it is a wrapper that clears the environment; make it keep {}",
        reexec::VARIABLE
    );
    Ok(())
}
