//! A real Consul agent with ACLs on.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use reqwest::Method;
use serde_json::{Value, json};

use crate::process::{Process, children, signal};
use crate::xds::Xds;
use crate::xds::bridge::Bridge;
use crate::{Lab, Layout, PROXY_ID, SOON, Signal, await_some, secs, soon, tool, traffic, within};

const ROOT: &str = "root-of-the-lab";
const RULES: &str = r#"
    service_prefix "" { policy = "write" }
    node_prefix "" { policy = "write" }
    agent_prefix "" { policy = "read" }
    acl = "write"
    operator = "write"
"#;

pub struct Consul {
    api: Api,
    pub process: Process,
    command: Command,
    dir: PathBuf,
}

impl std::ops::Deref for Consul {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Lab {
    /// Starts Consul, and has the stand-in ask it about tokens.
    pub fn consul(&self) -> Consul {
        self.consul_with(json!({}))
    }

    pub fn consul_with(&self, settings: Value) -> Consul {
        let consul = Consul::server(self.ip.into(), &self.path("consul"), settings);
        self.xds.edit(|mesh| mesh.consul = Some(consul.api.clone()));
        consul
    }

    /// Registers the service `web` and its sidecar, which has `config` and the upstream `db`.
    pub fn register(&self, consul: &Api, token: &str, config: Value) {
        let proxy = json!({
            "DestinationServiceName": "web",
            "DestinationServiceID": "web",
            "Config": config,
            "Upstreams": [{"DestinationName": "db", "LocalBindPort": 9191}],
        });
        consul.register(token, json!({"Name": "web", "Port": 8080}));
        consul.register(
            token,
            json!({"Name": PROXY_ID, "Kind": "connect-proxy", "Port": 21000, "Proxy": proxy}),
        );
    }
}

impl Consul {
    pub fn server(ip: IpAddr, dir: &Path, settings: Value) -> Self {
        let consul = Self::agent(Command::new(tool("consul")), ip, dir, &["-dev"], settings);
        consul.prepare();
        consul
    }

    fn prepare(&self) {
        let policy = json!({"Name": "mesh", "Rules": RULES});
        within(secs(60), "Consul has ACLs", || {
            let (status, answer) = self.send(Method::PUT, "acl/policy", ROOT, &policy);
            status == 200 || answer.to_string().contains("already exists")
        });
        soon("Consul has a CA", || self.get("connect/ca/roots")["Roots"][0].is_object());
    }

    /// A server that keeps its state on disk, so that it can be stopped and started again.
    pub fn durable(ip: IpAddr, dir: &Path) -> Self {
        Self::durable_by(Command::new(tool("consul")), ip, dir)
    }

    /// `command` runs Consul, perhaps in other namespaces.
    pub fn durable_by(command: Command, ip: IpAddr, dir: &Path) -> Self {
        let settings = json!({"server": true, "bootstrap_expect": 1, "connect": {"enabled": true},
            "performance": {"raft_multiplier": 1}, "enable_central_service_config": true});
        let consul = Self::agent(command, ip, dir, &[], settings);
        consul.prepare();
        consul
    }

    /// Writes the file of the configuration that beats the others. It counts from the next start.
    pub fn configure(&self, settings: &Value) {
        fs::write(self.dir.join("3.json"), settings.to_string()).unwrap();
    }

    /// Writes or removes a file of the agent's configuration. It counts from the next reload.
    pub fn set_file(&self, name: &str, content: Option<&Value>) {
        match content {
            Some(content) => fs::write(self.dir.join(name), content.to_string()).unwrap(),
            None => drop(fs::remove_file(self.dir.join(name))),
        }
    }

    pub fn reload(&self) {
        self.put("agent/reload", Value::Null);
    }

    pub fn stop(&mut self) {
        let pid = self.process.pid();
        signal(children(pid).pop().unwrap_or(pid), Signal::SIGKILL);
        self.process.exit_code(SOON);
    }

