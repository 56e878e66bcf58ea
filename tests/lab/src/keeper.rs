//! Starts the keeper under test, and asks it how it is.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::process::{self, Process};
use crate::{Lab, SOON, Signal, await_some, soon, traffic, within};

/// `LAB_KEEPER`, or the keeper that Cargo built beside the running test or example.
pub fn program() -> PathBuf {
    let beside =
        || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("envoy-keeper");
    std::env::var_os("LAB_KEEPER").map_or_else(beside, PathBuf::from)
}

pub fn fingerprint(token: &str) -> String {
    crate::sha256(token.as_bytes())[..8].into()
}

/// A keeper's command line. The lab's defaults are variables, so any flag overrides them.
pub struct Launch<'a> {
    lab: &'a Lab,
    program: Vec<String>,
    args: Vec<String>,
    envoy_args: Vec<String>,
    variables: Vec<(String, String)>,
}

impl Lab {
    /// A keeper that adopts `bootstrap.json`, and watches the file `token`.
    pub fn keeper(&self) -> Launch<'_> {
        self.bare_keeper()
            .option("BOOTSTRAP", self.arg("bootstrap.json"))
            .option("TOKEN_FILE", self.arg("token"))
    }

    /// A keeper with no bootstrap and no token source yet.
    pub fn bare_keeper(&self) -> Launch<'_> {
        let envoy_args = ["--concurrency", "1"].map(String::from).into();
        let emulator = std::env::var("LAB_EMULATOR").into_iter();
        let program = emulator.chain([program().display().to_string()]).collect();
        Launch { lab: self, program, args: Vec::new(), envoy_args, variables: Vec::new() }
            .option("ENVOY", self.envoy.display())
            .option("LISTEN", self.at(20400))
    }
}

impl Launch<'_> {
    /// Arguments, split at spaces.
    pub fn args(mut self, line: impl AsRef<str>) -> Self {
        self.args.extend(line.as_ref().split_whitespace().map(String::from));
        self
    }

    pub fn envoy_args(mut self, line: impl AsRef<str>) -> Self {
        self.envoy_args.extend(line.as_ref().split_whitespace().map(String::from));
        self
    }

    /// Has each token get a hot restart, whatever that costs.
    pub fn hot_restarting(self) -> Self {
        self.option("ROTATION", "hot-restart")
    }

    pub fn workers(mut self, count: u32) -> Self {
        self.envoy_args[1] = count.to_string();
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    pub fn option(self, name: &str, value: impl ToString) -> Self {
        self.env(&format!("ENVOY_KEEPER_{name}"), value)
    }

    /// Runs the keeper through another command, such as `unshare`.
    pub fn through(mut self, wrapper: &[&str]) -> Self {
        self.program.splice(0..0, wrapper.iter().map(|word| word.to_string()));
        self
    }

    pub fn program(mut self, path: impl AsRef<OsStr>) -> Self {
        *self.program.last_mut().unwrap() = path.as_ref().to_string_lossy().into();
        self
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.program[0]);
        command
            .args(&self.program[1..])
            .arg(name)
            .args(&self.args)
            .arg("--")
            .args(&self.envoy_args);
        // A developer's own Consul must never be reached.
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(self.variables.clone());
        command.current_dir(self.lab.path(""));
        command
    }

    pub fn spawn(self) -> Keeper {
        let process = Process::start(&mut self.command("run"), &self.lab.path("keeper.log"));
        Keeper { process, routes: Routes(self.lab.at(20400)) }
    }

    /// Starts it, and waits until it is healthy.
    #[track_caller]
    pub fn start(self) -> Keeper {
        let keeper = self.spawn();
        keeper.await_health(200, "ok");
        keeper
    }

    /// The exit status and output of `doctor`.
    pub fn doctor(self) -> (i32, String) {
        let (status, (lines, _)) = process::outcome(&mut self.command("doctor"));
        (status, lines)
    }
}

pub struct Keeper {
    pub process: Process,
    routes: Routes,
}

impl std::ops::Deref for Keeper {
    type Target = Routes;

    fn deref(&self) -> &Routes {
        &self.routes
    }
}

impl Keeper {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn signal(&self, signal: Signal) {
        process::signal(self.pid(), signal);
    }

    #[track_caller]
    pub fn await_log(&self, words: &str) {
        soon(&format!("the log says {words:?}"), || self.log().contains(words));
    }

    /// Makes the keeper crash, and waits until it has come back and counted that.
    #[track_caller]
    pub fn crash(&self, how: Signal) {
        let before = await_some("it answers", SOON, || self.metric("own_crashes_total"));
        self.signal(how);
        soon("the keeper is back", || self.metric("own_crashes_total") == Some(before + 1.0));
    }

