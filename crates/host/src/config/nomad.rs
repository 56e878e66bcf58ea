//! All that the keeper takes from Nomad's environment and conventions.

use std::path::{Path, PathBuf};

use keeper_core::address::Address;
use keeper_core::proxy::Gateway;

use crate::env::Env;

/// A task that Nomad has made for a proxy, as its name shows (Nomad 2.0.5,
/// `nomad/job_endpoint_hook_connect.go`).
pub struct ProxyTask<'a> {
    pub service: &'a str,
    pub gateway: Option<Gateway>,
}

impl<'a> ProxyTask<'a> {
    /// Reads a task name such as `connect-proxy-web` or `connect-mesh-gateway`.
    pub fn from_name(task: &'a str) -> Option<Self> {
        match task.strip_prefix("connect-")?.split_once('-')? {
            ("proxy", service) => Some(Self { service, gateway: None }),
            (kind, service) => Some(Self { service, gateway: Some(kind.parse().ok()?) }),
        }
    }

    pub fn port_label(&self) -> String {
        format!("keeper_{}", self.service.replace('-', "_"))
    }
}

pub fn proxy_task(env: &Env) -> Option<ProxyTask<'_>> {
    ProxyTask::from_name(env.get("NOMAD_TASK_NAME")?)
}

fn secret(name: &str, env: &Env) -> Option<PathBuf> {
    Some(Path::new(env.get("NOMAD_SECRETS_DIR")?).join(name))
}

/// The folder that the allocation's tasks share for sockets.
pub fn shared_folder(env: &Env) -> Option<PathBuf> {
    Some(Path::new(env.get("NOMAD_ALLOC_DIR")?).join("tmp"))
}

pub fn bootstrap(env: &Env) -> Option<PathBuf> {
    secret("envoy_bootstrap.json", env)
}

/// The files with the workload's own tokens (Nomad 2.0.5, `sids_hook.go` and `consul_hook.go` in
/// `client/allocrunner/taskrunner`). These files are often absent, or unreadable to the task's
/// user.
pub fn token_files(env: &Env) -> impl Iterator<Item = PathBuf> {
    ["si_token", "consul_token"].into_iter().filter_map(|name| secret(name, env))
}

/// Nomad names sockets relative to a container's root (Nomad 2.0.5,
/// `client/allocdir/alloc_dir.go`), which is wrong under `raw_exec`.
pub fn resolve_socket(address: &Address, env: &Env) -> Address {
    if let (Address::Unix(path), Some(alloc)) = (address, env.get("NOMAD_ALLOC_DIR"))
        && let Ok(rest) = path.strip_prefix("alloc")
    {
        return Address::Unix(Path::new(alloc).join(rest));
    }
    address.clone()
}

/// Consul's HTTP socket, which exists only in a group with a Connect-native service (Nomad 2.0.5,
/// `client/allocrunner/consul_http_sock_hook.go`).
pub fn http_socket(env: &Env) -> Option<PathBuf> {
    Some(shared_folder(env)?.join("consul_http.sock"))
}

/// The port labelled `keeper_<service>` or `keeper`.
pub fn keeper_port(env: &Env) -> Option<u16> {
    let port = |label: &str| env.get(&format!("NOMAD_PORT_{label}"));
    let found = match proxy_task(env) {
        Some(task) => (port(&task.port_label()))
            .or_else(|| port(&format!("keeper_{}", task.service)))
            .or_else(|| port("keeper")),
        // Another task of the group, such as `wait`, can only mean the one keeper there is.
        None => port("keeper").or_else(|| {
            let mut ports = env.starting_with("NOMAD_PORT_keeper_");
            let first = ports.next()?;
            ports.all(|port| port == first).then_some(first)
        }),
    };
    found?.parse().ok()
}

/// Whether this is a task of Nomad's, and nothing shows that its group has a network of its own.
pub fn may_be_on_host_network(env: &Env) -> bool {
    let is_sidecar = proxy_task(env).is_some_and(|task| task.gateway.is_none());
    let has_interface = env.starting_with("NOMAD_ALLOC_INTERFACE_").next().is_some();
    shared_folder(env).is_some() && !is_sidecar && !has_interface
}

/// Whether a task of the allocation, or one of its upstreams, listens on `port`.
pub fn has_port(env: &Env, port: u16) -> bool {
    let prefixes = ["NOMAD_PORT_", "NOMAD_ALLOC_PORT_", "NOMAD_UPSTREAM_PORT_"];
    let mut ports = prefixes.into_iter().flat_map(|prefix| env.starting_with(prefix));
    ports.any(|given| given.parse() == Ok(port))
}
