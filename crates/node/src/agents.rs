//! The running Nomad and Consul agents, and every text that each can have taken a token from.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use keeper_core::file::FileError;
use keeper_core::text::{self, one_line};
use keeper_core::token::Token;
use keeper_host::env::Env;
use keeper_host::file::{self, changed_at};
use keeper_host::hcl::Block;
use keeper_host::root::Root;
use secrecy::{ExposeSecret, SecretString};

use crate::connection;
use crate::folder::pinned;
use crate::origin::Origin;
use crate::processes::{Process, TICK, environment};
use crate::unit::NomadUnit;

/// The limits on all the files of one agent together.
const MAX_SIZE: u64 = 4 * 1024 * 1024;
const MAX_SETTINGS: usize = 100_000;
const PAST_LIMIT: &str =
    "takes the agent's files past 4 MiB or 100,000 settings in all; remove what it does not need";
const ENVIRONMENT: &str = "its environment";
const ARGUMENTS: &str = "its arguments";
const DEFAULT_TOKEN: &str = "Consul's default token";

/// A running agent.
#[derive(Clone)]
pub struct Agent {
    pub pid: u32,
    pub began: SystemTime,
    pub sources: Vec<ConfigText>,
    /// The settings of all its files.
    pub settings: Block,
    /// Each source that could not be read, and why.
    pub unreadable: Vec<String>,
}

/// An agent's arguments, its environment, or one of its files or folders.
#[derive(Clone)]
pub struct ConfigText {
    pub name: String,
    /// All that the source says, to search for a token. Of a file, that is its keys and values.
    pub text: SecretString,
    pub settings: Block,
    /// When the source changed, if that was after the agent had read it.
    pub changed: Option<SystemTime>,
}

/// A Nomad agent.
#[derive(Clone)]
pub struct Nomad {
    pub agent: Agent,
    /// The agent's token for each Consul cluster.
    pub tokens: Vec<NomadToken>,
    /// The token in the agent's `CONSUL_HTTP_TOKEN`, which any other source overrides.
    pub environment_token: Option<Token>,
    pub is_client: bool,
    pub is_server: bool,
    /// Whether the agent is in this network namespace. An agent in another one counts as another
    /// node's.
    pub is_local: bool,
    pub is_the_hosts: bool,
    pub is_dev: bool,
    pub has_clusters: bool,
    pub data_dir: Option<PathBuf>,
    pub alloc_dir: Option<PathBuf>,
    /// The file that the client keeps its state in.
    pub state: Option<PathBuf>,
    /// The file that has its token, unless that came from a variable or a flag.
    pub token_file: Option<PathBuf>,
    /// How it reaches Consul, as Consul's variables.
    pub connection: Env,
}

#[derive(Clone)]
pub struct NomadToken {
    pub token: Token,
    pub origin: Origin,
    /// The name of the [`ConfigText`] that has this token.
    pub source: String,
}

impl Agent {
    /// Reads a Consul agent's sources. `made` is when the agent made its data folder, which may lie
    /// inside its configuration folder.
    pub fn consul(process: &Process, made: Option<SystemTime>) -> Option<Self> {
        let mut reader = Reader::new(process, process.variables())?;
        reader.own_change = made;
        // With a format named, Consul reads the files of a folder whatever their ending
        // (Consul 1.8.7, `shouldParseFile` in `agent/config/builder.go`).
        reader.takes_any_file = !process.flag("config-format").is_empty();
        for path in [process.flag("config-file"), process.flag("config-dir")].concat() {
            reader.add(path);
        }
        for fragment in process.flag("hcl") {
            reader.agent.settings.extend(Block::parse(fragment).unwrap_or_default());
        }
        Some(reader.agent)
    }

    /// Adds a file that the agent keeps up to date itself, if it has one.
    pub fn add_own_file(&mut self, path: &Path) {
        let name = one_line(&path.to_string_lossy());
        match file::read(path, MAX_SIZE) {
            Ok(bytes) => {
                self.sources.push(ConfigText::plain(&name, &text::decode(&bytes)));
            }
            Err(FileError::Missing) => {}
            Err(error) => self.unreadable.push(format!("{name} {error}")),
        }
    }

