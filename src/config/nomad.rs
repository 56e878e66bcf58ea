//! All that the keeper takes from Nomad's environment and conventions.

use std::env;
use std::path::{Path, PathBuf};

use crate::config::variable;

fn secret(name: &str) -> Option<PathBuf> {
    Some(Path::new(&variable("NOMAD_SECRETS_DIR")?).join(name))
}

pub fn bootstrap() -> Option<PathBuf> {
    secret("envoy_bootstrap.json")
}

/// The workload's own tokens. They are often absent, or unreadable to the task's user.
pub fn token_files() -> impl Iterator<Item = PathBuf> {
    ["si_token", "consul_token"].into_iter().filter_map(secret)
}

/// Nomad names sockets relative to a container's root, which is wrong under `raw_exec`.
pub fn resolve_socket(path: &Path) -> PathBuf {
    match (path.strip_prefix("alloc"), variable("NOMAD_ALLOC_DIR")) {
        (Ok(rest), Some(alloc)) => Path::new(&alloc).join(rest),
        _ => path.to_owned(),
    }
}

/// It exists only in a group with a Connect-native service.
pub fn http_socket() -> Option<PathBuf> {
    let socket = Path::new(&variable("NOMAD_ALLOC_DIR")?).join("tmp/consul_http.sock");
    socket.exists().then_some(socket)
}

/// The port labelled `keeper_<service>` or `keeper`.
pub fn keeper_port() -> Option<u16> {
    const PORT: &str = "NOMAD_PORT_keeper";
    let task = variable("NOMAD_TASK_NAME").unwrap_or_default();
    let port = match task.strip_prefix("connect-proxy-") {
        Some(service) => variable(&format!("{PORT}_{}", service.replace('-', "_")))
            .or_else(|| variable(&format!("{PORT}_{service}")))
            .or_else(|| variable(PORT)),
        // Another task of the group, such as `wait`, can only mean the one keeper there is.
        None => variable(PORT).or_else(|| {
            let mut ports = env::vars_os()
                .filter(|(name, _)| name.to_string_lossy().starts_with(&format!("{PORT}_")))
                .map(|(_, port)| port);
            let first = ports.next()?;
            ports.all(|port| port == first).then(|| first.into_string().ok())?
        }),
    };
    port?.parse().ok()
}

pub fn registered(proxy_id: &str) -> bool {
    proxy_id.starts_with("_nomad-task-")
}
