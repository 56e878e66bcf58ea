//! The .deb under a real systemd.

use lab::host::{CgroupParent, Sandbox, isolate};
use lab::keeper::Routes;
use lab::process::{outcome, run};
use lab::*;

#[test]
fn a_package_upgrade_costs_no_request_and_spares_a_keeper_that_is_too_old() {
    let install = format!("dpkg --no-triggers --install {}/*.deb", crate::dist().display());
    let envoy = tool(ENVOYS[1]);
    isolate();
    let lab = Lab::new();
    let cgroup = CgroupParent(format!("envoy-keeper-test-{}", lab.ip));
    let machine = Sandbox::with_systemd(&cgroup, &lab.path("systemd.log"));
    let shell = |script: &str| {
        let mut command = machine.command("sh");
        command.args(["-ec", &format!("exec 2>&1; {script}")]);
        command
    };
    let sh = |script: &str| run(&mut shell(script));
    soon("systemd is up", || outcome(&mut shell("systemctl is-active multi-user.target")).0 == 0);

    sh(&install);
    let options = format!(
        "ENVOY_KEEPER_BOOTSTRAP=/etc/envoy-keeper/bootstrap.json\nENVOY_KEEPER_LISTEN={}\n\
         ENVOY_KEEPER_TOKEN_FILE=/etc/envoy-keeper/token\nENVOY_ARGS=--concurrency 1\n",
        lab.at(20400)
    );
    lab.write("web.env", options);
    // Like a keeper from before SIGUSR2, `sleep` would die of that signal.
    lab.write("envoy-keeper@old.service", "[Service]\nExecStart=/bin/sleep 3600\n");
    // There is no journal here.
    lab.write("log.conf", format!("[Service]\nStandardOutput=append:{}\n", lab.arg("systemd.log")));
    sh(&format!(
        "cd {}; install -D -t /etc/systemd/system/service.d log.conf; install -D -m 644 -t /etc/envoy-keeper web.env bootstrap.json; \
         install {} /usr/local/bin/envoy; cp envoy-keeper@old.service /etc/systemd/system; \
         timeout 60 systemctl start envoy-keeper@web envoy-keeper@old || systemctl status envoy-keeper@web",
        lab.arg(""),
        envoy.display()
    ));
    let keeper = Routes(lab.at(20400));
    let pids = || sh("systemctl show --value -p MainPID envoy-keeper@web envoy-keeper@old");
    let (before, envoy, load) = (pids(), keeper.envoy(), lab.load());
    let program = format!("readlink /proc/{}/exe", before.lines().next().unwrap());

    let said = sh(&install);
    assert!(said.contains("envoy-keeper@old.service cannot be upgraded"), "{said}");
    // The link of a file that has been replaced ends in "(deleted)".
    soon("the new file runs", || sh(&program) == "/usr/bin/envoy-keeper");
    keeper.await_health(200, "ok");
    assert_eq!((pids(), keeper.envoy()), (before, envoy));

    lab.xds.grant("second");
    sh("echo second >/etc/envoy-keeper/token");
    keeper.await_successor(envoy);
    load.assert_nothing_lost();
    assert!(
        sh("envoy-keeper health --socket /run/envoy-keeper/web/envoy-keeper.sock")
            .contains("passing")
    );
    sh("systemctl stop envoy-keeper@web");
    assert_eq!(sh("systemctl show --value -p Result envoy-keeper@web"), "success");
}
