//! The node's unit and commands, under RHEL 8's filter and beside real Nomad and Consul.

use std::fs;

use lab::nomad::{Cluster, NODE, await_output};
use lab::process::{outcome, run};
use lab::*;

use crate::rhel;

const JOB: &str = r#"
    job "web" {
      group "web" {
        service {
          name = "web"
          check {
            type     = "script"
            task     = "sleep"
            command  = "/bin/true"
            interval = "1s"
            timeout  = "5s"
          }
        }
        task "sleep" {
          driver = "raw_exec"
          config {
            command = "/bin/sleep"
            args    = ["600"]
          }
        }
      }
    }"#;

#[test]
fn the_nodes_unit_and_commands_follow_rotations_across_a_crash_and_an_upgrade() {
    let install = format!("dpkg --no-triggers --install {}/*.deb", crate::dist().display());
    let mut cluster = Cluster::with_systemd();
    let shell = |cluster: &Cluster, script: &str| {
        let mut command = cluster.sandbox.command("sh");
        command.args(["-ec", &format!("exec 2>&1; {script}")]);
        command
    };
    let sh = |cluster: &Cluster, script: &str| run(&mut shell(cluster, script));
    soon("systemd is up", || {
        outcome(&mut shell(&cluster, "systemctl is-active multi-user.target")).0 == 0
    });
    cluster.submit(JOB);
    let id = cluster.service_id();

    // The sandbox has no journal, so the unit logs to a file.
    let log =
        format!("[Service]\nStandardOutput=append:{}\n", cluster.path("sandbox.log").display());
    fs::write(cluster.path("log.conf"), log).unwrap();
    // As on a real node, Consul's data is closed to all but its own user.
    let set_up = format!(
        "cd {}; {install}; install -D -t /etc/systemd/system/service.d log.conf; \
         mkdir /etc/nomad.d; ln -s $PWD/consul.env /etc/nomad.d; chown -R 4242 consul/data; chmod 700 consul/data; \
         systemctl enable --now envoy-keeper-node",
        cluster.path("").display()
    );
    sh(&cluster, &rhel::filter("envoy-keeper-node"));
    // Looking up a name takes a thread, which is what the filter could forbid.
    sh(
        &cluster,
        &format!(
            "echo {NODE} agent.test >>/etc/hosts; \
         echo CONSUL_HTTP_ADDR=agent.test:8500 >/etc/envoy-keeper-node.env"
        ),
    );
    sh(&cluster, &set_up);

    let pid =
        |cluster: &Cluster| sh(cluster, "systemctl show --value -p MainPID envoy-keeper-node");
    let page = || traffic::get("http://127.0.0.1:19401/metrics").unwrap_or_default().1;
    for upset in ["systemctl kill --signal KILL envoy-keeper-node", &install] {
        soon("the unit sees Nomad's token", || {
            page().contains("registrations{token=\"current\"} 1\n")
        });
        let before = pid(&cluster);
        sh(&cluster, upset);
        soon("the unit runs again", || ![&*before, "0"].contains(&&*pid(&cluster)));
        let old = cluster.rotate_agent_token();
        within(secs(70), "the service and its check have moved", || {
            !cluster.consul.has_saved(&old) && !cluster.consul.has_marks()
        });
        assert_eq!(cluster.consul.registration_token(&id), Some(cluster.token.clone()));
    }
    sh(
        &cluster,
        "systemctl stop envoy-keeper-node; systemd-analyze verify --man=no envoy-keeper-node.service",
    );
    assert_eq!(sh(&cluster, "systemctl show --value -p Result envoy-keeper-node"), "success");

    // With the unit stopped, this rotation is left to the commands.
    let old = cluster.rotate_agent_token();
    fs::write(cluster.path("old.token"), &old).unwrap();
    let node = |line: &str| {
        let command = format!("/usr/bin/envoy-keeper node {line}");
        let (status, (said, _)) = outcome(&mut shell(&cluster, &rhel::run(&command)));
        (status, said)
    };
    await_output(
        "status",
        || node("status"),
        |code, said| code == 2 && said.contains("superseded"),
    );
    let (status, said) =
        node(&format!("release --old-token-file {}", cluster.path("old.token").display()));
    assert_eq!(status, 0, "{said}");
    assert!(!cluster.consul.has_saved(&old));
    assert_eq!(cluster.consul.registration_token(&id), Some(cluster.token.clone()));
    let current = "registrations{token=\"current\"} 1\n";
    await_output("metrics", || node("metrics"), |code, said| code == 0 && said.contains(current));
    await_output(
        "doctor",
        || node("doctor"),
        |code, said| code == 0 && said.contains("ok   nomad data"),
    );
}