    /// Sends SIGUSR2, and waits until the file at its path has taken over.
    #[track_caller]
    pub fn upgrade(&self) {
        let upgrades = || self.log().matches("upgraded to").count();
        let before = upgrades();
        self.signal(Signal::SIGUSR2);
        soon("it is upgraded", || upgrades() > before && !self.status().is_null());
    }

    /// The pids of all its Envoys.
    pub fn envoys(&self) -> Vec<u32> {
        let is_envoy = |pid: &u32| process::argument(*pid, "--restart-epoch").is_some();
        process::children(self.pid()).into_iter().filter(is_envoy).collect()
    }

    /// The serving Envoy's file in `/dev/shm`.
    pub fn shared_memory(&self) -> PathBuf {
        format!(
            "/dev/shm/envoy_shared_memory_{}0",
            process::argument(self.envoy(), "--base-id").unwrap()
        )
        .into()
    }

    /// Waits for an Envoy of the next epoch to be started, and returns its pid at once.
    #[track_caller]
    pub fn await_child(&self, serving: u32) -> u32 {
        let start = std::time::Instant::now();
        loop {
            if let Some(pid) = self.envoys().into_iter().find(|pid| *pid != serving) {
                return pid;
            }
            assert!(start.elapsed() < SOON, "no new Envoy was started");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// A keeper's HTTP server, wherever the keeper runs.
pub struct Routes(pub SocketAddr);

impl Routes {
    /// Status 0 if there is no answer.
    pub fn get(&self, path: &str) -> (u16, String) {
        traffic::get(&format!("http://{}{path}", self.0)).unwrap_or_default()
    }

    fn json(&self, path: &str) -> (u16, Value) {
        let (status, body) = self.get(path);
        (status, serde_json::from_str(&body).unwrap_or_default())
    }

    pub fn status(&self) -> Value {
        self.json("/status?brief").1
    }

    /// With the connections and the events.
    pub fn full_status(&self) -> Value {
        self.json("/status").1
    }

    pub fn is_ready(&self) -> bool {
        self.get("/ready").0 == 200
    }

    pub fn has_health(&self, status: u16, reason: &str) -> bool {
        matches!(self.json("/health"), (seen, health) if seen == status && health["reason"] == reason)
    }

    /// Returns the detail.
    #[track_caller]
    pub fn await_health(&self, status: u16, reason: &str) -> String {
        self.await_health_within(SOON, status, reason)
    }

    #[track_caller]
    pub fn await_health_within(&self, limit: Duration, status: u16, reason: &str) -> String {
        await_some(&format!("health is {status} {reason}"), limit, || match self.json("/health") {
            (seen, health) if seen == status && health["reason"] == reason => {
                health["detail"].as_str().map(String::from)
            }
            _ => None,
        })
    }

    /// Waits until `/status` lists a condition, also behind a worse one, whose detail has `words`.
    #[track_caller]
    pub fn await_condition(&self, reason: &str, words: &str) {
        soon(&format!("there is a {reason} that says {words:?}"), || {
            let conditions = self.status()["conditions"].as_array().cloned().unwrap_or_default();
            conditions.iter().any(|condition| {
                condition["reason"] == reason
                    && condition["detail"].as_str().unwrap().contains(words)
            })
        });
    }

    /// Waits until `/status` says that tokens move in place, for a cause that has `words`.
    #[track_caller]
    pub fn await_in_place(&self, words: &str) {
        soon(&format!("in_place_because says {words:?}"), || {
            self.status()["in_place_because"].as_str().is_some_and(|cause| cause.contains(words))
        });
    }

    pub fn generations(&self) -> Vec<Value> {
        self.status()["generations"].as_array().cloned().unwrap_or_default()
    }

    /// The pid of the serving Envoy.
    #[track_caller]
    pub fn envoy(&self) -> u32 {
        await_some("an Envoy serves", SOON, || {
            let serving =
                self.generations().into_iter().find(|envoy| envoy["state"] == "serving")?;
            Some(serving["pid"].as_u64()? as u32)
        })
    }

    /// Waits until another Envoy than `old` serves, and returns its pid.
    #[track_caller]
    pub fn await_successor(&self, old: u32) -> u32 {
        await_some("another Envoy serves", 2 * SOON, || {
            Some(self.envoy()).filter(|pid| *pid != old)
        })
    }

    #[track_caller]
    pub fn await_one_generation(&self) {
        soon("one Envoy is left", || self.generations().len() == 1);
    }

    /// Waits until Consul feeds the serving Envoy on `token`.
    #[track_caller]
    pub fn await_token(&self, token: &str) {
        within(2 * SOON, "the token is in use", || {
            let status = self.status();
            status["active_token"]["sha256"] == fingerprint(token)
                && status["stream"]["state"] == "answered"
        });
    }

    /// The value of one series, written as `/metrics` writes it, without the prefix.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("envoy_keeper_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }
}
