//! Reads which token holds each registration, from the agent's data folder. No API shows that.
//!
//! The files are not a public format (Consul 1.8.7, `persistedService` in `agent/agent.go` and
//! `persistedCheck` in `agent/check.go`). The keeper never writes them, and reports a file that it
//! does not understand instead of guessing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{anyhow, bail};
use keeper_core::file::FileError;
use keeper_core::json::{self, JsonError};
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::consul::mark::{META_KEY, Mark};
use keeper_host::file;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Consul's limit (Consul 1.8.7, `metaMaxKeyPairs` in `agent/structs/structs.go`).
const MAX_META_KEYS: usize = 64;

const MAX_FILE: u64 = 4 * 1024 * 1024;
pub const OWN_TOKENS_FILE: &str = "acl-tokens.json";
/// The keys of [`OWN_TOKENS_FILE`].
const OWN_TOKENS: [&str; 7] = [
    "default",
    "agent",
    "agent_master",
    "agent_recovery",
    "replication",
    "config_file_service_registration",
    "dns",
];

/// What tells one service, or one check, from the agent's others.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: String,
    /// `None` stands for the default namespace.
    pub namespace: Option<String>,
}

/// The registrations that came through the agent's API.
#[derive(Default)]
pub struct Registrations {
    pub services: BTreeMap<Key, SavedService>,
    /// The checks of the node, and of services from the agent's configuration.
    pub other_checks: Vec<SavedCheck>,
    pub unreadable: Vec<Unreadable>,
}

/// A file or a folder that could not be read or understood.
pub struct Unreadable {
    /// The file's own name. A folder has none, since all registrations depend on it.
    pub file: Option<String>,
    pub cause: String,
}

/// One registered service.
#[derive(Clone)]
pub struct SavedService {
    pub key: Key,
    /// A sidecar goes by the name of its service.
    pub name: String,
    pub is_proxy: bool,
    pub mark: Option<Mark>,
    /// Whether `Meta` has as many keys as Consul allows, and no mark among them.
    pub has_full_meta: bool,
    pub has_tag_override: bool,
    /// `None` stands for the agent's default token.
    pub token: Option<Token>,
    pub checks: Vec<SavedCheck>,
    pub written: SystemTime,
    pub file: PathBuf,
}

/// One registered check.
#[derive(Clone)]
pub struct SavedCheck {
    pub key: Key,
    pub service_id: String,
    pub token: Option<Token>,
    pub written: SystemTime,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ServiceFile {
    token: String,
    service: ServiceBody,
}

/// A service, as the agent both saves and lists it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ServiceBody {
    #[serde(rename = "ID")]
    id: String,
    service: String,
    kind: Option<String>,
    namespace: Option<String>,
    meta: Option<BTreeMap<String, String>>,
    enable_tag_override: Option<bool>,
    proxy: Option<ProxyBody>,
}

#[derive(Deserialize)]
struct ProxyBody {
    #[serde(rename = "DestinationServiceName")]
    destination: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CheckFile {
    token: String,
    check: CheckBody,
}

#[derive(Deserialize)]
struct CheckBody {
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(rename = "ServiceID", default)]
    service_id: String,
    #[serde(rename = "Namespace")]
    namespace: Option<String>,
}

impl Key {
    pub fn new(id: String, namespace: Option<String>) -> Self {
        Self { id, namespace: namespace.filter(|name| !name.is_empty() && name != "default") }
    }

    /// Another ID in the same namespace.
    pub fn with_id(&self, id: impl Into<String>) -> Self {
        Self { id: id.into(), namespace: self.namespace.clone() }
    }
}

impl Registrations {
    pub fn read(data_dir: &Path) -> anyhow::Result<Self> {
        let name = data_dir.display();
        fs::read_dir(data_dir).map_err(|error| {
            anyhow!("cannot read {name}: {error}; run as root, or correct --consul-data-dir")
        })?;
        if !["node-id", "serf", "services"].iter().any(|entry| data_dir.join(entry).exists()) {
            bail!("{name} is not a Consul agent's data folder; correct --consul-data-dir");
        }
        let mut services = BTreeMap::new();
        let mut other_checks = Vec::new();
        let mut unreadable = read_all(&data_dir.join("services"), |saved, file, written| {
            let service = SavedService::new(saved, file, written);
            services.insert(service.key.clone(), service);
        });
        unreadable.extend(read_all(&data_dir.join("checks"), |saved: CheckFile, _, written| {
            let CheckBody { id, service_id, namespace } = saved.check;
            let key = Key::new(id, namespace);
            let token = Token::new(&saved.token);
            let service = services.get_mut(&key.with_id(&service_id));
            let checks = service.map_or(&mut other_checks, |service| &mut service.checks);
            checks.push(SavedCheck { key, service_id, token, written });
        }));
        Ok(Self { services, other_checks, unreadable })
    }

