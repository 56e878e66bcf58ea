//! Installs, upgrades and removals of the packages under a real systemd.

use std::path::PathBuf;

use lab::process::run;
use lab::traffic::Connection;
use lab::*;

use crate::machine::Machine;
use crate::rhel;

/// The commands of one package manager.
struct Commands {
    install: String,
    upgrade: String,
    remove: String,
}

#[test]
fn the_deb_is_installed_upgraded_and_removed_at_the_cost_of_no_request() {
    let install = format!("dpkg --no-triggers --install {}/*.deb", crate::dist().display());
    let remove = "dpkg --no-triggers --purge envoy-keeper".into();
    assert_costs_no_request(&Commands { upgrade: install.clone(), install, remove });
}

#[test]
fn the_rpm_is_installed_upgraded_and_removed_at_the_cost_of_no_request() {
    let dist = crate::dist();
    // rpm upgrades only to a later version, so the same files are packed again as a second release.
    let later = tempfile::tempdir().unwrap();
    run(crate::in_repository(tool("cargo-generate-rpm"))
        .args(["--set-metadata", "release = '2'", "--payload-compress", "none", "--output"])
        .arg(later.path()));
    // Debian's rpm has its database outside the machine's own folders, and knows no installed file.
    let rpm = "rpm --dbpath /var/lib/rpm --nodeps";
    assert_costs_no_request(&Commands {
        install: format!("{rpm} --install {}/*.rpm", dist.display()),
        upgrade: format!("{rpm} --upgrade {}/*.rpm", later.path().display()),
        remove: format!("{rpm} --erase envoy-keeper"),
    });
}

fn assert_costs_no_request(package: &Commands) {
    let machine = Machine::boot("");
    let Machine { lab, keeper, .. } = &machine;
    let show =
        |unit: &str, key: &str| machine.sh(&format!("systemctl show --value -p {key} {unit}"));
    let (proxy, node) = ("envoy-keeper@web", "envoy-keeper-node");
    let runs_the_new_file = |unit: &str| {
        // The link of a file that has been replaced ends in "(deleted)".
        let program = format!("readlink /proc/{}/exe || true", show(unit, "MainPID"));
        machine.sh(&program) == "/usr/bin/envoy-keeper"
    };

    machine.sh(&package.install);
    // The keeper can read this token only as the user that the package has created.
    machine.sh(&format!(
        "echo {FIRST} >token; install -o envoy-keeper -m 600 token /etc/envoy-keeper; \
         echo ENVOY_KEEPER_LISTEN=127.0.0.1:19401 >/etc/envoy-keeper-node.env"
    ));
    machine.sh(&rhel::filter("envoy-keeper@"));
    machine.sh(&rhel::filter(node));
    machine.sh(&format!(
        "timeout 60 systemctl enable --now {proxy} {node} || systemctl status {proxy}"
    ));
    let (pid, envoy, load) = (show(proxy, "MainPID"), keeper.envoy(), lab.load());

    machine.sh(&package.upgrade);
    soon("both units run the new file", || runs_the_new_file(proxy) && runs_the_new_file(node));
    keeper.await_health(200, "ok");
    assert_eq!((show(proxy, "MainPID"), keeper.envoy()), (pid.clone(), envoy));
    assert_eq!(show(node, "UnitFileState"), "enabled");
    machine.rotate("second");
    let health = machine.sh("envoy-keeper health --socket /run/envoy-keeper/web/envoy-keeper.sock");
    assert!(health.contains("passing"));

    let users_files = "id envoy-keeper; find /etc/envoy-keeper* /etc/systemd/system/envoy-keeper* \
         -type f -printf '%u ' -exec sha256sum {} ';'";
    let before = machine.sh(users_files);
    machine.sh(&package.remove);
    assert_eq!(show(node, "ActiveState"), "inactive");
    assert_eq!(machine.sh("find /etc/systemd/system -type l -name 'envoy-keeper-node*'"), "");
    assert_eq!(
        machine.sh("find /usr/bin /usr/lib/systemd /usr/share/doc -type f -path '*envoy-keeper*'"),
        ""
    );
    assert_eq!(machine.sh(users_files), before);

    assert_eq!(show(proxy, "MainPID"), pid);
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
    machine.sh(&format!("systemctl stop {proxy}"));
    assert_eq!(show(proxy, "Result"), "success");
}

#[test]
#[ignore = "`make upgrade` builds the package that it needs, and runs it"]
fn the_package_upgrades_the_running_last_release_and_costs_no_request() {
    let released = PathBuf::from(std::env::var("RELEASED_PACKAGE").expect("run `make upgrade`"));
    let package = crate::dist().join("*.deb");
    let machine = Machine::boot("");
    let Machine { lab, keeper, .. } = &machine;
    let is_version = |version: &str| {
        keeper.get("/metrics").1.contains(&format!("envoy_keeper_info{{version=\"{version}\""))
    };
    machine.install(&released);
    // The last release's manual had people create the user.
    machine.sh("getent passwd envoy-keeper || useradd --system --no-create-home envoy-keeper");
    machine.sh("timeout 60 systemctl start envoy-keeper@web");
    let old = machine.sh("envoy-keeper --version | cut -d ' ' -f 2");
    assert!(is_version(&old) && old != env!("CARGO_PKG_VERSION"), "the last release is {old}");
    let pid = machine.sh("systemctl show --value -p MainPID envoy-keeper@web");
    let unit = || machine.sh("systemctl show -p MainPID -p NRestarts -p SubState envoy-keeper@web");
    let (before, envoy, load) = (unit(), keeper.envoy(), lab.load());
    let mut long = Connection::established(lab.layout.tcp);

    let said = machine.install(&package);
    assert!(!said.contains("downgrading"), "{said}");
    let program = format!("readlink /proc/{pid}/exe");
    soon("the new file runs", || machine.sh(&program) == "/usr/bin/envoy-keeper");
    soon("it answers", || is_version(env!("CARGO_PKG_VERSION")));
    throughout(secs(10), "the same processes serve", || long.request().is_ok() && unit() == before);
    assert_eq!(keeper.envoy(), envoy);

    lab.xds.grant("second");
    machine.sh("echo second >/etc/envoy-keeper/token");
    keeper.await_token("second");
    lab.xds.revoke(FIRST);
    lab.assert_updates_arrive();
    long.request().unwrap();
    load.assert_nothing_lost();
    machine.sh("systemctl stop envoy-keeper@web");
    assert_eq!(machine.sh("systemctl show --value -p Result envoy-keeper@web"), "success");
}
