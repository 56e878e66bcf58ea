//! Looks at the node, and changes nothing. All that the `node` commands decide rests on what this
//! file reads.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::agents::{Agent, Nomad};
use super::allocations::{Allocations, unit_sockets};
use super::inventory::{Inventory, Problem, Subject};
use super::keepers::Keeper;
use super::lookups::Lookups;
use super::processes::{self, Process, Tasks};
use super::requests::until;
use super::socket::KeeperSocket;
use crate::consul::client::Consul;
use crate::consul::data_dir::{OWN_TOKENS_FILE, Registrations, read_own_tokens};
use crate::model::consul::ConsulError;
use crate::model::token::Token;
use crate::sys::blocking::ThreadPool;

/// How long Consul may take over all the requests of one look.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(5);
const VERSION_TIMEOUT: Duration = Duration::from_secs(20);
/// A file in Nomad's data folder that the client keeps open.
const STATE: &str = "client/state.db";

/// Where this machine's Nomad and Consul agent are.
#[derive(Clone)]
pub struct Node {
    pub nomad_data_dir: PathBuf,
    pub nomad_alloc_dir: Option<PathBuf>,
    pub consul_data_dir: Option<PathBuf>,
    pub consul: Consul,
}

/// Takes inventories, and remembers between them what is slow to learn or cannot be seen twice.
pub struct Observer {
    pub node: Node,
    /// The token that Nomad is expected to start on next.
    pub next_token: Option<Token>,
    lookups: Lookups,
    /// Where the agent last said that its data folder is.
    consul_data_dir: Option<PathBuf>,
    /// The Nomad client as it was first seen. The client's files may since have been rewritten for
    /// its next start.
    client: Option<Nomad>,
    nomads_tokens: Vec<Token>,
}

impl Observer {
    pub fn new(node: Node) -> Self {
        Self {
            node,
            next_token: None,
            lookups: Lookups::default(),
            consul_data_dir: None,
            client: None,
            nomads_tokens: Vec::new(),
        }
    }

    /// Looks at the agents, the registrations and their tokens, but not at the proxies. Consul is
    /// also asked about the `named` tokens.
    pub async fn look_at_registrations(
        &mut self,
        token: Option<&Token>,
        named: &[Token],
    ) -> Inventory {
        let (mut inventory, processes) = self.begin(token);
        let deadline = Instant::now() + CONSUL_TIMEOUT;
        self.read_registrations(&mut inventory, named, &processes, deadline).await;
        inventory
    }

    /// Looks at everything. Consul is also asked about the `named` tokens, and the first of them
    /// stands in if there is no `token`.
    pub async fn look(&mut self, token: Option<&Token>, named: &[Token]) -> Inventory {
        let (mut inventory, processes) = self.begin(token.or(named.first()));
        let (sockets, deadline) = (self.sockets(&mut inventory), Instant::now() + CONSUL_TIMEOUT);
        let (keepers, ()) = tokio::join!(Keeper::ask_all(sockets), async {
            self.read_listing(&mut inventory, deadline).await;
            self.read_registrations(&mut inventory, named, &processes, deadline).await;
        });
        inventory.keepers = keepers;
        inventory.tasks = Tasks::among(&processes);
        if let Ok((allocations, ids)) = open_allocations(&inventory.alloc_dir) {
            let read = |id: String| (id.clone(), allocations.bootstraps(&id));
            inventory.allocations = ids.into_iter().map(read).collect();
        }
        inventory
    }

    /// The pid of the Nomad client. The call is cheap while the client that was last seen still
    /// runs.
    pub fn client_pid(&mut self) -> Option<u32> {
        let known = self.client.as_ref().and_then(|client| Process::read(client.agent.pid));
        if !known.is_some_and(|process| process.is_agent_of("nomad")) {
            self.find_nomads(&processes::all().unwrap_or_default());
        }
        self.client.as_ref().map(|client| client.agent.pid)
    }

    pub fn client(&self) -> Option<&Nomad> {
        self.client.as_ref()
    }

    pub fn is_dead(&self, token: &Token) -> bool {
        self.lookups.is_dead(token)
    }

