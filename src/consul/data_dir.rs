//! Reads which token holds each registration, from the agent's data folder. No API shows that.
//!
//! The files are no public format. They are never written, and one that is not understood is an
//! error rather than a guess.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::registration::RESYNC_META_KEY;
use crate::model::file::FileError;
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::sys::file;

const MAX_FILE: u64 = 4 * 1024 * 1024;

/// The registrations that came through the agent's API.
#[derive(Default)]
pub struct Registrations {
    pub services: Vec<SavedService>,
    pub checks: Vec<SavedCheck>,
    /// The agent's own tokens, where it keeps them there.
    pub agent_tokens: Vec<Token>,
    /// Each file that could not be read or understood, and why.
    pub unreadable: Vec<String>,
}

/// One registered service.
pub struct SavedService {
    pub id: String,
    /// A sidecar goes by the name of its service.
    pub name: String,
    pub is_proxy: bool,
    pub namespace: Option<String>,
    /// Whether Nomad has been asked to register it again.
    pub is_marked: bool,
    /// `None` stands for the agent's default token.
    pub token: Option<Token>,
}

/// One registered check.
pub struct SavedCheck {
    pub id: String,
    pub service_id: String,
    pub token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ServiceFile {
    token: String,
    service: ServiceBody,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ServiceBody {
    #[serde(rename = "ID")]
    id: String,
    service: String,
    kind: Option<String>,
    namespace: Option<String>,
    meta: Option<BTreeMap<String, String>>,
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
}

impl Registrations {
    pub fn read(data_dir: &Path) -> Result<Self, String> {
        let name = data_dir.display();
        fs::read_dir(data_dir).map_err(|error| format!("{name} {}", FileError::from(error)))?;
        if !["node-id", "serf", "services"].iter().any(|entry| data_dir.join(entry).exists()) {
            return Err(format!(
                "{name} is not a Consul agent's data folder; correct --consul-data-dir"
            ));
        }
        let mut unreadable = Vec::new();
        let services = read_all(&data_dir.join("services"), &mut unreadable)
            .into_iter()
            .map(SavedService::new);
        let checks = read_all(&data_dir.join("checks"), &mut unreadable).into_iter();
        let checks = checks.map(|CheckFile { token, check }| SavedCheck {
            id: check.id,
            service_id: check.service_id,
            token: Token::new(&token),
        });
        let own = file::read(&data_dir.join("acl-tokens.json"), MAX_FILE).unwrap_or_default();
        let own: BTreeMap<String, String> = serde_json::from_slice(&own).unwrap_or_default();
        let agent_tokens = own.values().filter_map(|secret| Token::new(secret)).collect();
        Ok(Self {
            services: services.collect(),
            checks: checks.collect(),
            agent_tokens,
            unreadable,
        })
    }

    pub fn service(&self, id: &str) -> Option<&SavedService> {
        self.services.iter().find(|service| service.id == id)
    }
}

impl SavedService {
    fn new(ServiceFile { token, service }: ServiceFile) -> Self {
        let destination = service.proxy.and_then(|proxy| proxy.destination);
        Self {
            id: service.id,
            name: one_line(&destination.filter(|name| !name.is_empty()).unwrap_or(service.service)),
            is_proxy: service.kind.is_some_and(|kind| !kind.is_empty()),
            namespace: service.namespace.filter(|name| !name.is_empty() && name != "default"),
            is_marked: service.meta.is_some_and(|meta| meta.contains_key(RESYNC_META_KEY)),
            token: Token::new(&token),
        }
    }
}

fn read_all<T: DeserializeOwned>(folder: &Path, unreadable: &mut Vec<String>) -> Vec<T> {
    let listed =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listed.unwrap_or_else(|error: io::Error| {
        // The agent makes the folder with its first file.
        if error.kind() != io::ErrorKind::NotFound {
            unreadable.push(format!("{} {}", folder.display(), FileError::from(error)));
        }
        Vec::new()
    });
    // A file is written under another name first, `state` holds the results of checks, and
    // `configs` the central defaults. None of them has a token of its own.
    paths.retain(|path| {
        path.extension().is_none_or(|ending| ending != "tmp")
            && !path.ends_with("state")
            && !path.ends_with("configs")
    });
    paths.sort();
    let mut found = Vec::new();
    for path in paths {
        let name = one_line(&path.to_string_lossy());
        match file::read(&path, MAX_FILE).map(|bytes| serde_json::from_slice(&bytes)) {
            Ok(Ok(content)) => found.push(content),
            Ok(Err(_)) => unreadable.push(format!("{name} is not in a form that the keeper knows")),
            // It has been deregistered meanwhile.
            Err(FileError::Missing) => {}
            Err(error) => unreadable.push(format!("{name} {error}")),
        }
    }
    found
}
