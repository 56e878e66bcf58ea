//! As root, the `node` commands need no option, however the agents are laid out.

use lab::fleet::{Fleet, Machine, Setup};
use lab::*;

const CONSUL_FILE: (&str, &str) =
    ("/etc/consul.d/consul.hcl", "data_dir = \"/opt/consul\"\n@CONSUL@");
const NOMAD_FILE: (&str, &str) = (
    "/etc/nomad.d/nomad.hcl",
    "data_dir = \"/opt/nomad/data\"\nclient { servers = [\"10.99.0.1\"] }\n@NOMAD@",
);
const ENV_FILE: (&str, &str) =
    ("/etc/nomad.d/nomad.env", "NOMAD_SKIP_VERIFY=1\nCONSUL_HTTP_TOKEN=@TOKEN@\n");
const UNIT: (&str, &str) = (
    "/etc/systemd/system/nomad.service",
    "[Service]\nEnvironmentFile=-/etc/nomad.d/nomad.env\n\
     ExecStart=/usr/bin/nomad agent -config /etc/nomad.d\nKillMode=process\nKillSignal=SIGINT\n",
);

/// As HashiCorp's packages have it: Consul has a user of its own, and Nomad's unit reads `nomad.env`.
pub const PACKAGES: Setup = Setup {
    files: &[CONSUL_FILE, NOMAD_FILE, ENV_FILE, UNIT],
    consul: "install -d -o 990 -m 700 /opt/consul
        exec setpriv --reuid 990 --regid 990 --clear-groups $CONSUL agent -config-dir=/etc/consul.d/",
    nomad: "set -a; . /etc/nomad.d/nomad.env; exec $NOMAD agent -config /etc/nomad.d",
};

/// The same, with the token in Nomad's configuration, beside Vault's.
const TOKEN_IN_HCL: Setup = Setup {
    files: &[
        CONSUL_FILE,
        NOMAD_FILE,
        (
            "/etc/nomad.d/tokens.hcl",
            "consul {\n  token = \"@TOKEN@\"\n}\nvault {\n  token = \"hvs.vaults\"\n}\n",
        ),
        ("/etc/nomad.d/nomad.env", ""),
        UNIT,
    ],
    ..PACKAGES
};

/// As Vault's template needs it, and as the README of 0.2.0 had it for every node. The first token
/// has stayed in `nomad.env`.
const SECOND_FILE: Setup = Setup {
    files: &[
        CONSUL_FILE,
        NOMAD_FILE,
        ("/etc/nomad.d/nomad.env", "CONSUL_HTTP_TOKEN=0f1e2d3c-4b5a-4978-8695-a4b3c2d1e0f9\n"),
        ("/etc/nomad.d/consul.env", "CONSUL_HTTP_TOKEN=@TOKEN@\n"),
        UNIT,
        (
            "/etc/systemd/system/nomad.service.d/override.conf",
            "[Service]\nEnvironmentFile=/etc/nomad.d/consul.env\n",
        ),
    ],
    nomad: "set -a; . /etc/nomad.d/nomad.env; . /etc/nomad.d/consul.env
        exec $NOMAD agent -config /etc/nomad.d",
    ..PACKAGES
};

const OTHER_FOLDERS: Setup = Setup {
    files: &[
        ("/etc/consul.d/consul.hcl", "@CONSUL@"),
        ("/etc/consul.d/ports.hcl", "ports { http = 8555 }"),
        NOMAD_FILE,
        (
            "/etc/nomad.d/site.hcl",
            r#"data_dir = "/var/lib/nomad"
            client { alloc_dir = "/srv/allocations", state_dir = "/srv/state" }
            consul { address = "127.0.0.1:8555" }"#,
        ),
        ("/etc/nomad.d/token", "@TOKEN@\n"),
    ],
    consul: "cd /srv; exec $CONSUL agent -config-file /etc/consul.d/consul.hcl \
             -config-file /etc/consul.d/ports.hcl -data-dir consul",
    nomad: "CONSUL_HTTP_TOKEN_FILE=/etc/nomad.d/token exec $NOMAD agent -config=/etc/nomad.d",
};

const JSON: Setup = Setup {
    files: &[
        ("/etc/consul/base/lab.hcl", "@CONSUL@"),
        ("/etc/consul/site/node.json", r#"{"data_dir": "/srv/consul", "client_addr": "@IP@"}"#),
        ("/etc/nomad/base/lab.hcl", "@NOMAD@"),
        (
            "/etc/nomad/base/node.json",
            r#"{"data_dir": "/srv/unused", "client": [{"servers": ["10.99.0.1"]}]}"#,
        ),
        (
            "/etc/nomad/site/node.json",
            r#"{"data_dir": "/srv/nomad", "vault": {"token": "hvs.vaults"},
                "consul": {"address": "@IP@:8500", "token": "@TOKEN@"}}"#,
        ),
    ],
    consul: "exec $CONSUL agent -config-dir /etc/consul/base -config-dir /etc/consul/site",
    nomad: "cd /etc/nomad; exec $NOMAD agent -config base -config site",
};

