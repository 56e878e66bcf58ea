//! Checks what the configuration needs of this machine, and opens the keeper's own sockets.
//!
//! `run` and `doctor` share these checks. `config::preflight` has those that need no machine.

use std::net::TcpListener;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use keeper_core::saved::SavedState;
use keeper_core::supervisor::settings::Settings;
use keeper_core::tls::DataSource;
use keeper_host::config::Config;
use keeper_host::config::consul::TlsOptions;
use keeper_host::config::listen::{Listen, Socket};
use keeper_host::dial::{SocketPath, bind_unix};
use keeper_host::http::server::bind;
use keeper_host::report::{Finding, Severity, Subject};
use keeper_host::tls::{check_ca, check_identity, check_name};

use super::redirect::is_redirected;
use crate::envoy::command::{Launcher, PrivateVariables, locate};
use crate::envoy::hot_restart::check_shared_memory;
use crate::process::children::Reaper;
use crate::process::reexec;

/// What the checks of this machine found and opened.
#[derive(Default)]
pub struct Host {
    pub listener: Option<TcpListener>,
    pub socket: Option<UnixListener>,
    /// Why Envoy cannot hot-restart on this machine.
    no_hot_restart: Option<String>,
    is_redirected: bool,
    /// The faults that were found. `Fail` stops `run`. After `Warn`, `run` does without the faulty part.
    pub findings: Vec<Finding>,
}

impl Host {
    /// Checks whatever of the configuration did parse, so that all errors show together.
    pub fn check(config: &Config) -> Self {
        let mut host = Self::probe(config);
        for error in check_certificates(config.grpc.own_options()) {
            host.findings.push(Finding::new(Severity::Fail, Subject::Options, error));
        }
        if locate(&config.envoy).is_none() {
            let envoy = config.envoy.display();
            let error =
                format!("{envoy} is not a program that can be run; install Envoy, or set --envoy");
            host.findings.push(Finding::new(Severity::Fail, Subject::Envoy, error));
        }
        if let Some(listen) = &config.listen {
            host.open_port(listen);
        }
        host
    }

    /// Takes over the sockets after a crash or an upgrade. Nothing is checked again, since no error
    /// may stop a running Envoy.
    pub fn inherited(config: &Config, state: &SavedState) -> Self {
        Self {
            listener: state.listener.and_then(reexec::inherited),
            socket: state.socket.and_then(reexec::inherited),
            ..Self::probe(config)
        }
    }

    fn probe(config: &Config) -> Self {
        let no_shared_memory = || check_shared_memory().err().map(|error| format!("{error:#}"));
        Self {
            no_hot_restart: config.settings.no_hot_restart.clone().or_else(no_shared_memory),
            is_redirected: is_redirected(),
            ..Self::default()
        }
    }

    fn open_port(&mut self, listen: &Listen) {
        match bind(listen) {
            Ok(listener) => self.listener = Some(listener),
            Err(error) => {
                let mark = Severity::warn_if(listen.is_optional);
                self.findings.push(Finding::new(mark, Subject::Listen, error.to_string()));
            }
        }
    }

    /// Opens the unix socket. `doctor` does not, since that could replace a running keeper's.
    pub fn open_socket(&mut self, socket: &Socket) {
        match bind_socket(socket) {
            Ok(listener) => self.socket = Some(listener),
            Err(error) => {
                let path = socket.path.display();
                let detail =
                    format!("cannot listen on {path}: {error}; choose another path with --socket");
                self.findings.push(Finding::new(
                    Severity::warn_if(socket.is_optional),
                    Subject::Socket,
                    detail,
                ));
            }
        }
    }

    /// The configuration's settings, with what this machine adds to them.
    pub fn settings(&self, config: &Config) -> Settings {
        Settings {
            no_hot_restart: self.no_hot_restart.clone(),
            is_redirected: self.is_redirected,
            ..config.settings.clone()
        }
    }
}

pub fn launcher(
    config: &Config,
    settings: &Settings,
    reaper: Reaper,
    relay_socket: String,
) -> Launcher {
    Launcher {
        reaper,
        program: config.envoy.clone(),
        args: config.envoy_args.passed.clone(),
        relay_socket,
        hot_restart: settings.no_hot_restart.is_none(),
        private: PrivateVariables::new(),
        validation_timeout: settings.restart_timeout,
    }
}

pub(super) fn bind_socket(socket: &Socket) -> io::Result<UnixListener> {
    // A keeper that was killed leaves its socket behind. The default name is this keeper's alone.
    let is_socket =
        fs::symlink_metadata(&socket.path).is_ok_and(|file| file.file_type().is_socket());
    let is_dead = || {
        SocketPath::new(&socket.path).and_then(|short| UnixStream::connect(&short.path)).is_err()
    };
    if socket.is_optional || is_socket && is_dead() {
        let _ = fs::remove_file(&socket.path);
    }
    bind_unix(&socket.path)
}

/// Files that are absent or empty may yet be written, so only the others can be at fault.
fn check_certificates(options: &TlsOptions) -> Vec<String> {
    let is_written = |path: &Path| path.metadata().is_ok_and(|file| file.len() > 0);
    let is_ready =
        |source: &DataSource| matches!(source, DataSource::File(path) if is_written(path));
    let mut errors = Vec::new();
    for (flag, ca) in [("--ca-file", &options.ca), ("--grpc-ca-file", &options.grpc_ca)] {
        if let Some(Err(error)) = ca.as_deref().filter(|ca| is_written(ca)).map(check_ca) {
            errors.push(format!("{flag}: {error}"));
        }
    }
    let identity =
        options.identity.as_ref().filter(|pair| is_ready(&pair.certificate) && is_ready(&pair.key));
    if let Some(Err(error)) = identity.map(check_identity) {
        errors.push(format!("--client-cert and --client-key: {error}"));
    }
    if let Some(Err(error)) = options.name.as_deref().map(check_name) {
        errors.push(format!("--tls-server-name {error}; correct it"));
    }
    errors
}
