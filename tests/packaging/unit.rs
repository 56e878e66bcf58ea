//! What keeps the unit from serving, and how an operator learns the remedy.

use lab::nomad::await_output;
use lab::traffic::Load;
use lab::xds::Feature;
use lab::*;

use crate::machine::Machine;

/// Waits until health names each of `lines`, and then adds them to the unit as the manual shows.
#[track_caller]
fn follow_remedy(machine: &Machine, name: &str, manual: &str, lines: &[&str]) {
    soon("health names the remedy", || {
        let health = machine.keeper.get("/health").1;
        lines.iter().all(|line| health.contains(line))
    });
    let drop_in = format!("[Service]\n{}\n", lines.join("\n"));
    assert!(manual.contains(&drop_in), "the manual lacks:\n{drop_in}");
    machine.lab.write(name, drop_in);
    machine.sh(&format!(
        "install -D -m 644 -t /etc/systemd/system/envoy-keeper@web.service.d {name}; \
         systemctl daemon-reload; timeout 60 systemctl restart envoy-keeper@web"
    ));
    machine.keeper.await_health(200, "ok");
}

#[test]
fn a_gateway_serves_port_443_and_logs_to_a_file_once_each_remedy_is_followed() {
    let package = crate::dist().join("*.deb");
    let machine = Machine::boot("ENVOY_KEEPER_GATEWAY=ingress");
    let (lab, https) = (&machine.lab, machine.lab.at(443));
    lab.xds.edit(|mesh| mesh.gateway = true);
    lab.set_layout(Some(Layout { inbound: https, ..lab.layout }));
    machine.install(&package);
    machine.sh(
        "install -d -o envoy-keeper /var/log/envoy; systemctl start --no-block envoy-keeper@web",
    );

    let capability =
        ["AmbientCapabilities=CAP_NET_BIND_SERVICE", "CapabilityBoundingSet=CAP_NET_BIND_SERVICE"];
    follow_remedy(&machine, "port.conf", include_str!("../../docs/gateways.md"), &capability);
    let load = Load::start(https);
    machine.rotate("second");
    load.assert_nothing_lost();

    let logger = "extensions.access_loggers.file.v3.FileAccessLog";
    lab.switch_on([Feature::AccessLog(logger, json!({"path": "/var/log/envoy/access.log"}))]);
    let folder = ["ReadWritePaths=/var/log/envoy"];
    follow_remedy(&machine, "log.conf", include_str!("../../docs/standalone.md"), &folder);
    assert!(traffic::edition(https).is_some());
    // Envoy writes its access log out every ten seconds, and as it stops.
    machine.sh("systemctl stop envoy-keeper@web; grep GET /var/log/envoy/access.log");
}

#[test]
fn a_start_that_waits_for_consul_names_the_address_in_the_units_status() {
    let package = crate::dist().join("*.deb");
    let machine = Machine::boot("");
    let nowhere = machine.lab.at(1).to_string();
    machine.install(&package);
    machine.sh(&format!(
        "echo CONSUL_HTTP_ADDR={nowhere} >/etc/envoy-keeper/web.env; \
         systemctl enable --now --no-block envoy-keeper@web"
    ));
    await_output(
        "systemctl status",
        || (0, machine.sh("systemctl status --full --lines 0 envoy-keeper@web || true")),
        |_, status| status.contains("activating (start)") && status.contains(&nowhere),
    );
}