    /// The tokens of the services and the checks in Consul's configuration, each with its file.
    pub fn registration_tokens(&self) -> Vec<(&str, Token)> {
        let of_service = ["token", "check.token", "checks.token", "connect.sidecar_service.token"];
        let paths = of_service.map(|path| [format!("service.{path}"), format!("services.{path}")]);
        let paths = [paths.concat(), vec!["check.token".into(), "checks.token".into()]].concat();
        let mut found = Vec::new();
        for source in &self.sources {
            let secrets = paths.iter().flat_map(|path| source.settings.values(path));
            found.extend(secrets.filter_map(|secret| Some((&*source.name, Token::new(secret)?))));
        }
        found.dedup();
        found
    }

    /// Whether Consul's configuration gives it the token with which it writes its node.
    pub fn has_agent_token(&self) -> bool {
        let is_set = |key| self.settings.values(key).pop().is_some_and(|last| !last.is_empty());
        is_set("acl.tokens.agent")
            || is_set("acl_agent_token")
            || self.settings.is_on("auto_config.enabled")
    }

    /// The first source in which `text` stands.
    pub fn source_with(&self, text: &str) -> Option<&ConfigText> {
        self.sources.iter().find(|source| source.text.expose_secret().contains(text))
    }

    /// Whether all of a value in some source is `token`, and not only a part.
    pub fn has_value(&self, token: &Token) -> bool {
        let separates = |next: char| next.is_whitespace() || "\"'\\".contains(next);
        let texts = self.sources.iter().map(|source| source.text.expose_secret());
        texts.flat_map(|text| text.split(separates)).any(|word| {
            word.strip_suffix(token.expose())
                .is_some_and(|start| start.is_empty() || start.ends_with('='))
        })
    }
}

impl ConfigText {
    pub fn plain(name: &str, text: &str) -> Self {
        Self { name: name.into(), text: text.into(), settings: Block::default(), changed: None }
    }
}

impl Nomad {
    pub fn read(process: &Process) -> Option<Self> {
        Self::read_with(process, process.variables())
    }

    /// The client that `unit` would start, if this machine has its configuration.
    pub fn stopped(unit: &NomadUnit) -> Option<Self> {
        let process = Process { pid: std::process::id(), arguments: unit.arguments() };
        Self::read_with(&process, Ok(unit.variables())).filter(|nomad| nomad.is_client)
    }

    fn read_with(process: &Process, variables: io::Result<Vec<String>>) -> Option<Self> {
        let env = environment(variables.as_deref().unwrap_or_default());
        let mut reader = Reader::new(process, variables)?;
        process.flag("config").into_iter().for_each(|path| reader.add(path));
        let has_clusters =
            reader.agent.settings.values("consul.name").iter().any(|name| *name != "default");
        let tokens = reader.nomads_tokens(&env, has_clusters);
        let agent = reader.agent;
        let is_given = |flag| !process.flag(flag).is_empty();
        let folder = |flag, key| {
            Some(process.host_path(process.flag(flag).pop().or(agent.settings.get(key))?))
        };
        let data_dir = folder("data-dir", "data_dir");
        let state = folder("state-dir", "client.state_dir").map(|folder| folder.join("state.db"));
        let token_file =
            tokens.first().map(|own| &own.source).filter(|source| Path::new(source).is_absolute());
        Some(Self {
            token_file: token_file.map(|source| process.host_path(source)),
            environment_token: env.get("CONSUL_HTTP_TOKEN").and_then(Token::new),
            is_client: agent.settings.is_on("client.enabled")
                || is_given("client")
                || is_given("dev"),
            is_server: agent.settings.is_on("server.enabled") || is_given("server"),
            is_local: process.shares_network(),
            is_the_hosts: process.is_the_hosts(),
            is_dev: is_given("dev") || is_given("dev-connect"),
            has_clusters,
            alloc_dir: folder("alloc-dir", "client.alloc_dir"),
            state: state.or(data_dir.as_deref().map(Self::state_in)),
            data_dir,
            connection: connection::of_nomad(process, &agent.settings, &env),
            tokens,
            agent,
        })
    }