    /// The version that the client's own program prints. Any task can call itself Nomad. So the
    /// program is run only if its process has the client's state open, and only as that process's
    /// user.
    pub async fn nomad_version(&self) -> Option<[u32; 3]> {
        static RUNNERS: ThreadPool = ThreadPool::new(1);
        let process = Process::read(self.client.as_ref()?.agent.pid);
        let process =
            process.filter(|process| process.has_open(&self.node.nomad_data_dir.join(STATE)))?;
        let owner = fs::metadata(process.path("exe").parent()?).ok()?;
        let mut command = Command::new(process.path("exe"));
        command.arg("version").env_clear().uid(owner.uid()).gid(owner.gid());
        let output = RUNNERS.run(VERSION_TIMEOUT, move || command.output()).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text.strip_prefix("Nomad v")?.split(|next: char| !next.is_ascii_digit());
        let mut number = || numbers.next()?.parse().ok();
        Some([number()?, number()?, number()?])
    }

    /// The keepers' sockets. If Nomad's allocations cannot be read, `inventory` gets a problem.
    pub fn sockets(&self, inventory: &mut Inventory) -> Vec<KeeperSocket> {
        let mut sockets = unit_sockets();
        match open_allocations(&inventory.alloc_dir) {
            Ok((all, ids)) => sockets.extend(ids.iter().flat_map(|id| all.sockets(id))),
            Err(problem) => inventory.problems.push(problem),
        }
        sockets
    }

    fn begin(&mut self, token: Option<&Token>) -> (Inventory, Vec<Process>) {
        let mut problems = Vec::new();
        let processes = processes::all().unwrap_or_else(|error| {
            problems.push(permanent(
                Subject::Processes,
                format!("cannot read /proc: {error}; mount it"),
            ));
            Vec::new()
        });
        let other_nomads = self.find_nomads(&processes);
        let data_dir = &self.node.nomad_data_dir;
        let configured = self.client.as_ref().and_then(|client| client.alloc_dir.clone());
        let alloc_dir = self.node.nomad_alloc_dir.clone().or(configured);
        let mut entries = fs::read_dir(data_dir).into_iter().flatten().flatten();
        let inventory = Inventory {
            taken: Some(SystemTime::now()),
            token: token.cloned(),
            next_token: self.next_token.clone().filter(|_| self.client.is_none()),
            problems,
            client: self.client.clone(),
            other_nomads,
            has_nomad_state: entries.any(|entry| entry.file_name() != "alloc"),
            alloc_dir: alloc_dir.unwrap_or_else(|| data_dir.join("alloc")),
            ..Inventory::default()
        };
        (inventory, processes)
    }

    /// Notes the client, and returns Nomad's other agents.
    fn find_nomads(&mut self, processes: &[Process]) -> Vec<Nomad> {
        let state = self.node.nomad_data_dir.join(STATE);
        let agents = processes.iter().filter(|process| process.is_agent_of("nomad"));
        let mut nomads: Vec<(bool, Nomad)> = agents
            .filter_map(|process| Some((process.has_open(&state), Nomad::read(process)?)))
            .collect();
        // A client that is starting has not opened its state yet, and `state_dir` can move the
        // state elsewhere.
        let index = (nomads.iter().position(|(has_state, _)| *has_state))
            .or_else(|| nomads.iter().position(|(_, nomad)| nomad.is_client && nomad.is_local));
        let client = index.map(|index| nomads.remove(index).1);
        let pid = |client: &Option<Nomad>| client.as_ref().map(|client| client.agent.pid);
        // In the moment of its start, a process can show its arguments and no environment.
        let is_complete = (self.client.as_ref())
            .is_some_and(|client| client.agent.unreadable.is_empty() && !client.tokens.is_empty());
        if pid(&client) != pid(&self.client) || !is_complete {
            let tokens = client.iter().flat_map(|client| &client.tokens).map(|own| &own.token);
            let new: Vec<Token> =
                tokens.filter(|token| !self.nomads_tokens.contains(token)).cloned().collect();
            self.nomads_tokens.extend(new);
            self.client = client;
        }
        nomads.into_iter().map(|(_, nomad)| nomad).collect()
    }

    async fn read_listing(&self, inventory: &mut Inventory, deadline: Instant) {
        let (consul, token) = (&self.node.consul, inventory.token.as_ref());
        let both = async {
            let mut listing = consul.listing(token).await?;
            // A service may have come or gone between the count and the list.
            if !listing.is_complete {
                listing = consul.listing(token).await?;
            }
            Ok((listing, consul.describe(None).await?))
        };
        match until(deadline, both).await {
            Ok((listing, default)) => {
                inventory.listing = Some(listing);
                inventory.default_accessor_id = default.and_then(|info| info.accessor_id);
            }
            Err(error) => inventory.note_failure(&error),
        }
    }