    pub fn checks(&self) -> impl Iterator<Item = &SavedCheck> {
        self.services.values().flat_map(|service| &service.checks).chain(&self.other_checks)
    }

    /// The token of each service and check, with repeats.
    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        let others = self.other_checks.iter().filter_map(|check| check.token.as_ref());
        self.services.values().flat_map(SavedService::tokens).chain(others)
    }
}

impl SavedService {
    fn new(
        ServiceFile { token, service }: ServiceFile,
        file: PathBuf,
        written: SystemTime,
    ) -> Self {
        let mark = service.meta.as_ref().and_then(|meta| meta.get(META_KEY));
        Self {
            key: service.key(),
            name: service.name(),
            is_proxy: service.is_proxy(),
            mark: mark.map(|value| Mark::from_value(value)),
            has_full_meta: mark.is_none()
                && service.meta.as_ref().is_some_and(|meta| meta.len() >= MAX_META_KEYS),
            has_tag_override: service.enable_tag_override == Some(true),
            token: Token::new(&token),
            checks: Vec::new(),
            written,
            file,
        }
    }

    /// The service's own token, and the tokens of its checks.
    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.token.iter().chain(self.checks.iter().filter_map(|check| check.token.as_ref()))
    }

    /// Whether nobody has registered the service again since its file was read.
    pub fn is_unchanged(&self) -> bool {
        modified(&self.file).is_ok_and(|written| written == self.written)
    }
}

impl ServiceBody {
    pub(super) fn key(&self) -> Key {
        Key::new(self.id.clone(), self.namespace.clone())
    }

    pub(super) fn name(&self) -> String {
        let destination = self.proxy.as_ref().and_then(|proxy| proxy.destination.as_ref());
        one_line(destination.filter(|name| !name.is_empty()).unwrap_or(&self.service))
    }

    pub(super) fn is_proxy(&self) -> bool {
        self.kind.as_ref().is_some_and(|kind| !kind.is_empty())
    }
}

/// The tokens that the agent was given through its API, where it saves them.
pub fn read_own_tokens(data_dir: &Path) -> anyhow::Result<Vec<Token>> {
    let path = data_dir.join(OWN_TOKENS_FILE);
    let saved = match file::read(&path, MAX_FILE) {
        Ok(bytes) => json::parse::<BTreeMap<String, String>>(&bytes),
        Err(FileError::Missing) => return Ok(Vec::new()),
        Err(error) => bail!("{} {error}", path.display()),
    };
    let saved =
        saved.map_err(|error| anyhow!("{} {error}; check that it is whole", path.display()))?;
    if saved.keys().any(|key| !OWN_TOKENS.contains(&key.as_str())) {
        bail!("{} {}; check that it is whole", path.display(), JsonError::OtherForm);
    }
    Ok(saved.values().filter_map(|secret| Token::new(secret)).collect())
}

fn modified(path: &Path) -> Result<SystemTime, FileError> {
    Ok(fs::metadata(path)?.modified()?)
}

/// Hands each file's content, path and time to `take`, and returns what could not be read.
fn read_all<T: DeserializeOwned>(
    folder: &Path,
    mut take: impl FnMut(T, PathBuf, SystemTime),
) -> Vec<Unreadable> {
    let listed =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut unreadable = Vec::new();
    let mut paths: Vec<_> = listed.unwrap_or_else(|error: io::Error| {
        // The agent makes the folder with its first file.
        if error.kind() != io::ErrorKind::NotFound {
            let cause = format!("{} {}", folder.display(), FileError::from(error));
            unreadable.push(Unreadable { file: None, cause });
        }
        Vec::new()
    });
    // A file is written under another name first, `state` holds the results of checks, and
    // `configs` holds the central defaults. None of these entries has a token of its own.
    paths.retain(|path| {
        path.extension().is_none_or(|ending| ending != "tmp")
            && !path.ends_with("state")
            && !path.ends_with("configs")
    });
    paths.sort_unstable_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    for path in paths {
        // The time is taken before the file is read, so that it is never later than the content.
        let read = modified(&path).and_then(|at| Ok((file::read(&path, MAX_FILE)?, at)));
        let cause = match read {
            // A power cut leaves such a file, and Consul skips it (Consul 1.8.7, `loadServices` in
            // `agent/agent.go`).
            Ok((bytes, _)) if bytes.iter().all(|byte| *byte == 0) => continue,
            Ok((bytes, written)) => match json::parse(&bytes) {
                Ok(content) => {
                    take(content, path, written);
                    continue;
                }
                Err(error) => format!("{error}; check that it is whole"),
            },
            // The service or the check has been deregistered meanwhile.
            Err(FileError::Missing) => continue,
            Err(error) => error.to_string(),
        };
        unreadable.push(Unreadable {
            file: path.file_name().map(|name| one_line(&name.to_string_lossy())),
            cause: format!("{} {cause}", one_line(&path.to_string_lossy())),
        });
    }
    unreadable
}