const SERVER_AND_CLIENT: Setup = Setup {
    files: &[
        CONSUL_FILE,
        (
            "/etc/nomad.d/nomad.hcl",
            "data_dir = \"/opt/nomad/data\"\nserver { enabled = true, bootstrap_expect = 1 }\n@NOMAD@",
        ),
        ENV_FILE,
        UNIT,
    ],
    ..PACKAGES
};

/// Consul has the processes and the mounts of a container, and the host's network.
const CONTAINER: Setup = Setup {
    files: &[("/var/lib/volume/config/consul.hcl", "@CONSUL@"), NOMAD_FILE, ENV_FILE, UNIT],
    consul: "exec unshare --pid --fork --mount-proc sh -ec 'mount --bind /var/lib/volume /srv
        exec $CONSUL agent -data-dir=/srv/data -config-dir=/srv/config'",
    ..PACKAGES
};

const SOCKET: Setup = Setup {
    files: &[
        CONSUL_FILE,
        ("/etc/consul.d/http.hcl", r#"addresses { http = "unix:///opt/consul/http.sock" }"#),
        NOMAD_FILE,
        (
            "/etc/nomad.d/nomad.env",
            "CONSUL_HTTP_ADDR=unix:///opt/consul/http.sock\nCONSUL_HTTP_TOKEN=@TOKEN@\n",
        ),
        UNIT,
    ],
    ..PACKAGES
};

const TLS_FILES: [(&str, &str); 4] = [
    ("/etc/tls/ca.pem", "@CA@"),
    ("/etc/tls/agent.pem", "@CERTIFICATE@"),
    ("/etc/tls/agent.key", "@KEY@"),
    (
        "/etc/consul.d/tls.hcl",
        r#"ports { http = -1, https = 8501 }
        verify_incoming_https = true
        ca_file = "/etc/tls/ca.pem"
        cert_file = "/etc/tls/agent.pem"
        key_file = "/etc/tls/agent.key""#,
    ),
];

const MUTUAL_TLS: Setup = Setup {
    files: &[
        CONSUL_FILE,
        TLS_FILES[0],
        TLS_FILES[1],
        TLS_FILES[2],
        TLS_FILES[3],
        NOMAD_FILE,
        ENV_FILE,
        UNIT,
        (
            "/etc/nomad.d/tls.hcl",
            r#"consul {
              address   = "127.0.0.1:8501"
              ssl       = true
              ca_file   = "/etc/tls/ca.pem"
              cert_file = "/etc/tls/agent.pem"
              key_file  = "/etc/tls/agent.key"
            }"#,
        ),
    ],
    ..PACKAGES
};

const JOB: &str = r#"
    job "everywhere" {
      type = "system"
      group "sleep" {
        service { name = "sleep" }
        task "sleep" {
          driver = "raw_exec"
          config {
            command = "/bin/sleep"
            args    = ["600"]
          }
        }
      }
    }"#;

#[track_caller]
fn await_safe(machine: &Machine, old: &str, options: &str) {
    let line = format!("release --old-token-file /run/old.token{options}");
    let verdict = format!("{}. It is safe to delete", keeper::fingerprint(old));
    machine.await_node(&line, |status, said| status == 0 && said.contains(&verdict));
}

/// The files in Consul's data folder that have `token`.
fn holders(machine: &Machine, token: &str) -> String {
    machine.sh(&format!("grep -rlsF {token} /opt/consul /srv/consul /var/lib/volume || true"))
}

fn start_job(fleet: &Fleet, setup: Setup) -> Machine {
    let mut machine = fleet.machine(2, setup, fleet.consul.token());
    nomad::let_anyone_read_proxies(&fleet.consul);
    machine.start_nomad();
    machine.submit(JOB);
    within(secs(90), "the service is in the catalog", || {
        fleet.consul.get("catalog/service/sleep")[0].is_object()
    });
    assert_ne!(holders(&machine, &machine.token), "");
    machine
}

