//! The test lab: real Envoy, Consul, Nomad and Docker, and one stand-in for Consul's xDS v3.
//!
//! Each [`Lab`] has a loopback address of its own, so tests run side by side on fixed ports.

pub mod bare;
pub mod canned;
pub mod consul;
pub mod dns;
pub mod fleet;
pub mod gateway;
pub mod host;
pub mod keeper;
pub mod lasting;
pub mod nomad;
mod overload;
mod own_connections;
pub mod pki;
pub mod process;
pub mod sample;
pub mod sidecars;
pub mod slow_agent;
pub mod tls_server;
pub mod traffic;
pub mod vault;
pub mod xds;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
pub use nix::sys::signal::Signal;
pub use serde_json::{Value, json};

pub use crate::keeper::Keeper;
use crate::traffic::{App, Load};
pub use crate::xds::Layout;
use crate::xds::Xds;

pub const ENVOYS: [&str; 2] = ["envoy-1.36.4", "envoy-1.40.2"];
pub const PROXY_ID: &str = "web-sidecar-proxy";
/// The token that a new lab's bootstrap holds.
pub const FIRST: &str = "first-5d1c0e7a-marker-token";
/// For what should take a moment, with room for a busy machine.
pub const SOON: Duration = Duration::from_secs(20);
/// A Lua filter in which a request for `/spin` holds its worker for ever.
pub const SPIN: &str =
    "function envoy_on_request(r) while r:headers():get(':path') == '/spin' do end end";

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The path of a program, fetched first if need be.
pub fn tool(name: &str) -> PathBuf {
    process::run(Command::new(repository().join("tests/lab/fetch")).arg(name)).into()
}

/// Polls until `probe` gives something, and fails the test at the deadline.
#[track_caller]
pub fn await_some<T>(what: &str, limit: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < limit, "not within {limit:?}: {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    await_some(what, limit, || holds().then_some(()));
}

#[track_caller]
pub fn soon(what: &str, holds: impl FnMut() -> bool) {
    within(SOON, what, holds);
}

/// Fails the test if `holds` turns false during `span`.
#[track_caller]
pub fn throughout(span: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < span {
        assert!(holds(), "no longer true after {:?}: {what}", start.elapsed());
        std::thread::sleep((span / 50).min(Duration::from_millis(200)));
    }
}

/// Runs `test` against each version of Envoy, side by side.
pub fn on_each_envoy(test: impl Fn(Lab) + Sync) {
    std::thread::scope(|scope| {
        for name in ENVOYS {
            let test = &test;
            let run = move || test(Lab::with_envoy(name));
            std::thread::Builder::new().name(name.into()).spawn_scoped(scope, run).unwrap();
        }
    });
}

/// One proxy's surroundings: an application, the stand-in, and a bootstrap on [`FIRST`].
pub struct Lab {
    pub ip: Ipv4Addr,
    pub envoy: PathBuf,
    pub xds: Xds,
    pub layout: Layout,
    _app: App,
    dir: tempfile::TempDir,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        Self::with_envoy(ENVOYS[1])
    }

    pub fn with_envoy(name: &str) -> Self {
        let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let at = |port| SocketAddr::from((ip, port));
        let layout =
            Layout { inbound: at(21000), tcp: at(21001), outbound: Some(at(21002)), app: at(8080) };
        let xds = Xds::start(at(8502));
        xds.grant(FIRST);
        xds.edit(|mesh| mesh.proxies = [(PROXY_ID.into(), layout)].into());
        let dir = tempfile::tempdir().unwrap();
        let lab = Self { ip, envoy: tool(name), xds, layout, _app: App::start(layout.app), dir };
        lab.write_bootstrap(FIRST, |_| {});
        lab
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A file's path as an argument.
    pub fn arg(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes a shell script, and returns its path.
    pub fn script(&self, name: &str, body: &str) -> String {
        // Written by another process, or a parallel test's fork could keep it busy.
        self.write("script.txt", format!("#!/bin/sh\n{body}\n"));
        process::run(Command::new("install").args([self.path("script.txt"), self.path(name)]));
        self.arg(name)
    }

    pub fn bootstrap(&self, token: &str) -> Value {
        let text = include_str!("../bootstrap.json")
            .replace("@PROXY_ID@", PROXY_ID)
            .replace("@TOKEN@", token);
        let mut bootstrap: Value = serde_json::from_str(&text).unwrap();
        bootstrap["admin"]["address"] = socket_address(self.at(19000));
        *agent_address(&mut bootstrap) = socket_address(self.xds.address);
        bootstrap
    }

    pub fn write_bootstrap(&self, token: &str, edit: impl FnOnce(&mut Value)) {
        let mut bootstrap = self.bootstrap(token);
        edit(&mut bootstrap);
        self.write("bootstrap.json", bootstrap.to_string());
    }

    /// Makes a token valid and writes it to the file `token`.
    pub fn supply(&self, token: &str) {
        self.xds.grant(token);
        self.write("token", token);
    }

    /// Has the stand-in forget the proxy, or know it as `layout`.
    pub fn set_layout(&self, layout: Option<Layout>) {
        self.xds.edit(|mesh| {
            mesh.proxies = layout.map(|layout| (PROXY_ID.into(), layout)).into_iter().collect()
        });
    }

    /// Sends an update that holds Envoy's main thread, until the function that it returns is called.
    pub fn hold_main_thread(&self) -> impl FnOnce() + use<'_> {
        let fifo = self.path("ca.fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        self.xds.edit(|mesh| mesh.ca_file = Some(fifo.clone()));
        move || {
            let pem = pki::Ca::named("late").pem();
            let held = fs::OpenOptions::new().read(true).write(true).open(&fifo).unwrap();
            self.write("ca.pem", &pem);
            fs::rename(self.path("ca.pem"), &fifo).unwrap();
            std::io::Write::write_all(&mut &held, pem.as_bytes()).unwrap();
        }
    }

    pub fn switch_on(&self, features: impl IntoIterator<Item = xds::Feature>) {
        self.xds.edit(|mesh| mesh.features.extend(features));
    }

    /// Sends a request for `/spin`, which [`SPIN`] never answers.
    pub fn spin(&self) -> std::net::TcpStream {
        let mut client = std::net::TcpStream::connect(self.layout.inbound).unwrap();
        std::io::Write::write_all(&mut client, b"GET /spin HTTP/1.1\r\nhost: web\r\n\r\n").unwrap();
        client
    }

    #[track_caller]
    pub fn post_to_admin(&self, path: &str) {
        let sent = traffic::client().post(format!("http://{}{path}", self.at(19000))).send();
        assert!(sent.unwrap().status().is_success(), "{path}");
    }

    /// Steady traffic through the proxy's inbound listener.
    pub fn load(&self) -> Load {
        Load::start(self.layout.inbound)
    }

    pub fn admin(&self, path: &str) -> Option<String> {
        Some(traffic::get(&format!("http://{}{path}", self.at(19000)))?.1)
    }

    /// Publishes an xDS update, and waits until requests show it.
    #[track_caller]
    pub fn assert_updates_arrive(&self) {
        let edition = self.xds.publish();
        soon("an xDS update arrives", || traffic::edition(self.layout.inbound) == Some(edition));
    }
}

pub fn socket_address(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}

/// Where a lab's bootstrap says that Consul is.
pub fn agent_address(bootstrap: &mut Value) -> &mut Value {
    let pointer =
        "/static_resources/clusters/0/loadAssignment/endpoints/0/lbEndpoints/0/endpoint/address";
    bootstrap.pointer_mut(pointer).unwrap()
}
