//! What is shipped: the packages, the unit, the jobs and the alert rules. These tests need root.

mod machine;
mod node;
mod rhel;
mod unit;
mod upgrade;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use lab::process::{outcome, run, sh};
use lab::*;

fn in_repository(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(repository());
    command
}

/// Makes the packages, once, and returns their folder.
fn dist() -> PathBuf {
    static MADE: Once = Once::new();
    let folder = repository().join("target/dist");
    MADE.call_once(|| {
        let _ = fs::remove_dir_all(&folder);
        run(in_repository("make").arg("dist"));
    });
    folder
}

fn assert_rotates(lab: &Lab, program: &Path) {
    let keeper = lab.keeper().program(program).start();
    let (load, old) = (lab.load(), keeper.envoy());
    assert!(process::proc_file(keeper.pid(), "cmdline").starts_with(program.to_str().unwrap()));
    lab.supply("second");
    keeper.await_successor(old);
    lab.xds.revoke(FIRST);
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn the_packages_are_whole_and_the_debs_keeper_rotates_a_token() {
    let (lab, dist) = (Lab::new(), dist());
    let in_dist = |script: &str| sh(&format!("cd {}; {script}", dist.display()));
    assert_eq!(in_dist("sha256sum --check SHA256SUMS").matches(": OK").count(), 3);
    let rpm = format!("rpm --dbpath {} --query --list --package *.rpm", lab.arg("rpm"));
    for listing in ["tar -tf *.tar.gz", "dpkg --contents *.deb", &rpm] {
        let files = in_dist(listing);
        for name in [
            "envoy-keeper@.service",
            "envoy-keeper-node.service",
            "envoy-keeper.1",
            "envoy-keeper-node-watch.1",
            "_envoy-keeper",
            "envoy-keeper.fish",
            "systemd/example.env",
            "envoy-keeper-node.hcl",
            "prometheus.yml",
            "dashboard.json",
            "CHANGELOG.md",
            "LICENSE-MIT",
        ] {
            assert!(files.contains(name), "{listing} lacks {name}:\n{files}");
        }
    }

    in_dist(&format!("dpkg --extract *.deb {}", lab.arg("root")));
    let program = lab.path("root/usr/bin/envoy-keeper");
    let (_, (out, err)) = outcome(Command::new("ldd").arg(&program));
    assert!(out.contains("statically linked") || err.contains("not a dynamic"), "{out}{err}");
    assert_rotates(&lab, &program);

    // The unit is checked as it is shipped, except that it names the unpacked program.
    let unit =
        fs::read_to_string(lab.path("root/usr/lib/systemd/system/envoy-keeper@.service")).unwrap();
    lab.write(
        "envoy-keeper@.service",
        unit.replace("/usr/bin/envoy-keeper", program.to_str().unwrap()),
    );
    let mut verify = Command::new("systemd-analyze");
    verify
        .args(["verify", "--man=no", "--recursive-errors=no"])
        .arg(lab.path("envoy-keeper@web.service"));
    assert_eq!(outcome(&mut verify), (0, Default::default()));
}

#[test]
fn cargo_install_from_git_gives_a_keeper_that_rotates_a_token() {
    let lab = Lab::new();
    // The script makes a repository of the files as they are now, whether committed or not.
    let copy = format!(
        "mkdir {0}; git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C {0}; \
         cd {0}; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm copy",
        lab.arg("source")
    );
    run(in_repository("sh").args(["-ec", &copy]));
    let mut install = Command::new("cargo");
    install.args([
        "install",
        "--locked",
        "--debug",
        "--git",
        &format!("file://{}", lab.arg("source")),
    ]);
    install
        .arg("--root")
        .arg(lab.path("installed"))
        .arg("--target-dir")
        .arg(repository().join("target"));
    run(install.current_dir(lab.path("")));
    assert_rotates(&lab, &lab.path("installed/bin/envoy-keeper"));
}

#[test]
fn the_jobs_validate_with_no_variables_set() {
    let jobs: Vec<_> =
        fs::read_dir(repository().join("packaging/nomad")).unwrap().flatten().collect();
    assert_eq!(jobs.len(), 5);
    // With no agent at this address, Nomad validates by itself.
    let nowhere = format!("http://{}", Lab::new().at(4646));
    // The gateway's only task is added by a server, so the `docker` tier has to submit that job.
    for job in jobs.iter().filter(|job| job.file_name() != "gateway.nomad.hcl") {
        let mut validate = Command::new(tool("nomad"));
        let said = run(validate
            .env_clear()
            .env("NOMAD_ADDR", &nowhere)
            .args(["job", "validate"])
            .arg(job.path()));
        assert!(said.contains("Job validation successful"), "{said}");
    }
}

#[test]
fn the_alert_rules_are_valid() {
    assert!(
        run(in_repository(tool("promtool")).args(["check", "rules", "packaging/alerts.yml"]))
            .contains("SUCCESS")
    );
}
