//! Where the keeper serves its routes, and so where its commands find it.

use std::path::{Path, PathBuf};

use super::{ConfigError, nomad};
use crate::model::address::{Address, SchemeAddress};
use crate::model::env::Env;
use crate::model::proxy::socket_name;

/// The keeper's port.
pub struct Listen {
    pub host: String,
    pub port: u16,
    /// Nobody asked for this address, so nobody is counting on it.
    pub is_optional: bool,
    /// What to do if it is taken.
    pub remedy: String,
}

impl Listen {
    pub fn parse(flag: &'static str, given: Option<&str>, env: &Env) -> Result<Self, ConfigError> {
        let mut remedy = "choose another address with --listen".to_owned();
        let (host, port, is_optional) = match (given.map(str::parse), nomad::keeper_port(env)) {
            (
                Some(Ok(SchemeAddress {
                    address: Address::Tcp { host, port },
                    tls: None | Some(false),
                })),
                _,
            ) => (host, port, false),
            (Some(_), _) => {
                return Err(ConfigError::BadValue(
                    flag,
                    "is not an address; write it like 127.0.0.1:20400",
                ));
            }
            (None, Some(port)) => {
                if let Some(task) = nomad::proxy_task(env) {
                    remedy = format!(
                        "give this proxy a port of its own, labelled {}",
                        task.port_label()
                    );
                }
                ("0.0.0.0".into(), port, false)
            }
            (None, None) => ("127.0.0.1".into(), 20400, true),
        };
        Ok(Self { host, port, is_optional, remedy })
    }

    pub fn address(&self) -> Address {
        Address::Tcp { host: self.host.clone(), port: self.port }
    }
}

/// The keeper's unix socket.
#[derive(Clone)]
pub struct Socket {
    pub path: PathBuf,
    /// Nobody asked for this path, so the keeper can do without it.
    pub is_optional: bool,
}

impl Socket {
    /// As given, or else in the allocation, or in the unit's runtime folder.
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
