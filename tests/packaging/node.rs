//! The .deb's `envoy-keeper-node.service`, under a real systemd beside real Nomad and Consul.

use std::fs;

use lab::nomad::Cluster;
use lab::process::{outcome, run};
use lab::*;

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
fn the_nodes_unit_follows_rotations_across_its_own_crash_and_an_upgrade() {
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
    sh(&cluster, &crate::with_rhel_8s_filter("envoy-keeper-node"));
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

    sh(&cluster, "systemctl start envoy-keeper-node; dpkg --no-triggers --remove envoy-keeper");
    assert_eq!(pid(&cluster), "0");
    assert_eq!(sh(&cluster, "find /etc/systemd/system -type l -name 'envoy-keeper*'"), "");
}
