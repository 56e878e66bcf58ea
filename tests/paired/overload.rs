//! Whatever presses on Envoy, the keeper loses no more than bare Envoy, and health is true.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lab::host::Cgroup;
use lab::lasting::http2_request;
use lab::traffic::Connection;
use lab::*;

use self::Pressure::*;
use crate::{Side, on_both_sides};

/// The pressure lasts for longer than the keeper gives an Envoy whose workers are stuck.
const SPAN: Duration = secs(30);
/// Each request for `/slow` takes 20 ms of the worker's CPU time.
const SLOW: &str = "function envoy_on_request(r) if r:headers():get(':path') == '/slow' then \
                    local stop = os.clock() + 0.02 \
                    while os.clock() < stop do for i = 1, 200000 do math.sin(i) end end end end";
const LIMIT: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Pressure {
    /// An action or a load-shed point of the overload manager.
    Manager(&'static str),
    GlobalLimit,
    GlobalLimitInRuntime,
    ListenerLimit,
    ConsulsLimit,
    Descriptors,
    /// A slow filter, for which the worker has this percentage of a core.
    Saturation(u32),
    Throttling,
}

/// What health must say under the pressure.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    Overloaded,
    NotReady,
}

const TABLE: &[(&[Pressure], Verdict)] = &[
    (&[Manager("overload_actions.close_idle_http_connections")], Verdict::Overloaded),
    (&[Manager("overload_actions.disable_http_keepalive")], Verdict::Overloaded),
    (&[Manager("overload_actions.reduce_timeouts")], Verdict::Overloaded),
    (&[Manager("overload_actions.reject_incoming_connections")], Verdict::NotReady),
    (&[Manager("overload_actions.reset_high_memory_stream")], Verdict::Overloaded),
    (&[Manager("overload_actions.shrink_heap")], Verdict::Overloaded),
    (&[Manager("overload_actions.stop_accepting_connections")], Verdict::NotReady),
    (&[Manager("overload_actions.stop_accepting_connections"), Saturation(10)], Verdict::NotReady),
    (&[Manager("overload_actions.stop_accepting_requests")], Verdict::NotReady),
    (&[Manager("load_shed_points.connection_pool_new_connection")], Verdict::NotReady),
    (&[Manager("load_shed_points.hcm_ondata_creating_codec")], Verdict::NotReady),
    (&[Manager("load_shed_points.http1_server_abort_dispatch")], Verdict::NotReady),
    (&[Manager("load_shed_points.http2_server_go_away_and_close_on_dispatch")], Verdict::NotReady),
    (&[Manager("load_shed_points.http2_server_go_away_on_dispatch")], Verdict::Overloaded),
    (&[Manager("load_shed_points.http3_server_go_away_and_close_on_dispatch")], Verdict::NotReady),
    (&[Manager("load_shed_points.http3_server_go_away_on_dispatch")], Verdict::Overloaded),
    (&[Manager("load_shed_points.http_connection_manager_decode_headers")], Verdict::NotReady),
    (&[Manager("load_shed_points.http_downstream_filter_check")], Verdict::NotReady),
    (&[Manager("load_shed_points.tcp_listener_accept")], Verdict::NotReady),
    (&[Manager("load_shed_points.tcp_proxy_on_data")], Verdict::NotReady),
    (&[Manager("load_shed_points.tcp_proxy_upstream_connect")], Verdict::NotReady),
    (&[GlobalLimit], Verdict::NotReady),
    (&[GlobalLimitInRuntime], Verdict::NotReady),
    (&[ListenerLimit], Verdict::NotReady),
    (&[ConsulsLimit], Verdict::NotReady),
    (&[Descriptors], Verdict::NotReady),
    (&[Saturation(15)], Verdict::Ok),
    (&[Saturation(5)], Verdict::Ok),
    (&[Throttling], Verdict::Ok),
];

/// What the clients of one side have seen.
#[derive(Debug)]
struct Seen {
    /// How many clients got in below a limit on connections.
    admitted: usize,
    /// Whether a new client of HTTP/1.1, of TCP and of HTTP/2 was served under the pressure.
    new_clients: [bool; 3],
    /// Whether a client that had come before lost a request.
    old_client_lost: bool,
}

