//! How to reach Consul: from flags, from Consul's own variables, and from the bootstrap.
//!
//! Where the signs differ, TLS wins: a token must never go out in clear text by mistake.

use std::path::PathBuf;

use anyhow::bail;
use keeper_core::address::Address;
use keeper_core::bootstrap::{Bootstrap, Security};
use keeper_core::supervisor::settings::BootstrapKind;
use keeper_core::tls::{ClientCertificate, DataSource, Identity, Target, Tls, Trust};

use super::address::SchemeAddress;
use super::error::ConfigError;
use super::nomad;
use super::options::{ConsulOptions, Options};
use crate::consul::client::HttpConfig;
use crate::env::Env;
use crate::tls::UnsupportedCheck;

/// How to reach Consul's gRPC port.
pub struct GrpcConfig {
    /// The addresses from flags or variables. If there are none, the bootstrap's are used.
    addresses: Vec<SchemeAddress>,
    /// Whether the keeper stands in for a bare Envoy, on that Envoy's bootstrap and addresses.
    ///
    /// Envoy reads none of Consul's variables, so a job may have set them for another program.
    /// The variables then only fill in what the bootstrap leaves open.
    follows_envoy: bool,
    flags: TlsOptions,
    flags_or_variables: TlsOptions,
    env: Env,
}

/// The TLS settings that do not come from the bootstrap.
pub struct TlsOptions {
    pub grpc_ca: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub name: Option<String>,
    pub identity: Option<Identity>,
}

impl TlsOptions {
    fn parse(Options { consul, grpc, .. }: &Options, env: &Env) -> Self {
        Self {
            grpc_ca: path(&grpc.grpc_ca_file, &["CONSUL_GRPC_CACERT", "CONSUL_GRPC_CAPATH"], env),
            ca: ca(consul, env),
            name: server_name(consul, env),
            identity: identity(consul, env).ok().flatten(),
        }
    }
}

impl GrpcConfig {
    pub(super) fn parse(
        options: &Options,
        bootstrap: BootstrapKind,
        env: &Env,
        errors: &mut Vec<ConfigError>,
    ) -> Self {
        let mut given: Vec<_> =
            options.grpc.grpc_addr.iter().map(|text| ("--grpc-addr", text.as_str())).collect();
        // Under `raw_exec` the variable is the node's own, and names a port that the task cannot reach.
        if given.is_empty() && bootstrap == BootstrapKind::Agent {
            given.extend(env.get("CONSUL_GRPC_ADDR").map(|text| ("CONSUL_GRPC_ADDR", text)));
        }
        Self {
            follows_envoy: given.is_empty() && is_envoys_own(options, bootstrap),
            addresses: given
                .into_iter()
                .filter_map(|(origin, text)| address(origin, text, env, errors))
                .collect(),
            flags: TlsOptions::parse(options, &Env::default()),
            flags_or_variables: TlsOptions::parse(options, env),
            env: env.clone(),
        }
    }

    /// The TLS settings that are surely meant for the keeper, and that win over the bootstrap's.
    pub fn own_options(&self) -> &TlsOptions {
        if self.follows_envoy { &self.flags } else { &self.flags_or_variables }
    }