    pub fn start(&mut self) {
        self.process = Process::start(&mut self.command, &self.dir.join("consul.log"));
        self.prepare();
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// A client agent that joins `server`.
    pub fn client(ip: IpAddr, dir: &Path, server: &Api) -> Self {
        let settings = json!({"retry_join": [server.address.ip()]});
        let consul = Self::agent(Command::new(tool("consul")), ip, dir, &[], settings);
        soon("the agent has a leader", || {
            consul.get("status/leader").as_str().is_some_and(|leader| !leader.is_empty())
        });
        consul
    }

    fn agent(
        mut command: Command,
        ip: IpAddr,
        dir: &Path,
        flags: &[&str],
        settings: Value,
    ) -> Self {
        fs::create_dir_all(dir).unwrap();
        let base = json!({
            "disable_update_check": true,
            "node_name": format!("node-{}", ip.to_string().replace('.', "-")),
            "disable_host_node_id": true,
            "bind_addr": ip,
            "client_addr": ip,
            "data_dir": dir.join("data"),
            "log_level": "warn",
            "ports": {"dns": -1, "grpc": 8503},
            "primary_datacenter": "dc1",
            "acl": {"enabled": true, "default_policy": "deny", "tokens": {"master": ROOT, "agent": ROOT}},
        });
        fs::write(dir.join("1.json"), base.to_string()).unwrap();
        fs::write(dir.join("2.json"), settings.to_string()).unwrap();
        command.arg("agent").args(flags).arg("-config-dir").arg(dir);
        let process = Process::start(&mut command, &dir.join("consul.log"));
        let api = Api { address: (ip, 8500).into(), data: dir.join("data") };
        Self { api, process, command, dir: dir.into() }
    }
}

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    pub data: PathBuf,
}

impl Api {
    /// Status 0 if there is no answer.
    pub fn send(&self, method: Method, path: &str, token: &str, body: &Value) -> (u16, Value) {
        let request =
            traffic::client().request(method, format!("http://{}/v1/{path}", self.address));
        let request = if body.is_null() { request } else { request.json(body) };
        let Ok(response) = request.header("x-consul-token", token).send() else {
            return (0, Value::Null);
        };
        let (status, text) = (response.status().as_u16(), response.text().unwrap_or_default());
        (status, serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }

    pub fn get(&self, path: &str) -> Value {
        self.send(Method::GET, path, ROOT, &Value::Null).1
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) -> Value {
        self.put_as(ROOT, path, body)
    }

    #[track_caller]
    pub fn put_as(&self, token: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.send(Method::PUT, path, token, &body);
        assert_eq!(status, 200, "PUT {path}: {answer}");
        answer
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        assert_eq!(self.send(Method::DELETE, path, ROOT, &Value::Null).0, 200, "DELETE {path}");
    }

    /// A new token that may do all that a Nomad agent or a proxy does.
    pub fn token(&self) -> String {
        let token = self.put("acl/token", json!({"Policies": [{"Name": "mesh"}]}));
        token["SecretID"].as_str().unwrap().to_owned()
    }

    pub fn revoke(&self, token: &str) {
        self.delete(&format!("acl/token/{}", self.accessor_id(token)));
    }

    pub fn accessor_id(&self, token: &str) -> String {
        let own = self.send(Method::GET, "acl/token/self", token, &Value::Null).1;
        own["AccessorID"].as_str().unwrap().to_owned()
    }

    /// A new token that may do only what `rules` allow.
    pub fn token_with(&self, rules: &str) -> String {
        let name = format!("policy-{}", fastrand::u32(..));
        self.put("acl/policy", json!({"Name": name, "Rules": rules}));
        let token = self.put("acl/token", json!({"Policies": [{"Name": name}]}));
        token["SecretID"].as_str().unwrap().to_owned()
    }

    /// Sets what a request with no token may do.
    pub fn set_anonymous_rules(&self, rules: &str) {
        let name = format!("policy-{}", fastrand::u32(..));
        self.put("acl/policy", json!({"Name": name, "Rules": rules}));
        self.put(
            "acl/token/00000000-0000-0000-0000-000000000002",
            json!({"Policies": [{"Name": name}]}),
        );
    }

    /// The text of each file in which the agent keeps a service or a check.
    pub fn saved(&self) -> Vec<String> {
        let folders = ["services", "checks"].map(|name| fs::read_dir(self.data.join(name)));
        let files = folders.into_iter().flatten().flatten().flatten();
        // The agent writes each file under a name that ends in `.tmp` first.
        let paths = files.map(|file| file.path()).filter(|path| path.extension().is_none());
        let mut texts: Vec<_> = paths.filter_map(|path| fs::read_to_string(path).ok()).collect();
        texts.sort();
        texts
    }

    pub fn has_saved(&self, text: &str) -> bool {
        self.saved().iter().any(|file| file.contains(text))
    }

    /// Whether any service asks Nomad to register it again.
    pub fn has_marks(&self) -> bool {
        self.has_saved("envoy-keeper-resync")
    }

    pub fn set_maintenance(&self, id: &str, is_on: bool) {
        self.put(&format!("agent/service/maintenance/{id}?enable={is_on}"), Value::Null);
    }

    /// Gives a service other tags in the catalog alone, as `EnableTagOverride` allows.
    pub fn override_tags(&self, name: &str, tags: &[&str]) {
        let mut entry = await_some("it is in the catalog", SOON, || {
            Some(self.get(&format!("health/service/{name}"))[0].take()).filter(Value::is_object)
        });
        entry["Service"]["Tags"] = json!(tags);
        let (node, service) = (&entry["Node"]["Node"], &entry["Service"]);
        self.put(
            "catalog/register",
            json!({"Node": node, "SkipNodeUpdate": true, "Service": service}),
        );
    }

    /// How many instances of a service the mesh sends traffic to.
    pub fn in_mesh(&self, name: &str) -> usize {
        self.get(&format!("health/connect/{name}?passing")).as_array().map_or(0, Vec::len)
    }

    pub fn tags(&self, name: &str) -> Value {
        self.get(&format!("catalog/service/{name}"))[0]["ServiceTags"].take()
    }

    /// False only if Consul says so: while it is away, its cache would still admit a token.
    pub fn knows(&self, token: &str) -> bool {
        self.send(Method::GET, "acl/token/self", token, &Value::Null).0 != 403
    }

    /// The secrets of the tokens that logins to `method` have made.
    pub fn logins(&self, method: &str) -> Vec<String> {
        let listed = self.get(&format!("acl/tokens?authmethod={method}"));
        let read = |token: &Value| {
            self.get(&format!("acl/token/{}", token["AccessorID"].as_str().unwrap()))
        };
        listed
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|token| read(token)["SecretID"].as_str().map(String::from))
            .collect()
    }

