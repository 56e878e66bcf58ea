//! Runs the Envoy program: builds its command line, its environment and its bootstrap.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use keeper_core::bootstrap::Bootstrap;
use keeper_core::bootstrap::render::Rendering;
use keeper_core::envoy::{ExitInfo, OLDEST_ENVOY};
use keeper_core::exit;
use keeper_core::text::{one_line, without_dump};
use keeper_core::token::Token;
use keeper_host::blocking::ThreadPool;
use nix::sys::signal::SigSet;
use nix::unistd::{AccessFlags, access};
use tokio::time::timeout;

use super::admin::version_number;
use crate::process::children::{self, ExitStatus, Output, Reaper};
use crate::process::memory::memfd;

const DEADLINE: Duration = Duration::from_secs(30);
/// The next Envoy waits while the version of one that has failed is asked for.
const VERSION_AFTER_EXIT: Duration = Duration::from_secs(2);
/// Each run of Envoy's program has this variable, by which the image's `envoy` knows that a keeper asks.
pub const HAS_KEEPER: &str = "ENVOY_KEEPER_STARTED_BY_IMAGE";
/// The variables that Envoy does not get, by the start of their names.
const PRIVATE_VARIABLES: [&str; 7] = [
    "CONSUL_HTTP_TOKEN",
    "CONSUL_TOKEN",
    "CONSUL_HTTP_AUTH",
    "NOMAD_TOKEN",
    "VAULT_TOKEN",
    "NOTIFY_SOCKET",
    "ENVOY_KEEPER_STATE",
];

/// The threads that prepare a start. Envoy's file may be on a mount that hangs, and a large
/// bootstrap is slow to write.
static PREPARERS: ThreadPool = ThreadPool::new(2);

/// How Envoy is run here.
pub struct Launcher {
    pub reaper: Reaper,
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub relay_socket: String,
    pub hot_restart: bool,
    pub validation_timeout: Duration,
    pub private: PrivateVariables,
}

/// The names of the variables that no run of Envoy's program gets.
pub struct PrivateVariables(RefCell<BTreeSet<OsString>>);

impl PrivateVariables {
    /// Starts with the variables that are known by name, and any other that repeats their token.
    pub fn new() -> Self {
        let private = Self(RefCell::default());
        for (name, value) in env::vars_os() {
            let text = name.to_string_lossy();
            if PRIVATE_VARIABLES.iter().any(|start| text.starts_with(start)) {
                let token = Token::new(value.to_string_lossy().trim());
                token.filter(|_| text.ends_with("_TOKEN")).inspect(|token| private.add(token));
                private.0.borrow_mut().insert(name);
            }
        }
        private
    }

    /// Adds each variable that holds `token`.
    pub fn add(&self, token: &Token) {
        let holders = env::vars_os().filter(|(_, value)| token.is_in(&value.to_string_lossy()));
        self.0.borrow_mut().extend(holders.map(|(name, _)| name));
    }

    pub fn remove_from(&self, mut command: Command) -> Command {
        for name in self.0.borrow().iter() {
            command.env_remove(name);
        }
        command.env(HAS_KEEPER, "true");
        command
    }
}

impl Launcher {
    /// The command that runs Envoy on `bootstrap`, and the file that it must inherit.
    pub(super) async fn command(
        &self,
        bootstrap: &Arc<Bootstrap>,
        rendering: Rendering,
        blocked: SigSet,
    ) -> io::Result<(Command, OwnedFd)> {
        let rendering = Rendering { relay_socket: self.relay_socket.clone(), ..rendering };
        let bootstrap = bootstrap.clone();
        let program = self.program.clone();
        let prepare = move || {
            locate(&program).ok_or(io::Error::from(nix::Error::ENOENT))?;
            in_memory(bootstrap.render(&rendering))
        };
        let file = PREPARERS.run(DEADLINE, prepare).await??;
        let mut command =
            self.private.remove_from(children::command_blocking(&self.program, blocked));
        command.args(["-c", &format!("/dev/fd/{}", file.as_raw_fd())]).args(&self.args);
        Ok((command, file))
    }

