//! How to reach Consul: from flags, from Consul's own variables, and from the bootstrap.

use std::path::PathBuf;

use super::variable;
use crate::cli::options::ConsulOptions;
use crate::config::nomad;
use crate::consul::Consul;
use crate::model::address::{Address, Endpoint};
use crate::model::bootstrap::{Bootstrap, Security};
use crate::net::tls::{Identity, Tls, Trust, server_name};
use crate::supervisor::settings::Supplier;
use crate::xds::upstream::Target;

pub struct Grpc {
    /// Where there are none, the bootstrap's count.
    endpoints: Vec<Endpoint>,
    grpc_ca: Option<PathBuf>,
    ca: Option<PathBuf>,
    name: Option<String>,
    identity: Option<Identity>,
}

impl Grpc {
    pub fn targets(&self, bootstrap: &Bootstrap) -> Vec<Target> {
        let own =
            bootstrap.consul.iter().map(|address| Endpoint { address: address.clone(), tls: None });
        let endpoints =
            if self.endpoints.is_empty() { own.collect() } else { self.endpoints.clone() };
        // Where the scheme does not say, any sign of TLS decides: a token must not go out in clear
        // by mistake. `--ca-file` alone may be meant for HTTP, so it leaves the bootstrap's word be.
        let signs = bootstrap.security != Security::Plain
            || self.grpc_ca.is_some()
            || self.ca.is_some() && !self.endpoints.is_empty();
        let target = |Endpoint { address, tls }| Target {
            tls: tls.unwrap_or(signs).then(|| self.tls(&address, &bootstrap.security)),
            address,
        };
        endpoints.into_iter().map(target).collect()
    }

    fn tls(&self, address: &Address, security: &Security) -> Tls {
        match (&self.grpc_ca, security) {
            // Envoy checks no name here, and agents' certificates rarely carry their address.
            (None, Security::Tls(trust)) => Tls {
                trust: trust.clone(),
                name: self.name.clone(),
                identity: self.identity.clone(),
            },
            _ => self.named_tls(address, self.grpc_ca.as_ref().or(self.ca.as_ref())),
        }
    }

    fn named_tls(&self, address: &Address, ca: Option<&PathBuf>) -> Tls {
        Tls {
            trust: ca.cloned().map_or(Trust::System, Trust::Path),
            name: Some(self.name.clone().unwrap_or_else(|| address.host().to_owned())),
            identity: self.identity.clone(),
        }
    }

    pub fn fault(&self, bootstrap: &Bootstrap) -> Option<String> {
        let lost =
            bootstrap.security == Security::Custom && self.grpc_ca.is_none() && self.ca.is_none();
        lost.then(|| {
            "the bootstrap checks Consul's certificate in a way that the keeper cannot repeat; \
             give --grpc-ca-file and --tls-server-name"
                .into()
        })
    }
}

pub fn default_grpc_address() -> Address {
    Address::Tcp { host: "127.0.0.1".into(), port: 8502 }
}

