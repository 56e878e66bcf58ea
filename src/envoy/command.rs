//! Builds Envoy's command line, environment and bootstrap, and keeps the token out of its log.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{AccessFlags, Pid, access};
use tokio::sync::oneshot;

use super::hot_restart::RestartDomain;
use crate::model::bootstrap::{Bootstrap, Rendering};
use crate::model::text::{one_line, without_dump};
use crate::model::token::Token;
use crate::sys::process::{Child, Exit, Reaper};

const CHECK_DEADLINE: Duration = Duration::from_secs(30);
/// Variables that Envoy has no business with, by the start of their names.
const WITHHELD: [&str; 7] = [
    "CONSUL_HTTP_TOKEN",
    "CONSUL_TOKEN",
    "CONSUL_HTTP_AUTH",
    "NOMAD_TOKEN",
    "VAULT_TOKEN",
    "NOTIFY_SOCKET",
    "WATCHDOG_",
];

pub struct Launcher {
    pub reaper: Reaper,
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub relay_socket: String,
    pub hot_restart: bool,
    /// Whether Envoy gets the stream's token, as it does when it restarts for each new one.
    pub shares_token: bool,
}

/// Resolves once all of an Envoy's log has been passed on.
pub type Flushed = oneshot::Receiver<()>;

impl Launcher {
    pub async fn spawn(
        &self,
        bootstrap: &Bootstrap,
        token: Option<&Token>,
        lineage: &RestartDomain,
        epoch: u32,
    ) -> io::Result<(Child, Flushed)> {
        let stream_token = token.filter(|_| self.shares_token);
        let rendering = Rendering { token, stream_token, takes_over: epoch > 0 };
        let json = bootstrap.render(&self.relay_socket, rendering);
        let (mut command, file) = self.command(&json, token)?;
        lineage.prepare(&mut command, epoch).await;
        command.args((!self.hot_restart).then_some("--disable-hot-restart"));
        let (flushing, flushed) = oneshot::channel();
        if let Some(token) = token.filter(|_| self.shares_token || bootstrap.repeats_token).cloned()
        {
            let (log, stderr) = io::pipe()?;
            command.stderr(stderr);
            thread::Builder::new().name("envoy-log".into()).spawn(move || {
                pass_on(log, &token);
                drop(flushing);
            })?;
        }
        Ok((self.reaper.spawn(command, Some(file.as_raw_fd()))?, flushed))
    }

    /// Has Envoy check `bootstrap`, which does not disturb a running one.
    pub async fn validate(&self, bootstrap: &Bootstrap) -> Result<(), String> {
        // Envoy quotes a bootstrap that it refuses, so this one has no real token.
        let placeholder = Token::new("placeholder");
        let rendering = Rendering { token: placeholder.as_ref(), ..Rendering::default() };
        let json = bootstrap.render(&self.relay_socket, rendering);
        let (mut command, file) = self.command(&json, None).map_err(|error| self.failed(&error))?;
        command.args(["--mode", "validate"]);
        let output = self.reaper.output(command, Some(file.as_raw_fd()), 0, CHECK_DEADLINE).await;
        let output = output.map_err(|error| self.failed(&error))?;
        if output.exit == Exit::Code(0) {
            return Ok(());
        }
        let log = output.stderr.replace(&json, "...");
        let words = log.rsplit_once("[critical]").map_or(log.as_str(), |(_, last)| last);
        let words = words.rsplit_once("': ").map_or(words, |(_, cause)| cause);
        Err(format!(
            "Envoy's check of the bootstrap {}: {}",
            output.exit,
            one_line(&without_dump(words))
        ))
    }

    /// Such as `1.40.2`.
    pub async fn version(&self) -> Result<String, String> {
        let mut command = Command::new(&self.program);
        command.arg("--version");
        let output = self.reaper.output(command, None, 1024, CHECK_DEADLINE).await;
        let output = output.map_err(|error| self.failed(&error))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.split_once("version:").and_then(|(_, build)| build.split('/').nth(1));
        let program = self.program.display();
        version.map(one_line).ok_or_else(|| format!("{program} is not Envoy; correct --envoy"))
    }

    /// Whether `pid` runs the very file that a new Envoy would. Behind a wrapper it never does.
    pub fn is_run_by(&self, pid: Pid) -> bool {
        let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let running = identity(format!("/proc/{pid}/exe").into());
        running.is_some() && running == locate(&self.program).and_then(identity)
    }

    pub fn failed(&self, error: &io::Error) -> String {
        format!("cannot run {}: {error}; check --envoy", self.program.display())
    }

    /// The bootstrap goes in a memfd, so that it never touches a disk.
    fn command(&self, json: &str, token: Option<&Token>) -> io::Result<(Command, File)> {
        let mut file = File::from(memfd_create("bootstrap", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(json.as_bytes())?;
        let mut command = Command::new(&self.program);
        command.args(["-c", &format!("/dev/fd/{}", file.as_raw_fd())]).args(&self.args);
        for (name, value) in env::vars_os() {
            let withheld = WITHHELD.iter().any(|start| name.to_string_lossy().starts_with(start));
            if withheld || token.is_some_and(|token| value == token.expose()) {
                command.env_remove(name);
            }
        }
        Ok((command, file))
    }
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

/// Envoy prints its token in debug logs, and with a bootstrap that it refuses.
fn pass_on(log: io::PipeReader, token: &Token) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = token.redact(&String::from_utf8_lossy(&line)) + "\n";
        // With nowhere to write, reading on still keeps Envoy from blocking.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}