    /// Has Envoy check `bootstrap`, which does not disturb a running one.
    pub async fn validate(&self, bootstrap: &Arc<Bootstrap>) -> Result<()> {
        // Envoy quotes a bootstrap that it refuses, so this bootstrap has no real token.
        let rendering = Rendering { token: Token::new("placeholder"), ..Rendering::default() };
        let checked = async {
            let (mut command, file) = self.command(bootstrap, rendering, SigSet::empty()).await?;
            command.args(["--mode", "validate"]);
            self.reaper.output(command, Some(file.as_raw_fd()), self.validation_timeout).await
        };
        let Output { exit, stderr, .. } =
            checked.await.map_err(|error| anyhow!(self.failed(&error)))?;
        if exit == ExitStatus::Code(0) {
            return Ok(());
        }
        let message = stderr.rsplit_once("[critical]").map_or(&*stderr, |(_, last)| last);
        let message = message.rsplit_once("': ").map_or(message, |(_, cause)| cause);
        bail!("Envoy's check of the bootstrap {exit}: {}", one_line(&without_dump(message)))
    }

    /// Asks Envoy for its version, such as `1.40.2`.
    pub async fn version(&self) -> Result<String> {
        let text = self.print("--version").await?;
        let version = text.split_once("version:").and_then(|(_, build)| version_number(build));
        version.with_context(|| format!("{} is not Envoy; correct --envoy", self.program.display()))
    }

    /// Adds to an Envoy's end that the program is too old, if that is so.
    ///
    /// Envoy exits with 1 on a field that it does not know. Its version is asked for only then,
    /// since asking takes a third as long as a start.
    pub async fn explain_exit(&self, ended: ExitInfo) -> ExitInfo {
        if ended.status != 1 {
            return ended;
        }
        let Ok(Ok(version)) = timeout(VERSION_AFTER_EXIT, self.version()).await else {
            return ended;
        };
        let Err(error) = check_version(&version) else { return ended };
        ExitInfo { status: exit::CONFIG, message: format!("{} ({error})", ended.message) }
    }

    /// Asks Envoy for its hot-restart version, such as `11.104`.
    pub async fn hot_restart_version(&self) -> Result<String> {
        // Envoy prints the version on its standard error, after any warnings.
        let text = self.print("--hot-restart-version").await?;
        Ok(one_line(text.trim().lines().last().unwrap_or_default()))
    }

    async fn print(&self, flag: &str) -> Result<String> {
        let mut command = self.private.remove_from(children::command(&self.program));
        command.arg(flag);
        let output = self.reaper.output(command, None, DEADLINE).await;
        let output = output.map_err(|error| anyhow!(self.failed(&error)))?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned() + &output.stderr)
    }

    /// Whether `pid` runs the very file that a new Envoy would. Behind a wrapper it never does.
    pub(super) async fn is_run_by(&self, pid: u32) -> bool {
        let program = self.program.clone();
        let compare = move || {
            let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
            let running = identity(PathBuf::from(format!("/proc/{pid}/exe")));
            running.is_some() && running == locate(&program).and_then(identity)
        };
        PREPARERS.run(DEADLINE, compare).await.unwrap_or(false)
    }

    pub fn failed(&self, error: &io::Error) -> String {
        format!("cannot run {}: {error}; check --envoy", self.program.display())
    }
}

/// A descriptor from which `text` can be read. A pipe serves where `ulimit -f` is too low for a memfd.
fn in_memory(text: String) -> io::Result<OwnedFd> {
    match memfd("bootstrap", text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            let (reader, mut writer) = io::pipe()?;
            thread::Builder::new().spawn(move || writer.write_all(text.as_bytes()))?;
            Ok(reader.into())
        }
        file => file.map(OwnedFd::from),
    }
}

/// Refuses an Envoy that is known to be too old for the bootstrap that the keeper renders.
pub fn check_version(version: &str) -> Result<()> {
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    if numbers.first_chunk().is_some_and(|release| *release < OLDEST_ENVOY) {
        let [major, minor] = OLDEST_ENVOY;
        bail!(
            "Envoy {version} is too old: the keeper needs Envoy {major}.{minor} or newer; \
             upgrade Envoy, or name a newer one with --envoy"
        );
    }
    Ok(())
}

/// The file that a shell would run for `program`.
pub fn locate(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if program.components().count() > 1 {
        return Some(program.to_owned()).filter(runs);
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    env::split_paths(&folders).map(|folder| folder.join(program)).find(runs)
}
