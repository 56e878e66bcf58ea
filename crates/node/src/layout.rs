//! Finds the agents, their folders and the way to Consul, where the options do not say.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use keeper_core::token::Token;
use keeper_host::consul::client::Consul;
use keeper_host::env::Env;

use crate::agents::{Agent, Nomad};
use crate::options::{ADDRESS, Options, may_be_same};
use crate::processes::Process;
use crate::unit::NomadUnit;
use crate::{connection, listing};

const USUAL_DATA_DIR: &str = "/opt/nomad/data";
/// A file in Consul's data folder that the agent keeps open.
const SNAPSHOT: &str = "serf/local.snapshot";

/// Where things are on this machine.
#[derive(Default)]
pub struct Layout {
    pub nomad_data_dir: PathBuf,
    pub alloc_dir: PathBuf,
    /// The file that the client keeps its state in.
    pub state: PathBuf,
    /// The file that Nomad will take its next token from.
    pub token_file: Option<PathBuf>,
    pub unit: NomadUnit,
    /// How Consul is reached, as its own variables.
    pub connection: Env,
    /// The data folder in the settings of the Consul agent at that address.
    pub consul_data_dir: Option<PathBuf>,
    /// That agent's own tokens, for a host without Nomad, or a Nomad without a token.
    pub consuls_tokens: Vec<Token>,
}

impl Layout {
    /// `client` is the Nomad client that runs, or else the last that was seen to.
    pub fn find(options: &Options, client: Option<&Nomad>, processes: &[Process]) -> Self {
        let unit = NomadUnit::find(client.map(|client| client.agent.pid));
        // Any task can call itself Nomad, and must not choose where a token is sent.
        let client = client.filter(|client| client.is_the_hosts);
        let stopped = client.is_none().then(|| Nomad::stopped(&unit)).flatten();
        let nomad = client.or(stopped.as_ref());

        let of_nomad = |folder: fn(&Nomad) -> &Option<PathBuf>| folder(nomad?).clone();
        let data_dir = options.nomad_data_dir.clone().or(of_nomad(|nomad| &nomad.data_dir));
        let data_dir = data_dir.unwrap_or_else(|| USUAL_DATA_DIR.into());
        let alloc_dir = options.nomad_alloc_dir.clone().or(of_nomad(|nomad| &nomad.alloc_dir));
        // With several clusters, the file's token may not be for the Consul that the options name.
        let may_be_anothers = nomad.is_some_and(|nomad| {
            nomad.has_clusters && !may_be_same(options.address(), nomad.connection.get(ADDRESS))
        });
        let token_file = of_nomad(|nomad| &nomad.token_file).or_else(|| unit.token_file());
        let mut layout = Self {
            alloc_dir: alloc_dir.unwrap_or_else(|| data_dir.join("alloc")),
            state: of_nomad(|nomad| &nomad.state).unwrap_or_else(|| Nomad::state_in(&data_dir)),
            nomad_data_dir: data_dir,
            token_file: token_file.filter(|_| !may_be_anothers),
            connection: nomad.map(|nomad| nomad.connection.clone()).unwrap_or_default(),
            unit,
            ..Self::default()
        };
        layout.add_consul(options, processes);
        layout
    }

    /// Adds what the settings of the Consul agent say. Of a server and a client, it is the client.
    fn add_consul(&mut self, options: &Options, processes: &[Process]) {
        let wanted = options.address().or(self.connection.get(ADDRESS));
        let wanted = wanted.map(|address| address.replace("localhost", "127.0.0.1"));
        let running = processes.iter().filter(|process| process.is_agent_of("consul"));
        let agents = running.filter(|process| process.is_a_local_daemon()).filter_map(|process| {
            let agent = Agent::consul(process, None)?;
            let connection = connection::of_consul(process, &agent.settings);
            may_be_same(wanted.as_deref(), connection.get(ADDRESS))
                .then_some((process, agent, connection))
        });
        let is_server = |process: &Process, agent: &Agent| {
            agent.settings.is_on("server") || !process.flag("server").is_empty()
        };
        let Some((process, agent, connection)) =
            agents.min_by_key(|(process, agent, _)| is_server(process, agent))
        else {
            return;
        };
        let folder = process.flag("data-dir").pop().or(agent.settings.get("data_dir"));
        self.consul_data_dir = folder.map(|folder| process.host_path(folder));
        let secrets = ["acl.tokens.agent", "acl.tokens.default"].map(|key| agent.settings.get(key));
        self.consuls_tokens = secrets.into_iter().flatten().filter_map(Token::new).collect();
        if self.connection.get(ADDRESS).is_none() {
            self.connection = connection;
        }
    }

    /// Whether Nomad has ever used its data folder.
    pub fn has_nomad_state(&self) -> bool {
        let mut entries = fs::read_dir(&self.nomad_data_dir).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name() != "alloc")
    }

    pub fn state_written(&self) -> Option<SystemTime> {
        fs::metadata(&self.state).ok()?.modified().ok()
    }
}

/// The Consul agent that writes to `folder`.
pub fn consul_of<'a>(folder: &Path, processes: &'a [Process]) -> Option<&'a Process> {
    let mut agents = processes.iter().filter(|process| process.is_agent_of("consul"));
    agents.find(|process| process.has_open(&folder.join(SNAPSHOT)))
}

/// Where this process sees the data folder that the agent calls `named`. An agent in a container has
/// other paths than the host.
pub async fn locate_data_dir(
    consul: &Consul,
    token: Option<&Token>,
    named: &str,
    processes: &[Process],
) -> PathBuf {
    let agents = processes.iter().filter(|process| process.is_agent_of("consul"));
    let folders = agents.map(|process| (process, process.host_path(named)));
    let used = folders.filter(|(process, folder)| process.has_open(&folder.join(SNAPSHOT)));
    let mut folders: Vec<PathBuf> = used.map(|(_, folder)| folder).collect();
    if folders.iter().any(|folder| folder != Path::new(named)) {
        let node_id = listing::node_id(consul, token).await.ok();
        // An agent whose ID is in its configuration has no such file.
        let saved_id = |folder: &PathBuf| fs::read_to_string(folder.join("node-id")).ok();
        folders.retain(|folder| {
            saved_id(folder).is_none_or(|id| Some(id.trim()) == node_id.as_deref())
        });
    }
    match &folders[..] {
        [only] => only.clone(),
        _ => named.into(),
    }
}
