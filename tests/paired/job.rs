//! Starts one job on bare Envoy and then under the keeper, with the same arguments and files.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::Command;

use lab::gateway::Gateway;
use lab::keeper::Routes;
use lab::process::{Process, sh};
use lab::*;

/// The fields of Envoy's `command_line_options` that the keeper sets itself.
const SET_BY_THE_KEEPER: &str = "base_id base_id_path use_dynamic_base_id restart_epoch socket_path \
    socket_mode parent_shutdown_time drain_strategy skip_hot_restart_on_no_parent config_path \
    config_yaml";

/// What becomes of a job.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// The keeper runs it, and gives it a new token by a hot restart.
    HotRestart,
    /// The keeper runs it, and gives it a new token in place.
    InPlace,
    /// The keeper leaves Envoy to run alone, with a warning that has these words.
    Bare(&'static str),
    /// Bare Envoy refuses it, so nothing is asked of the keeper.
    Refused,
}

/// A row of a table: a name, and how that job differs from an ordinary sidecar.
pub type Case = (&'static str, fn(&mut Job));

pub struct Job {
    /// The pipes to the stand-in. This field comes first, since the pipes must end before the lab.
    pub pipes: Vec<Gateway>,
    pub lab: Lab,
    /// The bootstrap, which is written to `bootstrap.json`.
    pub bootstrap: Value,
    pub args: Vec<String>,
    pub variables: Vec<(&'static str, &'static str)>,
    /// Where Envoy must answer, besides the lab's inbound listener. [`Job::resolve`] has the forms.
    pub listeners: Vec<String>,
    pub admin: Option<String>,
    pub outcome: Outcome,
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// Gives this thread a network and a `/dev/shm` of its own, where any port and base ID is free.
pub fn isolate() {
    host::isolate();
    sh("mount -t tmpfs none /dev/shm");
}

pub fn run_table(cases: &[Case]) {
    isolate();
    for (name, change) in cases {
        println!("case: {name}");
        let mut job = Job::on(ENVOYS[1]);
        change(&mut job);
        job.compare();
    }
}

impl Job {
    pub fn on(envoy: &str) -> Self {
        let lab = Lab::with_envoy(envoy);
        Self {
            pipes: Vec::new(),
            bootstrap: lab.bootstrap(FIRST),
            args: ["--concurrency", "1", "-c", "bootstrap.json"].map(String::from).into(),
            variables: Vec::new(),
            listeners: Vec::new(),
            admin: Some(lab.at(19000).to_string()),
            outcome: Outcome::HotRestart,
            lab,
        }
    }

    pub fn add_args(&mut self, args: &[&str]) {
        self.args.extend(args.iter().map(|arg| arg.to_string()));
    }

    pub fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.lab.envoy);
        command.args(&self.args).envs(self.variables.clone()).current_dir(self.lab.path(""));
        command
    }

    /// The command that the keeper's image makes of the job, with a token file.
    pub fn keeper_command(&self) -> Command {
        let mut command = Command::new(keeper::program());
        command.args(["run", "--envoy"]).arg(&self.lab.envoy);
        command.args(["--listen", &self.lab.at(20400).to_string(), "--"]).args(&self.args);
        command.env_clear().envs(self.variables.clone()).current_dir(self.lab.path(""));
        command.env("ENVOY_KEEPER_TOKEN_FILE", "token");
        if self.outcome == Outcome::HotRestart {
            // The job's clients stay, so by default its token would move in place.
            command.env("ENVOY_KEEPER_ROTATION", "hot-restart");
        }
        command
    }

    /// Fails if only bare Envoy serves, or if the outcome is not the expected one.
    pub fn compare(&self) {
        self.lab.write("bootstrap.json", self.bootstrap.to_string());
        let mut bare = Process::start(&mut self.bare_command(), &self.lab.path("envoy.log"));
        soon("bare Envoy serves or exits", || self.serves() || bare.exited().is_some());
        assert_eq!(bare.exited().is_some(), self.outcome == Outcome::Refused, "on bare Envoy");
        if self.outcome == Outcome::Refused {
            return;
        }
        let bare_options = self.command_line_options();
        drop(bare);

        let mut command = self.keeper_command();
        if let Outcome::Bare(cause) = self.outcome {
            // Only a plain swap of the image falls back to bare Envoy.
            let mut refusing = Process::start(&mut command, &self.lab.path("refused.log"));
            assert_eq!(refusing.exit_code(SOON), Some(78));
            assert!(refusing.log().contains(cause), "{}", refusing.log());
            command.env_remove("ENVOY_KEEPER_TOKEN_FILE");
        }
        let keeper = Process::start(&mut command, &self.lab.path("keeper.log"));
        soon("Envoy serves under the keeper too", || self.serves());
        assert_eq!(self.command_line_options(), bare_options);
        match self.outcome {
            Outcome::Bare(cause) => {
                let log = keeper.log();
                assert!(log.contains("runs without the keeper") && log.contains(cause), "{log}");
            }
            _ => self.rotate(&Routes(self.lab.at(20400))),
        }
    }

    /// Moves the job to a new token, which must cost no request, connection or address.
    fn rotate(&self, keeper: &Routes) {
        keeper.await_health(200, "ok");
        assert_eq!(keeper.status()["proxy_id"], PROXY_ID);
        let addresses: Vec<_> = self.listeners.iter().flat_map(|at| self.resolve(at)).collect();
        let mut clients: Vec<_> = addresses.iter().flat_map(|address| ask(address)).collect();
        assert_eq!(clients.len(), self.listeners.len());
        let (old, load) = (keeper.envoy(), self.lab.load());
        self.lab.supply("second");
        if self.outcome == Outcome::HotRestart {
            keeper.await_successor(old);
            soon("the old Envoy is kept for each of its clients", || {
                let status = keeper.full_status();
                let mut envoys = status["generations"].as_array().into_iter().flatten();
                clients.is_empty()
                    || envoys
                        .any(|envoy| envoy["pid"] == old && envoy["connections"] == clients.len())
            });
        } else {
            keeper.await_token("second");
            soon("the status says that no restart will follow", || {
                let status = keeper.status();
                status["rotation"] == "in-place" || status["in_place_because"].is_string()
            });
        }
        self.lab.xds.revoke(FIRST);
        self.lab.assert_updates_arrive();
        assert!(clients.iter_mut().all(|client| request(client).is_some()));
        assert!(addresses.iter().all(|address| ask(address).is_some()) && self.serves());
        keeper.await_health(200, "ok");
        if self.outcome == Outcome::InPlace {
            assert_eq!((keeper.envoy(), keeper.generations().len()), (old, 1));
        }
        load.assert_nothing_lost();
    }

    fn serves(&self) -> bool {
        let mut others = self.admin.iter().chain(&self.listeners);
        ask(&self.lab.layout.inbound.to_string()).is_some()
            && others.all(|at| self.resolve(at).is_some_and(|address| ask(&address).is_some()))
    }

    /// An address stands for itself. `file:NAME` is the address in that file, and `listener:NAME`
    /// is where Envoy says that this listener is.
    fn resolve(&self, at: &str) -> Option<String> {
        match at.split_once(':') {
            Some(("file", name)) => fs::read_to_string(self.lab.path(name)).ok(),
            Some(("listener", name)) => (self.lab.admin("/listeners")?.lines())
                .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix("::")?.to_owned())),
            _ => Some(at.to_owned()),
        }
    }

    /// The options that Envoy says it has, if its admin API is in the usual place.
    fn command_line_options(&self) -> Option<Value> {
        let info: Value = serde_json::from_str(&self.lab.admin("/server_info")?).ok()?;
        let mut options = info["command_line_options"].as_object()?.clone();
        options.retain(|name, _| !SET_BY_THE_KEEPER.split_whitespace().any(|own| own == name));
        Some(options.into())
    }
}

/// Connects to `IP:PORT`, `/PATH` or `@NAME`, and returns the connection once it has had a 200.
fn ask(address: &str) -> Option<Box<dyn Stream>> {
    let mut stream: Box<dyn Stream> = if address.starts_with(['/', '@']) {
        let name = address.strip_prefix('@').map(SocketAddr::from_abstract_name);
        let address = name.unwrap_or_else(|| SocketAddr::from_pathname(address)).unwrap();
        let stream = UnixStream::connect_addr(&address).ok()?;
        stream.set_read_timeout(Some(SOON)).unwrap();
        Box::new(stream)
    } else {
        let stream = TcpStream::connect(address).ok()?;
        stream.set_read_timeout(Some(SOON)).unwrap();
        Box::new(stream)
    };
    request(&mut stream).map(|()| stream)
}

fn request(stream: &mut Box<dyn Stream>) -> Option<()> {
    stream.write_all(b"GET /ready HTTP/1.1\r\nhost: web\r\n\r\n").ok()?;
    let mut answer = [0; 1024];
    let length = stream.read(&mut answer).ok()?;
    answer[..length].starts_with(b"HTTP/1.1 200").then_some(())
}
