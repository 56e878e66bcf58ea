//! Puts each Envoy that has no keeper through the keeper's preflight, for `node doctor`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use keeper_core::bootstrap::MAX_SIZE;
use keeper_host::config::preflight::check_bare_envoy;
use keeper_host::env::Env;
use keeper_host::file;
use keeper_host::report::{Finding, Severity, Subject};
use keeper_host::root::Root;

use crate::folder::pinned;
use crate::place::Place;
use crate::processes::{self, Process, environment, place};

/// A running Envoy that has no keeper.
pub struct BareEnvoy {
    pub pid: u32,
    /// The Nomad task that runs this Envoy, if one does.
    pub place: Option<Place>,
    /// What the preflight found. With no finding, the keeper could run this Envoy.
    pub findings: Vec<Finding>,
}

/// Checks every bare Envoy on the node, with its own arguments, variables and files.
pub fn check_all() -> Vec<BareEnvoy> {
    // The inventory reports it if `/proc` cannot be read.
    let processes = processes::all().unwrap_or_default();
    let is_bare = |process: &&Process| {
        // A tool such as `envoy-exporter` has Envoy's name, but no bootstrap.
        let names_bootstrap =
            |word: &String| word.starts_with("-c") || word.starts_with("--config-");
        process.is_envoy()
            && process.arguments.iter().any(names_bootstrap)
            && !process.parent().is_some_and(|parent| parent.runs_the_keeper())
    };
    processes.iter().filter(is_bare).map(check).collect()
}

fn check(envoy: &Process) -> BareEnvoy {
    let pid = envoy.pid;
    let variables = match envoy.variables() {
        Ok(variables) => variables,
        Err(error) => {
            let detail = format!("its environment cannot be read: {error}; run as root");
            let findings = vec![Finding::new(Severity::Warn, Subject::Options, detail)];
            return BareEnvoy { pid, place: None, findings };
        }
    };
    let read = |path: &Path| {
        let handle = Root::Of(pid).locate(&envoy.absolute(path))?;
        file::read(&pinned(&handle), MAX_SIZE)
    };
    let arguments: Vec<OsString> = envoy.arguments[1..].iter().map(OsString::from).collect();
    let env = environment(&variables);
    let mut findings = check_bare_envoy(&arguments, &env, &read);
    findings.extend(check_user(envoy, &env));
    BareEnvoy { pid, place: place(&variables), findings }
}

/// Warns of a container whose Envoy has its user only because Envoy's image starts as root.
fn check_user(envoy: &Process, env: &Env) -> Option<Finding> {
    Root::Of(envoy.pid).locate(Path::new("/docker-entrypoint.sh")).ok()?;
    let is_root = fs::metadata(envoy.path("environ")).is_ok_and(|file| file.uid() == 0);
    let is_changed = |variable| env.get(variable).is_some_and(|id| id != "101");
    let detail = "the keeper's image starts as uid 101, and this Envoy has another user; \
                  unless the job has the line already, add `user = \"root\"` to its task or its \
                  `sidecar_task` block";
    (is_root || is_changed("ENVOY_UID") || is_changed("ENVOY_GID"))
        .then(|| Finding::new(Severity::Warn, Subject::User, detail))
}
