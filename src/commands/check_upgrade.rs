//! `check-upgrade`: a running keeper asks a new file whether it can take over.
//!
//! Every later keeper must keep this command, its arguments and its answer.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use crate::cli::{self, Command};
use crate::model::env::Env;
use crate::model::exit;
use crate::model::saved::SavedState;
use crate::runtime::resume::CAN_TAKE_OVER;

/// `arguments` are those of the running keeper, without its name.
pub fn check_upgrade(state: &Path, arguments: Vec<OsString>, env: &Env) -> u8 {
    match check(state, arguments, env) {
        Ok(()) => super::say(CAN_TAKE_OVER),
        Err(error) => {
            eprintln!("{error}");
            return exit::CONFIG;
        }
    }
    0
}

fn check(state: &Path, arguments: Vec<OsString>, env: &Env) -> Result<(), String> {
    SavedState::parse(
        &fs::read(state).map_err(|error| format!("cannot read the saved state: {error}"))?,
    )?;
    let line = [OsString::from("envoy-keeper")].into_iter().chain(arguments);
    let Command::Run(options) = cli::parse(line, env).map_err(|error| error.to_string())? else {
        return Err("only `run` can be taken over".into());
    };
    let unfit = super::parse_config(&options, env).err();
    unfit
        .and_then(|unfit| unfit.errors.into_iter().next())
        .map_or(Ok(()), |error| Err(error.to_string()))
}
