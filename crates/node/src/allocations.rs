//! Finds the keepers' sockets and the proxies' bootstraps in Nomad's data folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use keeper_core::bootstrap::{Bootstrap, MAX_SIZE, ParseError};
use keeper_core::file::FileError;
use keeper_core::proxy::socket_task;
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::file;

use crate::folder::{Folder, pinned};
use crate::inventory::{Problem, Unseen};
use crate::place::Place;
use crate::socket::KeeperSocket;

/// Where the unit's instances have their sockets.
const RUNTIME_FOLDER: &str = "/run/envoy-keeper";
/// No group has this many proxies. The limit keeps a task from flooding a command with sockets.
const MAX_SOCKETS: usize = 64;

/// A bootstrap that Nomad has written for a proxy's task.
#[derive(Clone)]
pub struct TaskBootstrap {
    pub task: String,
    pub proxy_id: String,
    pub token: Option<Token>,
    pub written: SystemTime,
}

/// The folder of Nomad's allocations.
pub struct Allocations(Folder);

/// The bootstraps of each allocation at the last look. One that has not changed is not parsed again.
#[derive(Default)]
pub struct Bootstraps(BTreeMap<String, Vec<TaskBootstrap>>);

impl Bootstraps {
    pub fn read(
        &mut self,
        all: &Allocations,
        ids: &[String],
        problems: &mut Vec<Problem>,
    ) -> BTreeMap<String, Vec<TaskBootstrap>> {
        let known = |id| self.0.get(id).map_or(&[][..], Vec::as_slice);
        self.0 =
            ids.iter().map(|id| (id.clone(), all.bootstraps(id, known(id), problems))).collect();
        self.0.clone()
    }

    pub fn have(&self, token: &Token) -> bool {
        self.0.values().flatten().any(|bootstrap| bootstrap.token.as_ref() == Some(token))
    }
}

impl Allocations {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Folder::open(folder).map(Self)
    }

    pub fn ids(&self) -> io::Result<Vec<String>> {
        self.0.names()
    }

    /// Whatever has a keeper's name in the allocation's `alloc/tmp`.
    pub fn sockets(&self, id: &str) -> Vec<KeeperSocket> {
        let shared = self.0.folder(id).and_then(|folder| folder.folder("alloc")?.folder("tmp"));
        let Ok(shared) = shared else { return Vec::new() };
        let socket =
            |task: &str, entry| KeeperSocket::new(Some(one_line(id)), one_line(task), entry);
        let mut names = match shared.names() {
            Ok(names) => names,
            Err(error) => return vec![socket("alloc/tmp", Err(error))],
        };
        names.retain(|name| socket_task(name).is_some());
        let opened = names
            .iter()
            .take(MAX_SOCKETS)
            .map(|name| socket(socket_task(name).unwrap_or(name), open_socket(&shared, name)));
        let too_many = (names.len() > MAX_SOCKETS).then(|| {
            socket("alloc/tmp", Err(io::Error::other("it has more than 64 keepers' sockets")))
        });
        opened.chain(too_many).collect()
    }

    fn bootstraps(
        &self,
        id: &str,
        known: &[TaskBootstrap],
        problems: &mut Vec<Problem>,
    ) -> Vec<TaskBootstrap> {
        let Ok(allocation) = self.0.folder(id) else { return Vec::new() };
        let read = |task: String| {
            let secrets = allocation.folder(&task).ok()?.folder("secrets").ok()?;
            let entry = secrets.entry("envoy_bootstrap.json").ok()?;
            let written = entry.metadata().ok().filter(|file| file.is_file())?.modified().ok()?;
            if let Some(same) =
                known.iter().find(|last| last.task == task && last.written == written)
            {
                return Some(same.clone());
            }
            let content = file::read(&pinned(&entry), MAX_SIZE).map_err(ParseError::from);
            let loaded = match content.and_then(|content| Bootstrap::parse(&content)) {
                Err(
                    error
                    @ (ParseError::PastLimit | ParseError::Unreadable(FileError::TooLarge(_))),
                ) => {
                    let place = Place { allocation: Some(one_line(id)), task: one_line(&task) };
                    let problem = Problem::new(
                        Unseen::Allocations,
                        format!("the bootstrap of {place} {error}"),
                    );
                    problems.push(Problem { id: Some(place.id()), ..problem });
                    return None;
                }
                parsed => parsed.ok()?,
            };
            // The time is taken after the file is read, so that it is never older than the content.
            let written = entry.metadata().ok()?.modified().ok()?;
            Some(TaskBootstrap {
                task,
                proxy_id: loaded.bootstrap.proxy.id.clone(),
                token: loaded.token,
                written,
            })
        };
        allocation.names().unwrap_or_default().into_iter().filter_map(read).collect()
    }
}

/// The sockets of the keepers that systemd runs.
pub fn unit_sockets() -> Vec<KeeperSocket> {
    let Ok(units) = Folder::open(Path::new(RUNTIME_FOLDER)) else { return Vec::new() };
    let socket = |instance: String| {
        let folder = Folder::open(&Path::new(RUNTIME_FOLDER).join(&instance)).ok()?;
        Some(KeeperSocket::new(
            None,
            one_line(&instance),
            open_socket(&folder, "envoy-keeper.sock"),
        ))
    };
    units.names().unwrap_or_default().into_iter().filter_map(socket).collect()
}

fn open_socket(folder: &Folder, name: &str) -> io::Result<File> {
    let entry = folder.entry(name)?;
    let metadata = entry.metadata()?;
    if !metadata.file_type().is_socket() || metadata.nlink() != 1 {
        return Err(io::Error::other("it is a link or a file, and not a keeper's socket"));
    }
    Ok(entry)
}
