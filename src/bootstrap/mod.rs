//! Gets a bootstrap from its source: a file, a command or the agent. `doctor` does the same.

mod agent;
mod build;
mod proxy_config;
mod stats;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::time::Duration;

use keeper_core::address::Address;
use keeper_core::bootstrap::overlay::Overlay;
use keeper_core::bootstrap::{BootstrapError, LoadedBootstrap, MAX_SIZE, QueryCursor};
use keeper_core::grpc::StreamError;
use keeper_core::policy::BOOTSTRAP_COMMAND_TIMEOUT;
use keeper_core::proxy::Gateway;
use keeper_core::token::{Token, sanitize};
use keeper_host::blocking::ThreadPool;
use keeper_host::config::Config;
use keeper_host::config::bootstrap::{AgentBootstrap, BootstrapConfig, BootstrapFile};
use keeper_host::config::envoy_args::config_yaml_error;
use keeper_host::consul::client::Consul;
use keeper_host::env::Env;
use keeper_host::{dial, file};

use self::agent::proxy;
use self::build::{BuildParams, GrpcPort, build};
use crate::process::children::{self, ExitStatus, Reaper};

const DEFAULT_GRPC_PORT: u16 = 8502;

/// A source of bootstraps.
pub struct Loader {
    source: BootstrapConfig,
    overlay: Overlay,
    reaper: Reaper,
    env: Env,
    gateway: Option<Gateway>,
    /// How long one blocking query waits.
    wait: Duration,
    has_grpc_ca: bool,
    /// Where a built bootstrap says that Consul is, once the port is known.
    grpc_port: RefCell<Option<GrpcPort>>,
    has_grpc_addresses: bool,
}

/// Reads a bootstrap from its file. The call blocks.
pub fn read_file(
    source: &BootstrapFile,
    overlay: &Overlay,
) -> Result<LoadedBootstrap, BootstrapError> {
    let content = file::read(&source.path, MAX_SIZE);
    source.parse(content, overlay).map_err(|error| source.explain(&error))
}

/// Reads the bootstrap that Envoy's `--config-yaml` holds.
pub fn read_config_yaml(overlay: &Overlay) -> Result<LoadedBootstrap, BootstrapError> {
    overlay.alone().map_err(|error| BootstrapError::Invalid(config_yaml_error(&error)))
}

impl Loader {
    pub fn new(source: &BootstrapConfig, config: &Config, reaper: Reaper) -> Self {
        // Addresses that the options give replace the bootstrap's, so the agent need not be asked.
        let grpc_port = config.grpc.has_addresses().then(default_grpc_port);
        Self {
            source: source.clone(),
            overlay: config.envoy_args.overlay.clone(),
            reaper,
            env: config.env.clone(),
            gateway: config.settings.gateway,
            wait: config.settings.poll_interval() * 30,
            has_grpc_ca: config.grpc.has_own_ca(),
            grpc_port: grpc_port.into(),
            has_grpc_addresses: config.grpc.has_addresses(),
        }
    }

    /// With `after`, the agent answers only once the registration has changed.
    pub async fn load(
        &self,
        token: Option<&Token>,
        after: Option<QueryCursor>,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        match &self.source {
            BootstrapConfig::File(file) => read_file(file, &self.overlay),
            BootstrapConfig::ConfigYaml => read_config_yaml(&self.overlay),
            BootstrapConfig::Command(script) => self.run_command(script, token).await,
            BootstrapConfig::Agent(agent) => self.build(agent, token, after).await,
        }
    }

