//! Real Nomad beside real Consul, in namespaces of the test's own, with Docker if asked.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::consul::{Api, Consul};
use crate::host::{CgroupParent, Sandbox, isolate};
use crate::keeper::Routes;
use crate::process::{self, Process, sh};
use crate::xds::Xds;
use crate::{ENVOYS, Signal, await_some, repository, secs, soon, tool, traffic, within};

/// The node's address, on a veth that leads nowhere.
pub const NODE: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 1);
/// The README's image line.
const IMAGE: &str = "envoy-keeper:v${NOMAD_envoy_version}";
const API: &str = "http://127.0.0.1:4646";

/// Where `node watch` serves by default.
pub const WATCH: &str = "http://127.0.0.1:19401";

/// A running `node watch`.
pub struct Watch {
    pub process: Process,
    pub pid: u32,
}

impl Watch {
    /// How many services it counts on this kind of token.
    pub fn count(&self, kind: &str) -> Option<u32> {
        let page = traffic::get(&format!("{WATCH}/metrics"))?.1;
        let series = format!("envoy_keeper_node_registrations{{token=\"{kind}\"}} ");
        page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
    }

    pub fn end(mut self, signal: Signal) -> Option<i32> {
        process::signal(self.pid, signal);
        self.process.exit_code(secs(60))
    }
}

