//! The preflight: what the configuration needs of this machine. `run` and `doctor` share it.

use std::net::TcpListener;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use super::bootstrap::read_file;
use crate::config::bootstrap::BootstrapConfig;
use crate::config::consul::GrpcConfig;
use crate::config::listen::{Listen, Socket};
use crate::config::{Common, Config};
use crate::envoy::command::{Launcher, locate};
use crate::envoy::hot_restart::check_shared_memory;
use crate::model::bootstrap::BootstrapError;
use crate::model::saved::SavedState;
use crate::model::tls::DataSource;
use crate::net::dial::{SocketPath, look_up};
use crate::net::redirect::is_redirected;
use crate::net::tls::{check_ca, check_identity, check_name};
use crate::supervisor::settings::Settings;
use crate::sys::process::Reaper;
use crate::sys::reexec;

/// What the preflight found and opened.
#[derive(Default)]
pub struct Host {
    pub listener: Option<TcpListener>,
    pub socket: Option<UnixListener>,
    /// Why Envoy cannot hot-restart on this machine.
    no_hot_restart: Option<String>,
    is_redirected: bool,
    /// What `run` will have to do without.
    pub warnings: Vec<String>,
    /// What will not go away by waiting.
    pub errors: Vec<String>,
}

impl Host {
    /// It looks at whatever of the configuration did parse, so that all errors show together.
    pub fn check(config: &Common, bootstrap: Option<&BootstrapConfig>) -> Self {
        let mut host = Self::probe(config);
        host.errors = check_certificates(&config.grpc);
        if locate(&config.envoy).is_none() {
            let envoy = config.envoy.display();
            host.errors.push(format!(
                "{envoy} is not a program that can be run; install Envoy, or set --envoy"
            ));
        }
        if let Some(BootstrapConfig::File { path, is_nomads }) = bootstrap {
            match read_file(path, *is_nomads) {
                Ok(loaded) => host.errors.extend(
                    config.grpc.check(&loaded.bootstrap).err().map(|error| error.to_string()),
                ),
                Err(BootstrapError::Invalid(error)) => {
                    host.errors.push(format!("the bootstrap {error}"));
                }
                Err(_) => {}
            }
        }
        match config.listen.as_ref().map(|listen| (bind(listen), listen.is_optional)) {
            Some((Ok(listener), _)) => host.listener = Some(listener),
            Some((Err(error), true)) => {
                host.warnings.push(format!("running without a health endpoint: {error}"));
            }
            Some((Err(error), false)) => host.errors.push(error),
            None => {}
        }
        if let Some(socket) = config.socket.as_ref().filter(|_| host.errors.is_empty()) {
            let failed = |error| {
                format!(
                    "cannot listen on {}: {error}; choose another path with --socket",
                    socket.path.display()
                )
            };
            match bind_socket(socket).map_err(failed) {
                Ok(listener) => host.socket = Some(listener),
                Err(error) if socket.is_optional => host.warnings.push(error),
                Err(error) => host.errors.push(error),
            }
        }
        host
    }

    /// After a crash or an upgrade. The sockets are inherited, and no error may stop a running Envoy.
    pub fn inherited(config: &Common, state: &SavedState) -> Self {
        Self {
            listener: state.listener.and_then(reexec::inherited),
            socket: state.socket.and_then(reexec::inherited),
            ..Self::probe(config)
        }
    }

    fn probe(config: &Common) -> Self {
        Self {
            no_hot_restart: no_hot_restart(config),
            is_redirected: is_redirected(),
            ..Self::default()
        }
    }

    pub fn settings(&self, config: &Config) -> Settings {
        Settings {
            no_hot_restart: self.no_hot_restart.clone(),
            is_redirected: self.is_redirected,
            ..config.common.settings.clone()
        }
    }
}

pub fn no_hot_restart(config: &Common) -> Option<String> {
    config
        .settings
        .no_hot_restart
        .clone()
        .or_else(|| check_shared_memory().err().map(|error| error.to_string()))
}

pub fn launcher(
    config: &Common,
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
        shares_token: settings.rotates_by_restart(),
        validation_timeout: settings.restart_timeout,
    }
}

pub fn bind(listen: &Listen) -> Result<TcpListener, String> {
    let bound = look_up(&listen.host, listen.port)
        .and_then(|found| TcpListener::bind(&found[..found.len().min(1)]));
    bound.map_err(|error| {
        format!("cannot listen on {}: {error}; {}", listen.address(), listen.remedy)
    })
}

pub(super) fn bind_socket(socket: &Socket) -> io::Result<UnixListener> {
    let short = SocketPath::new(&socket.path)?;
    // A keeper that was killed leaves its socket behind. The default name is this keeper's alone.
    let is_socket =
        fs::symlink_metadata(&short.path).is_ok_and(|file| file.file_type().is_socket());
    if socket.is_optional || is_socket && UnixStream::connect(&short.path).is_err() {
        let _ = fs::remove_file(&short.path);
    }
    UnixListener::bind(&short.path)
}

/// Files that are absent or empty may yet be written, so only the others can be at fault.
pub fn check_certificates(grpc: &GrpcConfig) -> Vec<String> {
    let is_written = |path: &Path| path.metadata().is_ok_and(|file| file.len() > 0);
    let is_ready =
        |source: &DataSource| matches!(source, DataSource::File(path) if is_written(path));
    let mut errors = Vec::new();
    for (flag, ca) in [("--ca-file", &grpc.ca), ("--grpc-ca-file", &grpc.grpc_ca)] {
        if let Some(Err(error)) = ca.as_deref().filter(|ca| is_written(ca)).map(check_ca) {
            errors.push(format!("{flag}: {error}"));
        }
    }
    let identity =
        grpc.identity.as_ref().filter(|pair| is_ready(&pair.certificate) && is_ready(&pair.key));
    if let Some(Err(error)) = identity.map(check_identity) {
        errors.push(format!("--client-cert: {error}"));
    }
    if let Some(Err(error)) = grpc.name.as_deref().map(check_name) {
        errors.push(format!("--tls-server-name {error}; correct it"));
    }
    errors
}