fn prepare(lab: &Lab, pressures: &[Pressure]) {
    let runtime =
        |key: String| json!({"layers": [{"name": "limits", "static_layer": {key: LIMIT}}]});
    lab.write_bootstrap(FIRST, |bootstrap| {
        for pressure in pressures {
            match pressure {
                Manager(name) => bootstrap["overload_manager"] = lab.overload_manager(name),
                GlobalLimit => {
                    let kind = "type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig";
                    bootstrap["overload_manager"] = json!({"resource_monitors": [{
                        "name": "envoy.resource_monitors.global_downstream_max_connections",
                        "typed_config": {"@type": kind, "max_active_downstream_connections": LIMIT},
                    }]});
                }
                GlobalLimitInRuntime => bootstrap["layered_runtime"] = runtime("overload.global_downstream_max_connections".into()),
                ListenerLimit => {
                    let key = format!("envoy.resource_limits.listener.public_listener:{}.connection_limit", lab.layout.inbound);
                    bootstrap["layered_runtime"] = runtime(key);
                }
                ConsulsLimit => lab.xds.edit(|mesh| mesh.max_inbound_connections = Some(LIMIT as u64)),
                Saturation(_) => lab.xds.edit(|mesh| mesh.lua = Some(SLOW)),
                Descriptors | Throttling => {}
            }
        }
    });
}

/// Whether a new connection that sends `request` gets the application's answer.
fn is_served(address: SocketAddr, request: &[u8]) -> bool {
    let Ok(mut client) = TcpStream::connect(address) else { return false };
    client.set_read_timeout(Some(secs(4))).unwrap();
    let (mut answer, mut buffer) = (Vec::new(), [0; 1024]);
    let _ = client.write_all(request);
    while let Ok(length @ 1..) = client.read(&mut buffer) {
        answer.extend_from_slice(&buffer[..length]);
        if answer.windows(3).any(|part| part == b"\nok" || part == b"\x01ok") {
            return true;
        }
    }
    false
}

fn new_clients(lab: &Lab) -> [bool; 3] {
    let http = b"GET / HTTP/1.1\r\nhost: web\r\n\r\n";
    [
        is_served(lab.layout.inbound, http),
        is_served(lab.layout.tcp, http),
        is_served(lab.layout.inbound, &http2_request("/", true)),
    ]
}

/// Sends requests until `stop`, on a new connection only if Envoy asks. Returns whether one failed.
fn keep_asking(
    lab: &Lab,
    mut client: Connection,
    path: &str,
    stop: &AtomicBool,
    turns: Option<&Mutex<()>>,
) -> bool {
    while !stop.load(Relaxed) {
        let turn = turns.map(Mutex::lock);
        match client.get(path) {
            Ok(answer) if answer.closing => client = Connection::open(lab.layout.inbound).unwrap(),
            Ok(_) => {}
            Err(_) => return true,
        }
        drop(turn);
        std::thread::sleep(Duration::from_millis(20));
    }
    false
}

/// Puts the pressure on. Returns the clients that fill a limit, and the cgroup that throttles.
fn press(side: &Side, pressure: Pressure) -> (Vec<Connection>, Option<Cgroup>) {
    let (mut clients, inbound) = (Vec::new(), side.lab.layout.inbound);
    let throttle = |percent| Some(Cgroup::with_cpu(percent)).inspect(|group| group.add(side.envoy));
    match pressure {
        Manager(_) => side.lab.set_pressure(1),
        Saturation(percent) => return (clients, throttle(percent)),
        Throttling => return (clients, throttle(2)),
        Descriptors => clients.extend((0..128).flat_map(|_| Connection::open(inbound))),
        _ => {
            // A reading of the keeper's can take the last place for a moment.
            let mut refusals = 0;
            within(secs(60), "the limit is reached", || {
                let client = Connection::open(inbound)
                    .and_then(|mut client| client.request().map(|_| client));
                refusals = if client.is_ok() { 0 } else { refusals + 1 };
                clients.extend(client);
                refusals == 10
            });
        }
    }
    (clients, None)
}

