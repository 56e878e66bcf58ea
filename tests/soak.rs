//! Rotations under load, each overlapped by random events: dead tokens, bad files, outages, updates,
//! crashes of either program, upgrades, scrapes and stops.
//! `SOAK_ROTATIONS` sets its length, and `SOAK_SEED` draws the events.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use lab::process::{children, descriptors, is_running, kib, sh, signal};
use lab::traffic::Load;
use lab::xds::{Feature, Status};
use lab::*;

/// Envoy may crash four times a minute, and the keeper's own crashes are forgotten as slowly.
const BETWEEN_CRASHES: Duration = secs(16);
/// How many rotations pass between two full looks at Envoy and at health.
const BETWEEN_LOOKS: u64 = 20;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// One run, and all that it knows it has done.
struct Soak<'a> {
    lab: &'a Lab,
    mode: &'a str,
    random: fastrand::Rng,
    keeper: Keeper,
    load: Option<Load>,
    served: u64,
    /// The token that Consul was last seen to answer on, and the one that is to replace it.
    old: String,
    new: String,
    /// The port of the one extra listener that the mesh has now.
    port: u16,
    /// When Envoy and the keeper last crashed.
    crashed: [Option<Instant>; 2],
    /// A fresh keeper hides a leak, so the last part of a run keeps one.
    may_replace_keeper: bool,
}

fn start_keeper(lab: &Lab, mode: &str) -> Keeper {
    let flags = format!("--rotation {mode} --retry-max-backoff 500ms --merge-metrics");
    lab.keeper().args(flags).envoy_args("-l warn").start()
}

impl Soak<'_> {
    /// Begins one event, and does not wait for the keeper to deal with it unless it is to be judged.
    fn disturb(&mut self) {
        let (lab, keeper) = (self.lab, &self.keeper);
        match self.random.u8(..100) {
            0..20 => self.update(),
            20..35 => self.spoil_a_file(),
            35..50 => lab.xds.revoke(&self.old),
            50..58 => lab.xds.edit(|mesh| mesh.fault = Some(Status::unavailable("away"))),
            58..64 => lab.xds.edit(|mesh| mesh.fault = None),
            64..70 => keeper.signal(Signal::SIGHUP),
            70..82 => self.abandon_a_scrape(),
            82..88 if self.may_replace_keeper => keeper.signal(Signal::SIGUSR2),
            88..93 if self.may_replace_keeper && self.may_crash(1) => {
                self.keeper.signal(Signal::SIGABRT);
            }
            93..98 if self.may_crash(0) => self.kill_an_envoy(),
            98 if self.may_replace_keeper => self.stop_and_start(),
            _ => {}
        }
    }

    fn may_crash(&mut self, program: usize) -> bool {
        let is_due = self.crashed[program].is_none_or(|at| at.elapsed() > BETWEEN_CRASHES);
        self.crashed[program] = is_due.then(Instant::now).or(self.crashed[program]);
        is_due
    }

    /// Changes the routes, and moves a listener.
    fn update(&mut self) {
        self.port = self.random.u16(9100..9200);
        let features = vec![
            Feature::Server(self.lab.layout.app),
            Feature::TcpListener(self.lab.at(self.port)),
        ];
        self.lab.xds.edit(|mesh| (mesh.features, mesh.edition) = (features, mesh.edition + 1));
    }

    fn spoil_a_file(&mut self) {
        let (lab, path) = (self.lab, self.lab.arg("token"));
        match self.random.u8(..5) {
            0 => lab.write("token", ""),
            1 => lab.write("token", "{\"SecretID\": \"cut"),
            2 => lab.write("token", "refused"),
            3 => drop(sh(&format!("rm -f {path}; mkfifo {path}; rm {path}"))),
            _ => lab.write("bootstrap.json", "{\"admin\""),
        }
    }

    fn abandon_a_scrape(&self) {
        if let Ok(mut scraper) = TcpStream::connect(self.keeper.0) {
            let _ = scraper.write(b"GET /stats/prometheus HTTP/1.1\r\nhost: a\r\n\r\n");
        }
    }

    /// No request may have failed so far. The load rests until the proxy is back.
    fn pause_load(&mut self) {
        let (served, failures) = self.load.take().unwrap().stop();
        assert_eq!(failures, [""; 0]);
        self.served += served;
    }

    fn kill_an_envoy(&mut self) {
        self.pause_load();
        let doomed = self.random.choice(self.keeper.envoys());
        doomed.inspect(|pid| signal(*pid, Signal::SIGKILL));
        soon("it is gone", || !doomed.is_some_and(is_running));
        self.heal();
        self.look();
        self.load = Some(self.lab.load());
    }

    fn stop_and_start(&mut self) {
        self.pause_load();
        let envoys = self.keeper.envoys();
        self.keeper.signal(Signal::SIGTERM);
        assert_eq!(self.keeper.process.exit_code(SOON), Some(0));
        assert!(!envoys.into_iter().any(is_running));
        self.heal();
        self.keeper = start_keeper(self.lab, self.mode);
        self.load = Some(self.lab.load());
    }

    fn heal(&self) {
        self.lab.xds.edit(|mesh| mesh.fault = None);
        self.lab.write_bootstrap(FIRST, |_| {});
        self.lab.supply(&self.new);
    }

    fn rotate(&mut self, number: u64) {
        self.new = format!("soak-token-{number}");
        let before = self.keeper.envoys();
        self.lab.supply(&self.new);
        while self.random.u8(..5) < 2 {
            std::thread::sleep(Duration::from_millis(self.random.u64(..80)));
            self.disturb();
        }
        self.heal();
        within(2 * SOON, "only the new token is fed", || self.lab.xds.feeds_only(&self.new));
        // The next rotation then overlaps this one's handover and drain.
        within(2 * SOON, "a new Envoy starts", || {
            self.mode == "in-place" || self.keeper.envoys().iter().any(|pid| !before.contains(pid))
        });
        self.lab.xds.revoke(&std::mem::replace(&mut self.old, self.new.clone()));
    }

    /// After a calm, one Envoy has just what Consul has, and health is `ok`.
    fn look(&self) {
        let (lab, keeper) = (self.lab, &self.keeper);
        let mut edition = 0;
        lab.xds.edit(|mesh| edition = mesh.edition);
        within(2 * SOON, "one Envoy has what Consul has", || {
            let dump = lab.admin("/config_dump?resource=dynamic_listeners").unwrap_or_default();
            let dump: Value = serde_json::from_str(&dump).unwrap_or_default();
            let path = "/active_state/listener/address/socket_address/port_value";
            let listeners = dump["configs"].as_array().into_iter().flatten();
            let ports = listeners.filter_map(|listener| listener.pointer(path)?.as_u64());
            ports.filter(|port| (9100..9200).contains(port)).eq([u64::from(self.port)])
                && traffic::edition(lab.layout.inbound) == Some(edition)
                && keeper.envoys().len() == 1
                && keeper.has_health(200, "ok")
        });
    }

    /// Health must tell of a fault that lasts.
    fn look_for_a_false_green(&mut self) {
        if self.random.bool() {
            self.lab.xds.revoke(&self.new);
            // As in Consul, it takes an update to end the stream.
            self.update();
            self.keeper.await_health(503, "acl_not_found");
        } else {
            self.lab.xds.edit(|mesh| mesh.fault = Some(Status::unavailable("away")));
            self.keeper.await_health(200, "consul_unreachable");
        }
        self.heal();
    }

    /// Anonymous memory in KiB and descriptors, at a moment with one Envoy.
    fn footprint(&self) -> (u64, usize) {
        self.look();
        let pid = self.keeper.pid();
        let sample = || (children(pid).len() == 1).then(|| (kib(pid, "RssAnon"), descriptors(pid)));
        await_some("no other child is left", SOON, sample)
    }
}

