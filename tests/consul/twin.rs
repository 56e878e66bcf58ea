//! No write of the keeper's leaves a ghost, or changes what the owner set.
//!
//! The judge is a twin: a service with no keeper, on a token that never dies, to which its owner
//! does all the same. `TWIN_SEEDS` is a range such as `1-30`.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lab::consul::Consul;
use lab::slow_agent::SlowAgent;
use lab::traffic::App;
use lab::*;

use crate::healing::{Defined, definition};

const ROUNDS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Rotate,
    DeleteOldTokens,
    /// Registers the service, which is an edit if it is there.
    Register,
    Deregister,
    Maintenance(&'static str),
    ToggleApplication,
    Reload,
    RestartAgent,
    RestartKeeper,
}

const STEPS: [Step; 12] = {
    use Step::*;
    [
        Rotate,
        DeleteOldTokens,
        Register,
        Register,
        Deregister,
        Deregister,
        Maintenance(""),
        Maintenance("-sidecar-proxy"),
        ToggleApplication,
        Reload,
        RestartAgent,
        RestartKeeper,
    ]
};

struct Run {
    keeper: Keeper,
    consul: Consul,
    slow: SlowAgent,
    lab: Lab,
    random: Rng,
    defined: Defined,
    mode: &'static str,
    app: Option<App>,
    /// The live tokens of `web`, the newest last.
    tokens: Vec<String>,
    is_registered: bool,
    /// The token that the owner last registered `web` with.
    owners_token: String,
    twins_token: String,
    history: Vec<String>,
}

fn start_keeper(lab: &Lab, slow: &SlowAgent, mode: &str) -> Keeper {
    let options = "--recheck-interval 300ms --retry-max-backoff 500ms --rotation in-place";
    let keeper = lab
        .keeper()
        .args(format!("--http-addr {} --reregister {mode} {options}", slow.address))
        .spawn();
    keeper.envoy();
    keeper
}

impl Run {
    fn start(seed: u64) -> Self {
        let lab = Lab::new();
        let consul = Consul::durable(lab.ip.into(), &lab.path("consul"));
        let (slow, token) = (SlowAgent::start(lab.at(8600), consul.address), consul.token());
        let defined = [Defined::ByApi, Defined::InFile][seed as usize % 2];
        let mode = ["auto", "auto", "always"][seed as usize % 3];
        let twins = TcpListener::bind(lab.at(21100)).unwrap();
        std::thread::spawn(move || twins.incoming().count());
        lab.xds.edit(|mesh| mesh.consul = Some(consul.clone()));
        lab.write_bootstrap("", |_| {});
        lab.write("token", &token);
        Self {
            keeper: start_keeper(&lab, &slow, mode),
            app: Some(App::start(lab.at(8081))),
            random: Rng::with_seed(seed),
            tokens: vec![token],
            is_registered: false,
            owners_token: String::new(),
            twins_token: consul.token(),
            history: vec![format!("seed {seed}, {defined:?}, {mode}")],
            consul,
            slow,
            lab,
            defined,
            mode,
        }
    }

    fn take(&mut self, step: Step) {
        self.history.push(format!("{step:?}"));
        let (consul, lab, defined) = (&self.consul, &self.lab, self.defined);
        let token = self.tokens.last().unwrap().clone();
        match step {
            Step::Rotate => {
                self.tokens.push(consul.token());
                lab.write("token", self.tokens.last().unwrap());
                self.keeper.await_token(self.tokens.last().unwrap());
            }
            Step::DeleteOldTokens => {
                self.tokens.drain(..self.tokens.len() - 1).for_each(|old| consul.revoke(&old));
            }
            Step::Register => {
                let (edition, weight) = (self.random.u8(..3).to_string(), self.random.u8(1..3));
                for (name, port, token) in
                    [("web", 21000, &token), ("twin", 21100, &self.twins_token)]
                {
                    let mut service = definition(lab, name, port);
                    (service["tags"], service["meta"]) =
                        (json!([edition]), json!({"edition": edition}));
                    let sidecar = &mut service["connect"]["sidecar_service"];
                    sidecar["proxy"]["config"] = json!({"local_connect_timeout_ms": weight});
                    defined.register(consul, token, service);
                }
                (self.is_registered, self.owners_token) = (true, token);
            }
            Step::Deregister if self.is_registered => {
                // On a dead token the agent cannot tell the catalog, with or without a keeper.
                let holder =
                    || consul.registration_token(PROXY_ID).unwrap_or(self.owners_token.clone());
                within(secs(45), "the proxy is on a live token, or is about to be", || {
                    self.slow.is_holding_a_write() || consul.knows(&holder())
                });
                ["web", "twin"].into_iter().for_each(|name| defined.deregister(consul, name));
                self.is_registered = false;
            }
            Step::Maintenance(part) if self.is_registered => {
                let is_on = self.random.bool();
                ["web", "twin"]
                    .into_iter()
                    .for_each(|name| consul.set_maintenance(&format!("{name}{part}"), is_on));
            }
            Step::Deregister | Step::Maintenance(_) => {}
            Step::ToggleApplication => {
                self.app = self.app.take().is_none().then(|| App::start(lab.at(8081)));
            }
            Step::Reload => consul.reload(),
            Step::RestartAgent => {
                self.consul.stop();
                self.release();
                self.consul.start();
            }
            Step::RestartKeeper => {
                self.keeper.signal(Signal::SIGTERM);
                self.keeper.process.exit_code(SOON);
                self.keeper = start_keeper(&self.lab, &self.slow, self.mode);
            }
        }
    }

