//! `node release` and `node doctor` on nodes that have a random choice of faults.
//!
//! Each test mends one fault after another. As soon as the command says that all is well, the old
//! token is deleted, and all that a node does must still work.

use std::net::UdpSocket;

use lab::nomad::{Cluster, NODE, Watch};
use lab::*;

use crate::node;

/// Between them, these seeds have every place. `NODE_SEEDS=FIRST-LAST` names others.
const SEEDS: [u64; 3] = [1, 10, 26];
const DOCTORS_SEEDS: [u64; 2] = [1, 2];
const AT_ONCE: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    /// Nomad has not been restarted.
    Nomad,
    DefaultToken,
    AgentToken,
    /// Given through the API, and not saved.
    DefaultTokenInMemory,
    ConfiguredService,
    /// Consul runs on a configuration that has since been corrected.
    EarlierConfiguration,
    ServiceByHand,
    CheckByHand,
    Maintenance,
    BareEnvoy,
    /// The rest spoil only a rotation that nobody attends.
    NoWatch,
    DrainOnShutdown,
    /// It wins over the environment, where the next token goes.
    NomadsConfiguration,
    /// Nomad runs on a configuration that has since been corrected.
    NomadsEarlierConfiguration,
}

use Place::*;

const PLACES: [Place; 9] = [
    Nomad,
    DefaultToken,
    AgentToken,
    DefaultTokenInMemory,
    ConfiguredService,
    ServiceByHand,
    CheckByHand,
    Maintenance,
    BareEnvoy,
];

/// What the doctor is tried on: these, and each place but [`Nomad`].
const SPOILERS: [Place; 3] = [NoWatch, DrainOnShutdown, NomadsConfiguration];

fn doctors_plan(seed: u64) -> Vec<Place> {
    // Two seeds in a row share the faults out between them.
    let mut random = fastrand::Rng::with_seed(seed.div_ceil(2));
    let mut places = [&PLACES[1..], &SPOILERS].concat();
    places.retain(|_| random.bool() == seed.is_multiple_of(2));
    random.shuffle(&mut places);
    places
}

/// A node's places, in the order in which they are mended, and how Nomad has its token.
fn plan(seed: u64) -> (Vec<Place>, bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut places: Vec<Place> = PLACES.into_iter().filter(|_| random.u8(..5) < 2).collect();
    random.shuffle(&mut places);
    // A bare Envoy can be restarted on the new token only once Nomad has it.
    if let Some(bare) = places.iter().position(|place| *place == BareEnvoy)
        && let Some(nomad) =
            places.iter().position(|place| *place == Nomad).filter(|index| *index > bare)
    {
        places.swap(bare, nomad);
    }
    (places, random.u8(..3) == 0)
}

struct Node {
    cluster: Cluster,
    places: Vec<Place>,
    old: String,
    /// What everything gets that does not have the old token.
    other: String,
    watch: Option<Watch>,
    /// Whether the Nomad that runs has `drain_on_shutdown`.
    nomad_drains: bool,
}

impl Node {
    fn build(places: Vec<Place>, has_workload_identity: bool) -> Self {
        let cluster = Cluster::durable();
        let (old, other) = (cluster.token.clone(), cluster.consul.token());
        let mut node = Self { cluster, places, old, other, watch: None, nomad_drains: false };
        node.configure();
        node.restart_consul();
        let identity = if has_workload_identity {
            node.cluster.hide_token = true;
            node.cluster.restart_client();
            node::workload_identity(&node.cluster)
        } else {
            ""
        };
        let cluster = &node.cluster;
        let job = if node.places.contains(&BareEnvoy) {
            node::with_plain_service(&crate::job(cluster, &crate::bare_envoy(), identity), identity)
        } else {
            node::unchanged_job(cluster, "", identity)
        };
        node::run(cluster, &node::with_upstream(&job));
        node.register_by_hand();
        if node.places.contains(&Maintenance) {
            let path = format!("agent/service/maintenance/{}?enable=true", cluster.service_id());
            cluster.consul.put_as(&node.old, &path, Value::Null);
        }
        node
    }

    /// Writes Nomad's configuration for the faults that are left.
    fn configure_nomad(&mut self) {
        let drain = "leave_on_interrupt = true\n leave_on_terminate = true\n client { drain_on_shutdown { force = true } }";
        let token = format!("consul {{ token = {:?} }}", self.old);
        let settings = [(DrainOnShutdown, drain), (NomadsConfiguration, &token)];
        let left = settings.into_iter().filter(|(place, _)| self.places.contains(place));
        self.cluster.hcl = left.map(|(_, text)| text).collect::<Vec<_>>().join("\n");
        self.cluster.write_client_hcl();
    }

    /// A Nomad that is killed does not drain its node, but neither does it save its state.
    fn restart_nomad(&mut self) {
        self.cluster.end_client(if self.nomad_drains { Signal::SIGKILL } else { Signal::SIGINT });
        self.cluster.start_client();
        self.nomad_drains = self.places.contains(&DrainOnShutdown);
    }

