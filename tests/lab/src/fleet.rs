//! Several machines, each with its own network, `/etc`, Consul client agent and Nomad client.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::consul::{Api, Consul};
use crate::host::{CgroupParent, Sandbox, isolate};
use crate::nomad::{NODE as SERVERS, await_output};
use crate::pki::Ca;
use crate::process::{self, Process, sh};
use crate::xds::Xds;
use crate::{ENVOYS, Signal, repository, secs, tool, traffic, within};

/// What `@CONSUL@` and `@NOMAD@` stand for in a machine's files.
const CONSUL: &str = r#"
    disable_update_check = true
    disable_host_node_id = true
    node_name = "@IP@"
    bind_addr = "@IP@"
    retry_join = ["10.99.0.1"]
    log_level = "warn"
    primary_datacenter = "dc1"
    ports { dns = -1, grpc = 8503 }
    acl { enabled = true, default_policy = "deny", tokens { agent = "@AGENT@" } }
"#;
const NOMAD: &str = r#"
    disable_update_check = true
    name = "@IP@"
    bind_addr = "@IP@"
    log_level = "warn"
    client {
      enabled = true
      network_interface = "node"
      cni_path = "@CNI@"
      cgroup_parent = "@CGROUP@"
      cpu_total_compute = 8000
      gc_disk_usage_threshold = 100
      options { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }
    }
    consul { grpc_address = "@XDS@", client_auto_join = false, server_auto_join = false }
    plugin "raw_exec" { config { enabled = true } }
"#;

/// How a machine is laid out. In its files, `@TOKEN@` is Nomad's token.
#[derive(Clone, Copy)]
pub struct Setup {
    pub files: &'static [(&'static str, &'static str)],
    /// Shell scripts that run the agents, whose programs are `$CONSUL` and `$NOMAD`.
    pub consul: &'static str,
    pub nomad: &'static str,
}

/// The servers, on a bridge that the machines join.
pub struct Fleet {
    _nomad: Process,
    pub consul: Consul,
    dir: tempfile::TempDir,
}

