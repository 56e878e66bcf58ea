//! What a `node` command is told: by its own options, or else by the settings of the node's unit.

use std::path::{Path, PathBuf};

use keeper_core::text::without_secrets;
use keeper_core::token::Token;
use keeper_host::config::consul::{default_http, parse_http};
use keeper_host::config::error::ConfigError;
use keeper_host::config::options::ConsulOptions;
use keeper_host::config::sources::environment_token;
use keeper_host::consul::client::Consul;
use keeper_host::env::Env;
use keeper_host::file::read_tokens;

use crate::cli::NodeOptions;
use crate::processes::{self, Process, environment};
use crate::unit::read_env;

const UNITS_FILE: &str = "/etc/envoy-keeper-node.env";
pub const ADDRESS: &str = "CONSUL_HTTP_ADDR";
const TOKEN_FILE: &str = "CONSUL_HTTP_TOKEN_FILE";
/// The options that the unit can set, each with the variable that stands for it here. With one name
/// for each, a command's own variable always wins over the unit's.
const SHARED: [(&str, &str); 11] = [
    ("nomad-data-dir", "ENVOY_KEEPER_NOMAD_DATA_DIR"),
    ("nomad-alloc-dir", "ENVOY_KEEPER_NOMAD_ALLOC_DIR"),
    ("consul-data-dir", "ENVOY_KEEPER_CONSUL_DATA_DIR"),
    ("token-file", TOKEN_FILE),
    ("http-addr", ADDRESS),
    ("ca-file", "CONSUL_CACERT"),
    ("client-cert", "CONSUL_CLIENT_CERT"),
    ("client-key", "CONSUL_CLIENT_KEY"),
    ("tls-server-name", "CONSUL_TLS_SERVER_NAME"),
    ("namespace", "CONSUL_NAMESPACE"),
    ("partition", "CONSUL_PARTITION"),
];

/// Whatever is `None` here is taken from the agents.
pub struct Options {
    pub nomad_data_dir: Option<PathBuf>,
    pub nomad_alloc_dir: Option<PathBuf>,
    pub consul_data_dir: Option<PathBuf>,
    /// The file with the command's own token.
    pub token_file: Option<PathBuf>,
    /// The token in `CONSUL_HTTP_TOKEN`, which counts only where there is no file.
    pub token: Option<Token>,
    /// The token file that `node watch` is told to follow.
    pub watched_file: Option<PathBuf>,
    /// The pid of a `node watch` other than this process.
    pub watch_pid: Option<u32>,
    consul: ConsulOptions,
    env: Env,
}

impl Options {
    pub fn parse(given: NodeOptions, own: &Env) -> Result<Self, Vec<ConfigError>> {
        let address = given.consul.http_addr.as_deref().or(own.get(ADDRESS));
        let watch = find_watch(address);
        let file = shared(&read_env(UNITS_FILE).map_err(|error| vec![error])?, None);
        let unit =
            watch.as_ref().map(|(_, settings)| settings.clone()).unwrap_or_default().or(&file);
        let env = own.or(&unit);

        let mut errors = Vec::new();
        parse_http(&given.consul, default_http(None, true), &env, &mut errors);
        let token_file = given.token_file.or(own.get(TOKEN_FILE).map(PathBuf::from));
        let watched_file = unit.get(TOKEN_FILE).map(PathBuf::from);
        let variables = if watched_file.is_some() { own } else { &env };
        let token = token_file.is_none().then(|| environment_token(variables));
        let token = token.and_then(|read| read.map_err(|error| errors.push(error)).ok()?);
        let folder = |given: Option<PathBuf>, name| given.or(unit.get(name).map(PathBuf::from));
        let options = Self {
            nomad_data_dir: folder(given.nomad_data_dir, "ENVOY_KEEPER_NOMAD_DATA_DIR"),
            nomad_alloc_dir: folder(given.nomad_alloc_dir, "ENVOY_KEEPER_NOMAD_ALLOC_DIR"),
            consul_data_dir: folder(given.consul_data_dir, "ENVOY_KEEPER_CONSUL_DATA_DIR"),
            token_file,
            token,
            watched_file,
            watch_pid: watch.map(|(pid, _)| pid),
            consul: given.consul,
            env,
        };
        if errors.is_empty() { Ok(options) } else { Err(errors) }
    }

    /// Says why the command's own token file gives no token.
    pub fn bad_token_file(&self) -> Option<String> {
        let path = self.token_file.as_ref()?;
        let cause = read_tokens(path).err()?;
        Some(format!("--token-file {} {cause}", without_secrets(&path.to_string_lossy())))
    }

    pub fn address(&self) -> Option<&str> {
        self.consul.http_addr.as_deref().or(self.env.get(ADDRESS))
    }

    /// The Consul agent. `found` is how the agents say that it is reached, which counts unless the
    /// options name another address.
    pub fn consul(&self, found: &Env) -> Result<Consul, Vec<ConfigError>> {
        let is_the_same = may_be_same(self.address(), found.get(ADDRESS));
        let env = if is_the_same { self.env.or(found) } else { self.env.clone() };
        let mut errors = Vec::new();
        let http = parse_http(&self.consul, default_http(None, true), &env, &mut errors);
        http.filter(|_| errors.is_empty()).map(Consul::new).ok_or(errors)
    }
}

/// Whether two addresses are the same but for their schemes, or one is not given.
pub fn may_be_same(one: Option<&str>, other: Option<&str>) -> bool {
    one.zip(other).is_none_or(|(one, other)| one.rsplit("://").next() == other.rsplit("://").next())
}

/// The `node watch` that runs for the Consul agent at `address`, and its settings. Those include
/// what a drop-in gives it.
fn find_watch(address: Option<&str>) -> Option<(u32, Env)> {
    let is_watch = |process: &Process| {
        process.arguments.get(1..3).is_some_and(|words| words == ["node", "watch"])
            && process.pid != std::process::id()
            && process.runs_the_keeper()
            && process.is_the_hosts()
    };
    let watches = processes::all().ok()?.into_iter().filter(is_watch).filter_map(|watch| {
        Some((watch.pid, shared(&environment(&watch.variables().ok()?), Some(&watch))))
    });
    watches.into_iter().find(|(_, settings)| may_be_same(address, settings.get(ADDRESS)))
}

/// The settings in `env`, and in the flags of `watch`, under the names in [`SHARED`].
fn shared(env: &Env, watch: Option<&Process>) -> Env {
    let settings = SHARED.iter().filter_map(|(flag, variable)| {
        let keepers = format!("ENVOY_KEEPER_{}", flag.to_uppercase().replace('-', "_"));
        let given = watch.and_then(|watch| watch.flag(flag).pop());
        let value = given.or(env.get(&keepers)).or(env.get(variable))?;
        let is_path = ["-dir", "-file", "-cert", "-key"].iter().any(|end| flag.ends_with(end));
        let value = match watch {
            Some(watch) if is_path => watch.absolute(Path::new(value)).to_str()?.to_owned(),
            _ => value.to_owned(),
        };
        Some(((*variable).to_owned(), value))
    });
    Env::new(settings).or(env)
}
