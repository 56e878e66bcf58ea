//! Each test runs twice, side by side: on bare Envoy, and under the keeper. The keeper may lose no
//! more requests or connections than bare Envoy, and may miss no update that bare Envoy applies.
//! These tests need root.

mod addresses;
mod bootstraps;
mod intentions;
mod job;
mod options;
mod outside;
mod overload;
mod remedies;
mod statistics;
mod variables;

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use lab::bare::Bare;
use lab::host::Cgroup;
use lab::process::{sh, signal};
use lab::traffic::Connection;
use lab::xds::Status;
use lab::*;

#[derive(Debug)]
struct Outcome {
    lost_requests: usize,
    lost_connections: usize,
    applies_updates: bool,
}

/// One of the two proxies that a test compares.
struct Side<'a> {
    lab: &'a Lab,
    keeper: Option<Keeper>,
    /// The pid of the Envoy that this side began with.
    envoy: u32,
    _bare: Option<Bare>,
}

impl<'a> Side<'a> {
    /// `setup` is a shell command that runs first, in the proxy's process.
    fn start(lab: &'a Lab, is_kept: bool, setup: &str) -> Self {
        let script = format!("cd {}; {setup}; exec \"$0\" \"$@\"", lab.arg(""));
        let wrap = |envoy: Command| {
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]).arg(envoy.get_program()).args(envoy.get_args());
            shell
        };
        let bare = (!is_kept).then(|| Bare::spawn(lab, wrap));
        let keeper = is_kept.then(|| lab.keeper().through(&["sh", "-c", &script]).start());
        // Many answers in a row show that Envoy has ejected any instance that was dead from the start.
        soon("the proxy serves", || {
            (0..20).all(|_| traffic::edition(lab.layout.inbound).is_some())
        });
        let envoy = bare
            .as_ref()
            .map_or_else(|| keeper.as_ref().unwrap().envoy(), |bare| bare.process.pid());
        Self { lab, keeper, envoy, _bare: bare }
    }

    /// Supplies a new token. The old one stays valid, so bare Envoy is not harmed.
    fn rotate(&self) {
        self.lab.supply("second");
    }

    /// Rotates the token, and gives the keeper time to finish the hot restart.
    fn rotate_and_wait(&self) {
        let old = self.keeper.as_ref().map(|keeper| keeper.envoy());
        self.rotate();
        if let Some((keeper, old)) = self.keeper.as_ref().zip(old) {
            within(secs(150), "another Envoy serves", || keeper.envoy() != old);
        }
    }

    fn endure(&self, span: Duration) {
        std::thread::sleep(span);
    }
}

fn holds_within(limit: Duration, holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    await_some("the condition holds, or time is up", 2 * limit, || {
        holds().then_some(true).or((start.elapsed() > limit).then_some(false))
    })
}

/// Runs `test` for bare Envoy and for the keeper at once, and returns the results in that order.
fn on_both_sides<T: Send>(test: impl Fn(&Lab, bool) -> T + Sync) -> [T; 2] {
    let run = |is_kept| {
        // Each side has its own name server, and can reach nothing else.
        lab::host::isolate();
        test(&Lab::new(), is_kept)
    };
    std::thread::scope(|scope| {
        [false, true]
            .map(|is_kept| scope.spawn(move || run(is_kept)))
            .map(|side| side.join().unwrap())
    })
}

/// Runs one side of a test. Its lasting connections would spare it every hot restart by default.
fn run<T>(
    lab: &Lab,
    is_kept: bool,
    setup: &str,
    prepare: &impl Fn(&Lab) -> T,
    hardship: &impl Fn(&Side, T),
) -> Outcome {
    let prepared = prepare(lab);
    let side =
        Side::start(lab, is_kept, &format!("export ENVOY_KEEPER_ROTATION=hot-restart; {setup}"));
    let load = lab.load();
    let connections: Vec<_> = (0..3).map(|_| Connection::established(lab.layout.tcp)).collect();
    hardship(&side, prepared);
    let edition = lab.xds.publish();
    Outcome {
        applies_updates: holds_within(secs(40), || {
            traffic::edition(lab.layout.inbound) == Some(edition)
        }),
        lost_connections: connections
            .into_iter()
            .filter_map(|mut client| client.request().err())
            .count(),
        lost_requests: load.stop().1.len(),
    }
}

#[track_caller]
fn compare_with(setups: [&str; 2], hardship: impl Fn(&Side) + Sync) {
    compare_prepared(setups, |_| (), |side, ()| hardship(side));
}