    /// Reads the agent's data folder, and the configuration of the Consul agent among `processes`.
    async fn read_registrations(
        &mut self,
        inventory: &mut Inventory,
        named: &[Token],
        processes: &[Process],
        deadline: Instant,
    ) {
        match self.find_consul_data_dir(inventory.token.as_ref(), deadline).await {
            Ok(folder) if folder.as_os_str().is_empty() => {
                let detail = "the Consul agent has no data folder, as with -dev; give it one";
                inventory.problems.push(permanent(Subject::Registrations, detail.into()));
            }
            Ok(folder) => {
                let unreadable = match Registrations::read(&folder) {
                    Ok(found) => {
                        inventory.registrations = found;
                        inventory.consul_data_dir = Some(folder);
                        inventory.registrations.unreadable.clone()
                    }
                    Err(error) => vec![format!("{error:#}")],
                };
                let problems =
                    unreadable.into_iter().map(|detail| permanent(Subject::Registrations, detail));
                inventory.problems.extend(problems);
            }
            Err(error) => inventory.note_failure(&error),
        }
        read_consul(inventory, processes);
        let configured = inventory.consul.iter().flat_map(Agent::registration_tokens);
        let configured: Vec<Token> = configured.map(|(_, token)| token).collect();
        let mut tokens: HashSet<&Token> = inventory.registrations.tokens().collect();
        let client = inventory.client.as_ref();
        self.nomads_tokens.retain(|token| {
            tokens.contains(token) || client.is_some_and(|client| client.runs_on(token))
        });
        tokens.extend(named.iter().chain(&inventory.token).chain(&inventory.next_token));
        tokens.extend(configured.iter().chain(client.and_then(Nomad::token)));
        if let Err(error) = self.lookups.refresh(&self.node.consul, &tokens, deadline).await {
            inventory.note_failure(&error);
        }
        inventory.lookups = self.lookups.clone();
        inventory.nomads_tokens = self.nomads_tokens.clone();
    }

    async fn find_consul_data_dir(
        &mut self,
        token: Option<&Token>,
        deadline: Instant,
    ) -> Result<PathBuf, ConsulError> {
        if let Some(folder) = &self.node.consul_data_dir {
            return Ok(folder.clone());
        }
        match until(deadline, self.node.consul.agent_config(token)).await {
            Ok(agent) => Ok(self.consul_data_dir.insert(agent.data_dir.into()).clone()),
            // The registrations matter most just when the token has died.
            Err(error) => self.consul_data_dir.clone().ok_or(error),
        }
    }
}

impl Inventory {
    /// Notes a failed request. One problem stands for all the requests that fail.
    fn note_failure(&mut self, error: &ConsulError) {
        let is_refused = error.has_status(403);
        let remedy = if is_refused {
            "give --token-file a live token with agent:read, such as Nomad's present one"
        } else {
            "check the agent, and --http-addr"
        };
        if !self.problems.iter().any(|problem| problem.subject == Subject::Api) {
            let detail = format!("{error}; {remedy}");
            self.problems.push(Problem { subject: Subject::Api, detail, may_clear: !is_refused });
        }
    }
}

/// Finds the agent that writes to the data folder, and reads where its own tokens come from.
fn read_consul(inventory: &mut Inventory, processes: &[Process]) {
    let Some(folder) = &inventory.consul_data_dir else { return };
    let snapshot = folder.join("serf/local.snapshot");
    let process = processes
        .iter()
        .find(|process| process.is_agent_of("consul") && process.has_open(&snapshot));
    let made = fs::metadata(folder.join("node-id")).and_then(|file| file.modified()).ok();
    inventory.consul = process.and_then(|process| Agent::consul(process, made));
    // The agent writes these files itself, and reads tokens from them.
    let mut own_files = vec!["auto-config.json"];
    match read_own_tokens(folder) {
        Ok(tokens) => inventory.consuls_tokens = tokens,
        Err(error) => {
            inventory.problems.push(permanent(Subject::ConsulsTokens, format!("{error:#}")));
            own_files.push(OWN_TOKENS_FILE);
        }
    }
    if let Some(agent) = &mut inventory.consul {
        own_files.into_iter().for_each(|name| agent.add_own_file(&folder.join(name)));
    }
}

fn open_allocations(folder: &Path) -> Result<(Allocations, Vec<String>), Problem> {
    let opened = Allocations::open(folder).and_then(|all| all.ids().map(|ids| (all, ids)));
    opened.map_err(|error| {
        let remedy = "run as root, or correct --nomad-data-dir or --nomad-alloc-dir";
        permanent(
            Subject::Allocations,
            format!("cannot read {}: {error}; {remedy}", folder.display()),
        )
    })
}

fn permanent(subject: Subject, detail: String) -> Problem {
    Problem { subject, detail, may_clear: false }
}
