//! A machine with a real systemd, on which a package's unit `envoy-keeper@web` can run.

use std::path::Path;
use std::process::Command;

use lab::host::{CgroupParent, Sandbox, isolate};
use lab::keeper::Routes;
use lab::process::{outcome, run};
use lab::*;

/// The fields are dropped in this order, which ends the processes before their cgroup is removed.
pub struct Machine {
    sandbox: Sandbox,
    _cgroup: CgroupParent,
    pub lab: Lab,
    pub keeper: Routes,
}

impl Machine {
    /// Boots the machine, and configures the unit. `options` are more lines for its environment file.
    pub fn boot(options: &str) -> Self {
        // Nothing can be fetched from inside the namespace.
        let envoy = tool(ENVOYS[1]);
        isolate();
        let lab = Lab::new();
        let cgroup = CgroupParent(format!("envoy-keeper-test-{}", lab.ip));
        let sandbox = Sandbox::with_systemd(&cgroup, &lab.path("systemd.log"));
        let machine = Self { sandbox, _cgroup: cgroup, keeper: Routes(lab.at(20400)), lab };
        soon("systemd is up", || {
            outcome(&mut machine.shell("systemctl is-active multi-user.target")).0 == 0
        });

        let lab = &machine.lab;
        let options = format!(
            "ENVOY_KEEPER_BOOTSTRAP=/etc/envoy-keeper/bootstrap.json\nENVOY_KEEPER_LISTEN={}\n\
             ENVOY_KEEPER_TOKEN_FILE=/etc/envoy-keeper/token\nENVOY_ARGS=--concurrency 1\n{options}\n",
            lab.at(20400)
        );
        lab.write("web.env", options);
        // The machine has no journal, so its units log to a file.
        let log = format!("[Service]\nStandardOutput=append:{}\n", lab.arg("systemd.log"));
        lab.write("log.conf", log);
        machine.sh(&format!(
            "install -D -t /etc/systemd/system/service.d log.conf; \
             install -D -m 644 -t /etc/envoy-keeper web.env bootstrap.json; \
             install {} /usr/local/bin/envoy",
            envoy.display()
        ));
        machine
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = self.sandbox.command("sh");
        command.args(["-ec", &format!("exec 2>&1; cd {}; {script}", self.lab.arg(""))]);
        command
    }

    /// Runs a script in the lab's folder, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(&mut self.shell(script))
    }

    /// Installs the .deb at `path`, which may be a pattern, and returns what dpkg said.
    #[track_caller]
    pub fn install(&self, path: &Path) -> String {
        self.sh(&format!("dpkg --no-triggers --install {}", path.display()))
    }

    /// Gives the unit a new token, and waits for the hot restart that follows.
    #[track_caller]
    pub fn rotate(&self, token: &str) {
        let envoy = self.keeper.envoy();
        self.lab.xds.grant(token);
        self.sh(&format!("echo {token} >/etc/envoy-keeper/token"));
        self.keeper.await_successor(envoy);
        soon("the new token is in use", || self.lab.xds.feeds_only(token));
    }
}