    /// Where an Envoy on the bootstrap `own` reaches Consul, and where `newest` would.
    pub fn targets(&self, own: &Bootstrap, newest: &Bootstrap) -> Vec<Target> {
        let mut targets = self.targets_of(own);
        let newest = self.targets_of(newest);
        if newest.iter().all(|target| target.tls.is_some()) {
            // The operator has moved to TLS, so newer tokens must not go to the old plain port.
            targets.retain(|target| target.tls.is_some());
        }
        for target in newest {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        targets
    }

    fn targets_of(&self, bootstrap: &Bootstrap) -> Vec<Target> {
        let addresses = if self.has_addresses() {
            self.addresses.clone()
        } else {
            let resolved =
                bootstrap.consul.iter().map(|address| nomad::resolve_socket(address, &self.env));
            resolved.map(|address| SchemeAddress { address, tls: None }).collect()
        };
        // `--ca-file` alone may be meant for HTTP, so it does not turn on TLS for a plain bootstrap.
        let asks_for_tls = bootstrap.security != Security::Plain
            || self.has_own_ca()
            || self.flags_or_variables.ca.is_some() && self.has_addresses();
        let target = |SchemeAddress { address, tls }| Target {
            tls: tls.unwrap_or(asks_for_tls).then(|| self.tls(&address, &bootstrap.security)),
            address,
        };
        addresses.into_iter().map(target).collect()
    }

    /// The bootstrap's settings, with whatever the options put in their place.
    fn tls(&self, address: &Address, security: &Security) -> Tls {
        let has_checks = matches!(security, Security::Tls { tls, .. } if matches!(tls.trust, Trust::Bootstrap(_)));
        let TlsOptions { grpc_ca, ca, name, .. } =
            if has_checks { self.own_options() } else { &self.flags_or_variables };
        let trust = trust_in(grpc_ca.clone().or(ca.clone()));
        let by_options = Tls::named(trust, name.as_deref().unwrap_or(address.host()));
        let Security::Tls { tls: given, auto_host_sni } = security else {
            return self.with_client_certificate(by_options);
        };
        let mut tls = Tls::clone(given);
        // `--ca-file` may be meant for HTTP, so the bootstrap's own checks come before it.
        let trusts_by_options = grpc_ca.is_some() || ca.is_some() && !has_checks;
        if trusts_by_options {
            tls.trust = by_options.trust;
            tls.name = by_options.name;
        } else {
            // Envoy does not check the host, and agents' certificates rarely carry their address.
            tls.name.clone_from(name);
        }
        let has_no_sni = tls.sni.is_none() && (trusts_by_options || self.has_addresses());
        if name.is_some() || *auto_host_sni || has_no_sni {
            tls.sni = by_options.sni;
        }
        self.with_client_certificate(tls)
    }

    /// The keeper's own client certificate comes first, then the bootstrap's, then the variables'.
    fn with_client_certificate(&self, tls: Tls) -> Tls {
        let own = &self.own_options().identity;
        let any = &self.flags_or_variables.identity;
        let client = match (own.clone(), tls.client, any.clone()) {
            (Some(own), ..) => ClientCertificate::Pem(own),
            (None, bootstraps @ ClientCertificate::Pem(_), _) | (None, bootstraps, None) => {
                bootstraps
            }
            (None, _, Some(identity)) => ClientCertificate::IfReadable(identity),
        };
        Tls { client, ..tls }
    }

    /// Fails if the keeper cannot reach and check Consul as this bootstrap would have Envoy do.
    pub fn check(&self, bootstrap: &Bootstrap) -> anyhow::Result<()> {
        if self.follows_envoy && bootstrap.has_own_resolvers {
            bail!(
                "the bootstrap lists name servers for Consul's address, and the keeper asks only \
                 the system's; give an address that needs neither in --grpc-addr"
            );
        }
        for tls in self.targets_of(bootstrap).into_iter().filter_map(|target| target.tls) {
            if let Trust::Unsupported(setting) = tls.trust {
                bail!(UnsupportedCheck(setting));
            }
        }
        Ok(())
    }

    /// Why Consul may take an Envoy on this bootstrap and not the keeper. Only a connection can tell.
    pub fn doubt(&self, bootstrap: &Bootstrap) -> Option<String> {
        let tls = self.targets_of(bootstrap).into_iter().find_map(|target| target.tls)?;
        let is_by_variable = self.own_options().grpc_ca.is_none() && self.follows_envoy;
        match tls.client {
            _ if is_by_variable && bootstrap.security == Security::Plain => Some(
                "the bootstrap has no TLS, but CONSUL_GRPC_CACERT or CONSUL_GRPC_CAPATH makes the \
                 keeper use it; unset that variable if Consul's port is plain"
                    .into(),
            ),
            ClientCertificate::Unsupported(remedy) => {
                Some(format!("Consul may want a client certificate, and {remedy}"))
            }
            _ => None,
        }
    }

    pub fn has_addresses(&self) -> bool {
        !self.addresses.is_empty()
    }

    pub fn has_own_ca(&self) -> bool {
        self.flags_or_variables.grpc_ca.is_some()
    }
}

/// Whether the bootstrap is the one that Envoy's arguments or Nomad give, as after a swap of the image.
pub(super) fn is_envoys_own(options: &Options, bootstrap: BootstrapKind) -> bool {
    bootstrap == BootstrapKind::File && options.bootstrap.source().is_none()
}

/// The HTTP address where no option gives one. The usual one is guessed only if one is needed.
pub fn default_http(allocation_socket: Option<PathBuf>, is_needed: bool) -> Option<Address> {
    let local = is_needed.then(|| Address::Tcp { host: "127.0.0.1".into(), port: 8500 });
    allocation_socket.map(Address::Unix).or(local)
}

pub fn parse_http(
    options: &ConsulOptions,
    default: Option<Address>,
    env: &Env,
    errors: &mut Vec<ConfigError>,
) -> Option<HttpConfig> {
    let identity = identity(options, env).map_err(|error| errors.push(error)).ok().flatten();
    let SchemeAddress { address, tls } = match (&options.http_addr, env.get("CONSUL_HTTP_ADDR")) {
        (Some(text), _) => address("--http-addr", text, env, errors)?,
        (None, Some(text)) => address("CONSUL_HTTP_ADDR", text, env, errors)?,
        (None, None) => SchemeAddress { address: default?, tls: None },
    };
    let name = server_name(options, env).unwrap_or_else(|| address.host().into());
    let client = identity.map_or(ClientCertificate::None, ClientCertificate::Pem);
    let mut secure = Tls { client, ..Tls::named(trust_in(ca(options, env)), &name) };
    let is_off =
        |name, words: &[&str]| env.get(name).map(|value| words.contains(&&*value.to_lowercase()));
    if is_off("CONSUL_HTTP_SSL_VERIFY", &["0", "f", "false"]) == Some(true) {
        secure.trust = Trust::Anyone;
    }
    // Only a clear "no" leaves TLS off, so that a misspelt value cannot expose the token.
    let asks_for_tls = is_off("CONSUL_HTTP_SSL", &["0", "f", "false", "no", "off"]) == Some(false);
    Some(HttpConfig {
        target: Target { address, tls: (tls == Some(true) || asks_for_tls).then_some(secure) },
        basic_auth: env.get("CONSUL_HTTP_AUTH").map(Into::into),
        namespace: text(&options.namespace, "CONSUL_NAMESPACE", env),
        partition: text(&options.partition, "CONSUL_PARTITION", env),
    })
}

fn trust_in(ca: Option<PathBuf>) -> Trust {
    ca.map_or(Trust::System, Trust::Path)
}

fn address(
    origin: &'static str,
    text: &str,
    env: &Env,
    errors: &mut Vec<ConfigError>,
) -> Option<SchemeAddress> {
    let parsed =
        text.parse().map_err(|problem| errors.push(ConfigError::BadValue(origin, problem)));
    let SchemeAddress { address, tls } = parsed.ok()?;
    Some(SchemeAddress { address: nomad::resolve_socket(&address, env), tls })
}

fn ca(options: &ConsulOptions, env: &Env) -> Option<PathBuf> {
    path(&options.ca_file, &["CONSUL_CACERT", "CONSUL_CAPATH"], env)
}

fn server_name(options: &ConsulOptions, env: &Env) -> Option<String> {
    text(&options.tls_server_name, "CONSUL_TLS_SERVER_NAME", env)
}

fn identity(options: &ConsulOptions, env: &Env) -> Result<Option<Identity>, ConfigError> {
    let certificate = path(&options.client_cert, &["CONSUL_CLIENT_CERT"], env);
    match (certificate, path(&options.client_key, &["CONSUL_CLIENT_KEY"], env)) {
        (Some(certificate), Some(key)) => Ok(Some(Identity {
            certificate: DataSource::File(certificate),
            key: DataSource::File(key),
        })),
        (None, None) => Ok(None),
        _ if options.client_cert.is_none() && options.client_key.is_none() => {
            Err(ConfigError::Unpaired("CONSUL_CLIENT_CERT", "CONSUL_CLIENT_KEY"))
        }
        _ => Err(ConfigError::Unpaired("--client-cert", "--client-key")),
    }
}

fn path(flag: &Option<PathBuf>, variables: &[&str], env: &Env) -> Option<PathBuf> {
    flag.clone().or_else(|| variables.iter().find_map(|name| env.get(name)).map(PathBuf::from))
}

fn text(flag: &Option<String>, variable: &str, env: &Env) -> Option<String> {
    flag.clone().or_else(|| env.get(variable).map(str::to_owned))
}
