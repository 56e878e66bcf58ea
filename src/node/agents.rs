//! The running Nomad and Consul agents, and every text that each can have taken a token from.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use secrecy::{ExposeSecret, SecretString};

use super::folder::pinned;
use super::processes::{Process, TICK, environment};
use super::settings::{values, without_comments, without_escapes};
use crate::model::file::FileError;
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::sys::file::{self, changed_at};
use crate::sys::root::Root;

const MAX_FILE: u64 = 16 * 1024 * 1024;
const ENVIRONMENT: &str = "its environment";
const ARGUMENTS: &str = "its arguments";

/// A running agent.
#[derive(Clone)]
pub struct Agent {
    pub pid: u32,
    pub began: SystemTime,
    pub sources: Vec<ConfigText>,
    /// Each source that could not be read, and why.
    pub unreadable: Vec<String>,
}

/// An agent's arguments, its environment, or one of its files or folders.
#[derive(Clone)]
pub struct ConfigText {
    pub name: String,
    pub text: SecretString,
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
    /// Whether the agent is in this network namespace. An agent in another one counts as another
    /// node's.
    pub is_local: bool,
    pub alloc_dir: Option<PathBuf>,
}

#[derive(Clone)]
pub struct NomadToken {
    pub token: Token,
    /// The name of the [`ConfigText`] that has this token.
    pub source: String,
}

impl NomadToken {
    pub fn is_in_environment(&self) -> bool {
        self.source == ENVIRONMENT
    }
}

impl Agent {
    /// Reads a Consul agent's sources. `made` is when the agent made its data folder, which may lie
    /// inside its configuration folder.
    pub fn consul(process: &Process, made: Option<SystemTime>) -> Option<Self> {
        let mut reader = Reader::new(process)?;
        reader.own_change = made;
        // With a format named, Consul reads the files of a folder whatever their ending.
        reader.takes_any_file = !process.flag("config-format").is_empty();
        for path in [process.flag("config-file"), process.flag("config-dir")].concat() {
            reader.add(path);
        }
        Some(reader.agent)
    }

    /// Adds a file that the agent keeps up to date itself, if it has one.
    pub fn add_own_file(&mut self, path: &Path) {
        let name = one_line(&path.to_string_lossy());
        match file::read(path, MAX_FILE) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes).into_owned().into();
                self.sources.push(ConfigText { name, text, changed: None });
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
            let secrets = paths.iter().flat_map(|path| values(source.text.expose_secret(), path));
            found.extend(secrets.filter_map(|secret| Some((&*source.name, Token::new(&secret)?))));
        }
        found.retain(|(_, token)| !token.expose().contains('\\'));
        found.dedup();
        found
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

impl Nomad {
    pub fn read(process: &Process) -> Option<Self> {
        let mut reader = Reader::new(process)?;
        let env = environment(&process.variables().unwrap_or_default());
        let files = reader.agent.sources.len();
        process.flag("config").into_iter().for_each(|path| reader.add(path));
        let setting = |path: &str| -> Vec<(String, String)> {
            let found = reader.agent.sources[files..].iter().flat_map(|source| {
                let found = values(source.text.expose_secret(), path).into_iter();
                found.filter(|value| !value.is_empty()).map(|value| (value, source.name.clone()))
            });
            found.collect()
        };
        let is_client = setting("client.enabled").pop().is_some_and(|(value, _)| value == "true")
            || !process.flag("client").is_empty();
        let alloc_dir = process.flag("alloc-dir").pop().map(PathBuf::from);
        let alloc_dir =
            alloc_dir.or(setting("client.alloc_dir").pop().map(|(path, _)| path.into()));
        let has_clusters = setting("consul.name").iter().any(|(name, _)| name != "default");
        let configured = setting("consul.token");

        // Each source of a token below overrides the sources before it.
        let from_env = |secret: &str| (secret.to_owned(), ENVIRONMENT.to_owned());
        let mut found = Vec::from_iter(env.get("CONSUL_HTTP_TOKEN").map(from_env));
        if let Some(path) = env.get("CONSUL_HTTP_TOKEN_FILE") {
            reader.add(path);
            let text = reader.agent.sources.last().filter(|source| source.name == path);
            found.extend(text.map(|source| from_env(source.text.expose_secret().trim())));
        }
        found.extend(env.get("CONSUL_HTTP_TOKEN_default").map(from_env));
        found.extend(configured);
        found.extend(
            process.flag("consul-token").pop().map(|secret| (secret.into(), ARGUMENTS.into())),
        );
        if has_clusters {
            let of_clusters = env.starting_with("CONSUL_HTTP_TOKEN_").map(from_env);
            found.extend(of_clusters.filter(|(value, _)| !value.starts_with('/')));
        } else {
            found = Vec::from_iter(found.pop());
        }
        let tokens = found.into_iter().filter_map(|(secret, source)| {
            Some(NomadToken { token: Token::new(&secret)?, source })
        });
        let is_local = process.shares_network();
        let environment_token = env.get("CONSUL_HTTP_TOKEN").and_then(Token::new);
        Some(Self {
            tokens: tokens.collect(),
            environment_token,
            is_client,
            is_local,
            alloc_dir,
            agent: reader.agent,
        })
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
            self.environment_token.as_ref() == Some(token) && !own.is_in_environment();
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
}

impl<'a> Reader<'a> {
    fn new(process: &'a Process) -> Option<Self> {
        let (pid, began) = (process.pid, process.began()?);
        let mut agent = Agent { pid, began, sources: Vec::new(), unreadable: Vec::new() };
        let fixed = |name: &str, strings: &[String]| ConfigText {
            name: name.into(),
            text: strings.join("\n").into(),
            changed: None,
        };
        agent.sources.push(fixed(ARGUMENTS, &process.arguments));
        match process.variables() {
            Ok(variables) => agent.sources.push(fixed(ENVIRONMENT, &variables)),
            Err(error) => {
                agent
                    .unreadable
                    .push(format!("{ENVIRONMENT} cannot be read: {error}; run as root"));
            }
        }
        Some(Self { process, agent, own_change: None, takes_any_file: false })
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
        let (name, mut names) = (one_line(&path.to_string_lossy()), Vec::new());
        let mut read = || -> Result<ConfigText, FileError> {
            let (opened, mut text) = (self.root().locate(path)?, String::new());
            let mut read_until = self.agent.began;
            if opened.metadata()?.is_dir() {
                for entry in fs::read_dir(pinned(&opened))? {
                    names.push(PathBuf::from(entry?.file_name()));
                }
                read_until = read_until.max(self.own_change.unwrap_or(read_until));
            } else {
                let bytes = file::read(&pinned(&opened), MAX_FILE)?;
                text = without_comments(&String::from_utf8_lossy(&bytes));
                // The text as it stands is kept too, since a backslash need not begin an escape.
                let plain = without_escapes(&text);
                if plain != text {
                    text = format!("{text}\n{plain}");
                }
            }
            let changed = changed_at(&opened.metadata()?).max(self.root().last_change(path)?);
            let changed = (changed > read_until + 2 * TICK).then_some(changed);
            Ok(ConfigText { name: name.clone(), text: text.into(), changed })
        };
        match read() {
            Ok(source) => self.agent.sources.push(source),
            Err(error) => self.agent.unreadable.push(format!("{name} {error}")),
        }
        names.sort();
        names
    }

    /// Links lead where they do for the agent, also in a container.
    fn root(&self) -> Root {
        Root::Of(self.process.pid)
    }
}