    /// The file in a data folder that the client keeps open.
    pub fn state_in(data_dir: &Path) -> PathBuf {
        data_dir.join("client/state.db")
    }

    /// Whether all of Nomad's sources were read, and none has a token.
    pub fn has_no_token(&self) -> bool {
        self.agent.unreadable.is_empty()
            && self.tokens.iter().all(|own| own.origin == Origin::ConsulsDefault)
    }

    /// Whether no token was found, and one may be in a source that could not be read.
    pub fn is_token_unread(&self) -> bool {
        self.tokens.is_empty() && !self.agent.unreadable.is_empty()
    }

    /// Notes the token that Consul uses for a Nomad that has none.
    pub fn set_default(&mut self, token: Option<&Token>) {
        let origin = Origin::ConsulsDefault;
        let source = DEFAULT_TOKEN.into();
        self.tokens =
            Vec::from_iter(token.map(|token| NomadToken { token: token.clone(), origin, source }));
    }

    /// A file that may have given Nomad another token than the one that the file holds now.
    pub fn changed_token_file(&self) -> Option<&str> {
        let holds = |source: &&ConfigText| {
            self.tokens.iter().any(|own| source.text.expose_secret().contains(own.token.expose()))
        };
        let mut holders = self.agent.sources.iter().filter(holds);
        holders.next().filter(|source| source.changed.is_some()).map(|source| &*source.name)
    }

    /// The source that wins over the environment, if the environment has `token`. Writing the next
    /// token to Nomad's environment file would then change nothing.
    pub fn overrides(&self, token: &Token) -> Option<&str> {
        let [own] = &self.tokens[..] else { return None };
        let is_overridden =
            self.environment_token.as_ref() == Some(token) && own.origin != Origin::Variable;
        is_overridden.then_some(&own.source)
    }

    pub fn runs_on(&self, token: &Token) -> bool {
        self.tokens.iter().any(|own| own.token == *token)
    }

    /// Nomad's token, if it has just one. Of several tokens some are for another cluster, and must
    /// not go to this Consul.
    pub fn token(&self) -> Option<&Token> {
        match &self.tokens[..] {
            [only] => Some(&only.token),
            _ => None,
        }
    }
}

/// Reads an agent's files as that agent sees them.
struct Reader<'a> {
    process: &'a Process,
    agent: Agent,
    /// A change to a folder up to this time was the agent's own.
    own_change: Option<SystemTime>,
    takes_any_file: bool,
    /// What has been added so far.
    size: u64,
    settings: usize,
}

impl<'a> Reader<'a> {
    fn new(process: &'a Process, variables: io::Result<Vec<String>>) -> Option<Self> {
        let mut agent = Agent {
            pid: process.pid,
            began: process.began()?,
            sources: vec![ConfigText::plain(ARGUMENTS, &process.arguments.join("\n"))],
            settings: Block::default(),
            unreadable: Vec::new(),
        };
        match variables {
            Ok(variables) => {
                agent.sources.push(ConfigText::plain(ENVIRONMENT, &variables.join("\n")));
            }
            Err(error) => {
                agent
                    .unreadable
                    .push(format!("{ENVIRONMENT} cannot be read: {error}; run as root"));
            }
        }
        Some(Self { process, agent, own_change: None, takes_any_file: false, size: 0, settings: 0 })
    }

