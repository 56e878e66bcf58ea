//! The two programs that jobs name in Envoy's image: `/docker-entrypoint.sh` and `envoy`.
//!
//! In the keeper's image both are scripts whose interpreter is the keeper, so that they also work
//! on a base image without a shell. Each ends by replacing itself with another program.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, IntoRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use keeper_core::exit;
use keeper_host::config::envoy_args::EnvoyArgs;
use keeper_host::config::nomad;
use keeper_host::env::Env;
use nix::errno::Errno::EACCES;
use nix::unistd::{AccessFlags, Gid, Uid, access, dup, setgid, setgroups, setuid};

use crate::envoy::command::{HAS_KEEPER, PrivateVariables};
use crate::process::memory::memfd;

/// Where `packaging/Dockerfile` puts Envoy itself.
const REAL_ENVOY: &str = "/usr/local/libexec/envoy";
/// The bootstrap of Envoy's image, for a container that has no command.
const DEFAULT_BOOTSTRAP: &str = "/etc/envoy/envoy.yaml";
/// The uid and the gid of the user `envoy` in Envoy's image.
const ENVOY_ID: u32 = 101;
/// A shell's exit status for a program that does not exist.
const NOT_FOUND: u8 = 127;
/// A shell's exit status for a program that exists and cannot be run.
const NOT_RUNNABLE: u8 = 126;

/// Does the work of one of the image's scripts, if one has started this process.
///
/// The result is `None` for any other command line. Otherwise the function returns only after a
/// failure, with the exit status.
pub fn run_script(env: &Env) -> Option<u8> {
    // The kernel gives the word from the script's first line, the script's path, and its arguments.
    let role = env::args_os().nth(1)?;
    let arguments = env::args_os().skip(3).collect();
    let command = match role.to_str()? {
        "image-entrypoint" => entry_point(arguments, env),
        "image-envoy" => envoy(arguments, env),
        _ => return None,
    };
    Some(command.map_or_else(|error| refuse(&error), exec))
}

/// Runs the container's command as Envoy's user. Options without a program are meant for Envoy.
fn entry_point(mut line: Vec<OsString>, env: &Env) -> Result<Command> {
    if line.is_empty() && Path::new(DEFAULT_BOOTSTRAP).exists() && !has_other_bootstrap(env) {
        line.extend(["-c", DEFAULT_BOOTSTRAP].map(OsString::from));
    }
    if line.first().is_none_or(|first| first.as_bytes().starts_with(b"-")) {
        line.insert(0, "envoy".into());
    }
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]);
    // Envoy exits if it gets a level twice, so a level among the arguments wins.
    if line[0] == "envoy" && !line.iter().any(is_log_level) {
        command.args(env.get("loglevel").iter().flat_map(|level| ["--log-level", level]));
    }
    if Uid::effective().is_root() {
        let uid = id_from("ENVOY_UID", env)?;
        if uid != 0 {
            leave_root(uid, id_from("ENVOY_GID", env)?)?;
        }
    }
    Ok(command)
}

/// Whether a variable or Nomad gives the keeper a bootstrap.
fn has_other_bootstrap(env: &Env) -> bool {
    let prefixes = ["ENVOY_KEEPER_BOOTSTRAP", "ENVOY_KEEPER_SIDECAR_FOR", "ENVOY_KEEPER_PROXY_ID"];
    let mut names = prefixes.into_iter().chain(["CONNECT_SIDECAR_FOR", "CONNECT_PROXY_ID"]);
    names.any(|name| env.starting_with(name).next().is_some())
        || nomad::bootstrap(env).is_some_and(|path| path.exists())
}

/// Envoy also takes an option and its value in one word, with a space between them.
fn is_log_level(argument: &OsString) -> bool {
    matches!(argument.to_string_lossy().split(' ').next(), Some("-l" | "--log-level"))
}

fn id_from(variable: &str, env: &Env) -> Result<u32> {
    let Some(text) = env.get(variable) else { return Ok(ENVOY_ID) };
    // The system calls take the largest number to mean "no change".
    let id = text.parse().ok().filter(|id| *id != u32::MAX);
    id.with_context(|| format!("{variable} is not a numeric ID; set it to one such as {ENVOY_ID}"))
}