    /// Whether the doctor has no warning.
    fn passes_the_doctor(&self) -> bool {
        let passes = |said: &str| said.lines().all(|line| line.starts_with("ok "));
        if self.places.is_empty() {
            self.cluster.await_node("doctor", |_, said| passes(said));
            return true;
        }
        // A line about a task that has just started would hide that a fault has none.
        let is_settled = |said: &str| !said.contains("starting") && !said.contains("look again");
        passes(&self.cluster.await_node("doctor", |_, said| is_settled(said)))
    }

    fn token_in(&self, place: Place) -> &str {
        if self.places.contains(&place) { &self.old } else { &self.other }
    }

    fn configure(&self) {
        let check =
            json!({"id": "configured-check", "name": "alive", "ttl": "1h", "status": "passing"});
        self.cluster.consul.configure(&json!({
            "ports": {"dns": 8600},
            "acl": {"tokens": {"default": self.token_in(DefaultToken), "agent": self.token_in(AgentToken)}},
            "service": {"name": "configured", "token": self.token_in(ConfiguredService), "check": check},
        }));
    }

    fn restart_consul(&mut self) {
        self.cluster.consul.restart();
        if self.places.contains(&DefaultTokenInMemory) {
            self.cluster.consul.put("agent/token/default", json!({"Token": self.old}));
        }
    }

    fn register_by_hand(&self) {
        let check = |id| json!({"Name": id, "TTL": "1h", "Status": "passing"});
        let consul = &self.cluster.consul;
        consul.register(
            self.token_in(ServiceByHand),
            json!({"Name": "by-hand", "Check": check("alive")}),
        );
        consul.put_as(self.token_in(CheckByHand), "agent/check/register", check("node-check"));
    }

    /// Takes the old token out of the first place.
    fn mend(&mut self) {
        match self.places.remove(0) {
            Nomad => drop(self.cluster.rotate_agent_token()),
            DefaultToken | AgentToken | ConfiguredService => {
                self.configure();
                self.places.insert(0, EarlierConfiguration);
            }
            EarlierConfiguration | DefaultTokenInMemory => self.restart_consul(),
            ServiceByHand | CheckByHand => self.register_by_hand(),
            Maintenance => self.cluster.consul.set_maintenance(&self.cluster.service_id(), false),
            NoWatch => self.watch = Some(self.cluster.watch()),
            DrainOnShutdown | NomadsConfiguration => {
                self.configure_nomad();
                self.places.insert(0, NomadsEarlierConfiguration);
            }
            NomadsEarlierConfiguration => self.restart_nomad(),
            // Before a rotation, only a keeper helps.
            BareEnvoy if self.cluster.token == self.old => {
                let job = node::with_upstream(&node::unchanged_job(&self.cluster, "", ""));
                // A restart of Consul has turned the node's check critical, and so every service.
                self.cluster.consul.put("agent/check/pass/node-check", Value::Null);
                crate::doctor::replace(&self.cluster, &job);
                // Maintenance mode ends with the service.
                self.places.retain(|place| *place != Maintenance);
            }
            BareEnvoy => {
                let id = self.cluster.allocation()["ID"].as_str().unwrap().to_owned();
                process::run(self.cluster.nomad().args([
                    "alloc",
                    "restart",
                    "-task",
                    "connect-proxy-web",
                    &id,
                ]));
                within(secs(60), "the sidecar has restarted", || {
                    self.cluster.restarts() > 0
                        && self.cluster.task("connect-proxy-web")["State"] == "running"
                });
                self.cluster.await_serving();
            }
        }
    }

    fn assert_everything_works(&self) {
        let (cluster, consul) = (&self.cluster, &self.cluster.consul);
        // After a restart of Consul this check is critical, and the whole node with it.
        consul.put("agent/check/pass/node-check", Value::Null);
        soon("DNS answers", || dns_has("consul"));
        cluster.submit(NEXT_JOB.replace("@BUSYBOX@", tool("busybox").to_str().unwrap()).as_str());
        within(secs(60), "a new job starts", || dns_has("next"));
        node::assert_new_endpoints_arrive(cluster);
        node::assert_failing_checks_arrive(cluster);
        for id in ["configured-check", "service:by-hand", "node-check"] {
            for (verb, state) in [("pass", "passing"), ("fail", "critical")] {
                consul.put(&format!("agent/check/{verb}/{id}"), Value::Null);
                soon(&format!("{id} is {state} in the catalog"), || {
                    consul.get(&format!("health/state/{state}")).to_string().contains(id)
                });
            }
        }
    }
}

const NEXT_JOB: &str = r#"
    job "next" {
      group "next" {
        service { name = "next" }
        task "sleep" {
          driver = "raw_exec"
          config {
            command = "@BUSYBOX@"
            args    = ["sleep", "600"]
          }
        }
      }
    }"#;