    async fn run_command(
        &self,
        script: &str,
        token: Option<&Token>,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        static PARSERS: ThreadPool = ThreadPool::new(1);
        let invalid = |what| BootstrapError::Invalid(format!("--bootstrap-command {what}"));
        let mut command = children::command("/bin/sh");
        command.args(["-c", script]).env_remove("NOTIFY_SOCKET");
        if let Some(token) = token {
            // Consul's tools would prefer the file to the variable (Consul 1.8.7, `api/api.go`).
            command.env("CONSUL_HTTP_TOKEN", token.expose()).env_remove("CONSUL_HTTP_TOKEN_FILE");
        }
        let output = self.reaper.output(command, None, BOOTSTRAP_COMMAND_TIMEOUT).await;
        let output = output.map_err(|error| invalid(format!("did not finish: {error}")))?;
        if output.exit != ExitStatus::Code(0) {
            let what = format!("{}: {}", output.exit, sanitize(&output.stderr, token));
            // The shell's own "Permission denied" comes with status 126.
            let refusal = StreamError::from_acl_message(&format!("--bootstrap-command {what}"))
                .filter(|_| output.exit != ExitStatus::Code(126));
            return Err(refusal.map_or_else(|| invalid(what), BootstrapError::Unauthorized));
        }
        let overlay = self.overlay.clone();
        let parsed =
            PARSERS.run(BOOTSTRAP_COMMAND_TIMEOUT, move || overlay.apply(&output.stdout)).await;
        let parsed = parsed.map_err(|error| BootstrapError::Transient(error.to_string()))?;
        let mut loaded =
            parsed.map_err(|error| invalid(format!("printed a bootstrap that {error}")))?;
        // If the command prints the token that it was given, that is no new token.
        loaded.token.take_if(|printed| Some(&*printed) == token);
        Ok(loaded)
    }

    async fn build(
        &self,
        agent: &AgentBootstrap,
        token: Option<&Token>,
        after: Option<QueryCursor>,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        let consul = Consul::new(agent.http.clone());
        if after.is_none() && !self.has_grpc_addresses {
            // The query starts afresh, perhaps because the agent has restarted on other ports.
            self.grpc_port.take();
        }
        let (registered, cursor) = proxy(&consul, &agent.selector, token, after, self.wait).await?;
        let admin =
            dial::resolve(&agent.admin).await.ok().and_then(|found| found.into_iter().next());
        let admin = admin.ok_or_else(|| {
            BootstrapError::Invalid("--admin-bind cannot be resolved; give an IP".into())
        })?;
        let grpc = self.grpc_port(&consul, token).await?;
        let params = BuildParams {
            admin,
            grpc,
            gateway: self.gateway,
            env: &self.env,
            overlay: &self.overlay,
        };
        let built = build(registered, &params);
        let built = built.map_err(|error| BootstrapError::Invalid(format!("{error:#}")))?;
        Ok(LoadedBootstrap { cursor, ..built })
    }

    /// Asks the agent for its gRPC port, unless the port is known.
    async fn grpc_port(
        &self,
        consul: &Consul,
        token: Option<&Token>,
    ) -> Result<GrpcPort, BootstrapError> {
        if let Some(known) = self.grpc_port.borrow().clone() {
            return Ok(known);
        }
        let agent = match consul.agent_config(token).await {
            // A service identity may not ask.
            Err(error) if error.has_status(403) => Default::default(),
            agent => agent?,
        };
        let port = |number: i32| u16::try_from(number).ok().filter(|port| *port != 0);
        let (port, tls) = match (port(agent.grpc_port), port(agent.grpc_tls_port)) {
            (None, Some(secure)) => (secure, true),
            (Some(_), Some(secure)) if self.has_grpc_ca => (secure, true),
            (plain, _) => (plain.unwrap_or(DEFAULT_GRPC_PORT), false),
        };
        let mut hosts = Vec::new();
        // The token must not cross the network in clear text, unless it does for HTTP already.
        if let Address::Tcp { host, .. } = consul.address()
            && (tls || !consul.uses_tls())
        {
            hosts.push(host.clone());
        }
        hosts.push(Ipv4Addr::LOCALHOST.to_string());
        hosts.dedup();
        let addresses = hosts.into_iter().map(|host| Address::Tcp { host, port }).collect();
        Ok(self.grpc_port.borrow_mut().insert(GrpcPort { addresses, tls }).clone())
    }
}

fn default_grpc_port() -> GrpcPort {
    let address = Address::Tcp { host: Ipv4Addr::LOCALHOST.to_string(), port: DEFAULT_GRPC_PORT };
    GrpcPort { addresses: vec![address], tls: false }
}
