//! Where the keeper serves its routes, and so where its commands find it.

use std::path::{Path, PathBuf};

use keeper_core::address::Address;
use keeper_core::proxy::socket_name;

use super::address::SchemeAddress;
use super::error::ConfigError;
use super::nomad;
use crate::env::Env;

/// The keeper's port.
pub struct Listen {
    pub host: String,
    pub port: u16,
    /// Whether the keeper listens on every address, of IPv4 and of IPv6.
    pub is_every_address: bool,
    /// Whether the address is only the default, so that the keeper can do without it.
    pub is_optional: bool,
    /// What to do if the port is taken.
    pub remedy: String,
}

impl Listen {
    /// Takes the address from `flag`, or else Nomad's port, or else the default.
    pub fn parse(flag: &'static str, given: Option<&str>, env: &Env) -> Result<Self, ConfigError> {
        let default = Self {
            host: "127.0.0.1".into(),
            port: 20400,
            is_every_address: false,
            is_optional: false,
            remedy: "choose another address with --listen".into(),
        };
        if let Some(text) = given {
            let Ok(SchemeAddress { address: Address::Tcp { host, port }, tls: None | Some(false) }) =
                text.parse()
            else {
                let problem = "is not an address; write it like 127.0.0.1:20400";
                return Err(ConfigError::BadValue(flag, problem));
            };
            return Ok(Self { host, port, is_every_address: text.starts_with(':'), ..default });
        }
        let Some(port) = nomad::keeper_port(env) else {
            return Ok(Self { is_optional: true, ..default });
        };
        let remedy = nomad::proxy_task(env).map_or(default.remedy, |task| {
            format!("give this proxy a port of its own, labelled {}", task.port_label())
        });
        Ok(Self {
            host: "0.0.0.0".into(),
            port,
            is_every_address: true,
            is_optional: false,
            remedy,
        })
    }

    /// Whether the port is only the default, and Nomad has given it to a task, or could. The
    /// default lies in Nomad's range of dynamic ports (Nomad 2.0.5, `nomad/structs/network.go`).
    pub fn may_be_nomads(&self, env: &Env) -> bool {
        self.is_optional && (nomad::may_be_on_host_network(env) || nomad::has_port(env, self.port))
    }

    pub fn address(&self) -> Address {
        Address::Tcp { host: self.host.clone(), port: self.port }
    }
}

/// The keeper's unix socket.
#[derive(Clone)]
pub struct Socket {
    pub path: PathBuf,
    /// Whether the path is only the default, so that the keeper can do without it.
    pub is_optional: bool,
}

impl Socket {
    /// Takes the path that is given, or else one in the allocation or in the unit's runtime folder.
    pub fn choose(given: Option<&PathBuf>, env: &Env) -> Option<Self> {
        let in_allocation =
            || Some(nomad::shared_folder(env)?.join(socket_name(env.get("NOMAD_TASK_NAME")?)));
        let in_unit = || {
            Some(
                Path::new(env.get("RUNTIME_DIRECTORY")?.split(':').next()?)
                    .join("envoy-keeper.sock"),
            )
        };
        let path = given.cloned().or_else(in_allocation).or_else(in_unit)?;
        Some(Self { path, is_optional: given.is_none() })
    }
}
