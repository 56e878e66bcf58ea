//! Looks at the node, and changes nothing. All that the `node` commands decide rests on what this
//! file reads.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use keeper_core::consul::ConsulError;
use keeper_core::text::{one_line, without_secrets};
use keeper_core::token::Token;
use keeper_host::blocking::ThreadPool;
use keeper_host::config::error::ConfigError;
use keeper_host::consul::client::Consul;
use keeper_host::env::Env;
use keeper_host::file::{changed_at, read_tokens};
use tokio::time::Instant;

use crate::agents::{Agent, Nomad};
use crate::allocations::{Allocations, Bootstraps, unit_sockets};
use crate::data_dir::{OWN_TOKENS_FILE, Registrations, read_own_tokens};
use crate::inventory::{Inventory, Problem, TokenFile, Unseen};
use crate::keepers::Keeper;
use crate::layout::{self, Layout};
use crate::lookups::Lookups;
use crate::options::Options;
use crate::processes::{self, Process, Tasks};
use crate::requests::until;
use crate::socket::KeeperSocket;
use crate::{health, listing, streams};

/// How long Consul may take over all the requests of one part of a look.
const CONSUL_TIMEOUT: Duration = Duration::from_secs(5);
const VERSION_TIMEOUT: Duration = Duration::from_secs(20);

/// Takes inventories, and remembers between them what is slow to learn or cannot be seen twice.
pub struct Observer {
    pub options: Options,
    pub layout: Layout,
    pub consul: Consul,
    /// The token that Nomad is expected to start on next.
    pub next_token: Option<Token>,
    /// Whether another token stands in when the command's own is dead.
    pub is_unattended: bool,
    lookups: Lookups,
    bootstraps: Bootstraps,
    /// Where the agent last said that its data folder is.
    consul_data_dir: Option<PathBuf>,
    /// The Nomad client as it was first seen. The client's files may since have been rewritten for
    /// its next start.
    client: Option<Nomad>,
    /// The last client that has ended.
    last_client: Option<Nomad>,
    nomads_tokens: Vec<Token>,
    has_looked: bool,
    not_loaded_since: Option<SystemTime>,
}

impl Observer {
    pub fn new(options: Options) -> Result<Self, Vec<ConfigError>> {
        Ok(Self {
            consul: options.consul(&Env::default())?,
            options,
            layout: Layout::default(),
            next_token: None,
            is_unattended: false,
            lookups: Lookups::default(),
            bootstraps: Bootstraps::default(),
            consul_data_dir: None,
            client: None,
            last_client: None,
            nomads_tokens: Vec::new(),
            has_looked: false,
            not_loaded_since: None,
        })
    }

    /// Looks at everything. Consul is also asked about the `named` tokens.
    pub async fn look(&mut self, named: &[Token]) -> Inventory {
        let mut inventory = self.look_at_registrations(named).await;
        let sockets = self.find_proxies(&mut inventory).await;
        let listed = self.read_listing(&mut inventory, named);
        let ((), keepers) = tokio::join!(listed, Keeper::ask_all(sockets));
        inventory.add_keepers(keepers);
        inventory
    }

    /// Looks at the agents, the registrations and their tokens, but not at the proxies.
    pub async fn look_at_registrations(&mut self, named: &[Token]) -> Inventory {
        let (mut inventory, processes) = self.begin();
        let deadline = Instant::now() + CONSUL_TIMEOUT;
        self.choose_token(&mut inventory, named, deadline).await;
        self.read_registrations(&mut inventory, &processes, deadline).await;
        read_consul(&mut inventory, &processes);
        self.ask_about_tokens(&mut inventory, named, deadline).await;
        let first_seen = inventory.taken.filter(|_| self.has_looked);
        self.not_loaded_since = health::not_loaded(&inventory)
            .map(|(_, evidence)| self.not_loaded_since.or(first_seen).unwrap_or(evidence));
        self.has_looked = true;
        inventory.not_loaded_since = self.not_loaded_since;
        inventory
    }