    /// Nomad's token for the default cluster, and then those for any others.
    fn nomads_tokens(&mut self, env: &Env, has_clusters: bool) -> Vec<NomadToken> {
        let own = |secret: &str, origin, source: &str| {
            Some(NomadToken { token: Token::new(secret.trim())?, origin, source: source.into() })
        };
        let variable = |name, origin| own(env.get(name)?, origin, ENVIRONMENT);
        let file = env.get("CONSUL_HTTP_TOKEN_FILE").and_then(|path| {
            let (source, _) = self.read(&self.process.absolute(Path::new(path)))?;
            let token = own(source.text.expose_secret(), Origin::TokenFile, &source.name);
            self.agent.sources.push(source);
            token
        });
        let configured = self.agent.sources.iter().rev().find_map(|source| {
            let blocks = source.settings.default_consul();
            own(
                blocks.iter().rev().find_map(|block| block.get("token"))?,
                Origin::Settings,
                &source.name,
            )
        });
        let flag = self.process.flag("consul-token").pop();
        // Each of these wins over those after it.
        let default = (flag.and_then(|secret| own(secret, Origin::Settings, ARGUMENTS)))
            .or(configured)
            .or(variable("CONSUL_HTTP_TOKEN_default", Origin::Settings))
            .or(file)
            .or(variable("CONSUL_HTTP_TOKEN", Origin::Variable));
        let mut tokens = Vec::from_iter(default);
        if has_clusters {
            for source in &self.agent.sources {
                let blocks = source.settings.blocks("consul").into_iter();
                let others =
                    blocks.filter(|block| block.get("name").is_some_and(|name| name != "default"));
                tokens.extend(
                    others.filter_map(|block| {
                        own(block.get("token")?, Origin::Settings, &source.name)
                    }),
                );
            }
            let secrets =
                env.starting_with("CONSUL_HTTP_TOKEN_").filter(|value| !value.starts_with('/'));
            tokens.extend(secrets.filter_map(|secret| own(secret, Origin::Settings, ENVIRONMENT)));
        }
        tokens
    }

    /// Adds a file, or a folder and the files in it.
    fn add(&mut self, path: &str) {
        let path = self.process.absolute(Path::new(path));
        let names = self.add_one(&path);
        for name in names {
            let inner = path.join(name);
            let is_read = self.takes_any_file
                || inner.extension().is_some_and(|ending| ending == "hcl" || ending == "json");
            let metadata = self.root().locate(&inner).and_then(|file| file.metadata());
            if is_read && !metadata.is_ok_and(|metadata| metadata.is_dir()) {
                self.add_one(&inner);
            }
        }
    }

    /// Adds one source, and returns its entries if it is a folder. A folder is a source too, since
    /// a file may have been taken out of it.
    fn add_one(&mut self, path: &Path) -> Vec<PathBuf> {
        let Some((mut source, names)) = self.read(path) else { return Vec::new() };
        let parsed = Block::parse(source.text.expose_secret());
        let size = self.size + source.text.expose_secret().len() as u64;
        let settings = self.settings + parsed.as_ref().map_or(0, Block::count);
        if size > MAX_SIZE || settings > MAX_SETTINGS {
            self.agent.unreadable.push(format!("{} {PAST_LIMIT}", source.name));
            return names;
        }
        self.size = size;
        self.settings = settings;
        match parsed {
            Ok(settings) => {
                source.text = settings.words().join("\n").into();
                self.agent.settings.extend(settings.clone());
                source.settings = settings;
            }
            Err(error) => {
                self.agent.unreadable.push(format!("{} {error}; correct it", source.name));
            }
        }
        self.agent.sources.push(source);
        names
    }

    fn read(&mut self, path: &Path) -> Option<(ConfigText, Vec<PathBuf>)> {
        let name = one_line(&path.to_string_lossy());
        let mut names = Vec::new();
        let mut read = || -> Result<ConfigText, FileError> {
            let opened = self.root().locate(path)?;
            let mut bytes = Vec::new();
            let mut read_until = self.agent.began;
            if opened.metadata()?.is_dir() {
                for entry in fs::read_dir(pinned(&opened))? {
                    names.push(PathBuf::from(entry?.file_name()));
                }
                read_until = read_until.max(self.own_change.unwrap_or(read_until));
            } else {
                bytes = file::read(&pinned(&opened), MAX_SIZE)?;
            }
            let changed = changed_at(&opened.metadata()?).max(self.root().last_change(path)?);
            let changed = (changed > read_until + 2 * TICK).then_some(changed);
            Ok(ConfigText { changed, ..ConfigText::plain(&name, &text::decode(&bytes)) })
        };
        let source =
            read().map_err(|error| self.agent.unreadable.push(format!("{name} {error}"))).ok()?;
        names.sort();
        Some((source, names))
    }

    /// Links lead where they do for the agent, also in a container.
    fn root(&self) -> Root {
        Root::Of(self.process.pid)
    }
}