fn leave_root(uid: u32, gid: u32) -> Result<()> {
    // An access log on /dev/stdout opens the container's output again, which only its owner may do.
    for output in [io::stdout().as_fd(), io::stderr().as_fd()] {
        let metadata = fs::File::from(output.try_clone_to_owned()?).metadata()?;
        if output.is_terminal() || metadata.file_type().is_fifo() {
            // Without CAP_CHOWN only such a log fails, and Envoy then says so.
            let _ = fchown(output, Some(uid), Some(gid));
        }
    }
    let group = Gid::from_raw(gid);
    let changed =
        setgroups(&[group]).and_then(|()| setgid(group)).and_then(|()| setuid(Uid::from_raw(uid)));
    changed.map_err(io::Error::from).with_context(|| {
        format!(
            "start the container as the user {uid}:{gid}, or set ENVOY_UID=0, because root cannot \
             change to that user here"
        )
    })
}

/// Runs Envoy under the keeper, unless Envoy would not serve or a keeper is what asks for it.
fn envoy(mut arguments: Vec<OsString>, env: &Env) -> Result<Command> {
    let EnvoyArgs { bootstrap, only_prints_or_checks, .. } =
        EnvoyArgs::parse(arguments.clone(), &mut Vec::new());
    // A keeper whose `--envoy` leads to this script must get Envoy, and not another keeper.
    if only_prints_or_checks || env.get(HAS_KEEPER).is_some() {
        let mut bare = PrivateVariables::new().remove_from(Command::new(REAL_ENVOY));
        bare.args(arguments);
        return Ok(bare);
    }
    advise_root(bootstrap.as_deref(), env);
    if let Some(pipe) = bootstrap.filter(|path| is_pipe(path)) {
        replace_with_copy(&pipe, &mut arguments)
            .with_context(|| format!("cannot read the bootstrap from {}", pipe.display()))?;
    }
    let mut keeper = Command::new(env::current_exe().context("cannot find the keeper's file")?);
    keeper.args(["run", "--"]).args(arguments);
    // A wrapper script may have cleared the image's variables.
    keeper.env("ENVOY_KEEPER_ENVOY", env.get("ENVOY_KEEPER_ENVOY").unwrap_or(REAL_ENVOY));
    Ok(keeper)
}

/// `consul connect envoy` gives Envoy its bootstrap through a pipe, which can be read only once.
fn is_pipe(bootstrap: &Path) -> bool {
    fs::metadata(bootstrap).is_ok_and(|metadata| metadata.file_type().is_fifo())
}

/// Makes `arguments` name a copy of the pipe's content. The copy is in memory, so the token reaches
/// no disk, and its descriptor stays open across every exec.
fn replace_with_copy(pipe: &Path, arguments: &mut [OsString]) -> io::Result<()> {
    let copy = dup(memfd("pipe", &fs::read(pipe)?)?)?;
    let path = format!("/proc/self/fd/{}", copy.into_raw_fd());
    for argument in arguments {
        if let Some(option) = argument.as_bytes().strip_suffix(pipe.as_os_str().as_bytes()) {
            *argument = OsString::from_vec([option, path.as_bytes()].concat());
        }
    }
    Ok(())
}

/// Envoy's image starts as root and the keeper's does not, so a job may need one more line.
fn advise_root(bootstrap: Option<&Path>, env: &Env) {
    if Uid::effective().is_root() {
        return;
    }
    let uid = Uid::effective().as_raw();
    let gid = Gid::effective().as_raw();
    let remedy = if env.get("NOMAD_TASK_NAME").is_some() {
        "Add `user = \"root\"` to the task, or to its `sidecar_task` block"
    } else {
        "Start the container with `--user root`"
    };
    let advise = |problem: String| {
        eprintln!(
            "envoy-keeper: {problem}, because the container did not start as root, so Envoy runs \
             as {uid}:{gid}. {remedy}."
        );
    };
    for (variable, actual) in [("ENVOY_UID", uid), ("ENVOY_GID", gid)] {
        if id_from(variable, env).is_ok_and(|id| id != actual) && env.get(variable).is_some() {
            advise(format!("{variable} has no effect"));
        }
    }
    if let Some(path) = bootstrap.filter(|path| access(*path, AccessFlags::R_OK) == Err(EACCES)) {
        advise(format!("{} cannot be read", path.display()));
    }
}

fn refuse(error: &anyhow::Error) -> u8 {
    eprintln!("envoy-keeper: {error:#}");
    exit::CONFIG
}

fn exec(mut command: Command) -> u8 {
    let error = command.exec();
    let program = command.get_program().display();
    eprintln!("envoy-keeper: cannot run {program}: {error}; correct the container's command");
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE }
}