pub struct Machine {
    sandbox: Sandbox,
    nomad: Option<Process>,
    consul: Process,
    pub ip: Ipv4Addr,
    /// The token that is in its files now.
    pub token: String,
    pub xds: Xds,
    setup: Setup,
    words: Vec<(&'static str, String)>,
    logs: PathBuf,
    _cgroup: CgroupParent,
}

impl Fleet {
    pub fn start() -> Self {
        // Nothing can be fetched from inside the namespace.
        let [nomad, ..] = ["nomad", "consul", "portmap", "busybox", ENVOYS[1]].map(tool);
        isolate();
        sh(&format!(
            "ip link add fleet type bridge && ip addr add {SERVERS}/24 dev fleet && ip link set fleet up"
        ));
        let dir = tempfile::tempdir().unwrap();
        let consul = Consul::server(SERVERS.into(), &dir.path().join("consul"), json!({}));
        let config = json!({
            "disable_update_check": true, "data_dir": dir.path().join("nomad"), "bind_addr": SERVERS,
            "server": {"enabled": true, "bootstrap_expect": 1, "heartbeat_grace": "10m"},
            "consul": {"auto_advertise": false, "server_auto_join": false},
        });
        fs::write(dir.path().join("nomad.json"), config.to_string()).unwrap();
        let mut command = Command::new(nomad);
        command.env_clear().args(["agent", "-config"]).arg(dir.path().join("nomad.json"));
        let nomad = Process::start(&mut command, &dir.path().join("nomad.log"));
        await_key(SERVERS);
        Self { _nomad: nomad, consul, dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Starts a machine and its Consul agent, with `token` in Nomad's files.
    pub fn machine(&self, number: u8, setup: Setup, token: String) -> Machine {
        let (ip, logs) = (Ipv4Addr::new(10, 99, 0, number), self.path(&number.to_string()));
        let sandbox = Sandbox::machine(&logs.with_extension("sandbox"), "fleet", ip);
        let xds = Xds::start((SERVERS, 8600 + u16::from(number)).into());
        xds.edit(|mesh| mesh.consul = Some(Api { address: (ip, 8500).into(), data: "".into() }));
        let cgroup = CgroupParent(format!("nomad-test-{:08x}", fastrand::u32(..)));
        let ca = Ca::named("agents");
        let pair = ca.issue("127.0.0.1");
        let words = vec![
            ("@CONSUL@", CONSUL.into()),
            ("@NOMAD@", NOMAD.into()),
            ("@IP@", ip.to_string()),
            ("@AGENT@", self.consul.token()),
            ("@CNI@", tool("portmap").parent().unwrap().display().to_string()),
            ("@CGROUP@", cgroup.0.clone()),
            ("@XDS@", xds.address.to_string()),
            ("@CA@", ca.pem()),
            ("@CERTIFICATE@", pair.certificate),
            ("@KEY@", pair.key),
        ];
        for (path, text) in setup.files {
            sandbox.write(path, &fill(text, &words, &token));
        }
        let consul =
            Process::start(&mut shell(&sandbox, setup.consul), &logs.with_extension("consul"));
        within(secs(60), "the agent has joined", || {
            self.consul.get(&format!("health/node/{ip}"))[0]["Status"] == "passing"
        });
        Machine {
            sandbox,
            nomad: None,
            consul,
            ip,
            token,
            xds,
            setup,
            words,
            logs,
            _cgroup: cgroup,
        }
    }
}

impl Machine {
    pub fn restart_consul(&mut self) {
        process::signal(process::children(self.consul.pid())[0], Signal::SIGKILL);
        self.consul.exit_code(secs(30));
        let mut command = shell(&self.sandbox, self.setup.consul);
        self.consul = Process::start(&mut command, &self.logs.with_extension("consul"));
        self.sh("curl -sf --noproxy '*' --retry 60 --retry-delay 1 --retry-all-errors 127.0.0.1:8500/v1/status/leader");
    }

    pub fn start_nomad(&mut self) {
        let mut command = shell(&self.sandbox, self.setup.nomad);
        self.nomad = Some(Process::start(&mut command, &self.logs.with_extension("nomad")));
        await_key(self.ip);
    }

    pub fn stop_nomad(&mut self) {
        let mut nomad = self.nomad.take().unwrap();
        process::signal(process::children(nomad.pid())[0], Signal::SIGINT);
        nomad.exit_code(secs(30));
    }

    /// Puts `next` in the files that have Nomad's token, and returns the old token.
    pub fn write_token(&mut self, next: String) -> String {
        for (path, text) in self.setup.files.iter().filter(|(_, text)| text.contains("@TOKEN@")) {
            self.write(path, &fill(text, &self.words, &next));
        }
        std::mem::replace(&mut self.token, next)
    }

    pub fn write(&self, path: &str, text: &str) {
        self.sandbox.write(path, text);
    }

    pub fn sh(&self, script: &str) -> String {
        process::run(&mut shell(&self.sandbox, script))
    }

    pub fn submit(&self, job: &str) {
        self.write("/run/job.hcl", job);
        self.sh(&format!("$NOMAD job run -detach -address http://{}:4646 /run/job.hcl", self.ip));
    }

    /// Runs `envoy-keeper node …` as root, with no variable, until its status and its output pass.
    #[track_caller]
    pub fn await_node(&self, line: &str, is_expected: impl Fn(i32, &str) -> bool) -> String {
        let run = || {
            let (status, (out, err)) = process::outcome(&mut self.node_command(line));
            (status, out + &err)
        };
        await_output(line, run, is_expected)
    }

    pub fn watch(&self, variables: &[(&str, &str)]) -> Process {
        let mut command = self.node_command("watch");
        Process::start(command.envs(variables.to_vec()), &self.logs.with_extension("watch"))
    }

    fn node_command(&self, line: &str) -> Command {
        let mut command = self.sandbox.command(crate::keeper::program());
        command.arg("node").args(line.split(' '));
        command
    }
}

fn fill(text: &str, words: &[(&str, String)], token: &str) -> String {
    words
        .iter()
        .fold(text.replace("@TOKEN@", token), |text, (word, value)| text.replace(word, value))
}

fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let path =
        format!("{}/tests/lab/bin:{}", repository().display(), std::env::var("PATH").unwrap());
    let mut command = sandbox.command("sh");
    command
        .args(["-ec", script])
        .env("PATH", path)
        .env("CONSUL", tool("consul"))
        .env("NOMAD", tool("nomad"));
    command
}

/// Waits until the Nomad agent at `ip` has a server that can sign identities.
fn await_key(ip: Ipv4Addr) {
    within(secs(60), "Nomad has a key", || {
        let keys = traffic::get(&format!("http://{ip}:4646/.well-known/jwks.json"));
        keys.is_some_and(|(_, keys)| keys.contains("kid"))
    });
}