    /// Adds the proxies' bootstraps, and returns the keepers' sockets.
    pub async fn find_proxies(&mut self, inventory: &mut Inventory) -> Vec<KeeperSocket> {
        let allocations = self.open_allocations(inventory);
        if let Some((allocations, ids)) = &allocations {
            inventory.allocations = self.bootstraps.read(allocations, ids, &mut inventory.problems);
        }
        let tokens = inventory.proxies().filter_map(|proxy| inventory.bootstrap_of(&proxy.key.id));
        let tokens: Vec<Token> = tokens.filter_map(|bootstrap| bootstrap.token.clone()).collect();
        self.lookups.keep_too(tokens.clone());
        self.ask(inventory, &tokens, Instant::now() + CONSUL_TIMEOUT).await;
        sockets_in(allocations)
    }

    pub fn sockets(&self) -> Vec<KeeperSocket> {
        sockets_in(self.open_allocations(&mut Inventory::default()))
    }

    /// Brings an inventory's tokens and its time up to date, which costs far less than a look.
    pub async fn look_at_tokens(&mut self, inventory: &mut Inventory) {
        let deadline = Instant::now() + CONSUL_TIMEOUT;
        inventory.taken = Some(SystemTime::now());
        self.read_default_token(inventory, deadline).await;
        self.ask(inventory, &[], deadline).await;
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

    /// Reads the file that Nomad takes its next token from.
    pub fn token_file(&self) -> Option<TokenFile> {
        let path = self.options.watched_file.as_ref().or(self.layout.token_file.as_ref())?;
        Some(TokenFile {
            name: one_line(&without_secrets(&path.to_string_lossy())),
            token: read_tokens(path).map(|mut tokens| tokens.swap_remove(0)),
            changed: fs::metadata(path).ok().map(|file| changed_at(&file)),
        })
    }

    /// The version that the client's own program prints. Any task can call itself Nomad. So the
    /// program is run only if its process has the client's state open, and only as that process's
    /// user.
    pub async fn nomad_version(&self) -> Option<[u32; 3]> {
        static RUNNERS: ThreadPool = ThreadPool::new(1);
        let process = Process::read(self.client.as_ref()?.agent.pid);
        let process = process.filter(|process| process.has_open(&self.layout.state))?;
        let owner = fs::metadata(process.path("exe").parent()?).ok()?;
        let mut command = Command::new(process.path("exe"));
        command.arg("version").env_clear().uid(owner.uid()).gid(owner.gid());
        let output = RUNNERS.run(VERSION_TIMEOUT, move || command.output()).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text.strip_prefix("Nomad v")?.split(|next: char| !next.is_ascii_digit());
        let mut number = || numbers.next()?.parse().ok();
        Some([number()?, number()?, number()?])
    }

    fn begin(&mut self) -> (Inventory, Vec<Process>) {
        let mut problems = Vec::new();
        let processes = processes::all().unwrap_or_else(|error| {
            let detail = format!("cannot read /proc: {error}; mount it");
            problems.push(Problem::new(Unseen::Processes, detail));
            Vec::new()
        });
        let other_nomads = self.find_nomads(&processes);
        let client = self.client.as_ref().or(self.last_client.as_ref());
        let mut layout = Layout::find(&self.options, client, &processes);
        // A file that is being rewritten has no token for a moment.
        layout.token_file = layout.token_file.or(self.layout.token_file.take());
        self.layout = layout;
        match self.options.consul(&self.layout.connection) {
            Ok(consul) => self.consul = consul,
            Err(errors) => problems.extend(errors.iter().map(|error| {
                Problem::new(Unseen::Api, format!("in the agent's settings, {error}"))
            })),
        }
        let inventory = Inventory {
            taken: Some(SystemTime::now()),
            next_token: self.next_token.clone().filter(|_| self.client.is_none()),
            token_file: self.token_file(),
            problems,
            client: self.client.clone(),
            other_nomads,
            has_nomad_state: self.layout.has_nomad_state(),
            state_written: self.layout.state_written(),
            alloc_dir: self.layout.alloc_dir.clone(),
            ..Inventory::default()
        };
        (inventory, processes)
    }

    /// Notes the client, and returns Nomad's other agents.
    fn find_nomads(&mut self, processes: &[Process]) -> Vec<Nomad> {
        let state = self.options.nomad_data_dir.as_deref().map(Nomad::state_in);
        let has_state =
            |process: &Process| state.as_ref().is_some_and(|state| process.has_open(state));
        let agents = processes.iter().filter(|process| process.is_agent_of("nomad"));
        let mut nomads: Vec<(bool, Nomad)> = agents
            .filter_map(|process| Some((has_state(process), Nomad::read(process)?)))
            .collect();
        // A client that is starting has not opened its state yet.
        let clients = nomads.iter().enumerate();
        let clients = clients
            .filter(|(_, (has_state, nomad))| *has_state || nomad.is_client && nomad.is_local);
        let best = clients.min_by_key(|(_, (has_state, nomad))| (!has_state, !nomad.is_the_hosts));
        let client = best.map(|(index, _)| index).map(|index| nomads.remove(index).1);
        let pid = |client: &Option<Nomad>| client.as_ref().map(|client| client.agent.pid);
        // In the moment of its start, a process can show its arguments and no environment.
        let is_complete = (self.client.as_ref())
            .is_some_and(|client| client.agent.unreadable.is_empty() && !client.tokens.is_empty());
        if pid(&client) != pid(&self.client) || !is_complete {
            client
                .iter()
                .flat_map(|client| &client.tokens)
                .for_each(|own| self.note_nomads(&own.token));
            self.last_client =
                std::mem::replace(&mut self.client, client).or(self.last_client.take());
        }
        nomads.into_iter().map(|(_, nomad)| nomad).collect()
    }

    fn note_nomads(&mut self, token: &Token) {
        if !self.nomads_tokens.contains(token) {
            self.nomads_tokens.push(token.clone());
        }
    }

    /// Takes the command's own token, or else the first live one of those that the node has.
    async fn choose_token(
        &mut self,
        inventory: &mut Inventory,
        named: &[Token],
        deadline: Instant,
    ) {
        let of_file = self.options.token_file.as_deref().and_then(|path| read_tokens(path).ok());
        let own = of_file.into_iter().flatten().next().or(self.options.token.clone());
        let runs_on_own = own.as_ref().zip(self.client.as_ref());
        if runs_on_own.is_some_and(|(own, client)| client.runs_on(own))
            && inventory.token_file.is_none()
        {
            self.layout.token_file = self.options.token_file.clone();
        }
        if own.is_some() && !self.is_unattended {
            inventory.token = own;
            return;
        }
        let next = inventory.token_file.as_ref().and_then(|file| file.token.as_ref().ok());
        let nomads = self.client.as_ref().and_then(Nomad::token);
        let others = nomads.into_iter().chain(next).chain(&self.layout.consuls_tokens).chain(named);
        for token in own.iter().chain(others).cloned().collect::<Vec<_>>() {
            if !self.lookups.ask_if_dead(&self.consul, &token, deadline).await {
                inventory.token = Some(token);
                return;
            }
        }
    }

    async fn read_registrations(
        &mut self,
        inventory: &mut Inventory,
        processes: &[Process],
        deadline: Instant,
    ) {
        let folder =
            match self.find_consul_data_dir(inventory.token.as_ref(), processes, deadline).await {
                Ok(folder) => folder,
                Err(error) => return inventory.note_failure(&error),
            };
        let read = if folder.as_os_str().is_empty() {
            Err("the Consul agent has no data folder, as with -dev; give it one".into())
        } else {
            Registrations::read(&folder).map_err(|error| format!("{error:#}"))
        };
        match read {
            Ok(found) => {
                inventory.problems.extend(found.unreadable.iter().map(|unreadable| Problem {
                    id: unreadable.file.clone(),
                    ..Problem::new(Unseen::Registrations, &unreadable.cause)
                }));
                inventory.registrations = found;
                inventory.consul_data_dir = Some(folder);
            }
            Err(detail) => inventory.problems.push(Problem::new(Unseen::Registrations, detail)),
        }
    }

    async fn find_consul_data_dir(
        &mut self,
        token: Option<&Token>,
        processes: &[Process],
        deadline: Instant,
    ) -> Result<PathBuf, ConsulError> {
        if let Some(folder) = &self.options.consul_data_dir {
            return Ok(folder.clone());
        }
        let ask = async {
            let named = self.consul.agent_config(token).await?.data_dir;
            if named.is_empty() {
                return Ok(PathBuf::new());
            }
            Ok(layout::locate_data_dir(&self.consul, token, &named, processes).await)
        };
        match until(deadline, ask).await {
            Ok(folder) => Ok(self.consul_data_dir.insert(folder).clone()),
            // The registrations matter most just when the token has died.
            Err(error) => {
                self.layout.consul_data_dir.clone().or(self.consul_data_dir.clone()).ok_or(error)
            }
        }
    }

    async fn ask_about_tokens(
        &mut self,
        inventory: &mut Inventory,
        named: &[Token],
        deadline: Instant,
    ) {
        self.read_default_token(inventory, deadline).await;
        let configured = inventory.consul.iter().flat_map(Agent::registration_tokens);
        let configured: Vec<Token> = configured.map(|(_, token)| token).collect();
        let client = inventory.client.as_ref();
        // Nomad advertises itself with its own token.
        let advertised = inventory
            .nomads_services()
            .filter(|service| service.key.id.starts_with("_nomad-client-"));
        advertised
            .filter_map(|service| service.token.as_ref())
            .for_each(|token| self.note_nomads(token));
        let mut tokens: HashSet<&Token> = inventory.registrations.tokens().collect();
        self.nomads_tokens.retain(|token| {
            tokens.contains(token)
                || self.bootstraps.have(token)
                || client.is_some_and(|client| client.runs_on(token))
        });
        tokens.extend(named.iter().chain(&inventory.token).chain(&inventory.next_token));
        tokens.extend(inventory.token_file.as_ref().and_then(|file| file.token.as_ref().ok()));
        tokens.extend(configured.iter().chain(client.and_then(Nomad::token)));
        self.lookups.keep_only(&tokens);
        let tokens: Vec<Token> = tokens.into_iter().cloned().collect();
        inventory.nomads_tokens = self.nomads_tokens.clone();
        self.ask(inventory, &tokens, deadline).await;
    }

    /// Asks about those of `tokens` that are new, and about the known tokens that are due.
    async fn ask(&mut self, inventory: &mut Inventory, tokens: &[Token], deadline: Instant) {
        for (token, error) in self.lookups.refresh(&self.consul, tokens, deadline).await {
            inventory.note_failure_about(&token, &error);
        }
        self.lookups.note_agents(&self.nomads_tokens);
        inventory.lookups = self.lookups.clone();
    }

    /// A Nomad with no token works on this one, and Consul saves it with each of Nomad's services.
    async fn read_default_token(&mut self, inventory: &mut Inventory, deadline: Instant) {
        // Consul logs an error for each such request if it has no default token.
        if self.is_unattended && !inventory.client.as_ref().is_some_and(Nomad::has_no_token) {
            return;
        }
        match until(deadline, self.consul.default_token()).await {
            Ok(found) => {
                inventory.is_default_dead = found.is_none();
                let token = found.as_ref().and_then(|found| found.token.as_ref());
                if let Some(client) =
                    inventory.client.as_mut().filter(|client| client.has_no_token())
                {
                    client.set_default(token);
                    token.into_iter().for_each(|token| self.note_nomads(token));
                }
                inventory.default_token = found.map(|found| found.info);
            }
            Err(error) => inventory.note_failure(&error),
        }
    }

    async fn read_listing(&self, inventory: &mut Inventory, named: &[Token]) {
        let consul = &self.consul;
        let token = inventory.token.as_ref();
        let deadline = Instant::now() + CONSUL_TIMEOUT;
        let mut listing = until(deadline, listing::listing(consul, token)).await;
        // A service may have come or gone between the count and the list.
        if listing.as_ref().is_ok_and(|listing| !listing.is_complete) {
            listing = until(deadline, listing::listing(consul, token)).await;
        }
        let node = match listing {
            Ok(listing) => inventory.listing.insert(listing).node_name.clone(),
            Err(error) => return inventory.note_failure(&error),
        };
        let nomads = inventory.client.as_ref().and_then(Nomad::token).cloned();
        for token in named
            .iter()
            .chain(&nomads)
            .filter(|_| inventory.hides_agent_token())
            .collect::<Vec<_>>()
        {
            let denied =
                until(deadline, consul.denied("node", "write", &[&node], Some(token))).await;
            if denied.is_ok_and(|denied| !denied.is_empty()) {
                inventory.unfit_for_the_agent.push(token.clone());
            }
        }
    }

    /// A host without Nomad has no such folder, and needs none.
    fn open_allocations(&self, inventory: &mut Inventory) -> Option<(Allocations, Vec<String>)> {
        let folder = &self.layout.alloc_dir;
        let opened = Allocations::open(folder).and_then(|all| all.ids().map(|ids| (all, ids)));
        let is_named =
            self.options.nomad_data_dir.is_some() || self.options.nomad_alloc_dir.is_some();
        if let Err(error) = &opened
            && (error.kind() != std::io::ErrorKind::NotFound || is_named || inventory.has_nomad())
        {
            let remedy = "run as root, or correct --nomad-data-dir or --nomad-alloc-dir";
            let detail = format!("cannot read {}: {error}; {remedy}", folder.display());
            inventory.problems.push(Problem::new(Unseen::Allocations, detail));
        }
        opened.ok()
    }
}

impl Inventory {
    /// Adds what the keepers have said. The tasks matter only where a proxy has no keeper.
    pub fn add_keepers(&mut self, keepers: Vec<Keeper>) {
        self.keepers = keepers;
        if self.proxies().any(|proxy| streams::keeper_of(self, &proxy).is_none()) {
            self.tasks = processes::all().map(|all| Tasks::among(&all)).unwrap_or_default();
        }
    }
}

fn sockets_in(allocations: Option<(Allocations, Vec<String>)>) -> Vec<KeeperSocket> {
    let mut sockets = unit_sockets();
    if let Some((all, ids)) = allocations {
        sockets.extend(ids.iter().flat_map(|id| all.sockets(id)));
    }
    sockets
}

/// Finds the agent that writes to the data folder, and reads where its own tokens come from.
fn read_consul(inventory: &mut Inventory, processes: &[Process]) {
    let Some(folder) = inventory.consul_data_dir.as_deref() else { return };
    let made = fs::metadata(folder.join("node-id")).and_then(|file| file.modified()).ok();
    let process = layout::consul_of(folder, processes);
    inventory.consul = process.and_then(|process| Agent::consul(process, made));
    // The agent writes these files itself, and reads tokens from them.
    let mut own_files = vec![Path::new("auto-config.json")];
    match read_own_tokens(folder) {
        Ok(tokens) => inventory.consuls_tokens = tokens,
        Err(error) => {
            let problem = Problem::new(Unseen::ConsulsTokens, format!("{error:#}"));
            inventory.problems.push(Problem { id: Some("consul".into()), ..problem });
            own_files.push(Path::new(OWN_TOKENS_FILE));
        }
    }
    if let Some(agent) = &mut inventory.consul {
        own_files.into_iter().for_each(|name| agent.add_own_file(&folder.join(name)));
    }
}