    /// Has the keeper write, holds that write back at random, and takes a step or two meanwhile.
    fn round(&mut self) {
        if !self.is_registered {
            self.take(Step::Register);
            self.judge();
        }
        let is_held = self.random.u8(..4) > 0;
        self.slow.hold(is_held);
        self.take(Step::Rotate);
        self.take(Step::DeleteOldTokens);
        if is_held {
            let (slow, start) = (&self.slow, Instant::now());
            soon("the keeper writes, or has no cause to", || {
                slow.is_holding_a_write() || start.elapsed() > secs(3)
            });
            self.history.push(format!("held: {}", slow.is_holding_a_write()));
        }
        for _ in 0..self.random.usize(1..3) {
            let step = self.random.choice(STEPS).unwrap();
            if step == Step::RestartKeeper {
                self.release();
            }
            self.take(step);
            std::thread::sleep(Duration::from_millis(self.random.u64(20..400)));
        }
        self.release();
        self.judge();
    }

    fn release(&mut self) {
        self.slow.hold(false);
        self.history.push("released".into());
    }

    /// All that the agent and the mesh show of a service, without what must differ for a twin.
    fn shown(&self, name: &str, port: u16) -> String {
        let own = |list: &str| {
            let all = self.consul.get(list).as_object().cloned().unwrap_or_default();
            all.into_iter().filter(|(id, _)| id.contains(name))
        };
        let services = own("agent/services").map(|(id, mut service)| {
            service["Meta"].as_object_mut().map(|meta| meta.remove("envoy-keeper-takeover"));
            (id, service)
        });
        let checks = own("agent/checks")
            .map(|(id, check)| (id, json!([check["Name"], check["Type"], check["Status"]])));
        let all = json!([
            Value::from_iter(services),
            Value::from_iter(checks),
            self.consul.in_mesh(name)
        ]);
        all.to_string()
            .replace(name, "NAME")
            .replace(&port.to_string(), "PORT")
            .replace(&(port + 5000).to_string(), "UPSTREAM")
    }

    /// The two must come to agree, and then go on doing so.
    fn judge(&self) {
        let (start, mut agreed_since) = (Instant::now(), None);
        within(secs(120), "the judge ends", || {
            let [web, twin] = [self.shown("web", 21000), self.shown("twin", 21100)];
            agreed_since = (web == twin).then(|| agreed_since.unwrap_or_else(Instant::now));
            assert!(
                web == twin || start.elapsed() < secs(45),
                "after {:?}\nweb:  {web}\ntwin: {twin}",
                self.history
            );
            agreed_since.is_some_and(|since| since.elapsed() > secs(2))
        });
    }
}

#[test]
fn the_agent_and_the_mesh_show_the_service_as_they_show_its_twin() {
    let seeds = std::env::var("TWIN_SEEDS").unwrap_or("1-4".into());
    let (first, last) = seeds.split_once('-').unwrap();
    let seeds = std::sync::Mutex::new(first.parse::<u64>().unwrap()..=last.parse().unwrap());
    let work = || {
        let drawn = std::iter::from_fn(|| seeds.lock().unwrap().next());
        let fails = |seed: &u64| {
            let run = || {
                let mut run = Run::start(*seed);
                (0..ROUNDS).for_each(|_| run.round());
            };
            std::panic::catch_unwind(run).is_err()
        };
        Vec::from_iter(drawn.filter(fails))
    };
    let failed = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(work)).map(|worker| worker.join().unwrap())
    });
    assert_eq!(failed.concat(), [0_u64; 0], "these seeds failed");
}