fn endure(side: &Side, pressures: &[Pressure], verdict: Verdict, is_loaded: bool) -> Seen {
    let (lab, stop) = (side.lab, AtomicBool::new(false));
    let is_saturated = pressures.iter().any(|pressure| matches!(pressure, Saturation(_)));
    let (count, path) = if is_saturated { (6, "/slow") } else { (2, "/") };
    let old_clients =
        (0..count).filter(|_| is_loaded).map(|_| Connection::established(lab.layout.inbound));
    let old_clients: Vec<_> = old_clients.collect();
    let (clients, groups): (Vec<_>, Vec<_>) =
        pressures.iter().map(|pressure| press(side, *pressure)).unzip();
    // Here a request fails just if it overlaps another, on either side, and that is left to chance.
    let turns = (pressures == [Manager("load_shed_points.connection_pool_new_connection")])
        .then(Mutex::default);
    let turns = turns.as_ref();
    let seen = std::thread::scope(|scope| {
        let (start, stop) = (Instant::now(), &stop);
        let asking: Vec<_> = old_clients
            .into_iter()
            .map(|client| scope.spawn(move || keep_asking(lab, client, path, stop, turns)))
            .collect();
        let watching = scope
            .spawn(move || side.keeper.iter().for_each(|keeper| watch(keeper, verdict, start)));
        side.endure(SPAN / 2);
        let turn = turns.map(Mutex::lock);
        let new_clients = new_clients(lab);
        drop(turn);
        side.endure(SPAN.saturating_sub(start.elapsed()));
        stop.store(true, Relaxed);
        watching.join().unwrap();
        let old_client_lost = asking.into_iter().any(|client| client.join().unwrap());
        let admitted =
            if pressures == [Descriptors] { 0 } else { clients.iter().map(Vec::len).sum() };
        Seen { admitted, new_clients, old_client_lost }
    });
    drop(clients);
    groups.iter().flatten().for_each(|group| group.release(side.envoy));
    lab.set_pressure(0);
    soon("new clients are served again", || new_clients(lab) == [true; 3]);
    if let Some(keeper) = &side.keeper {
        keeper.await_health(200, "ok");
        assert!(keeper.is_ready() && keeper.envoys() == [side.envoy]);
    }
    seen
}

/// Health is never critical, and gives `verdict` once the keeper has had time to look.
fn watch(keeper: &Keeper, verdict: Verdict, start: Instant) {
    while start.elapsed() < SPAN {
        let (status, health) = keeper.get("/health");
        assert_eq!(status, 200, "{health}");
        if verdict == Verdict::Ok || start.elapsed() > SPAN / 2 {
            assert!(
                health.contains(if verdict == Verdict::Ok { "\"ok\"" } else { "\"overloaded\"" }),
                "{health}"
            );
            assert_eq!(keeper.is_ready(), verdict != Verdict::NotReady);
        }
        std::thread::sleep(secs(1));
    }
}

fn compare(pressures: &[Pressure], verdict: Verdict, is_loaded: bool) {
    let [bare, kept] = on_both_sides(|lab, is_kept| {
        prepare(lab, pressures);
        let setup = if pressures == [Descriptors] { "ulimit -n 128" } else { ":" };
        endure(&Side::start(lab, is_kept, setup), pressures, verdict, is_loaded)
    });
    let is_no_worse = kept.admitted >= bare.admitted
        && kept.old_client_lost <= bare.old_client_lost
        && kept.new_clients.iter().zip(bare.new_clients).all(|(kept, bare)| *kept >= bare);
    assert!(is_no_worse, "under the keeper {kept:?}, and bare {bare:?}");
    // The lab has no client of HTTP/3.
    if !format!("{pressures:?}").contains("http3") {
        assert_eq!(bare.new_clients != [true; 3], verdict == Verdict::NotReady, "{bare:?}");
    }
}

#[test]
fn each_pressure_of_the_table_idle_and_under_load() {
    let wanted = std::env::var("PRESSURE").unwrap_or_default();
    let cases = TABLE.iter().flat_map(|(pressures, verdict)| {
        [false, true].map(|is_loaded| (*pressures, *verdict, is_loaded))
    });
    let mut cases: Vec<_> = cases.filter(|case| format!("{case:?}").contains(&wanted)).collect();
    // This spreads the cases that need much CPU.
    fastrand::Rng::with_seed(1).shuffle(&mut cases);
    let cases = Mutex::new(cases);
    let failed = std::thread::scope(|scope| {
        let work = || {
            let drawn = std::iter::from_fn(|| cases.lock().unwrap().pop());
            Vec::from_iter(drawn.filter(|case| {
                std::panic::catch_unwind(|| compare(case.0, case.1, case.2)).is_err()
            }))
        };
        [(); 12].map(|()| scope.spawn(work)).map(|worker| worker.join().unwrap()).concat()
    });
    assert_eq!(failed, []);
}

#[test]
fn the_table_has_every_action_and_load_shed_point_that_envoy_knows() {
    let pattern = r"envoy\.(overload_actions|load_shed_points)\.[a-z0-9_]+";
    let known =
        process::sh(&format!("LC_ALL=C grep -aoE '{pattern}' {}", tool(ENVOYS[1]).display()));
    let known: BTreeSet<_> = known.lines().filter_map(|name| name.strip_prefix("envoy.")).collect();
    let listed = TABLE.iter().filter_map(|(pressures, _)| match pressures[0] {
        Manager(name) => Some(name),
        _ => None,
    });
    assert_eq!(known, listed.collect());
}