/// Whether Consul's DNS has an address for a service.
fn dns_has(service: &str) -> bool {
    let name = [&[service.len() as u8], service.as_bytes(), b"\x07service\x06consul\0"].concat();
    let query = [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &name[..], &[0, 1, 0, 1]].concat();
    let (socket, mut answer) = (UdpSocket::bind((NODE, 0)).unwrap(), [0; 512]);
    socket.set_read_timeout(Some(secs(1))).unwrap();
    socket.send_to(&query, (NODE, 8600)).unwrap();
    // The eighth byte counts the answers.
    socket.recv(&mut answer).is_ok() && answer[7] > 0
}

fn judge(seed: u64) {
    let (places, has_workload_identity) = plan(seed);
    println!("seed {seed}: {places:?}, workload identity: {has_workload_identity}");
    let mut node = Node::build(places, has_workload_identity);
    if !node.places.contains(&Nomad) {
        node.cluster.rotate_agent_token();
    }
    // An operator may ignore the configured service out of habit, and must come to no harm.
    let flags = ["--ignore configured --ignore configured-check", "--json"][seed as usize % 2];
    loop {
        // With the token still in a place, there is no need to wait for all that can move.
        let timeout = if node.places.is_empty() { "90s" } else { "35s" };
        let (status, said) = node::release(&node.cluster, &node.old, &format!("{timeout} {flags}"));
        let is_in_maintenance =
            node.cluster.consul.get("agent/checks").to_string().contains("_maintenance");
        assert_eq!(
            is_in_maintenance,
            node.places.contains(&Maintenance),
            "seed {seed}: maintenance mode"
        );
        if status == 0 {
            break;
        }
        assert!(!node.places.is_empty(), "seed {seed}: the token is in no place, and yet: {said}");
        node.mend();
    }
    println!("seed {seed}: safe, with the token in {:?}", node.places);
    node.cluster.consul.revoke(&node.old);
    node.assert_everything_works();
    // A dead agent token shows only when the node itself changes.
    assert_eq!(node.places, [], "seed {seed}");
}

fn judge_the_doctor(seed: u64) {
    let places = doctors_plan(seed);
    println!("seed {seed}: {places:?}");
    let mut node = Node::build(places, false);
    node.configure_nomad();
    node.restart_nomad();
    node.watch = (!node.places.contains(&NoWatch)).then(|| node.cluster.watch());
    while !node.passes_the_doctor() {
        node.mend();
    }
    println!("seed {seed}: the doctor passes, with {:?}", node.places);
    node.cluster.rotate_agent_token();
    within(secs(70), "the services move with nobody there", || {
        !node.cluster.consul.has_saved(&node.old)
    });
    node.cluster.keeper().await_token(&node.cluster.token);
    node.cluster.consul.revoke(&node.old);
    node.assert_everything_works();
    assert_eq!(node.places, [], "seed {seed}");
}

#[test]
fn after_safe_the_token_can_be_deleted_and_everything_still_works() {
    let plans = SEEDS.map(plan);
    assert!(PLACES.iter().all(|place| plans.iter().any(|plan| plan.0.contains(place))));
    on_seeds(&SEEDS, judge);
}

#[test]
fn a_node_that_the_doctor_passes_comes_through_a_rotation() {
    on_seeds(&DOCTORS_SEEDS, judge_the_doctor);
}

#[test]
fn the_doctor_is_right_that_drain_on_shutdown_empties_the_node() {
    let mut node = Node::build(vec![DrainOnShutdown], false);
    node.configure_nomad();
    node.restart_nomad();
    let says = |line: &str| line.starts_with("FAIL") && line.contains("drain_on_shutdown");
    node.cluster.await_node("doctor", |status, said| status == 78 && said.lines().any(says));
    node.cluster.rotate_agent_token();
    within(secs(60), "the node is empty", || {
        node.cluster.allocation()["ClientStatus"] == "complete"
    });
    assert_eq!(node.cluster.get("/v1/nodes")[0]["SchedulingEligibility"], "ineligible");
}

fn on_seeds(usual: &[u64], judge: fn(u64)) {
    let seeds: Vec<u64> = match std::env::var("NODE_SEEDS") {
        Ok(range) => {
            let (first, last) = range.split_once('-').unwrap_or((&range, &range));
            (first.parse().unwrap()..=last.parse().unwrap()).collect()
        }
        Err(_) => usual.into(),
    };
    let mut failed = Vec::new();
    for batch in seeds.chunks(AT_ONCE) {
        let start = |seed: &u64| {
            (
                *seed,
                std::thread::spawn({
                    let seed = *seed;
                    move || judge(seed)
                }),
            )
        };
        let running: Vec<_> = batch.iter().map(start).collect();
        failed.extend(
            running.into_iter().filter_map(|(seed, thread)| thread.join().is_err().then_some(seed)),
        );
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