pub fn connections(
    options: &ConsulOptions,
    supplier: Supplier,
    needs_http: bool,
    faults: &mut Vec<String>,
) -> (Grpc, Option<Consul>) {
    let path = |flag: &Option<PathBuf>, names: &[&str]| {
        flag.clone().or_else(|| names.iter().find_map(|name| variable(name)).map(PathBuf::from))
    };
    let certificate = path(&options.client_cert, &["CONSUL_CLIENT_CERT"]);
    let key = path(&options.client_key, &["CONSUL_CLIENT_KEY"]);
    if certificate.is_some() != key.is_some() {
        faults.push("--client-cert and --client-key go together; give the other too".into());
    }
    // Under `raw_exec` the variable is the node's own, and names a port that the task cannot reach.
    let inherited = variable("CONSUL_GRPC_ADDR")
        .filter(|_| options.grpc_addr.is_empty() && supplier == Supplier::Consul);
    let grpc = Grpc {
        endpoints: (options.grpc_addr.iter().map(|text| ("--grpc-addr", text)))
            .chain(inherited.iter().map(|text| ("CONSUL_GRPC_ADDR", text)))
            .filter_map(|(origin, text)| endpoint(origin, text, faults))
            .collect(),
        grpc_ca: path(&options.grpc_ca_file, &["CONSUL_GRPC_CACERT", "CONSUL_GRPC_CAPATH"]),
        ca: path(&options.ca_file, &["CONSUL_CACERT", "CONSUL_CAPATH"]),
        name: options.tls_server_name.clone().or_else(|| variable("CONSUL_TLS_SERVER_NAME")),
        identity: certificate.zip(key).map(|(certificate, key)| Identity { certificate, key }),
    };
    check_tls(&grpc, faults);

    let given = (options.http_addr.clone().map(|text| ("--http-addr", text)))
        .or_else(|| Some(("CONSUL_HTTP_ADDR", variable("CONSUL_HTTP_ADDR")?)));
    let http = match (given, nomad::http_socket()) {
        (Some((origin, text)), _) => endpoint(origin, &text, faults),
        (None, Some(socket)) => Some(Endpoint { address: Address::Unix(socket), tls: None }),
        (None, None) => endpoint("the default", "127.0.0.1:8500", faults).filter(|_| needs_http),
    };
    let consul = http.map(|Endpoint { address, tls }| {
        let mut secure = grpc.named_tls(&address, grpc.ca.as_ref());
        if switch("CONSUL_HTTP_SSL_VERIFY") == Some(false) {
            secure.trust = Trust::Anyone;
        }
        Consul {
            tls: (tls == Some(true) || asks_for_tls()).then_some(secure),
            basic_auth: variable("CONSUL_HTTP_AUTH").map(Into::into),
            namespace: options.namespace.clone().or_else(|| variable("CONSUL_NAMESPACE")),
            partition: options.partition.clone().or_else(|| variable("CONSUL_PARTITION")),
            address,
        }
    });
    (grpc, consul)
}

fn endpoint(origin: &str, text: &str, faults: &mut Vec<String>) -> Option<Endpoint> {
    let mut endpoint: Endpoint =
        text.parse().inspect_err(|fault| faults.push(format!("{origin} {fault}"))).ok()?;
    if let Address::Unix(path) = &mut endpoint.address {
        *path = nomad::resolve_socket(path);
    }
    Some(endpoint)
}

/// Only a clear "no" leaves TLS off, so that a misspelt value cannot expose the token.
fn asks_for_tls() -> bool {
    let off = |value: &str| matches!(value, "0" | "f" | "false" | "no" | "off");
    variable("CONSUL_HTTP_SSL").is_some_and(|value| !off(&value.to_lowercase()))
}

/// A boolean as Go reads one.
fn switch(name: &str) -> Option<bool> {
    match variable(name)?.to_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// Files that are absent or empty may yet be written, so only the others can be at fault.
fn check_tls(grpc: &Grpc, faults: &mut Vec<String>) {
    let written = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() > 0);
    let mut check = |flag, trust, identity| {
        faults.extend(
            Tls { trust, name: None, identity }.config().err().map(|it| format!("{flag}: {it}")),
        );
    };
    for (flag, ca) in [("--ca-file", &grpc.ca), ("--grpc-ca-file", &grpc.grpc_ca)] {
        if let Some(ca) = ca.clone().filter(written) {
            check(flag, Trust::Path(ca), None);
        }
    }
    if let Some(identity) =
        grpc.identity.clone().filter(|it| written(&it.certificate) && written(&it.key))
    {
        check("--client-cert", Trust::Anyone, Some(identity));
    }
    if let Some(Err(fault)) = grpc.name.as_deref().map(server_name) {
        faults.push(format!("--tls-server-name {fault}; correct it"));
    }
}
