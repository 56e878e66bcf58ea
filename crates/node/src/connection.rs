//! How the agents say that Consul's HTTP API is reached, put as Consul's own variables.

use std::net::{IpAddr, SocketAddr};

use keeper_host::env::Env;
use keeper_host::hcl::Block;
use keeper_host::sockets::tcp_tables;

use crate::options::ADDRESS;
use crate::processes::Process;

/// Each key of Nomad's `consul` block, and the variable that it wins over. Nomad's flag for a key,
/// where it has one, is `-consul-KEY` (Nomad 2.0.5, `command/agent/command.go`).
const NOMADS: [(&str, &str); 9] = [
    ("address", ADDRESS),
    ("ssl", "CONSUL_HTTP_SSL"),
    ("verify_ssl", "CONSUL_HTTP_SSL_VERIFY"),
    ("auth", "CONSUL_HTTP_AUTH"),
    ("tls_server_name", "CONSUL_TLS_SERVER_NAME"),
    ("ca_file", "CONSUL_CACERT"),
    ("ca_path", "CONSUL_CAPATH"),
    ("cert_file", "CONSUL_CLIENT_CERT"),
    ("key_file", "CONSUL_CLIENT_KEY"),
];

/// The way that Nomad takes, which is known to work.
pub fn of_nomad(nomad: &Process, settings: &Block, env: &Env) -> Env {
    let blocks = settings.default_consul();
    let variables = NOMADS.iter().filter_map(|(key, variable)| {
        let flag = nomad.flag(&format!("consul-{}", key.replace('_', "-"))).pop();
        // A flag with no value is followed by the next flag.
        let flag = flag
            .map(|value| if value.is_empty() || value.starts_with('-') { "true" } else { value });
        let configured = blocks.iter().rev().find_map(|block| block.get(key));
        let value = flag.or(configured).or(env.get(variable))?;
        let value = match *key {
            "address" => without_template(value)?,
            _ if is_file(key) => nomad.host_path(value).to_str()?.to_owned(),
            _ => value.to_owned(),
        };
        Some(((*variable).to_owned(), value))
    });
    Env::new(variables).or(&Env::new([(ADDRESS.into(), "127.0.0.1:8500".into())]))
}

/// The way that the Consul agent offers. Where it wants a certificate, its own will do.
pub fn of_consul(consul: &Process, settings: &Block) -> Env {
    let endpoint = |scheme: &str, usual: Option<u16>| {
        let flag = consul.flag(&format!("{scheme}-port")).pop();
        let port = flag.or(settings.get(&format!("ports.{scheme}")));
        let port = port.map_or(usual, |port| port.parse().ok())?;
        let hosts = settings.get(&format!("addresses.{scheme}"));
        let hosts = hosts.or(consul.flag("client").pop()).or(settings.get("client_addr"));
        let host = hosts.unwrap_or("127.0.0.1").split_whitespace().next()?;
        if let Some(path) = host.strip_prefix("unix://") {
            return Some(format!("unix://{}", consul.host_path(path).display()));
        }
        let address = host.parse().map(|ip| reachable(ip, port)).ok().or_else(|| listener(port))?;
        Some(format!("{scheme}://{address}"))
    };
    if let Some(plain) = endpoint("http", Some(8500)) {
        return Env::new([(ADDRESS.into(), plain)]);
    }
    let files = NOMADS.iter().filter(|(key, _)| is_file(key)).filter_map(|(key, variable)| {
        let mut places = ["tls.https.", "tls.defaults.", ""].into_iter();
        let path = places.find_map(|place| settings.get(&format!("{place}{key}")))?;
        Some(((*variable).to_owned(), consul.host_path(path).to_str()?.to_owned()))
    });
    Env::new(files.chain(endpoint("https", None).map(|address| (ADDRESS.into(), address))))
}

fn is_file(key: &str) -> bool {
    key.ends_with("_file") || key.ends_with("_path")
}

/// The agents take a template such as `{{ GetPrivateIP }}` for an address of this machine.
fn without_template(address: &str) -> Option<String> {
    let Some((scheme, rest)) = address.split_once("{{") else { return Some(address.into()) };
    Some(format!("{scheme}{}", listener(rest.rsplit_once(':')?.1.parse().ok()?)?))
}

/// Where something on this machine listens on `port`.
fn listener(port: u16) -> Option<SocketAddr> {
    let rows = tcp_tables(std::process::id())
        .ok()?
        .into_iter()
        .flat_map(|table| table.map_while(Result::ok));
    let mut listening = rows.filter(|row| row.listens && row.local.port() == port);
    Some(reachable(listening.next()?.local.ip(), port))
}

fn reachable(ip: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(if ip.is_unspecified() { [127, 0, 0, 1].into() } else { ip }, port)
}