fn soak(mode: &str) {
    let (lab, rotations) = (Lab::new(), setting("SOAK_ROTATIONS", 120));
    let keeper = start_keeper(&lab, mode);
    let mut soak = Soak {
        lab: &lab,
        mode,
        random: fastrand::Rng::with_seed(setting("SOAK_SEED", 1)),
        keeper,
        load: Some(lab.load()),
        served: 0,
        old: FIRST.into(),
        new: FIRST.into(),
        port: 0,
        crashed: [None; 2],
        may_replace_keeper: true,
    };
    soak.update();
    let mut early = None;
    for number in 1..=rotations {
        soak.may_replace_keeper = number <= rotations / 2;
        soak.rotate(number);
        if number % BETWEEN_LOOKS == 0 {
            soak.look();
            soak.look_for_a_false_green();
        }
        if number == rotations * 3 / 4 {
            early = Some(soak.footprint());
        }
    }
    let (early, late) = (early.unwrap(), soak.footprint());
    soak.pause_load();
    println!("{mode}, {rotations} rotations: {} requests served, none failed", soak.served);
    println!("(KiB, descriptors): {early:?} at three quarters, {late:?} at the end");
    // The heap is trimmed only when an Envoy starts or ends, which accounts for half of this.
    assert!(late.0 <= early.0 + 1024);
    soon("the last scrapes have ended", || descriptors(soak.keeper.pid()) <= early.1 + 2);
}

#[test]
fn hot_restarts_lose_no_request_and_stay_flat() {
    soak("hot-restart");
}

#[test]
fn rotations_in_place_lose_no_request_and_stay_flat() {
    soak("in-place");
}
