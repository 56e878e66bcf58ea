//! Parses a command line, where each option is also a variable.

use std::ffi::OsString;

use clap::{ArgAction, Parser};

use crate::env::Env;

pub fn parse<T: Parser>(
    line: impl IntoIterator<Item = OsString>,
    env: &Env,
) -> Result<T, clap::Error> {
    T::from_arg_matches(&with_variables(T::command(), env).try_get_matches_from(line)?)
}

fn with_variables(command: clap::Command, env: &Env) -> clap::Command {
    command
        .mut_args(|arg| with_variable(arg, env))
        .mut_subcommands(|inner| with_variables(inner, env))
}

/// Makes an option's variable its default. clap's own way would keep stray spaces and empty
/// values, and would split flags at commas as well.
fn with_variable(arg: clap::Arg, env: &Env) -> clap::Arg {
    let name = |long: &str| format!("ENVOY_KEEPER_{}", long.to_uppercase().replace('-', "_"));
    let Some(value) = arg.get_long().and_then(|long| env.get(&name(long))) else { return arg };
    let values: Vec<&str> = match arg.get_action() {
        ArgAction::Append => {
            value.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
        }
        _ => vec![value],
    };
    // clap refuses to hide the default of an option that takes no value.
    let hide = arg.get_action().takes_values();
    arg.required(false)
        .default_values(values.into_iter().map(str::to_owned))
        .hide_default_value(hide)
}