/// Rotates by hand, as the README says. `doctor` and `release` get `options`.
fn assert_rotates(setup: Setup, options: &str) {
    let fleet = Fleet::start();
    let mut machine = start_job(&fleet, setup);
    let doctor = format!("doctor{options}");
    machine.await_node("status", |status, _| status == 0);
    machine.await_node(&doctor, |status, said| status == 0 && said.contains("warn watch"));
    let watch = machine.watch(&[]);
    machine.await_node(&doctor, |_, said| {
        let is_fine = |line: &str| line.starts_with("ok ") || line.starts_with("warn sidecars");
        let has_allocation = |line: &str| line.contains("allocations in") && line.ends_with(": 1");
        said.lines().all(is_fine) && said.lines().any(has_allocation)
    });

    let (file, _) = setup.files.iter().find(|(_, text)| text.contains("@TOKEN@")).unwrap();
    machine.sh(&format!("cp {file} /run/old.token"));
    let old = machine.write_token(fleet.consul.token());
    machine.await_node("release --timeout 0s", |status, said| {
        status == 1 && said.contains("restart Nomad")
    });
    machine.stop_nomad();
    soon("the services are marked while Nomad is down", || watch.log().contains("asked Nomad"));
    machine.start_nomad();
    machine.await_node("metrics", |_, page| {
        page.contains("{token=\"superseded\"} 0") && !page.contains("{token=\"current\"} 0")
    });
    await_safe(&machine, &old, options);
    assert_eq!(holders(&machine, &old), "");
    fleet.consul.revoke(&old);
    machine.await_node("status", |status, _| status == 0);
    let health = || (0, machine.sh("curl -s --noproxy '*' 127.0.0.1:19401/health"));
    nomad::await_output("/health", health, |_, said| {
        assert!(!said.contains("critical") && !said.contains("token_"), "{said}");
        said.contains("passing")
    });
}

macro_rules! layouts {
    ($($name:ident: $setup:expr,)*) => {
        $(#[test]
        fn $name() {
            assert_rotates($setup, "");
        })*
    };
}

layouts! {
    hashicorps_packages: PACKAGES,
    token_in_hcl: TOKEN_IN_HCL,
    token_in_a_second_file: SECOND_FILE,
    other_data_folders: OTHER_FOLDERS,
    json_in_several_folders: JSON,
    server_and_client_in_one_process: SERVER_AND_CLIENT,
    consul_in_a_container: CONTAINER,
    consul_on_a_socket: SOCKET,
    consul_behind_mutual_tls: MUTUAL_TLS,
}

#[test]
fn a_node_that_followed_the_readme_of_0_2_0_rotates_with_its_commands() {
    assert_rotates(SECOND_FILE, " --token-file /etc/nomad.d/consul.env");
}

#[test]
fn release_needs_no_nomad_and_every_command_follows_the_units_settings() {
    let fleet = Fleet::start();
    let files = &[CONSUL_FILE, TLS_FILES[0], TLS_FILES[1], TLS_FILES[2], TLS_FILES[3]];
    let machine = fleet.machine(2, Setup { files, ..PACKAGES }, String::new());
    let old = fleet.consul.token();
    let register = |token: &str| {
        machine.sh(&format!(
            "cd /etc/tls; $CONSUL services register -name by-hand -token {token} \
             -http-addr https://127.0.0.1:8501 -ca-file ca.pem -client-cert agent.pem -client-key agent.key"
        ))
    };
    register(&old);
    machine.write("/run/old.token", &old);
    machine.await_node("release --old-token-file /run/old.token", |status, said| {
        status == 1 && said.contains("service  by-hand") && !said.contains("unknown")
    });
    register(&fleet.consul.token());
    await_safe(&machine, &old, "");
    machine.await_node("status", |status, _| status == 0);

    machine.write("/etc/envoy-keeper-node.env", "ENVOY_KEEPER_CONSUL_DATA_DIR=/of/the/unit\n");
    for line in ["status", "doctor", "metrics", "release"] {
        machine.await_node(line, |_, said| said.contains("cannot read /of/the/unit"));
    }
}

#[test]
fn where_consul_blocks_its_acl_endpoints_services_move_and_only_a_dead_token_is_dead() {
    const BLOCK: (&str, &str) =
        ("/etc/consul.d/block.hcl", r#"http_config { block_endpoints = ["/v1/acl"] }"#);
    let fleet = Fleet::start();
    let setup = Setup { files: &[CONSUL_FILE, BLOCK, NOMAD_FILE, ENV_FILE, UNIT], ..PACKAGES };
    let mut machine = start_job(&fleet, setup);
    machine.await_node("status", |status, _| status == 0);
    machine.await_node("doctor", |status, said| status == 0 && said.contains("block_endpoints"));
    let watch = machine.watch(&[]);
    soon("it sees Nomad", || watch.log().contains("runs on"));
    let old = machine.write_token(fleet.consul.token());
    machine.stop_nomad();
    machine.start_nomad();
    within(secs(70), "the services move", || holders(&machine, &old).is_empty());
    assert!(!watch.log().contains("does not know"), "{}", watch.log());
    fleet.consul.revoke(&machine.token);
    machine.await_node("status", |_, said| said.contains("critical acl_not_found"));
}