    /// Makes a JWT auth method. `life` is its tokens' longest, or empty for no limit.
    pub fn auth_method(&self, name: &str, life: &str, config: Value) {
        let life = if life.is_empty() { "0s" } else { life };
        self.put(
            "acl/auth-method",
            json!({"Name": name, "Type": "jwt", "MaxTokenTTL": life, "Config": config}),
        );
    }

    pub fn log_in(&self, method: &str, jwt: &str) -> String {
        let body = json!({"AuthMethod": method, "BearerToken": jwt});
        self.send(Method::POST, "acl/login", "", &body).1["SecretID"].as_str().unwrap().to_owned()
    }

    pub fn bind(&self, method: &str, selector: &str, service: &str) {
        let rule = json!({"AuthMethod": method, "BindType": "service", "BindName": service, "Selector": selector});
        self.put("acl/binding-rule", rule);
    }

    #[track_caller]
    pub fn register(&self, token: &str, service: Value) {
        self.put_as(token, "agent/service/register", service);
    }

    /// The token that the agent keeps with a service. No API shows it, but its files do.
    pub fn registration_token(&self, id: &str) -> Option<String> {
        fs::read_dir(self.data.join("services")).ok()?.find_map(|file| {
            let saved: Value = serde_json::from_slice(&fs::read(file.ok()?.path()).ok()?).ok()?;
            (saved["Service"]["ID"] == id).then(|| saved["Token"].as_str().map(String::from))?
        })
    }

    /// Where a proxy that Nomad registered should listen.
    pub(crate) fn layout(&self, id: &str) -> Option<Layout> {
        let service = self.get(&format!("agent/service/{id}"));
        if service["Kind"].as_str()?.ends_with("-gateway") {
            return gateway_layout(&service);
        }
        let proxy = &service["Proxy"];
        let port = proxy["Config"]["bind_port"].as_u64()? as u16;
        Some(Layout {
            inbound: ([0, 0, 0, 0], port).into(),
            tcp: ([127, 0, 0, 1], 9190).into(),
            outbound: Some(([127, 0, 0, 1], 9191).into()),
            app: ([127, 0, 0, 1], proxy["LocalServicePort"].as_u64()? as u16).into(),
        })
    }

    /// Where Consul serves its own xDS.
    pub fn grpc(&self) -> SocketAddr {
        (self.address.ip(), 8503).into()
    }

    /// Whether Consul's own xDS, which is v2, gives the proxy an upstream instance at `address`.
    pub fn offers_endpoint(&self, lab: &Lab, token: &str, address: &str) -> bool {
        self.offers_endpoint_to(PROXY_ID, &lab.xds, token, address)
    }

    pub fn offers_endpoint_to(&self, id: &str, xds: &Xds, token: &str, address: &str) -> bool {
        let ask = async {
            let mut bridge = Bridge::open(self.grpc(), token, id).await.ok()?;
            while !bridge.snapshot.has_endpoint(address) {
                bridge.receive().await.ok()?;
            }
            Some(true)
        };
        xds.runtime.block_on(async { tokio::time::timeout(secs(1), ask).await }) == Ok(Some(true))
    }
}

/// A gateway leads to port 8080 of its node. On the host's network it binds its registered address.
fn gateway_layout(service: &Value) -> Option<Layout> {
    let (node, port) =
        (service["Address"].as_str()?.parse().ok()?, service["Port"].as_u64()? as u16);
    let is_bridged = service["Proxy"]["Config"]["envoy_gateway_no_default_bind"] == true;
    Some(Layout {
        inbound: SocketAddr::new(if is_bridged { [0, 0, 0, 0].into() } else { node }, port),
        // Gateways on the host's network must not share it.
        tcp: ([127, 9, (port >> 8) as u8, port as u8], 9190).into(),
        outbound: None,
        app: SocketAddr::new(node, 8080),
    })
}