/// Compares the two sides, after `prepare` has set each lab up for its proxy.
#[track_caller]
fn compare_prepared<T>(
    setups: [&str; 2],
    prepare: impl Fn(&Lab) -> T + Sync,
    hardship: impl Fn(&Side, T) + Sync,
) {
    let [bare, kept] = on_both_sides(|lab, is_kept| {
        run(lab, is_kept, setups[usize::from(is_kept)], &prepare, &hardship)
    });
    assert!(kept.applies_updates || bare.applies_updates, "neither works, which proves nothing");
    let is_no_worse = kept.lost_requests <= bare.lost_requests
        && kept.lost_connections <= bare.lost_connections
        && kept.applies_updates >= bare.applies_updates;
    assert!(is_no_worse, "under the keeper {kept:?}, and bare {bare:?}");
}

#[track_caller]
fn compare(hardship: impl Fn(&Side) + Sync) {
    compare_with([":"; 2], hardship);
}

#[test]
fn a_held_main_thread() {
    compare(|side| {
        let release = side.lab.hold_main_thread();
        side.endure(secs(5));
        side.rotate();
        side.endure(secs(30));
        release();
    });
}

#[test]
fn a_large_update() {
    compare(|side| {
        side.lab.xds.grow(2000);
        side.rotate_and_wait();
    });
}

#[test]
fn slow_configuration() {
    compare(|side| {
        side.lab.xds.edit(|mesh| mesh.delay = secs(4));
        side.rotate_and_wait();
    });
}

#[test]
fn an_upstream_without_endpoints() {
    compare(|side| {
        side.lab.xds.edit(|mesh| mesh.silent_upstream = true);
        side.rotate_and_wait();
    });
}

#[test]
fn new_streams_that_get_no_endpoints() {
    compare(|side| {
        side.lab.xds.withhold("ClusterLoadAssignment");
        side.rotate();
        side.endure(secs(20));
        side.lab.xds.edit(|mesh| mesh.withhold = None);
    });
}

#[test]
fn a_stalled_log() {
    compare_with(["mkfifo log; exec 2<>log"; 2], |side| {
        let fill = format!(
            "dd if=/dev/zero of={} bs=1 oflag=nonblock 2>/dev/null || :",
            side.lab.arg("log")
        );
        sh(&fill);
        // Envoy logs this update, and waits for the log.
        side.lab.xds.grow(1);
        side.rotate();
        side.endure(secs(15));
        let mut log = std::fs::File::open(side.lab.path("log")).unwrap();
        std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
    });
}

#[test]
fn a_tight_limit_on_memory() {
    let groups = [Cgroup::with_memory(64), Cgroup::with_memory(64)];
    let setups = groups.each_ref().map(Cgroup::joining);
    compare_with([&setups[0], &setups[1]], |side| {
        side.lab.xds.grow(100);
        side.rotate();
        side.lab.write("bootstrap.json", format!("[{}1]", "{\"a\":1},".repeat(1 << 20)));
        side.endure(secs(5));
    });
}

#[test]
fn a_tight_limit_on_descriptors() {
    compare_with(["ulimit -n 64"; 2], |side| {
        // These clients never finish a request to the keeper's port. Bare Envoy has no such port.
        let mut idle: Vec<_> =
            (0..100).flat_map(|_| TcpStream::connect(side.lab.at(20400))).collect();
        idle.iter_mut().for_each(|client| drop(client.write_all(b"GET /he")));
        side.rotate_and_wait();
    });
}

#[test]
fn a_limit_on_file_size_below_the_size_of_the_mesh() {
    for blocks in [2048, 1] {
        compare_with([&format!("exec 2>/dev/null; ulimit -f {blocks}"); 2], |side| {
            side.lab.xds.grow(1000);
            side.rotate();
            side.endure(secs(8));
        });
    }
}

#[test]
fn a_flapping_consul() {
    compare(|side| {
        side.lab.xds.edit(|mesh| mesh.flap = Some(Status::unavailable("going away")));
        side.rotate();
        side.endure(secs(8));
        side.lab.xds.edit(|mesh| mesh.flap = None);
    });
}

#[test]
fn an_update_that_envoy_refuses() {
    compare(|side| {
        side.lab.xds.edit(|mesh| mesh.bad_listener = true);
        side.rotate();
        side.endure(secs(5));
    });
}

#[test]
fn a_removed_listener_that_still_has_connections() {
    compare(|side| {
        side.lab.xds.edit(|mesh| mesh.without_listeners = vec!["tcp_listener"]);
        soon("the listener is closed", || Connection::open(side.lab.layout.tcp).is_err());
        side.rotate_and_wait();
        side.endure(secs(2));
    });
}

#[test]
fn a_paused_keeper_while_envoy_logs_every_request() {
    compare(|side| {
        side.lab.post_to_admin("/logging?level=trace");
        let pause = |how| side.keeper.iter().for_each(|keeper| signal(keeper.pid(), how));
        pause(Signal::SIGSTOP);
        throughout(secs(5), "requests are served", || {
            traffic::edition(side.lab.layout.inbound).is_some()
        });
        pause(Signal::SIGCONT);
    });
}
