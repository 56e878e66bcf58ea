//! `node`: the commands that look at every proxy on this machine.

mod holders;
mod metrics;
mod release;
mod status;

use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::cli::node::{NodeCommand, NodeOptions};
use crate::config::{self, ConfigError};
use crate::consul::client::Consul;
use crate::consul::data_dir::Registrations;
use crate::model::env::Env;
use crate::model::exit;
use crate::model::proxy::nomad_allocation;
use crate::model::status::Status;
use crate::model::token::Token;
use crate::node::allocations::{Allocations, unit_sockets};
use crate::node::socket::{KeeperSocket, Place, SocketError, ask_all};
use crate::sys::file::read_tokens;

/// This machine's Nomad and Consul agent.
struct Node {
    nomad_data_dir: PathBuf,
    consul_data_dir: Option<PathBuf>,
    consul: Consul,
    /// The operator's token for Consul.
    token: Option<Token>,
}

/// One keeper's socket, and what came of asking it for its status.
struct Keeper {
    place: Place,
    pid: Option<u32>,
    status: Result<Status, SocketError>,
}

pub async fn execute(command: NodeCommand, env: &Env) -> u8 {
    let (NodeCommand::Status { node, .. }
    | NodeCommand::Release { node, .. }
    | NodeCommand::Metrics { node, .. }) = &command;
    let node = match Node::new(node, env) {
        Ok(node) => node,
        Err(error) => {
            eprintln!("{error}");
            return exit::USAGE;
        }
    };
    // Each keeper takes a descriptor or two. With too few, some show as unanswering.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    match command {
        NodeCommand::Status { json, .. } => status::status(&node, json).await,
        NodeCommand::Release { release, .. } => release::release(&node, &release).await,
        NodeCommand::Metrics { listen, .. } => metrics::metrics(node, listen.as_deref(), env).await,
    }
}

impl Node {
    fn new(options: &NodeOptions, env: &Env) -> Result<Self, String> {
        let mut errors: Vec<ConfigError> = Vec::new();
        let http = config::consul::parse_http(
            &options.consul,
            config::consul::default_http(None, true),
            env,
            &mut errors,
        );
        let Some(http) = http.filter(|_| errors.is_empty()) else {
            return Err(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"));
        };
        let token = match options
            .token_file
            .clone()
            .or(env.get("CONSUL_HTTP_TOKEN_FILE").map(PathBuf::from))
        {
            Some(path) => read_tokens(&path)
                .map_err(|error| format!("{} {error}", path.display()))?
                .into_iter()
                .next(),
            None => config::sources::environment_token(env).map_err(|error| error.to_string())?,
        };
        Ok(Self {
            nomad_data_dir: options.nomad_data_dir.clone(),
            consul_data_dir: options.consul_data_dir.clone(),
            consul: Consul::new(http),
            token,
        })
    }

    /// Nomad's allocations, and their IDs.
    fn allocations(&self) -> Result<(Allocations, Vec<String>), String> {
        let opened =
            Allocations::open(&self.nomad_data_dir).and_then(|all| all.ids().map(|ids| (all, ids)));
        opened.map_err(|error| {
            let folder = self.nomad_data_dir.join("alloc");
            format!(
                "cannot read {}: {error}; run as root, or correct --nomad-data-dir",
                folder.display()
            )
        })
    }

    /// The sockets that can be found, and why Nomad's cannot, if so.
    fn sockets(&self) -> (Vec<KeeperSocket>, Option<String>) {
        let mut sockets = unit_sockets();
        let found = self
            .allocations()
            .map(|(all, ids)| sockets.extend(ids.iter().flat_map(|id| all.sockets(id))));
        (sockets, found.err())
    }

    async fn keepers(&self) -> (Vec<Keeper>, Option<String>) {
        let (sockets, error) = self.sockets();
        let keepers =
            ask_all(sockets, "/status?brief").await.into_iter().map(|(place, answer)| Keeper {
                place,
                pid: answer.as_ref().ok().and_then(|answer| answer.pid),
                status: answer.and_then(|answer| {
                    let unknown = |_| {
                        SocketError::Unanswered("its socket does not answer as a keeper".into())
                    };
                    serde_json::from_slice(&answer.body).map_err(unknown)
                }),
            });
        (keepers.collect(), error)
    }

    async fn registrations(&self, token: Option<&Token>) -> Result<Registrations, String> {
        let folder = match &self.consul_data_dir {
            Some(folder) => folder.clone(),
            None => match self.consul.agent_config(token).await {
                Ok(agent) if agent.data_dir.is_empty() => {
                    return Err(
                        "the Consul agent has no data folder, as with -dev; give it one".into()
                    );
                }
                Ok(agent) => agent.data_dir.into(),
                Err(error) => {
                    let remedy = "give a token with agent:read, or --consul-data-dir";
                    return Err(format!(
                        "cannot ask Consul for its data folder: {error}; {remedy}"
                    ));
                }
            },
        };
        Registrations::read(&folder)
    }
}

impl Keeper {
    /// Whether it says that it runs this proxy. It is believed only about its own allocation.
    fn runs(&self, proxy_id: &str) -> bool {
        self.place.allocation.as_deref() == nomad_allocation(proxy_id)
            && self.status.as_ref().is_ok_and(|status| status.proxy_id.as_deref() == Some(proxy_id))
    }

    /// Whether it gave no answer, and its task is named after this proxy's service.
    fn may_run(&self, proxy_id: &str, service: &str) -> bool {
        let named = config::nomad::ProxyTask::from_name(&self.place.task)
            .map_or(&*self.place.task, |task| task.service);
        self.place.allocation.as_deref() == nomad_allocation(proxy_id)
            && self.status.is_err()
            && named == service
    }
}

/// An allocation's ID as Nomad shows it.
fn short(allocation: &str) -> &str {
    allocation.get(..8).unwrap_or(allocation)
}