/// Repeats a command whose answer is only eventually as expected. A failure shows the last answer.
#[track_caller]
pub fn await_output(
    name: &str,
    run: impl Fn() -> (i32, String),
    is_expected: impl Fn(i32, &str) -> bool,
) -> String {
    let start = Instant::now();
    loop {
        let (status, said) = run();
        if is_expected(status, &said) {
            return said;
        }
        assert!(start.elapsed() < secs(60), "{name} still exits {status}, and says:\n{said}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

pub struct Cluster {
    pub sandbox: Sandbox,
    client: Option<Process>,
    daemons: Vec<Process>,
    pub consul: Consul,
    pub xds: Xds,
    /// The agent token that the Nomad client was last started with.
    pub token: String,
    /// Give it in Nomad's configuration, from where it does not reach the bootstrap.
    pub hide_token: bool,
    /// The client's program, and more of its configuration and variables, from its next start.
    pub program: PathBuf,
    pub hcl: String,
    pub variables: Vec<(String, String)>,
    cgroup: CgroupParent,
    dir: tempfile::TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(None, Self::plain, Self::dev_consul)
    }

    /// With a Consul that has a data folder.
    pub fn durable() -> Self {
        Self::start_with(None, Self::plain, Self::durable_consul)
    }

    /// The same, on a machine whose first process is a real systemd.
    pub fn with_systemd() -> Self {
        Self::start_with(None, Sandbox::with_systemd, Self::durable_consul)
    }

    fn plain(_: &CgroupParent, log: &Path) -> Sandbox {
        Sandbox::new(log)
    }

    fn dev_consul(_: &Sandbox, dir: &Path) -> Consul {
        Consul::server(NODE.into(), dir, json!({}))
    }

    /// In the sandbox, where the `node` commands can see its process.
    fn durable_consul(sandbox: &Sandbox, dir: &Path) -> Consul {
        Consul::durable_by(sandbox.command(tool("consul")), NODE.into(), dir)
    }

    /// With a Docker engine of its own, which has the keeper's image and one for an application.
    pub fn with_docker() -> Self {
        static BUILT: std::sync::Once = std::sync::Once::new();
        BUILT.call_once(|| {
            drop(process::run(&mut Command::new(repository().join("tests/lab/images"))))
        });
        let images = repository().join("target/lab/images.tar");
        Self::start_with(Some(images), Self::plain, Self::dev_consul)
    }

    fn start_with(
        images: Option<PathBuf>,
        sandbox: fn(&CgroupParent, &Path) -> Sandbox,
        consul: fn(&Sandbox, &Path) -> Consul,
    ) -> Self {
        // Nothing can be fetched from inside the namespace.
        let [nomad, ..] = ["nomad", "consul", "portmap", "busybox", ENVOYS[1]].map(tool);
        isolate();
        sh(&format!(
            "ip link add node type veth peer name void && ip addr add {NODE}/24 dev node && \
             ip link set node up && ip link set void up"
        ));
        let dir = tempfile::tempdir().unwrap();
        sh(&format!("chmod 755 {}", dir.path().display()));
        let cgroup = CgroupParent(format!("nomad-test-{:08x}", fastrand::u32(..)));
        let sandbox = sandbox(&cgroup, &dir.path().join("sandbox.log"));
        let consul = consul(&sandbox, &dir.path().join("consul"));
        let xds = Xds::start((NODE, 8502).into());
        xds.edit(|mesh| mesh.consul = Some(consul.clone()));
        let token = consul.token();
        let mut cluster = Self {
            sandbox,
            client: None,
            daemons: Vec::new(),
            consul,
            xds,
            token,
            hide_token: false,
            program: nomad.clone(),
            hcl: String::new(),
            variables: Vec::new(),
            cgroup,
            dir,
        };

        // A client that restarts slowly, or is kept down, must not lose its allocations.
        let role = json!({"enabled": true, "bootstrap_expect": 1, "heartbeat_grace": "10m"});
        let server = json!({"server": role, "consul": {"auto_advertise": false,
            "server_auto_join": false, "address": cluster.consul.address, "token": cluster.consul.token()}});
        let mut command = cluster.sandbox.command(nomad);
        command.args(["agent", "-config"]).arg(cluster.config("server", 4646, server));
        cluster.daemons.push(Process::start(&mut command, &cluster.path("server.log")));
        if let Some(images) = images {
            cluster.start_docker(images);
        }
        // A client that comes before the server's signing key loses 25 s.
        within(secs(60), "Nomad has a key", || {
            cluster.get("/.well-known/jwks.json")["keys"][0].is_object()
        });
        cluster.write_token_file();
        cluster.start_client();
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn config(&self, name: &str, port: u16, mut config: Value) -> PathBuf {
        config["name"] = name.into();
        config["disable_update_check"] = true.into();
        config["data_dir"] = json!(self.path(name));
        config["log_level"] = "warn".into();
        config["bind_addr"] = "127.0.0.1".into();
        config["advertise"] = json!({"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"});
        config["ports"] = json!({"http": port, "rpc": port + 1, "serf": port + 2});
        let path = self.path(&format!("{name}.json"));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    fn start_docker(&mut self, images: PathBuf) {
        fs::write(self.path("daemon.json"), "{}").unwrap();
        let mut command = self.sandbox.command("dockerd");
        command.args([
            "--bridge=none",
            "--iptables=false",
            "--log-level=warn",
            "--cgroup-parent",
            &self.cgroup.0,
        ]);
        command.arg("--config-file").arg(self.path("daemon.json"));
        self.daemons.push(Process::start(&mut command, &self.path("docker.log")));
        within(secs(60), "Docker is up", || process::outcome(self.docker().arg("info")).0 == 0);
        process::run(self.docker().args(["load", "--input"]).arg(images));
        // Nomad asks Consul which Envoy it prefers.
        let preferred = &self.consul.get("agent/self")["xDS"]["SupportedProxies"]["envoy"][0];
        for tag in ["dev".into(), format!("v{}", preferred.as_str().unwrap())] {
            let name = format!("envoy-keeper:{tag}");
            process::run(self.docker().args(["tag", "envoy-keeper-test:dev", &name]));
        }
        process::run(self.docker().args(["tag", "envoy-keeper-test-app:dev", "busybox:1.36"]));
    }

    /// Runs `envoy-keeper node …` as an operator would, and returns its status and its output.
    pub fn node(&self, line: &str) -> (i32, String) {
        let mut command = self.node_command(line);
        let (status, (out, err)) = process::outcome(command.env("CONSUL_HTTP_TOKEN", &self.token));
        let said = out + &err;
        assert!(self.token.is_empty() || !said.contains(&self.token), "a token was printed");
        (status, said)
    }

    /// Runs `node …` until its status and its output pass `is_expected`, and returns that output.
    #[track_caller]
    pub fn await_node(&self, line: &str, is_expected: impl Fn(i32, &str) -> bool) -> String {
        await_output(line, || self.node(line), is_expected)
    }

    fn node_command(&self, line: &str) -> Command {
        let mut command = self.sandbox.command(crate::keeper::program());
        command.arg("node").args(line.split(' ')).arg("--nomad-data-dir").arg(self.path("client"));
        command.env("CONSUL_HTTP_ADDR", self.consul.address.to_string());
        command
    }

    /// Starts `node watch` on Nomad's token file.
    pub fn watch(&self) -> Watch {
        let line = format!("watch --token-file {}", self.token_file().display());
        let process = Process::start(&mut self.node_command(&line), &self.path("watch.log"));
        soon("it serves", || traffic::get(&format!("{WATCH}/")).is_some());
        Watch { pid: process::children(process.pid())[0], process }
    }

    pub fn token_file(&self) -> PathBuf {
        self.path("consul.env")
    }

    pub fn write_token_file(&self) {
        fs::write(self.token_file(), format!("CONSUL_HTTP_TOKEN={}\n", self.token)).unwrap();
    }

    pub fn docker(&self) -> Command {
        self.sandbox.command("docker")
    }

    pub fn start_client(&mut self) {
        self.start_client_through(&[]);
    }

    /// `wrapper` gets the client's command line as its last arguments.
    pub fn start_client_through(&mut self, wrapper: &[&str]) {
        self.spawn_client(wrapper);
        within(secs(60), "the client is up", || {
            traffic::get("http://127.0.0.1:5646/v1/agent/health").is_some()
        });
        within(secs(60), "the node is ready", || self.get("/v1/nodes")[0]["Status"] == "ready");
    }

    pub fn spawn_client(&mut self, wrapper: &[&str]) {
        let client = json!({
            "client": {
                "enabled": true,
                "servers": ["127.0.0.1:4647"],
                "network_interface": "node",
                "cni_path": tool("portmap").parent(),
                "cgroup_parent": self.cgroup.0,
                "cpu_total_compute": 8000,
                "gc_disk_usage_threshold": 100,
                "options": {"fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean"},
                "meta": {"connect.sidecar_image": IMAGE, "connect.gateway_image": IMAGE},
            },
            "consul": {
                "address": self.consul.address,
                "grpc_address": self.xds.address,
                "token": if self.hide_token { &self.token } else { "" },
                "auto_advertise": false,
                "client_auto_join": false,
            },
        });
        self.write_client_hcl();
        let path =
            format!("{}/tests/lab/bin:{}", repository().display(), std::env::var("PATH").unwrap());
        let mut command = self.sandbox.command("env");
        command.args(wrapper).arg(&self.program).envs(self.variables.clone());
        command.args(["agent", "-config"]).arg(self.config("client", 5646, client));
        command
            .arg("-config")
            .arg(self.path("plugins.hcl"))
            .env("PATH", path)
            .env("CONSUL_HTTP_TOKEN", if self.hide_token { "" } else { &self.token });
        self.client = Some(Process::start(&mut command, &self.path("client.log")));
    }

    pub fn write_client_hcl(&self) {
        let plugins = r#"
            plugin "raw_exec" { config { enabled = true } }
            plugin "docker" {
              config {
                infra_image = "envoy-keeper-test-app:dev"
                gc { image = false }
              }
            }"#;
        fs::write(self.path("plugins.hcl"), format!("{plugins}\n{}", self.hcl)).unwrap();
    }

    pub fn stop_client(&mut self) {
        self.end_client(Signal::SIGINT);
    }

    pub fn end_client(&mut self, signal: Signal) {
        let mut client = self.client.take().unwrap();
        process::signal(process::children(client.pid())[0], signal);
        client.exit_code(secs(30));
    }

    /// Makes the token of the client's next start, and returns the old one, still valid.
    pub fn next_token(&mut self) -> String {
        let old = std::mem::replace(&mut self.token, self.consul.token());
        self.write_token_file();
        old
    }

    /// Restarts the Nomad client on a new agent token, and returns the old one, still valid.
    pub fn rotate_agent_token(&mut self) -> String {
        let old = self.next_token();
        self.restart_client();
        old
    }

    pub fn restart_client(&mut self) {
        self.stop_client();
        self.start_client();
    }

    pub fn get(&self, path: &str) -> Value {
        traffic::get(&format!("{API}{path}"))
            .and_then(|(_, body)| serde_json::from_str(&body).ok())
            .unwrap_or_default()
    }

    pub fn nomad(&self) -> Command {
        let mut command = Command::new(tool("nomad"));
        command.env_clear().env("NOMAD_ADDR", API);
        command
    }

    /// Makes an auth method that turns Nomad's identities for `audience` into service identities.
    pub fn trust_identities(&self, method: &str, audience: &str, selector: &str, service: &str) {
        let claims = ["nomad_job_id", "nomad_task", "nomad_service"]
            .map(|claim| (claim.to_owned(), json!(claim)));
        let config = json!({
            "JWKSURL": format!("{API}/.well-known/jwks.json"),
            "JWTSupportedAlgs": ["RS256"],
            "BoundAudiences": [audience],
            "ClaimMappings": Value::from_iter(claims),
        });
        self.consul.auth_method(method, "", config);
        self.consul.bind(method, selector, service);
    }

    /// Submits a job named `web`.
    pub fn submit(&self, hcl: &str) {
        fs::write(self.path("job.nomad.hcl"), hcl).unwrap();
        process::run(self.nomad().args(["job", "run", "-detach"]).arg(self.path("job.nomad.hcl")));
    }

    pub fn stop_job(&self) {
        process::run(self.nomad().args(["job", "stop", "-detach", "web"]));
        within(secs(60), "the allocation ends", || self.allocation()["ClientStatus"] == "complete");
    }

    pub fn allocation(&self) -> Value {
        let id = await_some("there is an allocation", secs(60), || {
            self.get("/v1/job/web/allocations")[0]["ID"].as_str().map(String::from)
        });
        self.get(&format!("/v1/allocation/{id}"))
    }

    pub fn task(&self, name: &str) -> Value {
        self.allocation()["TaskStates"][name].clone()
    }

    pub fn restarts(&self) -> u64 {
        let allocation = self.allocation();
        allocation["TaskStates"]
            .as_object()
            .unwrap()
            .values()
            .map(|task| task["Restarts"].as_u64().unwrap())
            .sum()
    }

    pub fn allocation_dir(&self) -> PathBuf {
        self.path("client/alloc").join(self.allocation()["ID"].as_str().unwrap())
    }

    pub fn sidecar_log(&self) -> String {
        fs::read_to_string(self.allocation_dir().join("alloc/logs/connect-proxy-web.stderr.0"))
            .unwrap_or_default()
    }

    /// The node's end of a port of the allocation.
    pub fn port(&self, label: &str) -> SocketAddr {
        let allocation = self.allocation();
        let ports = allocation["AllocatedResources"]["Shared"]["Ports"].as_array().unwrap();
        (
            NODE,
            ports.iter().find(|port| port["Label"] == label).unwrap()["Value"].as_u64().unwrap()
                as u16,
        )
            .into()
    }

    pub fn keeper(&self) -> Routes {
        Routes(self.port("keeper"))
    }

    /// Waits until the sidecar's keeper is healthy, which it is a moment after Envoy serves.
    #[track_caller]
    pub fn await_keeper(&self) {
        let health = format!("http://{}/health", self.port("keeper"));
        within(secs(60), "the keeper is healthy", || {
            traffic::get(&health).is_some_and(|(status, _)| status == 200)
        });
    }

    /// Waits until requests reach the application through the sidecar, and returns where they go.
    #[track_caller]
    pub fn await_serving(&self) -> SocketAddr {
        let proxy = self.port("connect-proxy-web");
        within(secs(90), "the sidecar serves", || traffic::edition(proxy).is_some());
        proxy
    }

    #[track_caller]
    pub fn assert_updates_arrive(&self) {
        let (edition, proxy) = (self.xds.publish(), self.port("connect-proxy-web"));
        soon("an xDS update arrives", || traffic::edition(proxy) == Some(edition));
    }

    /// The ID under which Nomad has registered the service.
    pub fn service_id(&self) -> String {
        self.id_of("web")
    }

    pub fn id_of(&self, name: &str) -> String {
        await_some("the service is registered", secs(60), || {
            let services = self.consul.get("agent/services");
            services
                .as_object()?
                .iter()
                .find(|(_, service)| service["Service"] == name)
                .map(|(id, _)| id.clone())
        })
    }

    /// Whether the catalog offers the instance to the mesh.
    pub fn is_in_mesh(&self) -> bool {
        self.consul.get("health/connect/web?passing")[0].is_object()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() && self.get("/v1/job/web/allocations")[0].is_object() {
            let log = self.sidecar_log();
            let lines: Vec<&str> = log.lines().filter(|line| !line.contains("][info][")).collect();
            eprintln!("--- sidecar\n{}", lines[..lines.len().min(30)].join("\n"));
            for (name, task) in self.allocation()["TaskStates"].as_object().into_iter().flatten() {
                let events = task["Events"].as_array().into_iter().flatten();
                events.for_each(|event| eprintln!("{name}: {}", event["DisplayMessage"]));
            }
        }
    }
}

/// A Nomad that does not pass its own token on makes each bootstrap with the anonymous one.
pub fn let_anyone_read_proxies(consul: &Api) {
    consul.set_anonymous_rules(r#"service_prefix "" { policy = "read" }"#);
}
