//! Where the bootstrap comes from.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use super::consul::default_grpc_address;
use super::variable;
use crate::cli::options::Options;
use crate::config::nomad;
use crate::consul::proxy::{BuildParams, MAX_WAIT, Wanted};
use crate::envoy::args::Args;
use crate::supervisor::settings::Supplier;

pub enum BootstrapFrom {
    File(PathBuf),
    Command(String),
    Consul(BuildParams),
}

impl BootstrapFrom {
    pub fn new(options: &Options, envoy_args: &Args, faults: &mut Vec<String>) -> Self {
        let mut build = |wanted| Self::Consul(recipe(wanted, options, faults));
        let flags = &options.bootstrap;
        let given = [
            ("--bootstrap", flags.bootstrap.clone().map(Self::File)),
            ("--bootstrap-command", flags.bootstrap_command.clone().map(Self::Command)),
            ("--proxy-id", flags.proxy_id.clone().map(Wanted::ProxyId).map(&mut build)),
            ("--sidecar-for", flags.sidecar_for.clone().map(Wanted::SidecarFor).map(&mut build)),
        ];
        let mut given = given.into_iter().filter_map(|(flag, from)| Some((flag, from?)));
        if let Some((flag, from)) = given.next() {
            for (other, _) in given {
                faults.push(format!("{flag} and {other} both name a bootstrap; keep one"));
            }
            return from;
        }
        if let Some(path) = &envoy_args.bootstrap {
            Self::File(path.clone())
        } else if let Some(id) = variable("CONNECT_PROXY_ID") {
            build(Wanted::ProxyId(id))
        } else if let Some(name) = variable("CONNECT_SIDECAR_FOR") {
            build(Wanted::SidecarFor(name))
        } else if let Some(path) = nomad::bootstrap() {
            Self::File(path)
        } else {
            let flags = "--bootstrap, --sidecar-for, --proxy-id or --bootstrap-command";
            faults.push(format!("there is no bootstrap; give {flags}"));
            Self::File(PathBuf::new())
        }
    }

    pub fn supplier(&self) -> Supplier {
        match self {
            Self::File(_) => Supplier::File,
            Self::Command(_) => Supplier::Command,
            Self::Consul(_) => Supplier::Consul,
        }
    }
}

fn recipe(wanted: Wanted, options: &Options, faults: &mut Vec<String>) -> BuildParams {
    let admin = options.bootstrap.admin_bind.to_socket_addrs().ok().and_then(Iterator::min);
    let admin = admin.filter(|admin| admin.port() != 0).unwrap_or_else(|| {
        let example = SocketAddr::from((Ipv4Addr::LOCALHOST, 19000));
        faults.push(format!("--admin-bind is not an address with a port; write it like {example}"));
        example
    });
    let wait = (options.tokens.recheck_interval * 30).min(MAX_WAIT);
    BuildParams { wanted, admin, grpc: default_grpc_address(), wait }
}
